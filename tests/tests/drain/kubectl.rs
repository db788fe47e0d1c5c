//! `noderoll drain` beside the real `kubectl drain`, on a node with every kind of pod.

use std::collections::BTreeSet;

use anyhow::Result;
use noderoll_tests::{Cluster, Fleet, Outcome, PATIENCE, Run, Workload, in_parallel, wait_until};
use serde_json::json;

use crate::FLEET;

const SKIP_WAIT: &str = "--skip-wait-for-delete-timeout=1";
const FLAGS: [&str; 6] = [
    "--force",
    "--ignore-daemonsets",
    "--delete-emptydir-data",
    "--disable-eviction",
    "--pod-selector=app in (bare,cache,done,held,orphan,web)",
    SKIP_WAIT,
];

/// Gives what must be deleted afterwards.
fn populate(fleet: &Fleet) -> Result<Vec<Workload>> {
    let (cluster, scratch) = (&fleet.cluster, json!({"emptyDir": {}}));
    let owned = |api: &str, kind: &str| json!([{"apiVersion": api, "kind": kind, "name": "gone", "uid": "1", "controller": true}]);
    let mirror = Workload::new("Pod", "mirror").volume(scratch.clone());
    let running = [
        Workload::deployment("web"),
        Workload::deployment("cache").volume(scratch.clone()),
        Workload::new("DaemonSet", "daemon").volume(scratch.clone()),
        Workload::new("Job", "job").pod("restartPolicy", json!("Never")),
        Workload::new("Pod", "bare"),
        Workload::new("Pod", "held")
            .metadata("finalizers", json!(["example.com/hold"]))
            .metadata("ownerReferences", owned("example.com/v1", "Widget")),
        Workload::new("Pod", "extension")
            .metadata("ownerReferences", owned("example.com/v1", "DaemonSet")),
    ];
    let mut all = in_parallel(running, |workload| workload.only_on("w1").start(cluster))?;
    fleet.workers[0].write("/etc/kubernetes/manifests/mirror.json", mirror.object().to_string())?;
    let finished = |name, script| {
        Workload::new("Pod", name)
            .script(script)
            .pod("restartPolicy", json!("Never"))
            .volume(scratch.clone())
            .only_on("w1")
    };
    for workload in [finished("done", "true"), finished("failed", "false")] {
        cluster.apply(&workload.manifest())?;
        all.push(workload);
    }
    // The garbage collector would take the pod of a DaemonSet that is gone, but for an owner that it cannot look up.
    let owners = json!([owned("apps/v1", "DaemonSet")[0], {"apiVersion": "example.com/v1", "kind": "Widget", "name": "unknown", "uid": "2"}]);
    all.push(
        Workload::new("Pod", "orphan")
            .metadata("ownerReferences", owners)
            .only_on("w1")
            .start(cluster)?,
    );
    cluster.kubectl(&["delete", "pod", "held", "--grace-period=1", "--wait=false"])?;
    cluster.run("kubectl wait --for=create pod/mirror-w1 --timeout=60s
                 kubectl wait --for=jsonpath=.status.phase=Succeeded pod/done; kubectl wait --for=jsonpath=.status.phase=Failed pod/failed
                 kubectl wait --for=jsonpath=.status.containerStatuses[0].state.terminated pod/held; sleep 3")?.exited(0)?;
    Ok(all)
}

/// Whether it went ahead, and the pods that it would remove or else those that it refused over.
fn verdict(outcome: &Outcome, pods: &BTreeSet<String>) -> (bool, BTreeSet<String>) {
    let went_ahead = outcome.code == 0;
    let telling = |line: &&str| {
        if went_ahead {
            line.starts_with("evicting pod")
        } else {
            line.starts_with("cannot delete") || line.contains(" has pod ")
        }
    };
    let lines = outcome.stdout.lines().chain(outcome.stderr.lines()).filter(telling);
    let words = lines.flat_map(|line| line.split([' ', ',']));
    (went_ahead, words.filter(|word| pods.contains(*word)).map(str::to_owned).collect())
}

fn pods_on_w1(cluster: &Cluster) -> Result<BTreeSet<String>> {
    let listed = cluster.list(&["pods", "-A", "--field-selector=spec.nodeName=w1"])?;
    let name = |pod: &serde_json::Value| {
        Some(format!(
            "{}/{}",
            pod["metadata"]["namespace"].as_str()?,
            pod["metadata"]["name"].as_str()?
        ))
    };
    Ok(listed.iter().filter_map(name).collect())
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_both_pick_the_same_pods_for_every_combination_of_flags() -> Result<()> {
    FLEET.test(|_, fleet| {
        let cluster = &fleet.cluster;
        let workloads = populate(fleet)?;
        let pods = pods_on_w1(cluster)?;
        let drain = |program, flags: &[&str]| {
            cluster.command(program).args(["drain", "w1"]).args(flags).outcome()
        };
        let mut verdicts = BTreeSet::new();
        for combination in 0..1 << FLAGS.len() {
            let chosen = FLAGS.iter().enumerate().filter(|(bit, _)| combination >> bit & 1 == 1);
            let mut flags: Vec<_> =
                chosen.map(|(_, flag)| *flag).chain(["--dry-run=client"]).collect();
            // With no limit at all, the two differ over `held` after a minute, which is checked below.
            if !flags.contains(&SKIP_WAIT) {
                flags.push("--skip-wait-for-delete-timeout=3600");
            }
            let [theirs, ours] =
                &in_parallel(["kubectl", "noderoll"], |program| drain(program, &flags))?[..]
            else {
                unreachable!()
            };
            assert_eq!(verdict(ours, &pods), verdict(theirs, &pods), "{ours}\n{theirs}");
            verdicts.insert(verdict(ours, &pods));
        }
        assert!(verdicts.len() >= 8 && !cluster.is_cordoned("w1")?, "{verdicts:#?}");

        // For real, it removes just what kubectl said that it would.
        let flags = [
            "--force",
            "--ignore-daemonsets",
            "--delete-emptydir-data",
            "--grace-period=1",
            "--dry-run=client",
        ];
        let (_, picked) = verdict(&drain("kubectl", &flags)?, &pods);
        wait_until("noderoll alone to give up on the finalizer", PATIENCE, || {
            let (_, ours) = verdict(&drain("noderoll", &flags)?, &pods);
            Ok(picked.symmetric_difference(&ours).eq(["default/held"]))
        })?;
        cluster
            .run(r#"kubectl patch pod held -p '{"metadata": {"finalizers": null}}'"#)?
            .exited(0)?;
        drain(
            "noderoll",
            &["--force", "--ignore-daemonsets", "--delete-local-data", "--grace-period=1"],
        )?
        .exited(0)?;
        assert_eq!(pods_on_w1(cluster)?, &pods - &picked);

        fleet.workers[0].sh("rm /etc/kubernetes/manifests/mirror.json")?;
        cluster.delete_all(workloads)?;
        wait_until("the mirror pod to go", PATIENCE, || Ok(cluster.list(&["pods"])?.is_empty()))?;
        cluster.kubectl(&["uncordon", "w1"]).map(drop)
    })
}
