//! k3s and RKE2 on lab hosts: the stand-in in `standins/k3s`, or the real ones where variables name them.
//!
//! `docs/testing.md` lists the variables.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::json;

use crate::{Cluster, Host, Lab, repository};

const SERVER_TOKEN: &str = "the-labs-server-token";

/// What a real kubelet and containerd need in a lab host. The stand-in has the same built in.
const LAB_CONFIG: &str = "\
snapshotter: native
pause-image: registry.k8s.io/pause:3.10.1
kube-proxy-arg+: [conntrack-max-per-core=0]
kubelet-arg+:
  - image-gc-high-threshold=100
  - eviction-hard=nodefs.available<0%
";
/// Kubernetes 1.31 and later. An older kubelet does not know the flag.
const CGROUP_V1: &str = "  - fail-cgroupv1=false\n";
const CONTAINERD_TEMPLATE: &str = include_str!("../lab/manifests/k3s-containerd.tmpl");
/// The lab has no images for these. Those that stay are never ready, and are in no one's way.
const ADD_ONS_OFF: &str = "disable: [traefik, metrics-server]\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    K3s,
    Rke2,
}

impl Tool {
    pub fn name(self) -> &'static str {
        match self {
            Self::K3s => "k3s",
            Self::Rke2 => "rke2",
        }
    }

    pub fn default_data_dir(self) -> String {
        format!("/var/lib/rancher/{}", self.name())
    }

    fn named_by_variable(self, part: &str) -> Option<PathBuf> {
        env::var_os(format!("NODEROLL_LAB_{}_{part}", self.name().to_uppercase()))
            .map(PathBuf::from)
    }

    pub fn is_real(self) -> bool {
        self.named_by_variable("BINARY").is_some()
    }

    /// Copies the program, its installer and the air-gap images to a host, and runs nothing.
    ///
    /// The stand-in then installs with `/root/installer/install k3s agent` or `/root/installer/install rke2`.
    pub fn unpack(self, lab: &Lab, host: &Host, data_dir: &str) -> Result<()> {
        let read = |path: PathBuf| {
            fs::read(&path).with_context(|| format!("could not read {}", path.display()))
        };
        let stand_in = |file: &str| read(repository("tests/standins/k3s").join(file));
        let name = self.name();
        for script in ["install", "killall", "uninstall"] {
            host.write_executable(&format!("/root/installer/{script}"), stand_in(script)?)?;
        }
        if let Some(installer) = self.named_by_variable("INSTALLER") {
            host.write_executable("/root/installer/upstream", read(installer)?)?;
        }
        match (self, self.named_by_variable("BINARY")) {
            (Self::K3s, Some(binary)) => {
                host.write_executable("/usr/local/bin/k3s", read(binary)?)?;
            }
            (Self::Rke2, Some(tarball)) => {
                host.write("/root/installer/rke2.linux-amd64.tar.gz", read(tarball)?)?;
                host.sh("cd /root/installer; sha256sum rke2.linux-* >sha256sum-amd64.txt")?;
            }
            (_, None) => {
                let version = format!("v{}", lab.kubernetes_version());
                let program = String::from_utf8(stand_in("program")?)?;
                let program = program.replace("@VERSION@", &version);
                host.write_executable(&format!("/usr/local/bin/{name}"), program)?;
            }
        }
        let images = format!("{data_dir}/agent/images");
        host.sh(&format!("install -m 644 -Dt '{images}' /opt/images/{{pause,busybox}}.tar"))?;
        if let Some(archive) = self.named_by_variable("IMAGES") {
            let file = archive.file_name().unwrap_or_default().display().to_string();
            host.write(&format!("{images}/{file}"), read(archive)?)?;
        }
        if self.is_real() {
            let is_recent = self == Self::Rke2 || minor_version(host, self)? >= 31;
            let config = format!("{LAB_CONFIG}{}", if is_recent { CGROUP_V1 } else { "" });
            host.write(&format!("/etc/rancher/{name}/config.yaml.d/10-lab.yaml"), config)?;
        }
        if self.is_real() && self == Self::K3s {
            let template = format!("{data_dir}/agent/etc/containerd/config.toml.tmpl");
            host.write(&template, CONTAINERD_TEMPLATE)?;
        }
        Ok(())
    }

    /// Puts an unpacked RKE2's two units in place, and starts neither.
    pub fn install_units(self, host: &Host) -> Result<()> {
        host.sh(&format!("INSTALL_RKE2_ARTIFACT_PATH=/root/installer {}", self.installer()))
            .map(drop)
    }

    fn installer(self) -> String {
        match self.named_by_variable("INSTALLER") {
            Some(_) => "/root/installer/upstream".to_owned(),
            None => format!("/root/installer/install {}", self.name()),
        }
    }

    /// Installs and starts an unpacked `role`. `variables` are shell assignments.
    ///
    /// RKE2's installer takes neither arguments nor variables, so they go where its operators put them.
    fn install(self, host: &Host, role: &str, variables: &str, arguments: &str) -> Result<()> {
        let script = match self {
            Self::K3s => {
                let installer = self.installer();
                format!("{variables} INSTALL_K3S_SKIP_DOWNLOAD=true {installer} {role} {arguments}")
            }
            Self::Rke2 => {
                if !arguments.is_empty() {
                    host.write(
                        &format!("/etc/systemd/system/rke2-{role}.service.d/override.conf"),
                        format!(
                            "[Service]\nExecStart=\nExecStart=/usr/local/bin/rke2 {role} {arguments}\n"
                        ),
                    )?;
                }
                self.install_units(host)?;
                format!(
                    "printf '%s\\n' {variables} >/etc/default/rke2-{role}
                     systemctl -q enable --now rke2-{role}"
                )
            }
        };
        host.sh(&script).map(drop)
    }
}

/// How a worker is set up, beyond its server and token, which it gets as variables.
#[derive(Default)]
pub struct WorkerSetup<'a> {
    /// Where its images go, if the other fields name a custom data directory.
    pub data_dir: Option<&'a str>,
    /// The text of `config.yaml`.
    pub config: &'a str,
    /// Shell assignments, such as `K3S_NODE_NAME=a`.
    pub variables: &'a str,
    /// Shell words for the unit's command line.
    pub arguments: &'a str,
}

/// A cluster whose workers join with k3s or RKE2.
#[derive(Clone)]
pub struct K3sCluster {
    pub tool: Tool,
    pub cluster: Cluster,
    /// The server's token, which outlasts any test.
    pub token: String,
}

impl K3sCluster {
    /// Forms a cluster of one server, as [`Cluster::form_named`] does.
    pub fn form(lab: &Lab, tool: Tool, name: &str, pod_network: u8, server: &Host) -> Result<Self> {
        if !tool.is_real() {
            return Self::beside(tool, &Cluster::form_named(lab, name, pod_network, server, &[])?);
        }
        let token = start_server(lab, tool, server, &format!("10.{pod_network}.0.0/16"))?;
        let kubeconfig = format!("/etc/rancher/{0}/{0}.yaml", tool.name());
        let cluster = Cluster::adopt(lab, name, server, &kubeconfig)?;
        cluster.wait_ready(server.name())?;
        Ok(Self { tool, cluster, token })
    }

    /// Forms the cluster `default` of several servers. The first is its founder, and has no token in its settings.
    pub fn with_embedded_etcd(lab: &Lab, tool: Tool, servers: &[Host]) -> Result<Self> {
        let (name, (founder, others)) =
            (tool.name(), servers.split_first().context("it needs a server")?);
        for server in servers {
            tool.unpack(lab, server, &tool.default_data_dir())?;
            server.write(&format!("/etc/rancher/{name}/config.yaml.d/20-lab.yaml"), ADD_ONS_OFF)?;
        }
        tool.install(founder, "server", "", if tool == Tool::K3s { "--cluster-init" } else { "" })?;
        let kubeconfig = format!("/etc/rancher/{name}/{name}.yaml");
        let cluster = Cluster::adopt(lab, "default", founder, &kubeconfig)?;
        if !tool.is_real() {
            cluster.start_pod_network(244)?;
        }
        let token = founder.sh(&format!("cat {}/server/token", tool.default_data_dir()))?;
        let k3s = Self { tool, cluster, token };
        for server in others {
            tool.install(server, "server", &k3s.variables(), "")?;
        }
        servers.iter().try_for_each(|server| k3s.cluster.wait_ready(server.name()))?;
        Ok(k3s)
    }

    /// Starts the stand-in's supervisor on the control plane of a kubeadm cluster.
    pub fn beside(tool: Tool, cluster: &Cluster) -> Result<Self> {
        let token = start_server(cluster.lab(), tool, cluster.server(), "")?;
        // These workers run a kube-proxy of their own.
        let key = "node.kubernetes.io/instance-type";
        let elsewhere = json!({"key": key, "operator": "NotIn", "values": ["k3s", "rke2"]});
        let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [elsewhere]}]});
        let pod = json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}});
        let patch = json!({"spec": {"template": {"spec": pod}}}).to_string();
        cluster.kubectl(&["-n", "kube-system", "patch", "ds/kube-proxy", "-p", &patch])?;
        Ok(Self { tool, cluster: cluster.clone(), token })
    }

    /// All from 1.27 on do, and the last patch releases of a few before.
    pub fn takes_bootstrap_tokens(&self) -> Result<bool> {
        Ok(minor_version(self.cluster.server(), self.tool)? >= 27)
    }

    /// The URL through which workers join.
    pub fn url(&self) -> String {
        let port = if self.tool == Tool::K3s { 6443 } else { 9345 };
        format!("https://{}:{port}", self.cluster.server().address())
    }

    fn variables(&self) -> String {
        let prefix = self.tool.name().to_uppercase();
        format!("{prefix}_URL={} {prefix}_TOKEN={}", self.url(), self.token)
    }

    /// Installs a worker whose Node is called `node`, and waits until that is Ready.
    pub fn join(&self, host: &Host, node: &str, setup: &WorkerSetup<'_>) -> Result<()> {
        let (name, default) = (self.tool.name(), self.tool.default_data_dir());
        self.tool.unpack(self.cluster.lab(), host, setup.data_dir.unwrap_or(&default))?;
        if !setup.config.is_empty() {
            host.write(&format!("/etc/rancher/{name}/config.yaml"), setup.config)?;
        }
        let variables = format!("{} {}", self.variables(), setup.variables);
        self.tool.install(host, "agent", &variables, setup.arguments)?;
        self.cluster.wait_ready(node)
    }
}

fn minor_version(host: &Host, tool: Tool) -> Result<u32> {
    let said = host.sh(&format!("{} --version", tool.name()))?;
    Ok(said.split('.').nth(1).with_context(|| format!("no version in {said}"))?.parse()?)
}

/// Gives the server's token in its long form.
fn start_server(lab: &Lab, tool: Tool, server: &Host, pod_network: &str) -> Result<String> {
    let data_dir = tool.default_data_dir();
    tool.unpack(lab, server, &data_dir)?;
    server.write(
        &format!("/etc/rancher/{}/config.yaml", tool.name()),
        format!(
            "token: {SERVER_TOKEN}\ncluster-cidr: '{pod_network}'\n\
             node-taint: [node-role.kubernetes.io/control-plane:NoSchedule]\n{ADD_ONS_OFF}"
        ),
    )?;
    tool.install(server, "server", "", "")?;
    server.sh(&format!("cat {data_dir}/server/token"))
}
