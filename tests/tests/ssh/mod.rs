//! SSH into lab hosts, for the tests that can take a real `rke` or `docker-machine`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use noderoll_tests::{Host, Lab, Run, require};

/// What a lab host lacks of OpenSSH's server and of sudo.
const PACKAGES: [&str; 3] = ["openssh-server", "libwrap0", "sudo"];

/// Unpacks those where there are any, and starts the server now and at every boot.
const SERVE: &str = r"
    [ -d /opt/noderoll/sshd ] || exit 0
    for package in /opt/noderoll/sshd/*.deb; do
      dpkg-deb --fsys-tarfile $package | tar -x --keep-directory-symlink -C /
    done
    useradd --system sshd
    install -m 600 /opt/noderoll/sshd/host-key /etc/ssh/ssh_host_ed25519_key
    touch /etc/ssh/sshd_config
    systemctl -q enable --now ssh.service";

/// Makes the key `lab-key` in the lab's directory. If `variable` names a real program, gives that,
/// and fetches the real SSH server for it. The stand-ins look for the key on the host themselves.
pub fn prepare(lab: &Lab, variable: &str) -> Result<Option<PathBuf>> {
    require(&["ssh:openssh-client"])?;
    lab.sh("[ -e lab-key ] || ssh-keygen -qt ed25519 -N '' -f lab-key")?;
    let Some(program) = std::env::var_os(variable) else { return Ok(None) };
    let directory = lab.dir().join("programs/sshd");
    fs::create_dir(&directory)?;
    Command::new("apt-get").arg("download").args(PACKAGES).current_dir(directory).succeed()?;
    lab.sh("ssh-keygen -qt ed25519 -N '' -f programs/sshd/host-key")?;
    Ok(Some(program.into()))
}

/// Lets that key in as `ops`, who may use Docker and sudo.
pub fn admit(lab: &Lab, host: &Host) -> Result<()> {
    host.sh("useradd --create-home --password '*' --groups docker ops")?;
    host.write("/home/ops/.ssh/authorized_keys", fs::read(lab.dir().join("lab-key.pub"))?)?;
    host.write("/etc/sudoers.d/ops", "ops ALL=(ALL) NOPASSWD:SETENV: ALL\n")?;
    host.sh(SERVE).map(drop)
}
