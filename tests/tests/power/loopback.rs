//! What a coordinator makes of a fence agent, with no cluster.

use std::fs;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::Result;
use noderoll_tests::{
    Daemon, Installation, Outcome, PATIENCE, Run, document, repository, wait_for,
};
use serde_json::json;
use tempfile::TempDir;

use crate::controllers::{self, PASSWORD};

/// Its cluster `default` has an API that hangs up on every call.
fn install() -> Result<(Installation, TempDir)> {
    let (api, directory) = (TcpListener::bind("127.0.0.1:0")?, tempfile::tempdir()?);
    let kubeconfig = json!({"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", api.local_addr()?)}}], "users": [{"name": "u", "user": {}}]});
    std::thread::spawn(move || api.incoming().for_each(drop));
    let path = directory.path().join("kubeconfig");
    fs::write(&path, kubeconfig.to_string())?;
    let installation = Installation::start(&["--kubeconfig", path.to_str().unwrap()])?;
    fs::write(installation.path("bmc.yaml"), controllers::credential())?;
    installation.expect(
        0,
        &format!("credential set bmc --path {}", installation.path("bmc.yaml").display()),
    )?;
    Ok((installation, directory))
}

fn with_cluster(
    installation: &Installation,
    user: &str,
    verb: &str,
    power: &str,
) -> Result<Outcome> {
    fs::write(installation.path("cluster.yaml"), document("Cluster", "default", &[power]))?;
    installation.command(user, &format!("{verb} -f cluster.yaml"))?.outcome()
}

fn write_program(installation: &Installation, name: &str, script: &str) -> Result<String> {
    let path = installation.path(name);
    fs::write(&path, format!("#!/bin/sh\n{script}\n"))?;
    fs::set_permissions(&path, PermissionsExt::from_mode(0o755))?;
    Ok(path.display().to_string())
}

#[test]
#[ignore = "needs fence-agents and ipmi_sim"]
fn the_real_fence_ipmilan_is_read_and_a_wrong_entry_is_refused() -> Result<()> {
    let (installation, _directory) = install()?;
    installation.enroll("w1", &installation.token("")?)?.exited(0)?;
    let id =
        installation.expect(0, "get hosts -o json")?.json()?[0]["id"].as_str().unwrap().to_owned();
    let state = installation.path("state");
    write_program(&installation, "lab-switch", &format!("cat {}", state.display()))?;
    let port = UdpSocket::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut simulator = Command::new("ipmi_sim");
    simulator.env("PATH", format!("{}:/usr/bin:/bin", installation.path("").display()));
    let chassis = format!("{} w1", repository("tests/tests/power/chassis").display());
    controllers::ipmi(&mut simulator, &installation.path("ipmi"), port, &chassis)?;
    let _simulator = Daemon::start(&mut simulator, installation.path("ipmi.log"))?;
    let power = controllers::ipmi_power(&[(&id, port)]);
    let planned = |code, words: &str| {
        let plan =
            || with_cluster(&installation, "admin", "plan", &power)?.exited(code)?.mentions(words);
        wait_for(&format!("the plan to say {words:?}"), PATIENCE, plan)
    };

    fs::write(&state, "on")?;
    planned(0, "power On")?;
    fs::write(&state, "off")?;
    planned(0, "power Off")?;
    let _agent = installation.run_agent("w1")?;
    planned(3, "reads as off while its agent answers")?;
    fs::write(&state, "on")?;
    with_cluster(&installation, "admin", "apply --yes", &power)?.exited(0)?;
    assert_eq!(installation.expect(0, "get hosts -o json")?.json()?[0]["power"]["state"], "On");

    fs::write(installation.path("bmc.yaml"), "username: admin\npassword: wrong\n")?;
    installation.expect(0, "get hosts -o wide")?.mentions("Unreachable").map(drop)
}

#[test]
fn an_agent_that_fails_hangs_or_is_unclear_says_nothing_and_leaks_nothing() -> Result<()> {
    let (installation, _directory) = install()?;
    let script = r#"[ $# = 0 ] || exit 0
        given=$(cat)
        case $given in
        *plug=hangs*) sleep 60 ;;
        *plug=fails*) echo $given; exit 1 ;;
        *plug=crashes*) echo "syntax error"; exit 2 ;;
        *) echo "Status: OFF"; exit 2 ;;
        esac"#;
    let agent = write_program(&installation, "fence_odd", script)?;
    let hosts = "{a: {plug: hangs}, b: {plug: fails}, c: {plug: crashes}, d: {plug: works}}";
    let power = format!("power: {{agent: {agent}, credential: bmc, timeout: 5s, hosts: {hosts}}}");
    let plan = with_cluster(&installation, "admin", "plan", &power)?.exited(0)?;
    let plan = plan.mentions("power Unreachable: a, b, c")?.mentions("power Off: d")?;
    let plan = plan.mentions("did not end within 5s")?.mentions("password=[hidden]")?;
    assert!(!(plan.stdout + &installation.serve.log()?).contains(PASSWORD));
    let missing = "power: {agent: fence_missing}";
    with_cluster(&installation, "admin", "plan", missing)?
        .exited(3)?
        .mentions("no fence agent")
        .map(drop)
}

#[test]
fn only_an_admin_has_a_say_in_what_a_fence_agent_is_given() -> Result<()> {
    let (installation, _directory) = install()?;
    installation.expect(0, "user create olive --role operator --out olive.yaml")?;
    let power = "power: {agent: /bin/true, credential: later, hosts: {w1: {plug: 1}}}";
    with_cluster(&installation, "olive", "plan", power)?.exited(3)?;
    with_cluster(&installation, "admin", "apply --yes", power)?.exited(0)?;
    let set = installation.command("olive", "credential set later -f bmc.yaml")?.outcome()?;
    set.exited(3)?.mentions("the credential of a cluster's `power`")?;
    installation.expect(3, "delete credential later")?.mentions("uses credential later").map(drop)
}
