//! A mirror of one partition: its source, a reader of the copy, and a writer that is refused until the promotion.

mod check;
mod source;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use anabranch_api::internal::alter_request::Request;
use anabranch_api::internal::mirror_edit::Edit;
use anabranch_api::internal::{AppendRequest, FollowTopic, MirrorDefinition, MirrorEdit, SealTopics};
use anabranch_api::v1::{MirrorSettings, ReplicaMove};
use anabranch_api::{ErrorCode, NodeId};
use anabranch_broker::{AbortedBatches, Isolation, ReadParams, log_id};
use anabranch_cluster::{Image, PartitionId};
use anabranch_log::Log;
use anabranch_record::{BatchBuilder, Compression, Offset, ProducerEpoch, ProducerStamp};

use self::check::{Copy, OWN_VALUE};
pub(crate) use self::source::Told;
use self::source::{PLAIN_PRODUCER, Source};
use crate::broker::Broker;
use crate::metadata::Metadata;
use crate::net::{Address, Call, Message, Net, leader_of};
use crate::reader::Fetch;

pub(crate) const TOPIC: &str = "mirrored";
/// How many batches the writer must have had acknowledged by the end.
const OWN_WRITES: usize = 3;

#[derive(Debug)]
pub(crate) struct Mirror {
    partition: PartitionId,
    source: Source,
    copy: Copy,
    /// By broker: a log, and how far it has been checked.
    checked: BTreeMap<usize, (Arc<Log>, Offset)>,
    /// Whether the source and the writer go on.
    is_busy: bool,
    /// Whether an operator moves the partition now and then, to any brokers.
    pub(crate) is_moved: bool,
    /// When the promotion is forced. Otherwise it comes once all is copied.
    forced_at_ms: Option<u64>,
    read_offset: Offset,
    /// The latest fetch.
    fetch: Call,
    pub(crate) records_read: u64,
    /// The writer's next sequence, and the calls that have sent it.
    sequence: usize,
    appends: Vec<Call>,
}

pub(crate) fn request(edit: Edit) -> Request {
    Request::EditMirror(MirrorEdit { name: "old".to_owned(), edit: Some(edit), ..MirrorEdit::default() })
}

impl Mirror {
    pub(crate) fn create(net: &mut Net, metadata: &mut Metadata, replication_factor: usize) -> Self {
        let settings = MirrorSettings {
            topics: Some(TOPIC.to_owned()),
            replication_factor: Some(replication_factor as i32),
            ..MirrorSettings::default()
        };
        // Longer than a clock jumps. So nothing is compacted here, and no tombstone can be missed.
        let long_ms = (100 * 86_400_000_i64).to_string();
        let configs = [
            ("cleanup.policy", "compact,delete"),
            ("min.compaction.lag.ms", &long_ms),
            ("delete.retention.ms", &long_ms),
        ];
        let configs = configs.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        for edit in [
            Edit::Create(MirrorDefinition { source: Some(Default::default()), settings: Some(settings) }),
            Edit::Follow(FollowTopic {
                name: TOPIC.to_owned(),
                partitions: 1,
                configs,
                ..FollowTopic::default()
            }),
        ] {
            assert_eq!(metadata.alter(net, request(edit)), Some(Ok(())));
        }
        net.remind(Address::Mirror, 0, Message::Tick);
        Self {
            partition: PartitionId::new(metadata.image.topic(TOPIC).expect("it was created").id, 0),
            source: Source::new(),
            copy: Copy::default(),
            checked: BTreeMap::new(),
            is_busy: true,
            is_moved: true,
            forced_at_ms: net.random.bool().then(|| net.now_ms + net.random.u64(5000..25_000)),
            read_offset: Offset::ZERO,
            fetch: 0,
            records_read: 0,
            sequence: 0,
            appends: Vec::new(),
        }
    }

    pub(crate) fn wind_down(&mut self, net: &mut Net) {
        self.is_busy = false;
        self.source.end_transactions(net);
    }

    /// Whether it is promoted, has taken writes, and all of it is read and is on every replica.
    pub(crate) fn is_done(&self, brokers: &[Broker], image: &Image) -> bool {
        let end = self.copy.end();
        let is_whole = |NodeId(id): &NodeId| {
            let log =
                brokers[*id as usize].process.as_ref().and_then(|it| it.store.get(log_id(self.partition)));
            log.is_some_and(|log| [log.high_watermark(), log.log_end_offset()] == [end; 2])
        };
        self.sequence >= OWN_WRITES
            && self.sequence == self.copy.own.len()
            && self.read_offset == end
            && image.topics[&self.partition.topic].partitions[0].replicas.iter().all(is_whole)
    }

    /// Looks at a broker that has just taken a step.
    pub(crate) fn observe(&mut self, net: &mut Net, broker: &Broker) {
        let Some(log) = broker.process.as_ref().and_then(|it| it.store.get(log_id(self.partition))) else {
            return;
        };
        let checked = self.checked.get(&broker.id).filter(|(old, _)| Arc::ptr_eq(old, &log));
        let from = checked.map_or(Offset::ZERO, |(_, until)| *until);
        let until = log.high_watermark();
        if from < until {
            self.copy.observe(net, &self.source, &log, from);
            self.checked.insert(broker.id, (log, until));
        }
    }

    pub(crate) fn handle(&mut self, net: &mut Net, metadata: &mut Metadata, from: Address, message: Message) {
        match message {
            Message::Tick => self.tick(net, metadata),
            Message::Ask(call, want) => {
                let told = self.source.answer(want, net.random.usize(..3000));
                net.send(Address::Mirror, from, Message::Told(call, told));
            }
            Message::Fetched(call, _) if call != self.fetch => {}
            Message::Fetched(_, Ok(fetched)) => {
                let offsets = self.read_offset..fetched.next_offset;
                self.records_read += self.copy.check_read(&self.source, offsets, &fetched.batches);
                self.read_offset = fetched.next_offset;
                self.fetch = 0;
            }
            Message::Fetched(_, Err(error)) if error.code() == ErrorCode::OffsetOutOfRange => {
                // As `auto.offset.reset=earliest`.
                let starts = self.checked.values().map(|(log, _)| log.log_start_offset());
                self.read_offset = starts.fold(self.read_offset, Offset::max);
            }
            Message::Appended(call, Ok(offset)) if self.appends.contains(&call) => {
                let stored = self.copy.own.get(self.sequence);
                assert_eq!(
                    stored,
                    Some(&offset),
                    "a write to the promoted topic is not where it was acknowledged"
                );
                self.sequence += 1;
                self.appends.clear();
            }
            Message::Fetched(..) | Message::Appended(..) => {}
            other => unreachable!("the mirror got {other:?}"),
        }
    }

    fn tick(&mut self, net: &mut Net, metadata: &mut Metadata) {
        let after_ms = net.random.u64(1..200);
        net.remind(Address::Mirror, after_ms, Message::Tick);
        if self.is_busy {
            self.source.change(net);
        }
        if self.is_busy && self.is_moved && net.happens(5) {
            let mut replicas = Vec::from_iter(0..metadata.image.brokers.len() as i32);
            net.random.shuffle(&mut replicas);
            replicas
                .truncate(metadata.image.topics[&self.partition.topic].partitions[0].replicas.len().min(3));
            metadata.move_replicas(net, ReplicaMove { topic: TOPIC.to_owned(), partition: 0, replicas });
        }
        let is_copied = !self.is_busy && self.copy.end() == self.source.end;
        if !self.copy.is_sealed && self.forced_at_ms.map_or(is_copied, |at_ms| net.now_ms >= at_ms) {
            net.note(format_args!("promoting the mirror"));
            let seal = SealTopics { topic_ids: vec![self.partition.topic.to_bytes()], promotes_mirror: true };
            self.copy.is_sealed = metadata.alter(net, request(Edit::Seal(seal))) == Some(Ok(()));
        }
        let Some(leader) = leader_of(&metadata.image, self.partition) else { return };
        self.read(net, leader);
        if (self.is_busy || self.sequence < OWN_WRITES || !self.appends.is_empty()) && net.happens(300) {
            self.write(net, leader);
        }
    }

    fn read(&mut self, net: &mut Net, leader: Address) {
        let params = ReadParams {
            offset: self.read_offset,
            max_bytes: net.random.usize(..2000),
            min_one_batch: true,
            aborted_batches: AbortedBatches::Removed,
            zero_copy: false,
        };
        let fetch = Fetch {
            partition: self.partition,
            isolation: Isolation::Committed,
            params,
            rack: "",
            effort_bytes: 4000,
        };
        self.fetch = net.unique();
        net.send(Address::Mirror, leader, Message::Fetch(self.fetch, fetch));
    }

    /// It has the id of one of the source's producers, as a producer of ours may.
    fn write(&mut self, net: &mut Net, leader: Address) {
        let mut builder = BatchBuilder::with_capacity(0);
        builder.push(crate::clock::EPOCH_MS, Some(b"key"), Some(OWN_VALUE), &[]);
        let stamp = ProducerStamp {
            id: PLAIN_PRODUCER,
            epoch: ProducerEpoch(0),
            base_sequence: self.sequence as i32,
        };
        let batch = builder.finish(Compression::None, Some(stamp));
        let call = net.unique();
        self.appends.push(call);
        let request =
            AppendRequest { partition: Some(self.partition.into()), batch, ..AppendRequest::default() };
        net.send(Address::Mirror, leader, Message::Append(call, request));
    }
}
