//! Which CNI networks are the pods'. podman and nerdctl use the same directories and the same plugins.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

use super::names::{CNI_CREDENTIALS, CNI_PLUGINS};
use crate::host::files::{canonical, entries, file_name};
use crate::host::network::is_pod_link;
use crate::host::state;

pub const CNI_CONFIG: &str = "/etc/cni/net.d";
pub const CNI_STATE: &str = "/var/lib/cni";
/// This directory of the agent's has a copy of each configuration file that was deleted.
pub(super) const COPIES: &str = "cni-config";
/// The configuration of these may be elsewhere, or in no file at all.
const USUAL_NETWORKS: [&str; 4] = ["cbr0", "cni-loopback", "k8s-pod-network", "kubenet"];
/// A file that is named after one of these came with it, even if it uses the pods' bridge.
const OTHER_TOOLS: [&str; 3] = ["crio", "nerdctl", "podman"];
const DEFAULT_BRIDGE: &str = "cni0";

/// The configuration of each of the pods' networks.
#[derive(Default)]
pub(super) struct PodNetworks(Vec<Value>);

impl PodNetworks {
    /// The copies count too, so that a cleaning that was cut short still knows the networks.
    pub(super) fn read() -> Result<Self> {
        let files = entries(CNI_CONFIG)?.into_iter().chain(entries(state::path(COPIES))?);
        let configs = files.map(|path| (read(&path), path));
        let ours = configs.filter(|(config, path)| is_for_pods(file_name(path), config));
        Ok(Self(ours.map(|(config, _)| config).collect()))
    }

    fn has(&self, name: &str) -> bool {
        USUAL_NETWORKS.contains(&name) || self.0.iter().any(|config| config["name"] == name)
    }

    pub(super) fn has_subnet(&self, subnet: &str) -> bool {
        self.0.iter().any(|config| config.to_string().contains(&format!("\"{subnet}\"")))
    }

    /// Lists the directories in which other runtimes' networks keep their addresses.
    pub(super) fn others(&self) -> Result<Vec<PathBuf>> {
        let mut networks = entries(canonical(CNI_STATE.as_ref()).join("networks"))?;
        networks.retain(|path| !self.has(file_name(path)));
        Ok(Vec::from_iter(networks))
    }

    /// Lists what is in `CNI_STATE`, and not there for the pods.
    pub(super) fn foreign_state(&self) -> Result<Vec<PathBuf>> {
        let top = canonical(CNI_STATE.as_ref());
        let mut foreign = self.others()?;
        for results in ["results", "cache/results"] {
            let cached = entries(top.join(results))?.into_iter();
            foreign.extend(cached.filter(|path| !self.has_result(file_name(path))));
        }
        for (directory, known) in [
            (top.join("cache"), &["results"][..]),
            (top, &["cache", "flannel", "multus", "networks", "results"]),
        ] {
            let inside = entries(directory)?.into_iter();
            foreign.extend(inside.filter(|path| !known.contains(&file_name(path))));
        }
        Ok(foreign)
    }

    /// A cached result is named `NETWORK-CONTAINER-INTERFACE`, and only the network's name has dashes.
    fn has_result(&self, name: &str) -> bool {
        name.rsplitn(3, '-').nth(2).is_some_and(|network| self.has(network))
    }

    /// Finds the pods' `CNI-*` chains in the output of `iptables-save`. A container's chain has a hash for a name, and
    /// the comments of its rules name its network.
    pub(super) fn chains(&self, dump: &str) -> BTreeSet<String> {
        let is_shared = |chain: &str| chain.starts_with("CNI-HOSTPORT-");
        let mut ours = BTreeSet::new();
        for rule in dump.lines().filter(|line| line.contains(" CNI-")) {
            let words = shlex::split(rule).unwrap_or_default();
            let network = words.iter().find_map(|word| {
                word.trim_start_matches("dnat ").strip_prefix("name: \"")?.split('"').next()
            });
            if network.is_some_and(|network| self.has(network)) {
                let chains = words.into_iter().filter(|word| word.starts_with("CNI-"));
                ours.extend(chains.filter(|chain| !is_shared(chain)));
            }
        }
        let declared = || dump.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next());
        // The chains for host ports serve every container that has one.
        if declared().all(|chain| !chain.starts_with("CNI-DN-") || ours.contains(chain)) {
            ours.extend(declared().filter(|chain| is_shared(chain)).map(str::to_owned));
        }
        ours
    }
}

/// Lists what is in `CNI_CONFIG`, and not there for the pods.
pub(super) fn foreign_config() -> Result<Vec<PathBuf>> {
    let mut foreign = Vec::new();
    for path in entries(canonical(CNI_CONFIG.as_ref()))? {
        let name = file_name(&path);
        if path.is_symlink() {
            foreign.push(path);
        } else if path.is_dir() {
            let inside = entries(&path)?;
            let is_ours = |it: &PathBuf| CNI_CREDENTIALS.has(&format!("{name}/{}", file_name(it)));
            if inside.iter().any(is_ours) {
                foreign.extend(inside.into_iter().filter(|it| !is_ours(it)));
            } else {
                foreign.push(path);
            }
        } else if !CNI_CREDENTIALS.has(name) && !is_for_pods(name, &read(&path)) {
            foreign.push(path);
        }
    }
    Ok(foreign)
}

/// Returns null for a file that is no JSON.
fn read(path: &Path) -> Value {
    fs::read(path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
}

/// Cilium disables another plugin's file by giving it a suffix. Any other suffix marks a copy that a person made.
fn is_for_pods(file: &str, config: &Value) -> bool {
    let parts = file.trim_end_matches(".cilium_bak").rsplit_once('.');
    let Some((stem, "conf" | "conflist" | "json")) = parts else { return false };
    let serves_pods = |plugin: &Value| match plugin["type"].as_str() {
        Some("bridge") => is_pod_link(plugin["bridge"].as_str().unwrap_or(DEFAULT_BRIDGE)),
        kind => kind.is_some_and(|kind| CNI_PLUGINS.has(kind)),
    };
    let mut plugins = config["plugins"].as_array().into_iter().flatten().chain([config]);
    let title = stem.trim_start_matches(|it: char| it.is_ascii_digit() || it == '-');
    !OTHER_TOOLS.iter().any(|tool| file.contains(tool))
        && (CNI_PLUGINS.has(title) || plugins.any(serves_pods))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_network_is_the_pods_by_its_plugin_or_its_bridge() {
        let list = |plugin: Value| json!({"plugins": [plugin, {"type": "portmap"}]});
        for (file, config, expected) in [
            ("10-site.conflist", list(json!({"type": "calico"})), true),
            ("10-site.conf", json!({"type": "bridge"}), true),
            ("10-kindnet.conflist", list(json!({"type": "ptp"})), true),
            ("10-flannel.conflist.cilium_bak", Value::Null, true),
            ("10-calico.conflist.orig", list(json!({"type": "calico"})), false),
            ("20-storage.conflist", list(json!({"type": "macvlan"})), false),
            ("30-office.conf", json!({"type": "bridge", "bridge": "br-office"}), false),
            ("100-crio-bridge.conf", json!({"type": "bridge", "bridge": "cni0"}), false),
        ] {
            assert_eq!(is_for_pods(file, &config), expected, "{file}");
        }
    }

    #[test]
    fn the_chains_for_host_ports_stay_while_another_runtime_has_one() {
        let port = |network: &str, chain: &str| {
            format!(
                ":{chain} - [0:0]\n-A CNI-HOSTPORT-DNAT -m comment --comment \"dnat name: \\\"{network}\\\" id: \\\"1\\\"\" -j {chain}\n"
            )
        };
        let chains = |dump: &str| Vec::from_iter(PodNetworks::default().chains(dump));
        let pods = ":CNI-ADMIN - [0:0]\n:CNI-HOSTPORT-DNAT - [0:0]\n".to_owned()
            + &port("cbr0", "CNI-DN-1a");
        assert_eq!(chains(&pods), ["CNI-DN-1a", "CNI-HOSTPORT-DNAT"]);
        assert_eq!(chains(&(pods + &port("podman", "CNI-DN-2b"))), ["CNI-DN-1a"]);
    }
}
