//! Subjects and schemas for a client, by the rights on each subject's topic. Nothing here parses a schema.

use std::sync::Arc;

use anabranch_api::v1::get_schema_request::Schema as Wanted;
use anabranch_api::{Error, ErrorCode, Result, v1};
use anabranch_catalog::{Catalog, Refusal, Resolved, Version, VersionSpec, subjects};
use anabranch_cluster::Caller;
use anabranch_cluster::security::{Operation, Resource};
use uuid::Uuid;

use super::{Gateway, invalid};

/// It keeps an answer within the 4 MiB that gRPC stubs accept.
const SUBJECTS_PER_PAGE: usize = 5000;

fn guarded_by(subject: &str) -> Resource<'_> {
    Resource::Topic(subjects::topic_of(subject))
}

fn unknown(refusal: Refusal) -> Error {
    Error::new(ErrorCode::UnknownSchema, refusal.message)
}

impl Gateway {
    pub(crate) async fn list_subjects(
        self: &Arc<Self>,
        caller: &Caller,
        after: &str,
    ) -> Result<v1::ListSubjectsResponse> {
        let catalog = &self.latest_schemas().await?.catalog;
        let later = catalog.subjects().skip_while(|(name, _)| *name <= after);
        let visible = later.filter(|(name, _)| self.allows(caller, Operation::Describe, guarded_by(name)));
        let mut described = visible.filter_map(|(name, subject)| {
            Some(describe(catalog, name, [subject.version(VersionSpec::Latest, false)?]))
        });
        let subjects = described.by_ref().take(SUBJECTS_PER_PAGE).collect();
        Ok(v1::ListSubjectsResponse { subjects, has_more: described.next().is_some() })
    }

    pub(crate) async fn describe_subject(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
    ) -> Result<v1::Subject> {
        let name = subjects::parse(name).map_err(|refusal| invalid(refusal.message))?;
        self.authorize(caller, Operation::Describe, guarded_by(name))?;
        let catalog = &self.latest_schemas().await?.catalog;
        Ok(describe(catalog, name, catalog.require_subject(name, true).map_err(unknown)?.versions(true)))
    }

    pub(crate) async fn get_schema(
        self: &Arc<Self>,
        caller: &Caller,
        wanted: Option<Wanted>,
    ) -> Result<v1::GetSchemaResponse> {
        let catalog = &self.latest_schemas().await?.catalog;
        let (name, ids) = match wanted.ok_or_else(|| invalid("say which schema, by its id or its GUID"))? {
            Wanted::Id(id) => (id.to_string(), vec![id]),
            Wanted::Guid(guid) => {
                let guid = Uuid::from_slice(&guid).map_err(|_| invalid("a GUID has 16 bytes"))?;
                (guid.to_string(), catalog.ids_with_guid(guid).collect())
            }
        };
        let uses = || ids.iter().flat_map(|id| catalog.uses(*id));
        let first = uses()
            .next()
            .ok_or_else(|| Error::new(ErrorCode::UnknownSchema, format!("there is no schema {name}")))?;
        let allowed =
            uses().find(|(subject, _)| self.allows(caller, Operation::Describe, guarded_by(subject)));
        let (subject, version) = allowed.unwrap_or(first);
        // The message must not tell the caller the subject.
        self.authorize(caller, Operation::Describe, guarded_by(subject)).map_err(|error| {
            Error::new(
                error.code(),
                format!("{} may describe no subject that has schema {name}", caller.principal),
            )
        })?;

        let schema = catalog.require_schema(version.id).map_err(unknown)?;
        let mut references = Vec::new();
        for Resolved { reference, schema: referenced } in
            catalog.resolve(&schema.definition.references).map_err(unknown)?
        {
            self.authorize(caller, Operation::Describe, guarded_by(&reference.subject))?;
            references.push(v1::ReferencedSchema {
                direct: schema.definition.references.contains(&reference),
                name: reference.name,
                subject: reference.subject,
                version: reference.version,
                schema: referenced.definition.text.clone(),
            });
        }
        Ok(v1::GetSchemaResponse {
            id: schema.id,
            guid: schema.guid.as_bytes().to_vec().into(),
            schema_type: schema.definition.format.name().to_owned(),
            schema: schema.definition.text.clone(),
            references,
        })
    }
}

fn describe(catalog: &Catalog, name: &str, versions: impl IntoIterator<Item = Version>) -> v1::Subject {
    let versions = versions.into_iter().filter_map(|version| {
        Some(v1::SubjectVersion {
            version: version.number,
            schema_id: version.id,
            schema_type: catalog.schema(version.id)?.definition.format.name().to_owned(),
            deleted: version.is_deleted,
        })
    });
    v1::Subject {
        name: name.to_owned(),
        compatibility: catalog.config(Some(name)).compatibility.unwrap_or_default().name().to_owned(),
        mode: catalog.mode(Some(name)).name().to_owned(),
        versions: versions.collect(),
    }
}
