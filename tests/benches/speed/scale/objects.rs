//! A large cluster's objects: for each node one Deployment of thirty pods, with a budget that lets three go.

use std::sync::LazyLock;

use jiff::Timestamp;
use serde_json::{Value, json};

pub const PODS_PER_NODE: usize = 30;
pub const MAY_BE_DOWN: usize = 3;
pub const APPS_PER_NAMESPACE: usize = 50;

/// Text and the names of blanks, by turns. Building each pod as a value would take the cores from the coordinator.
static POD: LazyLock<Vec<String>> = LazyLock::new(|| {
    let compact: String = include_str!("pod.json").split_whitespace().collect();
    compact.replace(r#""@DELETION@""#, "@DELETION@").split('@').map(str::to_owned).collect()
});

#[derive(Clone, Copy)]
pub struct Pod {
    pub app: usize,
    pub node: usize,
    pub ready: bool,
    pub due_to_end: Option<Timestamp>,
}

pub fn node_name(number: usize) -> String {
    format!("node-{number:05}")
}

pub fn namespace_of(app: usize) -> String {
    format!("team-{}", app / APPS_PER_NAMESPACE)
}

/// Each app's are on different nodes, in no pattern that a rollout's order would follow.
pub fn first_pods(nodes: usize) -> impl Iterator<Item = Pod> {
    let mut random = fastrand::Rng::with_seed(1);
    let offsets = random.choose_multiple(0..nodes, PODS_PER_NODE);
    let mut places: Vec<_> = (0..nodes).collect();
    random.shuffle(&mut places);
    (0..nodes * PODS_PER_NODE).map(move |number| {
        let (app, replica) = (number / PODS_PER_NODE, number % PODS_PER_NODE);
        Pod { app, node: places[(app + offsets[replica]) % nodes], ready: true, due_to_end: None }
    })
}

impl Pod {
    pub fn json(&self, number: usize, version: &str) -> String {
        let mut text = String::with_capacity(8 << 10);
        for part in POD.iter() {
            match part.as_str() {
                "NAME" => text += &format!("app-{}-7d4b9c6f58-{number}", self.app),
                "APP" => text += &format!("app-{}", self.app),
                "NAMESPACE" => text += &namespace_of(self.app),
                "NODE" => text += &node_name(self.node),
                "VERSION" => text += version,
                "READY" => text += if self.ready { "True" } else { "False" },
                "DELETION" => text += &json!(self.due_to_end).to_string(),
                fixed => text += fixed,
            }
        }
        text
    }
}

pub fn node(number: usize) -> Value {
    let name = node_name(number);
    let labels = json!({"simulated": "", "kubernetes.io/hostname": name, "kubernetes.io/os": "linux",
        "kubernetes.io/arch": "amd64", "topology.kubernetes.io/zone": format!("zone-{}", number % 3)});
    let info = json!({"machineID": format!("machine-{name}"), "bootID": format!("boot-{name}"), "kubeletVersion": "v1.34.3"});
    let room = json!({"cpu": "16", "memory": "64Gi", "pods": "110"});
    json!({"apiVersion": "v1", "kind": "Node",
        "metadata": {"name": name, "uid": format!("uid-{name}"), "labels": labels, "annotations": {"node.alpha.kubernetes.io/ttl": "0"}},
        "spec": {},
        "status": {"nodeInfo": info, "allocatable": room, "capacity": room, "conditions": [{"type": "Ready", "status": "True"}]}})
}

pub fn deployment(app: usize) -> Value {
    let labels = json!({"app": format!("app-{app}")});
    let pod = json!({"containers": [{"name": "main", "image": "lab.test/busybox:1"}]});
    json!({"apiVersion": "apps/v1", "kind": "Deployment",
        "metadata": {"name": format!("app-{app}"), "namespace": namespace_of(app), "uid": format!("deployment-{app}")},
        "spec": {"replicas": PODS_PER_NODE, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}})
}

pub fn replica_set(app: usize) -> Value {
    let mut set = deployment(app);
    let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": set["metadata"]["name"], "uid": set["metadata"]["uid"], "controller": true});
    set["kind"] = json!("ReplicaSet");
    set["metadata"] = json!({"name": format!("app-{app}-7d4b9c6f58"), "namespace": namespace_of(app), "uid": format!("set-app-{app}"), "ownerReferences": [owner]});
    set
}

pub fn budget(app: usize, down: usize) -> Value {
    let status = json!({"disruptionsAllowed": MAY_BE_DOWN - down, "currentHealthy": PODS_PER_NODE - down,
        "desiredHealthy": PODS_PER_NODE - MAY_BE_DOWN, "expectedPods": PODS_PER_NODE, "observedGeneration": 1});
    json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget",
        "metadata": {"name": format!("app-{app}"), "namespace": namespace_of(app)},
        "spec": {"maxUnavailable": MAY_BE_DOWN, "selector": {"matchLabels": {"app": format!("app-{app}")}}},
        "status": status})
}
