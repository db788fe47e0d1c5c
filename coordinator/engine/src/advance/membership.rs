//! The tasks that take a host out of a cluster, and bring it into one.

use std::path::Path;

use super::steps::{BUILT_IN, environment, on_the_host, order, worded};
use super::{Context, Progress, node};
use crate::cluster::{Pod, Snapshot};
use crate::host::{Distribution, Host};
use crate::imprint::{self, Carried};
use crate::job::{
    AgentWork, Job, Joining, Preflight, Report, SettingsFrom, Stopper, Stopping, Uninstalling,
    Volumes, Work,
};
use crate::rollout::{Part, Seat, Task, Turn};
use crate::spec::{CustomSpec, Method, NewAddress, Place, RolloutSpec, Uninstaller};
use crate::{NodeName, Span, Wait, World, checks};

/// `rke up` visits every host of the cluster, and Rancher provisions at its own pace.
pub(super) const CLUSTER_HALF: Span = Span::minutes(45);
/// The host may first have to fetch its program and images from a peer.
const HOST_JOIN: Span = Span::minutes(15);

const CNI_CONFIG: &str = "/etc/cni/net.d";

const HAS_BECOME_A_SERVER: &str =
    "it has become an etcd or control-plane host; `noderoll skip` it, and apply a rollout for it";

pub(crate) fn volumes(spec: &RolloutSpec, snapshot: &Snapshot, node: &NodeName) -> Volumes {
    let (discard, keep): (Vec<_>, Vec<_>) = checks::local_volumes(snapshot, node)
        .into_iter()
        .partition(|volume| spec.discards(&volume.name));
    let paths =
        |volumes: Vec<checks::LocalVolume>| volumes.into_iter().map(|volume| volume.path).collect();
    let mut volumes = Volumes { keep: paths(keep), discard: paths(discard) };
    // Configuration that no DaemonSet writes is the operator's own, and nothing would bring it back.
    let writes_it = |pod: &Pod| {
        pod.is_daemon() && pod.host_paths.iter().any(|path| Path::new(path).starts_with("/etc/cni"))
    };
    if spec.move_to.is_none() && !snapshot.pods.on(node).any(writes_it) {
        volumes.keep.push(CNI_CONFIG.into());
    }
    volumes
}

fn remembered_volumes(turn: &Turn) -> Volumes {
    Volumes { keep: turn.memory.keep.clone(), discard: turn.memory.discard.clone() }
}

fn uninstalling(
    turn: &Turn,
    spec: &RolloutSpec,
    leaving: Distribution,
    volumes: Volumes,
    world: &World<'_>,
) -> Uninstalling {
    let stays_the_same = turn.goal.cluster == turn.origin.cluster
        || world.distribution(&turn.goal.cluster, None) == leaving;
    Uninstalling {
        entirely: turn.method == Method::Remove || !stays_the_same,
        by_script: spec.uninstall == Uninstaller::Script,
        custom: leaving == Distribution::Custom,
        volumes,
    }
}

fn joining(turn: &Turn, host: &Host, world: &World<'_>) -> Joining {
    let heading = turn.heading();
    let memory = &turn.memory;
    let was_here = memory.set_up_for.as_ref() == Some(&heading.cluster);
    let settings =
        if was_here && host.enrolment == memory.enrolment && host.facts.installation.is_some() {
            SettingsFrom::Itself
        } else if was_here && memory.settings_saved {
            SettingsFrom::Saved
        } else {
            let peer = world.peer_for(&heading.cluster, host, turn.roles);
            peer.map_or(SettingsFrom::Nowhere, |(peer, node)| {
                SettingsFrom::Peer(peer.id.clone(), node.name.clone())
            })
        };
    let address = match heading.address {
        Some(NewAddress::Fixed(address)) => address.to_string(),
        Some(NewAddress::Auto) | None => host.facts.addresses.first().cloned().unwrap_or_default(),
    };
    let sponsor =
        turn.roles.is_server().then(|| world.sponsor_for(&heading.cluster, &host.id)).flatten();
    let distribution =
        if was_here { memory.distribution } else { world.distribution(&heading.cluster, None) };
    Joining {
        moving: memory.set_up_for.is_some()
            && !was_here
            && memory.distribution == distribution
            && host.enrolment == memory.enrolment,
        roles: turn.roles,
        sponsor: sponsor.and_then(|(host, node)| Some((host, node.addresses.first()?.clone()))),
        distribution,
        cluster: heading.cluster,
        node: heading.name,
        address,
        new_address: heading.address,
        settings,
    }
}

/// What to ask before anything is changed. `plan` asks the same.
pub(crate) fn preflight(
    turn: &Turn,
    spec: &RolloutSpec,
    host: &Host,
    world: &World<'_>,
) -> Preflight {
    let memory = &turn.memory;
    let leave =
        memory.seat.as_ref().filter(|_| turn.method.leaves() && !memory.out).and_then(|seat| {
            let volumes = volumes(spec, world.clusters.get(&seat.cluster)?.snapshot, &seat.node);
            Some((
                seat.cluster.clone(),
                memory.distribution,
                uninstalling(turn, spec, memory.distribution, volumes, world),
            ))
        });
    let join = turn.method.joins().then(|| joining(turn, host, world));
    Preflight {
        leave,
        join,
        steps_come_first: turn
            .todo
            .iter()
            .any(|task| matches!(task, Task::Step(_) | Task::Undo(_))),
    }
}

pub(super) fn check(turn: &Turn, cx: &Context<'_>) -> Progress {
    let Some(host) = cx.host(turn) else { return cx.agent_is_there(turn) };
    cx.run(
        turn,
        Work::Preflight(preflight(turn, cx.spec(turn), host, cx.world)),
        "the checks that it can leave and join",
    )
}

pub(super) fn save_settings(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    cx.run(turn, Work::SaveSettings, "its settings to be saved").and_then(|| {
        turn.memory.settings_saved = true;
        Progress::Done
    })
}

/// Saves what the operator put on the Node, at the last moment that it can be read.
pub(super) fn before_leaving(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    let Some(seat) = turn.memory.seat.clone().filter(|_| !turn.memory.out) else {
        return cx.agent_is_there(turn);
    };
    cx.agent_is_there(turn).and_then(|| {
        cx.observe(&seat, |_, node| {
            if !turn.roles.is_server() && cx.world.is_server(&turn.host, node) {
                return Progress::Failed(HAS_BECOME_A_SERVER.into());
            }
            // On the way back from a move, what was saved in the first cluster is what must be restored.
            let returning = seat.cluster != turn.goal.cluster
                && turn
                    .memory
                    .carried
                    .as_ref()
                    .is_some_and(|carried| carried.cluster == turn.goal.cluster);
            if let Some(node) = node.filter(|_| !returning) {
                turn.memory.carried = Some(Carried::of(&seat.cluster, node));
            }
            Progress::Done
        })
    })
}

/// A host that was vouched to be off must not have come back.
pub(super) fn still_off(turn: &Turn, cx: &Context<'_>) -> Progress {
    let Some(seat) =
        turn.memory.seat.as_ref().filter(|_| turn.confirmed_off && turn.part != Part::Scrap)
    else {
        return Progress::Done;
    };
    cx.observe(seat, |_, node| {
        if cx.world.is_connected(&turn.host) || node.is_some_and(|node| node.ready) {
            return Progress::Failed(format!(
                "{} is running again; take it out of `confirmedOff`, so that it is drained",
                seat.node
            ));
        }
        Progress::Done
    })
}

pub(super) fn stop(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    let (server, resigning) =
        (turn.roles.is_server(), turn.memory.member.filter(|_| turn.memory.resigns));
    let stop = |by| AgentWork::Stop(Stopping { by, server, resigning });
    let by = match hooks(turn, cx) {
        None => Stopper::Agent,
        Some(custom) if custom.run_on == Place::Host => Stopper::Hook(custom.leave.clone()),
        Some(custom) => {
            let on_host = |by| Work::Agent(order(turn, BUILT_IN, cx), stop(by));
            let parts = [
                on_host(Stopper::CoordinatorNext),
                leave_hook(turn, custom, cx),
                on_host(Stopper::CoordinatorDone),
            ];
            return in_sequence(turn, parts, &format!("hook {}", custom.leave), cx);
        }
    };
    on_the_host(turn, stop(by), BUILT_IN, "the stop of its kubelet", cx)
}

pub(super) fn farewell(turn: &Turn, cx: &Context<'_>) -> Progress {
    match hooks(turn, cx).filter(|custom| custom.run_on == Place::Coordinator) {
        Some(custom) => {
            worded(turn, leave_hook(turn, custom, cx), format!("hook {}", custom.leave), cx)
        }
        None => Progress::Done,
    }
}

fn hooks<'a>(turn: &Turn, cx: &Context<'a>) -> Option<&'a CustomSpec> {
    let cluster = turn.memory.set_up_for.as_ref().unwrap_or(&turn.origin.cluster);
    cx.world.clusters.get(cluster)?.spec.custom.as_ref()
}

fn leave_hook(turn: &Turn, custom: &CustomSpec, cx: &Context<'_>) -> Work {
    Work::LocalHook {
        hook: custom.leave.clone(),
        env: environment(turn, cx),
        timeout: CLUSTER_HALF,
        rerunnable: false,
    }
}

/// Each part starts when the one before has succeeded. Those stay named, so that their reports are kept.
fn in_sequence(turn: &Turn, parts: [Work; 3], what: &str, cx: &Context<'_>) -> Progress {
    let mut jobs = Vec::new();
    for (part, work) in parts.into_iter().enumerate() {
        let id = format!("{}.{part}", cx.header.step_id(turn)).into();
        let report = cx.reports.get(&id);
        jobs.push(Job { id, host: turn.host.clone(), work });
        match report {
            Some(Report::Succeeded) => {}
            Some(Report::Pending(_)) | None => {
                return Progress::Pending(Wait::For(what.into()), jobs);
            }
            Some(
                Report::Failed { message, .. }
                | Report::Unknown(message)
                | Report::Reverted(message),
            ) => {
                return Progress::Failed(format!(
                    "leaving by {what} failed: {message}; see `noderoll logs {}`",
                    turn.origin.name
                ));
            }
        }
    }
    Progress::Done
}

pub(super) fn deregister(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    let Some(seat) = turn.memory.seat.clone() else { return Progress::Done };
    let work = Work::Deregister(seat.clone(), turn.memory.distribution);
    let registered_again = format!(
        "Node {} was registered again, so a kubelet still runs; stop it and delete that Node",
        seat.node
    );
    worded(turn, work, "the removal of its Node", cx).and_then(|| {
        cx.observe(&seat, |snapshot, _| match snapshot.nodes.get(&seat.node) {
            Some(node) if node.uid == seat.uid => {
                Progress::waiting("its Node to be gone; a finalizer may hold it")
            }
            Some(_) => Progress::Failed(registered_again),
            None => {
                turn.memory.seat = None;
                Progress::Done
            }
        })
    })
}

pub(super) fn uninstall(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    let work = uninstalling(
        turn,
        cx.spec(turn),
        turn.memory.distribution,
        remembered_volumes(turn),
        cx.world,
    );
    on_the_host(turn, AgentWork::Uninstall(work), BUILT_IN, "the uninstall", cx)
}

pub(super) fn clean(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    on_the_host(turn, AgentWork::Clean(remembered_volumes(turn)), BUILT_IN, "the cleaning", cx)
}

pub(super) fn before_joining(turn: &Turn, cx: &Context<'_>) -> Progress {
    let heading = turn.heading();
    let Some(host) = cx.host(turn) else { return cx.agent_is_there(turn) };
    if let Err(trouble) = cx.world.cluster(&heading.cluster) {
        return Progress::Pending(Wait::Cluster(heading.cluster, trouble), Vec::new());
    }
    if let Some(NewAddress::Fixed(address)) = heading.address
        && !host.facts.addresses.iter().any(|held| held.parse() == Ok(address))
    {
        let held = host.facts.addresses.join(", ");
        return Progress::Failed(format!(
            "the host has the addresses {held}, and not {address}; a step must set $NODEROLL_NEW_ADDRESS"
        ));
    }
    let ours = |uid: &crate::Uid| turn.memory.seat.as_ref().is_some_and(|seat| seat.uid == *uid);
    match cx.world.node(&heading.cluster, &heading.name) {
        Some(node)
            if !ours(&node.uid)
                && !node.machine_id.is_empty()
                && !crate::binding::same_machine(host, node) =>
        {
            Progress::Failed(format!(
                "another machine has a Node named {} in cluster {}; remove it, then retry",
                heading.name, heading.cluster
            ))
        }
        _ => Progress::Done,
    }
}

/// The Node gets its labels, taints and cordon as soon as it appears, while the join may still be running.
pub(super) fn join(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    let Some(host) = cx.host(turn) else { return cx.agent_is_there(turn) };
    let joining = joining(turn, host, cx.world);
    let (cluster, distribution) = (joining.cluster.clone(), joining.distribution);
    let view = cx.world.cluster(&cluster).ok().filter(|_| !turn.nodeless);
    let node = view.and_then(|view| view.snapshot.nodes.get(&joining.node));
    let seat = node.map(|node| Seat::of(&cluster, node));
    if seat.is_some() && seat != turn.memory.seat {
        turn.memory.seat = seat;
        return Progress::Moved;
    }

    let carried = turn.memory.carried.as_ref().filter(|carried| carried.cluster == cluster);
    let restored = match node.zip(seat.as_ref()) {
        Some((node, seat)) => {
            node::patch(turn, seat, imprint::restore(node, carried, cx.header.name.as_str()), cx)
        }
        None if turn.nodeless => Progress::Done,
        None => {
            Progress::waiting(format!("Node {} to register in cluster {cluster}", joining.node))
        }
    };
    match (worded(turn, Work::Join(order(turn, HOST_JOIN, cx), joining), "the join", cx), restored)
    {
        (Progress::Pending(wait, mut jobs), Progress::Pending(_, patch)) => {
            jobs.extend(patch);
            Progress::Pending(wait, jobs)
        }
        (Progress::Done, Progress::Done) => {
            let memory = &mut turn.memory;
            (memory.out, memory.set_up_for, memory.distribution, memory.enrolment) =
                (false, Some(cluster), distribution, host.enrolment);
            Progress::Done
        }
        (Progress::Done, restoring) => restoring,
        (joining, _) => joining,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::{Kind, Owner};

    #[test]
    fn network_configuration_is_kept_unless_a_daemon_writes_it() {
        let (mut snapshot, node) = (Snapshot::default(), NodeName::from("w1"));
        assert_eq!(volumes(&RolloutSpec::default(), &snapshot, &node).keep, [CNI_CONFIG]);
        snapshot.pods.insert(Pod {
            node: Some(node.clone()),
            controller: Some(Owner { kind: Kind::DaemonSet, name: Default::default() }),
            host_paths: vec!["/etc/cni/net.d/".into()],
            ..Pod::default()
        });
        assert_eq!(volumes(&RolloutSpec::default(), &snapshot, &node), Volumes::default());
    }
}
