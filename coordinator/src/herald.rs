//! Telling others: Kubernetes Events, and the webhook. Nothing waits for either, and what does not fit is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use noderoll_engine::NodeName;
use noderoll_proto::printable;
use reqwest::Url;
use serde_json::json;
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::time::sleep;

use crate::cluster::plainly;
use crate::store::{Happening, Store};

const BACKLOG: usize = 1000;
const LONGEST_MESSAGE: usize = 900;
const WEBHOOK_DEADLINE: Duration = Duration::from_secs(10);
/// Before each attempt. Slack takes about one message a second.
const WEBHOOK_PAUSES: [u64; 3] = [0, 2, 10];

pub struct Herald {
    events: Sender<(Client, Event)>,
    webhook: Option<Sender<String>>,
    failures: Arc<AtomicU64>,
}

impl Herald {
    pub fn start(store: &Store, webhook: Option<Url>) -> Result<Self> {
        let ((events, to_record), (messages, to_post)) =
            (mpsc::channel(BACKLOG), mpsc::channel(BACKLOG));
        let herald =
            Self { events, webhook: webhook.as_ref().map(|_| messages), failures: Arc::default() };
        let target = webhook
            .map(|url| {
                reqwest::Client::builder().timeout(WEBHOOK_DEADLINE).build().map(|http| (http, url))
            })
            .transpose()?;
        let (store, failures) = (store.clone(), Arc::clone(&herald.failures));
        let posting = async move {
            if let Some((http, url)) = target {
                post_all(to_post, &http, &url, &failures).await;
            }
        };
        tokio::spawn(async move {
            store.while_leading(futures::future::join(record_all(to_record), posting)).await
        });
        Ok(herald)
    }

    pub fn announce(&self, text: String) {
        if self.webhook.as_ref().is_some_and(|webhook| webhook.try_send(text).is_err()) {
            self.failures.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn webhook_failures(&self) -> u64 {
        self.failures.load(Ordering::Relaxed)
    }

    pub fn note_on_node(
        &self,
        client: Client,
        node: &NodeName,
        news: &Happening,
        is_trouble: bool,
    ) {
        let (now, name) = (Some(Time(Timestamp::now())), Some(node.to_string()));
        let event = Event {
            metadata: ObjectMeta {
                name: Some(format!("{node:.200}.{:x}", Timestamp::now().as_nanosecond())),
                ..Default::default()
            },
            // As the kubelet has it, so that `kubectl describe` shows those from before a rejoin too.
            involved_object: ObjectReference {
                kind: Some("Node".into()),
                uid: name.clone(),
                name,
                ..Default::default()
            },
            reason: news.message.split(':').next().map(|phase| format!("Noderoll{phase}")),
            message: Some(format!(
                "{:.LONGEST_MESSAGE$}",
                printable(&format!("Rollout {}: {}", news.rollout, news.message))
            )),
            type_: Some(if is_trouble { "Warning" } else { "Normal" }.into()),
            source: Some(EventSource { component: Some("noderoll".into()), host: None }),
            first_timestamp: now.clone(),
            last_timestamp: now,
            count: Some(1),
            ..Default::default()
        };
        let _ = self.events.try_send((client, event));
    }
}

async fn record_all(mut events: Receiver<(Client, Event)>) {
    while let Some((client, event)) = events.recv().await {
        if let Err(cause) =
            Api::namespaced(client, "default").create(&PostParams::default(), &event).await
        {
            tracing::warn!("cannot record an Event on a Node: {}", plainly(&cause));
        }
    }
}

async fn post_all(
    mut messages: Receiver<String>,
    http: &reqwest::Client,
    url: &Url,
    failures: &AtomicU64,
) {
    while let Some(text) = messages.recv().await {
        for pause in WEBHOOK_PAUSES {
            sleep(Duration::from_secs(pause)).await;
            let Err(cause) = post(http, url, &text).await else { break };
            failures.fetch_add(1, Ordering::Relaxed);
            tracing::warn!("the webhook failed: {cause:#}");
        }
    }
}

/// The URL is the secret, and stays out of every error.
async fn post(http: &reqwest::Client, url: &Url, text: &str) -> Result<()> {
    // Slack reads these three as markup, by which a hook's words could call a whole channel.
    let text = format!("{:.LONGEST_MESSAGE$}", printable(text))
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;");
    let sent = http.post(url.clone()).json(&json!({"text": text, "mrkdwn": false})).send().await;
    let status = sent.map_err(|cause| plainly(&cause.without_url()))?.status();
    ensure!(status.is_success(), "it answered {status}");
    Ok(())
}
