//! Sends Kubernetes Events and webhook messages. Nothing waits for either, and a full queue drops
//! new ones.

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

use crate::kubernetes::root_message;
use crate::store::{self, Store};
use crate::web;

const BACKLOG: usize = 1000;
const LONGEST_MESSAGE: usize = 900;
/// These are the seconds to wait before each attempt. Slack takes about one message a second.
const WEBHOOK_PAUSES: [u64; 3] = [0, 2, 10];

pub struct Notifier {
    events: Sender<(Client, Event)>,
    webhook: Option<Sender<String>>,
    failures: Arc<AtomicU64>,
}

impl Notifier {
    pub fn start(store: &Store, webhook: Option<Url>) -> Result<Self> {
        let (events, to_record) = mpsc::channel(BACKLOG);
        let (messages, to_post) = mpsc::channel(BACKLOG);
        let mut notifier = Self { events, webhook: None, failures: Arc::default() };
        let mut target = None;
        if let Some(url) = webhook {
            target = Some((web::client().build()?, url));
            notifier.webhook = Some(messages);
        }
        let failures = Arc::clone(&notifier.failures);
        let posting = async move {
            if let Some((http, url)) = target {
                post_all(to_post, &http, &url, &failures).await;
            }
        };
        tokio::spawn(store.while_leading(futures::future::join(record_all(to_record), posting)));
        Ok(notifier)
    }

    pub fn post_to_webhook(&self, text: String) {
        if self.webhook.as_ref().is_some_and(|webhook| webhook.try_send(text).is_err()) {
            self.failures.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn webhook_failures(&self) -> u64 {
        self.failures.load(Ordering::Relaxed)
    }

    pub fn record_on_node(
        &self,
        client: Client,
        node: &NodeName,
        phase: &str,
        change: &store::Event,
        is_warning: bool,
    ) {
        let now = Some(Time(Timestamp::now()));
        let name = Some(node.to_string());
        let event = Event {
            metadata: ObjectMeta {
                name: Some(format!("{node:.200}.{:x}", Timestamp::now().as_nanosecond())),
                ..Default::default()
            },
            // The kubelet also uses the name as the UID, so `kubectl describe` shows Events from
            // before a rejoin.
            involved_object: ObjectReference {
                kind: Some("Node".into()),
                uid: name.clone(),
                name,
                ..Default::default()
            },
            reason: Some(format!("Noderoll{phase}")),
            message: Some(format!(
                "{:.LONGEST_MESSAGE$}",
                printable(&format!("Rollout {}: {}", change.rollout, change.message))
            )),
            type_: Some(if is_warning { "Warning" } else { "Normal" }.into()),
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
            tracing::warn!("cannot record an Event on a Node: {}", root_message(&cause));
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
    // Slack reads these three as markup, with which a hook's output could notify a whole channel.
    let text = format!("{:.LONGEST_MESSAGE$}", printable(text))
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;");
    let sent = http.post(url.clone()).json(&json!({"text": text, "mrkdwn": false})).send().await;
    let status = sent.map_err(|cause| root_message(&cause.without_url()))?.status();
    web::refuse_redirect(status)?;
    ensure!(status.is_success(), "it answered {status}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_redirected_post_has_failed_and_keeps_the_url_secret() -> Result<()> {
        let (site, http) = (web::redirecting_site().await?, web::client().build()?);
        post(&http, &format!("{site}/200/hunter2").parse()?, "news").await?;
        for status in [301, 302, 303, 307, 308] {
            let posted = post(&http, &format!("{site}/{status}/hunter2").parse()?, "news").await;
            let said = format!("{:#}", posted.unwrap_err());
            assert!(said.contains("no redirect") && !said.contains("hunter2"), "{said}");
        }
        Ok(())
    }
}
