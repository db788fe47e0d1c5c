//! k3s and RKE2: the stand-in, or the real ones where variables name them.

use anyhow::Result;
use noderoll_tests::{
    Coordinator, Host, K3sCluster, Lab, Tool, WorkerSetup, Workload, alone, example, rollout,
};

const REGISTRIES: &str = "mirrors:\n  docker.io: {endpoint: ['https://mirror.example']}\n";

struct World {
    k3s: K3sCluster,
    coordinator: Coordinator,
    w1: Host,
    /// Blank, and enrolled.
    w2: Host,
}

fn world(lab: &Lab, tool: Tool, setup: &WorkerSetup<'_>) -> Result<World> {
    let [server, w1, w2] =
        lab.boot_all(&[("cp1", 11), ("w1", 21), ("w2", 22)])?.try_into().ok().unwrap();
    let k3s = K3sCluster::form(lab, tool, "default", 244, &server)?;
    w1.write(&format!("/etc/rancher/{}/registries.yaml", tool.name()), REGISTRIES)?;
    k3s.join(&w1, "w1", setup)?;
    let coordinator = Coordinator::start(&k3s.cluster)?;
    coordinator.begin(&k3s.cluster.registration_with(""))?;
    coordinator.enrol_nodes([&w1], &[])?;
    coordinator.enrol(&w2, &[])?;
    assert_eq!(coordinator.host("w1")?["distribution"], tool.name());
    Ok(World { k3s, coordinator, w1, w2 })
}

/// A checksum of each file that says how the worker starts.
fn settings(host: &Host, tool: Tool, data_dir: &str) -> Result<String> {
    let name = tool.name();
    let places = format!(
        "/etc/rancher/{name} /etc/systemd/system/{name}* /etc/default/{name}* /usr/local/bin {data_dir}/agent/images"
    );
    host.sh(&format!("find {places} -type f 2>/dev/null | sort | xargs sha256sum"))
}

/// A `Rejoin` that keeps the settings and a local-path volume, and then an `Add`.
fn rejoin_and_add(World { k3s, coordinator, w1, w2 }: &World, data_dir: &str) -> Result<()> {
    let (cluster, name, path) =
        (&k3s.cluster, k3s.tool.name(), format!("{data_dir}/storage/pvc-1"));
    w1.write(&format!("{path}/file"), "text")?;
    let volume = Workload::deployment("pvc-1").local_volume("w1", &path).start(cluster)?;
    let password = || {
        anyhow::Ok(cluster.get(&["secret", "-n", "kube-system", &format!("w1.node-password.{name}")])?["data"].take())
    };
    let before = (settings(w1, k3s.tool, data_dir)?, password()?);

    let by_script =
        rollout("script", &["nodes: {names: [w1]}", "method: Rejoin", "uninstall: Script"]);
    coordinator.apply(&by_script)?.exited(3)?.mentions(&format!("the volume at {path}"))?;
    crate::rejoin(cluster, coordinator, w1)?;
    assert_eq!(settings(w1, k3s.tool, data_dir)?, before.0);
    assert_ne!(password()?, before.1);
    assert_eq!(w1.read(&format!("{path}/file"))?, "text");
    volume.remove(cluster)?;

    crate::add(cluster, coordinator)?;
    assert_eq!(w2.read(&format!("/etc/rancher/{name}/registries.yaml"))?, REGISTRIES);
    w2.run(&format!(
        "grep -rsF -e '{}' -e noderoll/joining /etc /usr/local/lib /run/systemd/system",
        k3s.token
    ))?
    .exited(1)?;
    // It has no token now, and must be able to start with its certificate alone.
    w2.sh(&format!("timeout 100 systemctl restart {name}-agent")).map(drop)
}

fn remove_w2(World { k3s, coordinator, w2, .. }: &World, how: &str) -> Result<()> {
    coordinator
        .apply(&rollout("remove", &["nodes: {names: [w2]}", "method: Remove", how]))?
        .exited(0)?;
    let find = "find /etc /usr/local /var/lib /run/k3s /data -xdev \\( -name '*k3s*' -o -name '*rke2*' -o -name rancher \\) 2>/dev/null";
    assert_eq!(w2.run(&format!("{find} || true; noderoll-agent scan -o json"))?.stdout, "[]\n");
    assert_eq!(k3s.cluster.list(&["nodes"])?.len(), 2);
    Ok(())
}

#[test]
#[ignore = "needs root and the lab"]
fn k3s_workers_rejoin_join_and_leave() -> Result<()> {
    alone(|lab| {
        let setup = WorkerSetup {
            data_dir: Some("/data/k3s"),
            config: "# Pinned by hand.\nnode-ip: 10.77.0.21\n",
            variables: "K3S_NODE_NAME=w1",
            arguments: "--data-dir /data/k3s --kubelet-arg=max-pods=77",
        };
        let world = world(lab, Tool::K3s, &setup)?;
        world.w1.install_example_hook("show-host")?;
        world.coordinator.apply(&example("first-rollout.yaml")?)?.exited(0)?;
        rejoin_and_add(&world, "/data/k3s")?;
        remove_w2(&world, "")?;

        let World { k3s, coordinator, w1, .. } = &world;
        ["set-network", "restore-network"]
            .iter()
            .try_for_each(|hook| w1.install_example_hook(hook))?;
        coordinator.apply(&example("new-address.yaml")?)?.exited(0)?;
        assert_eq!(k3s.cluster.node("fra-w1")?["status"]["addresses"][0]["address"], "10.77.0.121");
        assert_eq!(w1.read("/etc/rancher/k3s/config.yaml")?, "# Pinned by hand.\n");

        // With no peer left, a fresh OS gets the program, the images and the settings from the coordinator.
        let back = "overrides: {fra-w1: {name: w1, address: auto}}";
        coordinator
            .apply(&rollout(
                "fresh",
                &["nodes: {names: [fra-w1]}", "method: Rejoin", "steps: [{reinstall: {}}]", back],
            ))?
            .exited(4)?;
        w1.wipe()?;
        coordinator.enrol_with_token(
            w1,
            &coordinator.expect(0, "token create --host fra-w1")?.success()?,
            &[],
        )?;
        coordinator.expect(0, "watch fresh")?;
        let status = &k3s.cluster.node("w1")?["status"];
        assert_eq!(
            [&status["addresses"][0]["address"], &status["capacity"]["pods"]],
            ["10.77.0.21", "77"]
        );
        w1.run("grep -r node-ip /etc/rancher/k3s")?.exited(1)?;
        Ok(())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_rke2_workers_rejoin_join_and_leave() -> Result<()> {
    alone(|lab| {
        let world = world(lab, Tool::Rke2, &WorkerSetup::default())?;
        rejoin_and_add(&world, &Tool::Rke2.default_data_dir())?;
        let rule = "INPUT -m comment --comment 'for flannel hosts' -j ACCEPT";
        world.w2.sh(&format!("iptables -A {rule}"))?;
        let by_script =
            rollout("script", &["nodes: {names: [w2]}", "method: Remove", "uninstall: Script"]);
        world.coordinator.apply(&by_script)?.exited(3)?.mentions("for flannel hosts")?;
        world.w2.sh(&format!("iptables -D {rule}"))?;
        remove_w2(&world, "uninstall: Script")?;
        world.coordinator.expect(0, "logs w2")?.mentions("the vendor's script ended").map(drop)
    })
}
