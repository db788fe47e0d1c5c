//! A cluster of workers and their agents, as far as the engine can tell one from the real thing.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use noderoll_engine::cluster::{Node, Snapshot, Taint};
use noderoll_engine::host::{Facts, Host, Installation, Marks};
use noderoll_engine::imprint::{HOLDING_TAINT, NodePatch};
use noderoll_engine::job::{AgentWork, Job, Order, Report, Work};
use noderoll_engine::servers::Survey;
use noderoll_engine::spec::ClusterSpec;
use noderoll_engine::world::{ClusterView, Trouble};
use noderoll_engine::{HostId, LeaseId, NodeName, Span, StepId, World};

/// A host's id, its Node's name and its machine id are the same word.
pub struct Model {
    pub random: fastrand::Rng,
    pub now: Timestamp,
    pub awake_since: Timestamp,
    pub faulty: bool,
    pub snapshot: Snapshot,
    pub hosts: BTreeMap<HostId, Host>,
    /// The nodes that a person has cordoned.
    pub theirs: BTreeSet<NodeName>,
    /// How each run of the hook ended, for each host and rollout.
    pub hook_runs: BTreeMap<(HostId, String), Vec<bool>>,
    drained: BTreeSet<NodeName>,
    journals: BTreeMap<StepId, Report>,
    api_is_away: bool,
    versions: u64,
    spec: ClusterSpec,
    marks: Marks,
    survey: Survey,
}

impl Model {
    pub fn new(seed: u64) -> Self {
        let mut model = Self {
            random: fastrand::Rng::with_seed(seed),
            now: Timestamp::UNIX_EPOCH,
            awake_since: Timestamp::UNIX_EPOCH,
            faulty: false,
            snapshot: Snapshot::default(),
            hosts: BTreeMap::new(),
            theirs: BTreeSet::new(),
            hook_runs: BTreeMap::new(),
            drained: BTreeSet::new(),
            journals: BTreeMap::new(),
            api_is_away: false,
            versions: 0,
            spec: ClusterSpec::default(),
            marks: Marks::new(),
            survey: Survey::default(),
        };
        for name in (0..model.random.usize(3..=8)).map(|number| format!("n{number}")) {
            let installation = Installation {
                running: true,
                node_name: Some(name.as_str().into()),
                ..Default::default()
            };
            let facts = Facts {
                machine_id: name.clone(),
                boot_id: "first".into(),
                hooks: ["change".into()].into(),
                installation: Some(installation),
                ..Default::default()
            };
            model.hosts.insert(
                name.as_str().into(),
                Host { id: name.as_str().into(), facts, connected: true, ..Default::default() },
            );
            model.register(&name, Vec::new());
            model.edit(&name, |node| {
                (node.ready, node.boot_id, node.labels) =
                    (true, "first".into(), [("rack".into(), name.clone())].into())
            });
        }
        model
    }

    pub fn world(&self) -> World<'_> {
        let view = ClusterView {
            spec: &self.spec,
            snapshot: &self.snapshot,
            trouble: self.api_is_away.then(|| Trouble::Away("a fault".into())),
        };
        World::new(
            self.now,
            self.awake_since,
            &self.hosts,
            &self.marks,
            [("default".into(), view)].into(),
            &self.survey,
        )
    }

    pub fn pass_a_second(&mut self) {
        self.now = Span::seconds(1).after(self.now);
        self.api_is_away = self.fault(if self.api_is_away { 70 } else { 2 });
        for name in self.hosts.keys().map(ToString::to_string).collect::<Vec<_>>() {
            let connected = !self.fault(if self.hosts[name.as_str()].connected { 1 } else { 80 });
            self.host(&name).connected = connected;
            let Facts { boot_id, installation, .. } = self.host(&name).facts.clone();
            if self.random.u32(..4) == 0 {
                let ready =
                    installation.is_some_and(|installed| installed.running) && !self.fault(3);
                self.edit(&name, |node| (node.ready, node.boot_id) = (ready, boot_id));
            }
            let Some(node) = self.snapshot.nodes.get(name.as_str()).cloned() else { continue };
            if node.is_serving() && node.taints.is_empty() && self.fault(1) {
                self.theirs.insert(node.name);
                self.edit(&name, |node| node.unschedulable = true);
            } else if self.theirs.contains(&node.name)
                && node.annotations.is_empty()
                && node.taints.is_empty()
                && !self.fault(90)
            {
                self.theirs.remove(&node.name);
                self.edit(&name, |node| node.unschedulable = false);
            }
        }
    }

    /// `None` while the job cannot get through.
    pub fn perform(&mut self, job: &Job, leases: &BTreeMap<HostId, LeaseId>) -> Option<Report> {
        match &job.work {
            Work::Agent(order, _) | Work::Join(order, _) => {
                return self.on_agent(job, order, leases);
            }
            _ if self.api_is_away => return None,
            Work::Patch(_, patch) => self.patch(patch),
            Work::Drain(..) if self.fault(5) => return Some(Report::failed("a budget")),
            Work::Drain(seat, _) => self.drained.extend(
                self.snapshot
                    .nodes
                    .get(&seat.node)
                    .filter(|node| node.unschedulable)
                    .map(|node| node.name.clone()),
            ),
            Work::Deregister(seat, _) => {
                assert!(
                    !self.installation(seat.node.as_str()).running,
                    "its kubelet would register the Node again"
                );
                self.snapshot.nodes.retain(|_, node| node.uid != seat.uid);
            }
            _ => {}
        }
        Some(Report::Succeeded)
    }

    fn on_agent(
        &mut self,
        job: &Job,
        order: &Order,
        leases: &BTreeMap<HostId, LeaseId>,
    ) -> Option<Report> {
        let name = job.host.as_str();
        self.host(name).connected.then_some(())?;
        if !self.journals.contains_key(&job.id) {
            assert!(
                order.lease.is_some() && order.lease.as_ref() == leases.get(name),
                "a step without its lease"
            );
            assert!(self.drained.contains(name), "a step on a node that is not drained");
            let succeeds = !self.fault(5);
            match &job.work {
                Work::Agent(_, AgentWork::Run { .. }) => self
                    .hook_runs
                    .entry((job.host.clone(), order.env["NODEROLL_ROLLOUT"].clone()))
                    .or_default()
                    .push(succeeds),
                _ if !succeeds => {}
                Work::Agent(_, AgentWork::Reboot(_)) => {
                    self.host(name).facts.boot_id = job.id.to_string()
                }
                Work::Agent(_, AgentWork::Stop { .. }) => self.installation(name).running = false,
                Work::Agent(_, AgentWork::Clean(_)) => self.installation(name).node_name = None,
                Work::Join(..) => {
                    *self.installation(name) = Installation {
                        running: true,
                        node_name: Some(name.into()),
                        ..Default::default()
                    };
                    self.register(
                        name,
                        vec![Taint {
                            key: HOLDING_TAINT.into(),
                            value: String::new(),
                            effect: "NoSchedule".into(),
                        }],
                    );
                }
                _ => {}
            }
            self.journals.insert(
                job.id.clone(),
                if succeeds { Report::Succeeded } else { Report::failed("a fault") },
            );
        }
        // The outcome may be lost on its way.
        self.journals.get(&job.id).cloned().filter(|_| !self.fault(30))
    }

    fn patch(&mut self, patch: &NodePatch) {
        if self
            .snapshot
            .nodes
            .get(&patch.node)
            .is_none_or(|node| node.resource_version != patch.resource_version)
        {
            return;
        }
        assert!(
            patch.unschedulable != Some(false) || !self.theirs.contains(&patch.node),
            "it lifted a person's cordon"
        );
        self.edit(patch.node.as_str(), |node| {
            node.unschedulable = patch.unschedulable.unwrap_or(node.unschedulable);
            node.taints = patch.taints.clone().unwrap_or(node.taints.clone());
            for (map, changes) in
                [(&mut node.labels, &patch.labels), (&mut node.annotations, &patch.annotations)]
            {
                map.retain(|key, _| !changes.contains_key(key));
                map.extend(
                    changes.iter().filter_map(|(key, value)| Some((key.clone(), value.clone()?))),
                );
            }
        });
    }

    fn register(&mut self, name: &str, taints: Vec<Taint>) {
        self.versions += 1;
        let version = self.versions.to_string();
        let node = Node {
            name: name.into(),
            uid: version.as_str().into(),
            resource_version: version,
            machine_id: name.into(),
            taints,
            ..Default::default()
        };
        self.snapshot.nodes.entry(name.into()).or_insert(node);
    }

    fn edit(&mut self, name: &str, change: impl FnOnce(&mut Node)) {
        let Some(node) = self.snapshot.nodes.get_mut(name) else { return };
        let before = node.clone();
        change(node);
        if *node != before {
            self.versions += 1;
            node.resource_version = self.versions.to_string();
        }
        if !node.unschedulable && node.taints.is_empty() {
            assert_eq!(
                node.labels.get("rack").map(String::as_str),
                Some(name),
                "it takes pods without its labels"
            );
            self.drained.remove(name);
        }
    }

    fn host(&mut self, name: &str) -> &mut Host {
        self.hosts.get_mut(name).unwrap()
    }

    fn installation(&mut self, name: &str) -> &mut Installation {
        self.host(name).facts.installation.as_mut().unwrap()
    }

    fn fault(&mut self, percent: u32) -> bool {
        self.faulty && self.random.u32(..100) < percent
    }
}
