//! The host's links as the kernel has them now.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::host::command::{Command, find_program};
use crate::host::network::is_pod_link;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Link {
    #[serde(rename = "ifname")]
    pub name: String,
    pub link_type: String,
    pub mtu: u32,
    #[serde(rename = "addr_info")]
    pub addresses: Vec<Address>,
    #[serde(skip)]
    pub routes: Vec<Route>,
}

#[derive(Clone, Deserialize)]
pub struct Address {
    pub local: IpAddr,
    pub prefixlen: u8,
    pub scope: String,
    /// It has a lifetime, as one from DHCP or a router's advertisement has.
    #[serde(default)]
    pub dynamic: bool,
    /// IPv6 has not yet found it to be free.
    #[serde(default)]
    pub tentative: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Route {
    pub dst: String,
    pub gateway: Option<IpAddr>,
    pub dev: String,
    /// `None` is the main table.
    pub table: Option<String>,
    pub protocol: String,
    pub metric: u32,
}

impl Address {
    pub fn net(&self) -> IpNet {
        IpNet::new(self.local, self.prefixlen).unwrap_or_else(|_| self.local.into())
    }
}

impl Link {
    pub fn holds(&self, address: IpAddr) -> Option<&Address> {
        self.addresses.iter().find(|held| held.local == address)
    }

    /// Lists its global addresses of the same family as `like`.
    pub fn addresses_like(&self, like: IpAddr) -> impl Iterator<Item = &Address> {
        let global = self.addresses.iter().filter(|held| held.scope == "global");
        global.filter(move |held| held.local.is_ipv4() == like.is_ipv4())
    }

    /// Lists its default routes of the same family as `like`, the preferred one first.
    pub fn default_routes(&self, like: IpAddr) -> impl Iterator<Item = &Route> {
        self.routes.iter().filter(move |route| {
            let is_alike = route.gateway.is_some_and(|it| it.is_ipv4() == like.is_ipv4());
            route.dst == "default" && route.table.is_none() && is_alike
        })
    }
}

/// Leaves out the links of pod networks, of which kube-proxy's holds the address of every Service.
pub async fn all() -> Result<Vec<Link>> {
    let mut links: Vec<Link> = listing(&["address", "show"]).await?;
    links.retain(|link| !is_pod_link(&link.name));
    for family in ["-4", "-6"] {
        for route in listing::<Route>(&[family, "route", "show", "table", "all"]).await? {
            if let Some(link) = links.iter_mut().find(|link| link.name == route.dev) {
                link.routes.push(route);
            }
        }
    }
    Ok(links)
}

pub async fn named(name: &str) -> Result<Link> {
    let link = all().await?.into_iter().find(|link| link.name == name);
    link.with_context(|| format!("the host has no link {name}"))
}

pub fn ip() -> Result<Command> {
    Ok(Command::new(find_program("ip", &[]).context("the host has no `ip`; install iproute2")?))
}

async fn listing<T: DeserializeOwned>(arguments: &[&str]) -> Result<Vec<T>> {
    let output = ip()?.arg("-json").args(arguments).run().await?;
    let output = if output.trim().is_empty() { "[]" } else { &output };
    serde_json::from_str(output).context("cannot read what `ip -json` prints; upgrade iproute2")
}
