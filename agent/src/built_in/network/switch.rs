//! Taking the host from one side of a record to the other, and seeing that it got there.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use super::link::{self, Link, ip};
use super::neighbor::who_has;
use super::record::{File, ManagedLink, Record, Side};
use crate::host::command::{Command, find_program};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const NAMESERVER_DEADLINE: Duration = Duration::from_secs(2);

/// It may be repeated, from any point at which it was cut short.
pub async fn switch(Record { link, before, after, .. }: &Record) -> Result<()> {
    if let Some(name) = &after.hostname {
        // NetworkManager would bring back a name that it has from systemd-hostnamed. Not every host runs that.
        let _ = Command::new("hostnamectl").args(["--static", "set-hostname", name]).output().await;
        nix::unistd::sethostname(name).context("cannot set the hostname")?;
    }
    if let Some(link) = link {
        link.manager.release().await?;
    }
    for (path, file) in &after.files {
        // Under SELinux a replaced file has its directory's label, which its readers may not open.
        if File::put(file.as_ref(), path)?
            && let Some(restorecon) = find_program("restorecon", &[])
        {
            Command::new(restorecon).arg(path).run().await?;
        }
    }
    let Some(link) = link else { return Ok(()) };
    remove_old(link, before, after).await?;
    let toggles_dhcp = before.address.is_none() != after.address.is_none();
    link.manager.activate(&link.name, &after.properties, toggles_dhcp).await
}

/// A manager may be set to keep what it no longer has in its files, and ifupdown always does.
async fn remove_old(link: &ManagedLink, before: &Side, after: &Side) -> Result<()> {
    if let Some(gateway) = before.gateway.filter(|it| Some(*it) != after.gateway) {
        let family = if gateway.is_ipv4() { "-4" } else { "-6" };
        let flush = [
            family,
            "route",
            "flush",
            "table",
            "all",
            "dev",
            &link.name,
            "via",
            &gateway.to_string(),
        ];
        ip()?.args(flush).run().await?;
    }
    let Some((address, length)) = before.address.filter(|it| Some(*it) != after.address) else {
        return Ok(());
    };
    let now = link::named(&link.name).await?;
    // The secondaries come back after the new address. One that stayed would become the source of the host's traffic.
    let old = link.secondaries.iter().cloned().chain([format!("{address}/{length}")]);
    for old in old.filter(|old| now.addresses.iter().any(|held| held.net().to_string() == *old)) {
        // One may have gone with another, so only the look at the result can tell of a failure.
        ip()?.args(["address", "delete", &old, "dev", &link.name]).output().await?;
    }
    Ok(())
}

pub async fn verify(record: &Record, patience: Duration) -> Result<()> {
    let Some(link) = &record.link else { return Ok(()) };
    let deadline = Instant::now() + patience;
    loop {
        match look(link, &record.before, &record.after).await {
            Err(_) if Instant::now() < deadline => sleep(POLL_INTERVAL).await,
            result => return result,
        }
    }
}

async fn look(managed: &ManagedLink, before: &Side, after: &Side) -> Result<()> {
    let link = link::named(&managed.name).await?;
    let name = &link.name;
    let Some((address, length)) = after.address else {
        return require_lease(&link, managed, before);
    };
    let is_there = link
        .holds(address)
        .is_some_and(|it| it.prefixlen == length && !it.tentative && !it.dynamic);
    ensure!(
        is_there,
        "{} did not give {name} the address {address}/{length}",
        managed.manager.name()
    );
    if let Some((old, _)) = before.address.filter(|(old, _)| *old != address) {
        ensure!(
            link.holds(old).is_none(),
            "{name} still has {old}, which something else must set too"
        );
    }
    if let Some(mtu) = after.mtu {
        ensure!(
            link.mtu == mtu,
            "{name} has lost the MTU that DHCP gave it; set {mtu} in its configuration first"
        );
    }
    for secondary in &managed.secondaries {
        let is_back = link.addresses.iter().any(|held| held.net().to_string() == *secondary);
        ensure!(is_back, "{name} has lost its other address, {secondary}");
    }
    for destination in &managed.routes {
        let is_back = link.routes.iter().any(|route| route.dst == *destination);
        ensure!(is_back, "{name} has lost its route to {destination}");
    }
    let Some(gateway) = after.gateway else { return Ok(()) };
    let is_used = link.default_routes(gateway).any(|route| route.gateway == Some(gateway));
    ensure!(is_used, "{name} has no default route through {gateway}");
    // A coordinator in the same network is reached without the gateway, so reconnecting would prove nothing of it.
    if after.gateway_answers {
        let answer = who_has(name, gateway, Some(address)).await?;
        ensure!(answer.is_some(), "the gateway {gateway} does not answer on {name}");
    }
    if let Some(witness) = after.witness {
        let is_reached = nameserver_answers(witness).await;
        ensure!(
            is_reached,
            "the nameserver {witness} can no longer be reached, through the gateway {gateway}"
        );
    }
    Ok(())
}

fn require_lease(link: &Link, managed: &ManagedLink, before: &Side) -> Result<()> {
    let mut addresses =
        link.addresses.iter().filter(|it| it.local.is_ipv4() && it.scope == "global");
    // An endless lease looks like a static address.
    let has_lease = addresses.any(|it| it.dynamic)
        || link
            .routes
            .iter()
            .any(|route| route.protocol == "dhcp" && route.gateway.is_some_and(|it| it.is_ipv4()));
    ensure!(has_lease, "{} got no address for {} from DHCP", managed.manager.name(), link.name);
    let has_gateway = before.gateway.is_none_or(|old| link.default_routes(old).next().is_some());
    ensure!(has_gateway, "DHCP gave {} no gateway", link.name);
    Ok(())
}

pub async fn nameserver_answers(address: IpAddr) -> bool {
    matches!(timeout(NAMESERVER_DEADLINE, TcpStream::connect((address, 53))).await, Ok(Ok(_)))
}
