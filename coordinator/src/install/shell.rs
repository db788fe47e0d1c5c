//! Runs a script on a host, through the installer's pod there.

use std::future::pending;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::AttachParams;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::kubernetes::Concise;

const ENTER: &str = include_str!("scripts/enter.sh");
/// This allows for sending the agent over a slow link.
const DEADLINE: Duration = Duration::from_secs(5 * 60);
const INPUT_BUFFER: usize = 64 << 10;
const MOST_OUTPUT: u64 = 1 << 20;

pub(super) struct HostShell {
    pods: Api<Pod>,
    pod: String,
}

impl HostShell {
    pub fn new(pods: Api<Pod>, pod: String) -> Self {
        Self { pods, pod }
    }

    /// Returns the standard output of a script that must succeed.
    ///
    /// The API server's audit log records the arguments, so a secret belongs in `input`. The script must know where
    /// its input ends, since Kubernetes before 1.30 cannot close that alone.
    pub async fn run(&self, script: &str, arguments: &[&str], input: &[u8]) -> Result<String> {
        let command = [&["sh", "-c", ENTER, "sh", script, "noderoll-install"], arguments].concat();
        let ran = timeout(DEADLINE, self.exec(command, input)).await;
        ran.ok().with_context(|| format!("the host did not answer in {DEADLINE:?}"))?
    }

    async fn exec(&self, command: Vec<&str>, input: &[u8]) -> Result<String> {
        let params = AttachParams::default()
            .container("install")
            .stdin(!input.is_empty())
            .max_stdin_buf_size(INPUT_BUFFER);
        let started = self.pods.exec(&self.pod, command, &params).await;
        let mut process = started.concise().context("cannot run a command in its pod")?;
        let (mut stdin, stdout, stderr) = (process.stdin(), process.stdout(), process.stderr());
        let status = process.take_status().context("the stream has no status")?;
        let feed = async {
            if let Some(stdin) = &mut stdin {
                // A script that stops reading says why in its output.
                let _ = stdin.write_all(input).await;
            }
            pending().await
        };
        let (stdout, stderr, status) = tokio::select! {
            ended = async { tokio::join!(read(stdout), read(stderr), status) } => ended,
            never = feed => never,
        };
        let Some(status) = status else {
            bail!("the connection to its pod was lost; install again");
        };
        match (status.status.as_deref(), stderr.trim().trim_start_matches("error: ")) {
            (Some("Success"), _) => Ok(stdout),
            (_, "") => bail!("{}; install again", status.message.unwrap_or_default()),
            (_, said) => bail!("{said}"),
        }
    }
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> String {
    let mut bytes = Vec::new();
    if let Some(stream) = stream {
        // The status says whether the output is whole.
        let _ = stream.take(MOST_OUTPUT).read_to_end(&mut bytes).await;
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
