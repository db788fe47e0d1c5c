//! What an operation remembers of its host's power, and what each task of a power cycle changes in that.

use jiff::Timestamp;

use crate::lifecycle::Task;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SavedPower {
    /// The leader that last read the power, known by when it began to lead.
    pub read_by: Option<Timestamp>,
    /// That reading, or the cut after it, showed the machine off and the host silent.
    pub is_off: bool,
    /// The boot that the cut is to end.
    pub boot_id: Option<String>,
    /// A cut has begun, and the power has not been restored since. The machine may be off.
    pub is_cut: bool,
    /// A leader went away during the cut, and may have left its fence agent running.
    pub has_stray_cut: bool,
    /// The current step has asked for its one power cycle.
    pub has_cycled: bool,
}

impl SavedPower {
    pub(super) fn note_start(&mut self, task: Task) {
        if task == Task::PowerOff {
            self.is_cut = true;
            self.is_off = false;
        }
    }

    pub(super) fn note_end(&mut self, task: Task) {
        match task {
            Task::PowerOn => self.is_cut = false,
            Task::AwaitBoot => *self = Self { has_cycled: self.has_cycled, ..Self::default() },
            Task::Step(_) | Task::Undo(_) | Task::SetUp(_) => *self = Self::default(),
            _ => {}
        }
    }

    /// Another attempt relies on nothing that this one saw.
    pub(super) fn forget_readings(&mut self) {
        *self = Self { read_by: None, is_off: false, has_cycled: false, ..self.clone() };
    }

    /// Whether a failure at `task`, with `left` to do, must first restore the power.
    pub(super) fn is_owed(&self, task: Task, mut left: impl Iterator<Item = Task>) -> bool {
        let is_cutting = matches!(task, Task::CheckPower | Task::PowerOff);
        self.is_cut && task != Task::PowerOn && (is_cutting || left.any(|it| it == Task::PowerOn))
    }
}
