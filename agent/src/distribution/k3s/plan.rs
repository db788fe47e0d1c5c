//! The files with which a host is to join. They are worked out in memory and read back, and nothing is written here.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use noderoll_proto::v1::{Artifact, File, Join, K3sInvitation, Settings};

use super::draft::Draft;
use super::flavor::Flavor;
use super::service::Role;
use super::token::Token;
use super::{address, artifacts, config, server};
use crate::distribution::has_floating_address;
use crate::host;
use crate::host::disk::{self, Disk};

/// A host keeps these flags when it moves to another cluster.
const HOST_FLAGS: [&str; 3] = ["node-ip", "node-external-ip", "data-dir"];
/// A host that moves drops these flags, if no peer's settings replace its own.
const CLUSTER_FLAGS: [&str; 4] = ["server", "token", "token-file", "node-label"];

pub struct Plan {
    pub draft: Draft,
    /// The artifacts that the host lacks, each with its destination.
    pub missing: Vec<(Artifact, PathBuf)>,
}

impl Plan {
    /// `disk` is the host as it was before any attempt.
    pub fn make(
        flavor: Flavor,
        disk: Disk,
        join: &Join,
        invitation: &K3sInvitation,
    ) -> Result<Self> {
        let role = if join.server { Role::Server } else { Role::Worker };
        let mut plan = Self { draft: Draft::new(flavor, Some(role), disk), missing: Vec::new() };
        if let Some(settings) = &join.settings {
            plan.import_settings(settings, join, invitation)?;
        }
        let draft = &mut plan.draft;
        let own = draft.service()?.role;
        ensure!(own == role, "its {flavor} service is that of {own}, and it is to join as {role}");
        if join.server {
            server::point_at_existing_server(draft, invitation)?;
        }
        address::rename(draft, &join.node_name)?;
        if let Ok(address) = join.address.parse() {
            address::set_address(draft, address, &host::network::addresses())?;
        }
        if has_floating_address(join) {
            draft.unset("node-ip")?;
        }
        add_arguments(draft, &join.extra_args)?;
        Ok(plan)
    }

    /// A file that the host has wins over an imported one, unless the host is moving to another cluster.
    fn import_settings(
        &mut self,
        settings: &Settings,
        join: &Join,
        invitation: &K3sInvitation,
    ) -> Result<()> {
        let draft = &mut self.draft;
        let in_data_dir = |path: &str| {
            let inside = Path::new(path).strip_prefix(&settings.data_dir).ok();
            inside.filter(|inside| inside.is_relative()).map(Path::to_owned)
        };
        let (data_files, start_files): (Vec<_>, Vec<_>) =
            settings.files.iter().partition(|file| in_data_dir(&file.path).is_some());
        let put = |disk: &mut Disk, file: File| {
            if join.moving || !disk.has(Path::new(&file.path)) {
                disk.put(file);
            }
        };

        let own =
            if join.moving { clear_old_cluster(draft, settings, invitation)? } else { Vec::new() };
        start_files.into_iter().for_each(|file| put(&mut draft.disk, file.clone()));
        if draft.find()?.is_none() {
            write_unit(draft)?;
        }
        own.into_iter().try_for_each(|(flag, values)| draft.set(flag, values))?;

        // The host's data directory is known only once its configuration is complete.
        let service = draft.service()?;
        let place =
            |path: &str| in_data_dir(path).map_or(path.into(), |it| service.data_dir().join(it));
        for file in data_files {
            let path = place(&file.path).display().to_string();
            put(&mut draft.disk, File { path, ..file.clone() });
        }
        let runs_here =
            settings.architecture.is_empty() || settings.architecture == host::architecture();
        for artifact in &settings.artifacts {
            let path = place(&artifact.path);
            if !path.exists()
                && (runs_here || !artifacts::is_architecture_specific(&service, &path))
            {
                self.missing.push((artifact.clone(), path));
            }
        }
        Ok(())
    }
}

/// Removes the old cluster's settings, and returns the flags that must be set again afterward.
fn clear_old_cluster(
    draft: &mut Draft,
    settings: &Settings,
    invitation: &K3sInvitation,
) -> Result<Vec<(&'static str, Vec<String>)>> {
    let Some(own) = draft.find()? else { return Ok(Vec::new()) };
    let set = HOST_FLAGS.into_iter().filter(|flag| own.config.value(flag).is_some());
    let mut kept: Vec<_> = set.map(|flag| (flag, own.config.values(flag).to_vec())).collect();
    // The old cluster's token must never be sent to the new one, so a token stays only if it names the new cluster's
    // CA.
    let is_for_it =
        |token: &String| Token::parse(token).is_some_and(|it| it.names(&invitation.authority_hash));
    if let Some(token) = own.config.token(&draft.disk)?.filter(is_for_it) {
        kept.push(("token", vec![token.trim().to_owned()]));
    }
    if settings.files.is_empty() {
        CLUSTER_FLAGS.iter().try_for_each(|flag| draft.unset(flag))?;
    } else {
        own.start_files(&draft.disk).iter().for_each(|path| draft.disk.hide(path));
    }
    Ok(kept)
}

fn write_unit(draft: &mut Draft) -> Result<()> {
    let flavor = draft.flavor;
    let program = flavor.install_paths().into_iter().find(|path| path.exists());
    let program = program.with_context(|| {
        format!(
            "it has no {flavor}, and no worker can provide it; install that in its image or in a step"
        )
    })?;
    let unit = include_str!("agent.service").replace("@PROGRAM@", &program.display().to_string());
    let path = format!("/etc/systemd/system/{flavor}-agent.service");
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
        Plan::make(Flavor::K3s, Draft::of(host).disk, &join, &invitation).unwrap()
    }

    fn missing(plan: &Plan) -> Vec<&str> {
        plan.missing.iter().map(|(_, path)| path.to_str().unwrap()).collect()
    }

    #[test]
    fn a_spare_host_keeps_its_own_files_and_gets_lent_ones_in_its_own_data_directory() {
        let plan = plan(&[UNIT, (OWN, "data-dir: /ours\n")], host::architecture(), false);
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
