//! netplan: a link's definition, which may be spread over several files.
//!
//! Those files are edited, since netplan adds a later file's addresses to an earlier one's, and never takes one away.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::{read_layered, yaml};
use crate::built_in::network::Texts;
use crate::built_in::network::change::Change;
use crate::host::files::file_name;

const DIRECTORIES: [&str; 3] = ["/lib/netplan", "/etc/netplan", "/run/netplan"];
const ADDRESSING: [&str; 5] = ["addresses", "gateway4", "gateway6", "routes", "routing-policy"];

type Settings = Map<String, Value>;

/// The parts are in the order in which netplan reads them.
pub struct Definition(Vec<Part>);

struct Part {
    path: PathBuf,
    text: String,
    document: Value,
    /// Where the settings are in the document, as a JSON pointer.
    place: String,
    settings: Settings,
}

impl Definition {
    /// Finds the definition from which netplan generated this file of another manager, if it did.
    pub fn behind(generated: &Path) -> Result<Option<Self>> {
        let name = file_name(generated);
        let id = name
            .trim_start_matches("10-")
            .strip_prefix("netplan-")
            .and_then(|it| it.rsplit_once('.'));
        let Some((id, _)) = id.filter(|_| generated.starts_with("/run")) else { return Ok(None) };
        Self::find(id, read_layered(DIRECTORIES.map(PathBuf::from), ".yaml")?).map(Some)
    }

    fn find(id: &str, files: Vec<(PathBuf, String)>) -> Result<Self> {
        let mut parts = Vec::new();
        for (path, text) in files {
            let document =
                yaml::read(&text).with_context(|| format!("cannot read {}", path.display()))?;
            let mut kinds = document["network"].as_object().into_iter().flatten();
            if let Some((kind, settings)) =
                kinds.find_map(|(kind, links)| Some((kind, links[id].as_object()?)))
            {
                let (place, settings) = (format!("/network/{kind}/{id}"), settings.clone());
                parts.push(Part { path, text, document, place, settings });
            }
        }
        ensure!(
            !parts.is_empty(),
            "no file in /etc/netplan defines {id} any more; run `netplan apply` first"
        );
        Ok(Self(parts))
    }

    pub fn addressing(&self) -> String {
        let values = self
            .0
            .iter()
            .flat_map(|part| ADDRESSING.iter().filter_map(|key| part.settings.get(*key)));
        values.map(Value::to_string).collect::<Vec<_>>().join("\n")
    }

    pub fn edit(&self, change: &Change) -> Result<Texts> {
        let last_with = |key| self.0.iter().rposition(|part| part.settings.contains_key(key));
        // Additions go in the file that has the last word on DHCP.
        let main = last_with("dhcp4").or(last_with("addresses")).unwrap_or_default();
        if change.is_leased {
            self.require_own_lease(&self.0[main], change)?;
        }
        let mut texts = Texts::new();
        for (index, part) in self.0.iter().enumerate() {
            let mut settings = part.settings.clone();
            replace(&mut settings, change);
            if index == main {
                add(&mut settings, change);
                if let (Some(mtu), None) = (change.mtu, last_with("mtu")) {
                    settings.insert("mtu".into(), mtu.to_string().into());
                }
            } else if !change.nameservers.is_empty()
                && let Some(Value::Object(nameservers)) = settings.get_mut("nameservers")
                && let Some(addresses) = nameservers.get_mut("addresses")
            {
                *addresses = json!([]);
            }
            if settings != part.settings {
                let (path, text) = part
                    .with(settings)
                    .with_context(|| format!("cannot edit {}", part.path.display()))?;
                texts.insert(path, text);
            }
        }
        Ok(texts)
    }

    fn require_own_lease(&self, main: &Part, change: &Change) -> Result<()> {
        let dhcp = main.settings.get("dhcp4").and_then(Value::as_str).unwrap_or_default();
        if !["true", "yes", "on", "y"].contains(&dhcp.to_lowercase().as_str()) {
            return Err(change.not_configured_in(main.path.display()));
        }
        let mut matches = self.0.iter().filter_map(|part| part.settings.get("match")).peekable();
        let is_exact = |it: &Value| it["macaddress"].is_string() || it["name"] == *change.link;
        ensure!(
            matches.peek().is_none() || matches.any(is_exact),
            "the `match` in {} may fit other links besides {}; match it by its name or MAC address first",
            main.path.display(),
            change.link
        );
        Ok(())
    }
}

impl Part {
    fn with(&self, settings: Settings) -> Result<(PathBuf, String)> {
        ensure!(
            !self.path.starts_with("/run"),
            "it is made afresh at each boot; move it to /etc/netplan first"
        );
        let mut document = self.document.clone();
        *document.pointer_mut(&self.place).context("the link has an odd name")? = settings.into();
        Ok((
            Path::new("/etc/netplan").join(file_name(&self.path)),
            yaml::rewrite(&self.text, &document)?,
        ))
    }
}

fn replace(settings: &mut Settings, change: &Change) {
    if change.new.is_some() {
        let addressing = settings.iter_mut().filter(|(key, _)| ADDRESSING.contains(&key.as_str()));
        return addressing.for_each(|(_, value)| substitute(value, change));
    }
    let is_default = |route: &Value| {
        ["default", "0.0.0.0/0"].iter().any(|it| route["to"] == *it) && route["table"].is_null()
    };
    settings.retain(|key, value| match (key.as_str(), value) {
        ("addresses", Value::Array(addresses)) => {
            addresses.retain(|it| !change.is_old_address(&it.to_string()));
            !addresses.is_empty()
        }
        ("routes", Value::Array(routes)) => {
            routes.retain(|it| !(is_default(it) && change.is_old_gateway(&it["via"].to_string())));
            !routes.is_empty()
        }
        (key, _) => key != "gateway4",
    });
}

/// An address that has options, such as a label, is a key.
fn substitute(value: &mut Value, change: &Change) {
    match value {
        Value::String(text) => *text = change.substitute(text),
        Value::Array(items) => items.iter_mut().for_each(|it| substitute(it, change)),
        Value::Object(entries) => {
            entries.values_mut().for_each(|it| substitute(it, change));
            *entries = std::mem::take(entries)
                .into_iter()
                .map(|(key, it)| (change.substitute(&key), it))
                .collect();
        }
        _ => {}
    }
}

fn add(settings: &mut Settings, change: &Change) {
    if change.is_leased || change.new.is_none() {
        settings.insert("dhcp4".into(), change.new.is_none().to_string().into());
    }
    let mut push = |key: &str, item: Value| match settings.get_mut(key) {
        Some(Value::Array(items)) => items.push(item),
        _ => drop(settings.insert(key.into(), json!([item]))),
    };
    if let (true, Some(new)) = (change.is_leased, change.new) {
        push("addresses", new.to_string().into());
    }
    if let Some(gateway) = change.added_gateway() {
        // Older versions do not know `to: default`.
        let mut route =
            json!({"to": if gateway.is_ipv4() { "0.0.0.0/0" } else { "::/0" }, "via": gateway});
        if let Some(metric) = change.metric {
            route["metric"] = metric.to_string().into();
        }
        push("routes", route);
    }
    if !change.nameservers.is_empty() {
        let mut nameservers =
            settings.get("nameservers").and_then(Value::as_object).cloned().unwrap_or_default();
        nameservers.insert("addresses".into(), json!(change.nameservers));
        if !change.search.is_empty() {
            nameservers.insert("search".into(), json!(change.search));
        }
        settings.insert("nameservers".into(), nameservers.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::built_in::network::change::tests::{from_dhcp, from_jumbo_dhcp, moved, to_dhcp};

    const STATIC: &str = "# Rack 4 – by hand\nnetwork:
  bonds:
    bond0: {interfaces: [eno1, eno2], addresses: [10.3.0.5/24]}
  vlans:
    eth0:
      id: 40 # the nodes'
      addresses:
      - \"10.0.0.5/24\" # ours
      - 10.0.0.50/24: {label: \"eth0:1\"}
      nameservers: {addresses: [10.0.0.1]}
      routes:
        - to: default
          via: 10.0.0.1
        - {to: 10.5.0.0/16, via: '10.0.0.1'}
# The end.
";

    fn edited(files: &[&str], change: &Change) -> Result<String> {
        let files = files
            .iter()
            .enumerate()
            .map(|(at, text)| (format!("/etc/netplan/{at}.yaml").into(), (*text).into()));
        Ok(Definition::find("eth0", files.collect())?.edit(change)?.into_values().collect())
    }

    #[test]
    fn comments_and_quoting_stay() {
        let expected = STATIC
            .replace("10.0.0.5/24", "10.9.0.7/16")
            .replace("via: 10.0.0.1", "via: 10.9.0.1")
            .replace("'10.0.0.1'", "'10.9.0.1'");
        assert_eq!(edited(&["", STATIC], &moved()).unwrap(), expected);
        let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(edited(&[&windows(STATIC)], &moved()).unwrap(), windows(&expected));
    }

    #[test]
    fn a_link_goes_from_dhcp_and_back() {
        let file = |settings: &str| {
            format!("network:\n  ethernets:\n    eth0:\n{settings}    eth1: {{dhcp4: true}}\n")
        };
        let leased = file(
            "      dhcp4: yes # from the installer\n      routes:\n      - to: 10.5.0.0/16\n        via: 10.0.0.1\n",
        );
        assert_eq!(
            edited(&[&leased], &from_dhcp()).unwrap(),
            file(
                "      dhcp4: false # from the installer\n      routes:\n      - to: 10.5.0.0/16\n        via: 10.9.0.1\n      - {to: 0.0.0.0/0, via: 10.9.0.1}\n      addresses: [10.9.0.7/16]\n      nameservers: {addresses: [10.0.0.53], search: [example.com]}\n"
            )
        );
        let fixed = file(
            "      addresses:\n        - 10.0.0.5/24\n      mtu: 9000\n      gateway4: 10.0.0.1\n",
        );
        assert_eq!(
            edited(&[&fixed], &to_dhcp()).unwrap(),
            file("      mtu: 9000\n      dhcp4: true\n")
        );
        let any = file("      match: {name: 'e*'}\n      dhcp4: true\n");
        assert!(
            edited(&[&any], &from_dhcp()).unwrap_err().to_string().contains("may fit other links")
        );
    }

    #[test]
    fn a_leases_mtu_is_written_down_unless_a_file_has_one() {
        let file = |setting: &str| format!("network:\n  ethernets:\n    eth0:\n      {setting}\n");
        let (leased, own) = (file("dhcp4: true"), file("mtu: 9000"));
        assert!(edited(&[&leased], &from_jumbo_dhcp()).unwrap().contains("\n      mtu: 9000\n"));
        assert!(!edited(&[&leased, &own], &from_jumbo_dhcp()).unwrap().contains("mtu"));
    }

    #[test]
    fn a_definition_in_two_files_is_edited_in_both_but_never_through_an_anchor() {
        let one = |settings: &str| format!("network: {{ethernets: {{eth0: {{{settings}}}}}}}\n");
        let files = [
            one("addresses: [10.0.0.5/24]"),
            one("gateway4: 10.0.0.1, nameservers: {addresses: [10.0.0.2]}"),
        ];
        let change = Change { nameservers: vec!["fd00::53".parse().unwrap()], ..moved() };
        assert_eq!(
            edited(&[&files[0], &files[1]], &change).unwrap(),
            one("addresses: [10.9.0.7/16], nameservers: {addresses: [\"fd00::53\"]}")
                + &one("gateway4: 10.9.0.1, nameservers: {addresses: []}")
        );
        let shared = "network: {ethernets: {eth0: {gateway4: &gateway 10.0.0.1}, eth1: {gateway4: *gateway}}}";
        assert!(
            format!("{:#}", edited(&[shared], &moved()).unwrap_err()).contains("through an anchor")
        );
    }
}
