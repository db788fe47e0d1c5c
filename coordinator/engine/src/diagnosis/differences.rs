//! What differs on a host since before its change.

use std::collections::BTreeSet;

use super::Health;

/// Of each kind. A reload of a firewall may replace hundreds of rules.
const MOST_SHOWN: usize = 8;

impl Health {
    pub fn differences(&self) -> Vec<String> {
        let (now, Some(before)) = (&self.now, &self.before) else { return Vec::new() };
        let mut lines = Vec::new();
        if now.boot_id != before.boot_id {
            lines.push("the host has rebooted".to_owned());
        }
        for name in before.facts.keys().chain(now.facts.keys()).collect::<BTreeSet<_>>() {
            let [old, new] = [before, now].map(|state| state.fact(name).unwrap_or("none"));
            if old != new {
                lines.push(format!("{name}: {old} -> {new}"));
            }
        }
        let mut list = |label: &str, items: Vec<&String>| {
            lines.extend(items.iter().take(MOST_SHOWN).map(|item| format!("{label}: {item}")));
            if items.len() > MOST_SHOWN {
                lines.push(format!("{label}: {} more", items.len() - MOST_SHOWN));
            }
        };
        list("unit failed", now.failed_units.difference(&before.failed_units).collect());
        list("no longer mounted", before.mounts.difference(&now.mounts).collect());
        list("newly mounted", now.mounts.difference(&before.mounts).collect());
        list(
            "firewall rule added",
            now.firewall_rules.difference(&before.firewall_rules).collect(),
        );
        let is_changed =
            |path: &&String| before.files.get(*path).is_some_and(|old| *old != now.files[*path]);
        list("file changed", now.files.keys().filter(is_changed).collect());
        list("file added", now.files.keys().filter(|it| !before.files.contains_key(*it)).collect());
        list(
            "file removed",
            before.files.keys().filter(|it| !now.files.contains_key(*it)).collect(),
        );
        lines
    }
}
