//! The program that manages a link: finding it, editing its settings, and having it take them up.

mod ifupdown;
mod netplan;
mod network_manager;
mod networkd;
mod yaml;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

pub use self::network_manager::Properties;
use super::Texts;
use super::change::Change;
use super::text::without_comments;
use crate::host::command::Command;
use crate::host::files::{entries, file_name, read_text};

#[derive(Clone, Serialize, Deserialize)]
pub enum Manager {
    #[serde(rename = "networkd")]
    Networkd,
    /// It holds the manager that it generates files for.
    #[serde(rename = "netplan")]
    Netplan(Box<Manager>),
    /// It holds the UUID of the link's profile.
    #[serde(rename = "NetworkManager")]
    Profile(String),
    /// It holds the link and its aliases, each as `PHYSICAL=LOGICAL`.
    #[serde(rename = "ifupdown")]
    Ifupdown(Vec<String>),
}

/// A link's settings, as its manager has them.
pub enum Settings {
    Networkd(networkd::Network),
    Netplan(netplan::Definition, Manager),
    Profile(network_manager::Profile),
    Ifupdown(ifupdown::Interfaces),
}

#[derive(Default)]
pub struct Edits {
    pub texts: Texts,
    /// NetworkManager is told these, and writes its profile in whichever format it has.
    pub properties: Properties,
    pub profile: Option<PathBuf>,
}

impl Settings {
    /// NetworkManager comes last, since it also shows a profile for a link that another program has set up.
    pub async fn of(link: &str) -> Result<Self> {
        if let Some(path) = networkd::file_of(link).await? {
            return Ok(match netplan::Definition::behind(&path)? {
                Some(definition) => Self::Netplan(definition, Manager::Networkd),
                None => Self::Networkd(networkd::Network::read(path)?),
            });
        }
        if let Some(interfaces) = ifupdown::Interfaces::of(link)? {
            return Ok(Self::Ifupdown(interfaces));
        }
        let Some(profile) = network_manager::Profile::of(link).await? else {
            bail!(
                "none of systemd-networkd, netplan, NetworkManager and ifupdown manages {link}; change it with a hook"
            )
        };
        Ok(match netplan::Definition::behind(&profile.path)? {
            Some(definition) => Self::Netplan(definition, Manager::Profile(profile.uuid)),
            None => Self::Profile(profile),
        })
    }

    pub fn manager(&self) -> Manager {
        match self {
            Self::Networkd(_) => Manager::Networkd,
            Self::Netplan(_, renderer) => Manager::Netplan(Box::new(renderer.clone())),
            Self::Profile(profile) => Manager::Profile(profile.uuid.clone()),
            Self::Ifupdown(interfaces) => Manager::Ifupdown(interfaces.names.clone()),
        }
    }

    /// Returns those that set addresses and routes, as a text to search.
    pub fn addressing(&self) -> String {
        without_comments(&match self {
            Self::Networkd(network) => network.addressing(),
            Self::Netplan(definition, _) => definition.addressing(),
            Self::Profile(profile) => profile.addressing(),
            Self::Ifupdown(interfaces) => interfaces.addressing(),
        })
    }

    pub fn edit(&self, change: &Change) -> Result<Edits> {
        let texts = match self {
            Self::Networkd(network) => network.edit(change)?,
            Self::Netplan(definition, _) => definition.edit(change)?,
            Self::Ifupdown(interfaces) => interfaces.edit(change)?,
            Self::Profile(profile) => return profile.edit(change),
        };
        Ok(Edits { texts, ..Edits::default() })
    }
}

impl Manager {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Networkd => "systemd-networkd",
            Self::Netplan(_) => "netplan",
            Self::Profile(_) => "NetworkManager",
            Self::Ifupdown(_) => "ifupdown",
        }
    }

    /// Returns the values that these properties have now.
    pub async fn current(&self, properties: &Properties) -> Result<Properties> {
        let Self::Profile(uuid) = self else { return Ok(Properties::new()) };
        let mut current = network_manager::properties(uuid).await?;
        current.retain(|name, _| properties.contains_key(name));
        Ok(current)
    }

    /// Does what must be done while the files are still the old ones.
    pub async fn release(&self) -> Result<()> {
        match self {
            Self::Ifupdown(names) => ifupdown::release(names).await,
            _ => Ok(()),
        }
    }

    /// Has the link take up its settings, without deleting a bond or a bridge and the VLANs on it.
    pub async fn activate(
        &self,
        link: &str,
        properties: &Properties,
        toggles_dhcp: bool,
    ) -> Result<()> {
        match self {
            Self::Networkd => networkd::activate(link).await,
            // `netplan apply` would restart NetworkManager, and take all of its links down.
            Self::Netplan(renderer) => {
                Command::new("netplan").arg("generate").run().await?;
                Box::pin(renderer.activate(link, properties, toggles_dhcp)).await
            }
            Self::Profile(uuid) => {
                network_manager::activate(uuid, link, properties, toggles_dhcp).await
            }
            Self::Ifupdown(names) => ifupdown::activate(names).await,
        }
    }
}

/// Reads the files with that suffix, in the order of their names. One in a later directory hides its namesakes.
fn read_layered(
    directories: impl IntoIterator<Item = PathBuf>,
    suffix: &str,
) -> Result<Vec<(PathBuf, String)>> {
    let mut by_name = BTreeMap::new();
    for directory in directories {
        for path in entries(directory)? {
            let name = file_name(&path).to_owned();
            if name.ends_with(suffix) && !name.starts_with('.') {
                let text = read_text(&path)?.unwrap_or_default();
                by_name.insert(name, (path, text));
            }
        }
    }
    Ok(by_name.into_values().collect())
}
