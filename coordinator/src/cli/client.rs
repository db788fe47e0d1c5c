//! Reaching the coordinator as an operator.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use noderoll_proto::v1::operator_client::OperatorClient;
use noderoll_proto::{Exit, Exiting, tls};
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::admin_file::AdminFile;
use crate::cluster::plainly;

/// A plan asks every host, and may wait for a cluster's first listing.
const CALL_DEADLINE: Duration = Duration::from_secs(10 * 60);
/// The plan or the status of the largest cluster.
const LARGEST_REPLY: usize = 256 << 20;

pub struct Coordinator {
    config: PathBuf,
}

impl Coordinator {
    pub fn at(config: PathBuf) -> Self {
        Self { config }
    }

    pub fn file(&self) -> Result<AdminFile> {
        AdminFile::read(&self.config)
    }

    pub async fn connect(&self) -> Result<OperatorClient<Channel>> {
        let hint = |cause| {
            Exit::BadInput.because(format!("{cause:#}; set NODEROLL_CONFIG to the admin.yaml in the coordinator's data directory"))
        };
        let file = self.file().map_err(hint)?;
        let mut failures = Vec::new();
        for address in &file.coordinators {
            let endpoint = (|| {
                anyhow::Ok(tls::endpoint(
                    &address.parse()?,
                    &file.authority,
                    &file.certificate,
                    &file.key,
                )?)
            })()
            .map_err(hint)?;
            match endpoint.timeout(CALL_DEADLINE).connect().await {
                Ok(channel) => {
                    return Ok(
                        OperatorClient::new(channel).max_decoding_message_size(LARGEST_REPLY)
                    );
                }
                Err(cause) => failures.push(format!("{address}: {}", plainly(&cause))),
            }
        }
        Err(anyhow!(
            "cannot reach the coordinator ({}); check that `noderoll serve` runs there",
            failures.join("; ")
        ))
    }
}

pub fn answer<T>(reply: Result<Response<T>, Status>) -> Result<T> {
    Ok(reply.map_err(Exiting::from)?.into_inner())
}
