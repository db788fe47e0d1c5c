//! Keeping a [`Snapshot`] in step with the API server, through watches.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::core::v1::{Namespace, Node, PersistentVolume, Pod, PodTemplateSpec};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::api::ListParams;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use noderoll_engine::NodeName;
use noderoll_engine::host::binding::evidence;
use noderoll_engine::kube::{Kind, Owner, Topic};
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::{Changed, Cluster, Concise, View, convert};
use crate::stamp::Stamp;

/// How many kinds [`follow`] watches.
const KINDS: usize = 13;
/// This many events are applied under one lock of the view.
const EVENTS_AT_ONCE: usize = 128;
const ASK_FOR_RIGHTS_EVERY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Listed(BTreeSet<String>);

impl Listed {
    pub(super) fn is_complete(&self) -> bool {
        self.0.len() == KINDS
    }
}

/// Runs until a watch fails. The caller then lists afresh, which is how it learns that the API is
/// back.
pub(super) async fn follow(cluster: &Cluster, client: &Client) -> Result<Infallible> {
    let watches: [futures::future::BoxFuture<'_, Result<Infallible>>; KINDS] = [
        Box::pin(watch::<Node>(cluster, client)),
        Box::pin(watch::<Pod>(cluster, client)),
        Box::pin(watch::<PodDisruptionBudget>(cluster, client)),
        Box::pin(watch::<DaemonSet>(cluster, client)),
        Box::pin(watch::<Deployment>(cluster, client)),
        Box::pin(watch::<ReplicaSet>(cluster, client)),
        Box::pin(watch::<StatefulSet>(cluster, client)),
        Box::pin(watch_if_allowed::<Job>(cluster, client)),
        Box::pin(watch_if_allowed::<CronJob>(cluster, client)),
        Box::pin(watch_if_allowed::<Namespace>(cluster, client)),
        Box::pin(watch::<HorizontalPodAutoscaler>(cluster, client)),
        Box::pin(watch::<PersistentVolume>(cluster, client)),
        Box::pin(watch::<VolumeAttachment>(cluster, client)),
    ];
    futures::future::select_all(watches).await.0
}

/// A drain can do without these, so a role that lacks them must not cost the whole cluster.
async fn watch_if_allowed<K: Cached>(cluster: &Cluster, client: &Client) -> Result<Infallible> {
    let (api, one) = (Api::<K>::all(client.clone()), ListParams::default().limit(1));
    while matches!(api.list(&one).await, Err(kube::Error::Api(status)) if status.code == 403) {
        cluster.update(|view| {
            view.snapshot.forbidden.insert(K::plural(&()).into_owned());
            view.listed.0.insert(K::plural(&()).into_owned());
        });
        sleep(ASK_FOR_RIGHTS_EVERY).await;
    }
    cluster.update(|view| _ = view.snapshot.forbidden.remove(&*K::plural(&())));
    watch::<K>(cluster, client).await
}

async fn watch<K: Cached>(cluster: &Cluster, client: &Client) -> Result<Infallible> {
    let kind = K::plural(&());
    let events = watcher::watcher(Api::<K>::all(client.clone()), watcher::Config::default());
    let mut batches = events.ready_chunks(EVENTS_AT_ONCE).boxed();
    let mut stale = false;
    while let Some(batch) = batches.next().await {
        // When the watch has expired, the watcher lists again by itself.
        let has_expired = |event: &_| matches!(event, Err(watcher::Error::WatchError(status)) if status.code == 410);
        let events =
            batch.into_iter().filter(|event| !has_expired(event)).collect::<Result<Vec<_>, _>>();
        let events = events.concise().with_context(|| format!("cannot watch {kind}"))?;
        cluster.update_part(|view| {
            events
                .into_iter()
                .map(|event| apply(event, &mut stale, view))
                .fold(Changed::NOTHING, Changed::and)
        });
    }
    bail!("the watch on {kind} ended")
}

/// While `stale` is set, the old objects are kept until a new listing begins to replace them.
fn apply<K: Cached>(event: Event<K>, stale: &mut bool, view: &mut View) -> Changed {
    if !matches!(event, Event::Init) && std::mem::take(stale) {
        K::clear(view);
    }
    match event {
        Event::Init => {
            *stale = true;
            view.listed.0.remove(&*K::plural(&()));
            Changed::Anything
        }
        // Nothing is decided on half a list.
        Event::InitApply(object) => {
            object.put(view);
            Changed::NOTHING
        }
        Event::InitDone => {
            view.listed.0.insert(K::plural(&()).into_owned());
            Changed::Anything
        }
        Event::Apply(object) => object.put(view),
        Event::Delete(object) => object.remove(view),
    }
}

trait Cached: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static {
    fn put(self, view: &mut View) -> Changed;
    fn remove(&self, view: &mut View) -> Changed;
    fn clear(view: &mut View);
}

impl Cached for Node {
    fn put(self, view: &mut View) -> Changed {
        let node = convert::node(self);
        let (name, old) = (node.name.clone(), view.snapshot.nodes.get(&node.name));
        if old == Some(&node) {
            return Changed::NOTHING;
        }
        if old.map(evidence) != Some(evidence(&node)) {
            view.node_evidence = Stamp::default();
        }
        view.snapshot.nodes.insert(name.clone(), node);
        changed(Some(Topic::Node(name)))
    }

    fn remove(&self, view: &mut View) -> Changed {
        let name = NodeName::from(self.name_any());
        view.snapshot.nodes.remove(&name);
        view.node_evidence = Stamp::default();
        changed(Some(Topic::Node(name)))
    }

    fn clear(view: &mut View) {
        view.snapshot.nodes.clear();
        view.node_evidence = Stamp::default();
    }
}

impl Cached for Pod {
    fn put(self, View { snapshot, .. }: &mut View) -> Changed {
        let pod = convert::pod(self);
        if snapshot.pods.get(&pod.name) == Some(&pod) {
            return Changed::NOTHING;
        }
        let changed = of_a_pod_on(pod.node.clone());
        snapshot.pods.insert(pod);
        changed
    }

    fn remove(&self, View { snapshot, .. }: &mut View) -> Changed {
        let removed = snapshot.pods.remove(&convert::name(&self.metadata));
        of_a_pod_on(removed.and_then(|pod| pod.node.clone()))
    }

    fn clear(View { snapshot, .. }: &mut View) {
        snapshot.pods = Default::default();
    }
}

fn of_a_pod_on(node: Option<NodeName>) -> Changed {
    Changed::Topics(node.map(Topic::PodsOn).into_iter().chain([Topic::AnyPod]).collect())
}

fn changed(topic: Option<Topic>) -> Changed {
    topic.map_or(Changed::Anything, |topic| Changed::Topics(vec![topic]))
}

/// Implements [`Cached`] from `KIND, FIELD, |object| KEY => VALUE`. `about` makes a topic from the
/// key, and `only` picks this kind's keys in a field that several kinds share.
macro_rules! cached {
    ($kind:ty, $field:ident, |$object:ident| $key:expr => $value:expr $(, about $topic:expr)? $(; only $is_ours:expr)?) => {
        impl Cached for $kind {
            fn put(self, View { snapshot, .. }: &mut View) -> Changed {
                let $object = self;
                let key = $key;
                let value = $value;
                if snapshot.$field.get(&key) == Some(&value) {
                    return Changed::NOTHING;
                }
                snapshot.$field.insert(key.clone(), value);
                changed(None $(.or(Some($topic(key))))?)
            }

            fn remove(&self, View { snapshot, .. }: &mut View) -> Changed {
                let $object = self;
                snapshot.$field.remove(&$key);
                changed(None $(.or(Some($topic($key))))?)
            }

            fn clear(View { snapshot, .. }: &mut View) {
                let ours = snapshot.$field.keys() $(.filter(|key| $is_ours(key)))?;
                for key in ours.cloned().collect::<Vec<_>>() {
                    snapshot.$field.remove(&key);
                }
            }
        }
    };
}

macro_rules! cached_workload {
    ($kind:ident, |$object:ident| $value:expr) => {
        cached!($kind, workloads, |$object| Owner { kind: Kind::$kind, name: convert::name(&$object.metadata) } => $value;
            only |owner: &Owner| owner.kind == Kind::$kind);
    };
    ($kind:ident) => {
        cached_workload!($kind, |object| {
            let spec = object.spec.unwrap_or_default();
            let template = Option::<PodTemplateSpec>::from(spec.template).unwrap_or_default();
            convert::workload(&object.metadata, spec.replicas, template.spec.as_ref())
        });
    };
}

cached!(PodDisruptionBudget, budgets, |budget| convert::name(&budget.metadata) => convert::budget(budget), about Topic::Budget);
cached!(Namespace, terminating, |namespace| namespace.name_any() => namespace.metadata.deletion_timestamp.is_some());
cached!(PersistentVolume, volumes, |volume| volume.name_any() => convert::volume(volume));
cached!(VolumeAttachment, attachments, |attachment| attachment.name_any() => {
    (attachment.spec.node_name.into(), attachment.spec.source.persistent_volume_name.unwrap_or_default())
});
cached!(HorizontalPodAutoscaler, autoscalers, |scaler| convert::name(&scaler.metadata) => {
    let target = scaler.spec.unwrap_or_default().scale_target_ref;
    convert::owner("apps/v1", &target.kind, convert::name(&scaler.metadata).sibling(&target.name))
});
cached_workload!(DaemonSet, |set| convert::daemon_set(set));
cached_workload!(Deployment, |deployment| convert::deployment(deployment));
cached_workload!(ReplicaSet);
cached_workload!(StatefulSet, |set| convert::stateful_set(set));
cached_workload!(Job, |job| convert::job(job));
cached_workload!(CronJob, |schedule| convert::workload(&schedule.metadata, None, None));

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_stamp_of_the_nodes_changes_with_what_binds_them_and_with_nothing_else() {
        let node = |boot: &str, is_cordoned: bool| -> Node {
            let status = json!({"nodeInfo": {"bootID": boot}});
            let spec = json!({"unschedulable": is_cordoned});
            serde_json::from_value(
                json!({"metadata": {"name": "w1"}, "spec": spec, "status": status}),
            )
            .unwrap()
        };
        let (mut view, mut stale) = (View::default(), false);
        let events = [
            (Event::Apply(node("first", false)), true),
            (Event::Apply(node("first", true)), false),
            (Event::Apply(node("second", true)), true),
            (Event::Delete(node("second", true)), true),
            (Event::InitApply(node("second", true)), true),
            (Event::Init, false),
            (Event::InitDone, true),
        ];
        for (event, binds_anew) in events {
            let (before, shown) = (view.node_evidence, format!("{event:?}"));
            apply(event, &mut stale, &mut view);
            assert_eq!(view.node_evidence != before, binds_anew, "{shown}");
        }
    }
}
