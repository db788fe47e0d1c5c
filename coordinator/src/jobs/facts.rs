//! Brings up to date what a plan goes by.

use std::time::Duration;

use noderoll_engine::observed::CoordinatorHooks;
use noderoll_proto::hooks;
use noderoll_proto::v1::{self, question::About};

use super::Executor;
use crate::process;

const FACTS_DEADLINE: Duration = Duration::from_secs(5);

impl Executor {
    /// Asks every agent for fresh facts, since a hook may have been installed a moment ago.
    pub async fn refresh_facts(&self) {
        let hosts = self.agents.hosts();
        let asked = hosts.iter().map(|host| self.agents.ask(host, About::Facts(v1::Nothing {})));
        // A host that is slow to answer is planned for as it last described itself.
        let _ = tokio::time::timeout(FACTS_DEADLINE, futures::future::join_all(asked)).await;
    }

    /// Does for a schedule's start what `apply` does before it plans.
    pub(super) async fn refresh_for_plan(&self) {
        let clusters = self.state.synced_clusters().await;
        self.refresh_facts().await;
        self.probe(&clusters).await;
        let installed = self.installed_hooks();
        self.state.lock().await.infra.coordinator_hooks = installed;
    }

    /// A hook that cannot be listed or read counts as missing, or as declaring nothing.
    fn installed_hooks(&self) -> CoordinatorHooks {
        let entries = std::fs::read_dir(&self.paths.hooks).into_iter().flatten().flatten();
        let executable = entries.filter(|entry| process::is_executable(&entry.path()));
        let declared = executable.filter_map(|entry| {
            let variables = hooks::declared_variables(&entry.path()).unwrap_or_default();
            Some((entry.file_name().into_string().ok()?, variables))
        });
        declared.collect()
    }
}
