//! Gates: a probe is repeated until it has passed for long enough. Whatever is not a clear pass is
//! a failure.

use anyhow::{Context, Result, bail, ensure};
use kube::api::{DynamicObject, ListParams};
use kube::core::GroupVersion;
use kube::{Api, ResourceExt};
use noderoll_engine::job::{Env, Report, StepParams};
use noderoll_engine::spec::{
    Gate, HookName, HttpProbe, Place, Probe, Program, PrometheusProbe, ResourceProbe,
};
use noderoll_engine::{HumanDuration, NodeName, Wait};
use noderoll_proto::random;
use noderoll_proto::v1::{self, command::Action};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout_at};

use super::gate_request::{body, get};
use super::pod_network::ProbePods;
use super::{JobContext, PAUSE};
use crate::kubernetes::Concise;
use crate::state::Registered;
use crate::{web, wire};

impl JobContext {
    pub(super) async fn gate(
        &self,
        gate: &Gate,
        registered: &Registered,
        node: &NodeName,
        env: &Env,
    ) -> Result<()> {
        let deadline = Instant::now() + gate.timeout.duration();
        let mut pods = ProbePods::new(registered, &self.id);
        let mut passing_since = None;
        let mut last = "it gave no answer".to_owned();
        let probing = async {
            loop {
                let probed = match &gate.probe {
                    Probe::Http(probe) => http(probe).await,
                    Probe::Prometheus(probe) => prometheus(probe).await,
                    Probe::Resource(probe) => resource(probe, registered).await,
                    Probe::Hook(hook, place) => {
                        self.hook_probe(hook, *place, env, gate.timeout).await
                    }
                    Probe::PodNetwork(probe) => pods.probe(probe, node).await,
                };
                passing_since =
                    if probed.is_ok() { passing_since.or(Some(Instant::now())) } else { None };
                if passing_since.is_some_and(|since| since.elapsed() >= gate.stable_for.duration())
                {
                    return;
                }
                last = probed.err().map_or_else(
                    || format!("it has not yet passed for {}", gate.stable_for),
                    |cause| format!("{cause:#}"),
                );
                self.waiting(Wait::For(format!("{gate}: {last}")));
                sleep(PAUSE).await;
            }
        };
        let passed = timeout_at(deadline, probing).await;
        pods.remove().await;
        passed.ok().context(last)
    }

    async fn hook_probe(
        &self,
        hook: &HookName,
        place: Place,
        env: &Env,
        timeout: HumanDuration,
    ) -> Result<()> {
        // Each probe is a step of its own, or it would get the recorded outcome of the last.
        let step = format!("{}.{}", self.id, hex::encode(random::<4>()?)).into();
        let report = if place == Place::Coordinator {
            let report = self.local_hook(&step, hook, env, timeout, true).await?;
            std::fs::remove_dir_all(self.executor.paths.of_step(&step))?;
            report
        } else {
            let enrollment = self
                .executor
                .agents
                .session(&self.host)
                .context("its agent is disconnected")?
                .enrollment;
            let program = wire::program(Program::Hook(hook.clone()));
            let run = v1::Run { program, rerunnable: true, revert: None, probe: true };
            let params = StepParams { lease: None, enrollment, timeout, env: env.clone() };
            self.on_agent(&step, &params, Action::Run(run)).await?
        };
        match report {
            Report::Failed { message, .. }
            | Report::Unknown(message)
            | Report::Reverted(message) => bail!(message),
            Report::Succeeded | Report::Unneeded | Report::Power(_) | Report::Pending(_) => Ok(()),
        }
    }
}

async fn http(probe: &HttpProbe) -> Result<()> {
    let response = get(&probe.url, &[], probe.ca_file.as_ref()).await?;
    let status = response.status();
    if !probe.status.map_or(status.is_success(), |wanted| status == wanted) {
        web::refuse_redirect(status)?;
        bail!("it answered {status}");
    }
    if let Some(text) = &probe.contains {
        ensure!(
            String::from_utf8_lossy(&body(response).await?).contains(text),
            "its answer lacks {text:?}"
        );
    }
    Ok(())
}

async fn prometheus(probe: &PrometheusProbe) -> Result<()> {
    let url = format!(
        "{}/api/v1/query",
        probe.url.trim_end_matches('/').trim_end_matches("/api/v1/query")
    );
    let response = get(&url, &[("query", &probe.query)], probe.ca_file.as_ref()).await?;
    let status = response.status();
    web::refuse_redirect(status)?;
    let answer = serde_json::from_slice(&body(response).await?).ok();
    check_samples(
        &answer.with_context(|| format!("it answered {status}, and not as Prometheus does"))?,
    )
}

fn check_samples(answer: &Value) -> Result<()> {
    ensure!(answer["status"] == "success", "Prometheus says {}", answer["error"]);
    let result = &answer["data"]["result"];
    let samples: Vec<_> = match answer["data"]["resultType"].as_str() {
        Some("scalar") => vec![&result[1]],
        Some("vector") => {
            result.as_array().into_iter().flatten().map(|series| &series["value"][1]).collect()
        }
        _ => bail!("the query must give a scalar or an instant vector"),
    };
    ensure!(!samples.is_empty(), "the query gives no sample");
    let holds = |sample: &Value| {
        sample
            .as_str()
            .and_then(|text| text.parse::<f64>().ok())
            .is_some_and(|value| value != 0.0 && !value.is_nan())
    };
    samples
        .into_iter()
        .find(|sample| !holds(sample))
        .map_or(Ok(()), |sample| bail!("the query gives {sample}"))
}

async fn resource(probe: &ResourceProbe, registered: &Registered) -> Result<()> {
    // A stored rollout may be older than this rule.
    if let Some((_, message)) = probe.forbidden() {
        bail!(message);
    }
    let client = registered.cluster().client()?;
    let kind = &probe.kind;
    let version: GroupVersion = probe.api_version.parse()?;
    let found = kube::discovery::pinned_kind(&client, &version.with_kind(kind)).await;
    let (served, _) = found
        .concise()
        .with_context(|| format!("the cluster does not serve {} {kind}", probe.api_version))?;
    let api = match &probe.namespace {
        Some(namespace) => Api::<DynamicObject>::namespaced_with(client, namespace, &served),
        None => Api::all_with(client, &served),
    };
    let params = ListParams {
        label_selector: probe.selector.as_ref().map(ToString::to_string),
        field_selector: probe.name.as_ref().map(|name| format!("metadata.name={name}")),
        ..ListParams::default()
    };
    let objects = api.list(&params).await.concise()?.items;
    ensure!(!objects.is_empty(), "there is no such {kind}");
    objects.iter().try_for_each(|object| {
        check_object(probe, &serde_json::to_value(object)?)
            .with_context(|| format!("{kind} {}", object.name_any()))
    })
}

fn check_object(probe: &ResourceProbe, object: &Value) -> Result<()> {
    let has = |(field, value): (&String, &String)| text_at(object, field).as_ref() == Some(value);
    if !probe.except.is_empty() && probe.except.iter().all(has) {
        return Ok(());
    }
    if let Some(condition) = &probe.condition {
        let shown = object["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|shown| shown["type"] == **condition);
        ensure!(
            shown.is_some_and(|shown| shown["status"] == "True"),
            "its condition {condition} is not True"
        );
    }
    if let Some(field) = &probe.field {
        let text = text_at(object, field).with_context(|| format!("it has no {field}"))?;
        let wanted: Vec<_> = probe.equals.iter().chain(&probe.one_of).map(String::as_str).collect();
        if !wanted.contains(&text.as_str()) {
            ensure!(!ResourceProbe::may_show(field, &text), "its {field} is {text}");
            bail!("its {field} does not have the value that the gate asks for");
        }
    }
    Ok(())
}

fn text_at(object: &Value, field: &str) -> Option<String> {
    let value = object.pointer(&format!("/{}", field.trim_start_matches('.').replace('.', "/")))?;
    Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

#[cfg(test)]
mod tests {
    use noderoll_engine::spec::{Document, read};
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn a_redirect_passes_only_where_it_is_the_status_wanted() -> Result<()> {
        let site = web::redirecting_site().await?;
        let page = async |answered: u16, status| {
            let url = format!("{site}/{answered}/healthz?token=hunter2");
            http(&HttpProbe { url, status, contains: None, ca_file: None }).await
        };
        let query = async |answered: u16| {
            let url = format!("{site}/{answered}");
            prometheus(&PrometheusProbe { url, query: "up".into(), ca_file: None }).await
        };
        page(200, None).await?;
        query(200).await?;
        for status in [301, 302, 303, 307, 308] {
            page(status, Some(status)).await?;
            for probed in
                [page(status, None).await, page(status, Some(200)).await, query(status).await]
            {
                let said = format!("{:#}", probed.unwrap_err());
                assert!(said.contains("no redirect") && !said.contains("hunter2"), "{said}");
            }
        }
        Ok(())
    }

    fn example_passes(name: &str, status: Value) -> bool {
        let documents = read(&noderoll_tests::example(name).unwrap()).unwrap();
        let [Document::Rollout(_, spec)] = &documents[..] else { panic!("{name}") };
        let [Gate { probe: Probe::Resource(probe), .. }] = &spec.gates[..] else {
            panic!("{name}")
        };
        check_object(probe, &json!({"status": status})).is_ok()
    }

    #[test]
    fn the_longhorn_example_passes_a_volume_that_is_whole_or_at_rest() {
        for (state, robustness, passes) in [
            ("attached", "healthy", true),
            ("detached", "unknown", true),
            // It stays degraded until its last replica is rebuilt.
            ("attached", "degraded", false),
            ("detached", "faulted", false),
            // Its engine's node is down.
            ("attached", "unknown", false),
            // It is following its pod to another node, and has yet to count its replicas.
            ("detaching", "unknown", false),
            ("attaching", "unknown", false),
            ("creating", "", false),
        ] {
            let status = json!({"state": state, "robustness": robustness});
            assert_eq!(
                example_passes("gate-longhorn.yaml", status),
                passes,
                "{state} {robustness}"
            );
        }
        assert!(!example_passes("gate-longhorn.yaml", Value::Null));
    }

    #[test]
    fn the_ceph_example_goes_by_cephs_health_while_rook_says_ready() {
        for (health, check, passes) in [
            ("HEALTH_OK", None, true),
            ("HEALTH_WARN", Some("OSD_DOWN"), false),
            ("HEALTH_WARN", Some("PG_DEGRADED"), false),
            ("HEALTH_ERR", Some("PG_DAMAGED"), false),
            // Rook could not ask Ceph.
            ("HEALTH_ERR", Some("error"), false),
        ] {
            let details = check.map(|check| json!({check: {"severity": health}}));
            let ceph = json!({"health": health, "previousHealth": "HEALTH_OK", "details": details});
            let status = json!({"phase": "Ready", "state": "Created", "ceph": ceph});
            assert_eq!(example_passes("gate-ceph.yaml", status), passes, "{check:?}");
        }
        assert!(!example_passes("gate-ceph.yaml", json!({"phase": "Progressing"})));
    }

    #[test]
    fn a_failure_names_a_state_and_repeats_no_other_value() {
        let object = json!({
            "data": {"key": "hunter"},
            "status": {"phase": "degraded", "ready": 2, "token": "hunter2x7", "pin": 73915528},
        });
        let said = |field: &str| {
            let probe = json!({"apiVersion": "v1", "kind": "Any", "field": field, "equals": "x"});
            check_object(&serde_json::from_value(probe).unwrap(), &object).unwrap_err().to_string()
        };
        assert_eq!(said("status.phase"), "its status.phase is degraded");
        assert_eq!(said("status.ready"), "its status.ready is 2");
        for field in ["data.key", "data", "status", "status.token", "status.pin"] {
            let expected = format!("its {field} does not have the value that the gate asks for");
            assert_eq!(said(field), expected);
        }
    }

    #[test]
    fn no_sample_is_no_pass() {
        let passes = |values: &[&str]| {
            let result: Vec<_> = values.iter().map(|value| json!({"value": [1, value]})).collect();
            check_samples(
                &json!({"status": "success", "data": {"resultType": "vector", "result": result}}),
            )
            .is_ok()
        };
        assert!(passes(&["1", "0.5"]));
        assert!(!passes(&[]) && !passes(&["1", "0"]) && !passes(&["NaN"]));
        assert!(check_samples(&json!({"status": "error", "error": "bad query"})).is_err());
    }
}
