//! `needed`: how a host says whether a rollout is for it.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::step::{HookName, Program, WrittenProgram};
use crate::HumanDuration;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenNeeded", into = "WrittenNeeded")]
pub enum Needed {
    /// Exit 0: change this node. Exit 1: it needs nothing.
    Program(Program),
    Tests(Tests),
}

/// A host needs the change if any of these holds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tests {
    pub uptime_over: Option<HumanDuration>,
    pub reboot_required: bool,
    pub certificates_expire_within: Option<HumanDuration>,
}

impl Needed {
    pub fn program(&self) -> Option<&Program> {
        if let Self::Program(program) = self { Some(program) } else { None }
    }
}

impl fmt::Display for Tests {
    /// Says that none of them holds.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let facts = [
            self.uptime_over.map(|time| format!("it has not been up for {time}")),
            self.reboot_required.then(|| "no reboot is due".into()),
            self.certificates_expire_within
                .map(|time| format!("no certificate expires within {time}")),
        ];
        f.write_str(&facts.into_iter().flatten().collect::<Vec<_>>().join(", and "))
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    default,
    expecting = "a test, such as {uptimeOver: 720h} or {hook: NAME}"
)]
struct WrittenNeeded {
    hook: Option<HookName>,
    run: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    uptime_over: Option<HumanDuration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reboot_required: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    certificates_expire_within: Option<HumanDuration>,
}

impl TryFrom<WrittenNeeded> for Needed {
    type Error = &'static str;

    fn try_from(written: WrittenNeeded) -> Result<Self, Self::Error> {
        let WrittenNeeded { hook, run, uptime_over, reboot_required, certificates_expire_within } =
            written;
        if reboot_required == Some(false) {
            return Err("`rebootRequired` can only be `true`; leave it out otherwise");
        }
        let reboot_required = reboot_required.is_some();
        let tests = Tests { uptime_over, reboot_required, certificates_expire_within };
        match (WrittenProgram { hook, run }.optional()?, tests != Tests::default()) {
            (Some(program), false) => Ok(Self::Program(program)),
            (None, true) => Ok(Self::Tests(tests)),
            _ => Err(
                "give `hook` or `run`, or else any of `uptimeOver`, `rebootRequired` and `certificatesExpireWithin`",
            ),
        }
    }
}

impl From<Needed> for WrittenNeeded {
    fn from(needed: Needed) -> Self {
        match needed {
            Needed::Program(program) => {
                let WrittenProgram { hook, run } = program.into();
                Self { hook, run, ..Self::default() }
            }
            Needed::Tests(Tests { uptime_over, reboot_required, certificates_expire_within }) => {
                let reboot_required = reboot_required.then_some(true);
                Self { uptime_over, reboot_required, certificates_expire_within, ..Self::default() }
            }
        }
    }
}
