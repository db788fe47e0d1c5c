//! A hook on the coordinator's own host. It writes its output and status to files, and so outlives
//! the coordinator.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use noderoll_engine::job::{Env, Report};
use noderoll_engine::spec::HookName;
use noderoll_engine::{HumanDuration, StepId};
use noderoll_proto::{MOST_OUTPUT, hooks};
use tokio::time::sleep;

use super::{Executor, JobContext};
use crate::process::{self, Failure, Lifetime};
use crate::store::Write;

impl Executor {
    pub fn hook_path(&self, hook: &HookName) -> Result<PathBuf> {
        let path = self.paths.hooks.join(hook.as_str());
        ensure!(process::is_executable(&path), "the coordinator has no hook {}", path.display());
        Ok(path)
    }
}

impl JobContext {
    pub(super) async fn local_hook(
        &self,
        step: &StepId,
        hook: &HookName,
        env: &Env,
        timeout: HumanDuration,
        rerunnable: bool,
    ) -> Result<Report> {
        if !rerunnable && !self.begins_here(step).await {
            return Ok(Report::Unknown("another coordinator began it".into()));
        }
        let directory = self.executor.paths.of_step(step);
        let output_path = directory.join("output");
        let status_path = directory.join("status");
        let began = output_path.try_exists()?;
        fs::create_dir_all(&directory)?;
        let open = || File::options().read(true).append(true).create(true).open(&output_path);
        // The hook inherits the lock, so the file stays locked for as long as the hook runs.
        let is_running = || anyhow::Ok(open()?.try_lock().is_err());
        if !began || rerunnable && !is_running()? && !status_path.exists() {
            let program = self.executor.hook_path(hook)?;
            let output = open()?;
            output.lock()?;
            for path in directory.ancestors().take(2) {
                File::open(path)?.sync_all()?;
            }
            let lifetime = Lifetime::Logged { timeout, exit_file: &status_path };
            let mut command = process::command(&program, lifetime);
            command.envs(hooks::environment(&program, env));
            command.stdout(output.try_clone()?).stderr(output);
            command.spawn().context("cannot start sh")?;
        }
        let output = open()?;
        let title = format!("hook {hook}, on the coordinator");
        let mut length = self.retry_forever(|| self.executor.store.log_length(step.clone())).await;
        loop {
            let has_ended = !is_running()? || status_path.exists();
            let unread = output.metadata()?.len().min(MOST_OUTPUT).saturating_sub(length);
            let mut data = vec![0; usize::try_from(unread)?];
            if !data.is_empty() {
                output.read_exact_at(&mut data, length)?;
                length += data.len() as u64;
                self.retry_forever(|| self.log(step, &title, data.clone())).await;
            }
            if has_ended {
                break;
            }
            sleep(process::POLL).await;
        }
        if length == MOST_OUTPUT && output.metadata()?.len() > length {
            let note = format!(
                "\n[cut at {} MiB; its end is in {}]\n",
                MOST_OUTPUT >> 20,
                output_path.display()
            );
            self.retry_forever(|| self.log(step, &title, note.clone().into())).await;
        }
        Ok(match process::check_exit_file(&status_path, timeout) {
            Ok(()) => Report::Succeeded,
            Err(failure @ Failure::Exited(code)) => {
                Report::Failed { message: failure.to_string(), exit_code: Some(code) }
            }
            Err(failure @ Failure::TimedOut(_)) => Report::failed(failure.to_string()),
            Err(Failure::CutShort) => {
                Report::Unknown("it was interrupted on the coordinator".into())
            }
        })
    }

    /// Claims the step for this data directory. Only the directory in which a step began can tell
    /// how it went, so no other may begin it again.
    pub(super) async fn begins_here(&self, step: &StepId) -> bool {
        let Executor { store, paths, .. } = &*self.executor;
        let claim = || async {
            if let Some(directory) = store.directory_of(step).await? {
                return Ok(directory == paths.id);
            }
            store.commit(&[Write::LocalStep(step.clone(), paths.id.clone())]).await?;
            Ok(true)
        };
        self.retry_forever(claim).await
    }
}
