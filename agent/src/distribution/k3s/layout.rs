//! Where k3s and RKE2 keep their files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::service::Service;
use crate::host::disk::Disk;
use crate::host::files::{canonical, entries, file_name, files_below};
use crate::host::systemd::unit::{self, Unit};

pub const NODE_DIR: &str = "/etc/rancher/node";

/// These are under `server/`. etcd's files are named one by one, since `db/etcd` is often a mount or a symlink.
/// Snapshots, manifests and an SQLite database are beside these, and stay.
const MEMBERSHIP: [&str; 10] = [
    "db/etcd/member",
    "db/etcd/name",
    "db/etcd/config",
    "db/etcd/tombstone",
    "db/etcd-tmp",
    "tls",
    "cred",
    "token",
    "node-token",
    "agent-token",
];
/// RKE2 writes these static pods at every start.
const CONTROL_PLANE: [&str; 5] = [
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "cloud-controller-manager",
];

impl Service {
    /// Lists the files that tie the host to one Node of one cluster. Its images and containerd's templates are not
    /// among them.
    pub fn identity(&self) -> Result<Vec<PathBuf>> {
        let is_issued = |path: &PathBuf| {
            [".crt", ".key", ".kubeconfig", "-load-balancer.json"]
                .iter()
                .any(|end| file_name(path).ends_with(end))
        };
        let agent = self.data_dir().join("agent");
        let issued =
            entries(&agent)?.into_iter().chain(entries(agent.join("etc"))?).filter(is_issued);
        let written = ["etc/cni", "etc/flannel", "pod-manifests/kube-proxy.yaml"]
            .map(|path| agent.join(path));
        let password = Path::new(NODE_DIR).join("password");
        Ok(issued.chain(written).chain(self.membership()).chain([password]).collect())
    }

    pub fn certificates(&self) -> Result<Vec<PathBuf>> {
        let mut paths = entries(self.data_dir().join("agent"))?;
        if self.is_server() {
            paths.extend(entries(self.server_path("tls"))?);
            paths.extend(entries(self.server_path("tls/etcd"))?);
        }
        Ok(paths.into_iter().filter(|path| file_name(path).ends_with(".crt")).collect())
    }

    pub fn membership(&self) -> Vec<PathBuf> {
        if !self.is_server() {
            return Vec::new();
        }
        let pods = CONTROL_PLANE.map(|name| self.agent_path(&format!("pod-manifests/{name}.yaml")));
        MEMBERSHIP.iter().map(|path| self.server_path(path)).chain(pods).collect()
    }

    /// Lists the unit's files and the configuration files.
    pub fn start_files(&self, disk: &Disk) -> BTreeSet<PathBuf> {
        let unit = self.unit.files.iter().map(|(path, _)| path);
        let all = unit.chain(self.unit.own_environment_files()).chain(&self.config.files);
        all.filter(|path| disk.has(path)).cloned().collect()
    }

    /// Returns every unit that runs the same program, this one included.
    pub fn units(&self) -> Result<Vec<Unit>> {
        let mut units = Vec::new();
        for name in unit::names(&Disk::host(), self.flavor.name())? {
            let unit = Unit::load(&Disk::host(), &name)?;
            if unit.program() == self.unit.program() {
                units.push(unit);
            }
        }
        Ok(units)
    }

    /// Returns the killall script, and then the uninstall script.
    pub fn scripts(&self) -> [PathBuf; 2] {
        [format!("{}-killall.sh", self.flavor), self.flavor.uninstall_script(&self.unit.name)]
            .map(|name| self.unit.program().with_file_name(name))
    }

    /// Returns the symlinks to the program that the installer made.
    pub fn links(&self) -> impl Iterator<Item = PathBuf> {
        let program = self.unit.program();
        let links = ["crictl", "ctr", "kubectl"].map(|name| program.with_file_name(name));
        links.into_iter().filter(|link| link.is_symlink() && canonical(link) == canonical(program))
    }

    /// This directory holds RKE2's license and its sysctls for the CIS profile.
    pub fn share_dir(&self) -> PathBuf {
        let prefix = self.unit.program().ancestors().nth(2).unwrap_or(Path::new("/usr/local"));
        prefix.join("share").join(self.flavor.name())
    }

    /// Lists what a server applies to the cluster, or is told to skip. RKE2's own charts are left out, since it unpacks
    /// them at every start.
    pub fn manifests(&self) -> Result<BTreeSet<PathBuf>> {
        let mut manifests = files_below(&self.server_path("manifests"))?;
        for release in entries(self.data_dir().join("data"))? {
            for chart in entries(release.join("charts"))? {
                manifests.remove(&self.server_path("manifests").join(file_name(&chart)));
            }
        }
        Ok(manifests)
    }
}
