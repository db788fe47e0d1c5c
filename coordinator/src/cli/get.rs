//! `get`.

use anyhow::Result;
use noderoll_engine::kube::Selector;
use noderoll_proto::Exit;
use noderoll_proto::v1::{Nothing, document_request};

use super::client::{Remote, answer};
use super::{Output, documents, show, tables};
use crate::report::hosts::is_selected;

#[derive(clap::Args)]
pub struct Get {
    /// What to list
    kind: Kind,
    /// Show only the rollout, cluster, pool, template or driver of this name
    name: Option<String>,
    /// List only the hosts whose Node has these labels, as in kubectl
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    /// For hosts, add the OS, kernel, uptime, certificate expiry and last change
    Wide,
    Json,
    /// What was applied, fit to apply again
    Yaml,
}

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

impl Kind {
    fn of_document(self) -> Option<document_request::Kind> {
        Some(match self {
            Self::Rollouts => document_request::Kind::Rollout,
            Self::Clusters => document_request::Kind::Cluster,
            Self::Pools => document_request::Kind::Pool,
            Self::Templates => document_request::Kind::Template,
            Self::Drivers => document_request::Kind::Driver,
            _ => return None,
        })
    }
}

/// Keeps the objects of that name, or all if none is given.
fn named<T>(mut all: Vec<T>, name: &Option<String>, name_of: fn(&T) -> &String) -> Result<Vec<T>> {
    let Some(name) = name else { return Ok(all) };
    if !all.iter().any(|it| name_of(it) == name) {
        let hint = noderoll_engine::text::hint(name, all.iter().map(|it| name_of(it).as_str()));
        return Err(Exit::BadInput.because(format!("there is none called {name}{hint}")));
    }
    all.retain(|it| name_of(it) == name);
    Ok(all)
}

pub async fn list(
    remote: &Remote,
    Get { kind, name, selector, output: format }: Get,
) -> Result<Exit> {
    if selector.is_some() && !matches!(kind, Kind::Hosts) {
        return Err(Exit::BadInput.because("-l works only with `noderoll get hosts`"));
    }
    let document_kind = kind.of_document();
    if document_kind.is_none() && (name.is_some() || format == Format::Yaml) {
        return Err(Exit::BadInput.because(
            "a name and -o yaml work only with rollouts, clusters, pools, templates and drivers",
        ));
    }
    let output = match format {
        Format::Yaml => {
            return documents::print(remote, document_kind.unwrap_or_default(), name).await;
        }
        Format::Json => Output { output: super::Format::Json },
        Format::Text | Format::Wide => Output::default(),
    };
    let mut client = remote.connect().await?;
    macro_rules! get {
        ($call:ident) => {
            answer(client.$call(Nothing {}).await)?
        };
    }
    match kind {
        Kind::Hosts => {
            let mut hosts = get!(list_hosts).hosts;
            if format == Format::Wide && hosts.iter().any(|host| host.power.is_some()) {
                get!(read_power);
                hosts = get!(list_hosts).hosts;
            }
            hosts.retain(|host| selector.as_ref().is_none_or(|it| is_selected(host, it)));
            output.list(hosts, |all| tables::hosts(all, format == Format::Wide))
        }
        Kind::Rollouts => output
            .list(named(get!(list_rollouts).rollouts, &name, |it| &it.name)?, tables::rollouts),
        Kind::Clusters => output
            .list(named(get!(list_clusters).clusters, &name, |it| &it.name)?, tables::clusters),
        Kind::Leases => output.list(get!(list_leases).leases, tables::leases),
        Kind::Events => output.list(get!(list_events).events, tables::events),
        Kind::Audit => output.list(get!(list_audit).events, tables::events),
        Kind::Users => output.list(get!(list_users).users, tables::users),
        Kind::Tokens => output.list(get!(list_tokens).tokens, tables::tokens),
        Kind::Pools => {
            output.list(named(get!(list_estate).pools, &name, |it| &it.name)?, tables::pools)
        }
        Kind::Machines => output.list(get!(list_estate).machines, tables::machines),
        Kind::Templates => output
            .list(named(get!(list_estate).templates, &name, |it| &it.name)?, tables::templates),
        Kind::Drivers => {
            output.list(named(get!(list_estate).drivers, &name, |it| &it.name)?, tables::drivers)
        }
        Kind::Credentials => output.list(get!(list_estate).credentials, tables::credentials),
        Kind::Etcd => output.list(get!(list_etcd).clusters, |all| {
            all.iter().map(show::etcd).collect::<Vec<_>>().join("\n\n")
        }),
    }?;
    Ok(Exit::Done)
}
