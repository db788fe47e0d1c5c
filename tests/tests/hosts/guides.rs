//! The files of the guides that need no more than three workers.

use anyhow::Result;
use noderoll_tests::{WORKERS, example, in_parallel, rollout};

use crate::FLEET;

const NEWER_AGENT: &str = "dpkg-deb -R /opt/noderoll/packages/noderoll-agent_*.deb /root/agent
    sed -i '/^Version/s/$/+1/' /root/agent/DEBIAN/control; dpkg-deb -Znone -b /root/agent /srv/updates/agent.deb; publish updates";

#[test]
#[ignore = "needs root and the lab"]
fn patch_and_reboot_takes_only_a_host_with_updates_and_survives_its_agents_upgrade() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (coordinator, w2) = (&fleet.coordinator, &fleet.workers[1]);
        in_parallel(&fleet.workers, |worker| {
            worker.sh("rm -f /etc/apt/sources.list.d/*; : >/etc/apt/sources.list")
        })?;
        w2.offer_an_upgrade()?;
        w2.with_packages("deb", &format!("{NEWER_AGENT}; apt-get update"))?;
        let boot = w2.boot_id()?;
        let plan = || coordinator.with_file(&["plan"], &example("patch-and-reboot.yaml")?);
        w2.sh("touch /var/lib/dpkg/updates/0000")?;
        plan()?.exited(3)?.mentions("cannot run on w2: its package database is broken")?;
        w2.sh("dpkg --configure -a")?;
        plan()?.exited(0)?.mentions("packages on w2: upgrades noderoll-agent, sample")?;

        coordinator.apply(&example("patch-and-reboot.yaml")?)?.exited(0)?;

        assert_eq!(coordinator.phases("patch")?, ["Unneeded", "Done", "Unneeded"]);
        assert_ne!(w2.boot_id()?, boot);
        let log = coordinator.expect(0, "logs w2")?.mentions("upgraded sample from 1 to 2")?;
        assert_eq!(log.stdout.matches("Setting up noderoll-agent").count(), 1);

        fleet.workers[2].sh("touch /run/reboot-required")?;
        let phases = |name, needed| {
            coordinator.apply(&rollout(name, &[WORKERS, needed, "steps: [{hook: show-host}]"]))?.exited(0)?;
            coordinator.phases(name)
        };
        assert_eq!(phases("due", "needed: {rebootRequired: true, uptimeOver: 24h}")?, ["Unneeded", "Unneeded", "Done"]);
        assert_eq!(phases("expiring", "needed: {certificatesExpireWithin: 720h}")?, ["Unneeded"; 3]);
        fleet.workers[2].sh("rm /run/reboot-required")?;
        w2.sh(
            "dpkg -i /opt/noderoll/packages/noderoll-agent_*.deb; rm -r /root/agent /srv/updates /etc/apt/sources.list.d/*",
        )?;
        fleet.cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn cloud_inits_commands_enrol_a_host_and_the_rpm_holds_the_same_files() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let (coordinator, server) = (&fleet.coordinator, &fleet.server);
        let user_data = example("cloud-init/user-data")?
            .replace("TOKEN", &coordinator.expect(0, "token create --uses 1")?.success()?)
            .replace("https://packages.example", "file:///opt/noderoll/packages")
            .replace("coordinator.example", &noderoll_tests::Coordinator::address());
        server.write("/root/user-data", user_data)?;
        server.install_standins(&["cloud-init"])?;
        server.sh("/opt/standins/cloud-init /root/user-data")?;
        coordinator.wait_connected("cp1")?;
        server.sh("dpkg -r noderoll-agent; ! systemctl -q is-active noderoll-agent noderoll-reboot.timer && test -e /var/lib/noderoll-agent/identity.json")?;

        for name in ["noderoll", "noderoll-agent"] {
            let files = |list: String| lab.sh(&format!("cd programs/packages; {list} | awk '/^-/ {{ print $NF }}' | sed 's|.*/||' | sort"));
            let in_deb = files(format!("dpkg-deb -c {name}_*.deb"))?;
            assert_eq!(files(format!("rpm -qlvp {name}-[0-9]*.rpm"))?, in_deb);
            assert!([".service", ".1.gz", "-serve.1.gz", ".fish"].iter().all(|end| in_deb.contains(&format!("{name}{end}"))));
        }
        Ok(())
    })
}
