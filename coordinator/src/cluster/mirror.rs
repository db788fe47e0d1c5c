//! Keeping a [`Snapshot`] in step with the API server, through watches.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fmt::Debug;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
use k8s_openapi::api::core::v1::{Node, PersistentVolume, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use noderoll_engine::cluster::{Kind, Owner, Snapshot};
use serde::de::DeserializeOwned;

use super::{Cluster, convert};

/// How many kinds [`follow`] watches.
const KINDS: usize = 10;

#[derive(Default)]
pub(super) struct Listed(BTreeSet<String>);

impl Listed {
    pub(super) fn is_complete(&self) -> bool {
        self.0.len() == KINDS
    }
}

/// Runs until a watch fails. The caller then lists afresh, which is how it learns that the API is back.
pub(super) async fn follow(cluster: &Cluster, client: &Client) -> Result<Infallible> {
    let watches: [futures::future::BoxFuture<'_, Result<Infallible>>; KINDS] = [
        Box::pin(watch::<Node>(cluster, client)),
        Box::pin(watch::<Pod>(cluster, client)),
        Box::pin(watch::<PodDisruptionBudget>(cluster, client)),
        Box::pin(watch::<DaemonSet>(cluster, client)),
        Box::pin(watch::<Deployment>(cluster, client)),
        Box::pin(watch::<ReplicaSet>(cluster, client)),
        Box::pin(watch::<StatefulSet>(cluster, client)),
        Box::pin(watch::<HorizontalPodAutoscaler>(cluster, client)),
        Box::pin(watch::<PersistentVolume>(cluster, client)),
        Box::pin(watch::<VolumeAttachment>(cluster, client)),
    ];
    futures::future::select_all(watches).await.0
}

async fn watch<K: Mirrored>(cluster: &Cluster, client: &Client) -> Result<Infallible> {
    let kind = K::plural(&());
    let mut events =
        watcher::watcher(Api::<K>::all(client.clone()), watcher::Config::default()).boxed();
    let mut stale = false;
    while let Some(event) = events.next().await {
        let event = match event {
            // The watch has expired, and the watcher lists again by itself.
            Err(watcher::Error::WatchError(status)) if status.code == 410 => continue,
            event => event
                .map_err(|cause| super::plainly(&cause))
                .with_context(|| format!("cannot watch {kind}"))?,
        };
        cluster.update(|view| {
            // What was last seen is kept for as long as no list comes to replace it.
            if !matches!(event, Event::Init) && std::mem::take(&mut stale) {
                K::clear(&mut view.snapshot);
            }
            match event {
                Event::Init => {
                    stale = true;
                    view.listed.0.remove(&*kind);
                }
                Event::InitApply(object) | Event::Apply(object) => object.put(&mut view.snapshot),
                Event::Delete(object) => object.remove(&mut view.snapshot),
                Event::InitDone => drop(view.listed.0.insert(kind.to_string())),
            }
        });
    }
    bail!("the watch on {kind} ended")
}

trait Mirrored: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static {
    fn put(self, snapshot: &mut Snapshot);
    fn remove(&self, snapshot: &mut Snapshot);
    fn clear(snapshot: &mut Snapshot);
}

impl Mirrored for Pod {
    fn put(self, snapshot: &mut Snapshot) {
        snapshot.pods.insert(convert::pod(self));
    }

    fn remove(&self, snapshot: &mut Snapshot) {
        snapshot.pods.remove(&convert::name(&self.metadata));
    }

    fn clear(snapshot: &mut Snapshot) {
        snapshot.pods = Default::default();
    }
}

/// `KIND in FIELD, |object| KEY => VALUE`, and which of the field's keys are that kind's.
macro_rules! mirrored {
    ($kind:ty, $field:ident, |$object:ident| $key:expr => $value:expr $(, only $is_ours:expr)?) => {
        impl Mirrored for $kind {
            fn put(self, snapshot: &mut Snapshot) {
                let $object = self;
                snapshot.$field.insert($key, $value);
            }

            fn remove(&self, snapshot: &mut Snapshot) {
                let $object = self;
                snapshot.$field.remove(&$key);
            }

            fn clear(snapshot: &mut Snapshot) {
                snapshot.$field.retain(|_key, _| false $(|| !$is_ours(_key))?);
            }
        }
    };
}

macro_rules! mirrored_workload {
    ($kind:ident, |$spec:ident| $replicas:expr, $pods:expr) => {
        mirrored!($kind, workloads, |object| Owner { kind: Kind::$kind, name: convert::name(&object.metadata) } => {
            let $spec = object.spec.unwrap_or_default();
            convert::workload(&object.metadata, $replicas, $pods)
        }, only |owner: &Owner| owner.kind == Kind::$kind);
    };
}

mirrored!(Node, nodes, |node| noderoll_engine::NodeName::from(node.name_any()) => convert::node(node));
mirrored!(PodDisruptionBudget, budgets, |budget| convert::name(&budget.metadata) => convert::budget(budget));
mirrored!(PersistentVolume, volumes, |volume| volume.name_any() => convert::volume(volume));
mirrored!(VolumeAttachment, attachments, |attachment| attachment.name_any() => {
    (attachment.spec.node_name.into(), attachment.spec.source.persistent_volume_name.unwrap_or_default())
});
mirrored!(HorizontalPodAutoscaler, autoscalers, |scaler| convert::name(&scaler.metadata) => {
    let target = scaler.spec.unwrap_or_default().scale_target_ref;
    convert::owner("apps/v1", &target.kind, convert::name(&scaler.metadata).sibling(&target.name))
});
mirrored_workload!(DaemonSet, |spec| None, spec.template.spec.as_ref());
mirrored_workload!(Deployment, |spec| spec.replicas, None);
mirrored_workload!(ReplicaSet, |spec| spec.replicas, None);
mirrored_workload!(StatefulSet, |spec| spec.replicas, None);
