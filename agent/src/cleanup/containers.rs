//! Pods in a CRI runtime, and Kubernetes' containers in Docker.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use bollard::Docker;
use bollard::models::ContainerSummary;
use bollard::query_parameters::{
    ListContainersOptions, RemoveContainerOptions, StopContainerOptions,
};
use futures::future::join_all;

use super::cri::{self, Runtime};
use super::{CleanupScope, Leftover, Removal};
use crate::host::files::canonical;
use crate::host::process;

pub const RKE_LABEL: &str = "io.rancher.rke.container.name";
pub const RANCHER_LABEL: &str = "io.cattle.agent";
pub const POD_LABEL: &str = "io.kubernetes.pod.name";
const CONTAINER_LABEL: &str = "io.kubernetes.container.name";
pub const DOCKER_SOCKET: &str = "/var/run/docker.sock";
pub const DEFAULT_SOCKETS: [&str; 3] = [
    "/run/containerd/containerd.sock",
    "/run/k3s/containerd/containerd.sock",
    "/run/crio/crio.sock",
];
const API_SERVER: [(&str, &str); 2] =
    [("io.kubernetes.pod.namespace", "kube-system"), (CONTAINER_LABEL, "kube-apiserver")];
const GRACE_ANNOTATION: &str = "io.kubernetes.pod.terminationGracePeriod";
/// The API server withdraws its endpoint at once, and would then wait a minute for open watches.
const API_SERVER_GRACE_SECONDS: i64 = 3;
const DEADLINE: Duration = Duration::from_secs(60);

/// The grace period in seconds of each container that has one, by container id.
pub type GracePeriods = BTreeMap<String, u64>;

pub(super) async fn scan(scope: &CleanupScope) -> Result<Vec<Leftover>> {
    let mut found = Vec::new();
    // Docker's containers come first, since RKE's kubelet is one of them and would start the pods again.
    for container in docker_containers().await? {
        if [RKE_LABEL, RANCHER_LABEL, POD_LABEL].iter().any(|key| label(&container, key).is_some())
        {
            let removal = Removal::DockerContainer(container.id.clone().unwrap_or_default());
            found.push(Leftover::new("container", name(&container).unwrap_or_default(), removal));
        }
    }
    found.extend(pods(scope).await?);
    Ok(found)
}

pub(super) fn sockets(scope: &CleanupScope) -> Vec<PathBuf> {
    let own = scope.runtime_socket.as_deref().map(canonical);
    let own = own.filter(|own| !DEFAULT_SOCKETS.iter().any(|usual| own == Path::new(usual)));
    DEFAULT_SOCKETS.iter().map(Into::into).chain(own).collect()
}

async fn pods(scope: &CleanupScope) -> Result<Vec<Leftover>> {
    let mut found = Vec::new();
    for socket in sockets(scope) {
        // A runtime that is not running has only shims left, if anything.
        let Some(runtime) = Runtime::connect(&socket).await else { continue };
        let sandboxes = runtime.sandboxes().await;
        let sandboxes =
            sandboxes.with_context(|| format!("cannot list the pods of {}", socket.display()))?;
        for cri::Sandbox { id, pod } in sandboxes {
            let name =
                pod.map_or_else(|| id.clone(), |pod| format!("{}/{}", pod.namespace, pod.name));
            found.push(Leftover::new("pod", name, Removal::Sandbox(socket.clone(), id)));
        }
    }
    Ok(found)
}

/// Removes the pods while their network plugin still has its configuration. The cleanup reports any that are left.
pub async fn remove_pods(scope: &CleanupScope) -> Result<()> {
    super::remove_all(&pods(scope).await?, scope).await;
    Ok(())
}

/// Stops the API server gracefully. One that is killed stays among the cluster's endpoints for a while, and clients
/// keep trying it.
pub async fn stop_api_server(scope: &CleanupScope) {
    for socket in sockets(scope) {
        let Some(runtime) = Runtime::connect(&socket).await else { continue };
        for container in runtime.containers().await.into_iter().flatten() {
            if is_api_server(&container) {
                // If this fails, the container is killed with its pod.
                let _ = runtime.stop_container(container.id, API_SERVER_GRACE_SECONDS).await;
            }
        }
    }
}

fn is_api_server(container: &cri::Container) -> bool {
    API_SERVER.iter().all(|(key, value)| container.labels.get(*key).is_some_and(|it| it == value))
}

/// Gives every container its grace period, up to `limit`. The API server and etcd go on, since the others may need
/// them to hand a lease over.
pub async fn stop_gracefully(scope: &CleanupScope, limit: Duration) {
    let is_etcd = |container: &cri::Container| {
        container.labels.get(CONTAINER_LABEL).is_some_and(|name| name == "etcd")
    };
    for socket in sockets(scope) {
        let Some(runtime) = Runtime::connect(&socket).await else { continue };
        let containers = runtime.containers().await.into_iter().flatten();
        let stops = containers.filter(|it| !is_api_server(it) && !is_etcd(it)).map(|container| {
            let seconds = grace_period(&container).unwrap_or(u64::MAX).min(limit.as_secs());
            runtime.stop_container(container.id, seconds.cast_signed())
        });
        // A container for which this fails is killed with its pod.
        join_all(stops).await;
    }
    stop_docker_pods(limit).await;
}

async fn stop_docker_pods(limit: Duration) {
    let Ok(Some(docker)) = docker().await else { return };
    let Ok(containers) = containers_of(&docker).await else { return };
    // A pod's `pause` is named POD, and its network would go with it.
    let goes_first = |container: &&ContainerSummary| {
        label(container, CONTAINER_LABEL)
            .is_some_and(|it| !["POD", "etcd", "kube-apiserver"].contains(&it))
    };
    let stops = containers.iter().filter(goes_first).filter_map(|container| {
        let given = label(container, &format!("annotation.{GRACE_ANNOTATION}"));
        let seconds = given.and_then(|it| it.parse().ok()).unwrap_or(u64::MAX).min(limit.as_secs());
        let options = StopContainerOptions { t: seconds.try_into().ok(), ..Default::default() };
        Some(docker.stop_container(container.id.as_ref()?, Some(options)))
    });
    join_all(stops).await;
}

fn grace_period(container: &cri::Container) -> Option<u64> {
    container.annotations.get(GRACE_ANNOTATION)?.parse().ok()
}

pub async fn grace_periods(scope: &CleanupScope) -> GracePeriods {
    let mut periods = BTreeMap::new();
    for socket in sockets(scope) {
        let Some(runtime) = Runtime::connect(&socket).await else { continue };
        for container in runtime.containers().await.into_iter().flatten() {
            let seconds = if is_api_server(&container) {
                Some(API_SERVER_GRACE_SECONDS.unsigned_abs())
            } else {
                grace_period(&container)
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

/// Returns `None` unless Docker is running, since a call to its socket would start it.
pub async fn docker() -> Result<Option<Docker>> {
    if process::named("dockerd")?.next().is_none() || !Path::new(DOCKER_SOCKET).exists() {
        return Ok(None);
    }
    let docker =
        Docker::connect_with_unix(DOCKER_SOCKET, DEADLINE.as_secs(), bollard::API_DEFAULT_VERSION)?;
    Ok(Some(docker.negotiate_version().await.context("Docker does not answer")?))
}

pub async fn docker_containers() -> Result<Vec<ContainerSummary>> {
    let Some(docker) = docker().await? else { return Ok(Vec::new()) };
    containers_of(&docker).await
}

async fn containers_of(docker: &Docker) -> Result<Vec<ContainerSummary>> {
    let options = ListContainersOptions { all: true, ..Default::default() };
    docker.list_containers(Some(options)).await.context("cannot list Docker's containers")
}

pub fn name(container: &ContainerSummary) -> Option<&str> {
    container.names.iter().flatten().next().map(|name| name.trim_start_matches('/'))
}

pub fn label<'a>(container: &'a ContainerSummary, key: &str) -> Option<&'a str> {
    container.labels.as_ref()?.get(key).map(String::as_str)
}

/// Also removes the container's anonymous volumes. Docker never removes a named volume this way.
pub(super) async fn remove_docker(id: &str) -> Result<()> {
    let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
    Ok(docker().await?.context("Docker has stopped")?.remove_container(id, Some(options)).await?)
}
