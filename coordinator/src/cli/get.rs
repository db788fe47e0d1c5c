//! `get`, `why` and `logs`.

use anyhow::Result;
use noderoll_proto::terminal::{say, say_json};
use noderoll_proto::v1::{self, Nothing};
use noderoll_proto::{Exit, Exiting};

use super::client::{Coordinator, answer};
use super::show::{self, between, table};
use super::{Output, get_pools};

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
    /// Every change and override, with who made it
    Audit,
}

pub async fn list(coordinator: &Coordinator, kind: Kind, output: Output) -> Result<Exit> {
    let mut client = coordinator.connect().await?;
    match kind {
        Kind::Hosts => output.show(&answer(client.list_hosts(Nothing {}).await)?.hosts, |hosts| {
            let row = |host: v1::HostStatus| {
                let agent = if host.id.is_empty() {
                    "none"
                } else if host.connected {
                    "connected"
                } else {
                    "away"
                };
                let (node, cluster, address) = (
                    host.node.unwrap_or_default(),
                    host.cluster.unwrap_or_default(),
                    host.addresses.first().cloned().unwrap_or_default(),
                );
                [
                    node,
                    host.hostname,
                    host.id,
                    cluster,
                    agent.into(),
                    host.status.join(","),
                    address,
                    host.distribution,
                    host.version,
                ]
            };
            table(
                [
                    "NODE",
                    "HOSTNAME",
                    "ID",
                    "CLUSTER",
                    "AGENT",
                    "STATUS",
                    "ADDRESS",
                    "DISTRIBUTION",
                    "VERSION",
                ],
                hosts.iter().cloned().map(row),
            )
        }),
        Kind::Rollouts => {
            output.show(&answer(client.list_rollouts(Nothing {}).await)?.rollouts, |rollouts| {
                let row = |run: v1::RolloutStatus| {
                    let done = show::progress(&run);
                    [
                        run.name,
                        run.run.to_string(),
                        run.cluster,
                        run.method,
                        run.state,
                        done,
                        run.applied_at,
                    ]
                };
                table(
                    ["NAME", "RUN", "CLUSTER", "METHOD", "STATE", "DONE", "APPLIED"],
                    rollouts.iter().cloned().map(row),
                )
            })
        }
        Kind::Clusters => {
            output.show(&answer(client.list_clusters(Nothing {}).await)?.clusters, |clusters| {
                let row = |it: v1::ClusterStatus| {
                    [
                        it.name,
                        it.distribution,
                        it.nodes.to_string(),
                        it.unavailable.join("; "),
                        it.trouble.unwrap_or_default(),
                    ]
                };
                table(
                    ["NAME", "DISTRIBUTION", "NODES", "UNAVAILABLE", "TROUBLE"],
                    clusters.iter().cloned().map(row),
                )
            })
        }
        Kind::Pools => output.show(&answer(client.list_estate(Nothing {}).await)?.pools, |all| {
            get_pools::pools(all)
        }),
        Kind::Machines => output
            .show(&answer(client.list_estate(Nothing {}).await)?.machines, |all| {
                get_pools::machines(all)
            }),
        Kind::Templates => output
            .show(&answer(client.list_estate(Nothing {}).await)?.templates, |all| {
                get_pools::templates(all)
            }),
        Kind::Drivers => output
            .show(&answer(client.list_estate(Nothing {}).await)?.drivers, |all| {
                get_pools::drivers(all)
            }),
        Kind::Credentials => output
            .show(&answer(client.list_estate(Nothing {}).await)?.credentials, |all| {
                get_pools::credentials(all)
            }),
        Kind::Etcd => output
            .show(&answer(client.list_etcd(Nothing {}).await)?.clusters, |clusters| {
                clusters.iter().map(show::etcd).collect::<Vec<_>>().join("\n\n")
            }),
        Kind::Leases => {
            output.show(&answer(client.list_leases(Nothing {}).await)?.leases, |leases| {
                let row = |it: v1::LeaseStatus| {
                    [
                        it.kind,
                        it.name,
                        it.holder,
                        it.state,
                        between(it.since.as_ref(), None),
                        between(it.last_contact.as_ref(), None),
                    ]
                };
                table(
                    ["KIND", "NAME", "HOLDER", "STATE", "AGE", "SILENT FOR"],
                    leases.iter().cloned().map(row),
                )
            })
        }
        Kind::Users => output.show(&answer(client.list_users(Nothing {}).await)?.users, |users| {
            let row = |it: v1::UserStatus| {
                [it.name, it.role, format!("{:.12}", it.key_sha256), it.created_at]
            };
            table(["NAME", "ROLE", "KEY", "CREATED"], users.iter().cloned().map(row))
        }),
        Kind::Events | Kind::Audit => {
            let listed = if let Kind::Audit = kind {
                client.list_audit(Nothing {}).await
            } else {
                client.list_events(Nothing {}).await
            };
            output.show(&answer(listed)?.events, |events| {
                table(
                    ["TIME", "BY", "ROLLOUT", "NODE", "MESSAGE"],
                    events
                        .iter()
                        .cloned()
                        .map(|it| [it.at, it.actor, it.rollout, it.node, it.message]),
                )
            })
        }
    }?;
    Ok(Exit::Done)
}

pub async fn why(coordinator: &Coordinator, name: String, output: Output) -> Result<Exit> {
    output.show(
        &answer(coordinator.connect().await?.why(v1::Name { name }).await)?,
        |explanation| {
            let mut lines = vec![explanation.summary.clone()];
            for v1::Reason { what, whose, waiting_helps, next_command } in &explanation.reasons {
                lines.push(format!("- {}", show::one_line(what)));
                let parts = [
                    ("Whose", whose.as_str()),
                    ("Waiting helps", if *waiting_helps { "yes" } else { "no" }),
                    ("Next", next_command),
                ];
                lines.extend(
                    parts
                        .iter()
                        .filter(|(_, text)| !text.is_empty())
                        .map(|(label, text)| format!("  {label}: {text}")),
                );
            }
            lines.extend(explanation.reasons.is_empty().then(|| "Nothing blocks it.".to_owned()));
            lines.join("\n")
        },
    )?;
    Ok(Exit::Done)
}

pub async fn logs(
    coordinator: &Coordinator,
    request: v1::LogsRequest,
    output: Output,
) -> Result<Exit> {
    if request.follow && output.is_json() {
        return Err(Exit::BadInput.because("--follow prints text only"));
    }
    let mut entries = answer(coordinator.connect().await?.logs(request).await)?;
    let mut steps: Vec<v1::LogEntry> = Vec::new();
    // Output arrives in pieces that may end within a line, or within a character.
    let print = |step: &mut v1::LogEntry, all: bool| {
        let whole_lines =
            step.data.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        let printed: Vec<_> =
            step.data.drain(..if all { step.data.len() } else { whole_lines }).collect();
        String::from_utf8_lossy(&printed).lines().for_each(say);
    };
    while let Some(entry) = entries.message().await.map_err(Exiting::from)? {
        match steps.last_mut() {
            Some(last) if last.step == entry.step => last.data.extend(entry.data),
            last => {
                if !output.is_json() {
                    last.into_iter().for_each(|last| print(last, true));
                    say(format!(
                        "== {} {}: {}",
                        entry.at,
                        entry.step.split('.').next().unwrap_or_default(),
                        entry.title
                    ));
                }
                steps.push(entry);
            }
        }
        steps
            .last_mut()
            .into_iter()
            .filter(|_| !output.is_json())
            .for_each(|last| print(last, false));
    }
    if output.is_json() {
        let shown = |it: v1::LogEntry| serde_json::json!({"at": it.at, "step": it.step, "title": it.title, "text": String::from_utf8_lossy(&it.data)});
        say_json(&steps.into_iter().map(shown).collect::<Vec<_>>())?;
    } else {
        steps.last_mut().into_iter().for_each(|last| print(last, true));
    }
    Ok(Exit::Done)
}
