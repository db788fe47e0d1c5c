//! A gate: something that must hold before a node is taken, and again after it is back.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{HookName, Place};
use crate::HumanDuration;
use crate::kube::Selector;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Written", into = "Written")]
pub struct Gate {
    pub probe: Probe,
    /// How long the probe must pass without a break.
    pub stable_for: HumanDuration,
    pub timeout: HumanDuration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Probe {
    Http(HttpProbe),
    Prometheus(PrometheusProbe),
    Hook(HookName, Place),
    Resource(ResourceProbe),
    PodNetwork(PodNetworkProbe),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct HttpProbe {
    pub url: String,
    /// By default any from 200 to 299. No redirect is followed.
    pub status: Option<u16>,
    /// Text that the body must hold.
    pub contains: Option<String>,
    /// A PEM file on the coordinator, trusted beside the system's roots.
    pub ca_file: Option<String>,
}

/// Passes when the query gives at least one sample, and none is zero.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PrometheusProbe {
    pub url: String,
    pub query: String,
    pub ca_file: Option<String>,
}

/// Passes when there is at least one such object, and all show the condition or the field's value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ResourceProbe {
    pub api_version: String,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub selector: Option<Selector>,
    /// The type of a condition whose status must be True.
    pub condition: Option<String>,
    /// A dotted path, such as `status.ceph.health`.
    pub field: Option<String>,
    pub equals: Option<String>,
    #[serde(default)]
    pub one_of: Vec<String>,
    /// Dotted paths and values. An object that has all of them passes as it is.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, super::schema::Scalar>")]
    pub except: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct PodNetworkProbe {
    /// Needs busybox's `sh`, `httpd` and `wget`.
    pub image: String,
    pub namespace: String,
}

impl Default for PodNetworkProbe {
    fn default() -> Self {
        Self { image: "busybox".into(), namespace: "kube-system".into() }
    }
}

impl fmt::Display for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.probe {
            Probe::Http(http) => write!(f, "gate http {}", without_secrets(&http.url)),
            Probe::Prometheus(prometheus) => write!(f, "gate prometheus {}", prometheus.query),
            Probe::Hook(name, _) => write!(f, "gate hook {name}"),
            Probe::Resource(resource) => write!(f, "gate resource {}", resource.kind),
            Probe::PodNetwork(_) => f.write_str("gate podNetwork"),
        }
    }
}

/// A URL's host and path: its user and its query may hold a password.
fn without_secrets(url: &str) -> &str {
    let url = url.split('?').next().unwrap_or(url);
    url.rsplit_once('@').map_or(url, |(_, rest)| rest)
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    default,
    expecting = "a gate, such as {http: {url: URL}}"
)]
struct Written {
    http: Option<HttpProbe>,
    prometheus: Option<PrometheusProbe>,
    hook: Option<HookName>,
    run_on: Place,
    resource: Option<ResourceProbe>,
    pod_network: Option<PodNetworkProbe>,
    stable_for: HumanDuration,
    timeout: Option<HumanDuration>,
}

impl TryFrom<Written> for Gate {
    type Error = &'static str;

    fn try_from(written: Written) -> Result<Self, Self::Error> {
        if written.run_on == Place::Coordinator && written.hook.is_none() {
            return Err("`runOn` goes only with `hook`");
        }
        let probes = [
            written.http.map(Probe::Http),
            written.prometheus.map(Probe::Prometheus),
            written.hook.map(|name| Probe::Hook(name, written.run_on)),
            written.resource.map(Probe::Resource),
            written.pod_network.map(Probe::PodNetwork),
        ];
        let mut probes = probes.into_iter().flatten();
        let (Some(probe), None) = (probes.next(), probes.next()) else {
            return Err(
                "a gate has exactly one of `http`, `prometheus`, `hook`, `resource` and `podNetwork`",
            );
        };
        match &probe {
            Probe::Http(HttpProbe { url, .. }) | Probe::Prometheus(PrometheusProbe { url, .. })
                if !url.starts_with("http://") && !url.starts_with("https://") =>
            {
                return Err("a gate's `url` starts with http:// or https://");
            }
            Probe::Resource(resource) => {
                let values = [resource.equals.is_some(), !resource.one_of.is_empty()];
                match (&resource.condition, &resource.field, values) {
                    (Some(_), None, [false, false])
                    | (None, Some(_), [true, false] | [false, true]) => {}
                    _ => {
                        return Err(
                            "a `resource` gate has a `condition`, or a `field` with `equals` or `oneOf`",
                        );
                    }
                }
            }
            _ => {}
        }
        let timeout = written.timeout.unwrap_or(HumanDuration::minutes(10));
        if timeout <= written.stable_for {
            return Err(
                "this gate could never pass: its `timeout` (10m by default) must be longer than `stableFor`",
            );
        }
        Ok(Self { probe, stable_for: written.stable_for, timeout })
    }
}

impl From<Gate> for Written {
    fn from(gate: Gate) -> Self {
        let bare =
            Self { stable_for: gate.stable_for, timeout: Some(gate.timeout), ..Self::default() };
        match gate.probe {
            Probe::Http(probe) => Self { http: Some(probe), ..bare },
            Probe::Prometheus(probe) => Self { prometheus: Some(probe), ..bare },
            Probe::Hook(name, run_on) => Self { hook: Some(name), run_on, ..bare },
            Probe::Resource(probe) => Self { resource: Some(probe), ..bare },
            Probe::PodNetwork(probe) => Self { pod_network: Some(probe), ..bare },
        }
    }
}
