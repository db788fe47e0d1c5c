//! A client that writes to the API, and counts etcd's voters, all through a rollout.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use noderoll_tests::{Cluster, Host, Process};

pub struct Witness {
    cluster: Cluster,
    process: Process,
}

impl Witness {
    /// `server` is a kubeadm server that is up. Its API server's certificate for etcd is borrowed.
    pub fn start(cluster: &Cluster, server: &Host) -> Result<Self> {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let lab = cluster.lab();
        for (copy, original) in [
            ("ca.crt", "etcd/ca.crt"),
            ("client.crt", "apiserver-etcd-client.crt"),
            ("client.key", "apiserver-etcd-client.key"),
        ] {
            lab.write(
                &format!("etcd/{copy}"),
                server.read(&format!("/etc/kubernetes/pki/{original}"))?,
            )?;
        }
        let unpack = r#"mkdir -p api; unpack() { sed -n "s/.*$1-data: //p" "$KUBECONFIG" | base64 -d >"api/$2"; }
                        unpack certificate-authority ca.crt; unpack client-certificate client.crt; unpack client-key client.key"#;
        cluster.run(unpack)?.exited(0)?;
        let members = server.sh(
            "cd /etc/kubernetes; etcdctl --endpoints $(sed -n 's/.*--etcd-servers=//p' manifests/kube-apiserver.yaml) \
               --cacert pki/etcd/ca.crt --cert pki/apiserver-etcd-client.crt --key pki/apiserver-etcd-client.key member list | cut -d, -f5",
        )?;

        let mut command = lab.command("python3");
        command
            .args(["-c", include_str!("witness.py"), &format!("https://{}", cluster.endpoint())])
            .args(members.split_whitespace());
        let process = lab
            .spawn(&format!("witness-{}", STARTED.fetch_add(1, Ordering::Relaxed)), &mut command)?;
        ["wrote", "voters"].iter().try_for_each(|word| process.wait_for(word))?;
        Ok(Self { cluster: cluster.clone(), process })
    }

    /// Checks that no acknowledged write is lost, and that two voters were always healthy.
    /// Gives the number of voters, each time that it changed.
    pub fn stop(mut self) -> Result<Vec<usize>> {
        assert!(self.process.is_running()?, "{}", self.process.log()?);
        self.process.kill()?;
        let log = self.process.log()?;
        let kept =
            self.cluster.kubectl(&["-n", "kube-public", "get", "configmaps", "-o", "name"])?;
        let written = || log.lines().filter_map(|line| line.strip_prefix("wrote "));
        let lost: Vec<_> = written()
            .filter(|name| !kept.lines().any(|line| line.ends_with(&format!("/{name}"))))
            .collect();
        assert!(
            lost.is_empty() && written().count() > 5,
            "of {} writes, these are lost: {lost:?}",
            written().count()
        );

        let counts = log.lines().filter_map(|line| line.strip_prefix("voters ")?.split_once(' '));
        let mut counts: Vec<(usize, usize)> = counts
            .map(|(listed, healthy)| (listed.parse().unwrap(), healthy.parse().unwrap()))
            .collect();
        counts.dedup();
        assert!(
            counts.iter().all(|(_, healthy)| *healthy >= 2),
            "voters, and healthy ones: {counts:?}"
        );
        let mut listed: Vec<_> = counts.into_iter().map(|(listed, _)| listed).collect();
        listed.dedup();
        Ok(listed)
    }
}
