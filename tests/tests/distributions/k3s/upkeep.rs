//! An upgrade and new certificates. With the real program they take the server too.

use anyhow::Result;
use noderoll_tests::{GATEWAY, Tool, WorkerSetup, alone, rollout};

use super::{World, world};

/// A release whose program calls itself the second build, as no other version can be had. Its checksums are not yet right.
const RELEASE: &str = r#"
mkdir -p "mirror/$VERSION"; cd "mirror/$VERSION"
on-host w1 cat /usr/local/bin/$TOOL | sed "s/${BUILD}1/${BUILD}2/g" >$PROGRAM
on-host w1 cat /opt/images/pause.tar >$IMAGES
echo 'another program' | sha256sum | sed "s/-/$PROGRAM/" >sha256sum-amd64.txt; sha256sum $IMAGES >>sha256sum-amd64.txt"#;

fn upgrades_and_renews(tool: Tool, [build, program, images]: [&str; 3]) -> Result<()> {
    alone(|lab| {
        let World { k3s, coordinator, w1, .. } = &world(lab, tool, &WorkerSetup::default())?;
        let (cluster, name) = (&k3s.cluster, tool.name());
        let (mut hosts, mut nodes) = (vec![w1], "nodes: {names: [w1]}");
        if tool.is_real() {
            coordinator.enrol_nodes([cluster.server()], &[])?;
            (hosts, nodes) = (vec![w1, cluster.server()], "allowControlPlaneDowntime: true");
        }
        let version_on = |host: &noderoll_tests::Host| {
            host.sh(&format!("{name} --version | awk 'NR == 1 {{ print $3 }}'"))
        };
        let old = version_on(w1)?;
        let new = old.replace(&format!("{build}1"), &format!("{build}2"));
        let archive = format!("{}/agent/images/{images}", tool.default_data_dir());
        w1.sh(&format!("cp /opt/images/busybox.tar {archive}"))?;
        lab.sh(&format!(
            "TOOL={name} VERSION={new} BUILD={build} PROGRAM={program} IMAGES={images}{RELEASE}"
        ))?;
        let _mirror = lab.spawn(
            "mirror",
            lab.command("python3").args(["-m", "http.server", "-d", "mirror", "8080"]),
        )?;
        coordinator.begin(
            &cluster.registration_with(&format!("releases: {{mirror: 'http://{GATEWAY}:8080/'}}")),
        )?;

        let file = rollout(
            "upgrade",
            &[nodes, &format!("kubernetesVersion: {new}"), "steps: [{upgradeKubernetes: {}}]"],
        );
        coordinator
            .apply(&file)?
            .exited(1)?
            .mentions("does not have the checksum that is published")?;
        assert_eq!(version_on(w1)?, old);
        cluster.require_no_traces()?;
        lab.sh(&format!("cd mirror/*; sha256sum {program} {images} >sha256sum-amd64.txt"))?;
        coordinator.expect(0, "abort upgrade")?;
        coordinator.with_file(&["apply", "--yes", "--wait", "--again"], &file)?.exited(0)?;
        assert!(hosts.iter().all(|host| version_on(host).is_ok_and(|it| it == new)));
        w1.sh(&format!("cmp /opt/images/pause.tar {archive}"))?;

        let served = || {
            let ports = hosts.iter().zip([10250, 6443]);
            let script = |port| {
                format!(
                    "{{ openssl s_client -connect 127.0.0.1:{port} </dev/null || true; }} | openssl x509 -noout -serial"
                )
            };
            ports.map(|(host, port)| host.sh(&script(port))).collect::<Result<Vec<_>>>()
        };
        let before = served()?;
        coordinator
            .apply(&rollout("renew", &[nodes, "steps: [{renewCertificates: {}}]"]))?
            .exited(0)?;
        assert!(before.iter().zip(served()?).all(|(old, new)| *old != new));
        cluster.require_back_after_reboot(w1, "w1")?;
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_k3s_is_upgraded_from_a_mirror_and_renews_its_certificates() -> Result<()> {
    upgrades_and_renews(Tool::K3s, ["k3s", "k3s", "k3s-airgap-images-amd64.tar"])
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_rke2_is_upgraded_from_a_mirror_and_renews_its_certificates() -> Result<()> {
    upgrades_and_renews(Tool::Rke2, ["rke2r", "rke2.linux-amd64", "rke2-images.linux-amd64.tar"])
}
