//! A host gets a new name, address, cluster or OS, and stays the same host.

#![cfg(test)]

use anyhow::Result;
use noderoll_tests::{
    Cluster, Coordinator, Fleet, PATIENCE, Run, Shared, Workload, example, rollout, wait_for,
};
use serde_json::json;

/// `default` with two workers, and `staging` with a server alone.
static CLUSTERS: Shared<(Fleet, Cluster)> = Shared::new(|lab| {
    let (fleet, staging) = std::thread::scope(|scope| {
        let staging =
            scope.spawn(|| Cluster::form_named(lab, "staging", 245, &lab.boot("s1", 12)?, &[]));
        (Fleet::start(lab, 2), staging.join().unwrap())
    });
    let (fleet, staging) = (fleet?, staging?);
    fleet.coordinator.register(&staging)?;
    Ok((fleet, staging))
});

#[test]
#[ignore = "needs root and the lab"]
fn a_new_name_and_address_replace_pinned_ones_and_can_be_rolled_back() -> Result<()> {
    CLUSTERS.test(|_, (fleet, _)| {
        let (cluster, coordinator, w1) = (&fleet.cluster, &fleet.coordinator, &fleet.workers[0]);
        let pinned =
            "# Pinned.\nKUBELET_EXTRA_ARGS=\"--node-ip=10.77.0.21 --hostname-override=w1\"\n";
        w1.write("/etc/default/kubelet", pinned)?;
        // A file that only a drop-in names has the last word.
        let drop_in = "/etc/systemd/system/kubelet.service.d/90-pins.conf";
        w1.write(drop_in, "[Service]\nEnvironmentFile=/etc/pins\n")?;
        w1.write("/etc/pins", pinned)?;
        w1.sh("systemctl daemon-reload")?;
        w1.write("/data/notes/file", "text")?;
        cluster.kubectl(&["label", "node", "w1", "rack=r1"])?;
        let (id, file) = (coordinator.host("w1")?["id"].clone(), example("new-address.yaml")?);
        let notes =
            Workload::deployment("notes").local_volume("w1", "/data/notes").start(cluster)?;
        coordinator.apply(&file)?.exited(3)?.mentions("renaming the node would strand it")?;
        notes.remove(cluster)?;

        let taken = file.replace("10.77.0.121", "10.77.0.12");
        coordinator.apply(&taken)?.exited(3)?.mentions("10.77.0.12 is in use on host0")?;
        let planned = "hostname w1 -> fra-w1; address 10.77.0.21/24 -> 10.77.0.121/24 on host0";
        coordinator.apply(&file)?.exited(0)?.mentions(planned)?;
        let (host, node) = (coordinator.host("fra-w1")?, cluster.node("fra-w1")?);
        assert_eq!([&host["id"], &host["node"]], [&id, &json!("fra-w1")]);
        assert_eq!(
            [&node["status"]["addresses"][0]["address"], &node["metadata"]["labels"]["rack"]],
            ["10.77.0.121", "r1"]
        );
        assert!(cluster.node("w1").is_err());
        cluster.require_back_after_restart([w1])?;

        assert_eq!(w1.sh("hostname; grep w1 /etc/hosts")?, "fra-w1\n10.77.0.121 fra-w1");

        coordinator.expect(0, "rollback new-address --wait")?;
        assert_eq!(cluster.node("w1")?["status"]["addresses"][0]["address"], "10.77.0.21");
        assert_eq!(
            (cluster.list(&["nodes"])?.len(), w1.read("/etc/default/kubelet")?),
            (3, pinned.into())
        );
        assert_eq!(
            w1.sh(&format!("cat /etc/pins; rm {drop_in}; systemctl daemon-reload"))?,
            pinned.trim_end()
        );
        cluster.require_back_after_restart([w1])?;
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_change_that_cuts_the_host_off_undoes_itself_across_a_power_cut() -> Result<()> {
    CLUSTERS.test(|_, (fleet, _)| {
        let (cluster, coordinator, w1) = (&fleet.cluster, &fleet.coordinator, &fleet.workers[0]);
        // This gateway answers, so only the coordinator's silence tells the host that it leads nowhere.
        fleet.workers[1].sh("ip address add 10.99.0.1/24 dev host0")?;
        let unreachable = example("new-address.yaml")?
            .replace("10.77.0.121", "10.99.0.21")
            .replace("network: {}", "network: {gateway: 10.99.0.1, unlessReconnectedWithin: 8s}")
            .replace(
                "  steps:\n",
                "  steps:\n    - {run: touch /root/a, revert: {run: mv /root/a /root/b}}\n",
            )
            .replace("new-address", "cut-off");
        coordinator.begin(&unreachable)?;
        wait_for("the change", PATIENCE, || {
            w1.sh(
                "ip -o address | grep -qF 10.99.0.21/; ! systemctl -q is-active 'noderoll-step-*'",
            )
        })?;
        w1.power_off()?;
        w1.power_on()?;

        coordinator.expect(1, "watch cut-off")?.mentions("reverted its change: it was cut off")?;
        fleet.workers[1].sh("ip address delete 10.99.0.1/24 dev host0")?;
        assert_eq!(w1.sh("rm /root/b; hostname")?, "w1");
        assert_eq!(cluster.node("w1")?["status"]["addresses"][0]["address"], "10.77.0.21");
        assert!(cluster.is_cordoned("w1")? && cluster.node("fra-w1").is_err());
        coordinator.expect(5, "skip cut-off w1 --wait")?;
        cluster.kubectl(&["uncordon", "w1"])?;
        cluster.require_back_after_restart([w1])?;
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_wiped_disk_comes_back_as_the_same_host() -> Result<()> {
    CLUSTERS.test(|_, (fleet, _)| {
        let (cluster, coordinator, w1) = (&fleet.cluster, &fleet.coordinator, &fleet.workers[0]);
        cluster.kubectl(&["label", "node", "w1", "os=old"])?;
        w1.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--max-pods=77\n")?;
        let id = coordinator.host("w1")?["id"].clone();
        let spec = [
            "nodes: {names: [w1]}",
            "method: Rejoin",
            "steps: [{reinstall: {}}, {run: touch /root/set-up}]",
        ];
        let mount = "mkdir /mnt/data; mount -t tmpfs none /mnt/data";
        w1.sh(&format!("{mount}; echo 'none /mnt/data tmpfs' >>/etc/fstab"))?;
        coordinator
            .apply(&rollout("reinstall", &spec))?
            .exited(4)?
            .mentions("noderoll token create --host w1")?;

        w1.wipe()?;
        let token = coordinator.expect(0, "token create --host w1")?.success()?;
        coordinator.enrol_with_token(w1, &token, &["--allow-scripts"])?;
        coordinator.expect(1, "watch reinstall")?.mentions("/mnt/data held the node's data")?;
        w1.sh(mount)?;
        coordinator.expect(0, "retry reinstall w1 --wait")?;
        let node = cluster.node("w1")?;
        assert_eq!(
            [&node["metadata"]["labels"]["os"], &node["status"]["capacity"]["pods"]],
            ["old", "77"]
        );
        assert!(coordinator.host("w1")?["id"] == id && w1.exists("/root/set-up")?);
        fleet.cluster.lab().run("grep -rqs max-pods coordinator")?.exited(1)?;
        let saved = "import sqlite3; print(*sqlite3.connect('coordinator/noderoll.db').execute('SELECT COUNT(*) FROM saved_settings'))";
        assert_eq!(cluster.lab().command("python3").args(["-c", saved]).succeed()?, "(0,)");
        cluster.require_back_after_restart([w1])?;
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_worker_moves_to_a_cluster_with_another_pod_network() -> Result<()> {
    CLUSTERS.test(|lab, (fleet, staging)| {
        let (cluster, coordinator, w2) = (&fleet.cluster, &fleet.coordinator, &fleet.workers[1]);
        w2.sh("mkdir -p /data/disk/kept /data/scrap /mnt/disk; echo text | tee /data/disk/kept/file /data/scrap/file; mount --bind /data/disk /mnt/disk
               mkdir /mnt/ssd; mount -t tmpfs none /mnt/ssd; touch /mnt/ssd/file")?;
        let volumes = [("kept", "/mnt/disk/kept"), ("scrap", "/data/scrap"), ("ssd", "/mnt/ssd")];
        noderoll_tests::in_parallel(volumes, |(name, path)| Workload::new("Pod", name).local_volume("w2", path).start(cluster))?;
        cluster.kubectl(&["label", "node", "w2", "team=old"])?;
        let decided = example("move-to-staging.yaml")? + "  steps: [{run: umount /mnt/disk}]\n  drain: {deleteUnmanagedPods: true}\n";
        coordinator.apply(&decided.replace("keep: [{volume: kept}]", ""))?.exited(3)?.mentions("volume kept would go with w2")?;

        w2.sh("iptables -I OUTPUT -d 10.77.0.12 -j REJECT")?;
        coordinator.apply(&decided)?.exited(3)?.mentions("cannot reach 10.77.0.12:6443")?;
        w2.sh("iptables -D OUTPUT -d 10.77.0.12 -j REJECT")?;

        coordinator.apply(&decided)?.exited(1)?.mentions("/mnt/disk/kept, 4.00 KiB, kept")?.mentions("/mnt/disk held the node's data")?;
        w2.sh("mount --bind /data/disk /mnt/disk")?;
        coordinator.expect(0, "retry move w2 --wait")?;
        assert!(cluster.node("w2").is_err() && staging.node("w2")?["metadata"]["labels"]["team"].is_null());
        assert!(w2.read("/mnt/disk/kept/file")? == "text\n" && !w2.exists("/data/scrap")?);

        assert_eq!(w2.sh("mountpoint -q /mnt/ssd; ls /mnt/ssd")?, "");
        Workload::deployment("guest").script("echo served >/tmp/index.html; httpd -f -p 8080 -h /tmp").start(staging)?;
        let address = staging.list(&["pods"])?[0]["status"]["podIP"].as_str().unwrap().to_owned();
        assert!(address.starts_with("10.245.22."), "{address}");
        wait_for("the pod to answer", PATIENCE, || lab.run(&format!("curl -m 5 {address}:8080"))?.mentions("served"))?;
        staging.require_back_after_restart([w2])?;
        staging.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn agents_follow_the_coordinator_to_a_new_address_once_it_answers_there() -> Result<()> {
    CLUSTERS.test(|lab, (fleet, _)| {
        let (coordinator, server) = (&fleet.coordinator, &fleet.server);
        let known = || server.sh("jq -c '.coordinators + .formerCoordinators' /var/lib/noderoll-agent/identity.json");
        coordinator.expect(0, "redirect-agents 10.77.0.12:7555")?;
        let both = json!(["10.77.0.12:7555", Coordinator::address()]).to_string();
        noderoll_tests::wait_until("the old address to serve meanwhile", PATIENCE, || Ok(known()? == both))?;
        coordinator.wait_connected("cp1")?;

        lab.sh(&format!("on-host s1 systemd-run -q --socket-property=ListenStream=7555 /lib/systemd/systemd-socket-proxyd {}", Coordinator::address()))?;
        server.sh("systemctl restart noderoll-agent")?;
        noderoll_tests::wait_until("the old address to be dropped", PATIENCE, || Ok(known()? == r#"["10.77.0.12:7555"]"#))
    })
}
