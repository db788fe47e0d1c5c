//! The release of a vendor's tool.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32, pub u32);

impl Release {
    /// Reads `v1.2.3`, with any suffix after a dash.
    pub fn parse(word: &str) -> Option<Self> {
        let mut numbers = word.strip_prefix('v')?.split('-').next()?.split('.');
        let mut next = || numbers.next()?.parse().ok();
        Some(Self(next()?, next()?, next()?))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "v{}.{}.{}", self.0, self.1, self.2)
    }
}
