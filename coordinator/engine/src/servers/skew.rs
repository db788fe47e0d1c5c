//! Kubernetes' version skew policy.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::ApiSurvey;

/// How many minor versions a kubelet may be behind an API server.
const KUBELET_LAG: u32 = 3;

/// As an operator writes it: `v1.34.3`, `1.34` or `v1.34.3+k3s1`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version {
    text: String,
    pub minor: u32,
    patch: Option<u32>,
}

impl Version {
    pub fn read(text: &str) -> Option<Self> {
        let numbers = text.trim_start_matches('v').strip_prefix("1.")?.split(['+', '-']).next()?;
        let (minor, patch) =
            numbers.split_once('.').map_or((numbers, None), |(minor, patch)| (minor, Some(patch)));
        let patch = patch.map(str::parse).transpose().ok()?;
        Some(Self { text: text.to_owned(), minor: minor.parse().ok()?, patch })
    }

    pub fn is_met_by(&self, running: &str) -> bool {
        Self::read(running).is_some_and(|it| {
            it.minor == self.minor && self.patch.is_none_or(|_| it.patch == self.patch)
        })
    }
}

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::read(&text)
            .ok_or_else(|| format!("{text:?} is not a Kubernetes version; write it as v1.34.3"))
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.text
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

pub fn minor(version: &str) -> Option<u32> {
    Version::read(version).map(|version| version.minor)
}

/// The oldest and the newest minor version among the API servers.
pub fn range(api: &ApiSurvey) -> Option<(u32, u32)> {
    let versions = api.servers.iter().map(|server| &server.version).chain([&api.version]);
    let minors = versions.filter_map(|version| minor(version));
    minors.clone().min().zip(minors.max())
}

/// Why a kubelet of this minor version may not talk to API servers of these.
pub fn of_kubelet(kubelet: u32, (oldest, newest): (u32, u32)) -> Option<String> {
    if kubelet > oldest {
        Some(format!("a kubelet of 1.{kubelet} is ahead of an API server of 1.{oldest}"))
    } else {
        (newest > kubelet + KUBELET_LAG).then(|| {
            format!("a kubelet of 1.{kubelet} is more than {KUBELET_LAG} versions behind an API server of 1.{newest}")
        })
    }
}
