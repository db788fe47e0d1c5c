//! `ipmi_sim` and `sushy-emulator`, which listen on loopback only.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use noderoll_tests::{Lab, PATIENCE, Process, repository, require, wait_for};
use serde_json::json;

pub const PASSWORD: &str = "hunter2=x";
const REDFISH_PORT: u16 = 8443;
const RELAY_PORT: u16 = 8444;

/// Makes `command`, which is `ipmi_sim`, the controller of one host. `chassis` is called at each use of its power.
pub fn ipmi(command: &mut Command, directory: &Path, port: u16, chassis: &str) -> Result<()> {
    require(&["ipmi_sim:openipmi", "ipmitool:ipmitool", "/usr/sbin/fence_ipmilan:fence-agents"])?;
    let settings = format!(
        "name \"bmc\"\nset_working_mc 0x20\nstartlan 1\naddr 127.0.0.1 {port}\npriv_limit admin\nallowed_auths_admin md5\n\
         guid a123456789abcdefa123456789abcdef\nendlan\nchassis_control \"{chassis}\"\nuser 2 true \"admin\" \"{PASSWORD}\" admin 10 md5\n"
    );
    let board = "mc_setbmc 0x20\nmc_add 0x20 0 no-device-sdrs 0x23 9 8 0x9f 0x1291 0xf02 persist_sdr\nmc_enable 0x20\n";
    fs::create_dir_all(directory)?;
    fs::write(directory.join("lan.conf"), settings)?;
    fs::write(directory.join("board"), board)?;
    command.args(["-n", "-s"]).arg(directory).arg("-c").arg(directory.join("lan.conf"));
    command.arg("-f").arg(directory.join("board"));
    Ok(())
}

/// The `power` of a cluster whose hosts have an `ipmi_sim` each, at these ports.
pub fn ipmi_power(hosts: &[(&str, u16)]) -> String {
    let hosts: Vec<_> =
        hosts.iter().map(|(host, port)| format!("'{host}': {{ipport: {port}}}")).collect();
    let parameters = "{ip: 127.0.0.1, lanplus: 1, cipher: 3}";
    format!(
        "power: {{agent: fence_ipmilan, credential: bmc, parameters: {parameters}, hosts: {{{}}}}}",
        hosts.join(", ")
    )
}

pub fn credential() -> String {
    format!("username: admin\npassword: '{PASSWORD}'\n")
}

pub fn wire_to_ipmi(lab: &Lab, host: &str, port: u16) -> Result<Process> {
    let (mut command, name) = (lab.command("ipmi_sim"), format!("ipmi-{host}"));
    let chassis = format!("{} {host}", repository("tests/tests/power/chassis").display());
    ipmi(&mut command, &lab.dir().join(&name), port, &chassis)?;
    lab.spawn(&name, &mut command)
}

/// Gives the cluster's `power`, and the programs that serve it.
pub fn wire_to_redfish(lab: &Lab, hosts: &[&str]) -> Result<(String, [Process; 2])> {
    require(&["/usr/sbin/fence_redfish:fence-agents", "openssl:openssl"])?;
    lab.offer_tool("sushy", "sushy-emulator")?;
    let id = |place: usize| format!("00000000-0000-4000-8000-{place:012}");
    let system = |(place, host)| json!({"uuid": id(place), "name": host, "power_state": "On", "external_notifier": 1, "nics": []});
    let systems: Vec<_> = hosts.iter().enumerate().map(system).collect();
    let settings = format!(
        "SUSHY_EMULATOR_FAKE_SYSTEMS = {}\nSUSHY_EMULATOR_STATE_DIR = {}\nEXTERNAL_NOTIFICATION_URL = 'http://127.0.0.1:{RELAY_PORT}'\n",
        json!(systems),
        json!(lab.dir().join("sushy")),
    );
    lab.sh("mkdir sushy; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bmc -keyout bmc.key -out bmc.crt")?;
    let mut relay = lab.command("python3");
    relay.arg(repository("tests/tests/power/relay.py")).arg(RELAY_PORT.to_string());
    let mut emulator = lab.command("sushy-emulator");
    emulator.args(["--fake", "--interface", "127.0.0.1", "--port", &REDFISH_PORT.to_string()]);
    emulator.args(["--ssl-certificate", "bmc.crt", "--ssl-key", "bmc.key", "--config"]);
    emulator.arg(lab.write("sushy.conf", settings)?);
    let programs = [lab.spawn("relay", &mut relay)?, lab.spawn("sushy", &mut emulator)?];
    let list = format!("curl -fksS https://127.0.0.1:{REDFISH_PORT}/redfish/v1/Systems");
    wait_for("the emulator", PATIENCE, || lab.sh(&list))?;

    let entry =
        |(place, host)| format!("{host}: {{systems_uri: /redfish/v1/Systems/{}}}", id(place));
    let hosts: Vec<_> = hosts.iter().enumerate().map(entry).collect();
    let parameters = format!("{{ip: 127.0.0.1, ipport: {REDFISH_PORT}, ssl_insecure: 1}}");
    let power = format!(
        "power: {{agent: fence_redfish, credential: bmc, parameters: {parameters}, hosts: {{{}}}}}",
        hosts.join(", ")
    );
    Ok((power, programs))
}
