//! Looking at the host, and working out all that a request would change. Nothing is changed here.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use nix::unistd::{AccessFlags, access};

use super::change::{self, Change};
use super::link::{self, Link};
use super::manager::Settings;
use super::names::{HOSTNAME, HOSTS, Renaming};
use super::neighbor::who_has;
use super::record::{ManagedLink, Record, Side};
use super::request::Request;
use super::resolver::{self, Resolver};
use super::switch::nameserver_answers;
use super::text::{joined, mentions, without_comments};
use super::{Texts, cloud_init};
use crate::host;
use crate::host::files::{entries, read_text};

/// The join puts the new address in Kubernetes' own files, and the rest only remember the old one.
const NOT_SEARCHED: [&str; 8] =
    ["kube", "rancher", "k3s", "rke2", "/cni", "/.git", "known_hosts", "/etc/ssl"];
const LARGEST_SEARCHED: u64 = 1 << 18;
const MOST_NAMED: usize = 5;

pub struct Plan {
    pub record: Record,
    /// What changes, and then what the operator should know.
    pub lines: Vec<String>,
}

impl Plan {
    pub async fn make(request: &Request) -> Result<Self> {
        let record = Record {
            request: request.clone(),
            link: None,
            before: Side::default(),
            after: Side::default(),
        };
        let mut plan = Self { record, lines: Vec::new() };
        let hostname = host::hostname();
        if let Some(name) = &request.name {
            plan.record.edit(Path::new(HOSTNAME), format!("{name}\n"))?;
            if *name != hostname || !plan.record.is_empty() {
                plan.lines.push(format!("hostname {hostname} -> {name}"));
                plan.record.before.hostname = Some(hostname.clone());
                plan.record.after.hostname = Some(name.clone());
            }
        }
        let change = if request.concerns_a_link() { plan.add_link(request).await? } else { None };
        if plan.record.is_empty() {
            return Ok(Self { lines: Vec::new(), ..plan });
        }
        let moved = change.as_ref().map(|it| (it.old.addr(), it.new.map(|new| new.addr())));
        let renaming = Renaming {
            old_names: [&hostname, &request.node],
            name: request.name.as_deref(),
            addresses: &host::network::addresses(),
            moved,
        };
        let hosts = renaming.hosts(&read_text(HOSTS)?.unwrap_or_default());
        plan.add_texts(cloud_init::edit(&renaming, change.is_some(), &hosts)?)?;
        plan.add_texts([(HOSTS.into(), hosts)].into())?;
        for path in plan.record.changed_files().filter(|path| path.exists()) {
            let is_writable = access(path, AccessFlags::W_OK).is_ok();
            ensure!(
                is_writable,
                "{} is immutable or on a read-only file system; make it writable",
                path.display()
            );
        }
        if let Some((old, _)) = moved.filter(|(old, new)| Some(*old) != *new) {
            plan.name_other_files(old);
        }
        Ok(plan)
    }

    fn add_texts(&mut self, texts: Texts) -> Result<()> {
        texts.into_iter().try_for_each(|(path, text)| self.record.edit(&path, text))
    }

    async fn add_link(&mut self, request: &Request) -> Result<Option<Change>> {
        let links = link::all().await?;
        let (link, held) =
            change::locate(request, &links, host::network::addresses().first().copied())?;
        ensure!(
            link.link_type == "ether",
            "{} is not an Ethernet link; change it with a hook",
            link.name
        );
        let (settings, resolver) = (Settings::of(&link.name).await?, Resolver::read()?);
        let written = settings.addressing();
        let Some(change) = Change::decide(request, &links, (link, held), &written, &resolver)?
        else {
            return Ok(None);
        };
        let (unchanged, edits) = (self.record.after.clone(), settings.edit(&change)?);
        self.add_texts(edits.texts)?;
        self.record.before.properties = settings.manager().current(&edits.properties).await?;
        self.record.after.properties = edits.properties;
        if let Some(text) = resolver.plain_file.as_ref().filter(|_| !request.nameservers.is_empty())
        {
            self.record.edit(
                Path::new(resolver::FILE),
                resolver::with_nameservers(text, &request.nameservers),
            )?;
        }
        if self.record.after == unchanged {
            return Ok(None);
        }
        edits.profile.iter().try_for_each(|path| self.record.keep(path))?;
        // A DHCP client writes this file, and does not put the old one back.
        if resolver.plain_file.is_some() && (change.is_leased || change.new.is_none()) {
            self.record.keep(Path::new(resolver::FILE))?;
        }
        let generated = edits.profile.into_iter().chain([resolver::FILE.into()]).collect();
        self.lines.push(format!("{change}, through {}", settings.manager().name()));
        self.record.link = Some(ManagedLink {
            name: link.name.clone(),
            manager: settings.manager(),
            secondaries: secondaries(link, &change, &written),
            routes: static_routes(link, &change, &written),
            generated,
        });
        self.add_addressing(&change, &resolver).await?;
        if change.is_leased {
            self.record.after.mtu = Some(link.mtu);
        }
        require_free(&self.record).await?;
        let is_foreign = |it: &IpAddr| *it != held.local && !mentions(&written, *it);
        let foreign: Vec<_> = link
            .addresses_like(held.local)
            .filter(|it| !it.dynamic)
            .map(|it| it.local)
            .filter(is_foreign)
            .collect();
        if !foreign.is_empty() {
            self.lines.push(format!(
                "{} may drop {}, which it did not set",
                settings.manager().name(),
                joined(&foreign, " ")
            ));
        }
        Ok(Some(change))
    }

    async fn add_addressing(&mut self, change: &Change, resolver: &Resolver) -> Result<()> {
        let Record { before, after, .. } = &mut self.record;
        if !change.is_leased {
            before.address = Some((change.old.addr(), change.old.prefix_len()));
        }
        after.address = change.new.map(|new| (new.addr(), new.prefix_len()));
        (before.gateway, after.gateway) = (change.old_gateway, change.gateway);
        if let Some(gateway) = before.gateway {
            before.gateway_answers =
                who_has(&change.link, gateway, Some(change.old.addr())).await?.is_some();
        }
        let (Some(new), Some(gateway)) = (change.new, change.gateway) else { return Ok(()) };
        let is_new = after.gateway != before.gateway;
        after.gateway_answers = is_new || before.gateway_answers;
        // This is no refusal, since a router may ignore a host that is not yet in its network.
        if is_new && who_has(&change.link, gateway, None).await?.is_none() {
            self.lines.push(format!(
                "{gateway} does not answer now, and if it does not then, the change is reverted"
            ));
        }
        let nameservers =
            if change.nameservers.is_empty() { &resolver.nameservers } else { &change.nameservers };
        let is_beyond = |it: &&IpAddr| {
            it.is_ipv4() == gateway.is_ipv4() && !it.is_loopback() && !new.contains(*it)
        };
        if let Some(&nameserver) = nameservers.iter().find(is_beyond)
            && nameserver != change.old.addr()
            && nameserver_answers(nameserver).await
        {
            after.witness = Some(nameserver);
        }
        Ok(())
    }

    /// Only the operator knows what an address means in another program's file, such as keepalived's or sshd's.
    fn name_other_files(&mut self, old: IpAddr) {
        let generated = self.record.link.as_ref().map_or(&[][..], |link| &link.generated);
        let (mut found, mut pending) = (Vec::new(), vec![PathBuf::from("/etc")]);
        while let Some(path) = pending.pop() {
            let name = path.display().to_string();
            let is_skipped = NOT_SEARCHED.iter().any(|it| name.contains(it))
                || generated.contains(&path) && path != *resolver::FILE;
            let Some(entry) = fs::symlink_metadata(&path).ok().filter(|_| !is_skipped) else {
                continue;
            };
            if entry.is_dir() {
                pending.extend(entries(&path).unwrap_or_default().into_iter().rev());
            } else if entry.is_file() && entry.len() <= LARGEST_SEARCHED {
                let text = match self.record.after.files.get(&path) {
                    Some(Some(file)) => file.text.clone(),
                    _ => fs::read_to_string(&path).unwrap_or_default(),
                };
                if text.contains(&old.to_string()) && mentions(&without_comments(&text), old) {
                    found.push(name);
                }
            }
        }
        if found.len() > MOST_NAMED {
            let more = found.split_off(MOST_NAMED).len();
            found.push(format!("{more} more"));
        }
        if !found.is_empty() {
            self.lines.push(format!("{old} is left in {}", found.join(", ")));
        }
    }
}

fn secondaries(link: &Link, change: &Change, written: &str) -> Vec<String> {
    let others = link
        .addresses
        .iter()
        .filter(|it| it.local != change.old.addr() && mentions(written, it.local));
    let same_network = others
        .map(|it| it.net())
        .filter(|it| it.addr().is_ipv4() && it.trunc() == change.old.trunc());
    same_network.map(|it| it.to_string()).collect()
}

fn static_routes(link: &Link, change: &Change, written: &str) -> Vec<String> {
    let is_written = |destination: &String| {
        let address = destination.split('/').next().and_then(|it| it.parse().ok());
        address.is_some_and(|it| mentions(written, it))
            && change.substitute(destination) == *destination
    };
    let routed = link
        .routes
        .iter()
        .filter(|it| it.gateway.is_some() && ["", "static"].contains(&it.protocol.as_str()));
    routed.map(|route| route.dst.clone()).filter(is_written).collect()
}

/// Fails if another machine answers for the address that the link is to have.
pub async fn require_free(record: &Record) -> Result<()> {
    let (Some(link), Some((address, _))) = (&record.link, record.after.address) else {
        return Ok(());
    };
    // Another link of this host's may answer for an address that it has already.
    if link::named(&link.name).await?.holds(address).is_some() {
        return Ok(());
    }
    match who_has(&link.name, address, None).await? {
        Some(holder) => bail!(
            "{address} is in use on {}, by the machine with the MAC address {holder}",
            link.name
        ),
        None => Ok(()),
    }
}
