//! What a hardened service asks of its host: SELinux's policy and labels, and the CIS profile's user and sysctls.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{Group, User};

use super::service::Service;
use super::tool::Tool;
use crate::disk::{self, Disk};
use crate::journal::Log;
use crate::system::{self, file_name};

/// It exists while SELinux is on, and holds 1 while that enforces.
const SELINUX_ENFORCES: &str = "/sys/fs/selinux/enforce";
const POLICIES: &str = "/usr/share/selinux/packages";
const SYSCTL_FILE: &str = "/etc/sysctl.d/zz-noderoll-kubelet.conf";
/// A kubelet sets these by itself, unless it is told to protect the kernel's defaults. It then does not start without them.
const SYSCTLS: [(&str, &str); 6] = [
    ("kernel.keys.root_maxbytes", "25000000"),
    ("kernel.keys.root_maxkeys", "1000000"),
    ("kernel.panic", "10"),
    ("kernel.panic_on_oops", "1"),
    ("vm.overcommit_memory", "1"),
    ("vm.panic_on_oom", "0"),
];

/// The policy comes in a package, which no peer can lend.
pub fn require_selinux_policy(service: &Service, disk: &Disk) -> Result<()> {
    let tool = service.tool;
    let enforces = disk.text(Path::new(SELINUX_ENFORCES))?.is_some_and(|it| it.trim() == "1");
    let is_it = |policy: &PathBuf| file_name(policy).starts_with(&format!("{tool}.pp"));
    ensure!(
        !enforces
            || !service.config.is_on("selinux")
            || disk.list(Path::new(POLICIES))?.iter().any(is_it),
        "it enforces SELinux, and has no policy for {tool}; \
         install the package {tool}-selinux in its image or in a step"
    );
    Ok(())
}

/// A new file has its directory's label, with which systemd or the service may not be allowed to use it.
pub async fn relabel(paths: impl Iterator<Item = PathBuf>) -> Result<()> {
    if !Path::new(SELINUX_ENFORCES).exists() {
        return Ok(());
    }
    // The directories above them may be new too.
    let mut all: Vec<_> =
        paths.flat_map(|path| path.ancestors().map(Path::to_owned).collect::<Vec<_>>()).collect();
    all.sort();
    all.dedup();
    if !all.is_empty() {
        let mut command = system::command("restorecon", ["-i"]);
        command.args(all);
        system::feed(command, b"").await?;
    }
    Ok(())
}

/// k3s's policy knows only its usual paths, so its installer labels the program directly.
pub async fn label_program(service: &Service) -> Result<()> {
    if service.tool == Tool::K3s && Path::new(SELINUX_ENFORCES).exists() {
        let mut command = system::command("chcon", ["--type=container_runtime_exec_t"]);
        command.arg(service.unit.program());
        let labelled = system::feed(command, b"").await;
        // Without `selinux` the host need not have the policy that defines this type.
        if service.config.is_on("selinux") {
            labelled?;
        }
    }
    Ok(())
}

/// Gives a host that takes on settings what their profile needs. Neither survives a reinstall, and a blank host has neither.
pub async fn provide(service: &Service, log: &Log) -> Result<()> {
    let profile = service.config.value("profile").filter(|_| service.tool == Tool::Rke2);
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
    disk::write(&disk::file(Path::new(SYSCTL_FILE), 0o644, text))?;
    for (name, value) in SYSCTLS {
        let path = format!("/proc/sys/{}", name.replace('.', "/"));
        fs::write(path, format!("{value}\n")).with_context(|| format!("cannot set {name}"))?;
    }
    relabel([SYSCTL_FILE.into()].into_iter()).await
}

async fn add_etcd_user(log: &Log) -> Result<()> {
    if Group::from_name("etcd")?.is_none() {
        system::run("groupadd", ["--system", "etcd"]).await?;
    }
    if User::from_name("etcd")?.is_none() {
        log.say("adding the user etcd");
        let options = ["--system", "--no-create-home", "--shell=/sbin/nologin", "--gid=etcd"];
        system::run("useradd", options.into_iter().chain(["etcd"])).await?;
    }
    Ok(())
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
