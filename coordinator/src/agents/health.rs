//! Asking an agent how its host is.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use noderoll_engine::HostId;
use noderoll_engine::diagnosis::{Disk, Health, HostState, Service};
use noderoll_proto::v1::{self, answer::Answer, question::About};
use tokio::time::timeout;

use super::AgentSessions;

/// The agent takes up to four looks in a row, and gives each four seconds.
const DEADLINE: Duration = Duration::from_secs(20);

pub struct HealthReport {
    pub health: Health,
    /// `health.before` was recorded for the operation whose step ids begin with this.
    pub operation: String,
    pub journals: Vec<v1::JournalTail>,
}

impl AgentSessions {
    /// Fails if the agent does not answer. Returns `None` if it is too old to know the question.
    pub async fn health(&self, host: &HostId, with_journals: bool) -> Result<Option<HealthReport>> {
        let asked = self.ask(host, About::Health(v1::HealthRequest { with_journals }));
        report(timeout(DEADLINE, asked).await.ok())
    }
}

fn report(answer: Option<Result<Answer>>) -> Result<Option<HealthReport>> {
    let Ok(Answer::Health(v1::HostHealth { now: Some(now), before, operation, clock, journals })) =
        answer.context("its agent does not answer")?
    else {
        return Ok(None);
    };
    let clock_offset = Timestamp::now().duration_until(Timestamp::from_second(clock)?);
    let health = Health { now: state(now), before: before.map(state), clock_offset };
    Ok(Some(HealthReport { health, operation: format!("{operation}."), journals }))
}

fn state(state: v1::HostState) -> HostState {
    let service = |v1::ServiceState { unit, active, enabled, result, status }| Service {
        unit,
        active,
        enabled,
        result,
        status,
    };
    let disk = |v1::DiskState { path, bytes, free_bytes, out_of_inodes, read_only }| Disk {
        path,
        bytes,
        free_bytes,
        out_of_inodes,
        read_only,
    };
    HostState {
        facts: state.facts,
        failed_units: state.failed_units.into_iter().collect(),
        mounts: state.mounts.into_iter().collect(),
        firewall_rules: state.firewall_rules.into_iter().collect(),
        files: state.files,
        kubelet: state.kubelet.map(service),
        runtime: state.runtime.map(service),
        disks: state.disks.into_iter().map(disk).collect(),
        runtime_error: state.runtime_error,
        network_error: state.network_error,
        api_server: state.api_server,
        api_server_error: state.api_server_error,
        boot_id: state.boot_id,
        booted_at: Timestamp::from_second(state.booted_at).unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_agent_is_not_taken_for_an_old_one() {
        assert!(report(None).is_err());
        assert!(report(Some(Err(anyhow::anyhow!("too old")))).unwrap().is_none());
        let health = v1::HostHealth { now: Some(Default::default()), ..Default::default() };
        assert!(report(Some(Ok(Answer::Health(health)))).unwrap().is_some());
    }
}
