//! k3s, RKE2, RKE and Rancher workers leave and join. Those tools are the stand-ins in `standins/`;
//! the API server, the kubelets, containerd and Docker are real.

#![cfg(test)]

mod k3s;
mod rancher;
mod rke;

use anyhow::Result;
use noderoll_tests::{Cluster, Coordinator, Host, Workload, rollout};

/// Rejoins `w1`, and checks what holds for every distribution.
fn rejoin(cluster: &Cluster, coordinator: &Coordinator, w1: &Host) -> Result<()> {
    w1.install_counted_hook("bare", "! pgrep -x kubelet && ! pgrep -f 'shim.* -namespace k8s.i[o]' && ! ip link show cni0 && [ ! -e /var/lib/kubelet/pods ]")?;
    cluster.kubectl(&["label", "node", "w1", "rack=r1"])?;
    let (before, resident) =
        (cluster.node("w1")?, Workload::deployment("resident").only_on("w1").start(cluster)?);
    coordinator
        .apply(&rollout(
            "rejoin",
            &["nodes: {names: [w1]}", "method: Rejoin", "steps: [{hook: bare}]"],
        ))?
        .exited(0)?;

    let after = cluster.node("w1")?;
    assert_ne!(after["metadata"]["uid"], before["metadata"]["uid"]);
    assert_eq!(after["metadata"]["labels"]["rack"], "r1");
    assert_eq!(
        after["status"]["nodeInfo"]["kubeletVersion"],
        before["status"]["nodeInfo"]["kubeletVersion"]
    );
    assert_eq!((w1.runs("bare")?, cluster.nodes_of("resident")?), (1, vec!["w1".into()]));
    resident.remove(cluster)?;
    cluster.require_no_traces()
}

/// Adds the blank host `w2`, and runs a pod on it.
fn add(cluster: &Cluster, coordinator: &Coordinator) -> Result<()> {
    coordinator.apply(&rollout("add", &["nodes: {names: [w2]}", "method: Add"]))?.exited(0)?;
    Workload::deployment("guest").only_on("w2").start(cluster)?.remove(cluster)?;
    cluster.require_no_traces()
}

/// Makes a host what RKE asks for: Docker running, and its images within reach.
fn prepare_docker(host: &Host, version: &str) -> Result<()> {
    host.install_standins(&["rke/worker", "rancher/rancher-agent"])?;
    host.sh(&format!(
        "systemctl -q enable --now docker
         /opt/standins/rke/worker images v{version}-rancher1
         docker load -qi /opt/images/busybox.tar
         docker run -d --name ledger -v ledger:/ledger lab.test/busybox:1 sh -c 'echo entry >>/ledger/file; sleep 2147483647'"
    ))
    .map(drop)
}

/// The container and volume that [`prepare_docker`] made for the operator were never disturbed.
fn require_own_container_intact(host: &Host) -> Result<()> {
    assert_eq!(host.sh("docker exec ledger cat /ledger/file")?, "entry");
    Ok(())
}

/// Runs `first` and `second` at once.
fn both<T: Send>(
    first: impl FnOnce() -> Result<T> + Send,
    second: impl FnOnce() -> Result<()>,
) -> Result<T> {
    std::thread::scope(|scope| {
        let first = scope.spawn(first);
        second().and(first.join().unwrap())
    })
}
