//! k3s and RKE2. We do the uninstalling, because their scripts delete volumes and the operator's firewall rules.

mod config;
mod edit;
mod join;
mod server;
mod settings;
mod tool;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use noderoll_proto::v1::export_settings::Recipient;
use noderoll_proto::v1::{Installation, Join, Settings};

use self::config::Config;
use self::server::Datastore;
pub use self::settings::lends;
pub use self::tool::Tool;
use super::{Distribution, Hazard, VendorScript, kubelet};
use crate::cleanup::real;
use crate::disk::{self, Disk};
use crate::etcd::Access;
use crate::journal::Log;
use crate::link::Agent;
use crate::system::{self, entries, file_name};
use crate::systemd::unit::{self, Unit};

const NODE_DIR: &str = "/etc/rancher/node";

/// One service of k3s or RKE2, and the configuration that it starts with.
struct Service {
    tool: Tool,
    unit: Unit,
    config: Config,
    is_server: bool,
}

impl Service {
    /// The role is in the command, not in the unit's name. RKE2 installs a unit for each role.
    fn find(tool: Tool, disk: &Disk) -> Result<Option<Self>> {
        let mut services = Vec::new();
        for name in unit::names(disk, tool.name())? {
            let unit = Unit::load(disk, &name)?;
            let role = unit
                .command
                .iter()
                .skip(1)
                .find(|word| matches!(word.text.as_str(), "server" | "agent"));
            if let Some(role) = role.filter(|_| file_name(unit.program()) == tool.name()) {
                services.push(Self {
                    tool,
                    is_server: role.text == "server",
                    config: Config::load(disk, tool, &unit)?,
                    unit,
                });
            }
        }
        let was_a_server = |service: &Self| service.data_dir().join("server").exists();
        Ok(services.into_iter().min_by_key(|service| {
            (!service.unit.is_enabled(), service.is_server != was_a_server(service))
        }))
    }

    fn on_host(tool: Tool) -> Result<Self> {
        Self::find(tool, &Disk::host())?
            .with_context(|| format!("{tool} is not installed on this host"))
    }

    fn data_dir(&self) -> PathBuf {
        real(
            &self
                .config
                .value("data-dir")
                .map_or_else(|| self.tool.default_data_dir(), PathBuf::from),
        )
    }

    fn node_name(&self) -> Option<String> {
        kubelet::node_name(&std::fs::read(self.data_dir().join("agent/client-kubelet.crt")).ok()?)
    }

    /// The killall script, and then the uninstall script.
    fn scripts(&self) -> [PathBuf; 2] {
        let uninstaller = if self.tool == Tool::K3s { &self.unit.name } else { self.tool.name() };
        [format!("{}-killall.sh", self.tool), format!("{uninstaller}-uninstall.sh")]
            .map(|name| self.unit.program().with_file_name(name))
    }

    /// All that ties the host to one Node of one cluster. Its images and containerd's templates are beside these.
    fn identity(&self) -> Result<Vec<PathBuf>> {
        let agent = self.data_dir().join("agent");
        let is_issued = |path: &PathBuf| {
            [".crt", ".key", ".kubeconfig", "-load-balancer.json"]
                .iter()
                .any(|end| file_name(path).ends_with(end))
        };
        let issued =
            entries(&agent)?.into_iter().chain(entries(agent.join("etc"))?).filter(is_issued);
        let written = ["etc/cni", "etc/flannel", "pod-manifests/kube-proxy.yaml"]
            .map(|path| agent.join(path));
        Ok(issued
            .chain(written)
            .chain(self.membership())
            .chain([Path::new(NODE_DIR).join("password")])
            .collect())
    }

    /// As much as the vendor's script removes, but for volumes. The unit comes last, since all else is found through it.
    fn everything(&self) -> Result<Vec<PathBuf>> {
        let (program, data) = (self.unit.program(), self.data_dir());
        let mut paths: Vec<_> = ["agent", "bin", "data"].map(|part| data.join(part)).into();
        paths.extend(self.membership());
        paths.extend(entries(data.join("storage"))?.is_empty().then(|| data.join("storage")));
        paths.extend([
            self.tool.config_dir(),
            NODE_DIR.into(),
            format!("/usr/local/share/{}", self.tool).into(),
        ]);
        paths.extend(
            ["crictl", "ctr", "kubectl"]
                .map(|name| program.with_file_name(name))
                .into_iter()
                .filter(|link| link.is_symlink() && real(link) == real(program)),
        );
        paths.extend(self.scripts().into_iter().chain([program.to_owned()]));
        for name in unit::names(&Disk::host(), self.tool.name())? {
            let unit = Unit::load(&Disk::host(), &name)?;
            if unit.program() == program {
                paths.extend(unit.own_environment_files().cloned());
                paths.extend([format!("/etc/systemd/system/{name}.service.d").into()]);
                paths.extend(unit.files.first().map(|(path, _)| path.clone()));
            }
        }
        Ok(paths)
    }
}

impl Tool {
    /// Whether its unit has said that it is ready.
    pub async fn has_started(self) -> Result<bool> {
        Ok(system::unit_state(&Service::on_host(self)?.unit.service()).await? == "active")
    }
}

#[async_trait]
impl Distribution for Tool {
    async fn detect(&self) -> Result<Option<Installation>> {
        let Some(service) = Service::find(*self, &Disk::host())? else { return Ok(None) };
        let (config, data_dir, program) =
            (&service.config, service.data_dir(), service.unit.program());
        Ok(Some(Installation {
            etcd_service: false,
            distribution: self.distribution().into(),
            version: if program.exists() {
                super::version(program, &["--version"]).await?
            } else {
                String::new()
            },
            control_plane: service.has_served() && !config.is_on("disable-apiserver"),
            etcd: service.datastore() == Datastore::Embedded,
            etcd_endpoints: service.etcd_endpoints(),
            sql_datastore: matches!(service.datastore(), Datastore::Sql | Datastore::Sqlite),
            running: system::unit_is_busy(&service.unit.service()).await?,
            node_name: service.node_name().unwrap_or_default(),
            server: config.value("server").unwrap_or_default().to_owned(),
            data_dir: data_dir.display().to_string(),
            kubelet_dir: config.kubelet_flag("root-dir").unwrap_or(kubelet::DEFAULT_DIR).to_owned(),
            runtime_socket: config
                .value("container-runtime-endpoint")
                .unwrap_or_default()
                .trim_start_matches("unix://")
                .to_owned(),
        }))
    }

    async fn etcd(&self) -> Result<Option<Access>> {
        Ok(Service::find(*self, &Disk::host())?.and_then(|service| service.etcd()))
    }

    /// A server whose member was removed starts afresh, as a new member or a new cluster.
    async fn forbid_restart(&self) -> Result<()> {
        let unit = Service::on_host(*self)?.unit;
        disk::write(&disk::file(&unit.passing_drop_in(), 0o644, "[Service]\nRestart=no\n"))?;
        system::systemctl(["disable", &unit.service()]).await
    }

    /// A running node knows every server already, so this matters only for its next start.
    async fn repoint(&self, target: &str, log: &Log) -> Result<()> {
        let (mut disk, config) = (Disk::host(), Service::on_host(*self)?.config);
        let url = super::pointed_at(config.value("server").unwrap_or_default(), target);
        edit::set(*self, &mut disk, "server", vec![url.clone()])?;
        disk.written().try_for_each(disk::write)?;
        log.say(format!("{self} on {} names {url} now", crate::facts::hostname()));
        system::systemctl(["daemon-reload"]).await
    }

    async fn server_token(&self) -> Result<String> {
        Service::on_host(*self)?.server_token()
    }

    async fn stop(&self, _: &Log) -> Result<()> {
        let unit = Service::on_host(*self)?.unit;
        system::systemctl(["disable", "--now", &unit.service()]).await?;
        system::remove_file(&unit.passing_drop_in())?;
        system::systemctl(["daemon-reload"]).await
    }

    async fn belongings(&self, entirely: bool) -> Result<Vec<PathBuf>> {
        let Some(service) = Service::find(*self, &Disk::host())? else { return Ok(Vec::new()) };
        if entirely { service.everything() } else { service.identity() }
    }

    async fn vendor_script(&self) -> Result<VendorScript> {
        let service = Service::on_host(*self)?;
        let [_, script] = service.scripts();
        ensure!(
            system::is_executable(&script),
            "it has no {}; leave `uninstall: Script` out",
            script.display()
        );
        ensure!(
            *self != Self::K3s || system::find_program("tailscale", &[]).is_none(),
            "the vendor's script would clear the routes that Tailscale advertises"
        );
        let mut command = system::command(script, [""; 0]);
        // It knows of a custom directory in no other way.
        command.env(self.variable("DATA_DIR"), service.data_dir());
        let directories = vec![
            service.data_dir(),
            self.default_data_dir(),
            self.config_dir(),
            kubelet::DEFAULT_DIR.into(),
        ];
        Ok(VendorScript {
            command,
            hazard: Hazard {
                directories,
                words: &["KUBE-", "CNI-", "flannel", "cali-", "cali:", "CILIUM_"],
            },
        })
    }

    async fn export(&self, recipient: Recipient) -> Result<Settings> {
        settings::export(*self, recipient).await
    }

    async fn check_join(&self, join: &Join) -> Result<()> {
        join::Plan::make(*self, join)?.check(join).await
    }

    async fn join(&self, join: &Join, agent: &Agent, log: &Log) -> Result<()> {
        join::Plan::make(*self, join)?.carry_out(join, agent, log).await
    }
}
