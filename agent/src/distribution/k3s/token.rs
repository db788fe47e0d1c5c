//! Join tokens, read as k3s reads them: `K10HASH::CREDENTIAL`, or the secret alone.

/// The first patch release of each minor version that takes bootstrap tokens. All from 1.27 on do.
const BOOTSTRAP_TOKENS_SINCE: [(u32, u32); 4] = [(23, 17), (24, 11), (25, 7), (26, 2)];

/// It has no `Debug`, so that it cannot reach a log.
pub struct Token {
    /// The hash of the cluster's CA. The short form has none.
    authority_hash: Option<String>,
    pub credential: Credential,
}

pub enum Credential {
    /// A worker sends it as the user `node`, whichever user the token names.
    Password(String),
    /// Kubernetes' `ID.SECRET`, which expires.
    Bootstrap(String),
}

impl Token {
    /// Returns `None` for a token that k3s would not accept.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let (hash, user, password) = match text.strip_prefix("K10") {
            None => ("", "", text),
            Some(long) => match long.split_once("::").unwrap_or(("", long)) {
                (hash, credential) if is_bootstrap(credential) => (hash, "", credential),
                (hash, credential) => {
                    let (user, password) = credential.split_once(':')?;
                    (hash, user, password)
                }
            },
        };
        if password.is_empty() {
            return None;
        }
        let credential = match user {
            "" if is_bootstrap(password) => Credential::Bootstrap(password.into()),
            _ => Credential::Password(password.into()),
        };
        Some(Self { authority_hash: (!hash.is_empty()).then(|| hash.to_owned()), credential })
    }

    pub fn secret(&self) -> &str {
        match &self.credential {
            Credential::Password(secret) | Credential::Bootstrap(secret) => secret,
        }
    }

    /// Whether it names the cluster whose CA has this hash.
    pub fn names(&self, authority_hash: &str) -> bool {
        self.authority_hash.as_deref() == Some(authority_hash)
    }

    /// Whether k3s would send it to that cluster.
    pub fn trusts(&self, authority_hash: &str) -> bool {
        self.authority_hash.is_none() || self.names(authority_hash)
    }
}

fn is_bootstrap(text: &str) -> bool {
    let is_part = |part: &str, length| {
        part.len() == length
            && part.bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit())
    };
    text.split_once('.').is_some_and(|(id, secret)| is_part(id, 6) && is_part(secret, 16))
}

/// Whether a release such as `v1.24.10+k3s1` is known to be from before bootstrap tokens.
pub fn predates_bootstrap_tokens(version: &str) -> bool {
    let mut numbers = version.split(['.', '+', '-']).skip(1).map_while(|part| part.parse().ok());
    let Some((minor, patch)) = numbers.next().zip(numbers.next()) else { return false };
    let first = BOOTSTRAP_TOKENS_SINCE.iter().find(|(since, _)| *since >= minor);
    first.is_some_and(|first| (minor, patch) < *first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_gives_the_credential_that_k3s_would_send() {
        let read = |text| match Token::parse(text)?.credential {
            Credential::Password(password) => Some(format!("node {password}")),
            Credential::Bootstrap(token) => Some(token),
        };
        for (text, expected) in [
            ("secret\n", Some("node secret")),
            ("a:b::c", Some("node a:b::c")),
            ("Secret.Sixteen-Letters!", Some("node Secret.Sixteen-Letters!")),
            ("K10ab::server:se:cret", Some("node se:cret")),
            ("abcdef.0123456789abcdef", Some("abcdef.0123456789abcdef")),
            ("K10ab::abcdef.0123456789abcdef", Some("abcdef.0123456789abcdef")),
            ("K10ab::server:", None),
            ("K10ab::secret", None),
            ("", None),
        ] {
            assert_eq!(read(text).as_deref(), expected, "{text}");
        }
        let trusts = |text| Token::parse(text).unwrap().trusts("ab");
        assert!(trusts("secret") && trusts("K10ab::node:x") && !trusts("K10cd::node:x"));
    }

    #[test]
    fn bootstrap_tokens_came_in_the_middle_of_four_minor_versions() {
        for old in ["v1.22.17+k3s1", "v1.23.16+k3s1", "v1.24.10+rke2r1", "v1.26.1-rc1+k3s1"] {
            assert!(predates_bootstrap_tokens(old), "{old}");
        }
        for new in ["v1.23.17+k3s1", "v1.25.7+k3s1", "v1.26.2+rke2r1", "v1.27.0+k3s1", ""] {
            assert!(!predates_bootstrap_tokens(new), "{new}");
        }
    }
}
