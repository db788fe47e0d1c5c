//! Giving the service another name or address.

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;

use super::draft::Draft;
use super::layout::NODE_DIR;
use crate::distribution::with_address;
use crate::host;

/// These change with `node-ip` if they had one of its addresses. etcd listens at, and advertises, one of them.
const DEPENDENT_FLAGS: [&str; 3] = ["node-external-ip", "bind-address", "advertise-address"];

pub fn rename(draft: &mut Draft, wanted: &str) -> Result<()> {
    let config = draft.service()?.config;
    let name = config.value("node-name").map_or_else(host::hostname, str::to_owned).to_lowercase();
    let id = draft.disk.text(&Path::new(NODE_DIR).join("id"))?;
    let registers_as = if config.is_on("with-node-id") {
        id.map(|id| format!("{name}-{}", id.trim()))
    } else {
        Some(name)
    };
    if registers_as.as_deref() != Some(wanted) {
        draft.unset("with-node-id")?;
        draft.set("node-name", vec![wanted.to_owned()])?;
    }
    Ok(())
}

/// A dual-stack node keeps its addresses of the other family, and their order. `held` lists the host's addresses now.
pub fn set_address(draft: &mut Draft, new: IpAddr, held: &[IpAddr]) -> Result<()> {
    let config = draft.service()?.config;
    let given = |flag| config.values(flag).join(",");
    let addresses = |flag| {
        let all = given(flag);
        let parsed = all.split(',').filter_map(|address| address.trim().parse::<IpAddr>().ok());
        parsed.filter(|address| address.is_ipv4() == new.is_ipv4()).collect::<Vec<_>>()
    };
    // A `bind-address` that the host no longer has must have been the node's old address.
    let is_lost = |old: &IpAddr| !old.is_unspecified() && !old.is_loopback() && !held.contains(old);
    let mut old = addresses("node-ip");
    old.extend(addresses("bind-address").into_iter().filter(is_lost));

    draft.set("node-ip", vec![with_address(&given("node-ip"), new)])?;
    for flag in DEPENDENT_FLAGS {
        if addresses(flag).iter().any(|address| old.contains(address)) {
            draft.set(flag, vec![with_address(&given(flag), new)])?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_new_address(config: &str, new: &str) -> [String; 4] {
        let mut draft = Draft::of(&[
            ("/etc/systemd/system/k3s.service", "[Service]\nExecStart=/bin/k3s server\n"),
            ("/etc/rancher/k3s/config.yaml", config),
        ]);
        let new = new.parse().unwrap();
        set_address(&mut draft, new, &[new]).unwrap();
        let config = draft.service().unwrap().config;
        ["node-ip", "advertise-address", "bind-address", "node-external-ip"]
            .map(|flag| config.values(flag).join(","))
    }

    #[test]
    fn a_dual_stack_server_advertises_its_new_address() {
        let config = "node-ip: fd00::1,10.0.0.1\nadvertise-address: fd00:0::1\n\
                      bind-address: '::'\nnode-external-ip: [192.0.2.1, 'fd00::1']\n";
        assert_eq!(
            with_new_address(config, "fd00::2"),
            ["fd00::2,10.0.0.1", "fd00::2", "::", "192.0.2.1,fd00::2"]
        );
        assert_eq!(
            with_new_address(config, "10.0.0.2"),
            ["fd00::1,10.0.0.2", "fd00:0::1", "::", "192.0.2.1,fd00::1"]
        );
    }

    #[test]
    fn an_address_that_only_the_listener_pinned_is_replaced() {
        let config = "bind-address: 10.0.0.1\nadvertise-address: 10.0.0.1\n";
        assert_eq!(with_new_address(config, "10.0.0.2"), ["10.0.0.2", "10.0.0.2", "10.0.0.2", ""]);
    }
}
