//! Which kinds of host go before which: a worker as the canary, the servers, the other workers, and our own host.

use super::census::{Census, rank};
use crate::lifecycle::{Direction, NodeOperation};
use crate::run::{Capacity, Run};
use crate::{HostId, Wait};

pub(super) struct Order<'a> {
    run: &'a Run,
    census: &'a Census,
    /// The replacements of which one half has begun, and the other has not finished.
    open_pairs: usize,
    /// The first halves of the replacements that have not finished.
    followed: Vec<&'a HostId>,
    pub capacity: Capacity<'a>,
}

impl<'a> Order<'a> {
    pub fn of(run: &'a Run, census: &'a Census) -> Self {
        let (mut open_pairs, mut followed) = (0, Vec::new());
        for (_, op) in
            census.notable(run).filter(|(_, it)| !it.is_finished() && it.action.is_paced())
        {
            followed.extend(&op.after);
            let first = op.after.as_ref().and_then(|host| partner(run, host));
            open_pairs += usize::from(first.is_some_and(|first| first.wave.is_some()));
        }
        Self { run, census, open_pairs, followed, capacity: census.capacity(run) }
    }

    /// An unhealthy worker may hold the slot that a server waits for, and so it need not wait for the servers.
    pub fn allows(&self, op: &NodeOperation, wave: u32, is_unhealthy: bool) -> Result<(), Wait> {
        self.capacity.allows(op, is_unhealthy)?;
        match op.after.as_ref().and_then(|host| partner(self.run, host)) {
            Some(first) if first.is_done() => return Ok(()),
            Some(first) => {
                let node = first.from.name.clone();
                return Err(Wait::Partner { node, stopped_short: first.is_finished() });
            }
            None => {}
        }
        let (meta, is_canary) = (&self.run.meta, wave == 0);
        let upgrades = meta.spec.kubernetes_version.is_some();
        let may_jump = is_unhealthy && !op.roles.is_server() && !upgrades;
        let is_next = Some(rank(op, upgrades, is_canary)) == self.census.lowest_rank(is_canary);
        let most_pairs = if op.roles.is_server() { 1 } else { self.capacity.window() };
        let is_unordered =
            !op.action.is_paced() || op.wave.is_some() || meta.direction != Direction::Forward;
        if is_unordered || (is_next || may_jump) && self.open_pairs < most_pairs {
            Ok(())
        } else {
            Err(Wait::Queue)
        }
    }

    pub fn note_start(&mut self, op: &NodeOperation) {
        self.capacity.note_start(op);
        if op.wave.is_none() && self.followed.contains(&&op.host) {
            self.open_pairs += 1;
        }
    }
}

fn partner<'a>(run: &'a Run, host: &HostId) -> Option<&'a NodeOperation> {
    run.operations.iter().find(|op| op.host == *host)
}
