//! Who may call what, and what outlasts a coordinator. The real programs, on loopback and with no cluster.

#![cfg(test)]

mod authority;
mod calls;
mod compatibility;
mod documents;
mod enrollment;
mod failover;
mod files;
mod identities;
mod limits;
mod tokens;

use anyhow::{Result, ensure};
use noderoll_proto::tls;
use noderoll_tests::{Installation, PATIENCE, wait_for};
use serde_json::Value;
use tonic::transport::Channel;

/// It trusts this installation, and shows the certificate in `holder`.
fn channel(installation: &Installation, holder: &Value) -> Result<Channel> {
    tls::install_provider();
    let admin = installation.holder("admin.yaml")?;
    let [authority, certificate, key] =
        [&admin["authority"], &holder["certificate"], &holder["key"]]
            .map(|pem| pem.as_str().unwrap());
    Ok(tls::endpoint(&installation.address()?.parse()?, authority, certificate, key)?
        .connect_lazy())
}

fn wait_connected(installation: &Installation, count: usize) -> Result<()> {
    wait_for("the agents", PATIENCE, || {
        let hosts = installation.expect(0, "get hosts")?.stdout;
        ensure!(hosts.matches(" connected").count() == count, hosts);
        Ok(())
    })
}
