//! Whether every variable of a rollout reaches a program. A hook gets only those that it declares.

use std::collections::{BTreeMap, BTreeSet};

use crate::finding::{Finding, refusal, warning};
use crate::host::{Facts, Host};
use crate::lifecycle::NodeOperation;
use crate::spec::{CustomSpec, Place, Program, RolloutSpec, Step};
use crate::{ClusterName, HostId, NodeName, text};

/// What a run may start, and what is installed where.
pub struct Programs<'a> {
    pub all: &'a [(Program, Place)],
    /// The variables that the run's hooks on the coordinator declare.
    pub taken_on_coordinator: BTreeSet<String>,
    pub hosts: &'a BTreeMap<HostId, Host>,
}

/// Every program that these operations may run, and where.
pub fn programs(
    spec: &RolloutSpec,
    operations: &[NodeOperation],
    custom: impl Fn(&ClusterName) -> Option<CustomSpec>,
) -> Vec<(Program, Place)> {
    let target = spec.move_to.as_ref().map_or(&spec.cluster, |target| &target.cluster);
    let mut programs = Vec::from_iter(spec.programs());
    if spec.method.leaves()
        && let Some(custom) = custom(&spec.cluster)
    {
        programs.push((Program::Hook(custom.leave), custom.run_on));
    }
    if spec.method.joins()
        && let Some(custom) = custom(target)
    {
        programs.push((Program::Hook(custom.join), custom.run_on));
    }
    let added = operations.iter().find(|op| op.action.provisions());
    if let Some(machine) = added.and_then(|op| op.machine.as_ref()) {
        let set_up = machine.template_spec.steps.iter().flat_map(Step::programs);
        programs.extend(set_up.map(|(program, place)| (program.clone(), place)));
    }
    programs
}

/// `operations` are all those of the run, since an edit also reaches a retry and a rollback.
pub fn check_variables(
    spec: &RolloutSpec,
    operations: &[NodeOperation],
    programs: &Programs<'_>,
    is_admin: bool,
) -> Vec<Finding> {
    let mut untaken: BTreeMap<&String, Vec<NodeName>> = BTreeMap::new();
    let mut unscreened = Vec::new();
    for op in operations {
        let edited = spec.overrides.get(&op.from.name).map_or(&op.env, |change| &change.env);
        let names: BTreeSet<_> = spec.env.keys().chain(edited.keys()).collect();
        // A machine that has yet to be made cannot be looked at.
        let Some(Host { facts, .. }) = programs.hosts.get(&op.host) else { continue };
        if facts.hook_variables.is_none() && programs.hooks_on_host().next().is_some() {
            if !names.is_empty() && !facts.allow_scripts {
                unscreened.push(op.from.name.clone());
            }
        } else if !op.is_finished() || op.has_failed() {
            for name in names.into_iter().filter(|name| !programs.may_take(name, facts)) {
                untaken.entry(name).or_default().push(op.from.name.clone());
            }
        }
    }
    let mut findings: Vec<_> =
        untaken.into_iter().map(|(name, nodes)| programs.untaken(name, nodes)).collect();
    if !unscreened.is_empty() {
        let message = format!(
            "an old agent would give `env` to hooks that do not declare it, on {}",
            text::some_of(&unscreened)
        );
        let finding = if is_admin {
            warning("old-agent", "env", message, "upgrade those agents")
        } else {
            refusal(
                "old-agent",
                "env",
                message,
                "upgrade those agents, or have an admin apply this",
            )
        };
        findings.push(Finding { nodes: unscreened, ..finding });
    }
    findings
}

impl Programs<'_> {
    fn hooks_on_host(&self) -> impl Iterator<Item = &str> {
        self.all.iter().filter_map(|program| match program {
            (Program::Hook(hook), Place::Host) => Some(hook.as_str()),
            _ => None,
        })
    }

    /// A hook that is missing may be the one that takes it, and has a finding of its own.
    fn may_take(&self, name: &String, facts: &Facts) -> bool {
        let declares = |hook: &str| {
            let declared = facts.hook_variables.as_ref().and_then(|all| all.get(hook));
            declared.is_some_and(|names| names.contains(name))
        };
        self.taken_on_coordinator.contains(name)
            || self.all.iter().any(|(program, _)| matches!(program, Program::Script(_)))
            || self.hooks_on_host().any(|hook| declares(hook) || !facts.hooks.contains(hook))
    }

    fn untaken(&self, name: &str, nodes: Vec<NodeName>) -> Finding {
        let message = format!("no step takes the variable {name}, for {}", text::some_of(&nodes));
        let hooks: BTreeSet<_> = self.all.iter().map(|(program, _)| program.to_string()).collect();
        let remedy = if hooks.is_empty() {
            "take it out of `env`".to_owned()
        } else {
            format!(
                "add the line `# noderoll-env: {name}` to the one that reads it ({}), or take it out of `env`",
                Vec::from_iter(hooks).join(", ")
            )
        };
        Finding { nodes, ..refusal("undeclared-variable", name, message, remedy) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifecycle::{Action, Change};
    use crate::spec::{Document, read};

    /// The hook `a` declares `A` on w1 and w2, and `B` on w1 alone. `old` has a released agent.
    fn findings(nodes: &[&str], spec: &str, is_admin: bool) -> Vec<String> {
        let head = "apiVersion: noderoll/v1, kind: Rollout, metadata: {name: r}";
        let Document::Rollout(_, spec) =
            read(&format!("{{{head}, spec: {{{spec}}}}}")).unwrap().remove(0)
        else {
            panic!("{spec}")
        };
        let hosts = [("w1", Some("A B")), ("w2", Some("A")), ("old", None)].map(|(name, names)| {
            let declared = |names: &str| names.split(' ').map(str::to_owned).collect();
            let hook_variables = names.map(|names| [("a".to_owned(), declared(names))].into());
            let facts = Facts { hooks: ["a".into()].into(), hook_variables, ..Facts::default() };
            (name.into(), Host { facts, ..Host::default() })
        });
        let operation = |&name: &&str| {
            let action = Action::InPlace(Change::Steps);
            NodeOperation::new(name.into(), action, &spec.cluster, &name.into())
        };
        let programs = Programs {
            all: &spec.programs(),
            taken_on_coordinator: ["LOCAL".into()].into(),
            hosts: &hosts.into(),
        };
        let operations: Vec<_> = nodes.iter().map(operation).collect();
        let found = check_variables(&spec, &operations, &programs, is_admin);
        found.iter().map(|it| format!("{}: {}", it.severity, it.message)).collect()
    }

    #[test]
    fn a_variable_must_reach_a_program_for_each_node() {
        let of = |spec: &str| findings(&["w1", "w2", "unmade"], spec, true);
        assert!(of("steps: [{hook: a}], env: {A: x, LOCAL: x}").is_empty());
        assert!(of("steps: [{hook: a}], overrides: {w1: {env: {B: x}}}").is_empty());
        assert!(of("steps: [{hook: a}, {run: env}], env: {B: x}").is_empty());
        let for_w2 = ["Blocker: no step takes the variable B, for w2"];
        assert_eq!(of("steps: [{hook: a}], env: {B: x}"), for_w2);
        assert_eq!(of("steps: [{hook: a}], overrides: {w2: {env: {B: x}}}"), for_w2);
        assert_eq!(
            of("steps: [{reboot: Always}], env: {A: x}"),
            ["Blocker: no step takes the variable A, for w1; w2"]
        );
    }

    #[test]
    fn only_an_admin_gives_variables_to_an_agent_that_does_not_screen_them() {
        let spec = "steps: [{hook: a}], env: {A: x}";
        let message = "an old agent would give `env` to hooks that do not declare it, on old";
        assert_eq!(findings(&["w1", "old"], spec, false), [format!("Blocker: {message}")]);
        assert_eq!(findings(&["w1", "old"], spec, true), [format!("Warning: {message}")]);
        assert!(findings(&["old"], "steps: [{hook: a}]", false).is_empty());
    }
}
