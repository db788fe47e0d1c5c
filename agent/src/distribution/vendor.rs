//! What a distribution's own tools destroy, and whether anything that must be kept is in their reach.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::cleanup::{self, Site, firewall, mounts, real};
use crate::system;

#[derive(Default)]
pub struct Hazard {
    /// It empties these, through mounts.
    pub directories: Vec<PathBuf>,
    /// It drops every firewall rule that holds one of these.
    pub words: &'static [&'static str],
}

impl Hazard {
    /// `own` is what the distribution may delete. Unless that is empty, nothing else may be in its directories.
    pub async fn require_out_of_reach(&self, site: &Site, own: &[PathBuf]) -> Result<()> {
        let (kubelet_dir, table) = (real(&site.kubelet_dir), mounts::table()?);
        for directory in self.directories.iter().map(|directory| real(directory)) {
            if let Some(volume) = site.keep.iter().find(|kept| real(kept).starts_with(&directory)) {
                bail!("the volume at {}", volume.display());
            }
            // The cleaner unmounts the pods' volumes first, or stops there.
            let is_a_pods = |mount: &Path| {
                mount.starts_with(&kubelet_dir) && mount != kubelet_dir || mount.starts_with("/run")
            };
            if let Some(mount) =
                table.iter().find(|mount| mount.starts_with(&directory) && !is_a_pods(mount))
            {
                bail!("the mount at {}", mount.display());
            }
            let may_go = |path: &PathBuf| {
                let is_named = |path: &Path| {
                    own.iter().chain(&site.doomed).any(|doomed| path.starts_with(real(doomed)))
                };
                let holds_nothing_else = path.is_dir()
                    && system::entries(path)
                        .is_ok_and(|inside| inside.iter().all(|path| is_named(path)));
                is_named(path)
                    || holds_nothing_else
                    || directory == kubelet_dir && cleanup::is_kubelet_state(path)
            };
            if let Some(path) = system::entries(&directory)?
                .into_iter()
                .find(|path| !own.is_empty() && !may_go(path))
            {
                bail!("{}", path.display());
            }
        }
        let rules = if self.words.is_empty() {
            Vec::new()
        } else {
            firewall::theirs_with(site, self.words).await?
        };
        rules.first().map_or(Ok(()), |rule| bail!("the firewall rule `{rule}`"))
    }
}
