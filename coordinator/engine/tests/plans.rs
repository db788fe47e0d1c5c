//! What a plan says of the labels and the volumes of its nodes.

#![cfg(test)]

use std::collections::BTreeMap;

use jiff::Timestamp;
use noderoll_engine::draft::{Draft, Intent, PoolCommand};
use noderoll_engine::finding::Severity;
use noderoll_engine::host::{Facts, Host, Installation};
use noderoll_engine::kube::{Node, NodeTerm, Snapshot, Volume};
use noderoll_engine::observed::ClusterView;
use noderoll_engine::plan::Plan;
use noderoll_engine::registry::{Actor, Machine, PoolRegistry};
use noderoll_engine::spec::{ClusterSpec, Document, read};
use noderoll_engine::{HostId, Observed, node_patch};

/// A cluster of w1, w2 and so on, beside an empty cluster `other` and the host `spare`.
#[derive(Default)]
struct World {
    hosts: BTreeMap<HostId, Host>,
    snapshot: Snapshot,
    registry: PoolRegistry,
}

impl World {
    /// Each node's labels are written `KEY=VALUE KEY=VALUE`.
    fn of(nodes: &[&str]) -> Self {
        let mut world = Self::default();
        world.enrol("spare", None);
        for (labels, number) in nodes.iter().zip(1..) {
            let name = format!("w{number}");
            let node_name = Some(name.as_str().into());
            world.enrol(&name, Some(Installation { node_name, ..Default::default() }));
            let pairs = labels.split(' ').filter_map(|label| label.split_once('='));
            let node = Node {
                name: name.as_str().into(),
                machine_id: name,
                labels: pairs.map(|(key, value)| (key.into(), value.into())).collect(),
                ready: true,
                ..Default::default()
            };
            world.snapshot.nodes.insert(node.name.clone(), node);
        }
        world
    }

    fn enrol(&mut self, name: &str, installation: Option<Installation>) {
        let facts = Facts {
            machine_id: name.into(),
            hostname: name.into(),
            installation,
            ..Default::default()
        };
        let host = Host { id: name.into(), facts, connected: true, ..Default::default() };
        self.hosts.insert(name.into(), host);
    }

    fn with_volume(mut self, name: &str, path: Option<&str>, selector: &str) -> Self {
        let term = selector.parse().ok().map(|labels| NodeTerm { labels, name: Vec::new() });
        let (path, affinity) = (path.map(str::to_owned), Vec::from_iter(term));
        self.snapshot.volumes.insert(name.into(), Volume { path, affinity, ..Default::default() });
        self
    }

    fn plan(&self, spec: &str) -> Plan {
        self.plan_of("Rollout", spec)
    }

    fn plan_of(&self, kind: &str, spec: &str) -> Plan {
        let (cluster, empty) = (ClusterSpec::default(), Snapshot::default());
        let clusters = [("default", &self.snapshot), ("other", &empty)].map(|(name, snapshot)| {
            (name.into(), ClusterView { spec: &cluster, snapshot, error: None })
        });
        let (now, (marks, probe)) = (Timestamp::UNIX_EPOCH, Default::default());
        let observed =
            Observed::new(now, now, &self.hosts, &marks, clusters.into(), &probe, &self.registry);
        let head = "apiVersion: noderoll/v1, metadata: {name: r}";
        let file = format!("{{{head}, kind: {kind}, spec: {{{spec}}}}}");
        let admin = Actor { name: "admin".into(), is_admin: true };
        let mut draft = Draft::new(&self.registry, &[], &admin, false);
        let intent = match read(&file).unwrap().remove(0) {
            Document::Rollout(name, spec) => Intent::Rollout(name, spec),
            Document::Pool(name, spec) => {
                let template = Intent::Template(spec.template.clone(), Default::default());
                draft.propose(&template, &observed).unwrap();
                Intent::Pool(name, PoolCommand::Declare(spec))
            }
            other => panic!("{other:?}"),
        };
        draft.propose(&intent, &observed).unwrap().plan
    }
}

fn said(plan: &Plan, severity: Severity) -> String {
    let found = plan.findings.iter().filter(|finding| finding.severity == severity);
    found.map(|it| format!("{}: {}", it.check, it.message)).collect::<Vec<_>>().join("\n")
}

fn refusals(plan: &Plan) -> String {
    said(plan, Severity::Blocker)
}

fn waves(plan: &Plan) -> Vec<String> {
    let mut waves = plan.waves.clone();
    waves.iter_mut().for_each(|wave| wave.sort());
    waves.iter().map(|wave| wave.iter().map(ToString::to_string).collect()).collect()
}

const AT_ONCE: &str = "canary: {count: 0}, batches: {}, maxUnavailable: 4";

#[test]
fn a_label_that_no_selected_node_has_is_refused_with_the_nearest() {
    let labels = "topology.kubernetes.io/zone=a topology.kubernetes.io/region=b rack=1";
    let world = World::of(&[labels, labels, "room=1"]);
    for (typed, hint) in [
        ("zone", "; did you mean topology.kubernetes.io/zone?"),
        ("topology.kubernetes.io/zones", "; did you mean topology.kubernetes.io/zone?"),
        ("failure-domain.beta.kubernetes.io/zone", "; did you mean topology.kubernetes.io/zone?"),
        ("Rack", "; did you mean rack?"),
        ("room", ""),
    ] {
        let plan = world
            .plan(&format!("method: Rejoin, nodes: {{names: [w1, w2]}}, oneAtATimeBy: {typed}"));
        let expected = format!(
            "no-such-label: no selected node has the label {typed} of `oneAtATimeBy`{hint}"
        );
        assert_eq!(refusals(&plan), expected);
    }
    assert_eq!(
        world.plan("method: Rejoin, nodes: {names: [w1, w2]}, oneAtATimeBy: rack").findings,
        []
    );
}

#[test]
fn nodes_without_the_label_go_alone_and_are_named() {
    let plan = World::of(&["rack=a", "", "rack=a", ""])
        .plan(&format!("method: Rejoin, oneAtATimeBy: rack, {AT_ONCE}"));
    assert_eq!(refusals(&plan), "");
    assert!(said(&plan, Severity::Warning).ends_with("will be changed one at a time: w2; w4"));
    assert_eq!(waves(&plan), ["w2", "w4", "w1w3"]);
}

#[test]
fn a_pool_that_shrinks_keeps_to_its_label() {
    let mut world = World::of(&["rack=a", "rack=b", "rack=a", "rack=b"]);
    for name in ["w1", "w2", "w3", "w4"] {
        let (cluster, pool) = ("default".into(), Some("r".into()));
        let machine = Machine { name: name.into(), cluster, pool, ..Default::default() };
        world.registry.machines.insert(name.into(), machine);
    }
    let by = |label| {
        let spec = format!("template: t, count: 0, rollout: {{oneAtATimeBy: {label}, {AT_ONCE}}}");
        world.plan_of("NodePool", &spec)
    };
    assert_eq!(waves(&by("rack")), ["w2w4", "w1w3"]);
    assert!(refusals(&by("rak")).ends_with("did you mean rack?"));
}

const REPLACE: &str = "method: Replace, overrides: {w1: {replacement: spare}}";
const RENAME: &str = "method: Rejoin, nodes: {names: [w1]}, overrides: {w1: {name: w9}}";
const KEEP: &str = "keep: [{volume: pv}]";
const DISCARD: &str = "discard: [{volume: pv}]";

fn topolvm() -> World {
    World::of(&["topology.topolvm.io/node=w1 zone=a", "topology.topolvm.io/node=w2 zone=a"])
        .with_volume("pv", None, "topology.topolvm.io/node=w1,zone=a")
        .with_volume("elsewhere", None, "topology.topolvm.io/node=w2")
        .with_volume("zonal", None, "zone=a")
        .with_volume("nfs", None, "")
}

#[test]
fn a_volume_of_any_kind_that_only_this_node_satisfies_needs_a_decision() {
    let world = topolvm();
    let rejoin = "method: Rejoin, nodes: {names: [w1]}";
    for harmless in [rejoin, "method: Remove, nodes: {names: [w1]}"] {
        let plan = world.plan(harmless);
        let listed: Vec<_> = plan.volumes.iter().map(|it| (&*it.name, &*it.path)).collect();
        assert_eq!((refusals(&plan).as_str(), listed), ("", vec![("pv", "")]));
    }
    for (change, harm) in [
        (
            format!("{rejoin}, steps: [{{reinstall: {{}}}}]"),
            "reinstalling w1 may destroy volume pv",
        ),
        (format!("{rejoin}, moveTo: {{cluster: other}}"), "volume pv would go with w1"),
        (REPLACE.to_owned(), "volume pv would stay on w1"),
    ] {
        let refused = refusals(&world.plan(&change));
        assert!(refused.starts_with(&format!("local-data: {harm}")), "{refused}");
        assert_eq!(refusals(&world.plan(&format!("{change}, {KEEP}"))), "");
        let discarded = world.plan(&format!("{change}, {DISCARD}"));
        assert_eq!(refusals(&discarded), "");
        assert!(said(&discarded, Severity::Warning).contains("cannot erase it from w1"));
    }
}

#[test]
fn a_rename_strands_a_volume_whose_driver_goes_by_the_name() {
    assert!(refusals(&topolvm().plan(&format!("{RENAME}, {KEEP}"))).starts_with("stranded-volume"));
    assert_eq!(refusals(&topolvm().plan(&format!("{RENAME}, {DISCARD}"))), "");

    let by_id =
        World::of(&["openebs.io/nodeid=7", ""]).with_volume("pv", None, "openebs.io/nodeid=7");
    assert!(refusals(&by_id.plan(RENAME)).contains("may not know w1 under a new name"));
    assert_eq!(refusals(&by_id.plan(&format!("{RENAME}, {KEEP}"))), "");
}

#[test]
fn replacing_a_host_that_is_off_needs_a_decision_too() {
    let mut world = World::of(&["disk=1", ""]).with_volume("pv", Some("/srv/pv"), "disk=1");
    world.hosts.get_mut("w1").unwrap().connected = false;
    world.snapshot.nodes.get_mut("w1").unwrap().ready = false;
    let change = format!("{REPLACE}, confirmedOff: [w1]");
    assert!(refusals(&world.plan(&change)).contains("volume pv would stay on w1"));
    assert_eq!(refusals(&world.plan(&format!("{change}, {KEEP}"))), "");
}

#[test]
fn a_replacement_gets_no_label_that_leads_to_the_old_hosts_data() {
    let inherited = |world: World| {
        let plan = world.plan(REPLACE);
        let metadata = plan.operations[0].saved.metadata.as_deref();
        let patch = node_patch::restore(&Node::default(), metadata, "r").unwrap();
        let keys = patch.labels.into_keys().filter(|key| !key.contains("exclude-from"));
        keys.collect::<Vec<_>>()
    };
    assert_eq!(inherited(topolvm()), ["zone"]);
    assert_eq!(inherited(World::of(&["topology.topolvm.io/node=w1 rack=c", ""])), ["rack"]);

    let world =
        World::of(&["openebs.io/nodeid=7 disk=ssd topology.kubernetes.io/zone=c", "disk=ssd"])
            .with_volume("zfs", None, "openebs.io/nodeid=7")
            .with_volume("cache", Some("/srv/cache"), "disk=ssd")
            .with_volume("zonal", None, "topology.kubernetes.io/zone=c");
    assert_eq!(inherited(world), ["disk", "topology.kubernetes.io/zone"]);

    let slots = World::of(&["row=a slot=1 team=x", "row=a slot=2", "row=b slot=1"]);
    assert_eq!(inherited(slots.with_volume("pv", Some("/srv/pv"), "row=a,slot=1")), ["team"]);
}

#[test]
fn two_volumes_on_one_path_share_their_fate() {
    let world = World::of(&["disk=1", ""])
        .with_volume("old", Some("/srv/data"), "disk=1")
        .with_volume("pv", Some("/srv//data/"), "disk=1");
    let discarding = |volumes| world.plan(&format!("method: Rejoin, discard: [{volumes}]"));
    assert_eq!(
        refusals(&discarding("{volume: old}")),
        "local-data: volumes old and pv are both /srv/data on w1, and only old is under `discard`"
    );
    assert!(refusals(&discarding("{volume: pv}")).contains("volumes pv and old"));
    for agreed in [discarding(""), discarding("{volume: old}, {volume: pv}")] {
        assert_eq!((refusals(&agreed).as_str(), agreed.volumes.len()), ("", 2));
    }
}
