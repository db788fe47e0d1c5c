//! Values that are each well formed, yet impossible where they stand or together.

mod built_in;
mod cluster;
mod network;
mod pool;
mod power;
mod rollout;

pub(super) use self::cluster::cluster;
pub(super) use self::pool::{driver, pool, template};
pub(super) use self::rollout::rollout;

/// A mistake, and the keys that lead to it from `spec`.
pub(super) struct Problem {
    pub path: Vec<String>,
    pub message: String,
}

impl Problem {
    fn within(key: &str) -> impl Fn(Self) -> Self {
        move |Self { path, message }| Self { path: [vec![key.to_owned()], path].concat(), message }
    }
}

fn require(holds: bool, path: &[&str], message: impl Into<String>) -> Result<(), Problem> {
    if holds {
        return Ok(());
    }
    Err(Problem { path: path.iter().map(|&key| key.to_owned()).collect(), message: message.into() })
}

/// Kubernetes' rule for the name of a Node, with a limit on its length.
fn is_name(name: &str, longest: usize) -> bool {
    let is_part = |part: &str| {
        let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        !part.is_empty()
            && part.bytes().all(allowed)
            && !part.starts_with('-')
            && !part.ends_with('-')
    };
    name.len() <= longest && name.split('.').all(is_part)
}

/// Whether it can name a document, a credential or a user.
pub fn is_plain_name(name: &str) -> bool {
    is_name(name, 63)
}

pub(crate) fn is_node_name(name: &str) -> bool {
    is_name(name, 253)
}
