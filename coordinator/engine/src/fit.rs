//! Whether a pod would fit on a node: the scheduler's hard constraints, and none of its preferences.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use foldhash::{HashMap, HashSet};

use crate::NodeName;
use crate::kube::{Node, NodeTerm, Owner, Pod, PodTerm, Resources, Snapshot, Spread};

/// What some nodes have left to give, while the pods of others are placed on them.
pub struct Room<'a> {
    snapshot: &'a Snapshot,
    /// A berth is worked out when it is first needed, since a few nodes of a large cluster mostly have room for all.
    berths: Vec<(&'a Node, OnceCell<Berth<'a>>)>,
    /// How much of each node's CPU and memory is not to be given away.
    spare_percent: i128,
    /// The nodes whose pods have to move, and which take none.
    out: HashSet<&'a NodeName>,
    out_for_good: bool,
    placed: Vec<(usize, &'a Pod)>,
    /// Where each workload's last pod went. Its next is likely to fit there too, however few nodes suit it.
    last_fit: HashMap<&'a Owner, usize>,
}

struct Berth<'a> {
    node: &'a Node,
    free: Resources,
    /// Its pods that hold a host port, or keep other pods away.
    particular: Vec<&'a Pod>,
}

/// From those that nothing will change, to those that other pods' leaving would.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Misfit {
    Selector,
    Taint,
    Volume,
    HostPort,
    PodAffinity,
    AntiAffinity,
    Spread,
    Requests,
}

/// How many nodes each constraint rules out.
#[derive(Debug, Default)]
pub struct Misfits(BTreeMap<Misfit, usize>);

/// How many pods there are for each value of a node label.
type Domains<'a> = BTreeMap<&'a str, usize>;

/// Where the pods are that one pod's rules name.
struct Neighbors<'a> {
    wanted: Vec<(&'a PodTerm, Domains<'a>)>,
    shunned: Vec<(&'a PodTerm, Domains<'a>)>,
    /// The domains that may take one more.
    open: Vec<(&'a PodTerm, BTreeSet<&'a str>)>,
}

impl<'a> Room<'a> {
    pub fn of(snapshot: &'a Snapshot, nodes: impl IntoIterator<Item = &'a Node>) -> Self {
        Self {
            snapshot,
            berths: nodes.into_iter().map(|node| (node, OnceCell::new())).collect(),
            spare_percent: 0,
            out: HashSet::default(),
            out_for_good: false,
            placed: Vec::new(),
            last_fit: HashMap::default(),
        }
    }

    pub fn in_service(snapshot: &'a Snapshot) -> Self {
        Self::of(snapshot, snapshot.nodes.values().filter(|node| node.is_serving()))
    }

    /// Leaves this much of each node free.
    pub fn sparing(self, percent: i128) -> Self {
        Self { spare_percent: percent, ..self }
    }

    fn berth(&self, place: usize) -> &Berth<'a> {
        let (node, berth) = &self.berths[place];
        berth.get_or_init(|| {
            let mut berth = Berth { node, free: node.allocatable.clone(), particular: Vec::new() };
            for (_, free) in
                berth.free.iter_mut().filter(|(name, _)| *name == "cpu" || *name == "memory")
            {
                *free -= *free * self.spare_percent / 100;
            }
            self.snapshot
                .pods
                .on(&node.name)
                .filter(|pod| pod.is_live())
                .for_each(|pod| berth.add(pod));
            berth
        })
    }

    fn put(&mut self, place: usize, pod: &'a Pod) {
        self.placed.push((place, pod));
        self.berths[place].1.get_mut().into_iter().for_each(|berth| berth.add(pod));
    }

    /// Takes back the pods that were placed, from this one on.
    fn take_back(&mut self, first: usize) {
        for (place, pod) in self.placed.drain(first..) {
            self.berths[place].1.get_mut().into_iter().for_each(|berth| berth.remove(pod));
        }
    }

    /// Takes one more node out, unless one of `pods`, or one that was placed there, would then be short of room.
    /// A pod that waits for its own node however much room there is, is passed over.
    pub fn take_out_too(&mut self, node: &'a NodeName, pods: &[&'a Pod]) -> Result<(), &'a Pod> {
        let on_it = self.placed.iter().filter(|(place, _)| self.berths[*place].0.name == *node);
        let moving: Vec<_> = on_it.map(|(_, pod)| *pod).chain(pods.iter().copied()).collect();
        let before = self.placed.len();
        self.out.insert(node);
        for pod in moving {
            if self.place(pod).is_err_and(|misfits| misfits.0.contains_key(&Misfit::Requests)) {
                self.take_back(before);
                self.out.remove(node);
                return Err(pod);
            }
        }
        Ok(())
    }

    /// Forgets the pods that were placed, and goes on with these nodes out.
    pub fn take_out(&mut self, nodes: impl IntoIterator<Item = &'a NodeName>, for_good: bool) {
        self.take_back(0);
        (self.out, self.out_for_good) = (nodes.into_iter().collect(), for_good);
    }

    /// Gives the pod a node, so that the next finds that much less room.
    pub fn place(&mut self, pod: &'a Pod) -> Result<&'a Node, Misfits> {
        let owner = self.snapshot.workload_of(pod);
        let place = self.search(pod, owner.and_then(|owner| self.last_fit.get(owner)).copied())?;
        self.last_fit.extend(owner.map(|owner| (owner, place)));
        self.put(place, pod);
        Ok(self.berths[place].0)
    }

    fn search(&self, pod: &'a Pod, likely: Option<usize>) -> Result<usize, Misfits> {
        let neighbors = self.neighbors(pod);
        let is_open = |place: &usize| !self.out.contains(&self.berths[*place].0.name);
        let misfit = |place| self.misfit(pod, &neighbors, self.berth(place));
        if let Some(place) = likely.filter(|place| is_open(place) && misfit(*place).is_none()) {
            return Ok(place);
        }
        // The nodes before the last that took a pod are likely to be full.
        let last = self.placed.last().map_or(0, |(place, _)| *place);
        let mut misfits = Misfits::default();
        for place in (last..self.berths.len()).chain(0..last).filter(is_open) {
            let Some(misfit) = misfit(place) else { return Ok(place) };
            *misfits.0.entry(misfit).or_default() += 1;
        }
        Err(misfits)
    }

    fn misfit(&self, pod: &Pod, neighbors: &Neighbors<'_>, berth: &Berth<'_>) -> Option<Misfit> {
        let (node, rules) = (berth.node, &pod.placement);
        let domain = |term: &PodTerm| node.labels.get(&term.topology).map(String::as_str);
        let has_any = |(term, domains): &(&PodTerm, Domains<'_>)| {
            domain(term).is_some_and(|domain| domains.contains_key(domain))
        };
        // The first of a group that wants only its own kind may go anywhere.
        let is_first = |(term, domains): &(&PodTerm, Domains<'_>)| {
            domains.is_empty() && term.matches(pod) && domain(term).is_some()
        };
        let residents = || berth.particular.iter().map(|other| &other.placement);
        let mut taken_ports = residents().flat_map(|it| &it.host_ports);
        let is_short = |(resource, amount): (&String, &i128)| {
            *amount > 0 && berth.free.get(resource).is_none_or(|left| left < amount)
        };
        let mut volumes = self.snapshot.volumes_of(pod);
        Some(
            if !rules.selects(node)
                || self.snapshot.pinned_node(pod).is_some_and(|only| *only != node.name)
            {
                Misfit::Selector
            } else if !node.taints.iter().all(|taint| rules.tolerates(taint)) {
                Misfit::Taint
            } else if !volumes.all(|(_, volume)| NodeTerm::any_matches(&volume.affinity, node)) {
                Misfit::Volume
            } else if taken_ports
                .any(|taken| rules.host_ports.iter().any(|it| it.clashes_with(taken)))
            {
                Misfit::HostPort
            } else if !neighbors.wanted.iter().all(|it| has_any(it) || is_first(it)) {
                Misfit::PodAffinity
            } else if neighbors.shunned.iter().any(has_any)
                || residents()
                    .flat_map(|it| &it.anti_affinity)
                    .any(|term| term.matches(pod) && domain(term).is_some())
            {
                Misfit::AntiAffinity
            } else if !neighbors
                .open
                .iter()
                .all(|(term, open)| domain(term).is_some_and(|it| open.contains(it)))
            {
                Misfit::Spread
            } else if pod.requests.iter().any(is_short) {
                Misfit::Requests
            } else {
                return None;
            },
        )
    }

    fn neighbors(&self, pod: &'a Pod) -> Neighbors<'a> {
        let find = |terms: &'a [PodTerm]| terms.iter().map(|it| (it, self.domains(it))).collect();
        let open = |spread: &'a Spread| (&spread.term, self.open_domains(pod, spread));
        Neighbors {
            wanted: find(&pod.placement.pod_affinity),
            shunned: find(&pod.placement.anti_affinity),
            open: pod.placement.spread.iter().map(open).collect(),
        }
    }

    /// Of the pods that the term matches, and that stay where they are or have been placed.
    fn domains(&self, term: &'a PodTerm) -> Domains<'a> {
        let (pods, nodes) = (&self.snapshot.pods, &self.snapshot.nodes);
        let named = term.namespaces.iter().flat_map(|namespace| pods.in_namespace(namespace));
        let everywhere = term.namespaces.is_empty().then(|| pods.all()).into_iter().flatten();
        let staying = named.chain(everywhere).filter(|pod| pod.is_live() && term.matches(pod));
        let staying = staying.filter_map(|pod| nodes.get(pod.node.as_ref()?));
        let placed = self.placed.iter().filter(|(_, pod)| term.matches(pod));
        let mut domains = Domains::new();
        for node in (staying.filter(|node| !self.out.contains(&node.name)))
            .chain(placed.map(|(place, _)| self.berths[*place].0))
        {
            if let Some(domain) = node.labels.get(&term.topology) {
                *domains.entry(domain).or_default() += 1;
            }
        }
        domains
    }

    fn open_domains(&self, pod: &Pod, spread: &'a Spread) -> BTreeSet<&'a str> {
        let counts = |node: &&Node| {
            let is_out = self.out.contains(&node.name);
            let is_barred = is_out || !node.taints.iter().all(|it| pod.placement.tolerates(it));
            pod.placement.selects(node)
                && !(is_out && self.out_for_good)
                && !(is_barred && spread.honors_taints)
        };
        let nodes = self.snapshot.nodes.values().filter(counts);
        let all: BTreeSet<_> = nodes
            .filter_map(|node| Some(node.labels.get(&spread.term.topology)?.as_str()))
            .collect();
        let domains = self.domains(&spread.term);
        let pods_in = |domain: &str| domains.get(domain).copied().unwrap_or(0);
        let fewest = all.iter().map(|domain| pods_in(domain)).min().unwrap_or(0);
        let itself = usize::from(spread.term.matches(pod));
        all.into_iter().filter(|it| pods_in(it) + itself <= fewest + spread.max_skew).collect()
    }
}

impl<'a> Berth<'a> {
    fn add(&mut self, pod: &'a Pod) {
        self.take(pod, 1);
        if !(pod.placement.host_ports.is_empty() && pod.placement.anti_affinity.is_empty()) {
            self.particular.push(pod);
        }
    }

    fn remove(&mut self, pod: &Pod) {
        self.take(pod, -1);
        self.particular.retain(|other| other.name != pod.name);
    }

    fn take(&mut self, pod: &Pod, times: i128) {
        for (resource, amount) in pod.requests.iter() {
            if let Some(free) = self.free.get_mut(resource) {
                *free -= amount * times;
            }
        }
    }
}

impl Misfits {
    /// Room can be made by preemption, and the pods that it must or may not be beside can move.
    pub fn are_final(&self) -> bool {
        self.0.keys().all(|misfit| *misfit <= Misfit::Volume)
    }
}

impl fmt::Display for Misfits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reason = |(misfit, nodes): (&Misfit, _)| {
            let words = match misfit {
                Misfit::Selector => "its node selector or affinity",
                Misfit::Taint => "a taint",
                Misfit::Volume => "its volume",
                Misfit::HostPort => "its host port",
                Misfit::PodAffinity => "its pod affinity",
                Misfit::AntiAffinity => "its anti-affinity",
                Misfit::Spread => "its topology spread",
                Misfit::Requests => "its requests",
            };
            format!("{nodes} ruled out by {words}")
        };
        let reasons: Vec<_> = self.0.iter().map(reason).collect();
        f.write_str(&if reasons.is_empty() {
            "none is in service".into()
        } else {
            reasons.join(", ")
        })
    }
}
