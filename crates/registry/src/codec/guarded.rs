//! A [`Source`] that keeps to a user's rights on the cluster, also where the registry knows nothing of them.

use std::collections::HashSet;

use anabranch_catalog::Code;
use anabranch_client::{AclOperation, Client};
use anabranch_schema::limits::MAX_REFERENCES;
use anabranch_schema::wire::SchemaId;
use serde::Deserialize;

use crate::{
    Failure, FoundSchema, Reference, RestClient, Source, SubjectSummary, VersionSpec, VersionSummary,
    subjects,
};

/// As many as a broker checks in one call.
const TOPICS_PER_CHECK: usize = 10_000;

#[derive(Clone, Debug)]
pub struct GuardedSource {
    source: Source,
    /// Present only with a registry at a URL.
    user: Option<Client>,
}

impl From<Source> for GuardedSource {
    /// For a source that is the user's own, and so needs no further check.
    fn from(source: Source) -> Self {
        Self { source, user: None }
    }
}

#[derive(Deserialize)]
struct Use {
    subject: String,
}

#[derive(Deserialize)]
struct Numbered {
    id: i32,
}

impl GuardedSource {
    /// Shows of `registry` what `user` would be shown if its schemas were the cluster's own.
    pub fn new(registry: RestClient, user: Client) -> Self {
        Self { source: Source::Url(registry), user: Some(user) }
    }

    /// The subjects in order of name, each with its latest version if that takes no further call.
    pub async fn list(&self) -> Result<Vec<(String, Option<VersionSummary>)>, Failure> {
        let Source::Url(rest) = &self.source else {
            let subjects = self.source.subjects().await?.into_iter();
            return Ok(subjects.map(|mut subject| (subject.name, subject.versions.pop())).collect());
        };
        let mut names = self.visible(rest.subjects(false).await?).await?;
        names.sort();
        Ok(names.into_iter().map(|name| (name, None)).collect())
    }

    pub async fn subject(&self, name: &str) -> Result<SubjectSummary, Failure> {
        self.check(name).await?;
        self.source.subject(name).await
    }

    pub async fn version(&self, subject: &str, spec: VersionSpec) -> Result<VersionSummary, Failure> {
        self.check(subject).await?;
        self.source.version(subject, spec).await
    }

    /// It needs the right to one subject that has the schema, and to each that it refers to.
    pub async fn schema(&self, id: SchemaId) -> Result<FoundSchema, Failure> {
        let found = self.source.schema(id).await?;
        if let (Source::Url(rest), Some(_)) = (&self.source, &self.user) {
            if self.visible(subjects_with(rest, id).await?).await?.is_empty() {
                let message = format!("you may describe no subject that has schema {id}");
                return Err(Failure { code: Some(Code::Forbidden as u32), message });
            }
            self.check_references(rest, found.references.clone()).await?;
        }
        Ok(found)
    }

    async fn check(&self, subject: &str) -> Result<(), Failure> {
        let Some(user) = &self.user else { return Ok(()) };
        // Otherwise a context before the name would get past an ACL that denies its topic.
        let subject = subjects::parse(subject)
            .map_err(|refusal| Failure { code: Some(refusal.code as u32), message: refusal.message })?;
        user.check_rights(AclOperation::Describe, vec![subjects::topic_of(subject).to_owned()], true).await?;
        Ok(())
    }

    async fn check_references(
        &self,
        rest: &RestClient,
        mut unchecked: Vec<Reference>,
    ) -> Result<(), Failure> {
        let mut checked = HashSet::new();
        while let Some(Reference { subject, version, .. }) = unchecked.pop() {
            if !checked.insert((subject.clone(), version)) {
                continue;
            }
            if checked.len() > MAX_REFERENCES {
                return Err(Failure::new(format!("the schema refers to more than {MAX_REFERENCES} others")));
            }
            self.check(&subject).await?;
            let spec = if version > 0 { VersionSpec::Number(version) } else { VersionSpec::Latest };
            unchecked.extend(rest.version(&subject, spec, true).await?.references.unwrap_or_default());
        }
        Ok(())
    }

    async fn visible(&self, mut names: Vec<String>) -> Result<Vec<String>, Failure> {
        let Some(user) = &self.user else { return Ok(names) };
        names.retain(|name| subjects::parse(name) == Ok(name));
        let mut allowed = Vec::new();
        for names in names.chunks(TOPICS_PER_CHECK) {
            let topics = names.iter().map(|name| subjects::topic_of(name).to_owned()).collect();
            allowed.extend(user.check_rights(AclOperation::Describe, topics, false).await?);
        }
        Ok(names
            .into_iter()
            .zip(allowed)
            .filter_map(|(name, is_allowed)| is_allowed.then_some(name))
            .collect())
    }
}

async fn subjects_with(rest: &RestClient, id: SchemaId) -> Result<Vec<String>, Failure> {
    let ids = match id {
        SchemaId::Id(id) => vec![Numbered { id }],
        SchemaId::Guid(guid) => rest.get(&["schemas", "guids", &guid.to_string(), "ids"], &[]).await?,
    };
    let mut subjects = Vec::new();
    for Numbered { id } in ids {
        let path = ["schemas", "ids", &id.to_string(), "versions"];
        let uses: Vec<Use> = rest.get(&path, &[("deleted", true)]).await?;
        subjects.extend(uses.into_iter().map(|one| one.subject));
    }
    Ok(subjects)
}
