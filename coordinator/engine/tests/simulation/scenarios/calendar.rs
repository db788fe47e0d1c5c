//! Weeks that pass in a moment, and the schedules that go by them.

use jiff::Timestamp;
use noderoll_engine::HumanDuration;
use noderoll_engine::registry::Schedule;
use noderoll_engine::run::Run;

use super::Scenario;

impl Scenario {
    /// Moves both clocks on, with no pass.
    pub(super) fn skip_to(&mut self, time: Timestamp) {
        assert!(self.model.now <= time, "{time} is past; it is {}", self.model.now);
        self.model.seconds += HumanDuration::between(self.model.now, time).duration().as_secs();
        self.model.now = time;
    }

    /// While no job runs, nothing but the engine's own `wake_at` brings about a pass.
    pub(super) fn sleep_until(&mut self, end: Timestamp) {
        while self.model.now < end {
            let is_active = |run: &Run| run.active_operations().next().is_some();
            if self.coordinator.running.is_empty() && !self.coordinator.runs.iter().any(is_active) {
                let wake_at = self.coordinator.wake_at.unwrap_or(end).min(end);
                self.skip_to(wake_at - HumanDuration::seconds(1).duration());
            }
            self.pass_a_second();
        }
    }

    /// While every pod is ready and every node that is out runs a step, nothing happens before a step ends.
    pub(super) fn skip_idle_time(&mut self) {
        let is_busy = |run: &Run| run.active_operations().all(|op| self.hosts.is_busy(&op.host));
        let is_idle = self.coordinator.runs.iter().all(is_busy)
            && self.model.snapshot.pods.all().all(|pod| pod.ready)
            && std::mem::take(&mut self.output).is_empty();
        if let Some(end) = self.hosts.next_end().filter(|_| is_idle) {
            let idle = HumanDuration::seconds(end.saturating_sub(self.model.seconds + 1));
            self.skip_to(idle.after(self.model.now));
        }
    }

    pub(super) fn say_notices(&mut self) {
        for notice in std::mem::take(&mut self.coordinator.notices) {
            let way = if notice.needs_a_person { "webhook" } else { "event" };
            self.say(format!("{:.0} {way}: {}", self.model.now, notice.message));
        }
    }

    /// Returns whether the command was a schedule's.
    pub(super) fn steer_schedule(&mut self, verb: &str, name: &str) -> bool {
        let Some(mut schedule) = self.model.registry.schedules.get(name).cloned() else {
            return false;
        };
        let mut last = Run::latest(&self.coordinator.runs, &name.into())
            .map(|(place, run)| (place, run.clone()));
        let run = last.as_mut().map(|(_, run)| run);
        let done = match verb {
            "pause" => schedule.pause(run),
            "resume" => schedule.resume(run, self.model.now),
            _ => return false,
        };
        if self.unless_refused(done).is_some() {
            self.model.registry.schedules.insert(name.into(), schedule);
            last.into_iter().for_each(|(place, run)| self.coordinator.adopt(place, run));
        }
        true
    }

    pub(super) fn say_starts(&mut self, schedule: &Schedule, starts: &[Timestamp]) {
        let times = schedule.spec.schedule.as_ref().unwrap();
        let starts: Vec<_> = starts.iter().map(|start| times.show(*start)).collect();
        self.say(format!("next starts: {}", starts.join(", ")));
    }

    pub(super) fn get_schedule(&mut self, name: &str) {
        let Some(schedule) = self.model.registry.schedules.get(name).cloned() else {
            return self.say("there is none");
        };
        match schedule.trouble(&name.into(), &self.coordinator.runs) {
            Some(trouble) => self.say(format!("{}. Next: {}", trouble.reason, trouble.remedy)),
            None => self.say(if schedule.paused { "it is paused" } else { "it needs no one" }),
        }
    }
}
