//! The steps that the agent knows how to do by itself.
//!
//! Each runs as a hook does: in a unit of its own, where this program is started again. It therefore outlives the
//! agent, which a package may restart. Each must be safe to repeat after a power cut.

mod certificates;
mod needed;
mod network;
mod packages;
mod upgrade;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use async_trait::async_trait;
use noderoll_proto::terminal::say;
use noderoll_proto::v1::built_in_call::Call;
use noderoll_proto::v1::{self, built_in};
use prost::Message;

use crate::host::{self, boot, files, state};

/// These files are in the step's directory of the journal.
const CALL: &str = "call";
const FAILURE: &str = "failure";
const UNKNOWN: &str = "this agent does not know that step; upgrade it with `noderoll install`";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Needed,
    Unneeded,
}

impl Need {
    fn when(is_needed: bool) -> Self {
        if is_needed { Self::Needed } else { Self::Unneeded }
    }
}

#[async_trait]
trait Step: Sync {
    /// Changes nothing, and says in a line what the step would do. It fails if the step could not work.
    async fn preview(&self) -> Result<String>;

    /// Does what can be done while the node serves.
    async fn prepare(&self) -> Result<Need>;

    /// Makes the change, and prints what changed. It may not have been prepared, and may have nothing to do.
    async fn apply(&self) -> Result<()>;
}

fn step(step: &v1::BuiltIn) -> Result<&dyn Step> {
    Ok(match step.step.as_ref().context(UNKNOWN)? {
        built_in::Step::Network(step) => step,
        built_in::Step::Packages(step) => step,
        built_in::Step::UpgradeKubernetes(step) => step,
        built_in::Step::RenewCertificates(step) => step,
    })
}

pub async fn preview(of: &v1::BuiltIn) -> Result<v1::Preview> {
    Ok(v1::Preview { summary: step(of)?.preview().await? })
}

/// Stores an encoded call in `directory`, and returns the shell command that makes it.
pub fn command_line(call: &[u8], directory: &Path) -> Result<String> {
    files::replace(&directory.join(CALL), call, 0o600)?;
    let program = host::own_program()?;
    let (state, directory) =
        (state::path("").display().to_string(), directory.display().to_string());
    Ok(shlex::try_join([program.as_str(), "--state-dir", &state, "built-in", &directory])?)
}

/// Why the call in `directory` failed, if it did.
pub fn failure(directory: &Path) -> Result<Option<String>> {
    files::read_text(directory.join(FAILURE))
}

/// Makes the call that is stored in `directory`.
pub async fn run(directory: &Path) -> Result<Need> {
    let call = v1::BuiltInCall::decode(&*fs::read(directory.join(CALL))?)?;
    let result = perform(call).await;
    if let Err(cause) = &result {
        // On a full disk the message is lost, and the exit status is left.
        let _ = fs::write(directory.join(FAILURE), format!("{cause:#}"));
    }
    result
}

async fn perform(call: v1::BuiltInCall) -> Result<Need> {
    match call.call.context(UNKNOWN)? {
        Call::Test(tests) => needed::any_holds(&tests).await.map(Need::when),
        Call::Prepare(preparation) => {
            let mut is_needed = false;
            for it in &preparation.steps {
                is_needed |= step(it)?.prepare().await? == Need::Needed;
            }
            // This is asked in any case, so that a host that has no way to say fails before its drain.
            if preparation.reboot_if_required && boot::reboot_is_required().await? {
                say("the OS asks for a reboot");
                is_needed = true;
            }
            Ok(Need::when(is_needed))
        }
        Call::Apply(it) => step(&it)?.apply().await.map(|()| Need::Needed),
    }
}
