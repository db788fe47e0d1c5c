//! After each line of a script, every command that `status` would advise is tried on a copy, and must not be refused.

use noderoll_engine::commands::{RunRefusal, uncordon};
use noderoll_engine::run::Run;

use super::Scenario;

impl Scenario {
    pub(super) fn require_advice_to_work(&self) {
        let runs = &self.coordinator.runs;
        for (index, run) in runs.iter().enumerate() {
            let is_newest = Run::latest(runs, &run.meta.name).is_some_and(|(at, _)| at == index);
            for (place, op) in run.operations.iter().enumerate().filter(|_| is_newest) {
                let advice = match self.coordinator.standing.waits.get(&(index, place)) {
                    Some(wait) => wait.advice(&run.meta.name, &op.from.cluster, &op.from.name),
                    None => run.advice_after(op),
                };
                for command in advice.commands {
                    match self.attempt(&command) {
                        // This names the command that comes first.
                        Ok(()) | Err(RunRefusal::OnHold(_)) => {}
                        Err(refusal) => panic!("`{command}` is advised, but {refusal}"),
                    }
                }
            }
        }
    }

    fn attempt(&self, command: &str) -> Result<(), RunRefusal> {
        let (runs, observed) = (&self.coordinator.runs, self.model.observed());
        let newest = |name: &str| Run::latest(runs, &name.into()).unwrap().1.clone();
        let words = shlex::split(command).unwrap();
        match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["noderoll", "resume", name] => newest(name).resume(observed.now),
            ["noderoll", "abort", name] => newest(name).abort(observed.now),
            ["noderoll", "approve", name, ref node @ ..] => {
                newest(name).approve(node.first().copied(), observed.now).map(drop)
            }
            ["noderoll", "retry", name, node] => newest(name).retry(node, observed.now),
            ["noderoll", "skip", name, node] => newest(name).skip(node, &observed),
            ["noderoll", "uncordon", node] => {
                uncordon(&node.into(), node, "admin", runs, &observed).map(drop)
            }
            // The others only read, or are never refused.
            _ => Ok(()),
        }
    }
}
