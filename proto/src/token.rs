//! The enrolment token: a secret, and the fingerprint of the CA that it may be shown to.

use std::fmt;
use std::str::FromStr;

const PREFIX: &str = "nr1";

#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    /// The SHA-256 of the CA's certificate, in hex.
    pub authority: String,
    pub secret: String,
}

/// It does not quote the text, which may be most of a secret.
#[derive(Debug, thiserror::Error)]
#[error("this is not a whole enrolment token; make one with `noderoll token create`")]
pub struct BadToken;

impl Token {
    pub fn generate(authority: String) -> std::io::Result<Self> {
        Ok(Self { authority, secret: hex::encode(crate::random::<32>()?) })
    }

    /// The token as a person passes it on.
    pub fn expose(&self) -> String {
        format!("{PREFIX}.{}.{}", self.authority, self.secret)
    }
}

impl FromStr for Token {
    type Err = BadToken;

    fn from_str(text: &str) -> Result<Self, BadToken> {
        let is_digest =
            |part: &str| part.len() == 64 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
        match text.trim_start_matches('\u{feff}').trim().split('.').collect::<Vec<_>>()[..] {
            [PREFIX, authority, secret] if is_digest(authority) && is_digest(secret) => {
                Ok(Self { authority: authority.to_owned(), secret: secret.to_owned() })
            }
            _ => Err(BadToken),
        }
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("authority", &self.authority).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn survives_a_file_but_not_a_lost_character() {
        let token = Token::generate(crate::sha256(b"authority")).unwrap();
        let text = token.expose();
        assert_eq!(format!("\u{feff}{text}\r\n").parse::<Token>().unwrap(), token);
        assert!(text[..text.len() - 1].parse::<Token>().is_err());
        assert!(!format!("{token:?}").contains(&token.secret));
    }
}
