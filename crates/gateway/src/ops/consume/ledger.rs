//! Which records a plain consumer has been sent, which it has acknowledged, and what is left to commit.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anabranch_api::Result;
use anabranch_consumer::TopicPartition;

use crate::ops::invalid;

#[derive(Debug, Default)]
struct Account {
    /// The offsets that are out, in the order sent.
    out: VecDeque<i64>,
    last_sent: Option<i64>,
    /// Acks for what an earlier spell of ownership sent may still be on their way.
    returned: bool,
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    accounts: BTreeMap<TopicPartition, Account>,
    /// Partitions that were closed, each once.
    closed: BTreeSet<TopicPartition>,
    out: usize,
    /// The next offset to read, in each partition with an ack that no commit has taken up.
    uncommitted: BTreeMap<TopicPartition, i64>,
    committing: BTreeMap<TopicPartition, i64>,
}

impl Ledger {
    pub(super) fn open(&mut self, partition: TopicPartition) {
        let returned = self.closed.remove(&partition);
        self.accounts.insert(partition, Account { returned, ..Account::default() });
    }

    /// What is out of this partition no longer counts, and further acks are ignored. Earlier ones stay to be committed.
    pub(super) fn close(&mut self, partition: &TopicPartition) {
        self.out -= self.accounts.remove(partition).map_or(0, |account| account.out.len());
        self.closed.insert(partition.clone());
    }

    /// As [`close`](Self::close), for a partition that it is too late to commit.
    pub(super) fn lose(&mut self, partition: &TopicPartition) {
        self.close(partition);
        self.uncommitted.remove(partition);
    }

    /// Whether one of this partition's acks is not yet committed.
    pub(super) fn owes_commit(&self, partition: &TopicPartition) -> bool {
        self.uncommitted.contains_key(partition) || self.committing.contains_key(partition)
    }

    /// How many records are unacknowledged.
    pub(super) fn out(&self) -> usize {
        self.out
    }

    pub(super) fn is_settled(&self, partition: &TopicPartition) -> bool {
        self.accounts.get(partition).is_none_or(|account| account.out.is_empty())
    }

    /// Notes a record as sent, unless its partition is not ours.
    pub(super) fn send(&mut self, partition: &TopicPartition, offset: i64) -> bool {
        let Some(account) = self.accounts.get_mut(partition) else { return false };
        account.out.push_back(offset);
        account.last_sent = Some(offset);
        self.out += 1;
        true
    }

    pub(super) fn acknowledge(&mut self, partition: TopicPartition, offset: i64) -> Result<()> {
        let Some(account) = self.accounts.get_mut(&partition) else { return Ok(()) };
        if account.last_sent < Some(offset) {
            let unsent =
                || invalid(format!("the ack for {partition} names offset {offset}, which was not sent"));
            return if account.returned { Ok(()) } else { Err(unsent()) };
        }
        while let Some(sent) = account.out.pop_front_if(|sent| *sent <= offset) {
            self.out -= 1;
            self.uncommitted.insert(partition.clone(), sent + 1);
        }
        Ok(())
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
        let (mut ledger, partition) = (Ledger::default(), TopicPartition::new("t", 0));
        ledger.open(partition.clone());
        assert!([3, 4, 9].into_iter().all(|offset| ledger.send(&partition, offset)));
        ledger.acknowledge(partition.clone(), 4).unwrap();
        ledger.acknowledge(partition.clone(), 3).unwrap();
        assert_eq!((ledger.out(), ledger.begin_commit()), (1, vec![(partition.clone(), 5)]));
        assert!(ledger.acknowledge(partition, 10).unwrap_err().message().contains("not sent"));
    }

    #[test]
    fn a_late_ack_for_a_revoked_partition_is_ignored_even_if_it_has_come_back() {
        let (mut ledger, partition) = (Ledger::default(), TopicPartition::new("t", 0));
        ledger.open(partition.clone());
        ledger.send(&partition, 0);
        ledger.close(&partition);
        ledger.acknowledge(partition.clone(), 0).unwrap();
        ledger.open(partition.clone());
        ledger.acknowledge(partition, 0).unwrap();
        assert_eq!((ledger.out(), ledger.begin_commit()), (0, vec![]));
    }
}
