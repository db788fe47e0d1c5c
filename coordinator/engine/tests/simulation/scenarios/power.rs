//! The lines of a script that concern power and repair.

use noderoll_engine::kube::{Pod, Taint};
use noderoll_engine::power::PowerAction;
use noderoll_engine::repair;
use noderoll_engine::{HostId, HumanDuration};

use super::Scenario;

impl Scenario {
    /// Says whether it knew the command.
    pub(super) fn obey_about_power(&mut self, words: &[&str]) -> bool {
        let model = &mut self.model;
        match *words {
            [host, "hangs"] => model.hang(host),
            [host, "reconnects"] => model.reconnect(host),
            [host, "needs", remedy] => {
                model.sicken(host, serde_json::from_value(remedy.into()).unwrap());
            }
            [host, "will", "not", "boot"] => _ = model.power.dead.insert(host.into()),
            [host, "hosts", "the", "coordinator"] => model.host(host).hosts_coordinator = true,
            ["the", "agent", "on", host, "stops"] => _ = self.hosts.agentless.insert(host.into()),
            ["the", "agents", "start"] => self.hosts.agentless.clear(),
            ["press", "the", "button", "of", host] => model.switch_on(host),
            ["the", "device", "of", host, "fails", "at", action] => {
                let action = match action {
                    "status" => PowerAction::Status,
                    "off" => PowerAction::Off,
                    "on" => PowerAction::On,
                    _ => panic!("a fence agent has no action {action}"),
                };
                model.power.broken.push((host.into(), action));
            }
            ["the", "devices", "work"] => model.power.broken.clear(),
            ["attach", volume, "to", node] => {
                model.snapshot.attachments.insert(volume.into(), (node.into(), volume.into()));
            }
            ["detach", volume] => _ = model.snapshot.attachments.remove(volume),
            ["why", host] => self.why(&host.into()),
            _ => return false,
        }
        true
    }

    fn why(&mut self, host: &HostId) {
        let observed = self.model.observed();
        let line = match repair::countdown(host, &self.coordinator.runs, &observed) {
            Some(Ok(at)) => {
                format!("to be repaired in {}", HumanDuration::between(observed.now, at))
            }
            Some(Err(spared)) => format!("spared: {spared}"),
            None => "no repair is due".into(),
        };
        self.say(line);
    }

    /// Kubernetes ends the pods that do not tolerate the taint, and they stay until someone deletes them.
    pub(super) fn evict_from_tainted_nodes(&mut self) {
        let (taint, now) = (Taint::of_out_of_service(), self.model.now);
        let snapshot = &mut self.model.snapshot;
        let tainted = snapshot.nodes.values().filter(|node| node.taints.contains(&taint));
        let pods = tainted.flat_map(|node| snapshot.pods.on(&node.name));
        let ending = pods.filter(|pod| pod.is_live() && !pod.placement.has_toleration_for(&taint));
        for pod in ending.cloned().collect::<Vec<_>>() {
            snapshot.pods.insert(Pod { due_to_end: Some(now), ready: false, ..pod });
        }
    }
}
