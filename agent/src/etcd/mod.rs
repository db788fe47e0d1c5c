//! The etcd member on this host, asked over its own gRPC API.

mod access;
mod snapshot;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use noderoll_proto::v1::{EtcdMember, EtcdMemberReport};
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

pub use self::access::{Access, host_service, is_stopped};
use self::api::cluster_client::ClusterClient;
use self::api::kv_client::KvClient;
use self::api::maintenance_client::MaintenanceClient;
use self::api::{Empty, Key, MemberId};
pub use self::snapshot::delete_snapshots;
use crate::journal::Log;

mod api {
    tonic::include_proto!("etcdserverpb");
}

/// A member that takes longer to answer a read is not counted as healthy.
const READ_DEADLINE: Duration = Duration::from_secs(2);
const CHANGE_DEADLINE: Duration = Duration::from_secs(15);
/// etcd refuses a change of its members for five seconds after any of them has connected.
const REMOVE_RETRY_PERIOD: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Member(Channel);

impl Member {
    pub async fn connect(access: &Access) -> Result<Self> {
        Ok(Self(access.connect(READ_DEADLINE).await?))
    }

    pub async fn report(&self) -> Result<EtcdMemberReport> {
        let status = self.status().await?;
        // This read is linearizable: it is answered only once the member has caught up with a quorum, so the member
        // list that follows is current.
        let key = Key { key: b"health".into() };
        let read = timeout(READ_DEADLINE, KvClient::new(self.0.clone()).range(key)).await;
        let read_error = match read {
            Ok(Err(status)) if status.code() != Code::PermissionDenied => {
                Some(status.message().to_owned())
            }
            Ok(_) => None,
            Err(_) => Some("it has no quorum, or is far behind".into()),
        };
        // A learner does not list the members.
        let listed =
            answer(READ_DEADLINE, ClusterClient::new(self.0.clone()).member_list(Empty {})).await;
        let listed = if read_error.is_some() { listed.unwrap_or_default() } else { listed? };
        let listing = |api::Member { id, name, peer_urls, client_urls, learner }| EtcdMember {
            id,
            name,
            peer_urls,
            client_urls,
            learner,
        };
        let alarm = |error: &String| Some(error.split_once("alarm:")?.1.trim().to_owned());
        let header = status.header.unwrap_or_default();
        Ok(EtcdMemberReport {
            etcd: header.cluster,
            member: header.member,
            leader: status.leader,
            members: listed.members.into_iter().map(listing).collect(),
            alarms: status.errors.iter().filter_map(alarm).collect(),
            trouble: read_error,
            raft_index: status.raft_index,
            version: status.version,
            bytes: status.bytes,
        })
    }

    fn maintenance(&self) -> MaintenanceClient<Channel> {
        MaintenanceClient::new(self.0.clone())
    }

    async fn status(&self) -> Result<api::Standing> {
        answer(READ_DEADLINE, self.maintenance().status(Empty {})).await
    }

    pub async fn move_leader(&self, id: u64, log: &Log) -> Result<()> {
        let status = self.status().await?;
        if status.header.is_some_and(|header| header.member == status.leader) {
            answer(CHANGE_DEADLINE, self.maintenance().move_leader(MemberId { id })).await?;
            log.say(format!("member {id:x} leads etcd now"));
        }
        Ok(())
    }

    pub async fn remove(&self, id: u64, log: &Log) -> Result<()> {
        let mut cluster = ClusterClient::new(self.0.clone());
        let deadline = Instant::now() + REMOVE_RETRY_PERIOD;
        let is_transient = |status: &Status| status.message().contains("unhealthy cluster");
        loop {
            let removed = timeout(CHANGE_DEADLINE, cluster.member_remove(MemberId { id })).await;
            match removed.context("etcd does not answer")? {
                Err(status) if is_transient(&status) && Instant::now() < deadline => {
                    sleep(POLL_INTERVAL).await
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

/// Removes this host's own member. The removal stops the member, often before it can answer, so the coordinator
/// confirms it later through another member.
pub async fn remove_own_member(access: &Access, id: u64, log: &Log) -> Result<()> {
    let member = match Member::connect(access).await {
        Err(cause) if is_stopped(&cause) => return Ok(()),
        connected => connected?,
    };
    // If its only peer is down, the removal fails for lack of quorum, and the member must stay up until the peer
    // returns.
    let is_listed = |report: EtcdMemberReport| report.members.iter().any(|listed| listed.id == id);
    match member.remove(id, log).await {
        Err(cause) if member.report().await.is_ok_and(is_listed) => Err(cause),
        _ => Ok(()),
    }
}

/// A learner may have been promoted since the coordinator checked the quorum, and stopping it would then lose the
/// quorum.
pub async fn require_not_one_of_two_voters(member: &Member) -> Result<()> {
    let Ok(report) = member.report().await else { return Ok(()) };
    let voters: Vec<_> = report.members.iter().filter(|it| !it.learner).map(|it| it.id).collect();
    if report.trouble.is_none() && voters.len() == 2 && voters.contains(&report.member) {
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
