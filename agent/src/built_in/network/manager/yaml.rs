//! Editing a YAML file in place, so that its comments, order and quoting stay.
//!
//! Every scalar is read as a string, as netplan reads it.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, StructureStyle};

use crate::built_in::network::text::line_end;

#[derive(Default)]
struct Node {
    value: Value,
    span: Range<usize>,
    /// A mapping's keys and values in turn, or a sequence's items. An alias has none.
    children: Vec<Node>,
    is_block: bool,
}

pub fn read(text: &str) -> Result<Value> {
    Ok(parse(text)?.value)
}

/// Changes as little of `text` as it takes to read as `wanted`.
pub fn rewrite(text: &str, wanted: &Value) -> Result<String> {
    let mut editor = Editor { text, edits: Vec::new() };
    editor.node(&parse(text)?, wanted, None);
    editor.edits.sort_by_key(|(span, _)| span.start);
    let (mut edited, mut done) = (String::new(), 0);
    for (span, replacement) in &editor.edits {
        edited.extend([text.get(done..span.start).unwrap_or_default(), replacement]);
        done = span.end;
    }
    edited += &text[done..];
    ensure!(
        read(&edited).is_ok_and(|it| it == *wanted),
        "its other settings would change too, as through an anchor; write the link's own out in full"
    );
    Ok(edited)
}

fn parse(text: &str) -> Result<Node> {
    let mut anchors = HashMap::new();
    let mut open: Vec<(Node, usize)> = Vec::new();
    for event in Parser::new_from_str(text) {
        let (event, span) = event?;
        let span = span.byte_range().context("the parser gave no position");
        let (node, anchor) = match event {
            Event::Scalar(text, _, anchor, _) => {
                (Node { value: text.into(), span: span?, ..Node::default() }, anchor)
            }
            Event::Alias(anchor) => {
                let value = anchors.get(&anchor).cloned().unwrap_or_default();
                (Node { value, span: span?, ..Node::default() }, 0)
            }
            Event::SequenceStart(style, anchor, _) | Event::MappingStart(style, anchor, _) => {
                open.push((
                    Node {
                        span: span?,
                        is_block: style == StructureStyle::Block,
                        ..Node::default()
                    },
                    anchor,
                ));
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some((mut node, anchor)) = open.pop() else { bail!("it is not YAML") };
                let last = node.children.last().filter(|_| node.is_block);
                node.span.end = last.map_or(span?.end, |last| last.span.end);
                let values = node.children.iter().map(|it| it.value.clone());
                node.value = match event {
                    Event::SequenceEnd => values.collect(),
                    _ => node
                        .entries()
                        .map(|(key, value)| (key.name(), value.value.clone()))
                        .collect(),
                };
                (node, anchor)
            }
            _ => continue,
        };
        anchors.insert(anchor, node.value.clone());
        match open.last_mut() {
            Some((parent, _)) => parent.children.push(node),
            None => return Ok(node),
        }
    }
    Ok(Node::default())
}

impl Node {
    fn name(&self) -> &str {
        self.value.as_str().unwrap_or_default()
    }

    fn entries(&self) -> impl Iterator<Item = (&Self, &Self)> {
        self.children.iter().step_by(2).zip(self.children.iter().skip(1).step_by(2))
    }
}

struct Editor<'a> {
    text: &'a str,
    edits: Vec<(Range<usize>, String)>,
}

impl Editor<'_> {
    fn node(&mut self, node: &Node, wanted: &Value, key: Option<&Node>) {
        match (&node.value, wanted) {
            _ if node.value == *wanted => {}
            (Value::Object(_), Value::Object(wanted)) if self.can_edit_entries(node, wanted) => {
                self.mapping(node, wanted)
            }
            (Value::Array(_), Value::Array(wanted))
                if node.children.len() == wanted.len() && !wanted.is_empty() =>
            {
                node.children
                    .iter()
                    .zip(wanted)
                    .for_each(|(item, wanted)| self.node(item, wanted, None));
            }
            (Value::Array(old), Value::Array(wanted))
                if node.is_block && wanted.len() == old.len() + 1 =>
            {
                node.children
                    .iter()
                    .zip(wanted)
                    .for_each(|(item, wanted)| self.node(item, wanted, None));
                let dash = self.text[..node.children[0].span.start].rfind('-').unwrap_or_default();
                self.add_line(node, dash, &format!("- {}", flow(&wanted[old.len()])));
            }
            (Value::String(old), Value::String(new))
                if !old.is_empty() && self.text[node.span.clone()].contains(old) =>
            {
                let written = &self.text[node.span.clone()];
                let new = if written == old { flow(wanted) } else { written.replace(old, new) };
                self.edits.push((node.span.clone(), new));
            }
            _ => self.edits.push(match key {
                Some(key) => (key.span.end..node.span.end, format!(": {}", flow(wanted))),
                None => (node.span.clone(), flow(wanted)),
            }),
        }
    }

    /// An entry can be added or removed only where each has lines of its own.
    fn can_edit_entries(&self, node: &Node, wanted: &Map<String, Value>) -> bool {
        let mut removed = node.entries().filter(|(key, _)| !wanted.contains_key(key.name()));
        if node.is_block {
            return removed.all(|(key, _)| self.before(key.span.start).trim().is_empty());
        }
        removed.next().is_none() && node.entries().count() == wanted.len()
    }

    fn mapping(&mut self, node: &Node, wanted: &Map<String, Value>) {
        for (key, value) in node.entries() {
            if let Some(wanted) = wanted.get(key.name()) {
                self.node(value, wanted, Some(key));
            } else {
                let line = key.span.start - self.before(key.span.start).len();
                let start = line.saturating_sub(line_end(self.text).len());
                self.edits.push((start..self.end_of_line(value.span.end), String::new()));
            }
        }
        for (key, value) in wanted.iter().filter(|(key, _)| node.value.get(key).is_none()) {
            self.add_line(node, node.children[0].span.start, &format!("{key}: {}", flow(value)));
        }
    }

    /// Adds a line at the end of `node`, in the column of the position `aligned_with`.
    fn add_line(&mut self, node: &Node, aligned_with: usize, line: &str) {
        let (at, indent) =
            (self.end_of_line(node.span.end), " ".repeat(self.before(aligned_with).len()));
        self.edits.push((at..at, format!("{}{indent}{line}", line_end(self.text))));
    }

    fn before(&self, at: usize) -> &str {
        self.text[..at].rsplit('\n').next().unwrap_or_default()
    }

    fn end_of_line(&self, at: usize) -> usize {
        self.text[at..].find(['\r', '\n']).map_or(self.text.len(), |length| at + length)
    }
}

fn flow(value: &Value) -> String {
    let is_plain = |text: &str| {
        !text.is_empty()
            && text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-./_".contains(&it))
    };
    match value {
        Value::String(text) if is_plain(text) => text.clone(),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(flow).collect::<Vec<_>>().join(", "))
        }
        Value::Object(entries) => {
            let entries = entries
                .iter()
                .map(|(key, value)| format!("{}: {}", flow(&key.as_str().into()), flow(value)));
            format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}
