//! Carries out the engine's drain: a round of requests after every change to the cluster.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{EvictParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use noderoll_engine::clock::Clock;
use noderoll_engine::drain::{Blocker, Drain, EvictionRefusal, Policy, Request};
use noderoll_engine::kube::{ObjectName, Surge, Topic};
use noderoll_engine::{NodeName, Uid, some_of};
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::convert::{self, SURGED, SURGED_FOR, SURGED_FROM, SURGED_TO};
use super::{Cluster, Concise, is_superseded, node, root_message};

const PAUSE: Duration = Duration::from_millis(500);
const SCALE_ATTEMPTS: u32 = 20;

pub enum DrainEvent<'a> {
    Granted(&'a Request),
    Waiting(&'a [Blocker]),
}

/// Succeeds once a fresh listing shows the node empty. A timeout is a failure.
pub async fn run(
    cluster: &Cluster,
    node: &NodeName,
    policy: &Policy,
    mut on_event: impl FnMut(DrainEvent<'_>),
) -> Result<()> {
    let began = Instant::now();
    let clock = Clock::starting_at(Timestamp::now());
    let deadline = began + policy.timeout.duration();
    // A wall clock that is set back must not put off the next attempt at an eviction.
    let now = || clock.at(began.elapsed());
    let mut drain = Drain::new(node.clone(), policy.clone());
    let changed = Arc::new(Notify::new());
    let mut in_flight = FuturesUnordered::new();
    loop {
        let round = {
            let view = cluster.view();
            let round = view.error().map_or_else(|| Ok(drain.round(&view.snapshot, now())), Err);
            let awaits =
                round.as_ref().map_or(vec![Topic::Node(node.clone())], |it| it.awaits.clone());
            cluster.listeners.add(awaits, &changed);
            round
        };
        let (obstacle, wake_in) = match round {
            Err(trouble) => (Obstacle::Other(format!("the cluster: {trouble}")), None),
            Ok(round) if round.refused => {
                bail!("{node} cannot be drained because of {}", Obstacle::Blockers(round.blockers))
            }
            Ok(round) if round.blockers.is_empty() => {
                match confirm_empty(cluster, node, &drain, now()).await {
                    Ok(()) => return Ok(()),
                    Err(cause) => (Obstacle::Other(format!("{cause:#}")), Some(PAUSE)),
                }
            }
            Ok(round) => {
                in_flight.extend(
                    round.requests.into_iter().map(|request| async move {
                        (send(cluster, &request, false).await, request)
                    }),
                );
                on_event(DrainEvent::Waiting(&round.blockers));
                (
                    Obstacle::Blockers(round.blockers),
                    round.wake_at.map(|at| now().duration_until(at).try_into().unwrap_or_default()),
                )
            }
        };
        let mut pause = pin!(sleep(wake_in.unwrap_or_default()));
        loop {
            tokio::select! {
                () = changed.notified() => break,
                Some((answer, request)) = in_flight.next() => match answer {
                    // The watch will show what it has done.
                    Ok(()) => on_event(DrainEvent::Granted(&request)),
                    Err(refusal) => break drain.refused(&request, refusal, now()),
                },
                () = &mut pause, if wake_in.is_some() => break,
                () = sleep_until(deadline) => bail!("{node} was not drained within {}, because of {obstacle}", policy.timeout),
            }
        }
    }
}

/// Why the last round did not end the drain.
enum Obstacle {
    Blockers(Vec<Blocker>),
    Other(String),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Blockers(blockers) => {
                let with_remedies = blockers.iter().map(|it| format!("{it} ({})", it.remedy));
                f.write_str(&some_of(&with_remedies.collect::<Vec<_>>()))
            }
            Self::Other(cause) => f.write_str(cause),
        }
    }
}

/// The watch may be behind, so the server has the last word.
async fn confirm_empty(
    cluster: &Cluster,
    node: &NodeName,
    drain: &Drain,
    now: Timestamp,
) -> Result<()> {
    let params = ListParams::default().fields(&format!("spec.nodeName={node}"));
    let listed = Api::<Pod>::all(cluster.client()?)
        .list(&params)
        .await
        .concise()
        .context("a failure to list its pods")?;
    let view = cluster.view();
    let mut pods = listed.into_iter().map(convert::pod);
    match pods.find(|pod| drain.waits_for(&view.snapshot, pod, now)) {
        Some(pod) => bail!("pod {}, which has only just arrived", pod.name),
        None => Ok(()),
    }
}

/// A pod that has gone, or been replaced under the same name, counts as removed.
pub async fn send(
    cluster: &Cluster,
    request: &Request,
    dry_run: bool,
) -> Result<(), EvictionRefusal> {
    let _permit = cluster.evictions.acquire().await;
    let client = cluster.client().map_err(|cause| EvictionRefusal::Other(cause.to_string()))?;
    // Thousands may wait for a permit, and need no room for the call until then.
    Box::pin(call(client, request, dry_run)).await
}

async fn call(client: Client, request: &Request, dry_run: bool) -> Result<(), EvictionRefusal> {
    let answer = match request {
        Request::Remove { pod, uid, grace, ask_budget } => {
            let mut options = node::delete_by_uid(uid);
            options.grace_period_seconds =
                grace.and_then(|grace| grace.duration().as_secs().try_into().ok());
            options.dry_run = dry_run;
            let pods = Api::<Pod>::namespaced(client, &pod.namespace);
            let answer = if *ask_budget {
                let params = EvictParams { delete_options: Some(options), ..Default::default() };
                pods.evict(&pod.name, &params).await.map(drop)
            } else {
                pods.delete(&pod.name, &options).await.map(drop)
            };
            answer.or_else(|cause| if pod_is_gone(&cause) { Ok(()) } else { Err(cause) })
        }
        Request::Surge { deployment, uid, replicas, surge } => {
            scale(client, deployment, uid, Some((*replicas, surge))).await
        }
        Request::RestoreReplicas(deployment, uid) => scale(client, deployment, uid, None).await,
    };
    answer.map_err(|cause| match &cause {
        kube::Error::Api(status)
            if status.code == 429 && status.message.contains("disruption budget") =>
        {
            EvictionRefusal::Budget
        }
        _ => EvictionRefusal::Other(root_message(&cause).to_string()),
    })
}

/// The code alone is not enough: a conflict may be over the budget, and a webhook may answer with
/// any code.
fn pod_is_gone(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else { return false };
    is_superseded(error)
        && !status.message.contains("webhook")
        && (status.code == 404 || status.message.contains("UID in"))
}

/// Gives a Deployment that still has so many replicas this surge, or ends the one that it has. A
/// count that someone else has set meanwhile stands.
async fn scale(
    client: Client,
    name: &ObjectName,
    uid: &Uid,
    wanted: Option<(usize, &Surge)>,
) -> kube::Result<()> {
    let mut attempts_left = SCALE_ATTEMPTS;
    loop {
        attempts_left -= 1;
        match scale_once(client.clone(), name, uid, wanted).await {
            // Its controller writes the status several times just after every change.
            Err(kube::Error::Api(status)) if status.code == 409 && attempts_left > 0 => {}
            answer => return answer,
        }
    }
}

async fn scale_once(
    client: Client,
    name: &ObjectName,
    uid: &Uid,
    wanted: Option<(usize, &Surge)>,
) -> kube::Result<()> {
    let deployments = Api::<Deployment>::namespaced(client, &name.namespace);
    let Some(deployment) = deployments
        .get_opt(&name.name)
        .await?
        .filter(|found| found.metadata.uid.as_deref() == Some(uid.as_str()))
    else {
        return Ok(());
    };
    let version = deployment.metadata.resource_version.clone();
    let now = convert::deployment(deployment);
    let is_anothers = |surge: &Surge| now.surged_for().is_some_and(|node| *node != surge.node);
    let (replicas, surge) = match wanted {
        Some((seen, surge)) if seen == now.replicas && !is_anothers(surge) => {
            (surge.to, Some(surge))
        }
        // The drain asks again once it has seen why.
        Some(_) => return Err(kube::Error::Service("someone else has just scaled it".into())),
        None if now.surge.is_some() => (now.own_replicas(), None),
        None => return Ok(()),
    };
    let annotations = json!({
        SURGED_FOR: surge.map(|it| &it.node),
        SURGED_FROM: surge.map(|it| it.from.to_string()),
        SURGED_TO: surge.map(|it| it.to.to_string()),
    });
    let metadata = json!({"resourceVersion": version, "annotations": annotations, "labels": {SURGED: surge.map(|_| "true")}});
    let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"replicas": replicas}}));
    deployments.patch(&name.name, &PatchParams::default(), &patch).await.map(drop)
}

/// Undoes the surges of an unfinished drain. It lists from the server, since the watch may lack the
/// latest one.
pub async fn restore_replicas(client: Client, node: &NodeName) -> Result<()> {
    let listed = Api::<Deployment>::all(client.clone())
        .list(&ListParams::default().labels(SURGED))
        .await
        .concise()
        .context("cannot list the Deployments that are scaled up")?;
    let is_ours = |it: &Deployment| convert::deployment(it.clone()).surged_for() == Some(node);
    for deployment in listed.into_iter().filter(is_ours) {
        let name = convert::name(&deployment.metadata);
        let uid = deployment.uid().unwrap_or_default();
        scale(client.clone(), &name, &uid.into(), None)
            .await
            .concise()
            .with_context(|| format!("cannot scale Deployment {name} back"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use http::{Method, StatusCode, Uri};
    use parking_lot::Mutex;

    use super::*;

    /// The server is a stand-in, since a real one cannot be made to lose a given race.
    #[tokio::test]
    async fn a_deployment_is_put_back_though_its_controller_gets_in_first() {
        noderoll_proto::tls::install_provider();
        let patches = Arc::new(Mutex::new(Vec::new()));
        let seen = Arc::clone(&patches);
        let server = move |method: Method, uri: Uri, body: String| async move {
            let mut seen = seen.lock();
            let metadata = json!({"name": "wiki", "namespace": "tools", "uid": "u", "resourceVersion": seen.len().to_string(), "labels": {SURGED: "true"}, "annotations": {SURGED_FOR: "w1"}});
            let wiki = json!({"metadata": metadata, "spec": {"replicas": 2, "selector": {}, "template": {}}});
            if method == Method::PATCH {
                seen.push(body);
            }
            match (method, uri.path().ends_with("wiki")) {
                (Method::PATCH, _) if seen.len() < 3 => {
                    (StatusCode::CONFLICT, json!({"status": "Failure", "code": 409}).to_string())
                }
                (_, true) => (StatusCode::OK, wiki.to_string()),
                (_, false) => {
                    (StatusCode::OK, json!({"metadata": {}, "items": [wiki]}).to_string())
                }
            }
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(server)).into_future());
        let client = Client::try_from(kube::Config::new(url.parse().unwrap())).unwrap();

        restore_replicas(client.clone(), &"w2".into()).await.unwrap();
        assert!(patches.lock().is_empty());
        restore_replicas(client, &"w1".into()).await.unwrap();
        let last: serde_json::Value = serde_json::from_str(&patches.lock()[2]).unwrap();
        assert_eq!(
            [&last["spec"]["replicas"], &last["metadata"]["resourceVersion"]],
            [&json!(1), &json!("2")]
        );
    }
}
