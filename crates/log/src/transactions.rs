//! What a log knows of transactions: which are open, how each producer's last one ended, and which were aborted.
//!
//! Like the producers' state it changes only by applying a stored batch. It has a lock of its own, which is never held
//! across I/O, because every read of committed records asks it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anabranch_record::{BatchHeader, Marker, Offset, ProducerEpoch, ProducerId, TransactionNumber};
use bytes::BufMut;

use crate::Log;
use crate::aborted::{Aborted, AbortedIndex};
use crate::codec::{Decoder, put_optional};

/// A transaction that has records in a log, and no marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenTransaction {
    pub epoch: ProducerEpoch,
    pub first_offset: Offset,
}

/// Where a producer stands with its transactions in one log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    pub open: Option<OpenTransaction>,
    /// Its transactions up to this one have ended here.
    pub ended: Option<TransactionNumber>,
    /// That of its last marker.
    pub marked_epoch: Option<ProducerEpoch>,
}

impl Standing {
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
    /// Recovery cannot know it, and leaves it to maintenance.
    pub(crate) appended_ms: Option<i64>,
}

/// A transaction whose marker may still be cut off.
#[derive(Clone, Copy, Debug)]
struct Ending {
    producer: ProducerId,
    was: OpenTransaction,
    marker: Offset,
}

/// Each producer's last marker. It outlives the marker's batch, so a follower is sent it too.
#[derive(Clone, Debug, Default)]
pub(crate) struct Markers(pub(crate) BTreeMap<ProducerId, LastMarker>);

#[derive(Clone, Debug, Default)]
pub(crate) struct Transactions {
    /// Whether the log has ever had a part in one.
    pub(crate) is_used: bool,
    pub(crate) open: BTreeMap<ProducerId, OpenTransaction>,
    /// The first offsets of `open`.
    firsts: BTreeSet<Offset>,
    /// In the order of their markers.
    ending: VecDeque<Ending>,
    pub(crate) markers: Markers,
    pub(crate) aborted: AbortedIndex,
}

impl Transactions {
    /// Takes in a transactional batch that is now in the log.
    pub(crate) fn apply(&mut self, header: &BatchHeader, body: &[u8], now_ms: Option<i64>) {
        self.is_used = true;
        if let Some(marker) = Marker::parse(header, body) {
            self.end(&marker, header.base_offset, now_ms);
        } else if let Some(stamp) = header.producer() {
            let first_offset = self.open.get(&stamp.id).map_or(header.base_offset, |open| open.first_offset);
            self.begin(stamp.id, OpenTransaction { epoch: stamp.epoch, first_offset });
        }
    }

    fn begin(&mut self, producer: ProducerId, open: OpenTransaction) {
        self.firsts.insert(open.first_offset);
        self.open.insert(producer, open);
    }

    fn end(&mut self, marker: &Marker, offset: Offset, appended_ms: Option<i64>) {
        let Marker { producer, epoch, number, commits, coordinator_epoch } = *marker;
        if let Some(was) = self.open.remove(&producer) {
            self.firsts.remove(&was.first_offset);
            self.ending.push_back(Ending { producer, was, marker: offset });
            if !commits {
                let stable = self.firsts.first().copied().unwrap_or(offset + 1);
                self.aborted.push(Aborted {
                    producer,
                    first_offset: was.first_offset,
                    marker: offset,
                    stable,
                });
            }
        }
        // A transaction begins only once the one before it has ended everywhere.
        let ended_before = number.map(TransactionNumber::previous).or(self.standing(producer).ended);
        let ended = number.or(ended_before);
        let last = LastMarker { offset, epoch, coordinator_epoch, ended, ended_before, appended_ms };
        self.markers.0.insert(producer, last);
    }

    /// Lets go of what only a cut below the high watermark would need, and of the oldest markers if there are too many.
    pub(crate) fn settle(&mut self, high_watermark: Offset, max_producers: usize) {
        while self.ending.pop_front_if(|ending| ending.marker < high_watermark).is_some() {}
        let markers = &mut self.markers.0;
        if markers.len() > max_producers.max(1) {
            let mut offsets: Vec<_> = markers.values().map(|last| last.offset).collect();
            let cutoff = *offsets.select_nth_unstable(markers.len() / 8).1;
            markers.retain(|id, last| last.offset > cutoff || self.open.contains_key(id));
        }
    }

    pub(crate) fn standing(&self, producer: ProducerId) -> Standing {
        let (open, last) = (self.open.get(&producer).copied(), self.markers.0.get(&producer));
        Standing { open, ended: last.and_then(|last| last.ended), marked_epoch: last.map(|last| last.epoch) }
    }

    /// The first offset of the oldest transaction that has no marker below the high watermark.
    fn first_undecided(&self, high_watermark: Offset) -> Option<Offset> {
        let ending = self.ending.iter().rev().take_while(|ending| ending.marker >= high_watermark);
        ending.map(|ending| ending.was.first_offset).chain(self.firsts.first().copied()).min()
    }

    /// Undoes the batches from `offset` on.
    pub(crate) fn forget_from(&mut self, offset: Offset) {
        while let Some(Ending { producer, was, .. }) =
            self.ending.pop_back_if(|ending| ending.marker >= offset)
        {
            self.open.insert(producer, was);
        }
        self.open.retain(|_, open| open.first_offset < offset);
        self.firsts = self.open.values().map(|open| open.first_offset).collect();
        self.aborted.forget_from(offset);
        for last in self.markers.0.values_mut().filter(|last| last.offset >= offset) {
            (last.offset, last.epoch, last.ended) = (Offset(-1), ProducerEpoch::NONE, last.ended_before);
        }
    }

    /// Forgets the markers of producers that have been silent for `expiry_ms`, and says whether there were any.
    pub(crate) fn expire(&mut self, now_ms: i64, expiry_ms: i64) -> bool {
        let before = self.markers.0.len();
        self.markers.0.retain(|id, last| {
            now_ms.saturating_sub(*last.appended_ms.get_or_insert(now_ms)) < expiry_ms
                || self.open.contains_key(id)
        });
        self.markers.0.len() < before
    }

    /// Takes in what another replica knows at the same offset, and says whether any of it was news.
    pub(crate) fn adopt(&mut self, markers: Markers) -> bool {
        self.is_used |= !markers.0.is_empty();
        self.markers.adopt(markers)
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let put_open = |out: &mut Vec<u8>, producer: ProducerId, open: &OpenTransaction| {
            out.put_i64(producer.0);
            out.put_i16(open.epoch.0);
            out.put_i64(open.first_offset.0);
        };
        out.put_u32(self.open.len() as u32);
        self.open.iter().for_each(|(producer, open)| put_open(out, *producer, open));
        out.put_u32(self.ending.len() as u32);
        for ending in &self.ending {
            put_open(out, ending.producer, &ending.was);
            out.put_i64(ending.marker.0);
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
        let ending = from.list(|from| {
            let (producer, was) = one(from)?;
            Some(Ending { producer, was, marker: from.offset()? })
        })?;
        let firsts = open.values().map(|open| open.first_offset).collect();
        Some(Self {
            is_used: true,
            open,
            firsts,
            ending,
            markers: Markers::decode(from)?,
            aborted: AbortedIndex::decode(from)?,
        })
    }
}

impl Markers {
    fn adopt(&mut self, other: Self) -> bool {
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

impl Log {
    /// The last stable offset under this high watermark: every transaction with a record before it is decided.
    pub fn stable_offset(&self, high_watermark: Offset) -> Offset {
        let undecided = self.transactions.read().first_undecided(high_watermark);
        undecided.map_or(high_watermark, |first| first.max(self.start_offset()).min(high_watermark))
    }

    /// It does not wait for an append in progress.
    pub fn standing(&self, producer: ProducerId) -> Standing {
        self.transactions.read().standing(producer)
    }

    /// Whether the log may hold a marker.
    pub fn has_transactions(&self) -> bool {
        self.transactions.read().is_used
    }
}
