//! The rules that turn what a host shows into causes.

use jiff::SignedDuration;

use super::{Disk, Health, Service};
use crate::HumanDuration;
use crate::text::some_of;

/// Kubernetes backdates a certificate by five minutes, so a clock that is further off breaks a new one.
const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_mins(5);
/// A disk with more room than this is not full, however large it is.
const AMPLE_BYTES: u64 = 1 << 30;
const CERTIFICATE_NAME: &str = "name in the kubelet's certificate";

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    /// It quotes no journal, since every user sees it.
    pub what: String,
    /// A command for root on the host that shows more. It changes nothing.
    pub command: Vec<String>,
    /// The service whose journal says why it ended.
    pub crashed_unit: Option<String>,
    /// The change caused it, and pods would suffer, though the Node may look Ready for a while or for good.
    pub fails_verification: bool,
}

impl Problem {
    fn new(what: impl Into<String>, command: &[&str]) -> Self {
        let command = command.iter().map(|word| (*word).to_owned()).collect();
        Self { what: what.into(), command, crashed_unit: None, fails_verification: false }
    }

    fn failing_if(self, fails_verification: bool) -> Self {
        Self { fails_verification, ..self }
    }
}

impl Health {
    /// The problems of a host whose kubelet should be running. A cause comes before its likely effects.
    pub fn problems(&self) -> Vec<Problem> {
        let causes = [self.runtime(), self.swap(), self.certificate(), self.kubelet()];
        let others = [self.api_server(), self.network(), self.hostname(), self.forwarding()];
        let of_node = causes.into_iter().chain(others).flatten();
        let (mut problems, lesser): (Vec<_>, Vec<_>) =
            self.problems_of_os().into_iter().partition(|problem| problem.fails_verification);
        problems.extend(of_node.chain(lesser));
        problems
    }

    /// The problems of any host, also of one that is outside its cluster.
    pub fn problems_of_os(&self) -> Vec<Problem> {
        self.now.disks.iter().filter_map(|disk| self.disk(disk)).chain(self.clock()).collect()
    }

    fn disk(&self, disk: &Disk) -> Option<Problem> {
        let is_full = |it: &Disk| it.free_bytes <= it.bytes / 100 && it.free_bytes < AMPLE_BYTES;
        let is_unusable =
            |it: &Disk| it.read_only || it.out_of_inodes || it.bytes > 0 && is_full(it);
        let is_new = self.before.as_ref().is_some_and(|before| {
            // Without any disk, the look at them failed, and nothing is known.
            !before.disks.is_empty()
                && !before.disks.iter().any(|it| it.path == disk.path && is_unusable(it))
        });
        let path = disk.path.as_str();
        let (state, command) = match disk {
            // Some distributions always have a read-only root.
            Disk { read_only: true, .. } if path == "/" && !is_new => return None,
            Disk { read_only: true, .. } => ("is read-only", ["findmnt", "--target", path]),
            Disk { bytes: 0, .. } => return None,
            Disk { out_of_inodes: true, .. } => ("has no free inodes", ["df", "-i", path]),
            _ if is_full(disk) => ("is full", ["df", "-h", path]),
            // By default, the kubelet evicts pods from here on.
            _ if disk.free_bytes < disk.bytes / 10 => ("is over 90% full", ["df", "-h", path]),
            _ => return None,
        };
        let problem = Problem::new(format!("the disk of {path} {state}"), &command);
        Some(problem.failing_if(is_new && is_unusable(disk)))
    }

    fn clock(&self) -> Option<Problem> {
        if self.clock_offset.abs() < CLOCK_TOLERANCE {
            return None;
        }
        let was_set = self.before.as_ref().is_some_and(|before| {
            before.boot_id == self.now.boot_id
                && before.booted_at.duration_until(self.now.booted_at).abs() >= CLOCK_TOLERANCE
        });
        let by = HumanDuration::minutes((self.clock_offset.as_secs().unsigned_abs() + 30) / 60);
        let way = if self.clock_offset.is_positive() { "ahead of" } else { "behind" };
        let what = format!("the host's clock is {by} {way} the coordinator's");
        Some(Problem::new(what, &["timedatectl"]).failing_if(was_set))
    }

    fn runtime(&self) -> Option<Problem> {
        let error = self.now.runtime_error.as_ref()?;
        let is_new = self.before.as_ref().is_some_and(|before| before.runtime_error.is_none());
        let problem = match self.now.runtime.as_ref().and_then(stopped) {
            Some(unit) => {
                Problem { what: format!("the container runtime is down: {}", unit.what), ..unit }
            }
            // The runtime of k3s is part of its service, and another may use a socket that the agent does not know.
            None if !is_new || self.now.runtime.is_none() && self.kubelet().is_some() => {
                return None;
            }
            None => Problem::new(
                format!("the container runtime is down: {error}"),
                &["systemctl", "--failed"],
            ),
        };
        Some(problem.failing_if(is_new))
    }

    fn kubelet(&self) -> Option<Problem> {
        stopped(self.now.kubelet.as_ref()?)
    }

    /// Returns a fact's value of before the change and of now, if they differ.
    fn change_of(&self, fact: &str) -> Option<(&str, Option<&str>)> {
        let (before, now) = (self.before.as_ref()?.fact(fact)?, self.now.fact(fact));
        (!self.now.facts.is_empty() && now != Some(before)).then_some((before, now))
    }

    fn swap(&self) -> Option<Problem> {
        let what = "swap was turned on, and by default the kubelet does not start with swap";
        (self.change_of("swap")?.0 == "off" && self.kubelet().is_some())
            .then(|| Problem::new(what, &["swapon", "--show"]))
    }

    fn certificate(&self) -> Option<Problem> {
        let (_, None) = self.change_of(CERTIFICATE_NAME)? else { return None };
        if self.now.fact("Kubernetes installation") == Some("unreadable") {
            return None;
        }
        let unit = &self.now.kubelet.as_ref()?.unit;
        let what = "the kubelet's client certificate or kubeconfig is missing or unreadable";
        Some(Problem::new(what, &journal_of(unit)))
    }

    fn api_server(&self) -> Option<Problem> {
        let (address, error) = (&self.now.api_server, self.now.api_server_error.as_ref()?);
        let what = format!("the host cannot reach the API server at {address}: {error}");
        let before = self.before.as_ref().filter(|before| before.api_server_error.is_none());
        let added = before.map(|it| self.now.firewall_rules.difference(&it.firewall_rules));
        Some(match &added.into_iter().flatten().collect::<Vec<_>>()[..] {
            [] => Problem::new(what, &["ip", "route"]),
            rules => {
                let is_nft = rules.iter().all(|rule| rule.starts_with("nft"));
                let command: &[_] =
                    if is_nft { &["nft", "list", "ruleset"] } else { &["iptables-save"] };
                let what = format!("{what}; new firewall rules: {}", some_of(rules));
                Problem::new(what, command).failing_if(true)
            }
        })
    }

    fn network(&self) -> Option<Problem> {
        let what =
            format!("the pod network (CNI) is not ready: {}", self.now.network_error.as_ref()?);
        let before = self.before.as_ref();
        let is_new =
            before.is_some_and(|it| it.runtime_error.is_none() && it.network_error.is_none());
        Some(Problem::new(what, &["ls", "-l", "/etc/cni/net.d"]).failing_if(is_new))
    }

    fn hostname(&self) -> Option<Problem> {
        let (old, new) = self.change_of("hostname")?;
        let node = self.now.fact(CERTIFICATE_NAME).filter(|node| node.eq_ignore_ascii_case(old))?;
        let what = format!(
            "the hostname changed from {old} to {}, but the kubelet's certificate is for {node}",
            new?
        );
        Some(Problem::new(what, &["hostname"]))
    }

    /// A network plugin may turn it on only for the first pod after a boot, so it fails no node then.
    fn forwarding(&self) -> Option<Problem> {
        let ("on", _) = self.change_of("IP forwarding")? else { return None };
        let is_same_boot = self.before.as_ref()?.boot_id == self.now.boot_id;
        let what = "IP forwarding was turned off, so pods cannot reach other nodes";
        Some(Problem::new(what, &["sysctl", "net.ipv4.ip_forward"]).failing_if(is_same_boot))
    }
}

fn journal_of(unit: &str) -> [&str; 6] {
    ["journalctl", "--no-pager", "-n", "50", "-u", unit]
}

/// Returns `None` for a service that runs, or is starting for the first time.
fn stopped(service: &Service) -> Option<Problem> {
    let Service { unit, active, enabled, result, status } = service;
    let has_crashed = result != "success";
    let how = match (result.as_str(), status) {
        ("exit-code", 0) => "a command before its start fails".to_owned(),
        ("exit-code", _) => format!("exit status {status}"),
        _ => result.clone(),
    };
    let state = match active.as_str() {
        "active" | "reloading" => return None,
        _ if enabled.starts_with("masked") => "is masked".to_owned(),
        "activating" if has_crashed => format!("keeps crashing ({how})"),
        "activating" => return None,
        "failed" => format!("has failed ({how})"),
        _ if enabled == "disabled" => "is stopped and disabled".to_owned(),
        _ => "is stopped".to_owned(),
    };
    let problem = Problem::new(format!("{unit} {state}"), &journal_of(unit));
    Some(Problem { crashed_unit: has_crashed.then(|| unit.clone()), ..problem })
}
