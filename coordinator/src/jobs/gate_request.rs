//! The request of an `http` or `prometheus` gate. Its URL and `caFile` come from an operator's file.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result, ensure};
use nix::fcntl::OFlag;
use noderoll_engine::spec::{is_local_address, names_local_address};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Certificate, Response, Url};

use crate::kubernetes::root_message;
use crate::web;

/// This is several times a system's whole bundle.
const LARGEST_CA_FILE: u64 = 2 << 20;
/// A page of metrics can be this large.
const LARGEST_BODY: usize = 32 << 20;

pub(super) async fn get(
    url: &str,
    query: &[(&str, &str)],
    ca_file: Option<&String>,
) -> Result<Response> {
    let roots = ca_file.map(|path| {
        // Every fault gets the same message, so it tells nothing of the coordinator's other files.
        read_certificates(path).with_context(|| {
            format!("{path} is not a file of PEM certificates that the coordinator can read")
        })
    });
    let mut client = web::client().tls_certs_merge(roots.transpose()?.unwrap_or_default());
    if !names_local_address(url)
        && let Some(name) = Url::parse(url)?.domain()
    {
        client = client.dns_resolver(RemoteOnly(name.to_owned()));
    }
    // The URL stays out of the error, since it may hold a password.
    let sent = client.build()?.get(url).query(query).send().await;
    sent.map_err(|cause| root_message(&cause.without_url()))
}

pub(super) async fn body(mut response: Response) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        body.extend(chunk);
        ensure!(body.len() <= LARGEST_BODY, "its answer is over {} MiB", LARGEST_BODY >> 20);
    }
    Ok(body)
}

/// Reads no pipe or device, which might never end.
fn read_certificates(path: &str) -> Option<Vec<Certificate>> {
    let mut options = std::fs::File::options();
    let file = options.read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path).ok()?;
    if !file.metadata().ok()?.is_file() {
        return None;
    }
    let mut pem = Vec::new();
    file.take(LARGEST_CA_FILE).read_to_end(&mut pem).ok()?;
    Certificate::from_pem_bundle(&pem).ok().filter(|found| !found.is_empty())
}

/// Keeps this name from leading to a local address. Any other name is a proxy's, and may.
struct RemoteOnly(String);

impl Resolve for RemoteOnly {
    fn resolve(&self, name: Name) -> Resolving {
        let is_guarded = name.as_str() == self.0;
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let kept: Vec<_> =
                found.filter(|it| !is_guarded || !is_local_address(it.ip())).collect();
            if kept.is_empty() {
                let message = "its name leads to a loopback or link-local address; \
                               an admin can give that address in the URL";
                return Err(message.into());
            }
            Ok(Box::new(kept.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::stat::Mode;

    use super::*;

    #[tokio::test]
    async fn the_name_in_a_url_never_leads_to_loopback_and_a_proxys_may() -> Result<()> {
        let site = web::redirecting_site().await?.replace("127.0.0.1", "localhost") + "/200/";
        let fetch = async |guarded: &str| {
            let client = web::client().no_proxy().dns_resolver(RemoteOnly(guarded.into()));
            let sent = client.build()?.get(site.clone() + "healthz").send().await;
            sent.map_err(|cause| root_message(&cause))
        };
        assert!(fetch("localhost").await.unwrap_err().to_string().contains("leads to a loopback"));
        assert_eq!(fetch("shop.example").await?.status(), 200);
        Ok(())
    }

    #[tokio::test]
    async fn a_ca_file_tells_nothing_of_other_files_and_cannot_hang() -> Result<()> {
        let site = web::redirecting_site().await? + "/200/healthz";
        let directory = tempfile::tempdir()?;
        let path = |name| directory.path().join(name).display().to_string();
        std::fs::write(path("private"), "-----BEGIN hunter2")?;
        nix::unistd::mkfifo(path("pipe").as_str(), Mode::S_IRWXU)?;
        for file in ["private", "pipe", "absent", "."].map(path) {
            let said = format!("{:#}", get(&site, &[], Some(&file)).await.unwrap_err());
            let expected = " is not a file of PEM certificates that the coordinator can read";
            assert_eq!(said, file + expected);
        }
        std::fs::write(path("ca"), rcgen::generate_simple_self_signed([])?.cert.pem())?;
        get(&site, &[], Some(&path("ca"))).await.map(drop)
    }
}
