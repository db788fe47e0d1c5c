//! What operators may call.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, Stream, StreamExt, TryStreamExt};
use noderoll_engine::registry::Actor;
use noderoll_proto::v1::{self, Nothing, Reply, operator_server::Operator};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use super::{Api, chunks, identity, status};
use crate::pki::{PeerIdentity, PeerKind};
use crate::service::Coordinator;
use crate::store::{Backup, audit};
use crate::users::Role;

/// This is quick enough to look live, and no faster than a terminal can show.
const REFRESH: Duration = Duration::from_millis(50);
/// At this rate, the status of 5,000 nodes is worked out once a second.
const REFRESH_PER_NODE: Duration = Duration::from_micros(200);
const LOG_POLL: Duration = Duration::from_millis(250);
const EVENTS_LISTED: i64 = 1000;

type Answer<T> = Result<Response<T>, Status>;

pub(super) struct Caller {
    actor: Actor,
    role: Role,
    identity: PeerIdentity,
    revoked: CancellationToken,
}

impl Api {
    pub(super) fn caller<T>(&self, request: &Request<T>, needed: Role) -> Result<Caller, Status> {
        let identity = identity(request, PeerKind::User)?;
        let (user, revoked) =
            self.0.users.with_key(&identity.key.fingerprint()).ok_or_else(revocation)?;
        if user.role < needed {
            tracing::warn!(actor = user.name.as_str(), "refused a call that is for an {needed}");
            return Err(Status::permission_denied(format!(
                "only an {needed} may do this, and {} has the role {}",
                user.name, user.role
            )));
        }
        Ok(Caller { actor: user.actor(), role: user.role, identity, revoked })
    }

    /// Checks the caller's role. Every call reaches the coordinator through this, so none can
    /// forget the check.
    fn admit<T>(
        &self,
        request: Request<T>,
        needed: Role,
    ) -> Result<(Arc<Coordinator>, Caller, T), Status> {
        Ok((Arc::clone(&self.0), self.caller(&request, needed)?, request.into_inner()))
    }

    async fn reply(
        &self,
        work: impl Future<Output = anyhow::Result<String>> + Send + 'static,
    ) -> Answer<Reply> {
        Ok(self.complete(work).await?.map(|message| Reply { message }))
    }
}

fn revocation() -> Status {
    Status::permission_denied("this key was revoked; ask an admin for another")
}

impl Caller {
    /// Returns a stream that ends with an error if the caller's key is revoked.
    fn stream<T: Send + 'static>(
        self,
        items: impl Stream<Item = Result<T, Status>> + Send + 'static,
    ) -> Answer<BoxStream<'static, Result<T, Status>>> {
        let items = items.take_until(self.revoked.clone().cancelled_owned());
        let last =
            stream::once(async move { self.revoked.is_cancelled().then(|| Err(revocation())) })
                .filter_map(ready);
        Ok(Response::new(items.chain(last).boxed()))
    }
}

#[tonic::async_trait]
impl Operator for Api {
    type WatchStream = BoxStream<'static, Result<v1::RolloutStatus, Status>>;
    type BackupStream = BoxStream<'static, Result<v1::Chunk, Status>>;
    type LogsStream = BoxStream<'static, Result<v1::LogEntry, Status>>;

    async fn create_token(&self, request: Request<v1::TokenRequest>) -> Answer<v1::NewToken> {
        let (coordinator, Caller { actor, .. }, request) = self.admit(request, Role::Operator)?;
        self.complete(async move {
            Ok(v1::NewToken { token: coordinator.create_token(&actor, request).await? })
        })
        .await
    }

    async fn list_tokens(&self, request: Request<Nothing>) -> Answer<v1::TokenList> {
        let tokens = self.admit(request, Role::Viewer)?.0.tokens().await.map_err(status)?;
        Ok(Response::new(v1::TokenList { tokens }))
    }

    async fn revoke_token(&self, request: Request<v1::Name>) -> Answer<Reply> {
        let (coordinator, Caller { actor, .. }, request) = self.admit(request, Role::Operator)?;
        self.reply(async move { coordinator.revoke_token(&actor, &request.name).await }).await
    }

    async fn survey_agents(&self, request: Request<v1::Name>) -> Answer<v1::AgentSurvey> {
        let (coordinator, _, request) = self.admit(request, Role::Operator)?;
        coordinator.survey_agents(&request.name).await.map(Response::new).map_err(status)
    }

    async fn label_host(&self, request: Request<v1::LabelRequest>) -> Answer<Reply> {
        let (coordinator, Caller { actor, .. }, request) = self.admit(request, Role::Operator)?;
        self.reply(async move { coordinator.label_host(&actor, request).await }).await
    }

    async fn rotate_authority(&self, request: Request<Nothing>) -> Answer<Reply> {
        let (coordinator, Caller { actor, .. }, _) = self.admit(request, Role::Admin)?;
        self.reply(async move { coordinator.rotate_authority(&actor).await }).await
    }

    async fn retire_authority(&self, request: Request<Nothing>) -> Answer<Reply> {
        let (coordinator, Caller { actor, .. }, _) = self.admit(request, Role::Admin)?;
        self.reply(async move { coordinator.retire_authority(&actor).await }).await
    }

    async fn apply(&self, request: Request<v1::ApplyRequest>) -> Answer<v1::Applied> {
        let needed = if request.get_ref().dry_run { Role::Viewer } else { Role::Operator };
        let (coordinator, Caller { actor, role, .. }, request) = self.admit(request, needed)?;
        self.complete(async move { coordinator.apply(&actor, role, request).await }).await
    }

    async fn get_overview(&self, request: Request<Nothing>) -> Answer<v1::Overview> {
        Ok(Response::new(self.admit(request, Role::Viewer)?.0.overview().await))
    }

    async fn get_documents(&self, request: Request<v1::DocumentRequest>) -> Answer<v1::Documents> {
        let (coordinator, Caller { actor, .. }, request) = self.admit(request, Role::Viewer)?;
        let yaml = coordinator.documents(&actor, request).await.map_err(status)?;
        Ok(Response::new(v1::Documents { yaml }))
    }

    async fn delete(&self, request: Request<v1::DeleteRequest>) -> Answer<Reply> {
        let (coordinator, Caller { actor, .. }, request) = self.admit(request, Role::Operator)?;
        self.reply(async move { coordinator.delete(&actor, request).await }).await
    }

    async fn list_hosts(&self, request: Request<Nothing>) -> Answer<v1::HostList> {
        let hosts = self.admit(request, Role::Viewer)?.0.hosts().await;
        Ok(Response::new(v1::HostList { hosts }))
    }

    async fn read_power(&self, request: Request<Nothing>) -> Answer<Nothing> {
        let (coordinator, Caller { role, .. }, _) = self.admit(request, Role::Viewer)?;
        if role >= Role::Operator {
            coordinator.refresh_power().await;
        }
        Ok(Response::new(Nothing {}))
    }

    async fn list_rollouts(&self, request: Request<Nothing>) -> Answer<v1::RolloutList> {
        let rollouts = self.admit(request, Role::Viewer)?.0.rollouts().await;
        Ok(Response::new(v1::RolloutList { rollouts }))
    }

    async fn list_clusters(&self, request: Request<Nothing>) -> Answer<v1::ClusterList> {
        let clusters = self.admit(request, Role::Viewer)?.0.clusters().await;
        Ok(Response::new(v1::ClusterList { clusters }))
    }

    async fn list_etcd(&self, request: Request<Nothing>) -> Answer<v1::EtcdList> {
        let clusters = self.admit(request, Role::Viewer)?.0.etcd().await;
        Ok(Response::new(v1::EtcdList { clusters }))
    }

    async fn list_leases(&self, request: Request<Nothing>) -> Answer<v1::LeaseList> {
        let leases = self.admit(request, Role::Viewer)?.0.leases().await;
        Ok(Response::new(v1::LeaseList { leases }))
    }

    async fn list_events(&self, request: Request<Nothing>) -> Answer<v1::EventList> {
        let events = self.admit(request, Role::Viewer)?.0.store.events(EVENTS_LISTED).await;
        Ok(Response::new(v1::EventList { events: events.map_err(status)? }))
    }

    async fn watch(&self, request: Request<v1::RunName>) -> Answer<Self::WatchStream> {
        let (coordinator, caller, name) = self.admit(request, Role::Viewer)?;
        let changes = stream::try_unfold(
            (coordinator.reconciler.reconciled.subscribe(), None),
            move |(mut reconciled, shown)| {
                let coordinator = Arc::clone(&coordinator);
                let name = name.clone();
                async move {
                    loop {
                        if let Some(v1::RolloutStatus { nodes, .. }) = &shown {
                            sleep(REFRESH.max(REFRESH_PER_NODE * u32::try_from(nodes.len())?))
                                .await;
                            reconciled.changed().await?;
                        }
                        let now = coordinator.rollout(&name).await?;
                        if shown.as_ref() != Some(&now) {
                            return Ok(Some((now.clone(), (reconciled, Some(now)))));
                        }
                    }
                }
            },
        );
        caller.stream(changes.map_err(status))
    }

    async fn logs(&self, request: Request<v1::LogsRequest>) -> Answer<Self::LogsStream> {
        let (coordinator, caller, v1::LogsRequest { node, follow }) =
            self.admit(request, Role::Viewer)?;
        let host = coordinator.host_named(&node).await.map_err(status)?;
        let pages = stream::try_unfold(0, move |after| {
            let store = coordinator.store.clone();
            let host = host.clone();
            async move {
                let page = store.logs(host, after).await?;
                let last = page.last().map(|(sequence, _)| *sequence);
                if last.is_none() && follow {
                    sleep(LOG_POLL).await;
                }
                let entries = stream::iter(page.into_iter().map(|(_, entry)| Ok(entry)));
                anyhow::Ok(last.or(follow.then_some(after)).map(|next| (entries, next)))
            }
        });
        caller.stream(pages.try_flatten().map_err(status))
    }

    async fn why(&self, request: Request<v1::Name>) -> Answer<v1::Explanation> {
        let (coordinator, caller, request) = self.admit(request, Role::Viewer)?;
        // Redaction can miss a secret, so a viewer sees no journal.
        coordinator
            .why(&request.name, caller.role >= Role::Operator)
            .await
            .map(Response::new)
            .map_err(status)
    }

    async fn steer(&self, request: Request<v1::RolloutCommand>) -> Answer<Reply> {
        let (coordinator, Caller { actor, .. }, request) = self.admit(request, Role::Operator)?;
        self.reply(async move { coordinator.rollout_command(&actor, request).await }).await
    }

    async fn mark(&self, request: Request<v1::MarkRequest>) -> Answer<Reply> {
        let (coordinator, Caller { actor, .. }, request) = self.admit(request, Role::Operator)?;
        self.reply(async move { coordinator.mark(&actor, request).await }).await
    }

    async fn take_over(&self, request: Request<v1::Name>) -> Answer<Reply> {
        let (coordinator, Caller { actor, .. }, request) = self.admit(request, Role::Admin)?;
        self.reply(async move { coordinator.take_over(&actor, &request.name).await }).await
    }

    async fn redirect_agents(&self, request: Request<v1::Name>) -> Answer<Reply> {
        let (coordinator, Caller { actor, .. }, request) = self.admit(request, Role::Admin)?;
        self.reply(async move { coordinator.redirect_agents(&actor, &request.name).await }).await
    }

    async fn list_estate(&self, request: Request<Nothing>) -> Answer<v1::PoolRegistry> {
        let (coordinator, Caller { actor, .. }, _) = self.admit(request, Role::Viewer)?;
        Ok(Response::new(coordinator.registry(&actor).await))
    }

    async fn change_pool(&self, request: Request<v1::PoolRequest>) -> Answer<v1::Applied> {
        let (coordinator, Caller { actor, .. }, request) = self.admit(request, Role::Operator)?;
        self.complete(async move { coordinator.change_pool(&actor, request).await }).await
    }

    async fn manage(&self, request: Request<v1::ManageRequest>) -> Answer<Reply> {
        let (coordinator, Caller { actor, .. }, request) = self.admit(request, Role::Operator)?;
        self.reply(async move { coordinator.manage(&actor, request).await }).await
    }

    async fn set_credential(&self, request: Request<v1::CredentialRequest>) -> Answer<Reply> {
        let (coordinator, Caller { actor, .. }, request) = self.admit(request, Role::Operator)?;
        self.reply(async move { coordinator.set_credential(&actor, request).await }).await
    }

    async fn create_user(&self, request: Request<v1::UserRequest>) -> Answer<v1::NewUser> {
        let (coordinator, Caller { actor, .. }, request) = self.admit(request, Role::Admin)?;
        self.complete(async move {
            let certificate_pem = coordinator.create_user(&actor, request).await?;
            Ok(v1::NewUser { certificate_pem, authority_pem: coordinator.authority.certificate() })
        })
        .await
    }

    async fn get_report(&self, request: Request<v1::RunName>) -> Answer<v1::Report> {
        let (coordinator, _, request) = self.admit(request, Role::Viewer)?;
        coordinator.report(&request).await.map(Response::new).map_err(status)
    }

    async fn list_audit(&self, request: Request<Nothing>) -> Answer<v1::EventList> {
        let events = self.admit(request, Role::Viewer)?.0.store.audit().await.map_err(status)?;
        Ok(Response::new(v1::EventList { events }))
    }

    async fn renew(&self, request: Request<Nothing>) -> Answer<v1::NewUser> {
        let (coordinator, mut caller, _) = self.admit(request, Role::Viewer)?;
        let renewed = coordinator.authority.renew(&mut caller.identity).map_err(status)?;
        Ok(Response::new(v1::NewUser {
            certificate_pem: renewed.unwrap_or_default(),
            authority_pem: coordinator.authority.certificate(),
        }))
    }

    async fn revoke_user(&self, request: Request<v1::Name>) -> Answer<Reply> {
        let (coordinator, Caller { actor, identity, .. }, request) =
            self.admit(request, Role::Admin)?;
        self.reply(async move {
            coordinator.revoke_user(&actor, &identity.key.fingerprint(), &request.name).await
        })
        .await
    }

    async fn list_users(&self, request: Request<Nothing>) -> Answer<v1::UserList> {
        Ok(Response::new(v1::UserList { users: self.admit(request, Role::Admin)?.0.users() }))
    }

    async fn backup(&self, request: Request<Nothing>) -> Answer<Self::BackupStream> {
        let (coordinator, caller, _) = self.admit(request, Role::Admin)?;
        let entry = audit(&caller.actor, "", "", "took a backup");
        let taken = self.complete(async move {
            coordinator.store.commit(&[entry]).await?;
            Backup::take(&coordinator.store, &coordinator.paths.data).await
        });
        caller.stream(chunks(taken.await?.into_inner().into()))
    }
}
