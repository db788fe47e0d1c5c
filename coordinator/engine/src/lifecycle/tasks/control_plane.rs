//! The tasks that only a control-plane or etcd host has. Each goes by a probe that began after the task was reached.

use super::timeouts::BUILT_IN;
use super::{Context, NotDone, TaskResult, emit, fail, reword, wait_for};
use crate::control_plane::{ControlPlane, Disruption, Member, ServerChange, references, skew};
use crate::job::{AgentWork, Report, StepParams, Work};
use crate::kube::{Node, Version};
use crate::lifecycle::{Direction, Event};
use crate::probe::ApiProbe;
use crate::text::some_of;
use crate::{HostId, Wait};

/// Each restarts a kubelet, which then lists its pods afresh.
const REPOINTED_AT_ONCE: usize = 20;

fn is_probe_fresh(cx: &Context<'_>) -> bool {
    cx.observed.probe.began_at >= cx.op.reached_at
}

fn control_plane(cx: &Context<'_>) -> TaskResult<ControlPlane> {
    if !is_probe_fresh(cx) {
        return Err(Wait::Probe.into());
    }
    Ok(ControlPlane::of(&cx.op.from.cluster, cx.observed))
}

fn api<'a>(cx: &Context<'a>) -> Option<&'a ApiProbe> {
    if is_probe_fresh(cx) { cx.observed.probe.api_of(&cx.op.to.cluster) } else { None }
}

pub fn guard(cx: &Context<'_>) -> TaskResult {
    guard_of(cx, cx.op.server_change(cx.spec).disruption)
}

/// Asks the guard, and saves what the control plane must still be afterwards.
pub fn guard_of(cx: &Context<'_>, disruption: Disruption) -> TaskResult {
    let change = ServerChange { disruption, ..cx.op.server_change(cx.spec) };
    let Some(plane) = ask_guard(cx, &change)? else { return Ok(()) };
    let (etcd, member) = (plane.etcd(), plane.member_on(&cx.op.host));
    cx.save(|saved| {
        let saved = &mut saved.etcd;
        saved.id = saved.id.or(etcd.map(|etcd| etcd.id));
        saved.cluster_uid = saved.cluster_uid.take().or(api(cx).map(|api| api.identity.clone()));
        saved.member = member.map(|member| member.id);
        saved.is_one_of_two = member.is_some_and(|it| !it.learner)
            && etcd.is_some_and(|etcd| etcd.voters().count() == 2);
    })
}

/// Gives the control plane that allowed the change, or `None` if there was no need to ask.
fn ask_guard(cx: &Context<'_>, change: &ServerChange<'_>) -> TaskResult<Option<ControlPlane>> {
    let (op, observed) = (cx.op, cx.observed);
    if !op.roles.is_server() {
        return Ok(None);
    }
    let plane = control_plane(cx)?;
    // A host that is half changed and down is best brought back. A member that is only silent may still vote.
    let may_vote = observed.installation(&op.host).is_some_and(|it| it.etcd)
        && !observed.probe.stopped.contains(&op.host);
    let is_down = !may_vote && !plane.depends_on(&op.host);
    if change.disruption == Disruption::Restarts && op.has_changed_host && is_down {
        return Ok(None);
    }
    plane.permits(change).map_err(Wait::Guard)?;
    Ok(Some(plane))
}

/// A step that has started may not have reached its host, if the agent was disconnected or the leader has changed.
/// Another member may have died meanwhile, so the step is held back until the guard has been asked again.
pub fn guard_again(cx: &Context<'_>) -> TaskResult {
    let observed = cx.observed;
    let has_ended = cx.report().is_some_and(|report| !matches!(report, Report::Pending(_)));
    match cx.op.started() {
        _ if has_ended || !cx.op.roles.is_server() => Ok(()),
        Some(started) if started.guard_is_stale => {
            cx.require_agent()?;
            ask_guard(cx, &cx.op.server_change(cx.spec))?;
            emit(Event::GuardPassed { at: observed.now.max(observed.leader_since) })
        }
        Some(it) if it.at < observed.leader_since || !observed.is_connected(&cx.op.host) => {
            emit(Event::GuardExpired)
        }
        _ => Ok(()),
    }
}

/// Has the agent of `peer` do something for this operation. That needs no lease, since it disrupts nothing there.
fn on_peer(cx: &Context<'_>, peer: &HostId, work: AgentWork, what: &str) -> TaskResult {
    let enrollment = cx.observed.hosts.get(peer).map_or(0, |host| host.enrollment);
    let params = StepParams { lease: None, enrollment, timeout: BUILT_IN, env: Default::default() };
    let ended = cx.run_part(peer, Work::OnPeer(peer.clone(), params, work), what);
    reword(ended, |message| format!("{what} failed: {message}"))
}

/// A healthy voter on another host: if possible, one that the run is done with.
fn survivor<'a>(cx: &Context<'_>, plane: &'a ControlPlane) -> Option<(&'a HostId, &'a Member)> {
    let voters = plane.etcd()?.healthy_voters();
    let placed = voters.filter_map(|member| Some((member.host.as_ref()?, member)));
    let others = placed.filter(|(host, _)| **host != cx.op.host);
    others.min_by_key(|(host, _)| cx.run.servers_to_come.contains(host))
}

pub fn snapshot(cx: &Context<'_>) -> TaskResult {
    let (plane, host) = (control_plane(cx)?, &cx.op.host);
    if cx.op.saved.etcd.id.is_none() {
        return Ok(());
    }
    let own = plane.member_on(host).filter(|it| it.error.is_none()).map(|it| (host, it));
    let Some((host, member)) = survivor(cx, &plane).or(own) else {
        return wait_for("a healthy etcd member to take a snapshot");
    };
    on_peer(cx, host, AgentWork::Snapshot, &format!("a snapshot of etcd on {}", member.name))
}

pub fn repoint(cx: &Context<'_>) -> TaskResult {
    api(cx).ok_or(Wait::Probe)?;
    let (op, plane) = (cx.op, control_plane(cx)?);
    let found = references::to(&op.host, &op.from.cluster, &op.from.name, &plane, cx.observed);
    let mut obstacles = found.obstacles();
    for (node, _) in found.etcd_clients.iter().filter(|(_, names_no_other)| *names_no_other) {
        obstacles.push(format!("the etcd endpoints of the API server on {node}"));
    }
    if !obstacles.is_empty() {
        return Err(Wait::Repointing(obstacles).into());
    }
    let (mut jobs, mut nodes) = (Vec::new(), Vec::new());
    for dependent in found.dependents.into_iter().take(REPOINTED_AT_ONCE) {
        let (work, node) =
            (AgentWork::Repoint(dependent.instead.unwrap_or_default()), dependent.node);
        match on_peer(
            cx,
            &dependent.host.id,
            work,
            &format!("{node} to switch to another API server address"),
        ) {
            Err(NotDone::Waiting(_, job)) => jobs.extend(job),
            Ok(()) => {
                return fail(format!(
                    "{node} was given another API server address, but still uses this host's"
                ));
            }
            failed => return failed,
        }
        nodes.push(node);
    }
    if nodes.is_empty() {
        return Ok(());
    }
    let wait = Wait::For(format!(
        "other nodes to switch to another API server address: {}",
        some_of(&nodes)
    ));
    Err(NotDone::Waiting(wait, jobs))
}

pub fn move_leader(cx: &Context<'_>) -> TaskResult {
    let (plane, host) = (control_plane(cx)?, &cx.op.host);
    let leads = plane.member_on(host).is_some_and(|it| it.leader && it.error.is_none());
    match survivor(cx, &plane) {
        Some((_, next)) if leads => {
            let what = format!("the move of etcd's leadership to {}", next.name);
            on_peer(cx, host, AgentWork::MoveLeader(next.id), &what)
        }
        _ => Ok(()),
    }
}

/// It is done only when a survivor no longer lists the member.
pub fn remove_member(cx: &Context<'_>) -> TaskResult {
    let Some(id) = cx.op.saved.etcd.member else { return Ok(()) };
    let plane = control_plane(cx)?;
    let Some((host, _)) = survivor(cx, &plane) else { return wait_for("etcd to have a quorum") };
    if !plane.etcd().is_some_and(|etcd| etcd.members.iter().any(|it| it.id == id)) {
        return Ok(());
    }
    let what = format!("the removal of etcd member {id}");
    on_peer(cx, host, AgentWork::RemoveMember(id), &what)?;
    wait_for(what)
}

/// A host that has founded a cluster of its own looks healthy, and Ready, from where it stands.
pub fn require_same_etcd(cx: &Context<'_>) -> TaskResult {
    match (cx.observed.probe.etcd.get(&cx.op.host), cx.op.saved.etcd.id) {
        (Some(Ok(own)), Some(ours)) if own.etcd != ours && is_probe_fresh(cx) => fail(format!(
            "it runs etcd {}, and the cluster's is {ours}, so it has founded a cluster of its own; stop it, and find out why it did not join the existing one",
            own.etcd
        )),
        (Some(Ok(own)), Some(_)) if cx.observed.probe.is_stray(own) && is_probe_fresh(cx) => fail(
            "it is the only member of its etcd, so it has founded a cluster of its own; stop it, and find out why it did not join the existing one",
        ),
        _ => Ok(()),
    }
}

/// The next server may start only when this one votes, has caught up, and serves the same cluster.
pub fn verify(cx: &Context<'_>) -> TaskResult {
    let (op, plane, api) = (cx.op, control_plane(cx)?, api(cx));
    require_same_etcd(cx)?;
    if op.roles.etcd && op.saved.etcd.id.is_some() {
        match plane.member_on(&op.host) {
            None => return wait_for("etcd to list it as a member"),
            Some(Member { learner: true, .. }) => {
                return wait_for("its etcd member to be promoted from learner");
            }
            Some(Member { error: Some(cause), .. }) => {
                return wait_for(format!("its etcd member to catch up: {cause}"));
            }
            Some(_) => {}
        }
    }
    if api.zip(op.saved.etcd.cluster_uid.as_ref()).is_some_and(|(api, uid)| api.identity != *uid) {
        return fail(
            "the API server belongs to a different cluster now: kube-system has a new UID",
        );
    }
    if !op.roles.control_plane {
        return Ok(());
    }
    let Some((api, server)) = api.zip(plane.api_server_on(&op.host)) else {
        return wait_for("its API server to be among the cluster's endpoints");
    };
    match (&server.error, wanted_version(cx), skew::range(api)) {
        (Some(cause), ..) => wait_for(format!("its API server to be ready: {cause}")),
        (_, Some(wanted), _) if !wanted.is_met_by(&server.version) => {
            wait_for(format!("its API server to be {wanted}, and not {}", server.version))
        }
        (.., Some((oldest, newest))) if newest > oldest + 1 => fail(format!(
            "the API servers are of 1.{oldest} and 1.{newest}, and may be only one version apart"
        )),
        _ => Ok(()),
    }
}

fn wanted_version<'a>(cx: &Context<'a>) -> Option<&'a Version> {
    let is_upgraded = cx.meta.direction == Direction::Forward && cx.op.has_steps(cx.spec);
    if is_upgraded && !cx.op.is_being_readmitted() {
        cx.spec.kubernetes_version.as_ref()
    } else {
        None
    }
}

/// A worker is upgraded only once every API server has been.
pub fn require_servers_upgraded(cx: &Context<'_>) -> TaskResult {
    match wanted_version(cx) {
        Some(wanted) if !cx.op.roles.is_server() => require_kubelet_suits(cx, wanted.minor),
        _ => Ok(()),
    }
}

/// This is checked after any change, since an update of the OS may bring a new kubelet with it.
pub fn require_version_skew(cx: &Context<'_>, node: &Node) -> TaskResult {
    let running = &node.kubelet_version;
    if let Some(wanted) = wanted_version(cx).filter(|wanted| !wanted.is_met_by(running)) {
        return wait_for(format!("its kubelet to be {wanted}, and not {running}"));
    }
    match (node.minor_version(), cx.op.saved.kubelet_minor) {
        (Some(now), Some(before)) if now != before => {
            // A new kubelet may restart the API server beside it, whose version is unknown meanwhile.
            if cx.op.roles.control_plane {
                verify(cx)?;
            }
            require_kubelet_suits(cx, now)
        }
        _ => Ok(()),
    }
}

fn require_kubelet_suits(cx: &Context<'_>, minor: u32) -> TaskResult {
    let (oldest, newest) = api(cx).and_then(skew::range).ok_or(Wait::Probe)?;
    // The first server to be upgraded is bound to be ahead of the others.
    let oldest = if cx.op.roles.control_plane { newest } else { oldest };
    match skew::of_kubelet(minor, (oldest, newest)) {
        Some(cause) => fail(format!("{cause}; upgrade the control plane first")),
        None => Ok(()),
    }
}
