//! What the coordinator asks for. Every value is checked here, since it will be written to the host's files.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use noderoll_proto::v1;
use serde::{Deserialize, Serialize};

/// The kernel takes no hostname that is longer.
const LONGEST_HOSTNAME: usize = 64;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    #[serde(rename = "rollout")]
    pub rollout: String,
    #[serde(rename = "run")]
    pub run: String,
    #[serde(rename = "node")]
    pub node: String,
    #[serde(rename = "nodeAddress")]
    pub node_address: Option<IpAddr>,
    #[serde(rename = "name")]
    pub name: Option<String>,
    #[serde(rename = "address")]
    pub address: Option<IpAddr>,
    #[serde(rename = "dhcp")]
    pub dhcp: bool,
    #[serde(rename = "prefixLength")]
    pub prefix_length: Option<u8>,
    #[serde(rename = "gateway")]
    pub gateway: Option<IpAddr>,
    #[serde(rename = "nameservers")]
    pub nameservers: Vec<IpAddr>,
    /// How long the link may take to have its address and reach its gateway.
    #[serde(rename = "patience")]
    pub patience: Duration,
}

impl Request {
    pub fn concerns_a_link(&self) -> bool {
        self.address.is_some()
            || self.dhcp
            || self.prefix_length.is_some()
            || self.gateway.is_some()
            || !self.nameservers.is_empty()
    }
}

impl TryFrom<&v1::Network> for Request {
    type Error = anyhow::Error;

    fn try_from(asked: &v1::Network) -> Result<Self> {
        let parse =
            |text: &str| text.parse().with_context(|| format!("{text:?} is not an IP address"));
        let optional = |text: &str| (!text.is_empty()).then(|| parse(text)).transpose();
        for name in [&asked.rollout, &asked.new_name] {
            let is_plain =
                name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it));
            ensure!(is_plain && !name.starts_with('-'), "{name:?} is not a name");
        }
        ensure!(
            asked.new_name.len() <= LONGEST_HOSTNAME,
            "{} is too long for a hostname; choose a name of at most {LONGEST_HOSTNAME} characters",
            asked.new_name
        );
        let dhcp = asked.new_address == "auto";
        Ok(Self {
            rollout: asked.rollout.clone(),
            run: asked.run.clone(),
            node: asked.node.clone(),
            node_address: optional(&asked.node_address)?,
            name: (!asked.new_name.is_empty()).then(|| asked.new_name.clone()),
            address: if dhcp { None } else { optional(&asked.new_address)? },
            dhcp,
            prefix_length: asked.prefix_length.map(u8::try_from).transpose()?,
            gateway: optional(&asked.gateway)?,
            nameservers: asked.nameservers.iter().map(|it| parse(it)).collect::<Result<_>>()?,
            patience: Duration::from_secs(asked.patience_seconds),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_but_names_and_addresses_gets_through() {
        let accepts = |change: fn(&mut v1::Network)| {
            let mut asked = v1::Network { rollout: "a".into(), ..Default::default() };
            change(&mut asked);
            Request::try_from(&asked).is_ok()
        };
        assert!(accepts(|it| it.new_name = "w1.example.com".into()));
        assert!(!accepts(|it| it.new_name = "w1\n10.0.0.1 other".into()));
        assert!(!accepts(|it| it.new_name = "w".repeat(65)));
        assert!(!accepts(|it| it.rollout = "../identity".into()));
        assert!(!accepts(|it| it.gateway = "10.0.0.1\n  up reboot".into()));
        assert!(!accepts(|it| it.nameservers = vec!["dns.example".into()]));
    }
}
