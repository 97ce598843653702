//! A share group's guarantees, from what its members and its dead-letter topic see.
//!
//! Every record is accepted or dead-lettered, and is not delivered after that. It is never early, and has one lock at a
//! time. With `share.order=key`, it is delivered only when the earlier records of its key are finished for good, so no two
//! of a key are locked at once.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anabranch_cluster::config::ShareConfig;
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::{Offset, Records, batches};
use anabranch_share::AcknowledgeType;
use bytes::Bytes;

use super::{LOCK_MS, ShareFetched};
use crate::cases::Case;
use crate::checks::Checks;
use crate::clock::EPOCH_MS;
use crate::net::Net;

#[derive(Clone, Debug, PartialEq, Eq)]
struct Record {
    offset: i64,
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    deliver_at_ms: Option<i64>,
}

#[derive(Debug)]
pub(super) struct Ledger {
    config: ShareConfig,
    partitions: BTreeMap<PartitionId, Partition>,
}

#[derive(Debug, Default)]
struct Partition {
    is_compacted: bool,
    /// A member has asked to accept these, or they are dead-lettered.
    may_be_finished: BTreeSet<i64>,
    /// When a record was known to be finished: it was dead-lettered, its acceptance was answered, or a later record
    /// of its key was delivered.
    finished_ms: BTreeMap<i64, u64>,
    /// Each record's last lock, as its writer and when it was granted.
    locks: BTreeMap<i64, (u64, u64)>,
    /// A member has asked to release these. The request may arrive at any time.
    released: BTreeSet<i64>,
}

fn records_in(bytes: &Bytes) -> Vec<Record> {
    let mut found = Vec::new();
    for batch in batches(bytes).map(|batch| batch.expect("a delivery has whole batches")) {
        batch.verify_crc().expect("a delivered batch is intact");
        let records = Records::decode(bytes.slice_ref(batch.as_bytes()), usize::MAX).expect("it is readable");
        found.extend(records.iter().flatten().map(|record| Record {
            offset: record.offset.0,
            key: record.key.map(Vec::from),
            value: record.value.map(Vec::from),
            deliver_at_ms: record.deliver_at_ms(),
        }));
    }
    found
}

impl Ledger {
    pub(super) fn new(image: &Image, group: &str, partitions: &[PartitionId]) -> Self {
        let partition = |id: &PartitionId| {
            let is_compacted = image.topic_config(&image.topics[&id.topic]).compact;
            (*id, Partition { is_compacted, ..Partition::default() })
        };
        Self { config: image.share_config(group), partitions: partitions.iter().map(partition).collect() }
    }

    fn partition(&mut self, id: PartitionId) -> &mut Partition {
        self.partitions.get_mut(&id).expect("the group reads it")
    }

    /// The committed records that the group may see.
    fn visible(&self, checks: &Checks, id: PartitionId, offsets: Range<Offset>) -> Vec<Record> {
        let committed = checks.logs.committed(id, offsets).iter();
        let visible = committed.filter(|(header, _)| {
            !header.is_control() && (!self.config.reads_committed || checks.transactions.counts(id, header))
        });
        visible.flat_map(|(_, batch)| records_in(batch)).collect()
    }

    pub(super) fn note_sent(&mut self, id: PartitionId, offset: i64, kind: AcknowledgeType) {
        match kind {
            AcknowledgeType::Accept => _ = self.partition(id).may_be_finished.insert(offset),
            AcknowledgeType::Release => _ = self.partition(id).released.insert(offset),
            _ => {}
        }
    }

    pub(super) fn note_accepted(&mut self, id: PartitionId, offsets: &[i64], now_ms: u64) {
        for offset in offsets {
            self.partition(id).finished_ms.entry(*offset).or_insert(now_ms);
        }
    }

    pub(super) fn note_dead_letters(&mut self, net: &mut Net, id: PartitionId, offsets: &[i64]) {
        net.reach(Case::DeadLettered);
        self.partition(id).may_be_finished.extend(offsets);
        self.note_accepted(id, offsets, net.now_ms);
    }

    /// Checks the answer to a fetch that was sent at `sent_ms`.
    pub(super) fn check_delivery(
        &mut self,
        checks: &Checks,
        id: PartitionId,
        sent_ms: u64,
        now_ms: u64,
        fetched: &ShareFetched,
    ) {
        let delivered = records_in(&fetched.batches);
        let offsets = delivered.iter().map(|record| record.offset);
        assert!(
            offsets.eq(fetched.records.iter().map(|one| one.offset)),
            "a member got other records than it acquired"
        );
        let Some(last) = delivered.last() else { return };
        let log = self.visible(checks, id, Offset::ZERO..Offset(last.offset + 1));
        let deleted_before = checks.logs.deleted_before(id).0;
        let orders_by_key = self.config.orders_by_key;
        let partition = self.partition(id);
        for record in &delivered {
            let offset = record.offset;
            assert!(log.contains(record), "{record:?} of {id:?} is not committed");
            let finished_ms = partition.finished_ms.get(&offset);
            assert!(
                finished_ms.is_none_or(|at_ms| *at_ms >= sent_ms),
                "{offset} of {id:?} is delivered after it was finished"
            );
            let granted_ms = EPOCH_MS + fetched.granted_ms as i64;
            assert!(
                record.deliver_at_ms.is_none_or(|at_ms| at_ms <= granted_ms),
                "{record:?} of {id:?} is early"
            );
            if let Some((writer_id, at_ms)) =
                partition.locks.insert(offset, (fetched.writer_id, fetched.granted_ms))
            {
                let overlaps = writer_id == fetched.writer_id && at_ms.abs_diff(fetched.granted_ms) < LOCK_MS;
                assert!(
                    !overlaps || partition.released.contains(&offset),
                    "{offset} of {id:?} has two locks"
                );
            }
            let of_key =
                log.iter().filter(|other| orders_by_key && other.offset < offset && other.key == record.key);
            for earlier in of_key.map(|earlier| earlier.offset) {
                let may_be_gone = partition.is_compacted || earlier < deleted_before;
                assert!(
                    may_be_gone || partition.may_be_finished.contains(&earlier),
                    "{offset} of {id:?} is delivered while {earlier}, of the same key, is unfinished"
                );
                if !may_be_gone {
                    partition.finished_ms.entry(earlier).or_insert(now_ms);
                }
            }
        }
    }

    pub(super) fn is_finished(&self, checks: &Checks) -> bool {
        self.partitions.iter().all(|(id, partition)| {
            let deleted_before = checks.logs.deleted_before(*id);
            let log = self.visible(checks, *id, deleted_before..checks.logs.end(*id));
            log.iter().enumerate().all(|(place, record)| {
                let is_superseded = || log[place + 1..].iter().any(|later| later.key == record.key);
                // Compaction also removes the records of aborted transactions.
                let may_be_compacted =
                    || record.value.is_none() || is_superseded() || !self.config.reads_committed;
                partition.may_be_finished.contains(&record.offset)
                    || record.offset < deleted_before.0
                    || (partition.is_compacted && may_be_compacted())
            })
        })
    }

    pub(super) fn finished_records(&self) -> u64 {
        self.partitions.values().map(|partition| partition.finished_ms.len() as u64).sum()
    }
}
