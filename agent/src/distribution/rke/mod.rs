//! RKE, alone or under Rancher: everything is a Docker container, and `rke` or Rancher's agent creates them.

mod own_files;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use bollard::Docker;
use bollard::models::{
    ContainerCreateBody, ContainerSummary, ContainerSummaryStateEnum as State, ContainerUpdateBody,
    HostConfig, RestartPolicy, RestartPolicyNameEnum,
};
use bollard::query_parameters::CreateContainerOptions;
use noderoll_proto::v1::invitation::Invitation;
use noderoll_proto::v1::{Distribution as Kind, Installation, Join, RancherInvitation};

use super::{ArtifactSource, Distribution, VendorDeletions, kubelet, rancher};
use crate::cleanup::containers::{self, POD_LABEL, RANCHER_LABEL, RKE_LABEL, label};
use crate::etcd::Access;
use crate::host::command::{Command, find_program};
use crate::host::process::flag_in;
use crate::host::{self, state};
use crate::journal::Log;

/// The container has a fixed name, so that a second attempt finds the container of the first.
const REGISTRATION: &str = "rancher-agent";

/// This file records `prefix_path`, for the time in which the host has no kubelet container to show it.
const PREFIX_RECORD: &str = "rke-prefix.json";

/// RKE's containers see their settings and certificates here, whatever the prefix.
const SETTINGS: &str = "/etc/kubernetes";

/// The image of Rancher's agent is hundreds of megabytes, and the link may be slow.
const PULL_DEADLINE: Duration = Duration::from_secs(10 * 60);

pub struct Rke;

#[async_trait]
impl Distribution for Rke {
    async fn detect(&self) -> Result<Option<Installation>> {
        let all = containers::docker_containers().await?;
        let api_server = component(&all, "kube-apiserver");
        let Some(kubelet) = component(&all, "kubelet") else { return Ok(None) };
        let flag = |name: &str| flag_of(kubelet, name);
        let kubeconfig = on_host(&prefix_of(kubelet), &flag("kubeconfig").unwrap_or_default());
        let image = kubelet.image.as_deref().and_then(|image| image.rsplit_once(':'));
        let by_rancher = all.iter().any(is_rancher_agent);
        Ok(Some(Installation {
            distribution: if by_rancher { Kind::RancherDocker } else { Kind::Rke }.into(),
            version: image.map_or("", |(_, tag)| tag).to_owned(),
            control_plane: api_server.is_some(),
            etcd: component(&all, "etcd").is_some(),
            etcd_endpoints: super::endpoints(api_server.and_then(|it| flag_of(it, "etcd-servers"))),
            running: matches!(kubelet.state, Some(State::RUNNING | State::RESTARTING)),
            ..kubelet::installation(Path::new(&kubeconfig), flag)
        }))
    }

    async fn etcd(&self) -> Result<Option<Access>> {
        let all = containers::docker_containers().await?;
        Ok(component(&all, "etcd").map(|member| {
            let prefix = prefix_of(member);
            Access::by_flags(|name| flag_of(member, name).map(|value| on_host(&prefix, &value)))
        }))
    }

    async fn restart_kubelet(&self) -> Result<()> {
        let restarted = docker().await?.restart_container("kubelet", None).await;
        restarted.context("cannot restart the container kubelet")
    }

    /// Rancher's agent is stopped first, or it would start the kubelet again.
    async fn stop(&self, log: &Log) -> Result<()> {
        let docker = docker().await?;
        let all = containers::docker_containers().await?;
        let prefix = prefix(&all)?;
        state::write(PREFIX_RECORD, &prefix)?;
        own_files::save(&prefix).await?;
        let agents = all.iter().filter(|container| label(container, RANCHER_LABEL).is_some());
        let kubelets =
            all.iter().filter(|container| label(container, RKE_LABEL) == Some("kubelet"));
        for container in agents.chain(kubelets) {
            let Some(id) = container.id.as_deref() else { continue };
            let name = containers::name(container).unwrap_or(id);
            log.say(format!("stopping the container {name}"));
            let never = ContainerUpdateBody {
                restart_policy: restart(RestartPolicyNameEnum::NO),
                ..Default::default()
            };
            let updated = docker.update_container(id, never).await;
            let stopped = docker.stop_container(id, None).await;
            updated.and(stopped).with_context(|| format!("cannot stop {name}"))?;
        }
        Ok(())
    }

    async fn owned_paths(&self, _: bool) -> Result<Vec<PathBuf>> {
        let all = containers::docker_containers().await?;
        let prefix = prefix(&all)?;
        let mut paths: Vec<_> =
            ["etc/kubernetes/ssl", "etc/kubernetes/.tmp", "var/lib/cni", "var/lib/cri-dockerd"]
                .map(|path| prefix.join(path))
                .into();
        paths.push("/var/lib/rancher/rke/log".into());
        // Rancher's agent keeps certificates there, and knows of no prefix.
        if prefix != Path::new("/") && all.iter().any(is_rancher_agent) {
            paths.push("/etc/kubernetes/ssl".into());
        }
        Ok(paths)
    }

    async fn vendor_deletions(&self) -> Result<VendorDeletions> {
        let prefix = prefix(&containers::docker_containers().await?)?;
        let moved = ["etc/kubernetes", "var/lib/cni"].map(|path| prefix.join(path));
        let fixed = ["/etc/cni", "/opt/cni", "/run/calico"].map(PathBuf::from);
        Ok(VendorDeletions { directories: moved.into_iter().chain(fixed).collect(), words: &[] })
    }

    async fn put_back(&self, log: &Log) -> Result<()> {
        own_files::put_back(&prefix(&containers::docker_containers().await?)?, log).await
    }

    async fn check_join(&self, join: &Join) -> Result<()> {
        docker().await?;
        if join.distribution() == Kind::RancherDocker {
            client()?;
        }
        Ok(())
    }

    async fn join(&self, join: &Join, _: &dyn ArtifactSource, log: &Log) -> Result<()> {
        let docker = docker().await?;
        match super::invitation(join) {
            Some(Invitation::Rke(rke)) => {
                // A host name is not checked, since `rke` resolves it on the machine where it runs.
                let address = rke.address.parse().ok();
                let is_ours = address.is_none_or(|it| host::network::addresses().contains(&it));
                ensure!(
                    is_ours,
                    "cluster.yml would give the node {}, which is not this host's address; set `address` under `overrides`",
                    rke.address
                );
                log.say("Docker is running; `rke up` does the rest");
                Ok(())
            }
            Some(Invitation::Rancher(invitation)) => register(&docker, join, invitation, log).await,
            _ => bail!("the join credentials are not for RKE or Rancher"),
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
        pull(image).await?;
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
        let created = docker.create_container(Some(options), body).await;
        created.context("cannot create Rancher's agent")?;
    }
    log.say("starting Rancher's agent");
    docker.start_container(REGISTRATION, None).await.context("cannot start Rancher's agent")
}

/// Pulls through Docker's client, since the daemon holds no credentials. The client has root's, and
/// RKE leaves those of the cluster's registries in the kubelet's directory.
async fn pull(image: &str) -> Result<()> {
    let attempt = async |credentials: Option<&Path>| {
        let command = Command::new(client()?)
            .args(["--host", "unix:///var/run/docker.sock", "pull", "--", image])
            .envs(credentials.map(|directory| ("DOCKER_CONFIG", directory)));
        let ended = command.deadline(PULL_DEADLINE).output().await?;
        ensure!(ended.status.success(), "{}", ended.stderr.trim());
        Ok(())
    };
    let kubelet_dir = prefix(&[])?.join("var/lib/kubelet");
    let mut pulled = attempt(None).await;
    if pulled.is_err() && kubelet_dir.join("config.json").exists() {
        pulled = attempt(Some(&kubelet_dir)).await;
    }
    pulled.with_context(|| {
        format!("cannot pull {image} (if its registry is private, run `docker login` as root)")
    })
}

fn client() -> Result<PathBuf> {
    find_program("docker", &["/snap/bin".into()])
        .context("it has no `docker` program, which pulls Rancher's agent; install Docker's client")
}

fn component<'a>(all: &'a [ContainerSummary], name: &str) -> Option<&'a ContainerSummary> {
    all.iter().find(|container| label(container, RKE_LABEL) == Some(name))
}

fn is_rancher_agent(container: &ContainerSummary) -> bool {
    label(container, RANCHER_LABEL).is_some() && label(container, POD_LABEL).is_none()
}

/// Returns the host's `prefix_path`, which rke also sets by itself on such systems as Flatcar.
fn prefix(all: &[ContainerSummary]) -> Result<PathBuf> {
    match component(all, "kubelet") {
        Some(kubelet) => Ok(prefix_of(kubelet)),
        None => Ok(state::read(PREFIX_RECORD)?.unwrap_or("/".into())),
    }
}

fn prefix_of(container: &ContainerSummary) -> PathBuf {
    let mut mounts = container.mounts.iter().flatten();
    let settings = mounts.find(|mount| mount.destination.as_deref() == Some(SETTINGS));
    let prefix = settings.and_then(|mount| mount.source.as_deref()?.strip_suffix(SETTINGS));
    Path::new("/").join(prefix.unwrap_or_default())
}

/// Translates a path under the container's settings to the host's. Any other value is returned unchanged.
fn on_host(prefix: &Path, value: &str) -> String {
    if Path::new(value).starts_with(SETTINGS) {
        prefix.join(value.trim_start_matches('/')).display().to_string()
    } else {
        value.to_owned()
    }
}

fn flag_of(container: &ContainerSummary, name: &str) -> Option<String> {
    let words: Vec<_> =
        container.command.as_deref()?.split_whitespace().map(str::to_owned).collect();
    flag_in(&words, name)
}

fn restart(name: RestartPolicyNameEnum) -> Option<RestartPolicy> {
    Some(RestartPolicy { name: Some(name), maximum_retry_count: None })
}

async fn docker() -> Result<Docker> {
    containers::docker().await?.context("Docker is not running on it")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn certificates_are_found_where_the_container_has_them_from() {
        for (source, found) in [
            ("/etc/kubernetes", "/etc/kubernetes/ssl/kube-ca.pem"),
            ("/opt/rke/etc/kubernetes", "/opt/rke/etc/kubernetes/ssl/kube-ca.pem"),
        ] {
            let mounts = json!({"Mounts": [
                {"Source": "/opt/rke/var/lib/etcd", "Destination": "/var/lib/rancher/etcd"},
                {"Source": source, "Destination": "/etc/kubernetes"},
            ]});
            let prefix = prefix_of(&serde_json::from_value(mounts).unwrap());
            assert_eq!(on_host(&prefix, "/etc/kubernetes/ssl/kube-ca.pem"), found);
            assert_eq!(on_host(&prefix, "https://10.0.0.1:2379"), "https://10.0.0.1:2379");
        }
    }
}
