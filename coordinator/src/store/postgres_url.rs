//! A PostgreSQL URL with libpq's parameters, and what they ask of TLS.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::trust::{self, Check, Trust};

pub(super) const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
const DEFAULT_PORT: u16 = 5432;

/// Where the database is, and how to log in.
#[derive(Clone)]
pub struct Url {
    pub(super) config: Config,
    /// This is `None` for a connection without TLS.
    pub(super) tls: Option<MakeRustlsConnect>,
}

/// The parameters that tokio-postgres does not know, decoded.
type Parameters<'a> = BTreeMap<&'a str, String>;

impl Url {
    /// No error quotes the URL, since it may hold a password.
    pub fn parse(text: &str) -> Result<Self> {
        let (base, query) = text.trim().split_once('?').unwrap_or((text.trim(), ""));
        ensure!(
            base.starts_with("postgres://") || base.starts_with("postgresql://"),
            "write it as postgres://USER:PASSWORD@HOST/DATABASE"
        );
        let (ours, theirs) = sort(query)?;
        let mut config: Config = format!("{base}?{}", theirs.join("&")).parse()?;
        let tls = tls(&ours, &config)?;
        config.ssl_mode(if tls.is_some() { SslMode::Require } else { SslMode::Disable });
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(CONNECT_DEADLINE);
        }
        if config.get_application_name().is_none() {
            config.application_name(
                ours.get("fallback_application_name").map_or("noderoll", |it| it),
            );
        }
        if let (None, Some(file)) = (config.get_password(), ours.get("passfile")) {
            let text = String::from_utf8_lossy(&read("passfile", file)?).into_owned();
            let password = password_in(&text, &config).with_context(|| {
                format!("{file} has no line for this host, port, database and user; add one")
            })?;
            config.password(password);
        }
        Ok(Self { config, tls })
    }
}

/// Splits the query into what is read here, and what is passed on to tokio-postgres.
fn sort(query: &str) -> Result<(Parameters<'_>, Vec<String>)> {
    let (mut ours, mut theirs) = (Parameters::new(), Vec::new());
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once('=').context("a parameter has no `=`")?;
        match (key, value) {
            (_, "") => {}
            ("sslmode" | "sslrootcert" | "sslcert" | "sslkey", _)
            | ("passfile" | "fallback_application_name", _) => {
                ours.insert(key, percent_decode_str(value).decode_utf8()?.into_owned());
            }
            ("keepalives_count", _) => theirs.push(format!("keepalives_retries={value}")),
            // These ask for what is done anyway, or for nothing that could matter.
            ("target_session_attrs" | "client_encoding" | "sslcompression", _)
            | ("gssencmode", "disable" | "prefer")
            | ("sslsni", "1")
            | ("ssl_min_protocol_version", "TLSv1" | "TLSv1.1" | "TLSv1.2") => {}
            ("sslpassword", _) => {
                bail!("`sslpassword` is not supported; `openssl pkey` writes the key without one")
            }
            _ => theirs.push(pair.to_owned()),
        }
    }
    Ok((ours, theirs))
}

fn tls(given: &Parameters<'_>, config: &Config) -> Result<Option<MakeRustlsConnect>> {
    let is_local = |host: &Host| match host {
        Host::Tcp(name) => {
            name == "localhost" || name.parse().is_ok_and(|it: IpAddr| it.is_loopback())
        }
        Host::Unix(_) => true,
    };
    let needs_none = !given.keys().any(|key| key.starts_with("ssl"))
        && config.get_hostaddrs().is_empty()
        && config.get_hosts().iter().all(is_local);
    let authority = given.get("sslrootcert").filter(|file| *file != "system");
    let check = match given.get("sslmode").map(String::as_str) {
        None if needs_none => return Ok(None),
        Some("disable") => return Ok(None),
        // Anyone can get a certificate from the system's authorities, so there only the name counts.
        Some("verify-ca") if authority.is_some() => Check::Authority,
        None | Some("require" | "verify-ca" | "verify-full") => Check::NameOrCommonName,
        Some(_) => bail!(
            "`sslmode` is `verify-full`, `verify-ca` or `disable`, since the database holds the CA's key"
        ),
    };
    let pem = authority.map(|file| read("sslrootcert", file)).transpose()?;
    let trust = Trust::new(pem.as_deref(), check).context("cannot use `sslrootcert`")?;
    let identity = match (given.get("sslcert"), given.get("sslkey")) {
        (Some(certificate), Some(key)) => {
            let identity = trust::identity(&read("sslcert", certificate)?, &read("sslkey", key)?);
            Some(identity.context("cannot use `sslcert` and `sslkey`")?)
        }
        (None, None) => None,
        _ => bail!("give both `sslcert` and `sslkey`"),
    };
    Ok(Some(MakeRustlsConnect::new(trust.config(identity)?)))
}

fn read(parameter: &str, file: &str) -> Result<Vec<u8>> {
    std::fs::read(file).with_context(|| format!("cannot read `{parameter}`, {file}"))
}

/// A line is `HOST:PORT:DATABASE:USER:PASSWORD`, and `*` matches anything. The first match wins.
fn password_in(text: &str, config: &Config) -> Option<String> {
    let host = match config.get_hosts().first() {
        Some(Host::Tcp(name)) => name.as_str(),
        _ => "localhost",
    };
    let port = config.get_ports().first().unwrap_or(&DEFAULT_PORT).to_string();
    let user = config.get_user().unwrap_or_default();
    let wanted = [host, &port, config.get_dbname().unwrap_or(user), user];
    let matches = |line: &Vec<String>| {
        line.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted)
    };
    text.lines().map(fields).filter(matches).find_map(|line| line.into_iter().nth(wanted.len()))
}

/// A backslash keeps the character after it from ending a field.
fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.extend(characters.next()),
            other => field.push(other),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libpqs_usual_parameters_are_taken() -> Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, "# mine\nother:*:*:*:no\ndb:5432:*:dana:a\\:b\n*:*:*:*:later\n")?;
        let Url { config, tls } = Url::parse(&format!(
            "postgres://dana@db/noderoll?passfile={}&connect_timeout=2&application_name=ours\
             &keepalives_count=3&gssencmode=disable&target_session_attrs=primary&sslcert=",
            file.path().display().to_string().replace('/', "%2F")
        ))?;
        assert!(tls.is_some());
        assert_eq!(config.get_password(), Some(&b"a:b"[..]));
        assert_eq!(config.get_connect_timeout(), Some(&Duration::from_secs(2)));
        assert_eq!(config.get_application_name(), Some("ours"));
        assert_eq!(config.get_keepalives_retries(), Some(3));
        Ok(())
    }

    #[test]
    fn a_parameter_that_would_not_be_heeded_is_refused_by_name() {
        for query in ["sslcrl=/a", "gssencmode=require", "sslpassword=hunter2", "sslcert=/a"] {
            let url = Url::parse(&format!("postgres://dana:hunter2@db/noderoll?{query}"));
            let said = format!("{:#}", url.err().unwrap());
            let name = query.split('=').next().unwrap();
            assert!(said.contains(name) && !said.contains("hunter2"), "{said}");
        }
    }
}
