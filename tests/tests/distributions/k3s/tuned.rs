//! Workers as they are after years: tuned by hand, with a token and a server that are long gone.

use anyhow::Result;
use noderoll_tests::{HostRecord, Shared, Tool, WorkerSetup, Workload};
use serde_json::json;

use super::{World, world};

const AGENT: &str = "/var/lib/rancher/k3s/agent";
const VARIABLES: &str = "/etc/systemd/system/k3s-agent.service.env";
const KUBELET_DROP_IN: (&str, &str) = (
    "etc/kubelet.conf.d/50-own.conf",
    "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nmaxPods: 66\n",
);
const CONTAINERD_DROP_IN: (&str, &str) = ("etc/containerd/config-v3.toml.d/own.toml", "# Own.\n");

static WORLD: Shared<World> = Shared::new(|lab| {
    let config = "kubelet-arg: [provider-id=metal://w1, serialize-image-pulls=true]\n";
    let world = world(lab, Tool::K3s, &WorkerSetup { config, ..WorkerSetup::default() })?;
    for (path, text) in [KUBELET_DROP_IN, CONTAINERD_DROP_IN] {
        world.w1.write(&format!("{AGENT}/{path}"), text)?;
    }
    Ok(world)
});

#[test]
#[ignore = "needs root and the lab"]
fn a_retried_add_keeps_the_hosts_own_files_and_takes_nothing_personal_from_its_peer() -> Result<()>
{
    WORLD.test(|_, world| {
        let World { k3s, coordinator, w1, w2 } = world;
        let (cache, own) =
            (format!("{AGENT}/images/.cache.json"), "/etc/rancher/k3s/config.yaml.d/own.yaml");
        w1.write(&cache, "{}")?;
        w2.write(own, "node-label+: [rack=r2]\n")?;
        world.give_w2_a_token_if_it_must()?;
        let broken = "/etc/systemd/system/k3s-agent.service.d/broken.conf";
        w2.write(broken, "[Service]\nRestart=no\nExecStartPre=/bin/false\n")?;

        world.apply("add", "w2", &["method: Add"])?.exited(1)?.mentions("did not start")?;
        w2.sh(&format!("rm {broken}"))?;
        coordinator.expect(0, "retry add w2 --wait")?;

        let node = k3s.cluster.node("w2")?;
        assert_eq!(node["metadata"]["labels"]["rack"], "r2");
        assert_ne!(node["spec"]["providerID"], "metal://w1");
        assert!(w2.exists(own)? && !w2.exists(&cache)?);
        w2.sh("grep -r serialize-image-pulls=true /etc/rancher/k3s")?;
        for (path, text) in [KUBELET_DROP_IN, CONTAINERD_DROP_IN] {
            assert_eq!(w2.read(&format!("{AGENT}/{path}"))?, text);
        }
        world.reboot(w2)?;
        w1.sh(&format!("rm {cache}"))?;
        world.remove_w2("")
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_server_and_a_token_are_tried_before_the_cordon_and_dead_ones_are_replaced() -> Result<()> {
    WORLD.test(|_, world| {
        let World { k3s, w1, .. } = world;
        let rejoin = || world.apply("stale", "w1", &["method: Rejoin"]);
        let set = |name: &str, value: &str| {
            w1.sh(&format!("sed -i 's|^{name}=.*|{name}={value}|' {VARIABLES}"))
        };
        let uid = || anyhow::Ok(k3s.cluster.node("w1")?["metadata"]["uid"].take());
        let before = uid()?;
        set("K3S_URL", "https://10.77.0.99:6443")?;
        set("K3S_TOKEN", "rotated-since")?;

        let rule = "OUTPUT -p tcp --syn --dport 6443 -j REJECT";
        w1.sh(&format!("iptables -I {rule}"))?;
        rejoin()?.exited(3)?.mentions("reaches no server")?;
        w1.sh(&format!("iptables -D {rule}"))?;
        if !k3s.takes_bootstrap_tokens()? {
            rejoin()?.exited(3)?.mentions("rejects its token")?;
            set("K3S_TOKEN", &k3s.token)?;
        }
        assert_eq!((uid()?, k3s.cluster.is_cordoned("w1")?), (before.clone(), false));

        rejoin()?.exited(0)?;
        assert_ne!(uid()?, before);
        w1.run(&format!("grep -r -e 10.77.0.99 -e rotated-since /etc/rancher {VARIABLES}"))?
            .exited(1)?;
        world.reboot(w1)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn what_the_vendors_script_deletes_is_put_back() -> Result<()> {
    WORLD.test(|_, world| {
        let World { k3s, coordinator, w1, .. } = world;
        let pod = format!("{AGENT}/pod-manifests/own.json");
        w1.write(&pod, Workload::new("Pod", "own").object().to_string())?;
        w1.write("/etc/rancher/k3s/certificates/registry.crt", "A certificate.\n")?;
        w1.write("/srv/checkout/30.yaml", "debug: false\n")?;
        w1.sh("mkdir -p /etc/rancher/k3s/config.yaml.d; ln -s /srv/checkout/30.yaml /etc/rancher/k3s/config.yaml.d/")?;
        let files = || {
            w1.sh(&format!(
                "cd {AGENT}; sha256sum {pod} {} {} /etc/rancher/k3s/certificates/*
                 find /usr/local/bin /etc/rancher/k3s -type l -printf '%p %l\n' | sort",
                KUBELET_DROP_IN.0, CONTAINERD_DROP_IN.0
            ))
        };
        let before = files()?;
        assert!(before.contains("/usr/local/bin/crictl k3s"), "{before}");

        world.apply("script", "w1", &["method: Rejoin", "uninstall: Script"])?.exited(0)?;
        coordinator.expect(0, "logs w1")?.mentions("the vendor's script ended")?;
        assert_eq!(files()?, before);
        world.reboot(w1)?;
        k3s.cluster.wait(&["pod", "own-w1"], "to run", |pod| pod["status"]["phase"] == "Running")?;
        w1.sh(&format!("rm {pod}")).map(drop)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_reboot_stops_pods_gracefully_and_leaves_none_for_systemd_to_wait_for() -> Result<()> {
    WORLD.test(|_, world| {
        let World { k3s, w1, .. } = world;
        let daemon = |name, script, grace: u32| {
            Workload::new("DaemonSet", name)
                .only_on("w1")
                .volume(json!({"hostPath": {"path": "/root"}}))
                .script(script)
                .pod("terminationGracePeriodSeconds", json!(grace))
                .start(&k3s.cluster)
        };
        let tidy = "trap 'sleep 2; echo tidied >/volume/tidy; exit' TERM; sleep 2147483647 & wait";
        let daemons = [daemon("tidy", tidy, 30)?, daemon("deaf", "exec sleep 2147483647", 1)?];
        let witness = "#!/bin/sh\nexec >/root/left 2>&1\npgrep -c containerd-shim\ncat /root/tidy\n";
        w1.write_executable("/root/witness", witness)?;
        // It is stopped after the network, and so after every unit that needs that.
        w1.sh("systemd-run -q --remain-after-exit -p Before=network.target -p ExecStop=/root/witness true")?;

        world.apply("reboot", "w1", &["steps: [{reboot: Always}]"])?.exited(0)?;
        assert_eq!(w1.read("/root/left")?, "0\ntidied\n");
        k3s.cluster.delete_all(daemons)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_plain_rejoin_and_a_reboot_leave_a_tuned_host_as_it_was() -> Result<()> {
    WORLD.test(|_, world| {
        let (cluster, w1) = (&world.k3s.cluster, &world.w1);
        w1.tune_by_hand()?;
        cluster.kubectl(&["label", "node", "w1", "rack=r1"])?;
        cluster.kubectl(&["annotate", "node", "w1", "example.com/owner=storage"])?;
        // k3s reads its files only when it starts, and the set-up wrote some after that.
        world.reboot(w1)?;
        let before = HostRecord::take(cluster, w1)?;

        world.apply("plain", "w1", &["method: Rejoin"])?.exited(0)?;
        before.require_same(cluster, w1)?;
        world.reboot(w1)?;
        before.require_same(cluster, w1)?;
        // The vendor's script would be refused for these.
        w1.sh("systemctl -q disable own-network; rm -r /var/lib/kubelet/{backup_state,pki/corp-*}
               iptables-save | grep -v -e KUBE-ALLOW-ADMINS -e 'added by ops' | iptables-restore")
            .map(drop)
    })
}
