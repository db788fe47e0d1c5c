//! Workloads, their pods and their budgets: as much of Kubernetes' controllers, and of operators, as a drain meets.

use std::collections::BTreeMap;

use noderoll_engine::NodeName;
use noderoll_engine::drain::{EvictionRefusal, Request};
use noderoll_engine::kube::{
    Demand, DisruptionBudget, Kind, ObjectName, Owner, Pod, PodPhase, Workload,
};

use super::Scenario;
use super::apps::{App, NAMESPACE};

/// How long a kubelet takes to report its pods, once it has reported its Node after a boot.
const POD_STATUS_LAG: u64 = 5;

#[derive(Default)]
pub(super) struct Workloads {
    pub apps: BTreeMap<String, App>,
    /// Each budget's `minAvailable`, by the name of its app.
    budgets: BTreeMap<String, usize>,
    /// The boot that each Node last showed, and the second at which its pods will.
    boots: BTreeMap<NodeName, (String, u64)>,
    /// The second at which each pod that is slow to start will be ready.
    pub starting: BTreeMap<ObjectName, u64>,
}

impl Scenario {
    /// With a pod on each of `nodes`.
    pub(super) fn deploy(&mut self, kind: &str, name: &str, nodes: &[&str], traits: &str) {
        let app = App::new(kind, name, nodes, traits);
        for (owner, workload) in app.objects() {
            self.model.snapshot.workloads.insert(owner, workload);
        }
        self.workloads.apps.insert(name.into(), app);
        for node in nodes {
            let pod = self.app(name).new_pod();
            self.start_pod(pod, (*node).into());
        }
    }

    pub(super) fn app(&mut self, name: &str) -> &mut App {
        self.workloads.apps.get_mut(name).unwrap()
    }

    pub(super) fn set_budget(&mut self, name: &str, min_available: usize) {
        self.workloads.budgets.insert(name.into(), min_available);
        self.count_budgets();
    }

    pub(super) fn get_workloads(&mut self) {
        for app in self.workloads.apps.values().cloned().collect::<Vec<_>>() {
            let pods = self.model.snapshot.live_pods(&app.owner);
            let places: Vec<_> =
                pods.map(|pod| pod.node.as_ref().map_or("Pending", NodeName::as_str)).collect();
            let line =
                format!("{}: replicas {}; {}", app.owner.name, app.replicas, places.join(" "));
            self.say(line.trim_end());
        }
    }

    pub(super) fn run_controllers(&mut self) {
        self.run_kubelets();
        for (name, app) in self.workloads.apps.clone() {
            let snapshot = &mut self.model.snapshot;
            let mut pods: Vec<_> = snapshot.live_pods(&app.owner).cloned().collect();
            if app.owner.kind == Kind::DaemonSet {
                let is_bare =
                    |node: &&NodeName| pods.iter().all(|it| it.node.as_ref() != Some(node));
                let bare: Vec<_> = snapshot.nodes.keys().filter(is_bare).cloned().collect();
                for node in bare.into_iter().filter(|_| !app.is("refused")) {
                    let pod = self.app(&name).new_pod();
                    self.start_pod(pod, node);
                }
                continue;
            }
            pods.sort_by_key(|pod| !pod.ready);
            for pod in pods.drain(app.replicas.min(pods.len())..) {
                snapshot.pods.remove(&pod.name);
            }
            while pods.len() < app.replicas && !app.is("never-remade") && !app.is("no-retry") {
                pods.push(self.app(&name).new_pod());
            }
            for pod in pods.into_iter().filter(|pod| pod.node.is_none()) {
                match self.node_for(&app, &pod) {
                    Some(node) => {
                        let state = match app.start_time() {
                            _ if app.crashes_on(&node) => "crashes",
                            0 => "is ready",
                            _ => "starts",
                        };
                        self.say(format!("pod {} {state} on {node}", pod.name));
                        self.start_pod(pod, node);
                    }
                    None => self.model.snapshot.pods.insert(Pod { unschedulable: true, ..pod }),
                }
            }
        }
        self.count_budgets();
    }

    /// Pods start afresh after a boot, and go with their Node.
    fn run_kubelets(&mut self) {
        let (snapshot, second) = (&mut self.model.snapshot, self.model.seconds);
        for node in snapshot.nodes.values() {
            let boot =
                self.workloads.boots.entry(node.name.clone()).or_insert((node.boot_id.clone(), 0));
            if boot.0 != node.boot_id {
                *boot = (node.boot_id.clone(), second + POD_STATUS_LAG);
            }
        }
        for (name, _) in self.workloads.starting.extract_if(.., |_, at| *at <= second) {
            if let Some(pod) = snapshot.pods.get(&name).filter(|pod| pod.is_live()).cloned() {
                snapshot.pods.insert(Pod { ready: true, ..pod });
            }
        }
        for pod in snapshot.pods.all().cloned().collect::<Vec<_>>() {
            let Some(node) = pod.node.clone() else { continue };
            if !self.model.snapshot.nodes.contains_key(&node) {
                self.model.snapshot.pods.remove(&pod.name);
            } else if pod.is_live() && self.workloads.boots[&node].1 == second {
                self.start_pod(pod, node);
            }
        }
    }

    pub(super) fn ask_the_api(
        &mut self,
        node: &NodeName,
        request: &Request,
    ) -> Result<(), EvictionRefusal> {
        match request {
            Request::Remove { pod, ask_budget, grace, .. } => {
                let pod = self.model.snapshot.pods.get(pod).unwrap().clone();
                let name = &pod.labels["app"];
                if self.app(name).is("moved-on-request") {
                    self.say(format!("its operator deletes pod {}", pod.name));
                    self.delete_pod(&pod.name);
                    return Err(EvictionRefusal::Other("a webhook denied the request".into()));
                }
                // As the API server decides under the default `unhealthyPodEvictionPolicy`.
                let keeps_it = |(_, it): &(_, &DisruptionBudget)| {
                    it.allowed == 0 && (pod.ready || it.healthy < it.needed)
                };
                if *ask_budget && self.model.snapshot.budgets.covering(&pod).iter().any(keeps_it) {
                    return Err(EvictionRefusal::Budget);
                }
                let how = if *ask_budget { "evicted" } else { "deleted" };
                let grace = grace.map(|it| format!(", with {it} of grace")).unwrap_or_default();
                self.say(format!("pod {} is {how} from {node}{grace}", pod.name));
                self.app(name).evictions += 1;
                self.delete_pod(&pod.name);
                // A ReplicaSet and the scheduler are quicker than the pod is to stop.
                if self.app(name).can_come_back() {
                    self.run_controllers();
                }
            }
            Request::Surge { deployment, surge, .. } => {
                self.edit_workload(&deployment.name, |it| it.surge = Some(surge.clone()));
                self.scale(&deployment.name, surge.to);
            }
            Request::RestoreReplicas(name, _) => self.end_surge(&name.name),
        }
        Ok(())
    }

    pub(super) fn delete_pod(&mut self, name: &ObjectName) {
        let pod = self.model.snapshot.pods.remove(name).unwrap();
        if !pod.finalizers.is_empty() {
            let due_to_end = Some(self.model.now);
            let held = Pod { due_to_end, ready: false, started_at: None, ..Pod::clone(&pod) };
            self.model.snapshot.pods.insert(Pod { phase: PodPhase::Finished, ..held });
        }
        self.count_budgets();
    }

    pub(super) fn put_back(&mut self, node: &NodeName) {
        let surged = self.model.snapshot.workloads.surged_for(node);
        for name in surged.map(|(owner, _)| owner.name.clone()).collect::<Vec<_>>() {
            self.end_surge(&name.name);
        }
    }

    fn end_surge(&mut self, name: &str) {
        let mut replicas = 0;
        self.edit_workload(name, |it| (replicas, it.surge) = (it.own_replicas(), None));
        self.scale(name, replicas);
    }

    pub(super) fn scale(&mut self, name: &str, replicas: usize) {
        self.app(name).replicas = replicas;
        let owner = self.edit_workload(name, |it| it.replicas = replicas);
        self.say(format!("{owner} is scaled to {replicas}"));
    }

    /// In the foreground: the object stays, with its count of replicas, while its pods go.
    pub(super) fn delete_workload(&mut self, name: &str) {
        self.app(name).replicas = 0;
        self.edit_workload(name, |it| it.deleting = true);
    }

    /// Its pods go first. Until they all have, its workloads stay as they were, and may make no more.
    pub(super) fn delete_namespace(&mut self, name: &str) {
        self.model.snapshot.terminating.insert(name.into(), true);
        for app in self.workloads.apps.values_mut().filter(|it| it.owner.name.namespace == name) {
            app.replicas = 0;
            app.traits.push("refused".into());
        }
        for pod in self.model.snapshot.pods.in_namespace(name).cloned().collect::<Vec<_>>() {
            self.delete_pod(&pod.name);
        }
    }

    fn edit_workload(&mut self, name: &str, change: impl FnOnce(&mut Workload)) -> Owner {
        let owner = self.app(name).owner.clone();
        if let Some(mut workload) = self.model.snapshot.workloads.get(&owner).cloned() {
            change(&mut workload);
            self.model.snapshot.workloads.insert(owner.clone(), workload);
        }
        owner
    }

    fn start_pod(&mut self, pod: Pod, node: NodeName) {
        let app = self.app(&pod.labels["app"]);
        let (crashes, start_time) = (app.crashes_on(&node), app.start_time());
        let ready = !crashes && start_time == 0;
        if !crashes && !ready {
            self.workloads.starting.insert(pod.name.clone(), self.model.seconds + start_time);
        }
        let (node, started_at) = (Some(node), Some(self.model.now));
        let bound = Pod { node, started_at, ready, unschedulable: false, ..pod };
        self.model.snapshot.pods.insert(Pod { phase: PodPhase::Running, ..bound });
    }

    fn count_budgets(&mut self) {
        for (name, &needed) in &self.workloads.budgets {
            let app = &self.workloads.apps[name];
            let healthy = self.model.snapshot.ready_pods(&app.owner);
            let budget = DisruptionBudget {
                resource_version: format!("{}.{healthy}.{needed}", app.made),
                selector: Some(format!("app={name}").parse().unwrap()),
                demand: Demand::Available(needed),
                allowed: healthy.saturating_sub(needed),
                healthy,
                needed,
                ..DisruptionBudget::default()
            };
            self.model.snapshot.budgets.insert(ObjectName::new(NAMESPACE, name), budget);
        }
    }
}
