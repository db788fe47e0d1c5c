//! What the coordinator may ask. No answer changes anything.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use noderoll_proto::v1::{self, Nothing, answer::Answer, from_agent::Message, question::About};
use tokio::net::TcpStream;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};

use crate::distribution::{self, leave};
use crate::etcd::{self, Member};
use crate::link::Uplink;

const CHUNK: usize = 1 << 20;
const REACH_DEADLINE: Duration = Duration::from_secs(10);
/// A plan should not wait for a volume of millions of files.
const SIZING_DEADLINE: Duration = Duration::from_secs(10);

pub async fn answer(uplink: Uplink, v1::Question { id, about }: v1::Question) -> Result<()> {
    let answer = match about {
        Some(about) => Some(
            look_into(&uplink, about)
                .await
                .unwrap_or_else(|cause| Answer::Error(format!("{cause:#}"))),
        ),
        None => None,
    };
    uplink.send(Message::Answer(v1::Answer { id, answer })).await
}

async fn look_into(uplink: &Uplink, about: About) -> Result<Answer> {
    match about {
        About::Facts(_) => uplink.send_facts().await?,
        About::Settings(request) => {
            return Ok(Answer::Settings(
                distribution::installed().await?.0.export(request.recipient()).await?,
            ));
        }
        About::Artifact(request) => return read_artifact(request).await.map(Answer::Chunk),
        About::Etcd(_) => {
            return match Member::on_this_host().await {
                Err(cause) if etcd::is_stopped(&cause) => Ok(Answer::EtcdStopped(v1::Nothing {})),
                member => member?.testify().await.map(Answer::Etcd),
            };
        }
        About::ServerToken(_) => {
            let token = distribution::installed().await?.0.server_token().await?;
            return Ok(Answer::ServerToken(v1::ServerToken { token }));
        }
        About::Memos(prefix) => {
            return Ok(Answer::Memos(v1::Memos { memos: crate::journal::memos(&prefix)? }));
        }
        About::Sizes(paths) => return Ok(Answer::Sizes(sizes(paths.paths).await)),
        About::Reach(address) => {
            let reached = timeout(REACH_DEADLINE, TcpStream::connect(&address))
                .await
                .unwrap_or_else(|elapsed| Err(elapsed.into()));
            reached.with_context(|| format!("it cannot reach {address}"))?;
        }
        About::CanUninstall(uninstall) => leave::check(&uninstall).await?,
        About::CanJoin(join) => distribution::of(join.distribution())?.check_join(&join).await?,
    }
    Ok(Answer::Yes(Nothing {}))
}

async fn read_artifact(v1::ReadArtifact { path, offset }: v1::ReadArtifact) -> Result<v1::Chunk> {
    ensure!(
        distribution::k3s::lends(Path::new(&path))?,
        "{path} is not a file that this host lends"
    );
    let mut data = vec![0; CHUNK];
    let length = File::open(&path)?.read_at(&mut data, offset)?;
    data.truncate(length);
    Ok(v1::Chunk { data })
}

async fn sizes(paths: Vec<String>) -> v1::Sizes {
    let (deadline, mut sizes) = (Instant::now() + SIZING_DEADLINE, v1::Sizes::default());
    for path in paths {
        let root = PathBuf::from(&path);
        if let Ok(Ok(Some(bytes))) = tokio::time::timeout_at(
            deadline,
            spawn_blocking(move || bytes_on_disk(&root, deadline)),
        )
        .await
        {
            sizes.bytes.insert(path, bytes);
        }
    }
    sizes
}

fn bytes_on_disk(root: &Path, deadline: Instant) -> Option<u64> {
    let root = fs::canonicalize(root).ok()?;
    let (device, mut pending, mut total) = (fs::metadata(&root).ok()?.dev(), vec![root], 0);
    while let Some(path) = pending.pop() {
        (Instant::now() < deadline).then_some(())?;
        let Some(entry) = fs::symlink_metadata(&path).ok().filter(|entry| entry.dev() == device)
        else {
            continue;
        };
        total += entry.blocks() * 512;
        if entry.is_dir() {
            pending.extend(crate::system::entries(&path).ok()?);
        }
    }
    Some(total)
}
