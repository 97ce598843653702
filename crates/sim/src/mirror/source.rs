//! One partition of another cluster. It has transactions, gaps, and a start that moves, and it never loses a record.

use std::collections::BTreeMap;

use anabranch_broker::{SourceRecords, Want};
use anabranch_record::{
    BatchBuilder, BatchHeader, Compression, HEADER_LEN, LeaderEpoch, Marker, Offset, ProducerEpoch,
    ProducerId, ProducerStamp, TransactionNumber,
};
use bytes::Bytes;

use crate::net::Net;

/// It writes outside transactions. The two after it write only inside them.
pub(super) const PLAIN_PRODUCER: ProducerId = ProducerId(7);

#[derive(Clone, Debug)]
pub(crate) enum Told {
    Ends(Offset, Offset),
    Records(SourceRecords),
    OutOfRange,
}

#[derive(Clone, Debug)]
pub(super) struct Source {
    /// By last offset. Those before the start stay, for the checks.
    pub(super) batches: BTreeMap<Offset, (BatchHeader, Bytes)>,
    pub(super) start: Offset,
    pub(super) end: Offset,
    next_sequences: BTreeMap<ProducerId, i32>,
    /// Where each open transaction begins.
    open: BTreeMap<ProducerId, Offset>,
}

impl Source {
    pub(super) fn new() -> Self {
        let (batches, next_sequences, open) = Default::default();
        Self { batches, start: Offset::ZERO, end: Offset::ZERO, next_sequences, open }
    }

    fn last_stable_offset(&self) -> Offset {
        self.open.values().copied().min().unwrap_or(self.end)
    }

    pub(super) fn change(&mut self, net: &mut Net) {
        let producer = ProducerId(PLAIN_PRODUCER.0 + net.random.i64(0..3));
        if net.happens(10) {
            let before = self.last_stable_offset() - net.random.i64(0..40);
            self.start = self.start.max(before);
            return;
        }
        // As compaction would have left it. That never removes the last batch.
        if net.happens(200) {
            self.end += if net.happens(20) { net.random.i64(1..1 << 33) } else { net.random.i64(1..9) };
        }
        if self.open.contains_key(&producer) && net.happens(400) {
            self.end_transaction(net, producer);
        } else {
            self.write(net, producer);
        }
    }

    pub(super) fn end_transactions(&mut self, net: &mut Net) {
        while let Some((&producer, _)) = self.open.first_key_value() {
            self.end_transaction(net, producer);
        }
    }

    fn end_transaction(&mut self, net: &mut Net, producer: ProducerId) {
        self.open.remove(&producer);
        // Another Anabranch numbers its markers.
        let number = net.random.bool().then_some(TransactionNumber(3));
        let marker = Marker {
            producer,
            epoch: ProducerEpoch(0),
            number,
            commits: net.happens(700),
            coordinator_epoch: 0,
        };
        self.append(marker.to_batch(net.wall_ms()).bytes());
    }

    pub(super) fn write(&mut self, net: &mut Net, producer: ProducerId) {
        let mut builder = BatchBuilder::with_capacity(0);
        if producer != PLAIN_PRODUCER {
            builder.set_transactional();
            self.open.entry(producer).or_insert(self.end);
        }
        let next_sequence = self.next_sequences.entry(producer).or_default();
        let stamp = ProducerStamp { id: producer, epoch: ProducerEpoch(0), base_sequence: *next_sequence };
        for _ in 0..net.random.u8(1..4) {
            builder.push(net.wall_ms(), None, Some(net.unique().to_string().repeat(5).as_bytes()), &[]);
            *next_sequence += 1;
        }
        self.append(&builder.finish(Compression::None, Some(stamp)));
    }

    fn append(&mut self, batch: &[u8]) {
        let built = BatchHeader::parse(batch).expect("it was just built");
        // Far above any of ours.
        let header = BatchHeader { base_offset: self.end, leader_epoch: LeaderEpoch(1000), ..built };
        self.end = header.next_offset();
        self.batches.insert(
            header.last_offset(),
            (header, [&header.encode()[..], &batch[HEADER_LEN..]].concat().into()),
        );
    }

    /// Up to `max_bytes`, or one batch. As in Kafka, the last batch may be cut short.
    pub(super) fn answer(&self, want: Want, max_bytes: usize) -> Told {
        let Want::Records(offset) = want else { return Told::Ends(self.start, self.end) };
        if !(self.start..=self.end).contains(&offset) {
            return Told::OutOfRange;
        }
        let last_stable_offset = self.last_stable_offset();
        let mut bytes = Vec::new();
        for (_, (_, batch)) in
            self.batches.range(offset..).take_while(|(last, _)| **last < last_stable_offset)
        {
            let room = if bytes.is_empty() { batch.len() } else { max_bytes.saturating_sub(bytes.len()) };
            bytes.extend(&batch[..room.min(batch.len())]);
            if room < batch.len() {
                break;
            }
        }
        Told::Records(SourceRecords {
            offset,
            log_start_offset: self.start,
            last_stable_offset,
            high_watermark: self.end,
            batches: bytes.into(),
        })
    }
}
