//! Where a built-in step cannot stand.

use super::{Problem, require};
use crate::spec::{BuiltIn, Method, RolloutSpec};

pub(super) fn steps(spec: &RolloutSpec) -> Result<(), Problem> {
    for (key, steps) in [("steps", &spec.steps), ("undo", &spec.undo)] {
        for (index, step) in steps.iter().enumerate() {
            let Some(step) = step.built_in() else { continue };
            let (path, name) = ([key, &index.to_string()], step.name());
            if matches!(step, BuiltIn::UpgradeKubernetes | BuiltIn::RenewCertificates) {
                let message = format!(
                    "`{name}` is for a node that stays in its cluster, so it needs `method: InPlace`"
                );
                require(spec.method == Method::InPlace, &path, message)?;
            }
            if *step == BuiltIn::UpgradeKubernetes {
                require(
                    key == "steps",
                    &path,
                    "Kubernetes supports no downgrade, so `undo` cannot have this step",
                )?;
                let message = "`upgradeKubernetes` needs `kubernetesVersion`, with its patch number, such as v1.34.3";
                require(
                    spec.kubernetes_version.as_ref().is_some_and(|it| it.names_a_release()),
                    &path,
                    message,
                )?;
            }
        }
    }
    Ok(())
}
