//! Walks the guard through every server of a plan, as the control plane would be by then.

use crate::control_plane::{ControlPlane, Datastore, Member, Tally, references, skew};
use crate::finding::{Check, Finding, refusal, warning};
use crate::host::{Distribution, Storage};
use crate::kube::minor_version;
use crate::lifecycle::NodeOperation;
use crate::probe::ApiServer;
use crate::spec::{Method, RolloutSpec, Uninstaller};
use crate::{NodeName, Observed, some_of};

/// etcd's voters at one point of the rollout.
#[derive(Debug, PartialEq)]
pub struct QuorumStep {
    pub when: String,
    pub tally: Tally,
}

pub(super) fn check(
    going: &[NodeOperation],
    spec: &RolloutSpec,
    observed: &Observed<'_>,
    findings: &mut Vec<Finding>,
) -> Vec<QuorumStep> {
    let now = ControlPlane::of(&spec.cluster, observed);
    findings.extend(versions(going, spec, &now, observed));
    let (mut plane, mut steps) = (now.clone(), Vec::new());
    for op in going.iter().filter(|op| op.roles.is_server()) {
        let name = &op.from.name;
        if steps.is_empty() {
            steps.extend(tally(&plane, "now".into()));
        }
        findings.extend(unsupported(op, spec, &now, observed));
        if let Err(reason) = plane.permits(&op.server_change(spec)) {
            findings.push(refusal(&reason.check(), name, reason.to_string(), reason.remedy()));
            break;
        }
        if op.method() != Method::Add {
            findings.extend(pointers(op, &now, observed));
        }
        rehearse(op, &mut plane, &mut steps);
    }
    steps
}

fn tally(plane: &ControlPlane, when: String) -> Option<QuorumStep> {
    plane.etcd().map(|etcd| QuorumStep { when, tally: etcd.tally() })
}

/// Takes the host out and, unless it goes for good, brings it back healthy.
fn rehearse(op: &NodeOperation, plane: &mut ControlPlane, steps: &mut Vec<QuorumStep>) {
    let (host, name) = (Some(op.host.clone()), &op.from.name);
    let returns = op.method() != Method::Remove;
    plane.api_servers.retain(|(on, _)| *on != host);
    plane
        .api_servers
        .extend((returns && op.roles.control_plane).then(|| (host.clone(), ApiServer::default())));
    let mut change = |member: Option<Option<String>>, when: String| {
        if let Datastore::Etcd(etcd) = &mut plane.datastore {
            etcd.members.retain(|member| member.host != host);
            let as_member = |error| Member {
                name: name.to_string(),
                host: host.clone(),
                error,
                ..Member::default()
            };
            etcd.members.extend(member.map(as_member));
        }
        steps.extend(tally(plane, when));
    };
    match op.method() {
        _ if !op.roles.etcd => return,
        Method::Add => return change(Some(None), format!("with {}", op.to.name)),
        Method::InPlace => change(Some(Some(String::new())), format!("while {name} is down")),
        _ => change(None, format!("without {name}")),
    }
    if returns {
        change(Some(None), format!("with {} back", op.to.name));
    }
}

fn unsupported(
    op: &NodeOperation,
    spec: &RolloutSpec,
    plane: &ControlPlane,
    observed: &Observed<'_>,
) -> Option<Finding> {
    let (name, host) = (&op.from.name, observed.hosts.get(&op.host));
    let distribution =
        observed.distribution(&spec.cluster, if op.method() == Method::Add { None } else { host });
    let api = observed.probe.api_of(&spec.cluster);
    let is_unclear =
        |it: &crate::host::Installation| it.control_plane && it.storage == Storage::Unknown;
    let (check, message, remedy) = match distribution {
        _ if observed.installation(&op.host).is_some_and(is_unclear)
            && !op.action.is_confirmed_off() =>
        {
            (
                "datastore",
                format!("the agent on {name} cannot tell which datastore its API server uses"),
                "start its API server, or fix its configuration".to_owned(),
            )
        }
        _ if op.action.is_confirmed_off() && !op.has_driver() && plane.depends_on(&op.host) => (
            "not-off",
            format!("{name} is under `confirmedOff`, but its etcd or API server still answers"),
            "power it off".into(),
        ),
        _ if op.method() == Method::InPlace => return None,
        _ if spec.move_to.is_some() => (
            "server",
            format!("{name} is a control-plane or etcd node, and cannot move to another cluster"),
            "`Remove` it, and then `Add` it there".into(),
        ),
        _ if spec.uninstall == Uninstaller::Script => (
            "server",
            format!("the vendor's script would delete the etcd snapshots on {name}"),
            "leave `uninstall: Script` out".into(),
        ),
        Distribution::Rke | Distribution::RancherDocker | Distribution::RancherSystemAgent => (
            "server",
            format!("{name} is a {distribution} server, which noderoll changes only in place"),
            "use `method: InPlace`, or give the Cluster `custom` hooks".into(),
        ),
        Distribution::Custom => return None,
        _ if op.nodeless || observed.installation(&op.host).is_some_and(|it| it.etcd_service) => (
            "server",
            format!(
                "etcd is a service of its own on {name}, and only your hooks know how it leaves and joins"
            ),
            "add `custom: {leave: HOOK, join: HOOK}` to the Cluster".into(),
        ),
        _ if !op.method().joins() => return None,
        _ if op.method() == Method::Rejoin && only_its_agent_says_so(op, observed) => (
            "server",
            format!(
                "only its agent says that {name} is a server, and it would be given a server's credentials"
            ),
            format!(
                "if it is one, `kubectl label node {name} node-role.kubernetes.io/control-plane=`; \
                 if not, `noderoll delete host {}`",
                op.host
            ),
        ),
        Distribution::Kubeadm if api.is_some_and(|api| api.lacks_endpoint) => (
            "control-plane-endpoint",
            "kubeadm joins no server to a cluster that has no `controlPlaneEndpoint`".into(),
            "set it, to a load balancer, in the ConfigMap kube-system/kubeadm-config".into(),
        ),
        _ => {
            let mut theirs: Vec<_> = observed
                .servers(&spec.cluster)
                .map(|(host, node)| observed.roles(&host, Some(node)))
                .collect();
            if theirs.iter().any(|roles| roles.is_like(op.roles)) {
                return None;
            }
            let example =
                theirs.pop().map(|roles| format!(", such as [{roles}]")).unwrap_or_default();
            (
                "roles",
                format!("no server of the cluster has the roles {}", op.roles),
                format!("give it a server's `roles`{example}"),
            )
        }
    };
    Some(refusal(check, name, message, remedy))
}

/// Whoever has a worker's key can report any facts, but cannot label its Node or be listed as an API server.
fn only_its_agent_says_so(op: &NodeOperation, observed: &Observed<'_>) -> bool {
    let Some((cluster, node)) = observed.node_of(&op.host) else { return false };
    let mut api_servers = observed.probe.api_of(cluster).into_iter().flat_map(|api| &api.servers);
    let is_on_node =
        |it: &ApiServer| it.address == node.name.as_str() || node.addresses.contains(&it.address);
    !Observed::labelled_roles(node).is_server() && !api_servers.any(is_on_node)
}

fn pointers(op: &NodeOperation, plane: &ControlPlane, observed: &Observed<'_>) -> Vec<Finding> {
    const CHECK: &str = "points-at-server";
    let (name, found) =
        (&op.from.name, references::to(&op.host, &op.from.cluster, &op.from.name, plane, observed));
    let (leaves, mut findings) = (op.method().leaves(), Vec::new());
    for obstacle in found.obstacles() {
        let (message, remedy) = (
            format!("{obstacle} points at {name}"),
            "point it at a load balancer in front of the servers",
        );
        findings.push(if leaves {
            refusal(CHECK, name, message, remedy)
        } else {
            warning(CHECK, name, message, remedy)
        });
    }
    let mut warn = |nodes: Vec<&NodeName>, what: &str, remedy: &str| {
        if !nodes.is_empty() {
            findings.push(warning(
                CHECK,
                name,
                format!("{name} is {what} {}", some_of(&nodes)),
                remedy,
            ));
        }
    };
    let remedy = if leaves {
        "nothing; they are given another address before it leaves"
    } else {
        "expect them to be NotReady while it is down"
    };
    warn(found.dependents.iter().map(|it| it.node).collect(), "the server address of", remedy);
    if leaves {
        warn(
            found.etcd_clients.iter().map(|(node, _)| *node).collect(),
            "an etcd endpoint of the API server on",
            "have your hooks update `--etcd-servers`",
        );
    }
    if found.our_kubeconfig && plane.api_servers_without(&op.host).next().is_some() {
        let message = format!("the coordinator's kubeconfig points at {name}");
        findings.push(warning(
            CHECK,
            name,
            message,
            "nothing; the coordinator fails over to another API server",
        ));
    }
    findings
}

fn versions(
    going: &[NodeOperation],
    spec: &RolloutSpec,
    plane: &ControlPlane,
    observed: &Observed<'_>,
) -> Option<Finding> {
    let wanted = spec.kubernetes_version.as_ref()?;
    let refuse = |message: String, remedy: &str| {
        Some(refusal(&Check::VersionSkew.to_string(), wanted, message, remedy))
    };
    let api = observed.probe.api_of(&spec.cluster);
    let Some((oldest, newest)) = api.and_then(skew::range) else {
        return refuse(
            "the API servers' versions are unknown".into(),
            "see `noderoll get clusters`",
        );
    };
    let (target, goes) =
        (wanted.minor, |host: &crate::HostId| going.iter().any(|op| op.host == *host));
    if target > oldest + 1 {
        return refuse(
            format!("an API server is of 1.{oldest}, and no minor version may be skipped"),
            &format!("go to 1.{} first", oldest + 1),
        );
    }
    if target < newest && going.iter().any(|op| op.roles.control_plane) {
        return refuse(
            format!("an API server is of 1.{newest}, and Kubernetes supports no downgrade"),
            "restore a snapshot, if you must go back",
        );
    }
    let staying = plane.api_servers.iter().filter(|(on, _)| !on.as_ref().is_some_and(goes));
    let oldest = match staying.filter_map(|(_, server)| minor_version(&server.version)).min() {
        _ if !going.iter().any(|op| op.roles.control_plane) => oldest,
        left_out => left_out.unwrap_or(target),
    };
    if let Some(cause) = skew::of_kubelet(target, (oldest, newest))
        && going.iter().any(|op| !op.roles.is_server())
    {
        return refuse(
            format!("with the servers that it selects, {cause}"),
            "select every server too",
        );
    }
    let nodes = observed.clusters.get(&spec.cluster)?.snapshot.nodes.values();
    let (node, cause) = nodes
        .filter_map(|node| Some((node, node.minor_version().filter(|minor| *minor < target)?)))
        .find_map(|(node, minor)| Some((node, skew::of_kubelet(minor, (target, target))?)))?;
    refuse(format!("on {}, {cause}", node.name), "upgrade that node first")
}
