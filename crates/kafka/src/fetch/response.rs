//! Encodes a Fetch response by hand, so that the batches in it are not copied.

use std::collections::BTreeSet;

use anabranch_api::NodeId;
use anabranch_gateway::TopicRef;
use anabranch_gateway::fetch::{LogOffsets, Payload};
use anabranch_record::{LeaderEpoch, Offset, ProducerId};
use bytes::BufMut;

use crate::call::Endpoint;
use crate::encoder::Encoder;

/// What a response says of a partition that it could not read.
pub(super) const UNKNOWN_OFFSETS: LogOffsets =
    LogOffsets { log_start_offset: Offset(-1), last_stable_offset: Offset(-1), high_watermark: Offset(-1) };

/// One partition's part of a response.
#[derive(Debug)]
pub(super) struct Answer {
    pub(super) topic: TopicRef,
    pub(super) index: i32,
    pub(super) error: i16,
    pub(super) offsets: LogOffsets,
    /// The first offset and producer of each aborted transaction among the batches.
    pub(super) aborted: BTreeSet<(Offset, ProducerId)>,
    /// The last epoch that the client shares with this log, and where it ends.
    pub(super) diverging: Option<(i32, i64)>,
    /// The leader's id and epoch, if the client should go there.
    pub(super) leader: Option<(NodeId, LeaderEpoch)>,
    pub(super) preferred_read_replica: Option<NodeId>,
    pub(super) batches: Vec<Payload>,
}

impl Answer {
    /// Whether the client must hear it even if the partition's offsets are as they were.
    pub(super) fn needs_action(&self) -> bool {
        self.error != 0 || self.diverging.is_some() || self.preferred_read_replica.is_some()
    }

    fn encode(&self, to: &mut Encoder, read_committed: bool, version: i16) {
        to.out.put_i32(self.index);
        to.out.put_i16(self.error);
        to.out.put_i64(self.offsets.high_watermark.0);
        to.out.put_i64(self.offsets.last_stable_offset.0);
        if version >= 5 {
            to.out.put_i64(self.offsets.log_start_offset.0);
        }
        to.length(read_committed.then_some(self.aborted.len()));
        for (first_offset, producer) in &self.aborted {
            to.out.put_i64(producer.0);
            to.out.put_i64(first_offset.0);
            to.tags([]);
        }
        if version >= 11 {
            to.out.put_i32(self.preferred_read_replica.map_or(-1, |id| id.0));
        }
        to.records(&self.batches);
        let diverging =
            self.diverging.map(|(epoch, end)| [&epoch.to_be_bytes()[..], &end.to_be_bytes(), &[0]].concat());
        let leader =
            self.leader.map(|(id, epoch)| [&id.0.to_be_bytes()[..], &epoch.0.to_be_bytes(), &[0]].concat());
        to.tags([diverging, leader.filter(|_| version >= 16)]);
    }
}

#[derive(Debug, Default)]
pub(super) struct Response {
    pub(super) error: i16,
    pub(super) throttle_time_ms: i32,
    pub(super) session_id: i32,
    pub(super) read_committed: bool,
    pub(super) answers: Vec<Answer>,
    pub(super) leaders: Vec<Endpoint>,
}

impl Response {
    pub(super) fn encode(self, version: i16) -> Vec<Payload> {
        let mut to = Encoder::new(version >= 12);
        to.out.put_i32(self.throttle_time_ms);
        if version >= 7 {
            to.out.put_i16(self.error);
            to.out.put_i32(self.session_id);
        }
        let topics = || self.answers.chunk_by(|a, b| a.topic == b.topic);
        to.length(Some(topics().count()));
        for answers in topics() {
            match &answers[0].topic {
                TopicRef::Name(name) => to.text(Some(name)),
                TopicRef::Id(id) => to.out.put_slice(&id.0),
            }
            to.length(Some(answers.len()));
            answers.iter().for_each(|answer| answer.encode(&mut to, self.read_committed, version));
            to.tags([]);
        }
        to.tags([(version >= 16 && !self.leaders.is_empty()).then(|| endpoints(&self.leaders))]);
        to.finish()
    }
}

fn endpoints(brokers: &[Endpoint]) -> Vec<u8> {
    let mut to = Encoder::new(true);
    to.endpoints(brokers);
    to.out.into()
}
