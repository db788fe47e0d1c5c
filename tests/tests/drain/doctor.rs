//! `noderoll doctor`: every finding, from a kubeconfig that may only read.

use std::collections::BTreeSet;

use anyhow::Result;
use noderoll_tests::{Workload, in_parallel};
use serde_json::json;

use crate::{FLEET, standalone};

#[test]
#[ignore = "needs root and the lab"]
fn it_names_each_trouble_with_no_right_to_write() -> Result<()> {
    FLEET.test(|_, fleet| {
        let cluster = &fleet.cluster;
        cluster.run(
            "kubectl create serviceaccount reader
             kubectl create clusterrole reader --verb=get,list,watch --resource='*.*'
             kubectl create clusterrolebinding reader --clusterrole=reader --serviceaccount=default:reader
             token=$(kubectl create token reader); cp $KUBECONFIG reader.yaml; export KUBECONFIG=reader.yaml
             kubectl config set-credentials reader --token=$token
             kubectl config set-context reader --cluster=default --user=reader
             kubectl config unset current-context",
        )?.exited(0)?;
        let doctor = |more| standalone(cluster, &format!("doctor --kubeconfig reader.yaml --context reader {more}"));
        doctor("")?.exited(0)?.mentions("Nodes checked: 4. Blockers: 0.")?;
        doctor("w11")?.exited(2)?.mentions("did you mean w1?")?;
        standalone(cluster, "doctor --kubeconfig absent.yaml")?.exited(2)?.mentions("absent.yaml")?;

        let workloads = [
            Workload::new("Pod", "bare"),
            Workload::deployment("cache").replicas(2).volume(json!({"emptyDir": {}})),
            Workload::deployment("files").volume(json!({"hostPath": {"path": "/data/files"}})).budget("files", json!({"maxUnavailable": "0%"})),
            Workload::new("DaemonSet", "kured"),
        ];
        let workloads = in_parallel(workloads, |workload| workload.only_on("w1").start(cluster))?;
        let found = doctor("w1 -o json")?.exited(3)?.json()?;
        let line = |finding: &serde_json::Value| ["severity", "check", "object"].map(|key| finding[key].as_str().unwrap()).join(" ");
        let expected = [
            "Blocker budget-never-allows default/files",
            "Blocker empty-dir default/cache",
            "Blocker unmanaged-pod default/bare",
            "Warning all-replicas-on-one-node default/cache",
            "Warning fits-nowhere default/cache",
            "Warning fits-nowhere default/files",
            "Warning local-data /data/files",
            "Warning other-node-manager default/kured",
            "Warning single-replica default/files",
        ];
        assert_eq!(found.as_array().unwrap().iter().map(line).collect::<BTreeSet<_>>(), expected.map(str::to_owned).into());
        doctor("-l kubernetes.io/hostname=w2")?.exited(0)?;
        cluster.delete_all(workloads)
    })
}
