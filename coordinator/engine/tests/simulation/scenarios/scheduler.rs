//! Where a pod goes, by kube-scheduler's filters and the weights of its default profile.

use noderoll_engine::NodeName;
use noderoll_engine::kube::{Node, Pod, Taint};

use super::Scenario;
use super::apps::App;

const TAINT_WEIGHT: usize = 300;
const ANTI_AFFINITY_WEIGHT: usize = 200;

impl Scenario {
    pub(super) fn node_for(&self, app: &App, pod: &Pod) -> Option<NodeName> {
        let nodes = &self.model.snapshot.nodes;
        if app.is("nodeName") {
            return nodes.get(&app.home).map(|node| node.name.clone());
        }
        let feasible: Vec<_> = nodes.values().filter(|node| self.suits(app, pod, node)).collect();
        let taints = |node: &Node| {
            let soft = node.taints.iter().filter(|taint| taint.effect == "PreferNoSchedule");
            soft.filter(|taint| !pod.placement.has_toleration_for(taint)).count()
        };
        let siblings =
            |node: &Node| if app.is("apart") { self.count(&pod.labels["app"], node) } else { 0 };
        // Each score is scaled so that the worst feasible node loses the whole weight.
        let loss = |weight, of: &dyn Fn(&Node) -> usize, node| {
            weight * of(node) / feasible.iter().map(|it| of(it)).max().unwrap_or(0).max(1)
        };
        let best = feasible.iter().min_by_key(|node| {
            loss(TAINT_WEIGHT, &taints, node)
                + loss(ANTI_AFFINITY_WEIGHT, &siblings, node)
                + self.pods_on(node).count()
        });
        best.map(|node| node.name.clone())
    }

    fn suits(&self, app: &App, pod: &Pod, node: &Node) -> bool {
        let (name, rules) = (&pod.labels["app"], &pod.placement);
        let cordon = node.unschedulable.then(Taint::of_cordon);
        let cpu = |pod: &Pod| pod.requests.get("cpu").copied().unwrap_or(0);
        let has_the_port =
            |other: &Pod| other.placement.host_ports.iter().any(|it| rules.host_ports.contains(it));
        let fewest = || self.model.snapshot.nodes.values().map(|it| self.count(name, it)).min();
        let mut followed = app.traits.iter().filter_map(|it| it.strip_prefix("follows "));
        node.ready
            && rules.selects(node)
            && node.taints.iter().chain(&cordon).all(|taint| rules.tolerates(taint))
            && node
                .allocatable
                .get("cpu")
                .is_none_or(|all| self.pods_on(node).chain([pod]).map(cpu).sum::<i128>() <= *all)
            && !self.pods_on(node).any(has_the_port)
            && followed.all(|other| self.count(other, node) > 0)
            && (!app.is("one-per-node") || self.count(name, node) == 0)
            && (!app.is("spread") || Some(self.count(name, node)) == fewest())
    }

    fn pods_on(&self, node: &Node) -> impl Iterator<Item = &Pod> {
        self.model.snapshot.pods.on(&node.name).filter(|pod| pod.is_live())
    }

    fn count(&self, app: &str, node: &Node) -> usize {
        self.pods_on(node).filter(|pod| pod.labels["app"] == app).count()
    }
}
