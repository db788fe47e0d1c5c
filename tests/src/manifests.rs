//! Small workloads for tests, all of the lab's busybox.

use anyhow::Result;
use serde_json::{Value, json};

use crate::{Cluster, PATIENCE, wait_until};

/// A pod, or a controller of pods, with the label `app=NAME`. It idles, and stops as soon as it is told to.
#[derive(Clone)]
pub struct Workload {
    kind: &'static str,
    name: String,
    replicas: usize,
    pod: Value,
    metadata: Value,
    /// Objects that come and go with it.
    beside: Vec<Value>,
}

impl Workload {
    pub fn new(kind: &'static str, name: &str) -> Self {
        let container = json!({"name": "main", "image": "lab.test/busybox:1", "command": ["sh", "-c", "trap exit TERM; sleep 2147483647 & wait"]});
        let pod = json!({"containers": [container], "automountServiceAccountToken": false});
        let metadata = json!({"name": name, "labels": {"app": name}});
        Self { kind, name: name.to_owned(), replicas: 1, pod, metadata, beside: Vec::new() }
    }

    pub fn deployment(name: &str) -> Self {
        Self::new("Deployment", name)
    }

    pub fn replicas(self, replicas: usize) -> Self {
        Self { replicas, ..self }
    }

    /// Sets a field of the pod's `spec`.
    pub fn pod(mut self, field: &str, value: Value) -> Self {
        self.pod[field] = value;
        self
    }

    pub fn metadata(mut self, field: &str, value: Value) -> Self {
        self.metadata[field] = value;
        self
    }

    pub fn container(mut self, field: &str, value: Value) -> Self {
        self.pod["containers"][0][field] = value;
        self
    }

    pub fn script(self, script: &str) -> Self {
        self.container("command", json!(["sh", "-c", script]))
    }

    pub fn only_on(self, node: &str) -> Self {
        self.pod("nodeSelector", json!({"kubernetes.io/hostname": node}))
    }

    /// Mounts `source`, such as `{"emptyDir": {}}`, at /volume.
    pub fn volume(self, mut source: Value) -> Self {
        source["name"] = json!("volume");
        self.pod("volumes", json!([source]))
            .container("volumeMounts", json!([{"name": "volume", "mountPath": "/volume"}]))
    }

    /// Adds a PodDisruptionBudget over its pods, such as `{"minAvailable": 1}`.
    pub fn budget(self, name: &str, mut spec: Value) -> Self {
        if spec["selector"].is_null() {
            spec["selector"] = json!({"matchLabels": {"app": self.name}});
        }
        self.with(json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": name}, "spec": spec}))
    }

    /// Gives it a claim on a `local` PersistentVolume of its own name, at `path` on `node`.
    pub fn local_volume(self, node: &str, path: &str) -> Self {
        let (metadata, size) = (json!({"name": self.name}), json!({"storage": "1Mi"}));
        let here = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
        let volume = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": {"capacity": size,
            "accessModes": ["ReadWriteOnce"], "local": {"path": path}, "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
            "claimRef": {"namespace": "default", "name": self.name}}});
        let claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata,
            "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": size}, "volumeName": self.name}});
        let source = json!({"persistentVolumeClaim": {"claimName": self.name}});
        self.with(volume).with(claim).volume(source)
    }

    pub fn with(mut self, object: Value) -> Self {
        self.beside.push(object);
        self
    }

    /// Without the objects beside it.
    pub fn object(&self) -> Value {
        let labels = json!({"app": self.name});
        let template = json!({"metadata": {"labels": labels}, "spec": self.pod});
        let (api, mut spec) = match self.kind {
            "Pod" => ("v1", self.pod.clone()),
            "Job" => ("batch/v1", json!({"template": template})),
            // Its day is so rare that only `start` runs it.
            "CronJob" => (
                "batch/v1",
                json!({"schedule": "0 3 29 2 *", "jobTemplate": {"spec": {"template": template}}}),
            ),
            _ => ("apps/v1", json!({"selector": {"matchLabels": labels}, "template": template})),
        };
        if matches!(self.kind, "Deployment" | "ReplicaSet" | "StatefulSet") {
            spec["replicas"] = json!(self.replicas);
        }
        json!({"apiVersion": api, "kind": self.kind, "metadata": self.metadata, "spec": spec})
    }

    pub fn manifest(&self) -> String {
        json!({"apiVersion": "v1", "kind": "List", "items": ([&self.beside[..], &[self.object()]].concat())}).to_string()
    }

    /// Applies it, and waits until as many pods as it has replicas are ready.
    pub fn start(self, cluster: &Cluster) -> Result<Self> {
        cluster.apply(&self.manifest())?;
        if self.kind == "CronJob" {
            let (job, from) = (format!("{}-1", self.name), format!("--from=cronjob/{}", self.name));
            cluster.kubectl(&["create", "job", &job, &from])?;
        }
        self.wait_ready(cluster)?;
        Ok(self)
    }

    /// Starts it on `node`, from which it is free to move.
    pub fn start_on(self, cluster: &Cluster, node: &str) -> Result<Self> {
        let preference = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
        let others = format!("--selector=kubernetes.io/hostname!={node}");
        let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": preference}]}});
        cluster.kubectl(&["taint", "nodes", &others, "lab/placing:NoSchedule"])?;
        let started = self.pod("affinity", affinity).start(cluster)?;
        cluster.kubectl(&["taint", "nodes", &others, "lab/placing-"])?;
        Ok(started)
    }

    pub fn wait_ready(&self, cluster: &Cluster) -> Result<()> {
        let is_ready = |pod: &&Value| {
            pod["metadata"]["deletionTimestamp"].is_null()
                && pod["status"]["containerStatuses"][0]["ready"] == true
        };
        wait_until(&format!("the pods of {} to be ready", self.name), PATIENCE, || {
            Ok(cluster
                .list(&["pods", "-l", &format!("app={}", self.name)])?
                .iter()
                .filter(is_ready)
                .count()
                >= self.replicas)
        })
    }

    pub fn remove(self, cluster: &Cluster) -> Result<()> {
        cluster.delete(&self.manifest())
    }
}
