//! Enrolment tokens, and files that are stored whole or not at all.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use noderoll_proto::Token;
use noderoll_tests::Installation;

#[test]
fn a_token_is_counted_expires_and_pins_its_coordinator() -> Result<()> {
    let (ours, theirs) = (Installation::start(&[])?, Installation::start(&[])?);
    let (once, brief) = (ours.token("--uses 1")?, ours.token("--ttl 1s")?);
    ours.enroll("first", &once)?.exited(0)?;
    let identity = ours.holder("first/identity.json")?;
    ours.enroll("first", &once)?.exited(0)?.mentions("nothing changed")?;
    assert_eq!(ours.holder("first/identity.json")?, identity);

    ours.enroll("second", &once)?.exited(3)?.mentions("spent")?;
    std::thread::sleep(Duration::from_secs(1));
    ours.enroll("second", &brief)?.exited(3)?.mentions("expired")?;
    ours.enroll("second", &theirs.token("")?)?
        .exited(1)?
        .mentions("not the coordinator that made the token")?;
    ours.enroll("second", &once[..once.len() - 1])?.exited(2)?;
    assert_eq!(ours.expect(0, "get hosts -o json")?.json()?.as_array().map(Vec::len), Some(1));

    let secret = once.parse::<Token>()?.secret;
    let holds_it = |path: &Path| {
        fs::read(path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(&secret))
    };
    assert!(
        !fs::read_dir(ours.path(""))?.flatten().any(|file| holds_it(&file.path())),
        "tokens are stored hashed"
    );
    Ok(())
}

#[test]
fn a_file_with_one_bad_document_stores_nothing() -> Result<()> {
    let ours = Installation::start(&[])?;
    let cluster = "apiVersion: noderoll/v1\nkind: Cluster\nmetadata: {name: a}\nspec: {kubeconfig: /nowhere}\n---\n";
    let file = ours.path("plan.yaml");
    fs::write(&file, format!("{cluster}{}", noderoll_tests::rollout("r", &["maxUnavailible: 2"])))?;
    ours.expect(2, "apply --yes -f plan.yaml")?
        .mentions("plan.yaml:10:3: unknown key `maxUnavailible`; did you mean `maxUnavailable`?")?;
    fs::write(&file, cluster)?;
    ours.expect(3, "apply --yes -f plan.yaml")?.mentions("/nowhere")?;
    assert_eq!(ours.expect(0, "get clusters -o json")?.success()?, "[]");
    Ok(())
}
