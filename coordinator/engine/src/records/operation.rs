//! The record of an operation: a row of the store, and the checkpoint that is sealed into its host's journal.
//!
//! The record is flat, and has the names of the first release. Renaming one of its fields changes the format.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Version;
use crate::host::Distribution;
use crate::job::Volumes;
use crate::kube::NodeRef;
use crate::lifecycle::{
    Action, Change, Cursor, EtcdBaseline, NodeIdentity, NodeLease, NodeOperation, NodeState,
    Outcome, OutcomeKind, Provisioning, Removal, Saved, SavedPower, Source, Started, State, Status,
    Tasks, Timeline,
};
use crate::node_patch::SavedNodeMetadata;
use crate::probe::{EtcdId, MemberId};
use crate::readiness::{Baseline, Sighting};
use crate::registry::Machine;
use crate::spec::{Method, Roles};
use crate::{ClusterName, HostId, Uid};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Record {
    #[serde(default = "Version::first")]
    version: Version,
    host: HostId,
    method: Method,
    part: Part,
    roles: Roles,
    machine: Option<Box<Machine>>,
    stands_by: bool,
    nodeless: bool,
    hosts_coordinator: bool,
    requested: bool,
    unsquared: bool,
    after: Option<HostId>,
    origin: NodeIdentity,
    goal: NodeIdentity,
    env: BTreeMap<String, String>,
    domain: Option<String>,
    confirmed_off: bool,
    revision: usize,
    wave: Option<u32>,
    stage: Stage,
    ending: Option<Ending>,
    todo: Tasks,
    unfinished: Tasks,
    attempt: u32,
    /// Since version 2.
    named: Option<bool>,
    position: u32,
    reached_at: Timestamp,
    begun: Option<Begun>,
    lease: Option<NodeLease>,
    memory: Memory,
    timeline: Timeline,
    ended_at: Option<Timestamp>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Memory {
    seat: Option<NodeRef>,
    distribution: Distribution,
    enrolment: u32,
    disrupted: bool,
    changed: bool,
    /// Since version 2.
    found_unfit: Option<bool>,
    out: bool,
    set_up_for: Option<ClusterName>,
    settings_saved: bool,
    redrains: u32,
    carried: Option<Box<SavedNodeMetadata>>,
    baseline: Option<Baseline>,
    /// Since version 2.
    sightings: Option<Vec<Sighting>>,
    recovered_at: Option<Timestamp>,
    keep: Vec<String>,
    discard: Vec<String>,
    kubelet_minor: Option<u32>,
    etcd: Option<u64>,
    cluster_identity: Option<Uid>,
    member: Option<u64>,
    resigns: bool,
    guard_is_stale: bool,
    provided: bool,
    served: bool,
    standing_by_since: Option<Timestamp>,
    in_disorder: bool,
    failure_told: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    power: Option<SavedPower>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    failed_remedies: Vec<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Part {
    Selected,
    Supply,
    Unsurge,
    Retire,
    Scrap,
    Banish,
    Repair,
}

#[derive(Serialize, Deserialize)]
enum Stage {
    Queued,
    Active,
    Ended,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Ending {
    verdict: OutcomeKind,
    reason: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Begun {
    at: Timestamp,
    enrolment: u32,
}

impl Serialize for NodeOperation {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (outcome, started, saved) = (self.outcome(), self.started(), self.saved.clone());
        let memory = Memory {
            seat: saved.node,
            distribution: saved.distribution,
            enrolment: saved.enrollment,
            disrupted: self.is_disrupted(),
            changed: self.has_changed_host,
            found_unfit: Some(self.was_unfit),
            out: self.is_detached(),
            set_up_for: saved.set_up_for,
            settings_saved: saved.has_settings,
            redrains: self.redrains,
            carried: saved.metadata,
            baseline: saved.baseline,
            sightings: Some(saved.sightings),
            recovered_at: saved.recovered_at,
            keep: saved.volumes.keep,
            discard: saved.volumes.discard,
            kubelet_minor: saved.kubelet_minor,
            etcd: saved.etcd.id.map(|id| id.0),
            cluster_identity: saved.etcd.cluster_uid,
            member: saved.etcd.member.map(|id| id.0),
            resigns: saved.etcd.is_one_of_two,
            guard_is_stale: started.is_some_and(|it| it.guard_is_stale),
            provided: self.provisioning != Provisioning::NotBegun,
            served: self.provisioning == Provisioning::InService,
            standing_by_since: self.soaking_since,
            in_disorder: outcome.is_some_and(|it| it.cleanup_failed),
            failure_told: outcome.is_some_and(|it| it.is_reported),
            power: Some(saved.power).filter(|power| *power != SavedPower::default()),
            failed_remedies: saved.failed_remedies,
        };
        let record = Record {
            version: Version::CURRENT,
            host: self.host.clone(),
            method: self.method(),
            part: match self.action {
                Action::InPlace(_) | Action::Rejoin(_) | Action::Add(Source::Enrolled) => {
                    Part::Selected
                }
                Action::Add(Source::Pool | Source::Surge) => Part::Supply,
                Action::Remove(Removal::Drained | Removal::ConfirmedOff) => Part::Selected,
                Action::Remove(Removal::ScaleDown | Removal::BlueGreen) => Part::Retire,
                Action::Remove(Removal::Unreachable) => Part::Scrap,
                Action::Remove(Removal::Surge) => Part::Unsurge,
                Action::Remove(Removal::Revoked) => Part::Banish,
                Action::Repair => Part::Repair,
            },
            roles: self.roles,
            machine: self.machine.clone(),
            stands_by: self.action == Action::Remove(Removal::BlueGreen),
            nodeless: self.nodeless,
            hosts_coordinator: self.hosts_coordinator,
            requested: self.action.is_requested(),
            unsquared: self.needs_resync,
            after: self.after.clone(),
            origin: self.from.clone(),
            goal: self.to.clone(),
            env: self.env.clone(),
            domain: self.domain.clone(),
            confirmed_off: self.action.is_confirmed_off(),
            revision: self.revision,
            wave: self.wave,
            stage: match self.state {
                State::Queued(_) => Stage::Queued,
                State::Running(_) | State::CleaningUp(..) => Stage::Active,
                State::Finished(..) => Stage::Ended,
            },
            ending: outcome.map(|it| Ending { verdict: it.kind, reason: it.reason.clone() }),
            todo: self.tasks().clone(),
            unfinished: outcome.map(|it| it.unfinished.clone()).unwrap_or_default(),
            attempt: self.attempt,
            named: Some(self.is_retried_by_name),
            position: self.position,
            reached_at: self.reached_at,
            begun: started.map(|it| Begun { at: it.at, enrolment: it.enrollment }),
            lease: self.lease.clone(),
            memory,
            timeline: self.timeline.clone(),
            ended_at: self.finished_at(),
        };
        record.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for NodeOperation {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let it = Record::deserialize(deserializer)?;
        let impossible = |what| {
            D::Error::custom(format!("the record of host {} has an impossible {what}", it.host))
        };
        let action = it.action().ok_or_else(|| impossible("method"))?;
        let state = it.state().ok_or_else(|| impossible("stage"))?;
        let memory = it.memory;
        let saved = Saved {
            node: memory.seat,
            set_up_for: memory.set_up_for,
            distribution: memory.distribution,
            enrollment: memory.enrolment,
            has_settings: memory.settings_saved,
            metadata: memory.carried,
            baseline: memory.baseline,
            sightings: memory.sightings.unwrap_or_default(),
            recovered_at: memory.recovered_at,
            volumes: Volumes { keep: memory.keep, discard: memory.discard },
            kubelet_minor: memory.kubelet_minor,
            power: memory.power.unwrap_or_default(),
            failed_remedies: memory.failed_remedies,
            etcd: EtcdBaseline {
                id: memory.etcd.map(EtcdId),
                cluster_uid: memory.cluster_identity,
                member: memory.member.map(MemberId),
                is_one_of_two: memory.resigns,
            },
        };
        let status = Status {
            state,
            lease: it.lease,
            node_state: match (memory.out, memory.disrupted) {
                (true, _) => NodeState::Detached,
                (false, true) => NodeState::Disrupted,
                (false, false) => NodeState::Untouched,
            },
            has_changed_host: memory.changed,
            was_unfit: memory.found_unfit.unwrap_or(false),
            provisioning: match (memory.provided, memory.served) {
                (false, _) => Provisioning::NotBegun,
                (true, false) => Provisioning::Begun,
                (true, true) => Provisioning::InService,
            },
            wave: it.wave,
            attempt: it.attempt,
            is_retried_by_name: it.named.unwrap_or(it.attempt > 0),
            redrains: memory.redrains,
            position: it.position,
            reached_at: it.reached_at,
            soaking_since: memory.standing_by_since,
            needs_resync: it.unsquared,
            saved,
            timeline: it.timeline,
        };
        let mut op =
            Self::new(it.host, action, &it.origin.cluster, &it.origin.name).with_status(status);
        op.roles = it.roles;
        op.machine = it.machine;
        op.nodeless = it.nodeless;
        op.hosts_coordinator = it.hosts_coordinator;
        op.after = it.after;
        op.from = it.origin;
        op.to = it.goal;
        op.env = it.env;
        op.domain = it.domain;
        op.revision = it.revision;
        Ok(op)
    }
}

impl Record {
    fn action(&self) -> Option<Action> {
        let change = if self.requested { Change::Caller } else { Change::Steps };
        let is_member = self.machine.as_ref().is_some_and(|machine| machine.pool.is_some());
        Some(match (self.method, self.part) {
            (Method::InPlace, Part::Selected) => Action::InPlace(change),
            (Method::Rejoin, Part::Selected) => Action::Rejoin(change),
            (Method::Add, Part::Selected) => Action::Add(Source::Enrolled),
            (Method::Add, Part::Supply) if is_member => Action::Add(Source::Pool),
            (Method::Add, Part::Supply) => Action::Add(Source::Surge),
            (Method::Remove, Part::Selected) if self.confirmed_off => {
                Action::Remove(Removal::ConfirmedOff)
            }
            (Method::Remove, Part::Selected) => Action::Remove(Removal::Drained),
            (Method::Remove, Part::Retire) if self.stands_by => Action::Remove(Removal::BlueGreen),
            (Method::Remove, Part::Retire) => Action::Remove(Removal::ScaleDown),
            (Method::Remove, Part::Scrap) => Action::Remove(Removal::Unreachable),
            (Method::Remove, Part::Unsurge) => Action::Remove(Removal::Surge),
            (Method::Remove, Part::Banish) => Action::Remove(Removal::Revoked),
            (Method::InPlace, Part::Repair) => Action::Repair,
            _ => return None,
        })
    }

    fn state(&self) -> Option<State> {
        let Memory { guard_is_stale, in_disorder, failure_told, .. } = self.memory;
        let started = self.begun.as_ref().map(|it| Started {
            at: it.at,
            enrollment: it.enrolment,
            guard_is_stale,
        });
        let cursor = Cursor { tasks: self.todo.clone(), started };
        let outcome = self.ending.as_ref().map(|ending| Outcome {
            kind: ending.verdict,
            reason: ending.reason.clone(),
            unfinished: self.unfinished.clone(),
            cleanup_failed: in_disorder,
            is_reported: failure_told,
        });
        Some(match (&self.stage, outcome) {
            (Stage::Queued, None) => State::Queued(cursor.tasks),
            (Stage::Active, None) => State::Running(cursor),
            (Stage::Active, Some(outcome)) => State::CleaningUp(outcome, cursor),
            (Stage::Ended, Some(outcome)) => State::Finished(outcome, self.ended_at?),
            (Stage::Queued, Some(_)) | (Stage::Ended, None) => return None,
        })
    }
}
