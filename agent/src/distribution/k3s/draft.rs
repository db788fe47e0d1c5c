//! The service's files as they are to be.
//!
//! A flag is changed wherever it is given: in a file, on the command line or in a variable.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::config::{self, Keys, VARIABLES};
use super::flavor::Flavor;
use super::service::{Role, Service};
use crate::host::disk::{self, Disk};
use crate::host::systemd::syntax;

/// The name sorts last, so this file overrides the others.
const OUR_FILE: &str = "zz-noderoll.yaml";
/// This file holds lists that come from a peer. It is loaded just before `OUR_FILE`.
const IMPORTED_FILE: &str = "zz-noderoll-lent.yaml";

/// Edits a service's configuration in memory. Each edit reads the files again, so it sees the edits before it.
pub struct Draft {
    pub flavor: Flavor,
    pub disk: Disk,
    role: Option<Role>,
}

impl Draft {
    /// `role` picks the unit if the host has one for each role and uses neither.
    pub fn new(flavor: Flavor, role: Option<Role>, disk: Disk) -> Self {
        Self { flavor, disk, role }
    }

    pub fn find(&self) -> Result<Option<Service>> {
        Service::find(self.flavor, &self.disk, self.role)
    }

    pub fn service(&self) -> Result<Service> {
        self.find()?.with_context(|| format!("it has no {} service", self.flavor))
    }

    pub fn unset(&mut self, flag: &str) -> Result<()> {
        let Service { unit, config, .. } = self.service()?;
        for path in &config.files {
            self.remove_key(path, flag)?;
        }
        let given = config.arguments.iter().filter(|argument| argument.flag == flag);
        let words: Vec<_> = given.flat_map(|argument| argument.words.clone()).collect();
        if !words.is_empty() {
            let (path, text) = unit.without_words(&words)?;
            self.rewrite(path, |_| Ok(text))?;
        }
        if let Some((_, suffix)) = VARIABLES.iter().find(|(known, _)| *known == flag) {
            self.unset_variable(&self.flavor.variable(suffix))?;
        }
        ensure!(
            self.service()?.config.value(flag).is_none(),
            "{flag} is set in a file that other services share; move it to {}",
            config.main.display()
        );
        Ok(())
    }

    /// Sets the flag in noderoll's own drop-in. With `+` after its name, the values are added to those of other files.
    pub fn set(&mut self, flag: &str, values: Vec<String>) -> Result<()> {
        if !flag.ends_with('+') {
            self.unset(flag)?;
        }
        self.put(OUR_FILE, flag, values)
    }

    /// Drops some values of a list. The rest are appended to whatever the host that imports them has.
    pub fn retain(&mut self, flag: &str, keep: impl Fn(&str) -> bool) -> Result<()> {
        let mut values = self.service()?.config.values(flag).to_vec();
        if values.iter().all(|value| keep(value)) {
            return Ok(());
        }
        values.retain(|value| keep(value));
        self.unset(flag)?;
        if values.is_empty() {
            Ok(())
        } else {
            self.put(IMPORTED_FILE, &format!("{flag}+"), values)
        }
    }

    /// Takes a top-level key out of one YAML file.
    pub fn remove_key(&mut self, path: &Path, key: &str) -> Result<()> {
        self.rewrite(path, |text| without_key(path, text, key))
    }

    fn unset_variable(&mut self, variable: &str) -> Result<()> {
        let unit = self.service()?.unit;
        let sets_it =
            |line: &&str| line.split_once('=').is_some_and(|(name, _)| name.trim() == variable);
        for path in unit.own_environment_files() {
            self.rewrite(path, |text| {
                Ok(text.split_inclusive('\n').filter(|line| !sets_it(line)).collect())
            })?;
        }
        // An empty `Environment=` would clear the others too, so the variable stays, with no value.
        let empty = format!("{variable}=");
        for (path, _) in &unit.files {
            self.rewrite(path, |text| {
                let assigned = syntax::directives(text)
                    .into_iter()
                    .filter(|directive| directive.key == "Environment")
                    .flat_map(|directive| directive.words());
                let ours = assigned.filter(|word| word.text.starts_with(&empty));
                Ok(syntax::edit(text, ours.map(|word| (word.span, empty.clone())).collect()))
            })?;
        }
        Ok(())
    }

    fn put(&mut self, file: &str, key: &str, values: Vec<String>) -> Result<()> {
        let path = config::drop_in_dir(&self.service()?.config.main).join(file);
        let mut keys = config::parse(&path, &self.disk.text(&path)?.unwrap_or_default())?;
        keys.insert(key.to_owned(), values);
        let text = config::render("Written by noderoll when this host joined.", &keys);
        self.disk.put(disk::file(&path, disk::PRIVATE, text));
        Ok(())
    }

    fn rewrite(&mut self, path: &Path, change: impl FnOnce(&str) -> Result<String>) -> Result<()> {
        if let Some((file, before)) = self.disk.read(path)?.zip(self.disk.text(path)?) {
            let after = change(&before)?;
            if after != before {
                self.disk.put(disk::file(path, file.mode, after));
            }
        }
        Ok(())
    }
}

/// Cuts the key's lines out, which keeps the comments. If that breaks the file, as with JSON, it is rewritten whole.
fn without_key(path: &Path, text: &str, flag: &str) -> Result<String> {
    let matches = |key: &str| config::full_name(key.trim_end_matches('+')) == flag;
    let all = config::parse(path, text)?;
    let rest: Keys = all.clone().into_iter().filter(|(key, _)| !matches(key)).collect();
    if rest == all {
        return Ok(text.to_owned());
    }
    let mut within = false;
    let is_kept = |line: &&str| {
        let continues = line.starts_with([' ', '-', ']']) && !line.starts_with("---");
        let key = line.trim_start_matches('\u{feff}').split(':').next().unwrap_or_default();
        within = if continues { within } else { matches(key.trim().trim_matches(['"', '\''])) };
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
impl Draft {
    /// Returns a k3s host that has only these files.
    pub fn of(files: &[(&str, &str)]) -> Self {
        let file = |(path, text): &(&str, &str)| disk::file(Path::new(path), 0o600, *text);
        Self::new(Flavor::K3s, None, Disk::of(&files.iter().map(file).collect::<Vec<_>>()))
    }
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
        let mut draft = Draft::of(&files);
        draft.set("node-name", vec!["new".into()]).unwrap();

        let Service { config, unit, .. } = draft.service().unwrap();
        assert_eq!(config.values("node-name"), ["new"]);
        assert!(config.is_on("debug") && config.is_on("selinux") && unit.environment["A"] == "1");
        assert_eq!(
            (config.value("server"), config.value("node-label")),
            (Some("https://a:6443"), Some("a=b"))
        );
        assert_eq!(
            draft.disk.text(Path::new(files[2].0)).unwrap().unwrap(),
            "# Rack 4\r\nnode-label:\r\n- a=b\r\n"
        );
    }
}
