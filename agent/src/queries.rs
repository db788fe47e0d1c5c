//! Answers to the coordinator's queries. A query changes nothing, needs no lease and is not journaled.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use noderoll_proto::v1::export_settings::Recipient;
use noderoll_proto::v1::{self, Nothing, answer::Answer, question::About};
use tokio::net::TcpStream;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};

use crate::cleanup::mounts;
use crate::distribution::k3s::artifacts;
use crate::distribution::{self, leave};
use crate::host::files::entries;
use crate::{built_in, etcd, health, journal};

pub const YES: Answer = Answer::Yes(Nothing {});

const CHUNK: usize = 1 << 20;
const REACH_DEADLINE: Duration = Duration::from_secs(10);
/// A plan should not wait for a volume of millions of files.
const SIZING_DEADLINE: Duration = Duration::from_secs(10);

pub async fn answer(about: About) -> Result<Answer> {
    Ok(match about {
        // The session sends the facts, in a message of their own.
        About::Facts(_) => YES,
        About::Settings(request) => Answer::Settings(settings(request.recipient()).await?),
        About::Artifact(request) => Answer::Chunk(read_artifact(request)?),
        About::Etcd(_) => match distribution::etcd_member().await {
            Err(cause) if etcd::is_stopped(&cause) => Answer::EtcdStopped(Nothing {}),
            member => Answer::Etcd(member?.report().await?),
        },
        About::ServerToken(_) => {
            let token = distribution::installed().await?.0.server_token().await?;
            Answer::ServerToken(v1::ServerToken { token })
        }
        About::Memos(prefix) => {
            Answer::Memos(v1::Checkpoints { memos: journal::checkpoints(&prefix)? })
        }
        About::Preview(step) => Answer::Preview(built_in::preview(&step).await?),
        About::Program(_) => {
            // This link leads to the running program, even if its file has been replaced.
            let own = spawn_blocking(|| artifacts::describe(Path::new("/proc/self/exe")));
            Answer::ProgramSha256(own.await??.sha256)
        }
        About::Health(request) => Answer::Health(health::report(request).await),
        About::Sizes(paths) => Answer::Sizes(sizes(paths.paths).await),
        About::Reach(address) => {
            let reached = timeout(REACH_DEADLINE, TcpStream::connect(&address)).await;
            let reached = reached.unwrap_or_else(|elapsed| Err(elapsed.into()));
            reached.map(|_| YES).with_context(|| format!("it cannot reach {address}"))?
        }
        About::CanUninstall(uninstall) => leave::check(&uninstall).await.map(|()| YES)?,
        About::CanJoin(join) => {
            distribution::of(join.distribution())?.check_join(&join).await.map(|()| YES)?
        }
    })
}

async fn settings(recipient: Recipient) -> Result<v1::Settings> {
    let mut settings = distribution::installed().await?.0.export(recipient).await?;
    if recipient == Recipient::SameHost {
        settings.mounts = mounts::of_data()?.iter().map(|it| it.display().to_string()).collect();
    }
    Ok(settings)
}

fn read_artifact(v1::ReadArtifact { path, offset }: v1::ReadArtifact) -> Result<v1::Chunk> {
    ensure!(
        distribution::k3s::is_exported(Path::new(&path))?,
        "{path} is not a file that this host shares"
    );
    let mut data = vec![0; CHUNK];
    let length = File::open(&path)?.read_at(&mut data, offset)?;
    data.truncate(length);
    Ok(v1::Chunk { data })
}

async fn sizes(paths: Vec<String>) -> v1::Sizes {
    let deadline = Instant::now() + SIZING_DEADLINE;
    let mut sizes = v1::Sizes::default();
    for path in paths {
        let root = PathBuf::from(&path);
        let sizing = spawn_blocking(move || bytes_on_disk(&root, deadline));
        if let Ok(Ok(Some(bytes))) = timeout_at(deadline, sizing).await {
            sizes.bytes.insert(path, bytes);
        }
    }
    sizes
}

fn bytes_on_disk(root: &Path, deadline: Instant) -> Option<u64> {
    let root = fs::canonicalize(root).ok()?;
    let device = fs::metadata(&root).ok()?.dev();
    let mut pending = vec![root];
    let mut total = 0;
    while let Some(path) = pending.pop() {
        if Instant::now() >= deadline {
            return None;
        }
        if let Ok(entry) = fs::symlink_metadata(&path)
            && entry.dev() == device
        {
            total += entry.blocks() * 512;
            if entry.is_dir() {
                pending.extend(entries(&path).ok()?);
            }
        }
    }
    Some(total)
}
