//! Hosts that ask for themselves. Each caller comes and goes, and may give up, until its change has finished.

use noderoll_engine::requests::{self, Asking, Caller, Decision, Standing};
use noderoll_engine::spec::Method;
use noderoll_engine::{ChangeName, Span};

use crate::coordinator::Coordinator;
use crate::model::Model;

impl Model {
    pub fn hire_callers(&mut self) {
        for host in self.random.choose_multiple(self.hosts.keys(), 3) {
            let rejoins = self.random.bool() && !self.etcd.members.contains_key(host.as_str());
            let method = if rejoins { Method::Rejoin } else { Method::InPlace };
            let asking = Asking {
                host: host.clone(),
                change: "own".into(),
                revision: Some("1".into()),
                method,
                hold: Span::minutes(60),
            };
            self.askers.extend(self.random.bool().then_some(asking));
        }
    }
}

impl Coordinator {
    pub fn hear_callers(&mut self, model: &mut Model) {
        for asking in model.askers.clone() {
            let key: (_, ChangeName) = (asking.host.clone(), asking.change.clone());
            if model.fault(5) || !model.hosts[&asking.host].connected {
                model.callers.insert(key, Caller::LeftAt(model.now));
            } else if model.random.u32(..5) == 0 {
                model.callers.insert(key, Caller::Present);
                self.hear(&asking, model);
            }
        }
    }

    fn hear(&mut self, asking: &Asking, model: &mut Model) {
        let newest = requests::runs(&self.rollouts, &asking.host, &asking.change).next();
        let (place, standing) = newest.map_or((0, Standing::Withdrawn), |(place, run)| {
            (place, requests::standing(run, None))
        });
        model.take_survey();
        let decision = requests::begin(asking, &self.rollouts, &model.world());
        let now = model.now;
        match standing {
            Standing::Queued | Standing::Draining | Standing::Held if model.fault(10) => {
                self.steer(place, |run| requests::fail(run, "a fault", now).unwrap());
            }
            Standing::Held => {
                assert!(
                    matches!(decision, Ok(Decision::Follow(_))),
                    "asking again gave {decision:?}"
                );
                model.require_drained(asking.host.as_str());
                let reboot = model.random.bool();
                self.steer(place, |run| requests::finish(run, reboot, now).unwrap());
            }
            Standing::Finished => {
                assert!(
                    matches!(decision, Ok(Decision::Follow(_))),
                    "a finished revision gave {decision:?}"
                );
                model.askers.retain(|other| other.host != asking.host);
            }
            _ => {
                let Ok(Decision::Store(runs)) = decision else { return };
                runs.into_iter().for_each(|(place, run)| self.adopt(place, run));
            }
        }
    }
}
