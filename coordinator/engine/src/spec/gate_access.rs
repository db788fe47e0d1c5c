//! What a gate may look at, and who may ask for that.
//!
//! A probe runs with the coordinator's credentials, from the coordinator's place in the network. Whether it passed is
//! shown to every user, so even a probe that prints nothing tells its author about what it read.

use std::net::IpAddr;

use url::{Host, Url};

use super::{HttpProbe, PodNetworkProbe, Probe, PrometheusProbe, ResourceProbe};

/// A longer word could be a password that is hard to guess.
const LONGEST_SHOWN: usize = 20;

impl Probe {
    /// What the probe does that only an admin may ask for, if anything.
    pub fn needs_admin(&self) -> Option<&'static str> {
        match self {
            Self::Http(HttpProbe { url, .. }) | Self::Prometheus(PrometheusProbe { url, .. }) => {
                names_local_address(url).then_some(
                    "point a gate at a loopback or link-local address, which only the coordinator reaches",
                )
            }
            Self::Resource(probe) => {
                let mut fields = probe.field.iter().chain(probe.except.keys());
                fields.any(|field| !is_status(field)).then_some(
                    "have a gate read a field outside `status`, since it may hold a secret",
                )
            }
            Self::PodNetwork(probe) => (*probe != PodNetworkProbe::default()).then_some(
                "choose the `image` or `namespace` of a `podNetwork` gate, since its pods run on the nodes",
            ),
            Self::Hook(..) => None,
        }
    }
}

impl ResourceProbe {
    /// Why no one may use this probe, with the key that is at fault.
    pub fn forbidden(&self) -> Option<(&'static str, &'static str)> {
        if self.kind.eq_ignore_ascii_case("Secret") {
            let message = "a gate cannot read a Secret, since every user sees how it went; \
                           check it in a `hook` gate";
            return Some(("kind", message));
        }
        // It becomes a part of the request's path, and must not lead anywhere else in the API.
        let is_part = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte))
        };
        let is_plain = self.api_version.splitn(2, '/').all(is_part);
        (!is_plain).then_some(("apiVersion", "write `apiVersion` as `v1` or `GROUP/VERSION`"))
    }

    /// Whether a message may repeat this value of a field. It may for a state, such as `degraded`, or a count.
    pub fn may_show(field: &str, value: &str) -> bool {
        let is_word = value.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_');
        let is_count = value.parse::<u16>().is_ok();
        is_status(field) && (is_count || is_word && value.len() <= LONGEST_SHOWN)
    }
}

fn is_status(field: &str) -> bool {
    field.trim_start_matches('.').starts_with("status.")
}

/// Whether what listens at this address trusts a caller for being on the same machine or link.
pub fn is_local_address(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(it) => it.is_loopback() || it.is_link_local() || it.octets()[0] == 0,
        IpAddr::V6(it) => it.is_loopback() || it.is_unicast_link_local() || it.is_unspecified(),
    }
}

/// Whether the URL itself says that it is local. The coordinator follows no other name to a local address.
pub fn names_local_address(url: &str) -> bool {
    Url::parse(url).is_ok_and(|url| match url.host() {
        Some(Host::Ipv4(address)) => is_local_address(address.into()),
        Some(Host::Ipv6(address)) => is_local_address(address.into()),
        Some(Host::Domain(name)) => name.trim_end_matches('.') == "localhost",
        None => false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_local_address_is_known_however_it_is_spelt() {
        let local = "127.0.0.1 127.1:9090 2130706433 0x7f.1 0 [::1] [::] [::ffff:127.0.0.1] \
                     LOCALHOST. shop.example@localhost 169.254.1.1 [fe80::1]";
        for host in local.split(' ') {
            assert!(names_local_address(&format!("http://{host}/healthz")), "{host}");
        }
        for host in ["shop.example", "192.0.2.1", "[2001:db8::1]", "localhost@shop.example"] {
            assert!(!names_local_address(&format!("http://{host}/healthz")), "{host}");
        }
    }
}
