//! What a hardened service asks of its host: SELinux's policy and labels, and the CIS profile's user and sysctls.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::flavor::Flavor;
use super::service::Service;
use crate::host::command::Command;
use crate::host::disk::Disk;
use crate::host::files::{self, file_name};
use crate::host::selinux::{SELINUX_ENFORCES, relabel};
use crate::journal::Log;

const POLICIES: &str = "/usr/share/selinux/packages";
const SYSCTL_FILE: &str = "/etc/sysctl.d/zz-noderoll-kubelet.conf";
/// A kubelet sets these by itself. With `protect-kernel-defaults` it does not, and refuses to start without them.
const SYSCTLS: [(&str, &str); 6] = [
    ("kernel.keys.root_maxbytes", "25000000"),
    ("kernel.keys.root_maxkeys", "1000000"),
    ("kernel.panic", "10"),
    ("kernel.panic_on_oops", "1"),
    ("vm.overcommit_memory", "1"),
    ("vm.panic_on_oom", "0"),
];

/// The policy comes in a package, so it cannot be copied from a peer.
pub fn require_selinux_policy(service: &Service, disk: &Disk) -> Result<()> {
    let flavor = service.flavor;
    let enforces = disk.text(Path::new(SELINUX_ENFORCES))?.is_some_and(|it| it.trim() == "1");
    let matches = |policy: &PathBuf| file_name(policy).starts_with(&format!("{flavor}.pp"));
    ensure!(
        !enforces
            || !service.config.is_on("selinux")
            || disk.list(Path::new(POLICIES))?.iter().any(matches),
        "it enforces SELinux, and has no policy for {flavor}; \
         install the package {flavor}-selinux in its image or in a step"
    );
    Ok(())
}

/// k3s's policy knows only its usual paths, so its installer labels the program directly.
pub async fn label_program(service: &Service) -> Result<()> {
    if service.flavor == Flavor::K3s && Path::new(SELINUX_ENFORCES).exists() {
        let command = Command::new("chcon").arg("--type=container_runtime_exec_t");
        let labeled = command.arg(service.unit.program()).run().await;
        // Without `selinux` the host need not have the policy that defines this type.
        if service.config.is_on("selinux") {
            labeled?;
        }
    }
    Ok(())
}

/// Sets up the sysctls and the user that imported settings need. A blank or reinstalled host has neither.
pub async fn prepare_host(service: &Service, log: &Log) -> Result<()> {
    let profile =
        if service.flavor == Flavor::Rke2 { service.config.value("profile") } else { None };
    let is_cis = profile.is_some_and(|profile| profile.starts_with("cis"));
    if is_cis || protects_kernel_defaults(service) {
        log.say(format!("writing {SYSCTL_FILE}, and applying it"));
        set_sysctls().await?;
    }
    if profile.is_some() && service.is_server() {
        add_etcd_user(log).await?;
    }
    Ok(())
}

fn protects_kernel_defaults(service: &Service) -> bool {
    const FLAG: &str = "protect-kernel-defaults";
    service.config.is_on(FLAG) || matches!(service.config.kubelet_flag(FLAG), Some("" | "true"))
}

async fn set_sysctls() -> Result<()> {
    let lines: String = SYSCTLS.iter().map(|(name, value)| format!("{name} = {value}\n")).collect();
    let text = format!("# Written by noderoll: the kubelet does not start without these.\n{lines}");
    files::write(SYSCTL_FILE, 0o644, text)?;
    for (name, value) in SYSCTLS {
        let path = format!("/proc/sys/{}", name.replace('.', "/"));
        fs::write(path, format!("{value}\n")).with_context(|| format!("cannot set {name}"))?;
    }
    relabel([SYSCTL_FILE.into()].into_iter()).await
}

async fn add_etcd_user(log: &Log) -> Result<()> {
    if !is_listed("group", "etcd").await? {
        Command::new("groupadd").args(["--system", "etcd"]).run().await?;
    }
    if !is_listed("passwd", "etcd").await? {
        log.say("adding the user etcd");
        let options = ["--system", "--no-create-home", "--shell=/sbin/nologin", "--gid=etcd"];
        Command::new("useradd").args(options).arg("etcd").run().await?;
    }
    Ok(())
}

/// The agent is linked statically, so only the host's own program can ask a directory such as LDAP.
async fn is_listed(database: &str, name: &str) -> Result<bool> {
    Ok(Command::new("getent").args([database, name]).output().await?.status.success())
}

#[cfg(test)]
mod tests {
    use super::super::draft::Draft;
    use super::*;

    #[test]
    fn a_host_that_enforces_selinux_needs_the_policy() {
        let check = |variable: &str, enforces, policy: &str| {
            let unit = format!("[Service]\nEnvironment={variable}\nExecStart=/bin/k3s agent\n");
            let draft = Draft::of(&[
                ("/etc/systemd/system/k3s-agent.service", &unit),
                (SELINUX_ENFORCES, enforces),
                (&format!("{POLICIES}/{policy}"), ""),
            ]);
            require_selinux_policy(&draft.service().unwrap(), &draft.disk)
        };
        let refusal = check("K3S_SELINUX=true", "1", "container.pp.bz2").unwrap_err();
        assert!(refusal.to_string().contains("k3s-selinux"));
        check("K3S_SELINUX=true", "1", "k3s.pp").unwrap();
        check("K3S_SELINUX=true", "0", "container.pp.bz2").unwrap();
        check("K3S_SELINUX=false", "1", "container.pp.bz2").unwrap();
    }
}
