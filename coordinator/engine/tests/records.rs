//! What the first release stored is read whole, and nothing is dropped in silence.

#![cfg(test)]

use jiff::Timestamp;
use noderoll_engine::Observed;
use noderoll_engine::draft::{Difference, Draft, Intent};
use noderoll_engine::lifecycle::{Action, Change, NodeOperation, Task};
use noderoll_engine::registry::Actor;
use noderoll_engine::run::Run;
use noderoll_engine::spec::{ClusterSpec, RolloutSpec};
use serde_json::{Value, json};

/// A server in the middle of a `Rejoin`, as that release writes it in its store and in the host's journal.
fn released() -> Value {
    serde_json::from_str(include_str!("records/operation-1.json")).unwrap()
}

fn read(record: Value) -> Result<NodeOperation, String> {
    serde_json::from_value(record).map_err(|error| error.to_string())
}

#[test]
fn a_released_operation_is_written_back_with_every_value() {
    let op = read(released()).unwrap();
    assert_eq!((op.action, op.task()), (Action::Rejoin(Change::Steps), Some(Task::Step(0))));
    assert!(op.lease.is_some() && op.is_detached() && op.started().is_some());

    let mut expected = released();
    expected["version"] = json!(2);
    expected["named"] = json!(true);
    expected["memory"]["foundUnfit"] = json!(false);
    expected["memory"]["sightings"] = json!([]);
    expected["memory"]["recoveredAt"] = Value::Null;
    expected["memory"]["carried"]["assigned"] = Value::Null;
    assert_eq!(serde_json::to_value(&op).unwrap(), expected);
}

#[test]
fn a_key_that_is_unknown_or_missing_and_a_newer_version_are_errors() {
    let error_after = |change: fn(&mut Value)| {
        let mut record = released();
        change(&mut record);
        read(record).unwrap_err()
    };
    assert!(error_after(|it| it["nodeLease"] = it["lease"].take()).contains("unknown field"));
    assert!(error_after(|it| it["memory"]["carried"] = json!({})).contains("missing field"));
    assert!(error_after(|it| it["version"] = json!(3)).contains("a newer noderoll"));
    assert!(error_after(|it| it["stage"] = json!("Ended")).contains("impossible stage"));
}

#[test]
fn every_released_task_is_still_known_by_its_stored_name() {
    let plain = "Needed Lease Provide Preflight Snapshot Repoint Cordon BeforeDrain Drain SaveSettings MoveLeader \
        Stop RemoveMember Farewell Deregister Uninstall Clean HandOver KeepChanges Join Heartbeat Serve Verify \
        AfterJoin Uncordon Settle Revoke Standby Destroy Forget PutBack Fence Quarantine Release OnFailure";
    let numbered = "Prepare SetUp GateBefore Step Undo GateCordoned GateAfter".split(' ');
    let stored = plain.split(' ').map(Value::from).chain(numbered.map(|name| json!({name: 1})));
    for stored in stored {
        let task: Task = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(serde_json::to_value(task).unwrap(), stored);
    }
}

/// That release stored each setting of a drain, so a file that names none would otherwise pass for an edit.
#[test]
fn a_file_that_the_release_applied_starts_no_other_run() {
    let drain = json!({"timeout": "20m", "gracePeriod": null, "deleteEmptyDirData": false, "deleteUnmanagedPods": false,
        "undrainableNodeBehavior": "Schedule", "maxQuarantined": 1, "singleReplica": "Evict", "steerPods": true, "workloads": []});
    let spec = |drain| -> RolloutSpec {
        serde_json::from_value(json!({"steps": [{"hook": "patch"}], "drain": drain})).unwrap()
    };
    let now = Timestamp::UNIX_EPOCH;
    let runs = [Run::new("a".into(), 1, spec(drain.clone()), Vec::new(), "admin", now)];
    let (hosts, marks, probe, registry) = Default::default();
    let observed = Observed::new(now, now, &hosts, &marks, Default::default(), &probe, &registry);
    let is_unchanged = |drain| {
        let mut draft =
            Draft::new(&registry, &runs, &Actor { name: "admin".into(), is_admin: true }, false);
        let proposal =
            draft.propose(&Intent::Rollout("a".into(), Box::new(spec(drain))), &observed);
        proposal.unwrap().difference == Difference::Unchanged
    };
    let files = [
        json!({}),
        json!({"timeout": "20m"}),
        json!({"timeout": "5m"}),
        json!({"steerPods": false}),
    ];
    assert_eq!(files.map(is_unchanged), [true, true, false, false]);

    let stored: ClusterSpec =
        serde_json::from_value(json!({"hostRequests": {"drain": drain}})).unwrap();
    assert!(ClusterSpec::default().is_stored_as(&stored));
}
