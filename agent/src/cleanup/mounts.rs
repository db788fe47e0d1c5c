//! The mount table, and the mounts in it that Kubernetes made.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{CleanupScope, Leftover, Removal};
use crate::host::command::Command;
use crate::host::files::{canonical, file_name};

/// A mount whose server has gone may never answer.
const UNMOUNT_DEADLINE: Duration = Duration::from_secs(15);

/// Whatever is mounted below one of these is Kubernetes'.
const PARENTS: [&str; 6] = [
    "/run/k3s",
    "/run/calico",
    "/run/cilium",
    "/run/containerd/io.containerd.grpc.v1.cri",
    "/run/containerd/io.containerd.runtime.v2.task/k8s.io",
    "/run/containerd/io.containerd.sandbox.controller.v1.shim",
];

/// Returns every mount point, in the order of mounting. One that is stacked appears twice.
pub fn table() -> Result<Vec<PathBuf>> {
    Ok(column(&fs::read("/proc/self/mountinfo").context("cannot read the mount table")?, 4))
}

fn column(table: &[u8], index: usize) -> Vec<PathBuf> {
    let lines = table
        .split(|byte| *byte == b'\n')
        .filter(|line| !line.trim_ascii_start().starts_with(b"#"));
    let fields = lines.filter_map(|line| {
        line.split(|byte| matches!(byte, b' ' | b'\t')).filter(|field| !field.is_empty()).nth(index)
    });
    fields.map(unescape).collect()
}

/// Decodes octal escapes, such as `\040` for a space.
fn unescape(mut field: &[u8]) -> PathBuf {
    let octal = |digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok();
    let mut path = Vec::new();
    while let [first, rest @ ..] = field {
        if *first == b'\\'
            && let Some(byte) = rest.get(..3).and_then(octal)
        {
            path.push(byte);
            field = &rest[3..];
        } else {
            path.push(*first);
            field = rest;
        }
    }
    OsString::from_vec(path).into()
}

pub(super) fn scan(scope: &CleanupScope) -> Result<Vec<Leftover>> {
    let parents: Vec<_> =
        PARENTS.iter().map(PathBuf::from).chain([canonical(&scope.kubelet_dir)]).collect();
    // The administrator's own mounts stay, and deletion then stops at them.
    let theirs =
        [column(&fs::read("/etc/fstab").unwrap_or_default(), 1), scope.keep.clone()].concat();
    let is_netns = |path: &Path| {
        path.parent() == Some(Path::new("/run/netns")) && file_name(path).starts_with("cni-")
    };
    let is_ours = |path: &PathBuf| {
        is_netns(path) || parents.iter().any(|parent| path.starts_with(parent) && path != parent)
    };
    let mut ours: Vec<_> =
        table()?.into_iter().rev().filter(|path| is_ours(path) && !theirs.contains(path)).collect();
    ours.sort_by_key(|path| std::cmp::Reverse(path.components().count()));
    let leftover = |path: PathBuf| {
        let kind = if is_netns(&path) { "network namespace" } else { "mount" };
        Leftover::at(kind, path, Removal::Unmount)
    };
    Ok(ours.into_iter().map(leftover).collect())
}

/// Runs `umount`, so that a dead mount hangs a child and not the agent. The unmount is never lazy, since a mount that
/// is in use must stay in the table.
pub(super) async fn unmount(path: &Path) -> Result<()> {
    let command = Command::new("umount").args(["--no-canonicalize", "--internal-only"]).arg(path);
    let ended = command.deadline(UNMOUNT_DEADLINE).output().await;
    let ended = ended.with_context(|| format!("{} hangs", path.display()))?;
    ensure!(ended.status.success(), "{}", ended.stderr.trim());
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn any_path_survives_the_kernels_escaping() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let mut path = vec![b'/'];
            path.extend((0..random.usize(..10)).map(|_| b"a 04\\\t\n#\xff"[random.usize(..9)]));
            let escape = |byte: &u8| {
                if b" \t\n\\".contains(byte) {
                    format!("\\{byte:03o}").into_bytes()
                } else {
                    vec![*byte]
                }
            };
            let escaped: Vec<_> = path.iter().flat_map(escape).collect();
            let line = [&b"36 35 98:0 /root "[..], &escaped, b" rw - ext4 /dev/a rw\n"].concat();
            let read = column(&line, 4);
            assert_eq!(Vec::from_iter(read.iter().map(|it| it.as_os_str().as_bytes())), [&path]);
        }
    }
}
