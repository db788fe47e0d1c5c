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
    Credentials,
    #[value(alias = "user")]
    Users,
    #[value(alias = "token")]
    Tokens,
    /// Every change and override, with who made it
    Audit,
}

pub async fn list(remote: &Remote, kind: Kind, output: Output) -> Result<Exit> {
    let mut client = remote.connect().await?;
    macro_rules! get {
        ($call:ident) => {
            answer(client.$call(Nothing {}).await)?
        };
    }
    match kind {
        Kind::Hosts => output.list(get!(list_hosts).hosts, tables::hosts),
        Kind::Rollouts => output.list(get!(list_rollouts).rollouts, tables::rollouts),
        Kind::Clusters => output.list(get!(list_clusters).clusters, tables::clusters),
        Kind::Leases => output.list(get!(list_leases).leases, tables::leases),
        Kind::Events => output.list(get!(list_events).events, tables::events),
        Kind::Audit => output.list(get!(list_audit).events, tables::events),
        Kind::Users => output.list(get!(list_users).users, tables::users),
        Kind::Tokens => output.list(get!(list_tokens).tokens, tables::tokens),
        Kind::Pools => output.list(get!(list_estate).pools, tables::pools),
        Kind::Machines => output.list(get!(list_estate).machines, tables::machines),
        Kind::Templates => output.list(get!(list_estate).templates, tables::templates),
        Kind::Drivers => output.list(get!(list_estate).drivers, tables::drivers),
        Kind::Credentials => output.list(get!(list_estate).credentials, tables::credentials),
        Kind::Etcd => output.list(get!(list_etcd).clusters, |all| {
            all.iter().map(show::etcd).collect::<Vec<_>>().join("\n\n")
        }),
    }?;
    Ok(Exit::Done)
}
