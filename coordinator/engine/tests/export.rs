//! A stored document as a file again, how two differ, and what a schedule may not do.

#![cfg(test)]

use std::fs;
use std::path::Path;

use noderoll_engine::spec::{Document, Reader, read};

fn file(kind: &str, spec: &str) -> String {
    format!("{{apiVersion: noderoll/v1, kind: {kind}, metadata: {{name: a}}, spec: {{{spec}}}}}")
}

fn document(kind: &str, spec: &str) -> Document {
    read(&file(kind, spec)).unwrap().remove(0)
}

fn assert_reads_back(document: Document) {
    // The CLI prints it through a filter that escapes these.
    let text = document.to_yaml(Reader::Trusted).unwrap();
    assert!(!text.contains(|it: char| it.is_control() && !"\n\t".contains(it)), "{text:?}");
    assert_eq!(
        read(&text).map_err(|cause| format!("{cause}\n{text}")),
        Ok(vec![document]),
        "{text}"
    );
}

#[test]
fn every_example_reads_back_as_itself() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples");
    let files = fs::read_dir(examples).unwrap().map(|it| it.unwrap().path());
    let texts = files.filter(|it| it.is_file()).map(|it| fs::read_to_string(it).unwrap());
    let documents: Vec<_> = texts.flat_map(|text| read(&text).unwrap()).collect();
    assert!(documents.len() > 10);
    documents.into_iter().for_each(assert_reads_back);
}

#[test]
fn text_that_yaml_could_mistake_reads_back_as_itself() {
    let long = "word  ".repeat(40);
    let texts = [
        "yes",
        "null",
        "~",
        "",
        "1.10",
        "0x1f",
        "1e3",
        "22:00",
        "2027-12-25",
        "!tag",
        "*a",
        "a: b",
        "a #b",
        " a ",
        "---",
        "a\n---\nb",
        "a\n\n",
        "\n a",
        " a\nb",
        "a \nb",
        "a\r\nb",
        "\ta\n\tb\n",
        "\u{1b}[2J",
        "a\n\u{1b}b",
        "\u{85}",
        "\u{a0}é",
        "\u{2028}",
        "<<",
        &long,
    ];
    for text in texts {
        let quoted = serde_json::to_string(text).unwrap().replace('\u{85}', "\\u0085");
        let spec = format!(
            "nodes: {{selector: '!a'}}, env: {{A: {quoted}}}, steps: [{{manual: {quoted}}}]"
        );
        assert_reads_back(document("Rollout", &spec));
    }
}

#[test]
fn defaults_are_left_out() {
    let spec = "method: InPlace, maxUnavailable: 1, canary: {soak: 1m}, steps: [{hook: a}, {packages: {}}], \
        schedule: {cron: '0 22 * * Sat#2'}";
    let text = document("Rollout", spec).to_yaml(Reader::Trusted).unwrap();
    let written: serde_json::Value = serde_saphyr::from_str(&text).unwrap();
    let expected = serde_json::json!({"maxUnavailable": 1, "canary": {"soak": "1m"},
        "steps": [{"hook": "a"}, {"packages": {}}], "schedule": {"cron": "0 22 * * Sat#2"}});
    assert_eq!(written["spec"], expected, "{text}");
}

#[test]
fn another_reader_sees_no_password_and_cannot_apply_what_is_left() {
    for (kind, spec) in [
        ("Rollout", "steps: [{hook: a}], env: {A: hunter2}"),
        ("Rollout", "steps: [{hook: a}], overrides: {w1: {env: {A: hunter2}}}"),
        ("Rollout", "steps: [{run: \"login\\nhunter2\"}]"),
        ("Rollout", "steps: [{hook: a, revert: {run: hunter2}}], needed: {run: hunter2}"),
        (
            "Rollout",
            "steps: [{hook: a}], gates: [{http: {url: 'https://me:hunter2@shop.example'}}]",
        ),
        (
            "Rollout",
            "steps: [{hook: a}], gates: [{http: {url: 'https://shop.example/?key=hunter2'}}]",
        ),
        ("NodePool", "template: a, count: 1, rollout: {env: {A: hunter2}}"),
        ("Cluster", "hostRequests: {env: {A: hunter2}}, join: {extraArgs: [--token=hunter2]}"),
    ] {
        let stored = document(kind, spec);
        assert!(stored.to_yaml(Reader::Trusted).unwrap().contains("hunter2"));
        let text = stored.to_yaml(Reader::Other).unwrap();
        assert!(!text.contains("hunter2"), "{text}");
        assert!(read(&text).unwrap_err().message.contains("this value was hidden"), "{text}");

        let guess = document(kind, &spec.replace("hunter2", "guess"));
        assert_eq!(stored.diff(&guess, Reader::Other).unwrap(), ["Only hidden values differ."]);
    }
}

#[test]
fn a_diff_has_the_lines_that_differ_and_no_variables_value() {
    let before =
        document("Rollout", "env: {A: hunter2, B: same}, steps: [{run: \"one\\ntwo\\n\"}]");
    let after = document(
        "Rollout",
        "env: {A: hunter3, B: same}, maxUnavailable: 2, steps: [{run: \"one\\nthree\\n\"}]",
    );
    let diff = before.diff(&after, Reader::Trusted).unwrap();
    let changed = diff.iter().filter(|line| line.starts_with(['+', '-']));
    let changed: Vec<_> =
        changed.map(|line| format!("{}{}", &line[..1], line[1..].trim())).collect();
    let expected =
        ["-A: (hidden by noderoll)", "+A: (changed)", "+maxUnavailable: 2", "-two", "+three"];
    assert_eq!(changed, expected, "{diff:#?}");
    assert!(!diff.concat().contains("same"));
    assert!(before.diff(&before, Reader::Trusted).unwrap().is_empty());
}

#[test]
fn a_schedule_deletes_nothing_and_changes_no_membership() {
    let scheduled =
        |spec: &str| read(&file("Rollout", &format!("schedule: {{cron: '@daily'}}, {spec}")));
    for spec in [
        "method: Remove",
        "method: Add",
        "method: Replace, overrides: {w1: {replacement: w9}}",
        "method: Rejoin, discard: [{volume: data}]",
        "method: Rejoin, moveTo: {cluster: other}",
        "method: Rejoin, steps: [{reinstall: {}}]",
        "method: Rejoin, overrides: {w1: {name: w2}}",
    ] {
        assert!(read(&file("Rollout", spec)).is_ok(), "{spec}");
        assert!(scheduled(spec).unwrap_err().message.contains("no person sees its plan"), "{spec}");
    }
    assert!(scheduled("method: Rejoin, keep: [{volume: data}]").is_ok());
    for (kind, spec) in [
        ("NodePool", "template: a, count: 1, rollout: {schedule: {cron: '@daily'}}"),
        ("Cluster", "hostRequests: {schedule: {cron: '@daily'}}"),
    ] {
        assert!(read(&file(kind, spec)).is_err(), "{spec}");
    }
}
