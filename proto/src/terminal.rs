//! What both programs write to a terminal or a log.

use std::io::{self, IsTerminal, Write};

use serde::Serialize;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::prelude::*;

/// Prints a line. A reader that has gone, as `head` does, is no reason to fail.
pub fn say(text: impl AsRef<str>) {
    let _ = writeln!(io::stdout(), "{}", printable(text.as_ref()));
}

/// Prints a line that is no part of the command's result.
pub fn remark(text: impl AsRef<str>) {
    let _ = writeln!(io::stderr(), "{}", printable(text.as_ref()));
}

pub fn say_json(value: &impl Serialize) -> serde_json::Result<()> {
    let _ = writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?);
    Ok(())
}

/// Anything but a yes, the end of the input included, is a no.
pub fn confirm(question: &str) -> io::Result<bool> {
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

/// Logs as much as `RUST_LOG` asks for: under systemd to the journal, with fields, and elsewhere to standard error.
pub fn start_logging() {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,noderoll=info".into());
    let is_a_service = std::env::var_os("JOURNAL_STREAM").is_some() && !io::stderr().is_terminal();
    let journal = if is_a_service { tracing_journald::layer().ok() } else { None };
    let journal = journal.map(|it| it.with_field_prefix(Some("NODEROLL".into())));
    let plain = journal.is_none().then(|| {
        let plain = tracing_subscriber::fmt::layer().with_target(false);
        plain.with_ansi(io::stderr().is_terminal()).with_writer(io::stderr)
    });
    tracing_subscriber::registry().with(filter).with(journal).with(plain).init();
}

/// Makes text from a host or a cluster safe to print: control characters cannot reach the terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_sequences_are_shown_and_not_obeyed() {
        assert_eq!(super::printable("a\x1b[2J\rb\tü\n"), "a\\u{1b}[2J\\rb\tü\n");
    }
}
