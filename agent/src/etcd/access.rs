//! Where the host's etcd listens, and which client certificate it accepts.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use serde_json::Value;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::host::disk::Disk;
use crate::host::process::flag_in;
use crate::host::systemd;
use crate::host::systemd::unit::Unit;

const SERVICE: &str = "etcd.service";

#[derive(Debug, PartialEq)]
pub struct Access {
    pub url: String,
    pub authority: Option<PathBuf>,
    /// A certificate and its key.
    pub client: Option<(PathBuf, PathBuf)>,
}

impl Access {
    /// `flag` looks up etcd's own flags. etcd accepts its server certificate as a client certificate too.
    pub fn by_flags(flag: impl Fn(&str) -> Option<String>) -> Self {
        let urls =
            |name| flag(name).unwrap_or_default().split(',').map(str::to_owned).collect::<Vec<_>>();
        let has_host = |url: &String, hosts: &[&str]| {
            hosts.iter().any(|host| url.contains(&format!("//{host}:")))
        };
        let mut all = [urls("listen-client-urls"), urls("advertise-client-urls")].concat();
        all.retain(|url| url.starts_with("http") && !has_host(url, &["0.0.0.0", "[::]"]));
        let url =
            all.into_iter().min_by_key(|url| !has_host(url, &["127.0.0.1", "[::1]", "localhost"]));
        let path = |name| flag(name).map(PathBuf::from);
        Self {
            url: url.unwrap_or("http://localhost:2379".into()),
            authority: path("trusted-ca-file"),
            client: path("cert-file").zip(path("key-file")),
        }
    }

    pub(super) async fn connect(&self, deadline: Duration) -> Result<Channel> {
        let read = |path: &PathBuf| {
            fs::read(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let mut endpoint = Endpoint::from_shared(self.url.clone())?.connect_timeout(deadline);
        if self.url.starts_with("https") {
            let ca =
                self.authority.as_ref().context("etcd names no CA; give it `trusted-ca-file`")?;
            let ca = Certificate::from_pem(read(ca)?);
            let mut tls = ClientTlsConfig::new().timeout(deadline).ca_certificate(ca);
            if let Some((certificate, key)) = &self.client {
                tls = tls.identity(Identity::from_pem(read(certificate)?, read(key)?));
            }
            endpoint = endpoint.tls_config(tls)?;
        }
        let connected = endpoint.connect().await.map_err(anyhow::Error::from);
        connected.map_err(|cause| {
            let cause = cause.root_cause();
            let kind = cause.downcast_ref().map_or(io::ErrorKind::Other, io::Error::kind);
            io::Error::new(kind, format!("cannot reach etcd at {}: {cause}", self.url)).into()
        })
    }
}

/// Only a refused connection shows that etcd is not running. A member that is merely slow may still vote.
pub fn is_stopped(failure: &anyhow::Error) -> bool {
    failure.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::ConnectionRefused)
}

/// Finds an etcd that runs as a systemd service of its own. One that is enabled counts even while it is down.
pub async fn host_service() -> Result<Option<Access>> {
    let unit = Unit::load(&Disk::host(), SERVICE.trim_end_matches(".service"))?;
    if unit.command.is_empty() || !unit.is_enabled() && !systemd::unit_is_busy(SERVICE).await? {
        return Ok(None);
    }
    of_unit(&Disk::host(), &unit).map(Some)
}

fn of_unit(disk: &Disk, unit: &Unit) -> Result<Access> {
    let words = unit.words();
    let variable =
        |name: &str| unit.environment.get(name).cloned().filter(|value| !value.is_empty());
    let given = |name: &str| {
        flag_in(&words, name)
            .or_else(|| variable(&format!("ETCD_{}", name.to_uppercase().replace('-', "_"))))
    };
    let access = match given("config-file") {
        None => Access::by_flags(given),
        Some(path) => {
            let file: Value =
                serde_saphyr::from_str(&disk.text(Path::new(&path))?.unwrap_or_default())
                    .with_context(|| format!("cannot read {path}"))?;
            Access::by_flags(|name| {
                let nested = file["client-transport-security"][name].as_str();
                file[name].as_str().or(nested).map(str::to_owned)
            })
        }
    };
    // Kubespray keeps a client's certificate beside the member's.
    let path = |name| variable(name).map(PathBuf::from);
    Ok(Access { client: path("ETCDCTL_CERT").zip(path("ETCDCTL_KEY")).or(access.client), ..access })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::disk::file;

    fn access(service: &str, settings: &str) -> Access {
        let unit = format!("[Service]\n{service}\n");
        let unit = file(Path::new("/etc/systemd/system/etcd.service"), 0o644, unit);
        let disk = Disk::of(&[unit, file(Path::new("/etc/etcd.conf"), 0o644, settings)]);
        of_unit(&disk, &Unit::load(&disk, "etcd").unwrap()).unwrap()
    }

    #[tokio::test]
    async fn only_a_refused_connection_shows_that_it_is_stopped() {
        // The port is bound, so that nothing else can take it, but nothing listens on it.
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        for (scheme, stopped) in [("http", true), ("https", false)] {
            let access = Access {
                url: format!("{scheme}://{}", socket.local_addr().unwrap()),
                authority: None,
                client: None,
            };
            let failure = access.connect(Duration::from_secs(5)).await.unwrap_err();
            assert_eq!(is_stopped(&failure), stopped);
        }
    }

    #[test]
    fn flags_variables_and_a_configuration_file_say_the_same() {
        let expected = Access {
            url: "https://10.0.0.1:2379".into(),
            authority: Some("/ca".into()),
            client: Some(("/crt".into(), "/key".into())),
        };
        let flags = "ExecStart=/usr/bin/etcd --listen-client-urls https://0.0.0.0:2379 --advertise-client-urls=https://10.0.0.1:2379 \
                     --trusted-ca-file=/ca --cert-file=/crt --key-file=/key";
        assert_eq!(access(flags, ""), expected);
        let variables = "ETCD_LISTEN_CLIENT_URLS=https://10.0.0.1:2379\nETCD_TRUSTED_CA_FILE=/ca\n\
                         ETCD_CERT_FILE=/own\nETCD_KEY_FILE=/own\nETCDCTL_CERT=/crt\nETCDCTL_KEY=/key\n";
        let service = "EnvironmentFile=-/etc/etcd.conf\nExecStart=/usr/bin/etcd";
        assert_eq!(access(service, variables), expected);
        let yaml = "listen-client-urls: https://10.0.0.1:2379\nclient-transport-security: {trusted-ca-file: /ca, cert-file: /crt, key-file: /key}";
        assert_eq!(access("ExecStart=/usr/bin/etcd --config-file /etc/etcd.conf", yaml), expected);
    }
}
