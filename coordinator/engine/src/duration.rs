//! A length of time as people write it: `90s`, `1h30m`, `2 days`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::{SpanRelativeTo, Timestamp};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Anything longer is a slip of the keyboard, and the bound keeps sums with timestamps in range.
const LONGEST: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct HumanDuration(Duration);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a length of time; write it with a unit, such as 90s, 10m or 1h30m")]
pub struct BadSpan(String);

impl HumanDuration {
    pub const ZERO: Self = Self(Duration::ZERO);

    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    pub const fn minutes(minutes: u64) -> Self {
        Self::seconds(minutes * 60)
    }

    /// The whole seconds from `start` to `end`, or zero if `end` is earlier.
    pub fn between(start: Timestamp, end: Timestamp) -> Self {
        Self::seconds(end.duration_since(start).as_secs().try_into().unwrap_or(0))
    }

    pub const fn duration(self) -> Duration {
        self.0
    }

    pub const fn plus(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    pub fn after(self, start: Timestamp) -> Timestamp {
        start.checked_add(self.0).unwrap_or(Timestamp::MAX)
    }
}

impl FromStr for HumanDuration {
    type Err = BadSpan;

    fn from_str(text: &str) -> Result<Self, BadSpan> {
        if text.trim() == "0" {
            return Ok(Self::ZERO);
        }
        let span = text.trim().parse::<jiff::Span>();
        span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
            .ok()
            .and_then(|signed| Duration::try_from(signed).ok())
            .filter(|duration| *duration <= LONGEST)
            .map(Self)
            .ok_or_else(|| BadSpan(text.to_owned()))
    }
}

impl fmt::Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let printer =
            jiff::fmt::friendly::SpanPrinter::new().spacing(jiff::fmt::friendly::Spacing::None);
        f.pad(&printer.unsigned_duration_to_string(&self.0))
    }
}

impl Serialize for HumanDuration {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for HumanDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::scalar::parsed(deserializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_people_write_and_what_it_prints() {
        for (text, seconds) in [
            ("90s", 90),
            ("1h30m", 5400),
            ("1h 30m", 5400),
            ("1.5h", 5400),
            ("2d", 172_800),
            ("0", 0),
        ] {
            let span: HumanDuration = text.parse().unwrap();
            assert_eq!(span, HumanDuration::seconds(seconds), "{text}");
            assert_eq!(span.to_string().parse::<HumanDuration>().unwrap(), span);
        }
    }

    #[test]
    fn does_not_guess() {
        for text in ["90", "-5m", "soon", "", "1mo", "9999999h"] {
            assert!(text.parse::<HumanDuration>().is_err(), "{text}");
        }
    }
}
