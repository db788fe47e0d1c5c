//! A rollout's `maxUnavailable`.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Amount;
use super::amount::BadAmount;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    Fixed(Amount),
    /// As many nodes as the cluster can bear at the moment.
    Auto,
}

impl Pace {
    /// The most that it ever allows.
    pub fn limit(self) -> Amount {
        match self {
            Self::Fixed(amount) => amount,
            Self::Auto => Amount::Percent(50),
        }
    }
}

impl std::str::FromStr for Pace {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        text.parse().map(Self::Fixed).map_err(|cause: BadAmount| format!("{cause}, or Auto"))
    }
}

impl Serialize for Pace {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Fixed(amount) => amount.serialize(serializer),
            Self::Auto => serializer.serialize_str("Auto"),
        }
    }
}

impl<'de> Deserialize<'de> for Pace {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::scalar::parsed(deserializer)
    }
}
