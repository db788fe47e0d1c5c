//! A running lab: its namespaces, its network and its directory.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CloneFlags, setns};
use nix::unistd::geteuid;

use crate::cache::Cache;
use crate::host::{Kind, Software};
use crate::paths::{asset, built_program};
use crate::process::exit_code_within;
use crate::{Host, Outcome, PATIENCE, Process, Run, in_parallel};

/// Where hosts reach whatever [`Lab::command`] starts. The lab's network is 10.77.0.0/24, with no route out.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);

/// A handle on the lab, which is torn down when the last handle is dropped or this process ends in any way.
#[derive(Clone)]
pub struct Lab(Arc<Inner>);

struct Inner {
    cache: Cache,
    dir: PathBuf,
    /// The lab's first process, whose namespaces are the lab.
    init: u32,
    _warden: Warden,
}

impl Lab {
    /// Starts an empty lab, once any other on this machine has ended. Tests use [`crate::Shared`] or [`crate::alone`].
    pub fn start() -> Result<Self> {
        ensure!(
            geteuid().is_root(),
            "the lab needs root, to make the namespaces, mounts and cgroups of its hosts; run this again as root"
        );
        ensure!(
            cfg!(target_arch = "x86_64"),
            "the lab's container images are made for x86-64 only"
        );
        let programs = [built_program("noderoll")?, built_program("noderoll-agent")?];
        let cache = Cache::fill()?;
        let dir = cache.dir.join("running");
        let (warden, init) = Warden::start(&dir)?;

        // A link keeps this build in use even if cargo replaces it meanwhile.
        fs::create_dir(dir.join("programs"))?;
        for program in programs {
            let inside = dir.join("programs").join(program.file_name().unwrap_or_default());
            fs::hard_link(&program, &inside).or_else(|_| fs::copy(&program, &inside).map(drop))?;
        }
        let layers = [&cache.os, &cache.kubernetes, &cache.images]
            .map(|layer| format!("{}\n", layer.display()));
        fs::write(dir.join("layers"), layers.concat())?;
        Ok(Self(Arc::new(Inner { cache, dir, init, _warden: warden })))
    }

    /// A scratch directory that goes with the lab. Commands start in it, and know it as `$LAB`.
    pub fn dir(&self) -> &Path {
        &self.0.dir
    }

    pub fn kubernetes_version(&self) -> &str {
        &self.0.cache.kubernetes_version
    }

    /// Shows another version's `kubeadm`, `kubelet` and image archives to every host, in /opt/noderoll/VERSION.
    pub fn offer_release(&self, version: &str) -> Result<()> {
        let (programs, images) = self.cache().other_release(version)?;
        let script = r#"mkdir "programs/$0"; cp -l "$1"/usr/bin/kube{adm,let} "$2"/opt/images/kube-*.tar "programs/$0""#;
        self.command("bash")
            .args(["-euc", script, version])
            .args([programs, images])
            .succeed()
            .map(drop)
    }

    /// Puts a program of one of `lab/layers/` on the lab's `PATH`.
    pub fn offer_tool(&self, layer: &str, name: &str) -> Result<()> {
        self.command("ln")
            .arg("-sf")
            .arg(self.cache().tool(layer, name)?)
            .arg("programs")
            .succeed()
            .map(drop)
    }

    /// Packs the programs under test, and shows the packages to every host, in /opt/noderoll/packages.
    pub fn offer_packages(&self) -> Result<()> {
        crate::require(&["rpmbuild:rpm", "strip:binutils"])?;
        let programs = self.dir().join("programs");
        self.command(crate::repository("packaging/build"))
            .arg(programs.join("packages"))
            .env("PROGRAMS", &programs)
            .succeed()
            .map(drop)
    }

    pub(crate) fn cache(&self) -> &Cache {
        &self.0.cache
    }

    /// Writes a file under [`Lab::dir`], and gives its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.dir().join(name);
        fs::create_dir_all(path.parent().unwrap_or(self.dir()))?;
        fs::write(&path, contents)
            .with_context(|| format!("could not write {}", path.display()))?;
        Ok(path)
    }

    /// A program of this machine, run at [`GATEWAY`]. Its `PATH` has `noderoll`, `kubectl`,
    /// `on-host NAME PROGRAM...`, `lab-vm` and whatever is put in `$LAB/programs`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let path = format!(
            "{}:{}:{}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            self.dir().join("programs").display(),
            asset("bin").display(),
            self.cache().kubernetes.join("usr/bin").display(),
        );
        let mut command = Command::new("nsenter");
        command
            .args(["--pid", "--mount", "--net", "--wd", "--target", &self.0.init.to_string(), "--"])
            .arg(program);
        // The caller's KUBECONFIG, NODEROLL_CONFIG and proxies belong to another world.
        command
            .env_clear()
            .env("PATH", path)
            .env("LAB", self.dir())
            .env("HOME", self.dir())
            .env("LANG", "C.UTF-8");
        command.envs(std::env::vars_os().filter(|(name, _)| name == "TERM" || name == "RUST_LOG"));
        command
    }

    /// Runs a shell script at [`GATEWAY`], whatever its exit status.
    pub fn run(&self, script: &str) -> Result<Outcome> {
        self.command("bash").args(["-euc", script]).outcome()
    }

    /// The output of a shell script that must succeed.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.run(script)?.success()
    }

    /// Starts a command of this lab in the background. A failing test prints the end of its log.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Result<Process> {
        Process::spawn(command, self.dir().join(format!("logs/{name}.log")))
    }

    /// Starts a thread of this process whose sockets are on the lab's network, at [`GATEWAY`].
    pub fn thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<JoinHandle<Result<T>>> {
        let network = File::open(format!("/proc/{}/ns/net", self.0.init))?;
        Ok(thread::spawn(move || {
            setns(network, CloneFlags::CLONE_NEWNET)?;
            work()
        }))
    }

    /// Boots a new host at 10.77.0.`octet`, with containerd running and the kubelet and Docker installed but disabled.
    pub fn boot(&self, name: &str, octet: u8) -> Result<Host> {
        Host::create(self, Kind::Container, Software::Usual, name, octet)
    }

    /// The same, with a kernel of its own and cgroup v2. It is several times slower, and is reached by SSH.
    pub fn boot_virtual_machine(&self, name: &str, octet: u8) -> Result<Host> {
        Host::create(self, Kind::VirtualMachine, Software::Usual, name, octet)
    }

    /// As [`Lab::boot`], with netplan, NetworkManager, ifupdown and cloud-init installed but disabled.
    pub fn boot_with_network_managers(&self, name: &str, octet: u8) -> Result<Host> {
        Host::create(self, Kind::Container, Software::NetworkManagers, name, octet)
    }

    pub fn boot_virtual_machine_with_network_managers(
        &self,
        name: &str,
        octet: u8,
    ) -> Result<Host> {
        Host::create(self, Kind::VirtualMachine, Software::NetworkManagers, name, octet)
    }

    /// Boots several hosts at once.
    pub fn boot_all(&self, hosts: &[(&str, u8)]) -> Result<Vec<Host>> {
        in_parallel(hosts, |&(name, octet)| self.boot(name, octet))
    }

    /// Logs, journals, rollouts, nodes, pods and events: enough to mend a failure without running it again.
    pub fn report(&self) -> String {
        let outcome = self.command("lab-report").outcome();
        outcome.map_or_else(
            |error| format!("could not describe the lab: {error:#}"),
            |outcome| outcome.stdout,
        )
    }
}

/// `lab/warden`, which tears the lab down when its input closes: also when this process is killed.
struct Warden(Child);

impl Warden {
    fn start(dir: &Path) -> Result<(Self, u32)> {
        let mut command = Command::new(asset("warden"));
        // In a process group of its own, it outlives a Ctrl-C for long enough to clean up.
        command.arg(dir).stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut warden = Self(command.spawn()?);
        for line in
            BufReader::new(warden.0.stdout.take().context("the warden has no output")?).lines()
        {
            let line = line?;
            match line.strip_prefix("ready ") {
                Some(init) => return Ok((warden, init.parse()?)),
                None => eprintln!("lab: {line}"),
            }
        }
        bail!("could not make the lab's namespaces and network; the cause is above")
    }
}

impl Drop for Warden {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        if !matches!(exit_code_within(&mut self.0, PATIENCE), Ok(Some(0))) {
            eprintln!(
                "lab: the teardown did not finish cleanly; the next lab removes what is left"
            );
        }
    }
}
