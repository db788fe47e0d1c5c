//! Past a limit there is a clear refusal, and no client holds up another.

use std::net::TcpStream;

use anyhow::Result;
use noderoll_proto::v1::agents_client::AgentsClient;
use noderoll_proto::v1::operator_client::OperatorClient;
use noderoll_proto::{LARGEST_MESSAGE, v1};
use noderoll_tests::Installation;

use crate::channel;

#[test]
fn an_address_that_keeps_failing_to_enrol_must_wait() -> Result<()> {
    let ours = Installation::start(&[])?;
    let token = ours.token("")?;
    let wrong = format!("{}{}", &token[..token.len() - 64], "0".repeat(64));
    // The count starts afresh each minute, which may be in the middle of these.
    let is_told_to_wait = |_: &u32| {
        ours.enroll("host", &wrong)
            .unwrap()
            .exited(3)
            .unwrap()
            .stderr
            .contains("try again in a minute")
    };
    assert!((1..=61).find(is_told_to_wait).is_some_and(|attempt| attempt > 30));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn too_much_is_refused_and_silent_clients_hold_up_no_one() -> Result<()> {
    let ours = Installation::start(&[])?;
    ours.enroll("host", &ours.token("")?)?.exited(0)?;
    let _without_a_handshake: Vec<_> =
        (0..100).map(|_| TcpStream::connect(ours.address().unwrap())).collect::<Result<_, _>>()?;
    let mut agent = AgentsClient::new(channel(&ours, &ours.holder("host/identity.json")?)?);
    let without_a_hello =
        tokio::spawn(async move { agent.attach(tokio_stream::pending()).await.map(drop) });

    let mut client = OperatorClient::new(channel(&ours, &ours.holder("admin.yaml")?)?);
    for (size, cause) in [(LARGEST_MESSAGE, "too large"), (3 << 20, "larger than 2 MiB")] {
        let refusal = client
            .apply(v1::ApplyRequest { text: "#".repeat(size), ..Default::default() })
            .await
            .unwrap_err();
        assert!(refusal.message().contains(cause), "{refusal}");
    }
    assert!(!without_a_hello.is_finished());
    assert!(without_a_hello.await?.unwrap_err().message().contains("starts with Hello"));
    Ok(())
}
