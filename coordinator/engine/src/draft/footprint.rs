//! What a yes covers: the runs, hosts, machines and deletions of a plan, and the clusters that they are in.
//!
//! It leaves out what may differ from one moment to the next and reaches nothing new, such as the waves, the
//! warnings and the size of a volume.

use std::collections::BTreeSet;
use std::fmt;

use super::{Difference, Draft, Proposal};
use crate::{ClusterName, Uid};

#[derive(Debug, Default, PartialEq)]
pub struct Footprint(BTreeSet<String>);

impl Footprint {
    /// `uid_of` tells which cluster a name stands for.
    pub fn of(
        proposals: &[Proposal],
        draft: &Draft,
        uid_of: impl Fn(&ClusterName) -> Option<Uid>,
    ) -> Self {
        let mut lines = BTreeSet::new();
        for proposal in proposals.iter().filter(|it| it.difference != Difference::Unchanged) {
            let Proposal { kind, name, difference, plan, adopted, .. } = proposal;
            let run = proposal.run.and_then(|place| draft.runs.get(place)).map(|run| run.meta.run);
            let mut add = |what: String| lines.insert(format!("{kind} {name}: {what}"));
            add(format!("{difference}, run {run:?}"));
            for op in &plan.operations {
                let machine = op.machine.as_ref().map(|it| (&it.template, it.has_driver));
                let clusters = [&op.from.cluster, &op.to.cluster].map(&uid_of);
                add(format!("{:?}", (op.action, &op.host, &op.from, &op.to, machine, clusters)));
            }
            for volume in plan.volumes.iter().filter(|volume| volume.discarded) {
                add(format!("discard {:?}", (&volume.host, &volume.name, &volume.path)));
            }
            for host in adopted {
                add(format!("adopt {host}"));
            }
        }
        Self(lines)
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }
}

/// Equal footprints give the same text, and no others do.
impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::warning;
    use crate::lifecycle::{Action, NodeOperation, Removal};
    use crate::plan::PlannedVolume;
    use crate::registry::Actor;

    fn removal(node: &str) -> NodeOperation {
        let action = Action::Remove(Removal::Drained);
        NodeOperation::new(format!("h-{node}").into(), action, &"default".into(), &node.into())
    }

    fn volume(discarded: bool) -> PlannedVolume {
        let (name, path) = ("data".into(), "/data".into());
        PlannedVolume { host: "h-w1".into(), node: "w1".into(), name, path, discarded }
    }

    fn footprint(uid: &str, change: fn(&mut Proposal)) -> Footprint {
        let actor = Actor { name: "dana".into(), is_admin: false };
        let draft = Draft::new(&Default::default(), &[], &actor, false);
        let mut proposal = Proposal::new("Rollout", "a", Difference::Create);
        proposal.plan.operations = vec![removal("w1"), removal("w2")];
        change(&mut proposal);
        Footprint::of(&[proposal], &draft, |_| Some(uid.into()))
    }

    #[test]
    fn a_yes_covers_no_other_host_deletion_or_cluster() {
        let shown = footprint("one", |_| {});
        let changes: [fn(&mut Proposal); 7] = [
            |it| it.plan.operations.push(removal("w3")),
            |it| it.plan.operations[0].host = "h-namesake".into(),
            |it| it.plan.operations[0].action = Action::Remove(Removal::Unreachable),
            |it| it.plan.operations[0].machine = Some(Box::default()),
            |it| it.plan.volumes.push(volume(true)),
            |it| it.adopted.push("h-w3".into()),
            |it| it.difference = Difference::Update,
        ];
        let others = changes.map(|change| footprint("one", change));
        for other in others.iter().chain([&footprint("another", |_| {})]) {
            assert!(!other.is_within(&shown) && other.to_string() != shown.to_string(), "{other}");
        }
    }

    #[test]
    fn the_order_a_warning_and_a_kept_volume_are_no_change() {
        let later = footprint("one", |it| {
            it.plan.operations.reverse();
            it.plan.volumes.push(volume(false));
            it.plan.findings.push(warning("single-replica", "web", "it has one", "add one"));
        });
        assert_eq!(later, footprint("one", |_| {}));
    }
}
