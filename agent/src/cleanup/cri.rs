//! A client of the Container Runtime Interface.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};
use tonic_prost::ProstCodec;

use self::api::{
    Condition, Containers, Empty, ImageName, ImageStatus, SandboxId, Sandboxes, StatusResponse,
    Stopping, WantedImage,
};
pub use self::api::{Container, Sandbox};

mod api {
    tonic::include_proto!("runtime.v1");
}

/// containerd 1.5, which k3s and RKE2 1.22 and 1.23 have, knows only the second.
const VERSIONS: [&str; 2] = ["v1", "v1alpha2"];
const DEADLINE: Duration = Duration::from_secs(60);

pub struct Runtime {
    channel: Channel,
    version: &'static str,
}

impl Runtime {
    /// Returns `None` if nothing listens there, or if it does not serve the CRI, like Docker's containerd.
    pub async fn connect(socket: &Path) -> Option<Self> {
        Self::with_deadline(socket, DEADLINE).await
    }

    /// The deadline is that of each call.
    pub async fn with_deadline(socket: &Path, deadline: Duration) -> Option<Self> {
        let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display())).ok()?;
        let channel = endpoint.timeout(deadline).connect_timeout(DEADLINE).connect().await.ok()?;
        for version in VERSIONS {
            let runtime = Self { channel: channel.clone(), version };
            let response = runtime.send::<_, Empty>("RuntimeService/Version", Empty {}).await;
            if !response.is_err_and(|status| status.code() == Code::Unimplemented) {
                return Some(runtime);
            }
        }
        None
    }

    pub async fn sandboxes(&self) -> Result<Vec<Sandbox>> {
        Ok(self.call::<_, Sandboxes>("RuntimeService/ListPodSandbox", Empty {}).await?.items)
    }

    pub async fn containers(&self) -> Result<Vec<Container>> {
        Ok(self.call::<_, Containers>("RuntimeService/ListContainers", Empty {}).await?.items)
    }

    /// Returns `RuntimeReady` and `NetworkReady`, by which the kubelet judges its node.
    pub async fn conditions(&self) -> Result<Vec<Condition>> {
        let response = self.call::<_, StatusResponse>("RuntimeService/Status", Empty {}).await?;
        Ok(response.status.unwrap_or_default().conditions)
    }

    pub async fn stop_container(&self, id: String, grace_seconds: i64) -> Result<()> {
        self.call::<_, Empty>("RuntimeService/StopContainer", Stopping { id, grace_seconds })
            .await
            .map(drop)
    }

    pub async fn pull_if_absent(&self, name: &str) -> Result<()> {
        let wanted = WantedImage { image: Some(ImageName { name: name.into() }) };
        if self
            .call::<_, ImageStatus>("ImageService/ImageStatus", wanted.clone())
            .await?
            .image
            .is_none()
        {
            self.call::<_, Empty>("ImageService/PullImage", wanted).await?;
        }
        Ok(())
    }

    /// A failure to stop the sandbox is reported only if the removal fails too.
    pub async fn remove_sandbox(&self, id: &str) -> Result<()> {
        let sandbox = SandboxId { id: id.into() };
        let stopped = self.call::<_, Empty>("RuntimeService/StopPodSandbox", sandbox.clone()).await;
        let removed = self.call::<_, Empty>("RuntimeService/RemovePodSandbox", sandbox).await;
        removed.map(drop).map_err(|cause| stopped.err().unwrap_or(cause))
    }

    async fn call<Q: Message + 'static, A: Message + Default + 'static>(
        &self,
        method: &str,
        request: Q,
    ) -> Result<A> {
        self.send(method, request).await.map_err(|status| anyhow!("{}", status.message()))
    }

    async fn send<Q: Message + 'static, A: Message + Default + 'static>(
        &self,
        method: &str,
        request: Q,
    ) -> Result<A, Status> {
        let path = format!("/runtime.{}.{method}", self.version);
        let path = path.try_into().map_err(|_| Status::internal("no such method"))?;
        let mut client = Grpc::new(self.channel.clone());
        client.ready().await.map_err(|cause| Status::unavailable(cause.to_string()))?;
        Ok(client.unary(Request::new(request), path, ProstCodec::default()).await?.into_inner())
    }
}
