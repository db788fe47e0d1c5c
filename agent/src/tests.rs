//! The files in the state directory must keep the keys with which they were released.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

#[track_caller]
fn assert_round_trip<T: Serialize + DeserializeOwned>(json: &str) {
    let stored: Value = serde_json::from_str(json).unwrap();
    let loaded: T = serde_json::from_str(json).unwrap();
    assert_eq!(serde_json::to_value(loaded).unwrap(), stored);
}

#[test]
fn released_files_are_read_and_written_whole() {
    assert_round_trip::<crate::identity::HostIdentity>(
        r#"{"host": "h", "coordinators": ["a:1"], "formerCoordinators": ["b:1"], "isACopy": true,
            "allowScripts": true, "authoritySha256": "ab", "authority": "ca", "certificate": "c", "key": "k"}"#,
    );
    assert_round_trip::<crate::connection::ConnectionStatus>(
        r#"{"process": 7, "connected": true, "lease": "l", "trouble": "t"}"#,
    );
    let failed = r#"{"failed": {"message": "m", "exitCode": 3}}"#;
    for outcome in ["null", r#""succeeded""#, failed, r#"{"unknown": "m"}"#] {
        assert_round_trip::<crate::journal::Record>(&format!(
            r#"{{"step": "s", "beganAt": "2026-01-02T03:04:05Z", "bootId": "b", "ending": {outcome}, "memo": "ab"}}"#
        ));
    }
    assert_round_trip::<crate::distribution::leave::LeaveRecord>(
        r#"{"distribution": 2, "kubeletDir": "/k", "runtimeSocket": "/s", "dataDir": "/d", "mounts": ["/m"], "doomed": ["/x"]}"#,
    );
    for stage in [r#""Armed""#, r#""Reverting""#, r#"{"Reverted": "m"}"#] {
        for program in [r#"{"hook": "/h"}"#, r#"{"script": "true"}"#] {
            assert_round_trip::<crate::steps::revert::State>(&format!(
                r#"{{"lease": "l", "stage": {stage}, "armed": [{{"step": "s", "program": {program}, "env": {{"A": "1"}},
                    "timeout": {{"secs": 1, "nanos": 0}}, "within": {{"secs": 2, "nanos": 0}}}}]}}"#
            ));
        }
    }
    assert_round_trip::<crate::cli::change::Started>(
        r#"{"process": 7, "atTick": 9, "bootId": "b"}"#,
    );
    assert_round_trip::<noderoll_proto::v1::ChangeStatus>(
        r#"{"change": "c", "revision": "2", "state": "Held", "changed": true, "node": "n", "rollout": "r",
            "lease": "l", "detail": "d", "nextCommand": "x", "needsAPerson": true, "finishedRevision": "1"}"#,
    );
}
