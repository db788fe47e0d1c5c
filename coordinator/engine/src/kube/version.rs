//! A version of Kubernetes.

use std::fmt;

use serde::{Deserialize, Serialize};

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

    pub fn names_a_release(&self) -> bool {
        self.patch.is_some()
            && self.text.chars().all(|it| it.is_ascii_alphanumeric() || "+-.".contains(it))
    }

    /// The name of its release. `first_build` is a distribution's suffix, such as `+k3s1`, for a version without one.
    pub fn tag(&self, first_build: &str) -> String {
        let build = if self.text.contains('+') { "" } else { first_build };
        format!("v{}{build}", self.text.trim_start_matches('v'))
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

pub fn minor_version(version: &str) -> Option<u32> {
    Version::read(version).map(|version| version.minor)
}
