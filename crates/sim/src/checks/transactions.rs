//! Transactions: each has one fate in all of its partitions and its group, which is the one that its producer was
//! told. Readers of committed records see exactly what committed, and no transaction stays open.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal::TransactionMarker;
use anabranch_cluster::PartitionId;
use anabranch_log::Log;
use anabranch_record::{BatchHeader, HEADER_LEN, Marker, Offset, ProducerId, Records, batches};
use bytes::Bytes;

/// Names a transaction. A producer's later one is greater.
pub(crate) type Serial = u64;

/// A group's offsets, by partition, just after it took a marker.
#[derive(Debug)]
pub(crate) struct Completion {
    pub(crate) marker: TransactionMarker,
    pub(crate) offsets: BTreeMap<i32, i64>,
}

#[derive(Debug, Default)]
struct Transaction {
    /// Its offset is its serial, for this partition.
    offset_partition: i32,
    has_offset: bool,
    may_commit: bool,
    /// Whether it committed, and the first evidence of that.
    fate: Option<(bool, String)>,
    writes: Vec<(PartitionId, Offset)>,
}

#[derive(Debug, Default)]
pub(crate) struct Transactions {
    all: BTreeMap<Serial, Transaction>,
    /// By producer id and number.
    serials: BTreeMap<(i64, i32), Serial>,
    /// The committed batches that no marker has followed yet.
    open: BTreeMap<(PartitionId, ProducerId), Vec<(Offset, Serial)>>,
    /// For each other transactional batch, whether its marker commits it.
    decided: BTreeMap<(PartitionId, Offset), bool>,
}

impl Transactions {
    pub(crate) fn begin(&mut self, serial: Serial, offset_partition: i32) {
        self.all.insert(serial, Transaction { offset_partition, ..Transaction::default() });
    }

    fn get(&mut self, serial: Serial) -> &mut Transaction {
        self.all.get_mut(&serial).expect("the transaction was begun")
    }

    pub(crate) fn numbered(&mut self, serial: Serial, producer: i64, number: i32) {
        let earlier = self.serials.insert((producer, number), serial);
        assert!(
            earlier.is_none_or(|earlier| earlier == serial),
            "transactions {earlier:?} and {serial} have one number"
        );
    }

    pub(crate) fn acknowledged(&mut self, serial: Serial, partition: PartitionId, offset: Offset) {
        self.get(serial).writes.push((partition, offset));
    }

    pub(crate) fn held(&mut self, serial: Serial) {
        self.get(serial).has_offset = true;
    }

    pub(crate) fn may_commit(&mut self, serial: Serial) {
        self.get(serial).may_commit = true;
    }

    pub(crate) fn told(&mut self, serial: Serial, committed: bool) {
        self.decide(serial, committed, "its producer's answer".to_owned());
    }

    fn decide(&mut self, serial: Serial, committed: bool, evidence: String) {
        let transaction = self.get(serial);
        assert!(
            transaction.may_commit || !committed,
            "transaction {serial} committed unasked, by {evidence}"
        );
        let (first, first_evidence) = transaction.fate.get_or_insert((committed, evidence.clone()));
        assert!(
            *first == committed,
            "transaction {serial} is torn: committed is {first} by {first_evidence}, and {committed} by {evidence}"
        );
    }

    /// Takes a transactional batch that has become part of a partition's history.
    pub(super) fn take(
        &mut self,
        (partition, name): (PartitionId, &str),
        header: &BatchHeader,
        batch: &Bytes,
    ) {
        let key = (partition, header.producer_id);
        let offset = header.base_offset;
        let Some(marker) = Marker::parse(header, &batch[HEADER_LEN..]) else {
            let records = Records::decode(batch.clone(), usize::MAX).expect("a stored batch is readable");
            let label =
                records.iter().flatten().flat_map(|record| record.headers()).next().expect("it has a header");
            let serial = String::from_utf8_lossy(label.key).parse().expect("the header is a serial");
            return self.open.entry(key).or_default().push((offset, serial));
        };
        for (written, serial) in self.open.remove(&key).unwrap_or_default() {
            self.decided.insert((partition, written), marker.commits);
            self.decide(serial, marker.commits, format!("the marker at offset {offset} of {name}"));
        }
    }

    pub(crate) fn completed(&mut self, Completion { marker, offsets }: &Completion) {
        for (partition, offset) in offsets {
            self.decide(*offset as Serial, true, format!("the group's offset for partition {partition}"));
        }
        let Some(&serial) = marker.number.and_then(|number| self.serials.get(&(marker.producer_id, number)))
        else {
            return;
        };
        self.decide(serial, marker.commit, "the group's marker".to_owned());
        let transaction = self.get(serial);
        let stored = offsets.get(&transaction.offset_partition).copied();
        assert!(
            !(marker.commit && transaction.has_offset) || stored >= Some(serial as i64),
            "transaction {serial} committed, and its offset was lost: the group has {stored:?}"
        );
    }

    /// Whether a batch's records count. Those of an open transaction do not.
    pub(crate) fn counts(&self, partition: PartitionId, header: &BatchHeader) -> bool {
        !header.is_transactional() || self.decided.get(&(partition, header.base_offset)) == Some(&true)
    }

    /// Whether a marker has followed a transactional batch.
    pub(super) fn is_decided(&self, partition: PartitionId, header: &BatchHeader) -> bool {
        self.decided.contains_key(&(partition, header.base_offset))
    }

    /// Reads a replica as a reader of committed records would, from `from` on, and returns where that ends.
    pub(super) fn read(&self, (partition, name): (PartitionId, &str), log: &Log, from: Offset) -> Offset {
        let mut from = from.max(log.log_start_offset());
        let until = log.last_stable_offset(log.high_watermark());
        // Small reads, so that their edges fall everywhere.
        while let Some((read, aborted)) = log
            .read_committed(from, until, 50 * (from.0 as usize % 9), true)
            .ok()
            .filter(|(read, _)| read.next_offset > from)
        {
            // Kafka's clients drop a producer's batches from each listed offset until its next abort marker.
            let mut listed = Vec::from_iter(aborted.iter());
            let mut dropping = BTreeSet::new();
            for batch in batches(&read.bytes).flatten().filter(|batch| batch.header().is_transactional()) {
                let header = batch.header();
                let offset = batch.header().base_offset;
                dropping.extend(
                    listed
                        .extract_if(.., |one| one.first_offset <= header.last_offset())
                        .map(|one| one.producer),
                );
                match Marker::parse(header, batch.body()) {
                    Some(marker) if marker.commits => {}
                    Some(marker) => _ = dropping.remove(&marker.producer),
                    None => {
                        let shown = [!aborted.covers(header), !dropping.contains(&header.producer_id)];
                        let committed = self.decided.get(&(partition, offset)).copied();
                        assert_eq!(
                            shown.map(Some),
                            [committed; 2],
                            "whether offset {offset} of {name} is shown, to our clients and Kafka's, and is committed: {log:?}"
                        );
                    }
                }
            }
            from = read.next_offset;
        }
        from
    }

    /// Whether every transaction has ended in every partition. Then checks that no committed write is missing.
    pub(crate) fn have_ended(&self) -> bool {
        for (serial, transaction) in self.all.iter().filter(|_| self.open.is_empty()) {
            let is_committed = transaction.fate.as_ref().is_some_and(|(committed, _)| *committed);
            let is_lost = |write| self.decided.get(write) != Some(&true);
            assert!(
                !is_committed || !transaction.writes.iter().any(is_lost),
                "transaction {serial} lost a write"
            );
        }
        self.open.is_empty()
    }

    /// How many are known to have committed, and how many to have aborted.
    pub(crate) fn counted(&self) -> [u64; 2] {
        let fates = || self.all.values().filter_map(|transaction| Some(transaction.fate.as_ref()?.0));
        [true, false].map(|fate| fates().filter(|committed| *committed == fate).count() as u64)
    }
}
