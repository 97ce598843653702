//! Browsing, searching and tailing a topic's records. Only committed records show, and no group is joined.

mod content;
pub(crate) mod produce;
pub(crate) mod redrive;
mod scan;

use std::collections::BTreeMap;
use std::sync::Arc;

use anabranch_client::{ErrorCode, OffsetSpec, Topic};
use anabranch_tasks::time::datetime_ms;
use askama::Template;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use tokio::sync::SemaphorePermit;

use self::content::{ALONE, IN_A_LIST, Shown};
use self::scan::{Filter, Scan, Unread, offsets};
use crate::page::{Answer, Failure, invalid};
use crate::params::{Link, Params};
use crate::topics::{LogRange, Subject};
use crate::{Console, format};

const FIELDS: [&str; 6] = ["partition", "from", "at", "key", "text", "header"];
const STARTS: [(&str, &str); 5] = [
    ("newest", "The newest"),
    ("tail", "Live tail"),
    ("oldest", "The oldest"),
    ("offset", "An offset"),
    ("time", "A time, in UTC"),
];
/// A link carries an offset for each partition, and proxies refuse long ones.
const MAX_PARTITIONS: usize = 256;

#[derive(Template)]
#[template(path = "topic/records.html")]
struct Records<'a> {
    topic: &'a Topic,
    params: &'a Params,
    partition: String,
    found: Option<Found>,
}

struct Found {
    records: Vec<Shown>,
    is_search: bool,
    is_tail: bool,
    /// Offsets, from where the first step began.
    total: i64,
    left: i64,
    /// The next step, or for a tail what comes after these.
    next: Option<Link>,
}

impl Found {
    fn has_dead_letters(&self) -> bool {
        self.records.iter().any(|record| record.is_dead_letter)
    }
}

impl Console {
    async fn turn_to_read(&self) -> Result<SemaphorePermit<'_>, Failure> {
        let turn = tokio::time::timeout(self.client.request_timeout(), self.readers.acquire()).await;
        turn.ok().and_then(Result::ok).ok_or_else(|| {
            Failure::new(StatusCode::SERVICE_UNAVAILABLE, "The console is busy reading records for others.")
        })
    }
}

pub(crate) async fn browse(State(console): State<Arc<Console>>, subject: Subject, params: Params) -> Answer {
    let has_too_many = subject.topic.partitions.len() > MAX_PARTITIONS;
    let default = if has_too_many { "0" } else { "" };
    let partition =
        Some(params.text("partition")).filter(|text| !text.is_empty()).unwrap_or(default).to_owned();
    let found = async {
        find(&console, &subject, &params, params.number("partition")?.or(has_too_many.then_some(0))).await
    };
    let found = found.await;
    let page = |found| {
        subject.page("Records", &Records { topic: &subject.topic, params: &params, partition, found })
    };
    match found {
        Ok(found) => page(Some(found)).after(&params).answer(),
        Err(failure) => page(None).refuse(failure),
    }
}

async fn ranges(subject: &Subject, partition: Option<i32>) -> Result<BTreeMap<i32, LogRange>, Failure> {
    let find = |spec| subject.client.list_offsets(&subject.topic.name, partition.as_slice(), spec);
    let (starts, ends) =
        tokio::try_join!(find(OffsetSpec::Earliest), find(OffsetSpec::Stable)).map_err(|error| {
            let may_pass = error.is_retriable() || error.code() == ErrorCode::TimedOut;
            if may_pass && partition.is_none() && subject.topic.partitions.len() > 1 {
                error.context("not every partition can be read, so choose one")
            } else {
                error
            }
        })?;
    let ranges = starts.iter().zip(&ends);
    Ok(ranges.filter_map(|(start, end)| Some((start.partition, LogRange::new(start, end)?))).collect())
}

async fn find(
    console: &Console,
    subject: &Subject,
    params: &Params,
    partition: Option<i32>,
) -> Result<Found, Failure> {
    let client = &subject.client;
    let topic = subject.topic.name.as_str();
    let ranges = ranges(subject, partition).await?;
    let mut unread =
        Unread::from_iter(ranges.iter().map(|(partition, one)| (*partition, one.start..one.end)));
    let record_bytes = ranges.values().map(|one| one.bytes).sum::<i64>() / offsets(&unread).max(1);
    let from = params.text("from");
    let newest_first = matches!(from, "" | "newest" | "tail");
    let is_tail = from == "tail";

    let mut starts = BTreeMap::new();
    match from {
        "offset" => {
            let offset = params.number::<i64>("at").ok().flatten().filter(|offset| *offset >= 0);
            let offset =
                offset.ok_or_else(|| invalid("Give the offset to start at, as a whole number from 0."))?;
            starts.extend(unread.keys().map(|partition| (*partition, offset)));
        }
        "time" => {
            let ms = datetime_ms(params.text("at").trim()).map_err(|why| invalid(format::sentence(why)))?;
            let found =
                client.list_offsets(topic, partition.as_slice(), OffsetSpec::Timestamp(ms.max(0))).await?;
            starts.extend(found.iter().map(|found| (found.partition, found.offset.unwrap_or(i64::MAX))));
        }
        "" | "newest" | "tail" | "oldest" => {}
        _ => return Err(invalid("Choose where to start from.")),
    }
    narrow(&mut unread, &starts, false);
    let total = offsets(&unread);
    let cursor = parse_cursor(params.text("cursor"))?;
    narrow(&mut unread, &cursor, newest_first && !is_tail);

    let filter = &Filter::new(params);
    let stride = subject.topic.lanes.as_ref().map_or(1, |lanes| lanes.lanes_per_partition.into());
    let scan = Scan { client, topic, filter, newest_first, record_bytes, stride, room: IN_A_LIST };
    // Only now, so that a wait for a leader that is down keeps nobody from reading other topics.
    let _turn = console.turn_to_read().await?;
    let records = scan.step(&mut unread).await?;
    let edges = unread.iter().map(|(partition, range)| match (is_tail, newest_first) {
        (true, _) => format!("{partition}.{}", ranges[partition].end),
        (_, true) => format!("{partition}.{}", range.end),
        (_, false) => format!("{partition}.{}", range.start),
    });
    let next = subject
        .link()
        .then("records")
        .keeping(params, &FIELDS)
        .with("cursor", Vec::from_iter(edges).join("_"));
    let left = offsets(&unread);
    let next = (is_tail || left > 0).then_some(next);
    Ok(Found { records, is_search: filter.is_given(), is_tail, total, left, next })
}

/// Moves the start, or the end, of each range to its edge, as far as that is within it.
fn narrow(unread: &mut Unread, edges: &BTreeMap<i32, i64>, moves_ends: bool) {
    for (partition, range) in unread {
        if let Some(edge) = edges.get(partition).map(|edge| *edge.clamp(&range.start, &range.end)) {
            *(if moves_ends { &mut range.end } else { &mut range.start }) = edge;
        }
    }
}

/// `PARTITION.OFFSET`, with `_` between: neither takes more room in a link.
fn parse_cursor(text: &str) -> Result<BTreeMap<i32, i64>, Failure> {
    let edge = |edge: &str| {
        let (partition, offset) = edge.split_once('.')?;
        partition.parse().ok().zip(offset.parse().ok())
    };
    let edges: Option<_> = text.split_terminator('_').map(edge).collect();
    edges.ok_or_else(|| invalid("The link's cursor is damaged. Press Show to start again."))
}

#[derive(Template)]
#[template(path = "topic/one.html")]
struct One<'a> {
    topic: &'a Topic,
    record: Shown,
}

pub(crate) async fn one(
    State(console): State<Arc<Console>>,
    subject: Subject,
    Path((_, partition, offset)): Path<(String, String, String)>,
) -> Answer {
    let missing = || {
        let message = "There is no such record. It may have been deleted, compacted away or never committed.";
        Failure::new(StatusCode::NOT_FOUND, message)
    };
    let (partition, offset): (i32, i64) =
        partition.parse().ok().zip(offset.parse().ok()).ok_or_else(missing)?;
    let ranges = ranges(&subject, Some(partition)).await?;
    ranges.get(&partition).filter(|one| (one.start..one.end).contains(&offset)).ok_or_else(missing)?;
    let _turn = console.turn_to_read().await?;
    let client = &subject.client;
    let topic = &subject.topic;
    let filter = &Filter::default();
    let scan = Scan {
        client,
        topic: &topic.name,
        filter,
        newest_first: false,
        record_bytes: 1,
        stride: 1,
        room: ALONE,
    };
    let read = scan.read([(partition, offset..offset + 1)].into()).await?;
    let record = read.into_values().flat_map(|(_, found)| found).next().ok_or_else(missing)?;
    subject.page("Records", &One { topic, record }).answer()
}
