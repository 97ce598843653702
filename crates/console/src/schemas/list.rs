//! The list of all subjects, and that of a topic's.

use std::sync::Arc;

use anabranch_registry::VersionSummary;
use anabranch_registry::codec::Part;
use askama::Template;
use axum::Extension;
use axum::extract::State;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{format_name, latest};
use crate::Console;
use crate::lists::{Pager, Search};
use crate::page::{Answer, Failure, Page, Section};
use crate::params::{Link, Params};
use crate::sessions::Visitor;
use crate::topics::Subject;

const PAGE_SUBJECTS: usize = 50;
/// To an outside registry.
const CALLS_AT_ONCE: usize = 8;

/// A subject with its latest version.
type Row = (String, VersionSummary);

#[derive(Template)]
#[template(path = "schemas/list.html")]
struct List<'a> {
    params: &'a Params,
    rows: Vec<Row>,
    pager: Pager,
    has_login: bool,
}

#[derive(Template)]
#[template(path = "topic/schemas.html")]
struct OfTopic<'a> {
    topic: &'a str,
    rows: Vec<Row>,
}

pub(crate) async fn all(
    State(console): State<Arc<Console>>,
    Extension(visitor): Extension<Visitor>,
    params: Params,
) -> Answer {
    let source = &console.schemas(&visitor.client);
    let mut subjects = source.list().await?;
    let search = Search::of(&params);
    subjects.retain(|(name, _)| search.matches(name));
    let link = Link::to("/schemas").keeping(&params, &["search"]);
    let pager = Pager::cut(&mut subjects, ("subjects", PAGE_SUBJECTS), (&params, "page"), &link)?;
    let rows = stream::iter(subjects).map(|(name, known)| async move {
        let version = if known.is_some() { known } else { latest(source, &name).await? };
        Ok::<_, Failure>(version.map(|version| (name, version)))
    });
    let rows: Vec<_> = rows.buffered(CALLS_AT_ONCE).try_collect().await?;
    let rows = rows.into_iter().flatten().collect();
    let body = List { params: &params, rows, pager, has_login: visitor.user.is_some() };
    Page::new("Schemas", Section::Schemas, &body).answer()
}

pub(crate) async fn of_topic(State(console): State<Arc<Console>>, subject: Subject) -> Answer {
    let source = console.schemas(&subject.client);
    let topic = subject.stored_name();
    let mut rows = Vec::new();
    for name in Part::BOTH.map(|part| part.subject(topic)) {
        rows.extend(latest(&source, &name).await?.map(|version| (name, version)));
    }
    subject.page("Schemas", &OfTopic { topic, rows }).answer()
}
