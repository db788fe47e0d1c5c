//! Compiles the contracts with protox, so that no protoc is needed.

const CONTRACTS: [&str; 1] = ["noderoll/v1/agent.proto"];

/// Their derived `Debug` would print secrets; `src/redacted.rs` has the one they get.
const HOLD_SECRETS: [&str; 5] = [
    ".noderoll.v1.EnrolRequest",
    ".noderoll.v1.File",
    ".noderoll.v1.Invitation",
    ".noderoll.v1.KubeadmInvitation",
    ".noderoll.v1.RancherInvitation",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=noderoll");
    tonic_prost_build::configure()
        .btree_map(".")
        .skip_debug(HOLD_SECRETS)
        .compile_fds(protox::compile(CONTRACTS, ["."])?)?;
    Ok(())
}
