//! Compiles the contracts with protox, so that no protoc is needed.

use std::path::Path;

use protox::prost::Message;
use tonic_prost_build::Builder;

const CONTRACTS: [&str; 2] = ["noderoll/v1/agent.proto", "noderoll/v1/operator.proto"];

/// Their derived `Debug` would print secrets; `src/redacted.rs` has the one they get.
const HOLD_SECRETS: [&str; 13] = [
    ".noderoll.v1.CredentialRequest",
    ".noderoll.v1.ApplyRequest",
    ".noderoll.v1.Documents",
    ".noderoll.v1.K3sInvitation",
    ".noderoll.v1.NewToken",
    ".noderoll.v1.EnrolRequest",
    ".noderoll.v1.File",
    ".noderoll.v1.Invitation",
    ".noderoll.v1.KubeadmInvitation",
    ".noderoll.v1.RancherInvitation",
    ".noderoll.v1.Release",
    ".noderoll.v1.ServerToken",
    ".noderoll.v1.UploadCertificates",
];

/// What `-o json` prints.
const PRINTED: &[&str] = &[
    "ChangeStatus",
    "AuditEntry",
    "NodeReport",
    "Report",
    "PhaseSpan",
    "UserStatus",
    "ApiServerStatus",
    "Applied",
    "ClusterStatus",
    "CredentialStatus",
    "DriverStatus",
    "EtcdStatus",
    "Event",
    "Explanation",
    "Finding",
    "HostStatus",
    "JournalTail",
    "LastChange",
    "LeaseStatus",
    "LocalVolume",
    "MachineStatus",
    "MemberStatus",
    "NodeStatus",
    "Overview",
    "OverviewItem",
    "Planned",
    "PlannedMachine",
    "PlannedStep",
    "PoolStatus",
    "PowerStatus",
    "Quorum",
    "QuorumStep",
    "Reason",
    "RolloutStatus",
    "ScheduleStatus",
    "TemplateStatus",
    "TokenStatus",
    "Wave",
];
const AS_JSON: &str = r#"#[derive(serde::Serialize)] #[serde(rename_all = "camelCase")]"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=noderoll");
    let printable = |builder: Builder, message| {
        builder.message_attribute(format!(".noderoll.v1.{message}"), AS_JSON)
    };
    let descriptors = protox::compile(CONTRACTS, ["."])?;
    std::fs::write(
        Path::new(&std::env::var("OUT_DIR")?).join("contracts.bin"),
        descriptors.encode_to_vec(),
    )?;
    (PRINTED.iter().fold(tonic_prost_build::configure(), printable))
        .message_attribute(
            ".noderoll.v1.ChangeStatus",
            "#[derive(serde::Deserialize)] #[serde(default)]",
        )
        .field_attribute(".noderoll.v1.Applied.fingerprint", "#[serde(skip)]")
        .field_attribute(".noderoll.v1.Applied.outdated", "#[serde(skip)]")
        .btree_map(".")
        .codec_path("crate::codec::SmallBuffers")
        .skip_debug(HOLD_SECRETS)
        .compile_fds(descriptors)?;
    Ok(())
}
