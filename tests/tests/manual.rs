//! The manual, against the programs: every command, flag and field is in it, what it shows parses, and its
//! links lead somewhere.

#![cfg(test)]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use noderoll_tests::{Run, built_program, example, repository};
use serde_json::Value;

fn pages() -> Vec<(PathBuf, String)> {
    let directories = ["", "docs", "docs/distributions", "docs/guides"]
        .map(|name| fs::read_dir(repository(name)).unwrap());
    let pages = directories
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|end| end == "md"));
    pages.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').filter(|word| !word.is_empty())
}

/// All that the manual sets as code.
fn code() -> String {
    pages()
        .iter()
        .flat_map(|(_, text)| text.split('`').skip(1).step_by(2))
        .collect::<Vec<_>>()
        .join(" ")
}

fn is_titled(title: &str, word: &str) -> bool {
    title.ends_with(':') && title.to_lowercase().contains(word)
}

/// The commands under `line`, and the flags of each.
fn offered(program: &Path, line: &[String]) -> Result<Vec<String>> {
    let help = Command::new(program).args(line).arg("-h").succeed()?;
    let entries = |heading: &str| {
        help.split("\n\n")
            .filter(|part| part.lines().next().is_some_and(|title| is_titled(title, heading)))
            .flat_map(|part| part.lines().skip(1))
            .collect::<Vec<_>>()
    };
    let flags = entries("options")
        .into_iter()
        .filter(|line| line.trim_start().starts_with('-'))
        .filter_map(|line| words(line).find(|word| word.starts_with("--")));
    let mut found: Vec<_> = flags.map(str::to_owned).collect();
    for command in entries("commands")
        .into_iter()
        .filter(|line| !line.starts_with("   "))
        .filter_map(|line| words(line).next())
        .filter(|it| *it != "help")
    {
        found.push(command.to_owned());
        found.extend(offered(program, &[line, &[command.to_owned()]].concat())?);
    }
    Ok(found)
}

#[test]
fn every_command_and_flag_is_in_the_manual() -> Result<()> {
    let (mut all, code) = (Vec::new(), code());
    for program in ["noderoll", "noderoll-agent"] {
        all.extend(offered(&built_program(program)?, &[])?);
    }
    let missing: Vec<_> =
        all.iter().filter(|name| !words(&code).any(|word| word == *name)).collect();
    assert!(all.len() > 100 && missing.is_empty(), "{missing:?}");
    Ok(())
}

/// Lists the fenced blocks of one language, each after its page. One in a list loses the list's indentation.
fn blocks(language: &str) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for (path, text) in pages() {
        let mut lines = text.lines();
        while let Some(fence) = lines.find(|line| line.trim() == format!("```{language}")) {
            let indentation = fence.split('`').next().unwrap();
            let block = lines.by_ref().take_while(|line| line.trim() != "```");
            let block: Vec<_> =
                block.map(|it| it.strip_prefix(indentation).unwrap_or(it)).collect();
            found.push((path.clone(), block.join("\n")));
        }
    }
    found
}

/// Has the program parse `arguments` and not run them.
///
/// An empty value for a global option goes first. clap refuses it, but only once it has accepted the whole subcommand.
fn parse_arguments(program: &str, arguments: &str) -> Result<()> {
    ensure!(!arguments.starts_with('-'), "options go after the command: {program} {arguments}");
    let option = if program == "noderoll" { "--config" } else { "--state-dir" };
    // xargs removes quotes as a shell does, and expands nothing.
    let outcome = Command::new("xargs")
        .arg(built_program(program)?)
        .args([option, ""])
        .outcome_with_input(arguments.as_bytes())?;
    if !outcome.stdout.contains("Usage:") {
        outcome.mentions(&format!("error: a value is required for '{option} "))?;
    }
    Ok(())
}

#[test]
fn every_command_line_is_accepted() -> Result<()> {
    for (program, incomplete) in [("noderoll", "why"), ("noderoll-agent", "completions")] {
        parse_arguments(program, "completions bash")?;
        assert!(parse_arguments(program, incomplete).is_err(), "{program} {incomplete}");
    }
    let mut parsed = 0;
    for (path, block) in blocks("sh") {
        for line in block.replace("\\\n", " ").lines() {
            let ends =
                [" #", " >", " <", " |", " &", ";"].into_iter().filter_map(|it| line.find(it));
            let command = &line[..ends.min().unwrap_or(line.len())];
            for file in command.split(' ').filter(|word| word.starts_with("examples/")) {
                assert!(repository(file).exists(), "{}: {line}", path.display());
            }
            if let Some((program @ ("noderoll" | "noderoll-agent"), arguments)) =
                command.trim().trim_start_matches("sudo ").split_once(' ')
            {
                parse_arguments(program, arguments)
                    .with_context(|| format!("{}: {line}", path.display()))?;
                parsed += 1;
            }
        }
    }
    assert!(parsed > 50, "{parsed}");
    Ok(())
}

#[test]
fn every_command_in_a_sentence_or_a_table_is_accepted_as_far_as_it_goes() -> Result<()> {
    let parse_start = |program, arguments| match parse_arguments(program, arguments) {
        Err(cause) if format!("{cause:#}").contains("required arguments were not provided") => {
            Ok(())
        }
        parsed => parsed,
    };
    for mistaken in ["wy", "why --bogus"] {
        assert!(parse_start("noderoll", mistaken).is_err(), "{mistaken}");
    }
    let (pages, mut parsed) = (pages(), 0);
    for (path, text) in &pages {
        let prose = text.split("```").step_by(2);
        for span in prose.flat_map(|prose| prose.split('`').skip(1).step_by(2)) {
            let command = span.split(['[', '>']).next().unwrap();
            if let Some((program @ ("noderoll" | "noderoll-agent"), arguments)) =
                command.split_once(' ')
            {
                parse_start(program, arguments)
                    .with_context(|| format!("{}: {span}", path.display()))?;
                parsed += 1;
            }
        }
    }
    assert!(parsed > 20, "{parsed}");
    Ok(())
}

/// `plan` names a mistake in its file before it reads the config.
fn parse_file(file: &str) -> Result<()> {
    let outcome = Command::new(built_program("noderoll")?)
        .args(["--config", "/nowhere", "plan", "-f", "-"])
        .outcome_with_input(file.as_bytes())?;
    outcome.mentions("cannot read /nowhere").map(drop)
}

/// Parses a whole file, or some fields of a Rollout's or a Cluster's spec.
fn parse_yaml(block: &str) -> Result<()> {
    if block.lines().any(|line| line.starts_with("apiVersion: noderoll/")) {
        return parse_file(block);
    }
    // An Ansible play, or an object for Kubernetes.
    if block.starts_with("- hosts:") || block.starts_with("apiVersion:") {
        return Ok(serde_saphyr::from_multiple::<Value>(block).map(drop)?);
    }
    let fields = block.strip_prefix("spec:").unwrap_or(block).replace('\n', "\n  ");
    let parse = |kind: &str, missing: &str| {
        let head = format!("apiVersion: noderoll/v1\nkind: {kind}\nmetadata: {{name: a}}");
        parse_file(&format!("{head}\nspec:\n  {fields}\n  {missing}"))
    };
    // A Rollout needs steps or a method, which the fragment may leave out.
    parse("Rollout", "").or_else(|mistake| {
        parse("Rollout", "steps: [{reboot: Always}]")
            .or_else(|_| parse("Rollout", "method: Rejoin"))
            .or_else(|_| parse("Cluster", ""))
            .or(Err(mistake))
    })
}

#[test]
fn every_yaml_block_parses() -> Result<()> {
    assert!(parse_yaml("maxUnavailible: 1").is_err());
    // The engine's tests read the examples that have no directory of their own.
    parse_file(&example("kubespray/cluster.yaml")?)?;
    let blocks = blocks("yaml");
    assert!(blocks.len() > 10);
    for (path, block) in blocks {
        parse_yaml(&block).with_context(|| format!("{}:\n{block}", path.display()))?;
    }
    Ok(())
}

fn schema() -> Result<Value> {
    Command::new(built_program("noderoll")?).arg("schema").outcome()?.exited(0)?.json()
}

#[test]
fn every_field_is_in_the_manual() -> Result<()> {
    let (schema, code) = (schema()?, code());
    let fields: Vec<_> = schema["definitions"]
        .as_object()
        .unwrap()
        .values()
        .filter_map(|kind| kind["properties"].as_object())
        .flat_map(|it| it.keys())
        .collect();
    let missing: Vec<_> =
        fields.iter().filter(|field| !words(&code).any(|word| word == **field)).collect();
    assert!(fields.len() > 100 && missing.is_empty(), "{missing:?}");
    Ok(())
}

#[test]
#[ignore = "needs python3-jsonschema"]
fn the_schema_takes_every_example_and_not_a_misspelt_field() -> Result<()> {
    noderoll_tests::require(&["/usr/bin/jsonschema:python3-jsonschema"])?;
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, schema()?.to_string())?;
    let validate = |document: &Value| {
        Command::new("/usr/bin/jsonschema")
            .arg(file.path())
            .outcome_with_input(document.to_string().as_bytes())
    };
    for path in fs::read_dir(repository("examples"))?
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_file())
    {
        for mut document in serde_saphyr::from_multiple::<Value>(&fs::read_to_string(path)?)? {
            validate(&document)?.exited(0)?;
            document["spec"]["maxUnavailible"] = 1.into();
            validate(&document)?.exited(1)?;
        }
    }
    Ok(())
}

#[test]
fn every_link_leads_somewhere() {
    for (path, text) in pages() {
        for link in text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next())
            .filter(|link| !link.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let is_it = |heading: &str| {
                heading.starts_with('#')
                    && words(&heading.replace(['\'', '.'], "").to_lowercase())
                        .collect::<Vec<_>>()
                        .join("-")
                        == anchor
            };
            assert!(
                target.exists()
                    && (anchor.is_empty()
                        || fs::read_to_string(&target).unwrap().lines().any(is_it)),
                "{}: {link}",
                path.display()
            );
        }
    }
}
