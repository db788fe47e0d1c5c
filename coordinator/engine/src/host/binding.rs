//! Which host runs which Node, decided on evidence and never on a hostname alone.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use foldhash::{HashMap, HashMapExt};

use crate::host::Host;
use crate::kube::Node;
use crate::{ClusterName, HostId, NodeName};

#[derive(Clone, Debug, Default)]
pub struct Bindings {
    nodes: HashMap<HostId, (ClusterName, NodeName)>,
    hosts: BTreeMap<ClusterName, HashMap<NodeName, Binding>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Binding {
    Bound(HostId),
    /// These hosts match the Node, or the one host matches other Nodes too.
    Ambiguous(Vec<HostId>),
}

/// All that a binding goes by of a Node, apart from its name and its cluster.
pub fn evidence(node: &Node) -> (bool, &str, &str) {
    (node.ready, &node.machine_id, &node.boot_id)
}

impl Bindings {
    pub(crate) fn of<'a>(
        hosts: impl IntoIterator<Item = &'a Host>,
        nodes: impl IntoIterator<Item = (&'a ClusterName, &'a Node)>,
    ) -> Self {
        let nodes: Vec<_> = nodes.into_iter().collect();
        let (by_name, by_machine) = (OnceCell::new(), OnceCell::new());
        let by_name = || by_name.get_or_init(|| places_by(&nodes, |node| node.name.as_str()));
        let by_machine = || by_machine.get_or_init(|| places_by(&nodes, |node| &node.machine_id));

        let mut claims: Vec<Vec<(&Host, usize)>> = vec![Vec::new(); nodes.len()];
        for host in hosts {
            let candidates = match host
                .facts
                .installation
                .as_ref()
                .map(|installed| (&installed.node_name, installed.running))
            {
                Some((Some(name), _)) => by_name().get(name.as_str()),
                Some((None, true)) => by_machine().get(host.facts.machine_id.as_str()),
                Some((None, false)) | None => None,
            };
            let places = candidates.into_iter().flatten();
            let mut matches: Vec<_> = places
                .map(|&place| (place, nodes[place].1))
                .filter(|(_, node)| same_machine(host, node))
                .collect();
            // A Node left behind in another cluster, or under an old name, stopped at an earlier boot or is not Ready.
            narrow(&mut matches, |(_, node)| node.boot_id == host.facts.boot_id);
            narrow(&mut matches, |(_, node)| node.ready);
            matches.iter().for_each(|(place, _)| claims[*place].push((host, matches.len())));
        }

        let mut bindings = Self { nodes: HashMap::with_capacity(nodes.len()), ..Self::default() };
        for ((cluster, node), mut claimants) in nodes.iter().copied().zip(claims) {
            // A host that was enrolled anew leaves a silent record of itself behind.
            narrow(&mut claimants, |(host, _)| host.connected);
            let claim = match claimants[..] {
                [] => continue,
                [(host, 1)] => {
                    bindings.nodes.insert(host.id.clone(), (cluster.clone(), node.name.clone()));
                    Binding::Bound(host.id.clone())
                }
                _ => {
                    Binding::Ambiguous(claimants.iter().map(|(host, _)| host.id.clone()).collect())
                }
            };
            let roomy = || HashMap::with_capacity(nodes.len());
            bindings
                .hosts
                .entry(cluster.clone())
                .or_insert_with(roomy)
                .insert(node.name.clone(), claim);
        }
        bindings
    }

    pub fn node_of(&self, host: &HostId) -> Option<&(ClusterName, NodeName)> {
        self.nodes.get(host)
    }

    pub fn binding_of(&self, cluster: &ClusterName, node: &NodeName) -> Option<&Binding> {
        self.hosts.get(cluster)?.get(node)
    }
}

fn places_by<'a>(
    nodes: &[(&ClusterName, &'a Node)],
    key: impl Fn(&'a Node) -> &'a str,
) -> HashMap<&'a str, Vec<usize>> {
    let mut places: HashMap<_, Vec<_>> = HashMap::with_capacity(nodes.len());
    for (place, (_, node)) in nodes.iter().enumerate() {
        places.entry(key(node)).or_default().push(place);
    }
    places
}

pub(crate) fn same_machine(host: &Host, node: &Node) -> bool {
    let agree = |ours: &str, theirs: &str| !ours.is_empty() && ours == theirs;
    agree(&host.facts.machine_id, &node.machine_id) || agree(&host.facts.boot_id, &node.boot_id)
}

/// Keeps the preferred items, unless there are none.
fn narrow<T>(items: &mut Vec<T>, preferred: impl Fn(&T) -> bool) {
    if items.len() > 1 && items.iter().any(&preferred) {
        items.retain(preferred);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::{Facts, Installation};

    fn host(id: &str, machine: &str, certificate: Option<&str>) -> Host {
        let installation = Installation {
            running: true,
            node_name: certificate.map(Into::into),
            ..Default::default()
        };
        let facts = Facts {
            hostname: "W1.EXAMPLE".into(),
            machine_id: machine.into(),
            installation: Some(installation),
            ..Default::default()
        };
        Host { id: id.into(), facts, connected: true, ..Default::default() }
    }

    fn bind(hosts: &[Host], nodes: &[(&str, &str)]) -> Vec<Option<String>> {
        let cluster = ClusterName::from("default");
        let node = |&(name, machine): &(&str, &str)| Node {
            name: name.into(),
            machine_id: machine.into(),
            boot_id: "b".into(),
            ..Default::default()
        };
        let nodes: Vec<Node> = nodes.iter().map(node).collect();
        let bindings = Bindings::of(hosts, nodes.iter().map(|node| (&cluster, node)));
        hosts
            .iter()
            .map(|host| bindings.node_of(&host.id).map(|(_, node)| node.to_string()))
            .collect()
    }

    #[test]
    fn the_kubelets_certificate_tells_clones_apart_whatever_their_hostnames() {
        let hosts = [host("a", "m", Some("one")), host("b", "m", Some("two"))];
        assert_eq!(
            bind(&hosts, &[("one", "m"), ("two", "m")]),
            [Some("one".into()), Some("two".into())]
        );
    }

    #[test]
    fn a_change_to_a_node_that_leaves_its_evidence_alone_changes_no_binding() {
        let (mut random, cluster) = (fastrand::Rng::with_seed(5), ClusterName::from("default"));
        let mut hosts = ["a", "b"].map(|id| host(id, "x", None));
        let mut nodes = ["x", "y"].map(|name| Node { name: name.into(), ..Default::default() });
        for _ in 0..5000 {
            let (word, flag) = (["x", "y"][random.usize(..2)], random.bool());
            let host = &mut hosts[random.usize(..2)];
            match random.u8(..4) {
                0 => {
                    host.facts.installation.as_mut().unwrap().node_name = flag.then(|| word.into())
                }
                1 => host.facts.machine_id = word.into(),
                2 => host.facts.boot_id = word.into(),
                _ => host.connected = flag,
            }
            let (before, node) = (nodes.clone(), &mut nodes[random.usize(..2)]);
            match random.u8(..6) {
                0 => node.machine_id = word.into(),
                1 => node.boot_id = word.into(),
                2 => node.ready = flag,
                3 => node.unreachable = flag,
                4 => node.unschedulable = flag,
                _ => node.uid = word.into(),
            }
            if before.iter().map(evidence).eq(nodes.iter().map(evidence)) {
                let [old, new] = [&before, &nodes]
                    .map(|nodes| Bindings::of(&hosts, nodes.iter().map(|node| (&cluster, node))));
                assert_eq!((old.nodes, old.hosts), (new.nodes, new.hosts));
            }
        }
    }

    #[test]
    fn several_matches_bind_nothing() {
        assert_eq!(bind(&[host("a", "m", None)], &[("one", "m"), ("two", "m")]), [None]);
        assert_eq!(
            bind(&[host("a", "m", Some("one")), host("b", "m", Some("one"))], &[("one", "m")]),
            [None, None]
        );
    }

    #[test]
    fn a_name_without_the_machine_is_no_evidence() {
        assert_eq!(bind(&[host("a", "m", Some("one"))], &[("one", "other")]), [None]);
        assert_eq!(bind(&[host("a", "", Some("one"))], &[("one", "")]), [None]);
    }

    #[test]
    fn a_stale_enrolment_yields_to_the_live_one() {
        let stale = Host { connected: false, ..host("a", "m", Some("one")) };
        assert_eq!(
            bind(&[stale, host("b", "m", Some("one"))], &[("one", "m")]),
            [None, Some("one".into())]
        );
    }
}
