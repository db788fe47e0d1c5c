//! Clusters and hosts that make it hard, and commands that are cut short.

use anyhow::Result;
use nix::sys::signal::Signal;
use noderoll_tests::{Coordinator, Host, PATIENCE, Run, built_program, wait_until};

use crate::{command, install, left_in, require_nothing_left, results, with_no_agents};

/// An image that has dash and its C library, and no other program.
const ONLY_A_SHELL: &str = r#"cd "$(mktemp -d)"; mkdir -p root/bin
cp /bin/dash root/bin/sh; cp -L --parents $(ldd /bin/dash | grep -o '/[^ ]*') root; tar -C root -cf layer.tar .
printf '{"architecture":"amd64","os":"linux","config":{"User":"1000","Env":["PATH=/bin"]},"rootfs":{"type":"layers","diff_ids":["sha256:%.64s"]}}' "$(sha256sum layer.tar)" >config.json
echo '[{"Config":"config.json","RepoTags":["lab.test/shell:1"],"Layers":["layer.tar"]}]' >manifest.json
tar -c manifest.json config.json layer.tar | ctr -n k8s.io images import -"#;

fn require_untouched(host: &Host) -> Result<()> {
    host.sh("! ls /usr/bin/noderoll-agent && ! systemctl cat noderoll-agent").map(drop)
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_it_installs_under_pod_security_with_a_bare_shell_on_a_read_only_usr() -> Result<()> {
    with_no_agents(|_, fleet, w1| {
        let cluster = &fleet.cluster;
        let enforce = "pod-security.kubernetes.io/enforce";
        cluster.kubectl(&[
            "label",
            "namespace",
            "kube-system",
            &format!("{enforce}=restricted"),
        ])?;
        cluster.kubectl(&["cordon", "w1"])?;
        cluster.kubectl(&["taint", "node", "w1", "dedicated=x:NoExecute"])?;
        w1.sh(&format!("{ONLY_A_SHELL}\nmount --bind -o ro /usr /usr"))?;

        install(fleet, "-l kubernetes.io/hostname=w1 --image lab.test/shell:1")?
            .exited(0)?
            .mentions("a temporary namespace")?;

        assert_eq!(fleet.coordinator.host("w1")?["node"], "w1");
        require_untouched(&fleet.server)?;
        assert!(cluster.is_cordoned("w1")?);
        w1.sh("cmp /opt/bin/noderoll-agent /opt/noderoll/noderoll-agent; umount -l /usr")?;
        cluster.kubectl(&["label", "namespace", "kube-system", &format!("{enforce}-")])?;
        cluster.kubectl(&["taint", "node", "w1", "dedicated-"])?;
        cluster.kubectl(&["uncordon", "w1"])?;

        // Neither etcd nor any log has seen a token.
        for host in [&fleet.server, w1] {
            let places =
                "/var/lib/etcd /var/log /run/log /etc /var/lib/noderoll-agent /var/lib/kubelet";
            let found = host.run(&format!(r"grep -rlsE 'nr1\.[0-9a-f]{{64}}' {places}"))?;
            assert_eq!(found.stdout, "");
        }
        cluster.require_back_after_reboot(w1, "w1")?;
        let boot = w1.boot_id()?;
        fleet.coordinator.wait_host("w1", "to return", |host| host["bootId"] == boot)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_what_cannot_work_is_explained_and_leaves_the_host_alone() -> Result<()> {
    with_no_agents(|lab, fleet, w1| {
        let mut asking = fleet.coordinator.command();
        asking.arg("install").env("KUBECONFIG", fleet.cluster.kubeconfig());
        asking
            .outcome_with_input(b"n\n")?
            .exited(3)?
            .mentions(&Coordinator::address())?
            .mentions("install the agent")?;
        install(fleet, "w2")?.exited(2)?.mentions("did you mean w1")?;
        install(fleet, "--agent /etc/passwd")?.exited(2)?;
        install(fleet, "w1 --agent /bin/true")?.exited(1)?.mentions("is not noderoll-agent")?;
        install(fleet, "w1 --image lab.test/absent:1")?
            .exited(1)?
            .mentions("cannot pull lab.test/absent:1")?;
        install(fleet, "w1 --image registry.k8s.io/etcd:3.5.16-0")?
            .exited(1)?
            .mentions("has `sh`")?;
        install(fleet, "w1 --advertise 10.77.0.1:7")?
            .exited(1)?
            .mentions("cannot reach the coordinator (10.77.0.1:7: ")?;

        let mut for_arm = std::fs::read(built_program("noderoll-agent")?)?;
        for_arm.truncate(4096);
        for_arm[18] = 183;
        lab.write("for-arm", for_arm)?;
        install(fleet, "--agent for-arm")?.exited(5)?.mentions("there is no agent for amd64")?;
        require_untouched(w1)?;
        require_nothing_left(&fleet.cluster, &fleet.coordinator)?;

        // This coordinator has no cluster.
        let serve = ["serve", "--data-dir", "other", "--listen", "10.77.0.1:7444"];
        let other = lab.spawn("other", lab.command("noderoll").args(serve))?;
        other.wait_for("listening on")?;
        install(fleet, "--config other/admin.yaml")?.exited(3)?.mentions("does not know")?;
        let token = lab.sh("noderoll token create --config other/admin.yaml")?;
        w1.sh(&format!(
            "/opt/noderoll/noderoll-agent enroll --coordinator 10.77.0.1:7444 --token {token}"
        ))?;
        install(fleet, "w1")?.exited(1)?.mentions("noderoll install w1 --force")?;
        require_untouched(w1)?;
        install(fleet, "--force")?.exited(2)?;
        let both = "--agent for-arm --agent programs/noderoll-agent";
        assert_eq!(results(fleet, &format!("w1 --force {both}"))?, ["Installed"]);
        Ok(())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_an_interrupted_or_killed_command_leaves_nothing_for_long() -> Result<()> {
    with_no_agents(|lab, fleet, w1| {
        let cluster = &fleet.cluster;
        let start = |name| {
            let process = lab.spawn(name, &mut command(fleet, "w1"))?;
            wait_until("a pod", PATIENCE, || Ok(left_in(cluster)?.contains("pod/")))?;
            anyhow::Ok(process)
        };
        // The pod cannot start, so the command is sure to be waiting for it.
        w1.sh("systemctl stop kubelet")?;
        let mut interrupted = start("interrupted")?;
        interrupted.signal(Signal::SIGINT)?;
        interrupted.wait()?.exited(5)?.mentions("interrupted before it was touched")?;
        require_nothing_left(cluster, &fleet.coordinator)?;

        start("killed")?.kill()?;
        w1.sh("systemctl start kubelet")?;
        cluster.wait_ready("w1")?;
        assert_eq!(results(fleet, "w1")?, ["Installed"]);
        require_nothing_left(cluster, &fleet.coordinator)?;

        // With no next run, the Job's own deadline ends it. The test only brings that forward.
        w1.sh("systemctl stop kubelet noderoll-agent")?;
        start("forgotten")?.kill()?;
        let job = cluster.kubectl(&["get", "jobs", "-n", "kube-system", "-o", "name"])?;
        let sooner = r#"[{"op": "replace", "path": "/spec/activeDeadlineSeconds", "value": 1}]"#;
        cluster.kubectl(&["patch", "-n", "kube-system", &job, "--type=json", "-p", sooner])?;
        w1.sh("systemctl start kubelet")?;
        wait_until("the Job to go", PATIENCE, || Ok(left_in(cluster)?.is_empty()))?;
        cluster.wait_ready("w1")
    })
}
