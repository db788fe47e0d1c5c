//! Whether one selected host can be changed at all: its role, its agent and its hooks.

use super::{refusal, warning};
use crate::binding::Claim;
use crate::checks::Finding;
use crate::cluster::Node;
use crate::host::{Distribution, Host, Mark};
use crate::rollout::{Part, Turn, Verdict};
use crate::servers::skew;
use crate::spec::{Method, Place, Program, RolloutSpec, Step, Uninstaller};
use crate::{NodeName, RolloutName, World, suggest};

/// The same for every distribution. Evictions of `policy/v1` and kubeadm's `v1beta3` files came with it.
const OLDEST_MINOR: u32 = 22;

pub(super) fn check(
    turn: &mut Turn,
    spec: &RolloutSpec,
    taken_by: Option<&RolloutName>,
    world: &World<'_>,
    findings: &mut Vec<Finding>,
) {
    let name = turn.origin.name.clone();
    let node = world.node(&spec.cluster, &name).filter(|_| turn.method != Method::Add);
    let host = world.hosts.get(&turn.host).filter(|host| host.connected);
    let mut refuse = |check, message: String, remedy: &str| {
        findings.push(refusal(check, &name, message, remedy))
    };

    if turn.hosts_coordinator && turn.method.leaves() {
        let message =
            format!("the coordinator runs on {name}, and changes its own host only in place");
        return refuse("coordinator-host", message, "leave it out, or move the coordinator first");
    }
    if let Some(pool) =
        turn.machine.as_ref().and_then(|machine| machine.pool.as_ref()).filter(|_| {
            turn.part == Part::Selected
                && (spec.move_to.is_some() || spec.method == Method::Replace)
        })
    {
        return refuse(
            "pool-member",
            format!("{name} is in pool {pool}, which decides what replaces it"),
            &format!("noderoll delete-machines {pool} {name}"),
        );
    }
    if let Some(Claim::Ambiguous(hosts)) =
        node.and_then(|_| world.bindings.claim_on(&spec.cluster, &name))
    {
        let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
        let message = format!(
            "it is unclear which host runs {name}: the evidence of {} is not unique",
            hosts.join(" and ")
        );
        return refuse(
            "ambiguous-host",
            message,
            "give each machine its own /etc/machine-id, or `noderoll delete host ID` a stale one",
        );
    }
    let alive = node.is_some_and(|node| node.ready);
    if turn.confirmed_off {
        if alive || host.is_some() {
            refuse(
                "not-off",
                format!("{name} is under `confirmedOff`, but it is still running"),
                "power it off, or let it be drained",
            );
        }
        return;
    }
    let Some(host) = host else {
        let remedy =
            "on the host, run `noderoll-agent enroll` and `systemctl enable --now noderoll-agent`";
        match turn.method {
            _ if alive || node.is_none() => {
                refuse("no-agent", format!("{name} has no connected agent"), remedy)
            }
            Method::Remove => refuse(
                "no-agent",
                format!("{name} is down"),
                "if it is powered off for good, list it under `confirmedOff`",
            ),
            _ => {
                turn.back_out(
                    Verdict::Skipped,
                    "it was NotReady, with no connected agent",
                    world.now,
                );
                findings.push(warning(
                    "node-down",
                    &name,
                    format!("{name} is down and will be skipped"),
                    format!("`noderoll write-off {name}` frees its slot"),
                ));
            }
        }
        return;
    };

    if let Some(error) = host.facts.installation_error.as_ref() {
        return refuse(
            "installation",
            format!("the agent on {name} cannot read its installation: {error}"),
            "mend that on the host",
        );
    }
    if turn.method == Method::Add && (!host.is_spare() || world.node_of(&host.id).is_some()) {
        return refuse(
            "not-spare",
            format!("{name} is in a cluster already"),
            "use `method: Rejoin` with `moveTo`, or `Remove` it first",
        );
    }
    findings.extend(too_old(host, node, &name));
    if turn.method.leaves() {
        findings.extend(way_out(host, turn, spec, world));
    }
    findings.extend(programs(host, turn, spec, world));
    if world.is_marked(&turn.host, Mark::Held) {
        findings.push(warning(
            "held",
            &name,
            format!("{name} is held, so the rollout will wait for it"),
            format!("noderoll release {name}"),
        ));
    }
    if let Some(other) = taken_by {
        findings.push(warning(
            "taken",
            &name,
            format!("rollout {other} is changing {name}, and goes first"),
            format!("noderoll status {other}"),
        ));
    }
}

/// A host that has yet to join is judged by the program that it has, if it has one.
fn too_old(host: &Host, node: Option<&Node>, name: &NodeName) -> Option<Finding> {
    let installed = host.facts.installation.as_ref();
    let version = node.map(|it| &it.kubelet_version).or(installed.map(|it| &it.version))?;
    (skew::minor(version)? < OLDEST_MINOR).then(|| {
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
fn way_out(host: &Host, turn: &Turn, spec: &RolloutSpec, world: &World<'_>) -> Option<Finding> {
    let cluster = world.clusters.get(&spec.cluster)?.spec;
    let distribution = world.distribution(&spec.cluster, Some(host));
    if distribution == Distribution::Custom && spec.uninstall == Uninstaller::Script {
        let message =
            format!("{} leaves by a hook, so no vendor's script would run", turn.origin.name);
        return Some(refusal("distribution", &turn.origin.name, message, "leave `uninstall` out"));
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
        turn.origin.name, spec.cluster
    );
    Some(refusal(
        "distribution",
        &turn.origin.name,
        message,
        format!("add `{needs}` to the Cluster"),
    ))
}

pub(super) fn programs(
    host: &Host,
    turn: &Turn,
    spec: &RolloutSpec,
    world: &World<'_>,
) -> Vec<Finding> {
    let name = &turn.origin.name;
    let custom = |cluster| {
        world.clusters.get(cluster)?.spec.custom.as_ref().filter(|it| it.run_on == Place::Host)
    };
    let leave = custom(&turn.origin.cluster)
        .filter(|_| turn.method.leaves())
        .map(|custom| custom.leave.clone());
    let join = custom(&turn.goal.cluster)
        .filter(|_| turn.method.joins())
        .map(|custom| custom.join.clone());
    let own = spec
        .programs()
        .into_iter()
        .filter(|(_, place)| *place == Place::Host && turn.has_steps(spec))
        .map(|(program, _)| program);

    let template = turn
        .machine
        .iter()
        .filter(|_| turn.part == Part::Supply)
        .flat_map(|machine| &machine.made_as.steps)
        .flat_map(Step::programs);
    let own = own.chain(
        template.filter(|(_, place)| *place == Place::Host).map(|(program, _)| program.clone()),
    );
    let mut findings = Vec::new();
    for program in own.chain(leave.into_iter().chain(join).map(Program::Hook)) {
        let finding = match program {
            Program::Hook(hook) if !host.facts.hooks.contains(hook.as_str()) => {
                let hint =
                    suggest::hint(hook.as_str(), host.facts.hooks.iter().map(String::as_str));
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
                format!("{name} takes no `run:` steps"),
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
