//! The list of groups, with those that have members first, and of those the furthest behind.

pub(crate) mod detail;
mod findings;
mod lag;
mod owners;
pub(crate) mod reset;

use std::cmp::Reverse;
use std::sync::Arc;

use anabranch_client::{ErrorCode, GroupDescription, GroupState};
use anabranch_tasks::lanes::idle_members;
use askama::Template;
use axum::Extension;
use axum::extract::State;
use futures_util::{StreamExt, TryStreamExt, stream};

use self::lag::LagStatus;
use crate::page::{Answer, Badge, Page, Pager, Section, Tone};
use crate::params::{Link, Params};
use crate::sessions::Visitor;
use crate::{Console, format};

const PAGE: (&str, usize) = ("groups", 50);
/// Ranking describes every group at each refresh. A longer list stays in order of name.
const MAX_RANKED: usize = 200;
const CALLS_AT_ONCE: usize = 8;

#[derive(Template)]
#[template(path = "groups.html")]
struct Groups<'a> {
    search: &'a str,
    rows: Vec<Row>,
    is_ranked: bool,
    /// ACLs may hide some.
    has_login: bool,
    pager: Pager,
}

struct Row {
    name: String,
    state: Badge,
    members: usize,
    idle: usize,
    topics: String,
    lag_status: LagStatus,
}

pub(crate) async fn list(
    State(console): State<Arc<Console>>,
    Extension(visitor): Extension<Visitor>,
    params: Params,
) -> Answer {
    let search = params.text("search").trim();
    let link = Link::to("/groups").keeping(&params, &["search"]);
    let groups = visitor.client.list_groups().await?;
    let wanted = search.to_lowercase();
    let names = groups.into_iter().map(|summary| summary.group);
    let mut names = Vec::from_iter(names.filter(|name| name.to_lowercase().contains(&wanted)));
    let is_ranked = names.len() <= MAX_RANKED;
    let (rows, pager) = if is_ranked {
        let mut rows = rows(&console, &visitor, names).await?;
        rows.sort_by_key(|row| Reverse((row.members > 0, row.lag_status.rank())));
        let pager = Pager::cut(&mut rows, PAGE, (&params, "page"), &link)?;
        (rows, pager)
    } else {
        let pager = Pager::cut(&mut names, PAGE, (&params, "page"), &link)?;
        (rows(&console, &visitor, names).await?, pager)
    };
    let has_login = visitor.user.is_some();
    Page::new("Groups", Section::Groups, &Groups { search, rows, is_ranked, has_login, pager })
        .live()
        .answer()
}

async fn rows(
    console: &Console,
    visitor: &Visitor,
    names: Vec<String>,
) -> anabranch_client::Result<Vec<Row>> {
    let row = |name: String| async move {
        let group = match visitor.client.describe_group(&name).await {
            // It went, or the right to it did, since it was listed.
            Err(error) if matches!(error.code(), ErrorCode::UnknownGroup | ErrorCode::GroupNotAuthorized) => {
                return Ok(None);
            }
            described => described?,
        };
        let topics = topics_of(&group);
        Ok(Some(Row {
            name,
            state: state(&group),
            members: group.members.len(),
            idle: idle_members(&group),
            topics: match topics.as_slice() {
                [first, rest @ ..] if rest.len() > 1 => format!("{first} and {} more", rest.len()),
                few => format::list(few),
            },
            lag_status: LagStatus::observe(&console.trends, visitor, &group),
        }))
    };
    let rows: anabranch_client::Result<Vec<_>> =
        stream::iter(names).map(row).buffered(CALLS_AT_ONCE).try_collect().await;
    Ok(rows?.into_iter().flatten().collect())
}

/// Those in which the group has an offset or a member has a partition, in order.
fn topics_of(group: &GroupDescription) -> Vec<&str> {
    let mut topics = Vec::from_iter(group.partitions.iter().map(|lag| lag.topic.as_str()));
    topics.dedup();
    topics
}

fn state(group: &GroupDescription) -> Badge {
    match group.state() {
        GroupState::Stable => Badge::new(Tone::Plain, "Stable"),
        GroupState::Empty => Badge::new(Tone::Plain, "Empty"),
        _ => Badge::new(Tone::Warn, "Rebalancing"),
    }
}
