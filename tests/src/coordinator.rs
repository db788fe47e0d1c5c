//! `noderoll serve` on the lab's network, its agents, and the CLI pointed at it.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use serde_json::Value;

use crate::{Cluster, GATEWAY, Host, Lab, Outcome, PATIENCE, Process, Run, in_parallel, wait_for};

/// Under the lab's directory, where `lab-report` looks for it too.
const DATA_DIR: &str = "coordinator";
const PORT: u16 = 7443;

/// On the lab's loopback.
pub const METRICS: &str = "127.0.0.1:9443";
pub const WEBHOOK_PORT: u16 = 9444;

pub struct Coordinator {
    lab: Lab,
    kubeconfig: PathBuf,
    process: Mutex<Process>,
}

impl Coordinator {
    /// Starts the coordinator, with `cluster` registered as `default`.
    pub fn start(cluster: &Cluster) -> Result<Self> {
        let (lab, kubeconfig) = (cluster.lab().clone(), cluster.coordinators_kubeconfig());
        let process = Mutex::new(serve(&lab, &kubeconfig)?);
        let coordinator = Self { lab, kubeconfig, process };
        coordinator.wait_serving()?;
        coordinator.register(cluster)?;
        Ok(coordinator)
    }

    /// Where agents reach it.
    pub fn address() -> String {
        format!("{GATEWAY}:{PORT}")
    }

    pub fn register(&self, cluster: &Cluster) -> Result<()> {
        self.begin(&cluster.registration())
    }

    /// Installs a hook for `runOn: Coordinator`.
    pub fn install_hook(&self, name: &str, script: &str) -> Result<()> {
        let path = self.lab.write(&format!("hooks/{name}"), script)?;
        Ok(std::fs::set_permissions(path, PermissionsExt::from_mode(0o755))?)
    }

    /// `kill -9`.
    pub fn kill(&self) -> Result<()> {
        self.process.lock().kill()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.process.lock().signal(signal)
    }

    /// `noderoll serve` for the same cluster, with a port and a data directory of its own.
    pub fn another(&self, data_dir: &str, port: u16) -> Command {
        serving(&self.lab, &self.kubeconfig, data_dir, port)
    }

    /// Starts it again on the same data, after a `kill -9` if it still runs.
    pub fn restart(&self) -> Result<()> {
        self.kill()?;
        *self.process.lock() = serve(&self.lab, &self.kubeconfig)?;
        self.wait_serving()
    }

    fn wait_serving(&self) -> Result<()> {
        // The inner error ends the wait at once.
        wait_for("the coordinator to answer", PATIENCE, || {
            let answer = self.get("hosts").map(drop);
            if self.process.lock().is_running()? {
                answer.map(Ok)
            } else {
                Ok(answer.context("the coordinator ended"))
            }
        })?
    }

    /// Its log from now on.
    pub fn tail(&self) -> Result<File> {
        let mut log = File::open(self.lab.dir().join("logs/coordinator.log"))?;
        log.seek(SeekFrom::End(0))?;
        Ok(log)
    }

    pub fn log(&self) -> Result<String> {
        self.process.lock().log()
    }

    /// `noderoll`, as the administrator.
    pub fn command(&self) -> Command {
        let mut command = self.lab.command("noderoll");
        command.env("NODEROLL_CONFIG", self.lab.dir().join(DATA_DIR).join("admin.yaml"));
        command
    }

    /// `noderoll install --yes`, with the admin's kubeconfig. The lab's busybox is its image, unless it is given another.
    pub fn install(&self, cluster: &Cluster) -> Command {
        let mut command = self.command();
        command.args(["install", "--yes"]).env("KUBECONFIG", cluster.kubeconfig());
        command.env("NODEROLL_IMAGE", "lab.test/busybox:1");
        command
    }

    /// Runs `noderoll ARGS`, whatever its exit status.
    pub fn noderoll(&self, args: &[&str]) -> Result<Outcome> {
        self.command().args(args).outcome()
    }

    /// Runs `noderoll ARGS -f FILE` on a file that holds `text`.
    pub fn with_file(&self, args: &[&str], text: &str) -> Result<Outcome> {
        let file =
            tempfile::Builder::new().prefix("plan-").suffix(".yaml").tempfile_in(self.lab.dir())?;
        std::fs::write(&file, text)?;
        self.command().args(args).arg("-f").arg(file.path()).outcome()
    }

    /// `noderoll apply --yes --wait`: returns when the rollout ends or waits for a person.
    pub fn apply(&self, text: &str) -> Result<Outcome> {
        self.with_file(&["apply", "--yes", "--wait"], text)
    }

    /// `noderoll apply --yes`, which must succeed. The rollout goes on in the background.
    pub fn begin(&self, text: &str) -> Result<()> {
        self.with_file(&["apply", "--yes"], text)?.exited(0).map(drop)
    }

    /// `noderoll get KIND -o json`.
    pub fn get(&self, kind: &str) -> Result<Vec<Value>> {
        let listed = self.noderoll(&["get", kind, "-o", "json"])?.exited(0)?.json()?;
        serde_json::from_value(listed)
            .with_context(|| format!("`get {kind}` did not give an array"))
    }

    /// Runs `noderoll` on a line of plain words, and fails unless it exits with `code`.
    pub fn expect(&self, code: i32, line: &str) -> Result<Outcome> {
        self.noderoll(&line.split(' ').collect::<Vec<_>>())?.exited(code)
    }

    /// The phase of each node of a rollout, in its order.
    pub fn phases(&self, rollout: &str) -> Result<Vec<String>> {
        let status = self.expect(0, &format!("status {rollout} -o json"))?.json()?;
        let nodes = status["nodes"].as_array().context("the status has no nodes")?;
        Ok(nodes.iter().map(|node| node["phase"].as_str().unwrap_or_default().to_owned()).collect())
    }

    /// Waits until `noderoll status` shows `text` on the line of `node`.
    pub fn wait_status(&self, rollout: &str, node: &str, text: &str) -> Result<()> {
        wait_for(&format!("{node} to show {text:?}"), PATIENCE, || {
            let status = self.expect(0, &format!("status {rollout}"))?.stdout;
            ensure!(
                status.lines().any(|line| line.starts_with(node) && line.contains(text)),
                "{status}"
            );
            Ok(())
        })
    }

    /// What `noderoll get hosts` says of the host with this hostname.
    pub fn host(&self, hostname: &str) -> Result<Value> {
        let hosts = self.get("hosts")?;
        let found = hosts.iter().find(|host| host["hostname"] == hostname).cloned();
        found.with_context(|| format!("no host is called {hostname} in {}", Value::from(hosts)))
    }

    /// Installs, enrols and starts the agent, and waits until it is connected.
    /// `options` go to `noderoll-agent enroll`, such as `--allow-scripts` or `--label=rack=a`.
    pub fn enrol(&self, host: &Host, options: &[&str]) -> Result<()> {
        self.enrol_with_token(host, &self.noderoll(&["token", "create"])?.success()?, options)
    }

    pub fn enrol_with_token(&self, host: &Host, token: &str, options: &[&str]) -> Result<()> {
        host.install_agent()?;
        host.write("/run/noderoll-token", token)?;
        let enroll =
            ["enroll", "--coordinator", &Self::address(), "--token-file", "/run/noderoll-token"];
        host.command("noderoll-agent").args(enroll).args(options).succeed()?;
        host.sh("rm /run/noderoll-token; systemctl -q enable --now noderoll-agent")?;
        self.wait_connected(&host.sh("hostname")?)
    }

    /// Enrols hosts that are in a cluster, all at once, and waits until each is bound to its Node.
    pub fn enrol_nodes<'a>(
        &self,
        hosts: impl IntoIterator<Item = &'a Host>,
        options: &[&str],
    ) -> Result<()> {
        in_parallel(hosts, |host| {
            self.enrol(host, options)?;
            let is_bound =
                |host: &Value| host["node"].as_str().is_some_and(|node| !node.is_empty());
            self.wait_host(&host.sh("hostname")?, "to be bound to its Node", is_bound)
        })
        .map(drop)
    }

    pub fn wait_connected(&self, hostname: &str) -> Result<()> {
        self.wait_host(hostname, "to connect", |host| host["connected"] == true)
    }

    /// Waits until [`Coordinator::host`] satisfies `condition`, which `what` puts in words.
    pub fn wait_host(
        &self,
        hostname: &str,
        what: &str,
        condition: impl Fn(&Value) -> bool,
    ) -> Result<()> {
        wait_for(&format!("the host {hostname} {what}"), PATIENCE, || {
            let host = self.host(hostname)?;
            ensure!(condition(&host), "it is listed as {host}");
            Ok(())
        })
    }
}

fn serving(lab: &Lab, kubeconfig: &Path, data_dir: &str, port: u16) -> Command {
    let mut command = lab.command("noderoll");
    command.args([
        "serve",
        "--listen",
        &format!("{GATEWAY}:{port}"),
        "--advertise",
        &GATEWAY.to_string(),
    ]);
    command.arg("--data-dir").arg(lab.dir().join(data_dir)).arg("--kubeconfig").arg(kubeconfig);
    command.args(["--hooks-dir", "hooks"]);
    command
}

fn serve(lab: &Lab, kubeconfig: &Path) -> Result<Process> {
    let mut command = serving(lab, kubeconfig, DATA_DIR, PORT);
    // Most tests leave it with a webhook that is down.
    let webhook = lab.write("webhook", format!("http://127.0.0.1:{WEBHOOK_PORT}/secret-path\n"))?;
    command.args(["--metrics-listen", METRICS, "--webhook-file"]).arg(webhook);
    lab.spawn("coordinator", &mut command)
}
