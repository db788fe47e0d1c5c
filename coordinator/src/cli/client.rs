//! Reaching the coordinator as an operator.

use std::os::unix::fs::{MetadataExt, chown};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use noderoll_proto::terminal::{remark, say};
use noderoll_proto::v1::operator_client::OperatorClient;
use noderoll_proto::{Address, Exit, Exiting, tls, v1};
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::admin_file::AdminFile;

/// A plan asks every host, and may wait for a cluster's first listing.
const CALL_DEADLINE: Duration = Duration::from_secs(10 * 60);
/// This fits the plan or the status of the largest cluster.
const LARGEST_REPLY: usize = 256 << 20;

/// Where the coordinator is, and the file that holds the key for it.
#[derive(Clone)]
pub struct Remote {
    config: PathBuf,
    /// If there are any, these replace the addresses in the file.
    addresses: Vec<Address>,
}

impl Remote {
    pub fn at(config: PathBuf, addresses: Vec<Address>) -> Self {
        Self { config, addresses }
    }

    pub fn file(&self) -> Result<AdminFile> {
        let file = AdminFile::read(&self.config)?;
        let given: Vec<_> = self.addresses.iter().map(ToString::to_string).collect();
        Ok(if given.is_empty() { file } else { AdminFile { coordinators: given, ..file } })
    }

    pub async fn connect(&self) -> Result<OperatorClient<Channel>> {
        let hint = |cause| {
            Exit::BadInput.because(format!(
                "{cause:#}; set NODEROLL_CONFIG \
                 to the admin.yaml in the coordinator's data directory"
            ))
        };
        let file = self.file().map_err(hint)?;
        let endpoint = |address: &Address| {
            Ok(tls::endpoint(address, &file.authority, &file.certificate, &file.key)?
                .timeout(CALL_DEADLINE))
        };
        let check = |address: &String| anyhow::Ok(endpoint(&address.parse()?).map(drop)?);
        file.coordinators.iter().try_for_each(check).map_err(hint)?;
        if tls::has_expired(&file.certificate) {
            return Err(Exit::Refused.because(format!(
                "the certificate in {} has expired; ask an admin for another, \
                 or restart the coordinator to renew its admin.yaml",
                self.config.display()
            )));
        }
        let reached = tls::first_to_answer(&file.coordinators, endpoint).await;
        let (channel, _) =
            reached.map_err(|cause| anyhow!("{cause}; check that `noderoll serve` runs there"))?;
        let mut client = OperatorClient::new(channel).max_decoding_message_size(LARGEST_REPLY);
        self.renew(&mut client).await.map(|()| client)
    }

    /// Brings the file's certificate and CA up to date.
    pub async fn renew(&self, client: &mut OperatorClient<Channel>) -> Result<()> {
        let renewed = answer(client.renew(v1::Nothing {}).await)?;
        // An earlier CLI may have saved a certificate from the new CA, and not the CA itself.
        let knows_the_ca = ["", &self.file()?.authority].contains(&renewed.authority_pem.as_str());
        if !renewed.certificate_pem.is_empty() || !knows_the_ca {
            self.keep(renewed).unwrap_or_else(|cause| {
                remark(format!("warning: your certificate is due for renewal, but {cause:#}"))
            });
        }
        Ok(())
    }

    /// Saves a renewed certificate. The file keeps its owner, even if root is running the command.
    fn keep(&self, renewed: v1::NewUser) -> Result<()> {
        let path = std::fs::canonicalize(&self.config)?;
        let before = std::fs::metadata(&path)?;
        AdminFile::read(&path)?.with(renewed).save(&path)?;
        Ok(chown(&path, Some(before.uid()), None)?)
    }
}

pub fn print_reply(reply: Result<Response<v1::Reply>, Status>) -> Result<Exit> {
    say(answer(reply)?.message);
    Ok(Exit::Done)
}

pub fn answer<T>(reply: Result<Response<T>, Status>) -> Result<T> {
    Ok(reply.map_err(Exiting::from)?.into_inner())
}
