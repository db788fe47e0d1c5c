//! Rotating the CA, under hosts, users and tokens that know only the old one.

use std::fs;

use anyhow::{Result, ensure};
use noderoll_proto::v1::Nothing;
use noderoll_proto::v1::operator_client::OperatorClient;
use noderoll_tests::{Installation, PATIENCE, Run, wait_for};

use crate::{channel, wait_connected};

fn wait_behind(ours: &Installation, count: usize) -> Result<()> {
    wait_for("the hosts to move", PATIENCE, || {
        let hosts = ours.expect(0, "get hosts")?.stdout;
        ensure!(hosts.matches("OldCA").count() == count, hosts);
        Ok(())
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn everyone_follows_the_rotations_and_then_the_old_ca_opens_nothing() -> Result<()> {
    let mut ours = Installation::start(&[])?;
    let token = ours.token("")?;
    ["on", "off"].iter().try_for_each(|host| ours.enroll(host, &token)?.exited(0).map(drop))?;
    ours.expect(0, "user create ops --out ops.yaml")?;
    ours.expect(0, "backup before.backup")?;
    let (on, first) = (ours.run_agent("on")?, ours.holder("ops.yaml")?);
    wait_connected(&ours, 1)?;

    // The host that is off misses as many rotations as there can be.
    (0..4).try_for_each(|_| ours.expect(0, "ca rotate").map(drop))?;
    ours.expect(3, "ca rotate")?.mentions("noderoll ca retire")?;
    wait_behind(&ours, 1)?;
    assert!(!on.log()?.contains("not connected"), "a rotation ends no stream");
    let id = ours.holder("off/identity.json")?["host"].clone();
    ours.expect(3, "ca retire")?.mentions(id.as_str().unwrap())?;

    ours.restart()?;
    ours.serve.wait_for("listening on")?;
    ours.enroll("off", &ours.token("")?)?.exited(0)?.mentions("nothing changed")?;
    ours.enroll("on", &token)?.exited(0)?.mentions("nothing changed")?;
    ours.enroll("late", &token)?.exited(0)?;
    let _others = [ours.run_agent("off")?, ours.run_agent("late")?];
    ours.command("ops", "get hosts")?.outcome()?.exited(0)?;
    // The last release's CLI saves a renewed certificate, and keeps the CA that it had.
    let mut half_moved = ours.holder("ops.yaml")?;
    half_moved["authority"] = first["authority"].clone();
    fs::write(ours.path("half.yaml"), half_moved.to_string())?;
    ours.command("half", "get hosts")?.outcome()?.exited(0)?;
    wait_behind(&ours, 0)?;
    ours.expect(0, "ca retire")?;

    let newest = ours.holder("admin.yaml")?["authority"].clone();
    assert_ne!(newest, first["authority"]);
    let identities = ["on", "off", "late"].map(|host| format!("{host}/identity.json"));
    for file in identities.into_iter().chain(["ops.yaml".into(), "half.yaml".into()]) {
        assert_eq!(ours.holder(&file)?["authority"], newest, "{file}");
    }
    assert!(OperatorClient::new(channel(&ours, &first)?).list_hosts(Nothing {}).await.is_err());
    ours.enroll("later", &token)?.exited(1)?;
    ours.restart()?;
    ours.serve.wait_for("listening on")?;
    wait_connected(&ours, 3)?;
    ours.command("ops", "get hosts")?.outcome()?.exited(0)?;

    // A coordinator that has only the old CA's key is no longer believed.
    let directory = tempfile::tempdir()?;
    ours.expect(0, &format!("restore before.backup --data-dir {}", directory.path().display()))?;
    let old = Installation::in_directory(directory, "127.0.0.1:0", &[])?;
    old.serve.wait_for("listening on")?;
    let line = format!("get hosts --coordinator {}", old.address()?);
    ours.command("ops", &line)?.outcome()?.exited(1)?;
    fs::write(ours.path("ops.yaml"), first.to_string())?;
    ours.command("ops", &line)?.outcome()?.exited(0).map(drop)
}

#[test]
fn an_enrolled_host_still_refuses_another_installations_token() -> Result<()> {
    let (ours, theirs) = (Installation::start(&[])?, Installation::start(&[])?);
    ours.enroll("host", &ours.token("")?)?.exited(0)?;
    for address in [ours.address()?, theirs.address()?] {
        let mut enroll = ours.agent("host", &format!("enroll --coordinator {address}"))?;
        let outcome = enroll.env("NODEROLL_TOKEN", theirs.token("")?).outcome()?;
        outcome.exited(3)?.mentions("belongs to another coordinator")?;
    }
    Ok(())
}
