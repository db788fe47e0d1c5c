//! What both programs write to a terminal or a log.

use std::io::{self, IsTerminal, Write};

use serde::Serialize;
use tracing_subscriber::EnvFilter;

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

/// Logs to standard error, as much as `RUST_LOG` asks for.
pub fn start_logging() {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,noderoll=info".into());
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    logger.with_ansi(io::stderr().is_terminal()).with_writer(io::stderr).init();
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
