//! Three servers with stacked etcd, whose members die and come back.

use std::collections::BTreeMap;

use noderoll_engine::host::{Installation, Storage};
use noderoll_engine::probe::{
    ApiProbe, ApiServer, ControlPlaneProbe, EtcdId, EtcdMember, EtcdStatus, MemberId,
};

use crate::model::Model;

/// A death or a return within this many seconds may have come after the guard's look.
const TOO_RECENT: u64 = 2;

#[derive(Default)]
pub struct Etcd {
    pub members: BTreeMap<String, MemberId>,
    /// Each with the second in which it went.
    pub down: BTreeMap<String, u64>,
    /// The second in which each last came back.
    returned: BTreeMap<String, u64>,
}

pub fn make_server(installation: &mut Installation) {
    (installation.control_plane, installation.etcd) = (true, true);
    installation.storage = Storage::Etcd(vec!["https://127.0.0.1:2379".into()]);
}

impl Model {
    pub fn found_etcd(&mut self) {
        for (name, id) in ["n0", "n1", "n2"].into_iter().zip(1..) {
            make_server(self.installation(name));
            self.etcd.members.insert(name.into(), MemberId(id));
        }
        self.take_probe();
    }

    pub fn age_members(&mut self) {
        for name in self.etcd.members.clone().into_keys() {
            if !self.installation(&name).running || self.fault(1) {
                self.etcd.down.entry(name).or_insert(self.seconds);
            } else if !self.fault(90) && self.etcd.down.remove(&name).is_some() {
                self.etcd.returned.insert(name, self.seconds);
            }
        }
    }

    /// For a step that is about to be sent, and may take the host's member down.
    pub fn require_quorum_without(&self, name: &str) {
        let Etcd { members, down, returned } = &self.etcd;
        let is_recent = |second: &u64| second + TOO_RECENT >= self.seconds;
        let may_be_up = |other: &&String| *other != name && down.get(*other).is_none_or(is_recent);
        let votes = members.contains_key(name)
            && !down.contains_key(name)
            && !returned.get(name).is_some_and(is_recent);
        assert!(
            !votes || members.keys().filter(may_be_up).count() > members.len() / 2,
            "{name} is touched while {down:?} are down"
        );
    }

    pub fn take_probe(&mut self) {
        let Etcd { members, down, .. } = &self.etcd;
        let is_up = |name: &String| members.contains_key(name) && !down.contains_key(name);
        let error = (members.keys().filter(|name| is_up(name)).count() <= members.len() / 2)
            .then(|| "no leader".to_owned());
        let listed = |(name, id): (&String, &MemberId)| EtcdMember {
            id: *id,
            name: name.clone(),
            peer_urls: vec![format!("https://{name}:2380")],
            ..Default::default()
        };
        let mut probe = ControlPlaneProbe { began_at: self.now, ..Default::default() };
        for host in self
            .hosts
            .values()
            .filter(|host| host.facts.installation.as_ref().is_some_and(|it| it.etcd))
        {
            let name = &host.facts.hostname;
            let testimony = || EtcdStatus {
                etcd: EtcdId(1),
                member: members[name],
                leader: members.values().copied().next().unwrap(),
                members: members.iter().map(listed).collect(),
                error: error.clone(),
                ..Default::default()
            };
            probe.etcd.insert(
                host.id.clone(),
                (host.connected && is_up(name)).then(testimony).ok_or("silent".into()),
            );
            probe.stopped.extend((host.connected && !is_up(name)).then(|| host.id.clone()));
        }
        let server = |name: &String| ApiServer {
            address: name.clone(),
            error: error.clone(),
            version: "v1.34.0".into(),
        };
        let servers = members.keys().filter(|name| is_up(name)).map(server).collect();
        probe.clusters.insert(
            "default".into(),
            Ok(ApiProbe { servers, version: "v1.34.0".into(), ..Default::default() }),
        );
        self.probe = probe;
    }
}
