//! Produce, whose requests overlap on a connection.

use std::collections::{BTreeSet, VecDeque};
use std::future::poll_fn;
use std::time::Duration;

use anabranch_api::{ErrorCode, TopicId};
use anabranch_broker::{Acks, Append, AppendOutcome, Appender, Stored};
use anabranch_cluster::image::Topic;
use anabranch_cluster::security::{Direction, Operation};
use anabranch_cluster::{Image, PartitionId};
use anabranch_gateway::admission::{Lease, Pool, SMALL_BYTES};
use anabranch_gateway::{Enlister, Flow};
use anabranch_record::{BatchError, BatchHeader, Compression};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::{
    LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse, TopicName};
use tokio::time::{Instant, timeout_at};

use crate::apis::{Api, Header, Serve, api, encode};
use crate::call::{Call, leader_hint, message, text};
use crate::errors::{Fault, Refusal, leader_code};
use crate::output::Output;
use crate::shape::Shape::{self, Blob, Rows, Since, Text, Until};
use crate::shape::{I16, I32, MAX_ITEMS, UUID};

const PRODUCE: &[Shape] = &[Text, I16, I32, Rows(&[Until(12, &Text), Since(13, &UUID), Rows(&[I32, Blob])])];

pub(crate) const APIS: &[Api] = &[api!(Produce, ProduceRequest, 3..=13, PRODUCE, serve: Serve::Produce)];

/// A connection is not read from while this much of its writing is unanswered.
const WINDOW_BYTES: usize = 8 << 20;
const WINDOW_REQUESTS: usize = 1024;
/// Kafka answers a write to one replica at once, whatever its timeout, and ours needs a sync.
const MIN_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_VERSION_WITH_ZSTD: i16 = 7;
const FIRST_VERSION_WITH_ABORTABLE: i16 = 11;
/// From here on a write adds its own partition to the transaction (KIP-890).
const FIRST_VERSION_THAT_ADDS: i16 = 12;

/// The Produce requests of one connection that have no response yet, oldest first.
#[derive(Debug)]
pub(crate) struct Writes {
    appender: Appender,
    enlister: Enlister,
    pending: VecDeque<Pending>,
    next_id: u64,
}

#[derive(Debug)]
struct Pending {
    header: Header,
    version: i16,
    wants_response: bool,
    deadline: Instant,
    pause: Duration,
    /// Without the partitions' outcomes.
    topics: Vec<TopicProduceResponse>,
    /// One for each partition of `topics`, whose appends have consecutive ids from `first_id`.
    outcomes: Vec<Option<Result<Stored, Refusal>>>,
    first_id: u64,
    waiting: usize,
}

impl Writes {
    pub(crate) fn new(appender: Appender) -> Self {
        Self { appender, enlister: Enlister::default(), pending: VecDeque::new(), next_id: 0 }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub(crate) fn has_room(&self, pool: &Pool) -> bool {
        let items = self.pending.front().map_or(0, |oldest| self.next_id - oldest.first_id);
        self.appender.unanswered().1 < if pool.is_full() { SMALL_BYTES } else { WINDOW_BYTES }
            && self.pending.len() < WINDOW_REQUESTS
            && items < MAX_ITEMS as u64
    }

    /// Returns how long the client must pause for its quota.
    pub(crate) async fn submit(
        &mut self,
        call: &Call,
        header: Header,
        request: ProduceRequest,
        lease: Lease,
    ) -> Result<Duration, Fault> {
        let acks = match request.acks {
            0 | 1 => Ok(Acks::Leader),
            -1 => Ok(Acks::All),
            _ => Err(Refusal::new(ResponseError::InvalidRequiredAcks, "acks must be 0, 1 or -1")),
        };
        let (image, first_id) = (call.image(), self.next_id);
        let (mut topics, mut outcomes, mut appends) = (Vec::new(), Vec::new(), Vec::new());
        for data in request.topic_data {
            // A copy, since a slice would keep the whole request in memory.
            let mut response = TopicProduceResponse::default().with_name(TopicName(text(&data.name)));
            response.topic_id = data.topic_id;
            let topic = find_topic(call, &image, &response, call.version);
            for partition in data.partition_data {
                let batch = partition.records.unwrap_or_default();
                let checked = acks
                    .clone()
                    .and_then(|acks| Ok((acks, check(call, &image, topic, partition.index, &batch)?)));
                response
                    .partition_responses
                    .push(PartitionProduceResponse::default().with_index(partition.index));
                let id = first_id + outcomes.len() as u64;
                outcomes.push(match checked {
                    Ok((acks, partition)) => {
                        appends.push(Append {
                            id,
                            partition,
                            round: None,
                            acks,
                            batch,
                            writer_epoch: None,
                            permit: Ok(None),
                        });
                        None
                    }
                    Err(refusal) => {
                        note_refused(call, &response, topic, partition.index, &batch, &refusal);
                        Some(Err(refusal))
                    }
                });
            }
            topics.push(response);
        }
        self.next_id += outcomes.len() as u64;
        let bytes = appends.iter().map(|append| append.batch.len()).sum();
        let pause = call.gateway.throttle(&call.caller, Direction::Produce, bytes);
        self.pending.push_back(Pending {
            pause,
            header,
            version: call.version,
            wants_response: request.acks != 0,
            deadline: Instant::now()
                + Duration::from_millis(request.timeout_ms.max(0) as u64).max(MIN_TIMEOUT),
            topics,
            outcomes,
            first_id,
            waiting: appends.len(),
        });
        let flow = if call.version >= FIRST_VERSION_THAT_ADDS { Flow::Adds } else { Flow::Checks };
        let id = request.transactional_id.as_ref().map_or("", |id| id.as_str());
        self.enlister.permit(&call.gateway, &call.caller, id, flow, &mut appends).await;
        self.appender.lease = Some(std::sync::Arc::new(lease));
        Ok(self.appender.submit(appends).map(|()| pause)?)
    }

    /// Resolves when there may be something to [`answer`](Self::answer), or more room. It is cancel-safe.
    pub(crate) async fn progress(&mut self) {
        let outcomes = poll_fn(|cx| self.appender.poll_outcomes(cx));
        let outcomes = match self.pending.front_mut() {
            None => outcomes.await,
            Some(oldest) if oldest.waiting == 0 => return,
            Some(oldest) => match timeout_at(oldest.deadline, outcomes).await {
                Ok(outcomes) => outcomes,
                Err(_) => return oldest.waiting = 0,
            },
        };
        for AppendOutcome { id, result, .. } in outcomes {
            // A request that timed out is gone, or waits for nothing.
            let place = self.pending.partition_point(|pending| pending.first_id <= id).checked_sub(1);
            if let Some(pending) =
                place.map(|place| &mut self.pending[place]).filter(|pending| pending.waiting > 0)
            {
                let refusal =
                    |error| Refusal { code: produce_code(&error, pending.version), message: message(&error) };
                pending.outcomes[(id - pending.first_id) as usize] = Some(result.map_err(refusal));
                pending.waiting -= 1;
            }
        }
    }

    /// Queues the responses whose turn has come.
    pub(crate) fn answer(&mut self, call: &Call, output: &mut Output) -> Result<(), Fault> {
        while let Some(pending) = self.pending.pop_front_if(|pending| pending.waiting == 0) {
            let (header, version, wants_response) = (pending.header, pending.version, pending.wants_response);
            let response = pending.into_response(call);
            if wants_response {
                output.push_bytes(header, encode(&response, version)?)?;
            } else if let Some(failed) = response
                .responses
                .iter()
                .flat_map(|topic| &topic.partition_responses)
                .find(|one| one.error_code != 0)
            {
                let name = || ResponseError::try_from_code(failed.error_code).map(|error| error.to_string());
                let cause = failed.error_message.as_deref().map(str::to_owned).or_else(name);
                return Err(Fault::Unacknowledged(cause.unwrap_or_default()));
            }
        }
        Ok(())
    }
}

impl Pending {
    fn into_response(mut self, call: &Call) -> ProduceResponse {
        let timed_out = || Err(Refusal::new(ResponseError::RequestTimedOut, "the write may yet succeed"));
        let (mut outcomes, mut leaders) = (self.outcomes.into_iter(), BTreeSet::new());
        for topic in &mut self.topics {
            let mut partitions = std::mem::take(&mut topic.partition_responses);
            for (partition, outcome) in partitions.iter_mut().zip(&mut outcomes) {
                let outcome = outcome.unwrap_or_else(timed_out);
                (partition.error_code, partition.error_message) = Refusal::of(&outcome);
                if let Ok(stored) = outcome {
                    partition.base_offset = stored.base_offset.0;
                    partition.log_append_time_ms = stored.log_append_time_ms.unwrap_or(-1);
                    partition.log_start_offset = stored.log_start_offset.0;
                    continue;
                }
                partition.base_offset = -1;
                let image = call.image();
                let known = find_topic(call, &image, topic, self.version).ok().filter(|_| self.version >= 10);
                if let Some((leader, epoch)) =
                    leader_hint(&image, known, partition.index, partition.error_code)
                {
                    let hint = LeaderIdAndEpoch::default().with_leader_id(leader.0.into());
                    partition.current_leader = hint.with_leader_epoch(epoch);
                    leaders.insert(leader);
                }
            }
            topic.partition_responses = partitions;
        }
        let endpoints = leaders.into_iter().filter_map(|id| call.endpoint(&call.image(), id)).map(|broker| {
            let endpoint = NodeEndpoint::default().with_node_id(broker.id).with_host(broker.host);
            endpoint.with_port(broker.port).with_rack(broker.rack)
        });
        ProduceResponse::default()
            .with_throttle_time_ms(self.pause.as_millis() as i32)
            .with_responses(self.topics)
            .with_node_endpoints(endpoints.collect())
    }
}

fn find_topic<'a>(
    call: &Call,
    image: &'a Image,
    topic: &TopicProduceResponse,
    version: i16,
) -> Result<&'a Topic, ResponseError> {
    if version >= 13 {
        call.topic_with_id(image, topic.topic_id, Operation::Write)
    } else {
        call.topic_named(image, &topic.name, Operation::Write)
    }
}

/// The refusals that are the protocol's own. The broker makes the rest.
fn check(
    call: &Call,
    image: &Image,
    topic: Result<&Topic, ResponseError>,
    index: i32,
    batch: &[u8],
) -> Result<PartitionId, Refusal> {
    let partition = call.led_here(image, topic, index, -1)?;
    match BatchHeader::parse(batch).and_then(|header| header.compression()) {
        _ if batch.is_empty() => Err(Refusal::new(ResponseError::InvalidRecord, "there is no batch")),
        Err(error @ BatchError::UnsupportedMagic(_)) => {
            Err(Refusal::new(ResponseError::InvalidRecord, &error.to_string()))
        }
        Ok(Compression::Zstd) if call.version < FIRST_VERSION_WITH_ZSTD => {
            Err(Refusal::new(ResponseError::UnsupportedCompressionType, "zstd needs Produce v7"))
        }
        _ => Ok(partition),
    }
}

/// Tells the broker of a refusal that it did not make, so that it keeps the producer's batches in order.
fn note_refused(
    call: &Call,
    named: &TopicProduceResponse,
    topic: Result<&Topic, ResponseError>,
    index: i32,
    batch: &[u8],
    refusal: &Refusal,
) {
    let is_retriable = ResponseError::try_from_code(refusal.code).is_some_and(|error| error.is_retriable());
    let topic = match topic {
        Ok(topic) => topic.id,
        // No right has been checked yet, and a user who has none must not be able to fill the broker's table.
        Err(ResponseError::UnknownTopicId) if call.image().allows_some_write(&call.caller) => {
            TopicId(named.topic_id.into_bytes())
        }
        Err(ResponseError::UnknownTopicOrPartition) if is_retriable => {
            return call.gateway.note_refused_for_unknown_topic(&named.name, index, batch);
        }
        Err(_) => return,
    };
    call.gateway.note_refused(PartitionId { topic, index }, batch, is_retriable);
}

fn produce_code(error: &anabranch_api::Error, version: i16) -> i16 {
    match error.code() {
        ErrorCode::NotAllowed => ResponseError::InvalidTopicException.code(),
        ErrorCode::NotInTransaction if version >= FIRST_VERSION_WITH_ABORTABLE => {
            ResponseError::TransactionAbortable.code()
        }
        ErrorCode::TransactionEnding if version >= FIRST_VERSION_THAT_ADDS => {
            ResponseError::ConcurrentTransactions.code()
        }
        // As in Kafka: a producer retries this, and would give up at a coordinator's own codes.
        ErrorCode::TransactionEnding | ErrorCode::CoordinatorNotAvailable | ErrorCode::CoordinatorLoading => {
            ResponseError::NotEnoughReplicas.code()
        }
        ErrorCode::EarlierBatchFailed => ResponseError::NotEnoughReplicas.code(),
        // Clients this old do not know the code for a storage error.
        ErrorCode::DiskFull | ErrorCode::StorageFailed if version < 4 => {
            ResponseError::NotLeaderOrFollower.code()
        }
        _ => leader_code(error),
    }
}
