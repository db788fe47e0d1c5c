//! Giving the service another name or address.

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;

use super::draft::Draft;
use super::layout::NODE_DIR;
use crate::distribution::with_address;
use crate::facts;

/// These follow `node-ip` where they had one of its addresses. etcd listens at, and advertises, one of them.
const FOLLOWERS: [&str; 3] = ["node-external-ip", "bind-address", "advertise-address"];

pub fn rename(draft: &mut Draft, wanted: &str) -> Result<()> {
    let config = draft.service()?.config;
    let name = config.value("node-name").map_or_else(facts::hostname, str::to_owned).to_lowercase();
    let registers_as = match draft.disk.text(&Path::new(NODE_DIR).join("id"))? {
        _ if !config.is_on("with-node-id") => Some(name),
        id => id.map(|id| format!("{name}-{}", id.trim())),
    };
    if registers_as.as_deref() != Some(wanted) {
        draft.unset("with-node-id")?;
        draft.set("node-name", vec![wanted.to_owned()])?;
    }
    Ok(())
}

/// A dual-stack node keeps its addresses of the other family, and their order. `held` is what the host has now.
pub fn renumber(draft: &mut Draft, new: IpAddr, held: &[IpAddr]) -> Result<()> {
    let config = draft.service()?.config;
    let given = |flag| config.values(flag).join(",");
    let addresses = |flag| {
        let all = given(flag);
        let parsed = all.split(',').filter_map(|address| address.trim().parse::<IpAddr>().ok());
        parsed.filter(|address| address.is_ipv4() == new.is_ipv4()).collect::<Vec<_>>()
    };
    // Nothing can be bound to an address that the host has lost, so such a one was the node's too.
    let is_lost = |old: &IpAddr| !old.is_unspecified() && !old.is_loopback() && !held.contains(old);
    let mut old = addresses("node-ip");
    old.extend(addresses("bind-address").into_iter().filter(is_lost));

    draft.set("node-ip", vec![with_address(&given("node-ip"), new)])?;
    for flag in FOLLOWERS {
        if addresses(flag).iter().any(|address| old.contains(address)) {
            draft.set(flag, vec![with_address(&given(flag), new)])?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn renumbered(config: &str, new: &str) -> [String; 4] {
        let mut draft = Draft::of(&[
            ("/etc/systemd/system/k3s.service", "[Service]\nExecStart=/bin/k3s server\n"),
            ("/etc/rancher/k3s/config.yaml", config),
        ]);
        let new = new.parse().unwrap();
        renumber(&mut draft, new, &[new]).unwrap();
        let config = draft.service().unwrap().config;
        ["node-ip", "advertise-address", "bind-address", "node-external-ip"]
            .map(|flag| config.values(flag).join(","))
    }

    #[test]
    fn a_dual_stack_server_advertises_its_new_address() {
        let config = "node-ip: fd00::1,10.0.0.1\nadvertise-address: fd00:0::1\n\
                      bind-address: '::'\nnode-external-ip: [192.0.2.1, 'fd00::1']\n";
        assert_eq!(
            renumbered(config, "fd00::2"),
            ["fd00::2,10.0.0.1", "fd00::2", "::", "192.0.2.1,fd00::2"]
        );
        assert_eq!(
            renumbered(config, "10.0.0.2"),
            ["fd00::1,10.0.0.2", "fd00:0::1", "::", "192.0.2.1,fd00::1"]
        );
    }

    #[test]
    fn an_address_that_only_the_listener_pinned_is_replaced() {
        let config = "bind-address: 10.0.0.1\nadvertise-address: 10.0.0.1\n";
        assert_eq!(renumbered(config, "10.0.0.2"), ["10.0.0.2", "10.0.0.2", "10.0.0.2", ""]);
    }
}
