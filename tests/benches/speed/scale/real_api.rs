//! Putting a large cluster's objects into a real API server.

use std::path::Path;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use http::Request;
use kube::Client;
use noderoll_tests::Cluster;
use serde_json::{Value, json};

use super::objects::{self, APPS_PER_NAMESPACE};
use crate::eager;

const AT_ONCE: usize = 16;

/// They would find every node silent, and delete its pods.
pub fn stop_controllers(cluster: &Cluster) -> Result<()> {
    let script = "rm /etc/kubernetes/manifests/kube-{controller-manager,scheduler}.yaml
        while pgrep kube-controller >/dev/null; do sleep 0.2; done";
    cluster.server().sh(script).map(drop)
}

pub fn populate(kubeconfig: &Path, nodes: usize) -> Result<()> {
    let namespaces = || (0..nodes).step_by(APPS_PER_NAMESPACE).map(objects::namespace_of);
    let namespace =
        |name| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
    let account = |namespace| json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": namespace}});
    let of_each = |number| {
        [
            objects::node(number),
            objects::deployment(number),
            objects::replica_set(number),
            objects::budget(number, 0),
        ]
    };
    let pods = objects::first_pods(nodes).enumerate();
    let pods = pods.map(|(number, pod)| serde_json::from_str(&pod.json(number, "")));
    tokio::runtime::Runtime::new()?.block_on(async {
        let client = eager::client(kubeconfig).await?;
        create_all(&client, namespaces().map(namespace).collect()).await?;
        create_all(&client, namespaces().map(account).collect()).await?;
        create_all(&client, (0..nodes).flat_map(of_each).collect()).await?;
        create_all(&client, pods.collect::<Result<_, _>>()?).await
    })
}

async fn create_all(client: &Client, objects: Vec<Value>) -> Result<()> {
    let created = futures::stream::iter(objects).map(|object| create(client, object));
    created.buffer_unordered(AT_ONCE).try_collect().await
}

async fn create(client: &Client, mut object: Value) -> Result<()> {
    object["metadata"]["uid"].take();
    let text = |field: &Value| field.as_str().unwrap_or_default().to_lowercase();
    let (version, kind) = (text(&object["apiVersion"]), text(&object["kind"]));
    let root = if version == "v1" { "api" } else { "apis" };
    let namespace = object["metadata"]["namespace"].as_str().map(|it| format!("/namespaces/{it}"));
    let path = format!("/{root}/{version}{}/{kind}s", namespace.unwrap_or_default());
    let request = Request::post(&path).header("content-type", "application/json");
    client.request_text(request.body(object.to_string().into())?).await?;
    if matches!(kind.as_str(), "pod" | "poddisruptionbudget") {
        let request =
            Request::patch(format!("{path}/{}/status", text(&object["metadata"]["name"])))
                .header("content-type", "application/merge-patch+json");
        client
            .request_text(request.body(json!({"status": object["status"]}).to_string().into())?)
            .await?;
    }
    Ok(())
}
