//! A host that was tuned by hand comes back from a `Rejoin` as it was.

use anyhow::Result;
use noderoll_tests::{PATIENCE, rollout, wait_for};
use serde_json::{Value, json};

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn a_rejoin_keeps_the_kubelets_configuration_and_what_was_put_on_the_node() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, w3) = (&fleet.cluster, &fleet.workers[2]);
        let in_force = || -> Result<Value> {
            let ask = || cluster.kubectl(&["get", "--raw", "/api/v1/nodes/w3/proxy/configz"]);
            Ok(serde_json::from_str(&wait_for("the kubelet to answer", PATIENCE, ask)?)?)
        };
        w3.sh("printf 'maxPods: 250 # dense\\nsystemReserved: {memory: 64Mi}\\n' >>/var/lib/kubelet/config.yaml
               systemctl restart kubelet")?;
        let pin = json!({"flannel.alpha.coreos.com/public-ip-overwrite": "192.0.2.7"});
        let spec = json!({"providerID": "metal://7", "podCIDR": "10.244.23.0/24"});
        let patch = json!({"metadata": {"annotations": pin}, "spec": spec}).to_string();
        cluster.kubectl(&["patch", "node", "w3", "-p", &patch])?;
        let (before, node) = (in_force()?, cluster.node("w3")?);
        assert_eq!(before["kubeletconfig"]["maxPods"], 250);

        // The second shows that what noderoll put back still counts as a person's.
        for name in ["tuned", "tuned-again"] {
            let file = rollout(name, &["nodes: {names: [w3]}", "method: Rejoin"]);
            fleet.coordinator.apply(&file)?.exited(0)?;
        }
        let after = cluster.node("w3")?;
        assert_ne!(after["metadata"]["uid"], node["metadata"]["uid"]);
        assert_eq!(after["spec"], node["spec"]);
        assert_eq!(after["metadata"]["annotations"], node["metadata"]["annotations"]);
        cluster.require_back_after_restart([w3])?;
        assert_eq!(in_force()?, before);
        Ok(())
    })
}
