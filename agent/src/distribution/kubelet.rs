//! What can be learned from a kubelet of any distribution: its flags, its kubeconfig and its certificate.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use noderoll_proto::v1::Installation;
use x509_parser::pem::Pem;

use crate::host::files;
use crate::host::process::{self, Process};

pub const DEFAULT_DIR: &str = "/var/lib/kubelet";

/// Ignores a kubelet whose kubeconfig is missing, such as the one that systemd keeps restarting on a blank host.
pub fn running() -> Result<Option<Process>> {
    let has_a_cluster = |process: &Process| {
        let flags = ["kubeconfig", "bootstrap-kubeconfig"];
        let named: Vec<_> = flags.iter().filter_map(|flag| process.flag(flag)).collect();
        // The path is resolved under the kubelet's own root, since it may run in a container.
        let exists = |path| Path::new(&format!("/proc/{}/root/{path}", process.id)).exists();
        named.is_empty() || named.iter().any(exists)
    };
    Ok(process::named("kubelet")?.find(has_a_cluster))
}

/// `flag` looks up the kubelet's flags.
pub fn installation(kubeconfig: &Path, flag: impl Fn(&str) -> Option<String>) -> Installation {
    // An unreadable kubeconfig gives no node name, and the coordinator then matches the host by its machine id.
    let config = files::read_yaml(kubeconfig);
    let user = &config["users"][0]["user"];
    let embedded =
        user["client-certificate-data"].as_str().and_then(|data| BASE64_STANDARD.decode(data).ok());
    let certificate = embedded.or_else(|| {
        let directory = kubeconfig.with_file_name(PathBuf::new());
        fs::read(directory.join(user["client-certificate"].as_str()?)).ok()
    });
    Installation {
        node_name: certificate.and_then(|pem| node_name(&pem)).unwrap_or_default(),
        server: config["clusters"][0]["cluster"]["server"].as_str().unwrap_or_default().to_owned(),
        kubelet_dir: flag("root-dir").unwrap_or_else(|| DEFAULT_DIR.into()),
        runtime_socket: socket_path(flag("container-runtime-endpoint").as_deref()),
        ..Installation::default()
    }
}

pub fn node_name(pem: &[u8]) -> Option<String> {
    let block = Pem::iter_from_buffer(pem).flatten().find(|block| block.label == "CERTIFICATE")?;
    let certificate = block.parse_x509().ok()?;
    let common_name = certificate.subject().iter_common_name().next()?.as_str().ok()?;
    common_name.strip_prefix("system:node:").map(str::to_owned)
}

pub fn socket_path(endpoint: Option<&str>) -> String {
    endpoint.unwrap_or_default().trim_start_matches("unix://").to_owned()
}
