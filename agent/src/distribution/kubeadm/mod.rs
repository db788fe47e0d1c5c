//! kubeadm. The programs and the unit belong to the host's packages, and stay.

mod carry;
mod edits;
mod flags;
mod join;
mod pins;
mod server;
mod tuning;
mod upkeep;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use noderoll_proto::v1::export_settings::Recipient;
use noderoll_proto::v1::invitation::Invitation;
use noderoll_proto::v1::{Distribution as Kind, Installation, Join, Settings};

use self::carry::SAVED_TUNING;
use self::flags::{EXTRA_FLAGS, FLAGS, HOST_SPECIFIC, RUNTIME, SAVED, edit_flag};
use self::server::StaticPod;
pub use self::server::upload_certificates;
use self::tuning::Tuning;
use super::{ArtifactSource, Distribution, VendorDeletions, VendorScript, check_skew, kubelet};
use crate::etcd::Access;
use crate::host::command::{Command, find_program};
use crate::host::files::{self, unless_absent};
use crate::host::systemd::systemctl;
use crate::host::{self, disk, state};
use crate::journal::Log;

const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
pub const IDENTITY: [&str; 3] =
    ["/etc/kubernetes/bootstrap-kubelet.conf", KUBECONFIG, "/etc/kubernetes/pki/ca.crt"];
/// This limits each run of `kubeadm`.
const DEADLINE: Duration = Duration::from_secs(10 * 60);

pub struct Kubeadm;

#[async_trait]
impl Distribution for Kubeadm {
    async fn detect(&self) -> Result<Option<Installation>> {
        let is_set_up = Path::new(KUBECONFIG).exists()
            || state::path(SAVED).exists()
            || server::has_static_pods();
        if !is_set_up {
            return Ok(None);
        }
        let Ok(program) = program() else { return Ok(None) };
        let process =
            kubelet::running()?.filter(|process| process.belongs_to_unit("kubelet.service"));
        let flags = flags::read()?;
        let flag = |name: &str| {
            process.as_ref().and_then(|it| it.flag(name)).or_else(|| flags.get(name).cloned())
        };
        let api_server = StaticPod::read(server::API_SERVER)?;
        let etcd = StaticPod::read(server::ETCD)?;
        Ok(Some(Installation {
            distribution: Kind::Kubeadm.into(),
            version: version(&program).await?,
            control_plane: api_server.is_some(),
            etcd: etcd.is_some(),
            etcd_endpoints: super::endpoints(api_server.and_then(|pod| pod.flag("etcd-servers"))),
            data_dir: etcd.and_then(|pod| pod.flag("data-dir")).unwrap_or_default(),
            running: process.is_some(),
            ..kubelet::installation(Path::new(KUBECONFIG), flag)
        }))
    }

    async fn etcd(&self) -> Result<Option<Access>> {
        server::etcd()
    }

    fn certificates(&self) -> Result<Vec<PathBuf>> {
        server::certificates()
    }

    async fn repoint(&self, target: &str, log: &Log) -> Result<()> {
        let path = Path::new(KUBECONFIG);
        let old = kubelet::installation(Path::new(KUBECONFIG), |_| None).server;
        ensure!(!old.is_empty(), "{KUBECONFIG} names no server");
        let new = super::pointed_at(&old, target);
        files::replace(path, fs::read_to_string(path)?.replace(&old, &new).as_bytes(), 0o600)?;
        log.say(format!("{KUBECONFIG} on {} names {new} now", host::hostname()));
        systemctl(["try-restart", "kubelet"]).await.map(drop)
    }

    async fn stop(&self, log: &Log) -> Result<()> {
        state::write(SAVED, &flags::read()?)?;
        if carry::has_own_files()? {
            state::write(SAVED_TUNING, &carry::on_disk()?)?;
            server::back_up_manifests(log)?;
        }
        systemctl(["disable", "--now", "kubelet"]).await.map(drop)
    }

    async fn owned_paths(&self, entirely: bool) -> Result<Vec<PathBuf>> {
        let mut paths: Vec<_> = IDENTITY.map(PathBuf::from).into();
        if server::has_static_pods() {
            paths.extend(server::owned_paths()?);
        }
        if entirely {
            paths.extend(server::copies_of_etcd()?);
            paths.extend([SAVED, SAVED_TUNING].map(state::path));
        }
        Ok(paths)
    }

    async fn vendor_script(&self) -> Result<VendorScript> {
        let command = Command::new(program()?)
            .args(["reset", "--force"])
            .args(flags::read()?.get(RUNTIME).map(|socket| format!("--cri-socket={socket}")));
        let directories = [kubelet::DEFAULT_DIR, "/etc/kubernetes/manifests", "/var/lib/etcd"]
            .map(PathBuf::from)
            .into();
        Ok(VendorScript { command, deletions: VendorDeletions { directories, words: &[] } })
    }

    async fn export(&self, recipient: Recipient) -> Result<Settings> {
        let mut flags = flags::read()?;
        flags.retain(|name, _| {
            recipient == Recipient::SameHost || !HOST_SPECIFIC.contains(&name.as_str())
        });
        let mut files = vec![disk::file(Path::new(SAVED), 0o600, serde_json::to_vec(&flags)?)];
        let tuning = match recipient {
            Recipient::SameHost => carry::own()?,
            Recipient::Server => carry::for_another_server()?,
            _ => Tuning::default(),
        };
        files.push(disk::file(Path::new(SAVED_TUNING), 0o600, serde_json::to_vec(&tuning)?));
        if recipient == Recipient::SameHost {
            for path in EXTRA_FLAGS.map(Path::new) {
                let content = unless_absent(fs::read(path), path)?;
                files.extend(content.map(|content| disk::file(path, 0o644, content)));
            }
        }
        Ok(Settings { distribution: Kind::Kubeadm.into(), files, ..Settings::default() })
    }

    async fn check_join(&self, join: &Join) -> Result<()> {
        let kubelet = find_program("kubelet", &[])
            .context("it has no kubelet; install it in its image or in a step")?;
        server::require_ca_key()?;
        carry::check(join)?;
        pins::require_reachable(join).await?;
        let kubeadm = version(&program()?).await?;
        check_skew(&kubeadm, &join.cluster_version)?;
        check_skew(&super::version(&kubelet, &["--version"]).await?, &join.cluster_version)
            .with_context(|| format!("{} cannot join", kubelet.display()))?;
        for name in required_programs(&kubeadm, &join.extra_args) {
            find_program(name, &[])
                .with_context(|| format!("kubeadm {kubeadm} needs `{name}` to join; install it"))?;
        }
        Ok(())
    }

    async fn join(&self, join: &Join, _: &dyn ArtifactSource, log: &Log) -> Result<()> {
        let Some(Invitation::Kubeadm(invitation)) = super::invitation(join) else {
            bail!("the join credentials are not for kubeadm")
        };
        self.check_join(join).await?;
        // A server that failed to join may already be an etcd member, and only the coordinator can tell.
        ensure!(
            !server::has_static_pods(),
            "an earlier join was interrupted; a retry cleans the host and joins it again"
        );
        // An attempt that was cut short may have got as far as its certificate, and registered with it.
        match kubelet::installation(Path::new(KUBECONFIG), |_| None).node_name {
            name if name == join.node_name && !join::has_lost_writes() => {
                log.say("it has its certificate already")
            }
            name if name == join.node_name || name.is_empty() => {
                join::run(join, invitation, log).await?
            }
            name => {
                bail!("the host has the identity of node {name}; remove it from its cluster first")
            }
        }
        carry::complete(join, log).await?;
        systemctl(["enable", "--now", "kubelet"]).await?;
        let written = fs::read_to_string(FLAGS).with_context(|| format!("cannot read {FLAGS}"))?;
        let untainted = edit_flag(&written, "register-with-taints", |_| None);
        files::replace(Path::new(FLAGS), untainted.as_bytes(), 0o644)?;
        [SAVED, SAVED_TUNING].into_iter().try_for_each(state::remove)
    }
}

/// The configuration goes in a file, so that its secrets are in no process's arguments.
async fn run_with(
    words: &[&str],
    configuration: &str,
    extra: &[String],
    secrets: &[&str],
    log: &Log,
) -> Result<()> {
    let file = tempfile::NamedTempFile::new_in(state::path(""))?;
    fs::write(&file, configuration)?;
    let command = Command::new(program()?).args(words).arg("--config").arg(file.path()).args(extra);
    let ended = command.deadline(DEADLINE).output().await?;

    let mut text = ended.stdout + &ended.stderr;
    for secret in secrets.iter().filter(|secret| !secret.is_empty()) {
        text = text.replace(secret, "[a secret]");
    }
    log.say(text.trim_end());
    let is_error = |line: &&str| line.starts_with("[ERROR") || line.starts_with("error");
    let errors: Vec<_> = text.lines().map(str::trim).filter(is_error).collect();
    ensure!(ended.status.success(), "`kubeadm {}` says: {}", words.join(" "), errors.join(" "));
    Ok(())
}

/// Lists the programs without which `kubeadm join` stops at its own checks, unless it is told to ignore them.
fn required_programs(version: &str, extra_args: &[String]) -> Vec<&'static str> {
    let mut programs = match super::minor(version) {
        Some(..=31) => vec!["conntrack", "ip", "iptables", "mount", "nsenter"],
        _ => vec!["mount"],
    };
    let arguments = extra_args.join(",").to_lowercase();
    let ignored: Vec<_> = arguments.split([',', '=']).collect();
    programs.retain(|name| {
        !ignored.contains(&"all") && !ignored.contains(&format!("fileexisting-{name}").as_str())
    });
    programs
}

fn program() -> Result<PathBuf> {
    find_program("kubeadm", &[]).context("it has no kubeadm; install it in its image or in a step")
}

async fn version(program: &Path) -> Result<String> {
    super::version(program, &["version", "--output=short"]).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_is_required_only_where_kubeadm_would_stop_for_it() {
        let needs_conntrack = |version, argument: &str| {
            required_programs(version, &[argument.to_owned()]).contains(&"conntrack")
        };
        assert!(needs_conntrack("v1.31.2", "--ignore-preflight-errors=Swap"));
        assert!(!needs_conntrack("v1.32.0", ""));
        assert!(!needs_conntrack(
            "v1.31.2",
            "--ignore-preflight-errors=Swap,FileExisting-conntrack"
        ));
    }
}
