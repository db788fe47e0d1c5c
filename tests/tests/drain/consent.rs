//! What was shown is what runs, and in the cluster that was meant.

use anyhow::{Result, ensure};
use noderoll_tests::{PATIENCE, Run, document, rollout, wait_for};
use serde_json::Value;

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn a_yes_covers_only_the_nodes_that_were_shown() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        let spec = ["nodes: {selector: pick=yes}", "needed: {run: 'exit 1'}", "steps: [{run: 'true'}]"];
        lab.write("picked.yaml", rollout("picked", &spec))?;
        let answer = |answers: &str| {
            cluster.run(&format!(
                "export NODEROLL_CONFIG=coordinator/admin.yaml; rm -f asked
                 kubectl label node w1 pick=yes >&2; kubectl label node w2 pick- >&2
                 plans() {{ until noderoll plan -f picked.yaml | grep -q \"InPlace of $1\"; do sleep 0.1; done; }}
                 plans '1 node'
                 {{ until grep -qs 'Go ahead' asked; do sleep 0.1; done
                    kubectl label node w2 pick=yes >&2; plans '2 nodes'; printf '{answers}'
                 }} | noderoll apply --wait -f picked.yaml >asked 2>&1 && status=0 || status=$?
                 cat asked; exit $status"
            ))
        };
        let once = answer("y\\n")?.exited(3)?.stdout;
        let (first, second) = once.split_once("the plan has changed meanwhile").unwrap();
        assert!(first.contains("of 1 node") && second.contains("of 2 nodes") && second.contains("Go ahead?"), "{once}");
        coordinator.expect(2, "status picked")?;

        answer("y\\ny\\n")?.exited(0)?;
        assert_eq!(coordinator.phases("picked")?, ["Unneeded"; 2]);
        coordinator.expect(0, "delete rollout picked")?;
        cluster.kubectl(&["label", "node", "w1", "w2", "pick-"]).map(drop)
    })
}

/// It shares the first one's etcd, authority and users, so that only the UID tells them apart.
const SECOND_CLUSTER: &str = "cd /etc/kubernetes/pki
    systemd-run --unit=second-cluster --collect -p KillSignal=KILL --same-dir /opt/kubernetes/bin/kube-apiserver \
        --secure-port=7443 --advertise-address=10.77.0.11 --service-cluster-ip-range=10.96.0.0/12 \
        --tls-cert-file=apiserver.crt --tls-private-key-file=apiserver.key --client-ca-file=ca.crt \
        --etcd-servers=https://127.0.0.1:2379 --etcd-prefix=/second --etcd-cafile=etcd/ca.crt \
        --etcd-certfile=apiserver-etcd-client.crt --etcd-keyfile=apiserver-etcd-client.key \
        --service-account-issuer=https://second --service-account-key-file=sa.pub --service-account-signing-key-file=sa.key";

#[test]
#[ignore = "needs root and the lab"]
fn the_coordinator_keeps_to_its_cluster_until_it_is_moved_on_purpose() -> Result<()> {
    FLEET.test(|lab, fleet| {
        fleet.server.sh(SECOND_CLUSTER)?;
        let kubectl = |line: &str| lab.sh(&format!("kubectl --kubeconfig both.yaml {line}"));
        fleet.cluster.run(
            "cp $KUBECONFIG both.yaml; export KUBECONFIG=both.yaml
             on-host cp1 cat /etc/kubernetes/pki/ca.crt >both.crt
             kubectl config rename-context $(kubectl config current-context) first
             kubectl config set-cluster second --server=https://10.77.0.11:7443 --certificate-authority=both.crt
             kubectl config set-context second --cluster=second --user=kubernetes-admin",
        )?.exited(0)?;
        let uid_of = |context: &str| {
            let line = format!("--context {context} get namespace kube-system -o jsonpath={{.metadata.uid}}");
            let ready = format!("--context {context} get --raw /readyz");
            wait_for("the cluster to be ready", PATIENCE, || kubectl(&ready).and(kubectl(&line)))
        };
        let (first, second) = (uid_of("first")?, uid_of("second")?);

        // A run that began in one cluster does not go on in another.
        let ours = &fleet.coordinator;
        ours.expect(0, "hold w1")?;
        ours.begin(&rollout("begun", &["nodes: {names: [w1]}", "steps: [{run: 'true'}]"]))?;
        let kubeconfig = format!("kubeconfig: {}", lab.dir().join("both.yaml").display());
        let moved = [kubeconfig.as_str(), "context: second", &format!("uid: {second}")];
        ours.apply(&document("Cluster", "default", &moved))?.exited(3)?.mentions("begun is unfinished")?;
        for line in ["abort begun", "delete rollout begun", "release w1"] {
            ours.expect(0, line)?;
        }

        // This installation finds the first cluster owned by the fleet's, and so changes nothing there.
        let serve = || {
            let line = "serve --data-dir pinned --listen 127.0.0.1:7445 --kubeconfig both.yaml";
            lab.spawn("pinned", lab.command("noderoll").args(line.split(' ')))
        };
        let noderoll = |line: &str| {
            lab.command("noderoll").args(["--config", "pinned/admin.yaml"]).args(line.split(' ')).outcome()
        };
        let wait_listed = |uid: &str, trouble: Option<&str>| {
            wait_for("the cluster to be listed", PATIENCE, || {
                let listed: Value = noderoll("get clusters -o json")?.json()?[0].clone();
                let is_as_wanted = match (listed["trouble"].as_str(), trouble) {
                    (Some(said), Some(wanted)) => said.contains(wanted),
                    (said, wanted) => said == wanted,
                };
                ensure!(listed["context"] == "first" && listed["uid"] == uid && is_as_wanted, "{listed}");
                Ok(())
            })
        };
        let apply = |line: &str| {
            lab.write("moved.yaml", document("Cluster", "default", &[line]))?;
            noderoll("apply -f moved.yaml")
        };
        let mut coordinator = serve()?;
        wait_listed(&first, Some("owned by another installation"))?;

        kubectl("config use-context second")?;
        coordinator.kill()?;
        coordinator = serve()?;
        wait_listed(&first, Some("owned by another installation"))?;
        let cure = format!("apply the Cluster with `uid: {second}`");
        apply("context: second")?.exited(3)?.mentions(&cure)?;

        kubectl("config set-context first --cluster=second")?;
        coordinator.kill()?;
        coordinator = serve()?;
        wait_listed(&first, Some(&cure))?;
        noderoll("take-over default")?.exited(1)?.mentions(&cure)?;
        let lease = "--context second -n kube-system get lease noderoll --ignore-not-found -o name";
        assert_eq!(kubectl(lease)?, "");

        apply(&format!("uid: {second}"))?.exited(0)?;
        wait_listed(&second, None)?;
        assert_eq!(kubectl(lease)?, "lease.coordination.k8s.io/noderoll");
        coordinator.kill()?;
        fleet.server.sh("systemctl stop second-cluster").map(drop)
    })
}
