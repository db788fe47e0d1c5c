//! Prometheus metrics. They are worked out at each scrape, so none outlives what it describes.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use jiff::Timestamp;
use noderoll_proto::{Exit, v1};
use prometheus::{IntCounter, IntGaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder};

use crate::control::Control;

/// Empty on a standby.
pub type Leader = Arc<OnceLock<Arc<Control>>>;

pub struct Sample {
    pub epoch: u64,
    pub is_stored: bool,
    pub webhook_failures: u64,
    pub hosts: Vec<v1::HostStatus>,
    pub clusters: Vec<v1::ClusterStatus>,
    /// The newest run of each.
    pub rollouts: Vec<v1::RolloutStatus>,
    pub at_work: Vec<NodeSample>,
}

pub struct NodeSample {
    pub rollout: String,
    pub node: String,
    pub phase: String,
    pub since: Timestamp,
}

pub fn router(leader: Leader) -> Router {
    Router::new().route("/metrics", get(scrape)).with_state(leader)
}

async fn scrape(State(leader): State<Leader>) -> Result<impl IntoResponse, (StatusCode, String)> {
    let sample = match leader.get() {
        Some(control) => Some(control.sample().await),
        None => None,
    };
    let text = render(sample)
        .map_err(|cause| (StatusCode::INTERNAL_SERVER_ERROR, format!("{cause:#}")))?;
    Ok(([(header::CONTENT_TYPE, TEXT_FORMAT)], text))
}

fn render(sample: Option<Sample>) -> Result<String> {
    let registry = Registry::new();
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = IntGaugeVec::new(Opts::new(format!("noderoll_{name}"), help), labels)?;
        registry.register(Box::new(gauge.clone()))?;
        anyhow::Ok(move |values: &[&String], value: i64| gauge.with_label_values(values).add(value))
    };
    gauge("leader", "1 on the coordinator that leads, and 0 on a standby", &[])?(
        &[],
        sample.is_some().into(),
    );
    if let Some(sample) = sample {
        gauge("leader_epoch", "Goes up whenever a coordinator takes the lead", &[])?(
            &[],
            sample.epoch.cast_signed(),
        );
        gauge(
            "store_writable",
            "0 while the store refuses writes, and so nothing new starts",
            &[],
        )?(&[], sample.is_stored.into());
        let failures =
            IntCounter::new("noderoll_webhook_failures_total", "Posts to the webhook that failed")?;
        failures.inc_by(sample.webhook_failures);
        registry.register(Box::new(failures))?;

        let connected = gauge(
            "agent_connected",
            "Whether a host's agent has a stream open",
            &["host", "hostname"],
        )?;
        sample
            .hosts
            .iter()
            .filter(|it| !it.id.is_empty())
            .for_each(|it| connected(&[&it.id, &it.hostname], it.connected.into()));

        let up = gauge(
            "cluster_up",
            "Whether the cluster is in sight, and is this installation's",
            &["cluster"],
        )?;
        let unavailable = gauge(
            "cluster_unavailable_nodes",
            "Nodes that count against the cluster's budget",
            &["cluster"],
        )?;
        for cluster in &sample.clusters {
            up(&[&cluster.name], cluster.trouble.is_none().into());
            unavailable(&[&cluster.name], cluster.unavailable.len().try_into()?);
        }

        let state = gauge(
            "rollout_state",
            "1 for the state of a rollout's newest run",
            &["rollout", "cluster", "state"],
        )?;
        let waiting =
            gauge("rollout_needs_a_person", "Whether only a person can move it on", &["rollout"])?;
        let nodes =
            gauge("rollout_nodes", "A rollout's nodes in each phase", &["rollout", "phase"])?;
        for run in &sample.rollouts {
            state(&[&run.name, &run.cluster, &run.state], 1);
            waiting(&[&run.name], (run.exit == Some(Exit::Waiting as u32)).into());
            run.nodes.iter().for_each(|node| nodes(&[&run.name, &node.phase], 1));
        }

        let since = gauge(
            "node_phase_start_time_seconds",
            "When a node that is under way entered its phase",
            &["rollout", "node", "phase"],
        )?;
        sample
            .at_work
            .iter()
            .for_each(|it| since(&[&it.rollout, &it.node, &it.phase], it.since.as_second()));
    }
    Ok(TextEncoder::new().encode_to_string(&registry.gather())?)
}
