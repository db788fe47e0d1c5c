//! What operators may call.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use noderoll_engine::pools::Actor;
use noderoll_proto::v1::{self, Nothing, Reply, operator_server::Operator};
use tokio::time::sleep;
use tonic::{Request, Response, Status};

use super::{Api, identity, status, whole};
use crate::control::Control;
use crate::pki::Identity;

/// Quick enough to look live, and no faster than a terminal can show.
const REFRESH: Duration = Duration::from_millis(50);
const LOG_POLL: Duration = Duration::from_millis(250);
const EVENTS_LISTED: u32 = 1000;

type Answer<T> = Result<Response<T>, Status>;

impl Api {
    /// The only way to the coordinator from here, so that no call can forget the check.
    fn admit<T>(&self, request: Request<T>) -> Result<(Arc<Control>, Actor, T), Status> {
        match identity(&request)? {
            Identity::Operator(actor) => Ok((Arc::clone(&self.0), actor, request.into_inner())),
            Identity::Agent { .. } => Err(Status::permission_denied(
                "an agent's certificate cannot call the operator's API",
            )),
        }
    }
}

async fn reply(
    work: impl Future<Output = anyhow::Result<String>> + Send + 'static,
) -> Answer<Reply> {
    Ok(whole(work).await?.map(|message| Reply { message }))
}

#[tonic::async_trait]
impl Operator for Api {
    type WatchStream = BoxStream<'static, Result<v1::RolloutStatus, Status>>;
    type LogsStream = BoxStream<'static, Result<v1::LogEntry, Status>>;

    async fn create_token(&self, request: Request<v1::TokenRequest>) -> Answer<v1::NewToken> {
        let (control, actor, request) = self.admit(request)?;
        whole(
            async move { Ok(v1::NewToken { token: control.create_token(&actor, request).await? }) },
        )
        .await
    }

    async fn apply(&self, request: Request<v1::ApplyRequest>) -> Answer<v1::Applied> {
        let (control, actor, request) = self.admit(request)?;
        whole(async move { control.apply(&actor, request).await }).await
    }

    async fn delete(&self, request: Request<v1::DeleteRequest>) -> Answer<Reply> {
        let (control, actor, request) = self.admit(request)?;
        reply(async move { control.delete(&actor, request).await }).await
    }

    async fn list_hosts(&self, request: Request<Nothing>) -> Answer<v1::HostList> {
        Ok(Response::new(v1::HostList { hosts: self.admit(request)?.0.hosts().await }))
    }

    async fn list_rollouts(&self, request: Request<Nothing>) -> Answer<v1::RolloutList> {
        Ok(Response::new(v1::RolloutList { rollouts: self.admit(request)?.0.rollouts().await }))
    }

    async fn list_clusters(&self, request: Request<Nothing>) -> Answer<v1::ClusterList> {
        Ok(Response::new(v1::ClusterList { clusters: self.admit(request)?.0.clusters().await }))
    }

    async fn list_etcd(&self, request: Request<Nothing>) -> Answer<v1::EtcdList> {
        Ok(Response::new(v1::EtcdList { clusters: self.admit(request)?.0.etcd().await }))
    }

    async fn list_leases(&self, request: Request<Nothing>) -> Answer<v1::LeaseList> {
        Ok(Response::new(v1::LeaseList { leases: self.admit(request)?.0.leases().await }))
    }

    async fn list_events(&self, request: Request<Nothing>) -> Answer<v1::EventList> {
        Ok(Response::new(v1::EventList {
            events: self.admit(request)?.0.store.events(EVENTS_LISTED).await.map_err(status)?,
        }))
    }

    async fn watch(&self, request: Request<v1::Name>) -> Answer<Self::WatchStream> {
        let (control, _, v1::Name { name }) = self.admit(request)?;
        let changes =
            stream::try_unfold((control.ticked.subscribe(), None), move |(mut ticked, shown)| {
                let (control, name) = (Arc::clone(&control), name.clone());
                async move {
                    loop {
                        let now = control.rollout(&name).await?;
                        if shown.as_ref() != Some(&now) {
                            return Ok(Some((now.clone(), (ticked, Some(now)))));
                        }
                        sleep(REFRESH).await;
                        ticked.changed().await?;
                    }
                }
            });
        Ok(Response::new(changes.map_err(status).boxed()))
    }

    async fn logs(&self, request: Request<v1::LogsRequest>) -> Answer<Self::LogsStream> {
        let (control, _, v1::LogsRequest { node, follow }) = self.admit(request)?;
        let host = control.host_named(&node).await.map_err(status)?;
        let pages = stream::try_unfold(0, move |after| {
            let (store, host) = (control.store.clone(), host.clone());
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
        Ok(Response::new(pages.try_flatten().map_err(status).boxed()))
    }

    async fn why(&self, request: Request<v1::Name>) -> Answer<v1::Explanation> {
        let (control, _, request) = self.admit(request)?;
        control.why(&request.name).await.map(Response::new).map_err(status)
    }

    async fn steer(&self, request: Request<v1::SteerRequest>) -> Answer<Reply> {
        let (control, actor, request) = self.admit(request)?;
        reply(async move { control.steer(&actor, request).await }).await
    }

    async fn mark(&self, request: Request<v1::MarkRequest>) -> Answer<Reply> {
        let (control, actor, request) = self.admit(request)?;
        reply(async move { control.mark(&actor, request).await }).await
    }

    async fn take_over(&self, request: Request<v1::Name>) -> Answer<Reply> {
        let (control, actor, request) = self.admit(request)?;
        reply(async move { control.take_over(&actor, &request.name).await }).await
    }

    async fn redirect_agents(&self, request: Request<v1::Name>) -> Answer<Reply> {
        let (control, actor, request) = self.admit(request)?;
        reply(async move { control.redirect_agents(&actor, &request.name).await }).await
    }

    async fn list_estate(&self, request: Request<Nothing>) -> Answer<v1::Estate> {
        let (control, actor, _) = self.admit(request)?;
        Ok(Response::new(control.estate(&actor).await))
    }

    async fn change_pool(&self, request: Request<v1::PoolRequest>) -> Answer<v1::Applied> {
        let (control, actor, request) = self.admit(request)?;
        whole(async move { control.change_pool(&actor, request).await }).await
    }

    async fn manage(&self, request: Request<v1::ManageRequest>) -> Answer<Reply> {
        let (control, actor, request) = self.admit(request)?;
        reply(async move { control.manage(&actor, request).await }).await
    }

    async fn set_credential(&self, request: Request<v1::CredentialRequest>) -> Answer<Reply> {
        let (control, actor, request) = self.admit(request)?;
        reply(async move { control.set_credential(&actor, request).await }).await
    }

    async fn create_user(&self, request: Request<v1::UserRequest>) -> Answer<v1::NewUser> {
        let (control, actor, request) = self.admit(request)?;
        whole(async move {
            Ok(v1::NewUser { certificate_pem: control.create_user(&actor, request).await? })
        })
        .await
    }
}
