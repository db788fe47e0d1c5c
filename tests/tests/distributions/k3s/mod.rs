//! k3s and RKE2 workers: the stand-in, or the real ones where variables name them.

mod life;
mod rke2;
mod tuned;
mod upkeep;

use anyhow::Result;
use noderoll_tests::{Coordinator, Host, K3sCluster, Lab, Outcome, Tool, WorkerSetup, rollout};

const REGISTRIES: &str = "mirrors:\n  docker.io: {endpoint: ['https://mirror.example']}\n";

struct World {
    k3s: K3sCluster,
    coordinator: Coordinator,
    w1: Host,
    /// Blank, and enrolled.
    w2: Host,
}

fn world(lab: &Lab, tool: Tool, setup: &WorkerSetup<'_>) -> Result<World> {
    let [server, w1, w2] =
        lab.boot_all(&[("cp1", 11), ("w1", 21), ("w2", 22)])?.try_into().ok().unwrap();
    let k3s = K3sCluster::form(lab, tool, "default", 244, &server)?;
    w1.write(&format!("/etc/rancher/{}/registries.yaml", tool.name()), REGISTRIES)?;
    k3s.join(&w1, "w1", setup)?;
    let coordinator = Coordinator::start(&k3s.cluster)?;
    coordinator.begin(&k3s.cluster.registration_with(""))?;
    coordinator.enrol_nodes([&w1], &[])?;
    coordinator.enrol(&w2, &[])?;
    assert_eq!(coordinator.host("w1")?["distribution"], tool.name());
    Ok(World { k3s, coordinator, w1, w2 })
}

impl World {
    fn apply(&self, name: &str, node: &str, lines: &[&str]) -> Result<Outcome> {
        let nodes = format!("nodes: {{names: [{node}]}}");
        self.coordinator.apply(&rollout(name, &[&[nodes.as_str()], lines].concat()))
    }

    fn reboot(&self, host: &Host) -> Result<()> {
        let cluster = &self.k3s.cluster;
        cluster.require_back_after_reboot(host, host.name())?;
        cluster.wait(&["node", host.name()], "to start without the holding taint", |node| {
            !node.to_string().contains("noderoll/joining")
        })
    }

    /// Where noderoll can make no token, it refuses to add `w2`, and this does as the refusal says.
    fn give_w2_a_token_if_it_must(&self) -> Result<()> {
        if !self.k3s.takes_bootstrap_tokens()? {
            let file = format!("/etc/rancher/{}/config.yaml.d/token.yaml", self.k3s.tool.name());
            self.apply("tokenless", "w2", &["method: Add"])?.exited(3)?.mentions(&file)?;
            self.w2.write(&file, format!("token: {}\n", self.k3s.token))?;
        }
        Ok(())
    }

    /// Removes `w2`, and looks for itself at what is left.
    fn remove_w2(&self, how: &str) -> Result<()> {
        self.apply("remove", "w2", &["method: Remove", how])?.exited(0)?;
        let left = self.w2.run(
            r"find /etc /usr/local /var/lib /run/k3s /data -xdev \( -name '*k3s*' -o -name '*rke2*' -o -name rancher \)
              find /sys/fs/cgroup -maxdepth 2 -name 'kubepods*'
              find /run/containerd/runc/k8s.io /run/containerd/s/*
              iptables-save | grep -e KUBE- -e 10.244. -e 'network policies'
              noderoll-agent scan -o json"
                .replace('\n', " || true\n")
                .as_str(),
        )?;
        assert_eq!(left.stdout, "[]\n");
        assert_eq!(self.k3s.cluster.list(&["nodes"])?.len(), 2);
        Ok(())
    }
}
