//! `why`.

use anyhow::Result;
use jiff::Timestamp;
use noderoll_proto::{Exit, v1};

use super::client::{Remote, answer};
use super::{Output, show};

pub async fn explain(remote: &Remote, name: String, output: Output) -> Result<Exit> {
    let explanation = answer(remote.connect().await?.why(v1::Name { name }).await)?;
    output.show(&explanation, |it| as_text(it, Timestamp::now()))?;
    Ok(Exit::Done)
}

fn as_text(explanation: &v1::Explanation, now: Timestamp) -> String {
    let mut lines = vec![show::one_line(&explanation.summary)];
    for reason in &explanation.reasons {
        let times =
            show::wait_times(reason.waiting_since.as_ref(), reason.times_out_at.as_ref(), now);
        lines.push(format!("- {}{times}", show::one_line(&reason.what)));
        if !reason.whose.is_empty() {
            lines.push(format!("  Owner: {}", show::one_line(&reason.whose)));
        }
        lines.push(format!("  Waiting helps: {}", if reason.waiting_helps { "yes" } else { "no" }));
        let commands = [&reason.next_command].into_iter().chain(&reason.other_commands);
        lines.extend(show::advice(&reason.fix, commands).iter().map(|line| format!("  {line}")));
    }
    if !explanation.problems.is_empty() {
        lines.push("Problems found, the likeliest cause first:".into());
    }
    for problem in &explanation.problems {
        lines.push(format!("- {}", show::one_line(&problem.what)));
        lines.extend(
            show::advice("", [&problem.next_command]).iter().map(|line| format!("  {line}")),
        );
    }
    if explanation.reasons.is_empty() && explanation.problems.is_empty() {
        lines.push("Nothing blocks it.".into());
    }
    lines.extend(show::list("Workloads down", &explanation.workloads_down));
    lines.extend(show::list(
        "Different on the host since before its last change",
        &explanation.differences,
    ));
    for journal in &explanation.journals {
        let title = format!("Last lines of the journal of {}", show::one_line(&journal.unit));
        lines.extend(show::list(&title, &journal.lines));
    }
    lines.join("\n")
}
