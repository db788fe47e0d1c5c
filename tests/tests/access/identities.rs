//! Revocation, renewal, expiry and copies.

use std::fs;
use std::process::Command;

use anyhow::Result;
use noderoll_proto::v1::agents_client::AgentsClient;
use noderoll_proto::v1::from_agent::Message;
use noderoll_proto::v1::operator_client::OperatorClient;
use noderoll_proto::v1::{Facts, FetchArtifactRequest, FromAgent, Hello, LogsRequest};
use noderoll_tests::{Installation, PATIENCE, Run, wait_for, wait_until};

use crate::{channel, wait_connected};

#[tokio::test(flavor = "multi_thread")]
async fn a_revocation_ends_open_streams_and_is_in_the_audit_log() -> Result<()> {
    let ours = Installation::start(&[])?;
    ours.enroll("host", &ours.token("")?)?.exited(0)?;
    let (agent, id) = (
        ours.run_agent("host")?,
        ours.holder("host/identity.json")?["host"].as_str().unwrap().to_owned(),
    );
    wait_connected(&ours, 1)?;
    ours.expect(0, "user create ops --role viewer --out ops.yaml")?;
    ours.command("ops", &format!("hold {id}"))?
        .outcome()?
        .exited(3)?
        .mentions("only an operator may")?;
    let mut client = OperatorClient::new(channel(&ours, &ours.holder("ops.yaml")?)?);
    let mut stream =
        client.logs(LogsRequest { node: id.clone(), follow: true }).await?.into_inner();

    ours.expect(3, "user revoke admin")?.mentions("your own key")?;
    ours.expect(0, "user revoke ops")?;
    assert!(
        tokio::time::timeout(PATIENCE, stream.message())
            .await?
            .unwrap_err()
            .message()
            .contains("revoked")
    );
    ours.expect(0, &format!("delete host {id}"))?;
    agent.wait_for("was revoked")?;

    let audit = ours.expect(0, "get audit")?;
    [
        "created an enrolment token",
        "enrolled as host",
        "created the viewer ops",
        "revoked the viewer ops",
        "revoked the identity",
    ]
    .into_iter()
    .try_fold(audit, |audit, deed| audit.mentions(deed))
    .map(drop)
}

#[test]
fn certificates_renew_themselves_and_a_host_that_was_off_comes_back_with_a_token() -> Result<()> {
    let ours = Installation::start(&["--certificate-lifetime", "24s"])?;
    let token = ours.token("")?;
    ["off", "on"].iter().try_for_each(|host| ours.enroll(host, &token)?.exited(0).map(drop))?;
    ours.expect(0, "user create absent --out absent.yaml")?;
    let certificate =
        |file: &str| anyhow::Ok(ours.holder(file)?["certificate"].as_str().unwrap().to_owned());
    let (_on, first) = (ours.run_agent("on")?, certificate("on/identity.json")?);

    // The admin renews hers by using it.
    wait_until("the unused certificates to expire", PATIENCE, || {
        ours.expect(0, "get hosts")?;
        Ok(noderoll_proto::tls::has_expired(&certificate("absent.yaml")?))
    })?;
    assert!(
        noderoll_proto::tls::has_expired(&first)
            && !noderoll_proto::tls::has_expired(&certificate("on/identity.json")?)
    );
    ours.command("absent", "get hosts")?.outcome()?.exited(3)?.mentions("has expired")?;

    let (off, id) = (ours.run_agent("off")?, ours.holder("off/identity.json")?["host"].clone());
    off.wait_for("its certificate has expired")?;
    ours.enroll("off", &ours.token("")?)?.exited(0)?.mentions(id.as_str().unwrap())?;
    wait_connected(&ours, 2)
}

#[test]
fn a_copy_of_a_host_is_found_out_and_stays_out() -> Result<()> {
    let ours = Installation::start(&[])?;
    ours.enroll("host", &ours.token("")?)?.exited(0)?;
    Command::new("cp").arg("-r").args([ours.path("host"), ours.path("copy")]).succeed()?;
    let host = ours.run_agent("host")?;
    wait_connected(&ours, 1)?;

    let copy = ours.run_agent("copy")?;
    copy.wait_for("this machine is a copy of host")?;
    ours.expect(0, "get hosts")?.mentions("Copied")?;
    assert!(!host.log()?.contains("not connected"), "the host itself was disturbed");

    drop(host);
    wait_connected(&ours, 0)?;
    wait_for("the copy to say so", PATIENCE, || {
        ours.agent("copy", "status")?.outcome()?.mentions("run `noderoll-agent enroll`")
    })?;
    ours.agent("copy", "begin --change c")?.outcome()?.exited(3)?;
    assert!(!fs::exists(ours.path("copy/epoch.json"))?, "it was answered");
    ours.enroll("copy", &ours.token("")?)?.exited(0)?;
    wait_connected(&ours, 1)?;
    assert_ne!(
        ours.holder("copy/identity.json")?["host"],
        ours.holder("host/identity.json")?["host"]
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agents_key_speaks_only_for_its_own_host() -> Result<()> {
    let ours = Installation::start(&[])?;
    let token = ours.token("")?;
    ["one", "other"].iter().try_for_each(|host| ours.enroll(host, &token)?.exited(0).map(drop))?;
    let other = ours.run_agent("other")?;
    wait_connected(&ours, 1)?;
    let listed = |host: &str| {
        let id = ours.holder(format!("{host}/identity.json"))?["host"].clone();
        let all = ours.expect(0, "get hosts -o json")?.json()?;
        anyhow::Ok(all.as_array().unwrap().iter().find(|it| it["id"] == id).unwrap().clone())
    };
    let before = listed("other")?;

    // No message has a place for a host's id, so this one claims all else that the other host is known by.
    let [hostname, boot_id] =
        ["hostname", "bootId"].map(|key| before[key].as_str().unwrap().into());
    let facts = Some(Facts { hostname, boot_id, kernel: "false".into(), ..Facts::default() });
    let hello = FromAgent { message: Some(Message::Hello(Hello { facts, epoch: 0 })) };
    let mut client = AgentsClient::new(channel(&ours, &ours.holder("one/identity.json")?)?);
    client.attach(tokio_stream::once(hello)).await?;
    assert_eq!(listed("one")?["kernel"], "false");
    assert_eq!(listed("other")?, before);
    assert!(!other.log()?.contains("not connected"));

    let path = ours.path("admin.yaml").display().to_string();
    for (of_release, expected) in [(false, "was not offered"), (true, "no release was offered")] {
        let request = FetchArtifactRequest { path: path.clone(), of_release };
        assert!(client.fetch_artifact(request).await.unwrap_err().message().contains(expected));
    }
    Ok(())
}
