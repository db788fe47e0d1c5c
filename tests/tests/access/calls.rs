//! Every RPC, with every kind of identity.

use std::collections::BTreeSet;

use anyhow::Result;
use noderoll_proto::v1::{self, Nothing};
use noderoll_proto::{CONTRACTS, Token, tls};
use noderoll_tests::Installation;
use prost::Message;
use prost_types::FileDescriptorSet;
use tonic::client::Grpc;
use tonic::transport::Channel;
use tonic::{Code, Request};
use tonic_prost::ProstCodec;

use self::Who::*;
use crate::channel;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Who {
    Anonymous,
    OtherInstallation,
    Agent,
    RevokedAgent,
    Viewer,
    Operator,
    Admin,
    RevokedAdmin,
}

const NO_ONE: &[Who] = &[];
const ANYONE: &[Who] = &[Anonymous, Agent, RevokedAgent, Viewer, Operator, Admin, RevokedAdmin];
const AGENTS: &[Who] = &[Agent];
const READERS: &[Who] = &[Viewer, Operator, Admin];
const OPERATORS: &[Who] = &[Operator, Admin];
const ADMINS: &[Who] = &[Admin];

const LET_IN: &[(&str, &[Who])] = &[
    ("grpc.health.v1.Health/Check", ANYONE),
    ("grpc.health.v1.Health/Watch", ANYONE),
    ("grpc.reflection.v1.ServerReflection/ServerReflectionInfo", READERS),
    ("noderoll.v1.Enrolment/Enrol", ANYONE),
    // Only an agent serves it, on its socket.
    ("noderoll.v1.Local/Change", NO_ONE),
    ("noderoll.v1.Agents/Attach", AGENTS),
    ("noderoll.v1.Agents/FetchArtifact", AGENTS),
    ("noderoll.v1.Agents/Change", AGENTS),
    ("noderoll.v1.Operator/ListHosts", READERS),
    ("noderoll.v1.Operator/ReadPower", READERS),
    ("noderoll.v1.Operator/ListRollouts", READERS),
    ("noderoll.v1.Operator/ListClusters", READERS),
    ("noderoll.v1.Operator/ListEtcd", READERS),
    ("noderoll.v1.Operator/ListLeases", READERS),
    ("noderoll.v1.Operator/ListEvents", READERS),
    ("noderoll.v1.Operator/ListAudit", READERS),
    ("noderoll.v1.Operator/ListEstate", READERS),
    ("noderoll.v1.Operator/GetOverview", READERS),
    ("noderoll.v1.Operator/GetDocuments", READERS),
    ("noderoll.v1.Operator/Watch", READERS),
    ("noderoll.v1.Operator/Logs", READERS),
    ("noderoll.v1.Operator/Why", READERS),
    ("noderoll.v1.Operator/GetReport", READERS),
    ("noderoll.v1.Operator/Renew", READERS),
    ("noderoll.v1.Operator/ListTokens", READERS),
    ("noderoll.v1.Operator/CreateToken", OPERATORS),
    ("noderoll.v1.Operator/RevokeToken", OPERATORS),
    ("noderoll.v1.Operator/SurveyAgents", OPERATORS),
    ("noderoll.v1.Operator/LabelHost", OPERATORS),
    ("noderoll.v1.Operator/Apply", OPERATORS),
    ("noderoll.v1.Operator/Delete", OPERATORS),
    ("noderoll.v1.Operator/Steer", OPERATORS),
    ("noderoll.v1.Operator/Mark", OPERATORS),
    ("noderoll.v1.Operator/ChangePool", OPERATORS),
    ("noderoll.v1.Operator/Manage", OPERATORS),
    ("noderoll.v1.Operator/SetCredential", OPERATORS),
    ("noderoll.v1.Operator/TakeOver", ADMINS),
    ("noderoll.v1.Operator/RedirectAgents", ADMINS),
    ("noderoll.v1.Operator/CreateUser", ADMINS),
    ("noderoll.v1.Operator/RevokeUser", ADMINS),
    ("noderoll.v1.Operator/ListUsers", ADMINS),
    ("noderoll.v1.Operator/Backup", ADMINS),
    ("noderoll.v1.Operator/RetireAuthority", ADMINS),
    ("noderoll.v1.Operator/RotateAuthority", ADMINS),
];

/// A call that is let in may still be refused for what it asks, which is next to nothing.
async fn is_let_in(channel: &Channel, call: &str) -> Result<bool> {
    match call.rsplit('/').next() {
        Some("Attach") => {
            send(
                channel,
                call,
                v1::FromAgent {
                    message: Some(v1::from_agent::Message::Hello(v1::Hello::default())),
                },
            )
            .await
        }
        Some("Change") => {
            send(
                channel,
                call,
                v1::ChangeRequest {
                    verb: v1::change_request::Verb::Show.into(),
                    change: "c".into(),
                    ..Default::default()
                },
            )
            .await
        }
        _ => send(channel, call, Nothing {}).await,
    }
}

async fn send<M: Message + 'static>(channel: &Channel, call: &str, message: M) -> Result<bool> {
    let (mut client, path) = (Grpc::new(channel.clone()), format!("/{call}").parse()?);
    client.ready().await?;
    let answer = async {
        let mut replies = client
            .server_streaming(Request::new(message), path, ProstCodec::<M, Nothing>::default())
            .await?
            .into_inner();
        // A stream of an agent's is silent until its first heartbeat.
        if call.ends_with("Attach") { Ok(None) } else { replies.message().await }
    };
    Ok(answer.await.err().is_none_or(|status| {
        let is_turned_away = matches!(
            status.code(),
            Code::Unauthenticated | Code::PermissionDenied | Code::Unimplemented
        );
        let is_ended_by_tls = std::error::Error::source(&status).is_some();
        !is_turned_away && !is_ended_by_tls && !status.message().contains("was revoked")
    }))
}

#[test]
fn every_rpc_has_a_row() -> Result<()> {
    let mut calls = BTreeSet::new();
    for file in [
        CONTRACTS,
        tonic_health::pb::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET,
    ]
    .into_iter()
    .flat_map(|set| FileDescriptorSet::decode(set).unwrap().file)
    {
        for service in &file.service {
            calls.extend(
                service.method.iter().map(|method| {
                    format!("{}.{}/{}", file.package(), service.name(), method.name())
                }),
            );
        }
    }
    assert_eq!(calls, LET_IN.iter().map(|(call, _)| call.to_string()).collect());
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn each_identity_reaches_only_the_calls_in_its_rows() -> Result<()> {
    let (ours, theirs) = (Installation::start(&[])?, Installation::start(&[])?);
    for (name, role) in [("viewer", "viewer"), ("operator", "operator"), ("former", "admin")] {
        ours.expect(0, &format!("user create {name} --role {role} --out {name}.yaml"))?;
    }
    ours.expect(0, "user revoke former")?;
    let token = ours.token("")?;
    ours.enroll("old", &token)?.exited(0)?;
    let id = ours.holder("old/identity.json")?["host"].as_str().unwrap().to_owned();
    ours.enroll("new", &ours.token(&format!("--host {id}"))?)?.exited(0)?.mentions(&id)?;

    let with = |file: &str| channel(&ours, &ours.holder(file)?);
    let identities = [
        (Admin, with("admin.yaml")?),
        (Operator, with("operator.yaml")?),
        (Viewer, with("viewer.yaml")?),
        (RevokedAdmin, with("former.yaml")?),
        (Agent, with("new/identity.json")?),
        (RevokedAgent, with("old/identity.json")?),
        (OtherInstallation, channel(&ours, &theirs.holder("admin.yaml")?)?),
        (
            Anonymous,
            tls::pinned_endpoint(&ours.address()?.parse()?, &token.parse::<Token>()?.authority)?
                .connect_lazy(),
        ),
    ];
    for (call, allowed) in LET_IN {
        for (who, channel) in &identities {
            assert_eq!(
                is_let_in(channel, call).await?,
                allowed.contains(who),
                "{call}, for {who:?}"
            );
        }
    }
    Ok(())
}
