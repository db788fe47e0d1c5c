//! Who may call what. The real coordinator and agent, on loopback and with no cluster, so no root is needed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use noderoll_proto::v1::agents_client::AgentsClient;
use noderoll_proto::v1::operator_client::OperatorClient;
use noderoll_proto::v1::{self, Nothing};
use noderoll_proto::{Token, tls};
use noderoll_tests::{Outcome, PATIENCE, Run, built_program, wait_for};
use serde_json::Value;
use tempfile::TempDir;
use tonic::Code;
use tonic::transport::{Channel, Endpoint};

struct Installation {
    directory: TempDir,
    serve: Child,
    admin: Value,
}

impl Installation {
    fn start() -> Result<Self> {
        tls::install_provider();
        let directory = tempfile::tempdir()?;
        let mut command = Command::new(built_program("noderoll")?);
        let serve = command
            .args(["serve", "--listen", "127.0.0.1:0", "--data-dir"])
            .arg(directory.path())
            .stderr(Stdio::null())
            .spawn()?;
        let mut installation = Self { directory, serve, admin: Value::Null };
        wait_for("the coordinator", PATIENCE, || {
            installation.noderoll(&["get", "hosts"])?.exited(0)
        })?;
        installation.admin =
            serde_saphyr::from_str(&fs::read_to_string(installation.path("admin.yaml"))?)?;
        Ok(installation)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn address(&self) -> &str {
        self.admin["coordinators"][0].as_str().unwrap_or_default()
    }

    fn noderoll(&self, arguments: &[&str]) -> Result<Outcome> {
        Command::new(built_program("noderoll")?)
            .env("NODEROLL_CONFIG", self.path("admin.yaml"))
            .args(arguments)
            .outcome()
    }

    fn token(&self, options: &[&str]) -> Result<String> {
        self.noderoll(&[&["token", "create"], options].concat())?.success()
    }

    fn enroll(&self, host: &str, token: &str) -> Result<Outcome> {
        let mut command = Command::new(built_program("noderoll-agent")?);
        command
            .args(["enroll", "--coordinator", self.address(), "--state-dir"])
            .arg(self.path(host))
            .env("NODEROLL_TOKEN", token)
            .outcome()
    }

    fn identity(&self, host: &str) -> Result<Value> {
        Ok(serde_json::from_slice(&fs::read(self.path(host).join("identity.json"))?)?)
    }

    /// It trusts this installation, and shows the certificate in `holder`.
    fn endpoint(&self, holder: &Value) -> Result<Endpoint> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        Ok(tls::endpoint(
            &self.address().parse()?,
            &text(&self.admin["authority"]),
            &text(&holder["certificate"]),
            &text(&holder["key"]),
        )?)
    }
}

impl Drop for Installation {
    fn drop(&mut self) {
        let _ = self.serve.kill().and_then(|()| self.serve.wait());
    }
}

/// How the operator's API and the agents' answer this client. `None` is a connection that TLS ended.
async fn answers(endpoint: Endpoint) -> [Option<Code>; 3] {
    let channel: Channel = endpoint.connect_lazy();
    let hello =
        v1::FromAgent { message: Some(v1::from_agent::Message::Hello(v1::Hello::default())) };
    let token = v1::TokenRequest { ttl_seconds: 60, ..Default::default() };
    let answers = [
        OperatorClient::new(channel.clone()).list_hosts(Nothing {}).await.map(drop),
        OperatorClient::new(channel.clone()).create_token(token).await.map(drop),
        AgentsClient::new(channel).attach(tokio_stream::iter([hello])).await.map(drop),
    ];
    answers.map(|answer| {
        answer.map_or_else(
            |status| std::error::Error::source(&status).is_none().then(|| status.code()),
            |()| Some(Code::Ok),
        )
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn each_identity_reaches_only_its_own_api() -> Result<()> {
    let (ours, theirs) = (Installation::start()?, Installation::start()?);
    let token = ours.token(&[])?;
    ours.enroll("host", &token)?.exited(0)?;
    let (agent, denied, ok) =
        (ours.identity("host")?, Some(Code::PermissionDenied), Some(Code::Ok));

    assert_eq!(answers(ours.endpoint(&ours.admin)?).await, [ok, ok, denied]);
    assert_eq!(answers(ours.endpoint(&agent)?).await, [denied, denied, ok]);
    let anonymous =
        tls::pinned_endpoint(&ours.address().parse()?, &token.parse::<Token>()?.authority)?;
    assert_eq!(answers(anonymous).await, [Some(Code::Unauthenticated); 3]);
    assert_eq!(answers(ours.endpoint(&theirs.admin)?).await, [None; 3]);

    let id = agent["host"].as_str().unwrap();
    ours.enroll("reinstalled", &ours.token(&["--host", id])?)?.exited(0)?.mentions(id)?;
    assert_eq!(
        answers(ours.endpoint(&agent)?).await[2],
        Some(Code::FailedPrecondition),
        "the old key is revoked"
    );
    assert_eq!(answers(ours.endpoint(&ours.identity("reinstalled")?)?).await[2], ok);
    Ok(())
}

#[test]
fn a_token_is_counted_expires_and_pins_its_coordinator() -> Result<()> {
    let (ours, theirs) = (Installation::start()?, Installation::start()?);
    let (once, brief) = (ours.token(&["--uses", "1"])?, ours.token(&["--ttl", "1s"])?);
    ours.enroll("first", &once)?.exited(0)?;
    let identity = ours.identity("first")?;
    ours.enroll("first", &once)?.exited(0)?.mentions("nothing changed")?;
    assert_eq!(ours.identity("first")?, identity);

    ours.enroll("second", &once)?.exited(3)?.mentions("spent")?;
    std::thread::sleep(Duration::from_secs(1));
    ours.enroll("second", &brief)?.exited(3)?.mentions("expired")?;
    ours.enroll("second", &theirs.token(&[])?)?
        .exited(1)?
        .mentions("not the coordinator that made the token")?;
    ours.enroll("second", &once[..once.len() - 1])?.exited(2)?;
    assert_eq!(
        ours.noderoll(&["get", "hosts", "-o", "json"])?.json()?.as_array().map(Vec::len),
        Some(1)
    );

    let secret = once.parse::<Token>()?.secret;
    let holds_it = |path: &Path| {
        fs::read(path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(&secret))
    };
    assert!(
        !fs::read_dir(ours.directory.path())?.flatten().any(|file| holds_it(&file.path())),
        "tokens are stored hashed"
    );
    Ok(())
}

#[test]
fn a_file_with_one_bad_document_stores_nothing() -> Result<()> {
    let ours = Installation::start()?;
    let cluster = "apiVersion: noderoll/v1\nkind: Cluster\nmetadata: {name: a}\nspec: {kubeconfig: /nowhere}\n---\n";
    let file = ours.path("plan.yaml").display().to_string();
    fs::write(&file, format!("{cluster}{}", noderoll_tests::rollout("r", &["maxUnavailible: 2"])))?;
    ours.noderoll(&["apply", "--yes", "-f", &file])?
        .exited(2)?
        .mentions("plan.yaml:10:3: unknown key `maxUnavailible`; did you mean `maxUnavailable`?")?;
    fs::write(&file, cluster)?;
    ours.noderoll(&["apply", "--yes", "-f", &file])?.exited(3)?.mentions("/nowhere")?;
    assert_eq!(ours.noderoll(&["get", "clusters", "-o", "json"])?.success()?, "[]");
    Ok(())
}
