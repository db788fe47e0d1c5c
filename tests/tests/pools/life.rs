//! Scaling, migrating and surging, while requests flow.

use anyhow::Result;
use noderoll_tests::{
    OutageWatch, Traffic, WEB, WEB_PORT, Workload, example, in_parallel, rollout,
};
use serde_json::json;

use crate::YARD;
use crate::yard::{Yard, lent, made, pool};

/// Runs `change`, which must lose no request, never leave fewer nodes in service, and add at most `surge`.
fn undisturbed(yard: &Yard, surge: usize, change: impl FnOnce() -> Result<()>) -> Result<()> {
    let cluster = &yard.cluster;
    let (traffic, outages) = (
        Traffic::start(cluster.lab(), cluster.server().address(), WEB_PORT)?,
        OutageWatch::start(cluster)?,
    );
    change()?;
    traffic.stop()?.none_lost()?;
    let outages = outages.stop()?;
    assert_eq!(outages.most_at_once, 0);
    assert!((1..=surge).contains(&outages.most_extra), "{outages:?}");
    Ok(())
}

/// How many pods the Deployment `web` has ever had.
fn pods_made(yard: &Yard) -> Result<usize> {
    let events = yard.cluster.list(&["events", "--field-selector=reason=Scheduled"])?;
    Ok(events
        .iter()
        .filter(|event| event["involvedObject"]["name"].as_str().unwrap().starts_with("web-"))
        .count())
}

/// Leaves the pool `second`, of two nodes.
fn scale_migrate_and_surge(
    yard: &Yard,
    first: &str,
    second: &str,
    template: fn(&str, &[&str]) -> String,
) -> Result<()> {
    let (cluster, coordinator) = (&yard.cluster, &yard.coordinator);
    let taints = "taints: [{key: tier, value: template, effect: PreferNoSchedule}, {key: own, effect: PreferNoSchedule}]";
    let file = template("v1", &["labels: {version: v1}", taints])
        + &pool(first, "v1", 1, &["taints: [{key: tier, value: pool, effect: PreferNoSchedule}]"]);
    coordinator.apply(&file)?.exited(0)?.mentions("1 of the 2 worker nodes")?;
    let node = cluster.node(&yard.nodes("version=v1")?[0])?;
    assert_eq!(
        node["spec"]["taints"],
        json!([{"key": "own", "effect": "PreferNoSchedule"}, {"key": "tier", "value": "pool", "effect": "PreferNoSchedule"}])
    );
    coordinator.apply(&file)?.exited(0)?.mentions(&format!("NodePool {first} (unchanged)"))?;
    coordinator.expect(3, "delete template v1")?.mentions(&format!("in use by pool {first}"))?;

    coordinator.expect(0, &format!("scale {first} 3 --yes --wait"))?;
    let (three, plan) = (
        yard.workers()?,
        coordinator.expect(0, &format!("scale {first} 2 --dry-run -o json"))?.json()?,
    );
    let named = plan["documents"][0]["machines"][0]["name"].as_str().unwrap();
    let meddling = format!("export NODEROLL_CONFIG=coordinator/admin.yaml; rm -f asked
        {{ until grep -qs 'Go ahead' asked; do sleep 0.1; done; noderoll hold {named} >&2; echo y; }} | noderoll scale {first} 2 2>asked || cat asked");
    cluster.lab().run(&meddling)?.mentions("the plan has changed meanwhile")?;
    coordinator.expect(0, &format!("release {named}"))?;
    coordinator.expect(0, &format!("scale {first} 2 --yes --wait"))?;
    let two = yard.workers()?;
    let gone: Vec<_> = three.iter().filter(|name| !two.contains(name)).collect();
    assert_eq!((three.len(), json!(gone)), (3, json!([named])));

    cluster.apply(WEB)?;
    cluster.wait_available("deployment/web")?;
    let before = pods_made(yard)?;
    undisturbed(yard, 1, || {
        coordinator
            .apply(&(template("v2", &["labels: {version: v2}"]) + &pool(first, "v2", 2, &[])))?
            .exited(0)
            .map(drop)
    })?;
    assert_eq!((yard.nodes("version=v2")?, pods_made(yard)?), (yard.workers()?, before + 3));

    let replaces = format!("replaces: {first}");
    let file = template("v3", &["labels: {version: v3}"])
        + &pool(second, "v3", 2, &[&replaces, "blueGreen: {soak: 2s}"]);
    undisturbed(yard, 2, || coordinator.apply(&file)?.exited(0)?.mentions("Soak").map(drop))?;
    let nodes = yard.nodes(&format!("version=v3,noderoll/pool={second}"))?;
    assert_eq!((nodes.len(), &nodes, pods_made(yard)?), (2, &yard.workers()?, before + 6));
    assert_eq!(
        coordinator
            .get("pools")?
            .iter()
            .map(|pool| json!([pool["name"], pool["state"]]))
            .collect::<Vec<_>>(),
        [json!([second, "Ready"])]
    );

    let uid = || anyhow::Ok(cluster.node(&nodes[0])?["metadata"]["uid"].take());
    let (old, selected) = (uid()?, format!("nodes: {{pool: {second}}}"));
    let file = rollout(&format!("rejoin-{second}"), &[&selected, "method: Rejoin", "maxSurge: 1"]);
    undisturbed(yard, 1, || coordinator.apply(&file)?.exited(0).map(drop))?;
    assert!(yard.workers()? == nodes && uid()? != old);
    cluster.delete(WEB)
}

#[test]
#[ignore = "needs root and the lab"]
fn a_drivers_machines_scale_migrate_and_surge() -> Result<()> {
    YARD.test(|_, yard| {
        scale_migrate_and_surge(yard, "a", "b", made)?;
        assert_eq!(yard.disks()?, yard.workers()?);
        yard.clear("b", &[])
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_spare_hosts_scale_migrate_and_surge_and_go_back_clean() -> Result<()> {
    YARD.test(|_, yard| {
        let spares = yard.spares(4)?;
        scale_migrate_and_surge(yard, "c", "d", lent)?;
        yard.coordinator.expect(3, "scale d 5 --yes")?.mentions("3 spare hosts are needed")?;
        yard.clear("d", &spares)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_an_adopted_node_is_given_back_by_a_rollback_and_deleted_with_a_waiver() -> Result<()> {
    YARD.test(|_, yard| {
        let (cluster, coordinator, spares) = (&yard.cluster, &yard.coordinator, yard.spares(1)?);
        coordinator.apply(&rollout("add", &["method: Add", "nodes: {names: [s1]}"]))?.exited(0)?;
        let (app, templates) =
            (Workload::deployment("app").start(cluster)?, made("v1", &[]) + &made("v2", &[]));
        let adopting =
            |count| templates.clone() + &pool("e", "v1", count, &["adopt: {names: [s1]}"]);
        coordinator.apply(&adopting(0))?.exited(3)?.mentions("would have 1 nodes")?;
        coordinator.apply(&adopting(1))?.exited(0)?.mentions("adopts 1 node")?;

        coordinator.begin(&pool("e", "v2", 1, &["blueGreen: {soak: 1h}"]))?;
        coordinator.wait_status("e", "s1", "until then it can be rolled back")?;
        assert!(matches!(&cluster.nodes_of("app")?[..], [node] if node != "s1"));
        coordinator.expect(0, "rollback e --wait")?;
        assert_eq!([cluster.nodes_of("app")?, yard.workers()?, yard.disks()?], [["s1"]; 3]);
        assert_eq!(yard.listed("pools", "e")?["template"], "v1");
        app.remove(cluster)?;

        let stuck = Workload::deployment("stuck")
            .budget("stuck", json!({"minAvailable": 1}))
            .start(cluster)?;
        let quarantine = [
            "nodes: {pool: e}",
            "steps: [{reboot: Always}]",
            "drain: {timeout: 2s, undrainableNodeBehavior: Cordon}",
        ];
        coordinator.apply(&rollout("quarantine", &quarantine))?.exited(5)?;
        coordinator.expect(0, "get pools")?.mentions("Degraded")?.mentions("s1 is quarantined")?;
        coordinator.expect(3, "delete-machines e s1 --yes")?.mentions("budget-never-allows")?;
        coordinator.expect(
            0,
            "delete-machines e s1 --yes --wait --waive budget-never-allows=default/stuck",
        )?;
        yard.wait_listed("pools", "e", r#""state":"Ready""#)?;
        assert!(matches!(&yard.workers()?[..], [node] if node != "s1"));
        stuck.remove(cluster)?;
        yard.clear("e", &spares)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_the_guides_file_moves_a_pool_to_new_hosts() -> Result<()> {
    YARD.test(|lab, yard| {
        let coordinator = &yard.coordinator;
        let mut hosts = yard.spares(1)?;
        coordinator
            .apply(&(lent("generation-1", &[]) + &pool("old", "generation-1", 1, &[])))?
            .exited(0)?;
        hosts.extend(in_parallel(1..=3, |number| {
            let host = lab.boot(&format!("new{number}"), 30 + number)?;
            coordinator.enrol(&host, &["--label=generation=2"]).map(|()| host)
        })?);

        coordinator
            .apply(&example("pool-inventory.yaml")?.replace("soak: 1h", "soak: 2s"))?
            .exited(0)?;

        assert_eq!(
            [yard.nodes("example.com/generation=2")?, yard.workers()?],
            [["new1", "new2", "new3"]; 2]
        );
        yard.clear("metal", &hosts)
    })
}
