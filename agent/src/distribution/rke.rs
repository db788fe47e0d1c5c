//! RKE, alone or under Rancher: everything is a Docker container, and `rke` or Rancher's agent creates them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use bollard::Docker;
use bollard::models::{
    ContainerCreateBody, ContainerSummary, ContainerSummaryStateEnum, ContainerUpdateBody,
    HostConfig, RestartPolicy, RestartPolicyNameEnum,
};
use bollard::query_parameters::{CreateContainerOptions, CreateImageOptions};
use futures::TryStreamExt;
use noderoll_proto::v1::invitation::Invitation;
use noderoll_proto::v1::{Distribution as Kind, Installation, Join, RancherInvitation};

use super::{Distribution, Hazard, kubelet, rancher};
use crate::cleanup::containers::{self, POD_LABEL, RANCHER_LABEL, RKE_LABEL, label};
use crate::etcd::Access;
use crate::journal::Log;
use crate::link::Agent;
use crate::{facts, system};

/// A fixed name, so that a second attempt finds the container of the first.
const REGISTRATION: &str = "rancher-agent";

pub struct Rke;

#[async_trait]
impl Distribution for Rke {
    async fn detect(&self) -> Result<Option<Installation>> {
        let all = containers::docker_containers().await?;
        let part = |name| all.iter().find(|container| label(container, RKE_LABEL) == Some(name));
        let Some(kubelet) = part("kubelet") else { return Ok(None) };
        let flag = |name: &str| flag_of(kubelet, name);
        let by_rancher = all.iter().any(|container| {
            label(container, RANCHER_LABEL).is_some() && label(container, POD_LABEL).is_none()
        });
        Ok(Some(Installation {
            distribution: if by_rancher { Kind::RancherDocker } else { Kind::Rke }.into(),
            version: kubelet
                .image
                .as_deref()
                .and_then(|image| image.rsplit_once(':'))
                .map(|(_, tag)| tag.to_owned())
                .unwrap_or_default(),
            control_plane: part("kube-apiserver").is_some(),
            etcd: part("etcd").is_some(),
            etcd_endpoints: super::endpoints(
                part("kube-apiserver").and_then(|it| flag_of(it, "etcd-servers")),
            ),
            running: matches!(
                kubelet.state,
                Some(ContainerSummaryStateEnum::RUNNING | ContainerSummaryStateEnum::RESTARTING)
            ),
            ..kubelet::installation(Path::new(&flag("kubeconfig").unwrap_or_default()), flag)
        }))
    }

    async fn etcd(&self) -> Result<Option<Access>> {
        let all = containers::docker_containers().await?;
        let member = all.iter().find(|container| label(container, RKE_LABEL) == Some("etcd"));
        Ok(member.map(|member| Access::by_flags(|name| flag_of(member, name))))
    }

    /// Rancher's agent goes first, or it would start the kubelet again.
    async fn stop(&self, log: &Log) -> Result<()> {
        let (docker, all) = (docker().await?, containers::docker_containers().await?);
        let agents = all.iter().filter(|container| label(container, RANCHER_LABEL).is_some());
        let kubelets =
            all.iter().filter(|container| label(container, RKE_LABEL) == Some("kubelet"));
        for (id, container) in agents
            .chain(kubelets)
            .filter_map(|container| Some((container.id.as_deref()?, container)))
        {
            let name = containers::name(container).unwrap_or(id);
            log.say(format!("stopping the container {name}"));
            let never = ContainerUpdateBody {
                restart_policy: restart(RestartPolicyNameEnum::NO),
                ..Default::default()
            };
            docker
                .update_container(id, never)
                .await
                .and(docker.stop_container(id, None).await)
                .with_context(|| format!("cannot stop {name}"))?;
        }
        Ok(())
    }

    async fn belongings(&self, _: bool) -> Result<Vec<PathBuf>> {
        Ok(["/etc/kubernetes/ssl", "/etc/kubernetes/.tmp", "/var/lib/rancher/rke/log"]
            .map(PathBuf::from)
            .into())
    }

    fn hazard(&self) -> Hazard {
        Hazard {
            directories: ["/etc/kubernetes", "/etc/cni", "/opt/cni", "/var/lib/cni", "/run/calico"]
                .map(PathBuf::from)
                .into(),
            words: &[],
        }
    }

    async fn check_join(&self, _: &Join) -> Result<()> {
        docker().await.map(drop)
    }

    async fn join(&self, join: &Join, _: &Agent, log: &Log) -> Result<()> {
        let docker = docker().await?;
        match super::invitation(join) {
            Some(Invitation::Rke(rke)) => {
                // A name is for `rke` to resolve, from where it runs.
                let is_ours = rke
                    .address
                    .parse()
                    .map_or(true, |address| facts::addresses().contains(&address));
                ensure!(
                    is_ours,
                    "cluster.yml would give the node {}, which is not this host's address; set `address` under `overrides`",
                    rke.address
                );
                log.say("Docker is running; `rke up` does the rest");
                Ok(())
            }
            Some(Invitation::Rancher(invitation)) => register(&docker, join, invitation, log).await,
            _ => bail!("the invitation is neither RKE's nor Rancher's"),
        }
    }
}

async fn register(
    docker: &Docker,
    join: &Join,
    invitation: &RancherInvitation,
    log: &Log,
) -> Result<()> {
    let image = &invitation.image;
    if docker.inspect_image(image).await.is_err() {
        log.say(format!("pulling {image}"));
        let options = CreateImageOptions { from_image: Some(image.clone()), ..Default::default() };
        docker
            .create_image(Some(options), None, None)
            .try_for_each(|_| async { Ok(()) })
            .await
            .with_context(|| format!("cannot pull {image}"))?;
    }
    if docker.inspect_container(REGISTRATION, None).await.is_err() {
        let mut arguments = rancher::arguments(join, invitation);
        // Rancher drops a taint that has no value.
        arguments.extend(["--taints".into(), join.holding_taint.replace(':', "=true:")]);
        let host_config = HostConfig {
            privileged: Some(true),
            network_mode: Some("host".into()),
            binds: Some(invitation.binds.clone()),
            restart_policy: restart(RestartPolicyNameEnum::UNLESS_STOPPED),
            ..Default::default()
        };
        let env = rancher::environment(invitation)
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        let body = ContainerCreateBody {
            image: Some(image.clone()),
            cmd: Some(arguments),
            env: Some(env),
            host_config: Some(host_config),
            ..Default::default()
        };
        let options =
            CreateContainerOptions { name: Some(REGISTRATION.into()), ..Default::default() };
        docker
            .create_container(Some(options), body)
            .await
            .context("cannot create Rancher's agent")?;
    }
    log.say("starting Rancher's agent");
    docker.start_container(REGISTRATION, None).await.context("cannot start Rancher's agent")
}

fn flag_of(container: &ContainerSummary, name: &str) -> Option<String> {
    let words: Vec<_> =
        container.command.as_deref()?.split_whitespace().map(str::to_owned).collect();
    system::flag_in(&words, name)
}

fn restart(name: RestartPolicyNameEnum) -> Option<RestartPolicy> {
    Some(RestartPolicy { name: Some(name), maximum_retry_count: None })
}

async fn docker() -> Result<Docker> {
    containers::docker().await?.context("Docker is not running on it")
}
