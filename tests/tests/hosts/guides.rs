//! The files of the guides that need no more than three workers.

use anyhow::Result;
use noderoll_tests::{example, in_parallel};

use crate::FLEET;

/// A repository on the host itself, with a newer package that asks for a reboot, and a newer agent.
const UPDATES: &str = r#"mkdir -p /srv/updates /root/sample/DEBIAN; cd /srv/updates
sample() { printf 'Package: sample\nVersion: %s\nArchitecture: all\nMaintainer: none\nDescription: sample\n' $1 >/root/sample/DEBIAN/control; dpkg-deb -b /root/sample sample.deb; }
sample 1; dpkg -i sample.deb
printf '#!/bin/sh\ntouch /run/reboot-required\n' | install /dev/stdin /root/sample/DEBIAN/postinst; sample 2
dpkg-deb -R /opt/noderoll/packages/noderoll-agent_*.deb /root/agent; sed -i '/^Version/s/$/+1/' /root/agent/DEBIAN/control; dpkg-deb -Znone -b /root/agent agent.deb
for deb in *.deb; do dpkg-deb -f $deb; printf 'Filename: ./%s\nSize: %s\nSHA256: %.64s\n\n' $deb $(stat -c %s $deb) "$(sha256sum $deb)"; done >Packages
echo 'deb [trusted=yes] file:/srv/updates ./' >/etc/apt/sources.list"#;

#[test]
#[ignore = "needs root and the lab"]
fn patch_and_reboot_takes_only_a_host_with_updates_and_survives_its_agents_upgrade() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (coordinator, w2) = (&fleet.coordinator, &fleet.workers[1]);
        in_parallel(&fleet.workers, |worker| {
            worker.sh("rm -f /etc/apt/sources.list.d/*; : >/etc/apt/sources.list")
        })?;
        w2.sh(UPDATES)?;
        let boot = w2.boot_id()?;

        coordinator.apply(&example("patch-and-reboot.yaml")?)?.exited(0)?;

        assert_eq!(coordinator.phases("patch")?, ["Unneeded", "Done", "Unneeded"]);
        assert_ne!(w2.boot_id()?, boot);
        assert_eq!(
            coordinator.expect(0, "logs w2")?.stdout.matches("Setting up noderoll-agent").count(),
            1
        );
        w2.sh(
            "dpkg -i /opt/noderoll/packages/noderoll-agent_*.deb; rm -r /root/agent /srv/updates",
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
