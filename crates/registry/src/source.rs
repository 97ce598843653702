//! Where a tool reads schemas: from the cluster, with its user's rights, or from a registry at a URL.

use std::collections::{BTreeSet, HashMap};

use anabranch_api::{Error, ErrorCode};
use anabranch_catalog::{Code, Reference, VersionSpec, dependency_order};
use anabranch_client::{Client, SchemaDescription, Subject};
use anabranch_schema::limits::MAX_REFERENCES;
use anabranch_schema::wire::SchemaId;
use anabranch_schema::{Format, InvalidSchema, Referenced, Schema};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::messages::{SchemaMessage, parse_format};
use crate::{Failure, RestClient};

/// How many calls to a registry are under way at once.
pub(crate) const CALLS_AT_ONCE: usize = 8;

#[derive(Clone, Debug)]
pub enum Source {
    Cluster(Client),
    Url(RestClient),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubjectSummary {
    pub name: String,
    /// The level in force.
    pub compatibility: String,
    /// Oldest first.
    pub versions: Vec<VersionSummary>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VersionSummary {
    pub version: i32,
    pub id: i32,
    pub format: Format,
    pub is_deleted: bool,
}

#[derive(Clone, Debug)]
pub struct FoundSchema {
    pub format: Format,
    pub text: String,
    /// Its own.
    pub references: Vec<Reference>,
    /// The name and text of all that it refers to, directly or not, each after those that it needs.
    pub(crate) referenced: Vec<(String, String)>,
}

impl FoundSchema {
    /// It takes time, and so belongs on a thread that may block.
    pub fn parse(&self) -> Result<Schema, InvalidSchema> {
        let referenced = Vec::from_iter(self.referenced.iter().map(|(name, text)| Referenced { name, text }));
        Schema::parse(self.format, &self.text, &referenced)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error.code() {
            // A broker of the first release has no schemas.
            ErrorCode::UnknownSchema | ErrorCode::Unsupported => Some(Code::SchemaNotFound),
            ErrorCode::TopicNotAuthorized => Some(Code::Forbidden),
            ErrorCode::Unauthenticated => Some(Code::Unauthenticated),
            ErrorCode::InvalidRequest => Some(Code::BadRequest),
            _ => None,
        };
        Self { code: code.map(|code| code as u32), message: error.to_string() }
    }
}

/// Each call fails with [`Failure::is_not_found`] if there is no such thing.
impl Source {
    /// In order of name. Each has only its latest version.
    pub async fn subjects(&self) -> Result<Vec<SubjectSummary>, Failure> {
        match self {
            Self::Cluster(client) => client.list_subjects().await?.into_iter().map(summarize).collect(),
            Self::Url(rest) => {
                let mut names = rest.subjects(false).await?;
                names.sort();
                let summaries = stream::iter(names).map(|name| async move {
                    let versions =
                        vec![summarize_version(&rest.version(&name, VersionSpec::Latest, false).await?)?];
                    Ok(SubjectSummary {
                        compatibility: rest.compatibility(Some(&name)).await?,
                        name,
                        versions,
                    })
                });
                summaries.buffered(CALLS_AT_ONCE).try_collect().await
            }
        }
    }

    /// With all its versions, soft-deleted ones too.
    pub async fn subject(&self, name: &str) -> Result<SubjectSummary, Failure> {
        match self {
            Self::Cluster(client) => summarize(client.describe_subject(name).await?),
            Self::Url(rest) => {
                let versions = stream::iter(numbered_versions(rest, name).await?).map(
                    |(number, is_deleted)| async move {
                        let message = rest.version(name, VersionSpec::Number(number), true).await?;
                        Ok::<_, Failure>(VersionSummary { is_deleted, ..summarize_version(&message)? })
                    },
                );
                let versions = versions.buffered(CALLS_AT_ONCE).try_collect().await?;
                Ok(SubjectSummary {
                    name: name.to_owned(),
                    compatibility: rest.compatibility(Some(name)).await?,
                    versions,
                })
            }
        }
    }

    /// `Latest` is the latest that is not deleted.
    pub async fn version(&self, subject: &str, spec: VersionSpec) -> Result<VersionSummary, Failure> {
        if let Self::Url(rest) = self {
            return summarize_version(&rest.version(subject, spec, spec != VersionSpec::Latest).await?);
        }
        let found = self.subject(subject).await?.versions.into_iter().rfind(|one| match spec {
            VersionSpec::Latest => !one.is_deleted,
            VersionSpec::Number(number) => one.version == number,
        });
        let message = format!("Version {spec} of subject '{subject}' not found.");
        found.ok_or(Failure { code: Some(Code::VersionNotFound as u32), message })
    }

    pub async fn schema(&self, id: SchemaId) -> Result<FoundSchema, Failure> {
        match (self, id) {
            (Self::Cluster(client), SchemaId::Id(id)) => described(client.schema_by_id(id).await?),
            (Self::Cluster(client), SchemaId::Guid(guid)) => {
                described(client.schema_by_guid(guid.into_bytes()).await?)
            }
            (Self::Url(rest), _) => {
                let kind = if matches!(id, SchemaId::Id(_)) { "ids" } else { "guids" };
                let message: SchemaMessage = rest.get(&["schemas", kind, &id.to_string()], &[]).await?;
                let format = message.format().map_err(Failure::new)?;
                let references = message.references.unwrap_or_default();
                let referenced = fetch_referenced(rest, &references).await?;
                Ok(FoundSchema { format, text: message.schema.unwrap_or_default(), references, referenced })
            }
        }
    }
}

/// Each with whether it is soft-deleted, which older registries say only by leaving it out of a list.
pub(crate) async fn numbered_versions(rest: &RestClient, subject: &str) -> Result<Vec<(i32, bool)>, Failure> {
    // In this order, a version that is registered meanwhile is not taken for a deleted one.
    let all = BTreeSet::from_iter(rest.versions(subject, true).await?);
    let live = match rest.versions(subject, false).await {
        Err(failure) if failure.is_not_found() => BTreeSet::new(),
        live => BTreeSet::from_iter(live?),
    };
    Ok(all.into_iter().map(|number| (number, !live.contains(&number))).collect())
}

/// As [`Catalog::resolve`](anabranch_catalog::Catalog::resolve) has them.
async fn fetch_referenced(
    rest: &RestClient,
    references: &[Reference],
) -> Result<Vec<(String, String)>, Failure> {
    let mut by_name = HashMap::new();
    let mut unvisited = std::collections::VecDeque::from(references.to_vec());
    while let Some(Reference { name, subject, version }) = unvisited.pop_front() {
        if by_name.contains_key(&name) {
            continue;
        }
        if by_name.len() == MAX_REFERENCES {
            return Err(Failure::new(format!("the schema refers to more than {MAX_REFERENCES} others")));
        }
        let spec = if version > 0 { VersionSpec::Number(version) } else { VersionSpec::Latest };
        let message = rest.version(&subject, spec, true).await?;
        unvisited.extend(message.references.iter().flatten().cloned());
        by_name.insert(name, message);
    }
    let ordered =
        dependency_order(references, |name| by_name[name].references.as_deref().unwrap_or_default());
    Ok(ordered
        .into_iter()
        .map(|name| (name.to_owned(), by_name[name].schema.clone().unwrap_or_default()))
        .collect())
}

fn summarize(subject: Subject) -> Result<SubjectSummary, Failure> {
    let versions = subject.versions.iter().map(|one| {
        let format = parse_format(&one.schema_type).map_err(Failure::new)?;
        Ok(VersionSummary { version: one.version, id: one.schema_id, format, is_deleted: one.deleted })
    });
    let versions = versions.collect::<Result<_, Failure>>()?;
    Ok(SubjectSummary { name: subject.name, compatibility: subject.compatibility, versions })
}

fn summarize_version(message: &SchemaMessage) -> Result<VersionSummary, Failure> {
    let (version, id) = message
        .version
        .zip(message.id)
        .ok_or_else(|| Failure::new("the registry's answer has no id or version"))?;
    let format = message.format().map_err(Failure::new)?;
    Ok(VersionSummary { version, id, format, is_deleted: message.deleted == Some(true) })
}

fn described(schema: SchemaDescription) -> Result<FoundSchema, Failure> {
    let direct = schema.references.iter().filter(|one| one.direct);
    Ok(FoundSchema {
        format: parse_format(&schema.schema_type).map_err(Failure::new)?,
        references: direct
            .map(|one| Reference {
                name: one.name.clone(),
                subject: one.subject.clone(),
                version: one.version,
            })
            .collect(),
        referenced: schema.references.into_iter().map(|one| (one.name, one.schema)).collect(),
        text: schema.schema,
    })
}
