//! A kubeadm cluster of lab hosts, and kubectl on it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{Host, Lab, Outcome, PATIENCE, Run, Workload, in_parallel, wait_for};

/// The Deployment, budget and Service `web`: three HTTP servers, of which one may be down.
pub const WEB: &str = include_str!("../lab/manifests/web.yaml");
pub const WEB_PORT: u16 = 30080;

/// kubeadm cannot read the configuration of every kernel that the lab runs on.
const SKIP_KERNEL_CHECK: &str = "--ignore-preflight-errors=SystemVerification";

/// On a loaded machine, probes would restart parts of the control plane that are only slow. These take them away.
const PATCHES: &str = "/etc/kubeadm-patches";

#[derive(Clone)]
pub struct Cluster {
    lab: Lab,
    name: String,
    server: Host,
    kubeconfig: PathBuf,
    endpoint: String,
}

/// How a cluster differs from the usual one.
#[derive(Default)]
pub struct Layout<'a> {
    /// `ADDRESS:PORT` of a load balancer, for a cluster that is to have more servers.
    pub balancer: Option<String>,
    /// One that the hosts have installed in place of the lab's own.
    pub version: Option<&'a str>,
    /// kubeadm's `etcd` setting.
    pub etcd: Option<Value>,
}

impl Cluster {
    /// The bootstrap token by which [`Cluster::join`] joins hosts.
    pub const TOKEN: &str = "abcdef.0123456789abcdef";

    /// Forms the cluster `default`, whose pods are in 10.244.0.0/16, and waits until its nodes are Ready.
    pub fn form(lab: &Lab, server: &Host, workers: &[Host]) -> Result<Self> {
        Self::form_named(lab, "default", 244, server, workers)
    }

    /// Forms a cluster in which the host at 10.77.0.N gives its pods 10.`pod_network`.N.0/24.
    pub fn form_named(
        lab: &Lab,
        name: &str,
        pod_network: u8,
        server: &Host,
        workers: &[Host],
    ) -> Result<Self> {
        let cluster = Self::init(lab, name, server, Layout::default())?;
        cluster.start_pod_network(pod_network)?;
        in_parallel(workers, |worker| cluster.join(worker))?;
        cluster.wait_ready(server.name())?;
        Ok(cluster)
    }

    /// Forms the cluster `default` with its first server alone.
    pub fn found(lab: &Lab, server: &Host, layout: Layout<'_>) -> Result<Self> {
        let cluster = Self::init(lab, "default", server, layout)?;
        cluster.start_pod_network(244).map(|()| cluster)
    }

    pub(crate) fn start_pod_network(&self, pod_network: u8) -> Result<()> {
        self.lab.sh(&format!(r#"for n in {{2..254}}; do echo "route replace 10.{pod_network}.$n.0/24 via 10.77.0.$n"; done | ip -batch -"#))?;
        self.apply(
            &include_str!("../lab/manifests/cni.yaml")
                .replace("@POD_NETWORK@", &pod_network.to_string()),
        )
    }

    fn at(lab: &Lab, name: &str, server: &Host) -> Self {
        let (kubeconfig, endpoint) =
            (lab.dir().join(format!("{name}.kubeconfig")), format!("{}:6443", server.address()));
        Self {
            lab: lab.clone(),
            name: name.to_owned(),
            server: server.clone(),
            kubeconfig,
            endpoint,
        }
    }

    /// A cluster that something else formed. The kubeconfig at `path` on its server names the loopback address.
    pub(crate) fn adopt(lab: &Lab, name: &str, server: &Host, path: &str) -> Result<Self> {
        let kubeconfig = server.read(path)?.replace("127.0.0.1", &server.address().to_string());
        lab.write(&format!("{name}.kubeconfig"), kubeconfig)?;
        let cluster = Self::at(lab, name, server);
        cluster.grant().map(|()| cluster)
    }

    /// The coordinator gets the rights that the manual gives it, and no more.
    fn grant(&self) -> Result<()> {
        let script = || self.command(crate::repository("examples/rbac/kubeconfig")).succeed();
        Ok(std::fs::write(
            self.coordinators_kubeconfig(),
            wait_for("the coordinator's rights", PATIENCE, script)?,
        )?)
    }

    pub fn coordinators_kubeconfig(&self) -> PathBuf {
        self.kubeconfig.with_extension("for-noderoll")
    }

    fn init(lab: &Lab, name: &str, server: &Host, layout: Layout<'_>) -> Result<Self> {
        let mut cluster = Self::at(lab, name, server);
        // With one server, on a loaded machine, an election only gives the controllers a lease to lose.
        let elect = layout.balancer.is_some();
        cluster.endpoint = layout.balancer.unwrap_or(cluster.endpoint);
        let unified_cgroups = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
        let config = include_str!("../lab/manifests/kubeadm.yaml")
            .replace("@NAME@", name)
            .replace("@TOKEN@", Self::TOKEN)
            .replace("@VERSION@", layout.version.unwrap_or(lab.kubernetes_version()))
            .replace("@ENDPOINT@", &cluster.endpoint)
            .replace("@ELECT@", &elect.to_string())
            .replace(
                "@ETCD@",
                &layout.etcd.unwrap_or(json!({"local": {"imageTag": "3.5.16-0"}})).to_string(),
            )
            .replace("@CGROUP_DRIVER@", if unified_cgroups { "systemd" } else { "cgroupfs" });
        server.write("/root/kubeadm.yaml", config)?;
        server.sh("systemctl -q enable kubelet; kubeadm init --config /root/kubeadm.yaml")?;
        lab.write(&format!("{name}.kubeconfig"), server.read("/etc/kubernetes/admin.conf")?)?;
        // A join that starts before this signature exists sleeps five seconds before it looks again.
        cluster.wait(
            &["-n", "kube-public", "configmap", "cluster-info"],
            "to be signed",
            |info| {
                info["data"]
                    .as_object()
                    .is_some_and(|data| data.keys().any(|key| key.starts_with("jws-kubeconfig-")))
            },
        )?;
        cluster.grant().map(|()| cluster)
    }

    /// Joins a host as one more server, with the first one's authorities.
    pub fn join_server(&self, host: &Host) -> Result<()> {
        self.lab.sh(&format!(
            "on-host {} tar -C /etc/kubernetes -c pki/{{ca,front-proxy-ca,etcd/ca}}.{{crt,key}} pki/sa.{{key,pub}} |
               on-host {} tar -C /etc --one-top-level=kubernetes -x",
            self.server.name(),
            host.name()
        ))?;
        host.sh(&format!("{} --control-plane --patches {PATCHES}", self.join_command())).map(drop)
    }

    /// Joins a host as a worker with `kubeadm join`, and waits until it is Ready.
    pub fn join(&self, host: &Host) -> Result<()> {
        host.sh(&self.join_command())?;
        self.wait_ready(&host.sh("hostname")?)
    }

    pub fn join_command(&self) -> String {
        let (endpoint, token) = (self.endpoint(), Self::TOKEN);
        format!(
            "systemctl -q enable kubelet
             kubeadm join {endpoint} --token {token} --discovery-token-unsafe-skip-ca-verification {SKIP_KERNEL_CHECK}"
        )
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn server(&self) -> &Host {
        &self.server
    }

    /// The API server's `ADDRESS:PORT`.
    pub fn endpoint(&self) -> String {
        self.endpoint.clone()
    }

    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// The `Cluster` document that registers it with a coordinator, for hosts that join with kubeadm.
    pub fn registration(&self) -> String {
        self.registration_with(&format!(
            "join: {{extraArgs: [{SKIP_KERNEL_CHECK}, --patches={PATCHES}]}}"
        ))
    }

    /// `way` is one more line of its `spec`.
    pub fn registration_with(&self, way: &str) -> String {
        let kubeconfig = format!("kubeconfig: {}", self.coordinators_kubeconfig().display());
        crate::document("Cluster", &self.name, &[&kubeconfig, way])
    }

    /// A program on the lab's network, with `KUBECONFIG` set.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.lab.command(program);
        command.env("KUBECONFIG", &self.kubeconfig);
        command
    }

    /// Runs a shell script with `KUBECONFIG` set, whatever its exit status.
    pub fn run(&self, script: &str) -> Result<Outcome> {
        self.command("bash").args(["-euc", script]).outcome()
    }

    /// The output of a kubectl command that must succeed.
    pub fn kubectl(&self, args: &[&str]) -> Result<String> {
        self.command("kubectl").args(args).succeed()
    }

    pub fn apply(&self, manifest: &str) -> Result<()> {
        let mut kubectl = self.command("kubectl");
        kubectl
            .args(["apply", "-f", "-"])
            .outcome_with_input(manifest.as_bytes())?
            .exited(0)
            .map(drop)
    }

    /// Deletes a manifest's objects, and waits until the pods that they own are gone too.
    pub fn delete(&self, manifest: &str) -> Result<()> {
        let mut kubectl = self.command("kubectl");
        kubectl.args(["delete", "--ignore-not-found", "--cascade=foreground", "-f", "-"]);
        kubectl.outcome_with_input(manifest.as_bytes())?.exited(0).map(drop)
    }

    pub fn delete_all(&self, workloads: impl IntoIterator<Item = Workload>) -> Result<()> {
        in_parallel(workloads, |workload| workload.remove(self)).map(drop)
    }

    /// `kubectl get ARGS -o json`.
    pub fn get(&self, args: &[&str]) -> Result<Value> {
        self.command("kubectl")
            .arg("get")
            .args(args)
            .args(["-o", "json"])
            .outcome()?
            .exited(0)?
            .json()
    }

    /// The items of `kubectl get ARGS`.
    pub fn list(&self, args: &[&str]) -> Result<Vec<Value>> {
        serde_json::from_value(self.get(args)?["items"].take())
            .with_context(|| format!("{args:?} is not a list"))
    }

    pub fn node(&self, name: &str) -> Result<Value> {
        self.get(&["node", name])
    }

    pub fn is_cordoned(&self, node: &str) -> Result<bool> {
        Ok(self.node(node)?["spec"]["unschedulable"] == true)
    }

    /// Fails if any Node is cordoned, or bears a taint, label or annotation of noderoll's.
    pub fn require_no_traces(&self) -> Result<()> {
        wait_for("every trace of noderoll to leave the Nodes", Duration::from_secs(10), || {
            for mut node in self.list(&["nodes"])? {
                // k3s and RKE2 publish the arguments of their last start, and the first has the holding taint.
                if let Some(annotations) = node["metadata"]["annotations"].as_object_mut() {
                    annotations.retain(|key, _| !key.ends_with(".io/node-args"));
                }
                let (meta, spec) = (&node["metadata"], &node["spec"]);
                let marks = json!([meta["labels"], meta["annotations"], spec]).to_string();
                ensure!(
                    !marks.contains("noderoll") && spec["unschedulable"] != true,
                    "{}: {marks}",
                    meta["name"]
                );
            }
            Ok(())
        })
    }

    /// The node of each pod with the label `app=APP` that has not been told to stop.
    pub fn nodes_of(&self, app: &str) -> Result<Vec<String>> {
        let pods = self.list(&["pods", "-A", "-l", &format!("app={app}")])?;
        let live = pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        Ok(live
            .map(|pod| pod["spec"]["nodeName"].as_str().unwrap_or_default().to_owned())
            .collect())
    }

    pub fn uids_of(&self, app: &str) -> Result<Vec<Value>> {
        let pods = self.list(&["pods", "-A", "-l", &format!("app={app}")])?;
        Ok(pods.iter().map(|pod| pod["metadata"]["uid"].clone()).collect())
    }

    /// Waits until `kubectl get ARGS` gives something that satisfies `condition`, which `what` puts in words.
    pub fn wait(
        &self,
        args: &[&str],
        what: &str,
        condition: impl Fn(&Value) -> bool,
    ) -> Result<()> {
        wait_for(&format!("{} {what}", args.join(" ")), PATIENCE, || {
            let seen = self.get(args)?;
            ensure!(condition(&seen), "its status is {}", seen["status"]);
            Ok(())
        })
    }

    pub fn wait_ready(&self, node: &str) -> Result<()> {
        let timeout = format!("--timeout={}s", PATIENCE.as_secs());
        self.kubectl(&["wait", "--for=create", "node", node, &timeout])?;
        self.kubectl(&["wait", "--for=condition=Ready", "node", node, &timeout]).map(drop)
    }

    /// Waits until a workload of the default namespace, such as `deployment/web`, has all its pods ready.
    pub fn wait_available(&self, workload: &str) -> Result<()> {
        self.kubectl(&[
            "rollout",
            "status",
            workload,
            &format!("--timeout={}s", PATIENCE.as_secs()),
        ])
        .map(drop)
    }

    pub fn lab(&self) -> &Lab {
        &self.lab
    }
}
