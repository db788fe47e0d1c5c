//! The etcd member on this host, asked over its own gRPC API.

mod access;
mod snapshot;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use noderoll_proto::v1::{Listing, Testimony};
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

pub use self::access::{Access, host_service, is_stopped};
use self::api::cluster_client::ClusterClient;
use self::api::kv_client::KvClient;
use self::api::maintenance_client::MaintenanceClient;
use self::api::{Empty, Key, MemberId};
use crate::distribution;
use crate::journal::Log;

mod api {
    tonic::include_proto!("etcdserverpb");
}

/// A member that takes longer over a read is not one to lean on.
const READ_DEADLINE: Duration = Duration::from_secs(2);
const CHANGE_DEADLINE: Duration = Duration::from_secs(15);
/// etcd refuses a change of its members for five seconds after any of them has connected.
const REFUSALS_LAST: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(500);

pub struct Member(Channel);

impl Member {
    pub async fn on_this_host() -> Result<Self> {
        let access = distribution::etcd().await?.context("the host runs no etcd")?;
        Ok(Self(access.connect(READ_DEADLINE).await?))
    }

    pub async fn testify(&self) -> Result<Testimony> {
        let standing = self.standing().await?;
        // It is answered only once the member has all that a quorum has agreed on, the list of members too.
        let key = Key { key: b"health".into() };
        let read = timeout(READ_DEADLINE, KvClient::new(self.0.clone()).range(key)).await;
        let trouble = match read {
            Ok(Err(status)) if status.code() != Code::PermissionDenied => {
                Some(status.message().to_owned())
            }
            Ok(_) => None,
            Err(_) => Some("it has no quorum, or is far behind".into()),
        };
        // A learner does not say.
        let listed =
            answer(READ_DEADLINE, ClusterClient::new(self.0.clone()).member_list(Empty {})).await;
        let listed = if trouble.is_some() { listed.unwrap_or_default() } else { listed? };
        let listing = |api::Member { id, name, peer_urls, client_urls, learner }| Listing {
            id,
            name,
            peer_urls,
            client_urls,
            learner,
        };
        let header = standing.header.unwrap_or_default();
        Ok(Testimony {
            etcd: header.cluster,
            member: header.member,
            leader: standing.leader,
            members: listed.members.into_iter().map(listing).collect(),
            alarms: standing
                .errors
                .iter()
                .filter_map(|error| Some(error.split_once("alarm:")?.1.trim().to_owned()))
                .collect(),
            trouble,
            raft_index: standing.raft_index,
            version: standing.version,
            bytes: standing.bytes,
        })
    }

    async fn standing(&self) -> Result<api::Standing> {
        answer(READ_DEADLINE, MaintenanceClient::new(self.0.clone()).status(Empty {})).await
    }

    pub async fn hand_leadership_to(&self, id: u64, log: &Log) -> Result<()> {
        let standing = self.standing().await?;
        if standing.header.is_some_and(|header| header.member == standing.leader) {
            answer(
                CHANGE_DEADLINE,
                MaintenanceClient::new(self.0.clone()).move_leader(MemberId { id }),
            )
            .await?;
            log.say(format!("member {id:x} leads etcd now"));
        }
        Ok(())
    }

    pub async fn remove(&self, id: u64, log: &Log) -> Result<()> {
        let (mut cluster, deadline) =
            (ClusterClient::new(self.0.clone()), Instant::now() + REFUSALS_LAST);
        loop {
            let removed = timeout(CHANGE_DEADLINE, cluster.member_remove(MemberId { id })).await;
            match removed.context("etcd does not answer")? {
                Err(status)
                    if status.message().contains("unhealthy cluster")
                        && Instant::now() < deadline =>
                {
                    sleep(PAUSE).await
                }
                Err(status) if status.code() != Code::NotFound => {
                    bail!("etcd says: {}", status.message())
                }
                _ => {
                    log.say(format!("removed etcd member {id:x}"));
                    return Ok(());
                }
            }
        }
    }
}

/// Removes this host's own member. That ends it, often before it can answer; a survivor confirms the removal later.
pub async fn resign(id: u64, log: &Log) -> Result<()> {
    let Some(access) = distribution::etcd().await? else { return Ok(()) };
    let member = match access.connect(READ_DEADLINE).await {
        Err(cause) if is_stopped(&cause) => return Ok(()),
        connected => Member(connected?),
    };
    // With its peer away it has no quorum, and must stay up for when that returns.
    let is_listed = |said: Testimony| said.members.iter().any(|listed| listed.id == id);
    match member.remove(id, log).await {
        Err(cause) if member.testify().await.is_ok_and(is_listed) => Err(cause),
        _ => Ok(()),
    }
}

/// A member that was still joining when the guard looked may have been promoted since, and its stop would then end the quorum.
pub async fn require_not_one_of_two_voters() -> Result<()> {
    let Ok(member) = Member::on_this_host().await else { return Ok(()) };
    let Ok(said) = member.testify().await else { return Ok(()) };
    let voters: Vec<_> = said.members.iter().filter(|it| !it.learner).map(|it| it.id).collect();
    if said.trouble.is_none() && voters.len() == 2 && voters.contains(&said.member) {
        bail!(
            "it has just become one of two etcd voters, so it was not stopped; \
             a retry removes its member first"
        );
    }
    Ok(())
}

async fn answer<T>(
    deadline: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T> {
    let answered = timeout(deadline, call).await.ok().context("etcd does not answer")?;
    answered.map(Response::into_inner).map_err(|status| anyhow!("etcd says: {}", status.message()))
}
