//! Where a coordinator listens.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use tonic::transport::Uri;

const DEFAULT_PORT: u16 = 7443;

/// `HOST` or `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    host: String,
    port: u16,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an address; write HOST or HOST:PORT")]
pub struct BadAddress(String);

impl Address {
    pub fn host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    pub fn with_port(self, port: u16) -> Self {
        Self { port, ..self }
    }
}

impl FromStr for Address {
    type Err = BadAddress;

    fn from_str(text: &str) -> Result<Self, BadAddress> {
        let bad = || BadAddress(text.to_owned());
        let bare = text.trim().trim_start_matches("https://").trim_end_matches('/');
        if bare.parse::<Ipv6Addr>().is_ok() {
            return Ok(Self { host: format!("[{bare}]"), port: DEFAULT_PORT });
        }
        let uri: Uri = format!("https://{bare}").parse().map_err(|_| bad())?;
        let host = uri.host().filter(|host| !host.is_empty()).ok_or_else(bad)?;
        let port = match bare.strip_prefix(host).ok_or_else(bad)? {
            "" => DEFAULT_PORT,
            rest => rest.strip_prefix(':').and_then(|port| port.parse().ok()).ok_or_else(bad)?,
        };
        Ok(Self { host: host.to_owned(), port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_addresses_as_people_type_them() {
        for (typed, meant) in [
            ("ops.example", "ops.example:7443"),
            ("10.0.0.1:9000", "10.0.0.1:9000"),
            ("https://ops.example:9000/", "ops.example:9000"),
            ("fd00::1", "[fd00::1]:7443"),
            ("[fd00::1]:9000", "[fd00::1]:9000"),
        ] {
            assert_eq!(typed.parse::<Address>().unwrap().to_string(), meant);
        }
        for typed in ["", ":7443", "a b", "host:port", "host:99999", "host/path", "user@host"] {
            assert!(typed.parse::<Address>().is_err(), "{typed}");
        }
    }
}
