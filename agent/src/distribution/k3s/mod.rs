//! k3s and RKE2. The agent uninstalls them itself, since their scripts delete volumes and the operator's firewall
//! rules.

mod address;
pub mod artifacts;
mod config;
mod draft;
mod flavor;
mod hardening;
mod join;
mod layout;
mod originals;
mod plan;
mod server;
mod service;
mod settings;
mod start;
mod supervisor;
mod token;
mod uninstall;
mod upkeep;

use std::path::PathBuf;

use anyhow::Result;
use async_trait::async_trait;
use noderoll_proto::v1::export_settings::Recipient;
use noderoll_proto::v1::{Installation, Join, Settings, Uninstall};

use self::draft::Draft;
pub use self::flavor::Flavor;
use self::server::Datastore;
use self::service::Service;
pub use self::settings::is_exported;
use super::{ArtifactSource, Distribution, VendorScript, kubelet};
use crate::etcd::Access;
use crate::host::disk::{self, Disk};
use crate::host::systemd::{self, systemctl};
use crate::host::{self, files, selinux};
use crate::journal::Log;

impl Flavor {
    /// Returns true once its unit has told systemd that it is ready.
    pub async fn has_started(self) -> Result<bool> {
        Ok(systemd::unit_state(&Service::on_host(self)?.unit.service()).await? == "active")
    }
}

#[async_trait]
impl Distribution for Flavor {
    async fn detect(&self) -> Result<Option<Installation>> {
        let Some(service) = Service::installed(*self)? else { return Ok(None) };
        let config = &service.config;
        let data_dir = service.data_dir();
        let program = service.unit.program();
        Ok(Some(Installation {
            etcd_service: false,
            distribution: self.distribution().into(),
            version: if program.exists() {
                super::version(program, &["--version"]).await?
            } else {
                String::new()
            },
            control_plane: service.has_run_as_server() && !config.is_on("disable-apiserver"),
            etcd: service.datastore() == Datastore::Embedded,
            etcd_endpoints: service.etcd_endpoints(),
            sql_datastore: matches!(service.datastore(), Datastore::Sql | Datastore::Sqlite),
            running: systemd::unit_is_busy(&service.unit.service()).await?,
            node_name: service.node_name().unwrap_or_default(),
            server: config.value("server").unwrap_or_default().to_owned(),
            data_dir: data_dir.display().to_string(),
            kubelet_dir: config.kubelet_flag("root-dir").unwrap_or(kubelet::DEFAULT_DIR).to_owned(),
            runtime_socket: kubelet::socket_path(config.value("container-runtime-endpoint")),
        }))
    }

    async fn etcd(&self) -> Result<Option<Access>> {
        Ok(Service::installed(*self)?.and_then(|service| service.etcd()))
    }

    fn certificates(&self) -> Result<Vec<PathBuf>> {
        Service::on_host(*self)?.certificates()
    }

    /// If it restarted after its member was removed, a server would come up as a new member or a new cluster.
    async fn forbid_restart(&self) -> Result<()> {
        let service = Service::on_host(*self)?;
        service.record_unit()?;
        let unit = service.unit;
        files::write(unit.temporary_drop_in(), 0o644, "[Service]\nRestart=no\n")?;
        systemctl(["disable", &unit.service()]).await.map(drop)
    }

    /// A running node knows every server already, so this matters only for its next start.
    async fn repoint(&self, target: &str, log: &Log) -> Result<()> {
        let mut draft = Draft::new(*self, None, Disk::host());
        let config = draft.service()?.config;
        let url = super::pointed_at(config.value("server").unwrap_or_default(), target);
        draft.set("server", vec![url.clone()])?;
        draft.disk.written().try_for_each(disk::write)?;
        selinux::relabel(draft.disk.written().map(|file| PathBuf::from(&file.path))).await?;
        log.say(format!("{self} on {} names {url} now", host::hostname()));
        systemd::reload().await
    }

    async fn server_token(&self) -> Result<String> {
        Service::on_host(*self)?.server_token()
    }

    async fn restart_kubelet(&self) -> Result<()> {
        systemd::restart(&Service::on_host(*self)?.unit.service()).await
    }

    async fn stop(&self, _: &Log) -> Result<()> {
        let service = Service::on_host(*self)?;
        service.record_unit()?;
        systemctl(["disable", "--now", &service.unit.service()]).await?;
        files::remove_file(&service.unit.temporary_drop_in())?;
        systemd::reload().await
    }

    async fn owned_paths(&self, entirely: bool) -> Result<Vec<PathBuf>> {
        match Service::installed(*self)? {
            None => Ok(Vec::new()),
            Some(service) if entirely => uninstall::everything(&service).await,
            Some(service) => service.identity(),
        }
    }

    async fn check_uninstall(&self, uninstall: &Uninstall) -> Result<()> {
        uninstall::check(*self, uninstall).await
    }

    async fn back_up(&self, log: &Log) -> Result<()> {
        uninstall::back_up(&Service::on_host(*self)?, log)
    }

    async fn vendor_script(&self) -> Result<VendorScript> {
        uninstall::vendor_script(&Service::on_host(*self)?)
    }

    async fn export(&self, recipient: Recipient) -> Result<Settings> {
        settings::export(*self, recipient).await
    }

    async fn check_join(&self, join: &Join) -> Result<()> {
        join::check(*self, join).await
    }

    async fn join(&self, join: &Join, source: &dyn ArtifactSource, log: &Log) -> Result<()> {
        join::run(*self, join, source, log).await
    }
}
