//! A stand-in for the API server, over plain HTTP: as much of it as an `InPlace` rollout of workers calls.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use futures::StreamExt;
use http::{Method, StatusCode, Uri};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::time::sleep;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::cluster::{Cluster, Eviction};

const WRITE_TAKES: Duration = Duration::from_millis(20);
/// For an evicted pod to stop, and for its replacement to be ready.
const POD_TAKES: Duration = Duration::from_secs(3);
const EVENTS_AT_ONCE: usize = 64;

pub struct Server {
    address: SocketAddr,
    cluster: Arc<Mutex<Cluster>>,
    _runtime: Runtime,
}

impl Server {
    pub fn start(nodes: usize) -> Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let (listener, cluster) = (
            runtime.block_on(TcpListener::bind("127.0.0.1:0"))?,
            Arc::new(Mutex::new(Cluster::new(nodes))),
        );
        let address = listener.local_addr()?;
        let router = axum::Router::new().fallback(serve).with_state(Arc::clone(&cluster));
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        runtime.spawn(axum::serve(listener, router).into_future());
        Ok(Self { address, cluster, _runtime: runtime })
    }

    pub fn kubeconfig(&self) -> String {
        json!({"current-context": "it", "contexts": [{"name": "it", "context": {"cluster": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": format!("http://{}", self.address)}}]})
        .to_string()
    }

    pub fn most_cordoned(&self) -> usize {
        self.cluster.lock().most_cordoned
    }
}

async fn serve(
    State(cluster): State<Arc<Mutex<Cluster>>>,
    method: Method,
    uri: Uri,
    body: Bytes,
) -> Response {
    if method != Method::GET && !uri.path().ends_with("events") {
        sleep(WRITE_TAKES).await;
    }
    answer(&cluster, &method, &uri, body)
        .unwrap_or_else(|cause| status(StatusCode::BAD_REQUEST, &format!("{cause:#}")))
}

fn answer(
    cluster: &Arc<Mutex<Cluster>>,
    method: &Method,
    uri: &Uri,
    body: Bytes,
) -> Result<Response> {
    let parameter = |name: &str| {
        let mut pairs = uri.query().into_iter().flat_map(|query| query.split('&'));
        pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    };
    let path: Vec<_> = uri.path().split('/').collect();
    Ok(match (method.as_str(), &path[..]) {
        ("GET", [.., plural]) if parameter("watch").is_some() => {
            let events = UnboundedReceiverStream::new(cluster.lock().watch(plural));
            let chunks =
                events.ready_chunks(EVENTS_AT_ONCE).map(|it| Ok::<_, Infallible>(it.concat()));
            Body::from_stream(chunks).into_response()
        }
        ("GET", [.., "namespaces", "kube-system"]) => {
            json!({"metadata": {"uid": "the-model"}}).to_string().into_response()
        }
        // A kubelet has always just renewed its Lease.
        ("GET", [.., "kube-node-lease", "leases", name]) => lease(name).into_response(),
        ("GET", [.., "kube-node-lease", "leases"]) => {
            let name = parameter("fieldSelector").and_then(|it| it.rsplit("%3D").next());
            list(vec![(0, lease(name.context("it names no Lease")?))], usize::MAX)
        }
        ("GET", ["", "api", "v1", plural] | ["", "apis", _, _, plural]) => {
            let limit = parameter("limit").map_or(Ok(usize::MAX), str::parse)?;
            let objects = match parameter("fieldSelector") {
                Some(node) => cluster.lock().list_pods_on(number_in(node)?),
                None => cluster.lock().list(
                    plural,
                    parameter("continue").map_or(Ok(0), str::parse)?,
                    limit,
                ),
            };
            list(objects, limit)
        }
        ("PATCH", [.., "nodes", name]) => {
            let patched = cluster
                .lock()
                .patch_node(number_in(name)?, serde_json::from_slice::<Value>(&body)?);
            patched.map_or_else(
                || status(StatusCode::CONFLICT, "it has changed"),
                String::into_response,
            )
        }
        ("POST", [.., "pods", name, "eviction"]) => evict(cluster, number_in(name)?),
        ("POST", [.., "leases" | "events"]) => body.into_response(),
        _ => status(StatusCode::NOT_FOUND, "not found"),
    })
}

fn evict(cluster: &Arc<Mutex<Cluster>>, pod: usize) -> Response {
    let successor = match cluster.lock().evict(pod) {
        Eviction::Granted(successor) => successor,
        Eviction::Gone => return status(StatusCode::NOT_FOUND, "not found"),
        Eviction::Refused => {
            return status(StatusCode::TOO_MANY_REQUESTS, "it would violate a disruption budget");
        }
    };
    let cluster = Arc::clone(cluster);
    tokio::spawn(async move {
        sleep(POD_TAKES).await;
        let mut cluster = cluster.lock();
        cluster.stop(pod);
        cluster.start(successor);
    });
    status(StatusCode::CREATED, "")
}

fn number_in(name: &str) -> Result<usize> {
    Ok(name.rsplit('-').next().unwrap_or_default().parse()?)
}

fn lease(name: &str) -> String {
    let now = format!("{:.6}", Timestamp::now());
    json!({"metadata": {"name": name, "resourceVersion": "1"}, "spec": {"renewTime": now}})
        .to_string()
}

fn list(objects: Vec<(usize, String)>, limit: usize) -> Response {
    let next =
        objects.last().filter(|_| objects.len() == limit).map(|(at, _)| (at + 1).to_string());
    let items: Vec<_> = objects.into_iter().map(|(_, object)| object).collect();
    let metadata = json!({"resourceVersion": "1", "continue": next});
    format!(r#"{{"metadata":{metadata},"items":[{}]}}"#, items.join(",")).into_response()
}

fn status(code: StatusCode, message: &str) -> Response {
    let word = if code.is_success() { "Success" } else { "Failure" };
    let reason = code.canonical_reason().unwrap_or_default().replace(' ', "");
    let body = json!({"kind": "Status", "status": word, "code": code.as_u16(), "reason": reason, "message": message});
    (code, body.to_string()).into_response()
}
