//! Fetch.

mod ration;
mod response;
mod session;

use std::collections::BTreeSet;
use std::time::Duration;

use anabranch_api::ErrorCode;
use anabranch_api::internal::Inspection;
use anabranch_api::internal::inspection::Find;
use anabranch_broker::{Gathered, Isolation, Piece, Rest, Wanted};
use anabranch_cluster::image::Topic;
use anabranch_cluster::security::Operation;
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::{Offset, gap_marker};
use anabranch_server::now_ms;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;

pub(crate) use self::ration::Ration;
use self::response::{Answer, Range, Response};
pub(crate) use self::session::Session;
use self::session::{Entry, TopicRef};
use crate::apis::{Api, Serve, api};
use crate::call::{Call, leader_hint};
use crate::errors::{Fault, leader_code};
use crate::shape::Shape::{self, List, Rows, Since, Struct, Tagged, Text, Until};
use crate::shape::{I8, I32, I64, UUID};

const PARTITION: &[Shape] = &[
    I32,
    Since(9, &I32),
    I64,
    Since(12, &I32),
    Since(5, &I64),
    I32,
    Tagged(0, &Since(17, &UUID)),
    Tagged(1, &Since(18, &I64)),
];
const FETCH: &[Shape] = &[
    Until(14, &I32),
    I32,
    I32,
    I32,
    I8,
    Since(7, &I32),
    Since(7, &I32),
    Rows(&[Until(12, &Text), Since(13, &UUID), Rows(PARTITION)]),
    Since(7, &Rows(&[Until(12, &Text), Since(13, &UUID), List(&I32)])),
    Since(11, &Text),
    Tagged(0, &Text),
    Tagged(1, &Since(15, &Struct(&[I32, I64]))),
];

pub(crate) const APIS: &[Api] = &[api!(Fetch, FetchRequest, 4..=18, FETCH, serve: Serve::Fetch)];

/// The most that a response holds beyond its first batch, and so what a client that stops reading keeps in memory.
const MAX_RESPONSE_BYTES: usize = 16 << 20;
/// A marker moves a client over a lane's gap. Older clients would hand it to the application as a record.
const FIRST_VERSION_WITH_MARKERS: i16 = 5;

/// What becomes of one partition.
enum Plan {
    Read(PartitionId),
    Refuse(i16),
    /// The client has read records that this log does not have.
    Diverged {
        epoch: i32,
        end_offset: i64,
        range: Range,
    },
}

/// Answers once there is enough, the client's time is up, or it has gone.
pub(crate) async fn fetch(
    call: &Call,
    request: FetchRequest,
    kept: &mut Option<Session>,
    rest: &mut Rest,
    ration: &mut Ration,
    client_gone: impl Future,
) -> Result<Vec<Piece>, Fault> {
    let mut session = match Session::resume(kept, &request, call.version) {
        Ok(session) => session,
        Err(error) => return Ok(Response { error: error.code(), ..Response::default() }.encode(call.version)),
    };
    let image = call.image();
    let mut plans = Vec::with_capacity(session.entries.len());
    for ((topic, index), entry) in &session.entries {
        let topic = find_topic(call, &image, topic);
        plans.push(match call.led_here(&image, topic, *index, entry.leader_epoch) {
            Ok(partition) if entry.last_fetched_epoch >= 0 => {
                check_epoch(call, partition, entry, topic.is_ok_and(|topic| topic.view.is_some())).await?
            }
            Ok(partition) => Plan::Read(partition),
            Err(error) => Plan::Refuse(error.code()),
        });
    }
    let read_committed = request.isolation_level == 1;
    let isolation = if read_committed { Isolation::Committed } else { Isolation::Uncommitted };
    let wanted = plans.iter().zip(session.entries.values()).filter_map(|(plan, entry)| match plan {
        Plan::Read(partition) => Some(Wanted {
            partition: *partition,
            offset: Offset(entry.offset),
            max_bytes: entry.max_bytes,
            isolation,
        }),
        _ => None,
    });
    let max_bytes = (request.max_bytes.max(0) as usize).min(MAX_RESPONSE_BYTES);
    let (max_bytes, _room) = ration.reserve(call, request.min_bytes.max(0) as usize, max_bytes).await;
    let waits = request.max_wait_ms > 0
        && !plans.is_empty()
        && plans.iter().all(|plan| matches!(plan, Plan::Read(_)));
    let min_bytes = if waits { (request.min_bytes.max(0) as usize).min(max_bytes.max(1)) } else { 0 };
    let time_up = tokio::time::timeout(Duration::from_millis(request.max_wait_ms.max(0) as u64), client_gone);
    let mut gathered = call
        .gateway
        .fetch(&call.caller, wanted, max_bytes)
        .gather(min_bytes, time_up, rest)
        .await?
        .into_iter();

    let planned_version = image.version;
    let mut response = Response { session_id: session.id, read_committed, ..Response::default() };
    let (image, mut served, mut leaders) = (call.image(), Vec::new(), BTreeSet::new());
    for (place, (plan, ((topic, index), entry))) in plans.into_iter().zip(&mut session.entries).enumerate() {
        let mut aborted = BTreeSet::new();
        let (error, range, diverging, batches) = match plan {
            Plan::Refuse(error) => (error, Range::UNKNOWN, None, Vec::new()),
            Plan::Diverged { epoch, end_offset, range } => (0, range, Some((epoch, end_offset)), Vec::new()),
            Plan::Read(_) => match gathered.next().expect("there is a result for each partition read") {
                // The right may have been taken away while the fetch waited.
                Ok(_)
                    if image.version != planned_version
                        && let Err(error) = find_topic(call, &image, topic) =>
                {
                    (error.code(), Range::UNKNOWN, None, Vec::new())
                }
                Ok(Gathered {
                    mut pieces,
                    high_watermark,
                    stable_offset,
                    log_start_offset,
                    aborted: among,
                    scanned_through,
                }) => {
                    aborted = among;
                    let gap = scanned_through.filter(|_| call.version >= FIRST_VERSION_WITH_MARKERS);
                    pieces.extend(gap.map(|(last, epoch)| Piece::Memory(gap_marker(last, epoch, now_ms()))));
                    (
                        0,
                        Range {
                            start: log_start_offset.0,
                            stable: stable_offset.0,
                            high_watermark: high_watermark.0,
                        },
                        None,
                        pieces,
                    )
                }
                Err(error) => (fetch_code(&error, call.version), Range::UNKNOWN, None, Vec::new()),
            },
        };
        let is_news = entry.told.replace(range) != Some(range);
        if !is_news && error == 0 && diverging.is_none() && batches.is_empty() {
            continue;
        }
        served.extend((!batches.is_empty()).then_some(place));
        let leader = (error != 0)
            .then(|| leader_hint(&image, find_topic(call, &image, topic).ok(), *index, error))
            .flatten();
        leaders.extend(leader.map(|(id, _)| id));
        response.answers.push(Answer {
            topic: topic.clone(),
            index: *index,
            error,
            range,
            aborted,
            diverging,
            leader: leader.map(|(id, epoch)| (id.0, epoch)),
            batches,
        });
    }
    response.leaders = leaders.into_iter().filter_map(|id| call.endpoint(&image, id)).collect();
    let bytes = response.answers.iter().flat_map(|answer| &answer.batches).map(Piece::size).sum();
    response.throttle_time_ms = ration.settle(call, bytes).as_millis() as i32;
    session.keep(&served, kept);
    Ok(response.encode(call.version))
}

fn find_topic<'a>(call: &Call, image: &'a Image, topic: &TopicRef) -> Result<&'a Topic, ResponseError> {
    match topic {
        TopicRef::Name(name) => call.topic_named(image, name, Operation::Read),
        TopicRef::Id(id) => call.topic_with_id(image, *id, Operation::Read),
    }
}

/// Checks that this log has the record that the client read last.
async fn check_epoch(
    call: &Call,
    partition: PartitionId,
    entry: &Entry,
    is_lane: bool,
) -> Result<Plan, Fault> {
    let inspection = Inspection {
        partition: Some(partition.into()),
        find: Some(Find::EndOfEpoch(entry.last_fetched_epoch)),
    };
    let found = call.gateway.inspect(&call.caller, vec![inspection]).await?.remove(0);
    Ok(match (found.error, found.epoch_end) {
        (Some(error), _) => Plan::Refuse(fetch_code(&error.into(), call.version)),
        (None, _) if is_lane && entry.offset < found.log_start_offset => Plan::Read(partition),
        (None, Some(end)) if entry.offset >= found.log_start_offset => {
            if end.epoch < entry.last_fetched_epoch || end.end_offset < entry.offset {
                let range = Range {
                    start: found.log_start_offset,
                    stable: found.stable_offset,
                    high_watermark: found.high_watermark,
                };
                Plan::Diverged { epoch: end.epoch, end_offset: end.end_offset, range }
            } else {
                Plan::Read(partition)
            }
        }
        (None, _) => Plan::Refuse(ResponseError::OffsetOutOfRange.code()),
    })
}

fn fetch_code(error: &anabranch_api::Error, version: i16) -> i16 {
    match error.code() {
        // Clients this old do not know the code for a storage error.
        ErrorCode::StorageFailed if version < 6 => ResponseError::NotLeaderOrFollower.code(),
        _ => leader_code(error),
    }
}
