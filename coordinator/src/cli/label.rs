//! `label`.

use anyhow::Result;
use clap::Args;
use noderoll_proto::{Exit, v1};

use super::client::{Remote, print_reply};

#[derive(Args)]
pub struct Label {
    /// The host's id or hostname, or its Node's name
    host: String,
    /// KEY=VALUE sets a label, and KEY- removes one
    #[arg(value_name = "CHANGE", required = true)]
    changes: Vec<String>,
}

impl Label {
    pub async fn run(self, remote: &Remote) -> Result<Exit> {
        let mut request = v1::LabelRequest { host: self.host, ..Default::default() };
        for change in &self.changes {
            if let Some((key, value)) = change.split_once('=') {
                request.set.insert(key.into(), value.into());
            } else if let Some(key) = change.strip_suffix('-') {
                request.remove.push(key.into());
            } else {
                return Err(Exit::BadInput.because(format!(
                    "{change} is not a change of a label; write {change}=VALUE or {change}-"
                )));
            }
        }
        print_reply(remote.connect().await?.label_host(request).await)
    }
}
