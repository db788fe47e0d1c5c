//! `why`.

use anyhow::Result;
use noderoll_proto::{Exit, v1};

use super::client::{Coordinator, answer};
use super::{Output, show};

pub async fn explain(coordinator: &Coordinator, name: String, output: Output) -> Result<Exit> {
    let explanation = answer(coordinator.connect().await?.why(v1::Name { name }).await)?;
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
        lines.extend(
            parts
                .iter()
                .filter(|(_, text)| !text.is_empty())
                .map(|(label, text)| format!("  {label}: {text}")),
        );
    }
    lines.extend(explanation.reasons.is_empty().then(|| "Nothing blocks it.".to_owned()));
    lines.join("\n")
}
