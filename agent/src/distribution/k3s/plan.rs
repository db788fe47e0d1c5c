//! The files with which a host is to join. They are worked out in memory and read back, and nothing is written here.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use noderoll_proto::v1::{Artifact, File, Join, K3sInvitation, Settings};

use super::draft::Draft;
use super::service::Role;
use super::token::Token;
use super::tool::Tool;
use super::{address, artifacts, config, server};
use crate::disk::{self, Disk};
use crate::distribution::has_floating_address;
use crate::facts;

/// What the host is called and where it lives are its own in any cluster.
const OF_THE_HOST: [&str; 3] = ["node-ip", "node-external-ip", "data-dir"];
/// What a host that moves must not take along, where no peer has anything to put in its place.
const OF_THE_CLUSTER: [&str; 4] = ["server", "token", "token-file", "node-label"];

pub struct Plan {
    pub draft: Draft,
    /// What the host lacks and a peer has, each with where it is to go.
    pub missing: Vec<(Artifact, PathBuf)>,
}

impl Plan {
    /// `disk` is the host as it was before any attempt.
    pub fn make(tool: Tool, disk: Disk, join: &Join, invitation: &K3sInvitation) -> Result<Self> {
        let role = if join.server { Role::Server } else { Role::Worker };
        let mut plan = Self { draft: Draft::new(tool, Some(role), disk), missing: Vec::new() };
        if let Some(lent) = &join.settings {
            plan.take_on(lent, join, invitation)?;
        }
        let draft = &mut plan.draft;
        let own = draft.service()?.role;
        ensure!(own == role, "its {tool} service is that of {own}, and it is to join as {role}");
        if join.server {
            server::point_at_survivor(draft, invitation)?;
        }
        address::rename(draft, &join.node_name)?;
        if let Ok(address) = join.address.parse() {
            address::renumber(draft, address, &facts::addresses())?;
        }
        if has_floating_address(join) {
            draft.unset("node-ip")?;
        }
        add_arguments(draft, &join.extra_args)?;
        Ok(plan)
    }

    /// A file that the host has wins over a lent one, unless it is for the cluster that the host leaves.
    fn take_on(&mut self, lent: &Settings, join: &Join, invitation: &K3sInvitation) -> Result<()> {
        let draft = &mut self.draft;
        let theirs = |path: &str| {
            let inside = Path::new(path).strip_prefix(&lent.data_dir).ok();
            inside.filter(|inside| inside.is_relative()).map(Path::to_owned)
        };
        let (of_data, of_start): (Vec<_>, Vec<_>) =
            lent.files.iter().partition(|file| theirs(&file.path).is_some());
        let put = |disk: &mut Disk, file: File| {
            if join.moving || !disk.has(Path::new(&file.path)) {
                disk.put(file);
            }
        };

        let own = if join.moving { give_way(draft, lent, invitation)? } else { Vec::new() };
        of_start.into_iter().for_each(|file| put(&mut draft.disk, file.clone()));
        if draft.find()?.is_none() {
            write_unit(draft)?;
        }
        own.into_iter().try_for_each(|(flag, values)| draft.set(flag, values))?;

        // Only now is it known where this host keeps its data.
        let service = draft.service()?;
        let place = |path: &str| theirs(path).map_or(path.into(), |it| service.data_dir().join(it));
        for file in of_data {
            let path = place(&file.path).display().to_string();
            put(&mut draft.disk, File { path, ..file.clone() });
        }
        let runs_here = lent.architecture.is_empty() || lent.architecture == facts::architecture();
        for artifact in &lent.artifacts {
            let path = place(&artifact.path);
            if !path.exists() && (runs_here || !artifacts::is_machine_code(&service, &path)) {
                self.missing.push((artifact.clone(), path));
            }
        }
        Ok(())
    }
}

/// Clears the old cluster's settings away, and gives the flags that are to outlast that.
fn give_way(
    draft: &mut Draft,
    lent: &Settings,
    invitation: &K3sInvitation,
) -> Result<Vec<(&'static str, Vec<String>)>> {
    let Some(own) = draft.find()? else { return Ok(Vec::new()) };
    let set = OF_THE_HOST.into_iter().filter(|flag| own.config.value(flag).is_some());
    let mut kept: Vec<_> = set.map(|flag| (flag, own.config.values(flag).to_vec())).collect();
    // The old cluster's token is never shown to the new one, so only one that names the new one stays.
    let is_for_it =
        |token: &String| Token::parse(token).is_some_and(|it| it.names(&invitation.authority_hash));
    if let Some(token) = own.config.token(&draft.disk)?.filter(is_for_it) {
        kept.push(("token", vec![token.trim().to_owned()]));
    }
    if lent.files.is_empty() {
        OF_THE_CLUSTER.iter().try_for_each(|flag| draft.unset(flag))?;
    } else {
        own.start_files(&draft.disk).iter().for_each(|path| draft.disk.hide(path));
    }
    Ok(kept)
}

fn write_unit(draft: &mut Draft) -> Result<()> {
    let tool = draft.tool;
    let program = tool.usual_programs().into_iter().find(|path| path.exists());
    let program = program.with_context(|| {
        format!(
            "it has no {tool}, and no worker can lend it; install that in its image or in a step"
        )
    })?;
    let unit = include_str!("agent.service").replace("@PROGRAM@", &program.display().to_string());
    let path = format!("/etc/systemd/system/{tool}-agent.service");
    draft.disk.put(disk::file(Path::new(&path), 0o644, unit));
    Ok(())
}

fn add_arguments(draft: &mut Draft, words: &[String]) -> Result<()> {
    let mut extra = config::Keys::new();
    for config::Argument { flag, value, .. } in config::arguments(words) {
        let is_a_list = flag.ends_with("-arg") || matches!(&*flag, "node-label" | "node-taint");
        extra.entry(if is_a_list { flag + "+" } else { flag }).or_default().push(value);
    }
    extra.into_iter().try_for_each(|(flag, values)| draft.set(&flag, values))
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIT: (&str, &str) = (
        "/etc/systemd/system/k3s-agent.service",
        "[Service]\nExecStart=/nowhere/k3s agent --server https://a:6443\n",
    );
    const OWN: &str = "/etc/rancher/k3s/config.yaml.d/own.yaml";

    fn plan(host: &[(&str, &str)], architecture: &str, moving: bool) -> Plan {
        let files = [UNIT, ("/theirs/agent/etc/kubelet.conf.d/10.conf", "maxPods: 77\n")];
        let artifacts =
            ["/nowhere/k3s", "/theirs/agent/images/a.tar", "/theirs/agent/images/b.txt"];
        let settings = Settings {
            files: Draft::of(&files).disk.written().cloned().collect(),
            artifacts: artifacts
                .map(|it| Artifact { path: it.into(), ..Default::default() })
                .into(),
            architecture: architecture.into(),
            data_dir: "/theirs".into(),
            ..Default::default()
        };
        let join =
            Join { node_name: "w2".into(), settings: Some(settings), moving, ..Default::default() };
        let invitation = K3sInvitation { authority_hash: "new".into(), ..Default::default() };
        Plan::make(Tool::K3s, Draft::of(host).disk, &join, &invitation).unwrap()
    }

    fn missing(plan: &Plan) -> Vec<&str> {
        plan.missing.iter().map(|(_, path)| path.to_str().unwrap()).collect()
    }

    #[test]
    fn a_spare_host_keeps_its_own_files_and_gets_lent_ones_in_its_own_data_directory() {
        let plan = plan(&[UNIT, (OWN, "data-dir: /ours\n")], facts::architecture(), false);
        assert!(plan.draft.disk.has(Path::new(OWN)));
        assert!(plan.draft.disk.has(Path::new("/ours/agent/etc/kubelet.conf.d/10.conf")));
        assert_eq!(
            missing(&plan),
            ["/nowhere/k3s", "/ours/agent/images/a.tar", "/ours/agent/images/b.txt"]
        );
    }

    #[test]
    fn no_program_or_image_is_taken_from_another_architecture() {
        let plan = plan(&[(OWN, "data-dir: /ours\n")], "s390x", false);
        assert_eq!(missing(&plan), ["/ours/agent/images/b.txt"]);
    }

    #[test]
    fn a_host_that_moves_takes_only_its_address_and_a_token_for_the_new_cluster_along() {
        for (token, kept) in [("old", false), ("K10old::node:x", false), ("K10new::node:x", true)] {
            let own = format!("node-ip: 10.0.0.2\ndebug: true\ntoken: '{token}'\n");
            let config = plan(&[UNIT, (OWN, &own)], "", true).draft.service().unwrap().config;
            assert_eq!(
                ["node-ip", "debug", "token"].map(|flag| config.value(flag)),
                [Some("10.0.0.2"), None, kept.then_some(token)]
            );
        }
    }
}
