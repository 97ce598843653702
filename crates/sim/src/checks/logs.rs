//! The logs: there is one history of committed batches, every replica that may lead holds all of it, and each
//! producer's batches are in it once and in order.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anabranch_api::NodeId;
use anabranch_api::internal::Inspection;
use anabranch_broker::{log_id, partition_of};
use anabranch_cluster::{Image, PartitionId, names};
use anabranch_log::Log;
use anabranch_record::{
    BatchHeader, LeaderEpoch, Offset, ProducerEpoch, ProducerId, Records, batches, sequence_after,
};
use bytes::Bytes;

use super::Transactions;
use crate::broker::{Broker, Process};

type Tail = Vec<(BatchHeader, Bytes)>;
type Table = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Debug)]
struct History {
    id: PartitionId,
    name: String,
    compacted: bool,
    write_caching: bool,
    batches: BTreeMap<Offset, BatchHeader>,
    end: Offset,
    /// An operator has asked for the records before this offset to go. Nothing is old enough for retention.
    deleted_before: Offset,
    /// The leader epoch in which it got that far.
    committed_in: i32,
    next_sequences: BTreeMap<(ProducerId, ProducerEpoch), i32>,
    /// Every batch as it was written.
    written: Tail,
    /// The highest end offset that a client could have been given, and by the leader of which epoch.
    shown: (i32, i64),
    /// By broker: a log, and how far it has been compared with this history, and read for committed records.
    compared: BTreeMap<usize, (Arc<Log>, Offset, Offset)>,
    /// What the log that was damaged last held beyond `end`. A leader may still commit that, and cannot show it.
    unreadable: Option<(Arc<Log>, Tail)>,
}

#[derive(Debug, Default)]
pub(crate) struct Logs(BTreeMap<PartitionId, History>);

/// Shows each batch that can be read. Damage takes the log offline, and ends the reading.
pub(crate) fn read_all(log: &Log, from: Offset, until: Offset, mut show: impl FnMut(&BatchHeader, Bytes)) {
    let mut from = from.max(log.log_start_offset());
    while let Some(read) = log.read(from, until, 1 << 20, true).ok().filter(|read| read.next_offset > from) {
        batches(&read.bytes)
            .flatten()
            .for_each(|batch| show(batch.header(), read.bytes.slice_ref(batch.as_bytes())));
        from = read.next_offset;
    }
}

fn apply(table: &mut Table, batch: Bytes) {
    for record in Records::decode(batch, usize::MAX).expect("a stored batch is readable").iter().flatten() {
        let key = record.key.unwrap_or_default().to_vec();
        match record.value {
            Some(value) => table.insert(key, value.to_vec()),
            None => table.remove(&key),
        };
    }
}

impl Logs {
    pub(crate) fn new(image: &Image, has_transactions: bool) -> Self {
        let mut logs = Self::default();
        for topic in
            image.topics.values().filter(|topic| has_transactions || topic.name != names::TRANSACTIONS_TOPIC)
        {
            let config = image.topic_config(topic);
            for (index, _) in topic.indexed().filter(|(index, _)| super::is_used(topic, *index)) {
                let history = History {
                    id: PartitionId { topic: topic.id, index },
                    name: format!("{}-{index}", topic.name),
                    compacted: config.compact,
                    write_caching: config.write_caching,
                    batches: Default::default(),
                    end: Offset::ZERO,
                    deleted_before: Offset::ZERO,
                    committed_in: 0,
                    next_sequences: Default::default(),
                    written: Default::default(),
                    shown: (0, 0),
                    compared: Default::default(),
                    unreadable: None,
                };
                logs.0.insert(history.id, history);
            }
        }
        logs
    }

    pub(crate) fn partitions(&self) -> Vec<PartitionId> {
        self.0.keys().copied().collect()
    }

    pub(crate) fn batches(&self) -> u64 {
        self.0.values().map(|history| history.batches.len() as u64).sum()
    }

    /// The offset after the last committed record.
    pub(crate) fn end(&self, partition: PartitionId) -> Offset {
        self.0[&partition].end
    }

    pub(crate) fn deleted_before(&self, partition: PartitionId) -> Offset {
        self.0[&partition].deleted_before
    }

    /// The committed batches that hold any of `offsets`.
    pub(crate) fn committed(
        &self,
        partition: PartitionId,
        offsets: Range<Offset>,
    ) -> &[(BatchHeader, Bytes)] {
        let written = &self.0[&partition].written;
        let later = &written[written.partition_point(|(header, _)| header.last_offset() < offsets.start)..];
        &later[..later.partition_point(|(header, _)| header.base_offset < offsets.end)]
    }

    /// Checks what the bucket has of `offsets`. Of a compacted partition that is a part of the batches, and with
    /// `transactions` it must give each key the value that it had at the end of those offsets.
    pub(crate) fn expect_copy(
        &self,
        partition: PartitionId,
        offsets: Range<Offset>,
        copy: &[(BatchHeader, Bytes)],
        transactions: Option<&Transactions>,
    ) {
        let history = &self.0[&partition];
        let name = &history.name;
        assert!(
            offsets.end <= history.end,
            "the bucket has {offsets:?} of {name}, and only {} is committed",
            history.end
        );
        let written = self.committed(partition, offsets.clone());
        if !history.compacted {
            return assert!(
                copy == written,
                "the bucket's copy of {name} differs from what was committed in {offsets:?}"
            );
        }
        let Some(transactions) = transactions else { return };
        let [found, expected] = [copy, written].map(|batches| {
            let mut table = Table::new();
            let counted = batches.iter().filter(|(header, _)| transactions.counts(partition, header));
            counted.for_each(|(_, batch)| apply(&mut table, batch.clone()));
            table
        });
        assert!(
            found == expected,
            "a restore of {name} up to offset {} would have other values than it had",
            offsets.end
        );
    }

    /// Call it just before damaging a log.
    pub(crate) fn before_damage(&mut self, log: &Arc<Log>) {
        let Some(history) = self.0.get_mut(&partition_of(log.id())) else { return };
        let mut tail = Vec::new();
        read_all(log, history.end, Offset::MAX, |header, batch| tail.push((*header, batch)));
        history.unreadable = Some((log.clone(), tail));
    }

    pub(crate) fn allow_deleting(&mut self, partition: PartitionId, before: Offset) {
        let history = self.0.get_mut(&partition).expect("the partition is in use");
        history.deleted_before = history.deleted_before.max(before);
    }

    /// Checks an acknowledgement.
    pub(crate) fn expect_committed(&self, partition: PartitionId, offset: Offset, batch: &[u8]) {
        let history = &self.0[&partition];
        let crc = BatchHeader::parse(batch).ok().map(|header| header.crc);
        let stored = history.batches.get(&offset).map(|header| header.crc);
        assert_eq!(
            stored, crc,
            "a batch was acknowledged at offset {offset} of {}, and is not committed there",
            history.name
        );
    }

    /// Looks at a broker that has just taken a step, and then at all that the metadata counts on.
    pub(crate) fn observe(
        &mut self,
        stepped: Option<usize>,
        brokers: &[Broker],
        image: &Image,
        transactions: &mut Transactions,
    ) {
        for (&id, history) in &mut self.0 {
            let before = history.end;
            if let Some((broker, process)) =
                stepped.and_then(|broker| Some((broker, brokers[broker].process.as_ref()?)))
            {
                let remote = image.remote_logs.get(&id).filter(|remote| remote.has_history());
                let in_bucket_before = remote.map_or(Offset::ZERO, |remote| remote.offloaded_before);
                history.observe(broker, process, in_bucket_before, transactions);
            }
            let partition = &image.topics[&id.topic].partitions[id.index as usize];
            for &NodeId(holder) in partition.in_sync_replicas.iter().chain(&partition.eligible_replicas) {
                let is_changed =
                    stepped.is_none_or(|broker| broker == holder as usize) || history.end > before;
                let process = brokers[holder as usize].process.as_ref().filter(|_| is_changed);
                // A process that has yet to register has yet to say what it lost.
                let node = image.brokers[&NodeId(holder)].details.as_ref();
                if let Some(process) =
                    process.filter(|it| node.is_some_and(|node| node.incarnation == it.session.incarnation()))
                {
                    history.expect_whole(
                        process.store.get(log_id(id)).as_deref(),
                        format_args!("broker {holder} may lead"),
                    );
                }
            }
        }
    }

    /// Whether every replica has all of the history and no more, and no other broker has any. Then compares them whole.
    pub(crate) fn have_converged(
        &self,
        brokers: &[Broker],
        image: &Image,
        transactions: &Transactions,
    ) -> bool {
        self.0.iter().all(|(id, history)| {
            let replicas = &image.topics[&id.topic].partitions[id.index as usize].replicas;
            brokers.iter().all(|broker| {
                let log = broker.process.as_ref().and_then(|process| process.store.get(log_id(*id)));
                let Some(log) = log else { return !replicas.contains(&NodeId(broker.id as i32)) };
                let is_complete = (log.high_watermark(), log.log_end_offset()) == (history.end, history.end);
                replicas.contains(&NodeId(broker.id as i32))
                    && is_complete
                    && history.is_in(&log, broker.id, transactions)
            })
        })
    }
}

impl History {
    fn observe(
        &mut self,
        broker: usize,
        process: &Process,
        in_bucket_before: Offset,
        transactions: &mut Transactions,
    ) {
        let id = self.id;
        let Some(log) = process.store.get(log_id(id)) else { return };
        assert!(
            log.log_start_offset() <= self.deleted_before.max(in_bucket_before),
            "broker {broker} has deleted the records of {} before {}, and nobody asked for that",
            self.name,
            log.log_start_offset()
        );
        let inspect = |query| {
            process.replicas.inspect(Inspection { lane: None, partition: Some(id.into()), query }).ok()
        };
        // A leader that is unsure of its role serves no client, and may still commit what its followers report.
        let leading =
            process.led(id).filter(|_| log.offline_reason().is_none()).map(|state| state.leader_epoch);
        let compared = self.compared.get(&broker).filter(|(old, ..)| Arc::ptr_eq(old, &log));
        let (from, read) =
            compared.map_or((Offset::ZERO, Offset::ZERO), |(_, compared, read)| (*compared, *read));
        let until = log.high_watermark();
        if from < until {
            read_all(&log, from, until, |header, batch| {
                self.take(header, batch, broker, leading, transactions)
            });
            let is_damaged =
                |(damaged, _): &(Arc<Log>, _)| Arc::ptr_eq(damaged, &log) && log.offline_reason().is_some();
            for (header, batch) in
                self.unreadable.clone().filter(is_damaged).map_or(Vec::new(), |(_, tail)| tail)
            {
                if (self.end..until).contains(&header.base_offset) {
                    self.take(&header, batch, broker, Some(header.leader_epoch.0), transactions);
                }
            }
            let read = transactions.read((id, &self.name), &log, read);
            self.compared.insert(broker, (log.clone(), until, read));
        }
        if let Some(epoch) = leading.filter(|epoch| *epoch >= self.committed_in) {
            self.expect_whole(Some(&log), format_args!("broker {broker} leads in epoch {epoch}"));
            // A deposed leader may be behind, until it hears.
            if let Some(found) = inspect(None).filter(|_| epoch >= self.shown.0) {
                let name = &self.name;
                let shown = self.shown.1;
                assert!(
                    found.high_watermark >= shown,
                    "the end of {name} went back from {shown} to {}",
                    found.high_watermark
                );
                assert!(
                    found.log_start_offset <= self.deleted_before.0,
                    "{name} hides records that nobody deleted"
                );
                self.shown = (epoch, found.high_watermark);
            }
        }
    }

    /// Takes a batch that lies below a broker's high watermark.
    fn take(
        &mut self,
        header: &BatchHeader,
        batch: Bytes,
        broker: usize,
        leading: Option<i32>,
        transactions: &mut Transactions,
    ) {
        let name = &self.name;
        let offset = header.base_offset;
        if offset != self.end {
            return self.expect_same(header, broker);
        }
        let epoch = leading
            .unwrap_or_else(|| panic!("broker {broker} committed offset {offset} of {name} without leading"));
        if let Some(stamp) = header.producer() {
            let next = self
                .next_sequences
                .insert((stamp.id, stamp.epoch), sequence_after(header.last_sequence(), 1))
                .unwrap_or(0);
            assert_eq!(
                stamp.base_sequence, next,
                "producer {} is repeated, skipped or reordered at offset {offset} of {name}",
                stamp.id
            );
        }
        self.end = header.next_offset();
        self.committed_in = self.committed_in.max(epoch);
        self.batches.insert(offset, *header);
        if header.is_transactional() {
            transactions.take((self.id, name), header, &batch);
        }
        self.written.push((*header, batch));
    }

    fn expect_same(&self, header: &BatchHeader, broker: usize) {
        // Compaction rewrites a batch, and keeps the rest of this.
        let identity = |it: &BatchHeader| {
            (it.last_offset(), it.leader_epoch, it.producer(), if self.compacted { 0 } else { it.crc })
        };
        let known = self.batches.get(&header.base_offset).map(identity);
        let offset = header.base_offset;
        assert_eq!(
            known,
            Some(identity(header)),
            "replicas diverged: broker {broker} at offset {offset} of {}",
            self.name
        );
    }

    fn expect_whole(&self, log: Option<&Log>, who: std::fmt::Arguments<'_>) {
        let Some((_, last)) = self.batches.last_key_value() else { return };
        let held = |log: &Log| if self.write_caching { log.log_end_offset() } else { log.synced_offset() };
        let has_last = |log: &Log| {
            held(log) >= self.end
                && log
                    .epoch_for_offset(last.last_offset())
                    .is_none_or(|epoch: LeaderEpoch| epoch == last.leader_epoch)
        };
        let is_whole = log.is_some_and(|log| log.offline_reason().is_some() || has_last(log));
        assert!(
            is_whole,
            "{who}, and lacks committed records of {}, which end at {}: {log:?}",
            self.name, self.end
        );
    }

    fn is_in(&self, log: &Log, broker: usize, transactions: &Transactions) -> bool {
        let mut table = Table::new();
        let mut expected = Table::new();
        let mut next = None;
        for (_, batch) in
            self.written.iter().filter(|(header, _)| self.compacted && transactions.counts(self.id, header))
        {
            apply(&mut expected, batch.clone());
        }
        read_all(log, Offset::ZERO, Offset::MAX, |header, batch| {
            self.expect_same(header, broker);
            let follows = next.replace(header.next_offset()).is_none_or(|next| next == header.base_offset);
            assert!(
                follows || self.compacted,
                "broker {broker} has a gap before offset {} of {}",
                header.base_offset,
                self.name
            );
            if transactions.counts(self.id, header) {
                apply(&mut table, batch);
            }
        });
        let stable = transactions.read((self.id, &self.name), log, Offset::ZERO);
        let is_readable = log.offline_reason().is_none();
        assert!(
            !is_readable || stable == self.end,
            "the last stable offset of {} is stuck at {stable} on broker {broker}",
            self.name
        );
        assert!(
            !is_readable || !self.compacted || table == expected,
            "broker {broker} has other values in {} than were written last",
            self.name
        );
        is_readable
    }
}
