//! What `report` and `ui` show of a run.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use noderoll_engine::lifecycle::NodeOperation;
use noderoll_proto::{Exit, v1};

use super::{Coordinator, names};
use crate::status::{rollout_status, time};

impl Coordinator {
    pub async fn report(&self, asked: &v1::RunName) -> Result<v1::Report> {
        let cache = self.state.lock().await;
        let index = names::run(&cache, asked)?.ok_or_else(|| {
            let name = &asked.name;
            Exit::BadInput
                .because(format!("rollout {name} has not run yet; see `noderoll status {name}`"))
        })?;
        let run = cache.runs[index].clone();
        let next = cache.runs.iter().skip(index + 1).find(|it| it.meta.name == run.meta.name);
        let next = next.map(|it| it.meta.applied_at);
        let status = rollout_status(&cache, index);
        drop(cache);

        let mut outputs = BTreeMap::<_, (String, Vec<u8>)>::new();
        for (host, entry) in self.store.log_ends(&run.meta.id()).await? {
            let (step, text) = outputs.entry(host).or_default();
            if *step != entry.step {
                if !text.is_empty() && !text.ends_with(b"\n") {
                    text.push(b'\n');
                }
                text.extend(format!("== {}\n", entry.title).bytes());
                *step = entry.step;
            }
            text.extend(entry.data);
        }
        let last_end = run.operations.iter().filter_map(|op| op.finished_at()).max();
        let last_end = last_end.unwrap_or(run.meta.applied_at);
        let until = if run.has_work() { Timestamp::now() } else { last_end };
        let node = |(op, status): (&NodeOperation, v1::NodeStatus)| v1::NodeReport {
            node: status.node,
            host: status.host,
            phase: status.phase,
            detail: status.detail,
            queued_for: op.timeline.queued_for.clone(),
            phases: phases(op, until),
            before: op.timeline.before.clone(),
            after: op.timeline.after.clone(),
            output: outputs
                .get(&op.host)
                .map(|(_, text)| String::from_utf8_lossy(text).into_owned())
                .unwrap_or_default(),
        };
        let entry = |v1::Event { at, actor, node, message, .. }| v1::AuditEntry {
            at,
            actor,
            node,
            message,
        };
        Ok(v1::Report {
            name: status.name,
            run: status.run,
            state: status.state,
            method: status.method,
            cluster: status.cluster,
            applied_at: time(run.meta.applied_at),
            applied_by: status.applied_by,
            until: precise_time(until),
            nodes: run.operations.iter().zip(status.nodes).map(node).collect(),
            deeds: self.store.audit_of_run(&run.meta, next).await?.into_iter().map(entry).collect(),
        })
    }
}

fn phases(op: &NodeOperation, until: Timestamp) -> Vec<v1::PhaseSpan> {
    let spans = &op.timeline.spans;
    let ends =
        spans.iter().skip(1).map(|next| next.since).chain([op.finished_at().unwrap_or(until)]);
    let phases = spans.iter().zip(ends).map(|(span, end)| v1::PhaseSpan {
        phase: span.phase.to_string(),
        started_at: precise_time(span.since),
        ended_at: precise_time(end),
        waited_for: span.waited_for.clone(),
    });
    phases.collect()
}

/// Keeps milliseconds, since a phase such as the cordon takes less than a second.
fn precise_time(at: Timestamp) -> String {
    format!("{at:.3}")
}
