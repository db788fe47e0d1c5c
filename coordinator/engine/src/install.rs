//! The decisions of `noderoll install`: which nodes it must visit, and what it does to the host that it finds there.

use std::fmt;

use semver::Version;

use crate::HostId;
use crate::kube::Node;

const ARCHITECTURE_LABEL: &str = "kubernetes.io/arch";
const OS_LABEL: &str = "kubernetes.io/os";

/// What the operator asks of every node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// `None` leaves an enrolled host's setting as it is, and is a no for a new host.
    pub allow_scripts: Option<bool>,
    pub allow_downgrade: bool,
    /// Takes a host from another installation.
    pub force: bool,
}

/// What the coordinator knows of the host that is bound to a node.
#[derive(Clone, Debug, Default)]
pub struct KnownHost {
    pub id: HostId,
    pub connected: bool,
    pub version: String,
    /// The SHA-256 of the program that it runs, if it has said.
    pub program: Option<String>,
    pub allow_scripts: bool,
}

/// What is shown for a node before the operator is asked.
#[derive(Clone, Debug, PartialEq)]
pub enum Intent {
    Keep,
    Install,
    /// Its agent is enrolled, and is away.
    Reconnect,
    /// It runs another program, of this version.
    Replace(String),
    SetScripts(bool),
    Skip(Obstacle),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Obstacle {
    #[error("it runs {0}, and the agent is for Linux")]
    Os(String),
    #[error("there is no agent for {0}; give one with --agent")]
    Architecture(String),
    #[error(
        "its kubelet is not reporting, so no pod can start there; install again once it is Ready"
    )]
    Unreachable,
}

pub fn architecture(node: &Node) -> &str {
    node.labels.get(ARCHITECTURE_LABEL).map_or("an unknown architecture", String::as_str)
}

/// `program` is the SHA-256 of the agent for the node's architecture, if there is one.
pub fn intent(
    node: &Node,
    known: Option<&KnownHost>,
    program: Option<&str>,
    options: Options,
) -> Intent {
    if let Some(os) = node.labels.get(OS_LABEL).filter(|os| *os != "linux") {
        return Intent::Skip(Obstacle::Os(os.clone()));
    }
    let Some(program) = program else {
        return Intent::Skip(Obstacle::Architecture(architecture(node).to_owned()));
    };
    let intent = match known {
        None => Intent::Install,
        Some(host) if !host.connected => Intent::Reconnect,
        Some(host) if host.program.as_deref() != Some(program) => {
            Intent::Replace(host.version.clone())
        }
        Some(host) => match options.allow_scripts {
            Some(allow) if allow != host.allow_scripts => Intent::SetScripts(allow),
            _ => return Intent::Keep,
        },
    };
    if node.unreachable { Intent::Skip(Obstacle::Unreachable) } else { intent }
}

impl Intent {
    pub fn needs_a_visit(&self) -> bool {
        !matches!(self, Self::Keep | Self::Skip(_))
    }
}

impl fmt::Display for Intent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Keep => write!(f, "nothing: it runs this agent"),
            Self::Install => write!(f, "install the agent, enrol the host, and start it"),
            Self::Reconnect => write!(f, "bring its agent up to date, and start it"),
            Self::Replace(version) => {
                write!(f, "replace its agent ({version}), unless a package owns it")
            }
            Self::SetScripts(true) => write!(f, "allow scripts"),
            Self::SetScripts(false) => write!(f, "forbid scripts"),
            Self::Skip(obstacle) => write!(f, "skip it: {obstacle}"),
        }
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "its agent is {installed}, which is newer than {offered}; to go back, pass --allow-downgrade"
)]
pub struct Downgrade {
    installed: Version,
    offered: Version,
}

/// A program that cannot say its version is broken, and may always be replaced.
pub fn may_replace(installed: &str, offered: &str, options: Options) -> Result<(), Downgrade> {
    match (Version::parse(installed), Version::parse(offered)) {
        (Ok(installed), Ok(offered))
            if installed.cmp_precedence(&offered).is_gt() && !options.allow_downgrade =>
        {
            Err(Downgrade { installed, offered })
        }
        _ => Ok(()),
    }
}

/// The identity that was found on a host.
#[derive(Clone, Debug)]
pub struct FoundIdentity {
    pub id: HostId,
    pub allow_scripts: bool,
    /// The coordinator lists a host with this id.
    pub is_listed: bool,
    /// Another machine is connected with it, so this one was made from that one's disk.
    pub is_a_copy: bool,
    /// It looks for the coordinators at other addresses than this run gives.
    pub has_other_addresses: bool,
}

/// One run of `noderoll-agent enroll`.
#[derive(Clone, Debug, PartialEq)]
pub struct Enroll {
    pub force: bool,
    pub allow_scripts: bool,
    /// The token is for this host, which so keeps its id.
    pub as_host: Option<HostId>,
}

/// Returns the runs of `enroll` that a host needs. Each is made only if those before it have succeeded.
pub fn enrollments(
    found: Option<&FoundIdentity>,
    known: Option<&KnownHost>,
    options: Options,
) -> Vec<Enroll> {
    // A host that has lost its identity is still the host that the coordinator has bound to its node.
    let as_host = known.filter(|host| !host.connected).map(|host| host.id.clone());
    let fresh =
        Enroll { force: false, allow_scripts: options.allow_scripts == Some(true), as_host };
    let Some(found) = found else { return vec![fresh] };
    let anew = Enroll { force: true, ..fresh.clone() };
    if !found.is_listed {
        // Without --force the agent refuses a coordinator that is not its own. One that it takes has deleted it.
        return if options.force { vec![anew] } else { vec![fresh, anew] };
    }
    if found.is_a_copy {
        return vec![anew];
    }
    let allow_scripts = options.allow_scripts.unwrap_or(found.allow_scripts);
    let is_connected = known.is_some_and(|host| host.connected && host.id == found.id);
    let force = allow_scripts != found.allow_scripts || found.has_other_addresses && !is_connected;
    // One that is away may have an expired certificate, which `enroll` renews.
    if is_connected && !force {
        Vec::new()
    } else {
        vec![Enroll { force, allow_scripts, as_host: None }]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(architecture: &str, os: &str) -> Node {
        let labels = [(ARCHITECTURE_LABEL, architecture), (OS_LABEL, os)];
        Node {
            labels: labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
            ..Node::default()
        }
    }

    fn running(program: &str) -> KnownHost {
        let program = Some(program.to_owned());
        KnownHost {
            id: "h".into(),
            connected: true,
            version: "1.0.0".into(),
            program,
            allow_scripts: true,
        }
    }

    fn scripts(allow: bool) -> Options {
        Options { allow_scripts: Some(allow), ..Options::default() }
    }

    #[test]
    fn a_node_is_visited_only_if_it_needs_a_change_and_can_take_a_pod() {
        let (linux, plain) = (node("amd64", "linux"), Options::default());
        let silent = Node { unreachable: true, ..linux.clone() };
        let (current, old) = (running("new"), running("old"));
        let away = KnownHost { connected: false, ..current.clone() };
        for (node, known, options, expected) in [
            (&linux, None, plain, Intent::Install),
            (&linux, Some(&current), plain, Intent::Keep),
            (&linux, Some(&current), scripts(true), Intent::Keep),
            (&linux, Some(&current), scripts(false), Intent::SetScripts(false)),
            (&linux, Some(&old), plain, Intent::Replace("1.0.0".into())),
            (&linux, Some(&away), plain, Intent::Reconnect),
            (&silent, Some(&current), plain, Intent::Keep),
            (&silent, Some(&old), plain, Intent::Skip(Obstacle::Unreachable)),
            (&node("amd64", "windows"), None, plain, Intent::Skip(Obstacle::Os("windows".into()))),
        ] {
            assert_eq!(intent(node, known, Some("new"), options), expected);
        }
        let lacking = Intent::Skip(Obstacle::Architecture("arm64".into()));
        assert_eq!(intent(&node("arm64", "linux"), None, None, plain), lacking);
    }

    #[test]
    fn an_older_agent_needs_leave() {
        let plain = Options::default();
        for (installed, offered) in [("0.9.0", "0.10.0"), ("1.0.0+b", "1.0.0+a"), ("", "0.1.0")] {
            assert_eq!(may_replace(installed, offered, plain), Ok(()));
        }
        for (installed, offered) in [("0.10.0", "0.9.0"), ("1.0.0", "1.0.0-rc.1")] {
            assert!(may_replace(installed, offered, plain).is_err());
            assert_eq!(
                may_replace(installed, offered, Options { allow_downgrade: true, ..plain }),
                Ok(())
            );
        }
    }

    #[test]
    fn a_host_keeps_its_identity_and_settings_unless_it_is_told_otherwise() {
        let run = |force, allow_scripts| Enroll { force, allow_scripts, as_host: None };
        let (plain, connected) = (Options::default(), running("old"));
        let away = KnownHost { connected: false, ..connected.clone() };
        let ours = FoundIdentity {
            id: "h".into(),
            allow_scripts: true,
            is_listed: true,
            is_a_copy: false,
            has_other_addresses: false,
        };
        let lost = FoundIdentity { has_other_addresses: true, ..ours.clone() };
        let unlisted = FoundIdentity { is_listed: false, ..ours.clone() };

        assert_eq!(enrollments(None, None, plain), [run(false, false)]);
        assert_eq!(enrollments(None, Some(&away), plain)[0].as_host, Some("h".into()));
        assert_eq!(enrollments(None, Some(&connected), plain), [run(false, false)]);
        assert_eq!(enrollments(Some(&ours), Some(&connected), plain), []);
        let copy = FoundIdentity { is_a_copy: true, ..ours.clone() };
        assert_eq!(enrollments(Some(&copy), None, plain), [run(true, false)]);
        assert_eq!(enrollments(Some(&lost), Some(&connected), plain), []);
        assert_eq!(enrollments(Some(&lost), Some(&away), plain), [run(true, true)]);
        assert_eq!(enrollments(Some(&ours), Some(&away), plain), [run(false, true)]);
        assert_eq!(enrollments(Some(&ours), Some(&connected), scripts(false)), [run(true, false)]);
        assert_eq!(
            enrollments(Some(&unlisted), None, plain),
            [run(false, false), run(true, false)]
        );
        assert_eq!(
            enrollments(Some(&unlisted), None, Options { force: true, ..plain }),
            [run(true, false)]
        );
    }
}
