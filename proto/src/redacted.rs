//! `Debug` for the messages that hold secrets: it shows their name alone.

use std::fmt;

use crate::v1;

macro_rules! redact {
    ($($message:ty),* $(,)?) => {$(
        impl fmt::Debug for $message {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($message)).finish_non_exhaustive()
            }
        }
    )*};
}

redact!(
    v1::ApplyRequest,
    v1::CredentialRequest,
    v1::Documents,
    v1::K3sInvitation,
    v1::NewToken,
    v1::EnrolRequest,
    v1::File,
    v1::Invitation,
    v1::invitation::Invitation,
    v1::KubeadmInvitation,
    v1::RancherInvitation,
    v1::Release,
    v1::ServerToken,
    v1::UploadCertificates
);
