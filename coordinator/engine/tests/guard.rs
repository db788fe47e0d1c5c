//! The guard, in states of a control plane that are hard to hold still in the lab.

#![cfg(test)]

use std::collections::BTreeMap;

use jiff::Timestamp;
use noderoll_engine::cluster::{Node, Snapshot};
use noderoll_engine::host::{Facts, Host, Installation, Marks, Storage};
use noderoll_engine::job::{Reports, Work};
use noderoll_engine::pools::{Estate, Machine};
use noderoll_engine::rollout::{Lease, Memory, Part, Rollout, Stage, Task, Turn};
use noderoll_engine::servers::{
    ApiServer, ApiSurvey, EtcdId, Listing, MemberId, Survey, Testimony,
};
use noderoll_engine::spec::{ClusterSpec, Document, read};
use noderoll_engine::world::ClusterView;
use noderoll_engine::{HostId, Span, Wait, World, plan, tick};

/// Healthy servers `cp1`, `cp2` and so on.
#[derive(Default)]
struct Servers {
    hosts: BTreeMap<HostId, Host>,
    snapshot: Snapshot,
    survey: Survey,
    spec: ClusterSpec,
    marks: Marks,
    estate: Estate,
}

impl Servers {
    fn new(count: u64) -> Self {
        let (mut servers, mut api) = (Self::default(), ApiSurvey::default());
        let members: Vec<_> = (1..=count)
            .map(|id| Listing {
                id: MemberId(id),
                name: format!("cp{id}"),
                peer_urls: vec![format!("https://cp{id}:2380")],
                ..Default::default()
            })
            .collect();
        for Listing { id, name, .. } in &members {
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
            servers.survey.etcd.insert(
                name.into(),
                Ok(Testimony {
                    etcd: EtcdId(7),
                    member: *id,
                    members: members.clone(),
                    ..Default::default()
                }),
            );
            api.servers.push(ApiServer { address: name.clone(), ..Default::default() });
        }
        servers.survey.clusters.insert("default".into(), Ok(api));
        servers
    }

    fn installation(&mut self, name: &str) -> &mut Installation {
        self.hosts.get_mut(name).unwrap().facts.installation.as_mut().unwrap()
    }

    fn silence(&mut self, name: &str) {
        self.survey.etcd.insert(name.into(), Err("it does not answer".into()));
    }

    fn world(&self) -> World<'_> {
        let clusters = [(
            "default".into(),
            ClusterView { spec: &self.spec, snapshot: &self.snapshot, trouble: None },
        )];
        World::new(
            self.survey.began_at,
            Timestamp::UNIX_EPOCH,
            &self.hosts,
            &self.marks,
            clusters.into(),
            &self.survey,
            &self.estate,
        )
    }

    /// A run for `cp1`, and the messages of its plan.
    fn plan(&self, spec: &str) -> (Rollout, String) {
        let file = format!(
            "{{apiVersion: noderoll/v1, kind: Rollout, metadata: {{name: r}}, spec: {{nodes: {{names: [cp1]}}, {spec}}}}}"
        );
        let Document::Rollout(name, spec) = read(&file).unwrap().remove(0) else {
            panic!("{file}")
        };
        let plan = plan::plan(&name, &spec, None, &[], &self.world());
        (
            Rollout::new(name, 1, *spec, plan.turns, "", Timestamp::UNIX_EPOCH),
            format!("{:?}", plan.findings),
        )
    }

    /// Whether the guard keeps `cp1`, which is half changed, from its next task. If not, that task starts.
    fn holds_back(&self, spec: &str, part: Part, task: Task) -> bool {
        let mut runs = vec![self.plan(spec).0];
        let memory = Memory { changed: true, ..Memory::default() };
        let (lease, machine) =
            (Some(Lease { cluster: "default".into(), extra: false }), Some(Machine::default()));
        runs[0].turns[0] = Turn {
            stage: Stage::Active,
            todo: [task].into(),
            part,
            memory,
            lease,
            machine,
            ..runs[0].turns[0].clone()
        };
        let tick = tick::tick(&mut runs, &self.world(), &Reports::new());
        let is_held_back = matches!(tick.waits.get(&(0, 0)), Some(Wait::Guard(_)));
        assert_ne!(
            tick.jobs.iter().any(|job| matches!(job.work, Work::Agent(..) | Work::Destroy { .. })),
            is_held_back,
            "{:?}",
            runs[0].turns
        );
        is_held_back
    }
}

const REBOOT: &str = "steps: [{reboot: Always}]";

#[test]
fn a_half_changed_server_goes_on_unasked_only_once_its_etcd_has_stopped() {
    let mut servers = Servers::new(3);
    ["cp1", "cp2"].into_iter().for_each(|name| servers.silence(name));
    servers.survey.clusters.clear();
    assert!(servers.holds_back(REBOOT, Part::Selected, Task::Step(0)));
    servers.survey.stopped.insert("cp1".into());
    assert!(!servers.holds_back(REBOOT, Part::Selected, Task::Step(0)));
}

#[test]
fn the_wait_for_a_member_does_not_run_out() {
    let mut servers = Servers::new(3);
    servers.silence("cp2");
    servers.survey.began_at = Span::minutes(24 * 60).after(servers.survey.began_at);
    assert!(servers.holds_back(REBOOT, Part::Selected, Task::Step(0)));
}

#[test]
fn a_server_that_was_given_up_is_not_deleted_while_quorum_needs_it() {
    let mut servers = Servers::new(3);
    assert!(!servers.holds_back("method: Remove", Part::Scrap, Task::Destroy));
    servers.silence("cp2");
    assert!(servers.holds_back("method: Remove", Part::Scrap, Task::Destroy));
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
    servers.survey.etcd.values_mut().flatten().for_each(|said| said.members[2].learner = true);
    assert!(servers.plan("method: Remove").1.contains("etcd would have one member"));
}

#[test]
fn an_etcd_service_on_a_node_leaves_only_by_hooks() {
    let mut servers = Servers::new(3);
    assert_eq!(servers.plan("method: Rejoin").1, "[]");
    servers.installation("cp1").etcd_service = true;
    assert!(servers.plan("method: Rejoin").1.contains("only your hooks know"));
}
