//! Disruption budgets and webhooks: "never" is told from "not yet", and "not yet" is waited for.

use anyhow::Result;
use noderoll_tests::{OutageWatch, PATIENCE, Workload, rollout, wait_for, wait_until};
use serde_json::json;

use crate::{FLEET, drain_until};

const CHANGE_W1: [&str; 2] = ["nodes: {names: [w1]}", "steps: [{hook: change}]"];

#[test]
#[ignore = "needs root and the lab"]
fn budgets_that_can_never_allow_are_named_before_anything_is_written() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        fleet.install_hook("change", "")?;
        let single = Workload::new("StatefulSet", "pg").budget("pg-primary", json!({"minAvailable": 1})).only_on("w1").start(cluster)?;
        let generous = json!({"maxUnavailable": 5});
        let twice = Workload::deployment("shop").budget("first", generous.clone()).budget("second", generous).only_on("w1").start(cluster)?;
        let watch = OutageWatch::start(cluster)?;

        coordinator
            .apply(&rollout("never", &CHANGE_W1))?
            .exited(3)?
            .mentions("pod default/pg-0 of StatefulSet default/pg, which can never be evicted under PodDisruptionBudget default/pg-primary")?
            .mentions("matches the PodDisruptionBudgets default/first and default/second")?;
        coordinator.expect(0, "why w1")?.mentions("pg-primary")?.mentions("Waiting helps: no")?;
        assert_eq!((watch.stop()?.most_at_once, fleet.runs("change")?), (0, vec![0, 0, 0]));
        cluster.delete_all([single, twice])
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_primary_that_switches_over_on_the_cordon_is_waited_for() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        fleet.install_hook("change", "")?;
        let budget = json!({"minAvailable": 1, "selector": {"matchLabels": {"role": "primary"}}});
        let database =
            Workload::new("StatefulSet", "pg").budget("primary", budget).start_on(cluster, "w1")?;
        cluster.kubectl(&["cordon", "w1"])?;
        let database = database.replicas(2).start(cluster)?;
        cluster.run("kubectl uncordon w1; kubectl label pod pg-0 role=primary")?.exited(0)?;

        coordinator
            .with_file(&["apply", "--yes"], &rollout("switch", &CHANGE_W1))?
            .exited(0)?
            .mentions("Warning budget-needs-operator")?;
        coordinator.wait_status("switch", "w1", "until its operator reacts")?;
        coordinator
            .expect(0, "why w1")?
            .mentions("Owner: StatefulSet default/pg")?
            .mentions("Waiting helps: yes")?;
        assert_eq!(fleet.workers[0].runs("change")?, 0);
        cluster
            .run("kubectl label pod pg-1 role=primary; kubectl label pod pg-0 role-")?
            .exited(0)?;
        coordinator.expect(0, "watch switch")?;
        database.remove(cluster)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_pod_that_may_leave_only_after_another_does_not_jam_the_drain() -> Result<()> {
    FLEET.test(|_, fleet| {
        let cluster = &fleet.cluster;
        let first = Workload::deployment("a")
            .budget("a", json!({"minAvailable": 1}))
            .only_on("w1")
            .start(cluster)?;
        let last = Workload::deployment("z").start_on(cluster, "w1")?;
        let mut drain = drain_until(cluster, "order", "w1", "PodDisruptionBudget default/a")?;
        wait_until("z to leave", PATIENCE, || Ok(!cluster.nodes_of("z")?.contains(&"w1".into())))?;
        assert_eq!(cluster.nodes_of("a")?, ["w1"]);
        cluster.kubectl(&["delete", "pdb", "a"])?;

        drain.wait()?.exited(0)?;
        cluster.delete_all([first, last])?;
        cluster.kubectl(&["uncordon", "w1"]).map(drop)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_webhook_is_asked_again_until_the_deadline_and_a_timeout_is_a_failure() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (cluster, coordinator, server) = (&fleet.cluster, &fleet.coordinator, &fleet.server);
        fleet.install_hook("change", "")?;
        server.write("/srv/webhook/webhook.py", include_str!("webhook.py"))?;
        let authority = server.sh(
            "cd /srv/webhook; echo deny >answers
             openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=w -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem 2>/dev/null
             systemd-run -qdu webhook python3 webhook.py; base64 -w0 cert.pem",
        )?;
        let webhook = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "kafka"},
            "webhooks": [{"name": "kafka.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
                "clientConfig": {"url": "https://127.0.0.1:9443", "caBundle": authority},
                "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"]}]}]});
        let kafka = Workload::deployment("kafka").with(webhook).start_on(cluster, "w1")?;
        wait_for("the webhook to be asked", PATIENCE, || {
            crate::standalone(cluster, "drain w1 --ignore-daemonsets --dry-run=server")?.mentions("the broker is being moved")
        })?;

        let file = |timeout| rollout("kafka", &[CHANGE_W1[0], CHANGE_W1[1], timeout]);
        coordinator.apply(&file("drain: {timeout: 4s}"))?.exited(1)?.mentions("not drained within 4s")?.mentions("the broker is being moved")?;
        assert_eq!(fleet.workers[0].runs("change")?, 0);
        cluster.require_no_traces()?;

        server.write("/srv/webhook/answers", "deny deny deny drop allow")?;
        coordinator.begin(&file("drain: {timeout: 2m}"))?;
        coordinator.expect(0, "resume kafka --wait")?;
        assert_eq!((fleet.workers[0].runs("change")?, server.read("/srv/webhook/answers")?), (1, "allow".into()));
        kafka.remove(cluster)
    })
}
