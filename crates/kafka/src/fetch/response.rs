//! Encodes a Fetch response by hand, so that the batches in it are not copied.

use std::collections::BTreeSet;

use anabranch_api::NodeId;
use anabranch_gateway::TopicRef;
use anabranch_gateway::fetch::{LogOffsets, Payload};
use anabranch_record::{LeaderEpoch, Offset, ProducerId};
use bytes::{BufMut, BytesMut};

use crate::call::Endpoint;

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

struct Encoder {
    flexible: bool,
    payloads: Vec<Payload>,
    out: BytesMut,
}

impl Response {
    pub(super) fn encode(self, version: i16) -> Vec<Payload> {
        let mut to = Encoder { flexible: version >= 12, payloads: Vec::new(), out: BytesMut::new() };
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
            answers.iter().for_each(|answer| to.partition(answer, self.read_committed, version));
            to.tags([]);
        }
        to.tags([(version >= 16 && !self.leaders.is_empty()).then(|| endpoints(&self.leaders))]);
        to.payloads.push(Payload::Memory(to.out.freeze()));
        to.payloads
    }
}

impl Encoder {
    fn flexible() -> Self {
        Self { flexible: true, payloads: Vec::new(), out: BytesMut::new() }
    }

    fn partition(&mut self, answer: &Answer, read_committed: bool, version: i16) {
        self.out.put_i32(answer.index);
        self.out.put_i16(answer.error);
        self.out.put_i64(answer.offsets.high_watermark.0);
        self.out.put_i64(answer.offsets.last_stable_offset.0);
        if version >= 5 {
            self.out.put_i64(answer.offsets.log_start_offset.0);
        }
        self.length(read_committed.then_some(answer.aborted.len()));
        for (first_offset, producer) in &answer.aborted {
            self.out.put_i64(producer.0);
            self.out.put_i64(first_offset.0);
            self.tags([]);
        }
        if version >= 11 {
            self.out.put_i32(answer.preferred_read_replica.map_or(-1, |id| id.0));
        }
        self.length(Some(answer.batches.iter().map(Payload::size).sum()));
        if !answer.batches.is_empty() {
            self.payloads.push(Payload::Memory(self.out.split().freeze()));
            self.payloads.extend(answer.batches.iter().cloned());
        }
        let diverging = answer
            .diverging
            .map(|(epoch, end)| [&epoch.to_be_bytes()[..], &end.to_be_bytes(), &[0]].concat());
        let leader =
            answer.leader.map(|(id, epoch)| [&id.0.to_be_bytes()[..], &epoch.0.to_be_bytes(), &[0]].concat());
        self.tags([diverging, leader.filter(|_| version >= 16)]);
    }

    fn varint(&mut self, mut value: usize) {
        while value >= 0x80 {
            self.out.put_u8(value as u8 | 0x80);
            value >>= 7;
        }
        self.out.put_u8(value as u8);
    }

    /// Of a list or of bytes.
    fn length(&mut self, length: Option<usize>) {
        if self.flexible {
            self.varint(length.map_or(0, |length| length + 1));
        } else {
            self.out.put_i32(length.map_or(-1, |length| length as i32));
        }
    }

    fn text(&mut self, text: Option<&str>) {
        if self.flexible {
            self.length(text.map(str::len));
        } else {
            self.out.put_i16(text.map_or(-1, |text| text.len() as i16));
        }
        self.out.put_slice(text.unwrap_or_default().as_bytes());
    }

    /// Ends a structure. A field's tag is its place in `fields`.
    fn tags<const N: usize>(&mut self, fields: [Option<Vec<u8>>; N]) {
        if !self.flexible {
            return;
        }
        self.varint(fields.iter().flatten().count());
        for (tag, value) in fields.iter().enumerate().filter_map(|(tag, value)| Some((tag, value.as_ref()?)))
        {
            self.varint(tag);
            self.varint(value.len());
            self.out.put_slice(value);
        }
    }
}

fn endpoints(brokers: &[Endpoint]) -> Vec<u8> {
    let mut to = Encoder::flexible();
    to.length(Some(brokers.len()));
    for broker in brokers {
        to.out.put_i32(broker.id.0);
        to.text(Some(&broker.host));
        to.out.put_i32(broker.port);
        to.text(broker.rack.as_deref());
        to.tags([]);
    }
    to.out.into()
}
