//! Runs a kubeconfig's exec plugin, which prints a token or a certificate.

use std::io::IsTerminal;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::kubeconfig::{Cluster, Exec};
use super::login::Login;
use crate::process::{self, Lifetime};
use crate::trust;

/// A person may have to log in with a browser. This is less than the wait for a first listing.
const DEADLINE: Duration = Duration::from_secs(110);
/// A cluster's extension of this name holds settings for the plugin.
const EXTENSION: &str = "client.authentication.k8s.io/exec";

/// Whether a plugin may ask the person at the terminal.
#[derive(Clone, Copy, PartialEq)]
pub enum Terminal {
    IfThereIsOne,
    /// A coordinator in the background would be stopped by reading from it.
    Never,
}

#[derive(Clone, PartialEq)]
pub(super) struct Plugin {
    exec: Exec,
    /// The plugin is told of this if it asks. A credential for one cluster is never kept for another.
    cluster: Value,
    terminal: Terminal,
}

impl Plugin {
    pub fn new(
        exec: Exec,
        cluster: &Cluster,
        authority: Option<&[u8]>,
        terminal: Terminal,
    ) -> Self {
        let extension = cluster.extensions.iter().flatten().find(|it| it["name"] == EXTENSION);
        let mut cluster = json!({
            "server": cluster.server,
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": authority.map(|pem| BASE64_STANDARD.encode(pem)),
            "proxy-url": cluster.proxy_url,
            "config": extension.map(|it| &it["extension"]),
        });
        if let Some(fields) = cluster.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        Self { exec, cluster, terminal }
    }

    pub async fn log_in(&self) -> Result<Login> {
        let program = self.exec.command.as_deref().context("`exec` has no `command`")?;
        let login = async { read(&self.run(program).await?) }.await;
        login.with_context(|| format!("the exec plugin {program} gave no credential"))
    }

    async fn run(&self, program: &str) -> Result<Vec<u8>> {
        let (exec, mode) = (&self.exec, self.exec.interactive_mode.as_deref());
        let is_interactive = self.terminal == Terminal::IfThereIsOne
            && mode != Some("Never")
            && std::io::stdin().is_terminal();
        ensure!(
            is_interactive || mode != Some("Always"),
            "it has `interactiveMode: Always`, and there is no terminal; use a ServiceAccount's token"
        );
        let mut request = json!({
            "apiVersion": exec.api_version,
            "kind": "ExecCredential",
            "spec": {"interactive": is_interactive},
        });
        if exec.provide_cluster_info == Some(true) {
            request["spec"]["cluster"] = self.cluster.clone();
        }
        let mut command = process::command(program, Lifetime::Attached);
        for variable in exec.env.iter().flatten() {
            command.env(&variable.name, variable.value.as_deref().unwrap_or_default());
        }
        command.args(exec.args.iter().flatten()).env("KUBERNETES_EXEC_INFO", request.to_string());
        if is_interactive {
            command.stdin(Stdio::inherit());
        }
        // Its standard error is ours, since that is where it tells a person how to log in.
        let child = command.stdout(Stdio::piped()).spawn().map_err(|cause| {
            let hint = exec.install_hint.as_deref().filter(|hint| !hint.is_empty());
            anyhow!("cannot start it: {cause}; {}", hint.unwrap_or("install it").trim())
        })?;
        let ended = timeout(DEADLINE, child.wait_with_output()).await.ok();
        let output = ended.with_context(|| {
            format!("it did not end within {DEADLINE:?}; log in with kubectl first")
        })??;
        ensure!(output.status.success(), "it ended with {}; see what it printed", output.status);
        Ok(output.stdout)
    }
}

/// No error quotes the output, which is a secret.
fn read(output: &[u8]) -> Result<Login> {
    let answer = serde_json::from_slice(output).or_else(|_| serde_saphyr::from_slice(output));
    let answer: Value = answer.unwrap_or_default();
    let field = |name: &str| answer["status"][name].as_str().filter(|text| !text.is_empty());
    let mut login = field("token").map(Login::with_token).transpose()?.unwrap_or_default();
    if let Some((certificate, key)) = field("clientCertificateData").zip(field("clientKeyData")) {
        login.identity = Some(trust::identity(certificate.as_bytes(), key.as_bytes())?);
    }
    ensure!(
        login.authorization.is_some() || login.identity.is_some(),
        "it printed no ExecCredential with a token, or with a certificate and its key"
    );
    let expiry = field("expirationTimestamp").map(str::parse).transpose();
    Ok(Login { expires_at: expiry.context("its `expirationTimestamp` is no time")?, ..login })
}
