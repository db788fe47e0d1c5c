//! The kubelet's configuration and the static pods, with the edits that people made on this host.
//!
//! A join writes them afresh from the cluster's configuration, so the host's own go to kubeadm as patches.
//! Nothing then ever runs without them, as it would if the files were put back afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const API_SERVER: &str = "kube-apiserver";
pub const ETCD: &str = "etcd";
/// kubeadm applies patches in the order of their names, and this one comes before any of the operator's.
const KUBELET_PATCH: &str = "kubeletconfiguration#own+merge.json";
/// Some versions of kubeadm wait for the kubelet where the cluster's configuration says, so these are put back afterwards.
const KUBELET_HEALTH: [&str; 2] = ["healthzBindAddress", "healthzPort"];
/// These flags of etcd say who the member is, which only the join can tell.
const ETCD_MEMBERSHIP: [&str; 15] = [
    "advertise-client-urls",
    "cert-file",
    "client-cert-auth",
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
const ETCD_DEFAULTS: [&str; 7] = [
    "--data-dir=/var/lib/etcd",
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
    /// The operator's files that their flags name, and without which they would not start.
    pub needs: BTreeSet<PathBuf>,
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
        let mut patches = Vec::new();
        if let Value::Object(mut kubelet) = self.kubelet.clone() {
            kubelet.retain(|key, _| !KUBELET_HEALTH.contains(&key.as_str()));
            patches.push((KUBELET_PATCH.into(), kubelet.into()));
        }
        // These come last, since the host's pods have had the operator's patches already.
        for (name, own) in &self.pods {
            if name == ETCD {
                patches.push((format!("{name}~own+json.json"), etcd_flags(own)));
                patches.push((format!("{name}~own+strategic.json"), etcd_surroundings(own)));
            } else if let Some(fresh) = fresh.pods.get(name) {
                patches.push((format!("{name}~own+merge.json"), merged(own, fresh)));
            }
        }
        patches
    }

    /// The kubelet's configuration with what the join has not kept, or `None` if it has kept all. What an operator's
    /// patch has changed is meant.
    pub fn mended_kubelet(&self, now: &Self, is_patched: bool) -> Option<Value> {
        let mut mended = now.kubelet.as_object()?.clone();
        for (key, own) in self.kubelet.as_object()? {
            let is_meant = is_patched && !KUBELET_HEALTH.contains(&key.as_str());
            if !is_meant && !is_within(own, &now.kubelet[key]) {
                mended.insert(key.clone(), own.clone());
            }
        }
        Some(mended.into()).filter(|mended| *mended != now.kubelet)
    }

    /// Names the flags that the static pods of `now` lack, or have with another value.
    pub fn lost_in(&self, now: &Self) -> Vec<String> {
        let mut lost = Vec::new();
        for (name, own) in &self.pods {
            let present = now.pods.get(name).map(command).unwrap_or_default();
            let own = if name == ETCD { etcd_tuning(own) } else { command(own) };
            let missing = own.into_iter().filter(|word| !present.contains(word));
            lost.extend(missing.map(|word| format!("{name}'s `{}`", flag_name(word))));
        }
        lost
    }

    /// Says how etcd keeps data where the cleaning would not find it. A new member would start on the old one's.
    pub fn hidden_etcd_data(&self) -> Option<String> {
        let pod = self.pods.get(ETCD)?;
        let words = command(pod);
        if words.iter().any(|word| flag_name(word) == "--wal-dir") {
            return Some("has a `--wal-dir`".into());
        }
        let data = words.iter().rev().find_map(|word| word.strip_prefix("--data-dir="))?;
        let mounts = pod["spec"]["containers"][0]["volumeMounts"].as_array()?;
        let mount = mounts.iter().find(|mount| mount["mountPath"] == data)?;
        let volume =
            pod["spec"]["volumes"].as_array()?.iter().find(|it| it["name"] == mount["name"])?;
        let on_host = volume["hostPath"]["path"]
            .as_str()
            .filter(|path| Path::new(path) != Path::new(data))?;
        Some(format!("mounts {on_host} at its `--data-dir`, {data}"))
    }

    /// The paths in the pods' flags, but for logs, and for etcd's certificates, which a join brings.
    pub fn paths_read(&self) -> impl Iterator<Item = PathBuf> {
        let flags =
            self.pods.iter().filter(|(name, _)| *name != ETCD).flat_map(|(_, pod)| command(pod));
        flags.filter_map(|word| {
            let (name, value) = word.split_once('=')?;
            let is_read = !name.starts_with("--etcd-") && !name.contains("log-");
            (is_read && value.starts_with('/')).then(|| value.into())
        })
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

/// The host's own pod. Only a new version adds to it, since what else it lacks may have been taken out on purpose.
fn merged(own: &Value, fresh: &Value) -> Value {
    let mut pod = json!({"metadata": own["metadata"], "spec": own["spec"]});
    let (own_flags, new) = (command(own), &fresh["spec"]["containers"][0]);
    let tag = |container: &Value| Some(container["image"].as_str()?.rsplit_once(':')?.1.to_owned());
    if tag(&own["spec"]["containers"][0]) == tag(new) {
        return pod;
    }
    add_missing(pod.pointer_mut("/spec/volumes"), &fresh["spec"]["volumes"], "name");
    if let Some(Value::Object(container)) = pod.pointer_mut("/spec/containers/0") {
        container.insert("image".into(), new["image"].clone());
        add_missing(container.get_mut("volumeMounts"), &new["volumeMounts"], "mountPath");
        let is_new = |word: &&str| {
            word.starts_with("--") && own_flags.iter().all(|it| flag_name(it) != flag_name(word))
        };
        if let Some(Value::Array(words)) = container.get_mut("command") {
            words.extend(command(fresh).into_iter().filter(is_new).map(Value::from));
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
fn etcd_flags(own: &Value) -> Value {
    let add = |word| json!({"op": "add", "path": "/spec/containers/0/command/-", "value": word});
    etcd_tuning(own).into_iter().map(add).collect()
}

fn etcd_surroundings(own: &Value) -> Value {
    let mut container = own["spec"]["containers"][0].as_object().cloned().unwrap_or_default();
    container.retain(|key, _| ["env", "name", "resources", "volumeMounts"].contains(&key.as_str()));
    json!({"spec": {"containers": [container], "volumes": own["spec"]["volumes"]}})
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
    fn a_server_needs_the_files_that_it_reads() {
        let words = [
            "api",
            "--audit-log-path=/log",
            "--audit-policy-file=/policy",
            "--etcd-cafile=/ca",
            "--v=2",
        ];
        assert!(
            with_pod(API_SERVER, "api:v1", &words, &[]).paths_read().eq([PathBuf::from("/policy")])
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
    fn a_flag_that_was_taken_out_stays_out() {
        let own = with_pod(API_SERVER, "mirror/api:v1", &["api", "--authorization-config=/a"], &[]);
        let fresh = with_pod(API_SERVER, "api:v1", &["api", "--authorization-mode=RBAC"], &[]);
        assert_eq!(own.patches(&fresh)[0].1["spec"], own.pods[API_SERVER]["spec"]);
    }

    #[test]
    fn etcds_data_is_hidden_if_its_path_is_not_the_hosts() {
        let mut own = with_pod(ETCD, "etcd:3", &["etcd", "--data-dir=/var/lib/etcd"], &["data"]);
        let mut hidden_with = |path| {
            let spec = &mut own.pods.get_mut(ETCD).unwrap()["spec"];
            spec["containers"][0]["volumeMounts"] =
                json!([{"name": "data", "mountPath": "/var/lib/etcd"}]);
            spec["volumes"][0]["hostPath"] = json!({"path": path});
            own.hidden_etcd_data().is_some()
        };
        assert_eq!([hidden_with("/var/lib/etcd/"), hidden_with("/restored")], [false, true]);
    }

    #[test]
    fn what_an_old_kubeadm_drops_of_the_kubelets_settings_is_put_back() {
        let of = |kubelet| Tuning { kubelet, ..Tuning::default() };
        let own = of(json!({"maxPods": 250, "healthzPort": 1, "systemReserved": {"cpu": "1"}}));
        let now = of(json!({"maxPods": 110, "systemReserved": {"cpu": "1", "pid": "9"}}));
        let mended = |max_pods| json!({"maxPods": max_pods, "healthzPort": 1, "systemReserved": {"cpu": "1", "pid": "9"}});
        assert_eq!(
            [false, true].map(|it| own.mended_kubelet(&now, it)),
            [250, 110].map(mended).map(Some)
        );
        assert_eq!(own.mended_kubelet(&of(mended(250)), false), None);
    }
}
