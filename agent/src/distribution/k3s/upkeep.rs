//! Upgrading k3s and RKE2, and renewing their certificates. The unit and the configuration stay as they are.

use anyhow::{Result, ensure};
use async_trait::async_trait;
use noderoll_proto::terminal::say;
use noderoll_proto::v1;

use super::flavor::Flavor;
use super::hardening;
use super::service::Service;
use crate::distribution::upkeep::{Installer, Part, Upkeep, local_endpoint};
use crate::host::command::Command;
use crate::host::files::{entries, file_name};
use crate::host::systemd;

#[async_trait]
impl Upkeep for Flavor {
    async fn parts(&self, architecture: &str) -> Result<Vec<Part>> {
        let service = Service::on_host(*self)?;
        let (name, images) = match (self, architecture) {
            (Self::K3s, "amd64") => ("k3s".into(), "k3s-airgap-images-"),
            (Self::K3s, "arm") => ("k3s-armhf".into(), "k3s-airgap-images-"),
            (Self::K3s, _) => (format!("k3s-{architecture}"), "k3s-airgap-images-"),
            (Self::Rke2, _) => (format!("rke2.linux-{architecture}"), "rke2-images"),
        };
        // A host that was given the release's images cannot pull them, and the new version does not start without its own.
        let archives = entries(service.agent_path("images"))?.into_iter().filter(|path| {
            file_name(path).starts_with(images)
                && file_name(path).contains(&format!("-{architecture}.tar"))
        });
        let archives = archives.map(|path| Part {
            name: file_name(&path).into(),
            path,
            version_arguments: &[],
        });
        let program =
            Part { path: service.unit.program().into(), name, version_arguments: &["--version"] };
        Ok(archives.chain([program]).collect())
    }

    /// The Node shows the version of everything that runs.
    fn is_half_upgraded(&self, _: &str) -> Result<bool> {
        Ok(false)
    }

    async fn upgrade(&self, upgrade: &v1::Upgrade, installer: &dyn Installer) -> Result<()> {
        let architecture = upgrade.release.as_ref().map_or("", |it| &it.architecture);
        installer.install(&self.parts(architecture).await?).await?;
        let service = Service::on_host(*self)?;
        hardening::label_program(&service).await?;
        restart(&service).await
    }

    async fn certified_endpoints(&self) -> Result<Vec<String>> {
        let service = Service::on_host(*self)?;
        let config = &service.config;
        let mut endpoints = Vec::new();
        if service.is_server() {
            let help = Command::new(service.unit.program()).arg("--help").run().await?;
            ensure!(
                help.contains("certificate"),
                "this {self} has no `certificate rotate`; upgrade it first"
            );
            if !config.is_on("disable-apiserver") {
                endpoints.push(local_endpoint(
                    config.value("bind-address"),
                    config.value("https-listen-port"),
                    6443,
                ));
            }
        }
        if !config.is_on("disable-agent") {
            let bound = config.kubelet_flag("address").or(config.value("bind-address"));
            endpoints.push(local_endpoint(bound, config.kubelet_flag("port"), 10250));
        }
        Ok(endpoints)
    }

    async fn renew_certificates(&self) -> Result<()> {
        let service = Service::on_host(*self)?;
        // An agent gets new ones at each start. It must keep the old until then, since its token may have expired.
        if service.is_server() {
            if *self == Self::K3s {
                forget_served_certificate(&service).await;
            }
            let rotate =
                Command::new(service.unit.program()).args(["certificate", "rotate", "--data-dir"]);
            rotate.arg(service.data_dir()).shown().run().await?;
        }
        restart(&service).await
    }
}

/// Some seconds after its start, an older k3s goes back to the certificate in this Secret. Without one, it stores its new one there.
async fn forget_served_certificate(service: &Service) {
    let kubectl = Command::new(service.unit.program()).args(["kubectl", "--kubeconfig"]);
    let kubectl = kubectl.arg(service.server_path("cred/admin.kubeconfig"));
    let delete = kubectl.args([
        "--namespace=kube-system",
        "delete",
        "--ignore-not-found",
        "secret/k3s-serving",
    ]);
    // The API may be down for the very reason that its certificates have expired.
    if let Err(cause) = delete.run().await {
        say(format!("going on, although {cause:#}"));
    }
}

/// It returns once the service says that it is ready.
async fn restart(service: &Service) -> Result<()> {
    let unit = service.unit.service();
    say(format!("restarting {unit}"));
    systemd::reload().await?;
    Command::new("systemctl").args(["restart", &unit]).shown().run().await.map(drop)
}
