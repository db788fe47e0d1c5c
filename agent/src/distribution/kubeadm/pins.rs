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

/// Fails if the running kubelet has a pin that the join must change, and that none of its unit's files spells out.
pub async fn require_reachable(join: &Join) -> Result<()> {
    let running = kubelet::running()?.filter(|it| it.belongs_to_unit("kubelet.service"));
    let Some(process) = running else { return Ok(()) };
    let name = process.flag(NAME).filter(|old| !old.eq_ignore_ascii_case(&join.node_name));
    let address = process.flag(ADDRESS).filter(|_| !join.address.is_empty());
    for (flag, value) in [(NAME, name), (ADDRESS, address)] {
        let Some(value) = value else { continue };
        let files = unit_files().await?;
        let has = |text: &str, wanted: &dyn Fn(&str) -> bool| {
            edit_flag(text, flag, |old| (!wanted(old)).then(|| old.to_owned())) != text
        };
        let computing = files.iter().find(|(_, text)| has(text, &is_computed));
        if computing.is_none() && files.iter().any(|(_, text)| has(text, &|old| old == value)) {
            continue;
        }
        let source = computing.or(files.iter().rfind(|(_, text)| text.contains("ExecStart=")));
        let source =
            source.map_or("kubelet.service".into(), |(path, _)| path.display().to_string());
        bail!(
            "its kubelet gets --{flag}={value} from a variable or a program in {source}, which noderoll cannot change; \
             spell the value out there, or change it in a step"
        );
    }
    Ok(())
}

pub async fn update(join: &Join, log: &Log) -> Result<()> {
    for (path, before) in unit_files().await?.into_iter().filter(|(path, _)| path != FLAGS) {
        let after = updated(&before, join);
        if after != before {
            log.say(format!("bringing {} up to date", path.display()));
            files::write(&path, fs::metadata(&path)?.permissions().mode() & 0o777, after)?;
        }
    }
    systemd::reload().await
}

/// It comes from a variable, a command or one of systemd's specifiers.
fn is_computed(value: &str) -> bool {
    value.contains(['$', '`', '%'])
}

fn updated(text: &str, join: &Join) -> String {
    let text = edit_flag(text, NAME, |old| {
        let stays = is_computed(old) || old.eq_ignore_ascii_case(&join.node_name);
        Some(if stays { old.to_owned() } else { join.node_name.clone() })
    });
    edit_flag(&text, ADDRESS, |old| match join.address.parse() {
        Ok(address) if !is_computed(old) => Some(with_address(old, address)),
        _ if has_floating_address(join) && !is_computed(old) => None,
        _ => Some(old.to_owned()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pin_that_is_spelt_out_and_outdated_changes() {
        let join = Join { node_name: "w1".into(), address: "10.0.0.9".into(), ..Join::default() };
        let computed = "ExecStart=sh -c 'kubelet --hostname-override=$(hostname -f) --node-ip=${IP4},${IP6}'\n";
        assert_eq!(updated(computed, &join), computed);
        let quoted =
            "ExecStart=kubelet --hostname-override=\"w1\" \\\n  --node-ip='10.0.0.1' --v=2\n";
        assert_eq!(updated(quoted, &join), quoted.replace("'10.0.0.1'", "10.0.0.9"));
    }
}
