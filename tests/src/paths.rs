//! Where the lab finds its own files and the programs under test.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// A path in the source tree, such as `examples/rejoin.yaml`.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// The text of a file in `examples/`.
pub fn example(name: &str) -> Result<String> {
    let path = repository("examples").join(name);
    std::fs::read_to_string(&path).with_context(|| format!("could not read {}", path.display()))
}

pub(crate) fn asset(path: &str) -> PathBuf {
    repository("tests/lab").join(path)
}

/// Cargo puts programs in `target/PROFILE`, and test executables one level below.
pub fn built_program(name: &str) -> Result<PathBuf> {
    let this = env::current_exe()?;
    let found =
        this.ancestors().skip(1).take(2).map(|dir| dir.join(name)).find(|path| path.is_file());
    found.with_context(|| {
        format!("{name} is not beside {}; run `cargo build --workspace` first", this.display())
    })
}
