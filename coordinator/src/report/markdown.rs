//! The report as Markdown, for a ticket or a terminal.

use noderoll_proto::printable;
use noderoll_proto::v1::Report;

use super::{facts, summary, time_taken, waits};

pub fn text(report: &Report) -> String {
    let nodes = report
        .nodes
        .iter()
        .map(|node| [node.node.clone(), node.phase.clone(), time_taken(node), node.detail.clone()]);
    let deeds = report.deeds.iter().map(|it| [&it.at, &it.actor, &it.node, &it.message]);
    let mut parts = vec![
        format!("# Rollout {}, run {}: {}", plain(&report.name), report.run, plain(&report.state)),
        plain(&summary(report)),
        table(["Node", "Phase", "Time", "Detail"], nodes),
        table(["Time", "By", "Node", "What"], deeds),
    ];
    for node in report.nodes.iter().filter(|node| !node.phases.is_empty()) {
        parts.extend([
            format!("## {}", plain(&node.node)),
            table(["Phase", "Time", "Waited for"], waits(node)),
            table(["Fact", "Before", "After"], facts(node)),
            // The output is indented and not fenced, so that a fence within it cannot end the
            // block.
            printable(&node.output.replace("\r\n", "\n"))
                .lines()
                .map(|line| format!("    {line}"))
                .collect::<Vec<_>>()
                .join("\n"),
        ]);
    }
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n")
}

/// Returns an empty string if there are no rows.
fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [impl AsRef<str>; N]>,
) -> String {
    let line = |cells: [String; N]| format!("| {} |", cells.join(" | "));
    let rows: Vec<_> = rows.map(|row| line(row.map(|cell| plain(cell.as_ref())))).collect();
    if rows.is_empty() {
        return String::new();
    }
    [line(header.map(str::to_owned)), line(header.map(|_| "---".into())), rows.join("\n")]
        .join("\n")
}

fn plain(text: &str) -> String {
    let escaped = |c: char| "\\`*_[]<>|&~$#".contains(c).then_some('\\').into_iter().chain([c]);
    printable(&text.replace(['\n', '\t'], " ")).chars().flat_map(escaped).collect()
}
