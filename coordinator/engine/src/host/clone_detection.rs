//! Telling a host from a copy of its disk, which has its key too.

use crate::host::{Facts, Host};

const BOOTS_KEPT: usize = 8;

/// The boot ids of the machines that have connected with a host's key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Boots {
    /// The host's own earlier boots, the oldest first.
    pub(crate) earlier: Vec<String>,
    pub(crate) of_copies: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Evidence {
    #[error("its machine id differs")]
    MachineId,
    #[error("its hardware UUID differs")]
    Hardware,
    #[error("the host is connected from elsewhere")]
    DuplicateSession,
    #[error("it was detected as a copy before")]
    Known,
}

impl Host {
    pub fn has_been_copied(&self) -> bool {
        !self.boots.of_copies.is_empty()
    }

    /// Decides whether a machine that has this host's key may replace that key. A copy that did so would lock the host
    /// out, so any doubt is a no.
    pub fn is_surely(&self, shown: &Facts) -> bool {
        let known = &self.facts;
        if differ(&known.hardware_id, &shown.hardware_id)
            || self.boots.of_copies.contains(&shown.boot_id)
        {
            return false;
        }
        if !known.boot_id.is_empty() && known.boot_id == shown.boot_id {
            return true;
        }
        !self.connected
            && known.hostname == shown.hostname
            && !differ(&known.machine_id, &shown.machine_id)
    }

    /// Decides whether a machine that connects with this host's key is this host, and remembers its boot id either way.
    /// `has_duplicate_session` says that another machine is connected with the key, and still answers.
    pub fn recognize(
        &mut self,
        shown: &Facts,
        has_duplicate_session: bool,
    ) -> Result<(), Evidence> {
        let (known, boots) = (&self.facts, &mut self.boots);
        let is_other_boot = differ(&known.boot_id, &shown.boot_id);
        let evidence = if boots.of_copies.contains(&shown.boot_id) {
            Evidence::Known
        } else if differ(&known.hardware_id, &shown.hardware_id) {
            Evidence::Hardware
        } else if is_other_boot && boots.earlier.contains(&shown.boot_id) {
            // Boot ids never repeat. If an earlier one is seen again, the machine that came between was a copy.
            remember(&mut boots.of_copies, &known.boot_id);
            return Ok(());
        } else if is_other_boot && differ(&known.machine_id, &shown.machine_id) {
            Evidence::MachineId
        } else if has_duplicate_session {
            Evidence::DuplicateSession
        } else {
            if is_other_boot {
                remember(&mut boots.earlier, &known.boot_id);
            }
            return Ok(());
        };
        // A copy of a running machine has the host's own boot id.
        remember(
            &mut boots.of_copies,
            if is_other_boot { &shown.boot_id } else { "the same boot" },
        );
        Err(evidence)
    }
}

fn differ(known: &str, shown: &str) -> bool {
    !known.is_empty() && !shown.is_empty() && known != shown
}

fn remember(boots: &mut Vec<String>, boot: &str) {
    boots.retain(|known| known != boot);
    boots.push(boot.to_owned());
    boots.drain(..boots.len().saturating_sub(BOOTS_KEPT));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn facts(machine: &str, hardware: &str, boot: &str) -> Facts {
        Facts {
            machine_id: machine.into(),
            hardware_id: hardware.into(),
            boot_id: boot.into(),
            ..Facts::default()
        }
    }

    fn connect(host: &mut Host, shown: Facts, has_duplicate_session: bool) -> Result<(), Evidence> {
        host.recognize(&shown, has_duplicate_session).map(|()| host.facts = shown)
    }

    #[test]
    fn a_reboot_is_the_host_and_a_copy_is_not() {
        let mut host = Host::default();
        assert_eq!(connect(&mut host, facts("m", "h", "1"), false), Ok(()));
        assert_eq!(connect(&mut host, facts("m", "h", "2"), false), Ok(()));
        assert_eq!(
            connect(&mut host, facts("new", "h", "2"), false),
            Ok(()),
            "changed while it ran"
        );
        assert!(!host.has_been_copied());

        assert_eq!(connect(&mut host, facts("m", "h", "3"), false), Err(Evidence::MachineId));
        assert_eq!(connect(&mut host, facts("new", "x", "4"), false), Err(Evidence::Hardware));
        assert_eq!(
            connect(&mut host, facts("m", "x", "1"), true),
            Err(Evidence::Hardware),
            "a snapshot of its memory"
        );
        assert_eq!(
            connect(&mut host, facts("new", "h", "5"), true),
            Err(Evidence::DuplicateSession)
        );
        assert_eq!(connect(&mut host, facts("new", "h", "5"), false), Err(Evidence::Known));
        assert_eq!(
            connect(&mut host, facts("new", "h", "2"), true),
            Err(Evidence::DuplicateSession)
        );
        assert_eq!(connect(&mut host, facts("new", "h", "2"), false), Ok(()));
    }

    #[test]
    fn only_the_host_itself_may_replace_its_key() {
        let away = Host { facts: facts("m", "h", "1"), ..Host::default() };
        let connected = Host { connected: true, ..away.clone() };
        let renamed = |facts| Facts { hostname: "other".into(), ..facts };
        assert!(connected.is_surely(&renamed(facts("new", "h", "1"))), "changed while it ran");
        assert!(away.is_surely(&facts("m", "h", "2")), "rebooted");
        assert!(Host::default().is_surely(&facts("m", "h", "1")), "never connected");

        assert!(!connected.is_surely(&facts("m", "h", "2")));
        assert!(!away.is_surely(&facts("m", "x", "1")));
        assert!(!away.is_surely(&facts("new", "h", "2")));
        assert!(!away.is_surely(&renamed(facts("m", "h", "2"))));
        assert!(!Host::default().is_surely(&renamed(facts("m", "h", "1"))), "made from an image");
    }

    #[test]
    fn a_perfect_copy_that_came_first_is_put_out_when_the_host_returns() {
        let mut host = Host { facts: facts("m", "", "original"), ..Host::default() };
        assert_eq!(connect(&mut host, facts("m", "", "copy"), false), Ok(()));
        assert_eq!(connect(&mut host, facts("m", "", "original"), true), Ok(()));
        assert_eq!(connect(&mut host, facts("m", "", "copy"), false), Err(Evidence::Known));
    }
}
