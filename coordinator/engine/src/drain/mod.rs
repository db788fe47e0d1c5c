//! Emptying a node: which pods go, in what order, and when to ask again.

pub mod budget;
mod pod_action;
mod policy;
mod returns;
pub mod scratch;
pub mod surge;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

pub use pod_action::{Blocker, PodAction, pod_action};
pub use policy::{KubectlFlags, Policy, Rule, Settings, SingleReplica, Undrainable};

use self::returns::Returns;
use crate::finding::Check;
use crate::kube::{ObjectName, Owner, Pod, Snapshot, Surge, Topic, Workload};
use crate::{HumanDuration, NodeName, Uid};

/// On the pods of a `podNetwork` gate, which no drain need care for.
pub const PROBE_LABEL: &str = "noderoll/probe";
/// On the pods of `noderoll install`. A drain leaves them, so that an agent can be upgraded in mid-rollout.
pub const INSTALL_LABEL: &str = "noderoll/install";

/// The pause after a refusal whose end no watch will show, such as a webhook's.
const RETRY: HumanDuration = HumanDuration::seconds(1);
/// A budget that shows no room is still asked this often, in case the server sees it otherwise.
const ASK_ANYWAY: HumanDuration = HumanDuration::seconds(10);
/// How long a Deployment that was scaled back may take to show that it no longer asks for the extra pods.
const SCALING_BACK: HumanDuration = HumanDuration::seconds(10);

/// One node's drain. It holds only what spares needless requests, so a new one can take over at any point.
pub struct Drain {
    node: NodeName,
    policy: Policy,
    attempts: BTreeMap<Uid, Attempt>,
    /// How many evictions have been asked of each budget, and of which version of it.
    spent: BTreeMap<ObjectName, (String, usize)>,
    returns: Returns,
    /// The Deployments whose surge is over, or was ruled out.
    not_surged: BTreeSet<Uid>,
    /// When each surge that was given up was last seen.
    given_up: BTreeMap<Uid, Timestamp>,
}

enum Attempt {
    /// The eviction has been held back since this time, until its budget has room.
    Withheld(Timestamp),
    /// The request is in flight, or was accepted and the cache does not show it yet.
    Sent,
    Refused(Timestamp, EvictionRefusal),
}

#[derive(Clone, Debug, PartialEq)]
pub enum EvictionRefusal {
    Budget,
    /// A webhook's denial or a passing error, in the server's words.
    Other(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    Remove {
        pod: ObjectName,
        uid: Uid,
        grace: Option<HumanDuration>,
        ask_budget: bool,
    },
    /// It holds only while the Deployment has these `replicas`.
    Surge {
        deployment: ObjectName,
        uid: Uid,
        replicas: usize,
        surge: Surge,
    },
    RestoreReplicas(ObjectName, Uid),
}

impl Request {
    /// What tells it from the drain's other requests.
    fn key(&self) -> Uid {
        match self {
            Self::Remove { uid, .. } => uid.clone(),
            Self::Surge { uid, replicas, surge, .. } => {
                format!("{uid}.{replicas}.{}", surge.to).into()
            }
            Self::RestoreReplicas(_, uid) => format!("{uid}.back").into(),
        }
    }
}

#[derive(Debug, Default)]
pub struct Round {
    pub requests: Vec<Request>,
    /// Empty once the node is drained.
    pub blockers: Vec<Blocker>,
    /// The blockers will not pass, and nothing more is evicted.
    pub refused: bool,
    pub wake_at: Option<Timestamp>,
    /// A change to any other Node, pod or budget does not call for another round.
    pub awaits: Vec<Topic>,
}

/// The pods that call for another drain of `node`. Those that ignore its cordon would only come back.
pub fn remaining(
    snapshot: &Snapshot,
    node: &NodeName,
    policy: &Policy,
    now: Timestamp,
) -> Vec<ObjectName> {
    snapshot
        .pods
        .on(node)
        .filter(|pod| is_in_the_way(snapshot, pod, policy, now) && !snapshot.ignores_cordon(pod))
        .map(|pod| pod.name.clone())
        .collect()
}

fn is_in_the_way(snapshot: &Snapshot, pod: &Pod, policy: &Policy, now: Timestamp) -> bool {
    // A DaemonSet replaces its finished pod on the spot, for as long as that keeps failing.
    pod_action(snapshot, pod, policy, now) != PodAction::Stays
        && (pod.is_live() || !pod.is_daemon())
}

impl Drain {
    pub fn new(node: NodeName, policy: Policy) -> Self {
        Self {
            node,
            policy,
            attempts: BTreeMap::new(),
            spent: BTreeMap::new(),
            returns: Returns::default(),
            not_surged: BTreeSet::new(),
            given_up: BTreeMap::new(),
        }
    }

    /// Whether a pod that a fresh listing shows on the node keeps the drain from ending.
    pub fn waits_for(&self, snapshot: &Snapshot, pod: &Pod, now: Timestamp) -> bool {
        is_in_the_way(snapshot, pod, &self.policy, now) && !self.returns.spent.contains(&pod.uid)
    }

    /// Notes that a request failed, so that a later round makes it again.
    pub fn refused(&mut self, request: &Request, refusal: EvictionRefusal, now: Timestamp) {
        self.attempts.insert(request.key(), Attempt::Refused(now, refusal));
    }

    pub fn round(&mut self, snapshot: &Snapshot, now: Timestamp) -> Round {
        let awaits = vec![Topic::Node(self.node.clone()), Topic::PodsOn(self.node.clone())];
        let mut round = Round { awaits, ..Round::default() };
        let mut going = Vec::new();
        for pod in snapshot.pods.on(&self.node) {
            match pod_action(snapshot, pod, &self.policy, now) {
                PodAction::Stays => {}
                // A pod that is terminating already loses nothing more by the drain.
                PodAction::Refused(blocker) if pod.due_to_end.is_none() => {
                    round.blockers.push(blocker)
                }
                pod_action => going.push((pod, pod_action)),
            }
        }
        let is_removed = |action: &_| matches!(action, PodAction::Evicted | PodAction::Deleted);
        let removed = going.iter().filter(|(pod, action)| pod.is_live() && is_removed(action));
        self.returns.watch(snapshot, removed.map(|(pod, _)| *pod));
        let is_back = |(pod, _): &mut (&Pod, _)| self.returns.spent.contains(&pod.uid);
        let back: Vec<_> = going.extract_if(.., is_back).collect();
        round.blockers.extend(back.iter().filter_map(|(pod, _)| put_back_by_force(snapshot, pod)));
        if !round.blockers.is_empty() {
            return Round { refused: true, ..round };
        }
        self.leave(snapshot, &back, &mut round);
        let goes_last = |pod: &Pod| pod.critical || pod.serves_storage() || pod.is_attendant();
        let others_remain = going.iter().any(|(pod, _)| !goes_last(pod));
        let due = going
            .iter()
            .filter(|(pod, action)| is_removed(action) && !(goes_last(pod) && others_remain));
        let mut unreplaced =
            self.replace_first(snapshot, due.map(|(pod, _)| *pod), &mut round, now);
        for (pod, pod_action) in &going {
            let blocker = match pod_action {
                _ if pod.due_to_end.is_some() => self.stopping(snapshot, pod, &mut round, now),
                PodAction::Completes => {
                    Blocker::passing(snapshot, pod, "is allowed to run to completion")
                }
                _ if goes_last(pod) && others_remain => {
                    Blocker::passing(snapshot, pod, "is evicted after the ordinary pods")
                }
                _ => match unreplaced.remove(&pod.uid) {
                    Some(cause) => Blocker::passing(snapshot, pod, cause),
                    None => self.remove(
                        snapshot,
                        pod,
                        *pod_action == PodAction::Evicted,
                        &mut round,
                        now,
                    ),
                },
            };
            round.blockers.push(blocker);
        }
        self.put_back(snapshot, &going, &mut round, now);
        if going.is_empty() {
            round.blockers.extend(attached_volumes(snapshot, &self.node));
        }
        round.blockers.sort_by_key(|blocker| (blocker.waiting_helps, blocker.is_routine()));
        round
    }

    /// Pods that keep coming back go down with the node, so their budget must be able to spare them all.
    fn leave(&self, snapshot: &Snapshot, pods: &[(&Pod, PodAction)], round: &mut Round) {
        let mut lost: BTreeMap<_, usize> = BTreeMap::new();
        for (pod, _) in
            pods.iter().filter(|(pod, action)| pod.ready && *action == PodAction::Evicted)
        {
            let Some(&(name, budget)) = budget::guarding(snapshot, pod).first() else { continue };
            let lost = lost.entry(name).or_default();
            *lost += 1;
            if *lost > budget.allowed {
                round.awaits.push(Topic::Budget(name.clone()));
                let cause = format!(
                    "keeps coming back to the cordoned node, and PodDisruptionBudget {name} allows no further eviction"
                );
                let remedy = leave_in_place(snapshot, pod);
                round.blockers.push(Blocker { remedy, ..Blocker::passing(snapshot, pod, cause) });
            }
        }
    }

    fn stopping(
        &self,
        snapshot: &Snapshot,
        pod: &Pod,
        round: &mut Round,
        now: Timestamp,
    ) -> Blocker {
        round.wake_by(pod_action::given_up_at(snapshot, pod, &self.policy));
        if pod.finalizers.is_empty() || pod.due_to_end > Some(now) {
            return Blocker::passing(snapshot, pod, pod_action::STOPPING);
        }
        Blocker::passing(
            snapshot,
            pod,
            format!("is blocked by the finalizer {}", pod.finalizers.join(", ")),
        )
    }

    /// Scales up the Deployments that are to surge, and returns why each pod that has no replacement yet must stay.
    fn replace_first<'a>(
        &mut self,
        snapshot: &'a Snapshot,
        pods: impl Iterator<Item = &'a Pod>,
        round: &mut Round,
        now: Timestamp,
    ) -> BTreeMap<&'a Uid, String> {
        let mut by_owner: BTreeMap<_, (_, Vec<_>)> = BTreeMap::new();
        for pod in pods {
            if let Some((owner, deployment)) = surge::wanted(snapshot, pod, &self.policy) {
                by_owner.entry(owner).or_insert((deployment, Vec::new())).1.push(pod);
            }
        }
        let mut staying = BTreeMap::new();
        for (owner, (deployment, mut pods)) in by_owner {
            // A pod whose eviction is in flight has had its replacement.
            pods.sort_by_key(|pod| !matches!(self.attempts.get(&pod.uid), Some(Attempt::Sent)));
            let step = match self.not_surged.contains(&deployment.uid) {
                true => surge::Step::GiveUp,
                false => surge::next(snapshot, pods[0], pods.len(), &self.policy),
            };
            let (may_go, cause) = match step {
                surge::Step::GiveUp => {
                    self.not_surged.insert(deployment.uid.clone());
                    if !self.is_scaling_back(deployment, round, now) {
                        continue;
                    }
                    (0, "waits for the surge to be undone".into())
                }
                surge::Step::AwaitOther(node) => {
                    (0, format!("waits for the surge for {node} to end"))
                }
                surge::Step::Hold(surge, may_go) => {
                    let replacement =
                        if surge.from == 1 { "a second replica" } else { "a replacement" };
                    let is_new = deployment.surge.as_ref() != Some(&surge);
                    let (name, uid) = (owner.name.clone(), deployment.uid.clone());
                    let request = Request::Surge {
                        deployment: name,
                        uid,
                        replicas: deployment.replicas,
                        surge,
                    };
                    match is_new.then(|| self.ask(request, round, now)).flatten() {
                        Some(refusal) => (may_go, format!("cannot get {replacement}: {refusal}")),
                        None => (may_go, format!("waits for {replacement} to be ready elsewhere")),
                    }
                }
            };
            round.awaits.push(Topic::AnyPod);
            staying.extend(pods.iter().skip(may_go).map(|pod| (&pod.uid, cause.clone())));
        }
        staying
    }

    /// A ReplicaSet doubles its pause with each pod that is refused, until it has all that it wants. An eviction
    /// before then would add to that series, and the replacement could take a quarter of an hour.
    fn is_scaling_back(
        &mut self,
        deployment: &Workload,
        round: &mut Round,
        now: Timestamp,
    ) -> bool {
        if deployment.surged_for() == Some(&self.node) {
            self.given_up.insert(deployment.uid.clone(), now);
            return true;
        }
        let until = self.given_up.get(&deployment.uid).map(|at| SCALING_BACK.after(*at));
        let until = until.filter(|until| deployment.cannot_create && now < *until);
        round.wake_by(until);
        until.is_some()
    }

    /// Ends each surge that has done its work, or cannot.
    fn put_back(
        &mut self,
        snapshot: &Snapshot,
        going: &[(&Pod, PodAction)],
        round: &mut Round,
        now: Timestamp,
    ) {
        for (owner, deployment) in snapshot.workloads.surged_for(&self.node) {
            let is_awaited =
                |(pod, _): &(&Pod, _)| pod.is_live() && snapshot.workload_of(pod) == Some(owner);
            if going.iter().any(is_awaited) && !self.not_surged.contains(&deployment.uid) {
                continue;
            }
            self.not_surged.insert(deployment.uid.clone());
            let refusal = self.ask(
                Request::RestoreReplicas(owner.name.clone(), deployment.uid.clone()),
                round,
                now,
            );
            let cause = refusal.map_or("is being scaled back".into(), |text| {
                format!("cannot be scaled back: {text}")
            });
            round.blockers.push(about(owner, cause));
        }
    }

    fn remove(
        &mut self,
        snapshot: &Snapshot,
        pod: &Pod,
        ask_budget: bool,
        round: &mut Round,
        now: Timestamp,
    ) -> Blocker {
        let guard =
            if ask_budget { budget::guarding(snapshot, pod).first().copied() } else { None };
        if let Some((name, budget)) = guard {
            let held_since =
                match self.attempts.entry(pod.uid.clone()).or_insert(Attempt::Withheld(now)) {
                    Attempt::Withheld(at) | Attempt::Refused(at, EvictionRefusal::Budget) => {
                        Some(*at)
                    }
                    Attempt::Sent | Attempt::Refused(..) => None,
                };
            if let Some(since) = held_since {
                let (version, spent) = self.spent.entry(name.clone()).or_default();
                if *version != budget.resource_version {
                    version.clone_from(&budget.resource_version);
                    *spent = 0;
                }
                // An unready pod may go without using up the budget, and an operator may wait to be asked.
                let is_worth_a_try = || {
                    matches!(self.attempts.get(&pod.uid), Some(Attempt::Withheld(_)))
                        && (!pod.ready
                            || budget::has_operator(snapshot, pod, budget)
                                && budget::never_allows(snapshot, pod, budget, 0))
                };
                if *spent >= budget.allowed && !is_worth_a_try() && now < ASK_ANYWAY.after(since) {
                    round.awaits.push(Topic::Budget(name.clone()));
                    round.wake_by(Some(ASK_ANYWAY.after(since)));
                    return budget::explain(snapshot, pod, (name, budget), &self.policy);
                }
                *spent += usize::from(pod.ready);
                self.attempts.remove(&pod.uid);
            }
        }
        let grace = self.policy.grace_period;
        let request =
            Request::Remove { pod: pod.name.clone(), uid: pod.uid.clone(), grace, ask_budget };
        match (self.ask(request, round, now), guard) {
            (Some(text), _) => {
                Blocker::passing(snapshot, pod, format!("could not be evicted: {text}"))
            }
            (None, Some(guard)) if guard.1.allowed == 0 => {
                budget::explain(snapshot, pod, guard, &self.policy)
            }
            (None, _) => Blocker::passing(snapshot, pod, pod_action::EVICTING),
        }
    }

    /// Makes the request unless it is in flight or was only just refused. Gives the last refusal's words.
    fn ask(&mut self, request: Request, round: &mut Round, now: Timestamp) -> Option<String> {
        let key = request.key();
        let (due, words) = match self.attempts.get(&key) {
            Some(Attempt::Sent) => return None,
            Some(Attempt::Refused(at, EvictionRefusal::Other(words))) => {
                (RETRY.after(*at), Some(words.clone()))
            }
            Some(Attempt::Refused(at, EvictionRefusal::Budget)) => {
                (RETRY.after(*at), Some("a PodDisruptionBudget refused the eviction".into()))
            }
            Some(Attempt::Withheld(_)) | None => (now, None),
        };
        if now < due {
            round.wake_by(Some(due));
        } else {
            self.attempts.insert(key, Attempt::Sent);
            round.requests.push(request);
        }
        words
    }
}

impl Round {
    fn wake_by(&mut self, at: Option<Timestamp>) {
        self.wake_at = self.wake_at.into_iter().chain(at).min();
    }
}

/// Nothing in such a pod says that it would come back, so the plan could not warn of it.
fn put_back_by_force(snapshot: &Snapshot, pod: &Pod) -> Option<Blocker> {
    let cause = "is scheduled on the cordoned node again each time that it is evicted";
    let blocker = || {
        Blocker::passing(snapshot, pod, cause)
            .lasting(Check::ToleratesCordon, leave_in_place(snapshot, pod))
    };
    (!snapshot.ignores_cordon(pod)).then(blocker)
}

fn leave_in_place(snapshot: &Snapshot, pod: &Pod) -> String {
    format!(
        "leave it there with `drain.workloads: [{{name: {}, skip: true}}]`",
        snapshot.subject(pod)
    )
}

fn about(owner: &Owner, cause: String) -> Blocker {
    let remedy =
        format!("kubectl -n {} describe deployment {}", owner.name.namespace, owner.name.name);
    Blocker {
        check: None,
        object: owner.to_string(),
        owner: None,
        cause,
        waiting_helps: true,
        remedy,
    }
}

/// The volumes of pods that have left. Only the node's own kubelet can let them go.
fn attached_volumes(snapshot: &Snapshot, name: &NodeName) -> Vec<Blocker> {
    let Some(node) = snapshot.nodes.get(name).filter(|node| !node.unreachable) else {
        return Vec::new();
    };
    let in_use: Vec<_> = snapshot
        .pods
        .on(name)
        .flat_map(|pod| snapshot.volumes_of(pod))
        .map(|(name, _)| name)
        .collect();
    let attachments = snapshot
        .attachments
        .values()
        .filter(|(on, volume)| on == name && !in_use.contains(&volume));
    let mut volumes: Vec<_> = attachments.map(|(_, volume)| volume).collect();
    // The Node lists them under their drivers' names, which say nothing of whose they are.
    if volumes.is_empty() && in_use.is_empty() {
        volumes.extend(&node.volumes_attached);
    }
    let blocker = |volume| Blocker {
        check: None,
        object: format!("volume {volume}"),
        owner: None,
        cause: "has yet to detach".into(),
        waiting_helps: true,
        remedy: "kubectl get volumeattachments".into(),
    };
    volumes.into_iter().map(blocker).collect()
}
