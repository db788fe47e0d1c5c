//! The guard, in states of a control plane that are hard to hold still in the lab.

#![cfg(test)]

use std::collections::BTreeMap;

use jiff::Timestamp;
use noderoll_engine::host::{Facts, Host, Installation, Marks, Storage};
use noderoll_engine::job::{Reports, Work};
use noderoll_engine::kube::{Node, Snapshot};
use noderoll_engine::lifecycle::{Action, Change, Cursor, NodeLease, Removal, State, Status, Task};
use noderoll_engine::observed::ClusterView;
use noderoll_engine::probe::{
    ApiProbe, ApiServer, ControlPlaneProbe, EtcdId, EtcdMember, EtcdStatus, MemberId,
};
use noderoll_engine::reconcile::reconcile;
use noderoll_engine::registry::PoolRegistry;
use noderoll_engine::run::Run;
use noderoll_engine::spec::{ClusterSpec, Document, read};
use noderoll_engine::{HostId, HumanDuration, Observed, Wait, plan};

/// Healthy servers `cp1`, `cp2` and so on.
#[derive(Default)]
struct Servers {
    hosts: BTreeMap<HostId, Host>,
    snapshot: Snapshot,
    probe: ControlPlaneProbe,
    spec: ClusterSpec,
    marks: Marks,
    registry: PoolRegistry,
}

impl Servers {
    fn new(count: u64) -> Self {
        let (mut servers, mut api) = (Self::default(), ApiProbe::default());
        let members: Vec<_> = (1..=count)
            .map(|id| EtcdMember {
                id: MemberId(id),
                name: format!("cp{id}"),
                peer_urls: vec![format!("https://cp{id}:2380")],
                ..Default::default()
            })
            .collect();
        for EtcdMember { id, name, .. } in &members {
            let storage = Storage::Etcd(vec!["https://127.0.0.1:2379".into()]);
            let installation = Installation {
                control_plane: true,
                etcd: true,
                node_name: Some(name.into()),
                storage,
                ..Default::default()
            };
            let facts = Facts {
                hostname: name.clone(),
                machine_id: name.clone(),
                installation: Some(installation),
                ..Default::default()
            };
            servers.hosts.insert(
                name.into(),
                Host { id: name.into(), facts, connected: true, ..Default::default() },
            );
            servers.snapshot.nodes.insert(
                name.into(),
                Node {
                    name: name.into(),
                    machine_id: name.clone(),
                    ready: true,
                    ..Default::default()
                },
            );
            servers.probe.etcd.insert(
                name.into(),
                Ok(EtcdStatus {
                    etcd: EtcdId(7),
                    member: *id,
                    members: members.clone(),
                    ..Default::default()
                }),
            );
            api.servers.push(ApiServer { address: name.clone(), ..Default::default() });
        }
        servers.probe.clusters.insert("default".into(), Ok(api));
        servers
    }

    fn installation(&mut self, name: &str) -> &mut Installation {
        self.hosts.get_mut(name).unwrap().facts.installation.as_mut().unwrap()
    }

    fn silence(&mut self, name: &str) {
        self.probe.etcd.insert(name.into(), Err("it does not answer".into()));
    }

    fn observed(&self) -> Observed<'_> {
        let clusters = [(
            "default".into(),
            ClusterView { spec: &self.spec, snapshot: &self.snapshot, error: None },
        )];
        Observed::new(
            self.probe.began_at,
            Timestamp::UNIX_EPOCH,
            &self.hosts,
            &self.marks,
            clusters.into(),
            &self.probe,
            &self.registry,
        )
    }

    /// A run for `cp1`, and the messages of its plan.
    fn plan(&self, spec: &str) -> (Run, String) {
        let file = format!(
            "{{apiVersion: noderoll/v1, kind: Rollout, metadata: {{name: r}}, spec: {{nodes: {{names: [cp1]}}, {spec}}}}}"
        );
        let Document::Rollout(name, spec) = read(&file).unwrap().remove(0) else {
            panic!("{file}")
        };
        let plan = plan::plan(&name, &spec, None, &[], &self.observed()).unwrap();
        (
            Run::new(name, 1, *spec, plan.operations, "", Timestamp::UNIX_EPOCH),
            format!("{:?}", plan.findings),
        )
    }

    /// Whether the guard keeps `cp1`, which is half changed, from its next task. If not, that task starts.
    fn holds_back(&self, spec: &str, action: Action, task: Task) -> bool {
        let mut runs = vec![self.plan(spec).0];
        let op = &mut runs[0].operations[0];
        op.action = action;
        op.machine = Some(Box::default());
        *op = op.clone().with_status(half_changed(task));
        let effects = reconcile(&mut runs, &self.observed(), &Reports::new());
        let is_held_back = matches!(effects.standing.waits.get(&(0, 0)), Some(Wait::Guard(_)));
        assert_ne!(
            effects
                .standing
                .jobs()
                .any(|job| matches!(job.work, Work::Agent(..) | Work::DeleteMachine { .. })),
            is_held_back,
            "{:?}",
            runs[0].operations
        );
        is_held_back
    }
}

fn half_changed(task: Task) -> Status {
    Status {
        state: State::Running(Cursor { tasks: [task].into(), started: None }),
        lease: Some(NodeLease { cluster: "default".into(), is_extra: false }),
        has_changed_host: true,
        ..Status::default()
    }
}

const REBOOT: &str = "steps: [{reboot: Always}]";

#[test]
fn a_half_changed_server_goes_on_unasked_only_once_its_etcd_has_stopped() {
    let mut servers = Servers::new(3);
    ["cp1", "cp2"].into_iter().for_each(|name| servers.silence(name));
    servers.probe.clusters.clear();
    assert!(servers.holds_back(REBOOT, Action::InPlace(Change::Steps), Task::Step(0)));
    servers.probe.stopped.insert("cp1".into());
    assert!(!servers.holds_back(REBOOT, Action::InPlace(Change::Steps), Task::Step(0)));
}

#[test]
fn the_wait_for_a_member_does_not_run_out() {
    let mut servers = Servers::new(3);
    servers.silence("cp2");
    servers.probe.began_at = HumanDuration::minutes(24 * 60).after(servers.probe.began_at);
    assert!(servers.holds_back(REBOOT, Action::InPlace(Change::Steps), Task::Step(0)));
}

#[test]
fn a_server_that_was_given_up_is_not_deleted_while_quorum_needs_it() {
    let mut servers = Servers::new(3);
    assert!(!servers.holds_back(
        "method: Remove",
        Action::Remove(Removal::Unreachable),
        Task::DeleteMachine
    ));
    servers.silence("cp2");
    assert!(servers.holds_back(
        "method: Remove",
        Action::Remove(Removal::Unreachable),
        Task::DeleteMachine
    ));
}

#[test]
fn one_server_on_sqlite_does_not_hide_the_etcd_of_the_rest() {
    let mut servers = Servers::new(3);
    servers.installation("cp2").storage = Storage::Sql;
    servers.silence("cp2");
    assert!(servers.plan("method: Rejoin").1.contains("etcd needs 2 of its 3 voters"));
}

#[test]
fn a_learner_does_not_make_up_for_a_voter() {
    let mut servers = Servers::new(3);
    servers.probe.etcd.values_mut().flatten().for_each(|said| said.members[2].learner = true);
    assert!(servers.plan("method: Remove").1.contains("etcd would have one member"));
}

#[test]
fn an_agents_word_alone_gets_it_no_servers_credentials() {
    let mut servers = Servers::new(3);
    servers.probe.clusters.values_mut().flatten().for_each(|api| drop(api.servers.remove(0)));
    assert!(servers.plan("method: Rejoin").1.contains("only its agent says that cp1 is a server"));
    let node = servers.snapshot.nodes.get_mut("cp1").unwrap();
    node.labels.insert("node-role.kubernetes.io/control-plane".into(), String::new());
    assert_eq!(servers.plan("method: Rejoin").1, "[]");
}

#[test]
fn an_etcd_service_on_a_node_leaves_only_by_hooks() {
    let mut servers = Servers::new(3);
    assert_eq!(servers.plan("method: Rejoin").1, "[]");
    servers.installation("cp1").etcd_service = true;
    assert!(servers.plan("method: Rejoin").1.contains("only your hooks know"));
}

#[test]
fn a_founder_that_started_afresh_is_told_from_the_cluster_though_its_id_is_the_same() {
    let afresh = |founder: u64| {
        let mut servers = Servers::new(3);
        for status in servers.probe.etcd.values_mut().flatten() {
            let is_founder = status.member == MemberId(founder);
            status.members.retain(|member| (member.id == MemberId(founder)) == is_founder);
            status.raft_index = if is_founder { 9 } else { 5 };
        }
        servers
    };
    assert!(afresh(3).holds_back(REBOOT, Action::InPlace(Change::Steps), Task::Step(0)));

    let mut runs = vec![Servers::new(3).plan(REBOOT).0];
    let op = &mut runs[0].operations[0];
    let mut status = half_changed(Task::VerifyControlPlane);
    status.saved.etcd.id = Some(EtcdId(7));
    *op = op.clone().with_status(status);
    reconcile(&mut runs, &afresh(1).observed(), &Reports::new());
    let after = format!("{:?}", runs[0].operations[0]);
    assert!(after.contains("it has founded a cluster of its own"), "{after}");
}
