//! One rollout under four leaders: on PostgreSQL one is killed and one frozen, and the last starts from an old backup.

use std::time::Instant;

use anyhow::Result;
use nix::sys::signal::Signal;
use noderoll_tests::{
    Coordinator, GATEWAY, OutageWatch, PATIENCE, Postgres, Run, UNTIL_RELEASED, WORKERS, rollout,
    wait_for,
};

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn a_standby_goes_on_a_woken_leader_starts_nothing_and_a_restored_one_repeats_nothing() -> Result<()>
{
    FLEET.test(|lab, fleet| {
        let (coordinator, [w1, w2, w3]) = (&fleet.coordinator, &fleet.workers[..]) else {
            panic!("three workers")
        };
        let (database, both) =
            (Postgres::start()?, format!("{},{GATEWAY}:7444", Coordinator::address()));
        let noderoll = |line: &str| {
            coordinator
                .command()
                .args(line.split(' '))
                .args(["--coordinator", &both])
                .outcome()?
                .exited(0)
        };
        let serve = |name: &str, port| {
            lab.spawn(
                name,
                coordinator.another(name, port).env("NODEROLL_DATABASE", database.socket_url()),
            )
        };
        fleet.install_hook("held", UNTIL_RELEASED).and_then(|()| fleet.install_hook("next", ""))?;
        noderoll(&format!("redirect-agents {both}"))?;
        for host in ["cp1", "w1", "w2", "w3"] {
            wait_for("the redirection", PATIENCE, || {
                lab.sh(&format!(
                    "on-host {host} grep -q 7444 /var/lib/noderoll-agent/identity.json"
                ))
            })?;
            coordinator.wait_connected(host)?;
        }
        let watch = OutageWatch::start(&fleet.cluster)?;
        coordinator
            .begin(&rollout("failover", &[WORKERS, "steps: [{hook: held}, {hook: next}]"]))?;
        w1.wait_runs("held", 1)?;
        noderoll("backup early")?;
        coordinator.kill()?;
        noderoll(&format!("restore early --data-dir first --database {}", database.socket_url()))?;
        let mut first = serve("first", 7443)?;
        first.wait_for("node=\"w3\"")?;
        let mut second = serve("second", 7444)?;
        second.wait_for("standing by")?;

        first.kill()?;
        let killed = Instant::now();
        w1.write("/root/go", "")?;
        w1.wait_runs("next", 1)?;
        eprintln!(
            "the standby's first step ran {:.1?} after the leader was killed",
            killed.elapsed()
        );

        first = serve("first", 7443)?;
        w2.wait_runs("held", 1)?;
        second.signal(Signal::SIGSTOP)?;
        let before = second.log()?.len();
        w2.write("/root/go", "")?;
        w3.wait_runs("held", 1)?;
        second.signal(Signal::SIGCONT)?;
        second.wait_for("starting again as a standby")?;
        assert!(!second.log()?[before..].contains("rollout="), "{}", second.log()?);

        // The backup knows nothing of the last two nodes.
        second.kill().and_then(|()| first.kill())?;
        noderoll("restore early --data-dir coordinator --replace")?;
        w3.sh("systemctl stop noderoll-agent")?;
        coordinator.restart()?;
        coordinator.expect(0, "status failover")?.mentions("Paused")?;
        coordinator.expect(3, "abort failover")?.mentions("can only be paused")?;
        w3.sh("systemctl start noderoll-agent; touch /root/go")?;
        coordinator.expect(0, "watch failover")?;

        assert_eq!(
            ([fleet.runs("held")?, fleet.runs("next")?], watch.stop()?.most_at_once),
            ([vec![1; 3], vec![1; 3]], 1)
        );
        fleet.cluster.require_no_traces()
    })
}
