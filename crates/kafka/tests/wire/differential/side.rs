//! One server's part in a comparison: its connection, and the ids that it has given out.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use anabranch_testkit::Wire;
use anabranch_testkit::wire::requests::{Topic, text};
use bytes::Bytes;
use kafka_protocol::messages::{GroupId, TransactionalId};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::step::{At, Group, Step, Timestamp, Transactional};
use crate::cluster::Target;

const DAY_MS: i64 = 24 * 3_600_000;

/// An answer's fields, without messages, and with ids and times replaced by what both servers must agree on.
pub(super) type Answer = BTreeMap<String, String>;

/// Makes an [`Answer`] of names and values.
macro_rules! answer {
    ($($field:literal: $value:expr),* $(,)?) => {
        $crate::differential::side::Answer::from([$(($field.to_owned(), format!("{:?}", $value))),*])
    };
}
pub(super) use answer;

/// What both sides of one comparison share.
#[derive(Debug)]
pub(super) struct Names {
    pub(super) prefix: String,
    pub(super) started_ms: i64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Producer {
    pub(super) id: i64,
    pub(super) epoch: i16,
    /// By partition and epoch.
    pub(super) next_sequences: BTreeMap<(At, i16), i32>,
    pub(super) stored_batches: BTreeMap<At, Vec<Bytes>>,
}

#[derive(Clone, Debug)]
pub(super) struct Member {
    pub(super) id: StrBytes,
    pub(super) generation: i32,
}

pub(super) struct Side<'a> {
    pub(super) target: &'a Target,
    pub(super) wire: Wire,
    pub(super) is_kafka: bool,
    pub(super) names: &'a Names,
    /// It keeps the id of a topic that was deleted.
    pub(super) topic_ids: BTreeMap<u8, Uuid>,
    pub(super) idempotent: BTreeMap<u8, Producer>,
    pub(super) transactional: BTreeMap<Transactional, Producer>,
    pub(super) members: BTreeMap<Group, Member>,
    pub(super) used_groups: BTreeSet<Group>,
    pub(super) barriers: i32,
}

impl<'a> Side<'a> {
    pub(super) async fn new(target: &'a Target, names: &'a Names) -> Self {
        Self {
            target,
            wire: target.wire().await,
            is_kafka: target.is_kafka(),
            names,
            topic_ids: BTreeMap::new(),
            idempotent: BTreeMap::new(),
            transactional: BTreeMap::new(),
            members: BTreeMap::new(),
            used_groups: BTreeSet::new(),
            barriers: 0,
        }
    }

    pub(super) async fn run(&mut self, step: &Step) -> Answer {
        match *step {
            Step::CreateTopic { topic, partitions, factor, ref configs, validate_only } => {
                self.create_topic(topic, partitions, factor, configs, validate_only).await
            }
            Step::DeleteTopic { topic, version } => self.delete_topic(topic, version).await,
            Step::AddPartitions { topic, count } => self.add_partitions(topic, count).await,
            Step::Metadata { topic, creates, version } => self.metadata(topic, creates, version).await,
            Step::EditConfigs { resource, ref edits } => self.edit_configs(resource, edits).await,
            Step::ReplaceConfigs { resource, ref configs } => self.replace_configs(resource, configs).await,
            Step::DescribeConfigs { resource } => self.describe_configs(resource).await,
            Step::Produce { at, ref batch, writer, acks, version } => {
                self.produce(at, batch, writer, acks, version).await
            }
            Step::Fetch { at, offset, read_committed, max_bytes, version } => {
                self.fetch(at, offset, read_committed, max_bytes, version).await
            }
            Step::ListOffsets { at, time, read_committed, version } => {
                self.list_offsets(at, time, read_committed, version).await
            }
            Step::DeleteRecords { at, before } => self.delete_records(at, before).await,
            Step::FetchCompacted { at } => self.fetch_compacted(at).await,
            Step::Commit { group, by, at, offset, metadata, version } => {
                self.commit(group, by, at, offset, metadata, version).await
            }
            Step::FetchOffsets { group, at, require_stable, version } => {
                self.fetch_offsets(group, at, require_stable, version).await
            }
            Step::DeleteOffsets { group, at } => self.delete_offsets(group, at).await,
            Step::DescribeGroup { group, version } => self.describe_group(group, version).await,
            Step::DeleteGroup { group } => self.delete_group(group).await,
            Step::JoinClassic { group, topic, session_timeout_ms, version } => {
                self.join_classic(group, topic, session_timeout_ms, version).await
            }
            Step::Heartbeat { group, generation_change } => self.heartbeat(group, generation_change).await,
            Step::JoinConsumer { group, topic, pattern } => self.join_consumer(group, topic, pattern).await,
            Step::Leave { group } => self.leave(group).await,
            Step::ShareConsume { group, at, ref types, version } => {
                self.share_consume(group, at, types, version).await
            }
            Step::ShareSession { group, ref requests } => self.share_session(group, requests).await,
            Step::DescribeShareGroup { group } => self.describe_share_group(group).await,
            Step::DescribeShareOffsets { group, at, version } => {
                self.describe_share_offsets(group, at, version).await
            }
            Step::AlterShareOffset { group, at, offset } => self.alter_share_offset(group, at, offset).await,
            Step::DeleteShareOffsets { group, topic } => self.delete_share_offsets(group, topic).await,
            Step::InitTransactions { producer, timeout_ms } => {
                self.init_transactions(producer, timeout_ms).await
            }
            Step::TransactionalWrite { producer, at, ref batch, adds } => {
                self.transactional_write(producer, at, batch, adds).await
            }
            Step::TransactionalCommit { producer, group, at, offset } => {
                self.transactional_commit(producer, group, at, offset).await
            }
            Step::EndTransaction { producer, commits } => self.end_transaction(producer, commits).await,
            Step::DescribeTransaction { producer } => self.describe_transaction(producer).await,
        }
    }

    /// Frees what would slow the seeds to come.
    pub(super) async fn clean_up(mut self) {
        self.is_kafka = false;
        for topic in self.topic_ids.clone().into_keys() {
            self.delete_topic(topic, 5).await;
        }
        if self.used_groups.contains(&Group::Long) {
            self.leave(Group::Long).await;
            self.delete_group(Group::Long).await;
        }
    }

    pub(super) fn topic(&self, number: u8) -> Topic {
        let id = self.topic_ids.get(&number).copied().unwrap_or(Uuid::from_u128(7));
        Topic { name: text(&format!("{}-topic-{number}", self.names.prefix)).into(), id }
    }

    pub(super) fn group_id(&mut self, group: Group) -> GroupId {
        self.used_groups.insert(group);
        let prefix = &self.names.prefix;
        GroupId(match group {
            Group::Plain(number) => format!("{prefix}-group-{number}").into(),
            Group::Long => format!("{prefix}-{}", "long".repeat(250)).into(),
            Group::NotAscii => format!("{prefix} zoë/😀").into(),
            Group::WithNewline => format!("{prefix}\n").into(),
            Group::Empty => StrBytes::new(),
        })
    }

    pub(super) fn transactional_id(&self, producer: Transactional) -> TransactionalId {
        TransactionalId(
            format!("{}-{producer}-{}", self.names.prefix, "x".repeat(300 * usize::from(producer))).into(),
        )
    }

    pub(super) fn time_of(&self, timestamp: Timestamp) -> i64 {
        match timestamp {
            Timestamp::Past(ms) => self.names.started_ms - DAY_MS + i64::from(ms),
            Timestamp::Tomorrow => self.names.started_ms + DAY_MS,
            Timestamp::Missing => -1,
        }
    }

    /// Whether a server's own clock gave this time.
    pub(super) fn is_recent(&self, time_ms: i64) -> bool {
        time_ms.abs_diff(self.names.started_ms) < DAY_MS as u64 / 2
    }

    pub(super) fn show_time(&self, time_ms: i64) -> String {
        match time_ms {
            -1 => "none".to_owned(),
            _ if self.is_recent(time_ms) => "now".to_owned(),
            _ => (time_ms - self.time_of(Timestamp::Past(0))).to_string(),
        }
    }

    pub(super) fn show_producer(&self, id: i64) -> String {
        let find = |producers: &BTreeMap<u8, Producer>| {
            producers.iter().find(|(_, one)| one.id == id).map(|(number, _)| *number)
        };
        match (find(&self.idempotent), find(&self.transactional)) {
            (Some(number), _) => format!("idempotent {number}"),
            (_, Some(number)) => format!("transactional {number}"),
            _ => id.to_string(),
        }
    }
}

/// The items in order, for a list whose order means nothing.
pub(super) fn sorted<T: Ord + Debug>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort();
    items
}
