//! Reading a file of documents, and pointing at the line and column of a mistake.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{DeserializeOwned, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::{Error, Location, Spanned, UserMessageFormatter};

use super::tags::first_tag;
use super::validate::{self, Problem};
use super::{ClusterSpec, DriverSpec, INVENTORY, PoolSpec, RolloutSpec, TemplateSpec};
use crate::{ClusterName, DriverName, PoolName, RolloutName, TemplateName, text};

#[derive(Clone, Debug, PartialEq)]
pub enum Document {
    Cluster(ClusterName, Box<ClusterSpec>),
    Driver(DriverName, Box<DriverSpec>),
    Template(TemplateName, Box<TemplateSpec>),
    Pool(PoolName, Box<PoolSpec>),
    Rollout(RolloutName, Box<RolloutSpec>),
}

#[derive(Debug, thiserror::Error)]
#[error("{line}:{column}: {message}")]
pub struct BadFile {
    pub line: u64,
    pub column: u64,
    pub message: String,
}

/// Room for an override for every node of the largest cluster.
pub const LARGEST_FILE: usize = 2 << 20;
/// Stands for a value that the reader of `get -o yaml` may not see.
pub(super) const HIDDEN: &str = "(hidden by noderoll)";
const DEEPEST: usize = 64;
const MOST_ALIASES: usize = 10_000;
const MOST_DOCUMENTS: usize = 1000;
/// Counted with every alias expanded.
const MOST_VALUES: usize = 250_000;

/// Reads YAML or JSON. Each document comes after those that it needs.
pub fn read(text: &str) -> Result<Vec<Document>, BadFile> {
    if text.len() > LARGEST_FILE {
        let message = format!("the file is larger than {} MiB; split it", LARGEST_FILE >> 20);
        return Err(BadFile { line: 1, column: 1, message });
    }
    // YAML ends a line at a lone CR too.
    let text = &text.replace("\r\n", "\n").replace('\r', "\n");
    if let Some((line, column)) = first_tag(text) {
        let message = "YAML takes this `!` for a tag, and drops it; put the whole value in quotes";
        return Err(BadFile { line, column, message: message.into() });
    }
    if let Some((_, line)) = text.lines().zip(1..).find(|(line, _)| line.contains(HIDDEN)) {
        let message = "this value was hidden when the file was exported; write the real one, or ask an admin for the file";
        return Err(BadFile { line, column: 1, message: message.into() });
    }
    let outlines: Vec<Spanned<Outline>> =
        parse(text).map_err(|error| BadFile::from(error).or_tab(text).or_no_break_space(text))?;
    if outlines.is_empty() {
        return Err(BadFile {
            line: 1,
            column: 1,
            message: "there is no document in the file".into(),
        });
    }
    let mut documents = Vec::new();
    let mut names = BTreeSet::new();
    let lines: Vec<_> = text.split_inclusive('\n').collect();
    let start = |outline: &Spanned<Outline>| outline.defined.line().saturating_sub(1) as usize;
    for (index, outline) in outlines.iter().enumerate() {
        let own = start(outline)..outlines.get(index + 1).map_or(lines.len(), start);
        let alone =
            Excerpt { lines_before: own.start, text: lines.get(own).unwrap_or_default().concat() };
        let Envelope { kind, metadata: Metadata { name, .. }, .. } =
            alone.parse::<Envelope<IgnoredAny>>()?;
        let at_name = |message| BadFile::at(locate(outline, ["metadata", "name"]), message);
        if !validate::is_plain_name(&name) {
            return Err(at_name(format!(
                "{name:?} is not a name; use up to 63 lower-case letters, digits and dashes"
            )));
        }
        if !names.insert((kind, name.clone())) {
            return Err(at_name(format!("the file has two documents for {kind:?} {name}")));
        }
        let document = match kind {
            Kind::Cluster => Document::Cluster(
                name.into(),
                spec(&alone, outline, Some(Default::default()), validate::cluster)?,
            ),
            Kind::NodeDriver if name == INVENTORY => {
                return Err(at_name(format!("{name} is built in; choose another name")));
            }
            Kind::NodeDriver => Document::Driver(
                name.into(),
                spec(&alone, outline, Some(Default::default()), validate::driver)?,
            ),
            Kind::NodeTemplate => Document::Template(
                name.into(),
                spec(&alone, outline, Some(Default::default()), validate::template)?,
            ),
            Kind::NodePool => {
                Document::Pool(name.into(), spec(&alone, outline, None, validate::pool)?)
            }
            Kind::Rollout => Document::Rollout(
                name.into(),
                spec(&alone, outline, Some(Default::default()), validate::rollout)?,
            ),
        };
        documents.push((kind, document));
    }
    documents.sort_by_key(|(kind, _)| *kind);
    Ok(documents.into_iter().map(|(_, document)| document).collect())
}

fn spec<T: DeserializeOwned>(
    alone: &Excerpt,
    outline: &Spanned<Outline>,
    default: Option<T>,
    check: fn(&T) -> Result<(), Problem>,
) -> Result<Box<T>, BadFile> {
    let spec =
        alone.parse::<Envelope<T>>()?.spec.or(default).ok_or_else(|| {
            BadFile::at(outline.referenced, "this document needs a `spec`".into())
        })?;
    check(&spec).map_err(|Problem { path, message }| {
        BadFile::at(
            locate(outline, ["spec"].into_iter().chain(path.iter().map(String::as_str))),
            message,
        )
    })?;
    Ok(Box::new(spec))
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Error> {
    // One anchor may well serve every node of a cluster.
    let budget = serde_saphyr::budget! { max_depth: DEEPEST, max_aliases: MOST_ALIASES, max_documents: MOST_DOCUMENTS, max_nodes: MOST_VALUES, enforce_alias_anchor_ratio: false };
    serde_saphyr::from_multiple_with_options(text, serde_saphyr::options! { budget: budget })
}

/// The lines of one document. Each kind has its own type, so a document is read alone.
struct Excerpt {
    lines_before: usize,
    text: String,
}

impl Excerpt {
    /// A mistake is read again behind blank lines, so that every line number in its message is the file's.
    fn parse<T: DeserializeOwned>(&self) -> Result<T, BadFile> {
        one(&self.text).or_else(|_| one(&("\n".repeat(self.lines_before) + &self.text)))
    }
}

fn one<T: DeserializeOwned>(text: &str) -> Result<T, BadFile> {
    let first = parse(text)?.into_iter().next();
    first.ok_or_else(|| BadFile {
        line: 1,
        column: 1,
        message: "start each document on a line of its own".into(),
    })
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a document with `apiVersion`, `kind`, `metadata` and `spec`"
)]
struct Envelope<T> {
    #[serde(rename = "apiVersion")]
    _api_version: ApiVersion,
    kind: Kind,
    metadata: Metadata,
    spec: Option<T>,
}

#[derive(Deserialize)]
enum ApiVersion {
    #[serde(rename = "noderoll/v1")]
    V1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
enum Kind {
    Cluster,
    NodeDriver,
    NodeTemplate,
    NodePool,
    Rollout,
}

/// Labels and annotations are for the tools that pass these files around.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "{name: NAME}")]
struct Metadata {
    name: String,
    #[serde(rename = "labels")]
    _labels: Option<IgnoredAny>,
    #[serde(rename = "annotations")]
    _annotations: Option<IgnoredAny>,
}

impl BadFile {
    /// The parser blames the value before a line that is indented with a tab.
    fn or_tab(self, text: &str) -> Self {
        let tabbed = text.lines().zip(1..).find(|(line, number)| {
            *number >= self.line && line.trim_start_matches(' ').starts_with('\t')
        });
        match tabbed.filter(|_| self.message.contains("tab")) {
            Some((_, line)) => Self {
                line,
                column: 1,
                message: "this line is indented with a tab; YAML takes only spaces".into(),
            },
            None => self,
        }
    }

    /// It comes with text that was copied from a page, and looks like a space.
    fn or_no_break_space(self, text: &str) -> Self {
        let is_near = |(line, number): &(&str, u64)| {
            number.abs_diff(self.line) <= 1 && line.contains('\u{a0}')
        };
        let message = "this line has a no-break space; type a plain one in its place".into();
        text.lines().zip(1..).find(is_near).map_or(self, |(_, line)| Self {
            line,
            column: 1,
            message,
        })
    }

    fn at(location: Location, message: String) -> Self {
        Self { line: location.line().max(1), column: location.column().max(1), message }
    }
}

impl From<Error> for BadFile {
    fn from(error: Error) -> Self {
        use serde_saphyr::MessageFormatter;
        let unknown =
            |what, word: &str, known: &[&str]| match text::nearest(word, known.iter().copied()) {
                Some(near) => format!("unknown {what} `{word}`; did you mean `{near}`?"),
                None => format!("unknown {what} `{word}`; use one of {}", known.join(", ")),
            };
        let message = match error.without_snippet() {
            Error::SerdeUnknownField { field, expected, .. } => unknown("key", field, expected),
            Error::SerdeUnknownVariant { variant, expected, .. } if variant == "~" => {
                format!("this has no value; use one of {}", expected.join(", "))
            }
            Error::SerdeUnknownVariant { variant, expected, .. } => {
                unknown("value", variant, expected)
            }
            other => UserMessageFormatter.format_message(other).into_owned(),
        };
        Self::at(error.location().unwrap_or(Location::UNKNOWN), message)
    }
}

/// Where each value of a document stands, by key or by index.
#[derive(Default)]
struct Outline(Vec<(String, Spanned<Outline>)>);

/// The value at `path`, or the nearest one above it that was written.
fn locate<'a>(mut at: &Spanned<Outline>, path: impl IntoIterator<Item = &'a str>) -> Location {
    for key in path {
        let Some((_, below)) = at.value.0.iter().find(|(name, _)| name == key) else { break };
        at = below;
    }
    at.referenced
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! leaves {
    ($($visit:ident($($value:ty)?)),*) => {$(
        fn $visit<E>(self $(, _: $value)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    leaves!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str),
        visit_unit(),
        visit_none()
    );

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            self.0.push((self.0.len().to_string(), item));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(entry) = entries.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}
