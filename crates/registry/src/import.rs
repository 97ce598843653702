//! Copies another registry into ours, with its ids, GUIDs and versions. Running it again copies what is new.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_catalog::VersionSpec;
use axum::http::Method;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use crate::messages::{ReservedIds, SchemaMessage};
use crate::source::{CALLS_AT_ONCE, numbered_versions};
use crate::{Failure, RestClient};

/// A subject and a version.
type Place = (String, i32);

#[derive(Debug, Default)]
pub struct Report {
    pub subjects: usize,
    pub copied: usize,
    /// Versions that were here already, with the same id and schema, or that were deleted here.
    pub present: usize,
    /// Versions that were soft-deleted here, since they are at the source.
    pub deleted: usize,
    /// What could not be copied, and why. The rest was.
    pub refused: Vec<String>,
}

impl Report {
    /// It gives nothing if the call was refused. It fails if a registry could not be reached, which would fail the next too.
    fn note<T>(
        &mut self,
        what: impl FnOnce() -> String,
        outcome: Result<T, Failure>,
    ) -> Result<Option<T>, Failure> {
        match outcome {
            Ok(answer) => Ok(Some(answer)),
            Err(failure) if failure.is_refusal() && failure.code != Some(401) => {
                self.refused.push(format!("{}: {failure}", what()));
                Ok(None)
            }
            Err(failure) => Err(failure),
        }
    }
}

struct SourceVersion {
    message: SchemaMessage,
    is_deleted: bool,
}

/// It deletes nothing permanently, and leaves subjects that the source lacks as they are. Modes are not copied.
pub async fn import(source: &RestClient, target: &RestClient) -> Result<Report, Failure> {
    let subjects = source.subjects(true).await?;
    let mut report = Report { subjects: subjects.len(), ..Report::default() };
    let mut versions = BTreeMap::new();
    let mut here = BTreeSet::new();
    for subject in &subjects {
        versions.extend(read_subject(source, subject).await?);
        let present = match target.versions(subject, false).await {
            // A name that is refused here is reported with its versions.
            Err(failure) if failure.is_refusal() => Vec::new(),
            present => present?,
        };
        here.extend(present.into_iter().map(|number| (subject.clone(), number)));
    }

    reserve_ids(source, target, &versions).await?;

    let mut to_delete = Vec::new();
    for place @ (subject, number) in referenced_first(&versions) {
        let SourceVersion { message, is_deleted } = &versions[place];
        let path = ["subjects", subject, "versions"];
        let imported =
            target.send::<SchemaMessage>(Method::POST, &path, &[("force", true)], Some(message)).await;
        let Some(imported) = report.note(|| format!("{subject} version {number}"), imported)? else {
            continue;
        };
        let is_deleted_here = imported.deleted == Some(true);
        if is_deleted_here || here.contains(place) {
            report.present += 1;
        } else {
            report.copied += 1;
        }
        to_delete.extend((*is_deleted && !is_deleted_here).then_some(place));
    }
    // What refers to a version goes before that version.
    for (subject, number) in to_delete.into_iter().rev() {
        let path = ["subjects", subject, "versions", &number.to_string()];
        let deleted = target.send::<Value>(Method::DELETE, &path, &[("force", true)], None::<&()>).await;
        report.deleted +=
            usize::from(report.note(|| format!("deleting {subject} version {number}"), deleted)?.is_some());
    }
    for subject in std::iter::once(None).chain(subjects.iter().map(|subject| Some(subject.as_str()))) {
        let Some(config) = source.own_config(subject).await? else { continue };
        let path = Vec::from_iter(["config"].into_iter().chain(subject));
        let set = target.send::<Value>(Method::PUT, &path, &[("force", true)], Some(&config)).await;
        report.note(|| format!("the config of {}", subject.unwrap_or("the registry")), set)?;
    }
    Ok(report)
}

/// It comes first, so that no id of the source's is given here even if the import is cut short.
async fn reserve_ids(
    source: &RestClient,
    target: &RestClient,
    versions: &BTreeMap<Place, SourceVersion>,
) -> Result<(), Failure> {
    let Some(highest) = versions.values().filter_map(|version| version.message.id).max() else {
        return Ok(());
    };
    // Schemas that the source has deleted permanently had ids too. Not every registry tells.
    let told = match source
        .get::<SchemaMessage>(&["schemas", "ids", &highest.to_string()], &[("fetchMaxId", true)])
        .await
    {
        Err(failure) if failure.is_refusal() => None,
        answer => answer?.max_id,
    };
    let reserved = ReservedIds { through: highest.max(told.unwrap_or(0)) };
    target.send::<Value>(Method::PUT, &["reserved-ids"], &[], Some(&reserved)).await.map(drop)
}

async fn read_subject(source: &RestClient, subject: &str) -> Result<Vec<(Place, SourceVersion)>, Failure> {
    let read = async {
        let versions =
            stream::iter(numbered_versions(source, subject).await?).map(|(number, is_deleted)| async move {
                let message = source.version(subject, VersionSpec::Number(number), true).await?;
                if message.id.is_none_or(|id| id <= 0) {
                    return Err(Failure::new(format!(
                        "the source gives {subject} version {number} no id above 0"
                    )));
                }
                let message = SchemaMessage { version: Some(number), ..message };
                Ok(((subject.to_owned(), number), SourceVersion { message, is_deleted }))
            });
        versions.buffered(CALLS_AT_ONCE).try_collect().await
    };
    read.await.map_err(|failure: Failure| Failure {
        message: format!("cannot read {subject}: {failure}"),
        ..failure
    })
}

fn referenced_first(versions: &BTreeMap<Place, SourceVersion>) -> Vec<&Place> {
    let mut order = Vec::new();
    let mut begun = BTreeSet::new();
    // Each place comes off twice: first to put what it refers to above it, and then to take its turn.
    let mut stack = Vec::from_iter(versions.keys().rev().map(|place| (place, false)));
    while let Some((place, is_ready)) = stack.pop() {
        if is_ready {
            order.push(place);
        } else if begun.insert(place) {
            stack.push((place, true));
            let references = versions[place].message.references.iter().flatten();
            let referenced =
                references.filter_map(|one| versions.get_key_value(&(one.subject.clone(), one.version)));
            stack.extend(referenced.map(|(place, _)| (place, false)));
        }
    }
    order
}
