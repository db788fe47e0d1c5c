//! How an event reaches the reconciler.

use noderoll_engine::reconcile::Touched;
use noderoll_engine::{HostId, NodeName};
use parking_lot::Mutex;
use tokio::sync::Notify;

/// Every event calls for a pass. One that concerns a single host is also followed up without waiting for that.
#[derive(Default)]
pub struct Wake {
    pass: Notify,
    follow_up: Notify,
    touched: Mutex<Touched>,
}

impl Wake {
    pub fn for_a_pass(&self) {
        self.pass.notify_one();
    }

    pub fn for_host(&self, host: &HostId) {
        self.touch(|touched| touched.hosts.insert(host.clone()));
    }

    pub fn for_node(&self, node: &NodeName) {
        self.touch(|touched| touched.nodes.insert(node.clone()));
    }

    fn touch(&self, insert: impl FnOnce(&mut Touched) -> bool) {
        if insert(&mut self.touched.lock()) {
            self.follow_up.notify_one();
        }
        self.for_a_pass();
    }

    pub async fn pass_is_due(&self) {
        self.pass.notified().await;
    }

    pub async fn follow_up_is_due(&self) {
        self.follow_up.notified().await;
    }

    pub fn take_touched(&self) -> Touched {
        std::mem::take(&mut self.touched.lock())
    }
}
