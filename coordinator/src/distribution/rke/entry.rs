//! One item of `nodes` in `cluster.yml`, as rke understands it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What identifies a host to rke.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The name of its Node.
    pub name: String,
    /// rke connects to this address, and tells hosts apart by it alone.
    pub address: String,
    pub internal_address: Option<String>,
}

impl Entry {
    pub fn read(item: &Value) -> Self {
        let address = text(&item["address"]).unwrap_or_default();
        Self {
            name: text(&item["hostname_override"]).unwrap_or(address.clone()).to_lowercase(),
            internal_address: text(&item["internal_address"]),
            address,
        }
    }

    /// Returns the address that the node has inside the cluster.
    pub fn node_address(&self) -> &str {
        self.internal_address.as_ref().unwrap_or(&self.address)
    }

    /// A host with two addresses keeps the one that rke connects to.
    pub fn with_node_address(mut self, address: &str) -> Self {
        if self.node_address() == self.address {
            address.clone_into(&mut self.address);
        }
        self.internal_address = self.internal_address.map(|_| address.to_owned());
        self
    }
}

pub fn is_worker_only(item: &Value) -> bool {
    item["role"].as_array().is_some_and(|roles| roles.iter().all(|role| role == "worker"))
}

/// rke reads any scalar as text where it wants text, and takes an empty one as unset.
pub fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()).filter(|text| !text.is_empty()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}
