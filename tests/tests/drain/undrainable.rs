//! What a rollout does about a node that will not drain.

use anyhow::Result;
use noderoll_tests::{WORKERS, Workload, rollout};
use serde_json::json;

use crate::FLEET;

fn stuck_on(node: &str) -> Workload {
    let name = format!("stuck-{node}");
    Workload::deployment(&name).budget(&name, json!({"minAvailable": 1})).only_on(node)
}

fn file(name: &str, behavior: &str) -> String {
    let drain = format!("drain: {{timeout: 3s, undrainableNodeBehavior: {behavior}}}");
    rollout(name, &[WORKERS, "steps: [{hook: change}]", &drain])
}

#[test]
#[ignore = "needs root and the lab"]
fn cordon_quarantines_the_node_and_retry_finishes_it_later() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        fleet.install_hook("change", "")?;
        let stuck = stuck_on("w2").start(cluster)?;
        coordinator
            .apply(&file("quarantine", "Cordon"))?
            .exited(5)?
            .mentions("noderoll retry quarantine w2")?;
        assert_eq!(fleet.runs("change")?, [1, 0, 1]);
        assert!(cluster.is_cordoned("w2")?);
        assert_eq!(
            cluster.node("w2")?["metadata"]["labels"]["noderoll/upgrade-status"],
            "Quarantined"
        );
        coordinator.expect(0, "why w2")?.mentions("PodDisruptionBudget default/stuck-w2")?;

        cluster.kubectl(&[
            "patch",
            "pdb",
            "stuck-w2",
            "--type=merge",
            "-p",
            r#"{"spec": {"minAvailable": 0}}"#,
        ])?;
        coordinator.expect(0, "retry quarantine w2 --wait")?;
        assert_eq!(fleet.runs("change")?, [1, 1, 1]);
        cluster.require_no_traces()?;
        stuck.remove(cluster)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn skip_goes_on_past_any_number_and_cordon_only_up_to_its_limit() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        fleet.install_hook("change", "")?;
        let stuck =
            noderoll_tests::in_parallel(["w1", "w2"], |node| stuck_on(node).start(cluster))?;
        coordinator
            .apply(&file("limit", "Cordon"))?
            .exited(1)?
            .mentions("`maxQuarantined` is 1")?;
        assert_eq!(coordinator.phases("limit")?, ["Quarantined", "Failed", "Queued"]);
        assert!(cluster.is_cordoned("w1")? && !cluster.is_cordoned("w2")?);
        coordinator.expect(0, "abort limit")?;
        cluster.kubectl(&["uncordon", "w1"])?;

        let for_good = file("remove", "Skip") + "  method: Remove\n";
        coordinator.apply(&for_good)?.exited(3)?.mentions("Blocker fits-nowhere")?;
        coordinator.apply(&file("skip", "Skip"))?.exited(5)?;
        assert_eq!(fleet.runs("change")?, [0, 0, 1]);
        cluster.require_no_traces()?;
        cluster.delete_all(stuck)
    })
}
