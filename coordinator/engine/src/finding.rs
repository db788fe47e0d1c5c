//! What a check finds: a reason not to go on, or something to know first.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::NodeName;

/// The checks that a waiver can name.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    BudgetNeverAllows,
    BudgetNeedsOperator,
    BudgetExhausted,
    OverlappingBudgets,
    UnmanagedPod,
    DaemonSet,
    EmptyDir,
    LocalData,
    SingleReplica,
    AllReplicasOnOneNode,
    SurgeRuledOut,
    FitsNowhere,
    ToleratesCordon,
    JobFails,
    NotMadeAgain,
    StuckPod,
    DaemonNotReady,
    RuleMatchesNothing,
    OtherNodeManager,
    StorageWithoutGate,
    VersionSkew,
    LoneEtcdMember,
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub check: String,
    pub severity: Severity,
    pub object: String,
    pub nodes: Vec<NodeName>,
    pub message: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Certain to stop the work.
    Blocker,
    Warning,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Blocker => "Blocker",
            Self::Warning => "Warning",
        })
    }
}

pub fn refusal(
    check: &str,
    object: impl ToString,
    message: impl Into<String>,
    remedy: impl Into<String>,
) -> Finding {
    Finding {
        check: check.to_owned(),
        severity: Severity::Blocker,
        object: object.to_string(),
        nodes: Vec::new(),
        message: message.into(),
        remedy: remedy.into(),
    }
}

pub fn warning(
    check: &str,
    object: impl ToString,
    message: impl Into<String>,
    remedy: impl Into<String>,
) -> Finding {
    Finding { severity: Severity::Warning, ..refusal(check, object, message, remedy) }
}
