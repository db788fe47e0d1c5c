//! The kubelet's configuration and the static pods, with the edits that people made on this host.
//!
//! A join writes them afresh from the cluster's configuration, so the host's own go to kubeadm as patches.
//! Nothing then ever runs without them, as it would if the files were put back afterwards.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const API_SERVER: &str = "kube-apiserver";
pub const ETCD: &str = "etcd";
/// kubeadm applies patches in the order of their names, and this one comes before any of the operator's.
const KUBELET_PATCH: &str = "kubeletconfiguration#own+merge.json";
/// These flags of etcd say who the member is and where its files are, which only the join can tell.
const ETCD_MEMBERSHIP: [&str; 16] = [
    "advertise-client-urls",
    "cert-file",
    "client-cert-auth",
    "data-dir",
    "initial-advertise-peer-urls",
    "initial-cluster",
    "initial-cluster-state",
    "key-file",
    "listen-client-urls",
    "listen-peer-urls",
    "name",
    "peer-cert-file",
    "peer-client-cert-auth",
    "peer-key-file",
    "peer-trusted-ca-file",
    "trusted-ca-file",
];
/// kubeadm gives these by itself, or their successors in a later etcd.
const ETCD_DEFAULTS: [&str; 6] = [
    "--experimental-initial-corrupt-check=true",
    "--experimental-watch-progress-notify-interval=5s",
    "--feature-gates=InitialCorruptCheck=true",
    "--listen-metrics-urls=http://127.0.0.1:2381",
    "--snapshot-count=10000",
    "--watch-progress-notify-interval=5s",
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub kubelet: Value,
    /// The manifests, by the name of each static pod.
    pub pods: BTreeMap<String, Value>,
}

impl Tuning {
    /// The same, for a host whose API server now has the address that it has in `fresh`.
    pub fn moved_to(mut self, fresh: &Self) -> Self {
        if let Some((old, new)) = self.address().zip(fresh.address()) {
            self.pods.values_mut().for_each(|pod| replace_address(pod, &old, &new));
        }
        self
    }

    /// The names and contents of the patch files. `fresh` has the static pods that kubeadm would write without them.
    pub fn patches(&self, fresh: &Self) -> Vec<(String, Value)> {
        let kubelet =
            self.kubelet.is_object().then(|| (KUBELET_PATCH.into(), self.kubelet.clone()));
        // These come last, since the operator's patches are part of `fresh` already and must not apply twice.
        let pods = self.pods.iter().filter_map(|(name, own)| match name.as_str() {
            ETCD => Some((format!("{name}~own+json.json"), etcd_patch(own))),
            _ => Some((format!("{name}~own+merge.json"), merged(own, fresh.pods.get(name)?))),
        });
        kubelet.into_iter().chain(pods).collect()
    }

    /// Names the settings that `now` lacks, or has with another value.
    pub fn lost_in(&self, now: &Self) -> Vec<String> {
        let keys = self.kubelet.as_object().into_iter().flatten();
        let keys = keys.filter(|(key, own)| !is_within(own, &now.kubelet[key]));
        let mut lost: Vec<_> = keys.map(|(key, _)| format!("the kubelet's `{key}`")).collect();
        for (name, own) in &self.pods {
            let present = now.pods.get(name).map(command).unwrap_or_default();
            let own = if name == ETCD { etcd_tuning(own) } else { command(own) };
            let missing = own.into_iter().filter(|word| !present.contains(word));
            lost.extend(missing.map(|word| format!("{name}'s `{}`", flag_name(word))));
        }
        lost
    }

    fn address(&self) -> Option<String> {
        let words = command(self.pods.get(API_SERVER)?);
        words
            .iter()
            .rev()
            .find_map(|word| word.strip_prefix("--advertise-address="))
            .map(str::to_owned)
    }
}

fn command(pod: &Value) -> Vec<&str> {
    let container = &pod["spec"]["containers"][0];
    let words = ["command", "args"].into_iter().filter_map(|part| container[part].as_array());
    words.flatten().filter_map(Value::as_str).collect()
}

fn flag_name(word: &str) -> &str {
    word.split_once('=').map_or(word, |(name, _)| name)
}

/// The host's own pod, with what the cluster's configuration has gained since, and with the cluster's version.
fn merged(own: &Value, fresh: &Value) -> Value {
    let mut pod = json!({"metadata": own["metadata"], "spec": own["spec"]});
    let (own_flags, new) = (command(own), &fresh["spec"]["containers"][0]);
    let is_new = |word: &&str| {
        word.starts_with("--") && own_flags.iter().all(|it| flag_name(it) != flag_name(word))
    };
    let new_flags = command(fresh).into_iter().filter(is_new).map(Value::from);
    add_missing(pod.pointer_mut("/spec/volumes"), &fresh["spec"]["volumes"], "name");
    if let Some(Value::Object(container)) = pod.pointer_mut("/spec/containers/0") {
        let tag = |image: Option<&Value>| Some(image?.as_str()?.rsplit_once(':')?.1.to_owned());
        if tag(container.get("image")) != tag(new.get("image")) {
            container.insert("image".into(), new["image"].clone());
        }
        container
            .get_mut("command")
            .and_then(Value::as_array_mut)
            .into_iter()
            .for_each(|it| it.extend(new_flags.clone()));
        add_missing(container.get_mut("volumeMounts"), &new["volumeMounts"], "mountPath");
        add_missing(container.get_mut("env"), &new["env"], "name");
        for (key, value) in new.as_object().into_iter().flatten() {
            container.entry(key).or_insert_with(|| value.clone());
        }
    }
    pod
}

fn add_missing(own: Option<&mut Value>, fresh: &Value, key: &str) {
    let Some(own) = own.and_then(Value::as_array_mut) else { return };
    for item in fresh.as_array().into_iter().flatten() {
        if own.iter().all(|it| it[key] != item[key]) {
            own.push(item.clone());
        }
    }
}

/// etcd's manifest is written only once it is a member, so its flags are appended. The last of a name counts.
fn etcd_patch(own: &Value) -> Value {
    let add = |path: &str, value: Value| json!({"op": "add", "path": format!("/spec/containers/0/{path}"), "value": value});
    let flags = etcd_tuning(own).into_iter().map(|word| add("command/-", word.into()));
    let container = &own["spec"]["containers"][0];
    let fields = ["env", "resources"]
        .into_iter()
        .filter_map(|key| Some(add(key, container.get(key)?.clone())));
    flags.chain(fields).collect()
}

fn etcd_tuning(pod: &Value) -> Vec<&str> {
    let (mut flags, mut is_kept) = (Vec::new(), false);
    for word in command(pod) {
        // A word that is no flag is the value of the one before it.
        if let Some(name) = flag_name(word).strip_prefix("--") {
            let is_repeated = word.contains('=') && flags.contains(&word);
            is_kept =
                !(ETCD_MEMBERSHIP.contains(&name) || ETCD_DEFAULTS.contains(&word) || is_repeated);
        }
        flags.extend(is_kept.then_some(word));
    }
    flags
}

/// Only whole addresses are replaced: 10.0.0.1 is no part of 10.0.0.10.
fn replace_address(value: &mut Value, old: &str, new: &str) {
    match value {
        Value::String(text) => {
            let is_part =
                |it: char| it.is_ascii_hexdigit() || it == '.' || it == ':' && old.contains(':');
            let pieces = text.split_inclusive(|it| !is_part(it));
            let swap = |piece: &str| match piece.strip_prefix(old) {
                Some(end) if !end.starts_with(is_part) => format!("{new}{end}"),
                _ => piece.to_owned(),
            };
            *text = pieces.map(swap).collect();
        }
        Value::Array(items) => items.iter_mut().for_each(|it| replace_address(it, old, new)),
        Value::Object(fields) => fields.values_mut().for_each(|it| replace_address(it, old, new)),
        _ => {}
    }
}

/// The cluster's configuration may have gained a key, at any depth.
fn is_within(own: &Value, now: &Value) -> bool {
    match own {
        Value::Object(fields) => fields.iter().all(|(key, own)| is_within(own, &now[key])),
        Value::Number(number) => number.as_f64() == now.as_f64(),
        _ => own == now,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_pod(name: &str, image: &str, words: &[&str], volumes: &[&str]) -> Tuning {
        let volumes: Vec<_> = volumes.iter().map(|name| json!({"name": name})).collect();
        let pod = json!({"spec": {"containers": [{"image": image, "command": words}], "volumes": volumes}});
        Tuning { pods: [(name.to_owned(), pod)].into(), ..Tuning::default() }
    }

    #[test]
    fn a_server_keeps_its_own_flags_and_gets_the_new_address_version_and_flags() {
        let words = [
            "api",
            "--advertise-address=10.0.0.1",
            "--etcd-servers=https://10.0.0.1:2379,https://10.0.0.10:2379",
            "--v=4",
            "--encrypt=/e",
        ];
        let own = with_pod(API_SERVER, "mirror/api:v1", &words, &["certs", "keys"]);
        let words = ["api", "--advertise-address=10.9.9.9", "--audit=/a", "--v=0"];
        let fresh = with_pod(API_SERVER, "api:v2", &words, &["audit", "certs"]);
        let own = own.moved_to(&fresh);
        let (_, pod) = own.patches(&fresh).remove(0);
        assert_eq!(
            command(&pod),
            [
                "api",
                "--advertise-address=10.9.9.9",
                "--etcd-servers=https://10.9.9.9:2379,https://10.0.0.10:2379",
                "--v=4",
                "--encrypt=/e",
                "--audit=/a"
            ]
        );
        assert_eq!(
            pod["spec"]["volumes"],
            json!([{"name": "certs"}, {"name": "keys"}, {"name": "audit"}])
        );
        assert_eq!(pod["spec"]["containers"][0]["image"], "api:v2");
        assert_eq!(
            own.lost_in(&fresh),
            ["--etcd-servers", "--v", "--encrypt"].map(|it| format!("kube-apiserver's `{it}`"))
        );
    }

    #[test]
    fn etcd_keeps_its_tuning_and_nothing_of_its_old_membership() {
        let words = [
            "etcd",
            "--name",
            "cp1",
            "--initial-cluster=a",
            "--snapshot-count=10000",
            "--quota-backend-bytes",
            "8",
            "--listen-metrics-urls=http://0.0.0.0:2381",
            "--listen-metrics-urls=http://0.0.0.0:2381",
        ];
        let own = with_pod(ETCD, "etcd:3", &words, &[]);
        assert_eq!(
            etcd_tuning(&own.pods[ETCD]),
            ["--quota-backend-bytes", "8", "--listen-metrics-urls=http://0.0.0.0:2381"]
        );
    }

    #[test]
    fn a_setting_of_the_kubelet_is_lost_if_it_differs_and_not_if_another_is_added() {
        let of = |kubelet| Tuning { kubelet, ..Tuning::default() };
        let own = of(json!({"maxPods": 250, "systemReserved": {"cpu": "1"}}));
        assert!(
            own.lost_in(&of(
                json!({"maxPods": 250, "systemReserved": {"cpu": "1", "pid": "9"}, "port": 1})
            ))
            .is_empty()
        );
        assert_eq!(
            own.lost_in(&of(json!({"systemReserved": {"cpu": "1"}}))),
            ["the kubelet's `maxPods`"]
        );
    }
}
