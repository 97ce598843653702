//! Browsing, searching and tailing a topic's records. Only committed records show, and no group is joined.

pub(crate) mod content;
mod filter;
pub(crate) mod one;
pub(crate) mod produce;
pub(crate) mod redrive;
mod scan;
pub(crate) mod skip;

use std::collections::BTreeMap;
use std::sync::Arc;

use anabranch_client::{ErrorCode, OffsetSpec, Topic};
use anabranch_tasks::time::datetime_ms;
use askama::Template;
use axum::extract::State;
use axum::http::StatusCode;
use tokio::sync::SemaphorePermit;

use self::content::{IN_A_LIST, Shown};
use self::filter::Filter;
use self::scan::{Scan, Unread, offsets};
use crate::page::{Answer, Failure, Page, invalid};
use crate::params::{Link, Params, digest};
use crate::topics::{LogRange, Subject};
use crate::{Console, format};

const FIELDS: [&str; 7] = ["partition", "from", "at", "key", "text", "field", "header"];
const STARTS: [(&str, &str); 5] = [
    ("newest", "The newest"),
    ("tail", "Live tail"),
    ("oldest", "The oldest"),
    ("offset", "An offset"),
    ("time", "A time, in UTC"),
];
/// This many are read together. A link carries an offset for each, and proxies refuse long ones.
const MAX_PARTITIONS: i32 = 256;

#[derive(Template)]
#[template(path = "topic/records.html")]
struct Records<'a> {
    topic: &'a Topic,
    params: &'a Params,
    found: Option<Found>,
}

struct Found {
    records: Vec<Shown>,
    /// Why some of the records that were read could not be decoded for want of their schema.
    undecoded: Option<String>,
    is_search: bool,
    is_tail: bool,
    /// Which partitions it is of, such as " in partition 2". Empty for all.
    scope: String,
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
    pub(crate) async fn turn_to_read(&self) -> Result<SemaphorePermit<'_>, Failure> {
        let turn = tokio::time::timeout(self.client.request_timeout(), self.readers.acquire()).await;
        turn.ok().and_then(Result::ok).ok_or_else(|| {
            Failure::new(StatusCode::SERVICE_UNAVAILABLE, "The console is busy reading records for others.")
        })
    }
}

pub(crate) async fn browse(State(console): State<Arc<Console>>, subject: Subject, params: Params) -> Answer {
    let found = find(&console, &subject, &params).await;
    let page = |found| subject.page("Records", &Records { topic: &subject.topic, params: &params, found });
    match found {
        Ok(found) => with_produced(page(Some(found)).after(&params), &subject, &params).answer(),
        Err(failure) => page(None).refuse(failure),
    }
}

/// Links to the record that was just written, if that is what led here.
fn with_produced(page: Page, subject: &Subject, params: &Params) -> Page {
    let (Ok(Some(partition)), Ok(Some(offset))) =
        (params.number::<i32>("partition"), params.number::<i64>("offset"))
    else {
        return page;
    };
    let link = subject.link().then("records").then(partition).then(offset);
    page.with_notice_link(link, format!("Partition {partition}, offset {offset}"))
}

/// The one that was chosen, or else as many as are read together, from the one that the link names.
fn partitions(subject: &Subject, params: &Params) -> Result<Vec<i32>, Failure> {
    if let Some(chosen) = params.number("partition")? {
        return Ok(vec![chosen]);
    }
    let count = subject.topic.partitions.len() as i32;
    if count > MAX_PARTITIONS && params.is("from", "tail") {
        return Err(invalid(format!("A tail follows up to {MAX_PARTITIONS} partitions, so choose one.")));
    }
    let first = params.number("first")?.unwrap_or(0).clamp(0, count - 1);
    Ok((first..count.min(first + MAX_PARTITIONS)).collect())
}

async fn ranges(subject: &Subject, partitions: &[i32]) -> Result<BTreeMap<i32, LogRange>, Failure> {
    let find = |spec| subject.client.list_offsets(&subject.topic.name, partitions, spec);
    let (starts, ends) =
        tokio::try_join!(find(OffsetSpec::Earliest), find(OffsetSpec::Stable)).map_err(|error| {
            let may_pass = error.is_retriable() || error.code() == ErrorCode::TimedOut;
            if may_pass && partitions.len() > 1 {
                error.context("not every partition can be read, so choose one")
            } else {
                error
            }
        })?;
    let ranges = starts.iter().zip(&ends);
    Ok(ranges.filter_map(|(start, end)| Some((start.partition, LogRange::new(start, end)?))).collect())
}

async fn find(console: &Console, subject: &Subject, params: &Params) -> Result<Found, Failure> {
    let identity = digest(&subject.topic.id);
    if params.has("of") && !params.is("of", &identity) {
        let message = "The topic was deleted and made again. Press Show to start again.";
        return Err(Failure::new(StatusCode::CONFLICT, message));
    }
    let partitions = &partitions(subject, params)?;
    let client = &subject.client;
    let topic = subject.topic.name.as_str();
    let ranges = ranges(subject, partitions).await?;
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
            let found = client.list_offsets(topic, partitions, OffsetSpec::Timestamp(ms.max(0))).await?;
            starts.extend(found.iter().map(|found| (found.partition, found.offset.unwrap_or(i64::MAX))));
        }
        "" | "newest" | "tail" | "oldest" if !params.text("at").trim().is_empty() => {
            return Err(invalid("At would be ignored. Clear it, or choose an offset or a time under From."));
        }
        "" | "newest" | "tail" | "oldest" => {}
        _ => return Err(invalid("Choose where to start from.")),
    }
    narrow(&mut unread, &starts, false);
    let total = offsets(&unread);
    let cursor = parse_cursor(params.text("cursor"))?;
    narrow(&mut unread, &cursor, newest_first && !is_tail);

    let filter = &Arc::new(Filter::new(params));
    let stride = subject.topic.lanes.as_ref().map_or(1, |lanes| lanes.lanes_per_partition.into());
    let decoder = console.decoder(client);
    let mut scan = Scan {
        client,
        topic,
        filter,
        decoder,
        undecoded: None,
        newest_first,
        record_bytes,
        stride,
        room: IN_A_LIST,
    };
    // Only now, so that a wait for a leader that is down keeps nobody from reading other topics.
    let _turn = console.turn_to_read().await?;
    let records = scan.step(&mut unread).await?;
    let edges = unread.iter().map(|(partition, range)| match (is_tail, newest_first) {
        (true, _) => format!("{partition}.{}", ranges[partition].end),
        (_, true) => format!("{partition}.{}", range.end),
        (_, false) => format!("{partition}.{}", range.start),
    });
    let link = subject.link().then("records").keeping(params, &FIELDS).with("of", identity);
    let left = offsets(&unread);
    let count = subject.topic.partitions.len();
    let following = partitions[partitions.len() - 1].saturating_add(1);
    let next = if is_tail || left > 0 {
        Some(link.keeping(params, &["first"]).with("cursor", Vec::from_iter(edges).join("_")))
    } else {
        (partitions.len() > 1 && (following as usize) < count).then(|| link.with("first", following))
    };
    let scope = match partitions[..] {
        _ if partitions.len() == count => String::new(),
        [first, .., last] => format!(" in partitions {first} to {last}"),
        _ => format!(" in partition {}", partitions[0]),
    };
    Ok(Found {
        records,
        undecoded: scan.undecoded,
        is_search: filter.is_given(),
        is_tail,
        scope,
        total,
        left,
        next,
    })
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
