//! The first check of a changed node: its kubelet is alive, and the change has not broken its host.
//!
//! A kubelet goes on reporting Ready for half a minute without its runtime, and for good with a wrong clock, so the
//! cluster alone would pass such a node.

use std::time::Duration;

use anyhow::Result;
use noderoll_engine::Wait;
use noderoll_engine::diagnosis::Problem;
use noderoll_engine::kube::NodeRef;
use noderoll_proto::printable;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{JobContext, PAUSE};
use crate::kubernetes::node;

/// Each look at the host runs a few programs on it.
const BETWEEN_LOOKS: Duration = Duration::from_secs(3);
const HEARTBEAT: &str = "the kubelet's heartbeat";
const HEALTHY: &str = "the host to be healthy";

impl JobContext {
    pub(super) async fn heartbeat(&self, of: &NodeRef) -> Result<()> {
        let registered = self.executor.state.registered(&of.cluster)?;
        let (heard, api_error) = (CancellationToken::new(), Mutex::new(None));
        let listen = async {
            let next =
                || async { node::next_heartbeat(registered.cluster().client()?, &of.node).await };
            while let Err(cause) = next().await {
                let is_away = registered.cluster().view().error().is_some();
                // A watch also fails merely because nothing has happened for a long time.
                *api_error.lock() =
                    is_away.then(|| format!("the API server is unreachable: {cause:#}"));
                sleep(PAUSE).await;
            }
            heard.cancel();
        };
        let look = async {
            loop {
                let problems = self.problems().await;
                let is_failing = problems.iter().any(|problem| problem.fails_verification);
                let shown =
                    problems.iter().find(|it| it.fails_verification || !heard.is_cancelled());
                let cause = shown.map(|it| format!("{:.600}", printable(&it.what)));
                let awaited = if is_failing { HEALTHY } else { HEARTBEAT };
                let cause = cause.or(api_error.lock().take()).map(|cause| format!(": {cause}"));
                self.waiting(Wait::For(format!("{awaited}{}", cause.unwrap_or_default())));
                if is_failing {
                    sleep(BETWEEN_LOOKS).await;
                } else if heard.run_until_cancelled(sleep(BETWEEN_LOOKS)).await.is_none() {
                    return;
                }
            }
        };
        tokio::join!(listen, look);
        Ok(())
    }

    /// Asks until the agent answers. If it is too old to tell, the cluster alone verifies the node.
    async fn problems(&self) -> Vec<Problem> {
        let agents = &self.executor.agents;
        loop {
            if agents.session(&self.host).is_none() {
                self.waiting(Wait::AgentDisconnected);
            }
            agents.next_session(&self.host).await;
            match agents.health(&self.host, false).await {
                Ok(Some(mut report)) => {
                    if !self.id.as_str().starts_with(&report.operation) {
                        report.health.before = None;
                    }
                    return report.health.problems();
                }
                Ok(None) => return Vec::new(),
                Err(cause) => self.waiting(Wait::For(format!("{HEALTHY}: {cause:#}"))),
            }
            sleep(PAUSE).await;
        }
    }
}
