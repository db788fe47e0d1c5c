//! What `get`, `status` and `watch` show.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use noderoll_engine::admit::budget::Budget;
use noderoll_engine::binding::Claim;
use noderoll_engine::cluster::Node;
use noderoll_engine::host::{Host, Mark};
use noderoll_engine::rollout::{self, Direction, Rollout, Stage, Turn, Verdict};
use noderoll_engine::{ClusterName, HostId, Wait, World, imprint};
use noderoll_proto::{Exit, v1};

use super::{Control, State, names};
use crate::metrics::{NodeSample, Sample};

impl Control {
    pub async fn hosts(&self) -> Vec<v1::HostStatus> {
        self.state.lock().await.fleet.look(|world| {
            let mut hosts: Vec<_> = world
                .hosts
                .values()
                .map(|host| host_status(host, &host.id, world.node_of(&host.id), world))
                .collect();
            for (cluster, view) in &world.clusters {
                let unbound = view.snapshot.nodes.values().filter(|node| {
                    !matches!(world.bindings.claim_on(cluster, &node.name), Some(Claim::Bound(_)))
                });
                hosts.extend(unbound.map(|node| {
                    host_status(
                        &Host::default(),
                        &world.host_of(cluster, node),
                        Some((cluster, node)),
                        world,
                    )
                }));
            }
            hosts.sort_by_cached_key(|host| {
                (
                    host.node.is_none(),
                    host.cluster.clone(),
                    host.node.clone(),
                    host.hostname.clone(),
                )
            });
            hosts
        })
    }

    pub async fn rollouts(&self) -> Vec<v1::RolloutStatus> {
        let state = self.state.lock().await;
        state
            .rollouts
            .iter()
            .enumerate()
            .map(|(index, rollout)| state.status(index, rollout))
            .collect()
    }

    pub async fn rollout(&self, name: &str) -> Result<v1::RolloutStatus> {
        let state = self.state.lock().await;
        let index = names::rollout(&state.rollouts, name)?;
        Ok(state.status(index, &state.rollouts[index]))
    }

    pub async fn host_named(&self, name: &str) -> Result<HostId> {
        let state = self.state.lock().await;
        state.fleet.look(|world| names::host(&state.rollouts, world, name))
    }

    pub async fn clusters(&self) -> Vec<v1::ClusterStatus> {
        let state = self.state.lock().await;
        state.fleet.look(|world| {
            let clusters = world.clusters.iter().map(|(name, view)| v1::ClusterStatus {
                name: name.to_string(),
                kubeconfig: view
                    .spec
                    .kubeconfig
                    .as_ref()
                    .map(|path| path.display().to_string())
                    .unwrap_or_default(),
                distribution: world.distribution(name, None).to_string(),
                nodes: view.snapshot.nodes.len().try_into().unwrap_or(u32::MAX),
                unavailable: Budget::of(name, &state.rollouts, world)
                    .outages()
                    .map(|(_, outage)| outage.to_string())
                    .collect(),
                trouble: view.trouble.as_ref().map(ToString::to_string),
            });
            clusters.collect()
        })
    }

    pub async fn sample(&self) -> Sample {
        let (hosts, clusters, state) =
            (self.hosts().await, self.clusters().await, self.state.lock().await);
        let newest: BTreeMap<_, _> = state
            .rollouts
            .iter()
            .enumerate()
            .map(|(index, run)| (&run.header.name, (index, run)))
            .collect();
        let at_work = newest.values().flat_map(|(_, run)| {
            run.active_turns().map(|turn| NodeSample {
                rollout: run.header.name.to_string(),
                node: turn.origin.name.to_string(),
                phase: phase(turn),
                since: turn.timeline.stints.last().map_or(turn.reached_at, |stint| stint.since),
            })
        });
        Sample {
            epoch: self.store.epoch,
            at_work: at_work.collect(),
            rollouts: newest.values().map(|(index, run)| state.status(*index, run)).collect(),
            is_stored: !state.wheel.unsaved,
            webhook_failures: self.herald.webhook_failures(),
            hosts,
            clusters,
        }
    }

    pub async fn leases(&self) -> Vec<v1::LeaseStatus> {
        let state = self.state.lock().await;
        let lease = |kind: &str, name: String, holder, state| v1::LeaseStatus {
            kind: kind.into(),
            name,
            holder,
            state,
            ..Default::default()
        };
        let leader = lease(
            "Leader",
            "coordinator".into(),
            format!("epoch {}", self.store.epoch),
            "Held".into(),
        );
        let mut leases =
            vec![v1::LeaseStatus { since: Some(time(state.fleet.awake_since)), ..leader }];
        for (name, registered) in &state.fleet.clusters {
            let (holder, standing) = match registered.cluster().view().trouble() {
                Some(noderoll_engine::world::Trouble::Foreign(holder)) => (holder, "Foreign"),
                Some(_) => (String::new(), "Unknown"),
                None => (self.holder(name), "Held"),
            };
            leases.push(lease("Cluster", name.to_string(), holder, standing.into()));
        }
        for rollout in &state.rollouts {
            leases.extend(rollout.turns.iter().filter(|turn| turn.lease.is_some()).map(|turn| {
                v1::LeaseStatus {
                    since: turn.started_at().map(time),
                    last_contact: self.hub.last_contact(&turn.host).map(time),
                    ..lease(
                        "Node",
                        turn.origin.name.to_string(),
                        rollout.header.name.to_string(),
                        phase(turn),
                    )
                }
            }));
        }
        leases
    }
}

impl State {
    pub(super) fn status(&self, index: usize, rollout: &Rollout) -> v1::RolloutStatus {
        let header = &rollout.header;
        let turns = || {
            rollout
                .turns
                .iter()
                .enumerate()
                .map(|(place, turn)| (turn, self.waits.get(&(index, place))))
        };
        let slots = turns().find_map(|(_, wait)| match wait? {
            Wait::Budget { limit, .. } => Some(*limit),
            _ => None,
        });
        let exit = exit(rollout, turns());
        let left = rollout.time_left(slots, self.fleet.now()).filter(|_| exit.is_none());
        v1::RolloutStatus {
            name: header.name.to_string(),
            run: header.run,
            state: rollout.state().to_string(),
            method: header.spec.method.to_string(),
            cluster: header.cluster().to_string(),
            applied_at: time(header.applied_at),
            applied_by: header.applied_by.clone(),
            rollback: header.direction != Direction::Forward,
            exit: exit.map(|exit| exit as u32),
            seconds_left: left.map(|it| it.duration().as_secs()),
            nodes: turns().map(|(turn, wait)| node_status(rollout, turn, wait)).collect(),
        }
    }
}

/// `None` while anything in the rollout can still move by itself.
pub(super) fn exit<'a>(
    rollout: &Rollout,
    turns: impl Iterator<Item = (&'a Turn, Option<&'a Wait>)>,
) -> Option<Exit> {
    let (mut for_a_person, mut for_events) = (false, false);
    for (turn, wait) in turns.filter(|(turn, _)| turn.stage != Stage::Ended) {
        match wait {
            Some(wait) if wait.needs_a_person() => for_a_person = true,
            // It follows the other old nodes.
            Some(Wait::Standby { until: None }) => {}
            _ if turn.stage == Stage::Active => return None,
            Some(Wait::Turn | Wait::Domain(_) | Wait::Capacity { .. }) => {}
            // Its slot may be held by a node of this rollout that waits for a person.
            Some(Wait::Budget { .. }) if rollout.active_turns().next().is_some() => {}
            _ => for_events = true,
        }
    }
    match rollout.state() {
        rollout::State::Succeeded => Some(Exit::Done),
        rollout::State::RolledBack
            if rollout.header.direction == (Direction::Back { automatic: false }) =>
        {
            Some(Exit::Done)
        }
        rollout::State::Incomplete => Some(Exit::Incomplete),
        rollout::State::RolledBack | rollout::State::Aborted | rollout::State::Halted => {
            Some(Exit::Failed)
        }
        rollout::State::Running | rollout::State::Paused => {
            (for_a_person && !for_events).then_some(Exit::Waiting)
        }
    }
}

pub(super) fn phase(turn: &Turn) -> String {
    let coming = || turn.todo.iter().find_map(|task| task.phase());
    match (turn.stage, turn.verdict()) {
        (Stage::Ended, Some(verdict)) => verdict.to_string(),
        (Stage::Active, _) => {
            coming().or(turn.timeline.phase()).map_or("Ending".into(), |phase| phase.to_string())
        }
        _ => "Queued".into(),
    }
}

pub(super) fn node_status(rollout: &Rollout, turn: &Turn, wait: Option<&Wait>) -> v1::NodeStatus {
    let (name, node) = (&rollout.header.name, &turn.origin.name);
    let (detail, next_command) = match (&turn.ending, wait) {
        (_, Some(wait)) => (format!("waits for {wait}"), wait.remedy(name, node)),
        (Some(ending), None) => {
            let left_out = matches!(
                ending.verdict,
                Verdict::Failed(_) | Verdict::Quarantined | Verdict::Skipped
            );
            let can_be_retried = left_out && rollout.may_retry(turn).is_ok();
            (ending.reason.clone(), can_be_retried.then(|| format!("noderoll retry {name} {node}")))
        }
        (None, None) => (String::new(), None),
    };
    v1::NodeStatus {
        node: node.to_string(),
        host: turn.host.to_string(),
        phase: phase(turn),
        detail,
        next_command: next_command.unwrap_or_default(),
        started_at: turn.started_at().map(time),
        ended_at: turn.ended_at.map(time),
    }
}

fn host_status(
    host: &Host,
    id: &HostId,
    seat: Option<(&ClusterName, &Node)>,
    world: &World<'_>,
) -> v1::HostStatus {
    let (facts, node) = (&host.facts, seat.map(|(_, node)| node));
    let claim = seat.and_then(|(cluster, node)| world.bindings.claim_on(cluster, &node.name));
    let flags = [
        (node.is_some_and(|node| node.ready), "Ready"),
        (node.is_some_and(|node| !node.ready), "NotReady"),
        (node.is_none() && host.is_spare(), "Spare"),
        (node.is_none() && !host.is_spare(), "Unbound"),
        (node.is_some() && claim.is_none(), "NoAgent"),
        (matches!(claim, Some(Claim::Ambiguous(_))), "Ambiguous"),
        (node.is_some_and(|node| node.unschedulable), "Cordoned"),
        (node.is_some_and(imprint::is_quarantined), "Quarantined"),
        (world.is_marked(id, Mark::Held), "Held"),
        (world.is_marked(id, Mark::WrittenOff), "WrittenOff"),
        (world.estate.is_revoked(id), "Revoked"),
        (facts.installation_error.is_some(), "Unreadable"),
        (host.has_been_copied(), "Copied"),
    ];
    v1::HostStatus {
        id: host.id.to_string(),
        hostname: facts.hostname.clone(),
        node: node.map(|node| node.name.to_string()),
        cluster: seat.map(|(cluster, _)| cluster.to_string()),
        connected: host.connected,
        status: flags
            .into_iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, word)| word.to_owned())
            .collect(),
        addresses: node
            .filter(|_| facts.addresses.is_empty())
            .map_or(&facts.addresses, |node| &node.addresses)
            .clone(),
        labels: host.labels.clone(),
        distribution: host
            .distribution()
            .map(|distribution| distribution.to_string())
            .unwrap_or_default(),
        version: node
            .map(|node| &node.kubelet_version)
            .or(facts.installation.as_ref().map(|installed| &installed.version))
            .cloned()
            .unwrap_or_default(),
        os: facts.os.clone(),
        kernel: facts.kernel.clone(),
        boot_id: facts.boot_id.clone(),
        agent_version: facts.agent_version.clone(),
        reboot_required: facts.reboot_required,
        allow_scripts: facts.allow_scripts,
        hooks: facts.hooks.iter().cloned().collect(),
    }
}

pub(super) fn time(at: Timestamp) -> String {
    format!("{at:.0}")
}
