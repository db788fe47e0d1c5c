use serde_json::json;

use super::*;

/// The two configs in a state that rke 1.2.23's own code wrote, less most of the system images.
const STATE: &str = include_str!("state.json");

fn state() -> (Value, Value) {
    let mut state: Value = serde_json::from_str(STATE).unwrap();
    (state["desired"].take(), state["current"].take())
}

fn edits(change: impl FnOnce(&mut Value), ours: Option<&str>) -> Vec<String> {
    let (last_wanted, applied) = &state();
    let mut wanted = last_wanted.clone();
    change(&mut wanted);
    Vec::from_iter(unapplied(&Configs { wanted: &wanted, last_wanted, applied }, ours))
}

#[test]
fn what_rke_adds_while_it_runs_is_no_edit() {
    let (desired, current) = state();
    assert!(current.to_string().contains("RKE_AUDITLOG_CONFIG_CHECKSUM"));
    assert_ne!(desired["upgradeStrategy"], current["upgradeStrategy"]);
    assert_eq!(edits(|_| {}, None), [""; 0]);
}

#[test]
fn checksums_are_no_edit_even_with_no_record_of_what_was_wanted() {
    let (mut wanted, applied) = state();
    wanted["upgradeStrategy"] = applied["upgradeStrategy"].clone();
    let configs = Configs { wanted: &wanted, last_wanted: &Value::Null, applied: &applied };
    assert_eq!(unapplied(&configs, None), BTreeSet::new());
}

#[test]
fn additions_changes_and_deletions_are_named() {
    for (pointer, value, found) in [
        ("/kubernetesVersion", json!("v1.21.0-rancher1-1"), "kubernetesVersion"),
        ("/services/kubelet/extraArgs", json!({}), "services.kubelet.extraArgs.max-pods"),
        ("/services/kubeApi/extraEnv", Value::Null, "services.kubeApi.extraEnv[0]"),
        ("/systemImages/alpine", json!("rancher/rke-tools:v0.1.80"), "systemImages.alpine"),
        ("/ingress/httpPort", json!(80), "ingress.httpPort"),
        ("/services/etcd/backupConfig/enabled", Value::Null, "services.etcd.backupConfig.enabled"),
        ("/authentication/sans", json!(["api.example", "new"]), "authentication.sans[1]"),
        ("/nodes/1/labels", Value::Null, "nodes[10.0.0.2]"),
        ("/nodes/0/port", json!("22"), "nodes[10.0.0.1]"),
        ("/nodes/0/role", json!(["controlplane"]), "nodes[10.0.0.1]"),
    ] {
        assert_eq!(edits(|it| *it.pointer_mut(pointer).unwrap() = value, None), [found]);
    }
}

#[test]
fn our_own_interrupted_edit_excuses_no_other() {
    let take_out = |wanted: &mut Value| drop(wanted["nodes"].as_array_mut().unwrap().remove(1));
    assert_eq!(edits(take_out, None), ["nodes[10.0.0.2]"]);
    assert_eq!(edits(take_out, Some("10.0.0.2")), [""; 0]);
    assert_eq!(edits(take_out, Some("10.0.0.1")), ["nodes[10.0.0.2]"]);
}

#[test]
fn a_host_that_rke_skipped_is_not_applied() {
    let (wanted, mut applied) = state();
    applied["nodes"].as_array_mut().unwrap().remove(1);
    let configs = Configs { wanted: &wanted, last_wanted: &wanted, applied: &applied };
    assert_eq!(Vec::from_iter(unapplied(&configs, None)), ["nodes[10.0.0.2]"]);
}

#[test]
fn orders_count_only_when_they_are_given() {
    let idle = json!({"restore": {"restore": false}, "rotate_certificates": null});
    assert_eq!(one_time_actions(&idle), [""; 0]);
    let given = json!({
        "restore": {"restore": true}, "rotate_certificates": {}, "rotate_encryption_key": "yes",
    });
    assert_eq!(
        one_time_actions(&given),
        ["restore.restore", "rotate_certificates", "rotate_encryption_key"]
    );
}
