//! What each role can make the coordinator read, fetch or run through a file. Nothing here is ever started.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, bail};
use noderoll_tests::{Installation, Run, document};

use self::May::*;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum May {
    Operators,
    Admins,
    NoOne,
}

const GATES: &[(&str, May)] = &[
    ("resource: {apiVersion: v1, kind: Pod, condition: Ready}", Operators),
    ("resource: {apiVersion: a.example/v1, kind: A, field: status.phase, equals: x}", Operators),
    ("resource: {apiVersion: v1, kind: ConfigMap, field: data.key, equals: x}", Admins),
    ("resource: {apiVersion: v1, kind: Pod, field: .spec.containers, oneOf: [x]}", Admins),
    ("resource: {apiVersion: v1, kind: ConfigMap, condition: A, except: {data.key: x}}", Admins),
    ("resource: {apiVersion: v1, kind: Secret, name: payroll, field: data.key, equals: x}", NoOne),
    ("resource: {apiVersion: v1, kind: Secret, condition: A, except: {data.key: x}}", NoOne),
    ("resource: {apiVersion: v1, kind: Secret, condition: A}", NoOne),
    ("resource: {apiVersion: ../api/v1/secrets, kind: A, condition: A}", NoOne),
    ("http: {url: 'https://shop.example', contains: x, caFile: /etc/ca.pem}", Operators),
    ("http: {url: 'http://127.0.0.1:1', contains: x}", Admins),
    ("http: {url: 'file:///etc/key'}", NoOne),
    ("prometheus: {url: 'http://prometheus.example', query: up}", Operators),
    ("prometheus: {url: 'http://localhost:1', query: up}", Admins),
    ("podNetwork: {}", Operators),
    ("podNetwork: {image: mine}", Admins),
    ("podNetwork: {namespace: payroll}", Admins),
    ("hook: installed, runOn: Coordinator", Operators),
    ("hook: ../../bin/sh, runOn: Coordinator", NoOne),
];

const DOCUMENTS: &[(&str, &str, May)] = &[
    ("Rollout", "steps: [{hook: installed, runOn: Coordinator}]", Operators),
    ("Rollout", "steps: [{hook: /bin/sh, runOn: Coordinator}]", NoOne),
    ("Rollout", "steps: [{run: 'true', runOn: Coordinator}]", NoOne),
    ("Rollout", "method: Rejoin\n  hooks: {onFailure: {run: 'true', runOn: Coordinator}}", NoOne),
    ("Rollout", "method: Rejoin\n  env: {LD_PRELOAD: x}", NoOne),
    ("Cluster", "kubeconfig: /nowhere", Admins),
    ("Cluster", "rke: {config: /nowhere, program: /bin/true}", Admins),
    ("Cluster", "rancher: {url: 'https://rancher.example', credential: /nowhere}", Admins),
    ("Cluster", "custom: {leave: a, join: b, runOn: Coordinator}", Admins),
    ("NodeDriver", "program: /bin/true", Admins),
    ("NodeTemplate", "steps: [{run: 'true', runOn: Coordinator}]", NoOne),
    ("NodeTemplate", "driver: vsphere\n  parameters: {vmwarevsphere-cpu-count: 8}", Operators),
    ("NodeTemplate", "driver: vsphere\n  parameters: {vmwarevsphere-folder: /dc/vm}", Operators),
    ("NodeTemplate", "driver: vsphere\n  parameters: {vmwarevsphere-cloudinit: /etc/key}", Admins),
    ("NodeTemplate", "driver: vsphere\n  parameters: {vmwarevsphere-cloudinit: ../key}", Admins),
    ("NodeTemplate", "driver: vsphere\n  parameters: {vmwarevsphere-ssh-user: -oA=b}", Admins),
    ("NodeTemplate", "driver: vsphere\n  parameters: {driver: generic}", Admins),
    ("NodeTemplate", "driver: generic\n  parameters: {generic-ip-address: 192.0.2.1}", Admins),
    ("NodeTemplate", "driver: exec\n  parameters: {size: large}", Operators),
    ("NodeTemplate", "driver: exec\n  parameters: {image: /etc/key}", Admins),
];

fn with_users_and_drivers() -> Result<Installation> {
    let ours = Installation::start(&[])?;
    for role in ["viewer", "operator"] {
        ours.expect(0, &format!("user create {role} --role {role} --out {role}.yaml"))?;
    }
    let vsphere = "machineDriver: vmwarevsphere\n  operatorParameters: [vmwarevsphere-folder]";
    for (name, more) in [("exec", ""), ("generic", "machineDriver: generic"), ("vsphere", vsphere)]
    {
        fs::write(ours.path("file"), document("NodeDriver", name, &["program: /bin/true", more]))?;
        ours.expect(0, "apply --yes -f file")?;
    }
    Ok(ours)
}

/// With no cluster, a file that is let in may still be refused, for the lack of one.
fn is_let_in(ours: &Installation, user: &str) -> Result<bool> {
    let outcome = ours.command(user, "plan -f file")?.outcome()?;
    let said = format!("{}{}", outcome.stdout, outcome.stderr);
    match outcome.code {
        0 => Ok(true),
        2 => Ok(false),
        3 if said.contains("only an ") => Ok(false),
        3 if said.contains("not registered") || said.contains("kubeconfig") => Ok(true),
        _ => bail!("{said}"),
    }
}

#[test]
fn each_role_reaches_only_what_its_rows_allow_through_a_file() -> Result<()> {
    let ours = with_users_and_drivers()?;
    let mut files = Vec::new();
    for (gate, may) in GATES {
        let gates = format!("gates: [{{{gate}}}]");
        files.push((document("Rollout", "a", &["method: Rejoin", &gates]), *may));
        let settings = format!("rollout: {{{gates}}}");
        let pool = document("NodePool", "a", &["template: a", "count: 0", &settings]);
        files.push((document("NodeTemplate", "a", &["driver: inventory"]) + "---\n" + &pool, *may));
    }
    files.extend(DOCUMENTS.iter().map(|(kind, spec, may)| (document(kind, "a", &[spec]), *may)));
    let mut wrong = Vec::new();
    for (file, may) in files {
        fs::write(ours.path("file"), &file)?;
        for (user, expected) in
            [("viewer", may == Operators), ("operator", may == Operators), ("admin", may <= Admins)]
        {
            if is_let_in(&ours, user)? != expected {
                wrong.push(format!("{user}, though it is for {may:?}:\n{file}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    Ok(())
}

#[test]
fn a_file_that_an_admin_has_named_in_a_template_cannot_be_sent_elsewhere() -> Result<()> {
    let ours = with_users_and_drivers()?;
    let apply = |user, code, vcenter: &str, labels: &str| {
        let parameters = format!(
            "parameters: {{vmwarevsphere-cloudinit: /etc/key, vmwarevsphere-vcenter: {vcenter}}}"
        );
        let file = document("NodeTemplate", "a", &["driver: vsphere", &parameters, labels]);
        fs::write(ours.path("file"), file)?;
        ours.command(user, "apply --yes -f file")?.outcome()?.exited(code)
    };
    apply("admin", 0, "ours.example", "")?;
    ours.expect(0, "template assign a operator")?;
    apply("operator", 0, "ours.example", "labels: {a: b}")?;
    apply("operator", 3, "other.example", "")?
        .mentions("operatorParameters: [vmwarevsphere-cloudinit]")?;
    ours.command("operator", "template clone a b")?.outcome()?.exited(3).map(drop)
}

#[test]
fn a_data_directory_that_was_made_beforehand_is_closed_to_other_users() -> Result<()> {
    let directory = tempfile::tempdir()?;
    fs::set_permissions(&directory, PermissionsExt::from_mode(0o755))?;
    let ours = Installation::in_directory(directory, "127.0.0.1:0", &[])?;
    ours.serve.wait_for("listening on")?;
    assert_eq!(fs::metadata(ours.path(""))?.permissions().mode() & 0o777, 0o700);
    Ok(())
}
