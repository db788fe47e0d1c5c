//! Whether the container runtime answers, and has a pod network.

use std::path::{Path, PathBuf};

use noderoll_proto::v1::{Distribution, Installation};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::DEADLINE;
use crate::cleanup::containers::{DEFAULT_SOCKETS, DOCKER_SOCKET};
use crate::cleanup::cri::Runtime;
use crate::host::files;
use crate::host::redact::redact;

#[derive(Default)]
pub struct Errors {
    pub runtime: Option<String>,
    pub network: Option<String>,
}

impl Errors {
    fn of_runtime(error: impl Into<String>) -> Self {
        Self { runtime: Some(error.into()), network: None }
    }
}

pub async fn errors(installation: &Installation) -> Errors {
    let asked = timeout(DEADLINE, ask(installation)).await;
    asked.unwrap_or_else(|_| Errors::of_runtime("it does not answer"))
}

async fn ask(installation: &Installation) -> Errors {
    if matches!(installation.distribution(), Distribution::Rke | Distribution::RancherDocker) {
        let error = UnixStream::connect(DOCKER_SOCKET).await.err();
        return Errors {
            runtime: error.map(|cause| format!("{DOCKER_SOCKET}: {cause}")),
            network: None,
        };
    }
    for socket in sockets(installation) {
        let Some(runtime) = Runtime::connect(&socket).await else { continue };
        return match runtime.conditions().await {
            Ok(conditions) => {
                let error = |kind| {
                    let unmet = conditions.iter().find(|it| it.r#type == kind && !it.status);
                    unmet.map(|condition| redact(&condition.message))
                };
                Errors { runtime: error("RuntimeReady"), network: error("NetworkReady") }
            }
            Err(cause) => Errors::of_runtime(redact(&cause.to_string())),
        };
    }
    Errors::of_runtime("nothing serves the CRI on its socket")
}

/// Returns the socket that the kubelet is set up with, or else the usual ones.
fn sockets(installation: &Installation) -> Vec<PathBuf> {
    let in_file = |name| {
        let config = files::read_yaml(Path::new(&installation.kubelet_dir).join(name));
        Some(config["containerRuntimeEndpoint"].as_str()?.trim_start_matches("unix://").to_owned())
    };
    let named = [
        Some(installation.runtime_socket.clone()),
        in_file("config.yaml"),
        in_file("instance-config.yaml"),
    ];
    match named.into_iter().flatten().find(|socket| !socket.is_empty()) {
        Some(socket) => vec![socket.into()],
        None => {
            // k3s' own containerd comes first, since the host may have another.
            let mut usual = DEFAULT_SOCKETS.map(PathBuf::from).to_vec();
            usual.sort_by_key(|socket| !socket.starts_with("/run/k3s"));
            usual
        }
    }
}
