//! What a log knows of transactions: which are open, how each producer's last one ended, and which were aborted.
//!
//! The state has a lock of its own, which is never held across I/O, because every `read_committed` read takes it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anabranch_record::{BatchHeader, Marker, Offset, ProducerEpoch, ProducerId, TransactionNumber};
use bytes::BufMut;

use crate::AbortedTransaction;
use crate::codec::{Decoder, put_optional};
use crate::producer::aborted::AbortedTransactionIndex;

/// A transaction that has records in a log, and no marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenTransaction {
    pub epoch: ProducerEpoch,
    pub first_offset: Offset,
}

/// The state of one producer's transactions in one log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProducerTransactionStatus {
    pub open: Option<OpenTransaction>,
    /// The producer's transactions up to this number have ended in this log.
    pub ended: Option<TransactionNumber>,
    /// The producer epoch of the last marker.
    pub last_marker_epoch: Option<ProducerEpoch>,
}

impl ProducerTransactionStatus {
    /// Whether a batch with this epoch belongs to a transaction that is already open.
    pub fn is_open_in(&self, epoch: ProducerEpoch) -> bool {
        self.open.is_some_and(|open| open.epoch == epoch)
    }

    pub fn has_ended(&self, number: TransactionNumber) -> bool {
        self.ended.is_some_and(|ended| !number.is_after(ended))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LastMarker {
    pub(crate) offset: Offset,
    pub(crate) epoch: ProducerEpoch,
    pub(crate) coordinator_epoch: i32,
    /// The last transaction that has ended, with this marker and without it.
    ended: Option<TransactionNumber>,
    ended_before: Option<TransactionNumber>,
    /// Recovery cannot know the time, so maintenance fills it in.
    pub(crate) appended_ms: Option<i64>,
}

/// A transaction whose marker is not yet replicated, so a truncation may reopen it.
#[derive(Clone, Copy, Debug)]
struct CompletedTransaction {
    producer: ProducerId,
    transaction: OpenTransaction,
    marker: Offset,
}

/// Each producer's last marker. It outlives the marker's batch, so a follower is sent it too.
#[derive(Clone, Debug, Default)]
pub(crate) struct Markers(BTreeMap<ProducerId, LastMarker>);

#[derive(Clone, Debug, Default)]
pub(crate) struct TransactionState {
    /// Whether the log has ever been part of a transaction.
    is_used: bool,
    open: BTreeMap<ProducerId, OpenTransaction>,
    /// The first offsets of `open`.
    first_offsets: BTreeSet<Offset>,
    /// In the order of their markers.
    unreplicated: VecDeque<CompletedTransaction>,
    markers: Markers,
    aborted: AbortedTransactionIndex,
}

impl TransactionState {
    /// Applies a transactional batch that is now in the log.
    pub(crate) fn apply(&mut self, header: &BatchHeader, body: &[u8], now_ms: Option<i64>) {
        self.is_used = true;
        if let Some(marker) = Marker::parse(header, body) {
            self.complete(&marker, header.base_offset, now_ms);
        } else if let Some(stamp) = header.producer() {
            let first_offset = self.open.get(&stamp.id).map_or(header.base_offset, |open| open.first_offset);
            self.begin(stamp.id, OpenTransaction { epoch: stamp.epoch, first_offset });
        }
    }

    fn begin(&mut self, producer: ProducerId, open: OpenTransaction) {
        self.first_offsets.insert(open.first_offset);
        self.open.insert(producer, open);
    }

    fn complete(&mut self, marker: &Marker, offset: Offset, appended_ms: Option<i64>) {
        let Marker { producer, epoch, number, commits, coordinator_epoch } = *marker;
        if let Some(transaction) = self.open.remove(&producer) {
            self.first_offsets.remove(&transaction.first_offset);
            self.unreplicated.push_back(CompletedTransaction { producer, transaction, marker: offset });
            if !commits {
                let last_stable_offset = self.first_offsets.first().copied().unwrap_or(offset + 1);
                self.aborted.push(AbortedTransaction {
                    producer,
                    first_offset: transaction.first_offset,
                    marker: offset,
                    last_stable_offset,
                });
            }
        }
        // A transaction begins only once the one before it has ended everywhere.
        let ended_before = number.map(TransactionNumber::previous).or(self.status(producer).ended);
        let ended = number.or(ended_before);
        let last = LastMarker { offset, epoch, coordinator_epoch, ended, ended_before, appended_ms };
        self.markers.0.insert(producer, last);
    }

    /// Drops the completed transactions whose markers are below the high watermark, which no truncation can reopen.
    /// Also evicts the oldest markers if there are too many.
    pub(crate) fn prune(&mut self, high_watermark: Offset, max_producers: usize) {
        while self.unreplicated.pop_front_if(|unreplicated| unreplicated.marker < high_watermark).is_some() {}
        let markers = &mut self.markers.0;
        if markers.len() > max_producers.max(1) {
            let mut offsets: Vec<_> = markers.values().map(|last| last.offset).collect();
            let cutoff = *offsets.select_nth_unstable(markers.len() / 8).1;
            markers.retain(|id, last| last.offset > cutoff || self.open.contains_key(id));
        }
    }

    pub(crate) fn status(&self, producer: ProducerId) -> ProducerTransactionStatus {
        let open = self.open.get(&producer).copied();
        let last = self.markers.0.get(&producer);
        ProducerTransactionStatus {
            open,
            ended: last.and_then(|last| last.ended),
            last_marker_epoch: last.map(|last| last.epoch),
        }
    }

    /// The first offset of the oldest transaction that has no marker below the high watermark.
    pub(crate) fn first_unstable_offset(&self, high_watermark: Offset) -> Option<Offset> {
        let unreplicated =
            self.unreplicated.iter().rev().take_while(|unreplicated| unreplicated.marker >= high_watermark);
        unreplicated
            .map(|unreplicated| unreplicated.transaction.first_offset)
            .chain(self.first_offsets.first().copied())
            .min()
    }

    /// Undoes the batches from `offset` on.
    pub(crate) fn truncate_from_end(&mut self, offset: Offset) {
        while let Some(CompletedTransaction { producer, transaction, .. }) =
            self.unreplicated.pop_back_if(|unreplicated| unreplicated.marker >= offset)
        {
            self.open.insert(producer, transaction);
        }
        self.open.retain(|_, open| open.first_offset < offset);
        self.first_offsets = self.open.values().map(|open| open.first_offset).collect();
        self.aborted.truncate_from_end(offset);
        for last in self.markers.0.values_mut().filter(|last| last.offset >= offset) {
            last.offset = Offset(-1);
            last.epoch = ProducerEpoch::NONE;
            last.ended = last.ended_before;
        }
    }

    /// Returns whether there were any. One that was truncated has no offset left, and stays.
    pub(crate) fn forget_markers_before(&mut self, offset: Offset) -> bool {
        let before = self.markers.0.len();
        self.markers.0.retain(|_, last| !(Offset::ZERO..offset).contains(&last.offset));
        self.markers.0.len() < before
    }

    /// Expires the markers of producers that have been idle for `expiry_ms`, and returns whether there were any.
    pub(crate) fn expire(&mut self, now_ms: i64, expiry_ms: i64) -> bool {
        let before = self.markers.0.len();
        self.markers.0.retain(|id, last| {
            now_ms.saturating_sub(*last.appended_ms.get_or_insert(now_ms)) < expiry_ms
                || self.open.contains_key(id)
        });
        self.markers.0.len() < before
    }

    /// Merges another replica's state at the same offset. Returns whether anything changed.
    pub(crate) fn merge(&mut self, markers: Markers) -> bool {
        self.is_used |= !markers.0.is_empty();
        self.markers.merge(markers)
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let put_open = |out: &mut Vec<u8>, producer: ProducerId, open: &OpenTransaction| {
            out.put_i64(producer.0);
            out.put_i16(open.epoch.0);
            out.put_i64(open.first_offset.0);
        };
        out.put_u32(self.open.len() as u32);
        self.open.iter().for_each(|(producer, open)| put_open(out, *producer, open));
        out.put_u32(self.unreplicated.len() as u32);
        for unreplicated in &self.unreplicated {
            put_open(out, unreplicated.producer, &unreplicated.transaction);
            out.put_i64(unreplicated.marker.0);
        }
        self.markers.encode(out);
        self.aborted.encode(out);
    }

    pub(crate) fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        let one = |from: &mut Decoder<'_>| {
            let producer = ProducerId(from.i64()?);
            Some((
                producer,
                OpenTransaction { epoch: ProducerEpoch(from.i16()?), first_offset: from.offset()? },
            ))
        };
        let open: BTreeMap<_, _> = from.list(one)?;
        let unreplicated = from.list(|from| {
            let (producer, transaction) = one(from)?;
            Some(CompletedTransaction { producer, transaction, marker: from.offset()? })
        })?;
        let first_offsets = open.values().map(|open| open.first_offset).collect();
        Some(Self {
            is_used: true,
            open,
            first_offsets,
            unreplicated,
            markers: Markers::decode(from)?,
            aborted: AbortedTransactionIndex::decode(from)?,
        })
    }

    pub(crate) fn is_used(&self) -> bool {
        self.is_used
    }

    #[inline]
    pub(crate) fn open(&self, producer: ProducerId) -> Option<OpenTransaction> {
        self.open.get(&producer).copied()
    }

    #[inline]
    pub(crate) fn last_marker(&self, producer: ProducerId) -> Option<&LastMarker> {
        self.markers.0.get(&producer)
    }

    /// The producers with a marker or an open transaction. One with both comes twice.
    pub(crate) fn producer_ids(&self) -> impl Iterator<Item = &ProducerId> {
        self.markers.0.keys().chain(self.open.keys())
    }

    pub(crate) fn markers(&self) -> &Markers {
        &self.markers
    }

    pub(crate) fn aborted(&self) -> &AbortedTransactionIndex {
        &self.aborted
    }

    pub(crate) fn aborted_mut(&mut self) -> &mut AbortedTransactionIndex {
        &mut self.aborted
    }
}

impl Markers {
    fn merge(&mut self, other: Self) -> bool {
        let mut changed = false;
        for (id, theirs) in other.0 {
            let is_known = |ours: &LastMarker| {
                let is_behind =
                    |theirs: TransactionNumber| ours.ended.is_none_or(|ours| theirs.is_after(ours));
                ours.offset >= theirs.offset && !theirs.ended.is_some_and(is_behind)
            };
            if !self.0.get(&id).is_some_and(is_known) {
                self.0.insert(id, theirs);
                changed = true;
            }
        }
        changed
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u32(self.0.len() as u32);
        for (id, last) in &self.0 {
            out.put_i64(id.0);
            out.put_i64(last.offset.0);
            out.put_i16(last.epoch.0);
            out.put_i32(last.coordinator_epoch);
            for number in [last.ended, last.ended_before] {
                out.put_i32(number.map_or(-1, |number| number.0));
            }
            put_optional(out, last.appended_ms);
        }
    }

    pub(crate) fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        let number = |from: &mut Decoder<'_>| from.i32().map(|n| (n >= 0).then_some(TransactionNumber(n)));
        let markers = from.list(|from| {
            let id = ProducerId(from.i64()?);
            let last = LastMarker {
                offset: from.offset()?,
                epoch: ProducerEpoch(from.i16()?),
                coordinator_epoch: from.i32()?,
                ended: number(from)?,
                ended_before: number(from)?,
                appended_ms: from.optional()?,
            };
            Some((id, last))
        });
        markers.map(Self)
    }
}
