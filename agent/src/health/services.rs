//! The services that make up a node, and their journals.

use anyhow::Result;
use noderoll_proto::v1::{Distribution, JournalTail, ServiceState};

use crate::host::command::Command;
use crate::host::redact::redact;
use crate::host::systemd::systemctl;

const KUBELETS: [&str; 5] = [
    "kubelet.service",
    "k3s.service",
    "k3s-agent.service",
    "rke2-server.service",
    "rke2-agent.service",
];
const RUNTIMES: [&str; 3] = ["containerd.service", "crio.service", "docker.service"];
const LINES_SHOWN: usize = 12;
/// An old kubelet prints all of its usage after the error.
const LINES_SEARCHED: &str = "--lines=600";
/// The kubelet, k3s, containerd and systemd end with such a line.
const FATAL: [&str; 6] =
    ["\"command failed\"", "Error: ", "level=fatal", "containerd: ", "Failed at step", "panic: "];

pub async fn failed() -> Result<Vec<String>> {
    let listed =
        systemctl(["list-units", "--state=failed", "--plain", "--no-legend", "--full"]).await?;
    let units = listed.lines().filter_map(|line| line.split_whitespace().next());
    // A step runs in a unit of its own, and its failure is reported already.
    Ok(units.filter(|unit| !unit.starts_with("noderoll-")).map(str::to_owned).collect())
}

/// Returns the services of the kubelet and of the container runtime.
pub async fn of_node(kind: Distribution) -> Result<(Option<ServiceState>, Option<ServiceState>)> {
    let (kubelets, runtimes): (&[&str], &[&str]) = match kind {
        Distribution::K3s | Distribution::Rke2 | Distribution::RancherSystemAgent => {
            (&KUBELETS[1..], &[])
        }
        Distribution::Rke | Distribution::RancherDocker => (&[], &["docker.service"]),
        Distribution::Kubeadm | Distribution::Custom => (&KUBELETS[..1], &RUNTIMES),
        // A broken installation may not be recognised.
        Distribution::Unspecified => (&KUBELETS, &RUNTIMES),
    };
    let properties = "--property=Id,LoadState,ActiveState,UnitFileState,Result,ExecMainStatus";
    let shown = Command::new("systemctl").args(["show", properties]).args(kubelets).args(runtimes);
    let installed = parse(&shown.run().await?);
    let in_use = |names: &[&str]| {
        let candidates = installed.iter().filter(|service| names.contains(&service.unit.as_str()));
        candidates.min_by_key(|it| (it.enabled == "disabled", it.active == "inactive")).cloned()
    };
    Ok((in_use(kubelets), in_use(runtimes)))
}

fn parse(shown: &str) -> Vec<ServiceState> {
    let service = |block: &str| {
        let value = |key| {
            let found =
                block.lines().filter_map(|line| line.split_once('=')).find(|(its, _)| *its == key);
            found.map(|(_, value)| value.to_owned()).unwrap_or_default()
        };
        (value("LoadState") != "not-found").then(|| ServiceState {
            unit: value("Id"),
            active: value("ActiveState"),
            enabled: value("UnitFileState"),
            result: value("Result"),
            status: value("ExecMainStatus").parse().unwrap_or(0),
        })
    };
    shown.split("\n\n").filter_map(service).collect()
}

pub async fn journal(unit: &str) -> Result<JournalTail> {
    let options = [
        "--boot",
        "--all",
        "--quiet",
        "--no-pager",
        "--output=cat",
        LINES_SEARCHED,
        "--unit",
        unit,
    ];
    Ok(tail(unit, &Command::new("journalctl").args(options).run().await?))
}

fn tail(unit: &str, journal: &str) -> JournalTail {
    let lines: Vec<_> = journal.lines().filter(|line| !line.trim().is_empty()).collect();
    let fatal = lines.iter().rfind(|line| FATAL.iter().any(|sign| line.contains(sign)));
    let last = &lines[lines.len().saturating_sub(LINES_SHOWN)..];
    JournalTail {
        unit: unit.to_owned(),
        lines: last.iter().map(|line| redact(line)).collect(),
        fatal: fatal
            .map(|line| redact(line.split_once("\"command failed\" err=").map_or(line, |it| it.1))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fatal_line_is_found_above_the_usage_that_follows_it() {
        let fatal = r#"E0101 08:00:01.1 77 run.go:72] "command failed" err="unknown flag: --fast""#;
        let usage = "      --address ip   The address to serve on\n".repeat(200);
        let tail = tail("kubelet.service", &format!("Error: an older one\n{fatal}\n{usage}"));
        assert_eq!(tail.fatal.unwrap(), r#""unknown flag: --fast""#);
        assert_eq!(tail.lines.len(), LINES_SHOWN);
    }
}
