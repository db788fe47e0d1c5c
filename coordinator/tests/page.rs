//! The saved page, in headless Chromium. The runs are made up, so that one can have 300 nodes.

#![cfg(test)]

use std::process::Command;

use anyhow::Result;
use jiff::Timestamp;
use noderoll::report::{html, markdown};
use noderoll_proto::v1::{AuditEntry, NodeReport, PhaseSpan, Report};
use noderoll_tests::Browser;
use serde_json::json;

const MARKUP: &str = "<script>document.title='ran'</script><img src=x>\"'|[a](b)\n```\x1b[2J";

fn at(second: usize) -> String {
    Timestamp::from_second(1_800_000_000 + second as i64).unwrap().to_string()
}

/// Ten at a time. The last has failed, and all that it says is markup.
fn report(count: usize) -> Report {
    let node = |place: usize| {
        let (mut second, text) = (place * 10, if place + 1 == count { MARKUP } else { "" });
        let phases = [("Drain", 20 + place * 7 % 30), ("Steps", 40), ("Verify", 10), ("Settle", 5)]
            .map(|(phase, seconds)| {
                second += seconds;
                PhaseSpan {
                    phase: phase.into(),
                    started_at: at(second - seconds),
                    ended_at: at(second),
                    waited_for: vec![text.into()],
                }
            });
        NodeReport {
            node: format!("worker-{place}{text}"),
            phase: if text.is_empty() { "Done" } else { "Failed" }.into(),
            detail: text.into(),
            output: text.into(),
            phases: phases.into(),
            after: [("os".into(), text.into())].into(),
            ..Default::default()
        }
    };
    Report {
        name: "patch".into(),
        run: 1,
        state: "Halted".into(),
        method: "InPlace".into(),
        cluster: "default".into(),
        applied_by: "admin".into(),
        applied_at: at(0),
        until: at(count * 10 + 100),
        nodes: (0..count).map(node).collect(),
        deeds: vec![AuditEntry {
            at: at(5),
            actor: MARKUP.into(),
            node: MARKUP.into(),
            message: MARKUP.into(),
        }],
    }
}

#[test]
#[ignore = "needs Chromium"]
fn each_node_has_a_row_each_phase_a_bar_and_markup_stays_text() -> Result<()> {
    for count in [3, 300] {
        let file = tempfile::Builder::new().suffix(".html").tempfile()?;
        std::fs::write(&file, html::page(&report(count), html::Kind::Saved))?;
        let mut page =
            Browser::open(Command::new("sh"), &format!("file://{}", file.path().display()))?;
        page.evaluate("all = (query, within = document) => [...within.querySelectorAll(query)]; box = (it) => it.getBoundingClientRect()")?;

        assert_eq!(page.evaluate("[all('details').length, all('.track i').length, all('script, img, link, a').length]")?, json!([count, count * 4, 0]));
        let is_in_order = "all('summary .track').every((track) => all('i', track).map(box).every((bar, place, bars) =>
            bar.height > 5 && bar.right <= box(track).right + 1 && (place == 0 || Math.abs(bar.left - bars[place - 1].right) <= 1)))";
        assert_eq!(page.evaluate(is_in_order)?, true);
        let steps = page
            .evaluate("box(all('.track .Steps')[0]).width / box(all('summary .track')[0]).width")?
            .as_f64()
            .unwrap();
        assert!((steps * (count * 10 + 100) as f64 - 40.0).abs() < 0.5, "{steps}");

        assert_eq!(page.evaluate("all('pre').at(-1).checkVisibility()")?, false);
        page.evaluate("all('summary').at(-1).click()")?;
        assert_eq!(
            page.evaluate("all('pre').at(-1).innerText")?,
            MARKUP.replace('\x1b', r"\u{1b}")
        );
        assert_eq!(
            page.evaluate("[document.title, document.documentElement.scrollWidth <= innerWidth]")?,
            json!(["patch: Halted", true])
        );
        page.picture(&format!("nodes-{count}"))?;
    }
    Ok(())
}

#[test]
fn markup_stays_text_in_markdown_too() {
    let text = markdown::text(&report(2));
    for line in text.lines().filter(|line| !line.starts_with("    ")) {
        let bare = ["\\\\", "\\<", "\\[", "\\`"]
            .iter()
            .fold(line.to_owned(), |line, escaped| line.replace(escaped, ""));
        assert!(!bare.contains(['<', '[', '`']), "{line}");
    }
    assert!(text.contains(r"\|") && text.contains("\n    ```") && !text.contains('\x1b'), "{text}");
}
