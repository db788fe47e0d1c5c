//! Finds, reads and merges kubeconfig files as kubectl does. No error quotes one, since they hold keys.

use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use noderoll_engine::text;
use serde::Deserialize;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

/// One or more files, merged. The first to give a name, or the current context, wins.
#[derive(Default)]
pub struct Kubeconfig {
    /// The files' names, for messages.
    source: String,
    current_context: Option<String>,
    contexts: BTreeMap<String, Context>,
    clusters: BTreeMap<String, Cluster>,
    pub(super) users: BTreeMap<String, User>,
}

/// What one context names.
pub struct Selection {
    pub context: String,
    pub(super) cluster: Cluster,
    pub(super) user: User,
}

/// kubectl writes `null` or an empty string for much that is unset, so every field is optional.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Document {
    current_context: Option<String>,
    contexts: Option<Vec<Entry>>,
    clusters: Option<Vec<Entry>>,
    users: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    name: Option<String>,
    context: Option<Context>,
    cluster: Option<Cluster>,
    user: Option<User>,
}

#[derive(Default, Deserialize)]
struct Context {
    cluster: Option<String>,
    user: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Cluster {
    pub server: Option<String>,
    pub tls_server_name: Option<String>,
    pub insecure_skip_tls_verify: Option<bool>,
    pub certificate_authority: Option<String>,
    pub certificate_authority_data: Option<String>,
    pub proxy_url: Option<String>,
    pub extensions: Option<Vec<Value>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct User {
    #[serde(skip)]
    pub name: String,
    /// The file that defines it.
    #[serde(skip)]
    pub file: PathBuf,
    pub client_certificate: Option<String>,
    pub client_certificate_data: Option<String>,
    pub client_key: Option<String>,
    pub client_key_data: Option<String>,
    pub token: Option<String>,
    #[serde(rename = "tokenFile")]
    pub token_file: Option<String>,
    pub username: Option<String>,
    pub password: Option<String>,
    #[serde(rename = "as")]
    pub as_user: Option<String>,
    pub as_uid: Option<String>,
    pub as_groups: Option<Vec<String>>,
    pub as_user_extra: Option<HashMap<String, Vec<String>>>,
    pub auth_provider: Option<AuthProvider>,
    pub exec: Option<Exec>,
}

#[derive(Clone, Deserialize)]
pub(super) struct AuthProvider {
    pub name: Option<String>,
    pub config: Option<BTreeMap<String, String>>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Exec {
    pub api_version: Option<String>,
    pub command: Option<String>,
    pub args: Option<Vec<String>>,
    pub env: Option<Vec<Variable>>,
    pub install_hint: Option<String>,
    pub interactive_mode: Option<String>,
    pub provide_cluster_info: Option<bool>,
}

#[derive(Clone, PartialEq, Deserialize)]
pub(super) struct Variable {
    pub name: String,
    pub value: Option<String>,
}

impl Kubeconfig {
    pub fn read(file: &Path) -> Result<Self> {
        let mut config = Self { source: file.display().to_string(), ..Self::default() };
        let bytes =
            std::fs::read(file).with_context(|| format!("cannot read {}", config.source))?;
        config.merge(file, &bytes)?;
        Ok(config)
    }

    /// Reads the files in `KUBECONFIG`, or else `~/.kube/config`.
    pub fn find() -> Result<Self> {
        let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
        let mut files: Vec<_> =
            std::env::split_paths(&listed).filter(|path| !path.as_os_str().is_empty()).collect();
        if files.is_empty() {
            files.push(std::env::home_dir().unwrap_or_default().join(".kube/config"));
        }
        Self::read_those_that_exist(&files)
    }

    fn read_those_that_exist(files: &[PathBuf]) -> Result<Self> {
        let names: Vec<_> = files.iter().map(|file| file.display().to_string()).collect();
        let mut config = Self { source: names.join(" or "), ..Self::default() };
        let mut is_found = false;
        for (file, name) in files.iter().zip(&names) {
            match std::fs::read(file) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                read => {
                    config.merge(file, &read.with_context(|| format!("cannot read {name}"))?)?
                }
            }
            is_found = true;
        }
        ensure!(
            is_found,
            "there is no kubeconfig at {}; give --kubeconfig, or set KUBECONFIG",
            config.source
        );
        Ok(config)
    }

    fn merge(&mut self, file: &Path, bytes: &[u8]) -> Result<()> {
        let text = str::from_utf8(bytes)
            .ok()
            .with_context(|| format!("{} is not UTF-8 text; save it as UTF-8", file.display()))?;
        let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
        let documents =
            serde_saphyr::from_multiple_with_options(text.trim_start_matches('\u{feff}'), options);
        let documents: Vec<Document> = documents.map_err(|cause| {
            let line = cause.location().map(|at| format!(":{}", at.line())).unwrap_or_default();
            let file = file.display();
            anyhow!("{file}{line} is not a kubeconfig; check it with `kubectl config view`")
        })?;
        let file = absolute(file)?;
        for document in documents {
            if self.current_context.is_none() {
                self.current_context = document.current_context.filter(|name| !name.is_empty());
            }
            for Entry { name, context, .. } in document.contexts.into_iter().flatten() {
                self.contexts
                    .entry(name.unwrap_or_default())
                    .or_insert(context.unwrap_or_default());
            }
            for Entry { name, cluster, .. } in document.clusters.into_iter().flatten() {
                let cluster = cluster.unwrap_or_default().defined_in(&file);
                self.clusters.entry(name.unwrap_or_default()).or_insert(cluster);
            }
            for Entry { name, user, .. } in document.users.into_iter().flatten() {
                let user = User { name: name.unwrap_or_default(), ..user.unwrap_or_default() };
                self.users.entry(user.name.clone()).or_insert(user.defined_in(&file));
            }
        }
        Ok(())
    }

    /// Without a `context`, it selects the current one.
    pub fn select(&self, context: Option<&str>) -> Result<Selection> {
        const CHOOSE: &str = "choose one with --context, or as `context` in a Cluster";
        let source = &self.source;
        let Some(name) = context.filter(|it| !it.is_empty()).or(self.current_context.as_deref())
        else {
            bail!("{source} has no current context; {CHOOSE}");
        };
        let Some(Context { cluster, user }) = self.contexts.get(name) else {
            let hint = text::hint(name, self.contexts.keys().map(String::as_str));
            bail!("{source} has no context {name}; {CHOOSE}{hint}");
        };
        let cluster_name = cluster.as_deref().unwrap_or_default();
        let Some(cluster) = self.clusters.get(cluster_name) else {
            bail!(
                "context {name} names the cluster {cluster_name:?}, which is not in {source}; \
                 see `kubectl config get-clusters`"
            );
        };
        let user = user.as_ref().and_then(|user| self.users.get(user));
        Ok(Selection {
            context: name.to_owned(),
            cluster: cluster.clone(),
            user: user.cloned().unwrap_or_default(),
        })
    }
}

impl Cluster {
    fn defined_in(mut self, file: &Path) -> Self {
        unset_if_empty([
            &mut self.server,
            &mut self.tls_server_name,
            &mut self.certificate_authority_data,
            &mut self.proxy_url,
        ]);
        resolve(&mut self.certificate_authority, file);
        self
    }
}

impl User {
    fn defined_in(mut self, file: &Path) -> Self {
        unset_if_empty([
            &mut self.client_certificate_data,
            &mut self.client_key_data,
            &mut self.token,
            &mut self.username,
            &mut self.as_user,
            &mut self.as_uid,
        ]);
        for path in [&mut self.client_certificate, &mut self.client_key, &mut self.token_file] {
            resolve(path, file);
        }
        // A command with no slash is looked up on the PATH.
        if let Some(exec) = &mut self.exec
            && exec.command.as_ref().is_some_and(|command| command.contains('/'))
        {
            resolve(&mut exec.command, file);
        }
        Self { file: file.to_owned(), ..self }
    }
}

fn unset_if_empty<const N: usize>(fields: [&mut Option<String>; N]) {
    for field in fields {
        field.take_if(|text| text.is_empty());
    }
}

/// A relative path starts at the directory of the file that has it.
fn resolve(path: &mut Option<String>, file: &Path) {
    path.take_if(|path| path.is_empty());
    if let (Some(path), Some(directory)) = (path, file.parent()) {
        *path = directory.join(&*path).display().to_string();
    }
}

/// Reads the setting `name`, which is given either in base64 as `NAME-data`, or as a file.
pub(super) fn data_or_file(
    name: &str,
    data: Option<&String>,
    file: Option<&String>,
) -> Result<Option<Vec<u8>>> {
    if let Some(data) = data {
        let decoded = BASE64_STANDARD.decode(data.split_whitespace().collect::<String>()).ok();
        return decoded.map(Some).with_context(|| format!("`{name}-data` is not base64"));
    }
    let read = |file| std::fs::read(file).with_context(|| format!("cannot read `{name}`, {file}"));
    file.map(read).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged(texts: &[&[u8]]) -> Result<Kubeconfig> {
        let directory = tempfile::tempdir()?;
        let mut files = vec![directory.path().join("missing")];
        for (number, text) in texts.iter().enumerate() {
            let file = directory.path().join(number.to_string());
            std::fs::write(&file, text)?;
            files.push(file);
        }
        Kubeconfig::read_those_that_exist(&files)
    }

    #[test]
    fn the_first_file_to_give_a_value_wins_and_an_empty_one_gives_none() -> Result<()> {
        let last = "\u{feff}current-context: a\nusers: [{name: u, user: {token: last}}]
contexts: [{name: a, context: {cluster: c, user: u}}, {name: unfinished, context: null}]
clusters: [{name: c, cluster: {server: 'https://c', certificate-authority: ''}}]";
        let first = b"current-context: ''\nclusters: null\nusers: [{name: u, user: {token: 1}}]";
        let Selection { context, cluster, user } =
            merged(&[b"", first, last.as_bytes()])?.select(None)?;
        assert_eq!((&*context, user.token.as_deref()), ("a", Some("1")));
        assert_eq!(cluster.certificate_authority, None);
        Ok(())
    }

    #[test]
    fn an_error_names_the_cause_and_quotes_no_secret() {
        let cases: [(&[&[u8]], &str); 6] = [
            (&[], "there is no kubeconfig at"),
            (&[b"kind: Config\nusers: [{user: hunter2}]"], "0:2 is not a kubeconfig"),
            (&[b"\xff\xfek\0"], "save it as UTF-8"),
            (&[b"kind: Config"], "has no current context"),
            (&[b"current-context: prd\ncontexts: [{name: prod}]"], "did you mean prod?"),
            (&[b"current-context: a\ncontexts: [{name: a}]"], "names the cluster"),
        ];
        for (texts, cause) in cases {
            let said = format!("{:#}", merged(texts).and_then(|it| it.select(None)).err().unwrap());
            assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
        }
    }
}
