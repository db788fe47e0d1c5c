//! Pods in a CRI runtime, Kubernetes' containers in Docker, and the shims that outlive a stopped runtime.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bollard::Docker;
use bollard::models::ContainerSummary;
use bollard::query_parameters::{ListContainersOptions, RemoveContainerOptions};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tonic::transport::{Channel, Endpoint};

use self::cri::runtime_service_client::RuntimeServiceClient;
use super::{Leftover, Removal, Site};
use crate::system;

mod cri {
    tonic::include_proto!("runtime.v1");
}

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

fn sockets(site: &Site) -> Vec<PathBuf> {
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
        let Ok(mut runtime) = runtime(&socket).await else { continue };
        let sandboxes = match runtime.list_pod_sandbox(cri::Empty {}).await {
            // Docker's containerd does not speak CRI.
            Err(status) if status.code() == tonic::Code::Unimplemented => continue,
            listed => listed.map_err(|status| {
                anyhow!("cannot list the pods of {}: {}", socket.display(), status.message())
            })?,
        };
        for cri::Sandbox { id, pod } in sandboxes.into_inner().items {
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
        let Ok(mut runtime) = runtime(&socket).await else { continue };
        let listed = runtime.list_containers(cri::Empty {}).await;
        for cri::Container { id, labels } in listed.into_iter().flat_map(|it| it.into_inner().items)
        {
            if API_SERVER.iter().all(|(key, value)| labels.get(*key).is_some_and(|it| it == value))
            {
                // Whatever this leaves running ends with its pod.
                let _ = runtime
                    .stop_container(cri::Stopping { id, grace_seconds: SIGN_OFF_SECONDS })
                    .await;
            }
        }
    }
}

async fn runtime(socket: &Path) -> Result<RuntimeServiceClient<Channel>> {
    let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display()))?;
    Ok(RuntimeServiceClient::new(
        endpoint.timeout(DEADLINE).connect_timeout(DEADLINE).connect().await?,
    ))
}

pub(super) async fn remove_sandbox(socket: &Path, id: &str) -> Result<()> {
    let (mut runtime, sandbox) = (runtime(socket).await?, cri::SandboxId { id: id.into() });
    let stopped = runtime.stop_pod_sandbox(sandbox.clone()).await;
    runtime
        .remove_pod_sandbox(sandbox)
        .await
        .map(drop)
        .map_err(|status| anyhow!("{}", stopped.err().unwrap_or(status).message()))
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

pub(super) fn shims() -> Result<Vec<Leftover>> {
    let is_ours = |process: &system::Process| {
        process.name.starts_with("containerd-shim")
            && process.is_the_hosts_own()
            && process.flag("namespace").as_deref() == Some("k8s.io")
    };
    let shim = |process: system::Process| Leftover {
        kind: "shim",
        name: format!("process {}", process.id),
        removal: Removal::ProcessTree(process.id),
    };
    Ok(system::processes()?.into_iter().filter(is_ours).map(shim).collect())
}

/// The root goes last, so that what a child forks meanwhile is still found beneath it.
pub(super) fn kill_tree(root: i32) -> Result<()> {
    let (processes, mut family, mut next) = (system::processes()?, vec![root], 0);
    while let Some(&parent) = family.get(next) {
        family.extend(
            processes.iter().filter(|process| process.parent == parent).map(|process| process.id),
        );
        next += 1;
    }
    let doomed = if family.len() > 1 { &family[1..] } else { &family[..] };
    // One that has ended by itself is just as good.
    for id in doomed {
        let _ = kill(Pid::from_raw(*id), Signal::SIGKILL);
    }
    Ok(())
}
