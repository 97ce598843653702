//! Produce, whose requests overlap on a connection.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::ErrorCode;
use anabranch_cluster::security::Operation;
use anabranch_gateway::admission::{Lease, Pool, SMALL_BYTES};
use anabranch_gateway::produce::{
    Acks, AppendOutcome, ProduceParams, ProduceSession, ProducedBatch, Stored, TransactionFlow,
};
use anabranch_gateway::{Gateway, LeaderCheck, Throttle, TopicRef};
use anabranch_record::{BatchError, BatchHeader, Compression, RecordError};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse, TopicName};
use tokio::time::{Instant, timeout_at};

use crate::apis::{Api, Header, Serve, api, encode};
use crate::call::{Call, message, text, topic_ref};
use crate::errors::{Fault, Refusal, leader_code, rejection};
use crate::output::Output;
use crate::shape::Shape::{self, Blob, Rows, Since, Text, Until};
use crate::shape::{I16, I32, MAX_ITEMS, UUID};

const PRODUCE: &[Shape] = &[Text, I16, I32, Rows(&[Until(12, &Text), Since(13, &UUID), Rows(&[I32, Blob])])];

pub(crate) const APIS: &[Api] = &[api!(Produce, ProduceRequest, 3..=13, PRODUCE, serve: Serve::Produce)];

/// A connection is not read from while this much of its writing is unanswered.
const WINDOW_BYTES: usize = 8 << 20;
const WINDOW_REQUESTS: usize = 1024;
/// The most records that one response blames. Each takes some 60 bytes, and may have taken 1 in the request.
const MAX_RECORD_ERRORS: usize = 100_000;
/// Kafka answers a write to one replica at once, whatever its timeout, and ours needs a sync.
const MIN_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_VERSION_WITH_ZSTD: i16 = 7;
const FIRST_VERSION_WITH_LEADER_HINTS: i16 = 10;
const FIRST_VERSION_WITH_ABORTABLE: i16 = 11;
/// From here on a write adds its own partition to the transaction (KIP-890).
const FIRST_VERSION_THAT_ADDS: i16 = 12;
const FIRST_VERSION_WITH_TOPIC_IDS: i16 = 13;

/// The Produce requests of one connection that have no response yet, oldest first.
#[derive(Debug)]
pub(crate) struct Writes {
    session: ProduceSession,
    pending: VecDeque<Pending>,
    next_id: u64,
}

#[derive(Debug)]
struct Pending {
    header: Header,
    version: i16,
    wants_response: bool,
    deadline: Instant,
    throttle_time: Duration,
    /// Without the partitions' outcomes.
    topics: Vec<TopicProduceResponse>,
    /// One for each partition of `topics`, whose appends have consecutive ids from `first_id`.
    outcomes: Vec<Option<Result<Stored, Refusal>>>,
    /// The records that are to blame, by the place of their batch in `outcomes`.
    record_errors: BTreeMap<usize, Vec<RecordError>>,
    /// How many more of those the response may name.
    room_for_record_errors: usize,
    first_id: u64,
    waiting: usize,
}

impl Writes {
    pub(crate) fn new(gateway: Arc<Gateway>) -> Self {
        Self {
            session: ProduceSession::new(gateway, LeaderCheck::Metadata),
            pending: VecDeque::new(),
            next_id: 0,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub(crate) fn has_room(&self, pool: &Pool) -> bool {
        let items = self.pending.front().map_or(0, |oldest| self.next_id - oldest.first_id);
        self.session.unanswered_bytes() < if pool.is_full() { SMALL_BYTES } else { WINDOW_BYTES }
            && self.pending.len() < WINDOW_REQUESTS
            && items < MAX_ITEMS as u64
    }

    /// Returns the client's pause for its quota.
    pub(crate) async fn submit(
        &mut self,
        call: &Call,
        header: Header,
        request: ProduceRequest,
        lease: Lease,
    ) -> Result<Throttle, Fault> {
        let first_id = self.next_id;
        let mut topics = Vec::new();
        let mut outcomes = Vec::new();
        let mut batches_by_topic = Vec::new();
        for data in request.topic_data {
            // A copy, since a slice would keep the whole request in memory.
            let mut response = TopicProduceResponse::default().with_name(TopicName(text(&data.name)));
            response.topic_id = data.topic_id;
            let mut batches = Vec::new();
            for partition in data.partition_data {
                let index = partition.index;
                response.partition_responses.push(PartitionProduceResponse::default().with_index(index));
                let records = partition.records.unwrap_or_default();
                let refusal =
                    check_format(&records, call.version).and_then(|()| check_acks(request.acks)).err();
                let id = first_id + outcomes.len() as u64;
                batches.push(ProducedBatch {
                    id,
                    index,
                    round: None,
                    records,
                    is_invalid: refusal.is_some(),
                });
                outcomes.push(refusal.map(Err));
            }
            batches_by_topic.push((topic_of(&response, call.version), batches));
            topics.push(response);
        }
        self.next_id += outcomes.len() as u64;

        let params = ProduceParams {
            acks: if request.acks == -1 { Acks::All } else { Acks::Leader },
            transactional_id: request.transactional_id.as_ref().map_or("", |id| id.as_str()),
            flow: if call.version >= FIRST_VERSION_THAT_ADDS {
                TransactionFlow::AddPartition
            } else {
                TransactionFlow::VerifyOnly
            },
            lease: Some(lease),
        };
        let submitted = self.session.submit(&call.caller, params, batches_by_topic)?;
        for (id, cause) in submitted.rejected {
            outcomes[(id - first_id) as usize] = Some(Err(rejection(cause).into()));
        }
        let timeout = Duration::from_millis(request.timeout_ms.max(0) as u64).max(MIN_TIMEOUT);
        self.pending.push_back(Pending {
            header,
            version: call.version,
            wants_response: request.acks != 0,
            deadline: Instant::now() + timeout,
            throttle_time: submitted.throttle.time(),
            topics,
            waiting: outcomes.iter().filter(|outcome| outcome.is_none()).count(),
            outcomes,
            record_errors: BTreeMap::new(),
            room_for_record_errors: MAX_RECORD_ERRORS,
            first_id,
        });
        self.session.queued().await?;
        Ok(submitted.throttle)
    }

    /// Resolves when there may be something to [`answer`](Self::answer), or more room. It is cancel-safe.
    pub(crate) async fn progress(&mut self) {
        let outcomes = poll_fn(|cx| self.session.poll_outcomes(cx));
        let outcomes = match self.pending.front_mut() {
            None => outcomes.await,
            Some(oldest) if oldest.waiting == 0 => return,
            Some(oldest) => match timeout_at(oldest.deadline, outcomes).await {
                Ok(outcomes) => outcomes,
                Err(_) => return oldest.waiting = 0,
            },
        };
        for AppendOutcome { id, result, record_errors, .. } in outcomes {
            // A request that timed out is gone, or waits for nothing.
            let place = self.pending.partition_point(|pending| pending.first_id <= id).checked_sub(1);
            if let Some(pending) =
                place.map(|place| &mut self.pending[place]).filter(|pending| pending.waiting > 0)
            {
                pending.complete(id, result, record_errors);
            }
        }
    }

    /// Queues the responses whose turn has come.
    pub(crate) fn answer(&mut self, call: &Call, output: &mut Output) -> Result<(), Fault> {
        while let Some(pending) = self.pending.pop_front_if(|pending| pending.waiting == 0) {
            let header = pending.header;
            let version = pending.version;
            let wants_response = pending.wants_response;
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
    fn complete(&mut self, id: u64, result: anabranch_api::Result<Stored>, record_errors: Vec<RecordError>) {
        let place = (id - self.first_id) as usize;
        let refusal = |error| Refusal { code: produce_code(&error, self.version), message: message(&error) };
        self.outcomes[place] = Some(result.map_err(refusal));
        self.waiting -= 1;
        if (1..=self.room_for_record_errors).contains(&record_errors.len()) {
            self.room_for_record_errors -= record_errors.len();
            self.record_errors.insert(place, record_errors);
        }
    }

    fn into_response(mut self, call: &Call) -> ProduceResponse {
        let timed_out = || Err(Refusal::new(ResponseError::RequestTimedOut, "the write may yet succeed"));
        let mut outcomes = self.outcomes.into_iter().enumerate();
        let mut leaders = BTreeSet::new();
        for topic in &mut self.topics {
            let mut partitions = std::mem::take(&mut topic.partition_responses);
            let mut name = None;
            for (partition, (place, outcome)) in partitions.iter_mut().zip(&mut outcomes) {
                let outcome = outcome.unwrap_or_else(timed_out);
                (partition.error_code, partition.error_message) = Refusal::of(&outcome);
                if let Ok(stored) = outcome {
                    partition.base_offset = stored.base_offset.0;
                    partition.log_append_time_ms = stored.log_append_time_ms.unwrap_or(-1);
                    partition.log_start_offset = stored.log_start_offset.0;
                    continue;
                }
                partition.base_offset = -1;
                partition.record_errors =
                    self.record_errors.remove(&place).iter().flatten().map(blame).collect();
                if self.version >= FIRST_VERSION_WITH_LEADER_HINTS
                    && let name = name.get_or_insert_with(|| topic_of(topic, self.version))
                    && let Some((leader, epoch)) =
                        call.leader_hint(Operation::Write, name, partition.index, partition.error_code)
                {
                    let hint = LeaderIdAndEpoch::default().with_leader_id(leader.0.into());
                    partition.current_leader = hint.with_leader_epoch(epoch.0);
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
            .with_throttle_time_ms(self.throttle_time.as_millis() as i32)
            .with_responses(self.topics)
            .with_node_endpoints(endpoints.collect())
    }
}

fn blame(error: &RecordError) -> BatchIndexAndErrorMessage {
    let blamed = BatchIndexAndErrorMessage::default().with_batch_index(error.index);
    blamed.with_batch_index_error_message(Some(error.fault.to_string().into()))
}

fn topic_of(topic: &TopicProduceResponse, version: i16) -> TopicRef {
    topic_ref(version >= FIRST_VERSION_WITH_TOPIC_IDS, &topic.name, topic.topic_id)
}

/// The refusals that are the protocol's own. The gateway and the partition make the rest.
fn check_format(batch: &[u8], version: i16) -> Result<(), Refusal> {
    match BatchHeader::parse(batch).and_then(|header| header.compression()) {
        _ if batch.is_empty() => Err(Refusal::new(ResponseError::InvalidRecord, "there is no batch")),
        Err(error @ BatchError::UnsupportedMagic(_)) => {
            Err(Refusal::new(ResponseError::InvalidRecord, &error.to_string()))
        }
        Ok(Compression::Zstd) if version < FIRST_VERSION_WITH_ZSTD => {
            Err(Refusal::new(ResponseError::UnsupportedCompressionType, "zstd needs Produce v7"))
        }
        _ => Ok(()),
    }
}

fn check_acks(acks: i16) -> Result<(), Refusal> {
    match acks {
        -1..=1 => Ok(()),
        _ => Err(Refusal::new(ResponseError::InvalidRequiredAcks, "acks must be 0, 1 or -1")),
    }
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
