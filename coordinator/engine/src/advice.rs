//! What a person can do about a problem. Prose and commands are kept apart, so that every command can be pasted.

use std::fmt;

use crate::{ClusterName, NodeName};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Advice {
    /// What no command does, such as an edit of a file. It may be empty.
    pub fix: String,
    /// Alternatives, the likeliest first. Each is one whole line for a shell.
    pub commands: Vec<String>,
}

impl Advice {
    pub fn run(commands: impl IntoIterator<Item = String>) -> Self {
        Self { fix: String::new(), commands: commands.into_iter().collect() }
    }

    pub fn after(self, fix: impl Into<String>) -> Self {
        Self { fix: fix.into(), ..self }
    }

    /// Reads the remedy of a finding, which is either prose or one bare command.
    pub fn of_remedy(remedy: &str) -> Self {
        if ["noderoll ", "kubectl "].iter().any(|program| remedy.starts_with(program)) {
            Self::run([remedy.to_owned()])
        } else {
            Self::default().after(remedy)
        }
    }
}

/// Writes it as the remedy of a finding.
impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted: Vec<_> = self.commands.iter().map(|command| format!("`{command}`")).collect();
        match (self.fix.as_str(), &self.commands[..]) {
            (fix, []) => f.write_str(fix),
            ("", [command]) => f.write_str(command),
            ("", _) => write!(f, "run {}", quoted.join(" or ")),
            (fix, _) => write!(f, "{fix}; run {}", quoted.join(" or ")),
        }
    }
}

pub fn noderoll(arguments: &[&str]) -> String {
    format!("noderoll {}", line(arguments))
}

pub fn kubectl(arguments: &[&str]) -> String {
    format!("kubectl {}", line(arguments))
}

/// A command for root on a host. The words are quoted twice, since ssh hands them to a second shell.
pub fn on_host(host: &str, command: &[&str]) -> String {
    // A host chooses its own name, and ssh must not take that for an option.
    let end_of_options = if host.starts_with('-') { "-- " } else { "" };
    let words: Vec<_> = command.iter().map(|word| quote(&quote(word))).collect();
    format!("ssh {end_of_options}{} sudo {}", quote(host), words.join(" "))
}

/// Names a node for a command that takes no rollout. Another cluster may have a node of the same name.
pub fn node_name(cluster: &ClusterName, node: &NodeName) -> String {
    if cluster.as_str() == "default" { node.to_string() } else { format!("{cluster}/{node}") }
}

fn line(words: &[&str]) -> String {
    words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" ")
}

fn quote(word: &str) -> String {
    // Quotes do not keep a terminal from acting on a control character.
    let word = word.replace(char::is_control, "?");
    shlex::try_quote(&word).map(String::from).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_back_the_words_that_were_given() {
        for name in ["w1", "kernel@w1", "two words", "$(reboot)", "a;b", "it's", "-oProxyCommand=x"]
        {
            let words = shlex::split(&noderoll(&["why", name])).unwrap();
            assert_eq!(words, ["noderoll", "why", name]);

            let mut words = shlex::split(&on_host(name, &["df", name])).unwrap();
            let remote = words.split_off(words.len() - 3).join(" ");
            assert_eq!(words.last().unwrap(), name);
            assert_eq!(words[1] == "--", name.starts_with('-'));
            assert_eq!(shlex::split(&remote).unwrap(), ["sudo", "df", name]);
        }
    }
}
