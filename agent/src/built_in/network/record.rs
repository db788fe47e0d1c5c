//! A change, with both its sides. It is stored before anything is touched, so it can be finished or reversed later.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::manager::{Manager, Properties};
use super::request::Request;
use super::text::take_back;
use crate::host::files::{self, canonical, read_text};
use crate::host::state;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    #[serde(rename = "request")]
    pub request: Request,
    #[serde(rename = "link")]
    pub link: Option<ManagedLink>,
    #[serde(rename = "before")]
    pub before: Side,
    #[serde(rename = "after")]
    pub after: Side,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ManagedLink {
    #[serde(rename = "name")]
    pub name: String,
    #[serde(rename = "manager")]
    pub manager: Manager,
    /// The link's other static addresses in the same network.
    #[serde(rename = "secondaries")]
    pub secondaries: Vec<String>,
    /// The destinations of its static routes, which must be there afterwards too.
    #[serde(rename = "routes")]
    pub routes: Vec<String>,
    /// The manager may write these files itself, when it takes up its settings.
    #[serde(rename = "generated")]
    pub generated: Vec<PathBuf>,
}

/// The host before or after a change. It has only what the change touches.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Side {
    #[serde(rename = "hostname")]
    pub hostname: Option<String>,
    /// `None` is a file that does not exist.
    #[serde(rename = "files")]
    pub files: BTreeMap<PathBuf, Option<File>>,
    #[serde(rename = "properties")]
    pub properties: Properties,
    /// With its prefix length. It is `None` under DHCP.
    #[serde(rename = "address")]
    pub address: Option<(IpAddr, u8)>,
    #[serde(rename = "gateway")]
    pub gateway: Option<IpAddr>,
    /// A gateway that was silent before the change, and stays, is not held against it.
    #[serde(rename = "gatewayAnswers")]
    pub gateway_answers: bool,
    /// A nameserver beyond the gateway, which shows by answering that the gateway forwards.
    #[serde(rename = "witness")]
    pub witness: Option<IpAddr>,
    /// It may have come with a lease, and must not go with it.
    #[serde(rename = "mtu")]
    pub mtu: Option<u32>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct File {
    #[serde(rename = "text")]
    pub text: String,
    #[serde(rename = "mode")]
    mode: u32,
    #[serde(rename = "owner")]
    owner: (u32, u32),
}

/// A rollout has a record of its last change, and one of the rollback of that.
#[derive(Clone, Copy)]
pub enum Slot {
    Change,
    Rollback,
}

impl Slot {
    fn file(self, request: &Request) -> String {
        match self {
            Self::Change => format!("network/{}.change.json", request.rollout),
            Self::Rollback => format!("network/{}.rollback.json", request.rollout),
        }
    }

    pub fn read(self, request: &Request) -> Result<Option<Record>> {
        state::read(self.file(request))
    }

    /// Returns the record only if the request's own run made it.
    pub fn read_own(self, request: &Request) -> Result<Option<Record>> {
        Ok(self.read(request)?.filter(|record| record.request.run == request.run))
    }

    pub fn write(self, record: &Record) -> Result<()> {
        state::write(self.file(&record.request), record)
    }

    pub fn remove(self, request: &Request) -> Result<()> {
        state::remove(self.file(request))
    }
}

impl Record {
    pub fn is_empty(&self) -> bool {
        self.before == self.after
    }

    pub fn changed_files(&self) -> impl Iterator<Item = &Path> {
        let files = self.after.files.iter();
        files
            .filter(|(path, file)| self.before.files.get(*path) != Some(file))
            .map(|(path, _)| path.as_path())
    }

    /// Notes the new text of a file, unless it has that already.
    pub fn edit(&mut self, path: &Path, text: String) -> Result<()> {
        let before = File::read(path)?;
        if before.as_ref().is_none_or(|file| file.text != text) {
            let is_private = path.starts_with("/etc/netplan");
            let fresh = File {
                text: String::new(),
                mode: if is_private { 0o600 } else { 0o644 },
                owner: (0, 0),
            };
            self.after
                .files
                .insert(path.into(), Some(File { text, ..before.clone().unwrap_or(fresh) }));
            self.before.files.insert(path.into(), before);
        }
        Ok(())
    }

    /// Keeps a copy of a file that the link's manager is about to write.
    pub fn keep(&mut self, path: &Path) -> Result<()> {
        let file = File::read(path)?;
        self.after.files.entry(path.into()).or_insert(file.clone());
        self.before.files.insert(path.into(), file);
        Ok(())
    }

    /// Notes what the manager has made of its settings, so that a rollback can tell that from a later edit.
    pub async fn observe(&mut self) -> Result<()> {
        let Some(link) = &self.link else { return Ok(()) };
        self.after.properties = link.manager.current(&self.after.properties).await?;
        for (path, file) in
            self.after.files.iter_mut().filter(|(path, _)| link.generated.contains(path))
        {
            *file = File::read(path)?;
        }
        Ok(())
    }

    pub fn reversed(self) -> Self {
        Self { before: self.after, after: self.before, ..self }
    }

    /// Returns the change that takes this one back, and keeps what others have written to its files since.
    pub async fn rollback(self, request: Request) -> Result<Self> {
        let advice = "has been changed since, in the same place; change it back, or write a rollout that sets the old values";
        let mut back = Self { request, ..self.clone().reversed() };
        for (path, before) in &self.before.files {
            let (after, now) = (self.after.files.get(path).cloned().flatten(), File::read(path)?);
            let text =
                |file: &Option<File>| file.as_ref().map_or(String::new(), |it| it.text.clone());
            let is_generated = self.link.as_ref().is_some_and(|link| link.generated.contains(path));
            let restored = match take_back(&text(before), &text(&after), &text(&now)) {
                Some(text) if text.is_empty() && before.is_none() => None,
                Some(text) => now.clone().or(before.clone()).map(|file| File { text, ..file }),
                None if is_generated => now.clone(),
                None => bail!("{} {advice}", path.display()),
            };
            back.before.files.insert(path.clone(), now);
            back.after.files.insert(path.clone(), restored);
        }
        if let Some(link) = &self.link {
            for (name, now) in link.manager.current(&self.after.properties).await? {
                let is_known = [&self.before, &self.after]
                    .iter()
                    .any(|it| it.properties.get(&name) == Some(&now));
                ensure!(is_known, "{name} in the profile of {} {advice}", link.name);
            }
        }
        Ok(back)
    }
}

impl File {
    fn read(path: &Path) -> Result<Option<Self>> {
        let Some(text) = read_text(path)? else { return Ok(None) };
        let found = fs::metadata(path)?;
        Ok(Some(Self { text, mode: found.mode() & 0o7777, owner: (found.uid(), found.gid()) }))
    }

    /// Returns whether it wrote the file. One that is right already is left alone, so an unwritable one stops no revert.
    pub fn put(file: Option<&Self>, path: &Path) -> Result<bool> {
        if Self::read(path)?.as_ref() == file {
            return Ok(false);
        }
        let Some(Self { text, mode, owner: (user, group) }) = file else {
            return files::remove_file(path).map(|()| false);
        };
        files::write(path, *mode, text)?;
        let owned = chown(canonical(path), Some(*user), Some(*group));
        owned.with_context(|| format!("cannot give {} back to its owner", path.display()))?;
        Ok(true)
    }
}
