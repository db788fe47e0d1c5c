//! Files as people write them, and the mistakes that they make.

use noderoll_engine::spec::{Document, Probe, read};
use serde::Serialize;
use serde::de::DeserializeOwned;

const PLAIN: &str = "\
apiVersion: noderoll/v1
kind: Rollout
metadata:
  name: patch
spec:
  maxUnavailable: 2
  canary: {count: 2, soak: 1h30m}
  env: {PORT: 8080, DEBUG: no, VERSION: 1.10}
  nodes: {names: [101, w2]}
  steps:
    - hook: upgrade
      timeout: 90s
";

#[test]
fn every_spelling_reads_as_meant() {
    let json = r#"{"apiVersion": "noderoll/v1", "kind": "Rollout", "metadata": {"name": "patch"},
        "spec": {"maxUnavailable": "2", "canary": {"count": "2", "soak": "90m"}, "nodes": {"names": ["101", "w2"]},
        "env": {"PORT": "8080", "DEBUG": "no", "VERSION": "1.10"}, "steps": [{"hook": "upgrade", "timeout": "1m30s"}]}}"#;
    let spellings = [
        PLAIN.replace('\n', "\r\n"),
        PLAIN.replace('\n', "\r"),
        format!("\u{feff}{PLAIN}"),
        format!("\u{feff}# Für das Rack\r\n---\r\n{}---\r\n", PLAIN.replace('\n', " # why\r\n")),
        format!("---\n---\n{PLAIN}...\n\n"),
        PLAIN.replace(": 2", ": \"2\"").replace("90s", "1m 30s"),
        PLAIN.trim_end().to_owned(),
        json.to_owned(),
        json.replace("        ", "\t"),
    ];
    for spelling in spellings {
        assert_eq!(
            read(&spelling).map_err(|mistake| format!("{mistake}\n{spelling}")).unwrap(),
            read(PLAIN).unwrap()
        );
    }
}

#[test]
fn a_mistake_gets_its_line_and_column() {
    let mistakes = [
        (
            "maxUnavailable",
            "max_unavailable",
            "6:3: unknown key `max_unavailable`; did you mean `maxUnavailable`?",
        ),
        ("kind: Rollout", "kind: Rolout", "2:7: unknown value `Rolout`; did you mean `Rollout`?"),
        (
            "maxUnavailable: 2",
            "method: rejoin",
            "6:11: unknown value `rejoin`; did you mean `Rejoin`?",
        ),
        ("maxUnavailable: 2", "maxUnavailable: 0", "6:19: with `maxUnavailable: 0`"),
        ("maxUnavailable: 2", "maxUnavailable: 150%", "6:19: \"150%\" is neither"),
        ("maxUnavailable: 2", "maxUnavailable: -1", "6:19: \"-1\" is neither"),
        ("maxUnavailable: 2", "maxUnavailable: [2]", "6:3: invalid type: sequence"),
        ("maxUnavailable: 2", "moveTo: {cluster: b}", "6:11: `moveTo` needs `method: Rejoin`"),
        ("maxUnavailable: 2", "canary: {}", "7:3: "),
        ("90s", "90", "12:16: \"90\" is not a length of time"),
        ("timeout", "timout", "12:7: unknown key `timout`; did you mean `timeout`?"),
        ("timeout: 90s", "reboot: Always", "11:7: a step has exactly one kind"),
        ("hook: upgrade", "packages:", "11:7: a step has exactly one kind, with its value"),
        ("hook: upgrade", "packages: {names: }", "11:23: this has no value"),
        ("hook: upgrade", "packages: {names: []}", "11:17: `names` is empty"),
        (
            "hook: upgrade",
            "packages: {names: [--purge]}",
            "11:17: \"--purge\" is not a package's name",
        ),
        ("hook: upgrade", "packages: {names: ['lib*']}", "11:17: \"lib*\" is not a package's name"),
        ("hook: upgrade", "packages: {only: security}", "11:24: unknown value `security`; did you"),
        (
            "hook: upgrade",
            "upgradeKubernetes: {}",
            "11:7: `upgradeKubernetes` needs `kubernetesVersion`",
        ),
        ("maxUnavailable: 2", "needed: {}", "6:11: give `hook` or `run`, or else any of"),
        (
            "maxUnavailable: 2",
            "needed: {rebootRequired: false}",
            "6:11: `rebootRequired` can only be `true`",
        ),
        ("upgrade", "../../bin/sh", "11:13: \"../../bin/sh\" is not a hook's name"),
        ("PORT", "LD_PRELOAD", "8:21: LD_PRELOAD decides what code"),
        ("names: [101, w2]", "selector: 'a b'", "9:21: \"a b\" is not a label selector"),
        ("name: patch", "name: Patch Day", "4:9: \"Patch Day\" is not a name"),
        ("kind: Rollout", "kind:", "2:5: this has no value; use one of Cluster"),
        (
            "maxUnavailable: 2",
            "gates: [{resource: {namespace: Röok, apiVersion: v1, kind: Pod, condition: Ready}}]",
            "6:34: \"Röok\" cannot name a namespace",
        ),
        (
            "maxUnavailable: 2",
            "gates: [{podNetwork: {namespace: a b}}]",
            "6:36: \"a b\" cannot name",
        ),
        ("kind: ", "kind:\u{a0}", "2:1: this line has a no-break space"),
        ("  canary", "\tcanary", "7:1: this line is indented with a tab"),
    ];
    let mut wrong = Vec::new();
    for (right, typed, expected) in mistakes {
        let file = PLAIN.replacen(right, typed, 1);
        for file in [format!("\u{feff}{}", file.replace('\n', "\r\n")), file] {
            let said =
                read(&file).map_or_else(|mistake| mistake.to_string(), |_| "no mistake".into());
            wrong.extend((!said.starts_with(expected)).then(|| format!("{typed}: {said}")));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_network_step_that_cannot_work_is_a_mistake() {
    let said = |spec: &str| {
        let head = "apiVersion: noderoll/v1, kind: Rollout, metadata: {name: a}";
        let file = read(&format!("{{{head}, spec: {{method: Rejoin, {spec}}}}}"));
        file.map_or_else(|mistake| mistake.to_string(), |_| "no mistake".into())
    };
    let of = |network: &str, address: &str| {
        said(&format!(
            "steps: [{{network: {{{network}}}}}], overrides: {{w1: {{address: '{address}'}}}}"
        ))
    };
    for (said, expected) in [
        (
            of("prefixLength: 23, gateway: 10.0.0.1, nameservers: ['fd00::53']", "10.0.0.5"),
            "no mistake",
        ),
        (of("prefixLength: 64", "fd00::5"), "no mistake"),
        (of("prefixLength: 64", "10.0.0.5"), "from 1 to 32"),
        (of("gateway: 10.0.0.1", "fd00::5"), "not of the same IP family"),
        (of("gateway: 10.0.0.1", "auto"), "DHCP gives"),
        (of("gateway: router", "10.0.0.5"), "IP address"),
        (of("gateway: ", "10.0.0.5"), "has no value"),
        (of("nameservers: []", "10.0.0.5"), "is empty"),
        (said("steps: [{network: {}}, {network: {}}]"), "merge the two"),
        (said("steps: [{network: {}}, {reinstall: {}}]"), "would wipe the `revert`"),
        (
            said("steps: [{network: {}}, {hook: a}], undo: [{hook: b}]"),
            "add `network: {}` to `undo`",
        ),
        (said("steps: [{hook: a}], undo: [{network: {}}]"), "there is none"),
        (said("prepare: [{network: {}}]"), "runs while the node is in service"),
    ] {
        assert!(said.contains(expected), "{expected}: {said}");
    }
}

#[test]
fn a_tag_is_refused_wherever_it_stands() {
    let nodes = "nodes: {names: [101, w2]}";
    for (right, typed, place) in [
        (nodes, "nodes:\n    selector: ! KEY", "10:15"),
        (nodes, "nodes:\n    selector: !KEY", "10:15"),
        (nodes, "nodes:\n    selector: !foo bar", "10:15"),
        (nodes, "nodes:\n    selector: !a.io/b,c=d", "10:15"),
        (nodes, "nodes:\n    selector: !!KEY", "10:15"),
        (nodes, "nodes: {selector: !KEY}", "9:21"),
        (nodes, "nodes: !all {names: [w1]}", "9:10"),
        (nodes, "needed:\n    run: ! grep -q new /etc/motd", "10:10"),
        ("w2]", "ü, !w2]", "9:27"),
        ("PORT", "! PORT", "8:9"),
        ("  name: patch", "  name: patch\n  labels: {a: !b c}", "5:15"),
        ("apiVersion", "!x apiVersion", "1:1"),
    ] {
        let file = PLAIN.replacen(right, typed, 1);
        for file in [format!("\u{feff}{}", file.replace('\n', "\r\n")), file] {
            let said = read(&file).unwrap_err().to_string();
            assert!(
                said.starts_with(&format!("{place}: ")) && said.contains("quotes"),
                "{typed}: {said}"
            );
        }
    }
}

#[test]
fn an_exclamation_mark_that_is_no_tag_is_kept() {
    for (typed, script) in [
        ("'! true'", "! true"),
        ("test ! -e /x # !no", "test ! -e /x"),
        ("|\n        #!/bin/sh\n        ! true", "#!/bin/sh\n! true\n"),
        ("!!str true", "true"),
    ] {
        let with =
            |run: &str| read(&PLAIN.replace("hook: upgrade", &format!("run: {run}"))).unwrap();
        assert_eq!(with(typed), with(&format!("{script:?}")));
    }
}

#[test]
fn a_mistake_in_the_last_of_many_documents_gets_its_line_in_the_file() {
    let before: String =
        (0..999).map(|number| PLAIN.replace("patch", &format!("r{number}")) + "---\n").collect();
    assert_eq!(read(&format!("{before}{PLAIN}")).unwrap().len(), 1000);
    for (right, typed) in [
        ("kind: Rollout", "kind: Rolout"),
        ("name: patch", "name: Patch Day"),
        ("timeout", "timout"),
        ("maxUnavailable: 2", "maxUnavailable: 0"),
        ("upgrade", "!upgrade"),
    ] {
        let last = PLAIN.replace(right, typed);
        let (alone, among) =
            (read(&last).unwrap_err(), read(&(before.clone() + &last)).unwrap_err());
        assert_eq!(
            (among.line, among.column, among.message),
            (alone.line + 999 * 13, alone.column, alone.message)
        );
    }
}

#[test]
fn a_key_with_nothing_after_it_does_not_select_every_node() {
    for nodes in ["nodes:", "nodes: {selector: }", "nodes: {names: }", "nodes: {selector: ''}"] {
        assert!(read(&PLAIN.replace("nodes: {names: [101, w2]}", nodes)).is_err(), "{nodes}");
    }
}

#[test]
fn a_mistake_in_a_pool_or_a_template_is_named() {
    for (kind, spec, expected) in [
        ("NodePool", "template: t", "missing field `count`"),
        ("NodePool", "template: t, count: -1", "-1"),
        ("NodePool", "template: t, count: 3, roles: [etcd], blueGreen: {}", "one at a time"),
        ("NodePool", "template: t, count: 1, rollout: {method: Rejoin}", "the pool decides"),
        (
            "NodeTemplate",
            "driver: vms, parameters: {vcenter-password: x}",
            "put it in a credential",
        ),
        ("NodeTemplate", "labels: {rack: a b}", "Kubernetes does not take"),
        ("NodeDriver", "program: driver", "absolute path"),
    ] {
        let file = format!(
            "apiVersion: noderoll/v1\nkind: {kind}\nmetadata: {{name: p}}\nspec: {{{spec}}}\n"
        );
        let mistake = read(&file).unwrap_err();
        assert!(mistake.line == 4 && mistake.message.contains(expected), "{spec}: {mistake}");
    }
}

#[test]
fn a_file_past_a_limit_is_refused() {
    let with = |labels: String| {
        PLAIN.replace("  name: patch", &format!("  name: patch\n  labels: {labels}"))
    };
    let doubling: String =
        (0..40).map(|level| format!("&a{} [*a{level}, *a{level}], ", level + 1)).collect();
    assert!(read(&with(format!("{}{}", "[".repeat(30), "]".repeat(30)))).is_ok());
    for labels in [
        format!("{}{}", "[".repeat(100), "]".repeat(100)),
        format!("[&a0 x, {doubling}]"),
        format!("[&a x{}]", ", *a".repeat(10_001)),
    ] {
        let refusal = read(&with(labels)).unwrap_err().message;
        assert!(refusal.contains("limit") || refusal.contains("too "), "{refusal}");
    }
}

#[test]
fn clusters_come_before_the_rollouts_that_need_them() {
    let documents = read(&format!(
        "{PLAIN}---\napiVersion: noderoll/v1\nkind: Cluster\nmetadata: {{name: default}}\n"
    ))
    .unwrap();
    assert!(matches!(documents[..], [Document::Cluster(..), Document::Rollout(..)]));
}

#[test]
fn every_example_reads_and_survives_the_store() {
    let examples = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let files: Vec<_> =
        examples.filter(|path| path.extension().is_some_and(|end| end == "yaml")).collect();
    assert!(!files.is_empty());
    for path in files {
        for document in read(&std::fs::read_to_string(&path).unwrap())
            .unwrap_or_else(|mistake| panic!("{}:{mistake}", path.display()))
        {
            match document {
                Document::Cluster(_, spec) => survives(spec),
                Document::Driver(_, spec) => survives(spec),
                Document::Template(_, spec) => survives(spec),
                Document::Pool(_, spec) => survives(spec),
                Document::Rollout(_, spec) => survives(spec),
            }
        }
    }
}

#[test]
fn a_resource_gate_without_exceptions_is_stored_as_the_first_release_stored_it() {
    let stored = serde_json::json!({"apiVersion": "v1", "kind": "Pod", "namespace": null, "name": null,
        "selector": null, "condition": "Ready", "field": null, "equals": null, "oneOf": []});
    let gate = "  gates: [{resource: {apiVersion: v1, kind: Pod, condition: Ready}}]";
    let [Document::Rollout(_, spec)] = &read(&format!("{PLAIN}{gate}")).unwrap()[..] else {
        panic!()
    };
    assert_eq!(serde_json::json!(spec.gates[0])["resource"], stored);
    assert_eq!(spec.gates[0].probe, Probe::Resource(serde_json::from_value(stored).unwrap()));
}

fn survives<T: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug>(spec: T) {
    assert_eq!(serde_json::from_value(serde_json::json!(spec)).ok(), Some(spec));
}

#[test]
fn power_that_could_hit_the_wrong_machine_or_do_something_else_is_refused() {
    let said = |spec: &str| {
        let file = format!(
            "apiVersion: noderoll/v1\nkind: Cluster\nmetadata: {{name: a}}\nspec: {{{spec}}}"
        );
        read(&file).map_or_else(|mistake| mistake.to_string(), |_| "no mistake".into())
    };
    let hosts = |hosts| {
        said(&format!("power: {{agent: fence_x, parameters: {{ip: pdu}}, hosts: {{{hosts}}}}}"))
    };
    for (said, expected) in [
        (hosts("w1: {plug: 1}, w2: {plug: 2}, w3: {ip: other, plug: 2}"), "no mistake"),
        (hosts("w1: {plug: 1}, w2: {plug: '1'}"), "w1 and w2 have the same parameters"),
        (
            hosts("w1: {plug: 1}, w2: {port: '1 ', ipaddr: PDU, password: x}"),
            "w1 and w2 have the same",
        ),
        (hosts("w1: {plug: 1, port: 2}"), "`plug` is given twice"),
        (hosts("w1: {}"), "w1 has no parameters"),
        (hosts(r#"w1: {plug: "1\naction=off"}"#), "a line break"),
        (hosts("w1: {'plug=1 #': x}"), "a parameter's name"),
        (hosts("w1: {plug: 1, Action: reboot}"), "leave `Action` out"),
        (hosts("w1: {plug: 1, missing-as-off: 1}"), "would read as off"),
        (said("power: {agent: ../fence_x}"), "its absolute path"),
        (said("repair: {after: 5m, remedies: [PowerCycle, Reboot]}"), "in that order"),
        (said("repair: {after: 5m, remedies: [PowerCycle]}"), "needs the cluster's `power`"),
        (said("repair: {after: 5m, maxRepairs: 0}"), "no node could ever be repaired"),
    ] {
        assert!(said.contains(expected), "{said}");
    }
}
