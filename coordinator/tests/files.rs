//! A file that cannot be read is bad input, with no coordinator needed to say so.

use std::process::Command;

fn plan(content: &[u8]) -> std::io::Result<(Option<i32>, String)> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, content)?;
    let output = Command::new(env!("CARGO_BIN_EXE_noderoll"))
        .args(["--config", "/nowhere", "plan", "-f"])
        .arg(file.path())
        .output()?;
    Ok((output.status.code(), String::from_utf8_lossy(&output.stderr).into_owned()))
}

#[test]
fn the_cause_is_named() {
    let utf16: Vec<u8> =
        "\u{feff}kind: Rollout".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (content, cause) in [
        (&utf16[..], "save it as UTF-8"),
        (b"# Only a comment\n", "no document"),
        (&[b'#'; 3 << 20], "larger than 2 MiB"),
    ] {
        let (status, message) = plan(content).unwrap();
        assert!(status == Some(2) && message.contains(cause), "{message}");
    }
}
