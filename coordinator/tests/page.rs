//! The saved page, in headless Chromium. The runs are made up, so that one can have 300 nodes.

#![cfg(test)]

use std::process::Command;

use anyhow::Result;
use jiff::Timestamp;
use noderoll::report::{html, markdown};
use noderoll_proto::v1::{AuditEntry, HostStatus, LastChange, NodeReport, PhaseSpan, Report};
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

fn host(place: usize) -> HostStatus {
    let days_ago = |days: usize| at(400 * 86400 - days * 86400);
    HostStatus {
        id: format!("h-{:012x}", place * 982_451_653),
        hostname: format!("worker-{place}"),
        node: Some(format!("worker-{place}")),
        cluster: Some("default".into()),
        connected: place % 50 != 3,
        status: vec![if place % 50 == 3 { "NotReady" } else { "Ready" }.into()],
        addresses: vec![format!("10.0.{}.{}", place / 200, place % 200 + 10)],
        distribution: "kubeadm".into(),
        version: "v1.34.3".into(),
        os: if place == 4 { "<img src=x>" } else { "Linux (Debian GNU/Linux 12)" }.into(),
        kernel: format!("6.1.0-{}-amd64", 8 + place % 4),
        agent_version: "0.1.0".into(),
        reboot_required: place % 7 == 1,
        booted_at: Some(days_ago([120, 1, 9, 30, 11][place % 5])),
        certificates_expire_at: Some(at((410 + place * 37 % 300) * 86400)),
        last_change: Some(LastChange {
            rollout: "patch".into(),
            run: 1,
            outcome: if place % 50 == 3 { "Failed" } else { "Done" }.into(),
            ended_at: days_ago(place % 9),
        }),
        ..Default::default()
    }
}

#[test]
#[ignore = "needs Chromium"]
fn the_table_of_hosts_sorts_by_value_and_stays_sorted_when_it_is_refreshed() -> Result<()> {
    for count in [5, 500] {
        let hosts: Vec<_> = (0..count).map(host).collect();
        let now = at(400 * 86400).parse()?;
        let directory = tempfile::tempdir()?;
        let file = directory.path().join("hosts.html");
        std::fs::write(&file, html::hosts(&hosts, now))?;
        std::fs::write(directory.path().join(html::SCRIPT_NAME), html::SCRIPT)?;
        let mut page = Browser::open(Command::new("sh"), &format!("file://{}", file.display()))?;
        // A file cannot fetch itself, so the test hands the script each fresh page.
        page.evaluate(
            "fetch = () => new Promise(() => {});
            title = (name) => [...document.querySelectorAll('th')].find((it) => it.innerText == name);
            column = (name) => [...new Set([...document.querySelector('tbody').rows].map((row) => row.cells[title(name).cellIndex].innerText))]",
        )?;
        assert_eq!(
            page.evaluate("[column('Name').length, document.images.length]")?,
            json!([count, 0])
        );

        let sorted = page.evaluate("title('Kernel').click(); column('Kernel')")?;
        assert_eq!(sorted, json!([8, 9, 10, 11].map(|it| format!("6.1.0-{it}-amd64"))));
        let sorted = page.evaluate("title('Uptime').click(); column('Uptime')")?;
        assert_eq!([&sorted[0], &sorted[1], &sorted[2]], ["24h", "9d", "11d"]);
        let sorted = page.evaluate("title('Uptime').click(); column('Uptime')")?;
        assert_eq!(sorted[0], "120d");
        assert_eq!(page.evaluate("column('Uptime').at(-1)")?, "");
        page.picture(&format!("hosts-{count}"))?;

        let later = json!(html::hosts(&hosts, at(401 * 86400).parse()?));
        page.evaluate(&format!("show(new DOMParser().parseFromString({later}, 'text/html'))"))?;
        assert_eq!(
            page.evaluate(
                "[column('Uptime')[0], column('Uptime').at(-2), title('Uptime').ariaSort]"
            )?,
            json!(["121d", "2d", "descending"])
        );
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
