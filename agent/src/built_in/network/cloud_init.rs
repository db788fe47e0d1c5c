//! Keeping cloud-init from writing the old name and network again at a later boot.

use std::path::Path;

use anyhow::Result;

use super::Texts;
use super::names::{self, Renaming};
use super::text::{is_comment, lines, push_line};
use crate::host::files::{entries, file_name, read_text};

const SETTINGS: &str = "/etc/cloud/cloud.cfg.d/99-noderoll.cfg";
const TEMPLATES: &str = "/etc/cloud/templates";
const HEADER: &str =
    "# noderoll changed this host's name or network, and cloud-init must not change them back.\n";

/// `hosts` is the new text of /etc/hosts.
pub fn edit(renaming: &Renaming<'_>, changes_link: bool, hosts: &str) -> Result<Texts> {
    if !Path::new("/etc/cloud/cloud.cfg").exists() {
        return Ok(Texts::new());
    }
    let mut settings = read_text(SETTINGS)?.unwrap_or(HEADER.into());
    let wanted = [
        (changes_link, "network: {config: disabled}"),
        (renaming.name.is_some(), "preserve_hostname: true"),
    ];
    for (is_wanted, line) in wanted {
        if is_wanted && !settings.contains(line) {
            push_line(&mut settings, line);
        }
    }
    let mut texts = Texts::from([(SETTINGS.into(), settings)]);
    // User data outranks any file of settings, so `manage_etc_hosts` cannot be turned off from here. Its template is
    // edited, as the comment that it leaves in /etc/hosts advises.
    for path in entries(TEMPLATES)? {
        let name = file_name(&path);
        if name.starts_with("hosts.") && hosts.contains(name) {
            let template = read_text(&path)?.unwrap_or_default();
            texts.insert(path, edit_template(&template, renaming, hosts));
        }
    }
    Ok(texts)
}

fn edit_template(template: &str, renaming: &Renaming<'_>, hosts: &str) -> String {
    let Some(name) = renaming.name else { return renaming.hosts(template) };
    let short = names::short(name);
    let full = names::names_in(hosts).find(|it| names::short(it) == short).unwrap_or(name);
    let fill = |line: &str| {
        if is_comment(line) || line.starts_with("{#") {
            return line.to_owned();
        }
        line.replace("{{fqdn}}", full).replace("{{hostname}}", short)
    };
    renaming.hosts(&lines(template).map(fill).collect::<String>())
}
