//! The coordinator's one port. Each service decides for itself whom it serves.

mod agents;
mod operator;

use std::fs::DirBuilder;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use noderoll_proto::v1::agents_server::AgentsServer;
use noderoll_proto::v1::enrolment_server::EnrolmentServer;
use noderoll_proto::v1::operator_server::OperatorServer;
use noderoll_proto::{Address, Exit, tls};
use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{self, Certificate, Server, ServerTlsConfig};
use tonic::{Code, Request, Response, Status};

use crate::admin_file::AdminFile;
use crate::cluster::Access;
use crate::control::{Control, Paths};
use crate::pki::Identity;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Serve {
    /// Holds the CA and the database. The first start also writes admin.yaml there
    #[arg(long, value_name = "DIR", default_value = "/var/lib/noderoll")]
    data_dir: PathBuf,
    #[arg(long, value_name = "ADDR:PORT", default_value = "0.0.0.0:7443")]
    listen: SocketAddr,
    /// A name or address by which other machines reach this one
    #[arg(long, value_name = "HOST")]
    advertise: Vec<String>,
    /// Registers the cluster "default"
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where the hooks of `runOn: Coordinator` are
    #[arg(long, value_name = "DIR", default_value = "/etc/noderoll/hooks")]
    hooks_dir: PathBuf,
}

#[derive(Clone)]
struct Api(Arc<Control>);

impl Serve {
    pub async fn run(self) -> Result<Exit> {
        let advertised: Vec<Address> = self
            .advertise
            .iter()
            .map(|host| host.parse())
            .collect::<Result<_, _>>()
            .map_err(|cause| Exit::BadInput.because(cause))?;
        let kubeconfig = self.kubeconfig.map(std::path::absolute).transpose()?;
        if kubeconfig.is_some() {
            Access { kubeconfig: kubeconfig.clone(), context: None }
                .load()
                .await
                .map_err(|cause| Exit::BadInput.because(cause))?;
        }
        let data = std::path::absolute(&self.data_dir)?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&data)
            .with_context(|| format!("cannot make {}", data.display()))?;
        let listening = Some(self.listen)
            .filter(|listen| !listen.ip().is_unspecified())
            .map(|listen| listen.to_string());
        let address = advertised
            .first()
            .map(|address| address.clone().with_port(self.listen.port()).to_string())
            .or(listening);
        let control = Control::open(
            Paths { data: data.clone(), hooks: std::path::absolute(&self.hooks_dir)? },
            address,
            kubeconfig,
        )
        .await?;
        let incoming = TcpIncoming::bind(self.listen)
            .with_context(|| format!("cannot listen on {}", self.listen))?
            .with_nodelay(Some(true));

        let mut local = incoming.local_addr()?;
        if local.ip().is_unspecified() {
            local.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let mut addresses = vec![local.to_string()];
        addresses.extend(
            advertised.iter().map(|address| address.clone().with_port(local.port()).to_string()),
        );
        addresses.dedup();
        AdminFile::write(&data.join("admin.yaml"), &control.authority, addresses)?;

        let identity = control.authority.server(
            &advertised.iter().map(|address| address.host().to_owned()).collect::<Vec<_>>(),
        )?;
        let tls = ServerTlsConfig::new()
            .identity(transport::Identity::from_pem(identity.certificate, identity.key))
            .client_ca_root(Certificate::from_pem(&control.authority.certificate))
            // A host that enrols has no certificate yet. Every other service asks for one.
            .client_auth_optional(true)
            .timeout(HANDSHAKE_DEADLINE);
        let api = Api(Arc::clone(&control));
        let server = Server::builder()
            .tls_config(tls)?
            .http2_keepalive_interval(Some(tls::KEEPALIVE))
            .http2_keepalive_timeout(Some(tls::KEEPALIVE))
            .add_service(EnrolmentServer::new(api.clone()))
            .add_service(AgentsServer::new(api.clone()))
            .add_service(OperatorServer::new(api));

        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tracing::info!(
            "listening on {}; export NODEROLL_CONFIG={}",
            incoming.local_addr()?,
            data.join("admin.yaml").display()
        );
        sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
        // Nothing needs winding down: every intent is in the store before it is acted on.
        tokio::select! {
            served = server.serve_with_incoming(incoming) => served?,
            never = control.run() => match never {},
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        Ok(Exit::Done)
    }
}

fn identity<T>(request: &Request<T>) -> Result<Identity, Status> {
    let identity = request.peer_certs().and_then(|chain| Identity::of(chain.first()?));
    identity.ok_or_else(|| {
        Status::unauthenticated("this call needs a certificate from the coordinator's CA")
    })
}

fn status(error: anyhow::Error) -> Status {
    let code = match Exit::of(&error) {
        Exit::BadInput => Code::InvalidArgument,
        Exit::Refused => Code::FailedPrecondition,
        _ => Code::Internal,
    };
    Status::new(code, format!("{error:#}"))
}

/// Runs `work` to its end even if the caller hangs up, since it may be between a write to the store and one to memory.
async fn whole<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<Response<T>, Status> {
    tokio::spawn(work).await.map_err(Into::into).flatten().map(Response::new).map_err(status)
}
