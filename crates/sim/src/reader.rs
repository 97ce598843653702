//! A consumer of one partition, or of one lane of it, which checks every record that it is given.

use anabranch_api::{ErrorCode, NodeId, Result};
use anabranch_broker::{AbortedBatches, Isolation, ReadParams};
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::{Lanes, Offset};
use bytes::Bytes;

use crate::cases::Case;
use crate::checks::{Checks, Selection};
use crate::net::{Address, Call, Message, Net, leader_of};

const RETRY_MS: u64 = 400;
const QUICK_PACE_MS: u64 = 600;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fetch {
    /// It may be a partition of a lane topic.
    pub(crate) partition: PartitionId,
    pub(crate) isolation: Isolation,
    pub(crate) params: ReadParams,
    pub(crate) rack: &'static str,
    /// How much the broker may decode if it has to go to the disk.
    pub(crate) effort_bytes: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Fetched {
    pub(crate) batches: Bytes,
    pub(crate) next_offset: Offset,
    pub(crate) preferred_read_replica: Option<NodeId>,
}

#[derive(Debug)]
pub(crate) struct Reader {
    address: Address,
    /// The partition that it names.
    partition: PartitionId,
    selection: Selection,
    /// The longest pause between two fetches. A slow reader's records get deleted before it reads them.
    pace_ms: u64,
    rack: &'static str,
    leader: Option<Address>,
    /// It stays with this follower until that one fails it, whatever the metadata says.
    follower: Option<Address>,
    offset: Offset,
    /// The fetch that has no answer yet, and when it was sent.
    awaited: Option<(Call, u64)>,
    /// The broker that gave it records last.
    served_by: Option<Address>,
    pub(crate) records: u64,
}

impl Reader {
    pub(crate) fn new(net: &mut Net, index: usize, image: &Image, partition: PartitionId) -> Self {
        let topic = &image.topics[&partition.topic];
        let located = image.locate(topic, partition.index).expect("the partition exists");
        let selection = Selection {
            source: PartitionId::new(located.source.id, located.index),
            lanes: topic.lanes(),
            slice: located.slice,
            isolation: if net.happens(700) { Isolation::Committed } else { Isolation::Uncommitted },
        };
        let address = Address::Reader(index);
        net.remind(address, 0, Message::Tick);
        Self {
            address,
            partition,
            selection,
            pace_ms: if net.happens(300) { 4000 } else { QUICK_PACE_MS },
            rack: net.rack(index),
            leader: None,
            follower: None,
            offset: Offset::ZERO,
            awaited: None,
            served_by: None,
            records: 0,
        }
    }

    /// Has it read everything again. It does so at the quick pace, since it pauses for each download from the bucket.
    pub(crate) fn rewind(&mut self) {
        self.pace_ms = QUICK_PACE_MS;
        self.offset = Offset::ZERO;
        self.awaited = None;
    }

    pub(crate) fn has_read_all(&self, checks: &Checks) -> bool {
        self.offset >= checks.logs.end(self.selection.source)
    }

    pub(crate) fn handle(
        &mut self,
        net: &mut Net,
        image: &Image,
        checks: &Checks,
        from: Address,
        message: Message,
    ) {
        match message {
            Message::Tick => {
                let after_ms = net.random.u64(1..self.pace_ms);
                net.remind(self.address, after_ms, Message::Tick);
                self.fetch(net, image);
            }
            Message::Fetched(call, fetched) => {
                if self.awaited.take_if(|(awaited, _)| *awaited == call).is_some() {
                    self.receive(net, image, checks, from, fetched);
                }
            }
            other => unreachable!("a reader got {other:?}"),
        }
    }

    fn fetch(&mut self, net: &mut Net, image: &Image) {
        if self.awaited.is_some_and(|(_, sent_ms)| net.now_ms < sent_ms + RETRY_MS) {
            return;
        }
        if self.awaited.is_some() {
            self.follower = None;
        }
        // Any broker may be asked, in any state.
        if !self.rack.is_empty() && net.happens(50) {
            self.follower = net
                .random
                .choice(Vec::from_iter(image.brokers.keys()))
                .map(|id| Address::Broker(id.0 as usize));
        }
        // It is slow to hear of a new leader, and goes on with the old one meanwhile.
        if self.leader.is_none() || net.happens(300) {
            self.leader = leader_of(image, self.selection.source).or(self.leader);
        }
        let Some(leader) = self.leader else { return };
        // Small reads, so that their edges fall everywhere.
        let params = ReadParams {
            offset: self.offset,
            max_bytes: net.random.usize(..2000),
            min_one_batch: net.happens(900),
            aborted_batches: AbortedBatches::Removed,
            zero_copy: false,
        };
        let effort_bytes = net.random.usize(1..4000);
        let fetch = Fetch {
            partition: self.partition,
            isolation: self.selection.isolation,
            params,
            rack: self.rack,
            effort_bytes,
        };
        let call = net.unique();
        self.awaited = Some((call, net.now_ms));
        net.send(self.address, self.follower.unwrap_or(leader), Message::Fetch(call, fetch));
    }

    fn receive(
        &mut self,
        net: &mut Net,
        image: &Image,
        checks: &Checks,
        from: Address,
        fetched: Result<Fetched>,
    ) {
        let is_lane = self.selection.lanes != Lanes::ONE;
        let Fetched { batches, next_offset, preferred_read_replica } = match fetched {
            Ok(fetched) => fetched,
            Err(error) => {
                if self.follower.take().is_some_and(|follower| self.served_by == Some(follower)) {
                    net.reach(Case::ReaderSentBack);
                }
                // As `auto.offset.reset=earliest`.
                if error.code() == ErrorCode::OffsetOutOfRange {
                    self.offset = self.offset.max(checks.logs.deleted_before(self.selection.source));
                }
                return;
            }
        };
        if let Some(follower) = preferred_read_replica {
            self.follower = Some(Address::Broker(follower.0 as usize));
            return self.fetch(net, image);
        }
        let read = self.selection.check(checks, self.offset..next_offset, &batches);
        self.records += read.records;
        if is_lane && read.aborted > 0 {
            net.reach(Case::LanePassedAbortedRecords);
        }
        if read.records > 0 && self.served_by.replace(from).is_some_and(|last| last != from) && is_lane {
            net.reach(Case::LaneReadAcrossLeaders);
        }
        if std::mem::replace(&mut self.offset, next_offset) != next_offset {
            self.fetch(net, image);
        }
    }
}
