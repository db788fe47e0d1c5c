//! `logs`.

use anyhow::Result;
use noderoll_proto::terminal::{say, say_json};
use noderoll_proto::{Exit, Exiting, v1};

use super::Output;
use super::client::{Remote, answer};
use crate::process::whole_lines;

pub async fn print(remote: &Remote, request: v1::LogsRequest, output: Output) -> Result<Exit> {
    if request.follow && output.is_json() {
        return Err(Exit::BadInput.because("--follow prints text only"));
    }
    let mut entries = answer(remote.connect().await?.logs(request).await)?;
    let mut steps: Vec<v1::LogEntry> = Vec::new();
    while let Some(entry) = entries.message().await.map_err(Exiting::from)? {
        match steps.last_mut() {
            Some(last) if last.step == entry.step => last.data.extend(entry.data),
            last => {
                if !output.is_json() {
                    flush(last, <[u8]>::len);
                    let rollout = entry.step.split('.').next().unwrap_or_default();
                    say(format!("== {} {rollout}: {}", entry.at, entry.title));
                }
                steps.push(entry);
            }
        }
        if !output.is_json() {
            // Output arrives in pieces that may end within a line, or within a character.
            flush(steps.last_mut(), whole_lines);
        }
    }
    if output.is_json() {
        let shown = |it: v1::LogEntry| {
            let text = String::from_utf8_lossy(&it.data);
            serde_json::json!({"at": it.at, "step": it.step, "title": it.title, "text": text})
        };
        say_json(&steps.into_iter().map(shown).collect::<Vec<_>>())?;
    } else {
        flush(steps.last_mut(), <[u8]>::len);
    }
    Ok(Exit::Done)
}

/// Prints as much of the step's output as `length` says, and keeps the rest.
fn flush(step: Option<&mut v1::LogEntry>, length: fn(&[u8]) -> usize) {
    if let Some(step) = step {
        let printed: Vec<_> = step.data.drain(..length(&step.data)).collect();
        String::from_utf8_lossy(&printed).lines().for_each(say);
    }
}
