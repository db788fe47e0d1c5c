//! Control-plane and etcd hosts, with the real kubeadm and etcd, while a client writes to the API.

#![cfg(test)]

mod host_service;
mod k3s;
mod lone;
mod stacked;
mod trio;
mod upgrade;
mod witness;

use anyhow::{Result, ensure};
use noderoll_tests::{Coordinator, PATIENCE, wait_for};
use serde_json::Value;

/// What `noderoll get etcd` says of the cluster.
fn etcd(coordinator: &Coordinator) -> Result<Value> {
    Ok(coordinator.get("etcd")?.remove(0))
}

/// The hostnames of the healthy voters, after a check that there is no other member.
fn voters(coordinator: &Coordinator) -> Result<Vec<String>> {
    let etcd = etcd(coordinator)?;
    let members = etcd["members"].as_array().unwrap();
    assert_eq!(etcd["quorum"]["healthy"], members.len(), "{etcd}");
    let mut names: Vec<_> =
        members.iter().map(|member| member["hostname"].as_str().unwrap().to_owned()).collect();
    names.sort();
    Ok(names)
}

fn wait_voters(coordinator: &Coordinator, count: usize) -> Result<()> {
    wait_for(&format!("{count} healthy voters"), PATIENCE, || {
        let etcd = etcd(coordinator)?;
        ensure!(etcd["quorum"]["healthy"] == count && etcd["quorum"]["voters"] == count, "{etcd}");
        Ok(())
    })
}
