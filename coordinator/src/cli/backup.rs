//! `backup` and `restore`.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use jiff::Timestamp;
use noderoll_engine::registry::Actor;
use noderoll_proto::terminal::say;
use noderoll_proto::{Exit, Exiting, files, v1};

use super::client::{Remote, answer};
use super::serve::Storage;
use crate::store::{self, Backup, IfLeaderExists, Setting, Store, audit};

pub async fn take(remote: &Remote, file: &Path) -> Result<Exit> {
    if file.try_exists()? {
        return Err(Exit::Refused.because(format!("{} exists; name another file", file.display())));
    }
    let path = std::path::absolute(file)?;
    let cannot_write = || format!("cannot write {}", file.display());
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))
        .with_context(cannot_write)?;
    let mut chunks = answer(remote.connect().await?.backup(v1::Nothing {}).await)?;
    while let Some(chunk) = chunks.message().await.map_err(Exiting::from)? {
        draft.write_all(&chunk.data).with_context(cannot_write)?;
    }
    draft.as_file().sync_all().with_context(cannot_write)?;
    draft.persist_noclobber(&path).with_context(cannot_write)?;
    say(format!(
        "wrote {}; it holds the CA's key, so keep it as you would root's password",
        file.display()
    ));
    Ok(Exit::Done)
}

#[derive(Args)]
pub struct Restore {
    /// A file that `noderoll backup` wrote
    file: PathBuf,
    #[command(flatten)]
    storage: Storage,
    /// Restore even if the database is not empty. Its contents are saved in the data directory
    #[arg(long)]
    replace: bool,
}

impl Restore {
    pub async fn run(self) -> Result<Exit> {
        let (data, database) = self.storage.prepare()?;
        let backup = Backup::open(&self.file, &data).await?;
        let time = Timestamp::now().as_millisecond();
        let set_aside = |name: String| {
            if Store::set_aside(&data, &name)? {
                say(format!("kept the old SQLite store as {}", data.join(name).display()));
            }
            anyhow::Ok(())
        };
        if self.replace && database.is_none() {
            set_aside(format!("before-restore-{time}.db"))?;
        }
        let local_lock = database.as_ref().map(|_| store::lock(&data)).transpose()?;
        let store = Store::open(&data, database.as_ref(), IfLeaderExists::Refuse).await?;
        if store.setting(Setting::Authority).await?.is_some() {
            if !self.replace {
                store.resign(0).await?;
                return Err(Exit::Refused
                    .because("the store is not empty; name another, or pass --replace"));
            }
            let path = data.join(format!("before-restore-{time}.backup"));
            let mut before = Vec::new();
            Backup::take(&store, &data).await?.read_to_end(&mut before)?;
            files::replace(&path, &before, 0o600)?;
            say(format!("kept what the database held in {}", path.display()));
        }
        let message = format!("restored from {}", self.file.display());
        backup.restore(&store, &data, audit(&Actor::default(), "", "", message)).await?;
        // Otherwise, a start without --database would lead from the old SQLite file, beside the
        // real leader.
        if local_lock.map(drop).is_some() {
            set_aside(format!("before-restore-{time}.db"))?;
        }
        say("restored; now start `noderoll serve`. \
             Unfinished rollouts continue once their agents have reported their progress");
        Ok(Exit::Done)
    }
}
