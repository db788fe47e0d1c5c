//! The built-in steps of which a plan asks each host what it would do.

use crate::finding::{Finding, refusal, warning};
use crate::job::BuiltInWork;
use crate::lifecycle::{NodeOperation, built_in};
use crate::spec::RolloutSpec;
use crate::{HostId, NodeName, Observed};

#[derive(Debug)]
pub struct StepPreview {
    pub host: HostId,
    pub node: NodeName,
    pub work: BuiltInWork,
    /// The operator's `prepare` steps run first, and may mend what is in the way now.
    may_be_mended: bool,
}

impl StepPreview {
    /// What to say if the host answers that the step cannot work.
    pub fn finding(&self, cause: &str) -> Finding {
        let (node, step) = (&self.node, self.work.name());
        let message = format!("step {step} cannot run on {node}: {cause}");
        if self.may_be_mended {
            warning("built-in-step", node, message, "make sure that a `prepare` step fixes that")
        } else {
            refusal("built-in-step", node, message, "fix that, or leave the node out")
        }
    }
}

pub(super) fn of(
    going: &[NodeOperation],
    spec: &RolloutSpec,
    observed: &Observed<'_>,
) -> Vec<StepPreview> {
    let asked = going.iter().filter(|op| op.has_steps(spec) && observed.is_connected(&op.host));
    let previews = asked.flat_map(|op| {
        built_in::preparable(spec).map(|(_, step)| StepPreview {
            host: op.host.clone(),
            node: op.from.name.clone(),
            work: built_in::work(step, None, op, spec, observed),
            may_be_mended: !spec.prepare.is_empty(),
        })
    });
    previews.collect()
}
