//! The pods of one `install`, and their removal.
//!
//! Each pod belongs to a Job that has a deadline and is deleted when it ends. So the cluster removes the pods by itself
//! if the command is killed.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use noderoll_engine::NodeName;
use noderoll_engine::drain::INSTALL_LABEL;
use noderoll_proto::{Exit, random, sha256};
use serde_json::{Value, from_value, json};
use tokio::time::{Instant, sleep};

use super::shell::HostShell;
use crate::kubernetes::{Concise, ignore_superseded, root_message};

/// Policies usually exempt this namespace, and it needs neither making nor deleting.
const SYSTEM: &str = "kube-system";
const NODE_LABEL: &str = "noderoll/install-node";
/// Names the process that made an object, as [`this_machine`] and a process id.
const OWNER_ANNOTATION: &str = "noderoll/installer";
const LIFETIME: SignedDuration = SignedDuration::from_mins(15);
/// No run is this long, so a namespace of this age was left behind, whoever made it.
const ABANDONED_AFTER: SignedDuration = SignedDuration::from_hours(24);
/// This allows for pulling the image.
const START_DEADLINE: Duration = Duration::from_secs(3 * 60);
const REMOVAL_DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(250);

pub struct Pods {
    client: Client,
    streams: Client,
    /// The value of [`INSTALL_LABEL`] on all that this run makes.
    run: String,
    namespace: String,
    image: String,
}

impl Pods {
    /// Chooses the namespace, by trying a pod for `node` in a dry run. It changes nothing.
    pub async fn plan(
        client: Client,
        streams: Client,
        image: &str,
        node: &NodeName,
    ) -> Result<Self> {
        let run = hex::encode(random::<4>()?);
        let mut pods = Self { client, streams, run, namespace: SYSTEM.into(), image: image.into() };
        let mut trial: Pod = from_value(pods.template(node))?;
        trial.metadata.name = Some(pods.job_name(node));
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        match pods.pods().create(&dry_run, &trial).await {
            Ok(_) => {}
            Err(kube::Error::Api(status)) if status.message.contains("violates PodSecurity") => {
                pods.namespace = format!("noderoll-install-{}", pods.run);
            }
            Err(cause) => {
                return Err(Exit::Refused.because(format!(
                    "cannot start a privileged pod in {SYSTEM}: {}; use a cluster admin's kubeconfig, \
                     and have your policies allow pods with the label {INSTALL_LABEL}",
                    root_message(&cause)
                )));
            }
        }
        Ok(pods)
    }

    pub fn place(&self) -> &'static str {
        if self.namespace == SYSTEM {
            SYSTEM
        } else {
            "a temporary namespace, since kube-system forbids it"
        }
    }

    pub async fn prepare(&self) -> Result<()> {
        if self.namespace == SYSTEM {
            return Ok(());
        }
        let mut namespace =
            Namespace { metadata: self.metadata(&self.namespace), ..Default::default() };
        for mode in ["enforce", "audit", "warn"] {
            let label = format!("pod-security.kubernetes.io/{mode}");
            namespace.labels_mut().insert(label, "privileged".into());
        }
        let made = Api::all(self.client.clone()).create(&PostParams::default(), &namespace).await;
        made.concise()
            .map(drop)
            .with_context(|| format!("cannot make the namespace {}", self.namespace))
    }

    /// Starts a pod on `node`, and waits until it runs.
    pub(super) async fn start(&self, node: &NodeName) -> Result<HostShell> {
        let name = self.job_name(node);
        let job = from_value(json!({
            "metadata": self.metadata(&name),
            "spec": {
                "backoffLimit": 0,
                "activeDeadlineSeconds": LIFETIME.as_secs(),
                "ttlSecondsAfterFinished": 0,
                "template": self.template(node),
            },
        }))?;
        self.jobs()
            .create(&PostParams::default(), &job)
            .await
            .concise()
            .context("cannot make its Job")?;
        let own = ListParams::default().labels(&format!("{NODE_LABEL}={name}"));
        let deadline = Instant::now() + START_DEADLINE;
        loop {
            sleep(POLL).await;
            let state = match self.pods().list(&own).await.concise()?.items.pop() {
                Some(pod) => match self.waiting_reason(&pod)? {
                    Some(reason) => reason,
                    None => {
                        let pods = Api::namespaced(self.streams.clone(), &self.namespace);
                        return Ok(HostShell::new(pods, pod.name_any()));
                    }
                },
                None if self.jobs().get_opt(&name).await.concise()?.is_none() => {
                    bail!("its pod ended at once; {}", self.advice(&name));
                }
                None => "its Job has made no pod".into(),
            };
            if Instant::now() > deadline {
                bail!(
                    "its pod did not start in {START_DEADLINE:?}: {state}; {}",
                    self.advice(&name)
                );
            }
        }
    }

    fn advice(&self, job: &str) -> String {
        format!(
            "check that {} has `sh`, and see `kubectl -n {} get events | grep {job}`",
            self.image, self.namespace
        )
    }

    /// Returns `None` if the pod runs, and fails if it never will.
    fn waiting_reason(&self, pod: &Pod) -> Result<Option<String>> {
        let status = pod.status.clone().unwrap_or_default();
        let container = status.container_statuses.unwrap_or_default().pop();
        let state = container.and_then(|it| it.state).unwrap_or_default();
        let image = &self.image;
        if let Some(ended) = state.terminated {
            let cause = ended.message.or(ended.reason).unwrap_or_default();
            bail!("its pod ended at once ({cause}); check that {image} has `sh`");
        }
        if status.phase.as_deref() == Some("Failed") {
            bail!("its kubelet refused the pod: {}", status.message.unwrap_or_default());
        }
        if state.running.is_some() {
            return Ok(None);
        }
        let waiting = state.waiting.unwrap_or_default();
        let reason =
            waiting.reason.unwrap_or_else(|| "its kubelet has not accepted the pod".into());
        let message = waiting.message.unwrap_or_default();
        match reason.as_str() {
            "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" => bail!(
                "it cannot pull {image}; pass --image with any image that it has or can pull, and that has a shell ({message})"
            ),
            "CreateContainerError" | "RunContainerError" | "CreateContainerConfigError" => {
                bail!("its pod cannot start ({message}); check that {image} has `sh`")
            }
            _ => Ok(Some(reason)),
        }
    }

    /// Ends a node's pod as soon as it has served. [`Self::remove`] reports whatever this leaves.
    pub(super) async fn stop(&self, node: &NodeName) {
        let _ = self.jobs().delete(&self.job_name(node), &DeleteParams::background()).await;
    }

    /// Deletes all that this run has made, and waits until it is gone.
    pub async fn remove(&self) -> Result<()> {
        remove(&self.client, &self.namespace, &self.run).await
    }

    fn template(&self, node: &NodeName) -> Value {
        let container = json!({
            "name": "install",
            "image": self.image,
            "imagePullPolicy": "IfNotPresent",
            // Nothing is ever sent to this input, so a bare shell can wait on it.
            "command": ["sh", "-c", "read -r nothing"],
            "stdin": true,
            "securityContext": {"privileged": true, "runAsUser": 0, "runAsGroup": 0},
        });
        json!({
            "metadata": {"labels": {INSTALL_LABEL: self.run, NODE_LABEL: self.job_name(node)}},
            "spec": {
                // No scheduler and no network plugin take part, so a cordon or a broken CNI is no obstacle.
                "nodeName": node,
                "hostNetwork": true,
                "hostPID": true,
                "tolerations": [{"operator": "Exists"}],
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 0,
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "containers": [container],
            },
        })
    }

    fn metadata(&self, name: &str) -> ObjectMeta {
        let owner = format!("{} {}", this_machine(), std::process::id());
        ObjectMeta {
            name: Some(name.into()),
            labels: Some([(INSTALL_LABEL.into(), self.run.clone())].into()),
            annotations: Some([(OWNER_ANNOTATION.into(), owner)].into()),
            ..ObjectMeta::default()
        }
    }

    /// A node's own name may be longer than a Job's can be.
    fn job_name(&self, node: &NodeName) -> String {
        format!("noderoll-install-{}-{:.10}", self.run, sha256(node.as_str().as_bytes()))
    }

    fn jobs(&self) -> Api<Job> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }
}

/// Removes what killed runs have left, and leaves the runs that are still going.
pub async fn sweep(client: &Client) -> Result<()> {
    let ours = ListParams::default().labels(INSTALL_LABEL);
    let jobs = Api::<Job>::namespaced(client.clone(), SYSTEM).list(&ours).await.concise()?;
    let namespaces = Api::<Namespace>::all(client.clone()).list(&ours).await.concise()?;
    let jobs = jobs.into_iter().map(|job| (SYSTEM.to_owned(), job.metadata));
    let namespaces = namespaces.into_iter().map(|it| (it.name_any(), it.metadata));
    for (namespace, metadata) in jobs.chain(namespaces) {
        let run = metadata.labels.as_ref().and_then(|labels| labels.get(INSTALL_LABEL));
        if let Some(run) = run.filter(|_| is_abandoned(&metadata)) {
            remove(client, &namespace, run).await?;
        }
    }
    Ok(())
}

fn is_abandoned(object: &ObjectMeta) -> bool {
    let owner = object.annotations.as_ref().and_then(|all| all.get(OWNER_ANNOTATION));
    let Some((machine, process)) = owner.and_then(|it| it.rsplit_once(' ')) else { return false };
    let has_ended = machine == this_machine() && !Path::new("/proc").join(process).exists();
    let age = object.creation_timestamp.as_ref().map(|at| Timestamp::now().duration_since(at.0));
    object.deletion_timestamp.is_none() && (has_ended || age > Some(ABANDONED_AFTER))
}

/// Process ids mean the same only within one boot and one namespace.
fn this_machine() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    format!("{}/{}", boot.trim(), namespace.display())
}

async fn remove(client: &Client, namespace: &str, run: &str) -> Result<()> {
    let own = ListParams::default().labels(&format!("{INSTALL_LABEL}={run}"));
    let jobs = Api::<Job>::namespaced(client.clone(), namespace);
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    let namespaces = Api::<Namespace>::all(client.clone());
    let is_temporary = namespace == format!("noderoll-install-{run}");
    let removed = async {
        let (now, deadline) = (DeleteParams::background(), Instant::now() + REMOVAL_DEADLINE);
        jobs.delete_collection(&now, &own).await.concise()?;
        pods.delete_collection(&now, &own).await.concise()?;
        if is_temporary {
            ignore_superseded(namespaces.delete(namespace, &now).await).concise()?;
        }
        while !pods.list(&own).await.concise()?.items.is_empty()
            || is_temporary && namespaces.get_opt(namespace).await.concise()?.is_some()
        {
            if Instant::now() > deadline {
                bail!("the cluster has not finished deleting them");
            }
            sleep(POLL).await;
        }
        Ok(())
    };
    removed.await.with_context(|| {
        format!("cannot remove the installer's pods; see `kubectl get namespaces,jobs,pods -A -l {INSTALL_LABEL}`")
    })
}
