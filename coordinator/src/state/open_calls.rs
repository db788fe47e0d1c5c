//! Which hosts have a call open for which change. A drain starts only for a caller that is there.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use noderoll_engine::observed::{Caller, Callers};
use noderoll_engine::{ChangeName, HostId};
use parking_lot::Mutex;

use crate::wake::Wake;

type Key = (HostId, ChangeName);

/// For each host and change, how many calls are open and when the last one ended.
#[derive(Clone, Default)]
pub struct OpenCalls(Arc<Mutex<BTreeMap<Key, (usize, Timestamp)>>>);

/// A call that counts as open until this is dropped.
pub struct OpenCall {
    open_calls: OpenCalls,
    key: Key,
    wake: Arc<Wake>,
}

impl OpenCalls {
    pub fn enter(&self, key: Key, wake: &Arc<Wake>) -> OpenCall {
        self.0.lock().entry(key.clone()).or_default().0 += 1;
        OpenCall { open_calls: self.clone(), key, wake: Arc::clone(wake) }
    }

    /// Forgets a host's callers that have left, except those that a request may still wait for.
    pub fn prune(&self, host: &HostId, is_open: impl Fn(&ChangeName) -> bool) {
        self.0
            .lock()
            .retain(|(whose, change), (calls, _)| whose != host || *calls > 0 || is_open(change));
    }

    pub fn restart_absences(&self, now: Timestamp) {
        self.0.lock().values_mut().for_each(|(_, left_at)| *left_at = now);
    }

    pub fn callers(&self) -> Callers {
        let caller = |(calls, left_at): (usize, Timestamp)| {
            if calls > 0 { Caller::Present } else { Caller::LeftAt(left_at) }
        };
        self.0.lock().iter().map(|(key, calls)| (key.clone(), caller(*calls))).collect()
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        if let Some((calls, left_at)) = self.open_calls.0.lock().get_mut(&self.key) {
            *calls = calls.saturating_sub(1);
            *left_at = Timestamp::now();
        }
        self.wake.for_a_pass();
    }
}
