//! RKE: `cluster.yml` is edited, and `rke up` run, by the coordinator.

use std::fs;

use anyhow::Result;
use noderoll_tests::{
    Cluster, Coordinator, K3sCluster, PATIENCE, Tool, WorkerSetup, Workload, alone, in_parallel,
    repository, rollout, wait_until,
};

use crate::{both, prepare_docker, require_own_container_intact};

#[path = "../ssh/mod.rs"]
mod ssh;

const CLUSTER_YML: &str = "\
# Production. Ask before you edit.
nodes:
  - {address: 10.77.0.11, hostname_override: cp1, user: ops, role: [controlplane, etcd]}
  # The one by the door.
  - address: 10.77.0.21 # rack 1
    hostname_override: w1
    user: ops
    role: [worker]
network: {plugin: canal}
ingress: {http_port: 8080}
system_images: {alpine: registry.example/rke-tools:pinned}
prefix_path: /opt/rke
ssh_key_path: ../lab-key
";

#[test]
#[ignore = "needs root and the lab"]
fn rke_workers_rejoin_join_and_move_to_k3s() -> Result<()> {
    alone(|lab| {
        let [server, w1, w2, k3s_server, k3s_worker] =
            &lab.boot_all(&[("cp1", 11), ("w1", 21), ("w2", 22), ("s1", 12), ("k1", 31)])?[..]
        else {
            unreachable!()
        };
        if let Some(real) = ssh::prepare(lab, "NODEROLL_LAB_RKE_BINARY")? {
            fs::copy(real, lab.dir().join("programs/rke-real"))?;
        }
        in_parallel([server, w1, w2], |host| ssh::admit(lab, host))?;
        server.sh("systemctl -q start docker")?;
        let form_k3s = || {
            let k3s = K3sCluster::form(lab, Tool::K3s, "new", 245, k3s_server)?;
            k3s.join(k3s_worker, "k1", &WorkerSetup::default()).map(|()| k3s.cluster)
        };
        let docker = || {
            in_parallel([w1, w2], |host| prepare_docker(host, lab.kubernetes_version())).map(drop)
        };
        let mut formed = None;
        let k3s = both(form_k3s, || {
            both(|| Cluster::form(lab, server, &[]), docker).map(|cluster| formed = Some(cluster))
        })?;
        let cluster = formed.unwrap();
        server.install_standins(&["rke/node-kubeconfig"])?;
        fs::copy(repository("tests/standins/rke/rke"), lab.dir().join("programs/rke"))?;
        let config = lab.write("rke/cluster.yml", CLUSTER_YML)?;
        lab.sh("cd rke; rke up; rm runs")?;
        cluster.wait_ready("w1")?;

        let coordinator = Coordinator::start(&cluster)?;
        coordinator
            .begin(&cluster.registration_with(&format!("rke: {{config: {}}}", config.display())))?;
        coordinator.begin(&k3s.registration_with(""))?;
        coordinator.enrol_nodes([w1, k3s_worker], &[])?;
        coordinator.enrol(w2, &[])?;

        let rejoin_w1 = rollout("refused", &["nodes: {names: [w1]}", "method: Rejoin"]);
        let refused = |words: &str| coordinator.apply(&rejoin_w1)?.exited(3)?.mentions(words);
        lab.sh("cd rke; mv cluster.rkestate away")?;
        refused("cannot open the state file")?;
        lab.sh("cd rke; mv away cluster.rkestate; sed -i s/canal/calico/ cluster.yml")?;
        refused("edits that are not yet applied, in network.plugin")?;
        for (deleted, named) in
            [("ingress", "ingress.httpPort"), ("system_", "systemImages.alpine")]
        {
            let kept = CLUSTER_YML.split_inclusive('\n').filter(|line| !line.starts_with(deleted));
            fs::write(&config, String::from_iter(kept))?;
            refused(&format!("not yet applied, in {named};"))?;
        }
        fs::write(&config, CLUSTER_YML)?;
        lab.write("rke/release", "v1.1.19")?;
        refused("rke v1.1.19 is too old")?;
        lab.sh("rm rke/release")?;
        w1.write("/etc/cni/net.d/99-own.conf", r#"{"name": "own", "type": "macvlan"}"#)?;
        refused("99-own.conf")?;
        w1.sh("rm /etc/cni/net.d/99-own.conf")?;

        // A listed host that rke cannot reach fails every run, and so does the host to be added.
        let add_w2 = rollout("refused", &["nodes: {names: [w2]}", "method: Add"]);
        for (host, file) in [(server, &rejoin_w1), (w1, &rejoin_w1), (w2, &add_w2)] {
            host.sh("mv /home/ops/.ssh /home/ops/away")?;
            let words = format!("rke cannot reach Docker over SSH on {} (", host.address());
            coordinator.apply(file)?.exited(3)?.mentions(&words)?;
            host.sh("mv /home/ops/away /home/ops/.ssh")?;
        }

        // With a prefix, rke empties the one directory and never touches the other.
        w1.sh("for at in /opt/rke/etc /etc; do
                 mkdir -p $at/kubernetes/own; mount -t tmpfs own $at/kubernetes/own
               done; touch /etc/kubernetes/own/file")?;
        refused("the mount at /opt/rke/etc/kubernetes/own")?;
        w1.sh("umount /opt/rke/etc/kubernetes/own")?;
        w1.sh("echo 1 >/opt/rke/etc/kubernetes/own/file; install -D /bin/true /opt/cni/bin/own")?;

        // The coordinator dies under the first run, which its successor must not overlap.
        let runs = || anyhow::Ok(fs::read_to_string(config.with_file_name("runs"))?);
        lab.write("rke/pause", "")?;
        both(
            || crate::rejoin(&cluster, &coordinator, w1),
            || {
                wait_until("`rke up` to begin", PATIENCE, || Ok(runs()? == "begin\n"))?;
                coordinator.restart()?;
                noderoll_tests::wait_for("it to wait", PATIENCE, || {
                    coordinator.expect(0, "logs w1")?.mentions("waiting for another `rke up`")
                })?;
                lab.sh("rm rke/pause").map(drop)
            },
        )?;
        assert_eq!(
            (fs::read_to_string(&config)?, runs()?),
            (CLUSTER_YML.into(), "begin\nend\n".repeat(2))
        );
        require_own_container_intact(w1)?;
        w1.sh("ls /etc/kubernetes/own/file /opt/rke/etc/kubernetes/own/file; /opt/cni/bin/own")?;

        crate::add(&cluster, &coordinator)?;
        coordinator
            .apply(&rollout(
                "move",
                &["nodes: {names: [w2]}", "method: Rejoin", "moveTo: {cluster: new}"],
            ))?
            .exited(0)?;
        Workload::deployment("guest").only_on("w2").start(&k3s)?;
        assert_eq!(coordinator.host("w2")?["distribution"], "k3s");
        assert_eq!(
            w2.sh(
                "docker ps -a --format '{{.Names}}'; docker volume ls -q; find /opt/rke -type f"
            )?,
            "ledger\nledger"
        );
        assert_eq!(fs::read_to_string(&config)?, CLUSTER_YML);
        require_own_container_intact(w2)?;
        both(
            || cluster.require_back_after_reboot(w1, "w1"),
            || k3s.require_back_after_reboot(w2, "w2"),
        )
    })
}
