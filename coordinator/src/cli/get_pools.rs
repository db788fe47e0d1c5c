//! The tables of pools, machines, templates, drivers and credentials.

use noderoll_proto::v1;

use super::show::{between, table};

pub fn pools(all: &[v1::PoolStatus]) -> String {
    let row = |it: v1::PoolStatus| {
        [
            it.name,
            it.cluster,
            it.template,
            it.roles.join(","),
            format!("{}/{}", it.ready, it.count),
            it.outdated.to_string(),
            it.state,
            it.detail,
        ]
    };
    table(
        ["NAME", "CLUSTER", "TEMPLATE", "ROLES", "READY", "OUTDATED", "STATE", "DETAIL"],
        all.iter().cloned().map(row),
    )
}

pub fn machines(all: &[v1::MachineStatus]) -> String {
    let row = |it: v1::MachineStatus| {
        [
            it.name,
            it.pool.unwrap_or_default(),
            it.template,
            it.driver,
            it.status.join(","),
            between(Some(&it.since), None),
            it.detail,
        ]
    };
    table(
        ["NAME", "POOL", "TEMPLATE", "DRIVER", "STATUS", "AGE", "DETAIL"],
        all.iter().cloned().map(row),
    )
}

pub fn templates(all: &[v1::TemplateStatus]) -> String {
    let row = |it: v1::TemplateStatus| {
        [it.owner, it.name, it.driver, it.credential.unwrap_or_default(), it.pools.join(",")]
    };
    table(["OWNER", "NAME", "DRIVER", "CREDENTIAL", "POOLS"], all.iter().cloned().map(row))
}

pub fn drivers(all: &[v1::DriverStatus]) -> String {
    let row = |it: v1::DriverStatus| {
        [it.name, it.kind, if it.active { "Active" } else { "Inactive" }.into(), it.program]
    };
    table(["NAME", "KIND", "STATE", "PROGRAM"], all.iter().cloned().map(row))
}

pub fn credentials(all: &[v1::CredentialStatus]) -> String {
    let row = |it: v1::CredentialStatus| [it.name, it.owner, it.source, it.templates.join(",")];
    table(["NAME", "OWNER", "KEPT IN", "TEMPLATES"], all.iter().cloned().map(row))
}
