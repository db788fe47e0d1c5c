//! What the hosts' disks are made of: read-only layers, built once by the scripts in `lab/layers/`.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::Run;
use crate::paths::asset;

/// The newest C library that a program may be linked against and still run on Debian 12.
const BOOKWORM_GLIBC_MINOR: u32 = 36;

pub(crate) struct Cache {
    pub dir: PathBuf,
    pub kubernetes_version: String,
    pub os: PathBuf,
    pub kubernetes: PathBuf,
    pub images: PathBuf,
}

impl Cache {
    /// Installs and builds whatever is missing, saying so on the terminal.
    pub fn fill() -> Result<Self> {
        let dir = directory()?;
        let kubernetes_version = env::var("NODEROLL_LAB_KUBERNETES").unwrap_or("1.34.3".into());
        let builder = Builder::lock(&dir)?;
        builder.run(&mut Command::new(asset("prerequisites")))?;
        let os = builder.layer("os", &[debian_suite()?.as_ref()])?;
        let (kubernetes, images) = builder.release(&kubernetes_version, &os)?;
        Ok(Self { dir, kubernetes_version, os, kubernetes, images })
    }

    pub fn tool(&self, layer: &str, name: &str) -> Result<PathBuf> {
        Ok(Builder::lock(&self.dir)?.layer(layer, &[])?.join(name))
    }

    /// A layer of what a host may be given beyond its OS.
    pub fn addition(&self, layer: &str) -> Result<PathBuf> {
        Builder::lock(&self.dir)?.layer(layer, &[self.os.as_ref()])
    }

    pub fn virtual_machine_os(&self) -> Result<PathBuf> {
        require(&[
            "qemu-system-x86_64:qemu-system-x86",
            "debugfs:e2fsprogs",
            "depmod:kmod",
            "ssh:openssh-client",
        ])?;
        Builder::lock(&self.dir)?.layer("virtual-machine", &[self.os.as_ref()])
    }

    /// `os` with the other network managers.
    pub fn with_network_managers(&self, os: &Path) -> Result<PathBuf> {
        Builder::lock(&self.dir)?.layer("network-managers", &[os.as_ref()])
    }

    /// The layers of programs and of images for another version of Kubernetes.
    pub fn other_release(&self, version: &str) -> Result<(PathBuf, PathBuf)> {
        Builder::lock(&self.dir)?.release(version, &self.os)
    }
}

fn directory() -> Result<PathBuf> {
    Ok(std::path::absolute(
        env::var_os("NODEROLL_LAB_DIR").unwrap_or("/var/tmp/noderoll-lab".into()),
    )?)
}

/// Installs the Debian package of each `PROGRAM:PACKAGE` that this machine lacks.
pub fn require(programs: &[&str]) -> Result<()> {
    Builder::lock(&directory()?)?.run(Command::new(asset("prerequisites")).args(programs))
}

/// The oldest Debian that can run the programs as this machine links them.
fn debian_suite() -> Result<&'static str> {
    let version = Command::new("getconf").arg("GNU_LIBC_VERSION").succeed()?;
    let minor: u32 = version
        .split('.')
        .nth(1)
        .and_then(|minor| minor.parse().ok())
        .context("the lab needs glibc")?;
    Ok(if minor <= BOOKWORM_GLIBC_MINOR { "bookworm" } else { "trixie" })
}

struct Builder<'a> {
    dir: &'a Path,
    lock: File,
}

impl<'a> Builder<'a> {
    fn lock(dir: &'a Path) -> Result<Self> {
        fs::create_dir_all(dir).with_context(|| format!("could not create {}", dir.display()))?;
        let lock =
            File::options().read(true).append(true).create(true).open(dir.join("build.lock"))?;
        lock.lock()?;
        Ok(Self { dir, lock })
    }

    fn release(&self, version: &str, os: &Path) -> Result<(PathBuf, PathBuf)> {
        let kubernetes = self.layer("kubernetes", &[version.as_ref()])?;
        let images = self.layer("images", &[version.as_ref(), os.as_ref(), kubernetes.as_ref()])?;
        Ok((kubernetes, images))
    }

    /// A layer is named after its script and inputs, so a changed recipe builds a new one beside the old.
    fn layer(&self, name: &str, inputs: &[&OsStr]) -> Result<PathBuf> {
        let script = asset("layers").join(name);
        let mut hasher = DefaultHasher::new();
        (fs::read(&script)?, inputs).hash(&mut hasher);
        let layer = self.dir.join(format!("{name}-{:016x}", hasher.finish()));
        if !layer.exists() {
            let partial = layer.with_extension("partial");
            self.run(Command::new("rm").args(["-rf", "--one-file-system"]).arg(&partial))?;
            self.run(Command::new(script).arg(&partial).args(inputs))?;
            fs::rename(&partial, &layer)?;
        }
        Ok(layer)
    }

    fn run(&self, command: &mut Command) -> Result<()> {
        // The script shares the lock, so one that outlives this process still keeps other builders out.
        let status = command.stdin(self.lock.try_clone()?).status()?;
        ensure!(
            status.success(),
            "{} failed ({status}); its messages are above",
            command.get_program().display()
        );
        Ok(())
    }
}
