//! kubeadm. The programs and the unit belong to the host's packages, and stay.

mod flags;
mod join;
mod server;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use noderoll_proto::files;
use noderoll_proto::v1::export_settings::Recipient;
use noderoll_proto::v1::invitation::Invitation;
use noderoll_proto::v1::{Distribution as Kind, Installation, Join, Settings};

use self::flags::{EXTRA_FLAGS, FLAGS, PERSONAL, RUNTIME, SAVED, edit_flag};
use self::server::StaticPod;
pub use self::server::upload_certificates;
use super::{Distribution, Hazard, VendorScript, check_skew, kubelet};
use crate::etcd::Access;
use crate::journal::Log;
use crate::link::Agent;
use crate::{disk, state, system};

const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
pub const IDENTITY: [&str; 3] =
    ["/etc/kubernetes/bootstrap-kubelet.conf", KUBECONFIG, "/etc/kubernetes/pki/ca.crt"];
/// For each run of the program.
const DEADLINE: Duration = Duration::from_secs(10 * 60);

pub struct Kubeadm;

#[async_trait]
impl Distribution for Kubeadm {
    async fn detect(&self) -> Result<Option<Installation>> {
        let is_set_up = Path::new(KUBECONFIG).exists()
            || state::path(SAVED).exists()
            || server::has_static_pods();
        let Some(program) = system::find_program("kubeadm", &[]).filter(|_| is_set_up) else {
            return Ok(None);
        };
        let (process, flags) = (
            kubelet::running()?.filter(|process| process.belongs_to_unit("kubelet.service")),
            flags::read()?,
        );
        let flag = |name: &str| {
            process
                .as_ref()
                .and_then(|process| process.flag(name))
                .or_else(|| flags.get(name).cloned())
        };
        let (api_server, etcd) =
            (StaticPod::read(server::API_SERVER)?, StaticPod::read(server::ETCD)?);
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

    async fn repoint(&self, target: &str, log: &Log) -> Result<()> {
        let (path, old) =
            (Path::new(KUBECONFIG), kubelet::installation(Path::new(KUBECONFIG), |_| None).server);
        ensure!(!old.is_empty(), "{KUBECONFIG} names no server");
        let new = super::pointed_at(&old, target);
        files::replace(path, fs::read_to_string(path)?.replace(&old, &new).as_bytes(), 0o600)?;
        log.say(format!("{KUBECONFIG} on {} names {new} now", crate::facts::hostname()));
        system::systemctl(["try-restart", "kubelet"]).await
    }

    async fn stop(&self, log: &Log) -> Result<()> {
        state::write(SAVED, &flags::read()?)?;
        server::keep_copies_of_manifests(log)?;
        system::systemctl(["disable", "--now", "kubelet"]).await
    }

    async fn belongings(&self, entirely: bool) -> Result<Vec<PathBuf>> {
        let of_server = if server::has_static_pods() { server::belongings()? } else { Vec::new() };
        Ok(IDENTITY
            .iter()
            .map(PathBuf::from)
            .chain(of_server)
            .chain(entirely.then(|| state::path(SAVED)))
            .collect())
    }

    async fn vendor_script(&self) -> Result<VendorScript> {
        let mut command = system::command(program()?, ["reset", "--force"]);
        command.args(flags::read()?.get(RUNTIME).map(|socket| format!("--cri-socket={socket}")));
        let directories = [kubelet::DEFAULT_DIR, "/etc/kubernetes/manifests", "/var/lib/etcd"]
            .map(PathBuf::from)
            .into();
        Ok(VendorScript { command, hazard: Hazard { directories, words: &[] } })
    }

    async fn export(&self, recipient: Recipient) -> Result<Settings> {
        let mut flags = flags::read()?;
        flags.retain(|name, _| {
            recipient == Recipient::SameHost || !PERSONAL.contains(&name.as_str())
        });
        let mut files = vec![disk::file(Path::new(SAVED), 0o600, serde_json::to_vec(&flags)?)];
        for path in EXTRA_FLAGS.into_iter().filter(|_| recipient == Recipient::SameHost) {
            files.extend(
                system::unless_absent(fs::read(path), Path::new(path))?
                    .map(|content| disk::file(Path::new(path), 0o644, content)),
            );
        }
        Ok(Settings { distribution: Kind::Kubeadm.into(), files, ..Settings::default() })
    }

    async fn check_join(&self, join: &Join) -> Result<()> {
        system::find_program("kubelet", &[])
            .context("it has no kubelet; install it in its image or in a step")?;
        server::require_own_authority()?;
        check_skew(&version(&program()?).await?, &join.cluster_version)
    }

    async fn join(&self, join: &Join, _: &Agent, log: &Log) -> Result<()> {
        let Some(Invitation::Kubeadm(invitation)) = super::invitation(join) else {
            bail!("the invitation is not kubeadm's")
        };
        self.check_join(join).await?;
        // Half a server may be a member of etcd already, and only the coordinator can tell.
        ensure!(
            !server::has_static_pods(),
            "an earlier join was cut short; `noderoll retry` cleans the host and joins it afresh"
        );
        // An attempt that was cut short may have got as far as its certificate, and registered with it.
        match kubelet::installation(Path::new(KUBECONFIG), |_| None).node_name {
            name if name == join.node_name => log.say("it has its certificate already"),
            name if name.is_empty() => join::run(join, invitation, log).await?,
            name => {
                bail!("the host has the identity of node {name}; remove it from its cluster first")
            }
        }
        system::systemctl(["enable", "--now", "kubelet"]).await?;
        let written = fs::read_to_string(FLAGS).with_context(|| format!("cannot read {FLAGS}"))?;
        files::replace(
            Path::new(FLAGS),
            edit_flag(&written, "register-with-taints", |_| None).as_bytes(),
            0o644,
        )?;
        state::remove(SAVED)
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
    let mut command = system::command(program()?, words);
    command.arg("--config").arg(file.path()).args(extra);
    let ended = system::attempt(command, b"", DEADLINE).await?;

    let said = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
    let said = secrets
        .iter()
        .filter(|secret| !secret.is_empty())
        .fold(said, |said, secret| said.replace(secret, "[a secret]"));
    log.say(said.trim_end());
    let errors: Vec<_> = said
        .lines()
        .map(str::trim)
        .filter(|line| line.starts_with("[ERROR") || line.starts_with("error"))
        .collect();
    ensure!(ended.status.success(), "`kubeadm {}` says: {}", words.join(" "), errors.join(" "));
    Ok(())
}

fn program() -> Result<PathBuf> {
    system::find_program("kubeadm", &[])
        .context("it has no kubeadm; install it in its image or in a step")
}

async fn version(program: &Path) -> Result<String> {
    super::version(program, &["version", "--output=short"]).await
}
