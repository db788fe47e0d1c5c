//! The JSON Schema of a document, for editors. It comes from the types that read the files.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::schedule::Cron;
use super::window::{Clock, Dates, Day, Zone};
use super::{
    Amount, ClusterSpec, DriverSpec, HookName, NewAddress, Pace, PoolSpec, RolloutSpec,
    TemplateSpec,
};
use crate::HumanDuration;
use crate::kube::Version;
use crate::kube::{ObjectName, Selector};

pub fn schema() -> Value {
    let mut generator = SchemaSettings::draft07().into_generator();
    let kinds = [
        ("Cluster", generator.subschema_for::<ClusterSpec>()),
        ("NodeDriver", generator.subschema_for::<DriverSpec>()),
        ("NodeTemplate", generator.subschema_for::<TemplateSpec>()),
        ("NodePool", generator.subschema_for::<PoolSpec>()),
        ("Rollout", generator.subschema_for::<RolloutSpec>()),
    ];
    let spec_of = |(kind, spec): &(&str, Schema)| json!({"if": {"properties": {"kind": {"const": kind}}}, "then": {"properties": {"spec": spec}}});
    let metadata =
        json!({"name": {"type": "string", "maxLength": 63}, "labels": {}, "annotations": {}});
    json!({
        "$schema": generator.settings().meta_schema,
        "title": "A noderoll document",
        "type": "object",
        "required": ["apiVersion", "kind", "metadata"],
        "additionalProperties": false,
        "properties": {
            "apiVersion": {"const": "noderoll/v1"},
            "kind": {"enum": kinds.each_ref().map(|(kind, _)| kind)},
            "metadata": {"type": "object", "required": ["name"], "additionalProperties": false, "properties": metadata},
            "spec": {},
        },
        "allOf": kinds.each_ref().map(spec_of),
        "definitions": generator.take_definitions(true),
    })
}

/// Text, which need not be quoted where it looks like a number.
pub(super) struct Scalar;

macro_rules! written_as {
    ($($kind:ident: $types:tt, $description:literal;)*) => {$(
        impl JsonSchema for $kind {
            fn schema_name() -> Cow<'static, str> {
                stringify!($kind).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({"type": $types, "description": $description})
            }
        }
    )*};
}

written_as! {
    Amount: ["integer", "string"], "A number of nodes, or a percentage such as 25%";
    Clock: "string", "A time of day, such as 22:30";
    Cron: "string", "The minute, hour, day, month and weekday, such as 0 22 * * Sat#2";
    Dates: "string", "A date such as 2027-12-25, or a range such as 2027-12-20..2028-01-03";
    Day: "string", "Mon, Tue, Wed, Thu, Fri, Sat or Sun";
    HookName: "string", "The name of an executable in the hooks directory";
    NewAddress: "string", "An IP address, or auto";
    ObjectName: "string", "NAMESPACE/NAME";
    Pace: ["integer", "string"], "A number of nodes, a percentage such as 25%, or Auto";
    Scalar: ["string", "number", "boolean"], "Text";
    Selector: "string", "A label selector, in kubectl's syntax";
    HumanDuration: ["string", "integer"], "A length of time, such as 90s, 10m or 1h30m";
    Version: ["string", "number"], "A Kubernetes version, such as v1.34.3";
    Zone: "string", "UTC, or a name such as Europe/Berlin";
}
