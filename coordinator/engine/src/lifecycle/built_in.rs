//! What a host is told of a built-in step.

use super::NodeOperation;
use crate::job::BuiltInWork;
use crate::spec::{BuiltIn, RolloutSpec, Step, StepKind};
use crate::{HumanDuration, Observed};

pub(crate) fn work(
    step: &BuiltIn,
    _: &NodeOperation,
    _: &RolloutSpec,
    _: &Observed<'_>,
) -> BuiltInWork {
    match step {
        BuiltIn::Packages(packages) => BuiltInWork::Packages(packages.clone()),
    }
}

/// The built-in steps that are for the OS which the host has now.
pub(crate) fn preparable(spec: &RolloutSpec) -> impl Iterator<Item = (&Step, &BuiltIn)> {
    let steps = spec.steps.iter().take_while(|step| !matches!(step.kind, StepKind::Reinstall(_)));
    steps.filter_map(|step| Some((step, step.built_in()?)))
}

pub(super) fn download_timeout(spec: &RolloutSpec) -> HumanDuration {
    let timeouts = preparable(spec).filter_map(|(step, _)| step.timeout());
    timeouts.fold(HumanDuration::ZERO, HumanDuration::plus)
}
