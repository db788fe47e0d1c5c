//! What the agent checks and does on a worker around a reboot and a removal.

use anyhow::Result;
use noderoll_tests::{Fleet, PATIENCE, Shared, Workload, rollout, wait_for};
use serde_json::json;

static FLEET: Shared<Fleet> = Shared::new(|lab| Fleet::start(lab, 2));

#[test]
#[ignore = "needs root and the lab"]
fn a_new_kernel_is_booted_once_no_lock_blocks_it_and_a_lost_mount_fails_the_node() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (coordinator, w1) = (&fleet.coordinator, &fleet.workers[0]);
        w1.sh("mv /run/systemd/container /run")?;
        w1.run("noderoll-agent reboot-required")?.exited(1)?.mentions("no way to say")?;
        w1.sh("mv /run/container /run/systemd; touch /boot/vmlinuz-99.0.0-1-amd64
               mkdir /mnt/disk; mount -t tmpfs none /mnt/disk; echo 'none /mnt/disk broken nofail' >>/etc/fstab
               systemd-run -qu backup systemd-inhibit --what=shutdown --who=backup --why=nightly sleep infinity")?;
        wait_for("the lock", PATIENCE, || w1.sh("systemd-inhibit --list | grep nightly"))?;
        let boot = w1.boot_id()?;

        let steps = "steps: [{reboot: IfRequired}]";
        coordinator.begin(&rollout("kernel", &["nodes: {names: [w1]}", steps]))?;
        wait_for("the lock's holder to be named", PATIENCE, || {
            coordinator.expect(0, "logs w1")?.mentions("the inhibitor lock of backup")
        })?;
        assert_eq!(w1.boot_id()?, boot);
        w1.sh("systemctl stop backup")?;
        coordinator.expect(1, "watch kernel")?.mentions("/mnt/disk was mounted before")?;
        let second_boot = w1.boot_id()?;
        assert!(second_boot != boot && fleet.cluster.is_cordoned("w1")?);

        coordinator.expect(0, "retry kernel w1")?;
        coordinator.expect(1, "watch kernel")?.mentions("/mnt/disk was mounted before")?;
        w1.sh("mount -t tmpfs none /mnt/disk")?;
        coordinator.expect(0, "retry kernel w1")?;
        coordinator.expect(0, "watch kernel")?;
        assert_eq!(w1.boot_id()?, second_boot, "a kernel that the boot passed over asks for no other");
        Ok(())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_removal_is_refused_early_or_else_ends_pods_gracefully_and_leaves_no_secret() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator, w2) = (&fleet.cluster, &fleet.coordinator, &fleet.workers[1]);
        let copies = "/var/lib/noderoll-agent/snapshots/etcd-20260102T030405Z.db \
                      /etc/kubernetes/tmp/kubeadm-backup-etcd-2026-01-02-03-04-05/member/db";
        w2.sh(&format!(
            "for file in {copies} /data/real/file; do install -D /etc/hostname $file; done
             mkdir /data/notes; ln -s real /data/volume"
        ))?;
        Workload::new("DaemonSet", "address")
            .only_on("w2")
            .volume(json!({"hostPath": {"path": "/data/notes"}}))
            .script("trap 'sleep 1; echo released >/volume/address; exit' TERM; sleep 2147483647 & wait")
            .start(cluster)?;
        // It is set up as kube-vip is, and does not give its address up.
        Workload::new("DaemonSet", "kube-vip")
            .only_on("w2")
            .container("env", json!([{"name": "vip_arp", "value": "true"}, {"name": "address", "value": "10.77.0.200"}]))
            .start(cluster)?;
        w2.sh("ip address add 10.77.0.200/32 dev host0; ip address add 10.77.0.201/32 dev host0
               systemctl start docker; docker load -qi /opt/images/busybox.tar
               docker run -d --network none -v /data/notes:/notes -l io.kubernetes.pod.name=old -l io.kubernetes.container.name=old \
                 lab.test/busybox:1 sh -c 'trap \"sleep 1; echo stopped >/notes/docker; exit\" TERM; sleep 2147483647 & wait'")?;
        cluster.apply(&Workload::deployment("old").replicas(0).local_volume("w2", "/data/volume").manifest())?;
        let file = rollout("remove", &["method: Remove", "nodes: {names: [w2]}", "discard: [{volume: old}]"]);

        wait_for("the refusal", PATIENCE, || {
            coordinator.with_file(&["plan"], &file)?.exited(3)?.mentions("is a symlink to /data/real")
        })?;
        w2.sh("rm /data/volume; mv /data/real /data/volume; mkdir /data/volume/disk; mount -t tmpfs none /data/volume/disk")?;
        coordinator.apply(&file)?.exited(3)?.mentions("has a mount at /data/volume/disk")?;
        w2.sh("umount /data/volume/disk
               ipset create cali40all hash:net; iptables -A INPUT -m set --match-set cali40all src -j ACCEPT
               mv /usr/sbin/ipset /root")?;
        coordinator.apply(&file)?.exited(3)?.mentions("needs `ipset`")?;
        assert!(!cluster.is_cordoned("w2")?);

        w2.sh("mv /root/ipset /usr/sbin")?;
        coordinator.apply(&file)?.exited(0)?;
        assert_eq!(w2.read("/data/notes/address")?, "released\n");
        assert_eq!(w2.read("/data/notes/docker")?, "stopped\n");
        assert_eq!(w2.sh("ip -o -4 address show host0 | awk '{ print $4 }'")?, "10.77.0.22/24\n10.77.0.201/32");
        assert!(!w2.sh("iptables-save; ip6tables-save")?.contains("KUBE-"));
        for path in copies.split(' ').chain(["/data/volume", "/var/lib/kubelet", "/var/lib/cni"]) {
            assert!(!w2.exists(path)?, "{path}");
        }
        Ok(())
    })
}
