//! Enrolment tokens, and files that are stored whole or not at all.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use noderoll_proto::Token;
use noderoll_tests::Installation;
use serde_json::Value;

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
fn a_token_is_listed_without_its_secret_and_revoked_by_id_or_as_it_is() -> Result<()> {
    let ours = Installation::start(&[])?;
    let (short, long) = (ours.token("--uses 3")?, ours.token("--ttl 2h")?);
    ours.enroll("first", &short)?.exited(0)?;
    let listed = ours.expect(0, "get tokens -o json")?.json()?;
    assert_eq!((&listed[0]["usesLeft"], &listed[1]["usesLeft"]), (&2.into(), &Value::Null));
    let id = listed[0]["id"].as_str().unwrap();
    assert!(!short.contains(id));
    ours.expect(0, "get tokens")?.mentions(id)?;

    ours.expect(2, &format!("token revoke {}", &id[..4]))?;
    ours.expect(0, &format!("token revoke {id}"))?;
    ours.enroll("second", &short)?.exited(3)?.mentions("was revoked")?;
    ours.enroll("second", &long)?.exited(0)?;
    ours.expect(0, &format!("token revoke {long}"))?;
    ours.enroll("third", &long)?.exited(3)?;
    assert_eq!(ours.expect(0, "get tokens -o json")?.success()?, "[]");
    let audit = ours.expect(0, "get audit")?.mentions(&format!("with the token {id}"))?;
    let audit = audit.mentions(&format!("revoked the enrolment token {id}"))?;
    assert!(!audit.stdout.contains(&long.parse::<Token>()?.secret));
    Ok(())
}

#[test]
fn a_token_for_one_host_enrols_no_second() -> Result<()> {
    let ours = Installation::start(&[])?;
    ours.enroll("old", &ours.token("")?)?.exited(0)?;
    let id = ours.holder("old/identity.json")?["host"].as_str().unwrap().to_owned();
    let token = ours.token(&format!("--host {id}"))?;
    ours.expect(0, "get tokens")?.mentions(&id)?;
    ours.enroll("new", &token)?.exited(0)?.mentions(&id)?;
    ours.enroll("second", &token)?.exited(3)?.mentions("spent").map(drop)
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
