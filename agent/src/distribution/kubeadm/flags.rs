//! The flags that kubeadm gives the kubelet, which a join must give it again.

use std::collections::BTreeMap;

use anyhow::Result;

use super::server::{self, StaticPod};
use crate::host::{files, state};

pub const FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
pub const INSTANCE_CONFIG: &str = "/var/lib/kubelet/instance-config.yaml";
/// Operators pin the kubelet's address or name in these files.
pub const EXTRA_FLAGS: [&str; 2] = ["/etc/default/kubelet", "/etc/sysconfig/kubelet"];
/// This file holds the kubelet's flags while the host is out of its cluster.
pub const SAVED: &str = "kubeadm.json";
pub const RUNTIME: &str = "container-runtime-endpoint";
/// A server's join needs these two of its API server's flags, which are kept among the kubelet's.
pub const ADVERTISED: &str = "advertise-address";
pub const PORT: &str = "secure-port";
/// These flags identify one host, so no other host is given them.
pub const HOST_SPECIFIC: [&str; 5] =
    [ADVERTISED, "hostname-override", "node-ip", "node-labels", "provider-id"];

pub type Flags = BTreeMap<String, String>;

/// Changes or removes `--name=value` and `--name value` in an environment file, and nothing else.
pub fn edit_flag(text: &str, name: &str, change: impl Fn(&str) -> Option<String>) -> String {
    let edit = |line: &str| {
        if line.trim_start().starts_with('#') {
            return None;
        }
        let (before, rest) = line.split_once(&format!("--{name}"))?;
        let rest = rest.strip_prefix(['=', ' '])?;
        let quoted = ['"', '\''].into_iter().find_map(|it| rest.strip_prefix(it)?.split_once(it));
        let end = rest.find([' ', '"', '\'', '\r', '\n']).unwrap_or(rest.len());
        let (value, after) = quoted.unwrap_or(rest.split_at(end));
        Some(match change(value) {
            Some(new) if new == value => line.to_owned(),
            Some(new) => format!("{before}--{name}={new}{after}"),
            None => format!("{}{after}", before.trim_end()),
        })
    };
    text.split_inclusive('\n').map(|line| edit(line).unwrap_or_else(|| line.to_owned())).collect()
}

/// An empty file is what a power cut has left of a join.
pub fn as_written() -> Result<Option<String>> {
    Ok(files::read_text(FLAGS)?.filter(|text| !text.is_empty()))
}

/// Returns the flags that kubeadm gave the kubelet, or the saved ones if the host has left.
pub fn read() -> Result<Flags> {
    let Some(text) = as_written()? else {
        return Ok(state::read(SAVED)?.unwrap_or_default());
    };
    let words = text.split_once('=').map_or("", |(_, value)| value.trim().trim_matches('"'));
    let mut flags = Flags::new();
    for flag in words.split_whitespace().filter_map(|word| word.strip_prefix("--")) {
        let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
        flags.insert(name.into(), value.into());
    }
    if let Some(socket) = files::read_yaml(INSTANCE_CONFIG)["containerRuntimeEndpoint"].as_str() {
        flags.insert(RUNTIME.into(), socket.into());
    }
    let api_server = StaticPod::read(server::API_SERVER)?;
    let saved = state::read::<Flags>(SAVED)?.unwrap_or_default();
    for name in [ADVERTISED, PORT] {
        let value =
            api_server.as_ref().and_then(|pod| pod.flag(name)).or_else(|| saved.get(name).cloned());
        flags.extend(value.map(|value| (name.to_owned(), value)));
    }
    Ok(flags)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::distribution::with_address;

    #[test]
    fn a_pinned_address_changes_and_all_else_stays() {
        let file =
            "# --node-ip=10.0.0.1\r\nKUBELET_EXTRA_ARGS=\"--v=2 --node-ip 10.0.0.1,fd00::1\"\r\n";
        let edited =
            edit_flag(file, "node-ip", |old| Some(with_address(old, "10.9.9.9".parse().unwrap())));
        assert_eq!(
            edited,
            "# --node-ip=10.0.0.1\r\nKUBELET_EXTRA_ARGS=\"--v=2 --node-ip=10.9.9.9,fd00::1\"\r\n"
        );
        let tainted = "A=\"--v=2 --register-with-taints=a:NoSchedule\"\n";
        assert_eq!(edit_flag(tainted, "register-with-taints", |_| None), "A=\"--v=2\"\n");
    }
}
