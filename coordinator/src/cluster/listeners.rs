//! Who waits for which part of a cluster to change. With hundreds of drains, each may wake only for its own.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use noderoll_engine::cluster::Topic;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// What an update of the view has changed.
pub(super) enum Changed {
    /// If there are none, nothing that a decision reads.
    Topics(Vec<Topic>),
    Anything,
}

#[derive(Default)]
pub(super) struct Listeners(Mutex<HashMap<Topic, Vec<Weak<Notify>>>>);

impl Changed {
    pub(super) const NOTHING: Self = Self::Topics(Vec::new());

    pub(super) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Topics(mut these), Self::Topics(those)) => {
                these.extend(those);
                Self::Topics(these)
            }
            _ => Self::Anything,
        }
    }
}

impl Listeners {
    /// For the next change only. Call it before letting go of the view, or a change could slip by.
    pub(super) fn add(&self, topics: Vec<Topic>, listener: &Arc<Notify>) {
        let (mut all, listener) = (self.0.lock(), Arc::downgrade(listener));
        for topic in topics {
            let listeners = all.entry(topic).or_default();
            listeners.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&listener));
            listeners.push(listener.clone());
        }
    }

    pub(super) fn tell(&self, changed: &Changed) {
        let mut all = self.0.lock();
        let due: Vec<_> = match changed {
            Changed::Topics(topics) => {
                topics.iter().filter_map(|topic| all.remove(topic)).collect()
            }
            Changed::Anything => all.drain().map(|(_, listeners)| listeners).collect(),
        };
        due.iter().flatten().filter_map(Weak::upgrade).for_each(|listener| listener.notify_one());
    }
}
