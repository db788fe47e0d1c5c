//! The exit statuses of both programs.

use std::fmt;
use std::process::ExitCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    /// Failed or halted.
    Failed = 1,
    BadInput = 2,
    /// Refused, with nothing changed.
    Refused = 3,
    /// Waiting for a person.
    Waiting = 4,
    /// Finished, with nodes skipped or quarantined.
    Incomplete = 5,
}

/// An error that knows its exit status. Any other is [`Exit::Failed`].
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Exiting {
    pub exit: Exit,
    message: String,
}

impl Exit {
    pub fn because(self, message: impl fmt::Display) -> anyhow::Error {
        Exiting { exit: self, message: format!("{message:#}") }.into()
    }

    pub fn of(error: &anyhow::Error) -> Self {
        error.downcast_ref::<Exiting>().map_or(Self::Failed, |exiting| exiting.exit)
    }

    /// Ends `main`.
    pub fn conclude(result: anyhow::Result<Self>) -> ExitCode {
        let explain = |error: anyhow::Error| {
            crate::terminal::remark(format!("error: {error:#}"));
            Self::of(&error)
        };
        result.unwrap_or_else(explain).into()
    }

    pub fn from_number(number: u32) -> Self {
        let all = [Self::Done, Self::BadInput, Self::Refused, Self::Waiting, Self::Incomplete];
        all.into_iter().find(|exit| *exit as u32 == number).unwrap_or(Self::Failed)
    }
}

impl From<tonic::Status> for Exiting {
    fn from(status: tonic::Status) -> Self {
        // Only a status that the connection itself gave rise to has a source.
        let message = match anyhow::Chain::new(&status).skip(1).last() {
            Some(cause) => format!(
                "cannot reach the coordinator any more ({cause}); \
                 the command may have taken effect, so check that before you repeat it"
            ),
            None => status.message().to_owned(),
        };
        Self { exit: status.code().into(), message }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

impl From<tonic::Code> for Exit {
    fn from(code: tonic::Code) -> Self {
        use tonic::Code;
        match code {
            Code::Ok => Self::Done,
            Code::InvalidArgument | Code::NotFound => Self::BadInput,
            Code::FailedPrecondition | Code::PermissionDenied | Code::Unauthenticated => {
                Self::Refused
            }
            _ => Self::Failed,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;
    use tonic::transport::Endpoint;

    use super::*;
    use crate::v1::Nothing;
    use crate::v1::operator_client::OperatorClient;

    #[tokio::test]
    async fn a_call_that_is_cut_off_says_so_and_a_refusal_keeps_its_words() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = Endpoint::from_shared(format!("http://{}", listener.local_addr().unwrap()));
        let mut client = OperatorClient::new(endpoint.unwrap().connect().await.unwrap());
        // The listener goes too, or the client would connect again and wait.
        let dies = async move { listener.accept().await.unwrap().0.read_u8().await.unwrap() };
        let (called, _) = tokio::join!(client.renew(Nothing {}), dies);

        let cut_off = Exiting::from(called.unwrap_err());
        assert!(cut_off.message.starts_with("cannot reach the coordinator"), "{cut_off}");
        assert_eq!(cut_off.exit, Exit::Failed);
        let refusal = Exiting::from(tonic::Status::failed_precondition("w1 is held"));
        assert_eq!((refusal.exit, &*refusal.message), (Exit::Refused, "w1 is held"));
    }
}
