//! Rancher's own object for a node. Deleting that, and not the Node, is how a node leaves.

use anyhow::{Context as _, Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Registration;
use super::api::{Rancher, is_name};

const MACHINES: &str = "/v1/cluster.x-k8s.io.machines";
const NAME: &str = "cluster.x-k8s.io/machine";
const NAMESPACE: &str = "cluster.x-k8s.io/cluster-namespace";

/// A Cluster API Machine for the system agent, and otherwise a node of the `/v3` API.
#[derive(Serialize, Deserialize)]
pub struct Machine {
    /// This is its path in Rancher's API.
    pub path: String,
    /// This is its name without the namespace.
    pub name: String,
}

/// The machines of a cluster, as Rancher listed them.
pub struct Machines {
    registration: Registration,
    listed: Vec<Value>,
}

impl Machines {
    pub async fn list(rancher: &Rancher, registration: Registration) -> Result<Self> {
        let listed = match registration {
            Registration::Docker => rancher.list_own("nodes").await?,
            Registration::SystemAgent => rancher.list(MACHINES).await?,
        };
        Ok(Self { registration, listed })
    }

    /// Fails for a machine that Rancher created, since deleting that destroys the virtual machine.
    pub fn of(&self, node: &Node) -> Result<Option<Machine>> {
        let name = node.name_any();
        let Some(found) = self.listed.iter().find(|machine| self.is_of(machine, node)) else {
            return Ok(None);
        };
        let is_set = |key: &str| found[key].as_str().is_some_and(|value| !value.is_empty());
        let (is_custom, collection) = match self.registration {
            Registration::Docker => {
                (!is_set("nodeTemplateId") && !is_set("nodePoolId"), "/v3/nodes")
            }
            Registration::SystemAgent => {
                (found["spec"]["infrastructureRef"]["kind"] == "CustomMachine", MACHINES)
            }
        };
        ensure!(
            is_custom,
            "Rancher created the machine {name}, and would destroy it; only custom clusters can be rolled"
        );
        let id = found["id"].as_str().unwrap_or_default();
        let (_, own_name) = (id.split_once([':', '/']))
            .filter(|(namespace, name)| is_name(namespace) && is_name(name))
            .with_context(|| format!("Rancher gives {name} an id that cannot be read"))?;
        Ok(Some(Machine { path: format!("{collection}/{id}"), name: own_name.to_owned() }))
    }

    fn is_of(&self, machine: &Value, node: &Node) -> bool {
        let says =
            |key: &str, value: &Value| node.annotations().get(key).is_some_and(|v| v == value);
        match self.registration {
            Registration::Docker => machine["nodeName"] == node.name_any(),
            // A kubelet can edit its Node's annotations, so the Machine has to agree.
            Registration::SystemAgent => {
                says(NAME, &machine["metadata"]["name"])
                    && says(NAMESPACE, &machine["metadata"]["namespace"])
                    && machine["status"]["nodeRef"]["name"] == node.name_any()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn find(registration: Registration, listed: Value) -> Result<Option<String>> {
        let annotations = json!({NAME: "custom-1", NAMESPACE: "fleet-default"});
        let node = json!({"metadata": {"name": "w1", "annotations": annotations}});
        let machines = Machines { registration, listed: vec![listed] };
        Ok(machines.of(&serde_json::from_value(node)?)?.map(|machine| machine.path))
    }

    fn machine(name: &str, node: &str, kind: &str) -> Value {
        json!({
            "id": format!("fleet-default/{name}"),
            "metadata": {"name": name, "namespace": "fleet-default"},
            "spec": {"infrastructureRef": {"kind": kind}},
            "status": {"nodeRef": {"name": node}},
        })
    }

    #[test]
    fn a_machine_and_its_node_must_name_each_other() {
        let find =
            |name, node| find(Registration::SystemAgent, machine(name, node, "CustomMachine"));
        assert_eq!(
            find("custom-1", "w1").unwrap().unwrap(),
            "/v1/cluster.x-k8s.io.machines/fleet-default/custom-1"
        );
        assert_eq!(find("custom-2", "w1").unwrap(), None);
        assert_eq!(find("custom-1", "w2").unwrap(), None);
    }

    #[test]
    fn a_machine_that_rancher_would_destroy_is_refused() {
        let created = machine("custom-1", "w1", "VmwarevsphereMachine");
        assert!(find(Registration::SystemAgent, created).is_err());
        let mut node = json!({"id": "c-1:m-2", "nodeName": "w1", "nodePoolId": ""});
        assert_eq!(find(Registration::Docker, node.clone()).unwrap().unwrap(), "/v3/nodes/c-1:m-2");
        node["nodePoolId"] = "c-1:np-3".into();
        assert!(find(Registration::Docker, node).is_err());
    }
}
