//! `why`.

use anyhow::Result;
use noderoll_proto::{Exit, v1};

use super::client::{Remote, answer};
use super::{Output, show};

pub async fn explain(remote: &Remote, name: String, output: Output) -> Result<Exit> {
    let explanation = answer(remote.connect().await?.why(v1::Name { name }).await)?;
    output.show(&explanation, as_text)?;
    Ok(Exit::Done)
}

fn as_text(explanation: &v1::Explanation) -> String {
    let mut lines = vec![explanation.summary.clone()];
    for v1::Reason { what, whose, waiting_helps, next_command } in &explanation.reasons {
        lines.push(format!("- {}", show::one_line(what)));
        let parts = [
            ("Whose", whose.as_str()),
            ("Waiting helps", if *waiting_helps { "yes" } else { "no" }),
            ("Next", next_command),
        ];
        for (label, text) in parts.iter().filter(|(_, text)| !text.is_empty()) {
            lines.push(format!("  {label}: {text}"));
        }
    }
    if explanation.reasons.is_empty() {
        lines.push("Nothing blocks it.".into());
    }
    lines.join("\n")
}
