//! Takes what looks like a secret out of a line of a journal, before it leaves the host.

use noderoll_proto::printable;

const MARK: &str = "[redacted]";
const LONGEST_LINE: usize = 400;
/// A value that follows a name with one of these in it is a secret.
const NAMES: [&str; 9] = [
    "token",
    "passw",
    "secret",
    "credential",
    "authorization",
    "apikey",
    "-key",
    "_key",
    "key-data",
];
/// No word of prose, and no part of a path or a UID, is as long as this.
const RANDOM_FROM: usize = 24;

/// It errs on the side of taking out too much. The line is also made safe to print.
pub fn redact(line: &str) -> String {
    // A value may be quoted, escaped or have spaces, so all that follows its name goes.
    let (kept, rest) = start_of_value(line).map_or((line, ""), |at| (&line[..at], MARK));
    let is_boundary = |c: char| c.is_whitespace() || "\"'`,;()[]{}\\".contains(c);
    let mut shown = String::new();
    for piece in kept.split_inclusive(is_boundary) {
        let word = piece.trim_end_matches(is_boundary);
        shown += if is_secret(word) { MARK } else { word };
        shown += &piece[word.len()..];
    }
    printable(&format!("{shown:.LONGEST_LINE$}{rest}"))
}

fn start_of_value(line: &str) -> Option<usize> {
    let lower = line.to_ascii_lowercase();
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let value_after = |at: usize| {
        let name = lower[..at].trim_end_matches(is_in_name).len();
        let after_name = lower[at..].trim_start_matches(is_in_name);
        let rest = after_name.trim_start_matches(['"', '\'', '\\', ' ']);
        if rest.starts_with(['=', ':']) {
            Some(lower.len() - rest.len() + 1)
        } else {
            let is_flag = lower[name..].starts_with("--") && !rest.is_empty();
            is_flag.then_some(lower.len() - rest.len())
        }
    };
    let named = NAMES
        .iter()
        .flat_map(|name| lower.match_indices(name))
        .filter_map(|(at, _)| value_after(at));
    let marked =
        ["bearer ", "-----begin"].into_iter().filter_map(|it| Some(lower.find(it)? + it.len()));
    named.chain(marked).min()
}

fn is_secret(word: &str) -> bool {
    let runs: Vec<_> = word.split(|c: char| !c.is_ascii_alphanumeric() && c != '+').collect();
    let is_random =
        |run: &&str| run.len() >= RANDOM_FROM && run.contains(|c: char| c.is_ascii_digit());
    let is_bootstrap_token =
        |pair: &[&str]| (pair[0].len(), pair[1].len()) == (6, 16) && word.contains(&pair.join("."));
    let has_login = word.split_once("://").is_some_and(|(_, rest)| rest.contains('@'));
    let is_web_token = runs.iter().any(|run| run.starts_with("eyJ"));
    runs.iter().any(is_random)
        || runs.windows(2).any(is_bootstrap_token)
        || has_login
        || is_web_token
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_go_in_each_form_that_they_are_logged_in() {
        let lines = [
            "starting with --token hunter2 --node-name w1",
            "K3S_TOKEN=hunter2",
            r#"FLAG: --registry-password="two hunter2""#,
            r#"config {\"clientSecret\": \"hunter2\"}"#,
            "token = 'hunter2'",
            "--etcd-s3-access-key=hunter2",
            "sent Bearer hunter2",
            "cannot reach postgres://k3s:hunter2@db/k3s",
            "cannot reach mysql://k3s:hunter2@tcp(db:3306)/k3s",
            "join with abcdef.hunter2hunter2hu now",
            "K10f2a7c1d9e8b7a6f5e4d3c2b1a0f9e8d7::server:hunter2",
            "got eyJhbGc.hunter2.c2ln",
            "-----BEGIN EC PRIVATE KEY----- hunter2",
            "MHcCAQEEIBx7hunter2Jk3Lm9Qw8ErTy5UiOp",
        ];
        for line in lines {
            let shown = redact(line);
            assert!(!shown.contains("hunter2") && shown.contains(MARK), "{shown}");
        }
    }

    #[test]
    fn what_explains_a_failure_stays_and_no_escape_reaches_the_terminal() {
        let lines = [
            r#""failed to parse kubelet flag: unknown flag: --fast""#,
            r#"secret "db" not found, for pod 6f1c2a3e-1111-4222-8333-123456789abc"#,
            "dial tcp 10.0.0.1:6443: i/o timeout, at https://api.example:6443/api/v1/nodes/wörker",
            "open /var/lib/kubelet/pki/kubelet-client-current.pem: no such file or directory",
        ];
        assert_eq!(lines.map(redact), lines);
        assert_eq!(redact("a\x1b]0;b\x07"), r"a\u{1b}]0;b\u{7}");
        assert_eq!(redact(&"ü".repeat(5000)).chars().count(), LONGEST_LINE);
    }
}
