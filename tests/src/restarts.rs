//! A join is proved only once the host has started again by itself, from what is on its disk.

use anyhow::Result;
use serde_json::Value;

use crate::{Cluster, Host, in_parallel};

impl Cluster {
    /// Cuts the host's power, boots it, and waits until its Node is Ready in that boot.
    pub fn require_back_after_reboot(&self, host: &Host, node: &str) -> Result<()> {
        host.power_off()?;
        host.power_on()?;
        let boot_id = host.boot_id()?;
        crate::wait_until(&format!("{node} to report the new boot"), host.patience(), || {
            Ok(self.node(node)?["status"]["nodeInfo"]["bootID"] == boot_id.as_str())
        })?;
        self.wait_ready(node)
    }

    /// Restarts each host's kubelet, which must be enabled, and waits until the new one has renewed its Lease.
    /// The pods run on, so a set-up that tests share stays fit for the next.
    pub fn require_back_after_restart<'a>(
        &self,
        hosts: impl IntoIterator<Item = &'a Host>,
    ) -> Result<()> {
        in_parallel(hosts, |host| {
            let node = host.sh("systemctl -q is-enabled kubelet; systemctl stop kubelet
                 openssl x509 -noout -subject -in /var/lib/kubelet/pki/kubelet-client-current.pem | sed 's/.*system:node://'")?;
            let lease = ["lease", "-n", "kube-node-lease", &node];
            let renewed_at = |lease: &Value| lease["spec"]["renewTime"].clone();
            let before = renewed_at(&crate::wait_for("its Lease", crate::PATIENCE, || self.get(&lease))?);
            host.sh("systemctl start kubelet")?;
            self.wait(&lease, "to be renewed", |seen| renewed_at(seen) != before)?;
            self.wait_ready(&node)
        })
        .map(drop)
    }
}
