//! A systemd service as its files define it: the command line and the environment that it starts with.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::syntax::{self, Word};
use crate::host;
use crate::host::disk::Disk;
use crate::host::files::file_name;

/// These are in systemd's order of precedence.
const UNIT_DIRS: [&str; 5] = [
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];

/// This drop-in applies only while the host joins or leaves, so it is not read as part of the host's settings.
const TEMPORARY_DROP_IN: &str = "zz-noderoll.conf";

pub struct Unit {
    /// The name has no `.service` suffix.
    pub name: String,
    /// The unit file, then its drop-ins, each with its text.
    pub files: Vec<(PathBuf, String)>,
    environment_files: Vec<PathBuf>,
    pub environment: BTreeMap<String, String>,
    /// This is `ExecStart`, expanded. Words that came from one `$VARIABLE` share a span.
    pub command: Vec<Word>,
    /// The index in `files` of the file that has the command.
    command_file: usize,
}

/// Lists the services whose names start with `prefix`.
pub fn names(disk: &Disk, prefix: &str) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for directory in UNIT_DIRS {
        for path in disk.list(Path::new(directory))? {
            let name = file_name(&path).strip_suffix(".service");
            names.extend(name.filter(|name| name.starts_with(prefix)).map(str::to_owned));
        }
    }
    Ok(names)
}

impl Unit {
    pub fn load(disk: &Disk, name: &str) -> Result<Self> {
        let files = files(disk, name)?;
        let mut command = Vec::new();
        let mut command_file = 0;
        let mut environment = BTreeMap::new();
        let mut environment_files = Vec::new();
        for (index, (_, text)) in files.iter().enumerate() {
            for directive in syntax::directives(text) {
                let mut words = directive.words();
                words.iter_mut().for_each(|word| word.text = specifiers(&word.text, name));
                match directive.key.as_str() {
                    "ExecStart" => {
                        command = words;
                        command_file = index;
                    }
                    "Environment" if words.is_empty() => environment.clear(),
                    "Environment" => environment.extend(words.iter().filter_map(|word| {
                        word.text.split_once('=').map(|(name, value)| (name.into(), value.into()))
                    })),
                    "EnvironmentFile" if words.is_empty() => environment_files.clear(),
                    "EnvironmentFile" => {
                        let path = specifiers(directive.value.trim(), name);
                        environment_files.push(PathBuf::from(path.trim_start_matches('-')));
                    }
                    _ => {}
                }
            }
        }
        for path in &environment_files {
            environment.extend(syntax::variables(&disk.text(path)?.unwrap_or_default()));
        }
        let command = command.iter().flat_map(|word| expand(word, &environment)).collect();
        let name = name.to_owned();
        Ok(Self { name, files, environment_files, environment, command, command_file })
    }

    /// Returns the name that `systemctl` takes.
    pub fn service(&self) -> String {
        format!("{}.service", self.name)
    }

    pub fn is_enabled(&self) -> bool {
        Path::new("/etc/systemd/system/multi-user.target.wants").join(self.service()).is_symlink()
    }

    /// systemd keeps this link from when it starts a unit until that has stopped.
    pub fn is_running(&self) -> bool {
        Path::new(&format!("/run/systemd/units/invocation:{}", self.service())).is_symlink()
    }

    pub fn words(&self) -> Vec<String> {
        self.command.iter().map(|word| word.text.clone()).collect()
    }

    pub fn program(&self) -> &Path {
        let first = self.command.first().map_or("", |word| &word.text);
        Path::new(first.trim_start_matches(['-', '+', '!', ':']))
    }

    /// Returns the environment files that belong to this unit alone, unlike `/etc/environment`.
    pub fn own_environment_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.environment_files.iter().filter(|path| file_name(path).starts_with(&self.name))
    }

    /// Returns the file that has the command, and its text without the words at `indexes`.
    pub fn without_words(&self, indexes: &[usize]) -> Result<(&Path, String)> {
        let (path, text) = &self.files[self.command_file];
        let mut cuts: Vec<(Range<usize>, String)> = Vec::new();
        for (index, word) in self.command.iter().enumerate().filter(|(at, _)| indexes.contains(at))
        {
            let mut sharers = (0..).zip(&self.command).filter(|(_, other)| other.span == word.span);
            ensure!(
                sharers.all(|(at, _)| indexes.contains(&at)),
                "{} gives it in {}, among other arguments; move it to the configuration file",
                path.display(),
                &text[word.span.clone()],
            );
            let after_previous = self.command[index.saturating_sub(1)].span.end;
            if after_previous <= word.span.start {
                let has_comment = text[after_previous..word.span.start].contains(['#', ';']);
                let start = if has_comment { word.span.start } else { after_previous };
                cuts.push((start..word.span.end, String::new()));
            }
        }
        Ok((path, syntax::edit(text, cuts)))
    }

    pub fn temporary_drop_in(&self) -> PathBuf {
        format!("/run/systemd/system/{}.d/{TEMPORARY_DROP_IN}", self.service()).into()
    }

    /// Returns a drop-in that adds arguments. The existing ones stay unexpanded, since a variable may hold a secret.
    pub fn with_arguments(&self, arguments: &[String]) -> String {
        let mut spans: Vec<_> = self.command.iter().map(|word| word.span.clone()).collect();
        spans.dedup();
        let written =
            spans.into_iter().map(|span| self.files[self.command_file].1[span].to_owned());
        let words: Vec<_> =
            written.chain(arguments.iter().map(|word| syntax::quote(word))).collect();
        format!("[Service]\nExecStart=\nExecStart={}\n", words.join(" "))
    }
}

fn files(disk: &Disk, name: &str) -> Result<Vec<(PathBuf, String)>> {
    let mut main = None;
    let mut drop_ins = BTreeMap::new();
    for directory in UNIT_DIRS.iter().rev() {
        let path = PathBuf::from(format!("{directory}/{name}.service"));
        main = disk.text(&path)?.map(|text| (path, text)).or(main);
        for path in disk.list(Path::new(&format!("{directory}/{name}.service.d")))? {
            let base_name = file_name(&path).to_owned();
            if base_name.ends_with(".conf") && base_name != TEMPORARY_DROP_IN {
                let text = disk.text(&path)?.unwrap_or_default();
                drop_ins.insert(base_name, (path, text));
            }
        }
    }
    Ok(main.into_iter().chain(drop_ins.into_values()).collect())
}

fn specifiers(text: &str, name: &str) -> String {
    let expand = |part: &str| {
        let part = part.replace("%N", name).replace("%p", name);
        let part = part.replace("%n", &format!("{name}.service"));
        part.replace("%H", &host::hostname())
    };
    text.split("%%").map(expand).collect::<Vec<_>>().join("%")
}

/// `$NAME` alone expands to any number of words, and `${NAME}` to a part of one.
fn expand(word: &Word, environment: &BTreeMap<String, String>) -> Vec<Word> {
    let value = |name: &str| environment.get(name).map_or("", String::as_str);
    let in_place = |text| Word { text, span: word.span.clone() };
    if let Some(name) = word.text.strip_prefix('$').filter(|name| !name.starts_with(['{', '$'])) {
        return syntax::words(value(name), 0).into_iter().map(|part| in_place(part.text)).collect();
    }
    let substitute = |mut rest: &str| {
        let mut text = String::new();
        while let Some((before, (name, after))) =
            rest.split_once("${").and_then(|(before, open)| Some((before, open.split_once('}')?)))
        {
            text.extend([before, value(name)]);
            rest = after;
        }
        text + rest
    };
    vec![in_place(word.text.split("$$").map(substitute).collect::<Vec<_>>().join("$"))]
}
