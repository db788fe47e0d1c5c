//! What is wrong already, before any node is touched.

use std::collections::BTreeSet;

use super::evictions::JOB_RIGHTS;
use super::{Check, Found, Scope, Severity};
use crate::kube::{Node, Snapshot};
use crate::{NodeName, readiness, text};

pub(super) fn on_node(snapshot: &Snapshot, node: &Node, scope: &Scope<'_>, found: &mut Found) {
    // On a node that is down, everything is, and that has a finding of its own.
    if !node.ready {
        return;
    }
    for owner in readiness::unready_daemons(snapshot, node) {
        found.add(Severity::Warning, Check::DaemonNotReady, &owner.name, &node.name, || {
            let message = format!(
                "{owner} has no ready pod on {}, and will not be waited for there",
                node.name
            );
            (
                message,
                format!(
                    "kubectl -n {} describe daemonset {}",
                    owner.name.namespace, owner.name.name
                ),
            )
        });
    }
    let overdue =
        snapshot.pods.on(&node.name).filter(|pod| pod.due_to_end.is_some_and(|at| at <= scope.now));
    for pod in overdue {
        found.add(Severity::Warning, Check::StuckPod, &pod.name, &node.name, || {
            let cause = match pod.finalizers.join(", ") {
                none if none.is_empty() => "its kubelet has not stopped it".into(),
                finalizers => format!("is blocked by the finalizer {finalizers}"),
            };
            let effect = if pod.is_only_held_by_finalizers() {
                "none of its containers runs, so a drain ignores it"
            } else {
                "a drain will wait for it"
            };
            let message =
                format!("pod {} is past its grace period, and {cause}; {effect}", pod.name);
            (message, format!("kubectl -n {} describe pod {}", pod.name.namespace, pod.name.name))
        });
    }
}

/// A rule with a slip in its name would protect nothing, in silence.
pub(super) fn in_rules(
    snapshot: &Snapshot,
    first: &NodeName,
    scope: &Scope<'_>,
    found: &mut Found,
) {
    for name in scope.policy.workloads.iter().map(|rule| &rule.name) {
        let workloads = || {
            let above = snapshot.workloads.values().filter_map(|it| it.controller.as_ref());
            snapshot.workloads.keys().chain(above).map(|owner| &owner.name)
        };
        let pods = snapshot.pods.in_namespace(&name.namespace);
        let known: BTreeSet<_> =
            workloads().chain(pods.flat_map(|pod| snapshot.names_of(pod))).collect();
        if known.contains(name) {
            continue;
        }
        found.add(Severity::Warning, Check::RuleMatchesNothing, name, first, || {
            let known: Vec<_> = known.iter().map(ToString::to_string).collect();
            let hint = text::hint(&name.to_string(), known.iter().map(String::as_str));
            let remedy = match snapshot.forbidden.contains("cronjobs") {
                true => format!("if it is a CronJob, {JOB_RIGHTS}"),
                false => "name a workload, one of its owners, or a pod that has none".into(),
            };
            (format!("the rule for {name} under `drain.workloads` matches nothing{hint}"), remedy)
        });
    }
}
