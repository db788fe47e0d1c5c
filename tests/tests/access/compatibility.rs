//! What each release stored still opens, and what it offered over gRPC is still offered.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use noderoll_proto::CONTRACTS;
use noderoll_tests::{Installation, Run, repository};
use prost::Message;
use prost_types::{DescriptorProto, EnumDescriptorProto, FileDescriptorSet};
use serde_json::Value;

fn releases() -> Vec<PathBuf> {
    let all: Vec<_> = fs::read_dir(repository("tests/released"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_dir())
        .collect();
    assert!(!all.is_empty());
    all
}

/// A later release may say more, and nothing less.
fn holds(now: &Value, then: &Value) -> bool {
    match then {
        Value::Object(fields) => fields.iter().all(|(name, then)| holds(&now[name], then)),
        Value::Array(items) => {
            items.iter().enumerate().all(|(place, then)| holds(&now[place], then))
        }
        _ => now == then,
    }
}

#[test]
fn each_released_database_and_journal_opens_whole() -> Result<()> {
    for release in releases() {
        let directory = tempfile::tempdir()?;
        Command::new("cp").arg("-r").arg(release.join(".")).arg(directory.path()).succeed()?;
        Command::new("gunzip").arg(directory.path().join("noderoll.db.gz")).succeed()?;
        let ours = Installation::in_directory(directory, "127.0.0.1:0", &[])?;
        ours.serve.wait_for("listening on")?;
        for (line, then) in ours.holder("answers.json")?.as_object().unwrap() {
            let mut command = line
                .strip_prefix("agent ")
                .map_or_else(|| ours.command("admin", line), |line| ours.agent("agent", line))?;
            let now = command.args(["-o", "json"]).outcome()?.exited(0)?.json()?;
            assert!(holds(&now, then), "{}: `{line}` gives {now:#}", release.display());
        }

        fs::write(ours.path("agent/format.json"), "999")?;
        let listing =
            || Command::new("ls").args(["-lR", "--full-time"]).arg(ours.path("agent")).succeed();
        let before = listing()?;
        ours.agent("agent", "serve")?.outcome()?.exited(1)?.mentions("a newer agent wrote")?;
        assert_eq!(listing()?, before);
    }
    Ok(())
}

/// A line for each thing that a client may rely on.
fn promises() -> Result<BTreeSet<String>> {
    fn of_enum(within: &str, kind: &EnumDescriptorProto, lines: &mut BTreeSet<String>) {
        lines.extend(
            kind.value.iter().map(|value| {
                format!("{within}{}.{} = {}", kind.name(), value.name(), value.number())
            }),
        );
    }
    fn of_message(within: &str, message: &DescriptorProto, lines: &mut BTreeSet<String>) {
        let within = format!("{within}{}.", message.name());
        for field in &message.field {
            let oneof =
                field.oneof_index.map_or("", |place| message.oneof_decl[place as usize].name());
            let words = format!(
                "{within}{} = {} {:?} {:?} {} {oneof}",
                field.name(),
                field.number(),
                field.label(),
                field.r#type(),
                field.type_name()
            );
            lines.insert(words.split_whitespace().collect::<Vec<_>>().join(" "));
        }
        message.nested_type.iter().for_each(|nested| of_message(&within, nested, lines));
        message.enum_type.iter().for_each(|nested| of_enum(&within, nested, lines));
    }
    let mut lines = BTreeSet::new();
    for file in FileDescriptorSet::decode(CONTRACTS)?.file {
        file.message_type.iter().for_each(|message| of_message("", message, &mut lines));
        file.enum_type.iter().for_each(|kind| of_enum("", kind, &mut lines));
        for (service, method) in file
            .service
            .iter()
            .flat_map(|service| service.method.iter().map(move |method| (service, method)))
        {
            let [sent, got] = [method.client_streaming(), method.server_streaming()]
                .map(|is| if is { "stream " } else { "" });
            lines.insert(format!(
                "rpc {}.{}/{}({sent}{}) {got}{}",
                file.package(),
                service.name(),
                method.name(),
                method.input_type(),
                method.output_type()
            ));
        }
    }
    Ok(lines)
}

#[test]
fn the_contracts_only_grow() -> Result<()> {
    let (path, now) = (repository("tests/released/contracts.txt"), promises()?);
    let then: BTreeSet<_> = fs::read_to_string(&path)?.lines().map(str::to_owned).collect();
    let broken: Vec<_> = then.difference(&now).collect();
    assert!(broken.is_empty(), "these were released, and must stay: {broken:#?}");
    let new: Vec<_> = now.difference(&then).cloned().collect();
    assert!(new.is_empty(), "add these lines to {}:\n{}\n", path.display(), new.join("\n"));
    Ok(())
}
