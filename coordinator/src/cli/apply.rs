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
/// A plan that is out of date this many times in a row is given up.
const MOST_PLANS: usize = 5;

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
    /// Follow the rollouts until they end or need a person, as `watch` does
    #[arg(long)]
    wait: bool,
}

pub(super) enum Purpose {
    Preview,
    /// This holds the plan that was previewed, unless `--yes` covers any.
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
    /// Stores the plan that was agreed to, and no other. Also returns whether it has been printed.
    async fn store(
        &self,
        output: Output,
        send: impl AsyncFn(Purpose) -> Result<v1::Applied>,
    ) -> Result<(v1::Applied, bool)> {
        for _ in 0..MOST_PLANS {
            let (mut confirmed, mut was_asked) = (None, false);
            if !self.yes {
                let planned = send(Purpose::Preview).await?;
                if planned.refused {
                    return Ok((planned, false));
                }
                was_asked =
                    planned.documents.iter().any(|it| starts_a_run(it) || schedules_runs(it));
                if was_asked {
                    ask(&planned, output)?;
                }
                // Also a plan that needed no yes is named, so that it cannot turn into one that does.
                confirmed = Some(v1::Confirmed {
                    machines: planned.documents.into_iter().flat_map(|it| it.machines).collect(),
                    fingerprint: planned.fingerprint,
                });
            }
            let applied = send(Purpose::Store(confirmed)).await?;
            if !applied.outdated {
                return Ok((applied, was_asked && !output.is_json()));
            }
            if was_asked {
                remark("Nothing was started, because the plan has changed meanwhile. It is now:");
            }
        }
        Err(Exit::Refused.because(
            "nothing was changed, because the plan keeps changing; try again once the nodes that it \
             selects are steady, or pause the rollout that it edits",
        ))
    }

    /// Shows the plan, asks for confirmation, and applies it.
    pub(super) async fn confirm_and_apply(
        &self,
        remote: &Remote,
        output: Output,
        send: impl AsyncFn(Purpose) -> Result<v1::Applied>,
    ) -> Result<Exit> {
        let (applied, shown) = self.store(output, send).await?;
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

fn starts_a_run(document: &v1::Planned) -> bool {
    document.run.is_some() && !wire::is_unchanged(document)
}

fn schedules_runs(document: &v1::Planned) -> bool {
    document.schedule.is_some() && !wire::is_unchanged(document)
}

fn ask(planned: &v1::Applied, output: Output) -> Result<()> {
    if output.is_json() {
        remark(show::plan(planned));
    } else {
        output.show(planned, show::plan)?;
    }
    if !confirm("Go ahead?")? {
        return Err(Exit::Refused.because("nothing was changed; answer yes, or pass --yes"));
    }
    Ok(())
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

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// Returns the fingerprints under which the CLI, without `--yes`, asks to store the file.
    async fn stored_under(preview: v1::Applied, outdated: bool) -> (Vec<String>, Result<bool>) {
        let asked = RefCell::new(Vec::new());
        let send = async |purpose| match purpose {
            Purpose::Preview => Ok(preview.clone()),
            Purpose::Store(confirmed) => {
                asked.borrow_mut().push(confirmed.unwrap().fingerprint);
                Ok(v1::Applied { refused: outdated, outdated, ..Default::default() })
            }
        };
        let confirmation = Confirmation { yes: false, wait: false };
        let stored = confirmation.store(Output::default(), send).await;
        (asked.into_inner(), stored.map(|(applied, _)| applied.refused))
    }

    #[tokio::test]
    async fn a_refused_preview_is_never_sent_to_be_stored() {
        let preview = v1::Applied { refused: true, ..Default::default() };
        let (asked, refused) = stored_under(preview, false).await;
        assert!(asked.is_empty() && refused.unwrap());
    }

    #[tokio::test]
    async fn a_preview_that_starts_nothing_is_stored_only_as_it_was() {
        let preview = v1::Applied { fingerprint: "idle".into(), ..Default::default() };
        assert_eq!(stored_under(preview.clone(), false).await.0, ["idle"]);
        let (asked, stored) = stored_under(preview, true).await;
        assert_eq!((asked.len(), Exit::of(&stored.unwrap_err())), (MOST_PLANS, Exit::Refused));
    }
}
