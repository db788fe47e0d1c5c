//! Prometheus metrics. They are worked out at each scrape, so none outlives what it describes.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use noderoll_engine::{repair, requests};
use noderoll_proto::Exit;
use prometheus::{IntCounter, IntGaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder};

use crate::service::Coordinator;
use crate::status;

/// This is empty on a standby.
pub type Leader = Arc<OnceLock<Arc<Coordinator>>>;

pub fn router(leader: Leader) -> Router {
    Router::new().route("/metrics", get(scrape)).with_state(leader)
}

async fn scrape(State(leader): State<Leader>) -> Result<impl IntoResponse, (StatusCode, String)> {
    let text = render(leader.get()).await;
    let text = text.map_err(|cause| (StatusCode::INTERNAL_SERVER_ERROR, format!("{cause:#}")))?;
    Ok(([(header::CONTENT_TYPE, TEXT_FORMAT)], text))
}

async fn render(leader: Option<&Arc<Coordinator>>) -> Result<String> {
    let registry = Registry::new();
    let gauge = |name: &str, labels: &[&str], help: &str| {
        let gauge = IntGaugeVec::new(Opts::new(format!("noderoll_{name}"), help), labels)?;
        registry.register(Box::new(gauge.clone()))?;
        anyhow::Ok(move |values: &[&str], value: i64| gauge.with_label_values(values).add(value))
    };
    let encode = || Ok(TextEncoder::new().encode_to_string(&registry.gather())?);

    let leads = gauge("leader", &[], "1 on the coordinator that leads, and 0 on a standby")?;
    leads(&[], leader.is_some().into());
    let Some(coordinator) = leader else { return encode() };

    let epoch = gauge("leader_epoch", &[], "Goes up whenever a coordinator takes the lead")?;
    epoch(&[], coordinator.store.epoch.cast_signed());
    let failures =
        IntCounter::new("noderoll_webhook_failures_total", "Posts to the webhook that failed")?;
    failures.inc_by(coordinator.reconciler.notifier.webhook_failures());
    registry.register(Box::new(failures))?;

    let help = "Whether a host's agent is connected";
    let connected = gauge("agent_connected", &["host", "hostname"], help)?;
    let help = "1 for what a host's fence agent last said";
    let power = gauge("host_power", &["cluster", "node", "state"], help)?;
    for host in coordinator.hosts().await {
        if !host.id.is_empty() {
            connected(&[&host.id, &host.hostname], host.connected.into());
        }
        if let Some(read) = &host.power {
            power(&[host.cluster(), &read.node, &read.state], 1);
        }
    }

    let help = "Whether the cluster is reachable, and belongs to this installation";
    let up = gauge("cluster_up", &["cluster"], help)?;
    let help = "Nodes that count against the cluster's budget";
    let unavailable = gauge("cluster_unavailable_nodes", &["cluster"], help)?;
    for cluster in coordinator.clusters().await {
        up(&[&cluster.name], cluster.trouble.is_none().into());
        unavailable(&[&cluster.name], cluster.unavailable.len().try_into()?);
    }

    let help = "0 while the store refuses writes, and so nothing new starts";
    let writable = gauge("store_writable", &[], help)?;
    let help = "1 for the state of a rollout's newest run";
    let state = gauge("rollout_state", &["rollout", "cluster", "state"], help)?;
    let help = "Whether the rollout is waiting for a person";
    let waiting = gauge("rollout_needs_a_person", &["rollout"], help)?;
    let nodes = gauge("rollout_nodes", &["rollout", "phase"], "A rollout's nodes in each phase")?;
    let help = "When a node that is in progress entered its phase";
    let since = gauge("node_phase_start_time_seconds", &["rollout", "node", "phase"], help)?;

    let help = "When a schedule next starts a run, unless it is paused";
    let next_start = gauge("schedule_next_start_time_seconds", &["rollout"], help)?;
    let paused =
        gauge("schedule_paused", &["rollout"], "Whether a person has paused the schedule")?;
    let help = "Whether the last start was refused or missed, or the last run keeps the next from starting";
    let blocked = gauge("schedule_blocked", &["rollout"], help)?;
    let help = "Since when a host's own request has been refused";
    let refused = gauge("request_refused_time_seconds", &["host", "node", "change"], help)?;
    let help = "Whether repair is on and may not act, as when too many nodes are down";
    let stopped = gauge("repair_stopped", &["cluster"], help)?;
    let help = "A node's repairs in a row, the last of them within a day";
    let repairs = gauge("node_repairs", &["cluster", "node"], help)?;

    let cache = coordinator.state.lock().await;
    cache.infra.observe(|observed| {
        for (name, schedule) in &observed.registry.schedules {
            paused(&[name.as_str()], schedule.paused.into());
            blocked(&[name.as_str()], schedule.trouble(name, &cache.runs).is_some().into());
            if let Some(next) = schedule.next_starts(observed).first().filter(|_| !schedule.paused)
            {
                next_start(&[name.as_str()], next.as_second());
            }
        }
        for it in requests::refused(observed) {
            let node = status::name_of(&it.host, observed);
            refused(&[it.host.as_str(), &node, it.change.as_str()], it.since.as_second());
        }
        for (name, _) in observed.clusters.iter().filter(|(_, view)| view.spec.repair.is_on()) {
            stopped(
                &[name.as_str()],
                repair::stopped(name, &cache.runs, observed).is_some().into(),
            );
        }
    });
    writable(&[], (!cache.unsaved).into());
    let newest: BTreeMap<_, _> = cache.runs.iter().map(|run| &run.meta.name).zip(0..).collect();
    for index in newest.into_values() {
        let run = status::rollout_status(&cache, index);
        state(&[&run.name, &run.cluster, &run.state], 1);
        waiting(&[&run.name], (run.exit == Some(Exit::Waiting as u32)).into());
        run.nodes.iter().for_each(|node| nodes(&[&run.name, &node.phase], 1));
        if let Some(count) = repair::in_a_row(&cache.runs[index], cache.infra.now()) {
            let count = count.try_into()?;
            run.nodes.iter().for_each(|node| repairs(&[&run.cluster, &node.node], count));
        }
        for op in cache.runs[index].active_operations() {
            let start = op.timeline.spans.last().map_or(op.reached_at, |span| span.since);
            since(&[&run.name, op.from.name.as_str(), &status::phase(op)], start.as_second());
        }
    }
    drop(cache);
    encode()
}
