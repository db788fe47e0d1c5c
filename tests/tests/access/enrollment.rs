//! Enrolling a host again, its labels, and the program that is put on hosts.

use std::fs;
use std::process::Command;

use anyhow::Result;
use noderoll_tests::{Installation, Outcome, Run, built_program, require};
use serde_json::{Value, json};

use crate::wait_connected;

fn enroll(ours: &Installation, host: &str, token: &str, flags: &str) -> Result<Outcome> {
    let line = format!("enroll --coordinator {} {flags}", ours.address()?);
    ours.agent(host, line.trim_end())?.env("NODEROLL_TOKEN", token).outcome()
}

fn only_host(ours: &Installation) -> Result<Value> {
    let [host] = serde_json::from_value(ours.expect(0, "get hosts -o json")?.json()?)?;
    Ok(host)
}

#[test]
fn a_host_that_is_enrolled_by_force_keeps_its_record_and_its_old_key_is_revoked() -> Result<()> {
    let ours = Installation::start(&[])?;
    let token = ours.token("")?;
    enroll(&ours, "host", &token, "--label rack=a")?.exited(0)?;
    let id = only_host(&ours)?["id"].as_str().unwrap().to_owned();
    ours.expect(0, &format!("hold {id}"))?;
    fs::create_dir(ours.path("old"))?;
    fs::copy(ours.path("host/identity.json"), ours.path("old/identity.json"))?;
    let _agent = ours.run_agent("host")?;
    wait_connected(&ours, 1)?;

    enroll(&ours, "host", &token, "--force --allow-scripts")?.exited(0)?.mentions(&id)?;
    wait_connected(&ours, 1)?;
    let host = only_host(&ours)?;
    assert_eq!((&host["allowScripts"], &host["labels"]), (&json!(true), &json!({"rack": "a"})));
    assert!(host["status"].to_string().contains("Held"), "{host}");
    ours.run_agent("old")?.wait_for("was revoked")?;

    enroll(&ours, "host", &token, "--force --label row=1")?.exited(0)?;
    assert_eq!(only_host(&ours)?["labels"], json!({"row": "1"}));
    // A revoked key proves nothing, so its holder becomes another host.
    let other = enroll(&ours, "old", &token, "--force")?.success()?;
    assert!(!other.contains(&id), "{other}");
    Ok(())
}

#[test]
fn a_host_that_becomes_another_by_force_leaves_no_record_behind() -> Result<()> {
    let ours = Installation::start(&[])?;
    enroll(&ours, "first", &ours.token("")?, "")?.exited(0)?;
    let id = only_host(&ours)?["id"].as_str().unwrap().to_owned();
    enroll(&ours, "second", &ours.token("")?, "")?.exited(0)?;
    enroll(&ours, "second", &ours.token(&format!("--host {id}"))?, "--force")?.exited(0)?;
    assert_eq!(only_host(&ours)?["id"], id);
    Ok(())
}

#[test]
fn labels_change_from_the_host_with_a_token_or_from_the_command_line() -> Result<()> {
    let mut ours = Installation::start(&[])?;
    let once = ours.token("--uses 1")?;
    enroll(&ours, "host", &once, "--label rack=a --label row=1")?.exited(0)?;
    let id = only_host(&ours)?["id"].as_str().unwrap().to_owned();
    let key = ours.holder("host/identity.json")?["key"].clone();

    enroll(&ours, "host", &once, "--label rack=b")?.exited(3)?.mentions("spent")?;
    ours.expect(0, &format!("token revoke {once}"))?;
    enroll(&ours, "host", &once, "--label rack=a --label row=1")?
        .exited(0)?
        .mentions("nothing changed")?;
    enroll(&ours, "host", &ours.token("")?, "--label rack=b")?.exited(0)?;
    assert_eq!(only_host(&ours)?["labels"], json!({"rack": "b", "row": "1"}));
    assert_eq!(ours.holder("host/identity.json")?["key"], key);

    ours.expect(0, &format!("label {id} row- example.com/disk=ssd"))?;
    for bad in ["rack", "=x", "rack=a,b"] {
        ours.expect(2, &format!("label {id} {bad}"))?;
    }
    ours.expect(0, "get audit")?.mentions("now has example.com/disk=ssd, rack=b")?;
    ours.restart()?;
    ours.serve.wait_for("listening on")?;
    assert_eq!(only_host(&ours)?["labels"], json!({"example.com/disk": "ssd", "rack": "b"}));
    Ok(())
}

#[test]
#[ignore = "needs binutils"]
fn the_agent_needs_no_library_of_its_host() -> Result<()> {
    require(&["readelf:binutils"])?;
    let needs = |program| -> Result<Vec<String>> {
        let headers = Command::new("readelf")
            .args(["--wide", "--segments", "--dynamic", "--version-info"])
            .arg(program)
            .succeed()?;
        let is_a_need =
            |line: &&str| ["INTERP", "NEEDED", "GLIBC_"].iter().any(|it| line.contains(it));
        Ok(headers.lines().filter(is_a_need).map(str::to_owned).collect())
    };
    assert_eq!(needs(built_program("noderoll-agent")?)?, [""; 0]);
    assert!(!needs("/bin/sh".into())?.is_empty());
    Ok(())
}
