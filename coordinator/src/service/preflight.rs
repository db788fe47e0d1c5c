//! The part of a plan that only the hosts, the distribution and this machine can tell.

use std::collections::BTreeMap;

use futures::StreamExt;
use noderoll_engine::HostId;
use noderoll_engine::draft::{Difference, Draft, Proposal};
use noderoll_engine::finding::{self, Finding};
use noderoll_engine::lifecycle::NodeOperation;
use noderoll_engine::plan::{PlannedVolume, Programs, check_variables, programs};
use noderoll_engine::registry::{Actor, PoolRegistry};
use noderoll_engine::run::Run;
use noderoll_engine::spec::{Method, Place, Program};
use noderoll_proto::hooks;
use noderoll_proto::v1::{self, answer::Answer, question::About};

use super::{Coordinator, previews};
use crate::state::Clusters;
use crate::status::schedule_status;
use crate::wire;

const HOSTS_ASKED_AT_ONCE: usize = 32;

/// How far a plan looks.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Depth {
    #[default]
    Full,
    /// This is a viewer's, which starts no program, reads no credential and walks no host's disk.
    RecordsOnly,
}

impl Coordinator {
    pub(super) async fn preflight(
        &self,
        proposal: Proposal,
        draft: &Draft,
        clusters: &Clusters,
        depth: Depth,
    ) -> v1::Planned {
        let Proposal {
            kind, name, difference: action, summary, mut plan, run, trial, starts, ..
        } = proposal;
        let run = run.and_then(|place| draft.runs.get(place));
        let meta = run.map(|run| &run.meta);
        // An edit may reach only nodes that have failed, which are not among its operations.
        if let Some(run) = run.or(trial.as_ref())
            && (!plan.operations.is_empty() || action == Difference::Update)
        {
            let custom = |cluster: &_| clusters.get(cluster)?.spec.custom.clone();
            let programs = programs(&run.meta.spec, &plan.operations, custom);
            plan.findings.extend(self.missing_hooks(&programs));
            plan.findings.extend(self.untaken_variables(run, &programs, draft.actor()).await);
            if depth == Depth::Full {
                let faults = self.driver_faults(&plan.operations, &draft.registry, clusters).await;
                plan.findings.extend(faults);
            }
        }
        if depth == Depth::Full && !plan.is_refused() {
            plan.findings.extend(self.executor.preflight(clusters, &plan.preflights).await);
        }
        let has_more_checks = !plan.previews.is_empty()
            || plan.operations.iter().any(|op| op.method() != Method::InPlace);
        if depth == Depth::RecordsOnly && has_more_checks {
            plan.previews.clear();
            let message =
                "a viewer's plan runs nothing, so built-in steps, joins and drivers were not tried";
            let remedy = "have an operator run `noderoll plan`";
            plan.findings.push(finding::warning("not-checked", &name, message, remedy));
        }
        let mut power = Vec::new();
        if let Some(Run { meta, .. }) = run.or(trial.as_ref())
            && depth == Depth::Full
        {
            let (operations, findings) = (&plan.operations, &mut plan.findings);
            power = self.plan_rollout_power(operations, &meta.spec, clusters, findings).await;
        }
        let steps = previews::ask(&self.agents, &plan.previews, &mut plan.findings).await;
        plan.findings.sort_by_key(|finding| finding.severity);

        let mut by_host: BTreeMap<HostId, Vec<PlannedVolume>> = BTreeMap::new();
        for volume in plan.volumes {
            by_host.entry(volume.host.clone()).or_default().push(volume);
        }
        let measured = futures::stream::iter(by_host)
            .map(|(host, volumes)| self.measure(host, volumes, depth))
            .buffered(HOSTS_ASKED_AT_ONCE);
        let mut volumes = measured.concat().await;
        volumes.sort_by(|one, other| one.node.cmp(&other.node));
        let schedule = draft.registry.schedules.get_key_value(name.as_str());
        let schedule = schedule.filter(|_| kind == "Rollout");
        v1::Planned {
            schedule: schedule
                .and_then(|(name, it)| schedule_status(name, it, &starts, &draft.runs)),
            diff: Vec::new(),
            kind: kind.into(),
            name,
            action: action.to_string(),
            summary,
            waves: plan
                .waves
                .iter()
                .zip(plan.wave_limits.into_iter().chain(std::iter::repeat(String::new())))
                .map(|(wave, limit)| v1::Wave {
                    nodes: wave.iter().map(ToString::to_string).collect(),
                    limit,
                })
                .collect(),
            findings: plan.findings.into_iter().map(wire::finding).collect(),
            volumes,
            steps,
            power,
            quorum: plan
                .quorum
                .into_iter()
                .map(|step| v1::QuorumStep {
                    when: step.when,
                    quorum: Some(wire::quorum(step.tally)),
                })
                .collect(),
            machines: plan.operations.iter().filter_map(planned_machine).collect(),
            run: meta.map(|meta| meta.run),
        }
    }

    fn missing_hooks(&self, programs: &[(Program, Place)]) -> Vec<Finding> {
        let missing = |found| {
            let (Program::Hook(hook), Place::Coordinator) = found else { return None };
            let message = self.executor.hook_path(&hook).err()?.to_string();
            Some(finding::refusal(
                "missing-hook",
                &hook,
                message,
                "install it there, as an executable",
            ))
        };
        programs.iter().cloned().filter_map(missing).collect()
    }

    async fn untaken_variables(
        &self,
        run: &Run,
        all: &[(Program, Place)],
        actor: &Actor,
    ) -> Vec<Finding> {
        let declared = all.iter().filter_map(|program| {
            let (Program::Hook(hook), Place::Coordinator) = program else { return None };
            hooks::declared_variables(&self.executor.hook_path(hook).ok()?).ok()
        });
        let taken_on_coordinator = declared.flatten().collect();
        let cache = self.state.lock().await;
        let programs = Programs { all, taken_on_coordinator, hosts: &cache.infra.hosts };
        check_variables(&run.meta.spec, &run.operations, &programs, actor.is_admin)
    }

    /// Finds what is certain to keep a driver from making or deleting these machines.
    async fn driver_faults(
        &self,
        operations: &[NodeOperation],
        registry: &PoolRegistry,
        clusters: &Clusters,
    ) -> Vec<Finding> {
        let driven = operations
            .iter()
            .filter(|op| op.has_driver() && matches!(op.method(), Method::Add | Method::Remove));
        let each_kind: BTreeMap<_, _> = driven
            .filter_map(|op| op.machine.as_ref())
            .map(|it| ((&it.template_spec.driver, &it.template_spec.credential), it))
            .collect();
        let mut findings = Vec::new();
        for machine in each_kind.into_values() {
            if let Err(cause) = self.executor.driver(machine, registry, clusters).await {
                let driver = &machine.template_spec.driver;
                let remedy = "fix that, and plan again";
                findings.push(finding::refusal("driver", driver, format!("{cause:#}"), remedy));
            }
        }
        if let Err(cause) = self.executor.address_for_machines().await
            && operations.iter().any(|op| op.has_driver() && op.action.provisions())
        {
            let remedy = "start `noderoll serve` with --advertise HOST";
            findings.push(finding::refusal("driver", "coordinator", cause.to_string(), remedy));
        }
        findings
    }

    async fn measure(
        &self,
        host: HostId,
        volumes: Vec<PlannedVolume>,
        depth: Depth,
    ) -> Vec<v1::LocalVolume> {
        let known = volumes.iter().map(|volume| volume.path.clone()).filter(|it| !it.is_empty());
        let paths = v1::Paths { paths: known.collect() };
        let mut sizes = BTreeMap::new();
        if depth == Depth::Full
            && self.agents.session(&host).is_some()
            && let Ok(Answer::Sizes(answer)) = self.agents.ask(&host, About::Sizes(paths)).await
        {
            sizes = answer.bytes;
        }
        let shown = |PlannedVolume { node, name, path, discarded, .. }| v1::LocalVolume {
            node: node.to_string(),
            name,
            bytes: sizes.get(&path).copied(),
            path,
            discarded,
        };
        volumes.into_iter().map(shown).collect()
    }
}

pub(super) fn planned_machine(op: &NodeOperation) -> Option<v1::PlannedMachine> {
    let fate = match (op.method(), op.machine.as_ref()?.has_driver) {
        (Method::Add, true) => "Created",
        (Method::Add, false) => "Taken",
        (Method::Remove, true) => "Deleted",
        (Method::Remove, false) if op.action.is_confirmed_off() => "Revoked",
        (Method::Remove, false) => "Returned",
        _ => return None,
    };
    Some(v1::PlannedMachine { name: op.from.name.to_string(), fate: fate.into() })
}
