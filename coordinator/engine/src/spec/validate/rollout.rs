//! What cannot hold in a rollout, nor in the rollout settings of a pool or a cluster.

use std::collections::{BTreeMap, BTreeSet};

use super::{Problem, is_node_name, is_plain_name, require};
use crate::HumanDuration;
use crate::drain::Settings;
use crate::spec::Role;
use crate::spec::{
    Method, NewAddress, OnGateFailure, Probe, ResourceProbe, RolloutSpec, Step, StepKind,
    Uninstaller,
};

pub fn rollout(spec: &RolloutSpec) -> Result<(), Problem> {
    let method = spec.method;
    let nodes = &spec.nodes;
    let ways = [nodes.selector.is_some(), nodes.names.is_some(), nodes.pool.is_some()];
    require(
        ways.iter().filter(|given| **given).count() <= 1,
        &["nodes"],
        "give only one of `selector`, `names` and `pool`",
    )?;
    require(
        nodes.pool.is_none() || method != Method::Add,
        &["nodes", "pool"],
        "a pool grows by its `count`, and not by `method: Add`",
    )?;
    let no_names = nodes.names.as_ref().is_some_and(Vec::is_empty);
    require(
        !no_names,
        &["nodes", "names"],
        "`names` is empty; name a node, or leave `nodes` out to take all",
    )?;
    if !spec.max_surge.is_zero() {
        let returns = matches!(method, Method::InPlace | Method::Rejoin) && spec.move_to.is_none();
        require(
            returns,
            &["maxSurge"],
            "`maxSurge` is for nodes that come back: `InPlace`, or `Rejoin` with no `moveTo`",
        )?;
        let message = "say what the surge nodes are made from: `surgeTemplate: NAME`, or `nodes: {pool: NAME}`";
        require(spec.surge_template.is_some() || nodes.pool.is_some(), &["maxSurge"], message)?;
    }
    let message = "an InPlace rollout with no steps would change nothing; add one under `steps`";
    require(method != Method::InPlace || !spec.steps.is_empty(), &["steps"], message)?;
    if method == Method::Replace {
        let message = "`Replace` needs `overrides: {NODE: {replacement: HOST}}`";
        require(spec.overrides.values().any(|it| it.replacement.is_some()), &["method"], message)?;
    }
    settings(spec)?;
    if spec.schedule.is_some() { unattended(spec) } else { Ok(()) }
}

/// No person sees the plan of a scheduled run, so it may do nothing that needs their yes for each node.
fn unattended(spec: &RolloutSpec) -> Result<(), Problem> {
    let renames = spec.overrides.values().any(|it| it.name.is_some() || it.address.is_some());
    let deeds = [
        ("method", spec.method == Method::Add, "let hosts into the cluster"),
        ("method", matches!(spec.method, Method::Remove | Method::Replace), "remove nodes"),
        ("moveTo", spec.move_to.is_some(), "move nodes to another cluster"),
        ("discard", !spec.discard.is_empty(), "delete volumes"),
        ("steps", spec.reinstalls(), "wipe hosts with `reinstall`"),
        ("overrides", renames, "give nodes a new name or address"),
    ];
    deeds.into_iter().try_for_each(|(key, is_asked_for, deed)| {
        let message = format!(
            "a scheduled run cannot {deed}, since no person sees its plan; do that in a rollout with no `schedule`"
        );
        require(!is_asked_for, &[key], message)
    })
}

/// What holds for the changes of a pool and the requests of hosts, too.
pub(super) fn settings(spec: &RolloutSpec) -> Result<(), Problem> {
    let method = spec.method;
    let message =
        "with `maxUnavailable: 0` and no `maxSurge`, no node could ever be taken; write 1 or more";
    require(spec.margins(1) != (0, 0), &["maxUnavailable"], message)?;
    for (key, timeout) in
        [("verifyTimeout", spec.verify_timeout), ("settleTimeout", spec.settle_timeout)]
    {
        require(
            timeout > HumanDuration::ZERO,
            &[key],
            "a timeout cannot be zero; give a time such as 10m",
        )?;
    }
    drain(&spec.drain)?;

    if let Some(target) = &spec.move_to {
        require(method == Method::Rejoin, &["moveTo"], "`moveTo` needs `method: Rejoin`")?;
        require(
            target.cluster != spec.cluster,
            &["moveTo", "cluster"],
            "the nodes are in that cluster already",
        )?;
    }
    let script = spec.uninstall == Uninstaller::Script;
    require(
        !script || method.leaves(),
        &["uninstall"],
        "`uninstall` needs `method: Rejoin` or `Remove`",
    )?;
    require(
        spec.discard.is_empty() || method.leaves(),
        &["discard"],
        "`discard` needs `method: Rejoin` or `Remove`",
    )?;
    let off = !spec.confirmed_off.is_empty();
    require(
        !off || matches!(method, Method::Remove | Method::Replace),
        &["confirmedOff"],
        "`confirmedOff` needs `method: Remove` or `Replace`",
    )?;
    for (index, kept) in spec.keep.iter().enumerate() {
        let message = format!("volume {} is under both `keep` and `discard`", kept.volume);
        require(!spec.discards(&kept.volume), &["keep", &index.to_string()], message)?;
    }
    for (index, waiver) in spec.waive.iter().enumerate() {
        let exact = !waiver.object.is_empty() && !waiver.object.contains('*');
        require(
            exact,
            &["waive", &index.to_string()],
            "a waiver names one check and one object, with no wildcard",
        )?;
    }
    environment(&spec.env, &["env"])?;
    servers(spec)?;
    steps(spec)?;
    super::built_in::steps(spec)?;
    super::network::steps(spec)?;
    gates(spec)?;
    overrides(spec)
}

pub(super) fn drain(settings: &Settings) -> Result<(), Problem> {
    require(
        settings.timeout != Some(HumanDuration::ZERO),
        &["drain", "timeout"],
        "a timeout cannot be zero; give a time such as 20m",
    )?;
    for (index, rule) in settings.workloads.iter().enumerate() {
        let ways = [
            rule.skip,
            rule.wait_for_completion,
            rule.allow_downtime || rule.delete_empty_dir_data,
        ];
        let message = "a rule says one of `skip`, `waitForCompletion`, or how to evict: `allowDowntime`, `deleteEmptyDirData`";
        require(
            ways.iter().filter(|said| **said).count() == 1,
            &["drain", "workloads", &index.to_string()],
            message,
        )?;
    }
    Ok(())
}

fn servers(spec: &RolloutSpec) -> Result<(), Problem> {
    let method = spec.method;
    require(
        !spec.roles.is_empty(),
        &["roles"],
        "`roles` is empty; use controlplane, etcd or worker",
    )?;
    let message = "`roles` needs `method: Add`; a host that rejoins or is replaced keeps its own";
    require(spec.roles == [Role::Worker] || method == Method::Add, &["roles"], message)?;
    let message = "`allowControlPlaneDowntime` needs `method: InPlace`; a server is never wiped at the cost of an outage";
    require(
        !spec.allow_control_plane_downtime || method == Method::InPlace,
        &["allowControlPlaneDowntime"],
        message,
    )?;
    let message = "`kubernetesVersion` cannot go with `method: Remove` or `moveTo`";
    let nowhere = method == Method::Remove || spec.move_to.is_some();
    require(spec.kubernetes_version.is_none() || !nowhere, &["kubernetesVersion"], message)?;
    if method == Method::Replace {
        require(spec.needed.is_none(), &["needed"], "`needed` cannot go with `method: Replace`")?;
    }
    Ok(())
}

fn steps(spec: &RolloutSpec) -> Result<(), Problem> {
    for (key, step) in spec.hooks.all() {
        let is_plain = matches!(step.kind, StepKind::Run { revert: None, .. });
        require(
            is_plain,
            &["hooks", key],
            format!("`{key}` takes only `hook` or `run`, with no `revert`"),
        )?;
    }
    for (index, step) in spec.prepare.iter().enumerate() {
        let harmless = matches!(step.kind, StepKind::Run { revert: None, .. });
        let message = "`prepare` runs while the node is in service, so it takes only `hook` or `run`, with no `revert`";
        require(harmless, &["prepare", &index.to_string()], message)?;
    }
    for (key, steps) in [("steps", &spec.steps), ("undo", &spec.undo)] {
        let Some(index) = steps.iter().position(|step| matches!(step.kind, StepKind::Reinstall(_)))
        else {
            continue;
        };
        let path = [key, &index.to_string()];
        require(spec.method == Method::Rejoin, &path, "`reinstall` needs `method: Rejoin`")?;
        let armed = steps.iter().take(index).any(Step::arms_a_revert);
        require(
            !armed,
            &path,
            "`reinstall` would wipe the `revert` of an earlier step; put that step after it",
        )?;
    }
    Ok(())
}

fn gates(spec: &RolloutSpec) -> Result<(), Problem> {
    for (index, gate) in spec.gates.iter().enumerate() {
        let nowhere = spec.method == Method::Remove && matches!(gate.probe, Probe::PodNetwork(_));
        require(
            !nowhere,
            &["gates", &index.to_string()],
            "a removed node can run no `podNetwork` probe",
        )?;
        if let Probe::Resource(probe) = &gate.probe
            && let Some((key, message)) = probe.forbidden()
        {
            return require(false, &["gates", &index.to_string(), "resource", key], message);
        }
        let (key, namespace) = match &gate.probe {
            Probe::Resource(ResourceProbe { namespace: Some(it), .. }) => ("resource", it),
            Probe::PodNetwork(probe) => ("podNetwork", &probe.namespace),
            _ => continue,
        };
        require(
            namespace.is_empty() || is_plain_name(namespace),
            &["gates", &index.to_string(), key, "namespace"],
            format!(
                "{namespace:?} cannot name a namespace; use lower-case letters, digits and dashes"
            ),
        )?;
    }
    if spec.on_gate_failure == OnGateFailure::Rollback {
        let path = &["onGateFailure"];
        require(!spec.gates.is_empty(), path, "there are no `gates` that could fail")?;
        spec.require_reversible().or_else(|refusal| require(false, path, refusal.to_string()))?;
    }
    Ok(())
}

fn overrides(spec: &RolloutSpec) -> Result<(), Problem> {
    let (mut names, mut addresses, mut replacements) =
        (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for (node, change) in &spec.overrides {
        let at = |key| ["overrides", node.as_str(), key];
        let new_identity = "a new name or address needs `method: Rejoin`";
        if let Some(name) = &change.name {
            require(spec.method.joins(), &at("name"), new_identity)?;
            let message = format!(
                "{name:?} cannot name a Node; use lower-case letters, digits, dashes and dots",
                name = name.as_str()
            );
            require(is_node_name(name.as_str()), &at("name"), message)?;
            require(names.insert(name), &at("name"), format!("two nodes would be named {name}"))?;
        }
        require(change.address.is_none() || spec.method.joins(), &at("address"), new_identity)?;
        if let Some(NewAddress::Fixed(address)) = change.address {
            require(
                addresses.insert(address),
                &at("address"),
                format!("two nodes would have the address {address}"),
            )?;
        }
        if let Some(host) = &change.replacement {
            require(
                spec.method == Method::Replace,
                &at("replacement"),
                "`replacement` needs `method: Replace`",
            )?;
            require(
                replacements.insert(host),
                &at("replacement"),
                format!("{host} would replace two nodes"),
            )?;
        }
        environment(&change.env, &at("env"))?;
    }
    Ok(())
}

fn environment(env: &BTreeMap<String, String>, path: &[&str]) -> Result<(), Problem> {
    for (name, value) in env {
        let path = [path, &[name]].concat();
        let plain = name.starts_with(|first: char| !first.is_ascii_digit())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        require(
            plain,
            &path,
            format!("{name:?} cannot name a variable; use letters, digits and underscores"),
        )?;
        require(
            !name.starts_with("NODEROLL_"),
            &path,
            "variables that start with NODEROLL_ are set by noderoll",
        )?;
        // These would also reach the shell that starts a hook, so not even a hook can ask for them.
        let loads_code = ["LD_", "BASH_", "PYTHON", "PERL5", "RUBY"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
            || ["ENV", "PATH", "SHELLOPTS", "PS4", "NODE_OPTIONS", "GCONV_PATH"]
                .contains(&name.as_str());
        require(
            !loads_code,
            &path,
            format!("{name} decides what code a hook loads; set it in the hook itself"),
        )?;
        require(!value.contains('\0'), &path, "a variable cannot hold a NUL character")?;
    }
    Ok(())
}
