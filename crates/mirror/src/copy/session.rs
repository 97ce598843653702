//! An incremental fetch session with one of the source's brokers (KIP-227), so that idle partitions cost nothing on
//! the wire.

use anabranch_record::Offset;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};

use crate::source::catalog::{READ_COMMITTED, SourcePartition};
use crate::source::topic_name;

const MAX_PARTITION_BYTES: i32 = 4 << 20;

#[derive(Debug, Default)]
pub(super) struct Session {
    id: i32,
    /// 0 until the source has granted a session. A request with that epoch is a full one, and closes the old session.
    epoch: i32,
    /// The offset that the source has for each partition.
    sent: Vec<Option<Offset>>,
    /// Where a full request begins, so that every partition gets its turn at being first.
    turn: usize,
}

impl Session {
    pub(super) fn reset(&mut self) {
        self.epoch = 0;
    }

    /// `wanted` has the same partitions in the same order each time, until a [`reset`](Self::reset). Those without
    /// an offset are left out.
    pub(super) fn request(&mut self, wanted: &[(&SourcePartition, Option<Offset>)]) -> FetchRequest {
        let mut first = 0;
        if self.epoch == 0 {
            self.sent = vec![None; wanted.len()];
            self.turn += 1;
            first = self.turn % wanted.len().max(1);
        }
        let mut request = empty_fetch().with_session_id(self.id).with_session_epoch(self.epoch);
        for place in (first..wanted.len()).chain(0..first) {
            let (partition, offset) = wanted[place];
            if std::mem::replace(&mut self.sent[place], offset) == offset {
                continue;
            }
            match offset {
                Some(offset) => add_partition(&mut request, partition, offset),
                None => request.forgotten_topics_data.push(
                    ForgottenTopic::default()
                        .with_topic(topic_name(&partition.topic))
                        .with_topic_id(partition.topic_id)
                        .with_partitions(vec![partition.index]),
                ),
            }
        }
        request
    }

    /// Takes the session id of a response that has no error.
    pub(super) fn answered(&mut self, id: i32) {
        self.id = id;
        self.epoch = if id == 0 { 0 } else { self.epoch % i32::MAX + 1 };
    }
}

/// One that reads up to the last stable offset.
pub(crate) fn empty_fetch() -> FetchRequest {
    FetchRequest::default().with_isolation_level(READ_COMMITTED).with_min_bytes(1)
}

pub(crate) fn add_partition(request: &mut FetchRequest, partition: &SourcePartition, offset: Offset) {
    if request.topics.last().is_none_or(|last| *last.topic.0 != *partition.topic) {
        let topic = FetchTopic::default().with_topic(topic_name(&partition.topic));
        request.topics.push(topic.with_topic_id(partition.topic_id));
    }
    let asked = FetchPartition::default()
        .with_partition(partition.index)
        .with_current_leader_epoch(partition.leader_epoch)
        .with_fetch_offset(offset.0)
        .with_partition_max_bytes(MAX_PARTITION_BYTES);
    request.topics.last_mut().expect("there is a topic").partitions.push(asked);
}
