//! What any kubelet shows of itself.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use noderoll_proto::v1::Installation;
use serde_json::Value;
use x509_parser::pem::Pem;

use crate::system::{self, Process};

pub const DEFAULT_DIR: &str = "/var/lib/kubelet";

/// A kubelet with no kubeconfig, which a blank host restarts for ever, is not one.
pub fn running() -> Result<Option<Process>> {
    let has_a_cluster = |process: &Process| {
        let named: Vec<_> = ["kubeconfig", "bootstrap-kubeconfig"]
            .iter()
            .filter_map(|flag| process.flag(flag))
            .collect();
        // Through its own root, since it may run in a container.
        named.is_empty()
            || named
                .iter()
                .any(|path| Path::new(&format!("/proc/{}/root/{path}", process.id)).exists())
    };
    Ok(system::processes()?.into_iter().find(|process| {
        process.name == "kubelet" && process.is_the_hosts_own() && has_a_cluster(process)
    }))
}

/// `flag` gives the kubelet's flags.
pub fn installation(kubeconfig: &Path, flag: impl Fn(&str) -> Option<String>) -> Installation {
    // One that cannot be read is no evidence, and the host is then bound by its machine id.
    let config: Value = fs::read_to_string(kubeconfig)
        .ok()
        .and_then(|text| serde_saphyr::from_str(&text).ok())
        .unwrap_or_default();
    let user = &config["users"][0]["user"];
    let embedded =
        user["client-certificate-data"].as_str().and_then(|data| BASE64_STANDARD.decode(data).ok());
    let certificate = embedded.or_else(|| {
        fs::read(
            kubeconfig.with_file_name(PathBuf::new()).join(user["client-certificate"].as_str()?),
        )
        .ok()
    });
    Installation {
        node_name: certificate.and_then(|pem| node_name(&pem)).unwrap_or_default(),
        server: config["clusters"][0]["cluster"]["server"].as_str().unwrap_or_default().to_owned(),
        kubelet_dir: flag("root-dir").unwrap_or_else(|| DEFAULT_DIR.into()),
        runtime_socket: flag("container-runtime-endpoint")
            .unwrap_or_default()
            .trim_start_matches("unix://")
            .to_owned(),
        ..Installation::default()
    }
}

pub fn node_name(pem: &[u8]) -> Option<String> {
    let block = Pem::iter_from_buffer(pem).flatten().find(|block| block.label == "CERTIFICATE")?;
    let certificate = block.parse_x509().ok()?;
    certificate
        .subject()
        .iter_common_name()
        .next()?
        .as_str()
        .ok()?
        .strip_prefix("system:node:")
        .map(str::to_owned)
}
