//! A backup is a store in an SQLite file, with one more table for what drivers and distributions
//! keep on disk.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use noderoll_engine::restore::mark_restored;
use noderoll_proto::{Exit, files};
use tempfile::TempDir;

use super::schema::TABLES;
use super::sql::{Row, Statement, sql};
use super::{Contents, FILE, Setting, Store, Write};

/// A backup includes these parts of the data directory.
const KEPT: [&str; 2] = ["clusters", "machines"];

pub struct Backup {
    store: Store,
    scratch: TempDir,
}

impl Backup {
    /// Backs up a store that may be in use, and its data directory, into an unnamed file.
    pub async fn take(store: &Store, data: &Path) -> Result<File> {
        let scratch = scratch_in(data)?;
        let copy = Store::in_directory(scratch.path()).await?;
        store.copy_into(&copy).await?;
        copy.write(vec![sql!(
            "CREATE TABLE files (path TEXT PRIMARY KEY, mode BIGINT NOT NULL, data BYTEA NOT NULL)"
        )])
        .await?;
        let mut unread: Vec<_> = KEPT.iter().map(|name| data.join(name)).collect();
        while let Some(path) = unread.pop() {
            let kept = keep(&path, data, &mut unread)
                .with_context(|| format!("cannot read {}", path.display()))?;
            copy.write(kept.into_iter().collect()).await?;
        }
        copy.resign(store.epoch).await?;
        drop(copy);
        ensure!(
            !scratch.path().join(format!("{FILE}-wal")).exists(),
            "the backup was not written whole; is the disk full?"
        );
        Ok(File::open(scratch.path().join(FILE))?)
    }

    /// Works on a copy under `data`, so the file stays as it is.
    pub async fn open(file: &Path, data: &Path) -> Result<Self> {
        let scratch = scratch_in(data)?;
        let opened = async {
            std::io::copy(&mut File::open(file)?, &mut File::create(scratch.path().join(FILE))?)?;
            let store = Store::in_directory(scratch.path()).await?;
            ensure!(store.setting(Setting::Authority).await?.is_some(), "it holds no CA");
            store.first(sql!("SELECT COUNT(*) FROM files"), |row| row.number(0)).await?;
            let Contents { mut runs, registry, .. } = store.load().await?;
            // The lost coordinator may have made these starts, and their runs may have halted.
            for (name, mut schedule) in registry.schedules {
                schedule.forgo_starts_until(Timestamp::now());
                store.commit(&[Write::schedule(&name, &schedule)?]).await?;
            }
            runs.iter_mut().try_for_each(|run| mark_restored(run, Timestamp::now()))?;
            store.commit(&runs.into_iter().map(Write::run).collect::<Vec<_>>()).await?;
            // A token may have been spent since the backup was taken.
            store.write(vec![sql!("DELETE FROM tokens")]).await?;
            Ok(store)
        };
        let store = opened.await.map_err(|cause| match Exit::of(&cause) {
            Exit::Failed => Exit::BadInput.because(format!(
                "{} is not a whole file of `noderoll backup`: {}",
                file.display(),
                cause.root_cause()
            )),
            _ => cause.context(format!("cannot use {}", file.display())),
        })?;
        Ok(Self { store, scratch })
    }

    /// Replaces all that `target` holds, and resigns its lease. A file that `data` already has is
    /// newer, and stays.
    pub async fn restore(self, target: &Store, data: &Path, note: Write) -> Result<()> {
        let listed: Vec<String> =
            self.store.rows(sql!("SELECT path FROM files"), |row| row.text(0)).await?;
        for name in listed {
            let is_plain =
                Path::new(&name).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(is_plain, "the backup names a file outside the data directory");
            let path = data.join(&name);
            let query = sql!("SELECT mode, data FROM files WHERE path = $1", name);
            let read = |row: &Row| Ok((u32::try_from(row.number(0)?)?, row.bytes(1)?));
            if let Some((mode, content)) = self.store.first(query, read).await?
                && !path.exists()
            {
                fs::create_dir_all(path.parent().unwrap_or(data))?;
                files::replace(&path, &content, mode & 0o777)?;
            }
        }
        self.store.commit(&[note]).await?;
        self.store.copy_into(target).await?;
        target.resign(self.store.epoch).await?;
        drop(self.store);
        Ok(self.scratch.close()?)
    }
}

/// The directory is private, since the copy in it has the CA's key.
fn scratch_in(data: &Path) -> Result<TempDir> {
    Ok(tempfile::Builder::new()
        .prefix("scratch.")
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in(data)?)
}

/// Returns the statement that saves a file. A directory's entries go into `unread`.
fn keep(path: &Path, data: &Path, unread: &mut Vec<PathBuf>) -> Result<Option<Statement>> {
    // A driver may have removed it a moment ago.
    let Ok(found) = fs::symlink_metadata(path) else { return Ok(None) };
    if found.is_dir() || path.parent() == Some(data) {
        for entry in fs::read_dir(path)? {
            unread.push(entry?.path());
        }
    } else if found.is_file() {
        let name = path.strip_prefix(data)?.to_str().context("its name is not UTF-8")?;
        let mode = i64::from(found.permissions().mode());
        let data = match fs::read(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            read => read?,
        };
        return Ok(Some(sql!("INSERT INTO files VALUES ($1, $2, $3)", name, mode, data)));
    }
    Ok(None)
}

impl Store {
    /// Copies all tables but the logs as of one moment, and then the logs a page at a time.
    async fn copy_into(&self, target: &Self) -> Result<()> {
        let contents = self
            .shared
            .reader
            .transact(TABLES.map(|table| sql!(format!("SELECT * FROM {table}"))).into())
            .await?;
        let emptied =
            TABLES.iter().chain(&["logs"]).map(|table| sql!(format!("DELETE FROM {table}")));
        let filled = TABLES
            .iter()
            .zip(contents)
            .flat_map(|(table, rows)| rows.into_iter().map(|row| insert(table, row)));
        target.write(emptied.chain(filled).collect()).await?;
        let mut after = 0;
        loop {
            let query =
                sql!("SELECT * FROM logs WHERE sequence > $1 ORDER BY sequence LIMIT 500", after);
            let page: Vec<_> =
                self.shared.reader.transact(vec![query]).await?.into_iter().flatten().collect();
            let Some(last) = page.last() else { return Ok(()) };
            after = last.number(0)?;
            target.write(page.into_iter().map(|row| insert("logs", row)).collect()).await?;
        }
    }
}

fn insert(table: &str, Row(values): Row) -> Statement {
    let places: Vec<_> = (1..=values.len()).map(|place| format!("${place}")).collect();
    Statement { values, ..sql!(format!("INSERT INTO {table} VALUES ({})", places.join(", "))) }
}
