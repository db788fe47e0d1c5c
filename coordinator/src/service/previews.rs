//! What the hosts say that their built-in steps would do.

use std::time::Duration;

use futures::future::join_all;
use noderoll_engine::finding::Finding;
use noderoll_engine::plan::StepPreview;
use noderoll_proto::v1::{self, answer::Answer, question::About};
use tokio::time::timeout;

use crate::agents::AgentSessions;
use crate::wire;

/// A package manager takes some seconds. Each host is asked again before its drain, so a plan need not wait for the slowest.
const DEADLINE: Duration = Duration::from_secs(30);

/// The nodes that give the same answer share a line.
pub async fn ask(
    agents: &AgentSessions,
    previews: &[StepPreview],
    findings: &mut Vec<Finding>,
) -> Vec<v1::PlannedStep> {
    let asked = previews.iter().map(|it| {
        timeout(
            DEADLINE,
            agents.ask(&it.host, About::Preview(wire::built_in::step(it.work.clone()))),
        )
    });
    let mut planned: Vec<v1::PlannedStep> = Vec::new();
    for (preview, answer) in previews.iter().zip(join_all(asked).await) {
        let summary = match answer {
            Ok(Ok(Answer::Preview(answer))) => answer.summary,
            Ok(Err(cause)) => {
                findings.push(preview.finding(&format!("{cause:#}")));
                continue;
            }
            _ => "not known yet, since its agent is slow to answer".into(),
        };
        let (step, node) = (preview.work.name(), preview.node.to_string());
        match planned.iter_mut().find(|it| it.step == step && it.summary == summary) {
            Some(same) => same.nodes.push(node),
            None => planned.push(v1::PlannedStep { step: step.into(), nodes: vec![node], summary }),
        }
    }
    planned
}
