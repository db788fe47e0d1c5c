//! `status` with no name.

use anyhow::Result;
use noderoll_proto::{Exit, v1};

use super::Output;
use super::client::{Remote, answer};
use super::show::one_line;

/// Each part of the text lists at most this many items. The JSON has them all.
const MOST_ITEMS: usize = 20;

pub async fn show(remote: &Remote, output: Output) -> Result<Exit> {
    output.show(&answer(remote.connect().await?.get_overview(v1::Nothing {}).await)?, text)?;
    Ok(Exit::Done)
}

fn text(overview: &v1::Overview) -> String {
    let parts = [
        part("Needs a person", "Nothing needs a person.", &overview.needs_a_person),
        part("Running", "Nothing is running.", &overview.running),
        part("Upcoming", "Nothing is scheduled.", &overview.upcoming),
    ];
    parts.join("\n\n")
}

fn part(heading: &str, if_empty: &str, items: &[v1::OverviewItem]) -> String {
    if items.is_empty() {
        return if_empty.to_owned();
    }
    let mut lines = vec![format!("{heading}:")];
    for v1::OverviewItem { kind, name, detail, next_command, .. } in items.iter().take(MOST_ITEMS) {
        let object = format!("{kind} {name}");
        lines.push(one_line(&format!("  {}: {detail}", object.trim_end())));
        lines.push(one_line(&format!("    Next: {next_command}")));
    }
    if items.len() > MOST_ITEMS {
        lines.push(format!(
            "  and {} more; see `noderoll status -o json`",
            items.len() - MOST_ITEMS
        ));
    }
    lines.join("\n")
}
