//! The run that a schedule would make at this moment, and what refuses it.

use std::collections::BTreeSet;

use crate::finding::{Finding, Severity, refusal};
use crate::lifecycle::IllegalTransition;
use crate::plan::{self, Plan, Programs, check_variables};
use crate::registry::Schedule;
use crate::run::Run;
use crate::spec::{Place, Program};
use crate::{Observed, RolloutName};

/// Plans a start with the engine's own checks. `plan` and `apply` add those of the coordinator.
pub(crate) fn trial(
    name: &RolloutName,
    schedule: &Schedule,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Result<(Run, Plan), IllegalTransition> {
    let Schedule { spec, author, .. } = schedule;
    let plan = plan::unattended(name, spec, runs, observed)?;
    let number = Run::next_number(runs, name);
    let by = format!("{}'s schedule", author.name);
    let mut run =
        Run::new(name.clone(), number, spec.clone(), plan.operations.clone(), &by, observed.now);
    run.meta.author = Some(author.name.clone());
    Ok((run, plan))
}

/// Whether a host can leave and join is not asked here, since each is asked before its cordon.
pub(super) fn start(
    name: &RolloutName,
    schedule: &Schedule,
    runs: &[Run],
    observed: &Observed<'_>,
) -> Result<(Run, Vec<Finding>), IllegalTransition> {
    let Schedule { spec, author, .. } = schedule;
    let (run, Plan { mut findings, .. }) = trial(name, schedule, runs, observed)?;
    if let Some(template) = &spec.surge_template
        && let Err(cause) = observed.registry.template(author, template)
    {
        let remedy = "apply the rollout again, with a template of your own";
        findings.push(refusal("template", template, cause.to_string(), remedy));
    }

    let custom = |cluster: &_| observed.clusters.get(cluster)?.spec.custom.clone();
    let all = plan::programs(spec, &run.operations, custom);
    let mut taken_on_coordinator = BTreeSet::new();
    for program in &all {
        let (Program::Hook(hook), Place::Coordinator) = program else { continue };
        match observed.coordinator_hooks.get(hook.as_str()) {
            Some(declared) => taken_on_coordinator.extend(declared.iter().cloned()),
            None => {
                let message = format!("the coordinator has no hook {hook}");
                let remedy = "install it there, as an executable";
                findings.push(refusal("missing-hook", hook, message, remedy));
            }
        }
    }
    let programs = Programs { all: &all, taken_on_coordinator, hosts: observed.hosts };
    findings.extend(check_variables(spec, &run.operations, &programs, author.is_admin));
    Ok((run, findings))
}

/// The first blocker with its remedy, and how many more there are.
pub(super) fn blockers(findings: &[Finding]) -> Option<String> {
    let mut blockers = findings.iter().filter(|finding| finding.severity == Severity::Blocker);
    let Finding { message, remedy, .. } = blockers.next()?;
    Some(match blockers.count() {
        0 => format!("{message}; {remedy}"),
        more => format!("{message}; {remedy} (and {more} more)"),
    })
}
