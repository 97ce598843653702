//! The copy: its replicas commit one history, which is the source's until the promotion, and ours afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anabranch_log::Log;
use anabranch_record::{BatchHeader, HEADER_LEN, Marker, Offset, Records, batches};
use bytes::Bytes;

use super::source::Source;
use crate::cases::Case;
use crate::checks::read_all;
use crate::net::Net;

/// The value of every record that is written here.
pub(super) const OWN_VALUE: &[u8] = b"ours";

#[derive(Debug, Default)]
pub(super) struct Copy {
    /// What some replica has held below its high watermark, by base offset.
    committed: BTreeMap<Offset, (BatchHeader, Bytes)>,
    /// From here on nothing is the source's.
    ours_from: Option<Offset>,
    /// The offsets of the batches that were written here.
    pub(super) own: Vec<Offset>,
    pub(super) is_sealed: bool,
}

fn marker_of((header, batch): &(BatchHeader, Bytes)) -> Option<Marker> {
    Marker::parse(header, &batch[HEADER_LEN..])
}

impl Copy {
    pub(super) fn end(&self) -> Offset {
        self.committed.last_key_value().map_or(Offset::ZERO, |(_, (header, _))| header.next_offset())
    }

    /// Checks what a replica has committed from `from` on.
    pub(super) fn observe(&mut self, net: &mut Net, source: &Source, log: &Log, from: Offset) {
        let start = log.log_start_offset();
        assert!(start <= source.start, "the copy starts at {start}, and its source at {}", source.start);
        let mut next = None;
        read_all(log, from, log.high_watermark(), |header, batch| {
            let offset = header.base_offset;
            assert!(
                next.replace(header.next_offset()).is_none_or(|next| next == offset),
                "a gap before {offset}"
            );
            match self.committed.get(&offset) {
                Some((_, known)) => {
                    assert_eq!(*known, batch, "the copy's replicas diverged at offset {offset}")
                }
                None => self.take(net, source, (*header, batch)),
            }
        });
    }

    fn take(&mut self, net: &mut Net, source: &Source, ours: (BatchHeader, Bytes)) {
        let (header, batch) = &ours;
        let offset = header.base_offset;
        assert!(header.leader_epoch.0 < 1000, "offset {offset} has the source's leader epoch");
        let mut overlapped =
            source.batches.range(offset..).take_while(|(_, (it, _))| it.base_offset < header.next_offset());
        let is_own_marker =
            marker_of(&ours).is_some_and(|marker| !marker.commits && marker.coordinator_epoch == -1);
        let is_own_record = batch.windows(OWN_VALUE.len()).any(|bytes| bytes == OWN_VALUE);
        // A marker that is put in a gap has no timestamp.
        if is_own_record || is_own_marker && header.max_timestamp >= 0 {
            assert!(self.is_sealed, "offset {offset} was written before the promotion");
            self.ours_from.get_or_insert(offset);
            if is_own_marker {
                net.reach(Case::PromotionAborted);
            } else {
                assert_eq!(
                    header.base_sequence,
                    self.own.len() as i32,
                    "a write is repeated or skipped at {offset}"
                );
                self.own.push(offset);
            }
        } else if header.is_gap_filler() || is_own_marker {
            if let Some((last, _)) = overlapped.last() {
                assert!(*last < source.start, "the copy skips offset {last}, which its source has");
                net.reach(Case::MirrorOvertaken);
            }
        } else {
            assert!(
                self.ours_from.is_none_or(|from| offset < from),
                "offset {offset} was copied after sealing"
            );
            let identity = |(it, batch): &(BatchHeader, Bytes)| {
                (it.base_offset, it.producer_id, it.max_timestamp, batch.slice(HEADER_LEN..))
            };
            let theirs = overlapped.next().map(|(_, theirs)| identity(theirs));
            assert_eq!(theirs, Some(identity(&ours)), "the copy differs from its source at offset {offset}");
            assert!(!header.is_control() || header.base_sequence == -1, "a marker has the source's number");
        }
        self.committed.insert(offset, ours);
    }

    /// Checks what a reader of committed records got for `offsets`. Returns how many records that is.
    pub(super) fn check_read(&self, source: &Source, offsets: Range<Offset>, read: &Bytes) -> u64 {
        let offsets_in = |batch: Bytes| {
            let records = Records::decode(batch, usize::MAX).expect("a batch is readable");
            Vec::from_iter(
                records.iter().flatten().map(|record| record.offset).filter(|one| offsets.contains(one)),
            )
        };
        let mut got = BTreeSet::new();
        for batch in batches(read).flatten().filter(|batch| !batch.header().is_control()) {
            assert!(!batch.header().is_gap_filler(), "a reader was sent a gap filler");
            got.extend(offsets_in(read.slice_ref(batch.as_bytes())));
        }

        let first =
            self.committed.range(..=offsets.start).next_back().map_or(offsets.start, |(base, _)| *base);
        let mut visible = BTreeSet::new();
        for (offset, (header, batch)) in self.committed.range(first..offsets.end.max(first)) {
            let mut markers = self.committed.range(offset..).filter_map(|(_, later)| marker_of(later));
            let counts = !header.is_transactional()
                || markers.find(|marker| marker.producer == header.producer_id).is_some_and(|it| it.commits);
            if counts && !header.is_control() && !header.is_gap_filler() {
                visible.extend(offsets_in(batch.clone()));
            }
        }
        assert!(got.is_subset(&visible), "a reader got {got:?} of the copy, and {visible:?} committed");
        let missed = visible.difference(&got).find(|offset| **offset >= source.start);
        assert_eq!(missed, None, "a reader of the copy missed a record");
        got.len() as u64
    }
}
