//! How to advance one host: the second of the engine's two decisions.

mod machines;
mod membership;
mod node;
mod requests;
mod servers;
mod steps;

use jiff::Timestamp;

pub(crate) use membership::{preflight, volumes};

use crate::admit::AGENTS_RETURN_WITHIN;
use crate::cluster::{Node, Snapshot};
use crate::host::{Host, Mark};
use crate::job::{Job, Report, Reports, Work};
use crate::rollout::{
    Begun, Failure, Header, Part, Phase, Seat, Stage, Task, Timeline, Turn, Verdict,
};
use crate::servers::Move;
use crate::spec::RolloutSpec;
use crate::world::Trouble;
use crate::{HostId, Span, Wait, World};

/// How long a task may wait for its agent or its cluster before it can begin, and how long past its
/// own timeout we wait to hear how it ended. It covers a server's slow boot.
const PATIENCE: Span = Span::minutes(10);

pub struct Context<'a> {
    pub header: &'a Header,
    pub world: &'a World<'a>,
    pub reports: &'a Reports,
    /// How many of the rollout's other nodes are in quarantine.
    pub quarantined: usize,
    /// The servers that it has yet to take.
    pub servers_to_come: &'a [HostId],
    /// What the drained nodes of a blue-green change wait for.
    pub standby: Option<Wait>,
}

#[derive(Debug)]
pub enum Advance {
    /// The turn has changed. It must be stored before any job that follows from it starts.
    Moved,
    Stays(Waiting),
}

#[derive(Debug)]
pub struct Waiting {
    pub wait: Wait,
    pub jobs: Vec<Job>,
    pub deadline: Option<Timestamp>,
}

/// What a task makes of the moment.
enum Progress {
    Done,
    Pending(Wait, Vec<Job>),
    Failed(String),
    /// It has changed the turn itself.
    Moved,
}

/// Takes an active turn one move further, or says what it waits for and which jobs it wants running.
pub fn advance(turn: &mut Turn, cx: &Context<'_>) -> Advance {
    let now = cx.world.now;
    let Some(task) = turn.task() else {
        conclude(turn, cx);
        return Advance::Moved;
    };
    if steps::is_a_hook_to_pass_over(task, turn, cx) {
        turn.finish_task(now);
        return Advance::Moved;
    }
    if task == Task::Lease {
        turn.stage = Stage::Queued;
        turn.timeline.enter(Phase::Queued, now);
        return Advance::Moved;
    }
    if let Some(wait) = hands_off(turn, task, cx.world) {
        // Its clock starts afresh once it may go on.
        if turn.begun.is_some() && !task.changes_the_host() {
            turn.begun = None;
            return Advance::Moved;
        }
        turn.reached_at = now;
        return Advance::Stays(Waiting { wait, jobs: Vec::new(), deadline: None });
    }

    let allowed = match turn.begun {
        None => Some((PATIENCE, turn.reached_at)),
        Some(begun) => time_allowed(task, turn, cx).map(|span| (span, begun.at)),
    };
    let progress = if turn.begun.is_none() {
        begin(turn, task, cx)
    } else {
        servers::guard_again(turn, task, cx).and_then(|| carry_on(turn, task, cx))
    };
    match progress {
        Progress::Moved => {}
        Progress::Done => turn.finish_task(now),
        Progress::Failed(reason) => fail(turn, task, reason, now),
        // It takes as long as a person needs to mend the control plane, and the task's clock stands still meanwhile.
        Progress::Pending(wait @ (Wait::Guard(_) | Wait::Repointing(_)), jobs) => {
            turn.begun
                .iter_mut()
                .filter(|_| !turn.memory.guard_is_stale)
                .for_each(|begun| begun.at = now);
            return Advance::Stays(Waiting { wait, jobs, deadline: None });
        }
        Progress::Pending(wait, jobs) => {
            let awake_since = cx.world.awake_since;
            let deadline = allowed.map(|(span, since)| {
                // A short timeout must not run out before the agents have found a new coordinator.
                span.after(since.max(awake_since)).max(AGENTS_RETURN_WITHIN.after(awake_since))
            });
            match allowed {
                Some((span, _)) if deadline <= Some(now) => {
                    fail(turn, task, format!("gave up after {span} of waiting for {wait}"), now)
                }
                _ => return Advance::Stays(Waiting { wait, jobs, deadline }),
            }
        }
    }
    Advance::Moved
}

/// Ends a turn that has nothing left to do, but for the hook that tells of a failure.
fn conclude(turn: &mut Turn, cx: &Context<'_>) {
    let (now, has_hook) = (cx.world.now, cx.spec(turn).hooks.on_failure.is_some());
    if turn.has_failed() && has_hook && !std::mem::replace(&mut turn.memory.failure_told, true) {
        return turn.detour(Task::OnFailure, now);
    }
    // A host that is out of its cluster, or failed, stays counted until a person deals with it.
    let stays_counted = if turn.memory.in_disorder {
        turn.memory.disrupted && turn.scrapping().is_none()
    } else {
        let stranded = turn.memory.out && turn.ending.is_some() && turn.part != Part::Banish;
        let back_in_service = turn.verdict() == Some(Verdict::Failed(Failure::Drain));
        stranded || turn.has_failed() && turn.memory.disrupted && !back_in_service
    };
    turn.timeline.after = Timeline::portray(&turn.host, cx.world);
    turn.end(stays_counted, now);
}

/// Why nothing may be done to this host for now. A step that is running on it is left to finish.
fn hands_off(turn: &Turn, task: Task, world: &World<'_>) -> Option<Wait> {
    for cluster in [&turn.origin.cluster, &turn.goal.cluster] {
        if let Err(trouble @ Trouble::Foreign(_)) = world.cluster(cluster) {
            return Some(Wait::Cluster(cluster.clone(), trouble));
        }
    }
    // It acts on workloads, and not on the host.
    if task == Task::PutBack {
        return None;
    }
    let interruptible = turn.begun.is_none() || matches!(task, Task::Drain | Task::Uncordon);
    (interruptible && world.is_marked(&turn.host, Mark::Held)).then_some(Wait::Held)
}

/// Checks again what the task depends on, and records the intent to do it.
fn begin(turn: &mut Turn, task: Task, cx: &Context<'_>) -> Progress {
    let known = turn.memory.clone();
    let ready = match task {
        Task::Destroy if turn.part == Part::Scrap => {
            machines::still_dead(turn, cx).and_then(|| servers::may_be_deleted(turn, cx))
        }
        Task::Stop if turn.part == Part::Banish => cx.agent_is_there(turn),
        Task::Snapshot => servers::guard(turn, Move::of(turn), cx),
        Task::Cordon => servers::may_upgrade(turn, cx).and_then(|| node::remember(turn, cx)),
        Task::Stop => {
            let leaves = Move::Leaves { for_good: !turn.method.joins() };
            node::still_drained(turn, cx)
                .and_then(|| servers::guard(turn, leaves, cx))
                .and_then(|| membership::before_leaving(turn, cx))
        }
        Task::Step(_) | Task::Undo(_) | Task::HandOver => {
            let rests = Move::of(turn) == Move::Rests;
            node::still_drained(turn, cx).and_then(|| cx.agent_is_there(turn)).and_then(|| {
                if rests { servers::guard(turn, Move::Rests, cx) } else { Progress::Done }
            })
        }
        Task::RemoveMember if turn.confirmed_off => {
            membership::still_off(turn, cx).and_then(|| servers::guard(turn, Move::of(turn), cx))
        }
        Task::Farewell | Task::Deregister => {
            machines::find_its_node(turn, cx);
            membership::still_off(turn, cx)
        }
        Task::Join => cx
            .agent_is_there(turn)
            .and_then(|| membership::before_joining(turn, cx))
            .and_then(|| servers::guard(turn, Move::Joins, cx)),
        Task::Needed
        | Task::SetUp(_)
        | Task::Prepare(_)
        | Task::Preflight
        | Task::SaveSettings
        | Task::Uninstall
        | Task::Clean
        | Task::KeepChanges => cx.agent_is_there(turn),
        _ => Progress::Done,
    };
    let ready = ready.and_then(|| {
        if task.changes_the_host() { requests::caller_is_there(turn, cx) } else { Progress::Done }
    });
    if let Progress::Pending(..) = ready {
        // Nothing is stored while it waits, and each check notes its findings again.
        turn.memory = known;
    }
    let Progress::Done = ready else { return ready };

    let now = cx.world.now;
    turn.begun = Some(Begun { at: now, enrolment: cx.host(turn).map_or(0, |host| host.enrolment) });
    turn.memory.provided |= task == Task::Provide;
    turn.memory.served |= task == Task::Uncordon;
    turn.memory.standing_by_since =
        turn.memory.standing_by_since.or((task == Task::Standby).then_some(now));
    turn.memory.changed |= task.changes_the_host();
    turn.memory.disrupted |= task.changes_the_host() || task == Task::Cordon;
    turn.memory.out |=
        matches!(task, Task::Stop | Task::RemoveMember | Task::Deregister | Task::Join);
    task.phase().into_iter().for_each(|phase| turn.timeline.enter(phase, now));
    Progress::Moved
}

fn carry_on(turn: &mut Turn, task: Task, cx: &Context<'_>) -> Progress {
    let spec = cx.spec(turn);
    match task {
        Task::Lease => Progress::Done,
        Task::Needed => steps::needed(turn, cx),
        Task::Prepare(index) => steps::step(turn, spec.prepare.get(index), cx),
        Task::Step(index) => steps::step(turn, spec.steps.get(index), cx),
        Task::Undo(index) => steps::step(turn, spec.undo.get(index), cx),
        Task::KeepChanges => steps::keep_changes(turn, cx),
        Task::HandOver => requests::hand_over(turn, cx),
        Task::BeforeDrain | Task::AfterJoin | Task::OnFailure => {
            steps::step(turn, spec.hooks.of(task), cx)
        }
        Task::GateBefore(index) | Task::GateCordoned(index) | Task::GateAfter(index) => {
            steps::gate(turn, spec.gates.get(index), cx)
        }
        Task::Cordon | Task::Fence => node::cordon(turn, task, cx),
        Task::Drain => node::drain(turn, cx),
        Task::PutBack => node::put_back(turn, cx),
        Task::Heartbeat => node::heartbeat(turn, cx),
        Task::Verify => node::verify(turn, cx),
        Task::Settle => node::settle(turn, cx),
        Task::Uncordon => node::imprint(turn, crate::imprint::uncordon, cx),
        Task::Quarantine => node::imprint(turn, crate::imprint::quarantine, cx),
        Task::Release => steps::note_success(turn, cx)
            .and_then(|| node::imprint(turn, crate::imprint::release, cx)),
        Task::Preflight => membership::check(turn, cx),
        Task::SaveSettings => membership::save_settings(turn, cx),
        Task::Stop => membership::stop(turn, cx),
        Task::Deregister => membership::deregister(turn, cx),
        Task::Uninstall => membership::uninstall(turn, cx),
        Task::Clean => membership::clean(turn, cx),
        Task::Join => servers::not_astray(turn, cx).and_then(|| membership::join(turn, cx)),
        Task::Farewell => membership::farewell(turn, cx),
        Task::Snapshot => servers::snapshot(turn, cx),
        Task::Repoint => servers::repoint(turn, cx),
        Task::MoveLeader => servers::move_leader(turn, cx),
        Task::RemoveMember => servers::remove_member(turn, cx),
        Task::Serve => servers::serves(turn, cx),
        Task::Provide => machines::provide(turn, cx),
        Task::SetUp(index) => {
            let step =
                turn.machine.as_ref().and_then(|machine| machine.made_as.steps.get(index)).cloned();
            steps::step(turn, step.as_ref(), cx)
        }
        Task::Standby => machines::stand_by(cx),
        Task::Destroy => machines::destroy(turn, cx),
        Task::Forget => machines::forget(turn, cx),
        Task::Revoke => cx.run(turn, Work::Revoke, "its identity to be revoked"),
    }
}

/// The engine's own deadline for a task that has begun. Where the job has a timeout, this is only a backstop.
fn time_allowed(task: Task, turn: &Turn, cx: &Context<'_>) -> Option<Span> {
    let spec = cx.spec(turn);
    let own = match task {
        Task::HandOver => return Some(cx.header.request.as_ref()?.hold),
        Task::BeforeDrain
        | Task::AfterJoin
        | Task::OnFailure
        | Task::Prepare(_)
        | Task::SetUp(_)
        | Task::Step(_)
        | Task::Undo(_) => {
            let step = turn.step(spec)?;
            if !steps::times_itself(step, turn, cx) {
                return step.timeout();
            }
            step.timeout()
        }
        // A driver has a timeout of its own, and a soak an end.
        Task::Provide | Task::Destroy | Task::Standby => None,
        Task::GateBefore(index) | Task::GateCordoned(index) | Task::GateAfter(index) => {
            Some(spec.gates.get(index)?.timeout)
        }
        Task::Drain => Some(spec.drain.timeout),
        Task::Stop | Task::Farewell | Task::Deregister | Task::Join => {
            Some(membership::CLUSTER_HALF)
        }
        Task::Needed | Task::KeepChanges | Task::Snapshot | Task::Uninstall | Task::Clean => {
            Some(steps::BUILT_IN)
        }
        Task::Verify | Task::Heartbeat | Task::Serve => return Some(spec.verify_timeout),
        Task::Settle => return Some(spec.settle_timeout),
        _ => return Some(PATIENCE),
    };
    own.map(|own| own.plus(PATIENCE))
}

fn fail(turn: &mut Turn, task: Task, reason: String, now: Timestamp) {
    if let Some(earlier) = &turn.ending {
        // A command came while this hook ran. The turn only waited for its end, and goes on its way back.
        let was_interrupted = match task {
            Task::Needed | Task::Prepare(_) | Task::BeforeDrain => true,
            Task::OnFailure => !turn.has_failed(),
            _ => false,
        };
        if was_interrupted {
            return turn.finish_task(now);
        }
        let (verdict, reason) = (
            if turn.has_failed() { earlier.verdict } else { Verdict::Failed(Failure::Task) },
            format!("{}; then {reason}", earlier.reason),
        );
        turn.memory.in_disorder |= task != Task::OnFailure;
        return turn.stop_short(verdict, reason, &[], now);
    }
    let is_gate = matches!(task, Task::GateBefore(_) | Task::GateCordoned(_) | Task::GateAfter(_));
    let instead: &[Task] = match task {
        Task::Drain => &[Task::PutBack],
        _ if task.comes_after_the_change() => &[Task::Fence],
        _ => &[],
    };
    turn.stop_short(
        Verdict::Failed(if is_gate { Failure::Gate } else { Failure::Task }),
        reason,
        turn.scrapping().unwrap_or(instead),
        now,
    );
}

impl Progress {
    fn waiting(what: impl Into<String>) -> Self {
        Self::Pending(Wait::For(what.into()), Vec::new())
    }

    fn and_then(self, next: impl FnOnce() -> Self) -> Self {
        if let Self::Done = self { next() } else { self }
    }
}

impl<'a> Context<'a> {
    fn spec(&self, turn: &Turn) -> &'a RolloutSpec {
        self.header.spec_of(turn)
    }

    fn host(&self, turn: &Turn) -> Option<&'a Host> {
        self.world.hosts.get(&turn.host)
    }

    fn agent_is_there(&self, turn: &Turn) -> Progress {
        if self.world.is_connected(&turn.host) {
            Progress::Done
        } else {
            Progress::Pending(Wait::AgentAway, Vec::new())
        }
    }

    fn report(&self, turn: &Turn) -> Option<&'a Report> {
        self.reports.get(&self.header.step_id(turn))
    }

    /// Wants the current task's job running until it reports an end.
    fn run(&self, turn: &Turn, work: Work, what: impl std::fmt::Display) -> Progress {
        let wait = match self.report(turn) {
            Some(Report::Succeeded) => return Progress::Done,
            Some(
                Report::Failed { message, .. }
                | Report::Unknown(message)
                | Report::Reverted(message),
            ) => return Progress::Failed(message.clone()),
            Some(Report::Pending(wait)) => wait.clone(),
            None => Wait::For(what.to_string()),
        };
        Progress::Pending(
            wait,
            vec![Job { id: self.header.step_id(turn), host: turn.host.clone(), work }],
        )
    }

    /// Decides on what the cluster shows of a seat's Node, but only while that can be trusted.
    fn observe(
        &self,
        seat: &Seat,
        decide: impl FnOnce(&'a Snapshot, Option<&'a Node>) -> Progress,
    ) -> Progress {
        match self.world.cluster(&seat.cluster) {
            Ok(view) => decide(
                view.snapshot,
                view.snapshot.nodes.get(&seat.node).filter(|node| node.uid == seat.uid),
            ),
            Err(trouble) => {
                Progress::Pending(Wait::Cluster(seat.cluster.clone(), trouble), Vec::new())
            }
        }
    }
}
