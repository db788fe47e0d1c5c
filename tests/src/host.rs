//! A lab host: a systemd-nspawn container or a virtual machine, with its own disk, address and systemd.

use std::ffi::OsStr;
use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::{GATEWAY, Lab, Outcome, PATIENCE, Run, repository, wait_for, wait_until};

/// A hook that runs until the test makes /root/go.
pub const UNTIL_RELEASED: &str =
    "until [ -e /root/go ]; do sleep 0.2; done; rm /root/go; echo released";

#[derive(Clone)]
pub struct Host {
    lab: Lab,
    name: String,
    address: Ipv4Addr,
    kind: Kind,
    software: Software,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Container,
    /// QEMU, under software emulation.
    VirtualMachine,
}

#[derive(Clone, Copy)]
pub(crate) enum Software {
    Usual,
    /// Also the layer `network-managers`.
    NetworkManagers,
}

impl Host {
    pub(crate) fn create(
        lab: &Lab,
        kind: Kind,
        software: Software,
        name: &str,
        octet: u8,
    ) -> Result<Self> {
        let [a, b, c, _] = GATEWAY.octets();
        let host = Self {
            lab: lab.clone(),
            name: name.to_owned(),
            address: Ipv4Addr::new(a, b, c, octet),
            kind,
            software,
        };
        ensure!(!host.is_on()?, "the lab already has a host called {name}");
        host.install_os()?;
        host.power_on()?;
        Ok(host)
    }

    /// One that `lab-vm` made.
    pub fn existing(lab: &Lab, name: &str) -> Result<Self> {
        let address = lab.sh(&format!("cat disks/{name}/address"))?.parse()?;
        Ok(Self {
            lab: lab.clone(),
            name: name.to_owned(),
            address,
            kind: Kind::Container,
            software: Software::Usual,
        })
    }

    /// Enough for anything that normally takes seconds on a real host.
    pub fn patience(&self) -> Duration {
        match self.kind {
            Kind::Container => PATIENCE,
            Kind::VirtualMachine => PATIENCE * 4,
        }
    }

    /// The lab's name for this host, and its hostname until something changes that.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The address that a fresh disk gives it, in `/etc/systemd/network/10-uplink.network`.
    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    /// A program on this host, run as root. In a container, it works whatever state the network is in.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.lab.command("on-host");
        command.arg(&self.name).arg(program);
        command
    }

    /// Runs a script under `bash -eu`, whatever its exit status.
    pub fn run(&self, script: &str) -> Result<Outcome> {
        self.command("bash").args(["-euc", script]).outcome()
    }

    /// The output of a script that must succeed.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.run(script)?.success()
    }

    pub fn read(&self, path: &str) -> Result<String> {
        Ok(self.command("cat").arg(path).outcome()?.exited(0)?.stdout)
    }

    pub fn exists(&self, path: &str) -> Result<bool> {
        // Not by exit status alone, which would take a host that is off for a missing file.
        let script = r#"if [ -e "$0" ] || [ -L "$0" ]; then echo yes; fi"#;
        Ok(self.command("sh").args(["-c", script, path]).succeed()? == "yes")
    }

    /// Writes a file, making its directories.
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        self.install(path, "644", contents.as_ref())
    }

    pub fn write_executable(&self, path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        self.install(path, "755", contents.as_ref())
    }

    fn install(&self, path: &str, mode: &str, contents: &[u8]) -> Result<()> {
        // It appears whole, since something on the host may be waiting for it.
        let script = r#"mkdir -p "${0%/*}/" && new=$(mktemp "${0%/*}/.XXXXXX") && cat >"$new" && chmod "$1" "$new" && mv -T "$new" "$0""#;
        self.command("sh")
            .args(["-c", script, path, mode])
            .outcome_with_input(contents)?
            .exited(0)
            .map(drop)
    }

    /// Installs a hook; one with no `#!` line runs under `sh -eu`.
    pub fn install_hook(&self, name: &str, script: &str) -> Result<()> {
        let interpreter = if script.starts_with("#!") { "" } else { "#!/bin/sh -eu\n" };
        self.write_executable(
            &format!("/etc/noderoll/hooks/{name}"),
            format!("{interpreter}{script}\n"),
        )
    }

    /// Installs a hook whose runs [`Host::runs`] counts, from now on.
    pub fn install_counted_hook(&self, name: &str, script: &str) -> Result<()> {
        self.write(&format!("/root/{name}.runs"), "")?;
        self.install_hook(
            name,
            &format!("echo run >>/root/{name}.runs; sync /root/{name}.runs\n{script}"),
        )
    }

    pub fn runs(&self, hook: &str) -> Result<usize> {
        Ok(self.read(&format!("/root/{hook}.runs"))?.lines().count())
    }

    pub fn wait_runs(&self, hook: &str, count: usize) -> Result<()> {
        wait_until(&format!("run {count} of {hook} on {}", self.name), self.patience(), || {
            Ok(self.runs(hook)? == count)
        })
    }

    /// Lets a running [`UNTIL_RELEASED`] hook end, and waits until it has seen that.
    pub fn release_hook(&self) -> Result<()> {
        self.write("/root/go", "")?;
        wait_until("the hook to end", PATIENCE, || Ok(!self.exists("/root/go")?))
    }

    /// Copies files of `standins/` to the same names under /opt/standins.
    pub fn install_standins(&self, names: &[&str]) -> Result<()> {
        names.iter().try_for_each(|name| {
            self.write_executable(
                &format!("/opt/standins/{name}"),
                fs::read(repository("tests/standins").join(name))?,
            )
        })
    }

    /// Installs a hook from `examples/hooks/`.
    pub fn install_example_hook(&self, name: &str) -> Result<()> {
        self.install_hook(name, &crate::example(&format!("hooks/{name}"))?)
    }

    /// Installs `noderoll-agent` and the shipped unit, and starts nothing. [`crate::Coordinator::enrol`] does the rest.
    pub fn install_agent(&self) -> Result<()> {
        let unit = repository("systemd/noderoll-agent.service");
        let unit = fs::read(&unit).with_context(|| format!("could not read {}", unit.display()))?;
        self.write("/etc/systemd/system/noderoll-agent.service", unit)?;
        self.sh("ln -sf /opt/noderoll/noderoll-agent /usr/bin; systemctl daemon-reload").map(drop)
    }

    /// Removes all that `noderoll install` has put on it.
    pub fn remove_agent(&self) -> Result<()> {
        self.sh("systemctl -q disable --now noderoll-agent 2>/dev/null || true
                 rm -rf {/usr,/opt}/bin/noderoll-agent /etc/systemd/system/noderoll-agent.service /var/lib/noderoll-agent
                 systemctl daemon-reload")
            .map(drop)
    }

    /// `kill -9`, after which systemd starts it again.
    pub fn kill_agent(&self) -> Result<()> {
        self.sh("kill -KILL $(systemctl show --value --property=MainPID noderoll-agent)").map(drop)
    }

    pub fn boot_id(&self) -> Result<String> {
        self.sh("cat /proc/sys/kernel/random/boot_id")
    }

    pub fn is_on(&self) -> Result<bool> {
        Ok(self.lab.sh(&format!("[ ! -e disks/{}/*.pid ] || echo on", self.name))? == "on")
    }

    /// Cuts the power: nothing on the host gets to shut down. A virtual machine loses what it has not synced.
    pub fn power_off(&self) -> Result<()> {
        let cut = match self.kind {
            // All stand still first, or the agent could see systemd end, and record a step as failed.
            Kind::Container => {
                r#"init=$(pgrep -P "$(cat nspawn.pid)" -x systemd)
                   pkill -STOP --ns "$init" --nslist pid
                   kill -KILL "$init""#
            }
            Kind::VirtualMachine => r#"kill -KILL "$(cat qemu.pid)""#,
        };
        wait_until(&format!("{} to lose power", self.name), PATIENCE, || {
            self.lab.run(&format!("cd disks/{}; {cut}", self.name))?;
            Ok(!self.is_on()?)
        })
    }

    /// Boots from the disk that it has, and waits for its network and containerd.
    pub fn power_on(&self) -> Result<()> {
        ensure!(!self.is_on()?, "{} is already on", self.name);
        let program = match self.kind {
            Kind::Container => r#"lab-power "$0" "$1""#,
            Kind::VirtualMachine => r#"lab-qemu "$0""#,
        };
        let script = format!(r#"setsid -f {program} </dev/null >>"logs/power-$0.log" 2>&1"#);
        self.lab
            .command("sh")
            .args(["-c", &script, &self.name])
            .arg(&self.lab.cache().images)
            .succeed()?;
        let booted = "systemctl is-active containerd; ip route show default | grep -q .";
        wait_for(&format!("{} to boot", self.name), self.patience(), || self.sh(booted).map(drop))
    }

    /// Cuts the power, and boots a fresh OS with a new machine id under the first name and address.
    pub fn wipe(&self) -> Result<()> {
        self.power_off()?;
        self.install_os()?;
        self.power_on()
    }

    fn install_os(&self) -> Result<()> {
        let cache = self.lab.cache();
        let make_disk = |os: &Path| {
            let os = &match self.software {
                Software::Usual => os.to_owned(),
                Software::NetworkManagers => cache.with_network_managers(os)?,
            };
            let mut command = self.lab.command("lab-disk");
            command.arg(&self.name).arg(self.address.to_string());
            command.args([os, &cache.kubernetes, &cache.images]).succeed().map(drop)
        };
        match self.kind {
            Kind::Container => make_disk(&cache.os),
            Kind::VirtualMachine => {
                make_disk(&cache.virtual_machine_os()?)?;
                self.lab.command("lab-image").arg(&self.name).succeed().map(drop)
            }
        }
    }
}
