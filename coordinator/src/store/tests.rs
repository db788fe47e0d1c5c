//! One suite, for both databases.

use std::io::Read;

use jiff::Timestamp;
use noderoll_engine::host::{Host, Mark};
use noderoll_engine::lifecycle::{self, Action, Change, NodeOperation, OutcomeKind, Status};
use noderoll_engine::registry::{Driver, PoolRegistry, Schedule};
use noderoll_engine::run::Run;
use noderoll_tests::Postgres;
use tempfile::TempDir;

use super::sql::sql;
use super::*;
use crate::pki::KeyFingerprint;
use crate::users::{Role, User};

struct Place {
    directory: TempDir,
    server: Option<Postgres>,
}

impl Place {
    fn new(server: Option<Postgres>) -> Self {
        Self { directory: TempDir::new().unwrap(), server }
    }

    async fn open(&self) -> Result<Store> {
        let url = self.server.as_ref().map(|server| Url::parse(&server.url())).transpose()?;
        Store::open(self.directory.path(), url.as_ref(), IfLeaderExists::Refuse).await
    }
}

/// Text that a careless query would trip over.
const AWKWARD: &str = "it's $1; -- ü \\ %";

fn run(name: &str) -> Run {
    let operations = ["h1", "h2"].map(|host| {
        NodeOperation::new(host.into(), Action::InPlace(Change::Steps), &"c".into(), &host.into())
    });
    Run::new(name.into(), 1, Default::default(), operations.into(), AWKWARD, Timestamp::UNIX_EPOCH)
}

fn log(run: &Run, data: &[u8]) -> Write {
    Write::Log {
        host: "h1".into(),
        step: run.meta.step_id(&run.operations[0]),
        title: AWKWARD.into(),
        data: data.into(),
    }
}

async fn fill(store: &Store) -> Result<()> {
    let token = |sha256: &str, uses_left, host| {
        Write::Token(StoredToken {
            sha256: sha256.into(),
            expires_at: Timestamp::MAX,
            uses_left,
            host,
        })
    };
    let driver = Driver { spec: Default::default(), active: true };
    let registry =
        PoolRegistry { drivers: [("vms".into(), driver)].into(), ..PoolRegistry::default() };
    let kept = run("kept");
    let gone = run("gone");
    let mut skipped =
        kept.operations[1].clone().with_status(Status { attempt: 7, ..Status::default() });
    let skip = lifecycle::Event::Abandoned(OutcomeKind::Skipped, AWKWARD.into());
    skipped.apply(skip, Timestamp::UNIX_EPOCH)?;
    let entry = Event {
        actor: "ops".into(),
        rollout: "kept".into(),
        node: "a\0b".into(),
        message: AWKWARD.into(),
    };
    let mut writes = vec![
        Write::Setting(Setting::Authority, "CA".into()),
        Write::Setting(Setting::Redirect, "a:1,b:2".into()),
        token("open", None, None),
        token("once", Some(1), Some("h1".into())),
        token("once", Some(0), Some("h1".into())),
        Write::User(
            KeyFingerprint("k".into()),
            User { name: "ops".into(), role: Role::Viewer, created_at: Timestamp::UNIX_EPOCH },
        ),
        Write::Cluster("default".into(), Box::default()),
        Write::Rollout(Box::new(gone.clone())),
        Write::Rollout(Box::new(kept.clone())),
        Write::Operation(kept.meta.id(), 1, Box::new(skipped)),
        log(&gone, b"forgotten"),
        log(&kept, &[0; 3000]),
        log(&kept, b"\xff\n"),
        Write::DeleteRollout(gone.meta.id()),
        Write::Event(Event::default()),
        Write::Audit(entry),
        Write::LocalStep("step".into(), "here".into()),
        Write::SavedSettings("h1".into(), vec![0, 255]),
    ];
    for host in ["h1", "h2"] {
        writes.push(Write::Host(
            Box::new(Host { id: host.into(), ..Host::default() }),
            KeyFingerprint(host.into()),
        ));
        writes.extend([Write::Mark(host.into(), Mark::Held), Write::Mark(host.into(), Mark::Held)]);
    }
    writes.push(Write::DeleteHost("h2".into()));
    writes.extend(Write::between(&PoolRegistry::default(), &registry)?);
    store.commit(&writes).await
}

async fn require_filled(store: &Store) -> Result<()> {
    let contents = store.load().await?;
    let kept = run("kept");
    assert_eq!(
        [
            contents.hosts.len(),
            contents.marks.len(),
            contents.users.len(),
            contents.clusters.len(),
            contents.registry.drivers.len()
        ],
        [1; 5]
    );
    assert_eq!((contents.redirect, contents.runs.len()), (vec!["a:1".to_owned(), "b:2".into()], 1));
    assert_eq!((&contents.runs[0].meta, contents.runs[0].operations[1].attempt), (&kept.meta, 7));
    let deeds = store.audit_of_run(&kept.meta, None).await?;
    assert_eq!([&deeds[0].node, &deeds[0].message], ["a\u{fffd}b", AWKWARD]);
    assert_eq!(store.events(1).await?.len(), 1);
    assert_eq!(store.logs("h1".into(), 0).await?.len(), 2);
    assert_eq!(store.log_length(kept.meta.step_id(&kept.operations[0])).await?, 3002);
    let ends: Vec<_> =
        store.log_ends(&kept.meta.id()).await?.into_iter().map(|(_, entry)| entry.data).collect();
    assert_eq!(ends, [vec![0; 2048], b"\xff\n".into()]);
    assert_eq!(store.saved_settings("h1".into()).await?, Some(vec![0, 255]));
    assert_eq!(store.directory_of(&"step".into()).await?.as_deref(), Some("here"));
    Ok(())
}

async fn all_that_is_written_is_read_by_the_next_leader(place: Place) -> Result<()> {
    let first = place.open().await?;
    fill(&first).await?;
    let epoch = first.epoch;
    first.resign(0).await?;
    drop(first);
    let store = place.open().await?;
    let open = store.token("open".into()).await?.unwrap();
    let once = store.token("once".into()).await?.unwrap();
    assert_eq!(
        [(open.uses_left, open.host), (once.uses_left, once.host)],
        [(None, None), (Some(0), Some("h1".into()))]
    );
    assert!(store.epoch > epoch);
    require_filled(&store).await
}

async fn a_commit_is_whole_or_nothing(place: Place) -> Result<()> {
    let store = place.open().await?;
    let host = |id: &str| {
        Write::Host(
            Box::new(Host { id: id.into(), ..Host::default() }),
            KeyFingerprint("same".into()),
        )
    };
    assert!(store.commit(&[host("h1"), host("h2")]).await.is_err());
    assert!(store.load().await?.hosts.is_empty());
    store.commit(&[host("h1")]).await
}

async fn one_leads_at_a_time_and_a_deposed_one_writes_nothing(place: Place) -> Result<()> {
    let first = place.open().await?;
    let second = tokio::select! { second = place.open() => second, () = first.keep_leading() => panic!("it lost its lease") };
    assert_eq!(Exit::of(&second.err().unwrap()), Exit::Refused);

    // The first leader has frozen, and lost its lock.
    first.shared._lock.iter().try_for_each(File::unlock)?;
    let second = place.open().await?;
    assert!(first.commit(&[Write::Setting(Setting::Redirect, "late".into())]).await.is_err());
    assert!(second.epoch > first.epoch && second.load().await?.redirect.is_empty());
    assert!(futures::poll!(std::pin::pin!(first.while_leading(async {}))).is_pending());
    Ok(())
}

async fn a_newer_format_is_refused_untouched(place: Place) -> Result<()> {
    let store = place.open().await?;
    store.write(vec![sql!("INSERT INTO migrations VALUES (999)")]).await?;
    store.resign(0).await?;
    store.shared._lock.iter().try_for_each(File::unlock)?;
    let leader = || store.shared.reader.transact(vec![sql!("SELECT * FROM leader")]);
    let before = leader().await?;
    assert!(
        format!("{:#}", place.open().await.err().unwrap())
            .contains("a newer noderoll wrote it (format 999)")
    );
    assert_eq!(leader().await?, before);
    Ok(())
}

async fn a_backup_restores_with_its_files_and_doubts_its_rollouts(place: Place) -> Result<()> {
    let store = place.open().await?;
    let data = place.directory.path();
    let mut bytes = Vec::new();
    fill(&store).await?;
    let schedule = Schedule {
        spec: Default::default(),
        author: Default::default(),
        paused: true,
        handled_until: Timestamp::UNIX_EPOCH,
        resumed_after: 3,
        missed: None,
    };
    store.commit(&[Write::schedule(&"monthly".into(), &schedule)?]).await?;
    let taken_at = Timestamp::now();
    crate::json_file::write(&data.join("machines/m1/state/id"), &7)?;
    Backup::take(&store, data).await?.read_to_end(&mut bytes)?;
    store.commit(&[Write::Rollout(Box::new(run("later")))]).await?;
    store.shared._lock.iter().try_for_each(File::unlock)?;
    std::fs::remove_dir_all(data.join("machines"))?;

    std::fs::write(data.join("backup"), &bytes[..bytes.len() / 2])?;
    assert_eq!(
        Exit::of(&Backup::open(&data.join("backup"), data).await.err().unwrap()),
        Exit::BadInput
    );
    std::fs::write(data.join("backup"), &bytes)?;
    Backup::open(&data.join("backup"), data)
        .await?
        .restore(&store, data, Write::Event(Event::default()))
        .await?;

    let restored = place.open().await?;
    let kept = restored.load().await?.registry.schedules["monthly"].clone();
    assert!(kept.handled_until >= taken_at, "a start from before the restore would be made again");
    assert_eq!(Schedule { handled_until: Timestamp::UNIX_EPOCH, ..kept }, schedule);
    let doubted: Vec<_> =
        restored.load().await?.runs[0].operations.iter().map(|op| op.needs_resync).collect();
    assert_eq!(
        (doubted, crate::json_file::read(&data.join("machines/m1/state/id"))?),
        (vec![true, false], Some(7))
    );
    assert!(
        restored.token("open".into()).await?.is_none()
            && std::fs::read(data.join("backup"))? == bytes
    );
    require_filled(&restored).await
}

macro_rules! on_both {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn on_sqlite() -> anyhow::Result<()> {
                super::$test(super::Place::new(None)).await
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn on_postgres() -> anyhow::Result<()> {
                super::$test(super::Place::new(Some(super::Postgres::start()?))).await
            }
        }
    )*};
}

on_both!(
    all_that_is_written_is_read_by_the_next_leader,
    a_commit_is_whole_or_nothing,
    one_leads_at_a_time_and_a_deposed_one_writes_nothing,
    a_newer_format_is_refused_untouched,
    a_backup_restores_with_its_files_and_doubts_its_rollouts,
);

#[tokio::test]
async fn a_backup_leaves_out_no_table() -> Result<()> {
    let place = Place::new(None);
    let query = sql!("SELECT name FROM sqlite_schema WHERE type = 'table'");
    let mut tables: Vec<String> = place.open().await?.rows(query, |row| row.text(0)).await?;
    tables.retain(|table| !schema::TABLES.contains(&table.as_str()));
    assert_eq!(tables, ["migrations", "leader", "logs"]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_is_trusted_only_by_its_certificate_and_no_error_shows_the_password() -> Result<()>
{
    let server = Postgres::start()?;
    let directory = TempDir::new()?;
    Store::open(directory.path(), Some(&Url::parse(&server.socket_url())?), IfLeaderExists::Refuse)
        .await?;
    let url = server.url();
    for (url, cause) in [
        (url.split("&sslrootcert").next().unwrap().to_owned(), "certificate"),
        (url.replace("localhost", "127.0.0.1"), "certificate"),
        (url.replace("verify-full", "prefer"), "`sslmode` is"),
        (url.replace("noderoll:", "noderoll:x"), "password authentication failed"),
        (url.replace("postgres://", ""), "write it as"),
    ] {
        let opened = async {
            Store::open(directory.path(), Some(&Url::parse(&url)?), IfLeaderExists::Refuse).await
        };
        let said = format!("{:#}", opened.await.err().unwrap());
        assert!(said.contains(cause) && !said.contains(Postgres::PASSWORD), "{said}");
    }
    Ok(())
}
