use super::*;
use crate::kube::Kind;

/// Whether a pod is evicted in each round after a quota has refused the surge. A round gives its second, whether
/// the Deployment is still scaled up, and whether it still reports the refusal.
fn evictions<const N: usize>(rounds: [(i64, bool, bool); N]) -> [bool; N] {
    let node = NodeName::from("w1");
    let shop = Owner { kind: Kind::Deployment, name: ObjectName::new("a", "shop") };
    let mut snapshot = Snapshot::default();
    snapshot.pods.insert(Pod {
        name: ObjectName::new("a", "shop-1"),
        node: Some(node.clone()),
        controller: Some(shop.clone()),
        ready: true,
        ..Pod::default()
    });
    let mut drain = Drain::new(node.clone(), Policy { surge: true, ..Policy::default() });
    rounds.map(|(second, is_surged, cannot_create)| {
        let surge = is_surged.then(|| Surge { node: node.clone(), from: 1, to: 2 });
        let replicas = 1 + usize::from(is_surged);
        let deployment = Workload { replicas, surge, cannot_create, ..Workload::default() };
        snapshot.workloads.insert(shop.clone(), deployment);
        let round = drain.round(&snapshot, Timestamp::from_second(second).unwrap());
        round.requests.iter().any(|request| matches!(request, Request::Remove { .. }))
    })
}

#[test]
fn after_a_refused_surge_no_pod_goes_until_the_deployment_is_at_rest() {
    let rounds = [(0, true, true), (1, false, true), (2, false, false)];
    assert_eq!(evictions(rounds), [false, false, true]);
}

#[test]
fn a_refusal_that_outlasts_the_surge_does_not_hold_the_drain() {
    let rounds = [(0, true, true), (30, true, true), (39, false, true), (40, false, true)];
    assert_eq!(evictions(rounds), [false, false, false, true]);
}
