//! A cluster's objects, kept so that no question about one node or workload reads them all.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::ops::Deref;
use std::sync::Arc;

use foldhash::HashMap;
use smol_str::SmolStr;

use super::{DisruptionBudget, Kind, ObjectName, Owner, Pod, Selector, Volume, Workload};
use crate::NodeName;

#[derive(Clone, Debug, Default)]
pub struct Pods {
    by_name: BTreeSet<Named>,
    by_node: Groups<NodeName, Named>,
    by_controller: Groups<Owner, Named>,
    /// This counts only the pods that are live and ready.
    ready: Groups<Owner, Named>,
    unschedulable: Groups<Owner, Named>,
}

#[derive(Clone, Debug, Default)]
pub struct Workloads {
    all: HashMap<Owner, Workload>,
    by_kind: Groups<Kind, Owner>,
    by_controller: Groups<Owner, Owner>,
    by_surge: Groups<NodeName, Owner>,
    /// Few have a `node_name`, and every pod is asked for it.
    pinned: HashMap<Owner, NodeName>,
}

#[derive(Clone, Debug, Default)]
pub struct Budgets {
    all: HashMap<ObjectName, DisruptionBudget>,
    /// The budgets of each namespace, indexed by a label value that their pods must have, or by the empty value if they name none.
    by_label: HashMap<SmolStr, Groups<String, ObjectName>>,
}

/// PersistentVolumes.
#[derive(Clone, Debug, Default)]
pub struct Volumes {
    all: BTreeMap<String, Volume>,
    by_claim: Groups<ObjectName, String>,
}

impl Pods {
    pub fn insert(&mut self, mut pod: Pod) {
        self.remove(&pod.name);
        if let Some(sibling) = pod.controller.iter().flat_map(|it| self.by_controller.of(it)).next()
        {
            pod.share_with(&sibling.0);
        }
        let named = Named(Arc::new(pod));
        let pod = &*named.0;
        self.by_node.add(pod.node.as_ref(), &named);
        self.by_controller.add(pod.controller.as_ref(), &named);
        self.ready.add(pod.controller.as_ref().filter(|_| pod.is_live() && pod.ready), &named);
        let is_stuck = pod.is_live() && pod.unschedulable;
        self.unschedulable.add(pod.controller.as_ref().filter(|_| is_stuck), &named);
        self.by_name.insert(named);
    }

    pub fn remove(&mut self, name: &ObjectName) -> Option<Arc<Pod>> {
        let named = self.by_name.take(name)?;
        self.by_node.remove(named.0.node.as_ref(), &named);
        self.by_controller.remove(named.0.controller.as_ref(), &named);
        self.ready.remove(named.0.controller.as_ref(), &named);
        self.unschedulable.remove(named.0.controller.as_ref(), &named);
        Some(named.0)
    }

    pub fn get(&self, name: &ObjectName) -> Option<&Pod> {
        self.by_name.get(name).map(|named| &*named.0)
    }

    pub fn on(&self, node: &NodeName) -> impl Iterator<Item = &Pod> + use<'_> {
        self.by_node.of(node).map(|named| &*named.0)
    }

    pub fn all(&self) -> impl Iterator<Item = &Pod> {
        self.by_name.iter().map(|named| &*named.0)
    }

    pub fn in_namespace<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Pod> {
        let onwards = self.by_name.range::<ObjectName, _>(ObjectName::new(namespace, "")..);
        onwards.map(|named| &*named.0).take_while(move |pod| pod.name.namespace == namespace)
    }

    pub(super) fn of(&self, controller: &Owner) -> impl Iterator<Item = &Pod> + use<'_> {
        self.by_controller.of(controller).map(|named| &*named.0)
    }

    pub(super) fn unschedulable(&self, controller: &Owner) -> impl Iterator<Item = &Pod> + use<'_> {
        self.unschedulable.of(controller).map(|named| &*named.0)
    }

    pub(super) fn count_ready(&self, controller: &Owner) -> usize {
        self.ready.0.get(controller).map_or(0, BTreeSet::len)
    }
}

impl Workloads {
    pub fn insert(&mut self, name: Owner, workload: Workload) {
        self.remove(&name);
        let above = workload.controller.as_ref().filter(|_| name.kind == Kind::ReplicaSet);
        self.by_kind.add(Some(&name.kind), &name);
        self.by_controller.add(above, &name);
        self.by_surge.add(workload.surged_for(), &name);
        self.pinned.extend(workload.node_name.clone().map(|node| (name.clone(), node)));
        self.all.insert(name, workload);
    }

    pub fn remove(&mut self, name: &Owner) {
        if let Some(workload) = self.all.remove(name) {
            self.by_kind.remove(Some(&name.kind), name);
            self.by_controller.remove(workload.controller.as_ref(), name);
            self.by_surge.remove(workload.surged_for(), name);
            self.pinned.remove(name);
        }
    }

    pub(super) fn pinned_node(&self, name: &Owner) -> Option<&NodeName> {
        self.pinned.get(name)
    }

    /// In the order of their names.
    pub fn of_kind(&self, kind: &Kind) -> impl Iterator<Item = (&Owner, &Workload)> + use<'_> {
        self.by_kind.of(kind).filter_map(|name| self.all.get_key_value(name))
    }

    /// The Deployments that still have extra replicas from the drain of `node`.
    pub fn surged_for(
        &self,
        node: &NodeName,
    ) -> impl Iterator<Item = (&Owner, &Workload)> + use<'_> {
        self.by_surge.of(node).filter_map(|name| self.all.get_key_value(name))
    }

    pub(crate) fn replica_sets_of(
        &self,
        workload: &Owner,
    ) -> impl Iterator<Item = &Owner> + use<'_> {
        self.by_controller.of(workload)
    }
}

impl Budgets {
    pub fn insert(&mut self, name: ObjectName, budget: DisruptionBudget) {
        self.remove(&name);
        let groups = self.by_label.entry(name.namespace.clone()).or_default();
        groups_of(&budget).iter().for_each(|value| groups.add(Some(value), &name));
        self.all.insert(name, budget);
    }

    pub fn remove(&mut self, name: &ObjectName) {
        let found = self.all.remove(name).zip(self.by_label.get_mut(&name.namespace));
        let Some((budget, groups)) = found else { return };
        groups_of(&budget).iter().for_each(|value| groups.remove(Some(value), name));
        if groups.0.is_empty() {
            self.by_label.remove(&name.namespace);
        }
    }

    /// In the order of their names.
    pub fn covering(&self, pod: &Pod) -> Vec<(&ObjectName, &DisruptionBudget)> {
        let Some(groups) = self.by_label.get(&pod.name.namespace) else { return Vec::new() };
        let values = pod.labels.values().chain(&ANY_VALUE);
        let names = values.flat_map(|value| groups.of(value));
        let budgets = names.filter_map(|name| self.all.get_key_value(name));
        let mut covering: Vec<_> = budgets.filter(|(_, budget)| budget.covers(pod)).collect();
        covering.sort_by_key(|(name, _)| *name);
        covering.dedup_by_key(|(name, _)| *name);
        covering
    }
}

static ANY_VALUE: [String; 1] = [String::new()];

fn groups_of(budget: &DisruptionBudget) -> &[String] {
    let values = budget.selector.as_ref().map(Selector::telling_values);
    values.filter(|values| !values.is_empty()).unwrap_or(&ANY_VALUE)
}

impl Volumes {
    pub fn insert(&mut self, name: String, volume: Volume) {
        self.remove(&name);
        self.by_claim.add(volume.claim.as_ref(), &name);
        self.all.insert(name, volume);
    }

    pub fn remove(&mut self, name: &String) {
        if let Some(volume) = self.all.remove(name) {
            self.by_claim.remove(volume.claim.as_ref(), name);
        }
    }

    pub(super) fn bound_to(
        &self,
        claim: &ObjectName,
    ) -> impl Iterator<Item = (&String, &Volume)> + use<'_> {
        self.by_claim.of(claim).filter_map(|name| self.all.get_key_value(name))
    }
}

impl Deref for Workloads {
    type Target = HashMap<Owner, Workload>;

    fn deref(&self) -> &Self::Target {
        &self.all
    }
}

impl Deref for Budgets {
    type Target = HashMap<ObjectName, DisruptionBudget>;

    fn deref(&self) -> &Self::Target {
        &self.all
    }
}

impl Deref for Volumes {
    type Target = BTreeMap<String, Volume>;

    fn deref(&self) -> &Self::Target {
        &self.all
    }
}

/// A group is dropped when it becomes empty.
#[derive(Clone, Debug)]
struct Groups<Group, Member>(HashMap<Group, BTreeSet<Member>>);

impl<Group, Member> Default for Groups<Group, Member> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<Group: Clone + Eq + Hash, Member: Clone + Ord> Groups<Group, Member> {
    fn add(&mut self, group: Option<&Group>, member: &Member) {
        if let Some(group) = group {
            match self.0.get_mut(group) {
                Some(members) => _ = members.insert(member.clone()),
                None => _ = self.0.insert(group.clone(), [member.clone()].into()),
            }
        }
    }

    fn remove(&mut self, group: Option<&Group>, member: &Member) {
        let Some(group) = group else { return };
        if self.0.get_mut(group).is_some_and(|members| members.remove(member) && members.is_empty())
        {
            self.0.remove(group);
        }
    }

    fn of(&self, group: &Group) -> impl Iterator<Item = &Member> + use<'_, Group, Member> {
        self.0.get(group).into_iter().flatten()
    }
}

/// A pod that compares by its name alone, so that a set of them serves as a map with no copy of the key.
#[derive(Clone, Debug)]
struct Named(Arc<Pod>);

impl Borrow<ObjectName> for Named {
    fn borrow(&self) -> &ObjectName {
        &self.0.name
    }
}

impl Ord for Named {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.name.cmp(&other.0.name)
    }
}

impl PartialOrd for Named {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Named {
    fn eq(&self, other: &Self) -> bool {
        self.0.name == other.0.name
    }
}

impl Eq for Named {}

#[cfg(test)]
mod tests {
    use super::super::{PodPhase, Snapshot};
    use super::*;

    #[test]
    fn after_any_changes_the_indexes_answer_as_a_search_of_everything_would() {
        let (mut random, mut snapshot) = (fastrand::Rng::with_seed(3), Snapshot::default());
        let name = |number: usize| ObjectName::new("a", number.to_string());
        let kinds = [Kind::ReplicaSet, Kind::ReplicaSet, Kind::Deployment, Kind::StatefulSet];
        let owners: Vec<_> =
            (0..8).map(|it| Owner { kind: kinds[it % 4].clone(), name: name(it) }).collect();
        let (mut pods, here) = (BTreeMap::new(), NodeName::from("w1"));
        for _ in 0..3000 {
            let [owner, above] =
                [(); 2].map(|()| random.choice(&owners).cloned().filter(|_| random.u8(..8) > 0));
            let (number, node) = (random.usize(..20), random.bool().then(|| here.clone()));
            match (random.u8(..8), owner) {
                (0, _) => drop((snapshot.pods.remove(&name(number)), pods.remove(&name(number)))),
                (1, Some(owner)) => snapshot.workloads.remove(&owner),
                (2, Some(owner)) => snapshot.workloads.insert(
                    owner,
                    Workload {
                        controller: above,
                        node_name: random.bool().then(|| here.clone()),
                        surge: node.map(|node| crate::kube::Surge { node, from: 1, to: 2 }),
                        ..Default::default()
                    },
                ),
                (_, controller) => {
                    let phase =
                        if random.u8(..5) == 0 { PodPhase::Finished } else { PodPhase::Running };
                    let labels = Arc::new([("turn".into(), random.u8(..2).to_string())].into());
                    let pod = Pod {
                        name: name(number),
                        node,
                        controller,
                        phase,
                        labels,
                        ready: random.bool(),
                        unschedulable: random.bool(),
                        ..Pod::default()
                    };
                    snapshot.pods.insert(pod.clone());
                    pods.insert(name(number), pod);
                }
            }
            assert!(snapshot.pods.on(&here).eq(pods.values().filter(|pod| pod.node.is_some())));
            let workloads = BTreeMap::from_iter(snapshot.workloads.iter());
            let surged = workloads.clone().into_iter().filter(|(_, it)| it.surge.is_some());
            assert!(snapshot.workloads.surged_for(&here).eq(surged));
            let sets = workloads.into_iter().filter(|(owner, _)| owner.kind == Kind::ReplicaSet);
            assert!(snapshot.workloads.of_kind(&Kind::ReplicaSet).eq(sets));
            for owner in &owners {
                let pinned = snapshot.workloads.get(owner).and_then(|it| it.node_name.as_ref());
                assert_eq!(snapshot.workloads.pinned_node(owner), pinned);
                let is_its = |pod: &&Pod| pod.is_live() && snapshot.workload_of(pod) == Some(owner);
                let mut found: Vec<_> = snapshot.live_pods(owner).collect();
                found.sort_by_key(|pod| &pod.name);
                assert_eq!(found, pods.values().filter(is_its).collect::<Vec<_>>());
                assert_eq!(
                    snapshot.unschedulable_pods(owner).count(),
                    found.iter().filter(|pod| pod.unschedulable).count()
                );
                assert_eq!(
                    snapshot.ready_pods(owner),
                    found.iter().filter(|pod| pod.ready).count()
                );
            }
        }
    }

    #[test]
    fn a_pod_finds_every_budget_that_covers_it_whatever_their_selectors() {
        let (mut random, mut budgets) = (fastrand::Rng::with_seed(4), Budgets::default());
        let selectors = ["a=1", "a=", "a in (1,2)", "a in (1,2),b=2", "a!=1", "b", "!a", "a>1"];
        let selectors = selectors.map(|text| text.parse::<Selector>().ok());
        let selectors = [&selectors[..], &[None, Some(Selector::default())]].concat();
        for _ in 0..3000 {
            let [name, pod] = [(); 2]
                .map(|()| ObjectName::new(random.u8(..2).to_string(), random.u8(..6).to_string()));
            match random.choice(&selectors).cloned().filter(|_| random.bool()) {
                Some(selector) => {
                    budgets.insert(name, DisruptionBudget { selector, ..Default::default() })
                }
                None => budgets.remove(&name),
            }
            let labels = ["a", "b"].into_iter().filter_map(|key| {
                Some((key.into(), ["", "1", "2"].get(random.usize(..4))?.to_string()))
            });
            let pod = Pod { name: pod, labels: Arc::new(labels.collect()), ..Pod::default() };
            let searched = BTreeMap::from_iter(budgets.iter())
                .into_iter()
                .filter(|(name, it)| name.namespace == pod.name.namespace && it.covers(&pod));
            assert_eq!(budgets.covering(&pod), searched.collect::<Vec<_>>());
        }
    }
}
