//! k3s and RKE2. We do the uninstalling, because their scripts delete volumes and the operator's firewall rules.

mod address;
mod artifacts;
mod config;
mod draft;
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
mod tool;
mod uninstall;

use std::path::PathBuf;

use anyhow::Result;
use async_trait::async_trait;
use noderoll_proto::v1::export_settings::Recipient;
use noderoll_proto::v1::{Installation, Join, Settings, Uninstall};

use self::draft::Draft;
use self::server::Datastore;
use self::service::Service;
pub use self::settings::lends;
pub use self::tool::Tool;
use super::{Distribution, VendorScript, kubelet};
use crate::disk::{self, Disk};
use crate::etcd::Access;
use crate::journal::Log;
use crate::link::Agent;
use crate::system;

impl Tool {
    /// Whether its unit has said that it is ready.
    pub async fn has_started(self) -> Result<bool> {
        Ok(system::unit_state(&Service::on_host(self)?.unit.service()).await? == "active")
    }
}

#[async_trait]
impl Distribution for Tool {
    async fn detect(&self) -> Result<Option<Installation>> {
        let Some(service) = Service::installed(*self)? else { return Ok(None) };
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
        Ok(Service::installed(*self)?.and_then(|service| service.etcd()))
    }

    /// A server whose member was removed starts afresh, as a new member or a new cluster.
    async fn forbid_restart(&self) -> Result<()> {
        let service = Service::on_host(*self)?;
        service.remember()?;
        let unit = service.unit;
        disk::write(&disk::file(&unit.passing_drop_in(), 0o644, "[Service]\nRestart=no\n"))?;
        system::systemctl(["disable", &unit.service()]).await
    }

    /// A running node knows every server already, so this matters only for its next start.
    async fn repoint(&self, target: &str, log: &Log) -> Result<()> {
        let mut draft = Draft::new(*self, None, Disk::host());
        let config = draft.service()?.config;
        let url = super::pointed_at(config.value("server").unwrap_or_default(), target);
        draft.set("server", vec![url.clone()])?;
        draft.disk.written().try_for_each(disk::write)?;
        hardening::relabel(draft.disk.written().map(|file| PathBuf::from(&file.path))).await?;
        log.say(format!("{self} on {} names {url} now", crate::facts::hostname()));
        system::systemctl(["daemon-reload"]).await
    }

    async fn server_token(&self) -> Result<String> {
        Service::on_host(*self)?.server_token()
    }

    async fn stop(&self, _: &Log) -> Result<()> {
        let service = Service::on_host(*self)?;
        service.remember()?;
        system::systemctl(["disable", "--now", &service.unit.service()]).await?;
        system::remove_file(&service.unit.passing_drop_in())?;
        system::systemctl(["daemon-reload"]).await
    }

    async fn belongings(&self, entirely: bool) -> Result<Vec<PathBuf>> {
        match Service::installed(*self)? {
            None => Ok(Vec::new()),
            Some(service) if entirely => uninstall::everything(&service).await,
            Some(service) => service.identity(),
        }
    }

    async fn check_uninstall(&self, uninstall: &Uninstall) -> Result<()> {
        uninstall::check(*self, uninstall).await
    }

    async fn keep_copies(&self, log: &Log) -> Result<()> {
        uninstall::keep_copies(&Service::on_host(*self)?, log)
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

    async fn join(&self, join: &Join, agent: &Agent, log: &Log) -> Result<()> {
        join::run(*self, join, agent, log).await
    }
}
