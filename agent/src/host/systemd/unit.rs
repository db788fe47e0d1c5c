//! A systemd service as its files define it: the command line and the environment that it starts with.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::syntax::{self, Word};
use crate::disk::Disk;

/// In systemd's order of precedence.
const UNIT_DIRS: [&str; 5] = [
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];

/// It holds for the first start or the last alone, so it is no part of the host's settings.
const PASSING_DROP_IN: &str = "zz-noderoll.conf";

pub struct Unit {
    /// Without `.service`.
    pub name: String,
    /// The unit file, then its drop-ins, each with its text.
    pub files: Vec<(PathBuf, String)>,
    environment_files: Vec<PathBuf>,
    pub environment: BTreeMap<String, String>,
    /// `ExecStart`, expanded. The words that one `$VARIABLE` gave share a span.
    pub command: Vec<Word>,
    /// Which of `files` has the command.
    command_file: usize,
}

/// The services whose names start with `prefix`.
pub fn names(disk: &Disk, prefix: &str) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for directory in UNIT_DIRS {
        for path in disk.list(Path::new(directory))? {
            let name = crate::system::file_name(&path).strip_suffix(".service");
            names.extend(name.filter(|name| name.starts_with(prefix)).map(str::to_owned));
        }
    }
    Ok(names)
}

impl Unit {
    pub fn load(disk: &Disk, name: &str) -> Result<Self> {
        let files = files(disk, name)?;
        let (mut command, mut command_file) = (Vec::new(), 0);
        let (mut environment, mut environment_files) = (BTreeMap::new(), Vec::new());
        for (index, (_, text)) in files.iter().enumerate() {
            for directive in syntax::directives(text) {
                let mut words = directive.words();
                words.iter_mut().for_each(|word| word.text = specifiers(&word.text, name));
                match directive.key.as_str() {
                    "ExecStart" => (command, command_file) = (words, index),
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

    /// The name that systemctl takes.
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

    /// The environment files that are this unit's alone, unlike `/etc/environment`.
    pub fn own_environment_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.environment_files
            .iter()
            .filter(|path| crate::system::file_name(path).starts_with(&self.name))
    }

    /// The file with the command, and its text without these words.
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

    pub fn passing_drop_in(&self) -> PathBuf {
        format!("/run/systemd/system/{}.d/{PASSING_DROP_IN}", self.service()).into()
    }

    /// A drop-in that adds arguments. The others stay as written, so no variable's secret is spelt out.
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
    let (mut main, mut drop_ins) = (None, BTreeMap::new());
    for directory in UNIT_DIRS.iter().rev() {
        let path = PathBuf::from(format!("{directory}/{name}.service"));
        main = disk.text(&path)?.map(|text| (path, text)).or(main);
        for path in disk.list(Path::new(&format!("{directory}/{name}.service.d")))? {
            let file_name = crate::system::file_name(&path).to_owned();
            if file_name.ends_with(".conf") && file_name != PASSING_DROP_IN {
                let text = disk.text(&path)?.unwrap_or_default();
                drop_ins.insert(file_name, (path, text));
            }
        }
    }
    Ok(main.into_iter().chain(drop_ins.into_values()).collect())
}

fn specifiers(text: &str, name: &str) -> String {
    let expand = |part: &str| {
        let part = part.replace("%N", name).replace("%p", name);
        let part = part.replace("%n", &format!("{name}.service"));
        part.replace("%H", &crate::facts::hostname())
    };
    text.split("%%").map(expand).collect::<Vec<_>>().join("%")
}

/// `$NAME` alone gives any number of words, and `${NAME}` a part of one.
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
