//! Telling whether some data has changed, with no look at it.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};

/// Stands for one state of some data. Each new one differs from all others.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp(u64);

impl Default for Stamp {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A value that gets a new stamp whenever it is borrowed for a change.
pub struct Stamped<T>(T, Stamp);

impl<T> Stamped<T> {
    pub fn new(value: T) -> Self {
        Self(value, Stamp::default())
    }

    pub fn stamp(&self) -> Stamp {
        self.1
    }
}

impl<T> Deref for Stamped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Stamped<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.1 = Stamp::default();
        &mut self.0
    }
}
