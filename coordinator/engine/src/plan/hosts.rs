//! Whether one selected host can be changed at all: its role, its agent and its hooks.

use crate::finding::{Finding, refusal, warning};
use crate::host::binding::Binding;
use crate::host::{Distribution, Host, Mark};
use crate::kube::{Node, minor_version};
use crate::lifecycle::{Event, IllegalTransition, NodeOperation, OutcomeKind};
use crate::spec::{Method, Place, Program, RolloutSpec, Step, Uninstaller};
use crate::{NodeName, Observed, RolloutName, text};

/// The same for every distribution. Evictions of `policy/v1` and kubeadm's `v1beta3` files came with it.
const OLDEST_MINOR: u32 = 22;

/// A node that is down is skipped here, so that the run does not wait for it.
pub(super) fn check(
    op: &mut NodeOperation,
    spec: &RolloutSpec,
    taken_by: Option<&RolloutName>,
    observed: &Observed<'_>,
    findings: &mut Vec<Finding>,
) -> Result<(), IllegalTransition> {
    let name = &op.from.name.clone();
    let node = if op.method() == Method::Add { None } else { observed.node(&spec.cluster, name) };
    let host = observed.hosts.get(&op.host).filter(|host| host.connected);
    if let Some((check, message, remedy)) = obstacle(op, spec, host, node, observed) {
        findings.push(refusal(check, name, message, remedy));
    } else if let Some(host) = host {
        findings.extend(too_old(host, node, name));
        if op.method().leaves() {
            findings.extend(way_out(host, op, spec, observed));
        }
        findings.extend(programs(host, op, spec, observed));
        if observed.is_marked(&op.host, Mark::Held) {
            let message = format!("{name} is held, so the rollout will wait for it");
            findings.push(warning("held", name, message, format!("noderoll release {name}")));
        }
        if let Some(other) = taken_by {
            let message = format!("rollout {other} is changing {name}, and goes first");
            findings.push(warning("taken", name, message, format!("noderoll status {other}")));
        }
    } else if !op.action.is_confirmed_off() {
        let reason = "it was NotReady, with no connected agent".into();
        op.apply(Event::Cancelled(OutcomeKind::Skipped, reason), observed.now)?;
        let remedy = format!("`noderoll write-off {name}` frees its slot");
        findings.push(warning(
            "node-down",
            name,
            format!("{name} is down and will be skipped"),
            remedy,
        ));
    }
    Ok(())
}

/// What rules the host out altogether: the check, the message and the remedy. `host` is set if its agent is connected.
fn obstacle(
    op: &NodeOperation,
    spec: &RolloutSpec,
    host: Option<&Host>,
    node: Option<&Node>,
    observed: &Observed<'_>,
) -> Option<(&'static str, String, String)> {
    let (name, is_ready) = (&op.from.name, node.is_some_and(|node| node.ready));
    let found = |check, message: String, remedy: &str| Some((check, message, remedy.to_owned()));
    if op.hosts_coordinator && op.method().leaves() {
        let message =
            format!("the coordinator runs on {name}, and changes its own host only in place");
        return found("coordinator-host", message, "leave it out, or move the coordinator first");
    }
    if let Some(pool) = op.machine.as_ref().and_then(|machine| machine.pool.as_ref())
        && op.action.is_selected()
        && (spec.move_to.is_some() || spec.method == Method::Replace)
    {
        let message = format!("{name} is in pool {pool}, which decides what replaces it");
        return found("pool-member", message, &format!("noderoll delete-machines {pool} {name}"));
    }
    if let Some(Binding::Ambiguous(hosts)) =
        node.and(observed.bindings.binding_of(&spec.cluster, name))
    {
        let hosts = hosts.iter().map(|host| host.as_str()).collect::<Vec<_>>().join(" and ");
        let message = format!("it is unclear which host runs {name}: {hosts} cannot be told apart");
        let remedy = "give each machine its own /etc/machine-id, or delete the stale host; see `noderoll get hosts`";
        return found("ambiguous-host", message, remedy);
    }
    match host {
        _ if op.action.is_confirmed_off() && (is_ready || host.is_some()) => {
            let message = format!("{name} is under `confirmedOff`, but it is still running");
            found("not-off", message, "power it off, or let it be drained")
        }
        _ if op.action.is_confirmed_off() => None,
        None if is_ready || node.is_none() => {
            let remedy =
                "on the host, enrol the agent and run `systemctl enable --now noderoll-agent`";
            found("no-agent", format!("{name} has no connected agent"), remedy)
        }
        None if op.method() == Method::Remove => {
            let remedy = "if it is powered off for good, list it under `confirmedOff`";
            found("no-agent", format!("{name} is down"), remedy)
        }
        None => None,
        Some(host) => match &host.facts.installation_error {
            Some(error) => {
                let message = format!("the agent on {name} cannot read its installation: {error}");
                found("installation", message, "fix that on the host")
            }
            None if op.method() == Method::Add
                && (!host.is_spare() || observed.node_of(&host.id).is_some()) =>
            {
                let remedy = "use `method: Rejoin` with `moveTo`, or `Remove` it first";
                found("not-spare", format!("{name} is in a cluster already"), remedy)
            }
            None => None,
        },
    }
}

/// A host that has yet to join is judged by the program that it has, if it has one.
fn too_old(host: &Host, node: Option<&Node>, name: &NodeName) -> Option<Finding> {
    let installed = host.facts.installation.as_ref();
    let version = node.map(|it| &it.kubelet_version).or(installed.map(|it| &it.version))?;
    (minor_version(version)? < OLDEST_MINOR).then(|| {
        refusal(
            "too-old",
            name,
            format!(
                "{name} has Kubernetes {version}, and noderoll needs 1.{OLDEST_MINOR} or later"
            ),
            "upgrade it by other means first, or leave it out",
        )
    })
}

/// Whether the Cluster says enough for this host's distribution to leave.
fn way_out(
    host: &Host,
    op: &NodeOperation,
    spec: &RolloutSpec,
    observed: &Observed<'_>,
) -> Option<Finding> {
    let cluster = observed.clusters.get(&spec.cluster)?.spec;
    let distribution = observed.distribution(&spec.cluster, Some(host));
    if distribution == Distribution::Custom && spec.uninstall == Uninstaller::Script {
        let message = format!("{} leaves by a hook, so no vendor's script would run", op.from.name);
        return Some(refusal("distribution", &op.from.name, message, "leave `uninstall` out"));
    }
    let needs = match distribution {
        Distribution::Custom if cluster.custom.is_none() => "custom: {leave: HOOK, join: HOOK}",
        Distribution::Rke if cluster.rke.is_none() => "rke: {config: PATH}",
        Distribution::RancherDocker | Distribution::RancherSystemAgent
            if cluster.rancher.is_none() =>
        {
            "rancher: {url: URL, credential: NAME}"
        }
        _ => return None,
    };
    let message = format!(
        "{} is a {distribution} node, and Cluster {} does not say how one leaves",
        op.from.name, spec.cluster
    );
    Some(refusal("distribution", &op.from.name, message, format!("add `{needs}` to the Cluster")))
}

pub(super) fn programs(
    host: &Host,
    op: &NodeOperation,
    spec: &RolloutSpec,
    observed: &Observed<'_>,
) -> Vec<Finding> {
    let name = &op.from.name;
    let mut programs = if op.has_steps(spec) { spec.programs() } else { Vec::new() };
    if let (Some(machine), true) = (&op.machine, op.action.provisions()) {
        let steps = machine.template_spec.steps.iter().flat_map(Step::programs);
        programs.extend(steps.map(|(program, place)| (program.clone(), place)));
    }
    let custom = |cluster| observed.clusters.get(cluster)?.spec.custom.as_ref();
    if op.method().leaves() {
        programs.extend(
            custom(&op.from.cluster).map(|it| (Program::Hook(it.leave.clone()), it.run_on)),
        );
    }
    if op.method().joins() {
        programs
            .extend(custom(&op.to.cluster).map(|it| (Program::Hook(it.join.clone()), it.run_on)));
    }
    let mut findings = Vec::new();
    for (program, _) in programs.into_iter().filter(|(_, place)| *place == Place::Host) {
        let finding = match program {
            Program::Hook(hook) if !host.facts.hooks.contains(hook.as_str()) => {
                let hint = text::hint(hook.as_str(), host.facts.hooks.iter().map(String::as_str));
                refusal(
                    "missing-hook",
                    name,
                    format!("{name} has no hook {hook}{hint}"),
                    format!("install it as an executable, /etc/noderoll/hooks/{hook}"),
                )
            }
            Program::Script(_) if !host.facts.allow_scripts => refusal(
                "scripts-not-allowed",
                name,
                format!("{name} does not allow `run:` steps"),
                "install the commands as a hook, or enrol the host with --allow-scripts",
            ),
            _ => continue,
        };
        if !findings.contains(&finding) {
            findings.push(finding);
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Installation;

    #[test]
    fn a_node_or_a_spare_host_from_before_the_oldest_release_is_refused() {
        for (version, refused) in [("v1.21.14+k3s1", true), ("v1.22.4+k3s1", false), ("", false)] {
            let node = Node { kubelet_version: version.into(), ..Node::default() };
            assert_eq!(too_old(&Host::default(), Some(&node), &"w1".into()).is_some(), refused);
            let mut spare = Host::default();
            spare.facts.installation =
                Some(Installation { version: version.into(), ..Installation::default() });
            assert_eq!(too_old(&spare, None, &"w1".into()).is_some(), refused);
        }
    }
}
