//! The example that upgrades kubeadm, on three servers and a worker.

use anyhow::Result;
use noderoll_tests::{alone, example};

use crate::trio::Trio;

const OLD: &str = "1.33.4";
const NEW: &str = "v1.34.3";

/// The lab has no route to the real repository, so this makes one like it, with links to the lab's programs.
const PACKAGES: &str = r#"
ln -sf /opt/noderoll/$OLD/kube{adm,let} /usr/bin
for archive in /opt/noderoll/$OLD/*.tar; do ctr -n k8s.io images import --no-unpack $archive; done
ctr -n k8s.io images tag registry.k8s.io/pause:3.10{.1,}
mkdir -p /srv/stable:/${NEW%.*}; cd /srv/stable:/${NEW%.*}
for package in kubeadm kubelet kubectl; do
  mkdir -p $package/{DEBIAN,usr/bin}; ln -s /opt/kubernetes/bin/$package $package/usr/bin
  printf '%s\n' "Package: $package" "Version: ${NEW#v}-1.1" 'Architecture: all' 'Maintainer: the lab' 'Description: a link' |
    tee $package/DEBIAN/control >>Packages
  dpkg-deb --build $package
  printf '%s\n' "Filename: ./$package.deb" "Size: $(stat -c %s $package.deb)" "SHA256: $(sha256sum <$package.deb | cut -c -64)" '' >>Packages
done
rm -f /etc/apt/sources.list /etc/apt/sources.list.d/*
echo "deb [trusted=yes] file:/srv/stable:/v${OLD%.*}/ /" >/etc/apt/sources.list.d/kubernetes.list"#;

/// The lab's kernel, images and lack of DNS fail these checks. Its certificates and its etcd are as new as can be.
const OPTIONS: &str = "--patches=/etc/kubeadm-patches --certificate-renewal=false --etcd-upgrade=false \
    --ignore-preflight-errors=SystemVerification,ImagePull,CreateJob,CoreDNSUnsupportedPlugins,CoreDNSMigration";

#[test]
#[ignore = "needs root and the lab"]
fn slow_the_example_upgrades_the_servers_first_and_skips_no_version() -> Result<()> {
    alone(|lab| {
        lab.offer_release(OLD)?;
        let trio = Trio::form(lab, Some(OLD), |host| {
            host.sh(&format!("OLD={OLD} NEW={NEW}{PACKAGES}"))?;
            ["download-kubeadm", "upgrade-kubeadm"]
                .iter()
                .try_for_each(|hook| host.install_example_hook(hook))
        })?;
        let (cluster, coordinator) = (&trio.cluster, &trio.coordinator);
        let file = example("upgrade-kubeadm.yaml")?
            .replace(r#"OPTIONS: """#, &format!("OPTIONS: {OPTIONS:?}"));
        coordinator
            .apply(&file.replace(NEW, "v1.35.0"))?
            .exited(3)?
            .mentions("no minor version may be skipped")?;
        coordinator
            .apply(&format!("{file}  nodes: {{names: [w1]}}\n"))?
            .exited(3)?
            .mentions("is ahead of an API server")?;

        let witness = trio.witness()?;
        coordinator.apply(&file)?.exited(0)?;
        assert_eq!(witness.stop()?, [3]);

        let status = coordinator.expect(0, "watch upgrade-kubeadm -o json")?.json()?;
        let nodes = status["nodes"].as_array().unwrap();
        assert_eq!(nodes[3]["node"], "w1");
        assert!(
            nodes
                .windows(2)
                .all(|pair| pair[0]["endedAt"].as_str() <= pair[1]["startedAt"].as_str()),
            "{status}"
        );
        let kubelets = cluster.kubectl(&["get", "nodes", "-o", "jsonpath={..kubeletVersion}"])?;
        assert_eq!(kubelets, [NEW; 4].join(" "));
        let servers = crate::etcd(coordinator)?["apiServers"].take();
        assert_eq!([0, 1, 2].map(|place| servers[place]["version"].clone()), [NEW; 3]);
        cluster.require_no_traces()
    })
}
