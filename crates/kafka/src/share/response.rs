//! The outcome of a ShareFetch or a ShareAcknowledge, with the error codes that Kafka's clients act on.

use std::collections::BTreeSet;
use std::time::Duration;

use anabranch_api::{ErrorCode, NodeId};
use anabranch_cluster::PartitionId;
use anabranch_cluster::security::Operation;
use anabranch_gateway::fetch::Payload;
use anabranch_gateway::share::{AcquiredRecords, SharePartitionResponse};
use anabranch_gateway::{PartitionError, TopicRef};
use anabranch_record::LeaderEpoch;
use bytes::BufMut;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ShareAcknowledgeResponse;
use kafka_protocol::messages::share_acknowledge_response::{
    LeaderIdAndEpoch, NodeEndpoint, PartitionData, ShareAcknowledgeTopicResponse,
};

use super::request::Asked;
use crate::call::{Call, Endpoint, message, uuid};
use crate::encoder::Encoder;
use crate::errors::{Refusal, leader_code, rejection};

/// What a response says where it names no leader.
const NO_LEADER: (NodeId, LeaderEpoch) = (NodeId(-1), LeaderEpoch(-1));

/// One partition's part of a response.
#[derive(Debug)]
pub(super) struct Answer {
    id: PartitionId,
    acknowledged: Result<(), Refusal>,
    fetched: Result<(), Refusal>,
    batches: Vec<Payload>,
    acquired: Vec<AcquiredRecords>,
    /// Where the client should go instead.
    leader: Option<(NodeId, LeaderEpoch)>,
}

impl Answer {
    /// `None` if there is nothing to tell.
    pub(super) fn new(
        call: &Call,
        id: PartitionId,
        asked: Asked,
        outcome: SharePartitionResponse,
    ) -> Option<Self> {
        let acknowledged = match (asked.fault, outcome.acknowledged) {
            (Some(fault), _) => Err(Refusal::new(ResponseError::InvalidRequest, fault)),
            (None, Err(error)) if asked.acknowledges => Err(refusal(error, acknowledge_code)),
            (None, _) => Ok(()),
        };
        let mut answer = Self {
            id,
            acknowledged,
            fetched: Ok(()),
            batches: Vec::new(),
            acquired: Vec::new(),
            leader: None,
        };
        match outcome.fetched {
            Ok(records) => {
                answer.batches = records.batches.into_iter().map(Payload::Memory).collect();
                answer.acquired = records.acquired;
            }
            Err(error) if asked.fetches => answer.fetched = Err(refusal(error, fetch_code)),
            Err(_) => {}
        }
        let codes = [&answer.fetched, &answer.acknowledged].map(|outcome| Refusal::of(outcome).0);
        let topic = TopicRef::Id(id.topic);
        answer.leader =
            codes.into_iter().find_map(|code| call.leader_hint(Operation::Read, &topic, id.index, code));
        (asked.acknowledges || answer.fetched.is_err() || !answer.acquired.is_empty()).then_some(answer)
    }

    fn encode(&self, to: &mut Encoder) {
        to.out.put_i32(self.id.index);
        encode_outcome(to, &self.fetched);
        encode_outcome(to, &self.acknowledged);
        let (leader, epoch) = self.leader.unwrap_or(NO_LEADER);
        to.out.put_i32(leader.0);
        to.out.put_i32(epoch.0);
        to.tags([]);
        to.records(&self.batches);
        to.length(Some(self.acquired.len()));
        for acquired in &self.acquired {
            to.out.put_i64(*acquired.offsets.start());
            to.out.put_i64(*acquired.offsets.end());
            to.out.put_i16(acquired.delivery_count.try_into().unwrap_or(i16::MAX));
            to.tags([]);
        }
        to.tags([]);
    }

    fn to_acknowledged(&self) -> PartitionData {
        let (code, message) = Refusal::of(&self.acknowledged);
        let (leader, epoch) = self.leader.unwrap_or(NO_LEADER);
        PartitionData::default()
            .with_partition_index(self.id.index)
            .with_error_code(code)
            .with_error_message(message)
            .with_current_leader(
                LeaderIdAndEpoch::default().with_leader_id(leader.0).with_leader_epoch(epoch.0),
            )
    }
}

fn refusal(error: PartitionError, special_code: fn(ErrorCode) -> Option<ResponseError>) -> Refusal {
    match error {
        PartitionError::Rejected(cause) => rejection(cause).into(),
        PartitionError::Failed(error) => {
            let code =
                special_code(error.code()).map_or_else(|| leader_code(&error), |special| special.code());
            Refusal { code, message: message(&error) }
        }
    }
}

/// Java's consumer throws on any code but a few, and none of those few is about a coordinator.
fn fetch_code(error: ErrorCode) -> Option<ResponseError> {
    match error {
        ErrorCode::NotLeader | ErrorCode::Unavailable | ErrorCode::DiskFull => None,
        // The member's next heartbeat tells it of a missing group.
        ErrorCode::WriterFenced | ErrorCode::UnknownGroup => Some(ResponseError::OffsetNotAvailable),
        other => other.is_retriable().then_some(ResponseError::OffsetNotAvailable),
    }
}

fn acknowledge_code(error: ErrorCode) -> Option<ResponseError> {
    match error {
        ErrorCode::CoordinatorNotAvailable | ErrorCode::CoordinatorLoading => {
            Some(ResponseError::CoordinatorNotAvailable)
        }
        ErrorCode::WriterFenced => Some(ResponseError::NotLeaderOrFollower),
        ErrorCode::UnknownGroup => Some(ResponseError::GroupIdNotFound),
        _ => None,
    }
}

fn encode_outcome(to: &mut Encoder, outcome: &Result<(), Refusal>) {
    let (code, message) = Refusal::of(outcome);
    to.out.put_i16(code);
    to.text(message.as_deref());
}

#[derive(Debug)]
pub(super) struct Response {
    outcome: Result<(), Refusal>,
    throttle_time_ms: i32,
    lock_duration_ms: i32,
    /// In order of topic.
    answers: Vec<Answer>,
    leaders: Vec<Endpoint>,
}

impl Response {
    pub(super) fn new(
        call: &Call,
        answers: Vec<Answer>,
        lock_duration_ms: i64,
        throttle_time: Duration,
    ) -> Self {
        let leaders: BTreeSet<_> = answers.iter().filter_map(|answer| Some(answer.leader?.0)).collect();
        Self {
            outcome: Ok(()),
            throttle_time_ms: throttle_time.as_millis() as i32,
            lock_duration_ms: lock_duration_ms.try_into().unwrap_or(i32::MAX),
            answers,
            leaders: leaders.into_iter().filter_map(|id| call.endpoint(&call.image(), id)).collect(),
        }
    }

    pub(super) fn refused(refusal: Refusal) -> Self {
        Self {
            outcome: Err(refusal),
            throttle_time_ms: 0,
            lock_duration_ms: 0,
            answers: Vec::new(),
            leaders: Vec::new(),
        }
    }

    fn topics(&self) -> impl Iterator<Item = &[Answer]> {
        self.answers.chunk_by(|a, b| a.id.topic == b.id.topic)
    }

    /// Both versions of ShareFetch have the same response.
    pub(super) fn encode_as_fetch(self) -> Vec<Payload> {
        let mut to = Encoder::new(true);
        to.out.put_i32(self.throttle_time_ms);
        encode_outcome(&mut to, &self.outcome);
        to.out.put_i32(self.lock_duration_ms);
        to.length(Some(self.topics().count()));
        for answers in self.topics() {
            to.out.put_slice(&answers[0].id.topic.0);
            to.length(Some(answers.len()));
            answers.iter().for_each(|answer| answer.encode(&mut to));
            to.tags([]);
        }
        to.endpoints(&self.leaders);
        to.tags([]);
        to.finish()
    }

    pub(super) fn into_acknowledge(self) -> ShareAcknowledgeResponse {
        let topic = |answers: &[Answer]| {
            ShareAcknowledgeTopicResponse::default()
                .with_topic_id(uuid(answers[0].id.topic))
                .with_partitions(answers.iter().map(Answer::to_acknowledged).collect())
        };
        let endpoint = |Endpoint { id, host, port, rack, .. }| {
            NodeEndpoint::default().with_node_id(id).with_host(host).with_port(port).with_rack(rack)
        };
        let (code, message) = Refusal::of(&self.outcome);
        ShareAcknowledgeResponse::default()
            .with_throttle_time_ms(self.throttle_time_ms)
            .with_error_code(code)
            .with_error_message(message)
            .with_acquisition_lock_timeout_ms(self.lock_duration_ms)
            .with_responses(self.topics().map(topic).collect())
            .with_node_endpoints(self.leaders.into_iter().map(endpoint).collect())
    }
}
