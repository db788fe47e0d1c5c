//! The report as a page: a row for each node, and a bar for each phase.

use std::collections::BTreeMap;

use jiff::Timestamp;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use noderoll_engine::HumanDuration;
use noderoll_proto::printable;
use noderoll_proto::v1::{HostStatus, NodeReport, Report, RolloutStatus};

use super::hosts::COLUMNS;
use super::{facts, summary, time_in, time_taken, timestamp, waits};
use crate::wire::PhaseKind;

/// No rollout can have these names.
pub const HOSTS_NAME: &str = "_hosts";
pub const SCRIPT_NAME: &str = "_live.js";
pub const SCRIPT: &str = include_str!("live.js");
const STYLE: &str = include_str!("page.css");
/// With more nodes than this, the rows are thin.
const ROOMY: usize = 30;
const MOST_TICKS: u64 = 8;
/// These are in seconds.
const TICK_STEPS: [u64; 14] = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A saved page has no script, and fetches nothing.
    Saved,
    Live,
}

/// The time axis, from the start of the run to its end.
struct Axis {
    start: Timestamp,
    seconds: f64,
}

impl Axis {
    fn percent(&self, at: &str) -> f64 {
        (self.start.duration_until(timestamp(at)).as_secs_f64() / self.seconds * 100.0)
            .clamp(0.0, 100.0)
    }

    fn ticks(&self) -> impl Iterator<Item = (HumanDuration, f64)> {
        let whole = self.seconds as u64;
        let step = TICK_STEPS
            .into_iter()
            .find(|step| whole / step < MOST_TICKS)
            .unwrap_or(whole / MOST_TICKS / 86400 * 86400 + 86400);
        (0..=whole / step).map(move |tick| {
            (HumanDuration::seconds(tick * step), (tick * step) as f64 / self.seconds * 100.0)
        })
    }
}

pub fn page(report: &Report, kind: Kind) -> String {
    let start = timestamp(&report.applied_at);
    let axis = Axis {
        start,
        seconds: start.duration_until(timestamp(&report.until)).as_secs_f64().max(1.0),
    };
    let mut phases: Vec<&str> = Vec::new();
    for phase_span in report.nodes.iter().flat_map(|node| &node.phases) {
        if !phases.contains(&&*phase_span.phase) {
            phases.push(&phase_span.phase);
        }
    }
    let is_left_out = |node: &&NodeReport| PhaseKind::of(&node.phase) == PhaseKind::LeftOut;
    let body = html! {
        h1 { (report.name) " " small { "run " (report.run) } " " span class={ "state " (report.state) } { (report.state) } }
        p.summary { (summary(report)) }
        @for node in report.nodes.iter().filter(is_left_out) {
            p.trouble { b { (node.node) " " (node.phase) } ": " (printable(&node.detail)) }
        }
        ul.legend { @for phase in phases { li { i class=(phase) {} (phase) } } }
        div.timeline.dense[report.nodes.len() > ROOMY] {
            div.row.axis {
                span {}
                span.track { @for (span, left) in axis.ticks() { span style=(format!("left:{left:.2}%")) { (span) } } }
            }
            @for (place, node) in report.nodes.iter().enumerate() { (row(place, node, &axis)) }
        }
        @if !report.deeds.is_empty() {
            h2 { "Who did what" }
            (table(["Time", "By", "Node", "What"], report.deeds.iter().map(|it| [&it.at, &it.actor, &it.node, &it.message])))
        }
    };
    document(&format!("{}: {}", report.name, report.state), &body, kind)
}

fn row(place: usize, node: &NodeReport, axis: &Axis) -> Markup {
    html! {
        details id={ "node-" (place) } {
            summary.row {
                span.name title=(node.node) { (node.node) }
                span.track {
                    @for phase_span in &node.phases {
                        @let left = axis.percent(&phase_span.started_at);
                        @let right = axis.percent(&phase_span.ended_at);
                        i class=(phase_span.phase) style=(format!("left:{left:.3}%;width:{:.3}%", right - left))
                            title={ (phase_span.phase) ", " (time_in(phase_span)) @for wait in &phase_span.waited_for { "\n" (wait) } } {}
                    }
                }
                span.time { (time_taken(node)) }
                span class={ "verdict " (node.phase) } title=(node.detail) { (node.phase) }
            }
            div.more {
                @if !node.detail.is_empty() { p { (printable(&node.detail)) } }
                (table(["Phase", "Time", "Waited for"], waits(node)))
                table {
                    tr { th { "Fact" } th { "Before" } th { "After" } }
                    @for [name, before, after] in facts(node) {
                        tr { td { (name) } td { (before) } td.changed[before != after] { (after) } }
                    }
                }
                @if !node.output.is_empty() { pre { (printable(&node.output.replace("\r\n", "\n"))) } }
            }
        }
    }
}

/// Lists the newest run of each rollout, the newest first.
pub fn index(runs: &[RolloutStatus]) -> String {
    let newest: BTreeMap<_, _> = runs.iter().map(|run| (&run.name, run)).collect();
    let mut runs: Vec<_> = newest.into_values().collect();
    runs.sort_by(|one, other| other.applied_at.cmp(&one.applied_at));
    let body = html! {
        h1 { "Rollouts" }
        @if runs.is_empty() { p { "There are none yet. Start one with " code { "noderoll apply -f FILE" } "." } }
        @else {
            table {
                tr { th { "Name" } th { "State" } th { "Cluster" } th { "Nodes" } th { "Applied" } }
                @for run in runs {
                    tr {
                        td { @if run.run == 0 { (run.name) } @else { a href=(link(&run.name)) { (run.name) } } }
                        td { span class={ "state " (run.state) } { (run.state) } }
                        td { (run.cluster) } td { (run.nodes.len()) } td { (run.applied_at) }
                    }
                }
            }
        }
    };
    document("Rollouts", &body, Kind::Live)
}

/// The table of `get hosts -o wide`. The page's script sorts it.
pub fn hosts(all: &[HostStatus], now: Timestamp) -> String {
    let count = |test: fn(&HostStatus) -> bool| all.iter().filter(|host| test(host)).count();
    // The first column is the Node's name, for which a host without a Node has its hostname.
    let (details, columns): (Vec<_>, Vec<_>) = COLUMNS[1..].iter().partition(|it| it.is_detail());
    let tooltip = |host| {
        let lines = details.iter().map(|it| format!("{}: {}", it.title, (it.cell)(host, now).text));
        printable(&lines.collect::<Vec<_>>().join("\n"))
    };
    let body = html! {
        h1 { "Hosts" }
        @if all.is_empty() { p { "There are none yet. Add them with " code { "noderoll install" } "." } }
        @else {
            p.summary {
                (all.len()) " in all. Without a connected agent: " (count(|host| !host.connected))
                ". Reboot required: " (count(|host| host.reboot_required)) "."
            }
            table.sortable {
                thead { tr { th { button { "Name" } } @for column in &columns { th { button { (column.title) } } } } }
                tbody {
                    @for host in all {
                        tr {
                            td title=(tooltip(host)) { (printable(host.node.as_ref().unwrap_or(&host.hostname))) }
                            @for cell in columns.iter().map(|column| (column.cell)(host, now)) {
                                td.attention[cell.needs_attention] data-order=[cell.order] { (printable(&cell.text)) }
                            }
                        }
                    }
                }
            }
        }
    };
    document("Hosts", &body, Kind::Live)
}

/// Returns the relative path of a rollout's page. The name of a host's request can contain a slash.
pub fn link(name: &str) -> String {
    name.replace('/', "%2F")
}

fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [impl AsRef<str>; N]>,
) -> Markup {
    html! {
        table {
            tr { @for title in header { th { (title) } } }
            @for row in rows { tr { @for cell in &row { td { (printable(cell.as_ref())) } } } }
        }
    }
}

fn document(title: &str, body: &Markup, kind: Kind) -> String {
    let live = if kind == Kind::Live { "; script-src 'self'; connect-src 'self'" } else { "" };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content={ "default-src 'none'; style-src 'unsafe-inline'" (live) };
                title { (title) }
                style { (PreEscaped(STYLE)) }
                @if kind == Kind::Live { script src=(SCRIPT_NAME) defer {} }
            }
            body {
                @if kind == Kind::Live {
                    nav { a href="./" { "Rollouts" } a href=(HOSTS_NAME) { "Hosts" } }
                    p #stale .trouble hidden {}
                }
                main { (body) }
            }
        }
    };
    page.into_string()
}
