//! Tables and reports, as text.

use std::collections::{BTreeMap, BTreeSet};

use comfy_table::{Table, presets};
use indicatif::HumanBytes;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use noderoll_engine::advice::noderoll;
use noderoll_engine::text::local_time;
use noderoll_engine::{Advice, HumanDuration, some_of};
use noderoll_proto::{printable, v1};

use crate::wire::PhaseKind;

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    table_of(header.map(str::to_owned), rows)
}

pub fn table_of(
    header: impl IntoIterator<Item = String>,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> String {
    let shown = |cell: String| if cell.is_empty() { "-".into() } else { one_line(&cell) };
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(Vec::from_iter(header));
    table.add_rows(rows.into_iter().map(|row| Vec::from_iter(row.into_iter().map(shown))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

pub fn one_line(text: &str) -> String {
    printable(&text.replace(['\n', '\t'], " "))
}

pub fn plan(applied: &v1::Applied) -> String {
    let mut lines = Vec::new();
    for document in &applied.documents {
        let summary = if document.summary.is_empty() {
            String::new()
        } else {
            format!(": {}", document.summary)
        };
        lines.push(format!("{} {} ({}){summary}", document.kind, document.name, document.action));
        lines.extend(document.diff.iter().map(|line| format!("  {line}")));
        lines.extend(document.schedule.iter().flat_map(schedule).map(|line| format!("  {line}")));
        for (number, wave) in (1..).zip(&document.waves) {
            let limit =
                if wave.limit.is_empty() { String::new() } else { format!(" ({})", wave.limit) };
            lines.push(format!("  wave {number}: {}{limit}", wave.nodes.join(", ")));
        }
        for v1::PlannedStep { step, nodes, summary } in &document.steps {
            lines.push(format!("  {step} on {}: {}", some_of(nodes), one_line(summary)));
        }
        for (state, nodes) in by_power(&document.power) {
            lines.push(format!("  power {state}: {}", nodes.join(", ")));
        }
        for step in &document.quorum {
            lines.push(format!("  etcd, {}: {}", step.when, quorum(step.quorum)));
        }
        for v1::PlannedMachine { name, fate } in &document.machines {
            let fate = match fate.as_str() {
                "Created" => "created",
                "Deleted" => "DELETED, with its disks",
                "Taken" => "taken from the spare hosts",
                "Returned" => "cleaned, and a spare host again",
                other => other,
            };
            lines.push(format!("  machine {name}: {fate}"));
        }
        for v1::LocalVolume { node, name, path, bytes, discarded } in &document.volumes {
            let size = bytes.map_or("size unknown".into(), |bytes| HumanBytes(bytes).to_string());
            let path = if path.is_empty() { "its driver's storage" } else { path };
            lines.push(format!(
                "  volume {name} on {node}: {path}, {size}, {}",
                if *discarded { "DISCARDED" } else { "kept" }
            ));
        }
        lines.extend(document.findings.iter().map(finding));
    }
    if applied.refused {
        lines.push("Refused: nothing was changed.".into());
    }
    lines.join("\n")
}

fn schedule(schedule: &v1::ScheduleStatus) -> Vec<String> {
    let v1::ScheduleStatus { cron, time_zone, paused, next_starts, trouble, next_command } =
        schedule;
    let zone = TimeZone::get(time_zone).unwrap_or(TimeZone::UTC);
    let times = next_starts.iter().filter_map(|time| time.parse::<Timestamp>().ok());
    let starts: Vec<_> = times.map(|time| local_time(time, &zone)).collect();
    let outlook =
        if *paused { "paused".into() } else { format!("next starts: {}", starts.join(", ")) };
    let mut lines = vec![one_line(&format!("Schedule \"{cron}\" in {time_zone}, {outlook}"))];
    lines.extend(trouble.iter().map(|trouble| format!("Needs a person: {}", one_line(trouble))));
    if !next_command.is_empty() {
        lines.push(format!("Next: {next_command}"));
    }
    lines
}

fn by_power(power: &[v1::PowerStatus]) -> BTreeMap<&str, Vec<&str>> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for status in power {
        nodes.entry(status.state.as_str()).or_default().push(status.node.as_str());
    }
    nodes
}

fn quorum(quorum: Option<v1::Quorum>) -> String {
    let v1::Quorum { voters, healthy, failures_tolerated } = quorum.unwrap_or_default();
    let margin =
        failures_tolerated.map_or("NO QUORUM".into(), |count| format!("{count} more may fail"));
    format!("{healthy} of {voters} voters healthy, {margin}")
}

pub fn etcd(status: &v1::EtcdStatus) -> String {
    let datastore = match (status.quorum, &status.trouble) {
        (_, Some(cause)) => format!("its datastore is unknown: {}", one_line(cause)),
        (None, _) => "SQLite or an SQL database, with no quorum to keep".into(),
        (tally, _) => format!("etcd {}, {}", status.id, quorum(tally)),
    };
    let mut parts = vec![format!("Cluster {}: {datastore}", status.cluster)];
    parts.extend(status.alarms.iter().map(|alarm| format!("Alarm: {alarm}")));
    let members = status.members.iter().cloned().map(|it| {
        let size = if it.bytes == 0 { String::new() } else { HumanBytes(it.bytes).to_string() };
        [
            it.name,
            it.id,
            it.hostname.unwrap_or_default(),
            it.role,
            it.version,
            size,
            it.trouble.unwrap_or("healthy".into()),
        ]
    });
    if status.quorum.is_some() {
        parts.push(table(
            ["MEMBER", "ID", "HOSTNAME", "ROLE", "VERSION", "SIZE", "HEALTH"],
            members,
        ));
    }
    let servers = status.api_servers.iter().cloned().map(|it| {
        [
            it.address,
            it.hostname.unwrap_or_default(),
            it.version,
            it.trouble.unwrap_or("ready".into()),
        ]
    });
    parts.push(table(["API SERVER", "HOSTNAME", "VERSION", "HEALTH"], servers));
    parts.join("\n")
}

pub fn finding(finding: &v1::Finding) -> String {
    let v1::Finding { check, severity, object, nodes, message, remedy } = finding;
    let place = if nodes.is_empty() {
        String::new()
    } else {
        format!(", on {}", some_of(nodes).replace(';', ","))
    };
    format!(
        "{severity} {check}: {object}{place}\n  {}\n  {}",
        one_line(message),
        self::remedy(remedy)
    )
}

pub fn remedy(remedy: &str) -> String {
    let Advice { fix, commands } = Advice::of_remedy(remedy);
    advice(&fix, &commands).concat()
}

/// Whatever follows `Next:` or `Or:` is a whole command.
pub fn advice<'a>(fix: &str, commands: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    let mut lines = Vec::new();
    if !fix.is_empty() {
        lines.push(format!("Fix: {}", one_line(fix)));
    }
    for (place, command) in commands.into_iter().filter(|it| !it.is_empty()).enumerate() {
        lines.push(format!("{}: {}", if place == 0 { "Next" } else { "Or" }, one_line(command)));
    }
    lines
}

/// Says for how long a wait has lasted and when it times out, in words that follow the wait's own.
pub fn wait_times(since: Option<&String>, timeout: Option<&String>, now: Timestamp) -> String {
    let Some(lasted) = timestamp(since).map(|since| HumanDuration::between(since, now)) else {
        return String::new();
    };
    match timestamp(timeout).map(|timeout| HumanDuration::between(now, timeout)) {
        Some(left) => format!(" (for {lasted}; times out in {left})"),
        None => format!(" (for {lasted})"),
    }
}

/// A node that is queued has not started, so its time in the queue is left out.
pub fn detail(node: &v1::NodeStatus, now: Timestamp) -> String {
    let since =
        node.waiting_since.as_ref().filter(|_| PhaseKind::of(&node.phase) != PhaseKind::Queued);
    format!("{}{}", node.detail, wait_times(since, node.times_out_at.as_ref(), now))
}

pub fn list(title: &str, items: &[String]) -> Vec<String> {
    let title = items.first().map(|_| format!("{title}:"));
    title.into_iter().chain(items.iter().map(|item| format!("  {}", one_line(item)))).collect()
}

pub fn headline(rollout: &v1::RolloutStatus) -> String {
    let v1::RolloutStatus { name, run, state, rollback, .. } = rollout;
    if *run == 0 {
        return format!("Rollout {name}: {state}, and has not run yet");
    }
    format!(
        "Rollout {name}, run {run}{}: {state}, {} nodes done{}",
        if *rollback { " (a rollback)" } else { "" },
        progress(rollout),
        rollout
            .seconds_left
            .map(|left| format!(", about {} left", roughly(left)))
            .unwrap_or_default()
    )
}

fn roughly(seconds: u64) -> HumanDuration {
    let step = if seconds < 60 { 5 } else { 60 };
    HumanDuration::seconds(seconds.max(1).next_multiple_of(step))
}

pub fn progress(rollout: &v1::RolloutStatus) -> String {
    let done =
        rollout.nodes.iter().filter(|node| PhaseKind::of(&node.phase) == PhaseKind::Done).count();
    format!("{done}/{}", rollout.nodes.len())
}

pub fn status(rollout: &v1::RolloutStatus) -> String {
    let now = Timestamp::now();
    let rows = rollout
        .nodes
        .iter()
        .map(|node| [node.node.clone(), node.phase.clone(), time_taken(node), detail(node, now)]);
    let mut lines = vec![headline(rollout)];
    if rollout.run > 0 {
        lines.push(table(["NODE", "PHASE", "TIME", "DETAIL"], rows));
    }
    lines.extend(footer(rollout));
    for line in rollout.schedule.iter().flat_map(schedule) {
        if !lines.contains(&line) && line != format!("Next: noderoll status {}", rollout.name) {
            lines.push(line);
        }
    }
    lines.join("\n")
}

/// Says what a rollout has left down, and gives each piece of advice once, without `noderoll status` itself.
pub fn footer(rollout: &v1::RolloutStatus) -> Vec<String> {
    let mut lines =
        Vec::from_iter(rollout.aborted_by.iter().map(|by| format!("Aborted by {}", one_line(by))));
    lines.extend(list("Workloads down", &rollout.workloads_down));
    if rollout.state == "Halted" && rollout.workloads_down.is_empty() {
        lines.push("Workloads down: none".into());
    }
    let itself = noderoll(&["status", &rollout.name]);
    let mut given = BTreeSet::new();
    for node in &rollout.nodes {
        // Many nodes may wait for the same thing, each with alternatives of its own.
        if given.insert((&node.next_command, &node.fix)) {
            let commands = [&node.next_command].into_iter().chain(&node.other_commands);
            lines.extend(advice(&node.fix, commands.filter(|command| **command != itself)));
        }
    }
    lines
}

pub fn time_taken(node: &v1::NodeStatus) -> String {
    between(node.started_at.as_ref(), node.ended_at.as_ref())
}

/// Formats the time from `start` to `end`, or to now if there is no end.
pub fn between(start: Option<&String>, end: Option<&String>) -> String {
    timestamp(start)
        .map(|start| {
            HumanDuration::between(start, timestamp(end).unwrap_or_else(Timestamp::now)).to_string()
        })
        .unwrap_or_default()
}

fn timestamp(text: Option<&String>) -> Option<Timestamp> {
    text?.parse().ok()
}
