//! NetworkManager, through `nmcli`, which knows keyfiles and ifcfg files alike.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Edits;
use crate::built_in::network::change::Change;
use crate::built_in::network::text::joined;
use crate::host::command::Command;
use crate::host::systemd::unit_is_busy;

const ADDRESSING: [&str; 4] = ["addresses", "gateway", "routes", "routing-rules"];
const INTERFACE: &str = "connection.interface-name";
/// Bonds, bridges and VLANs have theirs here too.
const MTU: &str = "802-3-ethernet.mtu";

pub type Properties = BTreeMap<String, String>;

pub struct Profile {
    pub uuid: String,
    pub path: PathBuf,
    properties: Properties,
    /// It is active on other links too.
    is_shared: bool,
}

fn nmcli<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Command {
    Command::new("nmcli").args(["--terse", "--escape", "no"]).args(arguments)
}

pub async fn properties(uuid: &str) -> Result<Properties> {
    let fields = "connection,802-3-ethernet,ipv4,ipv6";
    let listing = nmcli(["--fields", fields, "connection", "show", "uuid", uuid]).run().await?;
    let pairs = listing.lines().filter_map(|line| line.split_once(':'));
    Ok(pairs.map(|(name, value)| (name.into(), value.into())).collect())
}

pub async fn activate(
    uuid: &str,
    link: &str,
    wanted: &Properties,
    toggles_dhcp: bool,
) -> Result<()> {
    nmcli(["connection", "reload"]).run().await?;
    // A file that was put back has these values, and would only lose its comments by being written again.
    let current = properties(uuid).await?;
    if wanted.iter().any(|(name, value)| current.get(name) != Some(value)) {
        let pairs = wanted.iter().flat_map(|(name, value)| [name, value]);
        nmcli(["connection", "modify", "uuid", uuid]).args(pairs).run().await?;
    }
    // `reapply` keeps the link up. It may fail to turn a lease into a static address, and it needs an active profile.
    if toggles_dhcp || nmcli(["device", "reapply", link]).run().await.is_err() {
        nmcli(["--wait", "0", "connection", "up", "uuid", uuid, "ifname", link]).run().await?;
    }
    Ok(())
}

impl Profile {
    pub async fn of(link: &str) -> Result<Option<Self>> {
        if !unit_is_busy("NetworkManager.service").await? {
            return Ok(None);
        }
        let state = nmcli(["--fields", "GENERAL.STATE", "device", "show", link]).run().await?;
        let active = nmcli(["--fields", "DEVICE,UUID,FILENAME", "connection", "show", "--active"])
            .run()
            .await?;
        let ours = active
            .lines()
            .find_map(|line| line.strip_prefix(link)?.strip_prefix(':')?.split_once(':'));
        let Some((uuid, path)) = ours.filter(|_| !state.contains("externally")) else {
            return Ok(None);
        };
        let is_shared = active.lines().filter(|line| line.contains(uuid)).count() > 1;
        Ok(Some(Self {
            uuid: uuid.into(),
            path: path.into(),
            properties: properties(uuid).await?,
            is_shared,
        }))
    }

    fn get(&self, name: &str) -> &str {
        self.properties.get(name).map_or("", String::as_str)
    }

    pub fn addressing(&self) -> String {
        let names =
            ["ipv4", "ipv6"].map(|family| ADDRESSING.map(|name| format!("{family}.{name}")));
        names.as_flattened().iter().map(|name| self.get(name)).collect::<Vec<_>>().join("\n")
    }

    pub fn edit(&self, change: &Change) -> Result<Edits> {
        let family = if change.old.addr().is_ipv4() { "ipv4" } else { "ipv6" };
        let get = |name: &str| self.get(&format!("{family}.{name}"));
        let mut own = BTreeMap::from(ADDRESSING.map(|name| (name, change.substitute(get(name)))));
        let mut properties = Properties::new();
        match change.new {
            None => {
                let others = get("addresses").split(',').filter(|it| !change.is_old_address(it));
                own.insert("addresses", others.collect::<Vec<_>>().join(","));
                own.extend([("method", "auto".into()), ("gateway", String::new())]);
            }
            Some(new) if change.is_leased => {
                if get("method") != "auto" {
                    return Err(change.not_configured_in(self.path.display()));
                }
                ensure!(
                    !self.is_shared,
                    "the profile {} serves other links besides {}; give that link a profile of its own first",
                    self.get("connection.id"),
                    change.link
                );
                if self.get(INTERFACE).is_empty() {
                    properties.insert(INTERFACE.into(), change.link.clone());
                }
                if let (Some(mtu), "" | "0" | "auto") = (change.mtu, self.get(MTU)) {
                    properties.insert(MTU.into(), mtu.to_string());
                }
                let addresses = format!("{new},{}", get("addresses"));
                own.insert("addresses", addresses.trim_end_matches(',').into());
                own.extend([("method", "manual".into()), ("dns-search", change.search.join(","))]);
            }
            Some(_) => {}
        }
        own.extend(change.added_gateway().map(|gateway| ("gateway", gateway.to_string())));
        properties.extend(own.into_iter().map(|(name, value)| (format!("{family}.{name}"), value)));
        if !change.nameservers.is_empty() {
            let (v4, v6): (Vec<&std::net::IpAddr>, _) =
                change.nameservers.iter().partition(|it| it.is_ipv4());
            for (family, servers) in [("ipv4", v4), ("ipv6", v6)] {
                let is_off = ["disabled", "ignore", "link-local"]
                    .contains(&self.get(&format!("{family}.method")));
                ensure!(
                    servers.is_empty() || !is_off,
                    "{} has no {family} for the nameserver {}; leave that one out",
                    change.link,
                    joined(&servers, " ")
                );
                properties.insert(format!("{family}.dns"), joined(&servers, ","));
            }
        }
        properties.retain(|name, value| self.get(name) != value);
        let profile = self.path.starts_with("/etc").then(|| self.path.clone());
        Ok(Edits { properties, profile, ..Edits::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::built_in::network::change::tests::from_jumbo_dhcp;

    #[test]
    fn a_leases_mtu_is_written_down_unless_the_profile_has_one() {
        for (own, written) in [("auto", Some("9000")), ("1400", None)] {
            let properties = [("ipv4.method", "auto"), (MTU, own)];
            let profile = Profile {
                uuid: String::new(),
                path: PathBuf::new(),
                properties: properties.map(|(name, value)| (name.into(), value.into())).into(),
                is_shared: false,
            };
            let edits = profile.edit(&from_jumbo_dhcp()).unwrap();
            assert_eq!(edits.properties.get(MTU).map(String::as_str), written);
        }
    }
}
