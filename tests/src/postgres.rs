//! A PostgreSQL server of a test's own, from Debian's package.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use nix::unistd::geteuid;
use tempfile::TempDir;

use crate::Run;

pub struct Postgres {
    directory: TempDir,
    programs: PathBuf,
    port: u16,
}

fn programs() -> Option<PathBuf> {
    let versions = fs::read_dir("/usr/lib/postgresql").ok()?.flatten();
    versions
        .map(|version| version.path().join("bin"))
        .filter(|bin| bin.join("initdb").exists())
        .max()
}

impl Postgres {
    pub const PASSWORD: &str = "the-tests-password";

    /// On loopback it takes only TLS, with the password or, for `template1`, a certificate. Its socket takes anyone.
    pub fn start() -> Result<Self> {
        if programs().is_none() {
            crate::require(&["initdb:postgresql"])?;
        }
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let server = Self {
            directory: tempfile::tempdir()?,
            programs: programs().context("PostgreSQL is not installed")?,
            port,
        };
        let (home, own) = (
            server.directory.path(),
            rcgen::generate_simple_self_signed(["localhost".to_owned()])?,
        );
        let (key, mut user) = (rcgen::KeyPair::generate()?, rcgen::CertificateParams::default());
        user.distinguished_name.push(rcgen::DnType::CommonName, "noderoll");
        fs::write(home.join("user.crt"), user.self_signed(&key)?.pem())?;
        fs::write(home.join("user.key"), key.serialize_pem())?;
        fs::write(home.join("password"), Self::PASSWORD)?;
        fs::write(home.join("server.crt"), own.cert.pem())?;
        fs::write(home.join("server.key"), own.signing_key.serialize_pem())?;
        fs::set_permissions(home.join("server.key"), PermissionsExt::from_mode(0o600))?;
        fs::write(
            home.join("hba"),
            "local all all trust\nhostssl template1 all 127.0.0.1/32 cert\nhostssl all all 127.0.0.1/32 scram-sha-256\n",
        )?;
        if geteuid().is_root() {
            Command::new("chown").args(["-R", "nobody"]).arg(home).succeed()?;
        }
        server
            .command("initdb")
            .args([
                "--no-sync",
                "-E",
                "UTF8",
                "--locale=C",
                "-U",
                "noderoll",
                "--pwfile=password",
                "data",
            ])
            .succeed()?;
        server.resume().map(|()| server)
    }

    pub fn resume(&self) -> Result<()> {
        let (home, port) = (self.directory.path().display(), self.port);
        let options = format!(
            "-h 127.0.0.1 -p {port} -k {home} -l -c hba_file={home}/hba -c ssl_ca_file={home}/user.crt -c ssl_cert_file={home}/server.crt -c ssl_key_file={home}/server.key"
        );
        self.command("pg_ctl")
            .args(["start", "-D", "data", "-l", "log", "-o", &options])
            .succeed()
            .map(drop)
    }

    /// As if it had crashed.
    pub fn stop(&self) -> Result<()> {
        self.command("pg_ctl").args(["stop", "-D", "data", "-m", "immediate"]).succeed().map(drop)
    }

    pub fn url(&self) -> String {
        let (home, port) = (self.directory.path().display(), self.port);
        format!(
            "postgres://noderoll:{}@localhost:{port}/postgres?sslmode=verify-full&sslrootcert={home}/server.crt",
            Self::PASSWORD
        )
    }

    /// It has a client certificate in place of the password.
    pub fn certificate_url(&self) -> String {
        let (home, port) = (self.directory.path().display(), self.port);
        format!(
            "postgres://noderoll@localhost:{port}/template1?sslmode=verify-full&sslrootcert={home}/server.crt\
             &sslcert={home}/user.crt&sslkey={home}/user.key"
        )
    }

    /// For a coordinator on the lab's network, which has a loopback of its own.
    pub fn socket_url(&self) -> String {
        format!(
            "postgres:///postgres?user=noderoll&host={}&port={}",
            self.directory.path().display(),
            self.port
        )
    }

    /// It refuses to run as root.
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new("setpriv");
        command.args(
            ["--reuid=nobody", "--regid=nogroup", "--clear-groups"]
                .iter()
                .filter(|_| geteuid().is_root()),
        );
        command.arg(self.programs.join(program)).current_dir(self.directory.path());
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}
