//! The `podNetwork` gate: a pod on the changed node must fetch a page from a pod on another.

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{DeleteParams, PostParams};
use noderoll_engine::spec::PodNetworkProbe;
use noderoll_engine::{NodeName, StepId};
use noderoll_proto::sha256;
use serde_json::{Value, json};

use crate::kubernetes::{Concise, ignore_superseded, root_message};
use crate::state::Registered;

/// Pods that a dead coordinator leaves behind end by themselves.
const LIFETIME_SECONDS: u32 = 3600;

/// Both pods run until they are removed, and their readiness is the probe's result.
pub(super) struct ProbePods {
    registered: Registered,
    prefix: String,
    /// This is set once there may be pods to delete.
    made: Option<Api<Pod>>,
}

impl ProbePods {
    /// The names come from the step, so that after a restart the same pods are found again.
    pub(super) fn new(registered: &Registered, step: &StepId) -> Self {
        Self {
            registered: registered.clone(),
            prefix: format!("noderoll-probe-{:.10}", sha256(step.as_str().as_bytes())),
            made: None,
        }
    }

    pub(super) async fn probe(&mut self, probe: &PodNetworkProbe, node: &NodeName) -> Result<()> {
        let cluster = self.registered.cluster();
        let pods = self.made.insert(Api::namespaced(cluster.client()?, &probe.namespace)).clone();
        let other = cluster
            .view()
            .snapshot
            .nodes
            .values()
            .filter(|other| other.name != *node && other.is_serving())
            .min_by_key(|other| other.taints.len())
            .map(|other| other.name.clone());
        let other = other.context("no other node is in service")?;
        let serve = "mkdir -p /tmp/www; echo ok >/tmp/www/index.html; httpd -p 8080 -h /tmp/www";
        let server = self.ready(&pods, "server", pod(probe, &other, serve, "127.0.0.1")).await?;
        let address = server
            .status
            .and_then(|status| status.pod_ip)
            .context("the serving pod has no address")?;
        let host = if address.contains(':') { format!("[{address}]") } else { address };
        self.ready(&pods, "client", pod(probe, node, "true", &host)).await.map(drop)
    }

    async fn ready(&self, pods: &Api<Pod>, role: &str, mut wanted: Value) -> Result<Pod> {
        let name = format!("{}-{role}", self.prefix);
        wanted["metadata"]["name"] = json!(name);
        let pod = match pods.get_opt(&name).await.concise()? {
            Some(pod) => pod,
            None => pods
                .create(&PostParams::default(), &serde_json::from_value(wanted)?)
                .await
                .concise()?,
        };
        let status = pod.status.clone().unwrap_or_default();
        if status
            .conditions
            .iter()
            .flatten()
            .any(|condition| condition.type_ == "Ready" && condition.status == "True")
        {
            return Ok(pod);
        }
        let state = status
            .container_statuses
            .into_iter()
            .flatten()
            .next()
            .and_then(|container| container.state)
            .unwrap_or_default();
        let node = pod.spec.and_then(|spec| spec.node_name).unwrap_or_default();
        match (state.running, state.waiting.and_then(|waiting| waiting.reason)) {
            (Some(_), _) => bail!("pod {name} on {node} cannot reach the serving pod"),
            (None, reason) => bail!(
                "pod {name} on {node} is not running: {}",
                reason.or(status.phase).unwrap_or_default()
            ),
        }
    }

    pub(super) async fn remove(&mut self) {
        if let Some(pods) = self.made.take() {
            remove(pods, self.prefix.clone()).await;
        }
    }
}

impl Drop for ProbePods {
    /// Deletes the pods of a gate that was cancelled.
    fn drop(&mut self) {
        if let Some(pods) = self.made.take() {
            tokio::spawn(remove(pods, self.prefix.clone()));
        }
    }
}

async fn remove(pods: Api<Pod>, prefix: String) {
    for name in ["client", "server"].map(|role| format!("{prefix}-{role}")) {
        let deleted = pods.delete(&name, &DeleteParams::default().grace_period(1)).await;
        if let Err(cause) = ignore_superseded(deleted) {
            tracing::warn!("cannot delete the probe pod {name}: {}", root_message(&cause));
        }
    }
}

fn pod(probe: &PodNetworkProbe, node: &NodeName, first: &str, host: &str) -> Value {
    let security = json!({
        "runAsNonRoot": true, "runAsUser": 65534, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
    });
    let container = json!({
        "name": "probe",
        "image": probe.image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", format!("trap exit TERM; {first}; sleep {LIFETIME_SECONDS} & wait")],
        "readinessProbe": {
            "exec": {"command": ["wget", "-q", "-O", "/dev/null", format!("http://{host}:8080/")]},
            "periodSeconds": 1, "timeoutSeconds": 3, "failureThreshold": 1,
        },
        "securityContext": security,
    });
    json!({
        "metadata": {"labels": {noderoll_engine::drain::PROBE_LABEL: "true"}},
        "spec": {
            "nodeName": node, "restartPolicy": "Never", "automountServiceAccountToken": false,
            "tolerations": [{"operator": "Exists"}], "containers": [container],
        },
    })
}
