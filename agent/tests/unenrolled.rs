//! The agent on a host that has no identity yet.

use std::process::{Command, Output};

fn agent(arguments: &[&str]) -> std::io::Result<Output> {
    let state = tempfile::tempdir()?;
    Command::new(env!("CARGO_BIN_EXE_noderoll-agent"))
        .arg("--state-dir")
        .arg(state.path())
        .args(arguments)
        .output()
}

#[test]
fn serve_refuses_and_says_what_to_do() {
    let output = agent(&["serve"]).unwrap();
    assert_eq!(output.status.code(), Some(3));
    assert!(String::from_utf8_lossy(&output.stderr).contains("noderoll-agent enroll"));
}

#[test]
fn a_damaged_token_is_bad_input_and_is_not_repeated() {
    let output =
        agent(&["enroll", "--coordinator", "127.0.0.1:1", "--token", "nr1.most-of-a-secret"])
            .unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(!String::from_utf8_lossy(&output.stderr).contains("most-of-a-secret"));
}
