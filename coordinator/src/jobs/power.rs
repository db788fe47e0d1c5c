//! Reads and switches a host's power, and compares the result with which agents still answer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::join_all;
use noderoll_engine::power::{PowerAction, Reading, Switch};
use noderoll_engine::run::all_operations;
use noderoll_engine::{HostId, NodeName};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{Executor, JobContext, PAUSE};
use crate::fence::{FenceAgent, State};
use crate::state::Clusters;

/// An agent that has not answered for this long, while its machine reads as off, is taken to be off.
const SILENT_AFTER: Duration = Duration::from_secs(5);
/// Another host's agent may just be restarting, and its silence stops all repair.
const BYSTANDER_SILENT_AFTER: Duration = Duration::from_secs(15);
/// Agents send a heartbeat every five seconds.
const HEARD_WITHIN: Duration = Duration::from_secs(7);
/// A controller may drop a request while it switches. A host that stays off is worse than a call too many.
const ATTEMPTS_TO_POWER_ON: usize = 3;

/// The last reading of each machine, for people to see. No decision rests on these.
#[derive(Default)]
pub struct Readings(Mutex<BTreeMap<Switch, Reading>>);

impl Readings {
    pub fn get(&self, switch: &Switch) -> Option<Reading> {
        self.0.lock().get(switch).cloned()
    }

    pub fn keep_only(&self, switches: &BTreeSet<&Switch>) {
        self.0.lock().retain(|switch, _| switches.contains(switch));
    }

    fn note(&self, switch: &Switch, result: Result<Reading>) -> Reading {
        let reading = result.unwrap_or_else(|cause| Reading::Unknown(format!("{cause:#}")));
        self.0.lock().insert(switch.clone(), reading.clone());
        reading
    }
}

impl Executor {
    pub async fn read_power(&self, host: &HostId, switch: &Switch, clusters: &Clusters) -> Reading {
        let read =
            async { self.read(host, &self.fence_agent(switch, clusters).await?, &|_| {}).await };
        self.readings.note(switch, read.await)
    }

    async fn fence_agent(&self, switch: &Switch, clusters: &Clusters) -> Result<FenceAgent> {
        let registry = self.state.lock().await.infra.registry.clone();
        let secrets = self.secrets(switch.credential.as_ref(), &registry, clusters).await?;
        FenceAgent::new(switch, secrets.expose())
    }

    async fn read(
        &self,
        host: &HostId,
        agent: &FenceAgent,
        log: &impl Fn(&str),
    ) -> Result<Reading> {
        // A session that opens later may be that of a host which has just been powered on.
        let session = self.agents.session(host);
        if agent.status(log).await? == State::On {
            return Ok(Reading::On);
        }
        let Some(session) = session else { return Ok(Reading::Off) };
        let began = Instant::now();
        while began.elapsed() < SILENT_AFTER && !session.closed.is_cancelled() {
            if session.answers().await {
                return Ok(Reading::OffButSpeaking);
            }
        }
        // The engine takes a connected host for one that runs, so the dead session must be gone before it hears of this.
        self.detach(host, &session).await;
        Ok(Reading::Off)
    }

    /// The hosts that were heard a moment ago, and that no operation may take down.
    async fn bystanders(&self) -> BTreeMap<HostId, NodeName> {
        let mut bystanders = self.unleased_hosts().await;
        let since = jiff::Timestamp::now() - HEARD_WITHIN;
        bystanders.retain(|host, _| {
            self.agents.session(host).is_some() && self.agents.last_contact(host) > Some(since)
        });
        bystanders
    }

    async fn unleased_hosts(&self) -> BTreeMap<HostId, NodeName> {
        let cache = self.state.lock().await;
        let leased =
            all_operations(&cache.runs).filter(|(_, op)| op.is_active() && op.lease.is_some());
        let leased: BTreeSet<_> = leased.map(|(_, op)| &op.host).collect();
        let others = cache.infra.hosts.values().filter(|host| !leased.contains(&host.id));
        others.map(|host| (host.id.clone(), host.facts.hostname.as_str().into())).collect()
    }

    async fn silent_among(&self, hosts: BTreeMap<HostId, NodeName>) -> Vec<NodeName> {
        let if_silent = async |host: HostId| {
            let began = Instant::now();
            while began.elapsed() < BYSTANDER_SILENT_AFTER {
                if self.agents.is_alive(&host).await {
                    return None;
                }
                sleep(PAUSE).await;
            }
            Some(host)
        };
        let silent = join_all(hosts.into_keys().map(if_silent)).await;
        // One that has been leased meanwhile may be rebooting.
        let mut unleased = self.unleased_hosts().await;
        silent.into_iter().filter_map(|host| unleased.remove(&host?)).collect()
    }
}

impl JobContext {
    pub(super) async fn power(&self, switch: &Switch, action: PowerAction) -> Reading {
        let log = self.log_writer("power", "its power");
        let result = match action {
            PowerAction::Status => self.read_twice(switch, &log).await,
            PowerAction::Off => self.power_off(switch, &log).await,
            PowerAction::On => self.power_on(switch, &log).await,
        };
        self.executor.readings.note(switch, result)
    }

    async fn fence_agent(&self, switch: &Switch) -> Result<FenceAgent> {
        // After a restart, the cluster that holds the credential may not have been listed yet.
        self.executor.fence_agent(switch, &self.executor.state.synced_clusters().await).await
    }

    /// IPMI goes over UDP, so one failure says little.
    async fn read_twice(&self, switch: &Switch, log: &impl Fn(&str)) -> Result<Reading> {
        let agent = self.fence_agent(switch).await?;
        match self.executor.read(&self.host, &agent, log).await {
            Err(_) => self.executor.read(&self.host, &agent, log).await,
            reading => reading,
        }
    }

    /// The cut itself is never repeated here, since what allowed it may no longer hold.
    async fn power_off(&self, switch: &Switch, log: &impl Fn(&str)) -> Result<Reading> {
        let agent = self.fence_agent(switch).await?;
        self.write_checkpoint(&format!("{}.note", self.id).into()).await;
        let bystanders = self.executor.bystanders().await;
        agent.switch(State::Off, log).await?;
        let reading = self.read_twice(switch, log).await?;
        if reading != Reading::Off {
            return Ok(reading);
        }
        let silenced = self.executor.silent_among(bystanders).await;
        Ok(if silenced.is_empty() { reading } else { Reading::SilencedOthers(silenced) })
    }

    async fn power_on(&self, switch: &Switch, log: &impl Fn(&str)) -> Result<Reading> {
        // The credential may be a Secret, and the API may be failing over from this very host.
        let agent = self.retry_forever(|| self.fence_agent(switch)).await;
        self.clear_wait();
        let attempt = async || {
            agent.switch(State::On, log).await?;
            agent.status(log).await
        };
        let mut state = attempt().await;
        for _ in 1..ATTEMPTS_TO_POWER_ON {
            if matches!(state, Ok(State::On)) {
                break;
            }
            sleep(PAUSE).await;
            state = attempt().await;
        }
        Ok(if state? == State::On { Reading::On } else { Reading::Off })
    }
}
