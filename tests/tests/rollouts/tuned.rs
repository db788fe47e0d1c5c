//! A host that was tuned by hand comes back from a `Rejoin` as it was.

use anyhow::Result;
use noderoll_tests::{HostRecord, rollout};
use serde_json::json;

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn a_tuned_host_is_as_it_was_after_a_rejoin_and_a_reboot() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, w3) = (&fleet.cluster, &fleet.workers[2]);
        w3.tune_by_hand()?;
        w3.sh("printf 'maxPods: 250 # dense\\nsystemReserved: {memory: 64Mi}\\n' >>/var/lib/kubelet/config.yaml
               systemctl restart kubelet")?;
        let pin = json!({"flannel.alpha.coreos.com/public-ip-overwrite": "192.0.2.7"});
        let spec = json!({"providerID": "metal://7", "podCIDR": "10.244.23.0/24"});
        let patch = json!({"metadata": {"annotations": pin}, "spec": spec}).to_string();
        cluster.kubectl(&["patch", "node", "w3", "-p", &patch])?;
        cluster.wait(&["node", "w3"], "to be dense", |it| it["status"]["capacity"]["pods"] == "250")?;
        let (before, node) = (HostRecord::take(cluster, w3)?, cluster.node("w3")?);

        // The second shows that what noderoll put back still counts as a person's.
        for name in ["tuned", "tuned-again"] {
            let file = rollout(name, &["nodes: {names: [w3]}", "method: Rejoin"]);
            fleet.coordinator.apply(&file)?.exited(0)?;
        }
        let after = cluster.node("w3")?;
        assert_ne!(after["metadata"]["uid"], node["metadata"]["uid"]);
        assert_eq!(after["spec"], node["spec"]);
        before.require_same(cluster, w3)?;
        cluster.require_back_after_reboot(w3, "w3")?;
        before.require_same(cluster, w3)
    })
}
