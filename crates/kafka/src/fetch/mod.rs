//! Fetch.

mod incremental;
mod offsets_topic;
mod response;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode};
use anabranch_cluster::image::Topic;
use anabranch_cluster::security::Operation;
use anabranch_cluster::{Image, names};
use anabranch_gateway::fetch::{
    FetchOptions, FetchParams, FetchPartition, Isolation, Locality, LongPolls, MemoryPolicy, PartitionResult,
    Payload, Throttling,
};
use anabranch_gateway::{
    FetchedLanes, Gateway, LeaderCheck, PartitionError, PartitionRef, Throttle, TopicRef,
};
use anabranch_record::{LeaderEpoch, Offset};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;

use self::incremental::{Entry, IncrementalSession};
use self::response::{Answer, Response, UNKNOWN_OFFSETS};
use crate::apis::{Api, Serve, api};
use crate::call::{Call, known_epoch};
use crate::errors::{Fault, partition_code};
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

pub(crate) const OPTIONS: FetchOptions = FetchOptions {
    leader_check: LeaderCheck::Metadata,
    memory: MemoryPolicy::TakeSpare,
    throttling: Throttling::AfterResponse,
};
/// Older clients would hand a lane's gap marker to the application as a record.
const FIRST_VERSION_WITH_GAP_MARKERS: i16 = 5;
const FIRST_VERSION_WITH_STORAGE_ERROR: i16 = 6;

/// The Fetch requests of one connection.
#[derive(Debug)]
pub(crate) struct Fetches {
    long_polls: LongPolls,
    incremental: Option<IncrementalSession>,
    lanes: FetchedLanes,
}

impl Fetches {
    pub(crate) fn new(gateway: Arc<Gateway>) -> Self {
        Self {
            long_polls: LongPolls::new(gateway, OPTIONS),
            incremental: None,
            lanes: FetchedLanes::default(),
        }
    }

    /// Returns the response's body, and the client's pause for its quota.
    pub(crate) async fn serve(
        &mut self,
        call: &Call,
        request: FetchRequest,
        client_gone: impl Future,
    ) -> Result<(Vec<Payload>, Throttle), Fault> {
        let mut session = match IncrementalSession::resume(&mut self.incremental, &request, call.version) {
            Ok(session) => session,
            Err(error) => {
                let response = Response { error: error.code(), ..Response::default() };
                return Ok((response.encode(call.version), Throttle::default()));
            }
        };
        let read_committed = request.isolation_level == 1;
        let image = call.image();
        let params = FetchParams {
            isolation: if read_committed { Isolation::Committed } else { Isolation::Uncommitted },
            min_bytes: request.min_bytes.max(0) as usize,
            max_bytes: request.max_bytes.max(0) as usize,
            max_wait: Duration::from_millis(request.max_wait_ms.max(0) as u64),
            takes_gap_markers: call.version >= FIRST_VERSION_WITH_GAP_MARKERS,
            locality: Locality::of(&image, call.gateway.broker_id(), &request.rack_id),
        };
        let offsets_topic = image.topic(names::OFFSETS_TOPIC).map(|topic| &**topic);
        let partitions: Vec<_> = session
            .entries
            .iter()
            .map(|((topic, index), entry)| to_partition(topic, *index, entry, offsets_topic))
            .collect();
        self.lanes.note(&call.gateway, &call.caller, &partitions);
        let mut fetched = self.long_polls.fetch(&call.caller, params, &partitions, client_gone).await?;
        for (result, asked) in
            fetched.partitions.iter_mut().zip(&partitions).filter(|(_, asked)| !asked.zero_copy)
        {
            show_as_kafkas(result, call.image(), asked.max_bytes).await?;
        }

        let mut response = Response {
            throttle_time_ms: fetched.throttle.time().as_millis() as i32,
            session_id: session.id,
            read_committed,
            ..Response::default()
        };
        let mut served = Vec::new();
        let mut leaders = BTreeSet::new();
        let results = fetched.partitions.into_iter().zip(&mut session.entries);
        for (place, (result, ((topic, index), entry))) in results.enumerate() {
            let answer = to_answer(call, topic, *index, result);
            let has_moved = entry.told.replace(answer.offsets) != Some(answer.offsets);
            if !answer.batches.is_empty() {
                served.push(place);
            } else if !has_moved && !answer.needs_action() {
                continue;
            }
            leaders.extend(answer.leader.map(|(id, _)| id));
            response.answers.push(answer);
        }
        response.leaders = leaders.into_iter().filter_map(|id| call.endpoint(&call.image(), id)).collect();
        session.keep(&served, &mut self.incremental);
        Ok((response.encode(call.version), fetched.throttle))
    }
}

/// Translates what was read of `__consumer_offsets`.
async fn show_as_kafkas(
    result: &mut PartitionResult,
    image: Arc<Image>,
    max_bytes: usize,
) -> Result<(), Fault> {
    let PartitionResult::Read(data) = result else { return Ok(()) };
    let stored = std::mem::take(&mut data.batches);
    if stored.is_empty() {
        return Ok(());
    }
    let translated = tokio::task::spawn_blocking(move || offsets_topic::translate(stored, &image, max_bytes));
    match translated.await.map_err(|error| Fault::Internal(error.to_string()))? {
        Ok(batches) => data.batches = batches,
        Err(error) => {
            let error = Error::new(ErrorCode::CorruptBatch, error.to_string());
            *result = PartitionResult::Failed(PartitionError::Failed(error));
        }
    }
    Ok(())
}

fn to_partition(
    topic: &TopicRef,
    index: i32,
    entry: &Entry,
    offsets_topic: Option<&Topic>,
) -> FetchPartition {
    let is_translated = match topic {
        TopicRef::Name(name) => **name == *names::OFFSETS_TOPIC,
        TopicRef::Id(id) => offsets_topic.is_some_and(|topic| topic.id == *id),
    };
    FetchPartition {
        partition: PartitionRef {
            topic: topic.clone(),
            index,
            current_leader_epoch: known_epoch(entry.leader_epoch),
        },
        offset: Offset(entry.offset),
        max_bytes: entry.max_bytes,
        zero_copy: !is_translated,
        last_fetched_epoch: (entry.last_fetched_epoch >= 0).then_some(LeaderEpoch(entry.last_fetched_epoch)),
    }
}

fn to_answer(call: &Call, topic: &TopicRef, index: i32, result: PartitionResult) -> Answer {
    let empty = Answer {
        topic: topic.clone(),
        index,
        error: 0,
        offsets: UNKNOWN_OFFSETS,
        aborted: BTreeSet::new(),
        diverging: None,
        leader: None,
        preferred_read_replica: None,
        batches: Vec::new(),
    };
    match result {
        PartitionResult::Read(data) => {
            Answer { offsets: data.offsets, aborted: data.aborted, batches: data.batches, ..empty }
        }
        PartitionResult::Diverged { epoch, end_offset, offsets } => {
            Answer { offsets, diverging: Some((epoch.0, end_offset.0)), ..empty }
        }
        PartitionResult::Redirected { replica, offsets } => Answer {
            offsets: offsets.unwrap_or(UNKNOWN_OFFSETS),
            preferred_read_replica: Some(replica),
            ..empty
        },
        PartitionResult::Failed(error) => {
            let error = fetch_code(&error, call.version);
            Answer { error, leader: call.leader_hint(Operation::Read, topic, index, error), ..empty }
        }
    }
}

fn fetch_code(error: &PartitionError, version: i16) -> i16 {
    match error {
        PartitionError::Failed(error)
            if error.code() == ErrorCode::StorageFailed && version < FIRST_VERSION_WITH_STORAGE_ERROR =>
        {
            ResponseError::NotLeaderOrFollower.code()
        }
        _ => partition_code(error),
    }
}
