//! The manual, against the programs: every command, flag and field is in it, and its links lead somewhere.

#![cfg(test)]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use noderoll_tests::{Run, built_program, repository};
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
fn every_command_and_flag_is_in_the_manual_and_the_guides_use_no_other() -> Result<()> {
    let (mut all, code) = (Vec::new(), code());
    for program in ["noderoll", "noderoll-agent"] {
        all.extend(offered(&built_program(program)?, &[])?);
    }
    let missing: Vec<_> =
        all.iter().filter(|name| !words(&code).any(|word| word == *name)).collect();
    assert!(all.len() > 100 && missing.is_empty(), "{missing:?}");

    for (path, text) in pages() {
        for block in text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next()) {
            for line in block
                .lines()
                .filter(|line| line.starts_with("noderoll ") || line.starts_with("noderoll-agent "))
            {
                let own = line.split(" -- ").next().unwrap().split('#').next().unwrap();
                let mut named = words(own)
                    .skip(1)
                    .take(1)
                    .chain(words(own).filter(|word| word.starts_with("--")));
                assert!(
                    named.all(|word| all.iter().any(|known| known == word)),
                    "{}: {line}",
                    path.display()
                );
            }
        }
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
