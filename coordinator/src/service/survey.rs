//! What `install` must know: where hosts can find the coordinator, and which program each runs.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use noderoll_engine::HostId;
use noderoll_engine::kube::Node;
use noderoll_proto::v1::{self, answer::Answer, question::About};
use tokio::time::timeout;

use super::Coordinator;
use crate::state::Registered;

/// A host that takes longer to say is visited by `install`, which finds out there.
const ANSWER_DEADLINE: Duration = Duration::from_secs(10);

impl Coordinator {
    pub async fn survey_agents(&self, cluster: &str) -> Result<v1::AgentSurvey> {
        let cache = self.state.lock().await;
        let (registered, mut addresses) =
            (cache.infra.cluster(cluster)?, cache.infra.redirect.clone());
        drop(cache);
        if addresses.is_empty() {
            if let Some(listen) = self.unadvertised {
                addresses.extend(toward_nodes(listen, &registered));
            }
            addresses.extend(self.executor.addresses.iter().cloned());
        }
        let programs = join_all(self.agents.hosts().into_iter().map(|host| self.program_of(host)));
        Ok(v1::AgentSurvey { addresses, programs: programs.await.into_iter().flatten().collect() })
    }

    async fn program_of(&self, host: HostId) -> Option<(String, String)> {
        let asked = self.agents.ask(&host, About::Program(v1::Nothing {}));
        match timeout(ANSWER_DEADLINE, asked).await {
            Ok(Ok(Answer::ProgramSha256(sha256))) => Some((host.to_string(), sha256)),
            _ => None,
        }
    }
}

/// Returns the addresses at which the cluster's nodes would reach a socket that listens on all of them.
fn toward_nodes(listen: SocketAddr, registered: &Registered) -> Vec<String> {
    let reachable = |node: &Node| {
        let mut addresses = node.addresses.iter().filter_map(|it| it.parse().ok());
        // Only a socket for IPv6 takes connections of both families.
        addresses.find(|address: &IpAddr| listen.is_ipv6() || address.is_ipv4())
    };
    let peers: Vec<_> =
        registered.cluster().view().snapshot.nodes.values().filter_map(reachable).collect();
    let own: BTreeSet<_> = peers.into_iter().filter_map(source_toward).collect();
    own.into_iter().map(|ip| SocketAddr::new(ip, listen.port()).to_string()).collect()
}

/// Returns this machine's address on its route to `peer`. Connecting a UDP socket sends nothing.
fn source_toward(peer: IpAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((peer, 1)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
