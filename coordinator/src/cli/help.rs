//! The commands of `noderoll --help`, in groups. clap by itself has one heading for them all.

use std::fmt::Write;

use clap::Command;
use clap::builder::StyledStr;

/// A command that is in no group is listed under the last heading.
const GROUPS: [(&str, &[&str]); 8] = [
    ("Commands that need only a kubeconfig", &["doctor", "drain"]),
    ("Setup commands", &["install", "serve", "token"]),
    (
        "Rollout commands",
        &[
            "plan", "apply", "approve", "pause", "resume", "retry", "skip", "abort", "rollback",
            "delete",
        ],
    ),
    (
        "Status and troubleshooting commands",
        &["status", "watch", "why", "logs", "get", "report", "ui"],
    ),
    ("Node commands", &["hold", "release", "uncordon", "write-off", "label"]),
    ("Pool commands", &["scale", "refresh", "delete-machines", "template", "driver", "credential"]),
    ("Admin commands", &["user", "ca", "backup", "restore", "take-over", "redirect-agents"]),
    ("Other commands", &[]),
];

pub fn with_groups(program: Command) -> Command {
    let header = *program.get_styles().get_header();
    let is_grouped = |name| GROUPS.iter().any(|(_, names)| names.contains(&name));
    let mut template = StyledStr::from("{about-with-newline}\n{usage-heading} {usage}\n\n");
    for (heading, names) in GROUPS {
        let members: Vec<_> = if names.is_empty() {
            program.get_subcommands().filter(|it| !is_grouped(it.get_name())).collect()
        } else {
            names.iter().filter_map(|name| program.find_subcommand(name)).collect()
        };
        let mut group = Command::new("group")
            .disable_help_subcommand(true)
            .help_template("{subcommands}")
            .subcommands(
                members.into_iter().zip(0..).map(|(it, place)| it.clone().display_order(place)),
            );
        let _ = writeln!(template, "{header}{heading}:{header:#}\n{}", group.render_help().ansi());
    }
    let _ = write!(template, "{header}Options:{header:#}\n{{options}}{{after-help}}");
    program.help_template(template)
}
