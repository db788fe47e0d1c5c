//! The nameservers that the host asks.

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;

use super::text::{lines, push_line};
use crate::host::files::read_text;

pub const FILE: &str = "/etc/resolv.conf";
/// These list the servers behind a forwarder on the host: systemd-resolved, or a dnsmasq.
const BEHIND_FORWARDER: [&str; 3] = [
    "/run/systemd/resolve/resolv.conf",
    "/run/NetworkManager/no-stub-resolv.conf",
    "/run/dnsmasq/resolv.conf",
];

#[derive(Default)]
pub struct Resolver {
    pub nameservers: Vec<IpAddr>,
    pub search: Vec<String>,
    /// The text of [`FILE`], unless it is a link to what some program generates, or leads to a forwarder.
    pub plain_file: Option<String>,
}

impl Resolver {
    pub fn read() -> Result<Self> {
        let text = read_text(FILE)?.unwrap_or_default();
        let mut upstream = None;
        if nameservers(&text).any(|it| it.is_loopback()) {
            upstream =
                BEHIND_FORWARDER.iter().find_map(|it| read_text(it).transpose()).transpose()?;
        }
        let listing = upstream.as_ref().unwrap_or(&text);
        Ok(Self {
            nameservers: nameservers(listing).filter(|it| !it.is_loopback()).collect(),
            search: values(listing, "search").filter(|it| is_domain(it)).map(Into::into).collect(),
            plain_file: (upstream.is_none() && !Path::new(FILE).is_symlink()).then_some(text),
        })
    }
}

fn nameservers(text: &str) -> impl Iterator<Item = IpAddr> {
    values(text, "nameserver").filter_map(|it| it.parse().ok())
}

/// A DHCP server chose the word, and it is about to be written to a file that root obeys.
fn is_domain(word: &str) -> bool {
    word != "." && word.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it))
}

fn values<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    let lines = text.lines().filter(move |line| line.split_whitespace().next() == Some(key));
    lines.flat_map(|line| line.split_whitespace().skip(1))
}

pub fn with_nameservers(text: &str, nameservers: &[IpAddr]) -> String {
    let is_nameserver = |line: &&str| line.split_whitespace().next() == Some("nameserver");
    let mut edited: String = lines(text).take_while(|line| !is_nameserver(line)).collect();
    let rest = &text[edited.len()..];
    nameservers.iter().for_each(|it| push_line(&mut edited, &format!("nameserver {it}")));
    edited.extend(lines(rest).filter(|line| !is_nameserver(line)));
    edited
}
