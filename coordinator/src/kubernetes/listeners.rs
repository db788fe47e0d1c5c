//! Wakes each drain only for the changes that concern it, since hundreds may be running.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use noderoll_engine::kube::Topic;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// What an update of the view has changed.
pub(super) enum Changed {
    /// An empty list means that nothing changed which a decision reads.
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
    /// Registers for the next change only. Call it while holding the view, or a change could be
    /// missed.
    pub(super) fn add(&self, topics: Vec<Topic>, listener: &Arc<Notify>) {
        let mut all = self.0.lock();
        let listener = Arc::downgrade(listener);
        for topic in topics {
            let listeners = all.entry(topic).or_default();
            listeners.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&listener));
            listeners.push(listener.clone());
        }
    }

    pub(super) fn notify(&self, changed: &Changed) {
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
