//! Where the distributions publish their files, and the download that both programs make from there.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::{ClientBuilder, redirect};
use ring::digest;
use tempfile::NamedTempFile;

use crate::v1::{Distribution, Release};

/// It is short, since a host with no internet has the coordinator to ask next.
const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const SILENCE_DEADLINE: Duration = Duration::from_secs(60);
const DOWNLOAD_DEADLINE: Duration = Duration::from_secs(60 * 60);

impl Release {
    /// The URLs of a file, and of the list that has its checksum.
    fn urls(&self, file: &str) -> Result<[String; 2]> {
        let Self { version, architecture, mirror, .. } = self;
        let is_plain = |name: &&str| {
            name.starts_with(|first: char| first.is_ascii_alphanumeric())
                && name.chars().all(|it| it.is_ascii_alphanumeric() || "+-._".contains(it))
        };
        let odd = [file, version, architecture].into_iter().find(|name| !is_plain(name));
        ensure!(odd.is_none(), "no release has {:?} in a name", odd.unwrap_or_default());
        let by_architecture = (String::new(), format!("sha256sum-{architecture}.txt"));
        let (official, (directory, checksums)) = match self.distribution() {
            Distribution::Kubeadm => (
                "https://dl.k8s.io/release",
                (format!("/bin/linux/{architecture}"), format!("{file}.sha256")),
            ),
            Distribution::K3s => {
                ("https://github.com/k3s-io/k3s/releases/download", by_architecture)
            }
            Distribution::Rke2 => {
                ("https://github.com/rancher/rke2/releases/download", by_architecture)
            }
            _ => bail!("noderoll knows the releases only of kubeadm, k3s and RKE2"),
        };
        let site = if mirror.is_empty() { official } else { mirror.trim_end_matches('/') };
        Ok([file, &checksums]
            .map(|name| format!("{site}/{}{directory}/{name}", version.replace('+', "%2B"))))
    }

    /// Nothing appears in `directory` unless its checksum is right. An error has no URL, which may hold a password.
    pub async fn download(
        &self,
        client: ClientBuilder,
        file: &str,
        directory: &Path,
    ) -> Result<()> {
        let [url, checksums] = self.urls(file)?;
        // The official sites redirect to their storage.
        let client =
            client.redirect(redirect::Policy::default()).https_only(url.starts_with("https:"));
        let client = client.connect_timeout(CONNECT_DEADLINE).read_timeout(SILENCE_DEADLINE);
        let client = client.timeout(DOWNLOAD_DEADLINE).build()?;
        let get = async |url: String| {
            let response = client.get(url).send().await.and_then(|it| it.error_for_status());
            response.map_err(reqwest::Error::without_url)
        };
        let list =
            async { get(checksums).await?.text().await.map_err(reqwest::Error::without_url) };
        let list = list
            .await
            .with_context(|| format!("cannot get the checksum of {file} {}", self.version))?;
        let expected = checksum_in(&list, file)
            .with_context(|| format!("release {} has no checksum for {file}", self.version))?;

        std::fs::create_dir_all(directory)?;
        let mut draft = NamedTempFile::new_in(directory)?;
        let mut digest = digest::Context::new(&digest::SHA256);
        let fetched = async {
            let mut response = get(url).await?;
            while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
                digest.update(&chunk);
                draft.write_all(&chunk)?;
            }
            anyhow::Ok(())
        };
        fetched.await.with_context(|| format!("cannot get {file} {}", self.version))?;
        ensure!(
            hex::encode(digest.finish()).eq_ignore_ascii_case(expected),
            "{file} {} does not have the checksum that is published with it",
            self.version
        );
        crate::files::persist(draft, &directory.join(file)).await
    }
}

/// A list has a checksum and a name on each line, or else one checksum alone.
fn checksum_in<'a>(list: &'a str, file: &str) -> Option<&'a str> {
    list.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let checksum = words.next().filter(|it| it.len() == 64)?;
        words
            .next()
            .is_none_or(|name| name.rsplit(['/', '*']).next() == Some(file))
            .then_some(checksum)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn release(distribution: Distribution, version: &str, mirror: &str) -> Release {
        let (version, mirror) = (version.into(), mirror.into());
        Release { distribution: distribution.into(), version, architecture: "arm64".into(), mirror }
    }

    #[test]
    fn a_file_is_where_its_distribution_publishes_it_and_a_name_cannot_lead_elsewhere() {
        let kubeadm = release(Distribution::Kubeadm, "v1.34.3", "");
        let program = "https://dl.k8s.io/release/v1.34.3/bin/linux/arm64/kubelet";
        assert_eq!(kubeadm.urls("kubelet").unwrap(), [program.into(), format!("{program}.sha256")]);
        let k3s = release(Distribution::K3s, "v1.34.3+k3s1", "http://mirror.example/k3s/");
        assert_eq!(
            k3s.urls("k3s-arm64").unwrap(),
            ["k3s-arm64", "sha256sum-arm64.txt"]
                .map(|it| format!("http://mirror.example/k3s/v1.34.3%2Bk3s1/{it}"))
        );
        for name in ["../secret", "..", "a/b", "a?b", ""] {
            assert!(k3s.urls(name).is_err(), "{name}");
        }
    }

    #[test]
    fn a_checksum_is_that_of_the_very_file() {
        let [images, program] = ["a", "b"].map(|digit| digit.repeat(64));
        let list = format!("{images}  k3s-airgap-images-amd64.tar\r\n{program}  k3s\r\n");
        assert_eq!(
            [checksum_in(&list, "k3s"), checksum_in(&list, "k3s-arm64")],
            [Some(&*program), None]
        );
        assert_eq!(checksum_in(&program, "kubelet"), Some(&*program));
        assert_eq!(checksum_in("<html>", "kubelet"), None);
    }
}
