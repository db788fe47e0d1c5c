//! `plan` and `apply`. Both plan a file or a command in the same way, and `apply` then stores all
//! of it or none.

use std::sync::Arc;

use anyhow::Result;
use noderoll_engine::ClusterName;
use noderoll_engine::draft::{Difference, Draft, Footprint, Intent, PoolCommand, Proposal};
use noderoll_engine::drain;
use noderoll_engine::finding::{self, Finding};
use noderoll_engine::observed::ClusterError;
use noderoll_engine::registry::Actor;
use noderoll_engine::spec::{self, ClusterSpec, Document, Method, ScheduleSpec, Waiver};
use noderoll_proto::v1::{self, pool_request};
use noderoll_proto::{Exit, sha256};

use super::deletion::require_unused;
use super::preflight::{Depth, planned_machine};
use super::{Coordinator, refused, unknown_command};
use crate::state::{Cache, Change, Clusters, Registered};
use crate::store::{Write, audit};
use crate::users::Role;
use crate::wire;

/// What a file or a pool command asks for.
#[derive(Default)]
struct ApplyRequest {
    clusters: Vec<(ClusterName, ClusterSpec)>,
    intents: Vec<Intent>,
    again: bool,
    dry_run: bool,
    depth: Depth,
    confirmed: Option<v1::Confirmed>,
}

impl Coordinator {
    pub async fn apply(
        &self,
        actor: &Actor,
        role: Role,
        file: v1::ApplyRequest,
    ) -> Result<v1::Applied> {
        let v1::ApplyRequest { text, again, dry_run, confirmed } = file;
        let mut clusters = Vec::new();
        let mut intents = Vec::new();
        for document in spec::read(&text).map_err(|cause| Exit::BadInput.because(cause))? {
            match document {
                Document::Cluster(name, spec) => clusters.push((name, *spec)),
                Document::Driver(name, spec) => intents.push(Intent::Driver(name, spec)),
                Document::Template(name, spec) => intents.push(Intent::Template(name, spec)),
                Document::Pool(name, spec) => {
                    intents.push(Intent::Pool(name, PoolCommand::Declare(spec)))
                }
                Document::Rollout(name, spec) => intents.push(Intent::Rollout(name, spec)),
            }
        }
        let depth = if role < Role::Operator { Depth::RecordsOnly } else { Depth::Full };
        let request = ApplyRequest { clusters, intents, again, dry_run, depth, confirmed };
        self.plan_and_apply(actor, request).await
    }

    pub async fn change_pool(
        &self,
        actor: &Actor,
        request: v1::PoolRequest,
    ) -> Result<v1::Applied> {
        let order = match request.order {
            Some(pool_request::Order::Scale(count)) => PoolCommand::Scale(count.try_into()?),
            Some(pool_request::Order::Refresh(_)) => PoolCommand::Refresh,
            Some(pool_request::Order::DeleteMachines(v1::DeleteMachines { machines, waive })) => {
                let waivers =
                    waive.iter().map(|text| text.parse::<Waiver>()).collect::<Result<_, _>>();
                PoolCommand::DeleteMachines(
                    machines,
                    waivers.map_err(|cause| Exit::BadInput.because(cause))?,
                )
            }
            Some(pool_request::Order::Delete(_)) => PoolCommand::Delete,
            None => return Err(unknown_command()),
        };
        let intents = vec![Intent::Pool(request.pool.into(), order)];
        let v1::PoolRequest { dry_run, confirmed, .. } = request;
        let request = ApplyRequest { intents, dry_run, confirmed, ..ApplyRequest::default() };
        self.plan_and_apply(actor, request).await
    }

    pub(super) async fn roll_pool_back(&self, actor: &Actor, pool: &str) -> Result<String> {
        let intents = vec![Intent::Pool(pool.into(), PoolCommand::RollBack)];
        let applied =
            self.plan_and_apply(actor, ApplyRequest { intents, ..ApplyRequest::default() }).await?;
        require_no_blocker(applied.documents.iter().flat_map(|planned| &planned.findings))?;
        if applied.outdated {
            return Err(Exit::Refused.because(format!("pool {pool} has just changed; try again")));
        }
        Ok(format!(
            "pool {pool}: rolling back; the old nodes take their pods back, and the new ones go"
        ))
    }

    async fn plan_and_apply(&self, actor: &Actor, request: ApplyRequest) -> Result<v1::Applied> {
        let mut clusters = self.state.synced_clusters().await;
        let mut documents = Vec::new();
        let mut registered = Clusters::new();

        for (name, spec) in &request.clusters {
            let (action, mut findings) =
                self.propose_cluster(actor, name, spec.clone(), &mut clusters).await?;
            let power = match request.depth {
                Depth::Full => self.plan_cluster_power(name, &clusters, &mut findings).await,
                Depth::RecordsOnly => Vec::new(),
            };
            if action != Difference::Unchanged
                && let Some(cluster) = clusters.get(name)
            {
                registered.insert(name.clone(), cluster.clone());
            }
            documents.push(v1::Planned {
                kind: "Cluster".into(),
                name: name.to_string(),
                action: action.to_string(),
                findings: findings.into_iter().map(wire::finding).collect(),
                power,
                ..Default::default()
            });
        }
        if request.intents.iter().any(|it| matches!(it, Intent::Pool(..) | Intent::Rollout(..))) {
            self.executor.refresh_facts().await;
            self.executor.probe(&clusters).await;
        }

        let make_draft = |cache: &Cache| {
            for (name, after) in &registered {
                let before = cache.infra.clusters.get(name).and_then(|it| it.cluster().uid());
                // A run that began in one cluster must not go on in another.
                if before.is_some_and(|uid| after.spec.uid.as_ref() != Some(uid)) {
                    require_unused(name, cache)?;
                }
            }
            let mut draft = Draft::new(&cache.infra.registry, &cache.runs, actor, request.again);
            let proposals: Result<Vec<Proposal>, _> =
                cache.infra.observe_with(&clusters, |observed| {
                    request.intents.iter().map(|intent| draft.propose(intent, observed)).collect()
                });
            for run in draft.changed.iter().filter_map(|place| cache.runs.get(*place)) {
                run.require_resynced().map_err(refused)?;
            }
            proposals.map(|proposals| (draft, proposals)).map_err(refused)
        };
        let (draft, proposals) = make_draft(&*self.state.lock().await)?;
        let uid_of = |name: &ClusterName| clusters.get(name)?.cluster().uid().cloned();
        let examined = Footprint::of(&proposals, &draft, uid_of);
        for proposal in proposals {
            documents.push(self.preflight(proposal, &draft, &clusters, request.depth).await);
        }
        if request.dry_run {
            self.add_differences(actor, (&registered, &request.intents), &mut documents).await?;
        }
        let refused =
            require_no_blocker(documents.iter().flat_map(|planned| &planned.findings)).is_err();
        let fingerprint = sha256(examined.to_string().as_bytes());
        let applied = v1::Applied { refused, documents, fingerprint, outdated: false };
        if refused || request.dry_run {
            return Ok(applied);
        }

        // The preflight ran without the lock, so the draft is made again from the current state.
        let mut cache = self.state.lock().await;
        let (draft, proposals) = make_draft(&cache)?;
        let findings = proposals.iter().flat_map(|proposal| proposal.plan.findings.clone());
        require_no_blocker(&findings.map(wire::finding).collect::<Vec<_>>())?;
        // The cluster that a name stands for may have changed too, unless this file says which it is.
        let uid_of = |name: &ClusterName| {
            registered.get(name).or(cache.infra.clusters.get(name))?.cluster().uid().cloned()
        };
        let agreed = request.confirmed.as_ref().map(|it| &it.fingerprint);
        if agreed.is_some_and(|agreed| !agreed.is_empty() && *agreed != applied.fingerprint)
            || !Footprint::of(&proposals, &draft, uid_of).is_within(&examined)
        {
            return Ok(v1::Applied { refused: true, outdated: true, ..applied });
        }
        if let Some(confirmed) = &request.confirmed {
            require_no_other_removal(&proposals, &confirmed.machines)?;
        }
        let mut writes = Vec::new();
        for (name, cluster) in &registered {
            writes.push(audit(actor, "", "", format!("applied cluster {name}")));
            let losses = allowed_losses(&cluster.spec.drain).into_iter();
            writes.extend(losses.map(|it| audit(actor, "", "", format!("{it} in cluster {name}"))));
        }
        for proposal in proposals.iter().filter(|it| it.difference != Difference::Unchanged) {
            writes.extend(audit_entries(actor, proposal, &draft));
        }
        for (place, run) in draft.runs.into_iter().enumerate() {
            if draft.changed.contains(&place) {
                writes.push(Write::run(run));
            }
        }
        let registry = Some(draft.registry);
        cache.commit(Change { writes, registry, clusters: registered.clone() }).await?;
        self.reconciler.reconcile_now(&mut cache).await;
        drop(cache);
        for cluster in registered.values() {
            // If this fails, the cluster's watcher keeps trying and shows the cause.
            let _ = cluster.cluster().take_lease(false).await;
        }
        Ok(applied)
    }

    /// Puts the cluster among `clusters`, so that the file's rollouts are planned against it.
    async fn propose_cluster(
        &self,
        actor: &Actor,
        name: &ClusterName,
        mut spec: ClusterSpec,
        clusters: &mut Clusters,
    ) -> Result<(Difference, Vec<Finding>)> {
        let before = clusters.get(name).map(Registered::pinned);
        if let Some(before) = &before {
            spec.keep_access_of(&before.spec);
        }
        let stored = before.as_ref().map(|before| &*before.spec);
        let action = Difference::between(
            stored.map(|it| if spec.is_stored_as(it) { &spec } else { it }),
            &spec,
        );
        if action != Difference::Unchanged {
            actor.require_admin("register or change a cluster").map_err(refused)?;
        }
        let finding = match before.filter(|before| before.spec.has_access_of(&spec)) {
            Some(before) => {
                clusters.insert(name.clone(), Registered { spec: Arc::new(spec), ..before });
                None
            }
            None if spec.kubeconfig.is_none() => Some(finding::refusal(
                "cluster",
                name,
                format!("cluster {name} has no kubeconfig"),
                "give `kubeconfig`, a file on the coordinator",
            )),
            None => {
                let watched =
                    super::watch(name, spec, &self.authority, &self.paths, &self.state.wake);
                let trouble = watched.cluster().await_sync().await;
                clusters.insert(name.clone(), watched.pinned());
                trouble.map(|trouble| {
                    let message = format!("cluster {name}: {trouble}");
                    if let ClusterError::Foreign(_) = trouble {
                        let remedy = format!("noderoll take-over {name}");
                        finding::warning("cluster", name, message, remedy)
                    } else {
                        let remedy = "check its kubeconfig on the coordinator";
                        finding::refusal("cluster", name, message, remedy)
                    }
                })
            }
        };
        Ok((action, Vec::from_iter(finding)))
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
        .flat_map(|proposal| &proposal.plan.operations)
        .filter(|op| op.method() == Method::Remove);
    match removals.filter_map(planned_machine).find(|machine| !shown.contains(machine)) {
        Some(other) => Err(Exit::Refused.because(format!(
            "the plan has changed meanwhile, and would remove {}; look at it again",
            other.name
        ))),
        None => Ok(()),
    }
}

fn allowed_losses(drain: &drain::Settings) -> Vec<String> {
    wire::flags([
        (drain.delete_empty_dir_data == Some(true), "allowed emptyDir data to be deleted"),
        (drain.delete_unmanaged_pods == Some(true), "allowed unmanaged pods to be deleted"),
    ])
}

/// Every waiver and override gets an entry of its own.
fn audit_entries(actor: &Actor, proposal: &Proposal, draft: &Draft) -> Vec<Write> {
    let Proposal { kind, name, difference: action, summary, .. } = proposal;
    let Some(run) =
        proposal.run.and_then(|place| draft.runs.get(place)).or(proposal.trial.as_ref())
    else {
        return vec![audit(actor, "", "", format!("applied {kind} {name} ({action})"))];
    };
    let spec = &run.meta.spec;
    let mut messages = vec![format!("applied: {summary}")];
    let scheduled =
        |it: &ScheduleSpec| format!("scheduled it for \"{}\" in {}", it.cron(), it.time_zone());
    messages.extend(spec.schedule.iter().map(scheduled));
    messages.extend(spec.waive.iter().map(|it| format!("waived {} for {}", it.check, it.object)));
    messages.extend(wire::flags([(
        spec.allow_control_plane_downtime,
        "allowed control-plane downtime",
    )]));
    messages.extend(allowed_losses(&spec.drain));
    messages.extend(
        spec.discard.iter().map(|it| format!("allowed volume {} to be discarded", it.volume)),
    );
    messages.extend(spec.confirmed_off.iter().map(|node| format!("vouched that {node} is off")));
    messages.into_iter().map(|message| audit(actor, name, "", message)).collect()
}
