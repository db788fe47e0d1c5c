//! Other clusters than kubeadm's.

use anyhow::Result;
use noderoll_tests::{Coordinator, Fleet, K3sCluster, Tool, WorkerSetup, alone, rollout};

use crate::{require_nothing_left, results};

#[test]
#[ignore = "needs root and the lab"]
fn slow_k3s_gets_its_agents_and_a_worker_is_rebooted() -> Result<()> {
    alone(|lab| {
        let mut workers = lab.boot_all(&[("cp1", 11), ("w1", 21)])?;
        let server = workers.remove(0);
        let k3s = K3sCluster::form(lab, Tool::K3s, "default", 244, &server)?;
        k3s.join(&workers[0], "w1", &WorkerSetup::default())?;
        let coordinator = Coordinator::start(&k3s.cluster)?;
        coordinator.begin(&k3s.cluster.registration_with(""))?;
        let fleet = Fleet { cluster: k3s.cluster, coordinator, server, workers };

        assert_eq!(results(&fleet, "")?, ["Installed", "Installed"]);
        assert_eq!(results(&fleet, "")?, ["Unchanged", "Unchanged"]);

        require_nothing_left(&fleet.cluster, &fleet.coordinator)?;
        assert_eq!(fleet.coordinator.host("w1")?["distribution"], "k3s");
        let reboot = rollout("reboot", &["nodes: {names: [w1]}", "steps: [{reboot: Always}]"]);
        fleet.coordinator.apply(&reboot)?.exited(0).map(drop)
    })
}
