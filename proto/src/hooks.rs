//! What holds for a hook wherever it runs: which variables it gets, and how much of its output is kept.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// A hook names the variables that it takes on lines that start with this.
pub const DECLARATION: &str = "# noderoll-env:";

/// Shell text that defines `limit_output PIPE COMMAND...`.
pub const LIMIT_OUTPUT: &str = include_str!("limit-output.sh");

/// A hook may be a large program, and all hooks are read whenever the facts are gathered.
const SEARCHED_BYTES: u64 = 64 << 10;

pub fn declared_variables(hook: &Path) -> io::Result<BTreeSet<String>> {
    let mut start = Vec::new();
    File::open(hook)?.take(SEARCHED_BYTES).read_to_end(&mut start)?;
    let text = String::from_utf8_lossy(&start);
    let lists = text.lines().filter_map(|line| line.trim_start().strip_prefix(DECLARATION));
    let names = lists.flat_map(|list| list.split([' ', '\t', ',']));
    Ok(names.filter(|name| !name.is_empty()).map(str::to_owned).collect())
}

/// Returns noderoll's own variables and those that the hook declares. One that cannot be read declares none.
pub fn environment(hook: &Path, offered: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let declared = declared_variables(hook).unwrap_or_default();
    let mut taken = offered.clone();
    taken.retain(|name, _| name.starts_with("NODEROLL_") || declared.contains(name));
    taken
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::{Command, Stdio};

    use super::*;
    use crate::MOST_OUTPUT;

    #[test]
    fn a_hook_gets_what_it_declares_and_nothing_else() {
        let hook = tempfile::NamedTempFile::new().unwrap();
        let text =
            "#!/bin/sh\r\n# noderoll-env: A, B\r\n  # noderoll-env:\tC\necho '# noderoll-env: D'\n";
        fs::write(&hook, text).unwrap();
        let offered = ["A", "AB", "B", "C", "D", "GIT_SSH_COMMAND", "NODEROLL_NODE"];
        let offered = offered.map(|name| (name.to_owned(), String::new())).into();
        let taken: Vec<_> = environment(hook.path(), &offered).into_keys().collect();
        assert_eq!(taken, ["A", "B", "C", "NODEROLL_NODE"]);
    }

    /// Returns the script's exit status, and what was kept of its output by the time that it ended.
    fn limited(script: &str) -> (Option<i32>, String) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("output");
        let mut child = Command::new("sh")
            .args(["-c", &format!("{LIMIT_OUTPUT}limit_output pipe sh -c \"$0\""), script])
            .current_dir(&directory)
            .stdin(Stdio::piped())
            .stdout(File::options().append(true).create(true).open(&path).unwrap())
            .spawn()
            .unwrap();
        let _open_until_the_end = child.stdin.take();
        (child.wait().unwrap().code(), fs::read_to_string(path).unwrap())
    }

    #[test]
    fn a_flood_of_output_leaves_its_start_and_end_and_does_not_fail_the_hook() {
        let (code, kept) = limited("echo first; yes | head -c 50000000 && echo last >&2; exit 7");
        assert_eq!(code, Some(7));
        assert!(kept.starts_with("first\ny\n") && kept.ends_with("y\nlast\n"));
        assert!((MOST_OUTPUT + 1..MOST_OUTPUT + 100_000).contains(&(kept.len() as u64)));
    }

    #[test]
    fn a_daemon_that_keeps_the_output_open_does_not_hold_the_hook_up() {
        assert_eq!(limited("exec 3<&0; cat <&3 & echo started"), (Some(0), "started\n".into()));
    }
}
