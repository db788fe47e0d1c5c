//! A rollback is one more run of the same rollout, through the same life cycle, with `undo` for its steps.

use jiff::Timestamp;

use super::{
    Control, Direction, Header, Identity, Memory, Part, Refusal, Rollout, Task, Turn, itinerary,
};
use crate::spec::{Method, NewAddress, RolloutSpec};

pub fn reversible(spec: &RolloutSpec) -> Result<(), Refusal> {
    match spec.method {
        Method::Add | Method::Remove | Method::Replace => Err(Refusal::Irreversible(spec.method)),
        _ if spec.reinstalls() => Err(Refusal::Reinstalled),
        _ if spec.undo.is_empty() && !spec.steps.is_empty() => Err(Refusal::NoUndo),
        Method::InPlace | Method::Rejoin => Ok(()),
    }
}

impl Rollout {
    /// Aborts this run, and returns the one that reverses it: failed nodes first, then the last changed.
    pub fn roll_back(
        &mut self,
        automatic: bool,
        by: &str,
        now: Timestamp,
    ) -> Result<Self, Refusal> {
        if self.header.direction != Direction::Forward {
            return Err(Refusal::AlreadyBack(self.header.name.clone()));
        }
        if self.header.request.is_some() {
            return Err(Refusal::Requested(self.header.name.clone()));
        }
        let mut changed: Vec<&Turn> = self
            .turns
            .iter()
            .filter(|turn| turn.memory.changed && turn.part == Part::Selected)
            .collect();
        changed.sort_by_key(|turn| (!turn.has_failed(), std::cmp::Reverse(turn.started_at())));
        if changed.is_empty() {
            return Err(Refusal::NothingChanged(self.header.name.clone()));
        }
        let direction = Direction::Back { automatic };
        let last = changed.len() - 1;
        let turns = changed
            .iter()
            .enumerate()
            .map(|(index, turn)| self.reversal(turn, direction, index == last));
        let turns = turns.collect::<Result<_, _>>()?;
        let header = Header {
            run: self.header.run + 1,
            applied_at: now,
            applied_by: by.to_owned(),
            direction,
            control: Control::Go,
            approved: None,
            ..self.header.clone()
        };
        self.wind_down(now);
        Ok(Self { header, turns })
    }

    fn reversal(&self, turn: &Turn, direction: Direction, is_last: bool) -> Result<Turn, Refusal> {
        // An `undo` added to the file after the failure serves the nodes that had begun, too.
        let followed = self.header.spec_of(turn);
        let same_change = (&followed.method, &followed.move_to)
            == (&self.header.spec.method, &self.header.spec.move_to);
        let revision = if followed.undo.is_empty() && same_change {
            self.header.earlier.len()
        } else {
            turn.revision
        };
        let spec = self.header.earlier.get(revision).unwrap_or(&self.header.spec);
        reversible(spec)?;
        let address = match turn.goal.address {
            Some(NewAddress::Fixed(_)) => turn.origin.address.or(Some(NewAddress::Auto)),
            other => other,
        };
        let mut todo = itinerary(spec, direction, turn);
        // A gate over the whole cluster can be expected to pass only once every node is back.
        todo.retain(|task| is_last || !matches!(task, Task::GateAfter(_)));
        Ok(Turn {
            host: turn.host.clone(),
            method: turn.method,
            roles: turn.roles,
            nodeless: turn.nodeless,
            hosts_coordinator: turn.hosts_coordinator,
            origin: turn.goal.clone(),
            goal: Identity { address, ..turn.origin.clone() },
            env: turn.env.clone(),
            domain: turn.domain.clone(),
            revision,
            todo,
            memory: Memory { carried: turn.memory.carried.clone(), ..Memory::default() },
            ..Turn::default()
        })
    }
}
