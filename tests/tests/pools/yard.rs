//! A cluster of one server, with the driver `lab`. Each test leaves it with no worker and no machine.

use std::fs;

use anyhow::{Result, ensure};
use noderoll_tests::{
    Cluster, Coordinator, Fleet, Host, Lab, PATIENCE, in_parallel, repository, wait_for,
};
use serde_json::Value;

pub const INSTALL_AGENT: &str = "installAgent: ln -s /opt/noderoll/noderoll-agent /usr/bin; cp /opt/noderoll/*.service /etc/systemd/system";

/// Down from 50 seconds, and still two of a kubelet's heartbeats.
const QUICK_TO_NOTICE: &str = r"sed -i '/- kube-controller-manager$/a\    - --node-monitor-grace-period=25s' /etc/kubernetes/manifests/kube-controller-manager.yaml";

pub struct Yard {
    pub cluster: Cluster,
    pub coordinator: Coordinator,
}

/// With the separator after it, so that several add up to a file.
pub fn document(kind: &str, name: &str, spec: &[&str]) -> String {
    noderoll_tests::document(kind, name, spec) + "---\n"
}

pub fn pool(name: &str, template: &str, count: usize, more: &[&str]) -> String {
    let (template, count) = (format!("template: {template}"), format!("count: {count}"));
    document("NodePool", name, &[&[template.as_str(), &count], more].concat())
}

pub fn made(name: &str, more: &[&str]) -> String {
    document("NodeTemplate", name, &[&["driver: lab", INSTALL_AGENT], more].concat())
}

pub fn lent(name: &str, more: &[&str]) -> String {
    document("NodeTemplate", name, &[&["driver: inventory"], more].concat())
}

pub fn driver(name: &str, path: &str, more: &[&str]) -> String {
    document(
        "NodeDriver",
        name,
        &[&[format!("program: {}", repository(path).display()).as_str()], more].concat(),
    )
}

impl Yard {
    pub fn start(lab: &Lab) -> Result<Self> {
        let Fleet { cluster, coordinator, server, .. } = Fleet::start(lab, 0)?;
        server.sh(QUICK_TO_NOTICE)?;
        lab.write(
            "programs/noderoll-agent.service",
            fs::read(repository("systemd/noderoll-agent.service"))?,
        )?;
        coordinator.begin(&driver("lab", "tests/tests/pools/driver", &[]))?;
        Ok(Self { cluster, coordinator })
    }

    /// Enrolled hosts `s1`, `s2` and so on, in no cluster.
    pub fn spares(&self, count: u8) -> Result<Vec<Host>> {
        in_parallel(1..=count, |number| {
            let host = self.cluster.lab().boot(&format!("s{number}"), 20 + number)?;
            self.coordinator.enrol(&host, &[]).map(|()| host)
        })
    }

    /// The Nodes of these labels, by name.
    pub fn nodes(&self, selector: &str) -> Result<Vec<String>> {
        let nodes = self.cluster.list(&["nodes", "-l", selector])?;
        Ok(nodes.iter().map(|node| node["metadata"]["name"].as_str().unwrap().to_owned()).collect())
    }

    pub fn workers(&self) -> Result<Vec<String>> {
        self.nodes("!node-role.kubernetes.io/control-plane")
    }

    /// The lab's hosts but the server, whether on or off.
    pub fn disks(&self) -> Result<Vec<String>> {
        Ok(self
            .cluster
            .lab()
            .sh("ls disks")?
            .lines()
            .filter(|name| *name != "cp1")
            .map(str::to_owned)
            .collect())
    }

    pub fn listed(&self, kind: &str, name: &str) -> Result<Value> {
        Ok(self
            .coordinator
            .get(kind)?
            .into_iter()
            .find(|it| it["name"] == name)
            .unwrap_or_default())
    }

    /// Waits until what `noderoll get KIND` lists for `name` holds `text`.
    pub fn wait_listed(&self, kind: &str, name: &str, text: &str) -> Result<()> {
        wait_for(&format!("{name} to show {text}"), PATIENCE, || {
            let listed = self.listed(kind, name)?.to_string();
            ensure!(listed.contains(text), "{listed}");
            Ok(())
        })
    }

    /// Restarts the workers that have joined. Then deletes the pool, every template and the spare hosts, and checks that nothing else is left.
    pub fn clear(&self, pool: &str, spares: &[Host]) -> Result<()> {
        let (coordinator, lab) = (&self.coordinator, self.cluster.lab());
        let workers = in_parallel(self.workers()?, |name| Host::existing(lab, &name))?;
        self.cluster.require_back_after_restart(&workers)?;
        coordinator.expect(0, &format!("delete pool {pool} --yes --wait"))?;
        for host in spares {
            assert_eq!(host.sh("noderoll-agent scan -o json")?, "[]");
            assert_eq!(coordinator.host(host.name())?["status"][0], "Spare");
            coordinator.expect(0, &format!("delete host {}", host.name()))?;
            lab.sh(&format!("lab-vm delete {}", host.name()))?;
        }
        for template in coordinator.get("templates")? {
            coordinator
                .expect(0, &format!("delete template {}", template["name"].as_str().unwrap()))?;
        }
        assert_eq!((self.workers()?, self.disks()?), (vec![], vec![]));
        assert_eq!(
            [coordinator.get("pools")?, coordinator.get("machines")?],
            [[Value::Null; 0], []]
        );
        assert_eq!(
            (coordinator.get("hosts")?.len(), lab.sh("find coordinator -path '*/machines/*'")?),
            (1, String::new())
        );
        Ok(())
    }
}
