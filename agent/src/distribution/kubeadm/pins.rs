//! The name and address that an operator has pinned in the kubelet's unit, which would override those of a join.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Result, bail};
use noderoll_proto::v1::Join;

use super::flags::{FLAGS, edit_flag};
use crate::distribution::{has_floating_address, kubelet, with_address};
use crate::host::files;
use crate::host::systemd::{self, systemctl};
use crate::journal::Log;

const NAME: &str = "hostname-override";
const ADDRESS: &str = "node-ip";

/// The unit, its drop-ins and its environment files, each with its text.
async fn unit_files() -> Result<Vec<(PathBuf, String)>> {
    let properties = "--property=FragmentPath,DropInPaths,EnvironmentFiles";
    let shown = systemctl(["show", properties, "kubelet.service"]).await?;
    let mut found = Vec::new();
    for path in shown.split(['=', ' ', '\n']).filter(|word| word.starts_with('/')) {
        found.extend(files::read_text(path)?.map(|text| (path.into(), text)));
    }
    Ok(found)
}

/// Fails if the running kubelet has a pin that the join must change, and that is in none of its unit's files.
pub async fn require_reachable(join: &Join) -> Result<()> {
    let running = kubelet::running()?.filter(|it| it.belongs_to_unit("kubelet.service"));
    let Some(process) = running else { return Ok(()) };
    let name = process.flag(NAME).filter(|old| !old.eq_ignore_ascii_case(&join.node_name));
    let address = process.flag(ADDRESS).filter(|_| !join.address.is_empty());
    for (flag, value) in [(NAME, name), (ADDRESS, address)] {
        let Some(value) = value else { continue };
        let files = unit_files().await?;
        if files.iter().all(|(_, text)| edit_flag(text, flag, |_| None) == *text) {
            let starts = files.iter().rfind(|(_, text)| text.contains("ExecStart="));
            let unit =
                starts.map_or("kubelet.service".into(), |(path, _)| path.display().to_string());
            bail!(
                "its kubelet gets --{flag}={value} from a program that {unit} starts, where noderoll cannot change it; \
                 move the flag to /etc/default/kubelet, or change it in a step"
            );
        }
    }
    Ok(())
}

pub async fn update(join: &Join, log: &Log) -> Result<()> {
    let mut files = unit_files().await?;
    files.retain(|(path, _)| path != FLAGS);
    let is_mentioned = files.iter().any(|(_, text)| has_word(text, &join.node_name));
    for (path, before) in &files {
        let after = updated(before, join, is_mentioned);
        if after != *before {
            log.say(format!("bringing {} up to date", path.display()));
            files::write(path, fs::metadata(path)?.permissions().mode() & 0o777, after)?;
        }
    }
    systemd::reload().await
}

fn has_word(text: &str, word: &str) -> bool {
    text.split(|it: char| it.is_whitespace() || "=\"'".contains(it))
        .any(|it| it.eq_ignore_ascii_case(word))
}

/// A pin by a variable stays if `name_is_mentioned` in any of the files, and one by a specifier follows the hostname.
fn updated(text: &str, join: &Join, name_is_mentioned: bool) -> String {
    let text = edit_flag(text, NAME, |old| {
        let holds = old.eq_ignore_ascii_case(&join.node_name)
            || old.contains('%')
            || old.contains('$') && name_is_mentioned;
        Some(if holds { old.to_owned() } else { join.node_name.clone() })
    });
    match join.address.parse() {
        Ok(address) => edit_flag(&text, ADDRESS, |old| Some(with_address(old, address))),
        Err(_) if has_floating_address(join) => edit_flag(&text, ADDRESS, |_| None),
        Err(_) => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pin_by_a_variable_changes_only_with_its_value() {
        let unit = "ExecStart=/bin/kubelet --hostname-override=${NAME} \\\n  --node-ip=${IP}\n";
        let join = |address: &str| Join {
            node_name: "new".into(),
            address: address.into(),
            ..Join::default()
        };
        assert_eq!(updated(unit, &join(""), true), unit);
        assert_eq!(
            updated(unit, &join("10.0.0.9"), false),
            "ExecStart=/bin/kubelet --hostname-override=new \\\n  --node-ip=10.0.0.9\n"
        );
    }
}
