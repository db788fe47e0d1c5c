//! The cleaner on real kernel objects, containerd and Docker, beside all that an operator keeps on a host.

#![cfg(test)]

mod rollouts;

use anyhow::Result;
use noderoll_tests::{Host, Lab, PATIENCE, Workload, alone, wait_for};
use serde_json::json;

/// Each back end and family that this kernel has.
const IPTABLES: &str = "IPTABLES=$(for tool in ip{,6}tables-{legacy,nft}; do ! $tool -t nat -S &>/dev/null || echo $tool; done)";

const STATE: &str = r"
ip -o link | cut -d' ' -f2; ip -o -4 address; ip route show table all | grep -v ^local; ip rule; ip netns
for tool in $IPTABLES; do for table in filter nat mangle; do $tool -t $table -S; done; done
nft list tables | sort; ipset save
docker ps -a --format '{{.ID}} {{.State}}'; docker volume ls -q; docker exec k8s_ledger cat /ledger/file
findmnt -ln -o TARGET; find /sys/fs/cgroup -maxdepth 2 -name 'kubepods*'; ls /run/containerd/s
readlink /var/lib/dockershim
find /data /srv /var/lib/{kubelet,cni,calico} /etc/cni -type f -exec sha256sum {} + | sort";

fn sh(host: &Host, script: &str) -> Result<String> {
    host.sh(&format!("{IPTABLES}\n{script}"))
}

fn host(lab: &Lab) -> Result<Host> {
    let host = lab.boot("h1", 21)?;
    host.install_agent()?;
    Ok(host)
}

/// A kubelet with no cluster, and one pod with a host port on the bridge plugin.
fn start_a_pod(host: &Host) -> Result<()> {
    let bridge = json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "ipMasq": true, "ipam": {"type": "host-local", "subnet": "10.244.21.0/24"}});
    let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge, {"type": "portmap", "capabilities": {"portMappings": true}}]});
    host.write("/etc/cni/net.d/10-pods.conflist", network.to_string())?;
    let pod = Workload::new("Pod", "web")
        .volume(json!({"emptyDir": {"medium": "Memory"}}))
        .container("ports", json!([{"containerPort": 80, "hostPort": 8080}]));
    host.write("/root/pods/web.json", pod.object().to_string())?;
    host.sh("[ -e /sys/fs/cgroup/cgroup.controllers ] && driver=systemd || driver=cgroupfs
             systemd-run -qu lone-kubelet kubelet --pod-manifest-path=/root/pods --cgroup-driver=$driver --fail-swap-on=false \
               --fail-cgroupv1=false --image-gc-high-threshold=100 '--eviction-hard=nodefs.available<0%'")?;
    wait_for("the pod", PATIENCE, || {
        host.sh("[ $(ctr -n k8s.io tasks list | grep -c RUNNING) = 2 ]")
    })
    .map(drop)
}

#[test]
#[ignore = "needs root and the lab"]
fn every_plugins_leftovers_go_and_the_operators_things_stay_byte_for_byte() -> Result<()> {
    alone(|lab| {
        let host = host(lab)?;
        sh(&host, include_str!("operator.sh"))?;
        let before = sh(&host, STATE)?;
        start_a_pod(&host)?;
        sh(&host, include_str!("plugins.sh"))?;

        host.run("noderoll-agent clean --yes")?.exited(3)?.mentions("is running")?;
        host.sh("systemctl stop lone-kubelet")?;
        let littered = sh(&host, STATE)?;
        host.run("noderoll-agent clean --dry-run")?
            .exited(0)?
            .mentions("pod default/web-h1")?
            .mentions("link cilium_host")?;
        host.run("noderoll-agent clean </dev/null")?.exited(3)?;
        let yes_after_a_change = "{ until grep -qs 'Remove all' /run/asked; do sleep 0.1; done
                                    ip link add flannel.7 type bridge; echo y; } | noderoll-agent clean 2>/run/asked";
        host.run(yes_after_a_change)?.exited(3)?.mentions("link flannel.7")?;
        host.sh("ip link delete flannel.7")?;
        assert_eq!(sh(&host, STATE)?, littered);

        host.run("noderoll-agent clean --yes --keep /var/lib/calico/kept")?
            .exited(0)?
            .mentions("kept /var/lib/cni/share")?;
        let after = sh(&host, STATE)?;
        let only_in = |one: &str, other: &str| {
            one.lines().filter(|line| !other.contains(line)).collect::<Vec<_>>().join("\n")
        };
        assert!(
            after == before,
            "lost:\n{}\nleft:\n{}",
            only_in(&before, &after),
            only_in(&after, &before)
        );
        host.run("pgrep -f 'namespace k8s.i[o]'")?.exited(1)?;

        // iptables-save leaves out a table with a rule that only nft can express.
        host.sh("nft add rule ip filter INPUT ct state vmap '{ invalid : drop }'")?;
        host.run("noderoll-agent clean --dry-run --keep /var/lib/calico/kept")?
            .exited(0)?
            .mentions("Nothing of Kubernetes' is left")?;
        host.sh("nft add chain ip filter KUBE-FORWARD")?;
        host.run("noderoll-agent scan")?.exited(1)?.mentions("`ip filter`").map(drop)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_mount_that_is_busy_or_hangs_stops_it_before_any_file_is_deleted() -> Result<()> {
    alone(|lab| {
        let host = host(lab)?;
        start_a_pod(&host)?;
        host.write("/root/stalling.py", include_str!("stalling.py"))?;
        // With its runtime stopped too, as after a stop of k3s, the pod is found by its shim.
        host.sh("systemctl stop lone-kubelet containerd
                 mkdir -p '/var/lib/kubelet/plugins/in use' /var/lib/kubelet/plugins/nfs; cd /var/lib/kubelet/plugins
                 mount -t tmpfs none 'in use'; echo text >'in use/file'
                 systemd-run -qu user --working-directory=\"$PWD/in use\" sleep infinity
                 systemd-run -qu nfs python3 /root/stalling.py $PWD/nfs
                 until mountpoint -q nfs; do sleep 0.1; done
                 mount -t tmpfs none nfs/below; systemctl kill --signal=STOP nfs")?;

        let stopped = host.run("noderoll-agent clean --yes")?.exited(1)?;
        stopped
            .mentions("/var/lib/kubelet/plugins/nfs/below hangs")?
            .mentions("in use: target is busy")?;
        assert_eq!(host.read("/var/lib/kubelet/plugins/in use/file")?, "text\n");
        assert!(host.exists("/var/lib/kubelet/pods")?);

        host.sh(
            "systemctl stop user; systemctl kill --signal=CONT nfs; noderoll-agent clean --yes",
        )?;
        assert!(!host.exists("/var/lib/kubelet")? && !host.exists("/run/containerd/runc/k8s.io")?);
        assert_eq!(host.sh("ls /run/containerd/s")?, "");
        assert!(!host.exists("/var/lib/cni")? && !host.sh("iptables-save")?.contains("CNI-"));
        host.run("pgrep -f 'sleep 214748364[7]'")?.exited(1).map(drop)
    })
}
