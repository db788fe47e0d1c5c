//! `cluster.yml`, the state beside it and the `rke` program, held by one user at a time.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::Api;
use nix::unistd::{AccessFlags, access};
use noderoll_engine::spec::RkeSpec;
use noderoll_proto::{files, printable};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::drift::{Configs, is_true, one_time_actions, unapplied};
use super::dry_run::DryRun;
use super::entry::text;
use super::file::ClusterFile;
use super::program::Program;
use super::some_of;
use crate::distribution::Context;
use crate::process::{Capture, Lifetime};

/// The holder is another `rke up`, which takes this long on a large cluster.
const LOCK_DEADLINE: Duration = Duration::from_secs(30 * 60);

/// An error names only this many edits, since a new version of Kubernetes alone changes dozens of
/// settings.
const EDITS_NAMED: usize = 8;

const PAUSE: Duration = Duration::from_millis(250);

/// The cluster has a copy of its state in this Secret or, before rke 1.5, in this ConfigMap.
const STATE_COPY: &str = "full-cluster-state";

pub struct Workspace<'a> {
    context: &'a Context<'a>,
    spec: &'a RkeSpec,
    /// This is the state file. rke rewrites it in place, so the lock lasts through a run.
    lock: File,
    pub file: ClusterFile,
    /// This is what rke last applied.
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

    /// Returns whether the kubelets set something on a Node that they can set only if they create
    /// it.
    pub fn kubelets_must_create_nodes(&self) -> bool {
        let applied = &self.state["rkeConfig"];
        let flags = &applied["services"]["kubelet"]["extraArgs"];
        text(&applied["cloudProvider"]["name"]).is_some()
            || ["cloud-provider", "node-labels", "provider-id", "register-with-taints"]
                .iter()
                .any(|flag| text(&flags[flag]).is_some())
    }

    /// Fails unless an edit of one node, and a run, would succeed and change nothing else.
    /// The node called `leaving` need not be reachable, since rke removes one that is not.
    pub async fn check(&self, leaving: Option<&str>) -> Result<()> {
        Program(self.spec).check_release().await?;
        let copy = state_copy(&self.context.client).await?;
        self.check_state_is_the_clusters(&copy)?;
        let wanted = self.check_applied(&copy, None).await?;
        let config = self.config();
        self.file.check_editable().with_context(|| format!("cannot edit {config}"))?;
        let target = fs::canonicalize(&self.spec.config)?;
        access(target.parent().unwrap_or(&target), AccessFlags::W_OK)
            .with_context(|| format!("the coordinator cannot write beside {config}"))?;
        let leaving = self.file.entries().find(|entry| Some(entry.name.as_str()) == leaving);
        self.reach(&wanted, |address| leaving.as_ref().is_none_or(|it| it.address != address)).await
    }

    /// Fails unless rke accepts `edited`, and reaches the host that it adds at `address`.
    pub async fn check_addition(&self, edited: &ClusterFile, address: &str) -> Result<()> {
        self.reach(&self.read(edited).await?, |listed| listed == address).await
    }

    /// Returns what rke makes of the file.
    async fn check_applied(&self, copy: &Value, ours: Option<&str>) -> Result<Value> {
        let config = self.config();
        let file = self.file.settings();
        let orders = one_time_actions(file);
        ensure!(
            orders.is_empty(),
            "{config} sets {}, which every `rke up` would carry out again; take it out",
            orders.join(" and ")
        );
        let wanted = self.read(&self.file).await?;
        let applied = &self.state["rkeConfig"];
        let version = &applied["kubernetesVersion"];
        ensure!(
            text(&file["kubernetes_version"]).is_some() || wanted["kubernetesVersion"] == *version,
            "this rke would move the cluster to another version; \
             put `kubernetes_version: {}` in {config}",
            text(version).unwrap_or_default()
        );
        let last_wanted = &copy["desiredState"]["rkeConfig"];
        let configs = Configs { wanted: &wanted, last_wanted, applied };
        let mut edits = Vec::from_iter(unapplied(&configs, ours));
        // The setting that was edited comes before the defaults that follow from it.
        edits.sort_by_key(|path| path.matches('.').count());
        ensure!(
            edits.is_empty(),
            "{config} holds edits that are not yet applied, in {}; \
             undo them, or run `rke up` yourself with the rke that the coordinator uses",
            printable(&some_of(&edits, EDITS_NAMED))
        );
        Ok(wanted)
    }

    async fn read(&self, file: &ClusterFile) -> Result<Value> {
        let state = state_path(self.spec);
        let extra_args = &self.context.spec.join.extra_args;
        let read = self.dry_run().read(file.text(), &state, extra_args).await;
        read.with_context(|| format!("rke does not accept {}", self.config()))
    }

    async fn reach(&self, wanted: &Value, is_needed: impl Fn(&str) -> bool) -> Result<()> {
        self.dry_run().reach(wanted, &self.file.settings()["system_images"], is_needed).await
    }

    fn dry_run(&self) -> DryRun<'a> {
        let directory = self.context.directory.join("rke-trial");
        DryRun { program: Program(self.spec), options: self.options(), directory }
    }

    /// rke takes these from its flags, and the state shows how it was last run.
    fn options(&self) -> Vec<&'static str> {
        let mut options = Vec::new();
        for (flag, in_state, in_file) in [
            ("--ignore-docker-version", "ignoreDockerVersion", "ignore_docker_version"),
            ("--ssh-agent-auth", "sshAgentAuth", "ssh_agent_auth"),
        ] {
            if is_true(&self.state["rkeConfig"][in_state])
                || is_true(&self.file.settings()[in_file])
                || self.context.spec.join.extra_args.iter().any(|given| given == flag)
            {
                options.push(flag);
            }
        }
        options
    }

    /// rke would just as readily apply another cluster's state, or an old copy.
    fn check_state_is_the_clusters(&self, copy: &Value) -> Result<()> {
        let parts = ["/rkeConfig", "/certificatesBundle/kube-ca/certificatePEM"];
        ensure!(
            parts.iter().all(|part| copy["currentState"].pointer(part) == self.state.pointer(part)),
            "{} is out of date, or belongs to another cluster; \
             `rke util get-state-file` fetches this cluster's",
            state_path(self.spec).display()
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
    /// A run that is cut short can leave the cluster half changed, so rke outlives this call and
    /// this process: it writes to a file, and holds the lock as its standard input.
    pub async fn up(&mut self, ours: &str, update_only: bool) -> Result<()> {
        self.check_applied(&state_copy(&self.context.client).await?, Some(ours)).await?;
        let program = Program(self.spec);
        let mut command = program.command(Lifetime::Detached);
        command.arg("up").arg("--config").arg(&self.spec.config);
        if update_only {
            command.arg("--update-only");
        }
        command.args(self.options()).args(&self.context.spec.join.extra_args);

        let path = self.context.directory.join("rke-up.log");
        files::replace(&path, b"", 0o600)?;
        let output = Capture::new(File::options().read(true).append(true).open(&path)?);
        command.stdin(self.lock.try_clone()?).stdout(output.writer()?).stderr(output.writer()?);
        (self.context.log)(&format!("running `rke up` on {}", self.config()));
        let rke = command.spawn().with_context(|| program.cannot_run())?;

        let mut last = String::new();
        let on_lines = |lines: &[u8]| {
            for line in String::from_utf8_lossy(lines).lines() {
                last = printable(line.trim_end());
                (self.context.log)(&last);
            }
        };
        let status = output.follow(rke, on_lines).await?;
        ensure!(status.success(), "`rke up` failed ({status}): {last}");
        self.state = read_state(self.spec)?;
        Ok(())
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
    let deadline = Instant::now() + LOCK_DEADLINE;
    let mut said = false;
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
    fetch_state_copy(client).await.with_context(|| {
        format!("cannot read kube-system/{STATE_COPY}, which shows that rke made this cluster")
    })
}

async fn fetch_state_copy(client: &kube::Client) -> Result<Value> {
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
