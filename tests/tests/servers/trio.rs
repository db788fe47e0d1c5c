//! Three kubeadm servers behind HAProxy, a worker, and a spare host.

use anyhow::Result;
use noderoll_tests::{Cluster, Coordinator, Host, Lab, Layout, in_parallel};

use crate::witness::Witness;

const HAPROXY: &str = "
defaults
  mode tcp
  timeout connect 1s
  timeout client 1h
  timeout server 1h
  timeout check 5s
  option redispatch 1
listen api
  bind :6443
  option httpchk GET /readyz
  default-server check check-ssl verify none inter 1s rise 1 fall 2 on-marked-down shutdown-sessions
";

pub struct Trio {
    pub cluster: Cluster,
    pub coordinator: Coordinator,
    /// `cp1` to `cp4`, of which any three are the servers.
    pub hosts: Vec<Host>,
    pub worker: Host,
}

impl Trio {
    /// `prepare` comes before a host joins.
    pub fn form(
        lab: &Lab,
        version: Option<&str>,
        prepare: impl Fn(&Host) -> Result<()> + Sync,
    ) -> Result<Self> {
        let mut hosts = lab.boot_all(&[
            ("cp1", 11),
            ("cp2", 12),
            ("cp3", 13),
            ("cp4", 14),
            ("w1", 21),
            ("lb", 10),
        ])?;
        let (balancer, worker) = (hosts.remove(5), hosts.remove(4));
        let backends = (11..=14)
            .chain(111..=114)
            .map(|octet| format!("  server s{octet} 10.77.0.{octet}:6443\n"));
        balancer.write(
            "/etc/haproxy/haproxy.cfg",
            format!("{HAPROXY}{}", backends.collect::<String>()),
        )?;
        balancer.sh("systemd-run -q haproxy -n 1000 -f /etc/haproxy/haproxy.cfg")?;
        in_parallel(hosts[..3].iter().chain([&worker]), prepare)?;

        let cluster = Cluster::found(
            lab,
            &hosts[0],
            Layout { balancer: Some("10.77.0.10:6443".into()), version, etcd: None },
        )?;
        hosts[1..3].iter().try_for_each(|host| cluster.join_server(host))?;
        cluster.join(&worker)?;
        hosts[..3].iter().try_for_each(|host| cluster.wait_ready(host.name()))?;
        let coordinator = Coordinator::start(&cluster)?;
        coordinator.enrol_nodes(hosts[..3].iter().chain([&worker]), &[])?;
        coordinator.enrol(&hosts[3], &[])?;
        Ok(Self { cluster, coordinator, hosts, worker })
    }

    /// The servers and the spare, after a check that etcd and the Nodes agree on who they are.
    pub fn roles(&self) -> Result<([&Host; 3], &Host)> {
        let voters = crate::voters(&self.coordinator)?;
        let nodes = self.cluster.kubectl(&[
            "get",
            "nodes",
            "-l",
            "node-role.kubernetes.io/control-plane",
            "-o",
            "jsonpath={..metadata.name}",
        ])?;
        assert_eq!((nodes, self.cluster.list(&["nodes"])?.len()), (voters.join(" "), 4));
        let (servers, spare): (Vec<_>, Vec<_>) =
            self.hosts.iter().partition(|host| voters.iter().any(|name| name == host.name()));
        Ok((servers.try_into().ok().unwrap(), spare[0]))
    }

    pub fn witness(&self) -> Result<Witness> {
        Witness::start(&self.cluster, self.roles()?.0[0])
    }

    pub fn address_of(&self, host: &Host) -> Result<String> {
        self.cluster.kubectl(&[
            "get",
            "node",
            host.name(),
            "-o",
            "jsonpath={.status.addresses[0].address}",
        ])
    }
}
