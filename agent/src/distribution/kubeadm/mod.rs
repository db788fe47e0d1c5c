//! kubeadm. The programs and the unit belong to the host's packages, and stay.

mod server;

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use noderoll_proto::files;
use noderoll_proto::v1::export_settings::Recipient;
use noderoll_proto::v1::invitation::Invitation;
use noderoll_proto::v1::{
    Distribution as Kind, File, Installation, Join, KubeadmInvitation, Settings,
};
use serde_json::{Value, json};

use self::server::StaticPod;
pub use self::server::upload_certificates;
use super::{Distribution, Hazard, VendorScript, check_skew, has_floating_address, kubelet, minor};
use crate::etcd::Access;
use crate::journal::Log;
use crate::link::Agent;
use crate::{state, system};

const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const IDENTITY: [&str; 3] =
    ["/etc/kubernetes/bootstrap-kubelet.conf", KUBECONFIG, "/etc/kubernetes/pki/ca.crt"];
const FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
const INSTANCE_CONFIG: &str = "/var/lib/kubelet/instance-config.yaml";
/// Where operators pin the kubelet's address or name.
const EXTRA_FLAGS: [&str; 2] = ["/etc/default/kubelet", "/etc/sysconfig/kubelet"];
/// The kubelet's flags, while the host is out of its cluster.
const SAVED: &str = "kubeadm.json";
const RUNTIME: &str = "container-runtime-endpoint";
/// A server's join needs these two of its API server's flags, which are kept among the kubelet's.
const ADVERTISED: &str = "advertise-address";
const PORT: &str = "secure-port";
/// Flags that name or place one host, and suit no other host or cluster.
const PERSONAL: [&str; 5] =
    [ADVERTISED, "hostname-override", "node-ip", "node-labels", "provider-id"];
const JOIN_DEADLINE: Duration = Duration::from_secs(10 * 60);

type Flags = BTreeMap<String, String>;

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
            flags()?,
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
        state::write(SAVED, &flags()?)?;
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
        command.args(flags()?.get(RUNTIME).map(|socket| format!("--cri-socket={socket}")));
        let directories = [kubelet::DEFAULT_DIR, "/etc/kubernetes/manifests", "/var/lib/etcd"]
            .map(PathBuf::from)
            .into();
        Ok(VendorScript { command, hazard: Hazard { directories, words: &[] } })
    }

    async fn export(&self, recipient: Recipient) -> Result<Settings> {
        let mut flags = flags()?;
        flags.retain(|name, _| {
            recipient == Recipient::SameHost || !PERSONAL.contains(&name.as_str())
        });
        let mut files =
            vec![File { path: SAVED.into(), mode: 0o600, content: serde_json::to_vec(&flags)? }];
        for path in EXTRA_FLAGS.into_iter().filter(|_| recipient == Recipient::SameHost) {
            files.extend(
                system::unless_absent(fs::read(path), Path::new(path))?.map(|content| File {
                    path: path.into(),
                    mode: 0o644,
                    content,
                }),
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
            name if name.is_empty() => run_kubeadm(join, invitation, log).await?,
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

async fn run_kubeadm(join: &Join, invitation: &KubeadmInvitation, log: &Log) -> Result<()> {
    let mut flags = match &join.settings {
        None => flags()?,
        Some(settings) => settings
            .files
            .iter()
            .find(|file| file.path == SAVED)
            .map_or(Ok(Flags::new()), |file| serde_json::from_slice(&file.content))?,
    };
    for file in join
        .settings
        .iter()
        .flat_map(|settings| &settings.files)
        .filter(|file| EXTRA_FLAGS.contains(&file.path.as_str()))
    {
        if !Path::new(&file.path).exists() {
            crate::disk::write(file)?;
        }
    }
    if let Ok(address) = join.address.parse() {
        flags.insert(
            "node-ip".into(),
            with_address(flags.get("node-ip").map_or("", String::as_str), address),
        );
        flags.insert(ADVERTISED.into(), address.to_string());
    }
    if has_floating_address(join) {
        flags.remove("node-ip");
        flags.remove(ADVERTISED);
    }
    repin(join, log)?;
    system::systemctl(["stop", "kubelet"]).await?;
    IDENTITY.iter().try_for_each(|path| system::remove_file(Path::new(path)))?;

    // kubeadm takes neither of these beside a file.
    let mut extra = join.extra_args.clone();
    let mut take = |flag: &str| {
        Some(
            extra
                .extract_if(.., |argument| argument.starts_with(flag))
                .last()?
                .strip_prefix(flag)?
                .to_owned(),
        )
    };
    flags.extend(take("--cri-socket=").map(|socket| (RUNTIME.to_owned(), socket)));
    let patches = take("--patches=");

    let mut configuration =
        configuration(join, invitation, flags, minor(&version(&program()?).await?))?;
    configuration["patches"] = json!(patches.map(|directory| json!({"directory": directory})));
    let secrets = [invitation.token.as_str(), &invitation.certificate_key];
    let joined = run_with(&["join"], &configuration.to_string(), &extra, &secrets, log).await;
    if joined.is_err() {
        // kubeadm can only say that the kubelet did not come up.
        log.say(
            system::run("journalctl", ["--quiet", "--output=cat", "--lines=10", "--unit=kubelet"])
                .await
                .unwrap_or_default(),
        );
    }
    joined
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
    let ended = system::attempt(command, b"", JOIN_DEADLINE).await?;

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

fn configuration(
    join: &Join,
    invitation: &KubeadmInvitation,
    mut flags: Flags,
    minor: Option<u32>,
) -> Result<Value> {
    let (key, effect) = join.holding_taint.split_once(':').context("the taint has no effect")?;
    let (socket, advertised, port) =
        (flags.remove(RUNTIME), flags.remove(ADVERTISED), flags.remove(PORT));
    // kubeadm works these out afresh.
    flags.retain(|name, _| {
        !["hostname-override", "pod-infra-container-image", "register-with-taints"]
            .contains(&name.as_str())
    });
    let (mut taints, mut control_plane) = (json!([{"key": key, "effect": effect}]), Value::Null);
    if join.server {
        // kubeadm would taint a server at the end of its join, which may be after the taint was lifted.
        flags.insert("register-with-taints".into(), join.holding_taint.clone());
        taints = json!([]);
        let endpoint = json!({"advertiseAddress": advertised, "bindPort": port.and_then(|port| port.parse::<u16>().ok())});
        control_plane =
            json!({"certificateKey": invitation.certificate_key, "localAPIEndpoint": endpoint});
    }
    let (api, flags) = match minor {
        Some(..=30) => ("v1beta3", json!(flags)),
        _ => (
            "v1beta4",
            flags.iter().map(|(name, value)| json!({"name": name, "value": value})).collect(),
        ),
    };
    Ok(json!({
        "apiVersion": format!("kubeadm.k8s.io/{api}"),
        "kind": "JoinConfiguration",
        "controlPlane": control_plane,
        "discovery": {"bootstrapToken": {"apiServerEndpoint": invitation.endpoint, "token": invitation.token, "caCertHashes": invitation.ca_hashes}},
        "nodeRegistration": {"name": join.node_name, "criSocket": socket, "kubeletExtraArgs": flags, "taints": taints},
    }))
}

/// The operator's flags come after kubeadm's, and so would win over a new name or address.
fn repin(join: &Join, log: &Log) -> Result<()> {
    for path in EXTRA_FLAGS.map(Path::new) {
        let Some(before) = system::unless_absent(fs::read_to_string(path), path)? else { continue };
        let mut after = edit_flag(&before, "hostname-override", |old| {
            Some(
                if old.eq_ignore_ascii_case(&join.node_name) { old } else { &join.node_name }
                    .to_owned(),
            )
        });
        if let Ok(address) = join.address.parse() {
            after = edit_flag(&after, "node-ip", |old| Some(with_address(old, address)));
        }
        if has_floating_address(join) {
            after = edit_flag(&after, "node-ip", |_| None);
        }
        if after != before {
            log.say(format!("bringing {} up to date", path.display()));
            crate::disk::write(&crate::disk::file(path, 0o644, after))?;
        }
    }
    Ok(())
}

/// A dual-stack node keeps its address of the other family.
pub(super) fn with_address(pinned: &str, address: IpAddr) -> String {
    let mut addresses: Vec<IpAddr> =
        pinned.split(',').filter_map(|old| old.trim().parse().ok()).collect();
    match addresses.iter_mut().find(|old| old.is_ipv4() == address.is_ipv4()) {
        Some(old) => *old = address,
        None => addresses.insert(0, address),
    }
    addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

/// Changes or removes `--name=value` and `--name value` in an environment file, and nothing else.
fn edit_flag(text: &str, name: &str, change: impl Fn(&str) -> Option<String>) -> String {
    let edit = |line: &str| {
        let (before, rest) = line
            .split_once(&format!("--{name}"))
            .filter(|_| !line.trim_start().starts_with('#'))?;
        let rest = rest.strip_prefix(['=', ' '])?;
        let (value, after) =
            rest.split_at(rest.find([' ', '"', '\'', '\r', '\n']).unwrap_or(rest.len()));
        Some(match change(value) {
            Some(new) if new == value => line.to_owned(),
            Some(new) => format!("{before}--{name}={new}{after}"),
            None => format!("{}{after}", before.trim_end()),
        })
    };
    text.split_inclusive('\n').map(|line| edit(line).unwrap_or_else(|| line.to_owned())).collect()
}

/// Those that kubeadm gave the kubelet: as they are, or as they were when the host left.
fn flags() -> Result<Flags> {
    let Some(text) = system::unless_absent(fs::read_to_string(FLAGS), Path::new(FLAGS))? else {
        return Ok(state::read(SAVED)?.unwrap_or_default());
    };
    let words = text
        .split_once('=')
        .map_or("", |(_, value)| value.trim().trim_matches('"'))
        .split_whitespace();
    let flag = |word: &str| {
        word.strip_prefix("--")
            .map(|flag| flag.split_once('=').unwrap_or((flag, "true")))
            .map(|(name, value)| (name.into(), value.into()))
    };
    let mut flags: Flags = words.filter_map(flag).collect();
    let instance: Value = fs::read_to_string(INSTANCE_CONFIG)
        .ok()
        .and_then(|text| serde_saphyr::from_str(&text).ok())
        .unwrap_or_default();
    flags.extend(
        instance["containerRuntimeEndpoint"].as_str().map(|socket| (RUNTIME.into(), socket.into())),
    );
    let (api_server, saved) =
        (StaticPod::read(server::API_SERVER)?, state::read::<Flags>(SAVED)?.unwrap_or_default());
    for name in [ADVERTISED, PORT] {
        let value =
            api_server.as_ref().and_then(|pod| pod.flag(name)).or_else(|| saved.get(name).cloned());
        flags.extend(value.map(|value| (name.to_owned(), value)));
    }
    Ok(flags)
}

fn program() -> Result<PathBuf> {
    system::find_program("kubeadm", &[])
        .context("it has no kubeadm; install it in its image or in a step")
}

async fn version(program: &Path) -> Result<String> {
    super::version(program, &["version", "--output=short"]).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pinned_address_changes_and_all_else_stays() {
        let file =
            "# --node-ip=10.0.0.1\r\nKUBELET_EXTRA_ARGS=\"--v=2 --node-ip 10.0.0.1,fd00::1\"\r\n";
        let edited =
            edit_flag(file, "node-ip", |old| Some(with_address(old, "10.9.9.9".parse().unwrap())));
        assert_eq!(
            edited,
            "# --node-ip=10.0.0.1\r\nKUBELET_EXTRA_ARGS=\"--v=2 --node-ip=10.9.9.9,fd00::1\"\r\n"
        );
        assert_eq!(
            edit_flag(
                "A=\"--v=2 --register-with-taints=a:NoSchedule\"\n",
                "register-with-taints",
                |_| None
            ),
            "A=\"--v=2\"\n"
        );
    }
}
