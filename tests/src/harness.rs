//! Runs lab tests one at a time, on a lab that they share until one of them fails.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::Lab;

/// The lab that the last test left in good order. Holding the lock is a test's turn.
static KEPT: Mutex<Option<Kept>> = Mutex::new(None);

struct Kept {
    /// The address of the [`Shared`] that set it up.
    owner: usize,
    world: Box<dyn Any + Send>,
    lab: Lab,
}

/// A set-up for tests to share, kept in a `static`. A test that passes must leave it fit for the next.
pub struct Shared<T> {
    set_up: fn(&Lab) -> Result<T>,
}

impl<T: Send + 'static> Shared<T> {
    pub const fn new(set_up: fn(&Lab) -> Result<T>) -> Self {
        Self { set_up }
    }

    /// Runs `test`, after the set-up if that is not in place. A failure prints the lab's state and discards the lab.
    pub fn test(&'static self, test: impl FnOnce(&Lab, &T) -> Result<()>) -> Result<()> {
        let mut turn = KEPT.lock();
        let owner = ptr::from_ref(self).addr();
        let kept = match turn.take().filter(|kept| kept.owner == owner) {
            Some(kept) => kept,
            None => {
                let lab = Lab::start()?;
                let world =
                    explaining_failure(&lab, || (self.set_up)(&lab).context("the set-up failed"))?;
                Kept { owner, world: Box::new(world), lab }
            }
        };
        let world = kept.world.downcast_ref().context("the kept lab belongs to another set-up")?;
        explaining_failure(&kept.lab, || test(&kept.lab, world))?;
        *turn = Some(kept);
        Ok(())
    }
}

/// The next test on a `Shared` set-up starts it afresh.
pub fn end_the_kept_lab() {
    *KEPT.lock() = None;
}

/// Runs `test` in an empty lab of its own. A failure prints the lab's state.
pub fn alone(test: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
    let mut turn = KEPT.lock();
    *turn = None;
    let lab = Lab::start()?;
    explaining_failure(&lab, || test(&lab))
}

fn explaining_failure<T>(lab: &Lab, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let ended = catch_unwind(AssertUnwindSafe(work));
    // The report is long, and a log that is cut short must still have the cause.
    if let Ok(Err(error)) = &ended {
        eprintln!("{error:#}");
    }
    if !matches!(ended, Ok(Ok(_))) {
        eprintln!("{}", lab.report());
    }
    ended.unwrap_or_else(|panic| resume_unwind(panic))
}
