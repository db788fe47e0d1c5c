//! Edits the list of nodes in `cluster.yml` as text, so that all else stays byte for byte.
//!
//! Every edit is parsed again, and refused unless it changed exactly what was meant.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Spanned};

use super::entry::{self, Entry};

const BYTE_ORDER_MARK: char = '\u{feff}';

/// A new host takes these keys from its peer. Labels and taints describe one machine, so they are
/// not copied.
const HOW_TO_CONNECT: [&str; 7] =
    ["user", "port", "docker_socket", "ssh_key", "ssh_key_path", "ssh_cert", "ssh_cert_path"];

#[derive(Clone)]
pub struct ClusterFile {
    text: String,
    settings: Value,
}

/// An entry's lines, and where they belong.
#[derive(Serialize, Deserialize)]
pub struct NodeEntryText {
    pub entry: Entry,
    lines: String,
    /// This is the address of the entry above it.
    below: Option<String>,
    /// This many comments and blank lines lie between the two.
    gap: usize,
}

impl ClusterFile {
    pub fn parse(text: String) -> Result<Self> {
        let settings: Value = parse(&text)?;
        ensure!(settings["nodes"].is_array(), "it has no list of `nodes`");
        Ok(Self { text, settings })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn settings(&self) -> &Value {
        &self.settings
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.items().iter().map(Entry::read)
    }

    /// Fails if some worker could not be taken out.
    pub fn check_editable(&self) -> Result<()> {
        let layout = self.layout()?;
        // Only an anchor can tie the rest of the file to an entry, and each trial parses all of it.
        let has_anchor = |lines: &Range<usize>| layout.join(lines.clone()).contains('&');
        for (item, lines) in self.items().iter().zip(&layout.entries) {
            if entry::is_worker_only(item) && has_anchor(lines) {
                self.take_out(&Entry::read(item).name)?;
            }
        }
        Ok(())
    }

    pub fn take_out(&self, name: &str) -> Result<(Self, NodeEntryText)> {
        let index = self.entries().position(|entry| entry.name == name);
        let index = index.with_context(|| format!("it has no entry for the node {name}"))?;
        ensure!(
            entry::is_worker_only(&self.items()[index]),
            "{name} has a role other than worker, and only workers can leave"
        );
        let layout = self.layout()?;
        let lines = layout.entries[index].clone();
        let text = layout.join(0..lines.start) + &layout.join(lines.end..layout.lines.len());
        let rest = Self::parse(text).ok().filter(|rest| rest.settings == self.without(index));
        let rest = rest.with_context(|| {
            format!(
                "other settings depend on the entry for {name}; \
                 define its YAML anchor outside `nodes`"
            )
        })?;
        let entry_text = NodeEntryText {
            entry: Entry::read(&self.items()[index]),
            below: index.checked_sub(1).map(|above| Entry::read(&self.items()[above]).address),
            gap: lines.start - layout.end_before(index),
            lines: layout.join(lines),
        };
        Ok((rest, entry_text))
    }

    /// Makes the entry of a new worker, which rke reaches in the same way as `peer`.
    pub fn new_entry(
        &self,
        peer: Option<&str>,
        name: &str,
        address: &str,
    ) -> Result<NodeEntryText> {
        let likeness = |item: &&Value| {
            (Some(Entry::read(item).name.as_str()) == peer, entry::is_worker_only(item))
        };
        let peer = self.items().iter().max_by_key(likeness).context("it lists no node")?;
        let indent = " ".repeat(self.layout()?.indent);
        let line_end = self.line_end();
        let mut fields = vec![
            format!("address: {}", scalar(address)),
            format!("hostname_override: {}", scalar(name)),
            "role: [worker]".to_owned(),
        ];
        for key in HOW_TO_CONNECT {
            fields.extend(entry::text(&peer[key]).map(|text| format!("{key}: {}", scalar(&text))));
        }
        Ok(NodeEntryText {
            entry: Entry { name: name.into(), address: address.into(), internal_address: None },
            lines: format!("{indent}- {}{line_end}", fields.join(&format!("{line_end}{indent}  "))),
            below: self.entries().last().map(|last| last.address),
            gap: 0,
        })
    }

    /// Puts an entry where it was, with the name and addresses of `wanted`.
    pub fn put_in(&self, entry_text: &NodeEntryText, wanted: &Entry) -> Result<Self> {
        for other in self.entries() {
            ensure!(other.name != wanted.name, "another entry is already called {}", other.name);
            ensure!(
                other.address != wanted.address && other.node_address() != wanted.node_address(),
                "the entry for {} already has the address {}",
                other.name,
                wanted.node_address()
            );
        }
        let (mut file, index) = self.paste(entry_text)?;
        if wanted.address != entry_text.entry.address {
            file = file.set(index, "address", &wanted.address)?;
        }
        if wanted.internal_address != entry_text.entry.internal_address {
            file = file.set(index, "internal_address", wanted.node_address())?;
        }
        if Entry::read(&file.items()[index]).name != wanted.name {
            file = file.set(index, "hostname_override", &wanted.name)?;
        }
        Ok(file)
    }

    fn paste(&self, entry_text: &NodeEntryText) -> Result<(Self, usize)> {
        let layout = self.layout()?;
        let (index, gap) = match &entry_text.below {
            None => (0, entry_text.gap),
            Some(address) => match self.entries().position(|entry| entry.address == *address) {
                Some(above) => (above + 1, entry_text.gap),
                None => (layout.entries.len(), 0),
            },
        };
        let start = layout.end_before(index);
        let gap = layout.lines[start..].iter().take(gap).take_while(|line| is_filler(line)).count();
        let mut text = layout.join(0..start + gap);
        for part in [&entry_text.lines, &layout.join(start + gap..layout.lines.len())] {
            if !part.is_empty() && !text.ends_with('\n') {
                text += self.line_end();
            }
            text += part;
        }
        let pasted = Self::parse(text).ok().filter(|pasted| {
            pasted.entries().nth(index).as_ref() == Some(&entry_text.entry)
                && pasted.without(index) == self.settings
        });
        let pasted = pasted.with_context(|| {
            format!(
                "the entry for {} no longer fits; restore the indentation and anchors of `nodes`",
                entry_text.entry.name
            )
        })?;
        Ok((pasted, index))
    }

    /// Replaces a value where it is written, or else adds its key after the address.
    fn set(&self, index: usize, key: &str, value: &str) -> Result<Self> {
        let mut expected = self.settings.clone();
        expected["nodes"][index][key] = value.into();
        let text = self.text.as_str();
        let written = scalar(value);
        let mut attempts = Vec::new();
        if let Some(old) = self.span(index, key)? {
            let quoted = text[old.clone()].starts_with(['"', '\'']);
            let new = if quoted { Value::from(value).to_string() } else { written.clone() };
            // Where a key has no value, the span lies just before its colon.
            let is_bare = old.is_empty() && text[old.end..].starts_with(':');
            attempts.push(if is_bare {
                (old.end..old.end + 1, format!(": {new}"))
            } else {
                (old, new)
            });
        }
        if let Some(address) = self.span(index, "address")? {
            let start = text[..address.start].rfind('\n').map_or(0, |at| at + 1);
            let end = text[start..].find(['\r', '\n']).map_or(text.len(), |at| start + at);
            let indent = " ".repeat(text[start..].find(|c| c != ' ' && c != '-').unwrap_or(0));
            attempts.push((end..end, format!("{}{indent}{key}: {written}", self.line_end())));
            attempts.push((address.end..address.end, format!(", {key}: {written}")));
        }
        for (old, new) in attempts {
            let edited = Self::parse([&text[..old.start], &new, &text[old.end..]].concat());
            if let Some(edited) = edited.ok().filter(|edited| edited.settings == expected) {
                return Ok(edited);
            }
        }
        bail!("cannot set `{key}` as the entry is written; give it a plain value of its own")
    }

    /// Returns the byte range of the value that an entry gives to `key`.
    fn span(&self, index: usize, key: &str) -> Result<Option<Range<usize>>> {
        #[derive(Deserialize)]
        struct Located {
            nodes: Vec<BTreeMap<String, Spanned<IgnoredAny>>>,
        }
        let located: Located = parse(&self.text)?;
        let skipped = self.text.len() - self.text.trim_start_matches(BYTE_ORDER_MARK).len();
        Ok(located.nodes.get(index).and_then(|item| {
            let span = item.get(key)?.referenced.span();
            let start = skipped + usize::try_from(span.byte_offset()?).ok()?;
            let range = start..start + usize::try_from(span.byte_len()?).ok()?;
            self.text.get(range.clone()).map(|_| range)
        }))
    }

    fn items(&self) -> &[Value] {
        self.settings["nodes"].as_array().map_or(&[], Vec::as_slice)
    }

    fn without(&self, index: usize) -> Value {
        let mut settings = self.settings.clone();
        settings["nodes"].as_array_mut().map(|items| items.remove(index));
        settings
    }

    fn line_end(&self) -> &'static str {
        if self.text.contains("\r\n") { "\r\n" } else { "\n" }
    }

    fn layout(&self) -> Result<Layout<'_>> {
        Layout::find(&self.text)
            .filter(|layout| layout.entries.len() == self.items().len())
            .context("write `nodes` as a list whose entries each begin a line with `-`")
    }
}

/// Which lines belong to which entry. A comment above an entry may head several, so it belongs to
/// none.
struct Layout<'a> {
    lines: Vec<&'a str>,
    /// The line that says `nodes:`.
    heading: usize,
    /// The column of the dashes.
    indent: usize,
    entries: Vec<Range<usize>>,
}

impl<'a> Layout<'a> {
    fn find(text: &'a str) -> Option<Self> {
        let lines: Vec<_> = text.split_inclusive('\n').collect();
        let depth = |line: &str| line.len() - line.trim_start_matches(' ').len();
        let heading = lines.iter().position(|line| {
            let key = line.trim_start_matches(BYTE_ORDER_MARK).split(':').next().unwrap_or(line);
            key.trim_end().trim_matches(['"', '\'']) == "nodes"
        })?;
        let indent = depth(lines[heading + 1..].iter().find(|line| !is_filler(line))?);
        let mut entries: Vec<Range<usize>> = Vec::new();
        for (number, line) in lines.iter().enumerate().skip(heading + 1) {
            if depth(line) == indent && line.split_whitespace().next() == Some("-") {
                entries.push(number..number + 1);
            } else if depth(line) > indent && !line.trim().is_empty() {
                if let Some(entry) = entries.last_mut() {
                    entry.end = number + 1;
                }
            } else if !is_filler(line) {
                break;
            }
        }
        Some(Self { lines, heading, indent, entries })
    }

    fn end_before(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(self.heading + 1, |above| self.entries[above].end)
    }

    fn join(&self, lines: Range<usize>) -> String {
        self.lines[lines].concat()
    }
}

fn is_filler(line: &str) -> bool {
    line.trim().is_empty() || line.trim_start().starts_with('#')
}

/// Formats `text` as YAML, with quotes only where it needs them.
fn scalar(text: &str) -> String {
    let plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-._/~".contains(c))
        && serde_saphyr::from_str::<Value>(text).is_ok_and(|read| read == text);
    if plain { text.to_owned() } else { Value::from(text).to_string() }
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        strict_booleans: true,
        // The lines around a mistake may hold a key or a password.
        with_snippet: false,
    };
    Ok(serde_saphyr::from_str_with_options(text.trim_start_matches(BYTE_ORDER_MARK), options)?)
}

#[cfg(test)]
mod tests;
