//! systemd-networkd: a `.network` file and its drop-ins.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::read_layered;
use crate::built_in::network::Texts;
use crate::built_in::network::change::Change;
use crate::built_in::network::text::{is_comment, joined, lines, push_line};
use crate::host::command::Command;
use crate::host::files::{file_name, read_text};
use crate::host::systemd::unit_is_busy;

const OURS: &str = "/etc/systemd/network";
const DIRECTORIES: [&str; 5] = [
    "/lib/systemd/network",
    "/usr/lib/systemd/network",
    "/usr/local/lib/systemd/network",
    "/run/systemd/network",
    OURS,
];
const ADDRESSING_SECTIONS: [&str; 4] = ["Address", "Route", "RoutingPolicyRule", "NextHop"];

/// The main file comes first.
pub struct Network(Vec<(PathBuf, String)>);

/// A header and the lines below it.
struct Section<'a> {
    name: &'a str,
    lines: Vec<&'a str>,
}

pub async fn file_of(link: &str) -> Result<Option<PathBuf>> {
    if !unit_is_busy("systemd-networkd.service").await? {
        return Ok(None);
    }
    let status =
        Command::new("networkctl").args(["status", "--full", "--lines=0", link]).run().await?;
    let file = status.lines().find_map(|line| line.trim().strip_prefix("Network File: "));
    Ok(file.filter(|it| it.starts_with('/') && !status.contains("(unmanaged)")).map(PathBuf::from))
}

pub async fn activate(link: &str) -> Result<()> {
    Command::new("networkctl").arg("reload").run().await?;
    Command::new("networkctl").args(["reconfigure", link]).run().await.map(drop)
}

impl Network {
    pub fn read(path: PathBuf) -> Result<Self> {
        let text = read_text(&path)?.with_context(|| {
            format!("{} is gone; put it back, or run `networkctl reload`", path.display())
        })?;
        let directories =
            DIRECTORIES.map(|it| Path::new(it).join(format!("{}.d", file_name(&path))));
        Ok(Self([vec![(path, text)], read_layered(directories, ".conf")?].concat()))
    }

    fn sections(&self) -> impl Iterator<Item = Section<'_>> {
        self.0.iter().flat_map(|(_, text)| sections(text))
    }

    pub fn addressing(&self) -> String {
        let lines = self
            .sections()
            .flat_map(|it| it.lines.into_iter().filter(move |line| is_addressing(it.name, line)));
        lines.collect::<Vec<_>>().join("\n")
    }

    pub fn edit(&self, change: &Change) -> Result<Texts> {
        let networks = self.sections().filter(|it| it.name == "Network");
        let dhcp = networks.filter_map(|it| it.value("DHCP")).last().unwrap_or("no");
        let is_on = |family| ["yes", "true", "on", "1", "both", family].contains(&dhcp);
        if change.is_leased && !is_on("ipv4") {
            return Err(change.not_configured_in(self.0[0].0.display()));
        }
        let mut texts: Vec<_> = self.0.iter().map(|(_, text)| edit(text, change)).collect();
        texts[0] = with_additions(&texts[0], change, is_on("ipv6"));
        let has_mtu = self.sections().any(|it| it.name == "Link" && it.value("MTUBytes").is_some());
        if let (Some(mtu), false) = (change.mtu, has_mtu) {
            for line in ["", "[Link]", &format!("MTUBytes={mtu}")] {
                push_line(&mut texts[0], line);
            }
        }
        // A file that other links may match must not give them this address too.
        if change.is_leased && !self.is_only_for(&change.link) {
            let mut own = format!("[Match]\nName={}\n\n", change.link);
            let rest = texts.iter().flat_map(|text| sections(text)).filter(|it| it.name != "Match");
            rest.flat_map(|it| it.lines).for_each(|line| push_line(&mut own, line.trim_end()));
            return Ok([(format!("{OURS}/00-noderoll-{}.network", change.link).into(), own)].into());
        }
        let changed = self.0.iter().zip(texts).filter(|((_, old), new)| old != new);
        changed.map(|((path, _), text)| Ok((lasting_place(path)?, text))).collect()
    }

    fn is_only_for(&self, link: &str) -> bool {
        self.sections().filter(|it| it.name == "Match").any(|it| {
            let hardware = it.value("MACAddress").or(it.value("PermanentMACAddress"));
            it.value("Name") == Some(link) || hardware.is_some_and(|it| !it.contains(' '))
        })
    }
}

/// A package's file is hidden by one of the same name in /etc, which an upgrade leaves alone.
fn lasting_place(path: &Path) -> Result<PathBuf> {
    ensure!(
        !path.starts_with("/run"),
        "{} is made afresh at each boot, as from the kernel's command line; move it to {OURS} first",
        path.display()
    );
    let name = DIRECTORIES.iter().find_map(|directory| path.strip_prefix(directory).ok());
    Ok(name.map_or(path.to_owned(), |name| Path::new(OURS).join(name)))
}

fn sections(text: &str) -> Vec<Section<'_>> {
    let mut sections = vec![Section { name: "", lines: Vec::new() }];
    for line in lines(text) {
        let header = line.trim_start_matches('\u{feff}').trim().strip_prefix('[');
        match (header.and_then(|it| it.strip_suffix(']')), sections.last_mut()) {
            (None, Some(section)) => section.lines.push(line),
            (name, _) => {
                sections.push(Section { name: name.unwrap_or_default(), lines: vec![line] })
            }
        }
    }
    sections
}

fn setting(line: &str) -> (&str, &str) {
    match line.split_once('=') {
        Some((key, value)) if !is_comment(line) => (key.trim(), value.trim()),
        _ => ("", ""),
    }
}

fn is_addressing(section: &str, line: &str) -> bool {
    match setting(line).0 {
        "" => false,
        "Address" | "Gateway" if section == "Network" => true,
        _ => ADDRESSING_SECTIONS.contains(&section),
    }
}

impl<'a> Section<'a> {
    fn value(&self, key: &str) -> Option<&'a str> {
        self.lines.iter().map(|line| setting(line)).rfind(|it| it.0 == key).map(|it| it.1)
    }

    /// Whether all of it sets something that DHCP is to give.
    fn is_replaced_by_lease(&self, change: &Change) -> bool {
        let is_default = self.value("Destination").is_none_or(|it| it.ends_with("/0"));
        match self.name {
            "Address" => self.value("Address").is_some_and(|it| change.is_old_address(it)),
            "Route" if is_default && self.value("Table").is_none() => {
                self.value("Gateway").is_some_and(|it| change.is_old_gateway(it))
            }
            _ => false,
        }
    }
}

fn edit(text: &str, change: &Change) -> String {
    let mut edited = String::new();
    for section in sections(text) {
        if change.new.is_none() && section.is_replaced_by_lease(change) {
            edited.extend(section.lines.into_iter().filter(|line| is_comment(line)));
        } else {
            edited.extend(
                section.lines.iter().filter_map(|line| edit_line(section.name, line, change)),
            );
        }
    }
    edited
}

fn edit_line(section: &str, line: &str, change: &Change) -> Option<String> {
    let (key, value) = setting(line);
    match (section, key, change.new) {
        ("Network", "DHCP", new) if change.is_leased || new.is_none() => None,
        ("Network", "DNS", _) if !change.nameservers.is_empty() => None,
        ("Network", "Address", None) if change.is_old_address(value) => None,
        ("Network", "Gateway", None) if change.is_old_gateway(value) => None,
        ("Network" | "Address", "Address", Some(new)) if change.is_old_address(value) => {
            Some(line.replace(value, &new.to_string()))
        }
        ("Route", "Gateway", _) if change.is_leased && ["_dhcp4", "_dhcp"].contains(&value) => {
            change.gateway.map(|gateway| line.replace(value, &gateway.to_string()))
        }
        _ if is_addressing(section, line) => Some(change.substitute(line)),
        _ => Some(line.to_owned()),
    }
}

fn with_additions(text: &str, change: &Change, has_dhcp6: bool) -> String {
    let mut settings = Vec::new();
    match change.new {
        None => settings.push(format!("DHCP={}", if has_dhcp6 { "yes" } else { "ipv4" })),
        Some(new) if change.is_leased => {
            settings.push(format!("DHCP={}", if has_dhcp6 { "ipv6" } else { "no" }));
            settings.push(format!("Address={new}"));
        }
        Some(_) => {}
    }
    for (key, values) in
        [("DNS", joined(&change.nameservers, " ")), ("Domains", change.search.join(" "))]
    {
        if !values.is_empty() {
            settings.push(format!("{key}={values}"));
        }
    }
    let mut edited = String::new();
    for section in sections(text) {
        for line in section.lines {
            edited += line;
            if section.name == "Network" {
                settings.drain(..).for_each(|it| push_line(&mut edited, &it));
            }
        }
    }
    if !settings.is_empty() {
        settings.insert(0, "[Network]".into());
    }
    if let Some(gateway) = change.added_gateway() {
        settings.extend([String::new(), "[Route]".into(), format!("Gateway={gateway}")]);
        settings.extend(change.metric.map(|metric| format!("Metric={metric}")));
    }
    settings.iter().for_each(|it| push_line(&mut edited, it));
    edited
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::built_in::network::change::tests::{from_dhcp, from_jumbo_dhcp, moved, to_dhcp};

    fn edited(files: &[(&str, &str)], change: &Change) -> Result<String> {
        let network =
            Network(files.iter().map(|(path, text)| (path.into(), (*text).into())).collect());
        let texts = network.edit(change)?.into_iter();
        Ok(texts.map(|(path, text)| format!("> {}\n{text}", path.display())).collect())
    }

    #[test]
    fn a_static_address_changes_where_it_is_written() {
        let main = "[Match]\r\nName=bond0\r\n[Network]\r\n# was 10.0.0.5\r\nGateway = 10.0.0.1\r\nDNS=10.0.0.1\r\nAddress=10.0.0.50/24";
        let drop_in =
            "[Address]\nAddress=10.0.0.5/24\n[Route]\nDestination=10.5.0.0/16\nGateway=10.0.0.1\n";
        let files = [
            ("/usr/lib/systemd/network/a.network", main),
            ("/etc/systemd/network/a.network.d/b.conf", drop_in),
        ];
        let expected = |main: String, drop_in: String| {
            format!("> {OURS}/a.network\n{main}> {}\n{drop_in}", files[1].0)
        };
        assert_eq!(
            edited(&files, &moved()).unwrap(),
            expected(
                main.replace("= 10.0.0.1", "= 10.9.0.1"),
                drop_in.replace("10.0.0.5/24", "10.9.0.7/16").replace("10.0.0.1", "10.9.0.1")
            )
        );
        assert_eq!(
            edited(&files, &to_dhcp()).unwrap(),
            expected(
                main.replace("Gateway = 10.0.0.1\r\n", "").replace("# was", "DHCP=ipv4\r\n# was"),
                drop_in.replace("[Address]\nAddress=10.0.0.5/24\n", "")
            )
        );
        let generated = edited(&[("/run/systemd/network/70-eth0.network", drop_in)], &moved());
        assert!(generated.unwrap_err().to_string().contains("made afresh at each boot"));
    }

    #[test]
    fn a_leases_mtu_is_written_down_unless_a_file_has_one() {
        let main = ("/etc/systemd/network/a.network", "[Match]\nName=eth0\n[Network]\nDHCP=yes\n");
        let own = ("/etc/systemd/network/a.network.d/b.conf", "[Link]\nMTUBytes=9000\n");
        assert!(
            edited(&[main], &from_jumbo_dhcp()).unwrap().ends_with("\n[Link]\nMTUBytes=9000\n")
        );
        assert!(!edited(&[main, own], &from_jumbo_dhcp()).unwrap().contains("MTUBytes"));
    }

    #[test]
    fn a_file_that_other_links_match_keeps_its_dhcp() {
        let shared =
            [("/etc/systemd/network/all.network", "[Match]\nName=e*\n[Network]\nDHCP=yes\n")];
        assert_eq!(
            edited(&shared, &from_dhcp()).unwrap(),
            "> /etc/systemd/network/00-noderoll-eth0.network\n[Match]\nName=eth0\n\n[Network]\nDHCP=ipv6\nAddress=10.9.0.7/16\nDNS=10.0.0.53\nDomains=example.com\n\n[Route]\nGateway=10.9.0.1\n"
        );
        assert!(edited(&[(shared[0].0, "[Network]\nDHCP=ipv6\n")], &from_dhcp()).is_err());
    }
}
