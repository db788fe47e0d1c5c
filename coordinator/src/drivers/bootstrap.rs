//! What a new machine runs to enroll.

use anyhow::Result;
use noderoll_engine::registry::Machine;
use noderoll_engine::spec::{Place, Program, Step};
use noderoll_proto::Token;
use serde::Serialize;
use serde_json::json;

const SCRIPT_PATH: &str = "/run/noderoll-enrol";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Bootstrap {
    coordinator: String,
    pub token: String,
    /// The machine runs this with `sh`, as root.
    pub script: String,
    /// This variant is for a host that outlives its machine, and so may still be enrolled as an
    /// earlier one.
    #[serde(skip)]
    pub script_for_used_host: String,
    cloud_init: String,
}

impl Bootstrap {
    pub fn new(machine: &Machine, coordinator: String, token: &Token) -> Result<Self> {
        let template = &machine.template_spec;
        let token = token.expose();
        let mut programs = template.steps.iter().flat_map(Step::programs);
        let has_scripts = programs.any(|found| matches!(found, (Program::Script(_), Place::Host)));
        let install = shlex::try_quote(&template.install_agent)?;
        let enroll = format!(
            "NODEROLL_TOKEN={token} noderoll-agent enroll --coordinator {}{}",
            shlex::try_quote(&coordinator)?,
            if has_scripts { " --allow-scripts" } else { "" }
        );
        // The script itself may be arriving on the standard input.
        let start = format!("#!/bin/sh\nset -eu\nsh -ec {install} </dev/null\n{enroll}");
        let script = format!("{start}\nsystemctl enable --now noderoll-agent\n");
        let script_for_used_host = format!(
            "{start} --force\nsystemctl enable noderoll-agent\nsystemctl restart noderoll-agent\n"
        );
        let files = [json!({"path": SCRIPT_PATH, "permissions": "0700", "content": script})];
        let config = json!({"hostname": machine.name, "write_files": files, "runcmd": [["sh", SCRIPT_PATH]]});
        let cloud_init = format!("#cloud-config\n{config}\n");
        Ok(Self { coordinator, token, script, script_for_used_host, cloud_init })
    }
}
