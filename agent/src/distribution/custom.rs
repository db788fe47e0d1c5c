//! A kubelet that belongs to no known distribution. It leaves and joins through the operator's hooks.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use async_trait::async_trait;
use noderoll_proto::v1::{Distribution as Kind, Installation, Join};

use super::{ArtifactSource, Distribution, kubelet};
use crate::host::process;
use crate::journal::Log;

const NEEDS_HOOKS: &str = "noderoll does not know this host's distribution; give the Cluster `custom: {leave: HOOK, join: HOOK}`";

pub struct Custom;

#[async_trait]
impl Distribution for Custom {
    async fn detect(&self) -> Result<Option<Installation>> {
        let Some(process) = kubelet::running()? else { return Ok(None) };
        let kubeconfig = process.flag("kubeconfig").unwrap_or_default();
        let api_server = process::named("kube-apiserver")?.next();
        Ok(Some(Installation {
            distribution: Kind::Custom.into(),
            running: true,
            control_plane: api_server.is_some(),
            etcd_endpoints: super::endpoints(api_server.and_then(|it| it.flag("etcd-servers"))),
            ..kubelet::installation(Path::new(&kubeconfig), |name| process.flag(name))
        }))
    }

    async fn stop(&self, _: &Log) -> Result<()> {
        bail!(NEEDS_HOOKS)
    }

    async fn owned_paths(&self, _: bool) -> Result<Vec<PathBuf>> {
        Ok(Vec::new())
    }

    async fn check_join(&self, _: &Join) -> Result<()> {
        Ok(())
    }

    async fn join(&self, _: &Join, _: &dyn ArtifactSource, _: &Log) -> Result<()> {
        bail!(NEEDS_HOOKS)
    }
}
