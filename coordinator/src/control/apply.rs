//! `plan` and `apply`: the same reading of a file or a command, which `apply` then stores whole or not at all.

use std::sync::Arc;

use anyhow::Result;
use noderoll_engine::draft::{Action, Draft, Intent, Order, Proposal};
use noderoll_engine::pools::Actor;
use noderoll_engine::rollout::Rollout;
use noderoll_engine::spec::{self, ClusterSpec, Document, Method, Waiver};
use noderoll_engine::world::Trouble;
use noderoll_engine::{ClusterName, plan};
use noderoll_proto::Exit;
use noderoll_proto::v1::{self, pool_request};

use super::commands::{by, refused, unknown_command};
use super::inquiry::planned_machine;
use super::{Clusters, Control, State};
use crate::store::Write;
use crate::wire;

#[derive(Default)]
struct Wish {
    clusters: Vec<(ClusterName, ClusterSpec)>,
    intents: Vec<Intent>,
    again: bool,
    dry_run: bool,
    confirmed: Option<v1::Confirmed>,
}

impl Control {
    pub async fn apply(
        self: &Arc<Self>,
        actor: &Actor,
        request: v1::ApplyRequest,
    ) -> Result<v1::Applied> {
        let mut wish = Wish {
            again: request.again,
            dry_run: request.dry_run,
            confirmed: request.confirmed,
            ..Wish::default()
        };
        for document in spec::read(&request.text).map_err(|cause| Exit::BadInput.because(cause))? {
            match document {
                Document::Cluster(name, spec) => wish.clusters.push((name, *spec)),
                Document::Driver(name, spec) => wish.intents.push(Intent::Driver(name, spec)),
                Document::Template(name, spec) => wish.intents.push(Intent::Template(name, spec)),
                Document::Pool(name, spec) => {
                    wish.intents.push(Intent::Pool(name, Order::Declare(spec)))
                }
                Document::Rollout(name, spec) => wish.intents.push(Intent::Rollout(name, spec)),
            }
        }
        self.grant(actor, wish).await
    }

    pub async fn change_pool(
        self: &Arc<Self>,
        actor: &Actor,
        request: v1::PoolRequest,
    ) -> Result<v1::Applied> {
        let order = match request.order {
            Some(pool_request::Order::Scale(count)) => Order::Scale(count.try_into()?),
            Some(pool_request::Order::Refresh(_)) => Order::Refresh,
            Some(pool_request::Order::DeleteMachines(v1::DeleteMachines { machines, waive })) => {
                let waivers =
                    waive.iter().map(|text| text.parse::<Waiver>()).collect::<Result<_, _>>();
                Order::DeleteMachines(
                    machines,
                    waivers.map_err(|cause| Exit::BadInput.because(cause))?,
                )
            }
            Some(pool_request::Order::Delete(_)) => Order::Delete,
            None => {
                return Err(unknown_command());
            }
        };
        let intents = vec![Intent::Pool(request.pool.into(), order)];
        self.grant(
            actor,
            Wish {
                intents,
                dry_run: request.dry_run,
                confirmed: request.confirmed,
                ..Wish::default()
            },
        )
        .await
    }

    pub(super) async fn roll_pool_back(
        self: &Arc<Self>,
        actor: &Actor,
        pool: &str,
    ) -> Result<String> {
        let intents = vec![Intent::Pool(pool.into(), Order::RollBack)];
        let applied = self.grant(actor, Wish { intents, ..Wish::default() }).await?;
        require_no_blocker(applied.documents.iter().flat_map(|planned| &planned.findings))?;
        Ok(format!(
            "pool {pool}: rolling back; the old nodes take their pods back, and the new ones go"
        ))
    }

    async fn grant(self: &Arc<Self>, actor: &Actor, wish: Wish) -> Result<v1::Applied> {
        let mut clusters = self.await_clusters().await;
        let (mut documents, mut registered) = (Vec::new(), Vec::new());

        for (name, spec) in &wish.clusters {
            let (action, findings) =
                self.propose_cluster(actor, name, spec.clone(), &mut clusters).await?;
            registered.extend(
                clusters
                    .get(name)
                    .filter(|_| action != Action::Unchanged)
                    .map(|cluster| (name.clone(), cluster.clone())),
            );
            documents.push(v1::Planned {
                kind: "Cluster".into(),
                name: name.to_string(),
                action: action.to_string(),
                findings,
                ..Default::default()
            });
        }
        if wish
            .intents
            .iter()
            .any(|intent| matches!(intent, Intent::Pool(..) | Intent::Rollout(..)))
        {
            self.refresh_facts().await;
            self.survey_of(&clusters).await;
        }

        let make_draft = |state: &State| {
            let mut draft = Draft::new(&state.fleet.estate, &state.rollouts, actor, wish.again);
            let proposals: Result<Vec<Proposal>, _> = state.fleet.look_with(&clusters, |world| {
                wish.intents.iter().map(|intent| draft.propose(intent, world)).collect()
            });
            draft
                .changed
                .iter()
                .filter_map(|place| state.rollouts.get(*place))
                .try_for_each(Rollout::require_squared)
                .map_err(refused)?;
            proposals.map(|proposals| (draft, proposals)).map_err(refused)
        };
        let (draft, proposals) = make_draft(&*self.state.lock().await)?;
        for proposal in proposals {
            documents.push(self.inquire(proposal, &draft, &clusters).await);
        }
        let refused =
            require_no_blocker(documents.iter().flat_map(|planned| &planned.findings)).is_err();
        if refused || wish.dry_run {
            return Ok(v1::Applied { refused, documents });
        }

        // Asking the hosts took time, so the turns are those of this moment.
        let mut state = self.state.lock().await;
        let (draft, proposals) = make_draft(&state)?;
        let findings: Vec<_> = proposals
            .iter()
            .flat_map(|proposal| proposal.plan.findings.clone())
            .map(wire::finding)
            .collect();
        require_no_blocker(&findings)?;
        let reported: Vec<_> =
            documents.iter().flat_map(|planned| planned.machines.clone()).collect();
        require_no_other_removal(&proposals, &reported)?;
        wish.confirmed
            .iter()
            .try_for_each(|confirmed| require_no_other_removal(&proposals, &confirmed.machines))?;
        let mut writes = Write::between(&state.fleet.estate, &draft.estate)?;
        for (name, cluster) in &registered {
            writes.extend([
                Write::Cluster(name.clone(), Box::new((*cluster.spec).clone())),
                by(actor, "", "", format!("applied cluster {name}")),
            ]);
        }
        writes.extend(
            proposals
                .iter()
                .filter(|it| it.action != Action::Unchanged)
                .flat_map(|it| events(actor, it, &draft)),
        );
        let runs = draft
            .rollouts
            .into_iter()
            .enumerate()
            .filter(|(place, _)| draft.changed.contains(place));
        self.adopt(&mut state, runs.collect(), writes).await?;
        state.fleet.estate = draft.estate;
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

    /// Puts the cluster among `clusters`, so that the file's rollouts are planned against it.
    async fn propose_cluster(
        &self,
        actor: &Actor,
        name: &ClusterName,
        mut spec: ClusterSpec,
        clusters: &mut Clusters,
    ) -> Result<(Action, Vec<v1::Finding>)> {
        let before = clusters.get(name).cloned();
        spec.kubeconfig = spec.kubeconfig.or_else(|| before.as_ref()?.spec.kubeconfig.clone());
        let action = Action::between(before.as_ref().map(|before| &*before.spec), &spec);
        if action != Action::Unchanged {
            actor.require_admin("register or change a cluster").map_err(refused)?;
        }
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
        Ok((action, finding.into_iter().map(wire::finding).collect()))
    }
}

fn require_no_blocker<'a>(findings: impl IntoIterator<Item = &'a v1::Finding>) -> Result<()> {
    let blocker = findings.into_iter().find(|finding| wire::is_blocker(finding));
    blocker.map_or(Ok(()), |it| {
        Err(Exit::Refused.because(format!("{}: {}; {}", it.object, it.message, it.remedy)))
    })
}

fn require_no_other_removal(proposals: &[Proposal], shown: &[v1::PlannedMachine]) -> Result<()> {
    let removals = proposals
        .iter()
        .flat_map(|proposal| &proposal.plan.turns)
        .filter(|turn| turn.method == Method::Remove);
    match removals.filter_map(planned_machine).find(|machine| !shown.contains(machine)) {
        Some(other) => Err(Exit::Refused.because(format!(
            "the plan has changed meanwhile, and would remove {}; look at it again",
            other.name
        ))),
        None => Ok(()),
    }
}

fn events(actor: &Actor, proposal: &Proposal, draft: &Draft) -> Vec<Write> {
    let Proposal { kind, name, action, summary, .. } = proposal;
    let Some(run) = proposal.run.and_then(|place| draft.rollouts.get(place)) else {
        return vec![by(actor, "", "", format!("applied {kind} {name} ({action})"))];
    };
    let waived = run
        .header
        .spec
        .waive
        .iter()
        .map(|waiver| format!("waived {} for {}", waiver.check, waiver.object));
    let spec = &run.header.spec;
    let overrides = [
        (spec.allow_control_plane_downtime, "allowed control-plane downtime"),
        (spec.drain.delete_empty_dir_data, "allowed emptyDir data to be deleted"),
        (spec.drain.delete_unmanaged_pods, "allowed unmanaged pods to be deleted"),
    ];
    [format!("applied: {summary}")]
        .into_iter()
        .chain(waived)
        .chain(
            overrides
                .into_iter()
                .filter(|(is_given, _)| *is_given)
                .map(|(_, words)| words.to_owned()),
        )
        .chain(
            spec.discard.iter().map(|it| format!("allowed volume {} to be discarded", it.volume)),
        )
        .chain(spec.confirmed_off.iter().map(|node| format!("vouched that {node} is off")))
        .map(|message| by(actor, name, "", message))
        .collect()
}
