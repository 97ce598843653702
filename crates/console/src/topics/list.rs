//! The list of topics.

use std::sync::Arc;

use anabranch_client::{Client, ErrorCode, Result, TopicSummary};
use askama::Template;
use axum::Extension;
use axum::extract::State;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Totals, ranges};
use crate::lists::{Column, Key, Pager, Search, Sorting};
use crate::page::{Answer, Page, Section};
use crate::params::{Link, Params};
use crate::sessions::Visitor;
use crate::trends::Trends;
use crate::{Console, format};

const PAGE: (&str, usize) = ("topics", 50);
/// Sorting by a figure asks about every topic at each refresh, and not only about those of one page.
const MAX_SORTED_BY_FIGURES: usize = 200;
const CALLS_AT_ONCE: usize = 16;

type Row = (TopicSummary, Totals);

const SUMMARY_COLUMNS: usize = 2;
const COLUMNS: [Column<Row>; 5] = [
    ("name", |(topic, _)| Key::name(&topic.name)),
    ("partitions", |(topic, _)| Key::figure(i64::from(topic.partitions))),
    ("written", |(_, totals)| Key::figure(totals.rate().map(|rate| (rate * 10.0).round() as i64))),
    ("offsets", |(_, totals)| Key::figure(totals.offsets)),
    ("size", |(_, totals)| Key::figure(totals.bytes)),
];

#[derive(Template)]
#[template(path = "topics.html")]
struct Topics<'a> {
    params: &'a Params,
    rows: Vec<Row>,
    /// ACLs may hide some.
    has_login: bool,
    is_short: bool,
    sorting: Sorting,
    pager: Pager,
}

pub(crate) async fn show(
    State(console): State<Arc<Console>>,
    Extension(Visitor { client, user, .. }): Extension<Visitor>,
    params: Params,
) -> Answer {
    let search = Search::of(&params);
    let mut topics = client.list_all_topics().await?;
    topics.retain(|one| (!one.internal || params.has("internal")) && search.matches(&one.name));
    let mut rows = Vec::from_iter(topics.into_iter().map(|topic| (topic, Totals::default())));

    let is_short = rows.len() <= MAX_SORTED_BY_FIGURES;
    let columns = if is_short { &COLUMNS } else { &COLUMNS[..SUMMARY_COLUMNS] };
    let sorts_by_figure =
        columns[SUMMARY_COLUMNS..].iter().any(|(name, _)| params.text("sort").ends_with(name));
    if sorts_by_figure {
        rows = with_totals(&client, &console.trends, rows).await?;
    }
    let link = Link::to("/topics").keeping(&params, &["search", "internal"]);
    let sorting = Sorting::apply(&mut rows, columns, &params, &link)?;
    let pager = Pager::cut(&mut rows, PAGE, (&params, "page"), &sorting.link())?;
    if !sorts_by_figure {
        rows = with_totals(&client, &console.trends, rows).await?;
    }
    let body = Topics { params: &params, rows, has_login: user.is_some(), is_short, sorting, pager };
    Page::new("Topics", Section::Topics, &body).live().after(&params).answer()
}

async fn with_totals(client: &Client, trends: &Trends, rows: Vec<Row>) -> Result<Vec<Row>> {
    let fill = |(topic, _): Row| async move {
        if topic.lanes.is_some() {
            return Ok((topic, Totals::default()));
        }
        let totals = match ranges(client, &topic.name).await {
            Ok(ranges) => Totals::observe(trends, &topic.id, &ranges),
            Err(error) if error.is_retriable() && error.code() != ErrorCode::LeaderNotAvailable => {
                return Err(error);
            }
            // Such as a topic that was deleted since it was listed.
            Err(_) => Totals::default(),
        };
        Ok((topic, totals))
    };
    stream::iter(rows).map(fill).buffered(CALLS_AT_ONCE).try_collect().await
}
