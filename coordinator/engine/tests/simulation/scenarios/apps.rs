//! What a script can say of a workload: its kind, and traits with commas between them.

use std::collections::BTreeSet;
use std::sync::Arc;

use noderoll_engine::NodeName;
use noderoll_engine::kube::{
    EmptyDir, HostPort, Kind, ObjectName, Owner, Placement, Pod, PodPhase, PodTerm, Spread,
    Toleration, Workload,
};

pub(super) const NAMESPACE: &str = "shop";
/// Each node of the model has a rack of its own.
pub(super) const RACK: &str = "rack";

#[derive(Clone)]
pub(super) struct App {
    pub owner: Owner,
    pub replicas: usize,
    /// The node of its first pod.
    pub home: NodeName,
    pub made: u32,
    pub evictions: usize,
    /// Its pods that start on these nodes are never ready.
    pub broken_on: BTreeSet<NodeName>,
    pub traits: Vec<String>,
    template: Pod,
}

impl App {
    pub fn new(kind: &str, name: &str, nodes: &[&str], traits: &str) -> Self {
        let (kind, object) = match kind {
            "deployment" => (Kind::Deployment, name.to_owned()),
            "daemonset" => (Kind::DaemonSet, name.to_owned()),
            "statefulset" => (Kind::StatefulSet, name.to_owned()),
            "cronjob" => (Kind::Job, format!("{name}-2900")),
            "custom" => (Kind::Other("Custom".into()), name.to_owned()),
            _ => panic!("there is no kind {kind}"),
        };
        let owner = Owner { kind, name: ObjectName::new(NAMESPACE, object) };
        let home = nodes.first().copied().unwrap_or_default();
        let traits: Vec<_> = traits.split(", ").filter(|it| !it.is_empty()).collect();
        let mut template = template(name, home, &traits);
        template.runs_once |= owner.kind == Kind::Job;
        Self {
            template: Pod { controller: Some(owner.clone()), ..template },
            owner,
            replicas: nodes.len(),
            home: home.into(),
            made: 0,
            evictions: 0,
            broken_on: BTreeSet::new(),
            traits: traits.into_iter().map(String::from).collect(),
        }
    }

    pub fn is(&self, word: &str) -> bool {
        self.traits.iter().any(|it| it == word)
    }

    /// The seconds from a pod's start until it is ready.
    pub fn start_time(&self) -> u64 {
        self.traits.iter().find_map(|it| it.strip_prefix("starts-in ")?.parse().ok()).unwrap_or(0)
    }

    pub fn crashes_on(&self, node: &NodeName) -> bool {
        self.is("crashing") || self.broken_on.contains(node)
    }

    pub fn can_come_back(&self) -> bool {
        self.is("nodeName") || !self.template.placement.tolerations.is_empty()
    }

    /// Those that the coordinator watches.
    pub fn objects(&self) -> Vec<(Owner, Workload)> {
        let workload = Workload {
            uid: self.owner.name.name.as_str().into(),
            replicas: self.replicas,
            node_name: self.is("nodeName").then(|| self.home.clone()),
            is_ordered: self.owner.kind == Kind::StatefulSet,
            has_no_retry_left: self.is("no-retry"),
            ..Workload::default()
        };
        let name = self.owner.name.sibling(&self.template.labels["app"]);
        let schedule = Owner { kind: Kind::CronJob, name };
        match self.owner.kind {
            Kind::Other(_) => Vec::new(),
            Kind::Job => vec![
                (self.owner.clone(), Workload { controller: Some(schedule.clone()), ..workload }),
                (schedule, Workload::default()),
            ],
            _ => vec![(self.owner.clone(), workload)],
        }
    }

    pub fn new_pod(&mut self) -> Pod {
        self.made += 1;
        let name = format!("{}-{}", self.template.labels["app"], self.made);
        Pod {
            uid: name.as_str().into(),
            name: self.owner.name.sibling(&name),
            ..self.template.clone()
        }
    }
}

fn template(name: &str, home: &str, traits: &[&str]) -> Pod {
    let (mut pod, mut rules) = (Pod::default(), Placement::default());
    let pods_of = |app: &str| PodTerm {
        pods: format!("app={app}").parse().unwrap(),
        namespaces: vec![NAMESPACE.into()],
        topology: RACK.into(),
    };
    for words in traits {
        match words.split([' ', '=']).collect::<Vec<_>>()[..] {
            ["tolerates", "everything"] => rules.tolerations.push(Toleration::default()),
            ["tolerates", effect] => {
                rules.tolerations.push(Toleration { effect: effect.into(), ..Default::default() });
            }
            ["pinned"] => _ = rules.node_selector.insert(RACK.into(), home.into()),
            ["one-per-node"] => rules.anti_affinity.push(pods_of(name)),
            ["follows", other] => rules.pod_affinity.push(pods_of(other)),
            ["spread"] => {
                rules.spread.push(Spread { term: pods_of(name), max_skew: 1, honors_taints: false })
            }
            ["port", port] => {
                rules
                    .host_ports
                    .push(HostPort { port: port.parse().unwrap(), ..Default::default() });
            }
            [medium @ ("emptyDir" | "memory"), volume] => {
                pod.empty_dirs
                    .push(EmptyDir { name: volume.into(), in_memory: medium == "memory" });
            }
            [key @ ("safe-to-evict" | "safe-to-evict-local-volumes"), value] => {
                pod.annotations
                    .insert(format!("cluster-autoscaler.kubernetes.io/{key}"), value.into());
            }
            ["cpu", count] => {
                pod.requests = Arc::new([("cpu".into(), count.parse().unwrap())].into())
            }
            ["starts-in", _] => {}
            ["finalizer"] => pod.finalizers.push("example.test/hold".into()),
            ["runs-once"] => pod.runs_once = true,
            // These show only in what the controllers and the scheduler do.
            [
                "apart" | "crashing" | "moved-on-request" | "never-remade" | "no-retry"
                | "nodeName" | "refused",
            ] => {}
            [key, value] if words.contains('=') => {
                _ = rules.node_selector.insert(key.into(), value.into())
            }
            _ => panic!("a workload cannot be told {words:?}"),
        }
    }
    let labels = Arc::new([("app".into(), name.into())].into());
    Pod { labels, placement: Arc::new(rules), phase: PodPhase::Pending, ..pod }
}
