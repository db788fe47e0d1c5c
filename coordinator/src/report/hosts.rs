//! The columns of the table of hosts, which `get hosts` and the live page share.

use jiff::{SignedDuration, Timestamp};
use noderoll_engine::kube::Selector;
use noderoll_proto::v1::HostStatus;

/// Certificates that expire sooner than this stand out on the page.
const EXPIRES_SOON: SignedDuration = SignedDuration::from_hours(30 * 24);

pub struct Column {
    pub title: &'static str,
    /// Whether `get hosts` shows it only with `-o wide`.
    pub is_wide: bool,
    pub cell: fn(&HostStatus, Timestamp) -> Cell,
}

#[derive(Default)]
pub struct Cell {
    pub text: String,
    /// The number to sort by, where the text would not sort.
    pub order: Option<i64>,
    pub needs_attention: bool,
}

impl Cell {
    fn of(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }
}

const fn usual(title: &'static str, cell: fn(&HostStatus, Timestamp) -> Cell) -> Column {
    Column { title, is_wide: false, cell }
}

const fn wide(title: &'static str, cell: fn(&HostStatus, Timestamp) -> Cell) -> Column {
    Column { title, is_wide: true, cell }
}

pub const COLUMNS: &[Column] = &[
    usual("Node", |host, _| Cell::of(host.node())),
    usual("Hostname", |host, _| Cell::of(&host.hostname)),
    usual("ID", |host, _| Cell::of(&host.id)),
    usual("Cluster", |host, _| Cell::of(host.cluster())),
    usual("Agent", agent),
    usual("Status", status),
    usual("Address", |host, _| host.addresses.first().map(Cell::of).unwrap_or_default()),
    usual("Distribution", |host, _| Cell::of(&host.distribution)),
    usual("Version", |host, _| Cell::of(&host.version)),
    wide("OS", os),
    wide("Kernel", |host, _| Cell::of(&host.kernel)),
    wide("Agent version", |host, _| Cell::of(&host.agent_version)),
    wide("Uptime", uptime),
    wide("Reboot", reboot),
    wide("Certificates", certificates),
    wide("Power", power),
    wide("Last change", last_change),
    wide("Note", note),
];

impl Column {
    /// The page shows these only in the tooltip of a host's name, so that the rest fit a screen.
    pub fn is_detail(&self) -> bool {
        ["Hostname", "ID", "Address", "Distribution"].contains(&self.title)
    }
}

/// A host that has no Node goes by the labels that it was enrolled with, as in a rollout.
pub fn is_selected(host: &HostStatus, selector: &Selector) -> bool {
    selector.matches(if host.node.is_some() { &host.node_labels } else { &host.labels })
}

fn agent(host: &HostStatus, _: Timestamp) -> Cell {
    let text = match (host.id.is_empty(), host.connected) {
        (true, _) => "none",
        (false, true) => "connected",
        (false, false) => "disconnected",
    };
    Cell { needs_attention: !host.connected, ..Cell::of(text) }
}

fn status(host: &HostStatus, _: Timestamp) -> Cell {
    let needs_attention = host.status.iter().any(|flag| flag != "Ready" && flag != "Spare");
    Cell { needs_attention, ..Cell::of(host.status.join(",")) }
}

fn os(host: &HostStatus, _: Timestamp) -> Cell {
    let name = host.os.strip_prefix("Linux (").and_then(|rest| rest.strip_suffix(')'));
    Cell::of(name.unwrap_or(&host.os))
}

/// A host whose agent is disconnected may be off, so its uptime is unknown.
fn uptime(host: &HostStatus, now: Timestamp) -> Cell {
    match host.booted_at().parse() {
        Ok(booted_at) if host.connected => {
            let up = now.duration_since(booted_at).max(SignedDuration::ZERO);
            Cell { order: Some(up.as_mins()), ..Cell::of(age(up)) }
        }
        _ => Cell::default(),
    }
}

fn reboot(host: &HostStatus, _: Timestamp) -> Cell {
    if host.reboot_required {
        Cell { needs_attention: true, ..Cell::of("required") }
    } else {
        Cell::default()
    }
}

fn certificates(host: &HostStatus, now: Timestamp) -> Cell {
    let Ok(expiry) = host.certificates_expire_at().parse() else { return Cell::default() };
    let left = now.duration_until(expiry);
    let text = if left.is_positive() {
        format!("expire in {}", age(left))
    } else {
        format!("EXPIRED {} ago", age(-left))
    };
    Cell { text, order: Some(expiry.as_second()), needs_attention: left < EXPIRES_SOON }
}

fn power(host: &HostStatus, _: Timestamp) -> Cell {
    let Some(power) = &host.power else { return Cell::default() };
    Cell { needs_attention: power.trouble.is_some(), ..Cell::of(&power.state) }
}

fn last_change(host: &HostStatus, now: Timestamp) -> Cell {
    let Some(change) = &host.last_change else { return Cell::default() };
    let ended_at = super::timestamp(&change.ended_at);
    let is_done = change.outcome == "Done";
    let outcome = if is_done { String::new() } else { format!(" ({})", change.outcome) };
    Cell {
        text: format!("{}{outcome}, {} ago", change.rollout, age(now.duration_since(ended_at))),
        order: Some(ended_at.as_second()),
        needs_attention: !is_done,
    }
}

fn note(host: &HostStatus, _: Timestamp) -> Cell {
    let held = host.held_by.iter().map(|by| format!("held by {by}"));
    let written_off = host.written_off_by.iter().map(|by| format!("written off by {by}"));
    Cell::of(held.chain(written_off).collect::<Vec<_>>().join("; "))
}

/// Gives a length of time in one unit.
fn age(span: SignedDuration) -> String {
    match span.as_mins().max(0) {
        minutes @ ..120 => format!("{minutes}m"),
        minutes @ 120..2880 => format!("{}h", minutes / 60),
        minutes => format!("{}d", minutes / 1440),
    }
}

#[cfg(test)]
mod tests {
    use noderoll_proto::v1::LastChange;

    use super::*;

    #[test]
    fn times_are_shown_from_now_and_a_disconnected_host_has_no_uptime() {
        let now = "2027-03-01T12:00:00Z".parse().unwrap();
        let mut host = HostStatus {
            connected: true,
            booted_at: Some("2027-01-01T11:00:00Z".into()),
            certificates_expire_at: Some("2027-03-02T12:00:00Z".into()),
            last_change: Some(LastChange {
                rollout: "patch".into(),
                run: 2,
                outcome: "Failed".into(),
                ended_at: "2027-03-01T11:55:00Z".into(),
            }),
            ..Default::default()
        };
        let shown = |host: &_| [uptime, certificates, last_change].map(|cell| cell(host, now).text);
        assert_eq!(shown(&host), ["59d", "expire in 24h", "patch (Failed), 5m ago"]);

        host.connected = false;
        host.certificates_expire_at = Some("2027-02-20T12:00:00Z".into());
        host.last_change = None;
        assert_eq!(shown(&host), ["", "EXPIRED 9d ago", ""]);
    }

    #[test]
    fn a_selector_reads_the_labels_of_the_node_if_there_is_one() {
        let rack = |name: &str| [("rack".to_owned(), name.to_owned())].into();
        let spare = HostStatus { labels: rack("a"), ..Default::default() };
        let member =
            HostStatus { node: Some("w1".into()), node_labels: rack("b"), ..spare.clone() };
        let picked =
            |text: &str| [&spare, &member].map(|host| is_selected(host, &text.parse().unwrap()));
        assert_eq!(picked("rack=a"), [true, false]);
        assert_eq!(picked("rack=b"), [false, true]);
    }
}
