//! The lines that a script may have.

use noderoll_engine::HumanDuration;
use noderoll_engine::host::Mark;
use noderoll_engine::kube::ObjectName;
use noderoll_engine::spec::{Document, read};

use super::Scenario;
use super::apps::NAMESPACE;
use crate::model::Model;

/// Of `wait until`.
const LONGEST_WAIT: HumanDuration = HumanDuration::minutes(60);

impl Scenario {
    pub(super) fn obey(&mut self, line: &str) {
        let (command, spec) = line.split_once(": ").unwrap_or((line, ""));
        match command.split(' ').collect::<Vec<_>>()[..] {
            // The scene.
            ["nodes", count] => {
                let count = count.parse().unwrap();
                *self = Self::of(Model::new(0, count..=count));
            }
            ["each", "node", "has", "cpu", count] => {
                let cpu = [("cpu".to_owned(), count.parse().unwrap())];
                self.model
                    .snapshot
                    .nodes
                    .values_mut()
                    .for_each(|it| it.allocatable = cpu.clone().into());
            }
            ["cluster"] => {
                let file = format!(
                    "{{apiVersion: noderoll/v1, kind: Cluster, metadata: {{name: default}}, spec: {{{spec}}}}}"
                );
                let Document::Cluster(_, spec) = read(&file).unwrap().remove(0) else {
                    unreachable!()
                };
                self.model.spec = *spec;
            }
            ["spares", ref names @ ..] => {
                names.iter().for_each(|name| self.model.boot(&(*name).into(), name));
                self.run_hosts();
            }
            [
                kind @ ("deployment" | "daemonset" | "statefulset" | "cronjob" | "custom"),
                name,
                "on",
                ref nodes @ ..,
            ] => self.deploy(kind, name, nodes, spec),
            ["budget", name, "minAvailable", count] => {
                self.set_budget(name, count.parse().unwrap())
            }
            ["step", name, "on", host, ref how @ ..] => self.hosts.script(name, Some(host), how),
            ["step", name, ref how @ ..] => self.hosts.script(name, None, how),
            ["gate", "fails"] => self.gate_is_broken = true,
            ["gate", "passes"] => self.gate_is_broken = false,

            // What befalls it.
            ["wait", "until", ref words @ ..] => self.wait_until(&words.join(" ")),
            ["wait", span] => (0..seconds(span)).for_each(|_| self.pass_a_second()),
            ["today", "is", time] => self.skip_to(time.parse().unwrap()),
            ["sleep", "until", time] => self.sleep_until(time.parse().unwrap()),
            ["the", "coordinator", "is", "down", "until", time] => {
                self.skip_to(time.parse().unwrap());
                self.obey("restart the coordinator");
            }
            ["clock", "jumps", "forward", span] => {
                self.model.now += span.parse::<HumanDuration>().unwrap().duration();
            }
            ["clock", "jumps", "back", span] => {
                self.model.now -= span.parse::<HumanDuration>().unwrap().duration();
            }
            ["power", "off", host] => _ = self.model.off.insert(host.into()),
            ["power", "on", host] => _ = self.model.off.remove(host),
            ["restart", "the", "coordinator"] => {
                self.coordinator.crash(&mut self.model);
                self.progress.clear();
            }
            ["on", host, "restart", "the", "kubelet"] => self.register_again(host),
            ["kubectl", "scale", name, count] => self.scale(name, count.parse().unwrap()),
            ["kubectl", "delete", name] => self.delete_workload(name),
            ["kubectl", "delete", "namespace", name] => self.delete_namespace(name),
            ["kubectl", "delete", "pod", name] => {
                self.delete_pod(&ObjectName::new(NAMESPACE, name))
            }
            [name, "finishes"] => self.app(name).replicas = 0,
            [name, "will", "crash", "on", node] => _ = self.app(name).broken_on.insert(node.into()),
            ["kubectl", "label", node, key] => {
                self.model.edit(node, |it| match key.strip_suffix('-') {
                    Some(key) => _ = it.labels.remove(key),
                    None => _ = it.labels.insert(key.into(), String::new()),
                })
            }
            ["kubectl", "cordon", node] => self.model.edit(node, |it| it.unschedulable = true),
            ["kubectl", "uncordon", node] => self.model.edit(node, |it| it.unschedulable = false),
            ["kubectl", "delete", "node", node] => _ = self.model.snapshot.nodes.remove(node),

            // The operator, and root on a host.
            ["plan", kind, name, ref flags @ ..] => drop(self.plan(kind, name, flags, spec)),
            ["apply", kind, name, ref flags @ ..] => self.apply(kind, name, flags, spec),
            ["status", name] => self.status(name),
            ["get", "schedule", name] => self.get_schedule(name),
            ["get", "nodes"] => self.get_nodes(),
            ["get", "workloads"] => self.get_workloads(),
            ["get", "machines"] => self.get_machines(),
            ["rollback", name] => self.roll_back(name),
            [verb @ ("pause" | "resume" | "approve" | "abort"), name] => self.steer(verb, name, ""),
            [verb @ ("retry" | "skip"), name, node] => self.steer(verb, name, node),
            ["hold", node] => _ = self.model.marks.insert((node.into(), Mark::Held)),
            ["release", node] => _ = self.model.marks.remove(&(node.into(), Mark::Held)),
            ["uncordon", node] => self.uncordon(node),
            ["delete", "rollout", name] => self.coordinator.delete(name, &mut self.model),
            ["write-off", node] => self.write_off(node),
            ["backup"] => self.backup = self.coordinator.runs.clone(),
            ["restore", ref flags @ ..] => self.restore(flags),
            ["on", host, verb, change] => self.request(host, verb, change),
            ref words if self.obey_about_power(words) => {}
            _ => panic!("a script cannot say {line:?}"),
        }
        // As with the real coordinator, every view shows what follows from a command once it returns.
        self.reconcile();
        self.say_what_became_of_nodes();
        self.require_advice_to_work();
    }

    fn wait_until(&mut self, words: &str) {
        for _ in 0..LONGEST_WAIT.duration().as_secs() {
            self.pass_a_second();
            if self.output.iter().any(|line| line.contains(words)) {
                return;
            }
        }
        panic!("{words:?} did not happen within {LONGEST_WAIT}: {:#?}", self.output);
    }
}

pub(super) fn seconds(span: &str) -> u64 {
    span.parse::<HumanDuration>().unwrap().duration().as_secs()
}
