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
        Self { exit: status.code().into(), message: status.message().to_owned() }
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
