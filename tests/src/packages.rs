//! Repositories of real packages, made on a lab host.

use anyhow::Result;

use crate::{Host, Lab, Run};

impl Host {
    /// Runs a script that has the functions of `lab/scripts/packages`. `format` is `deb` or `rpm`.
    pub fn with_packages(&self, format: &str, script: &str) -> Result<String> {
        self.sh(&format!("FORMAT={format}\n{}{script}", include_str!("../lab/scripts/packages")))
    }

    /// Leaves apt with one repository, which has an upgrade of `sample` that asks for a reboot.
    pub fn offer_an_upgrade(&self) -> Result<()> {
        let script = "package updates sample 1; dpkg -i /srv/updates/sample_1.deb
                      package updates sample 2 'touch /run/reboot-required'; publish updates; subscribe updates";
        self.with_packages("deb", script).map(drop)
    }

    /// Gives it dnf and zypper, and has it say that it is of this family, `fedora` or `suse`.
    pub fn pose_as(&self, lab: &Lab, family: &str) -> Result<()> {
        let archive = lab.cache().addition("rpm-managers")?.join("rpm-managers.tar");
        lab.command("ln").arg("-f").arg(archive).arg("programs").succeed()?;
        // Debian's rpm keeps its database in the user's home.
        self.sh(&format!(
            "tar -C / --keep-directory-symlink -xf /opt/noderoll/rpm-managers.tar; ldconfig
             mkdir -p /etc/rpm /etc/dnf/vars; echo '%_dbpath /var/lib/rpm' >/etc/rpm/macros; echo 1 >/etc/dnf/vars/releasever
             sed -i '/^ID/d' /etc/os-release; echo 'ID_LIKE=\"{family}\"' >>/etc/os-release"
        ))
        .map(drop)
    }
}
