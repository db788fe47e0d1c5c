//! Drivers that misbehave, crashes, credentials, and the two kinds of driver that are shipped.

use anyhow::Result;
use noderoll_tests::{Lab, PATIENCE, Run, example, repository, require, wait_until};

use crate::YARD;
use crate::yard::{INSTALL_AGENT, Yard, document, driver, made, pool};

#[path = "../ssh/mod.rs"]
mod ssh;

/// Changes the hypervisor's password, and tells noderoll.
fn rotate(lab: &Lab, yard: &Yard, key: &str, password: &str) -> Result<()> {
    lab.write("password", password)?;
    let mut command = yard.coordinator.command();
    command
        .args(["credential", "set", "vcenter", "-f", "-"])
        .outcome_with_input(format!("{key}: {password}\n").as_bytes())?
        .exited(0)
        .map(drop)
}

/// Every password in these tests ends so.
fn require_no_password(lab: &Lab, yard: &Yard, node: &str) -> Result<()> {
    let reports = format!("export NODEROLL_CONFIG=coordinator/admin.yaml
        {{ noderoll logs {node}; for kind in events rollouts templates credentials machines; do noderoll get $kind -o json; done; }} >logs/reports");
    lab.sh(&reports)?;
    lab.run("grep -rl -e -hunter2 coordinator logs")?.exited(1)?;
    yard.coordinator
        .expect(0, "get credentials")?
        .mentions("kube-system/noderoll-credential-vcenter")
        .map(drop)
}

#[test]
#[ignore = "needs root and the lab"]
fn a_bad_driver_is_named_and_costs_no_old_node() -> Result<()> {
    YARD.test(|lab, yard| {
        let coordinator = &yard.coordinator;
        lab.sh("rm -f mended")?;
        coordinator
            .apply(
                &(made("good", &[])
                    + &pool("h", "good", 1, &[])
                    + &driver("hasty", "tests/tests/pools/driver", &["timeout: 3s"])),
            )?
            .exited(0)?;
        let old = yard.workers()?;
        let faults = [
            ("fails", "lab", "it exited with status 1, saying: the datastore is full"),
            ("hangs", "hasty", "did not end within 3s"),
            ("nonsense", "lab", r#"or "Absent", saying: <html>"#),
        ];
        for (fault, driver, message) in faults {
            let template = document(
                "NodeTemplate",
                fault,
                &[&format!("driver: {driver}"), &format!("parameters: {{fault: {fault}}}")],
            );
            coordinator
                .apply(&(template + &pool("h", fault, 1, &[])))?
                .exited(1)?
                .mentions(message)?;
            assert_eq!(
                (&yard.workers()?, &yard.disks()?, yard.cluster.is_cordoned(&old[0])?),
                (&old, &old, false)
            );
            assert_eq!(yard.listed("pools", "h")?["state"], "Degraded");
        }

        // That driver never said that its machine was gone, so it is still on record.
        assert_eq!(coordinator.get("machines")?.len(), 2);
        lab.write("mended", "")?;
        coordinator.apply(&pool("h", "good", 1, &[]))?.exited(0)?;
        assert_eq!((yard.workers()?, coordinator.get("machines")?.len()), (old, 1));
        coordinator.expect(0, "driver deactivate lab")?;
        coordinator.expect(3, "scale h 2 --yes")?.mentions("driver lab is deactivated")?;
        yard.clear("h", &[])?;
        coordinator.expect(0, "driver activate lab").map(drop)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_crash_makes_no_machine_twice_and_a_rotated_credential_stays_secret() -> Result<()> {
    YARD.test(|lab, yard| {
        let (coordinator, creations) =
            (&yard.coordinator, || anyhow::Ok(lab.sh("grep ^i- vms || true")?.lines().count()));
        lab.sh("rm -f mended; touch vms")?;
        rotate(lab, yard, "PASSWORD", "first-hunter2")?;
        coordinator.begin(
            &(made("t", &["credential: vcenter", "parameters: {fault: slow}"])
                + &pool("i", "t", 1, &[])),
        )?;
        wait_until("the driver to begin", PATIENCE, || Ok(creations()? == 1))?;
        coordinator.restart()?;
        lab.write("mended", "")?;
        coordinator.expect(0, "watch i")?;
        let first = yard.workers()?;
        assert_eq!((creations()?, &yard.disks()?), (1, &first));

        // An abort during a creation, and a crash on top of it.
        lab.sh("rm mended")?;
        coordinator.expect(0, "scale i 2 --yes")?;
        wait_until("the driver to begin", PATIENCE, || Ok(creations()? == 2))?;
        coordinator.expect(0, "abort i")?;
        coordinator.restart()?;
        lab.write("mended", "")?;
        coordinator.expect(1, "watch i")?;
        assert_eq!((&yard.disks()?, coordinator.get("hosts")?.len()), (&first, 2));
        coordinator.expect(0, "scale i 1 --yes --wait")?;

        rotate(lab, yard, "PASSWORD", "second-hunter2")?;
        coordinator
            .apply(&made("t", &["credential: vcenter"]))?
            .exited(0)?
            .mentions("noderoll refresh i")?;
        assert_eq!(yard.listed("pools", "i")?["outdated"], 1);
        coordinator.expect(0, "refresh i --yes --wait")?;
        let second = yard.workers()?;
        assert!(second.len() == 1 && second != first);
        coordinator
            .expect(0, &format!("logs {}", second[0]))?
            .mentions("'PASSWORD': '[hidden]'")?;
        require_no_password(lab, yard, &second[0])?;

        coordinator.expect(3, "delete credential vcenter")?.mentions("in use by template t")?;
        yard.clear("i", &[])?;
        coordinator.expect(0, "delete credential vcenter")?;
        yard.cluster
            .run("kubectl -n kube-system get secret noderoll-credential-vcenter")?
            .mentions("NotFound")
            .map(drop)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn the_opentofu_example_makes_and_deletes_a_machine() -> Result<()> {
    YARD.test(|lab, yard| {
        lab.offer_tool("opentofu", "tofu")?;
        lab.sh(&format!("cp {}/* programs", repository("tests/standins/libvirt").display()))?;
        let file = example("pool-opentofu.yaml")?
            .replace("/etc/noderoll/", &repository("examples/").display().to_string())
            .replace("count: 3", "count: 1")
            .replace("  parameters:", &format!("  {INSTALL_AGENT}\n  parameters:"));
        yard.coordinator.apply(&file)?.exited(0)?;
        yard.coordinator
            .expect(0, &format!("logs {}", yard.workers()?[0]))?
            .mentions("Apply complete!")?;
        yard.clear("vms", &[])
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn the_machine_driver_keeps_no_password_and_deletes_with_the_rotated_one() -> Result<()> {
    YARD.test(|lab, yard| {
        require(&["ssh:openssh-client"])?;
        rotate(lab, yard, "VSPHERE_CLOUDINIT", "/etc/hostname")?;
        let vsphere = driver(
            "vsphere",
            "tests/standins/machine/docker-machine",
            &["machineDriver: vmwarevsphere"],
        );
        let spec = [
            "driver: vsphere",
            "credential: vcenter",
            "parameters: {vmwarevsphere-cpu-count: 4}",
            INSTALL_AGENT,
            "steps: [{run: touch /root/set-up}]",
        ];
        let file = vsphere + &document("NodeTemplate", "t", &spec) + &pool("j", "t", 1, &[]);
        yard.coordinator
            .apply(&file)?
            .exited(3)?
            .mentions("credentialKeys: [VSPHERE_CLOUDINIT]")?;
        rotate(lab, yard, "VSPHERE_PASSWORD", "third-hunter2")?;
        yard.coordinator.apply(&file)?.exited(0)?;
        let node = yard.workers()?.remove(0);
        lab.sh(&format!("on-host {node} test -e /root/set-up"))?;
        require_no_password(lab, yard, &node)?;
        rotate(lab, yard, "VSPHERE_PASSWORD", "fourth-hunter2")?;

        let hasty = driver(
            "hasty",
            "tests/standins/machine/docker-machine",
            &["machineDriver: vmwarevsphere", "timeout: 5s"],
        );
        let stuck = document(
            "NodeTemplate",
            "stuck",
            &["driver: hasty", "credential: vcenter", "parameters: {vmwarevsphere-cpu-count: 0}"],
        );
        yard.coordinator
            .apply(&(hasty + &stuck + &pool("j", "stuck", 1, &[])))?
            .exited(1)?
            .mentions("before its id was saved")?;
        let machines = yard.coordinator.get("machines")?;
        let lost = machines
            .iter()
            .filter_map(|it| it["name"].as_str())
            .find(|name| *name != node)
            .unwrap();
        yard.coordinator.expect(3, &format!("delete host {node}"))?;
        yard.coordinator.expect(0, &format!("delete host {lost}"))?;
        yard.clear("j", &[])
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_the_generic_driver_takes_a_host_for_one_machine_at_a_time() -> Result<()> {
    YARD.test(|lab, yard| {
        let (coordinator, cluster) = (&yard.coordinator, &yard.cluster);
        let program = ssh::prepare(lab, "NODEROLL_LAB_MACHINE_BINARY")?
            .unwrap_or(repository("tests/standins/machine/docker-machine"));
        let host = lab.boot("metal", 41)?;
        ssh::admit(lab, &host)?;
        // The program expects Docker in /usr/bin, and that no socket starts it while it is being set up.
        host.sh(
            "ln -s /usr/sbin/dockerd /usr/bin; : >/etc/apt/sources.list
             sed '/docker.socket/d; s|-H fd://||' /lib/systemd/system/docker.service \
               >/etc/systemd/system/docker.service
             systemctl daemon-reload; systemctl start docker",
        )?;

        let spec = [&format!("program: {}", program.display()), "machineDriver: generic"];
        let parameters = format!(
            "parameters: {{generic-ip-address: {}, generic-ssh-user: ops, generic-ssh-key: {}/lab-key}}",
            host.address(),
            lab.dir().display()
        );
        let install = INSTALL_AGENT.replace("ln -s", "ln -sf");
        let file = document("NodeDriver", "generic", &spec)
            + &document("NodeTemplate", "t", &["driver: generic", &parameters, &install])
            + &pool("k", "t", 1, &[]);
        coordinator.apply(&file)?.exited(0)?;
        let first = yard.workers()?;
        assert_eq!(first, [host.sh("hostname")?]);

        coordinator.expect(1, "scale k 2 --yes --wait")?.mentions("is already the machine")?;
        assert_eq!(first, [host.sh("hostname")?]);

        // The host outlives its machine, with the agent still enrolled as that one.
        coordinator.expect(0, "scale k 0 --yes --wait")?;
        assert_eq!(host.sh("noderoll-agent scan -o json")?, "[]");
        coordinator.expect(0, "scale k 1 --yes --wait")?;
        let second = yard.workers()?;
        assert!(second != first && second == [host.sh("hostname")?]);

        cluster.require_back_after_reboot(&host, &second[0])?;
        coordinator.wait_connected(&second[0])?;
        coordinator.expect(0, "scale k 0 --yes --wait")?;
        lab.sh("lab-vm delete metal")?;
        yard.clear("k", &[])
    })
}
