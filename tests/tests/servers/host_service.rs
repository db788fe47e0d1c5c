//! etcd as a service on hosts that are no Nodes, as Kubespray sets it up, with hooks on the coordinator.

use anyhow::Result;
use noderoll_tests::{Cluster, Coordinator, Layout, alone, in_parallel, rollout};
use serde_json::json;

use crate::witness::Witness;
use crate::{etcd, voters, wait_voters};

const CERTIFICATES: &str = r#"
mkdir -p pki; cd pki
new="openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
$new -subj /CN=etcd-ca -addext basicConstraints=critical,CA:true -addext keyUsage=keyCertSign -keyout ca.key -out ca.crt
$new -subj /CN=member -CA ca.crt -CAkey ca.key -addext "subjectAltName=$(printf IP:10.77.0.%s, 31 32 33 34)IP:127.0.0.1" \
  -keyout member.key -out member.crt
for file in ca.crt:etcd/ca.crt member.crt:apiserver-etcd-client.crt member.key:apiserver-etcd-client.key; do
  on-host cp1 install -D /dev/stdin /etc/kubernetes/pki/${file#*:} <${file%:*}
done"#;

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_member_that_is_a_host_service_is_swapped_by_hooks() -> Result<()> {
    alone(|lab| {
        let mut members =
            lab.boot_all(&[("e1", 31), ("e2", 32), ("e3", 33), ("e4", 34), ("cp1", 11)])?;
        let server = members.remove(4);
        lab.sh(CERTIFICATES)?;
        lab.write("programs/etcd-host", include_str!("etcd-host"))?;
        lab.sh("chmod +x programs/etcd-host
                for host in e1 e2 e3; do etcd-host start $host new e1=https://10.77.0.31:2380,e2=https://10.77.0.32:2380,e3=https://10.77.0.33:2380; done")?;
        let pki = |file: &str| format!("/etc/kubernetes/pki/{file}");
        let external = json!({
            "endpoints": members[..3].iter().map(|host| format!("https://{}:2379", host.address())).collect::<Vec<_>>(),
            "caFile": pki("etcd/ca.crt"), "certFile": pki("apiserver-etcd-client.crt"), "keyFile": pki("apiserver-etcd-client.key"),
        });
        let cluster = Cluster::found(
            lab,
            &server,
            Layout { etcd: Some(json!({"external": external})), ..Layout::default() },
        )?;
        cluster.wait_ready("cp1")?;
        let coordinator = Coordinator::start(&cluster)?;
        in_parallel(members.iter().chain([&server]), |host| coordinator.enrol(host, &[]))?;
        assert_eq!(voters(&coordinator)?, ["e1", "e2", "e3"]);

        let file = rollout("swap", &["method: Replace", "overrides: {e1: {replacement: e4}}"]);
        coordinator.apply(&file)?.exited(3)?.mentions("only your hooks know how it leaves")?;
        coordinator.begin(
            &cluster.registration_with("custom: {leave: leave, join: join, runOn: Coordinator}"),
        )?;
        coordinator.apply(&file)?.exited(3)?.mentions("the coordinator has no hook")?;
        for hook in ["leave", "join"] {
            coordinator.install_hook(
                hook,
                &format!(
                    "#!/bin/sh -e\n[ $NODEROLL_ROLES = etcd ]\nexec etcd-host {hook} $NODEROLL_NODE"
                ),
            )?;
        }

        let (id, witness) = (etcd(&coordinator)?["id"].take(), Witness::start(&cluster, &server)?);
        coordinator
            .apply(&file)?
            .exited(0)?
            .mentions("e1 is an etcd endpoint of the API server on cp1")?;
        assert_eq!(witness.stop()?, [3, 4, 3]);
        assert_eq!(
            (voters(&coordinator)?, &etcd(&coordinator)?["id"]),
            (vec!["e2".into(), "e3".into(), "e4".into()], &id)
        );
        assert_eq!(
            (cluster.list(&["nodes"])?.len(), &coordinator.host("e1")?["status"]),
            (1, &json!(["Spare"]))
        );
        members[3].power_off().and_then(|()| members[3].power_on())?;
        wait_voters(&coordinator, 3)
    })
}
