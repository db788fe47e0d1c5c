//! Hosts that ask for themselves. Each caller comes and goes, and may give up, until its change has finished.

use noderoll_engine::observed::Caller;
use noderoll_engine::requests::{self, BeginRequest, Decision, RequestState};
use noderoll_engine::spec::Method;
use noderoll_engine::{ChangeName, HumanDuration};

use crate::coordinator::Coordinator;
use crate::model::Model;

impl Model {
    pub fn hire_callers(&mut self) {
        for host in self.random.choose_multiple(self.hosts.keys(), 3) {
            let rejoins = self.random.bool() && !self.etcd.members.contains_key(host.as_str());
            let method = if rejoins { Method::Rejoin } else { Method::InPlace };
            let begin = BeginRequest {
                host: host.clone(),
                change: "own".into(),
                revision: Some("1".into()),
                method,
                hold: HumanDuration::minutes(60),
            };
            self.requests.extend(self.random.bool().then_some(begin));
        }
    }
}

impl Coordinator {
    pub fn hear_callers(&mut self, model: &mut Model) {
        for begin in model.requests.clone() {
            let key: (_, ChangeName) = (begin.host.clone(), begin.change.clone());
            if model.fault(5) || !model.hosts[&begin.host].connected {
                model.callers.insert(key, Caller::LeftAt(model.now));
            } else if model.random.u32(..5) == 0 {
                model.callers.insert(key, Caller::Present);
                self.hear(&begin, model);
            }
        }
    }

    fn hear(&mut self, begin: &BeginRequest, model: &mut Model) {
        let newest = requests::runs_of(&self.runs, &begin.host, &begin.change).next();
        let (place, state) = newest.map_or((0, RequestState::Withdrawn), |(place, run)| {
            (place, requests::state(run, None))
        });
        model.take_probe();
        let decision = requests::begin(begin, &self.runs, &model.observed());
        let now = model.now;
        match state {
            RequestState::Queued | RequestState::Draining | RequestState::Held
                if model.fault(10) =>
            {
                self.steer(place, |run| requests::fail(run, "a fault", now).unwrap());
            }
            RequestState::Held => {
                assert!(
                    matches!(decision, Ok(Decision::Follow(_))),
                    "asking again gave {decision:?}"
                );
                model.require_drained(begin.host.as_str());
                let reboot = model.random.bool();
                self.steer(place, |run| requests::finish(run, reboot, now).unwrap());
            }
            RequestState::Finished => {
                assert!(
                    matches!(decision, Ok(Decision::Follow(_))),
                    "a finished revision gave {decision:?}"
                );
                model.requests.retain(|other| other.host != begin.host);
            }
            _ => {
                let Ok(Decision::Store(runs)) = decision else { return };
                runs.into_iter().for_each(|(place, run)| self.adopt(place, run));
            }
        }
    }
}
