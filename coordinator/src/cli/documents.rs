//! `get -o yaml`.

use anyhow::Result;
use noderoll_proto::Exit;
use noderoll_proto::terminal::say;
use noderoll_proto::v1::{DocumentRequest, document_request::Kind};

use super::client::{Remote, answer};

pub async fn print(remote: &Remote, kind: Kind, name: Option<String>) -> Result<Exit> {
    let request = DocumentRequest { kind: kind.into(), name };
    let yaml = answer(remote.connect().await?.get_documents(request).await)?.yaml;
    // Only the last line break goes, since the blank lines that end a script are part of it.
    if let Some(lines) = yaml.strip_suffix('\n') {
        say(lines);
    }
    Ok(Exit::Done)
}
