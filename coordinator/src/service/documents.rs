//! What was applied: for `get -o yaml`, and for the differences that `plan` shows.

use anyhow::Result;
use noderoll_engine::draft::{Intent, PoolCommand};
use noderoll_engine::lifecycle::Origin;
use noderoll_engine::registry::Actor;
use noderoll_engine::run::Run;
use noderoll_engine::spec::{Document, INVENTORY, Reader};
use noderoll_engine::{RolloutName, UserName, text};
use noderoll_proto::Exit;
use noderoll_proto::v1::{self, document_request::Kind};
use tokio::task::block_in_place;

use super::{Coordinator, refused};
use crate::state::{Cache, Clusters};

impl Coordinator {
    /// Returns one document, or with no name all of that kind that the actor may see.
    pub async fn documents(&self, actor: &Actor, request: v1::DocumentRequest) -> Result<String> {
        let kind = request.kind();
        let cache = self.state.lock().await;
        let known = names(&cache, kind, actor)?;
        let wanted = match &request.name {
            Some(name) if known.contains(name) => vec![name.clone()],
            Some(name) => return Err(no_document(&cache, kind, name, actor, &known)),
            None => known,
        };
        let found: Vec<_> =
            wanted.iter().filter_map(|name| stored(&cache, kind, name, actor)).collect();
        drop(cache);
        let texts = found.iter().map(|(document, reader)| document.to_yaml(*reader));
        Ok(block_in_place(|| texts.collect::<Result<Vec<_>, _>>())?.join("---\n"))
    }

    /// Gives each planned document the lines in which it differs from the one that is stored.
    pub(super) async fn add_differences(
        &self,
        actor: &Actor,
        (clusters, intents): (&Clusters, &[Intent]),
        planned: &mut [v1::Planned],
    ) -> Result<()> {
        let clusters = clusters.iter().map(|(name, it)| {
            (
                Kind::Cluster,
                name.as_str(),
                Document::Cluster(name.clone(), (*it.spec).clone().into()),
            )
        });
        let given: Vec<_> = clusters.chain(intents.iter().filter_map(document_of)).collect();
        for (kind, name, after) in given {
            let before = stored(&*self.state.lock().await, kind, name, actor);
            let shown = planned.iter_mut().find(|it| it.kind == after.kind() && it.name == name);
            if let Some(((before, reader), shown)) = before.zip(shown)
                && !crate::wire::is_unchanged(shown)
            {
                shown.diff = block_in_place(|| before.diff(&after, reader))?;
            }
        }
        Ok(())
    }
}

fn document_of(intent: &Intent) -> Option<(Kind, &str, Document)> {
    Some(match intent {
        Intent::Driver(name, spec) => {
            (Kind::Driver, name.as_str(), Document::Driver(name.clone(), spec.clone()))
        }
        Intent::Template(name, spec) => {
            (Kind::Template, name.as_str(), Document::Template(name.clone(), spec.clone()))
        }
        Intent::Pool(name, PoolCommand::Declare(spec)) => {
            (Kind::Pool, name.as_str(), Document::Pool(name.clone(), spec.clone()))
        }
        Intent::Pool(..) => return None,
        Intent::Rollout(name, spec) => {
            (Kind::Rollout, name.as_str(), Document::Rollout(name.clone(), spec.clone()))
        }
    })
}

fn names(cache: &Cache, kind: Kind, actor: &Actor) -> Result<Vec<String>> {
    let registry = &cache.infra.registry;
    let mut names: Vec<&str> = match kind {
        Kind::Cluster => cache.infra.clusters.keys().map(|name| name.as_str()).collect(),
        Kind::Pool => registry.pools.keys().map(|name| name.as_str()).collect(),
        Kind::Driver => registry
            .drivers
            .keys()
            .map(|name| name.as_str())
            .filter(|it| *it != INVENTORY)
            .collect(),
        Kind::Template => {
            let own = registry.templates.iter().filter(|(_, it)| actor.owns(&it.owner));
            own.map(|(name, _)| name.as_str()).collect()
        }
        Kind::Rollout => {
            let applied = cache.runs.iter().filter(|run| is_from_a_file(run));
            let all = applied.map(|run| &run.meta.name).chain(registry.schedules.keys());
            all.map(RolloutName::as_str).collect()
        }
        Kind::Unspecified => return Err(super::unknown_command()),
    };
    names.sort_unstable();
    names.dedup();
    Ok(names.into_iter().map(str::to_owned).collect())
}

fn is_from_a_file(run: &Run) -> bool {
    run.meta.origin == Origin::Rollout
        && run.meta.name.as_str() != noderoll_engine::pools::REVOKED_HOSTS
}

/// An admin could read every value in a backup. Anyone else reads only those that they gave.
fn stored(cache: &Cache, kind: Kind, name: &str, actor: &Actor) -> Option<(Document, Reader)> {
    let registry = &cache.infra.registry;
    let (document, author): (_, Option<&UserName>) = match kind {
        Kind::Cluster => {
            let spec = cache.infra.clusters.get(name)?.pinned().spec;
            (Document::Cluster(name.into(), (*spec).clone().into()), None)
        }
        Kind::Driver => {
            (Document::Driver(name.into(), registry.drivers.get(name)?.spec.clone().into()), None)
        }
        Kind::Pool => {
            (Document::Pool(name.into(), registry.pools.get(name)?.spec.clone().into()), None)
        }
        Kind::Template => {
            let template = registry.template(actor, &name.into()).ok()?;
            (Document::Template(name.into(), template.spec.clone().into()), Some(&template.owner))
        }
        Kind::Rollout => {
            let (spec, author) = match registry.schedules.get(name) {
                Some(schedule) => (&schedule.spec, Some(&schedule.author.name)),
                None => {
                    let (_, run) = Run::latest(&cache.runs, &name.into())?;
                    is_from_a_file(run).then_some((&run.meta.spec, run.meta.author.as_ref()))?
                }
            };
            (Document::Rollout(name.into(), spec.clone().into()), author)
        }
        Kind::Unspecified => return None,
    };
    let is_trusted = actor.is_admin || author == Some(&actor.name);
    Some((document, if is_trusted { Reader::Trusted } else { Reader::Other }))
}

fn no_document(
    cache: &Cache,
    kind: Kind,
    name: &str,
    actor: &Actor,
    known: &[String],
) -> anyhow::Error {
    if kind == Kind::Template
        && let Err(refusal) = cache.infra.registry.template(actor, &name.into())
    {
        return refused(refusal);
    }
    let kind_name = kind.as_str_name().to_lowercase();
    let is_made_here = kind == Kind::Rollout && Run::latest(&cache.runs, &name.into()).is_some()
        || kind == Kind::Driver && name == INVENTORY;
    Exit::BadInput.because(if is_made_here {
        format!("{kind_name} {name} was made by noderoll, and has no file of its own")
    } else {
        let hint = text::hint(name, known.iter().map(String::as_str));
        format!("there is no {kind_name} {name}{hint} (see `noderoll get {kind_name}s`)")
    })
}
