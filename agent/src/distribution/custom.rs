//! A kubelet that no other distribution explains. The operator's hooks take it out and bring it back.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use async_trait::async_trait;
use noderoll_proto::v1::{Distribution as Kind, Installation, Join};

use super::{Distribution, kubelet};
use crate::journal::Log;
use crate::link::Agent;
use crate::system;

const NEEDS_HOOKS: &str = "noderoll does not know this host's distribution; give the Cluster `custom: {leave: HOOK, join: HOOK}`";

pub struct Custom;

#[async_trait]
impl Distribution for Custom {
    async fn detect(&self) -> Result<Option<Installation>> {
        let Some(process) = kubelet::running()? else { return Ok(None) };
        let installation = kubelet::installation(
            Path::new(&process.flag("kubeconfig").unwrap_or_default()),
            |name| process.flag(name),
        );
        let api_server = system::processes()?
            .into_iter()
            .find(|process| process.name == "kube-apiserver" && process.is_the_hosts_own());
        Ok(Some(Installation {
            distribution: Kind::Custom.into(),
            running: true,
            control_plane: api_server.is_some(),
            etcd_endpoints: super::endpoints(
                api_server.and_then(|process| process.flag("etcd-servers")),
            ),
            ..installation
        }))
    }

    async fn stop(&self, _: &Log) -> Result<()> {
        bail!(NEEDS_HOOKS)
    }

    async fn belongings(&self, _: bool) -> Result<Vec<PathBuf>> {
        Ok(Vec::new())
    }

    async fn check_join(&self, _: &Join) -> Result<()> {
        Ok(())
    }

    async fn join(&self, _: &Join, _: &Agent, _: &Log) -> Result<()> {
        bail!(NEEDS_HOOKS)
    }
}
