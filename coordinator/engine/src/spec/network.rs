//! The `network` step. The name and the address are each node's own, and come from `overrides`.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::built_in::given;
use crate::HumanDuration;

/// What is left out stays as the host has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    default,
    expecting = "{}, or any of `prefixLength`, `gateway` and `nameservers`"
)]
pub struct Network {
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub prefix_length: Option<u8>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub gateway: Option<IpAddr>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub nameservers: Option<Vec<IpAddr>>,
    /// How long the host may be without the coordinator before it reverts the change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unless_reconnected_within: Option<HumanDuration>,
}

impl Network {
    pub fn reverts_after(&self) -> HumanDuration {
        self.unless_reconnected_within.unwrap_or(super::step::REVERTS_AFTER)
    }

    /// How long the link may take to have its address and reach its gateway. A switch may hold a port back for 50s.
    pub fn patience(&self) -> HumanDuration {
        self.reverts_after().min(HumanDuration::minutes(1))
    }
}
