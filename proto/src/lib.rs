//! The gRPC contracts of noderoll, and the little that its two programs share.

mod address;
mod codec;
mod exit;
pub mod files;
pub mod hooks;
pub mod manual;
mod redacted;
mod release;
pub mod terminal;
pub mod tls;
mod token;

pub use address::{Address, BadAddress};
pub use exit::{Exit, Exiting};
pub use terminal::printable;
pub use token::{BadToken, Token};

/// The messages and services of `noderoll/v1/*.proto`.
#[expect(clippy::large_enum_variant, reason = "generated code")]
pub mod v1 {
    tonic::include_proto!("noderoll.v1");
}

/// All of them as a `FileDescriptorSet`, for reflection.
pub const CONTRACTS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/contracts.bin"));

/// Of any one message to the coordinator or to an agent.
pub const LARGEST_MESSAGE: usize = 4 << 20;

/// A step's output is cut after this many bytes. `limit-output.sh` has the same number.
pub const MOST_OUTPUT: u64 = 8 << 20;

/// The exit status with which a built-in step says that its host needs nothing. No failure gives it.
pub const UNNEEDED: u8 = 10;

/// Whether a step may set this variable. Some would decide what the shell that starts a hook loads.
pub fn is_safe_variable(name: &str) -> bool {
    let is_plain = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let loads_code =
        ["LD_", "BASH_", "PYTHON", "PERL5", "RUBY"].iter().any(|prefix| name.starts_with(prefix))
            || ["ENV", "PATH", "SHELLOPTS", "PS4", "NODE_OPTIONS", "GCONV_PATH"].contains(&name);
    is_plain && !loads_code
}

/// The SHA-256 of `bytes`, in lower-case hex.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// `N` bytes from the system's secure generator.
pub fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let bytes = ring::rand::generate(&ring::rand::SystemRandom::new());
    bytes
        .map(|bytes| bytes.expose())
        .map_err(|_| std::io::Error::other("the system gave no random bytes"))
}
