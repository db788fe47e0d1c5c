//! The kernels that are installed, against the one that runs.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;

use super::files::{entries, file_name};

const IMAGE_PREFIXES: [&str; 3] = ["vmlinuz-", "vmlinux-", "Image-"];

pub struct Kernel {
    release: String,
    /// Whether its image was written after the host started.
    is_fresh: bool,
}

pub fn installed(booted_at: i64) -> Result<Vec<Kernel>> {
    let in_boot = entries("/boot")?.into_iter().filter_map(|image| {
        let release = IMAGE_PREFIXES.iter().find_map(|it| file_name(&image).strip_prefix(it))?;
        Some((release.to_owned(), image))
    });
    let beside_modules = entries("/lib/modules")?
        .into_iter()
        .map(|directory| (file_name(&directory).to_owned(), directory.join("vmlinuz")));
    let kernels = in_boot.chain(beside_modules).filter_map(|(release, image)| {
        // A package gives its files the modification time of its build.
        let is_fresh = fs::metadata(image).ok()?.ctime() > booted_at;
        Some(Kernel { release, is_fresh })
    });
    Ok(kernels.filter(|kernel| !version(&kernel.release).is_empty()).collect())
}

/// A newer kernel that the last boot passed over does not count, or a host that is held at an older one would reboot
/// without end. One of the same release does, since Debian replaces an image in place.
pub fn awaits_boot(installed: &[Kernel], running: &str) -> bool {
    installed.iter().any(|kernel| kernel.is_fresh && version(&kernel.release) >= version(running))
}

/// Returns the numbers before the first word, such as `el9` or `amd64`.
fn version(release: &str) -> Vec<u64> {
    release.split(['.', '-', '+', '_']).map_while(|part| part.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kernel_that_is_no_older_and_came_since_the_boot_awaits_one() {
        for (running, release, is_fresh, expected) in [
            ("6.1.0-9-amd64", "6.1.0-18-amd64", true, true),
            ("6.1.0-9-amd64", "6.1.0-18-amd64", false, false),
            ("6.1.0-18-amd64", "6.1.0-18-amd64", true, true),
            ("6.1.0-18-amd64", "6.1.0-9-amd64", true, false),
            ("5.14.0-362.el9.x86_64", "5.14.0-362.8.1.el9_3.x86_64", true, true),
            ("5.14.0-362.8.1.el9_3.x86_64", "5.14.0-362.el9.x86_64", true, false),
            ("5.14.0-362.el9.x86_64", "0-rescue-9f86d081", true, false),
        ] {
            let installed = [Kernel { release: release.into(), is_fresh }];
            assert_eq!(awaits_boot(&installed, running), expected, "{running} {release}");
        }
    }
}
