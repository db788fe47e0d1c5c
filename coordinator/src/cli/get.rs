//! `get`.

use anyhow::Result;
use noderoll_proto::Exit;
use noderoll_proto::v1::Nothing;

use super::client::{Remote, answer};
use super::{Output, show, tables};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kind {
    #[value(alias = "host", alias = "nodes")]
    Hosts,
    #[value(alias = "rollout")]
    Rollouts,
    #[value(alias = "cluster")]
    Clusters,
    Etcd,
    #[value(alias = "lease")]
    Leases,
    #[value(alias = "event")]
    Events,
    #[value(alias = "pool")]
    Pools,
    #[value(alias = "machine")]
    Machines,
    #[value(alias = "template")]
    Templates,
    #[value(alias = "driver")]
    Drivers,
    #[value(alias = "credential")]
    PemPair,
    #[value(alias = "user")]
    Users,
    /// Every change and override, with who made it
    Audit,
}

pub async fn list(remote: &Remote, kind: Kind, output: Output) -> Result<Exit> {
    let mut client = remote.connect().await?;
    match kind {
        Kind::Hosts => {
            output.list(answer(client.list_hosts(Nothing {}).await)?.hosts, tables::hosts)
        }
        Kind::Rollouts => {
            output.list(answer(client.list_rollouts(Nothing {}).await)?.rollouts, tables::rollouts)
        }
        Kind::Clusters => {
            output.list(answer(client.list_clusters(Nothing {}).await)?.clusters, tables::clusters)
        }
        Kind::Leases => {
            output.list(answer(client.list_leases(Nothing {}).await)?.leases, tables::leases)
        }
        Kind::Events => {
            output.list(answer(client.list_events(Nothing {}).await)?.events, tables::events)
        }
        Kind::Audit => {
            output.list(answer(client.list_audit(Nothing {}).await)?.events, tables::events)
        }
        Kind::Users => {
            output.list(answer(client.list_users(Nothing {}).await)?.users, tables::users)
        }
        Kind::Pools => {
            output.list(answer(client.list_estate(Nothing {}).await)?.pools, tables::pools)
        }
        Kind::Machines => {
            output.list(answer(client.list_estate(Nothing {}).await)?.machines, tables::machines)
        }
        Kind::Templates => {
            output.list(answer(client.list_estate(Nothing {}).await)?.templates, tables::templates)
        }
        Kind::Drivers => {
            output.list(answer(client.list_estate(Nothing {}).await)?.drivers, tables::drivers)
        }
        Kind::PemPair => output
            .list(answer(client.list_estate(Nothing {}).await)?.credentials, tables::credentials),
        Kind::Etcd => output.list(answer(client.list_etcd(Nothing {}).await)?.clusters, |all| {
            all.iter().map(show::etcd).collect::<Vec<_>>().join("\n\n")
        }),
    }?;
    Ok(Exit::Done)
}
