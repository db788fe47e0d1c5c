//! The first k3s server, whose configuration founds a cluster. k3s is the stand-in, around a real etcd and API server.

use anyhow::Result;
use noderoll_tests::{Coordinator, K3sCluster, alone, rollout};

use crate::{etcd, voters};

#[test]
#[ignore = "needs root and the lab"]
fn slow_the_founder_comes_back_by_joining_and_a_cluster_of_its_own_is_caught() -> Result<()> {
    alone(|lab| {
        let hosts = lab.boot_all(&[("s1", 11), ("s2", 12), ("s3", 13)])?;
        let (founder, k3s) = (&hosts[0], K3sCluster::with_embedded_etcd(lab, &hosts[..2])?);
        let (cluster, coordinator) = (&k3s.cluster, Coordinator::start(&k3s.cluster)?);
        coordinator.begin(&cluster.registration_with(""))?;
        coordinator.enrol_nodes(&hosts[..2], &[])?;
        coordinator.enrol(&hosts[2], &[])?;
        let identity = || {
            anyhow::Ok([
                etcd(&coordinator)?["id"].take(),
                cluster.get(&["namespace", "kube-system"])?["metadata"]["uid"].take(),
            ])
        };
        let before = identity()?;

        // As configuration management would, it starts the service too soon, and so springs the trap.
        founder.install_hook("hasty", "systemctl start k3s")?;
        let spec = [
            "nodes: {names: [s1]}",
            "method: Rejoin",
            "steps: [{hook: hasty}]",
            "waive: [{check: lone-etcd-member, object: s1}]",
        ];
        coordinator
            .apply(&rollout("founder", &spec[..3]))?
            .exited(3)?
            .mentions("etcd would have one member")?;
        coordinator
            .apply(&rollout("founder", &spec))?
            .exited(1)?
            .mentions("it has founded a cluster of its own")?;
        // What kept it from restarting is gone, from systemd's memory too.
        assert_eq!(founder.sh("systemctl show -P Restart k3s")?.trim(), "always");
        assert!(founder.sh("systemctl cat k3s")?.contains("--cluster-init"));
        coordinator.expect(0, "retry founder s1 --wait")?;

        assert_eq!(
            (identity()?, voters(&coordinator)?),
            (before.clone(), vec!["s1".into(), "s2".into()])
        );
        let settings = founder.sh("systemctl cat k3s; cat /etc/rancher/k3s/config.yaml.d/*")?;
        assert!(
            !settings.contains("cluster-init")
                && settings.contains("https://10.77.0.12:6443")
                && settings.contains(&k3s.token),
            "{settings}"
        );

        coordinator
            .apply(&rollout(
                "third",
                &["nodes: {names: [s3]}", "method: Add", "roles: [controlplane, etcd, worker]"],
            ))?
            .exited(0)?;
        assert_eq!((identity()?, voters(&coordinator)?.len()), (before, 3));
        cluster.require_no_traces()
    })
}
