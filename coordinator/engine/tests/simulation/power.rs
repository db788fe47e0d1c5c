//! The hosts' power, the fence agent that switches it, and the faults that repair is for.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use noderoll_engine::HumanDuration;
use noderoll_engine::job::{AgentWork, Job, Report, Work};
use noderoll_engine::power::{PowerAction, Reading, Switch};
use noderoll_engine::spec::Remedy;

use crate::model::Model;

const BOOT: HumanDuration = HumanDuration::seconds(20);

/// The parameter `plug` names the machine that an entry really leads to.
#[derive(Default)]
pub struct Power {
    /// Of the hosts in `Model::off`, those that only seem so: they hang or are partitioned, and their pods may run.
    pub unseen: BTreeSet<String>,
    /// The mildest remedy that makes each sick host's kubelet work again. `Replace` means that none does.
    pub ailments: BTreeMap<String, Remedy>,
    /// The machines that never finish booting.
    pub dead: BTreeSet<String>,
    /// The actions that each machine's device fails at.
    pub broken: Vec<(String, PowerAction)>,
    /// The machines that a fence agent has switched off, and none has switched on since.
    pub cut: BTreeSet<String>,
    /// The cuts of a coordinator that has died, and when each lands.
    pub strays: Vec<(String, Timestamp)>,
    booting: BTreeMap<String, Timestamp>,
    /// What has happened, for a transcript.
    pub log: Vec<String>,
}

impl Model {
    pub fn hang(&mut self, name: &str) {
        if self.off.insert(name.into()) {
            self.power.unseen.insert(name.into());
        }
    }

    pub fn reconnect(&mut self, name: &str) {
        if self.power.unseen.remove(name) {
            self.off.remove(name);
        }
    }

    pub fn sicken(&mut self, name: &str, cure: Remedy) {
        self.installation(name).running = false;
        self.power.ailments.insert(name.into(), cure);
    }

    pub fn treat(&mut self, name: &str, remedy: Remedy) {
        if self.power.ailments.get(name).is_some_and(|cure| *cure <= remedy) {
            self.power.ailments.remove(name);
            self.installation(name).running = true;
        }
    }

    fn has_power(&self, name: &str) -> bool {
        !self.off.contains(name)
            || self.power.unseen.contains(name)
            || self.power.booting.contains_key(name)
    }

    fn switch_off(&mut self, name: &str) {
        self.power.log.push(format!("{name} loses its power"));
        self.power.unseen.remove(name);
        self.power.booting.remove(name);
        self.power.cut.insert(name.into());
        self.off.insert(name.into());
        self.host(name).connected = false;
        if !self.power.ailments.contains_key(name) {
            self.sicken(name, Remedy::PowerCycle);
        }
    }

    pub fn switch_on(&mut self, name: &str) {
        if !self.has_power(name) {
            self.power.log.push(format!("{name} is powered on"));
            self.power.cut.remove(name);
            self.power.booting.insert(name.into(), BOOT.after(self.now));
        }
    }

    /// Lands the stray cuts that are due, and ends the boots.
    pub fn run_power(&mut self) {
        let now = self.now;
        let strays: Vec<_> = self.power.strays.extract_if(.., |(_, at)| *at <= now).collect();
        strays.iter().for_each(|(name, _)| self.switch_off(name));
        let Power { booting, dead, .. } = &mut self.power;
        let booted: Vec<_> =
            booting.extract_if(.., |name, at| *at <= now && !dead.contains(name)).collect();
        for (name, _) in booted {
            self.off.remove(&name);
            self.host(&name).facts.boot_id = format!("cold-{}", self.seconds);
            self.treat(&name, Remedy::PowerCycle);
        }
    }

    /// A coordinator that dies in the middle of this job leaves its fence agent running.
    pub fn orphan(&mut self, job: &Job) {
        if let Work::Power(switch, PowerAction::Off) = &job.work {
            let left =
                HumanDuration::seconds(self.random.u64(..switch.timeout.duration().as_secs()));
            self.power.strays.push((switch.parameters["plug"].clone(), left.after(self.now)));
        }
    }

    /// A call may fail before it has had its effect, or after.
    pub fn call_fence_agent(&mut self, job: &Job, switch: &Switch, action: PowerAction) -> Reading {
        let machine = &switch.parameters["plug"];
        let failure = Reading::Unknown("the fence agent exited with status 1".into());
        if self.power.broken.contains(&(machine.clone(), action)) || self.fault(10) {
            return failure;
        }
        let is_other = *machine != job.host.as_str();
        let silences_other = action == PowerAction::Off && is_other && self.host(machine).connected;
        match action {
            PowerAction::Off if self.has_power(machine) => self.switch_off(machine),
            PowerAction::On => self.switch_on(machine),
            PowerAction::Off | PowerAction::Status => {}
        }
        if self.fault(10) {
            failure
        } else if self.has_power(machine) {
            Reading::On
        } else if is_other && self.hosts[&job.host].connected {
            Reading::OffButSpeaking
        } else if silences_other {
            Reading::SilencedOthers(vec![machine.into()])
        } else {
            Reading::Off
        }
    }

    /// What an agent does for a repair, on a node that is not drained.
    pub fn apply_remedy(&mut self, job: &Job, work: &AgentWork) -> Option<Report> {
        let name = job.host.as_str();
        if !self.hosts[&job.host].connected {
            return None;
        }
        if !self.journals.contains_key(&job.id) {
            let succeeds = !self.fault(5);
            match work {
                AgentWork::RestartKubelet if succeeds => {
                    self.power.log.push(format!("{name} restarts its kubelet"));
                    self.treat(name, Remedy::RestartKubelet);
                }
                AgentWork::Reboot(_) if succeeds => {
                    self.host(name).facts.boot_id = job.id.to_string();
                    self.treat(name, Remedy::Reboot);
                }
                _ => {}
            }
            let report = if succeeds { Report::Succeeded } else { Report::failed("a fault") };
            self.journals.insert(job.id.clone(), report);
        }
        self.journals.get(&job.id).cloned()
    }
}
