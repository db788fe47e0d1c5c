//! Failures, approvals and the operator's commands.

use anyhow::Result;
use noderoll_tests::{OutageWatch, Run, WORKERS, rollout};

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn a_failing_canary_halts_the_rollout_and_leaves_the_others_untouched() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        fleet.install_hook("first", "")?;
        fleet.install_hook("fussy", r"[ $NODEROLL_NODE != w1 ] || [ -e /root/mended ] || { printf 'no \033[2Jdisk\n' >&2; exit 7; }")?;
        let watch = OutageWatch::start(cluster)?;
        let file = rollout("canary", &[WORKERS, "maxUnavailable: 3", "steps: [{hook: first}, {hook: fussy}]"]);
        coordinator.apply(&file)?.exited(1)?.mentions("status 7")?.mentions("noderoll retry canary w1")?;

        assert_eq!(watch.stop()?.order, ["w1"]);
        assert!(cluster.is_cordoned("w1")?);
        assert_eq!((fleet.runs("first")?, coordinator.phases("canary")?), (vec![1, 0, 0], vec!["Failed".into(), "Queued".into(), "Queued".into()]));
        coordinator.expect(0, "logs w1")?.mentions(r"no \u{1b}[2Jdisk")?;
        coordinator.expect(3, "resume canary")?;
        coordinator.expect(3, "delete rollout canary")?;

        // The failed node is still counted, so another rollout finds no slot.
        coordinator.apply(&rollout("other", &["nodes: {names: [w2]}", "steps: [{hook: first}]"]))?.exited(4)?.mentions("w1 failed in canary")?;
        coordinator.expect(0, "abort other")?;

        fleet.workers[0].write("/root/mended", "")?;
        let watch = OutageWatch::start(cluster)?;
        coordinator.expect(0, "retry canary w1 --wait")?;
        assert_eq!((fleet.runs("first")?, fleet.runs("fussy")?), (vec![1, 1, 1], vec![2, 1, 1]));
        assert_eq!(watch.stop()?.most_at_once, 2, "the window doubles after the canary");
        coordinator.expect(0, "delete rollout canary")?;
        coordinator.expect(2, "status canary")?;
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn approvals_pauses_and_holds_wait_for_a_person() -> Result<()> {
    FLEET.test(|_, fleet| {
        let coordinator = &fleet.coordinator;
        fleet.install_hook("old", "")?;
        fleet.install_hook("new", "")?;
        let file = |hook| {
            rollout(
                "paced",
                &[
                    WORKERS,
                    "canary: {approve: true, soak: 2s}",
                    "batches: {approve: true}",
                    &format!("steps: [{{hook: {hook}}}]"),
                ],
            )
        };
        coordinator.apply(&file("old"))?.exited(4)?.mentions("approval of the canary")?;
        assert_eq!(fleet.runs("old")?, [1, 0, 0]);

        coordinator.apply(&file("new"))?.exited(4)?.mentions("applies to the 2 nodes")?;
        coordinator.expect(0, "pause paced")?;
        coordinator.expect(4, "approve paced --wait")?.mentions("paused")?;
        coordinator.expect(0, "hold w2")?;
        coordinator.expect(4, "resume paced --wait")?.mentions("approval of batch 1")?;
        assert_eq!((fleet.runs("old")?, fleet.runs("new")?), (vec![1, 0, 0], vec![0, 0, 1]));

        coordinator.expect(4, "approve paced --wait")?.mentions("noderoll release w2")?;
        coordinator.expect(5, "skip paced w2 --wait")?;
        coordinator.expect(0, "release w2")?;
        assert_eq!(fleet.runs("new")?, [0, 0, 1]);
        let events = coordinator.get("events")?;
        assert!(events.iter().any(|event| event["actor"] == "admin"
            && event["node"] == "w2"
            && event["message"] == "skipped w2"));
        fleet.cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_hook_that_hangs_is_killed_and_its_variables_stay_text_and_private() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (coordinator, w3) = (&fleet.coordinator, &fleet.workers[2]);
        fleet.install_hook(
            "hangs",
            r#"# noderoll-env: SECRET
            printf %s "$SECRET" >/root/got; echo waiting; setsid sleep 98765 & wait"#,
        )?;
        let env = r#"env: {SECRET: "hunter2 $(touch /root/ran) 'a\"\nb"}"#;
        coordinator.begin(&rollout(
            "hangs",
            &["nodes: {names: [w3]}", env, "steps: [{hook: hangs, timeout: 5s}]"],
        ))?;
        noderoll_tests::wait_for("live output", noderoll_tests::PATIENCE, || {
            coordinator.expect(0, "logs w3")?.mentions("waiting")
        })?;
        let visible = w3.sh("systemctl show 'noderoll-step-*'; ps -eo args")?;
        assert!(visible.contains("sleep 98765") && !visible.contains("hunter2"));

        coordinator.expect(1, "watch hangs")?.mentions("timed out after 5s")?;
        w3.run("pgrep -f 'sleep 9876[5]'")?.exited(1)?;
        assert_eq!(w3.read("/root/got")?, "hunter2 $(touch /root/ran) 'a\"\nb");
        assert!(!w3.exists("/root/ran")? && !coordinator.log()?.contains("hunter2"));

        coordinator.expect(0, "write-off w3")?;
        assert_eq!(coordinator.get("clusters")?[0]["unavailable"], serde_json::json!([]));
        fleet.cluster.kubectl(&["uncordon", "w3"])?;
        fleet.cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_terminal_gets_live_lines_and_closing_it_stops_nothing() -> Result<()> {
    FLEET.test(|lab, fleet| {
        fleet.install_hook("slow", "until [ -e /root/go ]; do sleep 0.2; done; rm /root/go")?;
        let file = lab.write(
            "live.yaml",
            rollout("live", &["nodes: {names: [w1]}", "steps: [{hook: slow}]"]),
        )?;
        let mut declined = fleet.coordinator.command();
        declined
            .args(["apply", "-f"])
            .arg(&file)
            .outcome_with_input(b"n\n")?
            .exited(3)?
            .mentions("wave 1: w1")?;
        fleet.coordinator.expect(2, "status live")?;

        let mut script = lab.command("script");
        script.args([
            "-qfc",
            "stty cols 120 rows 40; noderoll apply --yes --wait -f live.yaml",
            "/dev/null",
        ]);
        let mut terminal = lab.spawn(
            "terminal",
            script.env("TERM", "xterm").env("NODEROLL_CONFIG", "coordinator/admin.yaml"),
        )?;
        noderoll_tests::wait_until(
            "a line that is drawn again as time passes",
            noderoll_tests::PATIENCE,
            || {
                let shown = terminal.log()?;
                Ok(shown.contains("\x1b[2K")
                    && shown.contains("w1  Steps")
                    && shown.contains("2s  waiting for hook slow"))
            },
        )?;
        terminal.kill()?;
        fleet.workers[0].write("/root/go", "")?;
        fleet.coordinator.expect(0, "watch live")?;
        fleet.cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn the_guides_stuck_rollout_is_recovered_by_the_commands_that_it_shows() -> Result<()> {
    FLEET.test(|_, fleet| {
        let coordinator = &fleet.coordinator;
        coordinator.apply(&noderoll_tests::example("stuck.yaml")?)?.exited(1)?;
        coordinator.expect(0, "why w1")?.mentions("Next: noderoll retry stuck w1")?;
        coordinator.expect(0, "logs w1")?.mentions("/run/mended")?;
        fleet.workers[0].write("/run/mended", "")?;
        coordinator.expect(0, "retry stuck w1 --wait")?;
        fleet.cluster.require_no_traces()
    })
}
