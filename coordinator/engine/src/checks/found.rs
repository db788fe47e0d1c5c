//! The findings so far: one for each check and object, with every node on which it was seen.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use crate::NodeName;
use crate::finding::{Check, Finding, Severity};

pub(super) struct Found {
    /// The order in which the nodes go.
    turns: HashMap<NodeName, usize>,
    cases: BTreeMap<(Check, String), Cases>,
}

struct Cases {
    /// The gravest, and of those the one on the earliest node, speaks for the others.
    gravest: (Severity, usize),
    words: (String, String),
    nodes: BTreeMap<usize, NodeName>,
}

impl Found {
    pub fn among<'a>(nodes: impl Iterator<Item = &'a NodeName>) -> Self {
        Self { turns: nodes.cloned().zip(0..).collect(), cases: BTreeMap::new() }
    }

    /// `words` gives the message and the remedy.
    pub fn add(
        &mut self,
        severity: Severity,
        check: Check,
        object: &impl ToString,
        node: &NodeName,
        words: impl FnOnce() -> (String, String),
    ) {
        let turn = self.turns.get(node).copied().unwrap_or_default();
        let cases = self.cases.entry((check, object.to_string())).or_insert_with(|| Cases {
            gravest: (severity, turn),
            words: Default::default(),
            nodes: BTreeMap::new(),
        });
        if cases.nodes.is_empty() || (severity, turn) < cases.gravest {
            (cases.gravest, cases.words) = ((severity, turn), words());
        }
        cases.nodes.insert(turn, node.clone());
    }

    /// Blockers come first.
    pub fn without(self, waived: &BTreeSet<(Check, String)>) -> Vec<Finding> {
        let finding = |((check, object), cases): ((Check, String), Cases)| Finding {
            check: check.to_string(),
            severity: cases.gravest.0,
            object,
            nodes: cases.nodes.into_values().collect(),
            message: cases.words.0,
            remedy: cases.words.1,
        };
        let kept = self.cases.into_iter().filter(|(key, _)| !waived.contains(key));
        let mut findings: Vec<_> = kept.map(finding).collect();
        findings.sort_by_key(|finding| finding.severity);
        findings
    }
}
