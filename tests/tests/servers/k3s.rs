//! k3s and RKE2 servers: the stand-in around a real etcd and API server, or the real ones where variables name them.

use anyhow::Result;
use noderoll_tests::{Coordinator, Host, K3sCluster, Lab, Tool, alone, rollout};

use crate::{etcd, voters, wait_voters};

const SERVER: &str = "/var/lib/rancher/k3s/server";
const ROLES: &str = "roles: [controlplane, etcd, worker]";
const CUT_OFF: &str = "OUTPUT -d 10.77.0.11 -p tcp --dport 6443 -j REJECT";

/// Forms a cluster of the first `servers` hosts, and enrols the rest as spares.
fn start(
    lab: &Lab,
    tool: Tool,
    hosts: &[Host],
    servers: usize,
) -> Result<(K3sCluster, Coordinator)> {
    let k3s = K3sCluster::with_embedded_etcd(lab, tool, &hosts[..servers])?;
    let coordinator = Coordinator::start(&k3s.cluster)?;
    coordinator.begin(&k3s.cluster.registration_with(""))?;
    coordinator.enrol_nodes(&hosts[..servers], &[])?;
    hosts[servers..].iter().try_for_each(|spare| coordinator.enrol(spare, &[]))?;
    Ok((k3s, coordinator))
}

/// The server comes back from a power cut, as one of `count` voters.
fn reboot(k3s: &K3sCluster, coordinator: &Coordinator, host: &Host, count: usize) -> Result<()> {
    k3s.cluster.require_back_after_reboot(host, host.name())?;
    wait_voters(coordinator, count)
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_the_founder_comes_back_by_joining_and_a_cluster_of_its_own_is_caught() -> Result<()> {
    alone(|lab| {
        let hosts = lab.boot_all(&[("s1", 11), ("s2", 12), ("s3", 13)])?;
        let (k3s, coordinator) = start(lab, Tool::K3s, &hosts, 2)?;
        let (founder, cluster) = (&hosts[0], &k3s.cluster);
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
            .apply(&rollout("third", &["nodes: {names: [s3]}", "method: Add", ROLES]))?
            .exited(0)?;
        assert_eq!((identity()?, voters(&coordinator)?.len()), (before.clone(), 3));
        cluster.require_no_traces()?;
        [founder, &hosts[2]].iter().try_for_each(|host| reboot(&k3s, &coordinator, host, 3))?;
        assert_eq!(identity()?, before);
        Ok(())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_second_server_joins_through_a_passing_fault_and_with_the_firsts_manifests() -> Result<()> {
    alone(|lab| {
        let hosts = lab.boot_all(&[("s1", 11), ("s2", 12)])?;
        let (s1, s2) = (&hosts[0], &hosts[1]);
        let own = "{apiVersion: v1, kind: ConfigMap, metadata: {name: own, namespace: default}}\n";
        // Too large for one message, so it travels as an artifact.
        let own = format!("{own}{}", format!("#{:1000}\n", "").repeat(5000));
        s1.write(&format!("{SERVER}/manifests/local-storage.yaml.skip"), "")?;
        s1.write(&format!("{SERVER}/manifests/ours/own.yaml"), &own)?;
        let (k3s, coordinator) = start(lab, Tool::K3s, &hosts, 1)?;

        // A real server votes long before it is ready, and the stand-in is too quick for that.
        let slow = "[Service]\nExecStartPost=/bin/sleep 25\n";
        s2.write("/run/systemd/system/k3s.service.d/slow.conf", slow)?;
        // The fault begins when the service does, however long the fetching takes.
        let lift = format!(
            "until journalctl -u k3s | grep -q level=fatal; do sleep 1; done; sleep 9; iptables -D {CUT_OFF}"
        );
        s2.install_hook("cut", &format!("iptables -I {CUT_OFF}; systemd-run -q sh -c '{lift}'"))?;
        let add = ["nodes: {names: [s2]}", "method: Add", ROLES, "steps: [{hook: cut}]"];
        coordinator.apply(&rollout("second", &add))?.exited(0)?;

        s2.sh("journalctl -u k3s | grep level=fatal")?;
        assert_eq!(voters(&coordinator)?, ["s1", "s2"]);
        assert!(s2.read(&format!("{SERVER}/manifests/ours/own.yaml"))? == own);
        reboot(&k3s, &coordinator, s2, 2)?;
        assert!(s2.exists(&format!("{SERVER}/manifests/local-storage.yaml.skip"))?);
        assert_eq!(k3s.cluster.list(&["storageclasses"])?.len(), 0);
        Ok(())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_server_whose_join_fails_is_not_stopped_and_a_retry_keeps_the_quorum() -> Result<()> {
    alone(|lab| {
        let hosts = lab.boot_all(&[("s1", 11), ("s2", 12)])?;
        let ((k3s, coordinator), s2) = (start(lab, Tool::K3s, &hosts, 1)?, &hosts[1]);
        s2.install_hook("cut", &format!("iptables -I {CUT_OFF}"))?;
        let add = ["nodes: {names: [s2]}", "method: Add", ROLES, "steps: [{hook: cut}]"];
        coordinator.apply(&rollout("second", &add))?.exited(1)?.mentions("level=fatal")?;

        // It gets in after all, as one of two voters, and must not take pods before it has been verified.
        s2.sh(&format!("iptables -D {CUT_OFF}"))?;
        wait_voters(&coordinator, 2)?;
        k3s.cluster.wait_ready("s2")?;
        assert!(k3s.cluster.node("s2")?["spec"]["taints"].to_string().contains("noderoll/joining"));

        coordinator.expect(0, "retry second s2 --wait")?;
        assert_eq!(voters(&coordinator)?, ["s1", "s2"]);
        k3s.cluster.require_no_traces()?;
        reboot(&k3s, &coordinator, s2, 2)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_server_with_an_etcd_disk_rejoins_as_a_new_member_and_is_replaced() -> Result<()> {
    alone(|lab| {
        let hosts = lab.boot_all(&[("s1", 11), ("s2", 12), ("s3", 13), ("s4", 14)])?;
        let (s3, s4, disk) = (&hosts[2], &hosts[3], format!("{SERVER}/db/etcd"));
        s3.sh(&format!(
            "mkdir -p /data/etcd/lost+found {disk}; echo '/data/etcd {disk} none bind' >>/etc/fstab; mount {disk}"
        ))?;
        let skip = format!("{SERVER}/manifests/local-storage.yaml.skip");
        hosts[..3].iter().try_for_each(|server| server.write(&skip, ""))?;
        let (k3s, coordinator) = start(lab, Tool::K3s, &hosts, 3)?;
        wait_voters(&coordinator, 3)?;
        let member = || s3.read("/data/etcd/name");
        let before = member()?;

        coordinator
            .apply(&rollout("rejoin", &["nodes: {names: [s3]}", "method: Rejoin"]))?
            .exited(0)?;
        assert_ne!(member()?, before);
        assert_eq!(voters(&coordinator)?, ["s1", "s2", "s3"]);
        reboot(&k3s, &coordinator, s3, 3)?;

        let replace = ["method: Replace", "overrides: {s3: {replacement: s4}}"];
        coordinator.apply(&rollout("replace", &replace))?.exited(0)?;
        assert_eq!(voters(&coordinator)?, ["s1", "s2", "s4"]);
        assert!(s4.exists(&skip)? && !s3.exists(&format!("{SERVER}/manifests"))?);
        assert!(s3.exists("/var/lib/noderoll-agent/manifests/local-storage.yaml.skip")?);
        assert_eq!(s3.sh(&format!("mountpoint -q {disk}; ls {disk}"))?, "lost+found");
        reboot(&k3s, &coordinator, s4, 3)?;
        assert_eq!(k3s.cluster.list(&["storageclasses"])?.len(), 0);
        Ok(())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_an_rke2_host_with_both_units_idle_joins_a_hardened_cluster_as_a_server() -> Result<()> {
    alone(|lab| {
        let hosts = lab.boot_all(&[("s1", 11), ("s2", 12)])?;
        let (tool, s1, s2) = (Tool::Rke2, &hosts[0], &hosts[1]);
        // With IPv6 first, etcd does not listen on 127.0.0.1.
        let config = "profile: cis\nservice-cidr: fd00:43::/112,10.96.0.0/12\n";
        s1.write("/etc/rancher/rke2/config.yaml", config)?;
        s1.sh("useradd --system --user-group etcd")?;
        tool.unpack(lab, s2, &tool.default_data_dir())?;
        tool.install_units(s2)?;
        let (rke2, coordinator) = start(lab, tool, &hosts, 1)?;

        let add = rollout("second", &["nodes: {names: [s2]}", "method: Add", ROLES]);
        coordinator.apply(&add)?.exited(0)?;
        assert_eq!(voters(&coordinator)?, ["s1", "s2"]);
        s2.sh("id etcd; systemctl is-enabled rke2-server; ! systemctl is-enabled rke2-agent")?;
        reboot(&rke2, &coordinator, s2, 2)
    })
}
