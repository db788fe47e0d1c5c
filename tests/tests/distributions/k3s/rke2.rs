//! What RKE2 has that k3s has not: a unit for each role, packages, and the CIS profile.

use anyhow::Result;
use noderoll_tests::{Host, Tool, WorkerSetup, alone};

use super::life::rejoin_and_add;
use super::world;

const PROGRAM: &str = "/usr/local/bin/rke2";

/// Has rpm take the program for a file of the package `rke2-common`.
fn register_package(host: &Host) -> Result<()> {
    let spec = format!(
        "Name: rke2-common\nVersion: 1\nRelease: 1\nSummary: RKE2\nLicense: none\nAutoReq: no\n\
         %define __os_install_post %{{nil}}\n%description\nRKE2\n\
         %install\ninstall -D {PROGRAM} %{{buildroot}}{PROGRAM}\n%files\n{PROGRAM}\n"
    );
    host.write("/root/package.spec", spec)?;
    host.sh("cd /root; rpmbuild --quiet -bb package.spec; rpm -i --nodeps rpmbuild/RPMS/*/*.rpm")
        .map(drop)
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_rke2_workers_rejoin_join_and_leave() -> Result<()> {
    alone(|lab| {
        let setup = WorkerSetup { config: "profile: cis\n", ..WorkerSetup::default() };
        let world = world(lab, Tool::Rke2, &setup)?;
        let (w1, w2) = (&world.w1, &world.w2);
        // A lab host has a copy of this setting for itself.
        w2.sh("mountpoint -q /proc/sys/kernel/panic; echo 0 >/proc/sys/kernel/panic")?;
        rejoin_and_add(&world, &Tool::Rke2.default_data_dir())?;
        w2.sh("grep -rx 'kernel.panic = 10' /etc/sysctl.d")?;

        let (rule, by_script) =
            ("INPUT -m comment --comment 'for flannel hosts' -j ACCEPT", "uninstall: Script");
        w2.sh(&format!("iptables -A {rule}"))?;
        let removal = world.apply("script", "w2", &["method: Remove", by_script])?;
        removal.exited(3)?.mentions("for flannel hosts")?;
        w2.sh(&format!("iptables -D {rule}"))?;
        world.remove_w2(by_script)?;
        world.coordinator.expect(0, "logs w2")?.mentions("the vendor's script ended")?;

        register_package(w1)?;
        let rejoin = world.apply("packaged", "w1", &["method: Rejoin", by_script])?;
        rejoin.exited(3)?.mentions("the package rke2-common")?;
        world.apply("packaged", "w1", &["method: Remove"])?.exited(0)?;
        w1.sh("rpm --verify --nodeps rke2-common; [ ! -e /etc/rancher ]").map(drop)
    })
}
