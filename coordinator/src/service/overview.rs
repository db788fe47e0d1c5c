//! `status` with no name: what needs a person, what is running, and what comes next.

use std::collections::BTreeSet;

use noderoll_engine::advice::{node_name, noderoll};
use noderoll_engine::host::Mark;
use noderoll_engine::lifecycle::NodeOperation;
use noderoll_engine::observed::ClusterError;
use noderoll_engine::pools::{self, Need};
use noderoll_engine::run::{RunState, all_operations};
use noderoll_engine::scheduled::Hindrance;
use noderoll_engine::{
    HumanDuration, NodeName, Observed, Wait, node_patch, repair, requests, some_of,
};
use noderoll_proto::v1::{self, OverviewItem};

use super::Coordinator;
use crate::state::Cache;
use crate::status::{self, time};

impl Coordinator {
    pub async fn overview(&self) -> v1::Overview {
        let cache = self.state.lock().await;
        cache.infra.observe(|observed| {
            let mut screen = Screen { cache: &cache, observed, shown: v1::Overview::default() };
            screen.installation();
            (0..cache.runs.len()).for_each(|index| screen.run(index));
            screen.schedules();
            screen.pools();
            screen.hosts();
            screen.shown.upcoming.sort_by(|one, other| {
                (one.at.is_none(), &one.at).cmp(&(other.at.is_none(), &other.at))
            });
            screen.shown
        })
    }
}

struct Screen<'a> {
    cache: &'a Cache,
    observed: &'a Observed<'a>,
    shown: v1::Overview,
}

fn item(kind: &str, name: impl ToString, detail: String, next_command: String) -> OverviewItem {
    OverviewItem { kind: kind.into(), name: name.to_string(), detail, next_command, at: None }
}

fn and_others(count: usize) -> String {
    if count == 0 { String::new() } else { format!(" (and {count} more)") }
}

impl Screen<'_> {
    fn needs_a_person(&mut self, kind: &str, name: impl ToString, detail: String, command: String) {
        self.shown.needs_a_person.push(item(kind, name, detail, command));
    }

    fn installation(&mut self) {
        if self.cache.unsaved {
            let detail = "it cannot write to its database, so nothing new starts".into();
            self.needs_a_person("coordinator", "", detail, "journalctl -u noderoll -n 50".into());
        }
        for (name, view) in &self.observed.clusters {
            let Some(error) = &view.error else { continue };
            let command = match error {
                ClusterError::Foreign(_) => format!("noderoll take-over {name}"),
                _ => format!("noderoll get cluster {name} -o yaml"),
            };
            self.needs_a_person("cluster", name, error.to_string(), command);
        }
    }

    fn run(&mut self, index: usize) {
        let run = &self.cache.runs[index];
        if !run.is_unfinished() && !run.has_work() && !run.has_lease() {
            return;
        }
        let (name, state) = (&run.meta.name, run.state());
        let is_newest = status::is_newest(&self.cache.runs, index);
        let see = if is_newest {
            format!("noderoll status {name}")
        } else {
            format!("noderoll status {name} --run {}", run.meta.run)
        };
        let headline = format!("run {} is {state}", run.meta.run);
        let operations = || status::operations(self.cache, index);

        let is_left_out = |op: &NodeOperation| op.is_finished() && op.lease.is_some();
        let has_failed = |op: &NodeOperation| op.has_failed() && run.is_unfinished();
        let mut failed = operations().filter(|(op, _)| has_failed(op) || is_left_out(op));
        let mut waiting = operations().filter(|(_, wait)| {
            wait.is_some_and(|it| it.needs_a_person() && !matches!(it, Wait::Halted | Wait::Paused))
        });
        let causes =
            [failed.next().zip(Some(failed.count())), waiting.next().zip(Some(waiting.count()))];
        for ((op, wait), others) in causes.into_iter().flatten() {
            let v1::NodeStatus { node, detail, next_command, fix, .. } =
                status::node_status(run, op, wait);
            let is_usable = !next_command.is_empty() && (is_newest || wait.is_some());
            let command = if is_usable { next_command } else { see.clone() };
            let fix = if fix.is_empty() { fix } else { format!("; {fix}") };
            let detail = format!("{headline}; {node}: {detail}{}{fix}", and_others(others));
            self.needs_a_person("rollout", name, detail, command);
        }
        if state == RunState::Paused {
            let command =
                if run.needs_resync() { see.clone() } else { format!("noderoll resume {name}") };
            self.needs_a_person("rollout", name, headline, command);
        }
        if status::exit(run, operations()).is_none() {
            self.moving(index, see);
        }
    }

    /// A run that goes on by itself. It is upcoming if all that it does is wait for a time.
    fn moving(&mut self, index: usize, see: String) {
        let run = &self.cache.runs[index];
        let operations = || status::operations(self.cache, index);
        let ended = run.operations.iter().filter(|op| op.is_finished()).count();
        let progress =
            format!("run {}, {ended}/{} nodes finished", run.meta.run, run.operations.len());
        let doing = |op: &NodeOperation| format!("{} is in {}", op.from.name, status::phase(op));
        let active: Vec<_> = run.active_operations().map(doing).collect();
        let waits = operations().filter_map(|(_, wait)| wait);
        let wait = waits
            .filter(|it| **it != Wait::Queue && !it.needs_a_person())
            .min_by_key(|it| it.until());
        let item = |what: String| {
            item("rollout", &run.meta.name, format!("{progress}; {what}"), see.clone())
        };
        match wait.filter(|_| active.is_empty()) {
            Some(wait) if wait.until().is_some() => {
                let at = wait.until().map(time);
                self.shown
                    .upcoming
                    .push(OverviewItem { at, ..item(format!("waiting for {wait}")) });
            }
            Some(wait) => self.shown.running.push(item(format!("waiting for {wait}"))),
            None => self.shown.running.push(item(some_of(&active))),
        }
    }

    fn schedules(&mut self) {
        let (runs, now) = (&self.cache.runs, self.observed.now);
        for (name, schedule) in &self.observed.registry.schedules {
            let hindrance = schedule.hindrance(name, runs).filter(|it| it.remedy(name).is_some());
            // The run's own line says all that there is to say of the other hindrances.
            if matches!(hindrance, None | Some(Hindrance::RolledBack(_)))
                && let Some(trouble) = schedule.trouble(name, runs)
            {
                self.needs_a_person("rollout", name, trouble.reason, trouble.remedy);
            }
            let next = schedule.next_starts(self.observed).first().copied();
            let upcoming = match schedule.spec.schedule.as_ref().zip(next) {
                _ if schedule.paused => item(
                    "rollout",
                    name,
                    "its schedule is paused".into(),
                    format!("noderoll resume {name}"),
                ),
                Some((times, next)) => {
                    let left = HumanDuration::between(now, next).duration().as_secs().div_ceil(60);
                    let left = match (left / (24 * 60), HumanDuration::minutes(left)) {
                        (0 | 1, exact) => exact.to_string(),
                        (days, _) => format!("{days} days"),
                    };
                    let caveat = if hindrance.is_some() { ", if the above is fixed" } else { "" };
                    let detail = format!("starts {}, in {left}{caveat}", times.show(next));
                    let command = format!("noderoll status {name}");
                    OverviewItem { at: Some(time(next)), ..item("rollout", name, detail, command) }
                }
                None => continue,
            };
            self.shown.upcoming.push(upcoming);
        }
    }

    fn pools(&mut self) {
        let (runs, observed) = (&self.cache.runs, self.observed);
        for (name, pool) in &observed.registry.pools {
            let needs_a_person = matches!(
                pools::need(name, pool, runs, observed),
                Need::Lacks(_) | Need::Person(RunState::Aborted)
            );
            if needs_a_person {
                let (_, detail) = pools::health(name, pool, runs, observed);
                self.needs_a_person("pool", name, detail, "noderoll get machines".into());
            }
            for (host, machine) in observed.registry.machines_of(name) {
                if let Some(Ok(at)) = repair::replacement(host, &pool.spec, runs, observed) {
                    let detail =
                        format!("replaces {}, which is unreachable, at {}", machine.name, time(at));
                    let shown = item("pool", name, detail, "noderoll get machines".into());
                    self.shown.upcoming.push(OverviewItem { at: Some(time(at)), ..shown });
                }
            }
        }
    }

    fn hosts(&mut self) {
        let observed = self.observed;
        for request in requests::refused(observed) {
            let detail = format!(
                "its request for {} has been refused since {}: {}",
                request.change,
                time(request.since),
                request.reason
            );
            let node = observed.node_of(&request.host);
            let name = node.map(|(cluster, node)| node_name(cluster, &node.name));
            let command = noderoll(&["why", name.as_deref().unwrap_or(request.host.as_str())]);
            self.needs_a_person("node", status::name_of(&request.host, observed), detail, command);
        }

        // A run answers for the hosts that it has out of service, and they may be rebooting.
        let leased = all_operations(&self.cache.runs).filter(|(_, op)| op.lease.is_some());
        let leased: BTreeSet<_> = leased.map(|(_, op)| &op.host).collect();
        let is_excused = |host: &_| {
            leased.contains(host)
                || observed.is_marked(host, Mark::WrittenOff)
                || observed.registry.is_revoked(host)
        };
        for cluster in observed.clusters.keys() {
            let (mut not_ready, mut disconnected): (Vec<&NodeName>, Vec<&NodeName>) =
                Default::default();
            for node in observed.nodes(cluster) {
                let host = observed.host_of(cluster, node);
                if is_excused(&host) {
                    continue;
                } else if node_patch::is_quarantined(node) && node.unschedulable {
                    let detail = "it is quarantined; fix it, and put it back in service".into();
                    let command = noderoll(&["uncordon", &node_name(cluster, &node.name)]);
                    self.needs_a_person("node", &node.name, detail, command);
                } else if let Some(Ok(at)) = repair::countdown(&host, &self.cache.runs, observed) {
                    let detail = format!("it is NotReady, and its repair begins at {}", time(at));
                    let command = noderoll(&["why", &node_name(cluster, &node.name)]);
                    let shown = item("node", &node.name, detail, command);
                    self.shown.upcoming.push(OverviewItem { at: Some(time(at)), ..shown });
                } else if !node.ready {
                    not_ready.push(&node.name);
                } else if observed.hosts.get(&host).is_some_and(|host| !host.connected) {
                    disconnected.push(&node.name);
                }
            }
            if let Some(cause) = repair::stopped(cluster, &self.cache.runs, observed) {
                let detail = format!("nothing is repaired: {cause}");
                self.needs_a_person("cluster", cluster, detail, "noderoll get hosts".into());
            }
            for (nodes, what) in
                [(not_ready, "NotReady"), (disconnected, "the agent is disconnected")]
            {
                if !nodes.is_empty() {
                    let detail = format!("{what}: {}", some_of(&nodes).replace(';', ","));
                    self.needs_a_person("cluster", cluster, detail, "noderoll get hosts".into());
                }
            }
        }
    }
}
