//! Kubernetes and RKE2 have a repository of packages for each minor version.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use noderoll_proto::terminal::say;
use tempfile::NamedTempFile;

use crate::host::command::Command;
use crate::host::files::{self, entries};

const DIRECTORIES: [&str; 3] = ["/etc/apt/sources.list.d", "/etc/yum.repos.d", "/etc/zypp/repos.d"];

/// The files that [`switch_privately`] has covered, each with the copy that is mounted on it.
pub struct Covered(Vec<(PathBuf, NamedTempFile)>);

/// Points the host's sources for the minor version of `old` at those for `new`, unless it has those too.
pub fn switch(old: &str, new: &str) -> Result<()> {
    for (path, text) in edits(old, new)? {
        say(format!("pointing {} at the repository for {new}", path.display()));
        files::write(&path, fs::metadata(&path)?.mode() & 0o777, text)?;
    }
    Ok(())
}

/// Does the same for this process and its children alone, so nothing stays even if it is killed.
pub async fn switch_privately(old: &str, new: &str) -> Result<Covered> {
    let edits = edits(old, new)?;
    if !edits.is_empty() {
        unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
        Command::new("mount").args(["--make-rslave", "/"]).run().await?;
    }
    let mut covered = Vec::new();
    for (path, text) in edits {
        let copy = NamedTempFile::new()?;
        fs::write(&copy, text)?;
        Command::new("mount").arg("--bind").args([copy.path(), &path]).run().await?;
        covered.push((path, copy));
    }
    Ok(Covered(covered))
}

impl Covered {
    /// Returns whether there was anything to undo.
    pub async fn undo(self) -> Result<bool> {
        for (path, _) in &self.0 {
            Command::new("umount").arg(path).run().await?;
        }
        Ok(!self.0.is_empty())
    }
}

/// Lists the files that must change, each with its new text.
fn edits(old: &str, new: &str) -> Result<Vec<(PathBuf, String)>> {
    let mut sources = Vec::new();
    let listed = DIRECTORIES.iter().map(entries).collect::<Result<Vec<_>>>()?.into_iter().flatten();
    for path in listed.chain(["/etc/apt/sources.list".into()]) {
        if path.extension().is_some_and(|end| end == "list" || end == "sources" || end == "repo") {
            sources.extend(files::read_text(&path)?.map(|text| (path, text)));
        }
    }
    let has_new = sources.iter().any(|(_, text)| switched(text, new, old) != *text);
    sources.retain(|(_, text)| !has_new && switched(text, old, new) != *text);
    Ok(sources.into_iter().map(|(path, text)| (path, switched(&text, old, new))).collect())
}

fn switched(text: &str, old: &str, new: &str) -> String {
    let minor = |version: &str| version.split('.').nth(1).unwrap_or_default().to_owned();
    let edit = |line: &str| {
        let is_ours = ["stable:", "stable%3A", "k8s", "kubernetes", "rke2"]
            .iter()
            .any(|it| line.contains(it));
        if !is_ours || line.trim_start().starts_with('#') {
            return line.to_owned();
        }
        let replace = |line: String, start| {
            line.replace(&format!("{start}1.{}/", minor(old)), &format!("{start}1.{}/", minor(new)))
        };
        ["/v", "/"].into_iter().fold(line.to_owned(), replace)
    };
    text.split_inclusive('\n').map(edit).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_sources_of_kubernetes_and_rke2_get_the_new_minor_version() {
        let sources = |minor| {
            format!(
                "# deb https://pkgs.k8s.io/core:/stable:/v1.33/deb/ /\r\n\
                 deb [signed-by=/k.gpg] https://pkgs.k8s.io/core:/stable:/v1.{minor}/deb/ /\r\n\
                 baseurl=https://rpm.rancher.io/rke2/stable/1.{minor}/centos/9/x86_64\n\
                 deb https://other.example/v1.33/ stable main"
            )
        };
        assert_eq!(switched(&sources(33), "v1.33.4+rke2r1", "v1.34.3"), sources(34));
        assert_eq!(switched(&sources(33), "v1.3.0", "v1.4.0"), sources(33));
    }
}
