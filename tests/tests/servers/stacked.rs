//! Three servers that each run an etcd member. Any test leaves three, though not always the same.

use std::fs;

use anyhow::Result;
use noderoll_tests::{
    Host, PATIENCE, Shared, Workload, example, in_parallel, repository, rollout, wait_for,
    wait_until,
};
use serde_json::json;

use crate::etcd;
use crate::trio::Trio;

static TRIO: Shared<Trio> = Shared::new(|lab| Trio::form(lab, None, |_| Ok(())));

const SERVERS: &str = "nodes: {selector: node-role.kubernetes.io/control-plane}";

/// It writes in the clear, so that the other servers can still read.
const ENCRYPTION: &str = "\
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources: [{resources: [secrets], providers: [{identity: {}}]}]
";
const TUNE_BY_HAND: &str = r"cd /etc/kubernetes/manifests
  sed -e '/^    - etcd$/a\    - --quota-backend-bytes=3000000000' etcd.yaml >/root/etcd.yaml
  sed -e '/^    - kube-apiserver$/a\    - --encryption-provider-config=/etc/keys/encryption.yaml' \
      -e '/^    volumeMounts:$/a\    - mountPath: /etc/keys\n      name: keys' \
      -e '/^  volumes:$/a\  - hostPath:\n      path: /etc/keys\n    name: keys' kube-apiserver.yaml >/root/kube-apiserver.yaml
  mv /root/etcd.yaml /root/kube-apiserver.yaml .";

fn replacement(old: &Host, new: &Host) -> Result<String> {
    Ok(example("replace-server.yaml")?.replace(
        "cp1: {replacement: cp4}",
        &format!("{}: {{replacement: {}}}", old.name(), new.name()),
    ))
}

fn signal_etcd(host: &Host, signal: &str) -> Result<()> {
    host.sh(&format!("pkill -{signal} -x etcd")).map(drop)
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_all_three_rejoin_and_whatever_points_at_one_is_found() -> Result<()> {
    TRIO.test(|_, trio| {
        let (cluster, coordinator, (servers, _)) = (&trio.cluster, &trio.coordinator, trio.roles()?);
        let (first, direct) = (servers[0], trio.address_of(servers[0])?);
        let file = rollout("rejoin", &[SERVERS, "method: Rejoin", "steps: [{hook: bare}]"]);
        for server in servers {
            server.install_counted_hook("bare", "! pgrep -x etcd && [ ! -e /var/lib/etcd/member ] && [ ! -e /etc/kubernetes/pki/ca.key ]")?;
            server.write("/etc/kubernetes/pki/oidc-ca.crt", "the operator's")?;
        }
        first.write("/etc/keys/encryption.yaml", ENCRYPTION)?;
        first.sh(TUNE_BY_HAND)?;
        wait_for("its API server to restart", PATIENCE, || {
            first.sh("pgrep -f encryption-provider-confi[g]; pgrep -f quota-backend-byte[s]")?;
            cluster.kubectl(&["--server", &format!("https://{direct}:6443"), "get", "--raw", "/readyz"])
        })?;
        let point_proxy = |from: &str, to: &str| {
            cluster.run(&format!("kubectl -n kube-system get cm kube-proxy -o yaml | sed 's|//{from}:|//{to}:|' | kubectl replace -f -"))?.exited(0)
        };
        point_proxy("10.77.0.10", &direct)?;
        coordinator.apply(&file)?.exited(3)?.mentions(&format!("kube-system/kube-proxy points at {}", first.name()))?;
        point_proxy(&direct, "10.77.0.10")?;

        // These two noderoll mends by itself.
        trio.worker.sh(&format!("sed -i 's|//10.77.0.10:|//{direct}:|' /etc/kubernetes/kubelet.conf; systemctl restart kubelet"))?;
        let balanced = fs::read_to_string(cluster.coordinators_kubeconfig())?;
        fs::write(cluster.coordinators_kubeconfig(), balanced.replace("//10.77.0.10:", &format!("//{direct}:")))?;
        coordinator.restart()?;
        // It tolerates the server's taint, and needs its kubelet and API server until it has stopped.
        let slow = Workload::deployment("slow").only_on(first.name()).pod("tolerations", json!([{"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"}]));
        let slow = slow.script("trap 'sleep 3; exit' TERM; sleep 2147483647 & wait").start(cluster)?;

        let (before, nodes, witness) = (etcd(coordinator)?, cluster.list(&["nodes"])?, trio.witness()?);
        let applied = coordinator.apply(&file)?.exited(0)?;
        assert_eq!(witness.stop()?, [3, 2, 3, 2, 3, 2, 3]);
        applied
            .mentions(&format!("etcd, without {}: 2 of 2 voters healthy, 0 more may fail", first.name()))?
            .mentions("is the server address of w1")?
            .mentions("the coordinator's kubeconfig points at")?;
        fs::write(cluster.coordinators_kubeconfig(), balanced)?;

        let after = etcd(coordinator)?;
        assert_eq!((&after["id"], trio.roles()?.0.map(Host::name)), (&before["id"], servers.map(Host::name)));
        for (place, server) in servers.into_iter().enumerate() {
            let node = cluster.node(server.name())?;
            assert_ne!(after["members"][place]["id"], before["members"][place]["id"]);
            assert_ne!(node["metadata"]["uid"], nodes[place]["metadata"]["uid"]);
            assert_eq!([&node["metadata"]["labels"], &node["spec"]["taints"]], [&nodes[place]["metadata"]["labels"], &nodes[place]["spec"]["taints"]]);
            assert_eq!((server.runs("bare")?, server.read("/etc/kubernetes/pki/oidc-ca.crt")?), (1, "the operator's".into()));
        }
        first.sh("pgrep -f 'encryption-provider-confi[g]'; pgrep -f 'quota-backend-byte[s]=3000000000'")?;
        assert_eq!(first.read("/etc/kubernetes/manifests/kube-apiserver.yaml")?, first.read("/var/lib/noderoll-agent/manifests/kube-apiserver.yaml")?);
        assert!(trio.worker.read("/etc/kubernetes/kubelet.conf")?.contains("//10.77.0.10:6443"));
        assert!(cluster.get(&["-n", "kube-system", "secret", "kubeadm-certs"]).is_err());
        slow.remove(cluster)?;
        cluster.require_back_after_restart(servers)?;
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_all_three_get_new_addresses() -> Result<()> {
    TRIO.test(|_, trio| {
        let (servers, witness) = (trio.roles()?.0, trio.witness()?);
        let new_address = |host: &Host| format!("10.77.0.{}", host.address().octets()[3] + 100);
        let overrides = servers
            .map(|server| format!("{}: {{address: {}}}", server.name(), new_address(server)));
        let overrides = format!("overrides: {{{}}}", overrides.join(", "));
        trio.coordinator
            .apply(&rollout(
                "renumber",
                &[SERVERS, "method: Rejoin", "steps: [{network: {}}]", &overrides],
            ))?
            .exited(0)?;

        assert_eq!(witness.stop()?, [3, 2, 3, 2, 3, 2, 3]);
        let members = &etcd(&trio.coordinator)?["members"];
        for (place, server) in trio.roles()?.0.into_iter().enumerate() {
            assert_eq!(trio.address_of(server)?, new_address(server));
            assert_eq!(
                members[place]["peerUrls"],
                json!([format!("https://{}:2380", new_address(server))])
            );
        }
        trio.cluster.require_back_after_restart(servers)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_live_server_is_replaced_by_adding_first() -> Result<()> {
    TRIO.test(|_, trio| {
        let (([old, ..], spare), witness) = (trio.roles()?, trio.witness()?);
        trio.cluster.kubectl(&["label", "node", old.name(), "rack=r1"])?;
        // The flag is in no configuration of the cluster's, and its file is in a directory that the pod mounts already.
        let (flag, file) = ("--allow-metric-labels-manifest=/etc/ssl/certs/labels.yaml", replacement(old, spare)?);
        for server in trio.roles()?.0 {
            server.write("/etc/ssl/certs/labels.yaml", "{}")?;
            server.sh(&format!("cd /etc/kubernetes/manifests; sed '/^    - kube-controller-manager$/a\\    - {flag}' kube-controller-manager.yaml >/root/edited; mv /root/edited kube-controller-manager.yaml"))?;
        }
        trio.coordinator.with_file(&["plan", "--again"], &file)?.exited(3)?.mentions("it lacks /etc/ssl/certs/labels.yaml")?;
        spare.write("/etc/ssl/certs/labels.yaml", "{}")?;
        trio.coordinator.with_file(&["apply", "--yes", "--wait", "--again"], &file)?.exited(0)?;
        assert!(spare.read("/etc/kubernetes/manifests/kube-controller-manager.yaml")?.contains(flag));

        assert_eq!(witness.stop()?, [3, 4, 3]);
        assert_eq!(trio.roles()?.1.name(), old.name());
        assert_eq!(trio.cluster.node(spare.name())?["metadata"]["labels"]["rack"], "r1");
        assert_eq!(old.sh("pgrep -x 'etcd|kube.*' || true; find /etc/kubernetes /var/lib/etcd -type f ! -name 'oidc*' 2>/dev/null || true")?, "");
        trio.cluster.require_back_after_restart([spare])?;
        trio.cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_dead_server_is_removed_first_once_it_is_confirmed_off() -> Result<()> {
    TRIO.test(|_, trio| {
        let (coordinator, ([other, _, dead], spare), witness) =
            (&trio.coordinator, trio.roles()?, trio.witness()?);
        let unconfirmed = replacement(dead, spare)?;
        let file = format!("{unconfirmed}  confirmedOff: [{}]\n", dead.name());
        coordinator.with_file(&["plan"], &file)?.exited(3)?.mentions("still running")?;

        dead.power_off()?;
        let reboot = rollout(
            "reboot",
            &[&format!("nodes: {{names: [{}]}}", other.name()), "steps: [{reboot: Always}]"],
        );
        let arithmetic =
            format!("etcd needs 2 of its 3 voters, and without {} it would have 1", other.name());
        wait_for("the refusal", PATIENCE, || {
            coordinator.with_file(&["plan"], &reboot)?.exited(3)?.mentions(&arithmetic)
        })?;
        coordinator.apply(&reboot)?.exited(3)?;
        coordinator.wait_host(dead.name(), "to be NotReady", |host| {
            host["status"][0] == "NotReady" && host["connected"] == false
        })?;
        coordinator
            .with_file(&["plan", "--again"], &unconfirmed)?
            .exited(3)?
            .mentions("confirmedOff")?;
        coordinator.with_file(&["apply", "--yes", "--wait", "--again"], &file)?.exited(0)?;

        assert_eq!(witness.stop()?, [3, 2, 3]);
        assert_eq!(trio.roles()?.1.name(), dead.name());
        trio.cluster.require_back_after_restart([spare])?;
        dead.wipe()?;
        coordinator.enrol(dead, &[])
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn the_next_server_waits_while_a_member_is_down() -> Result<()> {
    TRIO.test(|_, trio| {
        let (coordinator, (servers, _)) = (&trio.coordinator, trio.roles()?);
        let is_leader =
            |place: &usize| etcd(coordinator).unwrap()["members"][*place]["role"] == "Leader";
        let leader = (0..3).find(is_leader).unwrap();
        // The leader would go last, whatever the order of the names.
        let [first, second] = [1, 2].map(|step| servers[(leader + step) % 3]);
        servers.iter().try_for_each(|server| server.install_counted_hook("patch", "true"))?;
        let nodes = format!("nodes: {{names: [{}, {}]}}", first.name(), second.name());
        coordinator.begin(&rollout(
            "patch",
            &[&nodes, "canary: {approve: true}", "steps: [{hook: patch}]"],
        ))?;
        coordinator.expect(4, "watch patch")?;

        signal_etcd(first, "STOP")?;
        coordinator.expect(0, "approve patch")?;
        coordinator.wait_status("patch", second.name(), "etcd needs 2 of its 3 voters")?;
        assert_eq!((second.runs("patch")?, trio.cluster.is_cordoned(second.name())?), (0, false));
        signal_etcd(first, "CONT")?;
        coordinator.expect(0, "watch patch")?;
        assert_eq!((first.runs("patch")?, second.runs("patch")?), (1, 1));
        Ok(())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_the_snapshot_restores_by_the_steps_in_the_manual() -> Result<()> {
    TRIO.test(|lab, trio| {
        let (cluster, coordinator, (servers, _)) =
            (&trio.cluster, &trio.coordinator, trio.roles()?);
        cluster.kubectl(&["create", "configmap", "before"])?;
        servers[0].install_hook("nothing", "true")?;
        let nodes = format!("nodes: {{names: [{}]}}", servers[0].name());
        coordinator
            .apply(&rollout("snapshot", &[&nodes, "steps: [{hook: nothing}]"]))?
            .exited(0)?;
        cluster
            .run("kubectl delete configmap before; kubectl create configmap after")?
            .exited(0)?;

        let log = coordinator.expect(0, &format!("logs {}", servers[0].name()))?.stdout;
        let (path, holder) = log
            .lines()
            .filter_map(|line| line.strip_prefix("saved and verified ")?.split_once(" on "))
            .next_back()
            .unwrap();
        assert_ne!(holder, servers[0].name());
        let members = in_parallel(servers, |server| {
            lab.sh(&format!(
                "on-host {holder} cat {path} | on-host {} sh -c 'cat >/root/snapshot.db'",
                server.name()
            ))?;
            Ok(format!("{}=https://{}:2380", server.name(), trio.address_of(server)?))
        })?;

        let manual = fs::read_to_string(repository("docs/servers.md"))?;
        let section = manual.split_once("## Restoring a snapshot").unwrap().1;
        let steps: Vec<_> = section
            .split("```sh\n")
            .skip(1)
            .map(|rest| rest.split_once("```").unwrap().0)
            .collect();
        assert_eq!(steps.len(), 3);
        for step in steps {
            in_parallel(servers.into_iter().zip(&members), |(server, own)| {
                let (name, peer) = own.split_once('=').unwrap();
                server.sh(&format!("NAME={name} PEER={peer} MEMBERS={}\n{step}", members.join(",")))
            })?;
        }
        wait_for("the restored cluster", PATIENCE, || cluster.get(&["configmap", "before"]))?;
        wait_until("three voters and API servers", PATIENCE, || {
            let etcd = etcd(coordinator)?;
            let ready = etcd["apiServers"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|server| server["trouble"].is_null())
                .count();
            Ok(etcd["quorum"]["healthy"] == 3 && ready == 3)
        })?;
        assert!(!cluster.kubectl(&["get", "configmaps"])?.contains("after"));
        cluster.kubectl(&["delete", "configmap", "before"]).map(drop)
    })
}
