//! Joining: the server and the token are tried, and only then is anything written.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use noderoll_proto::v1::invitation::Invitation;
use noderoll_proto::v1::{Join, K3sInvitation};
use tokio::time::{Instant, sleep};

use super::draft::Draft;
use super::originals::Originals;
use super::plan::Plan;
use super::service::{STOPPED_UNIT, Service};
use super::supervisor::Supervisor;
use super::token::{Credential, Token, predates_bootstrap_tokens};
use super::tool::Tool;
use super::{artifacts, config, hardening, start};
use crate::disk::{self, Disk};
use crate::distribution::{self, check_skew};
use crate::journal::Log;
use crate::link::Agent;
use crate::{facts, state, system};

/// A step may just have changed the host's network.
const SERVER_DEADLINE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_secs(1);

/// Changes nothing, and fails if the host could not join now.
pub async fn check(tool: Tool, join: &Join) -> Result<()> {
    let invitation = invitation(tool, join)?;
    let (mut plan, version) = plan(tool, join, invitation).await?;
    let supervisor = find_server(&plan.draft, invitation).await?;
    let quiet = &|_| {};
    use_server(&mut plan.draft, &supervisor, quiet)?;
    if !join.server
        && let Some(fault) = token_fault(&plan.draft, &supervisor, invitation).await?
    {
        replace_token(&mut plan.draft, fault, [&version, &join.cluster_version], "")?;
    }
    Ok(())
}

pub async fn run(tool: Tool, join: &Join, agent: &Agent, log: &Log) -> Result<()> {
    let invitation = invitation(tool, join)?;
    let (mut plan, version) = plan(tool, join, invitation).await?;
    if let Some(other) = plan.draft.service()?.node_name().filter(|it| *it != join.node_name) {
        bail!("the host has the identity of node {other}; remove it from its cluster first");
    }
    let (draft, say) = (&mut plan.draft, &|line| log.say(line));
    if join.server {
        // It starts through the server that invited it, and tries again by itself while that is out of reach.
        if let Ok(supervisor) = find_server(draft, invitation).await {
            use_server(draft, &supervisor, say)?;
        }
    } else {
        let supervisor = await_server(draft, invitation).await?;
        use_server(draft, &supervisor, say)?;
        if let Some(fault) = token_fault(draft, &supervisor, invitation).await? {
            replace_token(draft, fault, [&version, &join.cluster_version], &invitation.token)?;
            log.say(format!("{fault}, so it joins by a new bootstrap token"));
        }
    }
    let service = write(plan, join, agent, log).await?;

    // These hold for the first start alone, so the taint does not stay in the configuration.
    let mut arguments = vec![format!("--node-taint={}", join.holding_taint)];
    if join.server && service.config.value("server").is_some() {
        // Its own setting may name a load balancer that leads back to itself.
        arguments.push(format!("--server={}", invitation.server));
    }
    start::first(&service, &arguments, log).await?;
    Originals::forget()?;
    state::remove(STOPPED_UNIT)
}

fn invitation(tool: Tool, join: &Join) -> Result<&K3sInvitation> {
    match distribution::invitation(join) {
        Some(Invitation::K3s(invitation)) if !invitation.authority_pem.is_empty() => Ok(invitation),
        _ => bail!("the coordinator did not say which {tool} servers there are; upgrade it"),
    }
}

/// Also gives the version that the host would run.
async fn plan(tool: Tool, join: &Join, invitation: &K3sInvitation) -> Result<(Plan, String)> {
    let disk = match join.settings {
        Some(_) => Originals::load()?.undo(&Disk::host())?,
        None => Disk::host(),
    };
    let plan = Plan::make(tool, disk, join, invitation)?;
    let service = plan.draft.service()?;
    let program = service.unit.program();
    let version = match &join.settings {
        Some(lent) if plan.missing.iter().any(|(_, path)| path == program) => lent.version.clone(),
        _ => distribution::version(program, &["--version"]).await.with_context(|| {
            format!(
                "no {} host of its role can lend it {tool}; install that in its image or in a step",
                facts::architecture()
            )
        })?,
    };
    check_skew(&version, &join.cluster_version)?;
    if join.settings.is_some() {
        hardening::require_selinux_policy(&service, &plan.draft.disk)?;
    }
    Ok((plan, version))
}

/// The host's own `server` if that answers, and otherwise the first of the cluster's that does.
async fn find_server(draft: &Draft, invitation: &K3sInvitation) -> Result<Supervisor> {
    let config = draft.service()?.config;
    let listed = [&invitation.server].into_iter().chain(&invitation.other_servers);
    let (mut tried, mut faults) = (Vec::new(), Vec::new());
    for url in config.value("server").into_iter().chain(listed.map(String::as_str)) {
        if !tried.contains(&url) {
            tried.push(url);
            match Supervisor::reach(url, &invitation.authority_pem).await {
                Ok(supervisor) => return Ok(supervisor),
                Err(cause) => faults.push(cause.to_string()),
            }
        }
    }
    Err(anyhow!("it reaches no server of the cluster ({})", faults.join("; ")))
}

async fn await_server(draft: &Draft, invitation: &K3sInvitation) -> Result<Supervisor> {
    let deadline = Instant::now() + SERVER_DEADLINE;
    loop {
        match find_server(draft, invitation).await {
            Err(_) if Instant::now() < deadline => sleep(PAUSE).await,
            found => return found,
        }
    }
}

/// The new address must last: a node forgets the servers that it has learned of whenever it starts with another `server`.
fn use_server(draft: &mut Draft, live: &Supervisor, say: &(dyn Fn(String) + Sync)) -> Result<()> {
    let service = draft.service()?;
    match service.config.value("server") {
        Some(own) if own == live.url => return Ok(()),
        Some(own) => say(format!("{own} does not answer, so `server` becomes {}", live.url)),
        // It shares an external datastore, and needs none.
        None if service.is_server() => return Ok(()),
        None => {}
    }
    draft.set("server", vec![live.url.clone()])
}

/// Why a worker's own token will not let it in, if it will not.
async fn token_fault(
    draft: &Draft,
    supervisor: &Supervisor,
    invitation: &K3sInvitation,
) -> Result<Option<&'static str>> {
    let own = draft.service()?.config.token(&draft.disk)?;
    let Some(own) = own.as_deref().and_then(Token::parse) else {
        return Ok(Some("it has no token"));
    };
    Ok(match &own.credential {
        _ if !own.trusts(&invitation.authority_hash) => Some("its token is for another CA"),
        Credential::Bootstrap(_) => Some("its token is a bootstrap token"),
        Credential::Password(password) => {
            let is_good = supervisor.accepts(draft.tool, password).await?;
            (!is_good).then_some("the server turns its token away")
        }
    })
}

/// Gives a worker the invitation's bootstrap token, if both its program and the cluster know such tokens.
///
/// The token is withdrawn after the join, and stays in the configuration all the same. The node is
/// known by its certificate from then on, but does not start without a well-formed token.
fn replace_token(draft: &mut Draft, fault: &str, versions: [&str; 2], token: &str) -> Result<()> {
    let tool = draft.tool;
    if let Some(old) = versions.into_iter().find(|version| predates_bootstrap_tokens(version)) {
        bail!(
            "{fault}, and {tool} {old} is too old for bootstrap tokens; \
             remove any other token, and set `token:` in {} to the servers' `agent-token`, \
             or if they have none to what is in their {}",
            config::drop_in_dir(&draft.service()?.config.main).join("token.yaml").display(),
            tool.default_data_dir().join("server/node-token").display(),
        );
    }
    draft.unset("token-file")?;
    draft.set("token", vec![token.to_owned()])
}

async fn write(plan: Plan, join: &Join, agent: &Agent, log: &Log) -> Result<Service> {
    let (service, disk) = (plan.draft.service()?, &plan.draft.disk);
    for (artifact, path) in &plan.missing {
        log.say(format!("fetching {}", path.display()));
        let fetched = artifacts::fetch(agent, artifact, path).await;
        fetched.with_context(|| format!("cannot fetch {}", artifact.path))?;
    }
    if join.settings.is_some() {
        let mut originals = Originals::load()?;
        originals.note(&Disk::host(), disk)?;
        originals.save()?;
        hardening::provide(&service, log).await?;
    }
    disk.hidden().try_for_each(system::remove_file)?;
    for file in disk.written() {
        log.say(format!("writing {}", file.path));
        disk::write(file)?;
    }
    let fetched = plan.missing.iter().map(|(_, path)| path.clone());
    hardening::relabel(fetched.chain(disk.written().map(|it| PathBuf::from(&it.path)))).await?;
    if plan.missing.iter().any(|(_, path)| path == service.unit.program()) {
        hardening::label_program(&service).await?;
    }
    Ok(service)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bootstrap_token_stays_in_the_configuration_and_needs_a_release_that_knows_it() {
        let unit = "[Service]\nExecStart=/bin/k3s agent --token-file /stale\n";
        let mut draft = Draft::of(&[("/etc/systemd/system/k3s-agent.service", unit)]);
        let (old, new) = ("v1.24.10+k3s1", "v1.24.11+k3s1");
        for versions in [[old, new], [new, old]] {
            let refusal = replace_token(&mut draft, "", versions, "t").unwrap_err().to_string();
            assert!(refusal.contains(old) && refusal.contains("config.yaml.d/token.yaml"));
        }
        replace_token(&mut draft, "", [new, new], "t").unwrap();
        let config = draft.service().unwrap().config;
        assert_eq!([config.value("token"), config.value("token-file")], [Some("t"), None]);
    }
}
