//! What happens with no person at hand, and the screen that tells one of it.

use anyhow::{Result, ensure};
use jiff::{Timestamp, ToSpan};
use noderoll_tests::{
    METRICS, PATIENCE, Run, WEBHOOK_PORT, Workload, repository, rollout, wait_for,
};
use serde_json::json;

use crate::FLEET;

const W1: &str = "nodes: {names: [w1]}";

/// It waits for a whole minute to come round.
#[test]
#[ignore = "needs root and the lab"]
fn slow_a_start_is_made_up_after_a_restart_and_a_refused_one_is_told_of() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let coordinator = &fleet.coordinator;
        let script = repository("tests/tests/hosts/webhook.py");
        let webhook =
            lab.spawn("webhook", lab.command("python3").arg(script).arg(WEBHOOK_PORT.to_string()))?;
        fleet.install_hook("nightly", "")?;
        coordinator.install_hook("vanishes", "#!/bin/sh\n")?;
        coordinator.install_hook("stays", "#!/bin/sh\n# noderoll-env: PAGE\n")?;

        let due = Timestamp::from_second((Timestamp::now().as_second() + 75) / 60 * 60)?;
        let schedule = format!("schedule: {{cron: '{}'}}", due.strftime("%-M %-H * * *"));
        let steps = "steps: [{hook: nightly}, {hook: stays, runOn: Coordinator}]";
        coordinator
            .apply(&rollout("nightly", &[W1, &schedule, steps, "env: {PAGE: no}"]))?
            .exited(0)?;
        coordinator.begin(&rollout(
            "lame",
            &[W1, &schedule, "steps: [{hook: vanishes, runOn: Coordinator}]"],
        ))?;
        coordinator.kill()?;
        ensure!(Timestamp::now() < due, "the start came before the coordinator was killed");
        lab.sh("rm hooks/vanishes")?;
        wait_for("the start to pass", PATIENCE * 2, || {
            ensure!(Timestamp::now() > due, "it is due at {due}");
            Ok(())
        })?;

        coordinator.restart()?;
        coordinator.expect(0, "watch nightly")?;
        webhook.wait_for("the coordinator has no hook vanishes")?;
        coordinator.restart()?;
        coordinator
            .expect(0, "status")?
            .mentions("Needs a person:\n  rollout lame: the start of")?;
        let tomorrow = (due + 24.hours()).as_second();
        lab.run(&format!("curl -fsS {METRICS}/metrics"))?
            .mentions(r#"noderoll_schedule_blocked{rollout="lame"} 1"#)?
            .mentions(r#"noderoll_schedule_blocked{rollout="nightly"} 0"#)?
            .mentions(&format!(r#"next_start_time_seconds{{rollout="nightly"}} {tomorrow}"#))?;
        coordinator.expect(0, "get events")?.mentions("began run 1")?;
        coordinator.expect(0, "status nightly")?.mentions("run 1: Succeeded")?;
        assert_eq!(fleet.runs("nightly")?, [1, 0, 0]);

        coordinator.expect(0, "delete rollout lame")?;
        coordinator.expect(0, "delete rollout nightly")?;
        fleet.cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_schedule_its_runs_and_its_file_show_to_each_role_as_they_should() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let coordinator = &fleet.coordinator;
        for (name, role) in [("vera", "viewer"), ("otto", "operator")] {
            coordinator
                .expect(0, &format!("user create {name} --role {role} --out {name}.yaml"))?;
        }
        let by = |user: &str, line: &str| {
            coordinator
                .command()
                .env("NODEROLL_CONFIG", format!("{user}.yaml"))
                .args(line.split(' '))
                .outcome()
        };
        let file = |more| {
            let schedule = "schedule: {cron: '0 22 29 2 *', timeZone: Europe/Berlin}";
            rollout(
                "leap",
                &[W1, schedule, "env: {KEY: hunter2}", "steps: [{run: '[ -e /root/leap ]'}]", more],
            )
        };
        lab.write("leap.yaml", file(""))?;
        by("vera", "plan -f leap.yaml")?.exited(0)?.mentions("-02-29 22:00 CET, ")?;
        lab.write(
            "rejoin.yaml",
            rollout("rejoin", &[W1, "method: Rejoin", "steps: [{packages: {}}]"]),
        )?;
        let untried = by("vera", "plan -o json -f rejoin.yaml")?
            .exited(0)?
            .mentions("not-checked")?
            .json()?;
        assert_eq!(untried["documents"][0]["steps"], json!([]));
        by("vera", "apply --yes -f leap.yaml")?.exited(3)?;
        by("otto", "apply -f leap.yaml")?.exited(3)?.mentions("answer yes")?;
        by("otto", "apply --yes --wait -f leap.yaml")?.exited(0)?;
        coordinator.expect(0, "pause leap")?;
        coordinator.restart()?;
        coordinator.expect(4, "watch leap")?;
        coordinator.expect(0, "resume leap")?.mentions("-02-29 22:00 CET")?;
        coordinator.expect(0, "get rollouts")?.mentions("Scheduled")?;
        coordinator.expect(3, "delete cluster default")?.mentions("rollout leap is scheduled")?;

        lab.write(
            "back.yaml",
            by("otto", "get rollout leap -o yaml")?.mentions("hunter2")?.stdout,
        )?;
        by("otto", "plan -f back.yaml")?.exited(0)?.mentions("(unchanged)")?;
        lab.write("edit.yaml", file("maxFailures: 2").replace("hunter2", "other"))?;
        let shown = [
            by("vera", "get rollout leap -o yaml")?.exited(0)?,
            by("vera", "plan -f edit.yaml")?.mentions("+  maxFailures: 2")?,
            by("otto", "plan -f edit.yaml")?.mentions("KEY: (changed)")?,
        ];
        assert!(shown.iter().all(|it| !it.stdout.contains("hunter2")));

        // The advice on the one screen works as it stands.
        coordinator.wait_connected("w1")?;
        by("otto", "apply --yes --wait --again -f leap.yaml")?.exited(1)?;
        let screen = by("vera", "status -o json")?.exited(0)?.json()?;
        let mut items = screen["needsAPerson"].as_array().unwrap().iter();
        let advice = &items.find(|it| it["name"] == "leap").unwrap()["nextCommand"];
        coordinator.expect(0, "status")?.mentions("Upcoming:\n  rollout leap: starts ")?;
        fleet.workers[0].write("/root/leap", "")?;
        by("otto", advice.as_str().unwrap().trim_start_matches("noderoll "))?.exited(0)?;
        coordinator.expect(0, "watch leap")?;

        coordinator
            .with_file(&["apply", "--yes", "--wait", "--again"], &file("maxFailures: 2"))?
            .exited(0)?;
        assert!(!by("otto", "get rollout leap -o yaml")?.exited(0)?.stdout.contains("hunter2"));
        coordinator.expect(0, "status leap --run 1")?.mentions("run 1: Succeeded")?;
        coordinator.expect(2, "status leap --run 3")?.mentions("runs on record: 1, 2")?;
        let first = coordinator.expect(0, "report leap --run 1")?.mentions("retrying w1")?.stdout;
        assert!(!first.contains("applied: run 2"), "{first}");

        for line in ["delete rollout leap", "user revoke vera", "user revoke otto"] {
            coordinator.expect(0, line)?;
        }
        coordinator.expect(2, "status leap")?;
        fleet.cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_hosts_refused_request_shows_until_it_is_accepted_or_withdrawn() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let (cluster, coordinator, w2) = (&fleet.cluster, &fleet.coordinator, &fleet.workers[1]);
        let stubborn =
            Workload::deployment("stubborn").budget("stubborn", json!({"minAvailable": 1}));
        let stubborn = stubborn.only_on("w2").start(cluster)?;
        for change in ["firmware", "firmware", "bios"] {
            w2.run(&format!("noderoll-agent run --change {change} -- true"))?.exited(3)?;
        }
        w2.sh("noderoll-agent fail --change bios")?;
        coordinator.restart()?;

        let events = coordinator.expect(0, "get events")?.stdout;
        assert_eq!(events.matches("its request for firmware was refused").count(), 1, "{events}");
        coordinator.wait_host("w2", "to be back", |host| {
            host["connected"] == true && host["node"] == "w2"
        })?;
        let screen =
            coordinator.expect(0, "status")?.mentions("node w2: its request for firmware")?;
        assert!(!screen.mentions("default/stubborn")?.stdout.contains("bios"));
        coordinator.expect(0, "why w2")?.mentions("its request for firmware was refused")?;
        let scrape = || lab.sh(&format!("curl -fsS {METRICS}/metrics"));
        assert!(scrape()?.contains(r#"noderoll_request_refused_time_seconds{change="firmware""#));

        stubborn.remove(cluster)?;
        wait_for("the request to be accepted", PATIENCE, || {
            w2.sh("noderoll-agent begin --change firmware")
        })?;
        let running = "Running:\n  rollout firmware@w2: run 1, 0/1 nodes finished; w2 is in Steps";
        assert!(!coordinator.expect(0, "status")?.mentions(running)?.stdout.contains("refused"));
        w2.sh("noderoll-agent finish --change firmware")?;
        assert!(!coordinator.expect(0, "status")?.stdout.contains("firmware"));
        assert!(!scrape()?.contains("request_refused"));
        cluster.require_no_traces()
    })
}
