//! What differs between k3s and RKE2, which embeds k3s under its own name.

use std::fmt;
use std::path::PathBuf;

use noderoll_proto::v1::Distribution;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    K3s,
    Rke2,
}

impl Flavor {
    pub const ALL: [Self; 2] = [Self::K3s, Self::Rke2];

    /// Returns the name of its program, which is also in its paths and units.
    pub fn name(self) -> &'static str {
        match self {
            Self::K3s => "k3s",
            Self::Rke2 => "rke2",
        }
    }

    pub fn distribution(self) -> Distribution {
        match self {
            Self::K3s => Distribution::K3s,
            Self::Rke2 => Distribution::Rke2,
        }
    }

    pub fn variable(self, suffix: &str) -> String {
        format!("{}_{suffix}", self.name().to_uppercase())
    }

    pub fn config_dir(self) -> PathBuf {
        format!("/etc/rancher/{self}").into()
    }

    pub fn default_data_dir(self) -> PathBuf {
        format!("/var/lib/rancher/{self}").into()
    }

    /// k3s has a script for each unit, and RKE2 one for both.
    pub fn uninstall_script(self, unit: &str) -> String {
        format!("{}-uninstall.sh", if self == Self::K3s { unit } else { self.name() })
    }

    pub fn install_paths(self) -> [PathBuf; 3] {
        let fallback = match self {
            Self::K3s => "/opt/bin",
            Self::Rke2 => "/opt/rke2/bin",
        };
        ["/usr/local/bin", fallback, "/usr/bin"].map(|dir| format!("{dir}/{self}").into())
    }
}

impl fmt::Display for Flavor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
