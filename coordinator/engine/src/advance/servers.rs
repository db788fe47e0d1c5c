//! The tasks that only a control-plane or etcd host has. Each goes by a survey that began after it was reached.

use super::steps::BUILT_IN;
use super::{Context, Progress};
use crate::cluster::Node;
use crate::job::{AgentWork, Job, Order, Report, Work};
use crate::rollout::{Begun, Direction, Part, Task, Turn};
use crate::servers::{Allowances, ApiSurvey, Member, Move, Plane, references, skew};
use crate::{HostId, Wait, some_of};

/// Each restarts a kubelet, which then lists its pods afresh.
const REPOINTED_AT_ONCE: usize = 20;

fn is_fresh(turn: &Turn, cx: &Context<'_>) -> bool {
    cx.world.survey.began_at >= turn.reached_at
}

fn with_plane(turn: &Turn, cx: &Context<'_>, decide: impl FnOnce(&Plane) -> Progress) -> Progress {
    if !is_fresh(turn, cx) {
        return Progress::Pending(Wait::Survey, Vec::new());
    }
    decide(&Plane::of(&turn.origin.cluster, cx.world))
}

fn api<'a>(turn: &Turn, cx: &Context<'a>) -> Option<&'a ApiSurvey> {
    cx.world.survey.api_of(&turn.goal.cluster).filter(|_| is_fresh(turn, cx))
}

/// Asks the guard again, and notes what the control plane must still be afterwards.
pub(super) fn guard(turn: &mut Turn, step: Move, cx: &Context<'_>) -> Progress {
    if !turn.roles.is_server() {
        return Progress::Done;
    }
    let before = turn.clone();
    with_plane(&before, cx, |plane| {
        // A host that is half changed, and down, is best brought back. A member that is only silent may still vote.
        let may_vote = cx.world.installation(&before.host).is_some_and(|it| it.etcd)
            && !cx.world.survey.stopped.contains(&before.host);
        if step == Move::Rests
            && before.memory.changed
            && !may_vote
            && !plane.leans_on(&before.host)
        {
            return Progress::Done;
        }
        if let Err(danger) = plane.permits(&before, step, Allowances::of(&before, cx.spec(&before)))
        {
            return Progress::Pending(Wait::Guard(danger), Vec::new());
        }
        let (memory, member) = (&mut turn.memory, plane.member_on(&before.host));
        memory.etcd = memory.etcd.or(plane.etcd().map(|etcd| etcd.id));
        memory.cluster_identity =
            memory.cluster_identity.take().or(api(&before, cx).map(|api| api.identity.clone()));
        memory.member = member.map(|member| member.id);
        memory.resigns = member.is_some_and(|it| !it.learner)
            && plane.etcd().is_some_and(|etcd| etcd.voters().count() == 2);
        Progress::Done
    })
}

/// A step is held back while its agent is away or we have only just woken, since a member may have died meanwhile.
pub(super) fn guard_again(turn: &mut Turn, task: Task, cx: &Context<'_>) -> Progress {
    let (world, step) = (cx.world, Move::of(turn));
    let is_guarded = match task {
        Task::Stop => turn.part != Part::Banish,
        Task::Step(_) | Task::Undo(_) => {
            step == Move::Rests && !cx.spec(turn).allow_control_plane_downtime
        }
        _ => false,
    };
    let has_ended = cx.report(turn).is_some_and(|report| !matches!(report, Report::Pending(_)));
    let Some(begun) = turn.begun.filter(|_| is_guarded && turn.roles.is_server() && !has_ended)
    else {
        return Progress::Done;
    };
    if !turn.memory.guard_is_stale {
        if world.is_connected(&turn.host) && begun.at >= world.awake_since {
            return Progress::Done;
        }
        (turn.memory.guard_is_stale, turn.reached_at) = (true, world.now);
        return Progress::Moved;
    }
    // On a copy, since what was noted of its member still counts.
    cx.agent_is_there(turn).and_then(|| guard(&mut turn.clone(), step, cx)).and_then(|| {
        (turn.memory.guard_is_stale, turn.begun) =
            (false, Some(Begun { at: world.now.max(world.awake_since), ..begun }));
        Progress::Moved
    })
}

/// A pool's server that was given up is deleted before its member is removed, and may have come back by then.
pub(super) fn may_be_deleted(turn: &mut Turn, cx: &Context<'_>) -> Progress {
    guard(turn, Move::of(turn), cx).and_then(|| match turn.memory.resigns {
        true => Progress::Failed(
            "it is one of two voters, and etcd would have no quorum without it; bring it back"
                .into(),
        ),
        false => Progress::Done,
    })
}

/// Has another host's agent do something for this turn. That needs no lease, since it disrupts nothing there.
fn errand(turn: &Turn, by: &HostId, work: AgentWork, what: &str, cx: &Context<'_>) -> Progress {
    let id = format!("{}.{by}", cx.header.step_id(turn)).into();
    let enrolment = cx.world.hosts.get(by).map_or(0, |host| host.enrolment);
    let order = Order { lease: None, enrolment, timeout: BUILT_IN, env: Default::default() };
    let job = Job { id, host: turn.host.clone(), work: Work::Errand(by.clone(), order, work) };
    match cx.reports.get(&job.id) {
        Some(Report::Succeeded) => Progress::Done,
        Some(
            Report::Failed { message, .. } | Report::Unknown(message) | Report::Reverted(message),
        ) => Progress::Failed(format!("{what} failed: {message}")),
        Some(Report::Pending(_)) | None => Progress::Pending(Wait::For(what.into()), vec![job]),
    }
}

/// The healthy voters on other hosts. Those that the rollout has yet to take come last.
fn survivors<'a>(turn: &Turn, plane: &'a Plane, cx: &Context<'_>) -> Vec<(&'a HostId, &'a Member)> {
    let voters = plane.etcd().into_iter().flat_map(|etcd| etcd.healthy_voters());
    let placed = voters.filter_map(|member| Some((member.host.as_ref()?, member)));
    let mut others: Vec<_> = placed.filter(|(host, _)| **host != turn.host).collect();
    others.sort_by_key(|(host, _)| cx.servers_to_come.contains(host));
    others
}

pub(super) fn snapshot(turn: &Turn, cx: &Context<'_>) -> Progress {
    with_plane(turn, cx, |plane| {
        let alone = plane
            .member_on(&turn.host)
            .filter(|it| it.trouble.is_none())
            .map(|it| (&turn.host, it));
        match survivors(turn, plane, cx).first().copied().or(alone) {
            _ if turn.memory.etcd.is_none() => Progress::Done,
            Some((host, member)) => errand(
                turn,
                host,
                AgentWork::Snapshot,
                &format!("a snapshot of etcd on {}", member.name),
                cx,
            ),
            None => Progress::waiting("a healthy etcd member to take a snapshot"),
        }
    })
}

pub(super) fn repoint(turn: &Turn, cx: &Context<'_>) -> Progress {
    if api(turn, cx).is_none() {
        return Progress::Pending(Wait::Survey, Vec::new());
    }
    let found = references::to(turn, &Plane::of(&turn.origin.cluster, cx.world), cx.world);
    let stranded = found.etcd_clients.iter().filter(|(_, only)| *only);
    let stranded =
        stranded.map(|(node, _)| format!("the etcd endpoints of the API server on {node}"));
    let obstacles: Vec<_> = found.obstacles().into_iter().chain(stranded).collect();
    if !obstacles.is_empty() {
        return Progress::Pending(Wait::Repointing(obstacles), Vec::new());
    }
    let (mut jobs, mut nodes) = (Vec::new(), Vec::new());
    for dependant in found.dependants.into_iter().take(REPOINTED_AT_ONCE) {
        let (work, node) =
            (AgentWork::Repoint(dependant.instead.unwrap_or_default()), dependant.node);
        match errand(turn, &dependant.host.id, work, &format!("the repointing of {node}"), cx) {
            Progress::Pending(_, job) => jobs.extend(job),
            Progress::Done => {
                return Progress::Failed(format!(
                    "{node} was repointed, and still names this host"
                ));
            }
            failed => return failed,
        }
        nodes.push(node);
    }
    if nodes.is_empty() {
        return Progress::Done;
    }
    Progress::Pending(Wait::For(format!("other nodes to be repointed: {}", some_of(&nodes))), jobs)
}

pub(super) fn move_leader(turn: &Turn, cx: &Context<'_>) -> Progress {
    with_plane(turn, cx, |plane| {
        let leads = plane.member_on(&turn.host).is_some_and(|it| it.leader && it.trouble.is_none());
        match survivors(turn, plane, cx).first().filter(|_| leads) {
            Some((_, heir)) => {
                let what = format!("the move of etcd's leadership to {}", heir.name);
                errand(turn, &turn.host, AgentWork::MoveLeader(heir.id), &what, cx)
            }
            None => Progress::Done,
        }
    })
}

/// Done only when a survivor no longer lists the member.
pub(super) fn remove_member(turn: &Turn, cx: &Context<'_>) -> Progress {
    let Some(id) = turn.memory.member else { return Progress::Done };
    with_plane(turn, cx, |plane| {
        let is_listed = plane.etcd().is_some_and(|etcd| etcd.members.iter().any(|it| it.id == id));
        match survivors(turn, plane, cx).first() {
            None => Progress::waiting("etcd to have a quorum"),
            Some(_) if !is_listed => Progress::Done,
            Some((host, _)) => {
                let what = format!("the removal of etcd member {id}");
                errand(turn, host, AgentWork::RemoveMember(id), &what, cx)
                    .and_then(|| Progress::waiting(what))
            }
        }
    })
}

/// A host that has founded a cluster of its own looks healthy, and Ready, from where it stands.
pub(super) fn not_astray(turn: &Turn, cx: &Context<'_>) -> Progress {
    let own = cx.world.survey.etcd.get(&turn.host).and_then(|said| said.as_ref().ok());
    match own.map(|said| said.etcd).zip(turn.memory.etcd).filter(|_| is_fresh(turn, cx)) {
        Some((its, ours)) if its != ours => Progress::Failed(format!(
            "it runs etcd {its}, and the cluster's is {ours}, so it has founded a cluster of its own; stop it, and find what made it start afresh"
        )),
        _ => Progress::Done,
    }
}

/// The next server may start only when this one votes, has caught up, and serves the same cluster.
pub(super) fn serves(turn: &Turn, cx: &Context<'_>) -> Progress {
    with_plane(turn, cx, |plane| {
        let lacking = match plane.member_on(&turn.host) {
            _ if !turn.roles.etcd || turn.memory.etcd.is_none() => None,
            None => Some("etcd to list it as a member".to_owned()),
            Some(member) if member.learner => {
                Some("its etcd member to be promoted from learner".into())
            }
            Some(member) => {
                member.trouble.as_ref().map(|cause| format!("its etcd member to catch up: {cause}"))
            }
        };
        let api_server = || match (api(turn, cx), plane.api_server_on(&turn.host)) {
            (Some(api), _)
                if turn
                    .memory
                    .cluster_identity
                    .as_ref()
                    .is_some_and(|uid| *uid != api.identity) =>
            {
                Progress::Failed(
                    "the API serves another cluster than before: kube-system has a new UID".into(),
                )
            }
            _ if !turn.roles.control_plane => Progress::Done,
            (Some(api), Some(server)) => {
                match (&server.trouble, declared(turn, cx), skew::range(api)) {
                    (Some(cause), ..) => {
                        Progress::waiting(format!("its API server to be ready: {cause}"))
                    }
                    (_, Some(wanted), _) if !wanted.is_met_by(&server.version) => {
                        Progress::waiting(format!(
                            "its API server to be {wanted}, and not {}",
                            server.version
                        ))
                    }
                    (.., Some((oldest, newest))) if newest > oldest + 1 => {
                        Progress::Failed(format!(
                            "the API servers are of 1.{oldest} and 1.{newest}, and may be only one version apart"
                        ))
                    }
                    _ => Progress::Done,
                }
            }
            _ => Progress::waiting("its API server to be among the cluster's endpoints"),
        };
        not_astray(turn, cx).and_then(|| lacking.map_or_else(api_server, Progress::waiting))
    })
}

fn declared<'a>(turn: &Turn, cx: &Context<'a>) -> Option<&'a skew::Version> {
    cx.spec(turn)
        .kubernetes_version
        .as_ref()
        .filter(|_| cx.header.direction == Direction::Forward && turn.has_steps(cx.spec(turn)))
}

/// A worker is upgraded only once every API server has been.
pub(super) fn may_upgrade(turn: &Turn, cx: &Context<'_>) -> Progress {
    match declared(turn, cx).filter(|_| !turn.roles.is_server()) {
        Some(wanted) => kubelet_suits(turn, wanted.minor, cx),
        None => Progress::Done,
    }
}

/// After any change, since an update of the OS may bring a new kubelet with it.
pub(super) fn within_skew(turn: &Turn, node: &Node, cx: &Context<'_>) -> Progress {
    if let Some(wanted) =
        declared(turn, cx).filter(|wanted| !wanted.is_met_by(&node.kubelet_version))
    {
        return Progress::waiting(format!(
            "its kubelet to be {wanted}, and not {}",
            node.kubelet_version
        ));
    }
    match (node.minor_version(), turn.memory.kubelet_minor) {
        (Some(now), Some(before)) if now != before => kubelet_suits(turn, now, cx),
        _ => Progress::Done,
    }
}

fn kubelet_suits(turn: &Turn, kubelet: u32, cx: &Context<'_>) -> Progress {
    let Some((oldest, newest)) = api(turn, cx).and_then(skew::range) else {
        return Progress::Pending(Wait::Survey, Vec::new());
    };
    // The first server to be upgraded is ahead of the others, whatever one does.
    let oldest = if turn.roles.control_plane { newest } else { oldest };
    skew::of_kubelet(kubelet, (oldest, newest)).map_or(Progress::Done, |cause| {
        Progress::Failed(format!("{cause}; upgrade the servers first"))
    })
}
