//! `report`.

use anyhow::Result;
use clap::{Args, ValueEnum};
use noderoll_proto::terminal::{say, say_json};
use noderoll_proto::{Exit, v1};

use super::client::{Remote, answer};
use crate::report::{html, markdown};

#[derive(Args)]
pub struct Report {
    /// The rollout's name
    rollout: String,
    /// Report on this earlier run instead of the newest
    #[arg(long, value_name = "N")]
    run: Option<u32>,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "markdown")]
    output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    #[value(alias = "md", alias = "text")]
    Markdown,
    Json,
    /// A single, self-contained page
    Html,
}

impl Report {
    pub async fn run(self, remote: &Remote) -> Result<Exit> {
        let asked = v1::RunName { name: self.rollout, run: self.run };
        let report = answer(remote.connect().await?.get_report(asked).await)?;
        match self.output {
            Format::Markdown => say(markdown::text(&report)),
            Format::Json => say_json(&report)?,
            Format::Html => say(html::page(&report, html::Kind::Saved)),
        }
        Ok(Exit::Done)
    }
}
