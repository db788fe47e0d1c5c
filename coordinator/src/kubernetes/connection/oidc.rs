//! The `oidc` auth provider: an ID token in the kubeconfig, and a refresh token to renew it with.
//!
//! New tokens are written back, as kubectl does. Many issuers take a refresh token only once, so
//! keeping the new one to ourselves would log the person out of kubectl.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::header::CONTENT_TYPE;
use jiff::Timestamp;
use reqwest::Certificate;
use serde_json::Value;

use super::kubeconfig::{Kubeconfig, User, data_or_file};
use super::login::{Login, MARGIN};
use crate::web;

const ID_TOKEN: &str = "id-token";
const REFRESH_TOKEN: &str = "refresh-token";

type Settings = BTreeMap<String, String>;

#[derive(Clone, PartialEq)]
pub(super) struct Oidc {
    file: PathBuf,
    user: String,
    /// These are as the file last had them.
    stored: Settings,
    /// These are newer if the file could not be written.
    current: Settings,
}

fn settings(user: &User) -> Settings {
    user.auth_provider.as_ref().and_then(|it| it.config.clone()).unwrap_or_default()
}

impl Oidc {
    pub fn new(user: &User) -> Self {
        let (file, stored) = (user.file.clone(), settings(user));
        Self { file, user: user.name.clone(), current: stored.clone(), stored }
    }

    pub async fn log_in(&mut self) -> Result<Login> {
        // kubectl may have renewed the tokens since they were read.
        let stored = Kubeconfig::read(&self.file).ok();
        let stored = stored.and_then(|file| file.users.get(&self.user).map(settings));
        if let Some(stored) = stored.filter(|stored| *stored != self.stored) {
            self.current = stored.clone();
            self.stored = stored;
        }
        let expires_at = self.get(ID_TOKEN).and_then(|token| expiry(token));
        if expires_at.is_none_or(|at| at.duration_since(Timestamp::now()) <= MARGIN) {
            self.refresh().await.with_context(|| {
                format!("user {} has no valid `id-token`, so log in to OIDC again", self.user)
            })?;
        }
        let token = self.get(ID_TOKEN).context("the issuer gave an empty ID token")?;
        Ok(Login { expires_at: expiry(token), ..Login::with_token(token)? })
    }

    fn get(&self, name: &str) -> Option<&String> {
        self.current.get(name).filter(|value| !value.is_empty())
    }

    async fn refresh(&mut self) -> Result<()> {
        let answer = self.ask_issuer().await?;
        for (name, field) in [(ID_TOKEN, "id_token"), (REFRESH_TOKEN, "refresh_token")] {
            if let Some(token) = answer[field].as_str().filter(|token| !token.is_empty()) {
                self.current.insert(name.into(), token.into());
            }
        }
        if let Err(cause) = self.write_back() {
            tracing::warn!("cannot keep the new OIDC tokens in {}: {cause}", self.file.display());
        }
        answer["id_token"].as_str().map(drop).context("the issuer's answer has no `id_token`")
    }

    async fn ask_issuer(&self) -> Result<Value> {
        let require = |name| self.get(name).with_context(|| format!("it has no `{name}`"));
        let (token, issuer) = (require(REFRESH_TOKEN)?, require("idp-issuer-url")?);
        let (id, secret) = (require("client-id")?, self.get("client-secret"));
        let mut http = web::client();
        let name = "idp-certificate-authority";
        if let Some(pem) = data_or_file(name, self.get(&format!("{name}-data")), self.get(name))? {
            http = http.tls_certs_only(Certificate::from_pem_bundle(&pem)?);
        }
        let http = http.build()?;
        let url = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
        let metadata: Value = http.get(&url).send().await?.error_for_status()?.json().await?;
        let endpoint = metadata["token_endpoint"].as_str();
        let endpoint = endpoint.with_context(|| format!("{url} names no `token_endpoint`"))?;

        let post = |client: &[(&str, &String)]| {
            let body = form_urlencoded::Serializer::new(String::new())
                .append_pair("grant_type", "refresh_token")
                .append_pair("refresh_token", token)
                .extend_pairs(client.iter().copied())
                .finish();
            http.post(endpoint).header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(body)
        };
        let escape =
            |text: &String| String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()));
        // Some issuers want the client's name and secret in a header, and others in the form.
        let mut response = post(&[]).basic_auth(escape(id), secret.map(escape)).send().await?;
        if !response.status().is_success() {
            let mut client = vec![("client_id", id)];
            client.extend(secret.map(|secret| ("client_secret", secret)));
            response = post(&client).send().await?;
        }
        let status = response.status();
        let answer: Value = response.json().await.unwrap_or_default();
        if !status.is_success() {
            let reason = answer["error"].as_str().unwrap_or("it gave no reason");
            bail!("{issuer} answered {status} to the refresh token: {reason}");
        }
        Ok(answer)
    }

    /// Only the tokens change, so the file keeps its comments, its owner and its mode.
    fn write_back(&self) -> std::io::Result<()> {
        let mut text = std::fs::read_to_string(&self.file)?;
        for name in [ID_TOKEN, REFRESH_TOKEN] {
            if let Some((old, new)) = self.stored.get(name).zip(self.get(name)) {
                text = replace_value(&text, name, old, new);
            }
        }
        std::fs::write(&self.file, text)
    }
}

fn expiry(token: &str) -> Option<Timestamp> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let seconds = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()?;
    Timestamp::from_second(seconds as i64).ok()
}

/// Replaces `old` wherever it is the value of `key`, in YAML or JSON.
fn replace_value(text: &str, key: &str, old: &str, new: &str) -> String {
    let ends_a_value = |next: char| next.is_whitespace() || "\"',}".contains(next);
    let mut parts: Vec<_> = text.split(key).map(str::to_owned).collect();
    for part in parts.iter_mut().skip(1) {
        let value = part.trim_start_matches(|it: char| it.is_whitespace() || "\"':".contains(it));
        let Some(rest) = value.strip_prefix(old) else { continue };
        if old.is_empty() || !rest.chars().next().is_none_or(ends_a_value) {
            continue;
        }
        // The issuer chose the new value, so it is quoted, and can add nothing else to the file.
        let before = &part[..part.len() - value.len()];
        let quote = before.chars().last().filter(|last| "\"'".contains(*last));
        let [before, rest] = match quote {
            Some(quote) => [before.strip_suffix(quote), rest.strip_prefix(quote)],
            None => [Some(before), Some(rest)],
        };
        if let Some((before, rest)) = before.zip(rest) {
            *part = format!("{before}{}{rest}", Value::from(new));
        }
    }
    parts.join(key)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_token_is_replaced_and_the_new_one_stays_a_string() {
        for (before, after) in [
            ("name: a\nid-token: a # mine\n", "name: a\nid-token: \"b\\n\" # mine\n"),
            ("{id-token: 'a', x: a}", r#"{id-token: "b\n", x: a}"#),
            (r#"{"id-token":"a"}"#, r#"{"id-token":"b\n"}"#),
            ("id-token: another", "id-token: another"),
        ] {
            assert_eq!(super::replace_value(before, "id-token", "a", "b\n"), after);
        }
    }
}
