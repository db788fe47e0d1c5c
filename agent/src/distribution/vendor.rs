//! What a distribution's own tools delete, and the check that they would delete nothing that must be kept.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::cleanup::{self, CleanupScope, firewall, mounts};
use crate::host::command::Command;
use crate::host::files::{canonical, entries};

/// A distribution's uninstall script, ready to run.
pub struct VendorScript {
    pub command: Command,
    pub deletions: VendorDeletions,
}

#[derive(Default)]
pub struct VendorDeletions {
    /// The tool empties these directories, and does not stop at mounts.
    pub directories: Vec<PathBuf>,
    /// The tool deletes every firewall rule that contains one of these words.
    pub words: &'static [&'static str],
}

impl VendorDeletions {
    /// Fails with the name of the first thing that would be lost, such as a file that the cleaner would keep. `own` lists
    /// the distribution's own files; unless it is empty, any other file in the directories counts as a loss too.
    pub async fn require_harmless(&self, scope: &CleanupScope, own: &[PathBuf]) -> Result<()> {
        let kubelet_dir = canonical(&scope.kubelet_dir);
        let table = mounts::table()?;
        let foreign = cleanup::foreign_files(scope)?;
        for directory in self.directories.iter().map(|directory| canonical(directory)) {
            let is_inside = |path: &&PathBuf| canonical(path).starts_with(&directory);
            if let Some(volume) = scope.keep.iter().find(is_inside) {
                bail!("the volume at {}", volume.display());
            }
            // The cleaner unmounts the pods' volumes first, or stops there.
            let is_pod_mount = |mount: &Path| {
                mount.starts_with(&kubelet_dir) && mount != kubelet_dir || mount.starts_with("/run")
            };
            if let Some(mount) =
                table.iter().find(|mount| mount.starts_with(&directory) && !is_pod_mount(mount))
            {
                bail!("the mount at {}", mount.display());
            }
            if let Some(path) = foreign.iter().find(|path| path.starts_with(&directory)) {
                bail!("{}", path.display());
            }
            let may_go = |path: &PathBuf| {
                let is_named = |path: &Path| {
                    own.iter().chain(&scope.to_delete).any(|it| path.starts_with(canonical(it)))
                };
                let holds_nothing_else = path.is_dir()
                    && entries(path).is_ok_and(|inside| inside.iter().all(|path| is_named(path)));
                is_named(path)
                    || holds_nothing_else
                    || directory == canonical(cleanup::CNI_STATE.as_ref())
                    || directory == kubelet_dir && cleanup::is_kubelet_state(path)
            };
            let contents = entries(&directory)?;
            if !own.is_empty()
                && let Some(path) = contents.iter().find(|path| !may_go(path))
            {
                bail!("{}", path.display());
            }
        }
        if !self.words.is_empty()
            && let Some(rule) = firewall::foreign_rules_with(scope, self.words).await?.first()
        {
            bail!("the firewall rule `{rule}`");
        }
        Ok(())
    }
}
