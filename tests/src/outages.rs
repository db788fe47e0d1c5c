//! Watches a cluster's Nodes, to learn which were out of service and how many at once.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};

use crate::{Cluster, PATIENCE, Process, wait_until};

/// One line for each change: its kind, the Node, whether it is Ready, and whether it is cordoned.
const LINE: &str = r#"jsonpath={.type} {.object.metadata.name} {.object.status.conditions[?(@.type=="Ready")].status} {.object.spec.unschedulable}{"\n"}"#;

pub struct OutageWatch {
    kubectl: Process,
    nodes: usize,
}

/// A node is out while it is cordoned, not Ready, or deleted and not yet made up for.
#[derive(Debug, Default, PartialEq)]
pub struct Outages {
    pub most_at_once: usize,
    /// The most that were in service at once, beyond those at the start.
    pub most_extra: usize,
    /// The nodes that were ever out, in the order in which they first went.
    pub order: Vec<String>,
}

impl OutageWatch {
    pub fn start(cluster: &Cluster) -> Result<Self> {
        static WATCHES: AtomicUsize = AtomicUsize::new(0);
        let nodes = cluster.list(&["nodes"])?.len();
        let mut command = cluster.command("kubectl");
        command.args(["get", "nodes", "--watch", "--output-watch-events", "-o", LINE]);
        let name = format!("nodes-{}", WATCHES.fetch_add(1, Ordering::Relaxed));
        let kubectl = cluster.lab().spawn(&name, &mut command)?;
        wait_until("kubectl to list the nodes", PATIENCE, || {
            Ok(kubectl.log()?.lines().count() >= nodes)
        })?;
        Ok(Self { kubectl, nodes })
    }

    pub fn stop(mut self) -> Result<Outages> {
        ensure!(
            self.kubectl.is_running()?,
            "the watch on nodes ended early:\n{}",
            self.kubectl.log()?
        );
        self.kubectl.kill()?;
        replay(self.nodes, &self.kubectl.log()?)
    }
}

/// The first `nodes` lines list the cluster as it was.
fn replay(nodes: usize, changes: &str) -> Result<Outages> {
    let (mut outages, mut serving) = (Outages::default(), BTreeSet::new());
    for (position, change) in changes.lines().enumerate() {
        let words: Vec<_> = change.split(' ').collect();
        let [kind, node, ready, cordoned] =
            words.try_into().ok().with_context(|| format!("kubectl said: {change}"))?;
        if kind != "DELETED" && ready == "True" && cordoned != "true" {
            serving.insert(node);
        } else {
            serving.remove(node);
            if !outages.order.iter().any(|known| known == node) {
                outages.order.push(node.to_owned());
            }
        }
        if position + 1 >= nodes {
            outages.most_extra = outages.most_extra.max(serving.len().saturating_sub(nodes));
            outages.most_at_once = outages.most_at_once.max(nodes.saturating_sub(serving.len()));
        }
    }
    Ok(outages)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO_NODES: &str = "ADDED w1 True \nADDED w2 True \n";

    #[test]
    fn a_deleted_node_is_out_beside_a_cordoned_one() {
        let outages =
            replay(2, &format!("{TWO_NODES}DELETED w2 True \nMODIFIED w1 True true\n")).unwrap();
        assert_eq!(
            outages,
            Outages { most_at_once: 2, most_extra: 0, order: vec!["w2".into(), "w1".into()] }
        );
    }

    #[test]
    fn a_node_that_returns_under_a_new_name_is_no_longer_out() {
        let changes =
            "DELETED w1 True \nADDED new False \nMODIFIED new True \nMODIFIED w2 Unknown \n";
        assert_eq!(replay(2, &format!("{TWO_NODES}{changes}")).unwrap().most_at_once, 1);
    }
}
