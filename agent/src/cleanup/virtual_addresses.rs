//! Addresses that a pod has put on the host's own links, as kube-vip does with the API's.
//!
//! One that stays when its pod has gone is answered for by two hosts, of which this one serves nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result};

use super::CleanupScope;
use super::network::Links;
use crate::host::process;
use crate::journal::Log;

/// kube-vip takes its address from one of these, among others that begin with `vip_`.
const VARIABLES: [&str; 2] = ["address", "vip_address"];

/// Lists those that the running pods are set up to hold, whether or not they do at this moment.
pub fn claimed() -> Result<BTreeSet<IpAddr>> {
    let pods = process::all()?.into_iter().filter(|it| it.cgroups().contains("kubepods"));
    Ok(pods.flat_map(|process| named_in(&process.environment())).collect())
}

fn named_in(environment: &BTreeMap<String, String>) -> Vec<IpAddr> {
    if !environment.keys().any(|name| name.starts_with("vip_")) {
        return Vec::new();
    }
    VARIABLES.iter().filter_map(|name| environment.get(*name)?.parse().ok()).collect()
}

/// Takes off its links each of them that the pods, which have ended, did not give up.
pub async fn release(claimed: &BTreeSet<IpAddr>, scope: &CleanupScope, log: &Log) -> Result<()> {
    if claimed.is_empty() {
        return Ok(());
    }
    let links = Links::list(scope).await?;
    for (link, address) in links.single_addresses().filter(|(_, it)| claimed.contains(it)) {
        log.say(format!("removing the virtual address {address}, which its pod left on {link}"));
        links.delete_address(link, address).await.with_context(|| {
            format!("the virtual address {address} is still on {link}; remove it, then retry")
        })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_virtual_only_beside_kube_vips_other_settings() {
        let named = |pairs: &[(&str, &str)]| {
            named_in(&pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect())
        };
        let expected = ["10.0.0.9".parse::<IpAddr>().unwrap()];
        assert_eq!(named(&[("address", "10.0.0.9"), ("vip_arp", "true")]), expected);
        assert_eq!(named(&[("vip_address", "10.0.0.9"), ("bgp_routerid", "10.0.0.1")]), expected);
        assert!(named(&[("address", "10.0.0.9")]).is_empty());
    }
}
