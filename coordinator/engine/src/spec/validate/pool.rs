//! What cannot hold in a driver, a template or a pool.

use super::rollout::settings;
use super::{Problem, is_name, require};
use crate::HumanDuration;
use crate::kube::Selector;
use crate::spec::Roles;
use crate::spec::pool::{HOST_SELECTOR, MOST_NODES};
use crate::spec::{
    BuiltIn, DriverSpec, GivenTaint, Method, PoolSpec, RolloutSpec, StepKind, TemplateSpec,
};

pub fn driver(spec: &DriverSpec) -> Result<(), Problem> {
    require(
        spec.program.is_absolute(),
        &["program"],
        "`program` is a file on the coordinator; give its absolute path",
    )?;
    require(
        spec.timeout >= HumanDuration::seconds(1),
        &["timeout"],
        "a driver's `timeout` must be at least 1s",
    )
}

pub fn template(spec: &TemplateSpec) -> Result<(), Problem> {
    if let Some(name) = spec.secret_parameter(&[]) {
        return require(
            false,
            &["parameters", name],
            format!(
                "`{name}` is a secret; put it in a credential; see `noderoll credential set --help`"
            ),
        );
    }
    for (name, value) in spec.parameters.iter().filter(|_| !spec.makes_machines()) {
        require(
            name == HOST_SELECTOR,
            &["parameters", name],
            format!("the inventory driver takes only `{HOST_SELECTOR}`"),
        )?;
        value
            .parse::<Selector>()
            .map(drop)
            .or_else(|cause| require(false, &["parameters", name], cause.to_string()))?;
    }
    for (key, value) in &spec.labels {
        label(key, value, &["labels", key])?;
    }
    for (index, step) in spec.steps.iter().enumerate() {
        let is_plain = !matches!(step.kind, StepKind::Reinstall(_)) && step.revert().is_none();
        require(
            is_plain,
            &["steps", &index.to_string()],
            "a template's steps take no `reinstall` and no `revert`",
        )?;
        require(
            matches!(step.built_in(), None | Some(BuiltIn::Packages(_))),
            &["steps", &index.to_string()],
            "of the built-in steps, a template takes only `packages`",
        )?;
        require(
            step.kind != StepKind::PowerCycle,
            &["steps", &index.to_string()],
            "a new machine has no entry under `power.hosts`; use `reboot`",
        )?;
    }
    taints(&spec.taints)
}

pub fn pool(spec: &PoolSpec) -> Result<(), Problem> {
    require(
        !spec.roles.is_empty(),
        &["roles"],
        "`roles` is empty; use controlplane, etcd or worker",
    )?;
    require(
        spec.count <= MOST_NODES,
        &["count"],
        format!("a pool has at most {MOST_NODES} nodes"),
    )?;
    if let Some(adopt) = &spec.adopt {
        require(
            adopt.pool.is_none() && adopt.selector.is_some() != adopt.names.is_some(),
            &["adopt"],
            "give `selector` or `names`",
        )?;
    }
    if let Some(blue_green) = spec.blue_green {
        require(
            !Roles::from(&spec.roles[..]).is_server(),
            &["blueGreen"],
            "servers are replaced one at a time; leave `blueGreen` out",
        )?;
        require(!blue_green.batch_size.is_zero(), &["blueGreen", "batchSize"], "write 1 or more")?;
    }
    require(
        spec.auto_replace.max_attempts > 0,
        &["autoReplace", "maxAttempts"],
        "write 1 or more",
    )?;
    taints(&spec.taints)?;

    let (given, unset) = (&spec.rollout, RolloutSpec::default());
    let the_pools_own = [
        ("cluster", given.cluster != unset.cluster),
        ("nodes", given.nodes != unset.nodes),
        ("method", given.method != unset.method),
        ("roles", given.roles != unset.roles),
        ("overrides", given.overrides != unset.overrides),
        ("moveTo", given.move_to.is_some()),
        ("surgeTemplate", given.surge_template.is_some()),
        ("schedule", given.schedule.is_some()),
        ("prepare", !given.prepare.is_empty()),
    ];
    for (key, is_given) in the_pools_own {
        require(
            !is_given,
            &["rollout", key],
            format!("`{key}` is not allowed here: the pool decides which nodes come and go"),
        )?;
    }

    let message = "a pool's nodes leave for good, so they must be drained";
    require(given.drain.enabled != Some(false), &["rollout", "drain", "enabled"], message)?;
    let message = "a pool takes its nodes as new ones come, so it needs a number here";
    require(!given.paces_itself(), &["rollout", "maxUnavailable"], message)?;
    settings(&RolloutSpec { method: Method::Replace, ..given.clone() })
        .map_err(Problem::within("rollout"))
}

fn taints(taints: &[GivenTaint]) -> Result<(), Problem> {
    taints.iter().enumerate().try_for_each(|(index, taint)| {
        label(&taint.key, &taint.value, &["taints", &index.to_string()])
    })
}

/// The API would refuse a bad one only once the machine had been made.
fn label(key: &str, value: &str, path: &[&str]) -> Result<(), Problem> {
    let is_word = |word: &str| {
        let is_inner = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        word.len() <= 63 && word.chars().all(is_inner) && word.trim_matches(['-', '_', '.']) == word
    };
    let (prefix, name) =
        key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    let is_valid = !name.is_empty()
        && is_word(name)
        && is_word(value)
        && prefix.is_none_or(|prefix| is_name(prefix, 253));
    require(
        is_valid,
        path,
        format!(
            "Kubernetes does not take {key:?} with the value {value:?}; use up to 63 letters, digits, dashes and dots"
        ),
    )?;
    require(prefix != Some("noderoll"), path, "keys that start with noderoll/ are set by noderoll")
}
