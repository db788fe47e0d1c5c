//! Deployments, their pods and their budgets: as much of Kubernetes' controllers as a drain meets.

use std::collections::BTreeMap;
use std::sync::Arc;

use noderoll_engine::NodeName;
use noderoll_engine::drain::{EvictionRefusal, Request};
use noderoll_engine::kube::{
    Demand, DisruptionBudget, Kind, Node, ObjectName, Owner, Placement, Pod, PodPhase, Workload,
};

use super::Scenario;

const NAMESPACE: &str = "shop";

#[derive(Default)]
pub(super) struct Workloads {
    /// Each budget's `minAvailable`, by the name of its Deployment.
    budgets: BTreeMap<String, usize>,
    /// How many pods each Deployment has made.
    made: BTreeMap<String, u32>,
}

fn deployment(name: &str) -> Owner {
    Owner { kind: Kind::Deployment, name: ObjectName::new(NAMESPACE, name) }
}

impl Scenario {
    /// With a ready pod on each of `nodes`. `selector` is empty, or one `KEY=VALUE`.
    pub(super) fn deploy(&mut self, name: &str, nodes: &[&str], selector: &str) {
        let label = selector.split_once('=').map(|(key, value)| (key.into(), value.into()));
        let placement =
            Placement { node_selector: label.into_iter().collect(), ..Placement::default() };
        let workload =
            Workload { uid: name.into(), replicas: nodes.len(), placement, ..Workload::default() };
        self.model.snapshot.workloads.insert(deployment(name), workload);
        for node in nodes {
            let pod = self.new_pod(&deployment(name));
            self.start_pod(pod, (*node).into());
        }
    }

    pub(super) fn set_budget(&mut self, name: &str, min_available: usize) {
        self.workloads.budgets.insert(name.into(), min_available);
        self.count_budgets();
    }

    pub(super) fn get_deployments(&mut self) {
        for (owner, workload) in self.deployments() {
            let pods = self.model.snapshot.live_pods(&owner);
            let places: Vec<_> =
                pods.map(|pod| pod.node.as_ref().map_or("Pending", NodeName::as_str)).collect();
            self.say(format!(
                "{}: replicas {}; {}",
                owner.name,
                workload.replicas,
                places.join(" ")
            ));
        }
    }

    pub(super) fn run_controllers(&mut self) {
        for (owner, workload) in self.deployments() {
            let mut pods: Vec<_> = self.model.snapshot.live_pods(&owner).cloned().collect();
            pods.sort_by_key(|pod| !pod.ready);
            for pod in pods.drain(workload.replicas.min(pods.len())..) {
                self.model.snapshot.pods.remove(&pod.name);
            }
            while pods.len() < workload.replicas {
                pods.push(self.new_pod(&owner));
            }
            for pod in pods.into_iter().filter(|pod| pod.node.is_none()) {
                match self.node_for(&pod) {
                    Some(node) => {
                        self.say(format!("pod {} is ready on {node}", pod.name));
                        self.start_pod(pod, node);
                    }
                    None => self.model.snapshot.pods.insert(pod),
                }
            }
        }
        self.count_budgets();
    }

    pub(super) fn ask_the_api(
        &mut self,
        node: &NodeName,
        request: &Request,
    ) -> Result<(), EvictionRefusal> {
        match request {
            Request::Remove { pod, ask_budget, .. } => {
                let snapshot = &mut self.model.snapshot;
                let budgets = snapshot.budgets.covering(snapshot.pods.get(pod).unwrap());
                if *ask_budget && budgets.iter().any(|(_, budget)| budget.allowed == 0) {
                    return Err(EvictionRefusal::Budget);
                }
                snapshot.pods.remove(pod);
                self.say(format!("pod {pod} is evicted from {node}"));
                self.count_budgets();
            }
            Request::Surge(name, _) => self.scale(name, 2, Some(node)),
            Request::RestoreReplicas(name, _) => self.scale(name, 1, None),
        }
        Ok(())
    }

    pub(super) fn put_back(&mut self, node: &NodeName) {
        for (owner, workload) in self.deployments() {
            if workload.surged_for.as_ref() == Some(node) {
                self.scale(&owner.name, 1, None);
            }
        }
    }

    fn scale(&mut self, name: &ObjectName, replicas: usize, surged_for: Option<&NodeName>) {
        let (owner, workloads) = (deployment(&name.name), &mut self.model.snapshot.workloads);
        let before = workloads.get(&owner).unwrap().clone();
        workloads.insert(owner, Workload { replicas, surged_for: surged_for.cloned(), ..before });
        self.say(format!("Deployment {name} is scaled to {replicas}"));
    }

    fn deployments(&self) -> Vec<(Owner, Workload)> {
        let all = self.model.snapshot.workloads.of_kind(&Kind::Deployment);
        all.map(|(owner, workload)| (owner.clone(), workload.clone())).collect()
    }

    fn new_pod(&mut self, owner: &Owner) -> Pod {
        let made = self.workloads.made.entry(owner.name.name.clone()).or_default();
        *made += 1;
        let name = format!("{}-{made}", owner.name.name);
        Pod {
            uid: name.as_str().into(),
            name: owner.name.sibling(&name),
            labels: Arc::new([("app".into(), owner.name.name.clone())].into()),
            phase: PodPhase::Pending,
            controller: Some(owner.clone()),
            placement: Arc::new(
                self.model.snapshot.workloads.get(owner).unwrap().placement.clone(),
            ),
            ..Pod::default()
        }
    }

    fn start_pod(&mut self, pod: Pod, node: NodeName) {
        let running = Pod { node: Some(node), phase: PodPhase::Running, ready: true, ..pod };
        self.model.snapshot.pods.insert(running);
    }

    /// The scheduler prefers a node without taints, and then the emptiest.
    fn node_for(&self, pod: &Pod) -> Option<NodeName> {
        let snapshot = &self.model.snapshot;
        let suits = |node: &&Node| {
            node.is_serving()
                && pod.placement.selects(node)
                && node.taints.iter().all(|taint| pod.placement.tolerates(taint))
        };
        let drawbacks = |node: &&Node| (node.taints.len(), snapshot.pods.on(&node.name).count());
        snapshot.nodes.values().filter(suits).min_by_key(drawbacks).map(|node| node.name.clone())
    }

    fn count_budgets(&mut self) {
        for (name, &needed) in &self.workloads.budgets {
            let healthy = self.model.snapshot.ready_pods(&deployment(name));
            let budget = DisruptionBudget {
                resource_version: format!("{}.{healthy}.{needed}", self.workloads.made[name]),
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
