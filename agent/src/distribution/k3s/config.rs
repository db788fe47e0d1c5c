//! The effective configuration: the merged files, then the command line, with variables where both are silent.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use super::flavor::Flavor;
use crate::host::disk::Disk;
use crate::host::files::file_name;
use crate::host::systemd::unit::Unit;

const ALIASES: [(&str, &str); 5] =
    [("c", "config"), ("d", "data-dir"), ("i", "node-ip"), ("s", "server"), ("t", "token")];

/// These flags can also be set by a variable, whose name starts with `K3S_` or `RKE2_`.
pub const VARIABLES: [(&str, &str); 14] = [
    ("agent-token", "AGENT_TOKEN"),
    ("agent-token-file", "AGENT_TOKEN_FILE"),
    ("cluster-init", "CLUSTER_INIT"),
    ("data-dir", "DATA_DIR"),
    ("datastore-endpoint", "DATASTORE_ENDPOINT"),
    ("node-name", "NODE_NAME"),
    ("profile", "CIS_PROFILE"),
    ("resolv-conf", "RESOLV_CONF"),
    ("selinux", "SELINUX"),
    ("server", "URL"),
    ("token", "TOKEN"),
    ("token-file", "TOKEN_FILE"),
    ("vpn-auth", "VPN_AUTH"),
    ("vpn-auth-file", "VPN_AUTH_FILE"),
];

/// The values of each key. A scalar is a list of one.
pub type Keys = BTreeMap<String, Vec<String>>;

pub struct Argument {
    pub flag: String,
    pub value: String,
    /// The indexes of the words on the command line that gave it.
    pub words: Range<usize>,
}

pub struct Config {
    pub main: PathBuf,
    /// The files that exist, in the order of loading.
    pub files: Vec<PathBuf>,
    pub arguments: Vec<Argument>,
    pub flags: Keys,
}

impl Config {
    pub fn load(disk: &Disk, flavor: Flavor, unit: &Unit) -> Result<Self> {
        let arguments = arguments(&unit.words());
        let variable = |suffix| {
            unit.environment.get(&flavor.variable(suffix)).filter(|value| !value.is_empty())
        };
        let given = arguments.iter().find(|argument| argument.flag == "config");
        let main = variable("CONFIG_FILE").or(given.map(|argument| &argument.value));
        let main = main.map_or_else(|| flavor.config_dir().join("config.yaml"), PathBuf::from);

        let drop_ins = disk.list(&drop_in_dir(&main))?.into_iter().filter(|path| {
            let name = file_name(path).to_lowercase();
            name.ends_with(".yaml") || name.ends_with(".yml")
        });
        let mut files = Vec::new();
        let mut flags = Keys::new();
        for path in [main.clone()].into_iter().chain(drop_ins) {
            let Some(text) = disk.text(&path)? else { continue };
            for (key, values) in parse(&path, &text)? {
                let merged = flags.entry(full_name(key.trim_end_matches('+'))).or_default();
                if !key.ends_with('+') {
                    merged.clear();
                }
                merged.extend(values);
            }
            files.push(path);
        }
        for argument in &arguments {
            flags.entry(argument.flag.clone()).or_default().push(argument.value.clone());
        }
        for (flag, suffix) in VARIABLES {
            if let Some(value) = variable(suffix) {
                flags.entry(flag.to_owned()).or_insert_with(|| vec![value.clone()]);
            }
        }
        Ok(Self { main, files, arguments, flags })
    }

    pub fn values(&self, flag: &str) -> &[String] {
        self.flags.get(flag).map_or(&[], Vec::as_slice)
    }

    /// Returns the last value, which wins for a flag that takes only one.
    pub fn value(&self, flag: &str) -> Option<&str> {
        self.values(flag).last().map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn is_on(&self, flag: &str) -> bool {
        self.value(flag).is_some_and(|value| matches!(&*value.to_lowercase(), "true" | "t" | "1"))
    }

    /// Returns the token in `token-file`, or else the value of `token`.
    pub fn token(&self, disk: &Disk) -> Result<Option<String>> {
        let in_file =
            self.value("token-file").map(|path| disk.text(Path::new(path))).transpose()?;
        Ok(in_file.flatten().or_else(|| self.value("token").map(str::to_owned)))
    }

    /// Returns the value that `kubelet-arg` gives one of the kubelet's own flags.
    pub fn kubelet_flag(&self, flag: &str) -> Option<&str> {
        let mut given = self.values("kubelet-arg").iter().rev().map(|text| component_flag(text));
        given.find(|(name, _)| *name == flag).map(|(_, value)| value)
    }
}

/// Splits one item of `kubelet-arg`, or of a similar list, into its name and value.
pub fn component_flag(text: &str) -> (&str, &str) {
    let text = text.trim_start_matches('-');
    text.split_once('=').unwrap_or((text, ""))
}

pub fn drop_in_dir(main: &Path) -> PathBuf {
    main.with_added_extension("d")
}

/// Parses the flags among `words`. The `agent` and `server` subcommands take nothing else.
pub fn arguments(words: &[String]) -> Vec<Argument> {
    let mut arguments = Vec::new();
    let mut at = 0;
    while let Some(word) = words.get(at) {
        let flag = word.trim_start_matches('-');
        if flag == word {
            at += 1;
            continue;
        }
        // The value of an `-arg` flag is a flag of another program, so it may start with dashes.
        let is_value = |next: &&String| {
            flag.ends_with("-arg")
                || !next.starts_with('-') && !matches!(next.as_str(), "agent" | "server")
        };
        let (name, value, length) = match (flag.split_once('='), words.get(at + 1).filter(is_value))
        {
            (Some((name, value)), _) => (name, value, 1),
            (None, Some(next)) => (flag, next.as_str(), 2),
            (None, None) => (flag, "true", 1),
        };
        let words = at..at + length;
        arguments.push(Argument { flag: full_name(name), value: value.to_owned(), words });
        at += length;
    }
    arguments
}

pub fn full_name(flag: &str) -> String {
    ALIASES.iter().find(|(alias, _)| *alias == flag).map_or(flag, |(_, name)| name).to_owned()
}

/// An error gives only the line number, since the text there may be a token.
pub fn yaml(path: &Path, text: &str) -> Result<BTreeMap<String, Value>> {
    let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
    let mapping: Option<_> =
        serde_saphyr::from_str_with_options(text, options).map_err(|error| {
            let line = error.location().map_or(1, |place| place.line());
            anyhow!("{} is not a YAML mapping; fix line {line}", path.display())
        })?;
    Ok(mapping.unwrap_or_default())
}

pub fn parse(path: &Path, text: &str) -> Result<Keys> {
    let scalar = |value| match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    };
    let values = |value| match value {
        Value::Array(list) => list.into_iter().map(scalar).collect(),
        single => vec![scalar(single)],
    };
    Ok(yaml(path, text)?.into_iter().map(|(key, value)| (key, values(value))).collect())
}

pub fn render(comment: &str, keys: &Keys) -> String {
    let lines = keys.iter().map(|(key, values)| {
        let value = match values.as_slice() {
            [single] => Value::from(single.as_str()),
            several => Value::from(several),
        };
        let is_plain =
            key.chars().all(|letter| letter.is_ascii_alphanumeric() || "-+".contains(letter));
        let key = if is_plain { key.clone() } else { Value::from(key.as_str()).to_string() };
        format!("{key}: {value}\n")
    });
    format!("# {comment}\n{}", lines.collect::<String>())
}
