//! Rancher's custom clusters, with each kind of registration.

use anyhow::Result;
use noderoll_tests::{
    Cluster, Coordinator, Host, K3sCluster, Lab, PATIENCE, Tool, alone, in_parallel, rollout,
    wait_for,
};
use serde_json::json;

use crate::{both, prepare_docker, require_own_container_intact};

const API_KEY: &str = "token-x7:the-labs-api-key";
const REGISTRATION_TOKEN: &str = "the-labs-registration-token-which-is-secret";
const AGENT_IMAGE: &str = "127.0.0.1:5000/rancher/rancher-agent:v2.9.9";

/// Starts Rancher on the cluster's server, with `plan` for the hosts that register. Registers `w1`, rejoins it, and adds `w2`.
fn rejoin_and_add(
    lab: &Lab,
    cluster: &Cluster,
    kind: &str,
    plan: &str,
    [w1, w2]: [&Host; 2],
) -> Result<Coordinator> {
    let server = cluster.server();
    server.install_standins(&[
        "rancher/server",
        "rancher/system-agent-install.sh",
        "rancher/rancher-system-agent",
    ])?;
    for (name, text) in [
        ("api-key", API_KEY),
        ("registration-token", REGISTRATION_TOKEN),
        ("plan", plan),
        ("release", "v2.6.4"),
    ] {
        server.write(&format!("/srv/rancher/{name}"), text)?;
    }
    server.sh(&format!(
        "cd /srv/rancher; key='-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes'
         openssl req -x509 $key -subj /CN=rancher-ca -keyout ca.key -out ca.pem
         openssl req -x509 $key -subj /CN=rancher -CA ca.pem -CAkey ca.key -keyout server.key -out server.pem \
           -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:10.77.0.11
         systemd-run -u rancher /opt/standins/rancher/server {kind} 10.77.0.11 /srv/rancher"
    ))?;
    let ask = format!(
        "curl -fsSk -H 'Authorization: Bearer {API_KEY}' https://10.77.0.11:8443/v3/clusterregistrationtokens"
    );
    let listed = wait_for("Rancher", PATIENCE, || server.run(&ask)?.json())?;
    w1.sh(&(listed["data"][0]["nodeCommand"]
        .as_str()
        .unwrap()
        .replace("sudo ", "")
        .replace("-fL", "-fLk")
        + " --worker"))?;
    cluster.wait_ready("w1")?;
    cluster.wait(&["node", "w1"], "to be Rancher's", |node| {
        node["metadata"]["labels"]["node-role.kubernetes.io/worker"] == "true"
    })?;

    let coordinator = Coordinator::start(cluster)?;
    let authority = lab.write("rancher-ca.pem", server.read("/srv/rancher/ca.pem")?)?;
    cluster.kubectl(&[
        "-n",
        "kube-system",
        "create",
        "secret",
        "generic",
        "rancher",
        &format!("--from-literal=token={API_KEY}"),
    ])?;
    let rancher = json!({"url": "https://10.77.0.11:8443", "credential": "rancher", "certificateAuthority": authority});
    coordinator.begin(&cluster.registration_with(&format!("rancher: {rancher}")))?;
    coordinator.enrol_nodes([w1], &[])?;
    coordinator.enrol(w2, &[])?;
    assert_eq!(coordinator.host("w1")?["distribution"], format!("rancher-{kind}"));

    coordinator
        .apply(&rollout("refused", &["nodes: {names: [w1]}", "method: Rejoin"]))?
        .exited(3)?
        .mentions("Rancher v2.6.4 is too old")?;
    server.write("/srv/rancher/release", "v2.9.9")?;

    crate::rejoin(cluster, &coordinator, w1)?;
    crate::add(cluster, &coordinator)?;
    assert!(cluster.list(&["jobs"])?.is_empty());
    let secrets = format!("grep -rlF -e {API_KEY} -e {REGISTRATION_TOKEN}");
    lab.run(&format!("{secrets} coordinator logs/coordinator.log"))?.exited(1)?;
    w1.run(&format!("{secrets} /var/lib/noderoll-agent"))?.exited(1)?;
    Ok(coordinator)
}

/// Leaves the host without Rancher's agent, and logged in to the private registry that has it.
fn move_image_to_registry(host: &Host) -> Result<()> {
    host.install_standins(&["rancher/registry"])?;
    host.sh(&format!(
        "docker save -o /data/agent.tar {AGENT_IMAGE}; docker rmi {AGENT_IMAGE}
         systemd-run -u registry /opt/standins/rancher/registry /data/agent.tar ops:secret"
    ))?;
    let login = "echo secret | docker login -u ops --password-stdin 127.0.0.1:5000";
    wait_for("the registry", PATIENCE, || host.sh(login).map(drop))
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_with_docker_run() -> Result<()> {
    alone(|lab| {
        let [server, w1, w2] = &lab.boot_all(&[("cp1", 11), ("w1", 21), ("w2", 22)])?[..] else {
            unreachable!()
        };
        let prepare = |host: &Host| {
            prepare_docker(host, lab.kubernetes_version())
                .and_then(|()| host.sh("/opt/standins/rancher/rancher-agent image"))
        };
        let cluster =
            both(|| Cluster::form(lab, server, &[]), || in_parallel([w1, w2], prepare).map(drop))?;
        server.install_standins(&["rke/node-kubeconfig"])?;
        move_image_to_registry(w2)?;
        let _coordinator = rejoin_and_add(
            lab,
            &cluster,
            "docker",
            &server.sh("/opt/standins/rke/node-kubeconfig")?,
            [w1, w2],
        )?;
        require_own_container_intact(w1)?;
        in_parallel([w1, w2], |host| cluster.require_back_after_reboot(host, host.name())).map(drop)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_with_the_system_agent() -> Result<()> {
    alone(|lab| {
        let [server, w1, w2] = &lab.boot_all(&[("cp1", 11), ("w1", 21), ("w2", 22)])?[..] else {
            unreachable!()
        };
        let k3s = K3sCluster::form(lab, Tool::K3s, "default", 244, server)?;
        // The real agent would pull these.
        in_parallel([w1, w2], |host| Tool::K3s.unpack(lab, host, &Tool::K3s.default_data_dir()))?;
        let plan = json!({"server": k3s.url(), "token": k3s.token}).to_string();
        let coordinator = rejoin_and_add(lab, &k3s.cluster, "system-agent", &plan, [w1, w2])?;
        w1.run("grep -rs noderoll/joining /etc/rancher")?.exited(1)?;

        // The server was set up by hand. It gets the system agent as an imported cluster's nodes do.
        server.sh(&format!(
            "export CATTLE_ROLE_NONE=true CATTLE_SERVER=https://10.77.0.11:8443
             /opt/standins/rancher/system-agent-install.sh --token {REGISTRATION_TOKEN} \
               --ca-checksum $(sha256sum </srv/rancher/ca.pem | cut -d' ' -f1)
             systemctl is-active rancher-system-agent"
        ))?;
        coordinator.enrol_nodes([server], &[])?;
        assert_eq!(coordinator.host("cp1")?["distribution"], "k3s");

        in_parallel([w1, w2], |host| k3s.cluster.require_back_after_reboot(host, host.name()))
            .map(drop)
    })
}
