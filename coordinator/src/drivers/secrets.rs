//! The credential of a driver or a fence agent: named values, kept in a Secret or a file and nowhere else.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, Client};
use noderoll_engine::CredentialName;
use noderoll_engine::spec::first_tag;
use noderoll_proto::is_safe_variable;

use crate::credential::NAMESPACE;
use crate::kubernetes::{Concise, ignore_superseded, is_superseded};

const HIDDEN: &str = "[hidden]";

#[derive(Default)]
pub struct Secrets(BTreeMap<String, String>);

fn object_name(name: &CredentialName) -> String {
    format!("noderoll-credential-{name}")
}

pub fn secret_name(name: &CredentialName) -> String {
    format!("{NAMESPACE}/{}", object_name(name))
}

impl Secrets {
    /// No error repeats a key, which may be a value in the wrong place.
    pub fn new(values: BTreeMap<String, String>) -> Result<Self> {
        ensure!(!values.is_empty(), "it has no values; write a line of `KEY: VALUE` for each");
        let is_key = |key: &String| !key.is_empty() && is_safe_variable(key);
        ensure!(
            values.keys().all(is_key),
            "a key is made of letters, digits and _, and is none of those that load code, such as PATH"
        );
        Ok(Self(values))
    }

    /// Reads YAML or JSON. The parser's own message is dropped, since it would quote a value.
    pub fn parse(text: &str) -> Result<Self> {
        if let Some((line, column)) = first_tag(text) {
            bail!(
                "YAML takes the `!` at line {line}, column {column} for a tag; put the whole value in quotes"
            );
        }
        Self::new(serde_saphyr::from_str(text).map_err(|fault| {
            anyhow!(
                "line {} is not `KEY: VALUE`; put a value with punctuation in quotes",
                fault.location().map_or(1, |place| place.line())
            )
        })?)
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).map_err(Into::into);
        text.and_then(|text| Self::parse(&text)).with_context(|| path.display().to_string())
    }

    pub async fn from_secret(client: Client, name: &CredentialName) -> Result<Self> {
        let secret =
            Api::<Secret>::namespaced(client, NAMESPACE).get(&object_name(name)).await.concise()?;
        let as_text = |(key, ByteString(bytes))| {
            anyhow::Ok((key, String::from_utf8(bytes).ok().context("a value is not UTF-8 text")?))
        };
        Self::new(secret.data.into_iter().flatten().map(as_text).collect::<Result<_>>()?)
    }

    /// Replaces all that the Secret held.
    pub async fn save(self, client: Client, name: &CredentialName) -> Result<()> {
        let api = Api::<Secret>::namespaced(client, NAMESPACE);
        let params = PostParams::default();
        let metadata = ObjectMeta { name: Some(object_name(name)), ..Default::default() };
        let secret = Secret { metadata, string_data: Some(self.0), ..Default::default() };
        let saved = match api.create(&params, &secret).await {
            Err(cause) if is_superseded(&cause) => {
                api.replace(&object_name(name), &params, &secret).await
            }
            created => created,
        };
        saved
            .map(drop)
            .concise()
            .with_context(|| format!("cannot write the Secret {}", secret_name(name)))
    }

    pub async fn erase(client: Client, name: &CredentialName) -> Result<()> {
        let api = Api::<Secret>::namespaced(client, NAMESPACE);
        ignore_superseded(api.delete(&object_name(name), &DeleteParams::default()).await)
            .concise()
            .with_context(|| format!("cannot delete the Secret {}", secret_name(name)))
    }

    pub fn expose(&self) -> &BTreeMap<String, String> {
        &self.0
    }
}

/// Takes secrets out of what a program prints. It must be given whole lines.
pub struct Redactor(Vec<String>);

impl Redactor {
    pub fn of<'a>(secrets: impl IntoIterator<Item = &'a String>) -> Self {
        let lines = secrets
            .into_iter()
            .flat_map(|secret| secret.lines())
            .map(str::trim)
            .filter(|line| !line.is_empty());
        let as_json = |line: &str| {
            let quoted = serde_json::Value::from(line).to_string();
            quoted[1..quoted.len() - 1].to_owned()
        };
        let mut words: Vec<_> = lines.flat_map(|line| [line.to_owned(), as_json(line)]).collect();
        // The longest go first, or a secret that is part of another would leave the rest of that
        // one visible.
        words.sort_by_key(|word| std::cmp::Reverse(word.len()));
        Self(words)
    }

    pub fn redact(&self, printed: &[u8]) -> String {
        self.0.iter().fold(String::from_utf8_lossy(printed).into_owned(), |text, word| {
            text.replace(word, HIDDEN)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_read_as_typed() {
        let secrets = Secrets::parse(
            "\u{feff}# vCenter\r\nUSER: no\r\nPIN: 007\r\nKEY: |\r\n  one\r\n  two\r\n",
        )
        .unwrap();
        assert_eq!(secrets.0.values().collect::<Vec<_>>(), ["one\ntwo\n", "007", "no"]);
    }

    #[test]
    fn a_password_that_yaml_would_cut_short_is_refused() {
        for password in ["!hunter2", "!hunter2 more", "! hunter2", "!hunter2!x", "!hunter2{"] {
            let complaint = Secrets::parse(&format!("A: b\nPASSWORD: {password}\n")).err().unwrap();
            let complaint = complaint.to_string();
            assert!(complaint.contains("line 2, column 11") && !complaint.contains("hunter2"));
            let quoted = Secrets::parse(&format!("PASSWORD: '{password}'")).unwrap();
            assert_eq!(quoted.0["PASSWORD"], password);
        }
    }

    #[test]
    fn no_complaint_quotes_the_file() {
        for text in [
            "PASSWORD=hunter2",
            "hunter2",
            "A: [hunter2",
            "hunter2!: x",
            "A: {b: hunter2}",
            "LD_PRELOAD: hunter2",
            "",
        ] {
            let complaint = format!("{:#}", Secrets::parse(text).err().unwrap());
            assert!(!complaint.contains("hunter2"), "{complaint}");
        }
    }

    #[test]
    fn every_line_of_a_secret_is_hidden_plain_and_as_json() {
        let redactor =
            Redactor::of(&["root".into(), "a\"root\\b".into(), "-----BEGIN\r\nMIIE\n".into()]);
        let printed = br#"root a"root\b {"password": "a\"root\\b", "key": "-----BEGIN\r\nMIIE\n"}"#;
        assert_eq!(
            redactor.redact(printed),
            r#"[hidden] [hidden] {"password": "[hidden]", "key": "[hidden]\r\n[hidden]\n"}"#
        );
    }
}
