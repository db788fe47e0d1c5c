//! The waves of a plan are those that the run would have.

#![cfg(test)]

use std::collections::BTreeMap;

use jiff::Timestamp;
use noderoll_engine::host::{Facts, Host, Installation};
use noderoll_engine::job::Reports;
use noderoll_engine::kube::{Node, Snapshot};
use noderoll_engine::observed::ClusterView;
use noderoll_engine::reconcile::reconcile;
use noderoll_engine::run::Run;
use noderoll_engine::spec::{Document, read};
use noderoll_engine::{Observed, plan};

fn document(kind: &str, spec: &str) -> Document {
    let head = "apiVersion: noderoll/v1, metadata: {name: r}";
    read(&format!("{{{head}, kind: {kind}, spec: {{{spec}}}}}")).unwrap().remove(0)
}

/// Plans a rollout of w1 to w4 in a cluster that also has w5, and checks the first wave against what the run starts.
fn waves(spec: &str, own: &str, other: &str, is_w5_cordoned: bool) -> Vec<usize> {
    let (mut hosts, mut snapshot, empty) =
        (BTreeMap::new(), Snapshot::default(), Snapshot::default());
    for name in ["w1", "w2", "w3", "w4", "w5"] {
        let installation =
            Some(Installation { node_name: Some(name.into()), ..Default::default() });
        let facts = Facts { machine_id: name.into(), installation, ..Default::default() };
        hosts.insert(
            name.into(),
            Host { id: name.into(), facts, connected: true, ..Default::default() },
        );
        let node =
            Node { name: name.into(), machine_id: name.into(), ready: true, ..Default::default() };
        snapshot
            .nodes
            .insert(name.into(), Node { unschedulable: is_w5_cordoned && name == "w5", ..node });
    }
    let [Document::Cluster(_, own), Document::Cluster(_, other), Document::Rollout(name, spec)] = [
        document("Cluster", own),
        document("Cluster", other),
        document(
            "Rollout",
            &format!(
                "nodes: {{names: [w1, w2, w3, w4]}}, canary: {{count: 0}}, batches: {{}}, {spec}"
            ),
        ),
    ] else {
        panic!("{spec}")
    };
    let clusters = [("default", &own, &snapshot), ("other", &other, &empty)]
        .map(|(name, spec, snapshot)| (name.into(), ClusterView { spec, snapshot, error: None }));
    let (now, (marks, probe, registry)) = (Timestamp::UNIX_EPOCH, Default::default());
    let observed = Observed::new(now, now, &hosts, &marks, clusters.into(), &probe, &registry);

    let plan = plan::plan(&name, &spec, None, &[], &observed).unwrap();
    let mut runs = vec![Run::new(name, 1, *spec, plan.operations, "", now)];
    reconcile(&mut runs, &observed, &Reports::new());
    let started: Vec<_> = runs[0].active_operations().map(|op| op.from.name.clone()).collect();
    assert!(started == plan.waves[0] || is_w5_cordoned && started.is_empty(), "{started:?}");
    plan.waves.iter().map(Vec::len).collect()
}

#[test]
fn a_move_takes_one_host_at_a_time_if_either_cluster_is_rke() {
    let (spec, rke) =
        ("method: Rejoin, maxUnavailable: 2, moveTo: {cluster: other}", "rke: {config: /c.yml}");
    assert_eq!(waves(spec, "", "", false), [2, 2]);
    assert_eq!(waves(spec, rke, "", false), [1; 4]);
    assert_eq!(waves(spec, "", rke, false), [1; 4]);
}

#[test]
fn the_clusters_limit_and_a_node_that_is_cordoned_already_make_the_waves_smaller() {
    let spec = "method: Rejoin, maxUnavailable: 3";
    assert_eq!(waves(spec, "", "", false), [3, 1]);
    assert_eq!(waves(spec, "maxUnavailable: 2", "", false), [2, 2]);
    assert_eq!(waves(spec, "", "", true), [2, 2]);
    // The run would wait for that node, and the plan shows what follows.
    assert_eq!(waves(spec, "maxUnavailable: 1", "", true), [1; 4]);
}
