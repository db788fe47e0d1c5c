//! The steps that an agent knows how to do by itself.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::network::Network;

#[derive(Clone, Debug, PartialEq)]
pub enum BuiltIn {
    Network(Network),
    Packages(Packages),
    UpgradeKubernetes,
    RenewCertificates,
}

impl BuiltIn {
    /// Its key in a file.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Network(_) => "network",
            Self::Packages(_) => "packages",
            Self::UpgradeKubernetes => "upgradeKubernetes",
            Self::RenewCertificates => "renewCertificates",
        }
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "{}")]
pub(super) struct NoSettings {}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenPackages", into = "WrittenPackages")]
pub enum Packages {
    All,
    Security,
    Named(Vec<String>),
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default, expecting = "{}, {only: Security} or {names: [NAME, ...]}")]
struct WrittenPackages {
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    only: Option<Only>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    names: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
enum Only {
    Security,
}

/// A key with nothing after it, as an unset variable in a template leaves, must not stand for every package.
pub(super) fn given<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Option<T>, D::Error> {
    let blank = || serde::de::Error::custom("this has no value; give one, or leave the key out");
    Option::deserialize(from)?.ok_or_else(blank).map(Some)
}

impl TryFrom<WrittenPackages> for Packages {
    type Error = String;

    fn try_from(WrittenPackages { only, names }: WrittenPackages) -> Result<Self, String> {
        let is_name = |name: &str| {
            name.starts_with(|first: char| first.is_ascii_alphanumeric())
                && name.chars().all(|it| it.is_ascii_alphanumeric() || "+-._".contains(it))
        };
        match (only, names) {
            (None, None) => Ok(Self::All),
            (Some(Only::Security), None) => Ok(Self::Security),
            (Some(_), Some(_)) => Err("give `only` or `names`, not both".into()),
            (None, Some(names)) if names.is_empty() => {
                Err("`names` is empty; name a package, or write `packages: {}` for all".into())
            }
            (None, Some(names)) => match names.iter().find(|name| !is_name(name)) {
                Some(name) => Err(format!(
                    "{name:?} is not a package's name; write it with no version and no wildcard"
                )),
                None => Ok(Self::Named(names)),
            },
        }
    }
}

impl From<Packages> for WrittenPackages {
    fn from(packages: Packages) -> Self {
        match packages {
            Packages::All => Self::default(),
            Packages::Security => Self { only: Some(Only::Security), names: None },
            Packages::Named(names) => Self { only: None, names: Some(names) },
        }
    }
}
