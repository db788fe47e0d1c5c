//! Control-plane and etcd hosts: what they say of themselves, and when one may be taken.

mod guard;
mod plane;
pub mod references;
pub mod skew;

pub use guard::{Disruption, ServerChange, Unsafe};
pub use plane::{ControlPlane, Datastore, Etcd, Member, Tally};

/// The host in a URL or a `HOST:PORT`.
pub fn host_in(url: &str) -> &str {
    let authority = url.split_once("://").map_or(url, |(_, rest)| rest);
    match authority.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next(),
        None => authority.split([':', '/']).next(),
    }
    .unwrap_or_default()
}

/// Whether `host`, an address or a name with or without its domain, is one of `names`.
fn is_among(host: &str, names: &[&str]) -> bool {
    let short =
        if host.parse::<std::net::IpAddr>().is_ok() { None } else { host.split('.').next() };
    let is_it =
        |name: &&str| [Some(host), short].iter().flatten().any(|it| it.eq_ignore_ascii_case(name));
    !host.is_empty() && names.iter().any(is_it)
}
