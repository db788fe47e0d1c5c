//! The coordinator's one port. Each service decides for itself whom it serves.

mod agents;
mod enrollment;
mod operator;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::{Stream, TryStreamExt};
use noderoll_engine::host::clone_detection::Evidence;
use noderoll_proto::v1::Chunk;
use noderoll_proto::v1::agents_server::AgentsServer;
use noderoll_proto::v1::enrolment_server::EnrolmentServer;
use noderoll_proto::v1::operator_server::OperatorServer;
use noderoll_proto::{CONTRACTS, Exit, LARGEST_MESSAGE, tls};
use tokio::task::JoinHandle;
use tokio_util::io::ReaderStream;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{self, Certificate, Server, ServerTlsConfig};
use tonic::{Code, Request, Response, Status};

use crate::pki::{PeerIdentity, PeerKind};
use crate::service::Coordinator;
use crate::users::Role;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const CALLS_PER_CONNECTION: u32 = 64;

#[derive(Clone)]
struct Api(Arc<Coordinator>);

/// `names` go into the server's certificate.
pub async fn serve(
    coordinator: Arc<Coordinator>,
    mut incoming: TcpIncoming,
    names: &[String],
) -> Result<()> {
    // After a change of the CA, a new server takes over the port. Open connections stay as they are.
    loop {
        let changed = coordinator.authority.changed();
        tokio::select! {
            biased;
            () = changed => {}
            served = accept(Arc::clone(&coordinator), &mut incoming, names) => return served,
        }
    }
}

async fn accept(
    coordinator: Arc<Coordinator>,
    incoming: &mut TcpIncoming,
    names: &[String],
) -> Result<()> {
    let own = coordinator.authority.server(names)?;
    let tls = ServerTlsConfig::new()
        .identity(transport::Identity::from_pem(own.certificate, own.key))
        .client_ca_root(Certificate::from_pem(coordinator.authority.accepted()))
        // A host that enrolls has no certificate yet, and neither has a load balancer's health
        // check.
        .client_auth_optional(true)
        .timeout(HANDSHAKE_DEADLINE);
    let api = Api(coordinator);
    let (_, health) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(CONTRACTS)
    };
    let for_users = {
        let api = api.clone();
        move |request: Request<()>| api.caller(&request, Role::Viewer).map(|_| request)
    };
    let server = Server::builder()
        .tls_config(tls)?
        .http2_keepalive_interval(Some(tls::KEEPALIVE))
        .http2_keepalive_timeout(Some(tls::KEEPALIVE))
        .max_concurrent_streams(CALLS_PER_CONNECTION)
        .add_service(health)
        .add_service(InterceptedService::new(reflection().build_v1()?, for_users.clone()))
        .add_service(InterceptedService::new(reflection().build_v1alpha()?, for_users.clone()))
        .add_service(
            EnrolmentServer::new(enrollment::EnrollmentLimiter::new(api.clone()))
                .max_decoding_message_size(enrollment::LARGEST_REQUEST),
        )
        // The interceptors refuse an unknown caller before its message is read.
        .add_service(InterceptedService::new(
            AgentsServer::new(api.clone()).max_decoding_message_size(LARGEST_MESSAGE),
            |request: Request<()>| identity(&request, PeerKind::Agent).map(|_| request),
        ))
        .add_service(InterceptedService::new(
            OperatorServer::new(api).max_decoding_message_size(LARGEST_MESSAGE),
            for_users,
        ));
    Ok(server.serve_with_incoming(incoming).await?)
}

fn identity<T>(request: &Request<T>, wanted: PeerKind) -> Result<PeerIdentity, Status> {
    let shown = request.peer_certs().and_then(|chain| PeerIdentity::of(chain.first()?));
    match shown.filter(|it| !it.has_expired()) {
        None => {
            Err(Status::unauthenticated("this call needs a certificate from the coordinator's CA"))
        }
        Some(identity) if identity.kind == wanted => Ok(identity),
        Some(_) if wanted == PeerKind::Agent => {
            Err(Status::permission_denied("this call needs an agent's certificate"))
        }
        Some(_) => {
            Err(Status::permission_denied("an agent's certificate cannot call the operator's API"))
        }
    }
}

fn status(error: anyhow::Error) -> Status {
    let code = match Exit::of(&error) {
        _ if error.is::<Evidence>() => Code::AlreadyExists,
        Exit::BadInput => Code::InvalidArgument,
        Exit::Refused => Code::FailedPrecondition,
        _ => Code::Internal,
    };
    Status::new(code, format!("{error:#}"))
}

impl Api {
    /// Runs `work` to its end even if the caller hangs up, since it may have written to the store
    /// and not yet to the cache.
    fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        tokio::spawn(self.0.store.while_leading(work))
    }

    async fn complete<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Response<T>, Status> {
        self.spawn(work).await.map_err(Into::into).flatten().map(Response::new).map_err(status)
    }
}

/// Streams a file in pieces that fit a message.
fn chunks(file: tokio::fs::File) -> impl Stream<Item = Result<Chunk, Status>> {
    ReaderStream::with_capacity(file, 1 << 20).map_ok(|data| Chunk { data: data.into() }).err_into()
}
