//! The refusals of hosts' own requests. Only the host hears of one, so they are kept for a person to see.

use super::MOST_OPEN;
use crate::registry::{PoolRegistry, RefusedRequest};
use crate::{ChangeName, HostId, HumanDuration, Observed};

/// This is longer than the month between two runs of a playbook.
const SHOWN_FOR: HumanDuration = HumanDuration::minutes(35 * 24 * 60);
/// The reboot timer asks under this name, and stops asking once the host has rebooted by any means.
const REBOOT: &str = "reboot";

/// How a refusal compares with the last one of the same request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repetition {
    First,
    OtherReason,
    SameReason,
}

impl RefusedRequest {
    fn still_matters(&self, observed: &Observed<'_>) -> bool {
        let Some(host) = observed.hosts.get(&self.host) else { return false };
        let has_rebooted = self.change.as_str() == REBOOT && host.facts.boot_id != self.boot_id;
        !has_rebooted && observed.now < SHOWN_FOR.after(self.last_asked_at)
    }
}

/// The requests that are still refused, as far as anyone can tell.
pub fn refused<'a>(observed: &'a Observed<'_>) -> impl Iterator<Item = &'a RefusedRequest> {
    observed.registry.refused_requests.values().filter(|it| it.still_matters(observed))
}

fn key(host: &HostId, change: &ChangeName) -> String {
    format!("{change}@{host}")
}

impl PoolRegistry {
    pub fn note_refusal(
        &mut self,
        host: &HostId,
        change: &ChangeName,
        reason: &str,
        observed: &Observed<'_>,
    ) -> Repetition {
        let all = &mut self.refused_requests;
        all.retain(|_, it| it.still_matters(observed));
        let before = all.remove(&key(host, change));
        // A host that keeps inventing names must not fill the store.
        let own = || all.iter().filter(|(_, it)| it.host == *host);
        let oldest = own().min_by_key(|(_, it)| it.last_asked_at).map(|(key, _)| key.clone());
        if let Some(oldest) = oldest
            && own().count() >= MOST_OPEN
        {
            all.remove(&oldest);
        }
        let refusal = RefusedRequest {
            host: host.clone(),
            change: change.clone(),
            reason: reason.to_owned(),
            since: before.as_ref().map_or(observed.now, |it| it.since),
            last_asked_at: observed.now,
            boot_id: observed
                .hosts
                .get(host)
                .map(|it| it.facts.boot_id.clone())
                .unwrap_or_default(),
        };
        all.insert(key(host, change), refusal);
        match before {
            None => Repetition::First,
            Some(before) if before.reason == reason => Repetition::SameReason,
            Some(_) => Repetition::OtherReason,
        }
    }

    /// Returns the registry without that refusal, if it has one.
    pub fn without_refusal(&self, host: &HostId, change: &ChangeName) -> Option<Self> {
        let key = key(host, change);
        self.refused_requests.contains_key(&key).then(|| {
            let mut registry = self.clone();
            registry.refused_requests.remove(&key);
            registry
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use jiff::Timestamp;

    use super::*;
    use crate::host::Host;

    /// Gives `look` the moment on this day, with w1 in this boot.
    fn on<T>(
        day: u64,
        boot: &str,
        registry: &PoolRegistry,
        look: impl FnOnce(&Observed<'_>) -> T,
    ) -> T {
        let mut host = Host { id: "w1".into(), ..Host::default() };
        host.facts.boot_id = boot.into();
        let hosts = BTreeMap::from([(host.id.clone(), host)]);
        let now = HumanDuration::minutes(day * 24 * 60).after(Timestamp::UNIX_EPOCH);
        let (marks, probe) = Default::default();
        look(&Observed::new(now, now, &hosts, &marks, BTreeMap::new(), &probe, registry))
    }

    fn refuse(registry: &mut PoolRegistry, day: u64, change: &str, reason: &str) -> Repetition {
        on(day, "first", &registry.clone(), |observed| {
            registry.note_refusal(&"w1".into(), &change.into(), reason, observed)
        })
    }

    fn shown(registry: &PoolRegistry, day: u64, boot: &str) -> Vec<String> {
        on(day, boot, registry, |it| refused(it).map(|it| it.change.to_string()).collect())
    }

    #[test]
    fn a_refusal_is_shown_until_the_host_no_longer_wants_the_change() {
        let registry = &mut PoolRegistry::default();
        assert_eq!(refuse(registry, 0, "reboot", "a budget"), Repetition::First);
        assert_eq!(refuse(registry, 1, "reboot", "a budget"), Repetition::SameReason);
        assert_eq!(refuse(registry, 30, "reboot", "another"), Repetition::OtherReason);
        assert_eq!(registry.refused_requests["reboot@w1"].since, Timestamp::UNIX_EPOCH);
        refuse(registry, 31, "kernel", "a budget");

        assert_eq!(shown(registry, 60, "first"), ["kernel", "reboot"]);
        assert_eq!(shown(registry, 60, "second"), ["kernel"]);
        assert!(shown(registry, 66, "first").is_empty());
        let accepted = registry.without_refusal(&"w1".into(), &"kernel".into()).unwrap();
        assert_eq!(shown(&accepted, 60, "first"), ["reboot"]);
    }

    #[test]
    fn one_host_has_only_so_many() {
        let registry = &mut PoolRegistry::default();
        (0..100).for_each(|number| _ = refuse(registry, 0, &format!("c{number}"), "a budget"));
        assert_eq!(registry.refused_requests.len(), MOST_OPEN);
    }
}
