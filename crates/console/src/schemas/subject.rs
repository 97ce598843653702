//! A subject with one of its versions, and a schema that is known only by its id.

use std::sync::Arc;

use anabranch_registry::{FoundSchema, SubjectSummary, VersionSummary, subjects};
use anabranch_schema::Format;
use anabranch_schema::wire::SchemaId;
use askama::Template;
use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;

use super::diff::Diff;
use super::format_name;
use crate::lists::Pager;
use crate::page::{Answer, Failure, Page, Section, invalid};
use crate::params::{Link, Params};
use crate::records::content::indent;
use crate::sessions::Visitor;
use crate::{Console, format};

const PAGE_VERSIONS: usize = 25;
/// Of a schema once it is indented.
const MAX_TEXT_BYTES: usize = 4 << 20;

#[derive(Template)]
#[template(path = "schemas/subject.html")]
struct Detail {
    name: String,
    compatibility: String,
    /// The topic that it is named after, if there is one.
    topic: Option<String>,
    /// One page of them, newest first.
    versions: Vec<VersionSummary>,
    pager: Pager,
    has_others: bool,
    chosen: VersionSummary,
    schema: Printed,
    /// The version that the chosen one is compared with.
    changes: Option<(i32, Diff)>,
}

#[derive(Template)]
#[template(path = "schemas/by-id.html")]
struct ById {
    id: SchemaId,
    schema: Printed,
}

struct Printed {
    found: FoundSchema,
    text: String,
    is_cut: bool,
}

impl Printed {
    fn new(found: FoundSchema) -> Self {
        let (text, is_cut) = match found.format {
            Format::Avro | Format::Json => indent(&found.text, MAX_TEXT_BYTES),
            Format::Protobuf => (found.text.trim_end().to_owned(), false),
        };
        Self { found, text, is_cut }
    }

    /// Two versions may differ in nothing but their references.
    fn with_references(&self) -> String {
        let references = self.found.references.iter();
        let lines = references
            .map(|one| format!("Reference {}: {}, version {}\n", one.name, one.subject, one.version));
        format!("{}\n{}", self.text, String::from_iter(lines))
    }
}

fn find_version(subject: &SubjectSummary, number: i32) -> Result<VersionSummary, Failure> {
    let found = subject.versions.iter().find(|one| one.version == number);
    found
        .copied()
        .ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, format!("The subject has no version {number}.")))
}

pub(crate) async fn show(
    State(console): State<Arc<Console>>,
    Extension(Visitor { client, .. }): Extension<Visitor>,
    params: Params,
) -> Answer {
    let source = console.schemas(&client);
    let subject = source.subject(params.text("name")).await?;
    let latest = subject.versions.iter().max_by_key(|one| (!one.is_deleted, one.version));
    let latest = latest.map_or(1, |one| one.version);
    let chosen = find_version(&subject, params.number("version")?.unwrap_or(latest))?;
    let against = match params.number("against")? {
        Some(number) => Some(find_version(&subject, number)?),
        None => subject.versions.iter().rfind(|one| one.version < chosen.version).copied(),
    };
    let found = source.schema(SchemaId::Id(chosen.id)).await?;
    // The visitor may see this version and not the other, whose references differ.
    let other = match against {
        Some(other) => Some(source.schema(SchemaId::Id(other.id)).await.map(|found| (other.version, found))),
        None => None,
    };
    let other = other.transpose();
    let warning = other
        .as_ref()
        .err()
        .map(|failure| format::sentence(&format!("the changes cannot be shown: {failure}")));

    let SubjectSummary { name, compatibility, mut versions } = subject;
    let topic = subjects::topic_of(&name);
    let has_topic = topic != name && client.describe_topic(topic).await.is_ok();
    let topic = has_topic.then(|| topic.to_owned());
    let has_others = versions.len() > 1;
    versions.reverse();
    let link = Link::subject(&name).keeping(&params, &["version", "against"]);
    let pager = Pager::cut(&mut versions, ("versions", PAGE_VERSIONS), (&params, "page"), &link)?;
    let render = move || {
        let schema = Printed::new(found);
        let changes = other.ok().flatten().map(|(version, other)| {
            let other = Printed::new(other);
            let mut diff = Diff::new(&other.with_references(), &schema.with_references());
            diff.is_cut |= other.is_cut || schema.is_cut;
            (version, diff)
        });
        let body =
            Detail { name, compatibility, topic, versions, pager, has_others, chosen, schema, changes };
        Page::new(&body.name, Section::Schemas, &body)
    };
    let mut page = console.render(render).await?;
    if let Some(warning) = warning {
        page.warn(&warning);
    }
    page.answer()
}

/// Where a record links to. It leads on to the version of the field `subject` that has the schema, if there is one.
pub(crate) async fn by_id(
    State(console): State<Arc<Console>>,
    Extension(Visitor { client, .. }): Extension<Visitor>,
    params: Params,
) -> Answer {
    let text = params.text("id");
    let id = text.parse().map(SchemaId::Id).or_else(|_| text.parse().map(SchemaId::Guid));
    let id = id.map_err(|_| invalid("A schema's id is a whole number or a GUID."))?;
    let source = console.schemas(&client);
    if params.has("subject")
        && let Ok(subject) = source.subject(params.text("subject")).await
        && let Some(version) = subject.versions.iter().rfind(|one| SchemaId::Id(one.id) == id)
    {
        return Ok(Link::subject(&subject.name).with("version", version.version).redirect());
    }
    let found = source.schema(id).await?;
    let render = move || {
        Page::new(format!("Schema {id}"), Section::Schemas, &ById { id, schema: Printed::new(found) })
    };
    console.render(render).await?.answer()
}
