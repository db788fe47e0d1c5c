//! Runs of rke on copies of its files, which change neither those nor any host.
//!
//! Its defaults vary with its release, and its SSH client is its own, so only rke can answer for
//! either.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use noderoll_proto::files;
use serde_json::{Map, Value, json};

use super::entry::text;
use super::program::{Program, RunOutput};
use crate::process::Lifetime;

/// rke makes a key for each new host that needs one.
const READ_DEADLINE: Duration = Duration::from_secs(2 * 60);

/// rke calls all hosts at once, and would itself wait minutes for one that is off.
const SSH_DEADLINE: Duration = Duration::from_secs(60);

/// An error names at most this many unreachable hosts.
const NAMED: usize = 3;

/// These keys say how rke reaches a node or the bastion, in the state's spelling and in the file's.
const CONNECTION: [(&str, &str); 10] = [
    ("address", "address"),
    ("dockerSocket", "docker_socket"),
    ("hostnameOverride", "hostname_override"),
    ("ignoreProxyEnvVars", "ignore_proxy_env_vars"),
    ("port", "port"),
    ("sshCert", "ssh_cert"),
    ("sshCertPath", "ssh_cert_path"),
    ("sshKey", "ssh_key"),
    ("sshKeyPath", "ssh_key_path"),
    ("user", "user"),
];

pub struct DryRun<'a> {
    pub program: Program<'a>,
    /// Both `rke up` and `rke util` take these options.
    pub options: Vec<&'static str>,
    /// This directory is emptied. The caller's lock on the state keeps other dry runs out of it.
    pub directory: PathBuf,
}

impl DryRun<'_> {
    /// Returns the `rkeConfig` that `rke up` would apply, given this file and the state at `state`.
    pub async fn read(&self, file: &str, state: &Path, extra_args: &[String]) -> Result<Value> {
        let copy = Scratch::with_file(&self.directory, file)?;
        let state_copy = copy.config().with_extension("rkestate");
        files::replace(&state_copy, &fs::read(state)?, 0o600)?;

        // rke looks for custom certificates beside the file, unless `extra_args` names another
        // place.
        let mut certificates = state.with_extension("").into_os_string();
        certificates.push("_certs");
        let mut command = self.program.command(Lifetime::Attached);
        command.args(["up", "--init", "--cert-dir"]).arg(certificates);
        command.args(&self.options).args(extra_args).arg("--config").arg(copy.config());
        let output = self.program.ask(command, READ_DEADLINE).await?;
        ensure!(output.succeeded, "{}", output.last_message());

        let mut written: Value = serde_json::from_slice(&fs::read(&state_copy)?)?;
        let wanted = written.pointer_mut("/desiredState/rkeConfig").map(Value::take);
        wanted.context("`rke up --init` wrote no state")
    }

    /// Fails unless rke can use Docker on each node of `wanted` whose address `is_needed`.
    ///
    /// With no kubeconfig at hand, `rke util get-state-file` connects to every host as `rke up`
    /// does. It is shown only workers, so it then gives up without having run anything.
    pub async fn reach(
        &self,
        wanted: &Value,
        system_images: &Value,
        is_needed: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let listed = wanted["nodes"].as_array().into_iter().flatten();
        let needed: Vec<_> = listed.filter(|node| is_needed(&address(node))).collect();
        let file = workers_only(wanted, &needed, system_images);
        let copy = Scratch::with_file(&self.directory, &file.to_string())?;
        let mut command = self.program.command(Lifetime::Attached);
        command.args(["--debug", "util", "get-state-file"]);
        command.args(&self.options).arg("--config").arg(copy.config());
        let output = self.program.ask(command, SSH_DEADLINE).await?;
        require_reached(&output, &Vec::from_iter(needed.into_iter().map(address)))
    }
}

fn address(node: &Value) -> String {
    text(&node["address"]).unwrap_or_default()
}

/// Returns a `cluster.yml` that says only how to connect, and which versions of Docker will do.
fn workers_only(wanted: &Value, nodes: &[&Value], system_images: &Value) -> Value {
    let connection = |host: &Value| -> Map<_, _> {
        let given = CONNECTION.iter().filter(|(key, _)| !host[key].is_null());
        given.map(|(key, in_file)| ((*in_file).to_owned(), host[key].clone())).collect()
    };
    let workers = nodes.iter().map(|node| {
        let mut worker = connection(node);
        worker.insert("role".into(), json!(["worker"]));
        worker
    });
    json!({
        "nodes": Vec::from_iter(workers),
        "bastion_host": connection(&wanted["bastionHost"]),
        "kubernetes_version": wanted["kubernetesVersion"],
        "enable_cri_dockerd": wanted["enableCriDockerd"],
        "system_images": system_images,
    })
}

/// The run always fails in the end, so only what rke says of each host counts.
fn require_reached(output: &RunOutput, addresses: &[String]) -> Result<()> {
    let messages: Vec<_> = output.messages().collect();
    let after = |start: &str| messages.iter().find_map(|message| message.strip_prefix(start));
    if let Some(rest) = after("Unsupported Docker version") {
        bail!(
            "rke finds an unsupported Docker version{rest}; \
             change that Docker, or set `ignore_docker_version: true`"
        );
    }
    let mut failures = Vec::new();
    for address in addresses {
        if after(&format!("Docker Info found for host [{address}]")).is_none() {
            let cause = after(&format!("Failed to set up SSH tunneling for host [{address}]: "));
            let cause = cause.map_or_else(|| output.last_message(), str::to_owned);
            failures.push(format!("{address} ({cause})"));
        }
    }
    ensure!(
        failures.is_empty(),
        "rke cannot reach Docker over SSH on {}; \
         check the host, and the user and key that cluster.yml gives it",
        super::some_of(&failures, NAMED)
    );
    Ok(())
}

/// A private directory. It is removed on drop, because the copies in it hold keys.
struct Scratch<'a>(&'a Path);

impl<'a> Scratch<'a> {
    fn with_file(directory: &'a Path, file: &str) -> Result<Self> {
        // A coordinator that was killed may have left one.
        drop(Self(directory));
        let scratch = Self(directory);
        (DirBuilder::new().recursive(true).mode(0o700).create(directory))
            .and_then(|()| files::replace(&scratch.config(), file.as_bytes(), 0o600))
            .with_context(|| format!("cannot write in {}", directory.display()))?;
        Ok(scratch)
    }

    fn config(&self) -> PathBuf {
        self.0.join("cluster.yml")
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        // The next dry run tries again.
        let _ = fs::remove_dir_all(self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REACHED: &str = r#"time="2026-01-05T10:00:00Z" level=debug msg="Docker Info found for host [10.0.0.11]: types.Info{ID:\"X\"}""#;

    fn judge(lines: &[&str], timed_out: bool, addresses: &[&str]) -> Result<(), String> {
        let output = RunOutput { succeeded: false, timed_out, text: lines.join("\n") };
        let addresses: Vec<_> = addresses.iter().map(|address| address.to_string()).collect();
        require_reached(&output, &addresses).map_err(|refusal| refusal.to_string())
    }

    #[test]
    fn a_host_counts_only_if_its_docker_answered() {
        let refused =
            r#"level=warning msg="Failed to set up SSH tunneling for host [10.0.0.1]: no \"key\"""#;
        assert_eq!(judge(&[REACHED, "level=fatal msg=end"], false, &["10.0.0.11"]), Ok(()));
        for (last, timed_out, said) in [
            (refused, false, r#"on 10.0.0.1 (no "key");"#),
            ("", true, "on 10.0.0.1 (it did not end in time);"),
            (r#"level=fatal msg="bad file""#, false, "on 10.0.0.1 (bad file);"),
        ] {
            let refusal = judge(&[REACHED, last], timed_out, &["10.0.0.11", "10.0.0.1"]);
            assert!(refusal.as_ref().unwrap_err().contains(said), "{refusal:?}");
        }
    }

    #[test]
    fn a_docker_that_answers_may_still_be_unsupported() {
        let fatal =
            r#"level=fatal msg="Unsupported Docker version found [29.0.1] on host [10.0.0.11]""#;
        assert!(judge(&[REACHED, fatal], false, &["10.0.0.11"]).unwrap_err().contains("[29.0.1]"));
    }

    #[test]
    fn no_host_is_shown_with_a_role_for_which_rke_would_run_something() {
        let server = json!({"address": "a", "role": ["controlplane", "etcd"], "sshKeyPath": "k"});
        let wanted = json!({"bastionHost": {"address": "b", "user": "jump"}});
        let file = workers_only(&wanted, &[&server], &Value::Null);
        assert_eq!(
            file["nodes"],
            json!([{"address": "a", "role": ["worker"], "ssh_key_path": "k"}])
        );
        assert_eq!(file["bastion_host"], wanted["bastionHost"]);
    }
}
