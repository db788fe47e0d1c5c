//! The host's own entries in /etc/hosts.

use std::net::{IpAddr, Ipv4Addr};

use super::text::{lines, push_line};

pub const HOSTS: &str = "/etc/hosts";
pub const HOSTNAME: &str = "/etc/hostname";

/// Debian's family gives this to a host that has no fixed address.
const FLOATING: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 1, 1));

pub struct Renaming<'a> {
    /// The hostname, and the name of the Node.
    pub old_names: [&'a str; 2],
    pub name: Option<&'a str>,
    /// All that the host has now.
    pub addresses: &'a [IpAddr],
    /// The old address and the new one, which is `None` for DHCP.
    pub moved: Option<(IpAddr, Option<IpAddr>)>,
}

impl Renaming<'_> {
    /// Other hosts' lines stay, and so do aliases, comments and spacing.
    pub fn hosts(&self, text: &str) -> String {
        let mut edited: String = lines(text).map(|line| self.line(line)).collect();
        if let Some(name) = self.name
            && !names_in(&edited).any(|it| it == name)
        {
            let address = self.moved.and_then(|(_, new)| new).unwrap_or(FLOATING);
            push_line(&mut edited, &format!("{address} {name}"));
        }
        edited
    }

    fn line(&self, line: &str) -> String {
        let (entry, comment) = line.split_at(line.find('#').unwrap_or(line.len()));
        let address = entry.split_whitespace().next().and_then(|it| it.parse::<IpAddr>().ok());
        let Some(address) = address.filter(|it| it.is_loopback() || self.addresses.contains(it))
        else {
            return line.to_owned();
        };
        let word = |piece: &str| {
            let (word, space) = piece.split_at(piece.trim_end().len());
            let new = match self.moved {
                Some((old, new)) if old == address && word.parse() == Ok(old) => {
                    Some(new.unwrap_or(FLOATING).to_string())
                }
                _ => self.renamed(word, entry),
            };
            format!("{}{space}", new.as_deref().unwrap_or(word))
        };
        entry.split_inclusive(char::is_whitespace).map(word).collect::<String>() + comment
    }

    /// A short name stays short, and a full one keeps its domain unless the new name brings one.
    fn renamed(&self, word: &str, entry: &str) -> Option<String> {
        let name = self.name?;
        let is_ours = |word: &str| {
            let label = short(word);
            label != "localhost"
                && word.parse::<IpAddr>().is_err()
                && self
                    .old_names
                    .iter()
                    .any(|old| !old.is_empty() && short(old).eq_ignore_ascii_case(label))
        };
        if !is_ours(word) {
            return None;
        }
        let has_full_name = entry.split_whitespace().any(|it| it.contains('.') && is_ours(it));
        Some(match (word.split_once('.'), name.contains('.')) {
            (Some((_, domain)), false) => format!("{name}.{domain}"),
            (None, true) if has_full_name => short(name).to_owned(),
            (None, true) => format!("{name} {}", short(name)),
            _ => name.to_owned(),
        })
    }
}

pub fn short(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

pub fn names_in(hosts: &str) -> impl Iterator<Item = &str> {
    let entries = hosts.lines().filter_map(|line| line.split('#').next());
    entries.flat_map(|entry| entry.split_whitespace().skip(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(text: &str, name: Option<&str>, new: &str) -> String {
        let old = "10.0.0.5".parse().unwrap();
        let moved = Some((old, new.parse().ok()));
        Renaming { old_names: ["W1", "w1"], name, addresses: &[old], moved }.hosts(text)
    }

    #[test]
    fn only_the_hosts_own_entries_change() {
        let others = "# w1 is 10.0.0.5\n10.0.0.50 w10 w1-bmc\n10.3.0.5 w1.elsewhere\n";
        let text =
            format!("127.0.0.1 localhost w1\r\n10.0.0.5\tw1.lan  w1 registry # w1\n{others}");
        assert_eq!(
            edited(&text, Some("fra"), "10.9.0.7"),
            format!("127.0.0.1 localhost fra\r\n10.9.0.7\tfra.lan  fra registry # w1\n{others}")
        );
        assert_eq!(
            edited("10.0.0.5 w1.lan w1", Some("fra.example"), "10.9.0.7"),
            "10.9.0.7 fra.example fra"
        );
        assert_eq!(
            edited("127.0.1.1 w1\n", Some("fra.example"), "10.9.0.7"),
            "127.0.1.1 fra.example fra\n"
        );
        assert_eq!(edited("10.0.0.5 w1\n", None, "auto"), "127.0.1.1 w1\n");
        assert_eq!(
            edited("::1 localhost", Some("fra"), "10.9.0.7"),
            "::1 localhost\n10.9.0.7 fra\n"
        );
    }
}
