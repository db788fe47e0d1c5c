//! `cluster.yml`, the state beside it and the `rke` program, held by one user at a time.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::Api;
use nix::unistd::{AccessFlags, access};
use noderoll_engine::spec::RkeSpec;
use noderoll_proto::{files, printable};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::time::{Instant, sleep, timeout};

use super::drift::{is_true, unapplied};
use super::entry::text;
use super::file::ClusterFile;
use crate::membership::Context;

/// The holder is another `rke up`, which takes this long on a large cluster.
const LOCK_DEADLINE: Duration = Duration::from_secs(30 * 60);

/// rke only has to load the list of its releases.
const VERSION_DEADLINE: Duration = Duration::from_secs(30);

const PAUSE: Duration = Duration::from_millis(250);

/// The Secret, and before rke 1.5 the ConfigMap, in which the cluster has a copy of its state.
const STATE_COPY: &str = "full-cluster-state";

pub struct Workspace<'a> {
    context: &'a Context<'a>,
    spec: &'a RkeSpec,
    /// The state file, locked. rke rewrites it in place, so the lock lasts through a run.
    lock: File,
    pub file: ClusterFile,
    /// What rke last applied.
    state: Value,
}

impl<'a> Workspace<'a> {
    pub async fn open(context: &'a Context<'a>) -> Result<Self> {
        let spec = context.spec.rke.as_ref().context(
            "RKE nodes leave and join through `rke up`; give the Cluster `rke: {config: PATH}`",
        )?;
        let config = spec.config.display();
        ensure!(spec.config.is_absolute(), "`rke.config` must be an absolute path, not {config}");
        fs::metadata(&spec.config).with_context(|| format!("cannot read {config}"))?;
        let lock = lock(context, &state_path(spec)).await?;
        let file =
            fs::read_to_string(&spec.config).map_err(Into::into).and_then(ClusterFile::parse);
        let file = file.with_context(|| format!("cannot read {config}"))?;
        Ok(Self { context, spec, lock, file, state: read_state(spec)? })
    }

    pub fn config(&self) -> std::path::Display<'_> {
        self.spec.config.display()
    }

    /// Whether rke has applied an entry with this address.
    pub fn has_applied(&self, address: &str) -> bool {
        let mut nodes = self.state["rkeConfig"]["nodes"].as_array().into_iter().flatten();
        nodes.any(|node| node["address"] == address)
    }

    /// Whether the cluster's kubelets give their Nodes something that they can only give at creation.
    pub fn kubelets_shape_their_nodes(&self) -> bool {
        let applied = &self.state["rkeConfig"];
        let flags = &applied["services"]["kubelet"]["extraArgs"];
        text(&applied["cloudProvider"]["name"]).is_some()
            || ["cloud-provider", "node-labels", "provider-id", "register-with-taints"]
                .iter()
                .any(|flag| text(&flags[flag]).is_some())
    }

    /// Fails unless an edit of one node, and a run, would change nothing else.
    pub async fn check(&self) -> Result<()> {
        self.check_state_is_the_clusters().await?;
        self.check_applied(None)?;
        self.check_version().await?;
        let config = self.config();
        self.file.check_editable().with_context(|| format!("cannot edit {config}"))?;
        let target = fs::canonicalize(&self.spec.config)?;
        access(target.parent().unwrap_or(&target), AccessFlags::W_OK)
            .with_context(|| format!("the coordinator cannot write beside {config}"))
    }

    fn check_applied(&self, ours: Option<&str>) -> Result<()> {
        let edits = Vec::from_iter(unapplied(self.file.settings(), &self.state["rkeConfig"], ours));
        ensure!(
            edits.is_empty(),
            "{} holds edits that are not yet applied, in {}; run `rke up` yourself, or undo them",
            self.config(),
            printable(&edits.join(", "))
        );
        Ok(())
    }

    /// A file of another cluster, or an old copy, would be applied just as readily.
    async fn check_state_is_the_clusters(&self) -> Result<()> {
        let copy = state_copy(&self.context.client).await.with_context(|| {
            format!("cannot read kube-system/{STATE_COPY}, which shows that rke made this cluster")
        })?;
        let parts = ["/rkeConfig", "/certificatesBundle/kube-ca/certificatePEM"];
        ensure!(
            parts.iter().all(|part| copy["currentState"].pointer(part) == self.state.pointer(part)),
            "{} is out of date, or belongs to another cluster; \
             `rke util get-state-file` fetches this cluster's",
            state_path(self.spec).display()
        );
        Ok(())
    }

    /// A file that names no version gets the program's own, so a newer rke would upgrade the cluster.
    async fn check_version(&self) -> Result<()> {
        let mut command = self.command();
        command.args(["config", "--list-version"]).kill_on_drop(true);
        let listed = timeout(VERSION_DEADLINE, command.output()).await;
        let listed = listed.context("`rke config --list-version` did not answer")?;
        let listed = listed.with_context(|| self.cannot_run())?;
        let applied = text(&self.state["rkeConfig"]["kubernetesVersion"]).unwrap_or_default();
        ensure!(
            text(&self.file.settings()["kubernetes_version"]).is_some()
                || String::from_utf8_lossy(&listed.stdout).lines().any(|line| line == applied),
            "this rke would move the cluster to another version; \
             put `kubernetes_version: {applied}` in {}",
            self.config()
        );
        Ok(())
    }

    /// Copies the file and its state into `backup`, then replaces the file.
    pub fn save(&mut self, edited: ClusterFile, backup: &Path) -> Result<()> {
        fs::create_dir_all(backup)?;
        for original in [self.spec.config.clone(), state_path(self.spec)] {
            let copy = backup.join(original.file_name().unwrap_or_default());
            files::replace(&copy, &fs::read(&original)?, 0o600)?;
        }
        (self.context.log)(&format!("backed up the file and its state in {}", backup.display()));

        let target = fs::canonicalize(&self.spec.config)?;
        ensure!(
            fs::read_to_string(&target)? == self.file.text(),
            "someone is editing {}; retry when they have finished",
            self.config()
        );
        let before = fs::metadata(&target)?;
        files::replace(&target, edited.text().as_bytes(), before.mode() & 0o777)?;
        // Only root may give a file away; anyone else keeps what they could already replace.
        let _ = std::os::unix::fs::chown(&target, Some(before.uid()), Some(before.gid()));
        self.file = edited;
        Ok(())
    }

    /// Runs `rke up` for the sake of the node at `ours`.
    ///
    /// A run that is cut short can leave the cluster half changed, so rke outlives this call and this
    /// process: it writes to a file, and holds the lock as its standard input.
    pub async fn up(&mut self, ours: &str, update_only: bool) -> Result<()> {
        self.check_applied(Some(ours))?;
        self.check_version().await?;
        let mut command = self.command();
        command.arg("up").arg("--config").arg(&self.spec.config);
        command.args(update_only.then_some("--update-only"));
        // rke takes these from its flags, and the state shows how it was last run.
        for (flag, in_state, in_file) in [
            ("--ignore-docker-version", "ignoreDockerVersion", "ignore_docker_version"),
            ("--ssh-agent-auth", "sshAgentAuth", "ssh_agent_auth"),
        ] {
            if is_true(&self.state["rkeConfig"][in_state])
                || is_true(&self.file.settings()[in_file])
            {
                command.arg(flag);
            }
        }
        command.args(&self.context.spec.join.extra_args);

        let output = self.context.directory.join("rke-up.log");
        files::replace(&output, b"", 0o600)?;
        let writer = File::options().append(true).open(&output)?;
        command.stdin(self.lock.try_clone()?).stdout(writer.try_clone()?).stderr(writer);
        (self.context.log)(&format!("running `rke up` on {}", self.config()));
        let mut rke = command.process_group(0).spawn().with_context(|| self.cannot_run())?;

        let mut reader = BufReader::new(tokio::fs::File::open(&output).await?);
        let (mut line, mut last) = (Vec::new(), String::new());
        let status = loop {
            let ended = timeout(PAUSE, rke.wait()).await.ok().transpose()?;
            while reader.read_until(b'\n', &mut line).await? > 0 && line.ends_with(b"\n") {
                last = printable(String::from_utf8_lossy(&line).trim_end());
                (self.context.log)(&last);
                line.clear();
            }
            if let Some(status) = ended {
                break status;
            }
        };
        ensure!(status.success(), "`rke up` failed ({status}): {last}");
        self.state = read_state(self.spec)?;
        Ok(())
    }

    fn program(&self) -> &Path {
        self.spec.program.as_deref().unwrap_or(Path::new("rke"))
    }

    /// Relative paths in the file start from where people run rke, which is beside it.
    fn command(&self) -> Command {
        let mut command = crate::child::command(self.program());
        command.current_dir(self.spec.config.parent().unwrap_or(Path::new("/")));
        command.stdin(Stdio::null());
        command
    }

    fn cannot_run(&self) -> String {
        let program = self.program().display();
        format!("cannot run `{program}`; install it on the coordinator, or set `rke.program`")
    }
}

fn state_path(spec: &RkeSpec) -> PathBuf {
    spec.config.with_extension("rkestate")
}

async fn lock(context: &Context<'_>, state: &Path) -> Result<File> {
    let shown = state.display();
    let file = File::options().read(true).write(true).open(state).with_context(|| {
        format!(
            "cannot open the state file {shown}, without which rke would found a new cluster; \
             `rke util get-state-file` fetches a lost one"
        )
    })?;
    let (deadline, mut said) = (Instant::now() + LOCK_DEADLINE, false);
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                if !std::mem::replace(&mut said, true) {
                    (context.log)("waiting for another `rke up` to end");
                }
                sleep(PAUSE).await;
            }
            Err(TryLockError::WouldBlock) => bail!("another `rke up` still holds {shown}"),
            Err(cause) => return Err(cause).with_context(|| format!("cannot lock {shown}")),
        }
    }
}

fn read_state(spec: &RkeSpec) -> Result<Value> {
    let path = state_path(spec);
    let whole: Value = serde_json::from_slice(&fs::read(&path)?).unwrap_or_default();
    let state = &whole["currentState"];
    ensure!(
        state["rkeConfig"].is_object() && state["certificatesBundle"].is_object(),
        "{} is damaged, or records no cluster; `rke util get-state-file` fetches a whole one",
        path.display()
    );
    Ok(state.clone())
}

async fn state_copy(client: &kube::Client) -> Result<Value> {
    let secrets = Api::<Secret>::namespaced(client.clone(), "kube-system");
    let bytes = match secrets.get_opt(STATE_COPY).await? {
        Some(secret) => secret.data.unwrap_or_default().remove(STATE_COPY).map(|bytes| bytes.0),
        None => {
            let maps = Api::<ConfigMap>::namespaced(client.clone(), "kube-system");
            maps.get(STATE_COPY).await?.data.unwrap_or_default().remove(STATE_COPY).map(Vec::from)
        }
    };
    Ok(serde_json::from_slice(&bytes.unwrap_or_default())?)
}
