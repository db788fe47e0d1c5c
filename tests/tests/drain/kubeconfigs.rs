//! Wherever the real kubectl connects, so does noderoll; and where it cannot, it names the cure.

use std::fs;

use anyhow::{Context, Result, ensure};
use noderoll_tests::{Cluster, Outcome, PATIENCE, Process, document, repository, wait_for};

use crate::FLEET;

const SET_UP: &str = r#"rm -rf office; mkdir -p office/elsewhere; cd office
    on-host cp1 tar -C /etc/kubernetes/pki -c ca.crt ca.key | tar -x
    openssl req -x509 -newkey rsa:2048 -nodes -keyout office.key -out office.crt -subj /CN=office \
        -addext subjectAltName=DNS:localhost
    kubectl create serviceaccount office
    kubectl create clusterrolebinding office --clusterrole=cluster-admin --serviceaccount=default:office
    kubectl create token office >token
    cat >plugin <<'END'
#!/bin/bash
cd "$(dirname "$0")"; echo "$KUBERNETES_EXEC_INFO" >>runs
pem() { awk '{printf "%s\\n", $0}' "$1"; }
case $1 in
    token) status='"token": "'$(cat token)'"' ;;
    brief) status='"token": "'$(cat token)'", "expirationTimestamp": "'$(date -u -d 50sec +%FT%TZ)'"' ;;
    certificate) status='"clientCertificateData": "'$(pem "$NAME.crt")'", "clientKeyData": "'$(pem "$NAME.key")'"' ;;
    *) exit 7 ;;
esac
echo '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {'"$status"'}}'
END
    chmod +x plugin"#;

/// Each case starts with these, in `office`. `config USER [CLUSTER] [SERVER]` writes a kubeconfig.
const HELPERS: &str = r#"cd office; export KUBECONFIG=$PWD/config; token=$(cat token); login=dana:p%40ss
    config() {
        echo "{apiVersion: v1, kind: Config, current-context: a, contexts: [{name: a, context: {cluster: c, user: u}}],
          clusters: [{name: c, cluster: {server: '${3:-https://10.77.0.11:6443}', ${2:-certificate-authority: ca.crt}}}],
          users: [{name: u, user: {$1}}]}" | sed '1i ---' >config
    }
    key() {
        openssl "$@" >user.key
        openssl req -new -key user.key -subj /O=system:masters/CN=dana |
            openssl x509 -req -CA ca.crt -CAkey ca.key -set_serial 1 >user.crt
        config 'client-certificate: user.crt, client-key: user.key'
    }
    plugin() {
        config "exec: {apiVersion: client.authentication.k8s.io/v1, command: ./plugin, args: [$1], env: [{name: NAME, value: user}],
          interactiveMode: IfAvailable, provideClusterInfo: true, installHint: ask the help desk}${2:+, $2}"
    }
    named() { config "token: $token" "certificate-authority: ca.crt, tls-server-name: kubernetes, $1" https://api.office.test:6443; }
    oidc() {
        config "auth-provider: {name: oidc, config: {client-id: a, idp-issuer-url: 'http://127.0.0.1:3132',
          id-token: e30.eyJleHAiOjF9.x, refresh-token: $1}}"
    }
    config "token: $token""#;

/// Nothing listens on port 9.
const BOTH_CONNECT: &[&str] = &[
    "export https_proxy=127.0.0.1:9 no_proxy=a.example,10.77.0.11",
    "export HTTPS_PROXY=http://127.0.0.1:9 NO_PROXY=10.77.0.0/24",
    "export http_proxy=127.0.0.1:9 ALL_PROXY=127.0.0.1:9",
    "named ''; export https_proxy=$login@127.0.0.1:3128",
    r#"named "proxy-url: 'http://$login@127.0.0.1:3128'"; export no_proxy='*' https_proxy=127.0.0.1:9"#,
    r#"named "proxy-url: 'socks5://$login@127.0.0.1:3130'""#,
    r#"cat ca.crt office.crt >both.crt; config "token: $token" "certificate-authority: both.crt, proxy-url: 'https://$login@localhost:3129'""#,
    r#"config "token: $token" "certificate-authority: office.crt" https://localhost:3131/k8s/clusters/c-1"#,
    r#"config "token: $token" "insecure-skip-tls-verify: true""#,
    r#"echo 'current-context: ""' >first; export KUBECONFIG=missing:first::config"#,
    "config 'tokenFile: token'; cd elsewhere; export KUBECONFIG=../config",
    r#"config "token: $token, as: dana, as-groups: ['system:masters'], client-certificate: ''""#,
    "key genrsa -traditional 2048",
    "key genpkey -algorithm ed25519",
    "key ecparam -genkey -name secp384r1",
    "key ecparam -genkey -name prime256v1; plugin certificate",
    r#"plugin fails "token: $token""#,
];

const NODEROLL_EXPLAINS: &[(&str, &str)] = &[
    ("export https_proxy=dana:hunter2@127.0.0.1:3128", "add 10.77.0.11 to no_proxy"),
    ("export KUBECONFIG=one:two", "no kubeconfig at one or two"),
    ("config 'token: hunter2'", "credentials have expired, or are for another cluster"),
    (
        "config '' 'certificate-authority: office.crt'",
        "check the kubeconfig's `certificate-authority`",
    ),
    ("config '' 'certificate-authority: ca.crt, tls-server-name: other'", "give one of its names"),
    ("key ecparam -genkey -name secp521r1", "P-256, P-384 or Ed25519"),
    ("config 'client-certificate: ca.crt, client-key: office.key'", "not that of the certificate"),
    ("plugin fails", "exit status: 7"),
    ("plugin token; sed -i s,./plugin,./absent, config", "ask the help desk"),
    ("oidc hunter2", "log in to OIDC again"),
];

/// The office lasts until this is dropped.
fn open_office(cluster: &Cluster) -> Result<[Process; 2]> {
    noderoll_tests::require(&["openssl:openssl"])?;
    cluster.run(SET_UP)?.exited(0)?;
    let lab = cluster.lab();
    let mut office = lab.command("python3");
    let office = lab.spawn("office", office.arg(repository("tests/tests/drain/office.py")))?;
    let mut rancher = cluster.command("kubectl");
    rancher.args(["proxy", "--port=3133", "--api-prefix=/k8s/clusters/c-1/"]);
    let rancher = lab.spawn("gateway", &mut rancher)?;
    office.wait_for("the office is open")?;
    rancher.wait_for("Starting to serve")?;
    Ok([office, rancher])
}

fn in_office(cluster: &Cluster, case: &str, then: &str) -> Result<Outcome> {
    cluster.run(&format!("{HELPERS}\n{case}\n{then}"))
}

#[test]
#[ignore = "needs root and the lab"]
fn doctor_and_the_coordinator_connect_wherever_kubectl_does() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let cluster = &fleet.cluster;
        let _office = open_office(cluster)?;
        let mut failures = Vec::new();
        let mut check = |case: &str, checked: Result<Outcome>| {
            failures.extend(checked.err().map(|cause| {
                let said = format!("{cause:#}");
                format!("{case}\n{}", said.rsplit(" exited with ").next().unwrap())
            }));
        };
        for case in BOTH_CONNECT {
            let both = in_office(cluster, case, "kubectl get node w1; noderoll doctor w1");
            check(case, both?.mentions("Nodes checked: 1."));
        }
        for (case, cure) in NODEROLL_EXPLAINS {
            let said = in_office(cluster, case, "noderoll doctor w1")?;
            assert!(!said.stderr.contains("hunter2"), "{said}");
            check(case, said.mentions(cure));
        }
        for kind in ["token", "brief", "certificate", "fails"] {
            let case = format!("key genpkey -algorithm ed25519; plugin {kind}; rm -f runs");
            let count = r#"noderoll doctor w1 || true; echo "ran $(grep -c '"server":' runs) time""#;
            check(&case, in_office(cluster, &case, count)?.mentions("ran 1 time"));
        }
        // The issuer takes a refresh token once, so kubectl can go on only with the one that we stored.
        let in_turn = r#"noderoll doctor w1 || [ $? = 3 ]; sed -i "s/$token/e30.eyJleHAiOjF9.x/" config
            kubectl get node w1; grep -q refresh-2 config; noderoll doctor w1 || [ $? = 3 ]"#;
        check("oidc", in_office(cluster, "oidc refresh-0", in_turn)?.exited(0));
        ensure!(failures.is_empty(), "{}", failures.join("\n"));

        // Like those of RKE, RKE2 and k3s, the server now tells an anonymous client nothing.
        let viewers = |groups: &str| {
            cluster.run(&format!(
                "kubectl create clusterrolebinding system:public-info-viewer --clusterrole=system:public-info-viewer \
                   {groups} --dry-run=client -o yaml | kubectl replace -f -"
            ))?.exited(0)
        };
        viewers("--group=system:authenticated")?;
        let gateway = "echo of-rancher >token; rm -f runs; plugin token
            sed -i 's,10.77.0.11:6443,localhost:3131/k8s/clusters/c-1,; s,ca.crt,office.crt,' config";
        in_office(cluster, gateway, "")?.exited(0)?;
        let kubeconfig = format!("kubeconfig: {}", lab.dir().join("office/config").display());
        fleet.coordinator.begin(&document("Cluster", "default", &[&kubeconfig]))?;
        wait_for("the API server to answer the probe", PATIENCE, || {
            let server = fleet.coordinator.get("etcd")?[0]["apiServers"][0].clone();
            let version = server["version"].as_str().context("no server is listed")?;
            ensure!(server["trouble"].is_null() && version.starts_with("v1."), "{server}");
            Ok(())
        })?;
        assert_eq!(lab.sh("wc -l <office/runs")?, "1");
        viewers("--group=system:authenticated --group=system:unauthenticated")?;
        fleet.coordinator.register(cluster)?;
        cluster.kubectl(&["delete", "clusterrolebinding/office", "serviceaccount/office"])?;
        Ok(fs::remove_dir_all(lab.dir().join("office"))?)
    })
}
