//! Changing one flag, wherever it is given: in a file, on the command line or in a variable.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::config::{self, Keys, VARIABLES};
use super::{Service, Tool};
use crate::disk::{self, Disk};
use crate::systemd::syntax;

const OUR_FILE: &str = "zz-noderoll.yaml";

pub fn service(tool: Tool, disk: &Disk) -> Result<Service> {
    Service::find(tool, disk)?.with_context(|| format!("it has no {tool} service"))
}

pub fn unset(tool: Tool, disk: &mut Disk, flag: &str) -> Result<()> {
    let Service { unit, config, .. } = service(tool, disk)?;
    for path in &config.files {
        rewrite(disk, path, |text| without_key(path, text, flag))?;
    }
    let words: Vec<_> = config
        .arguments
        .iter()
        .filter(|argument| argument.flag == flag)
        .flat_map(|argument| argument.words.clone())
        .collect();
    if !words.is_empty() {
        let (path, text) = unit.without_words(&words)?;
        rewrite(disk, path, |_| Ok(text))?;
    }
    if let Some(variable) =
        VARIABLES.iter().find(|(known, _)| *known == flag).map(|(_, suffix)| tool.variable(suffix))
    {
        let sets_it =
            |line: &&str| line.split_once('=').is_some_and(|(name, _)| name.trim() == variable);
        for path in unit.own_environment_files() {
            rewrite(disk, path, |text| {
                Ok(text.split_inclusive('\n').filter(|line| !sets_it(line)).collect())
            })?;
        }
        for path in service(tool, disk)?.unit.files.iter().map(|(path, _)| path) {
            rewrite(disk, path, |text| {
                let assigned = syntax::directives(text)
                    .into_iter()
                    .filter(|directive| directive.key == "Environment")
                    .flat_map(|directive| directive.words());
                let ours = assigned.filter(|word| word.text.starts_with(&format!("{variable}=")));
                // An empty `Environment=` would clear the others too.
                Ok(syntax::edit(
                    text,
                    ours.map(|word| (word.span, format!("{variable}="))).collect(),
                ))
            })?;
        }
    }
    ensure!(
        service(tool, disk)?.config.value(flag).is_none(),
        "{flag} is set in a file that other services share; move it to {}",
        config.main.display()
    );
    Ok(())
}

/// Puts it in a file of our own, which is loaded last. With `+` after its name it is added to what the others give.
pub fn set(tool: Tool, disk: &mut Disk, flag: &str, values: Vec<String>) -> Result<()> {
    if !flag.ends_with('+') {
        unset(tool, disk, flag)?;
    }
    let path = config::drop_in_dir(&service(tool, disk)?.config.main).join(OUR_FILE);
    let mut keys = config::parse(&path, &disk.text(&path)?.unwrap_or_default())?;
    keys.insert(flag.to_owned(), values);
    disk.put(disk::file(
        &path,
        disk::PRIVATE,
        config::render("Written by noderoll when this host joined.", &keys),
    ));
    Ok(())
}

fn rewrite(
    disk: &mut Disk,
    path: &Path,
    change: impl FnOnce(&str) -> Result<String>,
) -> Result<()> {
    if let Some((file, before)) = disk.read(path)?.zip(disk.text(path)?) {
        let after = change(&before)?;
        if after != before {
            disk.put(disk::file(path, file.mode, after));
        }
    }
    Ok(())
}

/// Takes the key's lines out, which keeps the comments. A file that this does not suit, such as JSON, is written anew.
fn without_key(path: &Path, text: &str, flag: &str) -> Result<String> {
    let is_it = |key: &str| config::full_name(key.trim_end_matches('+')) == flag;
    let all = config::parse(path, text)?;
    let rest: Keys = all.clone().into_iter().filter(|(key, _)| !is_it(key)).collect();
    if rest == all {
        return Ok(text.to_owned());
    }
    let mut within = false;
    let is_kept = |line: &&str| {
        let continues = line.starts_with([' ', '-', ']']) && !line.starts_with("---");
        let key = line.trim_start_matches('\u{feff}').split(':').next().unwrap_or_default();
        within = if continues { within } else { is_it(key.trim().trim_matches(['"', '\''])) };
        !within
    };
    let cut: String = text.split_inclusive('\n').filter(is_kept).collect();
    Ok(if config::parse(path, &cut).is_ok_and(|left| left == rest) {
        cut
    } else {
        config::render("Rewritten by noderoll.", &rest)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_is_set_however_it_was_given_and_comments_stay() {
        let unit = "[Service]\nEnvironmentFile=-/etc/default/%N\nEnvironment=A=1 K3S_NODE_NAME=one\n\
                    ExecStart=/usr/local/bin/k3s \\\n agent \\\n\t'--node-name' \\\n\t'two' \\\n\t'--debug'\n";
        let files = [
            ("/etc/systemd/system/k3s-agent.service", unit),
            ("/etc/default/k3s-agent", "K3S_NODE_NAME='three'\nK3S_URL=https://a:6443\n"),
            (
                "/etc/rancher/k3s/config.yaml",
                "# Rack 4\r\nnode-name: four\r\nnode-label:\r\n- a=b\r\n",
            ),
            ("/etc/rancher/k3s/config.yaml.d/50.yaml", r#"{"node-name": "five", "selinux": true}"#),
        ];
        let mut disk =
            Disk::of(&files.map(|(path, text)| disk::file(Path::new(path), 0o600, text)));
        set(Tool::K3s, &mut disk, "node-name", vec!["new".into()]).unwrap();

        let Service { config, unit, .. } = service(Tool::K3s, &disk).unwrap();
        assert_eq!(config.values("node-name"), ["new"]);
        assert!(config.is_on("debug") && config.is_on("selinux") && unit.environment["A"] == "1");
        assert_eq!(
            (config.value("server"), config.value("node-label")),
            (Some("https://a:6443"), Some("a=b"))
        );
        assert_eq!(
            disk.text(Path::new(files[2].0)).unwrap().unwrap(),
            "# Rack 4\r\nnode-label:\r\n- a=b\r\n"
        );
    }
}
