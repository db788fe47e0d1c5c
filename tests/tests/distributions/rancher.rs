//! Rancher's custom clusters, with each kind of registration.

use anyhow::Result;
use noderoll_tests::{
    Cluster, Coordinator, Host, K3sCluster, Lab, PATIENCE, Tool, alone, in_parallel, wait_for,
};
use serde_json::json;

use crate::{both, prepare_docker, require_own_container_intact};

const API_KEY: &str = "token-x7:the-labs-api-key";
const REGISTRATION_TOKEN: &str = "the-labs-registration-token-which-is-secret";

/// Starts Rancher on the cluster's server, with `plan` for the hosts that register. Registers `w1`, rejoins it, and adds `w2`.
fn rejoin_and_add(
    lab: &Lab,
    cluster: &Cluster,
    kind: &str,
    plan: &str,
    [w1, w2]: [&Host; 2],
) -> Result<()> {
    let server = cluster.server();
    server.install_standins(&[
        "rancher/server",
        "rancher/system-agent-install.sh",
        "rancher/rancher-system-agent",
    ])?;
    for (name, text) in
        [("api-key", API_KEY), ("registration-token", REGISTRATION_TOKEN), ("plan", plan)]
    {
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

    crate::rejoin(cluster, &coordinator, w1)?;
    crate::add(cluster, &coordinator)?;
    assert!(cluster.list(&["jobs"])?.is_empty());
    let secrets = format!("grep -rlF -e {API_KEY} -e {REGISTRATION_TOKEN}");
    lab.run(&format!("{secrets} coordinator logs/coordinator.log"))?.exited(1)?;
    w1.run(&format!("{secrets} /var/lib/noderoll-agent"))?.exited(1).map(drop)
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
        rejoin_and_add(
            lab,
            &cluster,
            "docker",
            &server.sh("/opt/standins/rke/node-kubeconfig")?,
            [w1, w2],
        )?;
        require_own_container_intact(w1)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn with_the_system_agent() -> Result<()> {
    alone(|lab| {
        let [server, w1, w2] = &lab.boot_all(&[("cp1", 11), ("w1", 21), ("w2", 22)])?[..] else {
            unreachable!()
        };
        let k3s = K3sCluster::form(lab, Tool::K3s, "default", 244, server)?;
        // The real agent would pull these.
        in_parallel([w1, w2], |host| Tool::K3s.unpack(lab, host, &Tool::K3s.default_data_dir()))?;
        let plan = json!({"server": k3s.url(), "token": k3s.token}).to_string();
        rejoin_and_add(lab, &k3s.cluster, "system-agent", &plan, [w1, w2])?;
        w1.run("grep -rs noderoll/joining /etc/rancher")?.exited(1).map(drop)
    })
}
