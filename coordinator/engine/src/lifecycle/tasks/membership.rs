//! The tasks that take a host out of a cluster, and bring it into one.

use std::path::Path;

use super::steps::{environment, on_host, params};
use super::timeouts::{BUILT_IN, MEMBERSHIP};
use super::{Context, NotDone, TaskResult, control_plane, fail, node, reword, wait_for};
use crate::checks::{self, LocalVolume};
use crate::control_plane::Disruption;
use crate::host::{Distribution, Host, binding};
use crate::job::{
    AgentWork, Job, Joining, Preflight, SettingsFrom, Stopper, Stopping, Uninstalling, Volumes,
    Work,
};
use crate::kube::{NodeRef, Pod, Snapshot};
use crate::lifecycle::{Action, NodeOperation, Removal, Task};
use crate::node_patch::{self, SavedNodeMetadata};
use crate::spec::{CustomSpec, Method, NewAddress, Place, RolloutSpec, Uninstaller};
use crate::{HumanDuration, NodeName, Observed};

/// The host may first have to fetch its program and images from a peer.
const HOST_JOIN: HumanDuration = HumanDuration::minutes(15);

const CNI_CONFIG: &str = "/etc/cni/net.d";

pub fn volumes(spec: &RolloutSpec, snapshot: &Snapshot, node: &NodeName) -> Volumes {
    let mut volumes = Volumes::default();
    for LocalVolume { name, path, .. } in checks::local_volumes(snapshot, node) {
        let fate = if spec.discards(&name) { &mut volumes.discard } else { &mut volumes.keep };
        fate.extend(path.known().map(str::to_owned));
    }
    // The plan refuses two fates for one path, but a volume may have been made since.
    volumes
        .discard
        .retain(|path| !volumes.keep.iter().any(|kept| Path::new(kept) == Path::new(path)));
    // Configuration that no DaemonSet writes is the operator's own, and nothing would bring it back.
    let writes_it = |pod: &Pod| {
        pod.is_daemon() && pod.host_paths.iter().any(|path| Path::new(path).starts_with("/etc/cni"))
    };
    if spec.move_to.is_none() && !snapshot.pods.on(node).any(writes_it) {
        volumes.keep.push(CNI_CONFIG.into());
    }
    volumes
}

fn uninstalling(
    op: &NodeOperation,
    spec: &RolloutSpec,
    volumes: Volumes,
    observed: &Observed<'_>,
) -> Uninstalling {
    let leaving = op.saved.distribution;
    let keeps_distribution =
        op.to.cluster == op.from.cluster || observed.distribution(&op.to.cluster, None) == leaving;
    Uninstalling {
        entirely: op.method() == Method::Remove || !keeps_distribution,
        by_script: spec.uninstall == Uninstaller::Script,
        custom: leaving == Distribution::Custom,
        volumes,
    }
}

fn joining(op: &NodeOperation, host: &Host, observed: &Observed<'_>) -> Joining {
    let (to, saved) = (op.joins_as(), &op.saved);
    let was_here = saved.set_up_for.as_ref() == Some(&to.cluster);
    let has_same_os = host.enrollment == saved.enrollment;
    let settings = if was_here && has_same_os && host.facts.installation.is_some() {
        SettingsFrom::Itself
    } else if was_here && saved.has_settings {
        SettingsFrom::Saved
    } else if let Some((peer, node)) = observed.peer_for(&to.cluster, host, op.roles) {
        SettingsFrom::Peer(peer.id.clone(), node.name.clone())
    } else {
        SettingsFrom::Nowhere
    };
    let address = match to.address {
        Some(NewAddress::Fixed(address)) => address.to_string(),
        Some(NewAddress::Auto) | None => host.facts.addresses.first().cloned().unwrap_or_default(),
    };
    let server =
        if op.roles.is_server() { observed.join_server_for(&to.cluster, &host.id) } else { None };
    let distribution =
        if was_here { saved.distribution } else { observed.distribution(&to.cluster, None) };
    let was_elsewhere = saved.set_up_for.is_some() && !was_here;
    Joining {
        moving: was_elsewhere && has_same_os && saved.distribution == distribution,
        roles: op.roles,
        join_server: server.and_then(|(host, node)| Some((host, node.addresses.first()?.clone()))),
        distribution,
        cluster: to.cluster,
        node: to.name,
        address,
        new_address: to.address,
        settings,
    }
}

/// What to ask before anything is changed. `plan` asks the same.
pub(crate) fn preflight(
    op: &NodeOperation,
    spec: &RolloutSpec,
    host: &Host,
    observed: &Observed<'_>,
) -> Preflight {
    let mut preflight = Preflight {
        leave: None,
        join: op.method().joins().then(|| joining(op, host, observed)),
        steps_come_first: op.tasks().iter().any(|it| matches!(it, Task::Step(_) | Task::Undo(_))),
    };
    if let Some(NodeRef { cluster, node, .. }) = &op.saved.node
        && let Some(view) = observed.clusters.get(cluster)
        && op.method().leaves()
        && !op.is_detached()
    {
        let uninstalling = uninstalling(op, spec, volumes(spec, view.snapshot, node), observed);
        preflight.leave = Some((cluster.clone(), op.saved.distribution, uninstalling));
    }
    preflight
}

/// The host's record, which a job needs even while its agent is disconnected.
fn host<'a>(cx: &Context<'a>) -> TaskResult<&'a Host> {
    cx.observed.hosts.get(&cx.op.host).map_or_else(|| cx.connected_host(), Ok)
}

pub fn ask_preflight(cx: &Context<'_>) -> TaskResult {
    let work = Work::Preflight(preflight(cx.op, cx.spec, host(cx)?, cx.observed));
    cx.run(work, "the preflight checks for leaving and joining")
}

pub fn save_settings(cx: &Context<'_>) -> TaskResult {
    cx.run(Work::SaveSettings, "its settings to be saved")?;
    cx.save(|saved| saved.has_settings = true)
}

/// Also saves what the operator put on the Node, at the last moment that it can be read.
pub fn before_stop(cx: &Context<'_>) -> TaskResult {
    let op = cx.op;
    if op.action.cleans_revoked() {
        return cx.require_agent();
    }
    node::require_drained(cx)?;
    control_plane::guard_of(cx, Disruption::Leaves { for_good: !op.method().joins() })?;
    cx.require_agent()?;
    let Some(of) = node::attached(cx) else { return Ok(()) };
    let node = cx.node(of)?;
    if !op.roles.is_server() && cx.observed.is_server(&op.host, node) {
        return fail(
            "it has become an etcd or control-plane host; skip it, and apply a new rollout for it",
        );
    }
    // On the way back from a move, what was saved in the first cluster is what must be restored.
    let is_returning = of.cluster != op.to.cluster
        && op.saved.metadata.as_ref().is_some_and(|saved| saved.cluster == op.to.cluster);
    match node {
        Some(node) if !is_returning => {
            let mut metadata = SavedNodeMetadata::of(&of.cluster, node);
            if cx.op.to.address.is_some() {
                metadata.unpin_addresses(node);
            }
            if op.to.name != node.name {
                forget_name(&mut metadata, &node.name, cx.snapshot(&of.cluster)?);
            }
            cx.save(|it| it.metadata = Some(Box::new(metadata)))
        }
        _ => Ok(()),
    }
}

/// A storage driver labels its node with the node's name, and cannot register where that label has another.
fn forget_name(metadata: &mut SavedNodeMetadata, name: &NodeName, snapshot: &Snapshot) {
    let of_drivers = || snapshot.volumes.values().filter(|volume| volume.path.is_none());
    let is_topology = |key: &String| {
        of_drivers()
            .flat_map(|it| &it.affinity)
            .flat_map(|term| &term.labels.0)
            .any(|it| it.key == *key)
    };
    metadata.labels.retain(|key, value| value != name.as_str() || !is_topology(key));
}

pub fn stop(cx: &Context<'_>) -> TaskResult {
    if !cx.op.action.cleans_revoked() {
        control_plane::guard_again(cx)?;
    }
    let (server, etcd) = (cx.op.roles.is_server(), &cx.op.saved.etcd);
    let resigning = if etcd.is_one_of_two { etcd.member } else { None };
    let stop = |by| AgentWork::Stop(Stopping { by, server, resigning });
    let by = match custom_hooks(cx) {
        None => Stopper::Agent,
        Some(custom) if custom.run_on == Place::Host => Stopper::Hook(custom.leave.clone()),
        Some(custom) => {
            let tell_agent = |by| Work::Agent(params(cx, BUILT_IN), stop(by));
            let (before, after) = (Stopper::CoordinatorNext, Stopper::CoordinatorDone);
            let parts = [tell_agent(before), leave_hook_work(cx, custom), tell_agent(after)];
            let (what, node) = (format!("hook {}", custom.leave), &cx.op.from.name);
            return reword(in_sequence(cx, parts, &what), |message| {
                format!("leaving by {what} failed: {message}; see `noderoll logs {node}`")
            });
        }
    };
    on_host(cx, stop(by), BUILT_IN, "the shutdown of its kubelet")
}

/// Each part starts when the one before has succeeded. Those are still asked for, so that their reports are kept.
fn in_sequence(cx: &Context<'_>, parts: [Work; 3], what: &str) -> TaskResult {
    let mut jobs = Vec::new();
    for (part, work) in parts.into_iter().enumerate() {
        jobs.push(Job { id: cx.part_id(part), host: cx.op.host.clone(), work: work.clone() });
        match cx.run_part(part, work, what) {
            Err(NotDone::Waiting(wait, _)) => return Err(NotDone::Waiting(wait, jobs)),
            ended => ended?,
        }
    }
    Ok(())
}

/// A running server was guarded before its stop. One that is off has had no stop.
pub fn before_removal(cx: &Context<'_>) -> TaskResult {
    if !cx.op.action.is_confirmed_off() {
        return Ok(());
    }
    is_gone(cx)?;
    control_plane::guard(cx)
}

/// Finds the Node that is about to be deleted, and makes sure that a host which is confirmed off has not come back.
pub fn is_gone(cx: &Context<'_>) -> TaskResult {
    let (op, observed) = (cx.op, cx.observed);
    // The kubelet of a new or revoked host may have registered a Node at any moment until it was stopped.
    if let Some((cluster, node)) = observed.node_of(&op.host)
        && (op.action.provisions() || op.action.cleans_revoked())
    {
        cx.save(|saved| saved.node = Some(NodeRef::of(cluster, node)))?;
    }
    if let (Action::Remove(Removal::ConfirmedOff), Some(of)) = (op.action, &op.saved.node)
        && (cx.node(of)?.is_some_and(|node| node.ready) || observed.is_connected(&op.host))
    {
        return fail(format!(
            "{} is running again; take it out of `confirmedOff`, so that it is drained",
            of.node
        ));
    }
    Ok(())
}

pub fn leave_hook(cx: &Context<'_>) -> TaskResult {
    match custom_hooks(cx) {
        Some(custom) if custom.run_on == Place::Coordinator => {
            cx.run_logged(leave_hook_work(cx, custom), format!("hook {}", custom.leave))
        }
        _ => Ok(()),
    }
}

fn custom_hooks<'a>(cx: &Context<'a>) -> Option<&'a CustomSpec> {
    let cluster = cx.op.saved.set_up_for.as_ref().unwrap_or(&cx.op.from.cluster);
    cx.observed.clusters.get(cluster)?.spec.custom.as_ref()
}

fn leave_hook_work(cx: &Context<'_>, custom: &CustomSpec) -> Work {
    let hook = custom.leave.clone();
    Work::LocalHook { hook, env: environment(cx), timeout: MEMBERSHIP, rerunnable: false }
}

pub fn deregister(cx: &Context<'_>) -> TaskResult {
    let Some(of) = &cx.op.saved.node else { return Ok(()) };
    let work = Work::Deregister(of.clone(), cx.op.saved.distribution);
    cx.run_logged(work, "the removal of its Node")?;
    match cx.snapshot(&of.cluster)?.nodes.get(&of.node) {
        Some(node) if node.uid == of.uid => {
            wait_for("its Node to be deleted; a finalizer may be blocking that")
        }
        Some(_) => fail(format!(
            "Node {} was registered again, so a kubelet still runs; stop it and delete that Node",
            of.node
        )),
        None => cx.save(|saved| saved.node = None),
    }
}

pub fn uninstall(cx: &Context<'_>) -> TaskResult {
    let work = uninstalling(cx.op, cx.spec, cx.op.saved.volumes.clone(), cx.observed);
    on_host(cx, AgentWork::Uninstall(work), BUILT_IN, "the uninstall")
}

pub fn clean(cx: &Context<'_>) -> TaskResult {
    on_host(cx, AgentWork::Clean(cx.op.saved.volumes.clone()), BUILT_IN, "the cleaning")
}

pub fn before_join(cx: &Context<'_>) -> TaskResult {
    let (to, host) = (cx.op.joins_as(), cx.connected_host()?);
    let snapshot = cx.snapshot(&to.cluster)?;
    if let Some(NewAddress::Fixed(address)) = to.address
        && !host.facts.addresses.iter().any(|held| held.parse() == Ok(address))
    {
        let held = host.facts.addresses.join(", ");
        return fail(format!(
            "the host has the addresses {held}, and not {address}; a step must set $NODEROLL_NEW_ADDRESS"
        ));
    }
    if let Some(node) = snapshot.nodes.get(&to.name)
        && cx.op.saved.node.as_ref().is_none_or(|ours| ours.uid != node.uid)
        && !node.machine_id.is_empty()
        && !binding::same_machine(host, node)
    {
        return fail(format!(
            "another machine has a Node named {} in cluster {}; remove it, then retry",
            to.name, to.cluster
        ));
    }
    control_plane::guard_of(cx, Disruption::Joins)
}

/// The Node gets its labels, taints and cordon as soon as it appears, while the join may still be running.
pub fn join(cx: &Context<'_>) -> TaskResult {
    control_plane::require_same_etcd(cx)?;
    let host = host(cx)?;
    let joining = joining(cx.op, host, cx.observed);
    let (cluster, distribution) = (joining.cluster.clone(), joining.distribution);
    let registered = cx.snapshot(&cluster).ok().and_then(|it| it.nodes.get(&joining.node));
    let restored = match registered {
        _ if cx.op.nodeless => Ok(()),
        Some(node) => {
            let of = NodeRef::of(&cluster, node);
            cx.save(|saved| saved.node = Some(of.clone()))?;
            let metadata = cx.op.saved.metadata.as_deref().filter(|it| it.cluster == cluster);
            node::patch(cx, &of, node_patch::restore(node, metadata, cx.meta.name.as_str()))
        }
        None => wait_for(format!("Node {} to register in cluster {cluster}", joining.node)),
    };
    let mut joined = cx.run_logged(Work::Join(params(cx, HOST_JOIN), joining), "the join");
    if let (Err(NotDone::Waiting(_, jobs)), Err(NotDone::Waiting(_, patch))) =
        (&mut joined, &restored)
    {
        jobs.extend_from_slice(patch);
    }
    joined.and(restored)?;
    cx.save(|saved| {
        saved.set_up_for = Some(cluster);
        saved.distribution = distribution;
        saved.enrollment = host.enrollment;
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::{Kind, Node, NodeTerm, Owner, Volume};
    use crate::spec::VolumeName;

    /// w1, with two volumes on one path, one on another, and one of TopoLVM's.
    fn with_volumes() -> (Snapshot, NodeName) {
        let (mut snapshot, name) = (Snapshot::default(), NodeName::from("w1"));
        let labels =
            ["topology.topolvm.io/node", "asset"].map(|key| (key.into(), "w1".into())).into();
        snapshot.nodes.insert(name.clone(), Node { name: name.clone(), labels, ..Node::default() });
        let labels = "topology.topolvm.io/node=w1".parse().unwrap();
        let affinity = vec![NodeTerm { labels, name: Vec::new() }];
        for (name, path) in
            [("a", Some("/srv/x")), ("b", Some("/srv/x/")), ("c", Some("/srv/y")), ("lvm", None)]
        {
            let (path, affinity) = (path.map(str::to_owned), affinity.clone());
            snapshot.volumes.insert(name.into(), Volume { path, affinity, ..Volume::default() });
        }
        (snapshot, name)
    }

    #[test]
    fn only_a_path_that_no_kept_volume_has_is_deleted() {
        let (snapshot, node) = with_volumes();
        let discard = ["a", "c", "lvm"].map(|name| VolumeName { volume: name.into() }).into();
        let fates = volumes(&RolloutSpec { discard, ..RolloutSpec::default() }, &snapshot, &node);
        assert_eq!(fates.keep, ["/srv/x/", CNI_CONFIG]);
        assert_eq!(fates.discard, ["/srv/y"]);
    }

    #[test]
    fn a_renamed_node_loses_its_storage_drivers_label_and_no_other() {
        let (snapshot, name) = with_volumes();
        let mut metadata = SavedNodeMetadata::of(&"default".into(), &snapshot.nodes[&name]);
        forget_name(&mut metadata, &name, &snapshot);
        assert_eq!(Vec::from_iter(metadata.labels.keys()), ["asset"]);
    }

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
