//! Reads a credential when it is used, so that it is never stored and can be rotated at any time.

use std::fmt;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use noderoll_engine::spec::Credential;

/// A Secret is looked for here if the credential names no namespace.
pub const NAMESPACE: &str = "kube-system";

/// This key is read from a Secret that has several.
const KEY: &str = "token";

/// A credential's value. Only [`Sensitive::expose`] shows it.
pub struct Sensitive(String);

impl Sensitive {
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Strips the byte order mark and the line ends that editors and `echo` add.
    fn from_saved(bytes: Vec<u8>) -> Result<Self> {
        let text = String::from_utf8(bytes).ok().context("it is not UTF-8 text")?;
        let value = text.trim_start_matches('\u{feff}').trim();
        ensure!(!value.is_empty(), "it is empty");
        Ok(Self(value.to_owned()))
    }
}

impl fmt::Debug for Sensitive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sensitive").finish_non_exhaustive()
    }
}

pub async fn read(client: &kube::Client, Credential(source): &Credential) -> Result<Sensitive> {
    if source.starts_with('/') {
        let bytes = tokio::fs::read(source).await.map_err(Into::into);
        return (bytes.and_then(Sensitive::from_saved))
            .with_context(|| format!("cannot read the credential in {source}"));
    }
    // Someone may have put the secret itself where its name belongs, and an error would repeat it.
    let (namespace, name) = source.split_once('/').unwrap_or((NAMESPACE, source));
    let is_name = |part: &str| {
        !part.is_empty() && part.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '.'))
    };
    ensure!(
        is_name(namespace) && is_name(name),
        "a credential is the absolute path of a file, or a Secret's NAME or NAMESPACE/NAME"
    );
    let secret = Api::<Secret>::namespaced(client.clone(), namespace).get(name).await;
    (secret.map_err(Into::into).and_then(value_of))
        .with_context(|| format!("cannot read the credential in the Secret {namespace}/{name}"))
}

fn value_of(secret: Secret) -> Result<Sensitive> {
    let mut data = secret.data.unwrap_or_default();
    let value = if data.len() == 1 { data.into_values().next() } else { data.remove(KEY) };
    Sensitive::from_saved(value.with_context(|| format!("it needs one key, or the key `{KEY}`"))?.0)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;

    use super::*;

    fn read_secret(data: &[(&str, &str)]) -> Result<Sensitive> {
        let data = data.iter().map(|&(key, value)| (key.into(), ByteString(value.into())));
        value_of(Secret { data: Some(data.collect()), ..Secret::default() })
    }

    #[test]
    fn reads_the_value_as_people_save_it_and_never_shows_it() {
        let value = read_secret(&[("bearer", "\u{feff}token-x:abc\r\n")]).unwrap();
        assert_eq!(value.expose(), "token-x:abc");
        assert!(!format!("{value:?}").contains("abc"));
        assert_eq!(read_secret(&[("note", "a"), ("token", "b")]).unwrap().expose(), "b");
        assert!(read_secret(&[("user", "a"), ("password", "b")]).is_err());
        assert!(read_secret(&[("token", "\n")]).is_err());
    }
}
