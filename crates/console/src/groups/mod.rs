//! The list of groups, with those that have members first, and of those the furthest behind.

pub(crate) mod detail;
mod findings;
mod lag;
mod owners;
pub(crate) mod reset;

use std::cmp::Reverse;
use std::sync::Arc;

use anabranch_client::{ErrorCode, GroupDescription, GroupState, GroupSummary, GroupType};
use anabranch_tasks::lanes::idle_members;
use askama::Template;
use axum::Extension;
use axum::extract::State;
use futures_util::{StreamExt, TryStreamExt, stream};

use self::lag::LagStatus;
use crate::lists::{Column, Key, Pager, Search, Sorting};
use crate::page::{Answer, Badge, Page, Section, Tone, invalid};
use crate::params::{Link, Params};
use crate::sessions::Visitor;
use crate::{Console, format};

const PAGE: (&str, usize) = ("groups", 50);
/// Ranking describes every group at each refresh. A longer list is ordered by its summaries alone.
const MAX_RANKED: usize = 200;
const CALLS_AT_ONCE: usize = 8;
const FILTERS: [(&str, &str); 3] =
    [("", "All groups"), ("live", "With members"), ("empty", "Without members")];
const SUMMARY_COLUMNS: [Column<GroupSummary>; 2] =
    [("name", |group| Key::name(&group.group)), ("members", |group| Key::figure(i64::from(group.members)))];
const COLUMNS: [Column<Row>; 4] = [
    ("name", |row| Key::name(&row.name)),
    ("members", |row| Key::figure(row.members as i64)),
    ("lag", |row| Key::figure(row.lag_status.lag.records)),
    ("age", |row| Key::figure(row.lag_status.lag.age_ms)),
];

#[derive(Template)]
#[template(path = "groups.html")]
struct Groups<'a> {
    params: &'a Params,
    rows: Vec<Row>,
    is_ranked: bool,
    /// ACLs may hide some.
    has_login: bool,
    sorting: Sorting,
    pager: Pager,
}

struct Row {
    name: String,
    state: Badge,
    members: usize,
    is_queue: bool,
    idle: usize,
    topics: String,
    lag_status: LagStatus,
}

pub(crate) async fn list(
    State(console): State<Arc<Console>>,
    Extension(visitor): Extension<Visitor>,
    params: Params,
) -> Answer {
    let link = Link::to("/groups").keeping(&params, &["search", "show"]);
    let wants_members = match params.text("show") {
        "" => None,
        "live" => Some(true),
        "empty" => Some(false),
        _ => return Err(invalid("The list shows all groups, or the live or the empty ones.")),
    };
    let search = Search::of(&params);
    let mut groups = visitor.client.list_groups().await?;
    groups.retain(|one| {
        search.matches(&one.group) && wants_members.is_none_or(|wanted| wanted == (one.members > 0))
    });
    let is_ranked = groups.len() <= MAX_RANKED;
    let (rows, sorting, pager) = if is_ranked {
        let mut rows = rows(&console, &visitor, groups).await?;
        rows.sort_by_key(|row| Reverse((row.members > 0, row.lag_status.rank())));
        let sorting = Sorting::apply(&mut rows, &COLUMNS, &params, &link)?;
        let pager = Pager::cut(&mut rows, PAGE, (&params, "page"), &sorting.link())?;
        (rows, sorting, pager)
    } else {
        groups.sort_by_key(|one| one.members == 0);
        let sorting = Sorting::apply(&mut groups, &SUMMARY_COLUMNS, &params, &link)?;
        let pager = Pager::cut(&mut groups, PAGE, (&params, "page"), &sorting.link())?;
        (rows(&console, &visitor, groups).await?, sorting, pager)
    };
    let body = Groups { params: &params, rows, is_ranked, has_login: visitor.user.is_some(), sorting, pager };
    Page::new("Groups", Section::Groups, &body).live().answer()
}

async fn rows(
    console: &Console,
    visitor: &Visitor,
    groups: Vec<GroupSummary>,
) -> anabranch_client::Result<Vec<Row>> {
    let row = |GroupSummary { group: name, .. }| async move {
        let group = match visitor.client.describe_group_with_history(&name).await {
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
            is_queue: group.r#type() == GroupType::Share,
            idle: idle_members(&group),
            topics: match topics.as_slice() {
                [first, rest @ ..] if rest.len() > 1 => format!("{first} and {} more", rest.len()),
                few => format::list(few),
            },
            lag_status: LagStatus::observe(&console.trends, visitor, &group),
        }))
    };
    let rows: anabranch_client::Result<Vec<_>> =
        stream::iter(groups).map(row).buffered(CALLS_AT_ONCE).try_collect().await;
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
