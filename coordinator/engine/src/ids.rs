//! A type for each kind of name, so that one cannot be passed for another.
//!
//! A short name is kept inline, so that a comparison follows no pointer.

use std::borrow::Borrow;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

macro_rules! names {
    ($($(#[$doc:meta])* $name:ident),* $(,)?) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        #[serde(transparent)]
        #[schemars(inline)]
        pub struct $name(#[schemars(with = "String")] SmolStr);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl<T: Into<String> + AsRef<str>> From<T> for $name {
            fn from(text: T) -> Self {
                Self(text.as_ref().into())
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    )*};
}

names! {
    /// Given at enrollment. It outlasts a new name, address, cluster or OS.
    HostId,
    NodeName,
    /// The UID of a Kubernetes object.
    Uid,
    ClusterName,
    RolloutName,
    /// A pool's changes are the runs of a rollout of the same name.
    PoolName,
    TemplateName,
    DriverName,
    CredentialName,
    UserName,
    /// What a host asks to be taken out for.
    ChangeName,
    /// One run of one rollout, never used again.
    RunId,
    /// One attempt at one task on one host. The agent runs each at most once.
    StepId,
    /// The right to disrupt one host.
    LeaseId,
}
