//! Writing a stored document as a file again, and showing how two differ.

use std::collections::VecDeque;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use similar::TextDiff;

use super::file::{Document, HIDDEN};
use super::is_secret_parameter;

/// Each default that is left out costs one reading of the whole spec, so a huge one keeps some.
const MOST_TRIES: usize = 1500;
/// A longer map or list, such as an override for each node, is not searched for defaults.
const MOST_ENTRIES: usize = 64;

/// Who a document is shown to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    /// An admin, or whoever applied it.
    Trusted,
    /// Every value that could hold a password is hidden from this one.
    Other,
}

impl Document {
    /// Leaves out the defaults. For a trusted reader, the text reads back as this document.
    pub fn to_yaml(&self, reader: Reader) -> Result<String, ExportError> {
        let mut value = self.to_value()?;
        if reader == Reader::Other {
            for pointer in secrets(&value) {
                replace(&mut value, &pointer, HIDDEN);
            }
        }
        yaml(&value)
    }

    /// The lines of a unified diff. No variable's value is in them, since plans end up in the logs of pipelines.
    pub fn diff(&self, after: &Self, reader: Reader) -> Result<Vec<String>, ExportError> {
        let (old, new) = (self.to_value()?, after.to_value()?);
        let shown = |value: &Value, changed: &str| {
            let mut shown = value.clone();
            for pointer in secrets(value) {
                let differs =
                    old.pointer(&pointer).is_some_and(|it| Some(it) != new.pointer(&pointer));
                match reader {
                    Reader::Trusted if !pointer.contains("/env/") && !is_power_secret(&pointer) => {
                    }
                    Reader::Trusted if differs => replace(&mut shown, &pointer, changed),
                    // To say which value differs would let this reader guess them one by one.
                    _ => replace(&mut shown, &pointer, HIDDEN),
                }
            }
            yaml(&shown)
        };
        let (before, after) = (shown(&old, HIDDEN)?, shown(&new, "(changed)")?);
        let diff =
            TextDiff::from_lines(&before, &after).unified_diff().context_radius(2).to_string();
        if diff.is_empty() && old != new {
            return Ok(vec!["Only hidden values differ.".into()]);
        }
        Ok(diff.lines().map(str::to_owned).collect())
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Cluster(..) => "Cluster",
            Self::Driver(..) => "NodeDriver",
            Self::Template(..) => "NodeTemplate",
            Self::Pool(..) => "NodePool",
            Self::Rollout(..) => "Rollout",
        }
    }

    fn to_value(&self) -> Result<Value, ExportError> {
        let (name, spec) = match self {
            Self::Cluster(name, spec) => (name.as_str(), without_defaults(spec)?),
            Self::Driver(name, spec) => (name.as_str(), without_defaults(spec)?),
            Self::Template(name, spec) => (name.as_str(), without_defaults(spec)?),
            Self::Pool(name, spec) => (name.as_str(), without_defaults(spec)?),
            Self::Rollout(name, spec) => (name.as_str(), without_defaults(spec)?),
        };
        let kind = self.kind();
        Ok(
            json!({"apiVersion": "noderoll/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}),
        )
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write the document as YAML: {0}")]
pub struct ExportError(String);

fn yaml(value: &Value) -> Result<String, ExportError> {
    serde_saphyr::to_string(value).map_err(|cause| ExportError(cause.to_string()))
}

/// A key holds a default if the spec reads the same without it. So no list of defaults can fall out of date.
fn without_defaults<T>(spec: &T) -> Result<Value, ExportError>
where
    T: Serialize + DeserializeOwned + PartialEq,
{
    let mut value = serde_json::to_value(spec).map_err(|cause| ExportError(cause.to_string()))?;
    let reads_the_same = |value: &Value| T::deserialize(value).is_ok_and(|read| read == *spec);
    let mut shorter = value.clone();
    drop_nulls(&mut shorter);
    if reads_the_same(&shorter) {
        value = shorter;
    }
    let mut unvisited = VecDeque::from([String::new()]);
    let mut tries = 0..MOST_TRIES;
    while let Some(parent) = unvisited.pop_front() {
        let children = children(&value, &parent);
        if children.len() > MOST_ENTRIES {
            continue;
        }
        for (key, pointer) in children {
            if tries.next().is_none() {
                return Ok(value);
            }
            let mut shorter = value.clone();
            let object = shorter.pointer_mut(&parent).and_then(Value::as_object_mut);
            if object.and_then(|it| it.remove(&key)).is_some() && reads_the_same(&shorter) {
                value = shorter;
            } else if let Some(unquoted) = with_number(&value, &pointer).filter(reads_the_same) {
                value = unquoted;
            } else {
                unvisited.push_back(pointer);
            }
        }
    }
    Ok(value)
}

/// An amount of nodes is stored as text, and people write it as a number.
fn with_number(value: &Value, pointer: &str) -> Option<Value> {
    let number: u64 = value.pointer(pointer)?.as_str()?.parse().ok()?;
    let mut changed = value.clone();
    *changed.pointer_mut(pointer)? = number.into();
    Some(changed)
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// The keys or indexes below a JSON pointer, each with its own pointer.
fn children(root: &Value, parent: &str) -> Vec<(String, String)> {
    let keys: Vec<_> = match root.pointer(parent) {
        Some(Value::Object(fields)) => fields.keys().cloned().collect(),
        Some(Value::Array(items)) => (0..items.len()).map(|index| index.to_string()).collect(),
        _ => Vec::new(),
    };
    let pointer = |key: &str| format!("{parent}/{}", key.replace('~', "~0").replace('/', "~1"));
    keys.into_iter().map(|key| (key.clone(), pointer(&key))).collect()
}

/// The pointers of the texts that could hold a password.
fn secrets(document: &Value) -> Vec<String> {
    // Whatever is passed on to a program, and whatever is below it.
    const PASSED_ON: [&str; 6] = ["env", "run", "installAgent", "extraArgs", "parameters", "hosts"];
    let (mut found, mut unvisited) = (Vec::new(), vec![("/spec".to_owned(), false)]);
    while let Some((pointer, is_passed_on)) = unvisited.pop() {
        for (key, child) in children(document, &pointer) {
            unvisited.push((child, is_passed_on || PASSED_ON.contains(&key.as_str())));
        }
        if let Some(Value::String(text)) = document.pointer(&pointer)
            && (is_passed_on || text.contains("://") && text.contains(['@', '?']))
        {
            found.push(pointer);
        }
    }
    found
}

fn is_power_secret(pointer: &str) -> bool {
    pointer.starts_with("/spec/power/")
        && pointer.rsplit('/').next().is_some_and(is_secret_parameter)
}

fn replace(document: &mut Value, pointer: &str, text: &str) {
    if let Some(value) = document.pointer_mut(pointer) {
        *value = text.into();
    }
}
