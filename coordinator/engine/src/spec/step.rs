//! One entry of `prepare`, `steps` or `undo`.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::built_in::{BuiltIn, NoSettings, Packages};
use super::network::Network;
use crate::HumanDuration;

pub(super) const REVERTS_AFTER: HumanDuration = HumanDuration::minutes(5);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Written", into = "Written")]
pub struct Step {
    pub kind: StepKind,
    timeout: Option<HumanDuration>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum StepKind {
    Run {
        program: Program,
        place: Place,
        rerunnable: bool,
        revert: Option<Revert>,
    },
    BuiltIn(BuiltIn),
    Reboot(Reboot),
    /// Cuts the power and restores it, through the cluster's fence agent.
    PowerCycle,
    /// Waits for `approve`, showing this text.
    Manual(String),
    /// Starts the program, if there is one, and waits for a fresh OS to enrol as this host.
    Reinstall(Option<Program>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenProgram", into = "WrittenProgram")]
pub enum Program {
    Hook(HookName),
    Script(String),
}

/// The name of a file in the hooks directory, and never a path out of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct HookName(String);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Place {
    #[default]
    Host,
    Coordinator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Reboot {
    IfRequired,
    Always,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
enum Power {
    Cycle,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Revert {
    pub program: Program,
    pub unless_reconnected_within: HumanDuration,
}

impl Step {
    pub(crate) fn reboot() -> Self {
        Self { kind: StepKind::Reboot(Reboot::Always), timeout: None }
    }

    /// `None` for a step that waits for a person.
    pub fn timeout(&self) -> Option<HumanDuration> {
        self.timeout.or(match self.kind {
            // Long enough for a distribution upgrade on a slow mirror, or a server's memory test.
            StepKind::Run { .. }
            | StepKind::BuiltIn(_)
            | StepKind::Reboot(_)
            | StepKind::PowerCycle => Some(HumanDuration::minutes(30)),
            StepKind::Reinstall(_) => Some(HumanDuration::minutes(120)),
            StepKind::Manual(_) => None,
        })
    }

    pub fn revert(&self) -> Option<&Revert> {
        match &self.kind {
            StepKind::Run { revert, .. } => revert.as_ref(),
            _ => None,
        }
    }

    pub fn arms_a_revert(&self) -> bool {
        self.revert().is_some() || self.network().is_some()
    }

    pub fn network(&self) -> Option<&Network> {
        if let Some(BuiltIn::Network(network)) = self.built_in() { Some(network) } else { None }
    }

    pub fn built_in(&self) -> Option<&BuiltIn> {
        if let StepKind::BuiltIn(built_in) = &self.kind { Some(built_in) } else { None }
    }

    /// Every program that the step may run, and where.
    pub fn programs(&self) -> impl Iterator<Item = (&Program, Place)> {
        let own = match &self.kind {
            StepKind::Run { program, place, .. } => Some((program, *place)),
            StepKind::Reinstall(program) => program.as_ref().map(|program| (program, Place::Host)),
            StepKind::BuiltIn(_)
            | StepKind::Reboot(_)
            | StepKind::PowerCycle
            | StepKind::Manual(_) => None,
        };
        own.into_iter().chain(self.revert().map(|revert| (&revert.program, Place::Host)))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            StepKind::Run { program, .. } => program.fmt(f),
            StepKind::BuiltIn(built_in) => write!(f, "step {}", built_in.name()),
            StepKind::Reboot(_) => f.write_str("the reboot"),
            StepKind::PowerCycle => f.write_str("the power cycle"),
            StepKind::Manual(text) => write!(f, "manual step {text:?}"),
            StepKind::Reinstall(_) => f.write_str("the reinstall"),
        }
    }
}

impl fmt::Display for Program {
    /// A script is not quoted, since it may hold a password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hook(name) => write!(f, "hook {name}"),
            Self::Script(_) => f.write_str("the script"),
        }
    }
}

impl HookName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for HookName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name.is_empty() || name.starts_with('.') || name.contains(['/', '\0']) {
            return Err(format!(
                "{name:?} is not a hook's name; name a file in /etc/noderoll/hooks, without a path"
            ));
        }
        Ok(Self(name))
    }
}

impl fmt::Display for HookName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    default,
    expecting = "a step, such as {hook: NAME}"
)]
struct Written {
    hook: Option<HookName>,
    run: Option<String>,
    reboot: Option<Reboot>,
    #[serde(skip_serializing_if = "Option::is_none")]
    power: Option<Power>,
    manual: Option<String>,
    reinstall: Option<WrittenProgram>,
    #[serde(skip_serializing_if = "Option::is_none")]
    packages: Option<Packages>,
    #[serde(skip_serializing_if = "Option::is_none")]
    upgrade_kubernetes: Option<NoSettings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    renew_certificates: Option<NoSettings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    network: Option<Network>,
    timeout: Option<HumanDuration>,
    run_on: Place,
    rerunnable: bool,
    revert: Option<WrittenRevert>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default, expecting = "{hook: NAME} or {run: SCRIPT}")]
pub(super) struct WrittenProgram {
    pub hook: Option<HookName>,
    pub run: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    expecting = "{hook: NAME, unlessReconnectedWithin: TIME}"
)]
struct WrittenRevert {
    hook: Option<HookName>,
    run: Option<String>,
    unless_reconnected_within: Option<HumanDuration>,
}

impl WrittenProgram {
    pub fn optional(self) -> Result<Option<Program>, &'static str> {
        match (self.hook, self.run) {
            (Some(_), Some(_)) => Err("give `hook` or `run`, not both"),
            (_, Some(script)) if script.trim().is_empty() => {
                Err("`run` is empty; give it a command")
            }
            (hook, script) => Ok(hook.map(Program::Hook).or(script.map(Program::Script))),
        }
    }
}

impl TryFrom<WrittenProgram> for Program {
    type Error = &'static str;

    fn try_from(written: WrittenProgram) -> Result<Self, Self::Error> {
        written.optional()?.ok_or("give `hook` or `run`")
    }
}

impl From<Program> for WrittenProgram {
    fn from(program: Program) -> Self {
        match program {
            Program::Hook(name) => Self { hook: Some(name), run: None },
            Program::Script(script) => Self { hook: None, run: Some(script) },
        }
    }
}

impl TryFrom<WrittenRevert> for Revert {
    type Error = &'static str;

    fn try_from(
        WrittenRevert { hook, run, unless_reconnected_within }: WrittenRevert,
    ) -> Result<Self, Self::Error> {
        let unless_reconnected_within = unless_reconnected_within.unwrap_or(REVERTS_AFTER);
        if unless_reconnected_within < HumanDuration::seconds(1) {
            return Err("`unlessReconnectedWithin` must be at least 1s");
        }
        Ok(Self { program: WrittenProgram { hook, run }.try_into()?, unless_reconnected_within })
    }
}

impl TryFrom<Written> for Step {
    type Error = &'static str;

    fn try_from(written: Written) -> Result<Self, Self::Error> {
        let Written {
            hook,
            run,
            reboot,
            power,
            manual,
            reinstall,
            packages,
            upgrade_kubernetes,
            renew_certificates,
            network,
            timeout,
            run_on: place,
            rerunnable,
            revert,
        } = written;
        if timeout.is_some_and(|timeout| timeout < HumanDuration::seconds(1)) {
            return Err("a step's `timeout` must be at least 1s");
        }
        if revert.is_some() && place == Place::Coordinator {
            return Err("`revert` is timed on the host, so it cannot go with `runOn: Coordinator`");
        }
        let program = WrittenProgram { hook, run }.optional()?;
        if program.is_none() && (rerunnable || revert.is_some() || place == Place::Coordinator) {
            return Err("`rerunnable`, `revert` and `runOn` go only with `hook` or `run`");
        }
        if matches!(program, Some(Program::Script(_))) && place == Place::Coordinator {
            return Err(
                "the coordinator runs only hooks installed on it; use `hook` in place of `run`",
            );
        }
        let revert = revert.map(Revert::try_from).transpose()?;
        let given = [
            program.map(|program| StepKind::Run { program, place, rerunnable, revert }),
            packages.map(BuiltIn::Packages).map(StepKind::BuiltIn),
            upgrade_kubernetes.map(|_| StepKind::BuiltIn(BuiltIn::UpgradeKubernetes)),
            renew_certificates.map(|_| StepKind::BuiltIn(BuiltIn::RenewCertificates)),
            network.map(BuiltIn::Network).map(StepKind::BuiltIn),
            reboot.map(StepKind::Reboot),
            power.map(|Power::Cycle| StepKind::PowerCycle),
            manual.map(StepKind::Manual),
            reinstall.map(WrittenProgram::optional).transpose()?.map(StepKind::Reinstall),
        ];
        let mut given = given.into_iter().flatten();
        let (Some(kind), None) = (given.next(), given.next()) else {
            return Err(
                "a step has exactly one kind, with its value, such as `packages: {}`, `reboot: Always` or `hook: NAME`",
            );
        };
        Ok(Self { kind, timeout })
    }
}

impl From<Step> for Written {
    fn from(step: Step) -> Self {
        let bare = Self { timeout: step.timeout, ..Self::default() };
        match step.kind {
            StepKind::Run { program, place, rerunnable, revert } => {
                let WrittenProgram { hook, run } = program.into();
                let revert = revert.map(|revert| {
                    let WrittenProgram { hook, run } = revert.program.into();
                    WrittenRevert {
                        hook,
                        run,
                        unless_reconnected_within: Some(revert.unless_reconnected_within),
                    }
                });
                Self { hook, run, run_on: place, rerunnable, revert, ..bare }
            }
            StepKind::BuiltIn(BuiltIn::Packages(it)) => Self { packages: Some(it), ..bare },
            StepKind::BuiltIn(BuiltIn::UpgradeKubernetes) => {
                Self { upgrade_kubernetes: Some(NoSettings {}), ..bare }
            }
            StepKind::BuiltIn(BuiltIn::RenewCertificates) => {
                Self { renew_certificates: Some(NoSettings {}), ..bare }
            }
            StepKind::BuiltIn(BuiltIn::Network(it)) => Self { network: Some(it), ..bare },
            StepKind::Reboot(when) => Self { reboot: Some(when), ..bare },
            StepKind::PowerCycle => Self { power: Some(Power::Cycle), ..bare },
            StepKind::Manual(text) => Self { manual: Some(text), ..bare },
            StepKind::Reinstall(program) => {
                Self { reinstall: Some(program.map(Into::into).unwrap_or_default()), ..bare }
            }
        }
    }
}
