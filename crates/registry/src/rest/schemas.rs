//! `/schemas`: schemas by their ids and GUIDs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anabranch_catalog::{Catalog, Code, Refusal, Snapshot, Version};
use serde_json::json;
use uuid::Uuid;

use super::exchange::{Answer, Call, reply, reply_text};
use crate::messages::SchemaMessage;

/// How long a request for a schema that is known waits to hear whether it has been deleted.
const KNOWN_SCHEMA_TIMEOUT: Duration = Duration::from_secs(1);
/// Of the schemas in one answer.
const MAX_LISTED_BYTES: usize = 32 << 20;

/// A schema, with those of its versions that the caller may know of. There is at least one.
struct Found {
    snapshot: Arc<Snapshot>,
    uses: Vec<(String, Version)>,
}

async fn find(call: &Call) -> Result<Found, Refusal> {
    let id = call.segment("id").and_then(|id| id.parse::<i32>().ok());
    let guid = call.segment("guid").and_then(|guid| Uuid::parse_str(guid).ok());
    let uses_in = |catalog: &Catalog| {
        let ids = id.into_iter().chain(guid.into_iter().flat_map(|guid| catalog.ids_with_guid(guid)));
        Vec::from_iter(
            ids.flat_map(|id| catalog.uses(id)).map(|(subject, version)| (subject.to_owned(), version)),
        )
    };
    // An id never changes its schema, so consumers can go on while the schemas topic is offline.
    let snapshot = match call.registry.store.current().filter(|known| !uses_in(&known.catalog).is_empty()) {
        Some(known) => tokio::time::timeout(KNOWN_SCHEMA_TIMEOUT, call.snapshot())
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or(known),
        None => call.snapshot().await?,
    };
    let uses = call.caller.visible_uses(uses_in(&snapshot.catalog), |(subject, _)| subject).await?;
    Ok(Found { snapshot, uses })
}

async fn present(call: &Call) -> Result<SchemaMessage, Refusal> {
    let Found { snapshot, uses } = find(call).await?;
    let message = call.present(&snapshot, snapshot.catalog.require_schema(uses[0].1.id)?).await?;
    Ok(SchemaMessage { max_id: call.flag("fetchMaxId").then(|| snapshot.catalog.last_id()), ..message })
}

/// The answer has no `id`, as in Confluent's registry.
pub(super) async fn by_id(call: Call) -> Answer {
    Ok(reply(&SchemaMessage { id: None, ..present(&call).await? }))
}

pub(super) async fn by_guid(call: Call) -> Answer {
    Ok(reply(&present(&call).await?))
}

pub(super) async fn text_by_id(call: Call) -> Answer {
    Ok(reply_text(present(&call).await?.schema.unwrap_or_default()))
}

async fn listed_uses(call: &Call) -> Result<impl Iterator<Item = (String, Version)>, Refusal> {
    let with_deleted = call.flag("deleted");
    Ok(find(call).await?.uses.into_iter().filter(move |(_, version)| with_deleted || !version.is_deleted))
}

pub(super) async fn subjects(call: Call) -> Answer {
    let subjects = BTreeSet::from_iter(listed_uses(&call).await?.map(|(subject, _)| subject));
    Ok(reply(&call.page(subjects)?))
}

pub(super) async fn versions(call: Call) -> Answer {
    let versions = listed_uses(&call)
        .await?
        .map(|(subject, version)| json!({ "subject": subject, "version": version.number }));
    Ok(reply(&call.page(versions)?))
}

pub(super) async fn ids(call: Call) -> Answer {
    let ids = BTreeSet::from_iter(find(&call).await?.uses.into_iter().map(|(_, version)| version.id));
    Ok(reply(&Vec::from_iter(ids.into_iter().map(|id| json!({ "context": ".", "id": id })))))
}

pub(super) async fn list(call: Call) -> Answer {
    let snapshot = call.snapshot().await?;
    let catalog = &snapshot.catalog;
    let with_deleted = call.flag("deleted");
    let per_subject = if call.flag("latestOnly") { 1 } else { usize::MAX };
    let subjects =
        Vec::from_iter(catalog.subjects().filter(|(name, _)| name.starts_with(call.subject_prefix())));
    let subjects = call.caller.visible(subjects, |(name, _)| name).await?;
    let versions = subjects.into_iter().flat_map(|(name, subject)| {
        let newest_first = Vec::from_iter(subject.versions(with_deleted).rev().take(per_subject));
        newest_first.into_iter().rev().map(move |version| (name, version))
    });
    let mut listed = Vec::new();
    let mut bytes = 0;
    for (subject, version) in call.page(versions)? {
        let stored = catalog.require_schema(version.id)?;
        bytes += stored.definition.text.len();
        if bytes > MAX_LISTED_BYTES {
            let message = format!(
                "These schemas have over {} MiB. Ask for fewer, with offset and limit.",
                MAX_LISTED_BYTES >> 20
            );
            return Err(Code::NotPermitted.because(message).into());
        }
        listed.push(SchemaMessage::of(stored).in_subject(subject, version));
    }
    Ok(reply(&listed))
}
