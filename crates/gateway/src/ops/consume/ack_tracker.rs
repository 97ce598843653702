//! Which records a plain consumer has been sent, which it has acknowledged, and what is left to commit.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anabranch_api::Result;
use anabranch_consumer::TopicPartition;
use tokio::time::Instant;

use crate::ops::invalid;

/// The records that one ack covered.
#[derive(Debug, PartialEq)]
pub(super) struct Acknowledged {
    pub(super) records: usize,
    pub(super) first_sent_at: Instant,
    pub(super) last_sent_at: Instant,
}

#[derive(Debug, Default)]
struct PartitionAcks {
    /// The offsets that await an ack, in the order sent, and when each was sent.
    unacknowledged: VecDeque<(i64, Instant)>,
    last_sent: Option<i64>,
    /// The partition was assigned before, and acks for what was sent then may still be on their way.
    returned: bool,
}

#[derive(Debug, Default)]
pub(super) struct AckTracker {
    partitions: BTreeMap<TopicPartition, PartitionAcks>,
    /// Partitions that were closed, each once.
    closed: BTreeSet<TopicPartition>,
    unacknowledged: usize,
    /// The next offset to read, in each partition with an ack that no commit has taken up.
    uncommitted: BTreeMap<TopicPartition, i64>,
    committing: BTreeMap<TopicPartition, i64>,
}

impl AckTracker {
    pub(super) fn open(&mut self, partition: TopicPartition) {
        let returned = self.closed.remove(&partition);
        self.partitions.insert(partition, PartitionAcks { returned, ..PartitionAcks::default() });
    }

    /// This partition's unacknowledged records no longer count, and further acks are ignored. Earlier acks are
    /// still committed.
    pub(super) fn close(&mut self, partition: &TopicPartition) {
        self.unacknowledged -= self.partitions.remove(partition).map_or(0, |acks| acks.unacknowledged.len());
        self.closed.insert(partition.clone());
    }

    /// As [`close`](Self::close), for a partition that it is too late to commit.
    pub(super) fn lose(&mut self, partition: &TopicPartition) {
        self.close(partition);
        self.uncommitted.remove(partition);
    }

    /// Whether one of this partition's acks is not yet committed.
    pub(super) fn has_uncommitted(&self, partition: &TopicPartition) -> bool {
        self.uncommitted.contains_key(partition) || self.committing.contains_key(partition)
    }

    /// How many records are unacknowledged.
    pub(super) fn unacknowledged(&self) -> usize {
        self.unacknowledged
    }

    pub(super) fn is_fully_acknowledged(&self, partition: &TopicPartition) -> bool {
        self.partitions.get(partition).is_none_or(|acks| acks.unacknowledged.is_empty())
    }

    /// Notes a record as sent, unless its partition is not ours.
    pub(super) fn send(&mut self, partition: &TopicPartition, offset: i64, now: Instant) -> bool {
        let Some(acks) = self.partitions.get_mut(partition) else { return false };
        acks.unacknowledged.push_back((offset, now));
        acks.last_sent = Some(offset);
        self.unacknowledged += 1;
        true
    }

    /// `None` if the ack covers nothing new.
    pub(super) fn acknowledge(
        &mut self,
        partition: TopicPartition,
        offset: i64,
    ) -> Result<Option<Acknowledged>> {
        let Some(acks) = self.partitions.get_mut(&partition) else { return Ok(None) };
        if acks.last_sent < Some(offset) {
            let unsent =
                || invalid(format!("the ack for {partition} names offset {offset}, which was not sent"));
            return if acks.returned { Ok(None) } else { Err(unsent()) };
        }
        let records = acks.unacknowledged.partition_point(|(sent, _)| *sent <= offset);
        if records == 0 {
            return Ok(None);
        }
        let (_, first_sent_at) = acks.unacknowledged[0];
        let (last, last_sent_at) = acks.unacknowledged[records - 1];
        acks.unacknowledged.drain(..records);
        self.unacknowledged -= records;
        self.uncommitted.insert(partition, last + 1);
        Ok(Some(Acknowledged { records, first_sent_at, last_sent_at }))
    }

    /// The offsets for a commit. Call it only when the last one has ended.
    pub(super) fn begin_commit(&mut self) -> Vec<(TopicPartition, i64)> {
        self.committing = std::mem::take(&mut self.uncommitted);
        self.committing.clone().into_iter().collect()
    }

    /// The offsets of the commit that has ended.
    pub(super) fn end_commit(&mut self) -> BTreeMap<TopicPartition, i64> {
        std::mem::take(&mut self.committing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ack_covers_what_was_sent_up_to_it_and_nothing_later() {
        let mut ack_tracker = AckTracker::default();
        let partition = TopicPartition::new("t", 0);
        ack_tracker.open(partition.clone());
        assert!([3, 4, 9].into_iter().all(|offset| ack_tracker.send(&partition, offset, Instant::now())));
        assert_eq!(ack_tracker.acknowledge(partition.clone(), 4).unwrap().unwrap().records, 2);
        assert_eq!(ack_tracker.acknowledge(partition.clone(), 3).unwrap(), None);
        assert_eq!(
            (ack_tracker.unacknowledged(), ack_tracker.begin_commit()),
            (1, vec![(partition.clone(), 5)])
        );
        assert!(ack_tracker.acknowledge(partition, 10).unwrap_err().message().contains("not sent"));
    }

    #[test]
    fn a_late_ack_for_a_revoked_partition_is_ignored_even_if_it_has_come_back() {
        let mut ack_tracker = AckTracker::default();
        let partition = TopicPartition::new("t", 0);
        ack_tracker.open(partition.clone());
        ack_tracker.send(&partition, 0, Instant::now());
        ack_tracker.close(&partition);
        ack_tracker.acknowledge(partition.clone(), 0).unwrap();
        ack_tracker.open(partition.clone());
        ack_tracker.acknowledge(partition, 0).unwrap();
        assert_eq!((ack_tracker.unacknowledged(), ack_tracker.begin_commit()), (0, vec![]));
    }
}
