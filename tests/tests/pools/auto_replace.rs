//! Nodes that lose their power.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use noderoll_tests::{Host, PATIENCE, in_parallel, wait_until};

use crate::YARD;
use crate::yard::{Yard, lent, made, pool};

/// Two nodes that fail together are noticed up to a heartbeat and a check apart, which is less than this.
const COUNTDOWN: Duration = Duration::from_secs(20);

/// In a pool of three. Gives the host that was replaced.
fn only_a_lone_failure_that_lasts_is_replaced(
    yard: &Yard,
    name: &str,
    template: &str,
) -> Result<Host> {
    let (coordinator, after) = (&yard.coordinator, |seconds| {
        pool(name, "t", 3, &[&format!("autoReplace: {{after: {seconds}s}}")])
    });
    coordinator.apply(&format!("{template}{}", after(COUNTDOWN.as_secs())))?.exited(0)?;
    let nodes = yard.workers()?;
    let mut hosts = in_parallel(&nodes, |node| Host::existing(yard.cluster.lab(), node))?;

    in_parallel(&hosts[..2], Host::power_off)?;
    nodes[..2].iter().try_for_each(|node| {
        yard.wait_listed("machines", node, "2 of the cluster's nodes are down")
    })?;
    sleep(COUNTDOWN + Duration::from_secs(2));

    // With one of them back, the other is a lone failure, and its countdown starts afresh.
    coordinator.begin(&after(3600))?;
    hosts[0].power_on()?;
    yard.wait_listed("machines", &nodes[1], "to be replaced at")?;
    hosts[1].power_on()?;
    yard.wait_listed("machines", &nodes[1], r#""detail":"""#)?;
    hosts[2].power_off()?;
    assert_eq!(coordinator.expect(0, &format!("status {name} -o json"))?.json()?["run"], 1);

    coordinator.begin(&after(1))?;
    wait_until("the dead Node to be removed", PATIENCE, || {
        Ok(!yard.workers()?.contains(&nodes[2]))
    })?;
    yard.wait_listed("pools", name, r#""state":"Ready""#)?;
    let now = yard.workers()?;
    assert!(now.len() == 3 && nodes[..2].iter().all(|node| now.contains(node)), "{now:?}");
    coordinator.begin(&after(0))?;
    Ok(hosts.remove(2))
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_dead_machine_is_deleted_and_another_made() -> Result<()> {
    YARD.test(|_, yard| {
        only_a_lone_failure_that_lasts_is_replaced(yard, "f", &made("t", &[]))?;
        assert_eq!(yard.disks()?, yard.workers()?);
        yard.clear("f", &[])
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_dead_spare_is_revoked_and_cleaned_when_it_returns() -> Result<()> {
    YARD.test(|lab, yard| {
        let mut spares = yard.spares(4)?;
        let dead = only_a_lone_failure_that_lasts_is_replaced(yard, "g", &lent("t", &[]))?;
        yard.wait_listed("machines", dead.name(), "Revoked")?;

        dead.power_on()?;
        wait_until("it to be struck off", PATIENCE, || {
            Ok(yard.listed("machines", dead.name())?.is_null())
        })?;
        assert_eq!(dead.sh("noderoll-agent scan -o json")?, "[]");
        assert!(!yard.workers()?.iter().any(|node| node == dead.name()));
        lab.sh(&format!("lab-vm delete {}", dead.name()))?;
        spares.retain(|host| host.name() != dead.name());
        yard.clear("g", &spares)
    })
}
