//! Which host runs which Node, decided on evidence and never on a hostname alone.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};

use crate::host::Host;
use crate::kube::Node;
use crate::{ClusterName, HostId, NodeName};

#[derive(Clone, Debug, Default)]
pub struct Bindings<'a> {
    nodes: HashMap<&'a HostId, (ClusterName, &'a Node)>,
    hosts: BTreeMap<ClusterName, HashMap<&'a NodeName, Binding<'a>>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Binding<'a> {
    Bound(&'a HostId),
    /// These hosts match the Node, or the one host matches other Nodes too.
    Ambiguous(Vec<&'a HostId>),
}

impl<'a> Bindings<'a> {
    pub fn of<'b>(
        hosts: impl IntoIterator<Item = &'a Host>,
        nodes: impl IntoIterator<Item = (&'b ClusterName, &'a Node)>,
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
                    bindings.nodes.insert(&host.id, (cluster.clone(), node));
                    Binding::Bound(&host.id)
                }
                _ => Binding::Ambiguous(claimants.iter().map(|(host, _)| &host.id).collect()),
            };
            let roomy = || HashMap::with_capacity(nodes.len());
            bindings.hosts.entry(cluster.clone()).or_insert_with(roomy).insert(&node.name, claim);
        }
        bindings
    }

    pub fn node_of(&self, host: &HostId) -> Option<(&ClusterName, &'a Node)> {
        self.nodes.get(host).map(|(cluster, node)| (cluster, *node))
    }

    pub fn binding_of(&self, cluster: &ClusterName, node: &NodeName) -> Option<&Binding<'a>> {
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
            .map(|host| bindings.node_of(&host.id).map(|(_, node)| node.name.to_string()))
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
