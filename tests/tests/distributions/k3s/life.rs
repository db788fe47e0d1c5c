//! The main jobs, from a first rollout to a new address and a fresh OS.

use anyhow::Result;
use noderoll_tests::{
    Coordinator, Host, K3sCluster, Tool, Traffic, WEB, WEB_PORT, WorkerSetup, Workload, alone,
    example, in_parallel, rollout,
};

use super::{REGISTRIES, World, world};

/// A checksum of each file that says how the worker starts.
fn settings(host: &Host, tool: Tool, data_dir: &str) -> Result<String> {
    let name = tool.name();
    let places = format!(
        "/etc/rancher/{name} /etc/systemd/system/{name}* /etc/default/{name}* /usr/local/bin {data_dir}/agent/images"
    );
    host.sh(&format!("find {places} -type f 2>/dev/null | sort | xargs sha256sum"))
}

/// A `Rejoin` that keeps the settings and a local-path volume, and then an `Add`.
pub fn rejoin_and_add(world: &World, data_dir: &str) -> Result<()> {
    let World { k3s, coordinator, w1, w2 } = world;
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
    world.reboot(w1)?;

    world.give_w2_a_token_if_it_must()?;
    crate::add(cluster, coordinator)?;
    assert_eq!(w2.read(&format!("/etc/rancher/{name}/registries.yaml"))?, REGISTRIES);
    let holding = |text: &str| {
        w2.run(&format!(
            "grep -rslF '{text}' /etc /usr/local/lib /run/systemd/system /var/lib/noderoll-agent"
        ))
    };
    let secret = k3s.token.rsplit(':').next().unwrap();
    let given = format!("/etc/rancher/{name}/config.yaml.d/token.yaml\n");
    assert_eq!(holding(secret)?.stdout, if k3s.takes_bootstrap_tokens()? { "" } else { &given });
    assert_eq!(holding("noderoll/joining")?.stdout, "");
    world.reboot(w2)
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
        world.remove_w2("")?;

        let World { k3s, coordinator, w1, .. } = &world;
        coordinator.apply(&example("new-address.yaml")?)?.exited(0)?;
        assert_eq!(k3s.cluster.node("fra-w1")?["status"]["addresses"][0]["address"], "10.77.0.121");
        assert_eq!(w1.read("/etc/rancher/k3s/config.yaml")?, "# Pinned by hand.\n");
        k3s.cluster.require_back_after_reboot(w1, "fra-w1")?;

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
        world.reboot(w1)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_three_workers_reboot_and_get_new_addresses_while_no_request_fails() -> Result<()> {
    alone(|lab| {
        let mut workers = lab.boot_all(&[("cp1", 11), ("w1", 21), ("w2", 22), ("w3", 23)])?;
        let server = workers.remove(0);
        let k3s = K3sCluster::form(lab, Tool::K3s, "default", 244, &server)?;
        in_parallel(&workers, |host| k3s.join(host, host.name(), &WorkerSetup::default()))?;
        let (cluster, coordinator) = (&k3s.cluster, Coordinator::start(&k3s.cluster)?);
        coordinator.begin(&cluster.registration_with(""))?;
        coordinator.enrol_nodes(workers.iter().chain([&server]), &[])?;
        // Before Kubernetes 1.30 a hook can sleep only by running a program.
        cluster.apply(&WEB.replace("sleep: {seconds: 3}", "exec: {command: [sleep, '3']}"))?;
        cluster.wait_available("deployment/web")?;
        let traffic = Traffic::start(lab, server.address(), WEB_PORT)?;

        let reboot =
            rollout("reboot", &["nodes: {names: [w1, w2, w3]}", "steps: [{reboot: Always}]"]);
        let boots = in_parallel(&workers, Host::boot_id)?;
        coordinator.apply(&reboot)?.exited(0)?;
        for (host, before) in workers.iter().zip(boots) {
            assert_ne!(host.boot_id()?, before);
        }
        println!("{}", coordinator.expect(0, "report reboot")?.stdout);

        coordinator
            .apply(&rollout(
                "renumber",
                &[
                    "nodes: {names: [w1, w2, w3]}",
                    "method: Rejoin",
                    "steps: [{network: {}}]",
                    "overrides: {w1: {address: 10.77.0.121}, w2: {address: 10.77.0.122}, w3: {address: 10.77.0.123}}",
                ],
            ))?
            .exited(0)?;
        let tally = traffic.stop()?;
        tally.none_lost()?;
        println!("All {} requests were answered.", tally.answered);

        in_parallel((121..).zip(&workers), |(octet, host)| {
            cluster.require_back_after_reboot(host, host.name())?;
            let address = &cluster.node(host.name())?["status"]["addresses"][0]["address"];
            assert_eq!(*address, format!("10.77.0.{octet}"));
            Ok(())
        })?;
        cluster.require_no_traces()
    })
}
