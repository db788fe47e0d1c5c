//! A host's own labels, by which it is picked while it has no Node.

use anyhow::Result;
use noderoll_engine::host::Host;
use noderoll_engine::kube::Selector;
use noderoll_engine::registry::Actor;
use noderoll_proto::{Exit, v1};

use super::{Coordinator, names};
use crate::store::{Write, audit};

impl Coordinator {
    pub async fn label_host(&self, actor: &Actor, request: v1::LabelRequest) -> Result<String> {
        let v1::LabelRequest { host: name, set, remove } = request;
        for (key, value) in &set {
            if !is_selectable(&format!("{key}={value}")) {
                return Err(Exit::BadInput.because(format!(
                    "no selector could name the label {key}={value}; write it as for a Node"
                )));
            }
        }
        let mut cache = self.state.lock().await;
        let id = names::host_in(&cache, &name)?;
        let (Some(known), Some(key)) = (cache.infra.hosts.get(&id), cache.infra.keys.get(&id))
        else {
            return Err(Exit::Refused
                .because(format!("{name} has no agent; run `noderoll install {name}`")));
        };
        let mut host = known.clone();
        host.labels.retain(|key, _| !remove.contains(key));
        host.labels.extend(set);
        let message = labeled(&host);
        if host.labels != known.labels {
            let entry = audit(actor, "", &name, &message);
            let write = Write::Host(Box::new(host), key.clone());
            cache.commit(vec![write, entry]).await?;
        }
        Ok(message)
    }
}

/// A label is valid if it reads back unchanged as a selector of one requirement.
fn is_selectable(label: &str) -> bool {
    label.parse::<Selector>().is_ok_and(|it| it.0.len() == 1 && it.to_string() == label)
}

pub(super) fn labeled(host: &Host) -> String {
    let labels: Vec<_> = host.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let labels = if labels.is_empty() { "no labels".into() } else { labels.join(", ") };
    format!("host {} now has {labels}", host.id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_selector_can_ask_for_is_a_label() {
        for label in ["rack=a", "example.com/rack=a-1", "rack="] {
            assert!(is_selectable(label), "{label}");
        }
        for label in ["rack!=a", "rack==a", "rack=a,row=b", "rack= a", "rack=a b", "=a"] {
            assert!(!is_selectable(label), "{label}");
        }
    }
}
