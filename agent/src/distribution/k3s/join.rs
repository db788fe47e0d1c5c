//! Joining: the server and the token are tried, and only then is anything written.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use noderoll_proto::v1::invitation::Invitation;
use noderoll_proto::v1::{Join, K3sInvitation};
use tokio::time::{Instant, sleep};

use super::draft::Draft;
use super::flavor::Flavor;
use super::originals::Originals;
use super::plan::Plan;
use super::service::{STOPPED_UNIT, Service};
use super::supervisor::Supervisor;
use super::token::{Credential, Token, predates_bootstrap_tokens};
use super::{artifacts, config, hardening, start};
use crate::distribution::{self, ArtifactSource, check_skew};
use crate::host::disk::{self, Disk};
use crate::host::{self, files, selinux, state};
use crate::journal::Log;

/// A step may just have changed the host's network.
const SERVER_DEADLINE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Changes nothing, and fails if the host could not join now.
pub async fn check(flavor: Flavor, join: &Join) -> Result<()> {
    let invitation = invitation(flavor, join)?;
    let (mut plan, version) = plan(flavor, join, invitation).await?;
    let supervisor = find_server(&plan.draft, invitation).await?;
    let quiet = &|_| {};
    use_server(&mut plan.draft, &supervisor, quiet)?;
    if !join.server
        && let Some(problem) = token_problem(&plan.draft, &supervisor, invitation).await?
    {
        replace_token(&mut plan.draft, problem, [&version, &join.cluster_version], "")?;
    }
    Ok(())
}

pub async fn run(
    flavor: Flavor,
    join: &Join,
    source: &dyn ArtifactSource,
    log: &Log,
) -> Result<()> {
    let invitation = invitation(flavor, join)?;
    let (mut plan, version) = plan(flavor, join, invitation).await?;
    if let Some(other) = plan.draft.service()?.node_name().filter(|it| *it != join.node_name) {
        bail!("the host has the identity of node {other}; remove it from its cluster first");
    }
    let draft = &mut plan.draft;
    let say = &|line| log.say(line);
    if join.server {
        draft.service()?.require_no_cluster_of_its_own().await?;
        // A server first starts through the one in the invitation, and retries by itself while that is unreachable.
        if let Ok(supervisor) = find_server(draft, invitation).await {
            use_server(draft, &supervisor, say)?;
        }
    } else {
        let supervisor = await_server(draft, invitation).await?;
        use_server(draft, &supervisor, say)?;
        if let Some(problem) = token_problem(draft, &supervisor, invitation).await? {
            replace_token(draft, problem, [&version, &join.cluster_version], &invitation.token)?;
            log.say(format!("{problem}, so it joins by a new bootstrap token"));
        }
    }
    let service = write(plan, join, source, log).await?;

    // These apply only to the first start, so the taint does not stay in the configuration.
    let mut arguments = vec![format!("--node-taint={}", join.holding_taint)];
    if join.server && service.config.value("server").is_some() {
        // The host's own `server` may name a load balancer that leads back to the host itself.
        arguments.push(format!("--server={}", invitation.server));
    }
    start::first(&service, &arguments, log).await?;
    service.require_no_cluster_of_its_own().await?;
    Originals::remove()?;
    state::remove(STOPPED_UNIT)
}

fn invitation(flavor: Flavor, join: &Join) -> Result<&K3sInvitation> {
    match distribution::invitation(join) {
        Some(Invitation::K3s(invitation)) if !invitation.authority_pem.is_empty() => Ok(invitation),
        _ => bail!("the coordinator did not say which {flavor} servers there are; upgrade it"),
    }
}

/// Also returns the version that the host would run.
async fn plan(flavor: Flavor, join: &Join, invitation: &K3sInvitation) -> Result<(Plan, String)> {
    let disk = match join.settings {
        Some(_) => Originals::load()?.undo(&Disk::host())?,
        None => Disk::host(),
    };
    let plan = Plan::make(flavor, disk, join, invitation)?;
    let service = plan.draft.service()?;
    let program = service.unit.program();
    let version = match &join.settings {
        Some(settings) if plan.missing.iter().any(|(_, path)| path == program) => settings.version.clone(),
        _ => distribution::version(program, &["--version"]).await.with_context(|| {
            format!(
                "no {} host of its role can provide {flavor}; install that in its image or in a step",
                host::architecture()
            )
        })?,
    };
    check_skew(&version, &join.cluster_version)?;
    if join.settings.is_some() {
        hardening::require_selinux_policy(&service, &plan.draft.disk)?;
    }
    Ok((plan, version))
}

/// Returns the host's own `server` if that answers, and otherwise the first of the cluster's that does.
async fn find_server(draft: &Draft, invitation: &K3sInvitation) -> Result<Supervisor> {
    let config = draft.service()?.config;
    let listed = [&invitation.server].into_iter().chain(&invitation.other_servers);
    let mut tried = Vec::new();
    let mut errors = Vec::new();
    for url in config.value("server").into_iter().chain(listed.map(String::as_str)) {
        if !tried.contains(&url) {
            tried.push(url);
            match Supervisor::reach(url, &invitation.authority_pem).await {
                Ok(supervisor) => return Ok(supervisor),
                Err(cause) => errors.push(cause.to_string()),
            }
        }
    }
    Err(anyhow!("it reaches no server of the cluster ({})", errors.join("; ")))
}

async fn await_server(draft: &Draft, invitation: &K3sInvitation) -> Result<Supervisor> {
    let deadline = Instant::now() + SERVER_DEADLINE;
    loop {
        match find_server(draft, invitation).await {
            Err(_) if Instant::now() < deadline => sleep(POLL_INTERVAL).await,
            found => return found,
        }
    }
}

/// The address is written to the configuration, since a node forgets the servers that it has learned of whenever it
/// starts with another `server`.
fn use_server(draft: &mut Draft, live: &Supervisor, say: &(dyn Fn(String) + Sync)) -> Result<()> {
    let service = draft.service()?;
    match service.config.value("server") {
        Some(own) if own == live.url => return Ok(()),
        Some(own) => say(format!("{own} does not answer, so `server` becomes {}", live.url)),
        // A server with an external datastore needs no `server`.
        None if service.is_server() => return Ok(()),
        None => {}
    }
    draft.set("server", vec![live.url.clone()])
}

/// Returns the reason, if the worker cannot join with its own token.
async fn token_problem(
    draft: &Draft,
    supervisor: &Supervisor,
    invitation: &K3sInvitation,
) -> Result<Option<&'static str>> {
    let own = draft.service()?.config.token(&draft.disk)?;
    let Some(own) = own.as_deref().and_then(Token::parse) else {
        return Ok(Some("it has no token"));
    };
    if !own.trusts(&invitation.authority_hash) {
        return Ok(Some("its token is for another CA"));
    }
    Ok(match &own.credential {
        Credential::Bootstrap(_) => Some("its token is a bootstrap token"),
        Credential::Password(password) => {
            let is_good = supervisor.accepts(draft.flavor, password).await?;
            (!is_good).then_some("the server rejects its token")
        }
    })
}

/// Gives a worker the invitation's bootstrap token, if both its program and the cluster know such tokens.
///
/// The token is withdrawn after the join, and stays in the configuration all the same. The node is
/// known by its certificate from then on, but does not start without a well-formed token.
fn replace_token(draft: &mut Draft, problem: &str, versions: [&str; 2], token: &str) -> Result<()> {
    let flavor = draft.flavor;
    if let Some(old) = versions.into_iter().find(|version| predates_bootstrap_tokens(version)) {
        bail!(
            "{problem}, and {flavor} {old} is too old for bootstrap tokens; \
             remove any other token, and set `token:` in {} to the servers' `agent-token`, \
             or if they have none to what is in their {}",
            config::drop_in_dir(&draft.service()?.config.main).join("token.yaml").display(),
            flavor.default_data_dir().join("server/node-token").display(),
        );
    }
    draft.unset("token-file")?;
    draft.set("token", vec![token.to_owned()])
}

async fn write(plan: Plan, join: &Join, source: &dyn ArtifactSource, log: &Log) -> Result<Service> {
    let service = plan.draft.service()?;
    let disk = &plan.draft.disk;
    for (artifact, path) in &plan.missing {
        log.say(format!("fetching {}", path.display()));
        let fetched = artifacts::fetch(source, artifact, path).await;
        fetched.with_context(|| format!("cannot fetch {}", artifact.path))?;
        // A retry does not fetch it again, so its label cannot wait for the rest.
        selinux::relabel([path.clone()].into_iter()).await?;
        if path == service.unit.program() {
            hardening::label_program(&service).await?;
        }
    }
    if join.settings.is_some() {
        let mut originals = Originals::load()?;
        originals.record(&Disk::host(), disk)?;
        originals.save()?;
        hardening::prepare_host(&service, log).await?;
    }
    disk.hidden().try_for_each(files::remove_file)?;
    for file in disk.written() {
        log.say(format!("writing {}", file.path));
        disk::write(file)?;
    }
    selinux::relabel(disk.written().map(|file| PathBuf::from(&file.path))).await?;
    Ok(service)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bootstrap_token_stays_in_the_configuration_and_needs_a_release_that_knows_it() {
        let unit = "[Service]\nExecStart=/bin/k3s agent --token-file /stale\n";
        let mut draft = Draft::of(&[("/etc/systemd/system/k3s-agent.service", unit)]);
        let old = "v1.24.10+k3s1";
        let new = "v1.24.11+k3s1";
        for versions in [[old, new], [new, old]] {
            let refusal = replace_token(&mut draft, "", versions, "t").unwrap_err().to_string();
            assert!(refusal.contains(old) && refusal.contains("config.yaml.d/token.yaml"));
        }
        replace_token(&mut draft, "", [new, new], "t").unwrap();
        let config = draft.service().unwrap().config;
        assert_eq!([config.value("token"), config.value("token-file")], [Some("t"), None]);
    }
}
