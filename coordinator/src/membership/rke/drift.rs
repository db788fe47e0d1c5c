//! Finds the edits in `cluster.yml` that no `rke up` has applied, since ours would apply them too.
//!
//! The state holds the applied file with rke's defaults filled in and its keys in another spelling.
//! So whatever the file sets must be in the state, but a setting that only the state has is a
//! deletion only if rke would not have put it there.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::entry::{Entry, text};

/// rke ignores any other key at the top, which is where people keep their anchors.
const SECTIONS: &str = "addonjobtimeout addons addonsinclude authentication authorization \
    bastionhost cloudprovider clustername cridockerdstreamserveraddress cridockerdstreamserverport \
    dns enablecridockerd ingress kubernetesversion monitoring network prefixpath privateregistries \
    services sshcertpath sshkeypath systemimages upgradestrategy winprefixpath";

/// Parts of the paths of settings that rke never fills in. A `[` stands for any list.
const NEVER_FILLED: [&str; 14] = [
    "[",
    ".addons.",
    ".alwayspullimages.",
    ".bastionhost.address.",
    ".cloudprovider.name.",
    ".extraargs.",
    ".failswapon.",
    ".generateservingcertificate.",
    ".ingress.options.",
    ".network.mtu.",
    ".nodelocal.ipaddress.",
    ".nodeselector.",
    ".s3backupconfig.",
    ".secretsencryptionconfig.enabled.",
];

/// The exceptions to those.
const FILLED: [&str; 4] = [
    ".auditlog.configuration.policy.",
    ".eventratelimit.configuration.",
    ".etcd.extraargs.electiontimeout.",
    ".etcd.extraargs.heartbeatinterval.",
];

/// What rke fills in, where that is the same in every release and a return to it would hurt.
const DEFAULTS: [(&str, &str); 13] = [
    (".authentication.strategy.", "x509"),
    (".authorization.mode.", "rbac"),
    (".clustername.", "local"),
    (".ingress.provider.", "nginx"),
    (".monitoring.provider.", "metrics-server"),
    (".network.plugin.", "canal"),
    (".prefixpath.", "/"),
    (".services.kubeapi.serviceclusteriprange.", "10.43.0.0/16"),
    (".services.kubeapi.servicenodeportrange.", "30000-32767"),
    (".services.kubecontroller.clustercidr.", "10.42.0.0/16"),
    (".services.kubecontroller.serviceclusteriprange.", "10.43.0.0/16"),
    (".services.kubelet.clusterdnsserver.", "10.43.0.10"),
    (".services.kubelet.clusterdomain.", "cluster.local"),
];

/// The settings in which `file` differs from the state's `applied`, apart from the node at `ours`.
/// Only their paths are given, as values may be secret.
pub fn unapplied(file: &Value, applied: &Value, ours: Option<&str>) -> BTreeSet<String> {
    let (wanted, have) = (Leaves::of(file), Leaves::of(applied));
    let mut edits = wanted.differences(&have);

    let (wanted, have) = (nodes(file, file), nodes(applied, file));
    for address in wanted.keys().chain(have.keys()).filter(|at| Some(at.as_str()) != ours) {
        let both = wanted.get(address).zip(have.get(address));
        if both.is_none_or(|(wanted, have)| !wanted.differences(have).is_empty()) {
            edits.insert(format!("nodes[{address}]"));
        }
    }

    // These are orders, which every run carries out again.
    let orders = [
        ("restore.restore", is_true(&file["restore"]["restore"])),
        ("rotate_certificates", !file["rotate_certificates"].is_null()),
        ("rotate_encryption_key", is_true(&file["rotate_encryption_key"])),
    ];
    edits.extend(orders.into_iter().filter(|(_, given)| *given).map(|(key, _)| key.to_owned()));
    edits
}

/// The booleans of YAML 1.1, which rke reads.
pub fn is_true(value: &Value) -> bool {
    text(value).is_some_and(|word| matches!(&*word.to_lowercase(), "true" | "yes" | "y" | "on"))
}

fn is_false(value: &Value) -> bool {
    text(value).is_some_and(|word| matches!(&*word.to_lowercase(), "false" | "no" | "n" | "off"))
}

/// Each node's settings by its address, with the defaults that `file` implies.
fn nodes(settings: &Value, file: &Value) -> BTreeMap<String, Leaves> {
    let key_path = text(&file["ssh_key_path"]).unwrap_or("~/.ssh/id_rsa".into());
    let items = settings["nodes"].as_array().into_iter().flatten();
    let with_defaults = |item: &Value| {
        let address = Entry::read(item).address;
        let mut leaves = Leaves::default();
        leaves.collect(".[node].".into(), String::new(), item);
        for (key, default) in [
            ("hostnameoverride", address.as_str()),
            ("internaladdress", &address),
            ("port", "22"),
            ("sshkeypath", &key_path),
        ] {
            let (_, value) = leaves.0.entry(format!(".[node].{key}.")).or_default();
            let given = text(value).unwrap_or(default.to_owned());
            *value = if key == "hostnameoverride" { given.to_lowercase() } else { given }.into();
        }
        (address, leaves)
    };
    items.map(with_defaults).collect()
}

/// Every scalar, by a path that both spellings share, with its path as written.
#[derive(Default)]
struct Leaves(BTreeMap<String, (String, Value)>);

impl Leaves {
    fn of(settings: &Value) -> Self {
        let mut leaves = Self::default();
        for (key, value) in settings.as_object().into_iter().flatten() {
            if SECTIONS.split(' ').any(|section| section == spelling(key)) {
                leaves.collect(format!(".{}.", spelling(key)), key.clone(), value);
            }
        }
        leaves
    }

    fn collect(&mut self, path: String, written: String, value: &Value) {
        // rke overwrites these, whatever the file says.
        let is_service_image = path.starts_with(".services.") && path.ends_with(".image.");
        match value {
            _ if is_service_image || path.ends_with(".sshagentauth.") => {}
            Value::Object(fields) => fields.iter().for_each(|(key, value)| {
                self.collect(format!("{path}{}.", spelling(key)), format!("{written}.{key}"), value)
            }),
            Value::Array(items) => items.iter().enumerate().for_each(|(index, value)| {
                self.collect(format!("{path}[{index}]."), format!("{written}[{index}]"), value)
            }),
            scalar => drop(self.0.insert(path, (written, scalar.clone()))),
        }
    }

    fn value(&self, path: &str) -> &Value {
        self.0.get(path).map_or(&Value::Null, |(_, value)| value)
    }

    fn differences(&self, applied: &Self) -> BTreeSet<String> {
        let only_applied = applied.0.iter().filter(|(path, _)| !self.0.contains_key(*path));
        let all = self.0.iter().chain(only_applied);
        all.filter(|(path, _)| !is_applied(path, self.value(path), applied.value(path)))
            .map(|(_, (written, _))| written.clone())
            .collect()
    }
}

fn is_applied(path: &str, wanted: &Value, applied: &Value) -> bool {
    let is_unset = |value: &Value| text(value).is_none() || *value == 0;
    let number = |value: &Value| text(value).and_then(|text| text.parse::<f64>().ok());
    if text(wanted) == text(applied)
        || (wanted.is_number() && number(wanted) == number(applied))
        || (is_true(wanted) && is_true(applied))
        || (is_false(wanted) && (is_false(applied) || applied.is_null()))
    {
        return true;
    }
    let within = |parts: &[&str]| parts.iter().any(|part| path.contains(part));
    is_unset(wanted)
        && match DEFAULTS.iter().find(|(setting, _)| *setting == path) {
            _ if is_unset(applied) || *applied == false => true,
            Some((_, default)) => applied == default,
            None => !within(&NEVER_FILLED) || within(&FILLED),
        }
}

/// `extra_args` in the file is `extraArgs` in the state, and `kube-api` is `kubeApi`.
fn spelling(key: &str) -> String {
    match key {
        "aws_session_token" => "awsaccesstoken".into(),
        _ => key.replace(['-', '_'], "").to_lowercase(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::file::ClusterFile;
    use super::*;

    const FILE: &str = r#"
x-worker: &worker {user: ops, role: [worker], ssh_agent_auth: true}
nodes:
  - {address: 10.0.0.1, user: ops, role: [controlplane, etcd], port: 2222, internal_address: ""}
  - {<<: *worker, address: 10.0.0.2, hostname_override: W1, labels: {rack: 4}}
kubernetes_version: v1.30.4-rancher1-1
ignore_docker_version: true
addon_job_timeout: 0
restore: {restore: false, snapshot_name: ""}
rotate_certificates: null
network: {plugin: calico, options: {}}
authentication: {sans: [api.example, lb.example]}
services:
  etcd: {image: "ignored", snapshot: null, backup_config: {interval_hours: 6}}
  kube-api: {always_pull_images: no, secrets_encryption_config: {enabled: yes}}
  kubelet: {extra_args: {max-pods: 200, v: 0, ratio: 0.50, protect: true}}
addons: |-
  kind: Namespace
"#;

    fn applied() -> Value {
        json!({
            "nodes": [
                {"address": "10.0.0.1", "port": "2222", "internalAddress": "10.0.0.1",
                 "role": ["controlplane", "etcd"], "hostnameOverride": "10.0.0.1", "user": "ops",
                 "sshKeyPath": "~/.ssh/id_rsa"},
                {"address": "10.0.0.2", "port": "22", "internalAddress": "10.0.0.2",
                 "role": ["worker"], "hostnameOverride": "w1", "user": "ops",
                 "sshKeyPath": "~/.ssh/id_rsa", "labels": {"rack": "4"}},
            ],
            "services": {
                "etcd": {
                    "image": "rancher/mirrored-coreos-etcd:v3.5.12", "snapshot": true,
                    "extraArgs": {"election-timeout": "5000", "heartbeat-interval": "500"},
                    "backupConfig": {"enabled": null, "intervalHours": 6, "retention": 6,
                                     "s3BackupConfig": null},
                },
                "kubeApi": {
                    "serviceClusterIpRange": "10.43.0.0/16",
                    "secretsEncryptionConfig": {"enabled": true},
                    "auditLog": {"enabled": true, "configuration": {
                        "maxAge": 30, "policy": {"rules": [{"level": "Metadata"}]}}},
                },
                "kubelet": {
                    "clusterDomain": "cluster.local",
                    "extraArgs": {"max-pods": "200", "v": "0", "ratio": "0.50", "protect": "true"},
                },
            },
            "network": {"plugin": "calico", "options": {"calico_cloud_provider": "none"}},
            "authentication": {"strategy": "x509", "sans": ["api.example", "lb.example"]},
            "addons": "kind: Namespace",
            "systemImages": {"kubernetes": "rancher/hyperkube:v1.30.4-rancher1"},
            "sshKeyPath": "~/.ssh/id_rsa", "sshAgentAuth": false, "ignoreDockerVersion": false,
            "kubernetesVersion": "v1.30.4-rancher1-1", "clusterName": "local", "prefixPath": "/",
            "addonJobTimeout": 45, "cloudProvider": {}, "restore": {},
            "ingress": {"provider": "nginx", "httpPort": 80, "defaultBackend": false},
        })
    }

    fn edits(text: &str, ours: Option<&str>) -> Vec<String> {
        let file = ClusterFile::parse(text.to_owned()).unwrap();
        unapplied(file.settings(), &applied(), ours).into_iter().collect()
    }

    #[test]
    fn defaults_and_spellings_are_not_edits() {
        assert_eq!(edits(FILE, None), [""; 0]);
        assert_eq!(edits(&FILE.replace('\n', "\r\n"), None), [""; 0]);
    }

    #[test]
    fn additions_changes_and_deletions_are_named() {
        for (from, to, found) in [
            ("v1.30.4", "v1.31.1", "kubernetes_version"),
            ("max-pods: 200", "max-pods: 250", "services.kubelet.extra_args.max-pods"),
            ("max-pods: 200,", "", "services.kubelet.extraArgs.max-pods"),
            ("options: {}", "mtu: 1400", "network.mtu"),
            ("plugin: calico,", "", "network.plugin"),
            (", lb.example", "", "authentication.sans[1]"),
            ("enabled: yes", "enabled: no", "services.kube-api.secrets_encryption_config.enabled"),
            ("addons: |-\n  kind: Namespace", "", "addons"),
            ("rotate_certificates: null", "rotate_certificates: {}", "rotate_certificates"),
            ("restore: false", "restore: true", "restore.restore"),
            (", labels: {rack: 4}", "", "nodes[10.0.0.2]"),
            ("hostname_override: W1,", "", "nodes[10.0.0.2]"),
            ("port: 2222,", "", "nodes[10.0.0.1]"),
            ("controlplane, etcd", "controlplane", "nodes[10.0.0.1]"),
            ("  - {<<", "# - {<<", "nodes[10.0.0.2]"),
            ("nodes:", "nodes:\n  - {<<: *worker, address: 10.0.0.3}", "nodes[10.0.0.3]"),
        ] {
            assert_eq!(edits(&FILE.replace(from, to), None), [found], "{from} to {to}");
        }
    }

    #[test]
    fn our_own_interrupted_edit_excuses_no_other() {
        let without = FILE.replace("  - {<<", "# - {<<");
        assert_eq!(edits(&without, Some("10.0.0.2")), [""; 0]);
        assert_eq!(edits(&without.replace("2222", "22"), Some("10.0.0.2")), ["nodes[10.0.0.1]"]);
    }
}
