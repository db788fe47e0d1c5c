//! The mount table, and the mounts in it that Kubernetes made.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{CleanupScope, Leftover, Removal};
use crate::host::command::Command;
use crate::host::files::{canonical, entries, file_name};
use crate::host::process;

/// A mount whose server has gone may never answer.
const UNMOUNT_DEADLINE: Duration = Duration::from_secs(15);

const FSTAB: &str = "/etc/fstab";
/// Software mounts disks below these as it needs them, and so do people for a moment.
const TRANSIENT: [&str; 6] = ["/media", "/run", "/snap", "/tmp", "/var/lib", "/var/snap"];

/// An installer may lay these out as it likes. A disk below one of the first holds data, and below the second does not.
const OS_TOPS: [&str; 6] = ["/", "/home", "/opt", "/root", "/var", "/var/lib"];
const OS_TREES: [&str; 14] = [
    "/.snapshots",
    "/boot",
    "/dev",
    "/efi",
    "/etc",
    "/proc",
    "/run",
    "/sys",
    "/tmp",
    "/usr",
    "/var/cache",
    "/var/crash",
    "/var/log",
    "/var/tmp",
];

/// Whatever is mounted below one of these is Kubernetes'.
const PARENTS: [&str; 6] = [
    "/run/k3s",
    "/run/calico",
    "/run/cilium",
    "/run/containerd/io.containerd.grpc.v1.cri",
    "/run/containerd/io.containerd.runtime.v2.task/k8s.io",
    "/run/containerd/io.containerd.sandbox.controller.v1.shim",
];

/// Returns the mount points that the host is set up to have after every boot.
pub fn declared() -> Result<Vec<PathBuf>> {
    let mut points = at_boot(&fs::read(FSTAB).unwrap_or_default());
    for wanted in entries("/etc/systemd/system")? {
        if file_name(&wanted).ends_with(".wants") || file_name(&wanted).ends_with(".requires") {
            let units = entries(wanted)?.into_iter().filter(|it| file_name(it).ends_with(".mount"));
            for text in units.filter_map(|unit| fs::read_to_string(unit).ok()) {
                let point = text.lines().find_map(|line| line.strip_prefix("Where="));
                points.extend(point.map(|point| point.trim().into()));
            }
        }
    }
    // snapd drops the mount of an old revision whenever it likes.
    points.retain(|point| !point.starts_with("/snap") && !point.starts_with("/var/lib/snapd"));
    Ok(points.iter().map(|point| canonical(point)).collect())
}

fn at_boot(fstab: &[u8]) -> Vec<PathBuf> {
    let is_on_demand = |line: &&[u8]| {
        let options = column(line, 3).pop().unwrap_or_default();
        options
            .to_string_lossy()
            .split(',')
            .any(|it| matches!(it, "noauto" | "x-systemd.automount"))
    };
    let lines = fstab.split(|byte| *byte == b'\n').filter(|line| !is_on_demand(line));
    lines.flat_map(|line| column(line, 1)).collect()
}

/// Returns what is mounted now and may hold data: all that is declared, and whole disks that were mounted by hand.
pub fn lasting() -> Result<Vec<PathBuf>> {
    let mounts = fs::read("/proc/self/mountinfo").context("cannot read the mount table")?;
    let in_fstab = column(&fs::read(FSTAB).unwrap_or_default(), 1);
    let mut points = declared()?;
    let table = column(&mounts, 4);
    points.retain(|point| table.contains(point));
    points.extend(disks(&mounts).into_iter().filter(|point| !in_fstab.contains(point)));
    Ok(points)
}

/// Returns the lasting mounts that are no part of the OS, and so are to outlast a reinstall.
pub fn of_data() -> Result<Vec<PathBuf>> {
    Ok(lasting()?.into_iter().filter(|point| !is_of_the_os(point)).collect())
}

fn is_of_the_os(point: &Path) -> bool {
    OS_TOPS.iter().any(|top| point == Path::new(top))
        || OS_TREES.iter().any(|tree| point.starts_with(tree))
}

fn disks(mountinfo: &[u8]) -> Vec<PathBuf> {
    let disk = |line: &str| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let [_, _, _, "/", point, options, ..] = mount.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let point = unescape(point.as_bytes());
        let is_transient = TRANSIENT.iter().any(|top| point.starts_with(top))
            || point.iter().any(|part| part == "docker" || part == "kubelet")
            || ["/boot", "/efi"].iter().any(|top| point.starts_with(top));
        let is_disk = filesystem.split(' ').nth(1)?.starts_with("/dev/");
        (is_disk && options.starts_with("rw") && !is_transient).then_some(point)
    };
    String::from_utf8_lossy(mountinfo).lines().filter_map(disk).collect()
}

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
    let theirs = [column(&fs::read(FSTAB).unwrap_or_default(), 1), scope.keep.clone()].concat();
    let podmans = podmans_namespaces()?;
    let is_netns = |path: &Path| {
        path.parent() == Some(Path::new("/run/netns")) && file_name(path).starts_with("cni-")
    };
    let is_ours = |path: &PathBuf| {
        is_netns(path) && !fs::metadata(path).is_ok_and(|it| podmans.contains(&it.ino()))
            || parents.iter().any(|parent| path.starts_with(parent) && path != parent)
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

/// Before version 4, podman named its network namespaces as containerd does. This returns their inode numbers.
fn podmans_namespaces() -> Result<Vec<u64>> {
    let containers = process::all()?.into_iter().filter(|it| it.cgroups().contains("/libpod"));
    let namespaces =
        containers.filter_map(|it| fs::metadata(format!("/proc/{}/ns/net", it.id)).ok());
    Ok(namespaces.map(|namespace| namespace.ino()).collect())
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
    fn only_declared_mounts_and_whole_disks_are_meant_to_come_back() {
        let fstab = b"# a comment\nLABEL=a /data ext4 nofail 0 2\n/dev/sr0 /cd auto ro,noauto\nnas:/ /nas nfs x-systemd.automount\n";
        assert_eq!(at_boot(fstab), [Path::new("/data")]);
        let mountinfo = b"1 0 8:1 / /mnt/disk\\0401 rw,relatime shared:1 - ext4 /dev/sdb1 rw
2 0 8:1 /part /srv/bound rw - ext4 /dev/sdb1 rw
3 0 7:0 / /mnt/image ro - iso9660 /dev/loop0 ro
4 0 8:2 / /data/kubelet/plugins/a/globalmount rw - xfs /dev/sdc rw
5 0 0:9 / /mnt/scratch rw - tmpfs none rw";
        assert_eq!(disks(mountinfo), [Path::new("/mnt/disk 1")]);
    }

    #[test]
    fn a_fresh_os_owes_the_data_disks_and_not_the_old_partitions() {
        let owed = |points: &str| points.split(' ').filter(|it| !is_of_the_os(it.as_ref())).count();
        assert_eq!(owed("/ /var /boot/efi /var/log/audit /home"), 0);
        assert_eq!(owed("/data /var/lib/longhorn /opt/local-path-provisioner"), 3);
    }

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
