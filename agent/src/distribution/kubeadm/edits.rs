//! What people have changed in a static pod, carried over to the pod that a newer kubeadm writes.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

/// Reads the pods that kubeadm would write, by their names, out of a `kubeadm upgrade diff` with every line for context.
/// A pod that would stay as it is, is not in there.
pub fn stock_pods(diff: &str) -> Result<BTreeMap<String, Value>> {
    let parse = |file: &str| {
        let (path, hunk) = file.split_once("\n@@").context("kubeadm's diff has no hunk")?;
        let lines = hunk.lines().skip(1).filter_map(|line| line.strip_prefix([' ', '+']));
        let name = Path::new(path.lines().next().unwrap_or_default().trim())
            .file_stem()
            .unwrap_or_default();
        let pod = serde_saphyr::from_str(&lines.collect::<Vec<_>>().join("\n"));
        Ok((name.display().to_string(), pod.context("cannot read kubeadm's diff")?))
    };
    format!("\n{diff}").split("\n--- /").skip(1).map(parse).collect()
}

/// Returns `new`, with whatever `own` has other than `old`. Null stands for what is absent.
pub fn carried(old: &Value, own: &Value, new: &Value) -> Value {
    match (own, new) {
        _ if own == old => new.clone(),
        _ if new == old || new == own => own.clone(),
        (Value::Object(ours), Value::Object(theirs)) => {
            let merge = |key: &String| match key.as_str() {
                "image" => (key.clone(), with_tag_of(&own[key], &new[key])),
                _ => (key.clone(), carried(&old[key], &own[key], &new[key])),
            };
            Value::Object(
                theirs
                    .keys()
                    .chain(ours.keys())
                    .map(merge)
                    .filter(|(_, it)| !it.is_null())
                    .collect(),
            )
        }
        (Value::Array(ours), Value::Array(theirs)) => {
            let mut keys: Vec<_> = ours.iter().map(key).collect();
            keys.extend(theirs.iter().map(key));
            let mut merged = Vec::new();
            for (_, wanted) in keys.iter().enumerate().filter(|(at, it)| !keys[..*at].contains(it))
            {
                let [old, own, new] = [old, own, new].map(|list| {
                    Vec::from_iter(
                        list.as_array().into_iter().flatten().filter(|it| key(it) == *wanted),
                    )
                });
                // A flag may be given several times.
                match (&old[..], &own[..], &new[..]) {
                    ([old], [own], [new]) => merged.push(carried(old, own, new)),
                    _ => merged.extend(if own == old { new } else { own }.into_iter().cloned()),
                }
            }
            merged.into()
        }
        _ => own.clone(),
    }
}

/// What tells an item of a list from the others: a flag's name, or an object's.
fn key(item: &Value) -> String {
    match (item.as_str(), ["mountPath", "name"].iter().find_map(|field| item[field].as_str())) {
        (Some(word), _) => word.split('=').next().unwrap_or_default().into(),
        (_, Some(name)) => name.into(),
        _ => item.to_string(),
    }
}

/// An image that was pointed at a mirror stays there.
fn with_tag_of(own: &Value, new: &Value) -> Value {
    let tag = new.as_str().and_then(|it| it.rsplit_once(':')).map(|(_, tag)| tag);
    own.as_str().zip(tag).map_or(new.clone(), |(own, tag)| retagged(own, tag).into())
}

pub fn retagged(image: &str, tag: &str) -> String {
    let image = image.split('@').next().unwrap_or_default();
    let tagged = image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    format!("{}:{tag}", tagged.map_or(image, |(name, _)| name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_keeps_what_people_changed_and_gets_what_kubeadm_changed() {
        let pod = |image, words: &str, cpu, volumes: &[&str]| {
            let volumes: Vec<_> = volumes.iter().map(|name| json!({"name": name})).collect();
            let words: Vec<_> = words.split(' ').collect();
            json!({"containers": [{"name": "api", "image": image, "command": words, "cpu": cpu}], "volumes": volumes})
        };
        let old =
            pod("api:v1", "api --mode=RBAC --dropped=1 --unwanted=1 --moved=1", 1, &["certs"]);
        let own = pod(
            "mirror:5000/api:v1",
            "api --mode=Webhook --dropped=1 --moved=1 --sni=a --sni=b",
            4,
            &["certs", "audit"],
        );
        let new = pod(
            "api:v2",
            "api --mode=RBAC --unwanted=1 --moved=2 --added=1",
            1,
            &["certs", "more"],
        );
        let words = "api --mode=Webhook --moved=2 --sni=a --sni=b --added=1";
        let expected = pod("mirror:5000/api:v2", words, 4, &["certs", "audit", "more"]);
        assert_eq!(carried(&old, &own, &new), expected);
        assert_eq!(carried(&old, &expected, &new), expected, "a second attempt changes nothing");
        assert_eq!(carried(&old, &old, &new), new);
    }
}
