//! An agent's program, as it is sent to hosts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use noderoll_proto::sha256;

pub struct AgentProgram {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    pub sha256: String,
}

impl AgentProgram {
    /// Returns the programs by their architecture. With no `paths`, it reads the agent beside this program.
    pub fn read_all(paths: &[PathBuf]) -> Result<BTreeMap<&'static str, Self>> {
        if paths.is_empty() {
            let beside = std::env::current_exe()?.with_file_name("noderoll-agent");
            let read = Self::read(&beside).context("give the agent's program with --agent")?;
            return Ok([read].into());
        }
        let mut all = BTreeMap::new();
        for path in paths {
            let (architecture, program) = Self::read(path)?;
            if let Some(other) = all.insert(architecture, program) {
                let (one, other) = (other.path.display(), path.display());
                bail!(
                    "{one} and {other} are both for {architecture}; give one --agent for each architecture"
                );
            }
        }
        Ok(all)
    }

    fn read(path: &Path) -> Result<(&'static str, Self)> {
        let name = path.display();
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {name}"))?;
        let architecture = architecture(&bytes).with_context(|| {
            format!("{name} is not a program for a Kubernetes host; give noderoll-agent itself, and not a package")
        })?;
        Ok((architecture, Self { path: path.to_owned(), sha256: sha256(&bytes), bytes }))
    }
}

/// Reads the byte order and the machine from an ELF header, and returns the name that Kubernetes uses.
fn architecture(program: &[u8]) -> Option<&'static str> {
    let header = program.strip_prefix(b"\x7fELF")?;
    let is_little_endian = *header.get(1)? == 1;
    let machine = header.get(14..16)?.try_into().ok()?;
    let machine =
        if is_little_endian { u16::from_le_bytes(machine) } else { u16::from_be_bytes(machine) };
    match (machine, is_little_endian) {
        (62, true) => Some("amd64"),
        (183, true) => Some("arm64"),
        (40, true) => Some("arm"),
        (21, true) => Some("ppc64le"),
        (243, true) => Some("riscv64"),
        (22, false) => Some("s390x"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_architecture_comes_from_the_header() {
        let own = std::fs::read("/bin/sh").unwrap();
        let with =
            |order: u8, machine: [u8; 2]| [&own[..5], &[order], &own[6..18], &machine].concat();
        assert!(architecture(&own).is_some());
        assert_eq!(architecture(&with(1, [183, 0])), Some("arm64"));
        assert_eq!(architecture(&with(2, [0, 22])), Some("s390x"));
        assert_eq!(architecture(&with(2, [0, 21])), None);
        assert_eq!(architecture(&own[..19]), None);
        assert_eq!(architecture(b"!<arch>\ndebian-binary   0"), None);
    }
}
