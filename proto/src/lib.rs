//! The gRPC contracts of noderoll, and the little that its two programs share.

mod address;
mod exit;
pub mod files;
mod redacted;
pub mod tls;
mod token;

pub use address::{Address, BadAddress};
pub use exit::Exit;
pub use token::{BadToken, Token};

/// The messages and services of `noderoll/v1/*.proto`.
#[expect(clippy::large_enum_variant, reason = "generated code")]
pub mod v1 {
    tonic::include_proto!("noderoll.v1");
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

/// Makes text from a host or a cluster safe to print: control characters cannot reach the terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_sequences_are_shown_and_not_obeyed() {
        assert_eq!(super::printable("a\x1b[2J\rb\tü\n"), "a\\u{1b}[2J\\rb\tü\n");
    }
}
