//! The rest of the crash matrix: a long partition, full disks, an API server that is away, and a watch that expires.

use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;
use noderoll_tests::{Fleet, Host, OutageWatch, PATIENCE, UNTIL_RELEASED, rollout, wait_for};

use crate::FLEET;

/// Rejoins two workers. `trouble` comes while the first hook of the first is running, and must release that hook.
fn weathers(name: &str, trouble: impl FnOnce(&Fleet, &Host) -> Result<()>) -> Result<()> {
    FLEET.test(|_, fleet| {
        let (coordinator, w1) = (&fleet.coordinator, &fleet.workers[0]);
        fleet.install_hook("held", UNTIL_RELEASED).and_then(|()| fleet.install_hook("next", ""))?;
        fleet.workers[1].write("/root/go", "")?;
        coordinator.begin(&rollout(
            name,
            &["nodes: {names: [w1, w2]}", "method: Rejoin", "steps: [{hook: held}, {hook: next}]"],
        ))?;
        w1.wait_runs("held", 1)?;

        trouble(fleet, w1)?;

        let watch = OutageWatch::start(&fleet.cluster)?;
        coordinator.expect(0, &format!("watch {name}"))?;
        assert_eq!([fleet.runs("held")?, fleet.runs("next")?], [[1, 1, 0]; 2]);
        assert!(watch.stop()?.most_at_once <= 1);
        fleet.cluster.require_back_after_restart(&fleet.workers[..2])?;
        fleet.cluster.require_no_traces()
    })
}

fn require_w2_untouched(fleet: &Fleet) -> Result<()> {
    assert!(!fleet.cluster.is_cordoned("w2")? && fleet.workers[1].runs("held")? == 0);
    Ok(())
}

/// Moves a directory onto a file system of 64 MiB, and back.
fn on_a_small_disk(directory: &str) -> [String; 2] {
    [
        format!(
            "mv {directory} {directory}.was; mkdir {directory}; mount -t tmpfs -o size=64m,mode=700 small {directory}; cp -a {directory}.was/. {directory}; rm -r {directory}.was"
        ),
        format!(
            "cp -a {directory} {directory}.was; umount {directory}; mv -T {directory}.was {directory}"
        ),
    ]
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_partition_longer_than_the_lease_frees_nothing() -> Result<()> {
    weathers("partition", |fleet, w1| {
        w1.sh("iptables -I OUTPUT -p tcp --dport 7443 -j DROP")?;
        w1.release_hook()?;
        std::thread::sleep(Duration::from_secs(40));
        fleet.coordinator.wait_status("partition", "w1", "its agent to connect")?;
        assert_eq!(w1.runs("next")?, 0);
        require_w2_untouched(fleet)?;
        w1.sh("iptables -D OUTPUT -p tcp --dport 7443 -j DROP").map(drop)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_coordinator_with_a_full_disk_starts_nothing() -> Result<()> {
    let [shrink, restore] = on_a_small_disk("coordinator");
    let while_down = |script: &str| {
        FLEET.test(|lab, fleet| {
            fleet
                .coordinator
                .kill()
                .and_then(|()| lab.sh(script))
                .and_then(|_| fleet.coordinator.restart())
        })
    };
    while_down(&shrink)?;
    weathers("full-store", |fleet, w1| {
        let (coordinator, lab) = (&fleet.coordinator, fleet.cluster.lab());
        // Its write-ahead log has room left, which a checkpoint gives back.
        lab.run("python3 -c \"import sqlite3; sqlite3.connect('coordinator/noderoll.db').execute('PRAGMA wal_checkpoint(TRUNCATE)')\"; cat /dev/zero >coordinator/filler")?.mentions("No space")?;
        w1.release_hook()?;
        wait_for("the coordinator to notice", PATIENCE, || {
            coordinator.expect(1, "hold w3")?.mentions("disk is full")
        })?;
        coordinator.wait_status("full-store", "w1", "disk is full")?;
        assert_eq!(w1.runs("next")?, 0);
        require_w2_untouched(fleet)?;
        lab.sh("rm coordinator/filler").map(drop)
    })?;
    while_down(&restore)
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_an_agent_with_a_full_disk_begins_no_step() -> Result<()> {
    let [shrink, restore] = on_a_small_disk("/var/lib/noderoll-agent");
    let while_down = |script: &str| {
        FLEET.test(|_, fleet| {
            fleet.workers[0].sh(&format!(
                "systemctl stop noderoll-agent; {script}; systemctl start noderoll-agent"
            ))?;
            fleet.coordinator.wait_connected("w1")
        })
    };
    while_down(&shrink)?;
    FLEET.test(|_, fleet| {
        let (coordinator, w1) = (&fleet.coordinator, &fleet.workers[0]);
        fleet.install_hook("next", "")?;
        coordinator
            .apply(&rollout(
                "full-journal",
                &[
                    "nodes: {names: [w1]}",
                    "method: Rejoin",
                    "steps: [{manual: Wait}, {hook: next}]",
                ],
            ))?
            .exited(4)?;
        w1.run("cat /dev/zero >/var/lib/noderoll-agent/filler")?.mentions("No space")?;
        coordinator.expect(0, "approve full-journal")?;
        coordinator.wait_status("full-journal", "w1", "No space")?;
        assert_eq!(w1.runs("next")?, 0);
        w1.sh("rm /var/lib/noderoll-agent/filler")?;
        coordinator.expect(0, "watch full-journal")?;
        assert_eq!(w1.runs("next")?, 1);
        fleet.cluster.require_back_after_restart([w1])?;
        fleet.cluster.require_no_traces()
    })?;
    while_down(&restore)
}

fn stop_api_server(fleet: &Fleet) -> Result<()> {
    fleet.server.sh("mv /etc/kubernetes/manifests/kube-apiserver.yaml /root; while pkill -KILL -x kube-apiserver; do sleep 1; done").map(drop)
}

fn start_api_server(fleet: &Fleet) -> Result<()> {
    fleet.server.sh("mv /root/kube-apiserver.yaml /etc/kubernetes/manifests")?;
    wait_for("the API server", PATIENCE, || fleet.cluster.kubectl(&["get", "--raw", "/readyz"]))
        .map(drop)
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_node_that_is_out_goes_on_while_the_api_is_away() -> Result<()> {
    weathers("api-away", |fleet, w1| {
        stop_api_server(fleet)?;
        w1.release_hook()?;
        w1.wait_runs("next", 1)?;
        fleet.coordinator.wait_status("api-away", "w1", "its API server is unreachable")?;
        start_api_server(fleet)?;
        require_w2_untouched(fleet)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_what_changed_while_a_watch_expired_is_not_missed() -> Result<()> {
    weathers("expired", |fleet, w1| {
        // A fresh API server has no history from before its start, so every old watch is too old.
        fleet.coordinator.signal(Signal::SIGSTOP)?;
        let version =
            fleet.cluster.node("w3")?["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
        fleet.cluster.kubectl(&["cordon", "w3"])?;
        stop_api_server(fleet).and_then(|()| start_api_server(fleet))?;
        fleet.cluster.run(&format!("kubectl get --raw '/api/v1/nodes?watch=1&timeoutSeconds=5&resourceVersion={version}'"))?.mentions("too old")?;
        fleet.coordinator.signal(Signal::SIGCONT)?;
        w1.release_hook()?;
        fleet.coordinator.wait_status("expired", "w2", "w3 is cordoned")?;
        require_w2_untouched(fleet)?;
        fleet.cluster.kubectl(&["uncordon", "w3"]).map(drop)
    })
}
