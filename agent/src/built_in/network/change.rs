//! What a request means for the node's link, whichever program manages it, and why it may be refused.

use std::fmt;
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;

use super::link::{Address, Link};
use super::request::Request;
use super::resolver::Resolver;
use super::text::{self, joined, mentions};

/// An Ethernet link has this unless something sets another.
const USUAL_MTU: u32 = 1500;

#[derive(Clone, Debug)]
pub struct Change {
    pub link: String,
    pub old: IpNet,
    pub old_gateway: Option<IpAddr>,
    /// The old address is not in the link's configuration, so DHCP must have given it.
    pub is_leased: bool,
    /// `None` asks for DHCP.
    pub new: Option<IpNet>,
    pub gateway: Option<IpAddr>,
    /// The configuration does not name the old gateway, so the new one is added to it.
    pub adds_gateway: bool,
    /// An added default route keeps this rank among those of other links.
    pub metric: Option<u32>,
    /// If this is empty, they stay as they are.
    pub nameservers: Vec<IpAddr>,
    /// These came with the lease, and are written down in its place.
    pub search: Vec<String>,
    /// This may have come with the lease too. It is written down unless the link's settings have one.
    pub mtu: Option<u32>,
}

/// Finds the node's link, and the address on it that is to be replaced.
pub fn locate<'a>(
    request: &Request,
    links: &'a [Link],
    primary: Option<IpAddr>,
) -> Result<(&'a Link, &'a Address)> {
    let holder = |address| links.iter().find_map(|link| Some((link, link.holds(address)?)));
    let node = request.node_address.or(primary).context("the host has no address")?;
    let (link, held) = holder(node)
        .or_else(|| holder(request.address?))
        .with_context(|| format!("no link of the host has the node's address, {node}"))?;
    let like = request.address.or(request.gateway).unwrap_or(held.local);
    let old = if like.is_ipv4() == held.local.is_ipv4() {
        held
    } else {
        // A virtual address has no network around it, and comes last.
        let rank = |it: &&Address| (it.dynamic, it.prefixlen == it.net().max_prefix_len());
        let other = link.holds(like).or(link.addresses_like(like).min_by_key(rank));
        other
            .with_context(|| format!("{} has no address of the same family as {like}", link.name))?
    };
    if let Some((other, wanted)) = request.address.and_then(holder) {
        ensure!(
            wanted.local == old.local,
            "{} is on {} already, as a second or virtual address; choose another, or leave `network` out to have the node use it",
            wanted.local,
            other.name
        );
    }
    Ok((link, old))
}

impl Change {
    /// `configuration` is the text of the link's settings. Returns `None` if the link is as it should be.
    pub fn decide(
        request: &Request,
        links: &[Link],
        (link, held): (&Link, &Address),
        configuration: &str,
        resolver: &Resolver,
    ) -> Result<Option<Self>> {
        let (name, old) = (&link.name, held.net());
        let is_leased = held.dynamic || !mentions(configuration, held.local);
        let route = link.default_routes(held.local).next();
        let old_gateway = route.and_then(|route| route.gateway);
        let rival = links
            .iter()
            .find(|other| other.name != *name && other.default_routes(held.local).next().is_some());
        let mut change = Self {
            link: name.clone(),
            old,
            old_gateway,
            is_leased,
            new: None,
            gateway: None,
            adds_gateway: false,
            metric: rival.and(route).map(|route| route.metric),
            nameservers: Vec::new(),
            search: Vec::new(),
            mtu: None,
        };
        if request.dhcp {
            ensure!(
                is_leased || held.local.is_ipv4(),
                "`address: auto` is for IPv4, and the node has {old}"
            );
            return Ok((!is_leased).then_some(change));
        }
        if is_leased {
            require_plain_lease(request, link, held, old_gateway)?;
            change.nameservers.clone_from(&resolver.nameservers);
            change.search.clone_from(&resolver.search);
            change.mtu = (link.mtu != USUAL_MTU).then_some(link.mtu);
        }
        if !request.nameservers.is_empty() && request.nameservers != resolver.nameservers {
            change.nameservers.clone_from(&request.nameservers);
        }
        if let (Some(_), None, Some(rival)) = (request.gateway, route, rival) {
            bail!(
                "the default route is on {}, and the node's address on {name}; leave `gateway` out",
                rival.name
            );
        }
        let length = request.prefix_length.unwrap_or(old.prefix_len());
        let new = IpNet::new(request.address.unwrap_or(held.local), length)
            .with_context(|| format!("{length} is too long a prefix for {}", held.local))?;
        change.new = Some(new);
        change.gateway = request.gateway.or(old_gateway);
        let is_written = old_gateway.is_some_and(|it| !is_leased && mentions(configuration, it));
        change.adds_gateway = !is_written && (is_leased || change.gateway != old_gateway);
        if !is_leased && new == old && change.gateway == old_gateway {
            return Ok((!change.nameservers.is_empty()).then_some(change));
        }
        change.require_reachable_routers(link, new, configuration)?;
        Ok(Some(change))
    }

    fn require_reachable_routers(
        &self,
        link: &Link,
        new: IpNet,
        configuration: &str,
    ) -> Result<()> {
        let is_reserved = |address: IpAddr| {
            let is_edge = [new.network(), new.broadcast()].contains(&address);
            address.is_ipv4() && new.prefix_len() < 31 && is_edge
        };
        ensure!(
            !is_reserved(new.addr()),
            "{new} is the network's own or its broadcast address; choose another"
        );
        let is_near = |router: IpAddr| {
            let mut others = link.addresses.iter().filter(|it| it.local != self.old.addr());
            matches!(router, IpAddr::V6(it) if it.is_unicast_link_local())
                || new.contains(&router)
                || others.any(|it| it.net().contains(&router))
        };
        // A router outside the old network too is reached by a setting of its own, such as `onlink`.
        let is_lost = |router: IpAddr| self.old.contains(&router) && !is_near(router);
        if let Some(gateway) = self.gateway {
            ensure!(gateway != new.addr(), "{gateway} is the gateway's address; choose another");
            let is_kept = self.gateway == self.old_gateway && !self.is_leased;
            ensure!(
                is_near(gateway) && !is_reserved(gateway) || is_kept && !is_lost(gateway),
                "the gateway {gateway} is no host of the network {}; set `gateway` or `prefixLength` under `network`",
                new.trunc()
            );
        }
        for route in link.routes.iter().filter(|route| route.gateway != self.old_gateway) {
            if let Some(router) = route.gateway {
                ensure!(
                    !(is_lost(router) && mentions(configuration, router)),
                    "the route to {} goes through {router}, which is outside {}; change or remove that route first",
                    route.dst,
                    new.trunc()
                );
            }
        }
        Ok(())
    }

    /// Puts the new address, network and gateway in place of the old ones, as in a route or a routing rule.
    pub fn substitute(&self, setting: &str) -> String {
        let (old, Some(new)) = (self.old, self.new) else { return setting.to_owned() };
        text::replace_addresses(setting, |found, length| {
            let is_network = length == Some(old.prefix_len());
            let with_length = |address: IpAddr| match length {
                Some(_) if is_network => format!("{address}/{}", new.prefix_len()),
                Some(length) => format!("{address}/{length}"),
                None => address.to_string(),
            };
            let replacement = match self.gateway {
                _ if found == old.addr() => new.addr(),
                Some(gateway) if Some(found) == self.old_gateway => gateway,
                _ if found == old.network() && is_network => new.network(),
                _ if found == old.broadcast() && length.is_none() => new.broadcast(),
                _ => return None,
            };
            let is_same = replacement == found && old.prefix_len() == new.prefix_len();
            (!is_same).then(|| with_length(replacement))
        })
    }

    pub fn is_old_address(&self, setting: &str) -> bool {
        mentions(setting, self.old.addr())
    }

    pub fn is_old_gateway(&self, setting: &str) -> bool {
        self.old_gateway.is_some_and(|gateway| mentions(setting, gateway))
    }

    pub fn added_gateway(&self) -> Option<IpAddr> {
        if self.adds_gateway { self.gateway } else { None }
    }

    /// The refusal of an address that is neither in `place` nor from DHCP.
    pub fn not_configured_in(&self, place: impl fmt::Display) -> anyhow::Error {
        anyhow::anyhow!(
            "{} on {} is not set by {place}; if it is a virtual address or was added by hand, put the node's own address there first",
            self.old.addr(),
            self.link
        )
    }
}

/// A fixed address ends the lease, so all that came with it must be something that we write down.
fn require_plain_lease(
    request: &Request,
    link: &Link,
    held: &Address,
    gateway: Option<IpAddr>,
) -> Result<()> {
    let (name, old) = (&link.name, held.local);
    ensure!(
        old.is_ipv4() && (held.dynamic || link.addresses_like(old).count() == 1),
        "{old} on {name} is neither in the link's configuration nor an IPv4 lease; if it is the node's own, make it a static address first"
    );
    ensure!(
        request.address.is_some(),
        "{name} takes its settings from DHCP; change them on the DHCP server, or give the node an `address` under `overrides`"
    );
    let mut leased = link.routes.iter().filter(|route| route.protocol == "dhcp");
    if let Some(route) =
        leased.find(|it| it.gateway.is_some_and(|via| via.is_ipv4() && Some(via) != gateway))
    {
        bail!(
            "the route to {} comes from DHCP, and would be lost; make it a static route first",
            route.dst
        );
    }
    Ok(())
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let old = self.old;
        let mut parts = Vec::new();
        match self.new {
            None => parts.push(format!("address {old} -> DHCP")),
            Some(new) if self.is_leased => parts.push(format!("address {old} (DHCP) -> {new}")),
            Some(new) if new != old => parts.push(format!("address {old} -> {new}")),
            Some(_) => {}
        }
        if let Some(gateway) = self.gateway.filter(|it| Some(*it) != self.old_gateway) {
            let old = self.old_gateway.map_or("none".into(), |it| it.to_string());
            parts.push(format!("gateway {old} -> {gateway}"));
        }
        if !self.nameservers.is_empty() {
            parts.push(format!("nameservers {}", joined(&self.nameservers, " ")));
        }
        parts.extend(self.mtu.map(|mtu| format!("MTU {mtu}")));
        write!(f, "{} on {}", parts.join(", "), self.link)
    }
}

#[cfg(test)]
pub mod tests {
    use super::super::link::Route;
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    /// eth0 moves from 10.0.0.5/24 by way of 10.0.0.1, to 10.9.0.7/16 by way of 10.9.0.1.
    pub fn moved() -> Change {
        Change {
            link: "eth0".into(),
            old: "10.0.0.5/24".parse().unwrap(),
            old_gateway: Some(ip("10.0.0.1")),
            is_leased: false,
            new: "10.9.0.7/16".parse().ok(),
            gateway: Some(ip("10.9.0.1")),
            adds_gateway: false,
            metric: None,
            nameservers: Vec::new(),
            search: Vec::new(),
            mtu: None,
        }
    }

    pub fn from_dhcp() -> Change {
        let (nameservers, search) = (vec![ip("10.0.0.53")], vec!["example.com".into()]);
        Change { is_leased: true, adds_gateway: true, nameservers, search, ..moved() }
    }

    pub fn from_jumbo_dhcp() -> Change {
        Change { mtu: Some(9000), ..from_dhcp() }
    }

    pub fn to_dhcp() -> Change {
        Change { new: None, gateway: None, ..moved() }
    }

    fn link(name: &str, addresses: &[&str], routes: &[(&str, &str)]) -> Link {
        let address = |text: &&str| {
            let net: IpNet = text.parse().unwrap();
            let (local, prefixlen, scope) = (net.addr(), net.prefix_len(), "global".into());
            Address { local, prefixlen, scope, dynamic: false, tentative: false }
        };
        let route = |(dst, via): &(&str, &str)| Route {
            dst: (*dst).into(),
            gateway: Some(ip(via)),
            ..Route::default()
        };
        let (addresses, routes) =
            (addresses.iter().map(address).collect(), routes.iter().map(route).collect());
        Link { name: name.into(), addresses, routes, mtu: USUAL_MTU, ..Link::default() }
    }

    fn decision(links: &[Link], configuration: &str, address: &str, gateway: &str) -> String {
        let request = Request {
            node_address: Some(ip("10.0.0.5")),
            address: address.parse().ok(),
            gateway: gateway.parse().ok(),
            ..Request::default()
        };
        let decided = locate(&request, links, None).and_then(|place| {
            Change::decide(&request, links, place, configuration, &Resolver::default())
        });
        decided
            .map_or_else(|it| it.to_string(), |it| it.map_or("nothing".into(), |it| it.to_string()))
    }

    #[test]
    fn the_nodes_own_address_changes_or_the_reason_is_given() {
        let addresses = ["10.0.0.9/32", "10.0.0.5/24", "fd00::9/128", "fd00::5/64"];
        let routes = [("default", "10.0.0.1"), ("10.5.0.0/16", "10.0.0.2"), ("default", "fe80::1")];
        let links = [link("eth0", &addresses, &routes)];
        let written = "10.0.0.5/24 10.0.0.1 fd00::5/64";
        for (address, gateway, expected) in [
            ("10.0.0.6", "", "address 10.0.0.5/24 -> 10.0.0.6/24 on eth0"),
            ("fd00::6", "", "address fd00::5/64 -> fd00::6/64 on eth0"),
            ("", "10.0.0.254", "gateway 10.0.0.1 -> 10.0.0.254 on eth0"),
            ("10.0.0.5", "10.0.0.1", "nothing"),
            (
                "10.9.0.6",
                "10.9.0.1",
                "address 10.0.0.5/24 -> 10.9.0.6/24, gateway 10.0.0.1 -> 10.9.0.1",
            ),
            ("10.9.0.6", "", "the gateway 10.0.0.1 is no host of the network 10.9.0.0/24"),
            ("10.0.0.6", "10.9.0.1", "the gateway 10.9.0.1 is no host of the network 10.0.0.0/24"),
            ("10.0.0.9", "", "10.0.0.9 is on eth0 already"),
            ("10.0.0.1", "", "10.0.0.1 is the gateway's address"),
            ("10.0.0.255", "", "10.0.0.255/24 is the network's own or its broadcast address"),
        ] {
            let said = decision(&links, written, address, gateway);
            assert!(said.starts_with(expected), "{address} {gateway}: {said}");
        }
        let with_route = decision(&links, &format!("{written} 10.0.0.2"), "10.9.0.6", "10.9.0.1");
        assert!(with_route.starts_with("the route to 10.5.0.0/16 goes through 10.0.0.2"));
        assert!(
            decision(&links, "", "10.0.0.6", "").contains("neither in the link's configuration")
        );
    }

    #[test]
    fn a_lease_ends_only_for_a_fixed_address_and_a_second_default_route_is_never_added() {
        let mut links = [link(
            "eth0",
            &["10.0.0.5/24"],
            &[("default", "10.0.0.1"), ("10.5.0.0/16", "10.0.0.2")],
        )];
        links[0].addresses[0].dynamic = true;
        assert_eq!(
            decision(&links, "", "10.0.0.5", ""),
            "address 10.0.0.5/24 (DHCP) -> 10.0.0.5/24 on eth0"
        );
        links[0].mtu = 9000;
        assert!(decision(&links, "", "10.0.0.5", "").ends_with("/24, MTU 9000 on eth0"));
        assert!(decision(&links, "", "", "10.0.0.2").contains("change them on the DHCP server"));
        links[0].routes[1].protocol = "dhcp".into();
        assert!(decision(&links, "", "10.0.0.6", "").contains("10.5.0.0/16 comes from DHCP"));

        let links =
            [link("eth0", &["10.0.0.5/24"], &[]), link("wan", &[], &[("default", "192.0.2.1")])];
        assert!(
            decision(&links, "10.0.0.5", "", "10.0.0.1").starts_with("the default route is on wan")
        );
    }

    #[test]
    fn routes_and_rules_follow() {
        assert_eq!(
            moved().substitute(
                "10.0.0.5/24 10.0.0.5/32 10.0.0.0/24 10.0.0.0/8 10.0.0.1 10.0.0.10 10.0.0.255"
            ),
            "10.9.0.7/16 10.9.0.7/32 10.9.0.0/16 10.0.0.0/8 10.9.0.1 10.0.0.10 10.9.255.255"
        );
    }
}
