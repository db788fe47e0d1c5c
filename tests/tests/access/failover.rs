//! From SQLite to PostgreSQL, and from one coordinator to another. `rollouts/failover.rs` does it under a rollout.

use std::net::TcpListener;

use anyhow::Result;
use nix::sys::signal::Signal;
use noderoll_tests::{Installation, Postgres, Run};

use crate::wait_connected;

#[test]
#[ignore = "needs PostgreSQL"]
fn a_standby_that_cannot_use_the_database_says_so_and_one_with_a_certificate_leads() -> Result<()> {
    let database = Postgres::start()?;
    let serve = |url: &str| {
        Installation::in_directory(tempfile::tempdir()?, "127.0.0.1:0", &["--database", url])
    };
    let (url, with_certificate) = (database.url(), database.certificate_url());
    let by_address = |url: &str| url.replace("localhost", "127.0.0.1");
    for (url, cure) in [
        (url.split("&sslrootcert").next().unwrap(), "as `sslrootcert=FILE`"),
        (&by_address(&url), "`sslmode=verify-ca`"),
        (with_certificate.split("&sslcert").next().unwrap(), "client certificate"),
    ] {
        let mut standby = serve(url)?;
        standby.serve.wait_for(cure)?;
        assert_eq!(standby.serve.wait()?, 2);
    }

    database.stop()?;
    let standby = serve(&by_address(&with_certificate).replace("verify-full", "verify-ca"))?;
    standby.serve.wait_for("ERROR cannot use the database")?;
    database.resume()?;
    standby.serve.wait_for("listening on")
}

#[test]
#[ignore = "needs PostgreSQL"]
fn agents_and_the_cli_follow_the_lead_through_a_restore_a_stop_and_an_outage_of_the_database()
-> Result<()> {
    let (database, mut old) = (Postgres::start()?, Installation::start(&[])?);
    let [one, other] = [(); 2]
        .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
        .map(|it| it.local_addr().unwrap().to_string());
    old.enroll("host", &old.token("")?)?.exited(0)?;
    let agent = old.run_agent("host")?;
    wait_connected(&old, 1)?;
    old.expect(0, &format!("redirect-agents {one},{other}"))?;
    agent.wait_for("it disconnected on purpose")?;
    old.expect(0, "backup saved")?;
    old.expect(3, "backup saved")?;
    old.expect(3, "restore saved --data-dir .")?.mentions("another coordinator is serving")?;
    let url = database.url();
    old.expect(3, &format!("restore saved --data-dir . --database {url}"))?
        .mentions("another coordinator is serving")?;
    old.serve.kill()?;
    old.expect(3, "restore saved --data-dir .")?.mentions("--replace")?;
    std::fs::write(old.path("noderoll.db"), "damaged")?;
    old.expect(0, "restore saved --data-dir . --replace")?.mentions("kept the old SQLite store")?;
    old.expect(3, &format!("serve --data-dir . --database {url}"))?
        .mentions("the database is empty")?;
    old.expect(0, &format!("restore saved --data-dir . --database {url}"))?;

    old.expect(3, "serve --data-dir . --listen 127.0.0.1:0")?.mentions("the database is empty")?;

    let serve = |own: &str, peer: &str| {
        Installation::in_directory(tempfile::tempdir()?, own, &["--database", &url, "--peer", peer])
    };
    let mut first = serve(&one, &other)?;
    first.serve.wait_for("listening on")?;
    let second = serve(&other, &one)?;
    second.serve.wait_for("standing by: another coordinator leads")?;
    wait_connected(&first, 1)?;
    old.command("admin", &format!("get hosts --coordinator {other},{one}"))?.succeed()?;

    first.serve.signal(Signal::SIGTERM)?;
    assert_eq!(first.serve.wait()?, 0);
    second.serve.wait_for("listening on")?;
    wait_connected(&first, 1)?;

    database.stop()?;
    second.serve.wait_for("starting again as a standby")?;
    database.resume()?;
    wait_connected(&first, 1)?;
    assert!(!second.serve.log()?.contains(Postgres::PASSWORD));
    Ok(())
}
