//! The tables that `get` prints.

use jiff::Timestamp;
use noderoll_proto::v1;

use super::show::{self, between, table};
use crate::report::hosts::COLUMNS;

pub fn hosts(all: &[v1::HostStatus], is_wide: bool) -> String {
    let now = Timestamp::now();
    let columns = || COLUMNS.iter().filter(move |column| is_wide || !column.is_wide);
    show::table_of(
        columns().map(|column| column.title.to_uppercase()),
        all.iter().map(|host| columns().map(move |column| (column.cell)(host, now).text)),
    )
}

pub fn rollouts(all: &[v1::RolloutStatus]) -> String {
    let row = |run: v1::RolloutStatus| {
        let done = show::progress(&run);
        [run.name, run.run.to_string(), run.cluster, run.method, run.state, done, run.applied_at]
    };
    table(
        ["NAME", "RUN", "CLUSTER", "METHOD", "STATE", "DONE", "APPLIED"],
        all.iter().cloned().map(row),
    )
}

pub fn clusters(all: &[v1::ClusterStatus]) -> String {
    let row = |it: v1::ClusterStatus| {
        [
            it.name,
            it.distribution,
            it.nodes.to_string(),
            it.unavailable.join("; "),
            it.trouble.unwrap_or_default(),
        ]
    };
    table(["NAME", "DISTRIBUTION", "NODES", "UNAVAILABLE", "TROUBLE"], all.iter().cloned().map(row))
}

pub fn leases(all: &[v1::LeaseStatus]) -> String {
    let row = |it: v1::LeaseStatus| {
        [
            it.kind,
            it.name,
            it.holder,
            it.state,
            between(it.since.as_ref(), None),
            between(it.last_contact.as_ref(), None),
        ]
    };
    table(["KIND", "NAME", "HOLDER", "STATE", "AGE", "SILENT FOR"], all.iter().cloned().map(row))
}

pub fn users(all: &[v1::UserStatus]) -> String {
    let row =
        |it: v1::UserStatus| [it.name, it.role, format!("{:.12}", it.key_sha256), it.created_at];
    table(["NAME", "ROLE", "KEY", "CREATED"], all.iter().cloned().map(row))
}

pub fn tokens(all: &[v1::TokenStatus]) -> String {
    let row = |it: v1::TokenStatus| {
        let uses = it.uses_left.map_or("any".into(), |left| left.to_string());
        [it.id, it.expires_at, uses, it.host.unwrap_or_default()]
    };
    table(["ID", "EXPIRES", "USES LEFT", "HOST"], all.iter().cloned().map(row))
}

pub fn events(all: &[v1::Event]) -> String {
    let row = |it: v1::Event| [it.at, it.actor, it.rollout, it.node, it.message];
    table(["TIME", "BY", "ROLLOUT", "NODE", "MESSAGE"], all.iter().cloned().map(row))
}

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
