//! What admission knows of a run as a whole. `plan` keeps one up to date, so that a wave takes no look at every operation.

use std::collections::BTreeSet;

use crate::lifecycle::NodeOperation;
use crate::run::{Capacity, Counts, Run, Tally};

const RANKS: usize = 5;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Census {
    counts: Counts,
    /// These three are of the paced operations.
    pub under_way: usize,
    pub done: usize,
    pub latest_wave: u32,
    /// How many of each rank have yet to finish: while the canary is wanted, and afterwards.
    unfinished: [[usize; RANKS]; 2],
    /// The places of the operations of which the counts do not say enough.
    notable: BTreeSet<usize>,
    /// Every operation before this one has finished.
    first_unfinished: usize,
}

impl Census {
    pub fn of(run: &Run) -> Self {
        let mut census = Self::default();
        (0..run.operations.len()).for_each(|place| census.count(run, place, Tally::Add));
        census.pass_finished(run);
        census
    }

    /// Has `change` take one operation further, and counts that one again.
    pub fn update<T>(
        &mut self,
        run: &mut Run,
        place: usize,
        change: impl FnOnce(&mut NodeOperation) -> T,
    ) -> T {
        self.count(run, place, Tally::Remove);
        let result = change(&mut run.operations[place]);
        self.count(run, place, Tally::Add);
        self.pass_finished(run);
        result
    }

    fn count(&mut self, run: &Run, place: usize, tally: Tally) {
        let op = &run.operations[place];
        self.counts.count(run, op, tally);
        if op.action.is_paced() {
            tally.count(&mut self.under_way, op.is_under_way());
            tally.count(
                &mut self.done,
                op.is_done() || op.is_active() && op.soaking_since.is_some(),
            );
            self.latest_wave = self.latest_wave.max(op.wave.unwrap_or(0));
            for (ranks, is_canary) in self.unfinished.iter_mut().zip([true, false]) {
                let rank = rank(op, run.meta.spec.kubernetes_version.is_some(), is_canary);
                tally.count(&mut ranks[usize::from(rank)], !op.is_finished());
            }
        }
        match tally {
            Tally::Add if is_notable(op) => _ = self.notable.insert(place),
            Tally::Add => {}
            Tally::Remove => _ = self.notable.remove(&place),
        }
    }

    fn pass_finished(&mut self, run: &Run) {
        let rest = run.operations[self.first_unfinished..].iter();
        self.first_unfinished += rest.take_while(|op| op.is_finished()).count();
    }

    pub fn capacity<'a>(&self, run: &'a Run) -> Capacity<'a> {
        Capacity::with(run, self.counts)
    }

    pub fn lowest_rank(&self, is_canary: bool) -> Option<u8> {
        let mut ranks = (0..).zip(self.unfinished[usize::from(!is_canary)]);
        ranks.find(|(_, unfinished)| *unfinished > 0).map(|(rank, _)| rank)
    }

    /// Leaves out only the selected hosts without a partner that have not begun, or have ended with no failure and no lease.
    pub fn notable<'a>(&self, run: &'a Run) -> impl Iterator<Item = (usize, &'a NodeOperation)> {
        self.notable.iter().map(|&place| (place, &run.operations[place]))
    }

    /// The operations whose turn has not come.
    pub fn fresh<'a>(
        &self,
        run: &'a Run,
    ) -> impl Iterator<Item = (usize, &'a NodeOperation)> + use<'a> {
        let rest = run.operations.iter().enumerate().skip(self.first_unfinished);
        rest.filter(|(_, op)| op.is_queued() && op.wave.is_none() || op.is_preparing_ahead())
    }
}

fn is_notable(op: &NodeOperation) -> bool {
    let is_at_rest = op.is_queued() && op.wave.is_none() || op.is_finished() && !op.has_failed();
    let is_plain = op.action.is_selected() && op.after.is_none();
    !(is_at_rest && is_plain) || op.lease.is_some() || op.needs_resync
}

/// Lower ranks go first. With a new version the servers must all go first, even the one that the coordinator runs on.
pub(crate) fn rank(op: &NodeOperation, upgrades: bool, is_canary: bool) -> u8 {
    match (op.roles.is_server(), op.hosts_coordinator) {
        (false, false) if is_canary && !upgrades => 0,
        (true, false) => 1,
        (true, true) if upgrades => 2,
        (false, false) => 3,
        (_, true) => 4,
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::lifecycle::{Action, Change, Event, Removal, Source, Task};
    use crate::spec::RolloutSpec;

    #[test]
    fn a_census_that_is_kept_up_to_date_says_what_a_new_one_would() {
        let (mut random, now) = (fastrand::Rng::with_seed(6), Timestamp::UNIX_EPOCH);
        let actions = [
            Action::InPlace(Change::Steps),
            Action::Add(Source::Pool),
            Action::Remove(Removal::ScaleDown),
        ];
        for _ in 0..100 {
            let operation = |number: usize| {
                let (name, action) = (number.to_string(), actions[random.usize(..3)]);
                let mut op = NodeOperation::new((&name).into(), action, &"c".into(), &name.into());
                (op.roles.etcd, op.hosts_coordinator) = (random.bool(), random.bool());
                op.with_tasks([Task::AcquireLease].into())
            };
            let operations = (0..8).map(operation).collect();
            let mut run = Run::new("r".into(), 1, RolloutSpec::default(), operations, "", now);
            let (mut census, mut places) = (Census::of(&run), Vec::from_iter(0..8));
            random.shuffle(&mut places);
            for (wave, place) in (0..).map(Some).zip(places) {
                let lease = Some(run.operations[place].lease_in(&"c".into()));
                for event in [
                    Event::Admitted { wave, lease, before: Default::default() },
                    Event::Finished { keeps_lease: false, after: Default::default() },
                ] {
                    census.update(&mut run, place, |op| op.apply(event, now)).unwrap();
                    assert_eq!(census, Census::of(&run));
                }
            }
        }
    }
}
