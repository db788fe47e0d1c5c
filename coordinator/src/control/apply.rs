//! `plan` and `apply`: the same reading of a file, which `apply` then stores whole or not at all.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use noderoll_engine::checks::{Finding, Severity};
use noderoll_engine::plan::{self, Plan, PlannedVolume};
use noderoll_engine::rollout::{self, Direction, Rollout};
use noderoll_engine::spec::{self, ClusterSpec, Document, Place, Program, RolloutSpec};
use noderoll_engine::world::Trouble;
use noderoll_engine::{ClusterName, HostId, RolloutName, World};
use noderoll_proto::Exit;
use noderoll_proto::v1::{self, answer::Answer, question::About};

use super::commands::{by, refused};
use super::{Clusters, Control};
use crate::store::Write;
use crate::{jobs, wire};

const FACTS_DEADLINE: Duration = Duration::from_secs(5);
const HOSTS_ASKED_AT_ONCE: usize = 32;

/// What a Rollout document amounts to.
struct Proposal {
    planned: v1::Planned,
    plan: Plan,
    /// The runs that would be stored, each with its place.
    runs: Vec<(usize, Rollout)>,
}

impl Control {
    pub async fn apply(
        self: &Arc<Self>,
        actor: &str,
        request: v1::ApplyRequest,
    ) -> Result<v1::Applied> {
        let mut clusters = self.state.lock().await.fleet.clusters.clone();
        let (mut documents, mut registered, mut rollouts) = (Vec::new(), Vec::new(), Vec::new());
        // Just after a start, a cluster may not have been listed yet.
        futures::future::join_all(
            clusters.values().map(|registered| registered.cluster().first_answer()),
        )
        .await;
        for document in spec::read(&request.text).map_err(|cause| Exit::BadInput.because(cause))? {
            match document {
                Document::Cluster(name, spec) => {
                    let planned = self.propose_cluster(&name, *spec, &mut clusters).await;
                    registered.extend(
                        clusters
                            .get(&name)
                            .filter(|_| planned.action != "unchanged")
                            .map(|cluster| (name, cluster.clone())),
                    );
                    documents.push(planned);
                }
                Document::Rollout(name, spec) => rollouts.push((name, *spec)),
            }
        }
        if !rollouts.is_empty() {
            self.refresh_facts().await;
            self.survey_of(&clusters).await;
        }
        let propose_all = |state: &super::State| {
            let each = |world: &World<'_>| {
                rollouts
                    .iter()
                    .map(|(name, spec)| {
                        propose(name, spec, request.again, actor, &state.rollouts, world)
                    })
                    .collect()
            };
            state.fleet.look_with::<Result<Vec<_>>>(&clusters, each)
        };
        let proposals = propose_all(&*self.state.lock().await)?;
        for (proposal, (_, spec)) in proposals.into_iter().zip(&rollouts) {
            documents.push(self.ask_around(proposal, spec, &clusters).await);
        }
        let is_blocker =
            |finding: &v1::Finding| finding.severity == format!("{:?}", Severity::Blocker);
        let refused = documents.iter().flat_map(|planned| &planned.findings).any(is_blocker);
        if refused || request.dry_run {
            return Ok(v1::Applied { refused, documents });
        }

        // Asking the hosts took time, so the turns are those of this moment.
        let mut state = self.state.lock().await;
        let (mut writes, mut runs) = (Vec::new(), Vec::new());
        for (name, cluster) in &registered {
            writes.extend([
                Write::Cluster(name.clone(), Box::new((*cluster.spec).clone())),
                by(actor, "", "", format!("applied cluster {name}")),
            ]);
        }
        for (proposal, (name, spec)) in propose_all(&state)?
            .into_iter()
            .zip(&rollouts)
            .filter(|(proposal, _)| proposal.planned.action != "unchanged")
        {
            if let Some(finding) =
                proposal.plan.findings.iter().find(|finding| finding.severity == Severity::Blocker)
            {
                return Err(
                    Exit::Refused.because(format!("{}; {}", finding.message, finding.remedy))
                );
            }
            writes.push(by(
                actor,
                name.as_str(),
                "",
                format!("applied: {}", proposal.planned.summary),
            ));
            writes.extend(spec.waive.iter().map(|waiver| {
                by(
                    actor,
                    name.as_str(),
                    "",
                    format!("waived {} for {}", waiver.check, waiver.object),
                )
            }));
            runs.extend(proposal.runs);
        }
        self.adopt(&mut state, runs, writes).await?;
        registered.iter().for_each(|(_, cluster)| cluster.cluster().press_claim());
        state.fleet.clusters.extend(registered.iter().cloned());
        self.catch_up(&mut state).await;
        drop(state);
        for (_, cluster) in registered {
            // Its watcher goes on trying, and shows the cause if it keeps failing.
            let _ = cluster.cluster().take_lease(false).await;
        }
        Ok(v1::Applied { refused, documents })
    }

    /// A hook may have been installed a moment ago. An agent sends its facts ahead of its answer.
    pub(super) async fn refresh_facts(&self) {
        let hosts = self.hub.hosts();
        let asked = hosts.iter().map(|host| self.hub.ask(host, About::Facts(v1::Nothing {})));
        // A host that is slow to answer is planned for as it last described itself.
        let _ = tokio::time::timeout(FACTS_DEADLINE, futures::future::join_all(asked)).await;
    }

    /// Puts the cluster among `clusters`, so that the file's rollouts are planned against it.
    async fn propose_cluster(
        &self,
        name: &ClusterName,
        mut spec: ClusterSpec,
        clusters: &mut Clusters,
    ) -> v1::Planned {
        let before = clusters.get(name).cloned();
        spec.kubeconfig = spec.kubeconfig.or_else(|| before.as_ref()?.spec.kubeconfig.clone());
        let action = before
            .as_ref()
            .map_or("create", |before| if *before.spec == spec { "unchanged" } else { "update" });
        let mut planned = v1::Planned {
            kind: "Cluster".into(),
            name: name.to_string(),
            action: action.into(),
            ..Default::default()
        };
        let finding = match before.filter(|before| before.spec.kubeconfig == spec.kubeconfig) {
            Some(before) => {
                clusters.insert(name.clone(), super::Registered { spec: Arc::new(spec), ..before });
                None
            }
            None if spec.kubeconfig.is_none() => Some(plan::refusal(
                "cluster",
                name,
                format!("cluster {name} has no kubeconfig"),
                "give `kubeconfig`, a file on the coordinator",
            )),
            None => {
                let watched = self.watch(name, spec);
                let trouble = watched.cluster().first_answer().await;
                clusters.insert(name.clone(), watched);
                trouble.map(|trouble| match trouble {
                    Trouble::Foreign(_) => plan::warning(
                        "cluster",
                        name,
                        format!("cluster {name}: {trouble}"),
                        format!("noderoll take-over {name}"),
                    ),
                    _ => plan::refusal(
                        "cluster",
                        name,
                        format!("cluster {name}: {trouble}"),
                        "check its kubeconfig on the coordinator",
                    ),
                })
            }
        };
        planned.findings.extend(finding.map(wire::finding));
        planned
    }

    /// Adds what only the hosts, the distribution and this machine can tell.
    async fn ask_around(
        &self,
        Proposal { mut planned, mut plan, runs }: Proposal,
        spec: &RolloutSpec,
        clusters: &Clusters,
    ) -> v1::Planned {
        let custom = |cluster| clusters.get(cluster)?.spec.custom.clone();
        let leave = custom(&spec.cluster)
            .filter(|_| spec.method.leaves())
            .map(|it| (Program::Hook(it.leave), it.run_on));
        let join = custom(spec.move_to.as_ref().map_or(&spec.cluster, |target| &target.cluster))
            .filter(|_| spec.method.joins());
        let programs = spec
            .programs()
            .into_iter()
            .chain(leave)
            .chain(join.map(|it| (Program::Hook(it.join), it.run_on)));
        for (program, _) in
            programs.filter(|(_, place)| *place == Place::Coordinator && !runs.is_empty())
        {
            let Program::Hook(hook) = program else { continue };
            if let Err(cause) = jobs::local_hook_path(self, &hook) {
                plan.findings.push(plan::refusal(
                    "missing-hook",
                    &hook,
                    cause.to_string(),
                    "install it there, as an executable",
                ));
            }
        }
        if !plan.is_refused() {
            plan.findings.extend(
                jobs::preflight_all(self, clusters, &plan.preflights, HOSTS_ASKED_AT_ONCE).await,
            );
        }
        let mut by_host: BTreeMap<HostId, Vec<PlannedVolume>> = BTreeMap::new();
        plan.volumes
            .into_iter()
            .for_each(|volume| by_host.entry(volume.host.clone()).or_default().push(volume));
        let measured = futures::stream::iter(by_host)
            .map(|(host, volumes)| self.measure(host, volumes))
            .buffered(HOSTS_ASKED_AT_ONCE);
        planned.volumes = measured.concat().await;
        planned.volumes.sort_by(|one, other| one.node.cmp(&other.node));
        plan.findings.sort_by_key(|finding: &Finding| finding.severity);
        planned.findings = plan.findings.into_iter().map(wire::finding).collect();
        planned.quorum = plan
            .quorum
            .into_iter()
            .map(|step| v1::QuorumStep { when: step.when, quorum: Some(wire::quorum(step.tally)) })
            .collect();
        planned.waves = plan
            .waves
            .iter()
            .map(|wave| v1::Wave { nodes: wave.iter().map(ToString::to_string).collect() })
            .collect();
        planned
    }

    async fn measure(&self, host: HostId, volumes: Vec<PlannedVolume>) -> Vec<v1::LocalVolume> {
        let paths = v1::Paths { paths: volumes.iter().map(|volume| volume.path.clone()).collect() };
        let answer = if self.hub.session(&host).is_some() {
            self.hub.ask(&host, About::Sizes(paths)).await.ok()
        } else {
            None
        };
        let sizes =
            if let Some(Answer::Sizes(sizes)) = answer { sizes.bytes } else { BTreeMap::new() };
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

fn propose(
    name: &RolloutName,
    spec: &RolloutSpec,
    again: bool,
    actor: &str,
    rollouts: &[Rollout],
    world: &World<'_>,
) -> Result<Proposal> {
    let latest = rollouts.iter().enumerate().rfind(|(_, rollout)| rollout.header.name == *name);
    let planned = |action: &str, summary| v1::Planned {
        kind: "Rollout".into(),
        name: name.to_string(),
        action: action.into(),
        summary,
        ..Default::default()
    };
    if let Some((_, rollout)) = latest.filter(|(_, rollout)| !again && rollout.header.spec == *spec)
    {
        let (header, state) = (&rollout.header, rollout.state());
        let summary = format!(
            "run {} was applied at {:.0} by {}, and is {state}; --again starts another",
            header.run, header.applied_at, header.applied_by
        );
        return Ok(Proposal {
            planned: planned("unchanged", summary),
            plan: Plan::default(),
            runs: Vec::new(),
        });
    }
    let unfinished = latest.filter(|(_, rollout)| rollout.is_unfinished());
    let edited =
        unfinished.filter(|(_, rollout)| !again && rollout.header.direction == Direction::Forward);
    let plan = plan::plan(name, spec, edited.map(|(_, rollout)| rollout), rollouts, world);
    let nodes = if plan.turns.len() == 1 {
        "1 node".to_owned()
    } else {
        format!("{} nodes", plan.turns.len())
    };
    if let Some((index, mut rollout)) = edited.map(|(index, rollout)| (index, rollout.clone())) {
        rollout.edit(spec.clone(), plan.turns.clone()).map_err(refused)?;
        let summary =
            format!("the edit reaches the {nodes} that run {} has not begun", rollout.header.run);
        return Ok(Proposal {
            planned: planned("update", summary),
            plan,
            runs: vec![(index, rollout)],
        });
    }
    let mut runs = Vec::new();
    if let Some((index, mut rollout)) = unfinished.map(|(index, rollout)| (index, rollout.clone()))
    {
        if rollout.state() == rollout::State::Running || rollout.active_turns().next().is_some() {
            return Err(Exit::Refused.because(format!(
                "run {} of {name} is still going; wait for it, or `noderoll abort {name}`",
                rollout.header.run
            )));
        }
        rollout.abort(world.now).map_err(refused)?;
        runs.push((index, rollout));
    }
    let run = latest.map_or(1, |(_, rollout)| rollout.header.run + 1);
    runs.push((
        usize::MAX,
        Rollout::new(name.clone(), run, spec.clone(), plan.turns.clone(), actor, world.now),
    ));
    Ok(Proposal {
        planned: planned(
            "create",
            format!("run {run}, {} of {nodes} in cluster {}", spec.method, spec.cluster),
        ),
        plan,
        runs,
    })
}
