//! `status` and `watch`: live lines on a terminal, and plain ones elsewhere.

use std::collections::BTreeMap;
use std::io::{IsTerminal, stdout};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use jiff::{Timestamp, Zoned};
use noderoll_proto::terminal::{remark, say};
use noderoll_proto::{Exit, Exiting, v1};
use tokio::time::{Instant, sleep, timeout};
use tonic::Streaming;

use super::client::{Remote, answer};
use super::{Output, show};
use crate::wire::PhaseKind;

/// This is long enough for the coordinator's host to reboot.
const RECONNECT_DEADLINE: Duration = Duration::from_secs(10 * 60);
const SECOND: Duration = Duration::from_secs(1);
/// Within a phase, plain lines come no faster than this.
const DETAIL_PAUSE: Duration = Duration::from_secs(3);
/// No more nodes than this get a live line. Queued and finished nodes are dropped first.
const LIVE_LINES: usize = 20;

type Updates = Streaming<v1::RolloutStatus>;

async fn open(
    remote: &Remote,
    name: &str,
    run: Option<u32>,
) -> Result<(v1::RolloutStatus, Updates)> {
    let asked = v1::RunName { name: name.into(), run };
    let mut updates = answer(remote.connect().await?.watch(asked).await)?;
    Ok((
        updates
            .message()
            .await
            .map_err(Exiting::from)?
            .context("the coordinator sent no status")?,
        updates,
    ))
}

pub async fn status(remote: &Remote, name: &str, run: Option<u32>, output: Output) -> Result<Exit> {
    let (rollout, _) = open(remote, name, run).await?;
    output.show(&rollout, show::status)?;
    Ok(Exit::Done)
}

/// What the caller of [`follow`] wants to see succeed.
#[derive(Clone, Copy, PartialEq)]
pub enum Awaited {
    /// The change that a file asks for.
    Change,
    /// The run that is the newest now, which may be a rollback.
    NewestRun,
}

/// A rollback takes the place of the run that it reverses. However well it goes, that run's change
/// has failed.
fn exit_of(rollout: &v1::RolloutStatus, awaits_a_rollback: bool) -> Option<Exit> {
    let exit = Exit::from_number(rollout.exit?);
    Some(if rollout.rollback && !awaits_a_rollback { Exit::Failed } else { exit })
}

pub async fn follow(remote: &Remote, name: &str, awaited: Awaited, output: Output) -> Result<Exit> {
    let (mut rollout, mut updates) = open(remote, name, None).await?;
    let awaits_a_rollback = awaited == Awaited::NewestRun && rollout.rollback;
    let mut screen = if output.is_json() {
        Screen::Silent
    } else if stdout().is_terminal() && !ProgressDrawTarget::stdout().is_hidden() {
        Screen::Live(MultiProgress::with_draw_target(ProgressDrawTarget::stdout()), Vec::new())
    } else {
        Screen::Plain(BTreeMap::new())
    };
    let exit = loop {
        screen.draw(&rollout)?;
        if let Some(exit) = exit_of(&rollout, awaits_a_rollback) {
            rollout.exit = Some(exit as u32);
            break exit;
        }
        match timeout(SECOND, updates.message()).await {
            Ok(Ok(Some(newer))) => rollout = newer,
            Ok(_) => (rollout, updates) = reopen(remote, name).await?,
            Err(_) => {}
        }
    };
    if let Screen::Live(_, lines) = &screen {
        lines.iter().for_each(ProgressBar::finish_and_clear);
    }
    output.show(&rollout, |rollout| match screen {
        Screen::Plain(_) => {
            [vec![show::headline(rollout)], show::footer(rollout)].concat().join("\n")
        }
        _ => show::status(rollout),
    })?;
    Ok(exit)
}

async fn reopen(remote: &Remote, name: &str) -> Result<(v1::RolloutStatus, Updates)> {
    remark("The coordinator is unreachable. The rollout continues when it is back.");
    let deadline = Instant::now() + RECONNECT_DEADLINE;
    loop {
        match open(remote, name, None).await {
            Err(cause) if Exit::of(&cause) == Exit::Failed && Instant::now() < deadline => {
                sleep(SECOND).await
            }
            opened => return opened,
        }
    }
}

enum Screen {
    Silent,
    /// This holds what was last printed for each node, by its position, and when.
    Plain(BTreeMap<usize, (v1::NodeStatus, Instant)>),
    Live(MultiProgress, Vec<ProgressBar>),
}

impl Screen {
    fn draw(&mut self, rollout: &v1::RolloutStatus) -> Result<()> {
        match self {
            Self::Silent => {}
            Self::Plain(said) => {
                for (place, node) in rollout.nodes.iter().enumerate() {
                    let is_due =
                        |at: &Instant| rollout.exit.is_some() || at.elapsed() >= DETAIL_PAUSE;
                    if said.get(&place).is_none_or(|(last, at)| {
                        (&last.host, &last.phase) != (&node.host, &node.phase)
                            || last.detail != node.detail && is_due(at)
                    }) {
                        said.insert(place, (node.clone(), Instant::now()));
                        let v1::NodeStatus { node, phase, detail, .. } = node;
                        let line =
                            format!("{} {node} {phase}: {detail}", Zoned::now().strftime("%T"));
                        say(show::one_line(line.trim_end_matches(": ")));
                    }
                }
            }
            Self::Live(screen, lines) => {
                let is_idle = |node: &v1::NodeStatus| {
                    matches!(PhaseKind::of(&node.phase), PhaseKind::Queued | PhaseKind::Done)
                };
                let mut nodes: Vec<_> = rollout.nodes.iter().enumerate().collect();
                nodes.sort_by_key(|(_, node)| (is_idle(node), node.ended_at.is_some()));
                nodes.truncate(LIVE_LINES);
                nodes.sort_by_key(|(place, _)| *place);
                let width = rollout.nodes.iter().map(|node| node.node.len()).max().unwrap_or(0);
                let line = |(_, node): &(_, &v1::NodeStatus)| {
                    let time = show::time_taken(node);
                    format!(
                        "{:width$}  {:11} {time:>7}  {}",
                        node.node,
                        node.phase,
                        show::detail(node, Timestamp::now())
                    )
                };
                let texts: Vec<_> =
                    [show::headline(rollout)].into_iter().chain(nodes.iter().map(line)).collect();
                let style = ProgressStyle::with_template("{wide_msg}")?;
                lines.resize_with(texts.len(), || {
                    screen.add(ProgressBar::no_length().with_style(style.clone()))
                });
                for (line, text) in lines.iter().zip(texts) {
                    line.set_message(show::one_line(&text));
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rollback_that_ends_well_is_a_success_only_for_whoever_awaits_it() {
        let ended = |rollback, exit: Option<Exit>| v1::RolloutStatus {
            rollback,
            exit: exit.map(|exit| exit as u32),
            ..Default::default()
        };
        for exit in [Exit::Done, Exit::Incomplete, Exit::Waiting] {
            assert_eq!(exit_of(&ended(true, Some(exit)), false), Some(Exit::Failed));
            assert_eq!(exit_of(&ended(true, Some(exit)), true), Some(exit));
            assert_eq!(exit_of(&ended(false, Some(exit)), false), Some(exit));
        }
        assert_eq!(exit_of(&ended(true, None), false), None);
    }
}
