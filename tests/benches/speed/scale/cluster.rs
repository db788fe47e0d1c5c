//! A stand-in for a cluster's controllers, scheduler and kubelets: evicted pods stop, and others start elsewhere.

use std::collections::{BTreeMap, BTreeSet};

use axum::body::Bytes;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::objects::{self, MAY_BE_DOWN, Pod};

const MOST_PODS: usize = 110;

#[derive(Default)]
pub struct Cluster {
    version: u64,
    nodes: Vec<Value>,
    pods: BTreeMap<usize, Pod>,
    pods_made: usize,
    pods_on: Vec<BTreeSet<usize>>,
    /// How many of each app's pods are not ready.
    down: Vec<usize>,
    /// The nodes, the scheduler's favourite first.
    ranking: BTreeSet<Rank>,
    watchers: Vec<(String, UnboundedSender<Bytes>)>,
    cordoned: usize,
    pub most_cordoned: usize,
}

/// Cordoned or full, tainted, how many pods, and which node.
type Rank = (bool, bool, usize, usize);

pub enum Eviction {
    /// With the number of the pod that takes its place.
    Granted(usize),
    Refused,
    Gone,
}

impl Cluster {
    pub fn new(size: usize) -> Self {
        let mut cluster = Self {
            nodes: (0..size).map(objects::node).collect(),
            pods_on: vec![BTreeSet::new(); size],
            down: vec![0; size],
            ..Self::default()
        };
        (0..size).for_each(|node| cluster.announce_node(node));
        for pod in objects::first_pods(size) {
            cluster.make(pod);
        }
        cluster.ranking = (0..size).map(|node| cluster.rank(node)).collect();
        cluster
    }

    /// Up to `limit` objects from the number `from` on, each with its number.
    pub fn list(&self, plural: &str, from: usize, limit: usize) -> Vec<(usize, String)> {
        let numbered = |object: &dyn Fn(usize) -> Value| {
            (from..self.nodes.len()).take(limit).map(|at| (at, object(at).to_string())).collect()
        };
        match plural {
            "nodes" => numbered(&|node| self.nodes[node].clone()),
            "deployments" => numbered(&objects::deployment),
            "replicasets" => numbered(&objects::replica_set),
            "poddisruptionbudgets" => numbered(&|app| self.budget(app)),
            "pods" => self
                .pods
                .range(from..)
                .take(limit)
                .map(|(at, pod)| (*at, pod.json(*at, "1")))
                .collect(),
            _ => Vec::new(),
        }
    }

    pub fn list_pods_on(&self, node: usize) -> Vec<(usize, String)> {
        self.pods_on[node].iter().map(|at| (*at, self.pods[at].json(*at, "1"))).collect()
    }

    /// From now on. Nothing changes while the coordinator lists.
    pub fn watch(&mut self, plural: &str) -> UnboundedReceiver<Bytes> {
        let (watcher, events) = mpsc::unbounded_channel();
        self.watchers.push((plural.to_owned(), watcher));
        events
    }

    /// `None` if the patch is for another version.
    pub fn patch_node(&mut self, node: usize, patch: Value) -> Option<String> {
        let version = |object: &Value| object["metadata"]["resourceVersion"].clone();
        if version(&patch) != version(&self.nodes[node]) {
            return None;
        }
        self.reranking(node, |cluster| {
            cluster.cordoned -= usize::from(cluster.is_cordoned(node));
            merge(&mut cluster.nodes[node], patch);
            cluster.cordoned += usize::from(cluster.is_cordoned(node));
        });
        self.most_cordoned = self.most_cordoned.max(self.cordoned);
        self.announce_node(node);
        Some(self.nodes[node].to_string())
    }

    pub fn evict(&mut self, number: usize) -> Eviction {
        let Some(pod) = self.pods.get_mut(&number).filter(|pod| pod.due_to_end.is_none()) else {
            return Eviction::Gone;
        };
        let app = pod.app;
        if self.down[app] >= MAY_BE_DOWN {
            return Eviction::Refused;
        }
        pod.due_to_end = Some(Timestamp::now());
        self.down[app] += usize::from(pod.ready);
        self.announce_budget(app);
        self.announce_pod("MODIFIED", number);
        let node = self.ranking.first().map_or(0, |rank| rank.3);
        let pod = Pod { app, node, ready: false, due_to_end: None };
        Eviction::Granted(self.reranking(node, |cluster| cluster.make(pod)))
    }

    pub fn stop(&mut self, number: usize) {
        self.announce_pod("DELETED", number);
        if let Some(Pod { node, .. }) = self.pods.remove(&number) {
            self.reranking(node, |cluster| cluster.pods_on[node].remove(&number));
        }
    }

    pub fn start(&mut self, number: usize) {
        if let Some(pod) = self.pods.get_mut(&number).filter(|pod| pod.due_to_end.is_none()) {
            pod.ready = true;
            let app = pod.app;
            self.down[app] -= 1;
            self.announce_pod("MODIFIED", number);
            self.announce_budget(app);
        }
    }

    fn make(&mut self, pod: Pod) -> usize {
        let number = self.pods_made;
        self.pods_made += 1;
        self.pods.insert(number, pod);
        self.pods_on[pod.node].insert(number);
        self.announce_pod("ADDED", number);
        number
    }

    fn is_cordoned(&self, node: usize) -> bool {
        self.nodes[node]["spec"]["unschedulable"] == true
    }

    fn rank(&self, node: usize) -> Rank {
        let (pods, is_tainted) =
            (self.pods_on[node].len(), self.nodes[node]["spec"]["taints"][0].is_object());
        (self.is_cordoned(node) || pods >= MOST_PODS, is_tainted, pods, node)
    }

    fn reranking<T>(&mut self, node: usize, change: impl FnOnce(&mut Self) -> T) -> T {
        self.ranking.remove(&self.rank(node));
        let result = change(self);
        self.ranking.insert(self.rank(node));
        result
    }

    fn budget(&self, app: usize) -> Value {
        let mut budget = objects::budget(app, self.down[app]);
        budget["metadata"]["resourceVersion"] = json!(self.version.to_string());
        budget
    }

    fn announce_node(&mut self, node: usize) {
        self.nodes[node]["metadata"]["resourceVersion"] = json!(self.version.to_string());
        self.announce("nodes", "MODIFIED", |it| it.nodes[node].to_string());
    }

    fn announce_budget(&mut self, app: usize) {
        self.announce("poddisruptionbudgets", "MODIFIED", |it| it.budget(app).to_string());
    }

    fn announce_pod(&mut self, event: &str, number: usize) {
        self.announce("pods", event, |it| it.pods[&number].json(number, &it.version.to_string()));
    }

    fn announce(&mut self, plural: &str, event: &str, object: impl Fn(&Self) -> String) {
        for (_, watcher) in self.watchers.iter().filter(|(watched, _)| watched == plural) {
            let _ = watcher
                .send(format!("{{\"type\":\"{event}\",\"object\":{}}}\n", object(self)).into());
        }
        self.watchers.retain(|(_, watcher)| !watcher.is_closed());
        self.version += 1;
    }
}

fn merge(object: &mut Value, patch: Value) {
    let Value::Object(fields) = patch else { return *object = patch };
    for (key, value) in fields {
        match (value, object.as_object_mut()) {
            (Value::Null, Some(fields)) => drop(fields.remove(&key)),
            (value, _) => merge(&mut object[&key], value),
        }
    }
}
