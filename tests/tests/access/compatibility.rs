//! What each release stored still opens, and what it offered over gRPC is still offered.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use noderoll_proto::CONTRACTS;
use noderoll_tests::{Installation, Run, repository};
use prost::Message;
use prost_types::field_descriptor_proto::Label;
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

/// The messages and enums of the .proto files, by their full names.
#[derive(Default)]
struct Types {
    messages: BTreeMap<String, DescriptorProto>,
    enums: BTreeMap<String, EnumDescriptorProto>,
}

impl Types {
    fn add(&mut self, scope: &str, messages: &[DescriptorProto], enums: &[EnumDescriptorProto]) {
        self.enums.extend(enums.iter().map(|it| (format!("{scope}.{}", it.name()), it.clone())));
        for message in messages {
            let name = format!("{scope}.{}", message.name());
            self.add(&name, &message.nested_type, &message.enum_type);
            self.messages.insert(name, message.clone());
        }
    }

    /// Adds a line for each field and enum value below a message, named by the field numbers that lead to it.
    fn describe(&self, message: &str, path: &str, lines: &mut BTreeSet<String>) {
        for field in &self.messages[message].field {
            let path = format!("{path}.{}", field.number());
            let repeated = if field.label() == Label::Repeated { "repeated " } else { "" };
            let kind = field.r#type().as_str_name().trim_start_matches("TYPE_").to_lowercase();
            lines.insert(format!("{path} {repeated}{kind}"));
            if let Some(values) = self.enums.get(field.type_name()).map(|it| &it.value) {
                lines.extend(values.iter().map(|value| format!("{path} = {}", value.number())));
            } else if self.messages.contains_key(field.type_name()) {
                self.describe(field.type_name(), &path, lines);
            }
        }
    }
}

/// A line for each thing that travels on the wire. The names of messages and fields do not.
fn promises() -> Result<BTreeSet<String>> {
    let files = FileDescriptorSet::decode(CONTRACTS)?.file;
    let (mut types, mut lines) = (Types::default(), BTreeSet::new());
    for file in &files {
        types.add(&format!(".{}", file.package()), &file.message_type, &file.enum_type);
    }
    for (file, service) in
        files.iter().flat_map(|file| file.service.iter().map(move |it| (file, it)))
    {
        for method in &service.method {
            let call = format!("{}/{}", service.name(), method.name());
            let [sent, got] = [method.client_streaming(), method.server_streaming()]
                .map(|is_stream| if is_stream { "stream" } else { "one" });
            lines.insert(format!("{call} in {}: {sent} to {got}", file.package()));
            types.describe(method.input_type(), &format!("{call} request"), &mut lines);
            types.describe(method.output_type(), &format!("{call} response"), &mut lines);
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
