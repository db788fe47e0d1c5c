//! `logs`.

use anyhow::Result;
use noderoll_proto::terminal::{say, say_json};
use noderoll_proto::{Exit, Exiting, v1};

use super::Output;
use super::client::{Coordinator, answer};

pub async fn print(
    coordinator: &Coordinator,
    request: v1::LogsRequest,
    output: Output,
) -> Result<Exit> {
    if request.follow && output.is_json() {
        return Err(Exit::BadInput.because("--follow prints text only"));
    }
    let mut entries = answer(coordinator.connect().await?.logs(request).await)?;
    let mut steps: Vec<v1::LogEntry> = Vec::new();
    // Output arrives in pieces that may end within a line, or within a character.
    let flush = |step: &mut v1::LogEntry, all: bool| {
        let whole_lines =
            step.data.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        let printed: Vec<_> =
            step.data.drain(..if all { step.data.len() } else { whole_lines }).collect();
        String::from_utf8_lossy(&printed).lines().for_each(say);
    };
    while let Some(entry) = entries.message().await.map_err(Exiting::from)? {
        match steps.last_mut() {
            Some(last) if last.step == entry.step => last.data.extend(entry.data),
            last => {
                if !output.is_json() {
                    last.into_iter().for_each(|last| flush(last, true));
                    say(format!(
                        "== {} {}: {}",
                        entry.at,
                        entry.step.split('.').next().unwrap_or_default(),
                        entry.title
                    ));
                }
                steps.push(entry);
            }
        }
        steps
            .last_mut()
            .into_iter()
            .filter(|_| !output.is_json())
            .for_each(|last| flush(last, false));
    }
    if output.is_json() {
        let shown = |it: v1::LogEntry| {
            let text = String::from_utf8_lossy(&it.data);
            serde_json::json!({"at": it.at, "step": it.step, "title": it.title, "text": text})
        };
        say_json(&steps.into_iter().map(shown).collect::<Vec<_>>())?;
    } else {
        steps.last_mut().into_iter().for_each(|last| flush(last, true));
    }
    Ok(Exit::Done)
}
