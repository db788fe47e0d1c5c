//! ifupdown: the stanzas of /etc/network/interfaces and of the files that it includes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::built_in::network::Texts;
use crate::built_in::network::change::Change;
use crate::built_in::network::text::{is_comment, joined, lines, push_line};
use crate::host::command::Command;
use crate::host::files::{canonical, file_name, read_text};

const MAIN: &str = "/etc/network/interfaces";
const STATE: &str = "/run/network/ifstate";
const KEYWORDS: [&str; 8] = [
    "iface",
    "mapping",
    "auto",
    "rename",
    "source",
    "source-directory",
    "no-auto-down",
    "no-scripts",
];

pub struct Interfaces {
    /// The link and its aliases, each as `PHYSICAL=LOGICAL`.
    pub names: Vec<String>,
    files: Texts,
}

/// A line that begins with a keyword, and those below it.
#[derive(Default)]
struct Stanza<'a> {
    header: Vec<&'a str>,
    lines: Vec<&'a str>,
}

/// Only `ifdown` knows which DHCP client to stop. A static link stays up, since `ifdown` would delete a bond or a bridge.
pub async fn release(names: &[String]) -> Result<()> {
    let interfaces = Interfaces::read(names.to_vec())?;
    if interfaces.own().any(|stanza| stanza.method() == "dhcp") {
        Command::new("ifdown").args(["--force", "--ignore-errors"]).args(names).run().await?;
    }
    Ok(())
}

/// What the link still has cannot be added again, so errors are passed over. The caller looks at the result.
pub async fn activate(names: &[String]) -> Result<()> {
    Command::new("ifup").args(["--force", "--ignore-errors"]).args(names).run().await.map(drop)
}

impl Interfaces {
    pub fn of(link: &str) -> Result<Option<Self>> {
        let state = read_text(STATE)?.unwrap_or_default();
        let is_ours = |line: &&str| line.split([':', '=']).next() == Some(link);
        let mut names: Vec<String> = state.lines().filter(is_ours).map(Into::into).collect();
        names.sort_by_key(|name| name.contains(':'));
        let interfaces = if names.is_empty() { None } else { Some(Self::read(names)?) };
        // A `manual` stanza only brings the link up, and leaves its addresses to another program.
        Ok(interfaces.filter(|it| it.own().any(|stanza| stanza.method() != "manual")))
    }

    fn read(names: Vec<String>) -> Result<Self> {
        let mut files = Texts::new();
        let mut pending = vec![PathBuf::from(MAIN)];
        while let Some(path) = pending.pop() {
            if path.is_file() && !files.contains_key(&canonical(&path)) {
                let text = read_text(&path)?.unwrap_or_default();
                for stanza in stanzas(&text) {
                    pending.extend(stanza.included(path.parent().unwrap_or(&path))?);
                }
                files.insert(canonical(&path), text);
            }
        }
        Ok(Self { names, files })
    }

    fn is_own(&self, stanza: &Stanza<'_>) -> bool {
        let mut logical = self.names.iter().filter_map(|name| name.rsplit('=').next());
        matches!(stanza.header[..], ["iface", name, ..] if logical.any(|it| it == name))
    }

    fn own(&self) -> impl Iterator<Item = Stanza<'_>> {
        self.files.values().flat_map(|text| stanzas(text)).filter(|it| self.is_own(it))
    }

    pub fn addressing(&self) -> String {
        let lines = self.own().flat_map(|it| it.lines).filter(|line| is_addressing(line));
        lines.collect::<Vec<_>>().join("\n")
    }

    pub fn edit(&self, change: &Change) -> Result<Texts> {
        let is_main = |stanza: &Stanza<'_>| match stanza.header[..] {
            [_, _, "inet", "dhcp", ..] => change.is_leased,
            _ => stanza.lines.iter().any(|it| option(it) == "address" && change.is_old_address(it)),
        };
        if !self.own().any(|stanza| is_main(&stanza)) {
            return Err(change.not_configured_in(MAIN));
        }
        let mut texts = Texts::new();
        for (path, text) in &self.files {
            let mut edited = String::new();
            for stanza in stanzas(text) {
                match self.is_own(&stanza) {
                    true if is_main(&stanza) => edit_main(&stanza, change, &mut edited),
                    true => {
                        edited.extend(stanza.lines.iter().filter_map(|it| edit_line(it, change)))
                    }
                    false => edited.extend(stanza.lines),
                }
            }
            if edited != *text {
                anyhow::ensure!(
                    !path.starts_with("/run"),
                    "{} is made afresh at each boot; move its stanza to {MAIN} first",
                    path.display()
                );
                texts.insert(path.clone(), edited);
            }
        }
        Ok(texts)
    }
}

impl Stanza<'_> {
    fn method(&self) -> &str {
        self.header.get(3).copied().unwrap_or_default()
    }

    fn value(&self, name: &str) -> Option<&str> {
        self.lines.iter().find(|line| option(line) == name)?.split_whitespace().nth(1)
    }

    fn included(&self, directory: &Path) -> Result<Vec<PathBuf>> {
        let (is_directory, patterns) = match &self.header[..] {
            ["source", patterns @ ..] => (false, patterns),
            ["source-directory", patterns @ ..] => (true, patterns),
            _ => return Ok(Vec::new()),
        };
        let mut paths = Vec::new();
        for pattern in patterns {
            let pattern = directory.join(pattern.trim_matches(['"', '\'']));
            let pattern =
                if is_directory { pattern.join("*") } else { pattern }.display().to_string();
            let options = glob::MatchOptions {
                require_literal_leading_dot: true,
                ..glob::MatchOptions::new()
            };
            let found = glob::glob_with(&pattern, options)
                .with_context(|| format!("cannot follow `source {pattern}`"))?;
            paths.extend(found.flatten());
        }
        let is_plain =
            |name: &str| name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it));
        paths.retain(|path| !is_directory || is_plain(file_name(path)));
        Ok(paths)
    }
}

fn stanzas(text: &str) -> Vec<Stanza<'_>> {
    let mut stanzas = vec![Stanza::default()];
    let mut is_continued = false;
    for line in lines(text) {
        let begins = KEYWORDS.contains(&option(line)) || option(line).starts_with("allow-");
        match stanzas.last_mut() {
            Some(stanza) if is_continued || !begins => stanza.lines.push(line),
            _ => stanzas
                .push(Stanza { header: line.split_whitespace().collect(), lines: vec![line] }),
        }
        is_continued = !is_comment(line) && line.trim_end().ends_with('\\');
    }
    stanzas
}

fn option(line: &str) -> &str {
    line.split_whitespace().next().unwrap_or_default()
}

fn is_addressing(line: &str) -> bool {
    !is_comment(line) && !option(line).starts_with("dns")
}

fn edit_line(line: &str, change: &Change) -> Option<String> {
    let is_nameserver = option(line).replace('_', "-").starts_with("dns-nameserver");
    if is_nameserver && !change.nameservers.is_empty() {
        return None;
    }
    Some(if is_addressing(line) { change.substitute(line) } else { line.to_owned() })
}

/// Edits the stanza that gives the link the node's address.
fn edit_main(stanza: &Stanza<'_>, change: &Change, edited: &mut String) {
    let first_option =
        stanza.lines.iter().skip(1).find(|it| !it.trim().is_empty() && !is_comment(it));
    let indent = first_option.map_or("    ", |line| &line[..line.len() - line.trim_start().len()]);
    let mut added = Vec::new();
    let with_method = |method: &str| {
        let (start, end) = stanza.lines[0].rsplit_once(stanza.method()).unwrap_or_default();
        [start, method, end].concat()
    };
    let header = match change.new {
        None => with_method("dhcp"),
        Some(new) if change.is_leased => {
            added.push(format!("address {new}"));
            with_method("static")
        }
        Some(_) => stanza.lines[0].to_owned(),
    };
    if let Some(gateway) = change.added_gateway() {
        added.push(format!("gateway {gateway}"));
        if stanza.value("metric").is_none() {
            added.extend(change.metric.map(|metric| format!("metric {metric}")));
        }
    }
    match (stanza.value("mtu"), change.new, change.mtu) {
        // The `dhcp` method ignores that option.
        (Some(own), None, _) => added.push(format!("up ip link set dev $IFACE mtu {own}")),
        (None, _, Some(leased)) => added.push(format!("mtu {leased}")),
        _ => {}
    }
    for (key, values) in [
        ("dns-nameservers", joined(&change.nameservers, " ")),
        ("dns-search", change.search.join(" ")),
    ] {
        if !values.is_empty() {
            added.push(format!("{key} {values}"));
        }
    }
    *edited += &header;
    added.iter().for_each(|it| push_line(edited, &format!("{indent}{it}")));
    let has_new_length = change.new.is_some_and(|new| new.prefix_len() != change.old.prefix_len());
    for line in &stanza.lines[1..] {
        let value = line.split_whitespace().nth(1).unwrap_or("\n");
        edited.extend(match (option(line), change.new) {
            ("address" | "netmask" | "network" | "broadcast" | "gateway", None) => None,
            ("address", Some(new)) if has_new_length => Some(line.replace(value, &new.to_string())),
            ("netmask", _) if has_new_length => None,
            ("network", Some(new)) => Some(line.replace(value, &new.network().to_string())),
            _ => edit_line(line, change),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::built_in::network::change::tests::{from_dhcp, from_jumbo_dhcp, moved, to_dhcp};

    fn edited(text: &str, change: &Change) -> Result<String> {
        let files = [(MAIN.into(), text.into())].into();
        let interfaces = Interfaces { names: vec!["bond0.40=bond0.40".into()], files };
        Ok(interfaces.edit(change)?.into_values().collect())
    }

    #[test]
    fn only_the_links_own_stanzas_change() {
        let file = |stanza: &str| {
            format!(
                "# 10.0.0.5\nauto bond0.40\niface bond0.40 inet {stanza}\tdns-nameservers 10.0.0.1\n\niface bond0.4 inet static\n\tgateway 10.0.0.1"
            )
        };
        let old = file(
            "static\n\taddress 10.0.0.5\n\tnetmask 255.255.255.0\n\tbroadcast 10.0.0.255\n\tgateway 10.0.0.1\n\tup ip route add 10.5.0.0/16 \\\n\t  via 10.0.0.1\n",
        );
        assert_eq!(
            edited(&old, &moved()).unwrap(),
            file(
                "static\n\taddress 10.9.0.7/16\n\tbroadcast 10.9.255.255\n\tgateway 10.9.0.1\n\tup ip route add 10.5.0.0/16 \\\n\t  via 10.9.0.1\n"
            )
        );
        assert_eq!(
            edited(&old, &to_dhcp()).unwrap(),
            file("dhcp\n\tup ip route add 10.5.0.0/16 \\\n\t  via 10.0.0.1\n")
        );
        assert_eq!(
            edited("iface bond0.40 inet dhcp", &from_dhcp()).unwrap(),
            "iface bond0.40 inet static\n    address 10.9.0.7/16\n    gateway 10.9.0.1\n    dns-nameservers 10.0.0.53\n    dns-search example.com\n"
        );
        assert!(edited("iface bond0.40 inet6 dhcp", &from_dhcp()).is_err());
    }

    #[test]
    fn the_mtu_stays_when_the_link_goes_from_dhcp_or_to_it() {
        let fixed = edited("iface bond0.40 inet dhcp\n", &from_jumbo_dhcp()).unwrap();
        assert!(fixed.contains("\n    mtu 9000\n"), "{fixed}");
        let own = edited("iface bond0.40 inet dhcp\n mtu 9000\n", &from_jumbo_dhcp()).unwrap();
        assert_eq!(own.matches("mtu").count(), 1);
        assert_eq!(
            edited("iface bond0.40 inet static\n address 10.0.0.5/24\n mtu 9000\n", &to_dhcp())
                .unwrap(),
            "iface bond0.40 inet dhcp\n up ip link set dev $IFACE mtu 9000\n mtu 9000\n"
        );
    }
}
