//! The `network` step, with Debian's own systemd-networkd, netplan, NetworkManager, ifupdown and cloud-init.

#![cfg(test)]

mod bare;
mod rollouts;

use anyhow::{Result, ensure};
use noderoll_tests::{Host, Lab, Outcome, Run, repository, wait_for};

/// All that the step may change: the name, the addresses and routes, and the files with their modes and owners.
const STATE: &str = "hostname; ip -o address show scope global | awk '{print $2, $4}' | grep -v ^cni0 | sort
ip route | grep via | cut -d' ' -f1-5 | sort
cd /etc; for file in $(find hosts hostname resolv.conf systemd/network netplan network/interfaces* cloud/cloud.cfg.d \
  cloud/templates/hosts.debian.tmpl NetworkManager/system-connections -type f | sort); do stat -c '%n %a %U:%G' $file; cat $file; done";

/// Runs one of the scripts beside this file.
fn script(host: &Host, name: &str, line: &str) -> Result<Outcome> {
    let text = std::fs::read(repository("tests/tests/network").join(name))?;
    host.write_executable(&format!("/usr/local/bin/{name}"), text)?;
    host.command("bash").args(["-c", line]).outcome()?.exited(0)
}

/// Boots a host whose link belongs to `manager`, and which is named after it.
fn boot(lab: &Lab, manager: &str, octet: u8, variables: &str) -> Result<Host> {
    let host = lab.boot_with_network_managers(manager, octet)?;
    script(&host, "hand-over", &format!("{variables} hand-over {manager} {octet}"))?;
    power_cycle(&host)?;
    Ok(host)
}

fn power_cycle(host: &Host) -> Result<()> {
    host.power_off()?;
    host.power_on()?;
    let has_started = "systemctl is-system-running | grep -q -e ^running -e ^degraded";
    wait_for("the host to start", host.patience(), || host.sh(has_started).map(drop))
}

fn state(host: &Host) -> Result<String> {
    host.sh(STATE)
}

/// A manager may still be at work on what the step does not wait for.
fn require_state(host: &Host, expected: &str) -> Result<()> {
    wait_for(&format!("the state of {}", host.name()), host.patience(), || {
        let now = state(host)?;
        let only_in = |one: &str, other: &str| -> Vec<String> {
            one.lines()
                .filter(|it| !other.lines().any(|line| line == *it))
                .map(Into::into)
                .collect()
        };
        ensure!(
            now == expected,
            "it has {:#?}, in place of {:#?}",
            only_in(&now, expected),
            only_in(expected, &now)
        );
        Ok(())
    })
}
