//! Pods in a CRI runtime, and Kubernetes' containers in Docker.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use bollard::Docker;
use bollard::models::ContainerSummary;
use bollard::query_parameters::{ListContainersOptions, RemoveContainerOptions};

use super::cri::{self, Runtime};
use super::{Leftover, Removal, Site};
use crate::system;

pub const RKE_LABEL: &str = "io.rancher.rke.container.name";
pub const RANCHER_LABEL: &str = "io.cattle.agent";
pub const POD_LABEL: &str = "io.kubernetes.pod.name";
const DOCKER_SOCKET: &str = "/var/run/docker.sock";
const USUAL_SOCKETS: [&str; 3] = [
    "/run/containerd/containerd.sock",
    "/run/k3s/containerd/containerd.sock",
    "/run/crio/crio.sock",
];
const API_SERVER: [(&str, &str); 2] = [
    ("io.kubernetes.pod.namespace", "kube-system"),
    ("io.kubernetes.container.name", "kube-apiserver"),
];
const GRACE_ANNOTATION: &str = "io.kubernetes.pod.terminationGracePeriod";
/// It withdraws its endpoint at once, and would then wait a minute for open watches.
const SIGN_OFF_SECONDS: i64 = 3;
const DEADLINE: Duration = Duration::from_secs(60);

pub(super) async fn scan(site: &Site) -> Result<Vec<Leftover>> {
    let mut found = Vec::new();
    // First, since RKE's kubelet would put pods back.
    for container in docker_containers().await? {
        if [RKE_LABEL, RANCHER_LABEL, POD_LABEL].iter().any(|key| label(&container, key).is_some())
        {
            found.push(Leftover {
                kind: "container",
                name: name(&container).unwrap_or_default().to_owned(),
                removal: Removal::DockerContainer(container.id.unwrap_or_default()),
            });
        }
    }
    found.extend(pods(site).await?);
    Ok(found)
}

pub(super) fn sockets(site: &Site) -> Vec<PathBuf> {
    let own = site
        .runtime_socket
        .as_deref()
        .map(super::real)
        .filter(|own| !USUAL_SOCKETS.iter().any(|usual| own == Path::new(usual)));
    USUAL_SOCKETS.iter().map(Into::into).chain(own).collect()
}

async fn pods(site: &Site) -> Result<Vec<Leftover>> {
    let mut found = Vec::new();
    for socket in sockets(site) {
        // A runtime that is not running has only shims left, if anything.
        let Some(runtime) = Runtime::connect(&socket).await else { continue };
        let sandboxes = runtime.sandboxes().await;
        let sandboxes =
            sandboxes.with_context(|| format!("cannot list the pods of {}", socket.display()))?;
        for cri::Sandbox { id, pod } in sandboxes {
            let name =
                pod.map_or_else(|| id.clone(), |pod| format!("{}/{}", pod.namespace, pod.name));
            found.push(Leftover {
                kind: "pod",
                name,
                removal: Removal::Sandbox(socket.clone(), id),
            });
        }
    }
    Ok(found)
}

/// Ends the pods while their network plugin still has its configuration. What fails now is named by the cleaning.
pub async fn end_pods(site: &Site) -> Result<()> {
    super::remove_all(&pods(site).await?, site).await;
    Ok(())
}

/// One that is killed stays among the cluster's endpoints for a while, and clients keep trying it.
pub async fn let_api_server_sign_off(site: &Site) {
    for socket in sockets(site) {
        let Some(runtime) = Runtime::connect(&socket).await else { continue };
        for container in runtime.containers().await.into_iter().flatten() {
            if is_api_server(&container) {
                // Whatever this leaves running ends with its pod.
                let _ = runtime.stop_container(container.id, SIGN_OFF_SECONDS).await;
            }
        }
    }
}

fn is_api_server(container: &cri::Container) -> bool {
    API_SERVER.iter().all(|(key, value)| container.labels.get(*key).is_some_and(|it| it == value))
}

/// How many seconds each container may take to stop, by its id, as far as a runtime says.
pub async fn grace_periods(site: &Site) -> BTreeMap<String, u64> {
    let mut periods = BTreeMap::new();
    for socket in sockets(site) {
        let Some(runtime) = Runtime::connect(&socket).await else { continue };
        for container in runtime.containers().await.into_iter().flatten() {
            let seconds = match container.annotations.get(GRACE_ANNOTATION) {
                _ if is_api_server(&container) => Some(SIGN_OFF_SECONDS.unsigned_abs()),
                given => given.and_then(|seconds| seconds.parse().ok()),
            };
            periods.extend(seconds.map(|seconds| (container.id, seconds)));
        }
    }
    periods
}

pub(super) async fn remove_sandbox(socket: &Path, id: &str) -> Result<()> {
    let runtime = Runtime::connect(socket).await;
    runtime.with_context(|| format!("{} has stopped", socket.display()))?.remove_sandbox(id).await
}

/// `None` unless it is running: a call to its socket would start it.
pub async fn docker() -> Result<Option<Docker>> {
    if !system::processes()?
        .iter()
        .any(|process| process.name == "dockerd" && process.is_the_hosts_own())
        || !Path::new(DOCKER_SOCKET).exists()
    {
        return Ok(None);
    }
    let docker =
        Docker::connect_with_unix(DOCKER_SOCKET, DEADLINE.as_secs(), bollard::API_DEFAULT_VERSION)?;
    Ok(Some(docker.negotiate_version().await.context("Docker does not answer")?))
}

pub async fn docker_containers() -> Result<Vec<ContainerSummary>> {
    let Some(docker) = docker().await? else { return Ok(Vec::new()) };
    docker
        .list_containers(Some(ListContainersOptions { all: true, ..Default::default() }))
        .await
        .context("cannot list Docker's containers")
}

pub fn name(container: &ContainerSummary) -> Option<&str> {
    container.names.iter().flatten().next().map(|name| name.trim_start_matches('/'))
}

pub fn label<'a>(container: &'a ContainerSummary, key: &str) -> Option<&'a str> {
    container.labels.as_ref()?.get(key).map(String::as_str)
}

/// Its anonymous volumes go with it. Docker never removes a named one this way.
pub(super) async fn remove_docker(id: &str) -> Result<()> {
    let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
    Ok(docker().await?.context("Docker has stopped")?.remove_container(id, Some(options)).await?)
}
