//! A hook on the coordinator's own host. It writes its output and status to files, and so outlives the coordinator.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use noderoll_engine::job::{Env, Report};
use noderoll_engine::spec::HookName;
use noderoll_engine::{Span, StepId};
use noderoll_proto::MOST_OUTPUT;
use tokio::time::sleep;

use super::Worker;
use crate::child::{self, Failure};
use crate::control::Control;
use crate::store::Write;

const POLL: Duration = Duration::from_millis(100);
const WRAPPER: &str = r#"timeout -k 10 "$1" "$2"; echo $? >"$3.new" && mv "$3.new" "$3""#;

pub fn hook_path(control: &Control, hook: &HookName) -> Result<PathBuf> {
    let path = control.paths.hooks.join(hook.as_str());
    ensure!(child::is_executable(&path), "the coordinator has no hook {}", path.display());
    Ok(path)
}

impl Worker {
    pub(super) async fn local_hook(
        &self,
        step: &StepId,
        hook: &HookName,
        env: &Env,
        timeout: Span,
        rerunnable: bool,
    ) -> Result<Report> {
        if !rerunnable && !self.begins_here(step).await {
            return Ok(Report::Unknown("another coordinator began it".into()));
        }
        let directory = self.step_directory(step);
        let (output_path, status_path) = (directory.join("output"), directory.join("status"));
        let began = output_path.try_exists()?;
        fs::create_dir_all(&directory)?;
        let open = || File::options().read(true).append(true).create(true).open(&output_path);
        // The hook inherits the lock, which so shows for as long as it runs.
        let is_running = || anyhow::Ok(open()?.try_lock().is_err());
        if !began || rerunnable && !is_running()? && !status_path.exists() {
            let (program, output) = (hook_path(&self.control, hook)?, open()?);
            output.lock()?;
            [&directory, directory.parent().unwrap_or(&directory)]
                .into_iter()
                .try_for_each(|path: &Path| File::open(path)?.sync_all())?;
            let mut command = child::command("sh");
            command
                .args(["-c", WRAPPER, "sh", &child::time_limit(timeout)])
                .args([&program, &status_path])
                .envs(env);
            command
                .stdin(Stdio::null())
                .stdout(output.try_clone()?)
                .stderr(output)
                .process_group(0)
                .spawn()
                .context("cannot start sh")?;
        }
        let (output, title) = (open()?, format!("hook {hook}, on the coordinator"));
        let mut length = self.persist(|| self.control.store.log_length(step.clone())).await;
        loop {
            let has_ended = !is_running()? || status_path.exists();
            let unread = output.metadata()?.len().min(MOST_OUTPUT).saturating_sub(length);
            let mut data = vec![0; usize::try_from(unread)?];
            if !data.is_empty() {
                output.read_exact_at(&mut data, length)?;
                length += data.len() as u64;
                self.persist(|| self.log(step, &title, data.clone())).await;
            }
            if has_ended {
                break;
            }
            sleep(POLL).await;
        }
        if length == MOST_OUTPUT && output.metadata()?.len() > length {
            let note = format!(
                "\n[cut at {} MiB; the rest is in {}]\n",
                MOST_OUTPUT >> 20,
                output_path.display()
            );
            self.persist(|| self.log(step, &title, note.clone().into())).await;
        }
        Ok(match child::judge_receipt(&status_path, timeout) {
            Ok(()) => Report::Succeeded,
            Err(failure @ Failure::Exited(code)) => {
                Report::Failed { message: failure.to_string(), exit_code: Some(code) }
            }
            Err(failure @ Failure::TimedOut(_)) => Report::failed(failure.to_string()),
            Err(Failure::CutShort) => Report::Unknown("it was cut short on the coordinator".into()),
        })
    }

    /// Only the data directory in which a step began can tell how it went, so no other may begin it again.
    pub(super) async fn begins_here(&self, step: &StepId) -> bool {
        let Control { store, paths, .. } = &*self.control;
        let claim = || async {
            match store.directory_of(step).await? {
                Some(directory) => Ok(directory == paths.id),
                None => store
                    .commit(vec![Write::LocalStep(step.clone(), paths.id.clone())])
                    .await
                    .map(|()| true),
            }
        };
        self.persist(claim).await
    }

    pub(super) fn step_directory(&self, step: &StepId) -> PathBuf {
        self.control.paths.of_step(step)
    }
}
