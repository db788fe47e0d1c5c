//! What a person on call reads. `NODEROLL_RECORD=1` writes `tests/messages.txt` afresh, so that a change shows as a diff.

use std::path::Path;
use std::{env, fs};

use clap::error::ErrorKind;
use jiff::Timestamp;
use noderoll_engine::commands::RunRefusal;
use noderoll_engine::control_plane::Unsafe;
use noderoll_engine::lifecycle::{Action, Change, NodeOperation};
use noderoll_engine::observed::ClusterError;
use noderoll_engine::run::{Run, RunState};
use noderoll_engine::{Cause, NodeName, Outage, RolloutName, Wait};

use super::*;
use crate::status::node_status;

fn at(time: &str) -> Timestamp {
    format!("2027-03-06T{time}Z").parse().unwrap()
}

fn waits() -> Vec<Wait> {
    let (other, by) = (|| NodeName::from("w2"), || RolloutName::from("kernel"));
    let until = at("23:00:00");
    let budget =
        |cause| Wait::Budget { limit: 1, outages: [Outage { node: other(), cause }].into() };
    let cluster = |error| Wait::Cluster("default".into(), error);
    let unhealthy = "; cp2: it does not answer".into();
    vec![
        Wait::Paused,
        Wait::Halted,
        Wait::Queue,
        Wait::Soak { wave: 0, until, approve: false },
        Wait::Approval { wave: 2 },
        Wait::Window { opens: until },
        Wait::Domain("rack-a".into()),
        budget(Cause::Taken(by())),
        budget(Cause::Failed(by())),
        budget(Cause::NotReady),
        budget(Cause::Cordoned),
        Wait::Budget { limit: 0, outages: [].into() },
        Wait::Held,
        Wait::AgentDisconnected,
        Wait::Unbound,
        Wait::Server,
        Wait::Partner { node: other(), stopped_short: true },
        Wait::OtherServer { node: "cp2".into(), by: by(), failed: true },
        Wait::Probe,
        Wait::Capacity { coming: false },
        Wait::BlueGreenSoak { until: None },
        Wait::BlueGreenSoak { until: Some(until) },
        Wait::Guard(Unsafe::Quorum { node: "w1".into(), voters: 3, needed: 2, left: 1, unhealthy }),
        Wait::Guard(Unsafe::Alarm("NOSPACE".into())),
        Wait::Repointing(vec!["the ConfigMap kube-system/kube-proxy".into()]),
        Wait::Taken { by: by() },
        Wait::FailedIn(by()),
        Wait::FailedIn("patch".into()),
        Wait::Quarantined,
        cluster(ClusterError::Unreachable("connection refused".into())),
        cluster(ClusterError::Foreign("default@3f9a1c".into())),
        Wait::Manual("Replace the disk".into()),
        Wait::Caller { until },
        Wait::Holder("kernel".into()),
        Wait::Resync,
        Wait::Reinstall { started: false },
    ]
}

fn refusals() -> Vec<RunRefusal> {
    let (rollout, node) = (|| RolloutName::from("patch"), || NodeName::from("w1"));
    vec![
        RunRefusal::Over(rollout(), RunState::Succeeded),
        RunRefusal::StillFailed { rollout: rollout(), node: node() },
        RunRefusal::NothingToApprove(rollout()),
        RunRefusal::NothingToRetry(node()),
        RunRefusal::AbortedBeforeIt(rollout(), node()),
        RunRefusal::BeingChanged(node()),
        RunRefusal::NothingToSkip(node()),
        RunRefusal::OtherCluster(rollout()),
        RunRefusal::OtherSurge(rollout()),
        RunRefusal::SurgeIsOver(rollout(), node()),
        RunRefusal::NothingChanged(rollout()),
        RunRefusal::AlreadyBack(rollout()),
        RunRefusal::Requested("kernel@w1".into()),
        RunRefusal::NeedsResync(rollout()),
        RunRefusal::InProgress("w1".into(), rollout()),
        RunRefusal::OnHold("w1".into()),
        RunRefusal::NotLeftOut("w1".into()),
        RunRefusal::CordonedByOthers(node()),
        RunRefusal::NoNodeToVerify("w1".into()),
    ]
}

fn status_of(wait: &Wait, cluster: &str, node: &str) -> v1::NodeStatus {
    let action = Action::InPlace(Change::Steps);
    let op = NodeOperation::new("h".into(), action, &cluster.into(), &node.into());
    let run = Run::new("patch".into(), 1, Default::default(), vec![op], "admin", at("22:00:00"));
    node_status(&run, &run.operations[0], Some(wait))
}

fn commands(status: &v1::NodeStatus) -> impl Iterator<Item = &String> {
    [&status.next_command].into_iter().chain(&status.other_commands)
}

#[test]
fn the_messages_are_as_recorded() {
    let mut lines = vec!["# What w1 may wait for in the rollout patch".to_owned()];
    for wait in waits() {
        let status = status_of(&wait, "default", "w1");
        lines.push(status.detail.clone());
        lines.extend(
            show::advice(&status.fix, commands(&status)).iter().map(|it| format!("  {it}")),
        );
    }
    lines.push("\n# Commands that are refused".into());
    lines.extend(refusals().iter().map(ToString::to_string));

    let (file, now) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/messages.txt"), lines.join("\n") + "\n");
    if env::var_os("NODEROLL_RECORD").is_some() {
        fs::write(&file, &now).unwrap();
    }
    assert_eq!(fs::read_to_string(file).unwrap(), now, "if that is meant, record it");
}

#[track_caller]
fn assert_is_accepted(command: &str) {
    let error = Cli::try_parse_from(shlex::split(command).unwrap()).err();
    if let Some(error) = error.filter(|error| error.kind() != ErrorKind::DisplayHelp) {
        panic!("`{command}`: {error}");
    }
}

#[test]
fn each_advised_command_is_whole_whatever_the_node_is_called() {
    for wait in waits() {
        for (cluster, node) in [("default", "w1"), ("prod", "a host; named $(oddly)")] {
            let status = status_of(&wait, cluster, node);
            commands(&status)
                .filter(|it| it.starts_with("noderoll"))
                .for_each(|it| assert_is_accepted(it));
        }
    }
}

/// Lists what the messages below `path` set in backticks. Each placeholder is filled in with a word.
fn quoted_in(path: &Path) -> Vec<String> {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|it| quoted_in(&it.unwrap().path())).collect();
    }
    let source = fs::read_to_string(path).unwrap();
    let code = source.lines().map(str::trim).filter(|line| !line.starts_with("//"));
    let code: String = code.map(|line| line.trim_end_matches('\\')).collect();
    let fill = |quoted: &str| quoted.split(['{', '}']).step_by(2).collect::<Vec<_>>().join("1");
    let quoted = code.split("`noderoll ").skip(1).filter_map(|rest| rest.split('`').next());
    quoted.map(|rest| format!("noderoll {}", fill(rest))).collect()
}

#[test]
fn each_command_that_a_message_quotes_is_whole() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR"));
    let sources = ["src", "engine/src", "../agent/src", "../proto/src"];
    let mut quoted: Vec<_> = sources.iter().flat_map(|it| quoted_in(&top.join(it))).collect();
    // Two name a command, as in "the file that ... wrote". The last has the name of a kind filled in.
    let unchecked = ["noderoll backup", "noderoll plan", "noderoll get 1s"];
    quoted.retain(|it| !unchecked.contains(&it.as_str()) && !it.contains('"'));
    assert!(quoted.len() > 40);
    quoted.iter().for_each(|command| assert_is_accepted(command));
}

#[test]
fn help_lists_each_command_once_and_explains_each_argument() {
    fn check(command: &clap::Command) {
        for argument in command.get_arguments() {
            assert!(argument.get_help().is_some(), "{} {}", command.get_name(), argument.get_id());
        }
        command.get_subcommands().for_each(check);
    }
    check(&Cli::command());
    let help = help::with_groups(Cli::command()).render_help().to_string();
    for command in Cli::command().get_subcommands() {
        assert_eq!(help.matches(&format!("\n  {} ", command.get_name())).count(), 1, "{help}");
    }
}
