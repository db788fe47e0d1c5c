//! `plan` and `apply`.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use noderoll_engine::spec;
use noderoll_proto::terminal::{confirm, remark};
use noderoll_proto::{Exit, v1};

use super::client::{Remote, answer};
use super::{Output, show, watch};
use crate::wire;

const LARGEST_FILE: u64 = spec::LARGEST_FILE as u64;

#[derive(Args)]
pub struct Plan {
    /// The YAML or JSON file to read, or - for standard input
    #[arg(short, long, alias = "filename")]
    file: PathBuf,
    /// Start a new run, even if the file is unchanged
    #[arg(long)]
    again: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct Apply {
    #[command(flatten)]
    plan: Plan,
    #[command(flatten)]
    confirmation: Confirmation,
}

#[derive(Args)]
pub(super) struct Confirmation {
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    /// Follow the rollouts, and exit as `watch` does
    #[arg(long)]
    wait: bool,
}

pub(super) enum Purpose {
    Preview,
    /// This holds the plan that a person confirmed, if one was asked.
    Store(Option<v1::Confirmed>),
}

impl Purpose {
    /// Returns a request's `dry_run` and `confirmed`.
    pub fn into_fields(self) -> (bool, Option<v1::Confirmed>) {
        match self {
            Self::Preview => (true, None),
            Self::Store(confirmed) => (false, confirmed),
        }
    }
}

impl Plan {
    pub async fn run(self, remote: &Remote) -> Result<Exit> {
        preview(&self.send(remote, self.read()?, Purpose::Preview).await?, self.output)
    }

    /// Validates the file here, where its name is known and no coordinator is needed.
    fn read(&self) -> Result<String> {
        let name = self.file.display();
        let text = read_text(&self.file)?;
        spec::read(&text).map_err(|mistake| Exit::BadInput.because(format!("{name}:{mistake}")))?;
        Ok(text)
    }

    async fn send(&self, remote: &Remote, text: String, purpose: Purpose) -> Result<v1::Applied> {
        let (dry_run, confirmed) = purpose.into_fields();
        let request = v1::ApplyRequest { text, again: self.again, dry_run, confirmed };
        answer(remote.connect().await?.apply(request).await)
    }
}

impl Apply {
    pub async fn run(self, remote: &Remote) -> Result<Exit> {
        let text = self.plan.read()?;
        let send = async |purpose| self.plan.send(remote, text.clone(), purpose).await;
        self.confirmation.confirm_and_apply(remote, self.plan.output, send).await
    }
}

impl Confirmation {
    /// Shows the plan, asks for confirmation, and applies it.
    pub(super) async fn confirm_and_apply(
        &self,
        remote: &Remote,
        output: Output,
        send: impl AsyncFn(Purpose) -> Result<v1::Applied>,
    ) -> Result<Exit> {
        let starts_a_run =
            |document: &v1::Planned| document.run.is_some() && !wire::is_unchanged(document);
        let mut shown = false;
        let mut confirmed = None;
        if !self.yes {
            let planned = send(Purpose::Preview).await?;
            confirmed = Some(v1::Confirmed {
                machines: planned.documents.iter().flat_map(|it| it.machines.clone()).collect(),
            });
            if !planned.refused && planned.documents.iter().any(starts_a_run) {
                if output.is_json() {
                    remark(show::plan(&planned))
                } else {
                    output.show(&planned, show::plan)?
                }
                if !confirm("Go ahead?")? {
                    return Err(
                        Exit::Refused.because("nothing was changed; answer yes, or pass --yes")
                    );
                }
                shown = !output.is_json();
            }
        }
        let applied = send(Purpose::Store(confirmed)).await?;
        let runs: Vec<_> =
            applied.documents.iter().filter(|document| document.run.is_some()).collect();
        if applied.refused || !(shown || self.wait && output.is_json() && !runs.is_empty()) {
            output.show(&applied, show::plan)?;
        }
        if applied.refused {
            return Ok(Exit::Refused);
        }
        let mut exits = Vec::new();
        for run in runs {
            if self.wait {
                exits.push(watch::follow(remote, &run.name, watch::Awaited::Change, output).await?);
            } else if starts_a_run(run) {
                remark(format!("Follow it with `noderoll watch {}`.", run.name));
            }
        }
        exits.retain(|exit| *exit != Exit::Done);
        Ok(exits.into_iter().min_by_key(|exit| *exit as u8).unwrap_or(Exit::Done))
    }
}

pub(super) fn preview(planned: &v1::Applied, output: Output) -> Result<Exit> {
    output.show(planned, show::plan)?;
    Ok(if planned.refused { Exit::Refused } else { Exit::Done })
}

/// Reads a file, or the standard input for `-`.
pub(super) fn read_text(file: &Path) -> Result<String> {
    let name = file.display();
    let source = if file.as_os_str() == "-" {
        Ok(Box::new(io::stdin()) as Box<dyn Read>)
    } else {
        std::fs::File::open(file).map(|file| Box::new(file) as _)
    };
    let text = source
        .and_then(|source| io::read_to_string(source.take(LARGEST_FILE + 1)))
        .map_err(|cause| match cause.kind() {
            io::ErrorKind::InvalidData => {
                Exit::BadInput.because(format!("{name} is not UTF-8 text; save it as UTF-8"))
            }
            _ => Exit::BadInput.because(format!("cannot read {name}: {cause}")),
        })?;
    if text.len() as u64 > LARGEST_FILE {
        return Err(Exit::BadInput
            .because(format!("{name} is larger than {} MiB; split it", LARGEST_FILE >> 20)));
    }
    Ok(text)
}
