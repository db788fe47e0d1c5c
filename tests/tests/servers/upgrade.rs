//! The built-in steps on kubeadm's servers: an upgrade of three and a worker, and new certificates.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use noderoll_tests::{
    Cluster, Coordinator, GATEWAY, Host, PATIENCE, alone, example, rollout, wait_until,
};

use crate::trio::Trio;

const OLD: &str = "1.33.4";
const NEW: &str = "v1.34.3";

const OLD_RELEASE: &str = "
ln -sf /opt/noderoll/$OLD/kube{adm,let} /usr/bin
for archive in /opt/noderoll/$OLD/*.tar; do ctr -n k8s.io images import --no-unpack $archive; done
ctr -n k8s.io images tag registry.k8s.io/pause:3.10{.1,}";
/// The lab has no route to the real repositories, so this makes two like them, with links to the lab's programs.
const PACKAGES: &str = r#"
release() {
  for name in kubeadm kubelet; do
    mkdir -p /root/payload/usr/bin; ln -s $2/$name /root/payload/usr/bin; package "stable:/v${1%.*}" $name "$1-1.1"
  done
  publish "stable:/v${1%.*}"
}
release $OLD /opt/noderoll/$OLD; release ${NEW#v} /opt/kubernetes/bin
subscribe "stable:/v${OLD%.*}"; dpkg -i /srv/stable:/v${OLD%.*}/*.deb; apt-mark hold kubeadm kubelet
echo 'APT::Update::Pre-Invoke {"grep -rh stable: /proc/1/root/etc/apt/sources.list* >>/root/sources";};' >/etc/apt/apt.conf.d/watch"#;
const MIRROR: &str = "mkdir -p mirror/$NEW/bin/linux/amd64; cd mirror/$NEW/bin/linux/amd64
for name in kubeadm kubelet kubectl; do
  on-host w1 cat /opt/kubernetes/bin/$name >$name; sha256sum $name | cut -c -64 >$name.sha256
done";
const MIRROR_PORT: u16 = 8080;
/// The lab's kernel and its lack of a registry and of DNS fail these checks.
const OPTIONS: &str = "join: {extraArgs: [--patches=/etc/kubeadm-patches, \
    '--ignore-preflight-errors=SystemVerification,ImagePull,CreateJob,CoreDNSUnsupportedPlugins,CoreDNSMigration']}";
const EDITS: &str = "sed -i 's/^    - kube-scheduler$/&\\n    - --kube-api-qps=77/' /etc/kubernetes/manifests/kube-scheduler.yaml
echo 'maxPods: 77' >>/var/lib/kubelet/config.yaml; systemctl restart kubelet";

#[test]
#[ignore = "needs root and the lab"]
fn slow_the_example_upgrades_the_servers_first_and_skips_no_version() -> Result<()> {
    alone(|lab| {
        lab.offer_release(OLD)?;
        let versions = format!("OLD={OLD} NEW={NEW}");
        // The first two have packages, and the others plain files.
        let trio = Trio::form(lab, Some(OLD), |host| {
            let packages = if ["cp1", "cp2"].contains(&host.name()) { PACKAGES } else { "" };
            host.with_packages("deb", &format!("{versions}{OLD_RELEASE}{packages}")).map(drop)
        })?;
        let (cluster, coordinator) = (&trio.cluster, &trio.coordinator);
        trio.hosts[..2].iter().try_for_each(|host| host.sh(EDITS).map(drop))?;
        lab.sh(&format!("{versions}; {MIRROR}"))?;
        let mut serve = lab.command("python3");
        let mirror = lab.spawn(
            "mirror",
            serve.args(["-m", "http.server", "-d", "mirror", &MIRROR_PORT.to_string()]),
        )?;
        let cut_off = format!("iptables -A OUTPUT -p tcp --dport {MIRROR_PORT} -j REJECT");
        [&trio.hosts[2], &trio.worker].iter().try_for_each(|host| host.sh(&cut_off).map(drop))?;
        let settings =
            format!("{OPTIONS}\n  releases: {{mirror: 'http://{GATEWAY}:{MIRROR_PORT}'}}");
        coordinator.begin(&cluster.registration_with(&settings))?;

        let file = example("upgrade-kubernetes.yaml")?;
        let plan = |file: &str| coordinator.with_file(&["plan"], file);
        plan(&file.replace(NEW, "v1.35.0"))?
            .exited(3)?
            .mentions("no minor version may be skipped")?;
        plan(&format!("{file}  nodes: {{names: [w1]}}\n"))?
            .exited(3)?
            .mentions("is ahead of an API server")?;
        plan(&file)?
            .exited(0)?
            .mentions("with the packages kubeadm, kubelet")?
            .mentions("from the mirror")?;

        let witness = trio.witness()?;
        // A server takes minutes, so the whole would outlast the deadline of one command.
        coordinator.begin(&file)?;
        wait_until("the upgrade to end", PATIENCE * 15, || {
            sleep(Duration::from_secs(2));
            Ok(!coordinator.noderoll(&["status", "upgrade"])?.stdout.contains("Running"))
        })?;
        coordinator.expect(0, "watch upgrade")?;
        assert_eq!(witness.stop()?, [3]);

        let status = coordinator.expect(0, "watch upgrade -o json")?.json()?;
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
        for host in &trio.hosts[..2] {
            assert_eq!(host.sh("apt-mark showhold | xargs")?, "kubeadm kubelet");
            // The rest of the host saw the old repository while the step downloaded from the new.
            assert_eq!(
                host.sh("grep -o 'v1[.][0-9]*' /root/sources | uniq | xargs")?,
                "v1.33 v1.34"
            );
            host.sh(
                "pgrep -f 'kube-api-qps=7[7]' && grep 'maxPods: 77' /var/lib/kubelet/config.yaml",
            )?;
        }
        assert_eq!(
            mirror.log()?.matches("/kubelet HTTP").count(),
            1,
            "the coordinator fetches once"
        );
        coordinator.with_file(&["apply", "--yes", "--wait", "--again"], &file)?.exited(0)?;
        assert_eq!(coordinator.phases("upgrade")?, ["Unneeded"; 4]);
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_server_serves_its_renewed_certificates_and_a_worker_needs_none() -> Result<()> {
    alone(|lab| {
        let [server, worker]: [Host; 2] =
            lab.boot_all(&[("cp1", 11), ("w1", 21)])?.try_into().ok().unwrap();
        let cluster = Cluster::form(lab, &server, std::slice::from_ref(&worker))?;
        let coordinator = Coordinator::start(&cluster)?;
        coordinator.enrol_nodes([&server, &worker], &[])?;
        let downtime = "allowControlPlaneDowntime: true";
        coordinator
            .apply(&format!("{}  {downtime}\n", example("renew-certificates.yaml")?))?
            .exited(0)?;
        assert_eq!(coordinator.phases("certificates")?, ["Unneeded"; 2]);

        let served = |port| {
            server.sh(&format!("{{ openssl s_client -connect 127.0.0.1:{port} </dev/null || true; }} | openssl x509 -noout -serial"))
        };
        let state = || {
            anyhow::Ok([
                served(6443)?,
                served(2379)?,
                server.read("/etc/kubernetes/scheduler.conf")?,
            ])
        };
        let before = state()?;
        let file = rollout(
            "renew",
            &[
                downtime,
                "needed: {certificatesExpireWithin: 9000h}",
                "steps: [{renewCertificates: {}}]",
            ],
        );
        server.sh("mv /etc/kubernetes/pki/ca.key /root")?;
        coordinator.apply(&file)?.exited(3)?.mentions("it has no /etc/kubernetes/pki/ca.key")?;
        server.sh("mv /root/ca.key /etc/kubernetes/pki")?;
        coordinator.apply(&file)?.exited(0)?;

        assert_eq!(coordinator.phases("renew")?, ["Unneeded", "Done"]);
        assert!(before.iter().zip(state()?).all(|(old, new)| *old != new));
        coordinator
            .expect(0, "logs cp1")?
            .mentions("127.0.0.1:6443 serves a certificate that expires at")?;
        cluster.require_back_after_reboot(&server, "cp1")?;
        cluster.require_no_traces()
    })
}
