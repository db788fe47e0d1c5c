//! A cluster and its agents, as far as the engine can tell them from the real thing.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use jiff::Timestamp;
use noderoll_engine::host::{Facts, Host, Installation, Marks};
use noderoll_engine::job::{AgentWork, Job, Report, StepParams, Work};
use noderoll_engine::kube::{Node, Snapshot, Taint};
use noderoll_engine::node_patch::{HOLDING_TAINT, NodePatch};
use noderoll_engine::observed::{Callers, ClusterError, ClusterView, HealthySince};
use noderoll_engine::probe::{ControlPlaneProbe, MemberId};
use noderoll_engine::registry::{MachineStatus, PoolRegistry};
use noderoll_engine::requests::BeginRequest;
use noderoll_engine::restore::Checkpoints;
use noderoll_engine::spec::{ClusterSpec, Program};
use noderoll_engine::{HostId, HumanDuration, LeaseId, NodeName, Observed, RolloutName, StepId};

use crate::etcd::{Etcd, make_server};
use crate::power::Power;

/// A host's name, its Node's name and its machine id are the same word.
/// The hook that may run while a node serves.
const PREPARATION: &str = "fetch";

pub fn is_preparation(job: &Job) -> bool {
    matches!(&job.work, Work::Agent(_, AgentWork::Run { program: Program::Hook(name), .. })
        if name.as_str() == PREPARATION)
}

#[derive(Default)]
pub struct Model {
    pub seed: u64,
    pub random: fastrand::Rng,
    pub now: Timestamp,
    pub leader_since: Timestamp,
    pub faulty: bool,
    pub snapshot: Snapshot,
    pub hosts: BTreeMap<HostId, Host>,
    /// The nodes that a person has cordoned.
    pub theirs: BTreeSet<NodeName>,
    /// How each run of the hook ended, for each host and rollout.
    pub hook_runs: BTreeMap<(HostId, String), Vec<bool>>,
    pub registry: PoolRegistry,
    pub healthy_since: HealthySince,
    /// The hosts that have no power.
    pub off: BTreeSet<String>,
    /// Of the nodes that came from a template, since this was set.
    pub fewest_in_service: Option<usize>,
    drained: BTreeSet<NodeName>,
    pub journals: BTreeMap<StepId, Report>,
    pub checkpoints: BTreeMap<HostId, Checkpoints>,
    /// How many have passed, whatever the clock has done.
    pub seconds: u64,
    /// The label that each host must have before it takes pods, unless a template made it.
    pub racks: BTreeMap<String, String>,
    /// Each rollout's `maxUnavailable`, as a number.
    pub limits: BTreeMap<RolloutName, usize>,
    pub etcd: Etcd,
    pub power: Power,
    /// Those whose change has yet to finish.
    pub requests: Vec<BeginRequest>,
    pub callers: Callers,
    api_is_away: bool,
    versions: u64,
    pub spec: ClusterSpec,
    pub marks: Marks,
    pub probe: ControlPlaneProbe,
}

impl Model {
    pub fn new(seed: u64, nodes: RangeInclusive<usize>) -> Self {
        let mut model = Self { seed, random: fastrand::Rng::with_seed(seed), ..Self::default() };
        for name in (0..model.random.usize(nodes)).map(|number| format!("n{number}")) {
            let installation = Installation {
                running: true,
                node_name: Some(name.as_str().into()),
                ..Default::default()
            };
            let facts = Facts {
                hostname: name.clone(),
                machine_id: name.clone(),
                boot_id: "first".into(),
                hooks: ["change".into(), PREPARATION.into()].into(),
                installation: Some(installation),
                ..Default::default()
            };
            model.hosts.insert(
                name.as_str().into(),
                Host { id: name.as_str().into(), facts, connected: true, ..Default::default() },
            );
            model.register(&name, Vec::new());
            model.racks.insert(name.clone(), name.clone());
            model.edit(&name, |node| {
                (node.ready, node.boot_id, node.labels) =
                    (true, "first".into(), [("rack".into(), name.clone())].into())
            });
        }
        model
    }

    pub fn observed(&self) -> Observed<'_> {
        let view = ClusterView {
            spec: &self.spec,
            snapshot: &self.snapshot,
            error: self.api_is_away.then(|| ClusterError::Unreachable("a fault".into())),
        };
        let observed = Observed::new(
            self.now,
            self.leader_since,
            &self.hosts,
            &self.marks,
            [("default".into(), view)].into(),
            &self.probe,
            &self.registry,
        );
        Observed {
            healthy_since: self.healthy_since.clone(),
            callers: self.callers.clone(),
            ..observed
        }
    }

    pub fn pass_a_second(&mut self) {
        (self.now, self.seconds) = (HumanDuration::seconds(1).after(self.now), self.seconds + 1);
        self.run_power();
        self.age_members();
        let serving = self
            .snapshot
            .nodes
            .values()
            .filter(|node| node.is_serving() && node.labels.contains_key("version"))
            .count();
        self.fewest_in_service = self.fewest_in_service.map(|fewest| fewest.min(serving));
        self.api_is_away = self.fault(if self.api_is_away { 70 } else { 2 });
        let hosts: Vec<_> =
            self.hosts.values().map(|host| (host.facts.hostname.clone(), host.connected)).collect();
        for (name, connected) in hosts {
            let (is_off, now) = (self.off.contains(&name), self.now);
            self.host(&name).connected = !self.fault(if connected { 1 } else { 80 }) && !is_off;
            if is_off
                || self
                    .snapshot
                    .nodes
                    .get(name.as_str())
                    .is_some_and(|node| node.unreachable_since.is_some())
            {
                self.edit(&name, |node| {
                    // The taint outlasts the return by a moment.
                    node.unreachable_since = node
                        .unreachable_since
                        .filter(|_| !node.ready || is_off)
                        .or(is_off.then_some(now));
                    node.ready &= !is_off;
                });
            }
            if self.random.u32(..4) == 0 {
                let ready = self.installation(&name).running && !self.fault(3) && !is_off;
                let boot_id = self.host(&name).facts.boot_id.clone();
                self.edit(&name, |node| (node.ready, node.boot_id) = (ready, boot_id));
            }
            let (cordons, uncordons) = (self.fault(1), !self.fault(90));
            let Some(node) = self.snapshot.nodes.get(name.as_str()) else { continue };
            if node.is_serving() && !keeps_pods_off(node) && name.starts_with('n') && cordons {
                self.theirs.insert(node.name.clone());
                self.edit(&name, |node| node.unschedulable = true);
            } else if self.theirs.contains(&node.name)
                && node.annotations.is_empty()
                && !keeps_pods_off(node)
                && uncordons
            {
                self.theirs.remove(&node.name);
                self.edit(&name, |node| node.unschedulable = false);
            }
        }
    }

    /// `None` while the job cannot get through.
    pub fn perform(&mut self, job: &Job, leases: &BTreeMap<HostId, LeaseId>) -> Option<Report> {
        match &job.work {
            Work::Power(switch, action) => {
                return Some(Report::Power(self.call_fence_agent(job, switch, *action)));
            }
            Work::Agent(_, work) if job.id.as_str().starts_with("repair/") => {
                return self.apply_remedy(job, work);
            }
            Work::Agent(params, _) | Work::Join(params, _) => {
                return self.on_agent(job, params, leases);
            }
            Work::WriteJournal if self.hosts.get(&job.host).is_some_and(|host| host.connected) => {
                self.journals.insert(job.id.clone(), Report::Succeeded);
            }
            Work::WriteJournal => {}
            Work::OnPeer(by, ..) if !self.hosts[by].connected => return None,
            Work::OnPeer(_, _, AgentWork::RemoveMember(id)) => {
                self.etcd.members.retain(|_, member| member != id)
            }
            Work::Provision(machine) => {
                self.registry.machines.insert(job.host.clone(), (**machine).clone());
                return self.create(job, machine.name.as_str());
            }
            Work::DeleteMachine { or_revoke } => return self.destroy(job, *or_revoke),
            Work::DeleteMachineRecord => {
                if let Some(machine) = self.registry.machines.remove(&job.host) {
                    assert!(
                        !(machine.has_driver && self.hosts.contains_key(&job.host)),
                        "{machine:?} is leaked"
                    );
                    self.hosts.retain(|id, _| {
                        *id != job.host || machine.status != MachineStatus::Revoked
                    });
                }
                self.registry.drop_deleted_pools();
            }
            _ if self.api_is_away => return None,
            Work::Patch(_, patch) => self.patch(patch),
            Work::Drain(..) if self.fault(5) => return Some(Report::failed("a budget")),
            Work::Drain(node_ref, _) => self.drained.extend(
                self.snapshot
                    .nodes
                    .get(&node_ref.node)
                    .filter(|node| node.unschedulable)
                    .map(|node| node.name.clone()),
            ),
            Work::Deregister(node_ref, _) => {
                assert!(
                    self.off.contains(node_ref.node.as_str())
                        || !self.hosts.contains_key(&job.host)
                        || !self.installation(node_ref.node.as_str()).running,
                    "its kubelet would register the Node again"
                );
                self.snapshot.nodes.retain(|_, node| node.uid != node_ref.uid);
            }
            _ => {}
        }
        Some(Report::Succeeded)
    }

    /// A host that is in no cluster.
    pub fn boot(&mut self, id: &HostId, name: &str) {
        let facts = Facts {
            hostname: name.into(),
            machine_id: name.into(),
            boot_id: name.into(),
            hooks: ["change".into(), PREPARATION.into()].into(),
            installation: Some(Installation::default()),
            ..Default::default()
        };
        self.hosts.insert(
            id.clone(),
            Host { id: id.clone(), facts, connected: true, ..Default::default() },
        );
    }

    /// A creation is made once, and may fail after it has had its effect.
    fn create(&mut self, job: &Job, name: &str) -> Option<Report> {
        if self.registry.machines[&job.host].has_driver && !self.journals.contains_key(&job.id) {
            self.boot(&job.host, name);
            let report = if self.fault(20) { Report::failed("a fault") } else { Report::Succeeded };
            self.journals.insert(job.id.clone(), report);
        }
        Some(self.journals.get(&job.id).cloned().unwrap_or(Report::Succeeded))
            .filter(|_| !self.fault(30))
    }

    fn destroy(&mut self, job: &Job, or_revoke: bool) -> Option<Report> {
        let Some(machine) = self.registry.machines.get(&job.host).cloned() else {
            return Some(Report::Succeeded);
        };
        let serves = self
            .snapshot
            .nodes
            .get(&machine.name)
            .is_some_and(|node| node.is_serving() && !keeps_pods_off(node));
        assert!(!serves || or_revoke, "{} is deleted while it takes pods", machine.name);
        let fails = !machine.has_driver || self.fault(20);
        self.registry.set_status(
            &job.host,
            if fails && or_revoke { MachineStatus::Revoked } else { MachineStatus::Retiring },
        );
        self.hosts.retain(|id, _| fails || *id != job.host);
        Some(if fails && !or_revoke { Report::failed("a fault") } else { Report::Succeeded })
    }

    fn on_agent(
        &mut self,
        job: &Job,
        params: &StepParams,
        leases: &BTreeMap<HostId, LeaseId>,
    ) -> Option<Report> {
        let name =
            &*self.hosts.get(&job.host).filter(|host| host.connected)?.facts.hostname.clone();
        if !self.journals.contains_key(&job.id) && is_preparation(job) {
            let report = if self.fault(5) { Report::failed("a fault") } else { Report::Succeeded };
            self.journals.insert(job.id.clone(), report);
        }
        if !self.journals.contains_key(&job.id) {
            assert!(
                params.lease.is_some() && params.lease.as_ref() == leases.get(&job.host),
                "a step without its lease"
            );
            let has_no_pods = !name.starts_with('n')
                && (!self.snapshot.nodes.contains_key(name) || matches!(job.work, Work::Join(..)));
            if !has_no_pods && !self.registry.is_revoked(&job.host) {
                self.require_drained(name);
            }
            let succeeds = !self.fault(5);
            match &job.work {
                Work::Agent(_, AgentWork::Run { .. }) => self
                    .hook_runs
                    .entry((job.host.clone(), params.env["NODEROLL_ROLLOUT"].clone()))
                    .or_default()
                    .push(succeeds),
                _ if !succeeds => {}
                Work::Agent(_, AgentWork::Reboot(_)) => {
                    self.host(name).facts.boot_id = job.id.to_string()
                }
                Work::Agent(_, AgentWork::Stop { .. }) => self.installation(name).running = false,
                Work::Agent(_, AgentWork::Clean(_)) => self.installation(name).node_name = None,
                Work::Join(_, joining) => {
                    *self.installation(name) = Installation {
                        running: true,
                        node_name: Some(name.into()),
                        ..Default::default()
                    };
                    if joining.roles.etcd {
                        make_server(self.installation(name));
                        assert!(
                            self.etcd
                                .members
                                .insert(name.into(), MemberId(self.seconds + 3))
                                .is_none(),
                            "its old member is left"
                        );
                    }
                    self.register(
                        name,
                        vec![Taint {
                            key: HOLDING_TAINT.into(),
                            effect: "NoSchedule".into(),
                            ..Taint::default()
                        }],
                    );
                }
                _ => {}
            }
            let failure = if self.random.bool() {
                Report::failed("a fault")
            } else {
                Report::Unknown("a power cut".into())
            };
            self.journals
                .insert(job.id.clone(), if succeeds { Report::Succeeded } else { failure });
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
            "it lifted a person's cordon from {:?}",
            self.snapshot.nodes[&patch.node]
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

    pub fn register(&mut self, name: &str, taints: Vec<Taint>) {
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

    pub fn edit(&mut self, name: &str, change: impl FnOnce(&mut Node)) {
        let Some(node) = self.snapshot.nodes.get_mut(name) else { return };
        let before = node.clone();
        change(node);
        if *node != before {
            self.versions += 1;
            node.resource_version = self.versions.to_string();
        }
        if !node.unschedulable && !keeps_pods_off(node) {
            let label = match self.racks.get(name) {
                Some(own) => node.labels.get("rack").filter(|rack| *rack == own),
                None => node.labels.get("version"),
            };
            assert!(label.is_some(), "it takes pods without its labels");
            self.drained.remove(name);
        }
    }

    pub fn require_drained(&self, name: &str) {
        assert!(self.drained.contains(name), "{name} is changed, and is not drained");
    }

    pub fn host(&mut self, name: &str) -> &mut Host {
        if self.hosts.contains_key(name) {
            return self.hosts.get_mut(name).unwrap();
        }
        self.hosts.values_mut().find(|host| host.facts.hostname == name).unwrap()
    }

    pub fn installation(&mut self, name: &str) -> &mut Installation {
        self.host(name).facts.installation.as_mut().unwrap()
    }

    pub fn fault(&mut self, percent: u32) -> bool {
        self.faulty && self.random.u32(..100) < percent
    }
}

pub fn keeps_pods_off(node: &Node) -> bool {
    node.taints.iter().any(|taint| taint.effect == "NoSchedule")
}
