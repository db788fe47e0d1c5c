//! Each way to die, in each phase of a `Rejoin`.

use std::fs::File;
use std::io::Read;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use noderoll_tests::{Fleet, Host, OutageWatch, PATIENCE, WORKERS, Workload, rollout};
use serde_json::json;

use crate::FLEET;

const PHASES: [&str; 10] = [
    "Prepare", "Cordon", "Drain", "Leave", "Clean", "Steps", "Join", "Verify", "Uncordon", "Settle",
];
/// In these the agent is at work. The others may be over in a moment, so the coordinator is held still for the fault.
const ON_THE_HOST: [&str; 5] = ["Prepare", "Leave", "Clean", "Steps", "Join"];
const FAULTS: [Fault; 3] = [Fault::CoordinatorKilled, Fault::AgentKilled, Fault::PowerCut];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    CoordinatorKilled,
    AgentKilled,
    PowerCut,
}

/// Each fault once, on a worker and in a phase of its own. The ten rounds make the whole matrix.
fn round(fleet: &Fleet, number: usize) -> Result<()> {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    let (coordinator, name) =
        (&fleet.coordinator, format!("matrix-{}", RUNS.fetch_add(1, Ordering::Relaxed)));
    let cases = [0, 1, 2].map(|place| (FAULTS[place], PHASES[(number + place * 3) % PHASES.len()]));
    eprintln!("round {number}: {cases:?}");
    ["ahead", "change"].iter().try_for_each(|hook| fleet.install_hook(hook, "sleep 2"))?;
    let (watch, mut retried) = (OutageWatch::start(&fleet.cluster)?, Vec::new());

    std::thread::scope(|scope| {
        let mut strikes = Vec::new();
        for (worker, (fault, phase)) in fleet.workers.iter().zip(cases) {
            let (log, line) = (
                coordinator.tail()?,
                format!("{phase} rollout=\"{name}\" node=\"{}\"", worker.name()),
            );
            strikes.push(scope.spawn(move || {
                await_line(log, &line).and_then(|()| strike(fleet, worker, fault, phase))
            }));
        }
        // No worker prepares ahead of such a canary, so each fault finds only its own host at work.
        let canary = "canary: {count: 3, soak: 1s}";
        coordinator.begin(&rollout(
            &name,
            &[
                WORKERS,
                canary,
                "method: Rejoin",
                "prepare: [{hook: ahead}]",
                "steps: [{hook: change}]",
            ],
        ))?;
        // Only a hook that lost its power needs a person.
        loop {
            let ended = coordinator.noderoll(&["watch", &name])?;
            if ended.code == 0 {
                break;
            }
            if !ended.stderr.contains("cannot reach the coordinator") {
                let hook = if cases[2].1 == "Prepare" { "ahead" } else { "change" };
                ensure!(
                    retried.is_empty()
                        && ended
                            .stdout
                            .contains(&format!("w3 Failed: the outcome of hook {hook} is unknown")),
                    "{ended}"
                );
                retried.push(hook);
                coordinator.expect(0, &format!("retry {name} w3"))?;
            }
        }
        strikes.into_iter().try_for_each(|strike| strike.join().unwrap())
    })?;

    for hook in ["ahead", "change"] {
        let runs = fleet.runs(hook)?;
        // The cut may have come before the hook had counted itself.
        assert!(
            runs == [1, 1, 1] || runs == [1, 1, 2] && retried == [hook],
            "{hook} ran {runs:?} times"
        );
    }
    assert_eq!(watch.stop()?.most_at_once, 1);
    fleet.cluster.require_back_after_restart(&fleet.workers)?;
    fleet.cluster.require_no_traces()
}

fn await_line(mut log: File, line: &str) -> Result<()> {
    let (mut seen, deadline) = (String::new(), Instant::now() + PATIENCE * 4);
    while log.read_to_string(&mut seen)? == 0 || !seen.contains(line) {
        ensure!(Instant::now() < deadline, "the coordinator never said {line}");
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

fn strike(fleet: &Fleet, worker: &Host, fault: Fault, phase: &str) -> Result<()> {
    let coordinator = &fleet.coordinator;
    if ON_THE_HOST.contains(&phase) {
        // Or the command would not have left yet.
        std::thread::sleep(Duration::from_millis(150));
    } else {
        coordinator.signal(Signal::SIGSTOP)?;
    }
    match fault {
        Fault::CoordinatorKilled => coordinator.restart(),
        Fault::AgentKilled => {
            worker.kill_agent().and_then(|()| coordinator.signal(Signal::SIGCONT))
        }
        Fault::PowerCut => worker
            .power_off()
            .and_then(|()| coordinator.signal(Signal::SIGCONT))
            .and_then(|()| worker.power_on()),
    }
}

/// With pods that take a while to go and to come, so that draining and settling last.
fn rounds(numbers: impl IntoIterator<Item = usize>) -> Result<()> {
    FLEET.test(|_, fleet| {
        let pods = Workload::deployment("tenant")
            .replicas(3)
            .script("trap 'sleep 1; exit' TERM; sleep 2147483647 & wait");
        let pods = pods.budget("tenant", json!({"maxUnavailable": 1})).start(&fleet.cluster)?;
        numbers.into_iter().try_for_each(|number| round(fleet, number))?;
        pods.remove(&fleet.cluster)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn the_days_round_of_the_crash_matrix() -> Result<()> {
    let day = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() / 86400;
    rounds([std::env::var("NODEROLL_ROUND")
        .map_or(Ok(day as usize % PHASES.len()), |number| number.parse())?])
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_the_whole_crash_matrix() -> Result<()> {
    rounds(0..PHASES.len())
}
