//! A run's report, as Markdown or as a page. Whatever a host, a hook or a person wrote stays text
//! in both.

pub mod hosts;
pub mod html;
pub mod markdown;

use std::collections::BTreeSet;

use jiff::Timestamp;
use noderoll_engine::HumanDuration;
use noderoll_proto::v1::{NodeReport, PhaseSpan, Report};

use crate::wire::PhaseKind;

fn timestamp(text: &str) -> Timestamp {
    text.parse().unwrap_or_default()
}

fn lasted(from: &str, to: &str) -> String {
    match timestamp(from).duration_until(timestamp(to)).as_secs_f64().max(0.0) {
        seconds if seconds < 10.0 => format!("{seconds:.1}s"),
        seconds => HumanDuration::seconds(seconds.round() as u64).to_string(),
    }
}

fn time_in(span: &PhaseSpan) -> String {
    lasted(&span.started_at, &span.ended_at)
}

fn time_taken(node: &NodeReport) -> String {
    let ends = node.phases.first().zip(node.phases.last());
    ends.map(|(first, last)| lasted(&first.started_at, &last.ended_at)).unwrap_or_default()
}

fn summary(report: &Report) -> String {
    let Report { method, cluster, applied_at, applied_by, until, nodes, .. } = report;
    let done = nodes.iter().filter(|node| PhaseKind::of(&node.phase) == PhaseKind::Done).count();
    format!(
        "{done} of {} nodes done in {}. {method} in cluster {cluster}, applied by {applied_by} at {applied_at}.",
        nodes.len(),
        lasted(applied_at, until)
    )
}

/// Returns each fact's name, with its value before and after.
fn facts(node: &NodeReport) -> impl Iterator<Item = [&str; 3]> {
    let names: BTreeSet<_> = node.before.keys().chain(node.after.keys()).collect();
    names.into_iter().map(|name| {
        let [before, after] =
            [&node.before, &node.after].map(|facts| facts.get(name).map_or("", String::as_str));
        [name, before, after]
    })
}

/// Returns each phase with its time and what it waited for, beginning with the time in the queue.
fn waits(node: &NodeReport) -> impl Iterator<Item = [String; 3]> {
    let mut rows = Vec::new();
    if !node.queued_for.is_empty() {
        rows.push(["Queued".into(), String::new(), node.queued_for.join("; ")]);
    }
    let phases =
        node.phases.iter().map(|it| [it.phase.clone(), time_in(it), it.waited_for.join("; ")]);
    rows.into_iter().chain(phases)
}
