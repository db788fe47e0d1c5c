//! The exit statuses of both programs.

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
