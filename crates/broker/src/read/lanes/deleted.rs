//! Which lanes had records among those that were deleted from a partition's start.
//!
//! An idle lane's reader falls below the log start offset without missing anything, and OFFSET_OUT_OF_RANGE could then
//! send it past live records. So before a leader deletes, it notes the last offset of each lane. The note goes to the
//! followers with the new start.

use std::collections::BTreeSet;
use std::ops::Range;

use anabranch_api::Result;
use anabranch_api::internal::{DeletedLanes, DeletedLanesAtWidth};
use anabranch_cluster::Image;
use anabranch_cluster::image::Topic;
use anabranch_log::Log;
use anabranch_record::{Lanes, MAX_EXPANDED_BATCH_BYTES, Offset};
use anabranch_transport::bulk::Message;
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};

use super::run::{RUN_BYTES, Run};
use crate::errors;
use crate::partition::Partition;
use crate::read::stored::{self, StoredRead};
use crate::read::{Effort, Isolation};
use crate::remote::is_downloading;

const FORMAT: u32 = 1;
const NONE: i64 = -1;
/// The search goes back by this many offsets at a time. With many keys, the first step finds every lane.
const STEP: i64 = 4096;

/// What a lane's reader at some offset has missed, from there to the log start offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Missed {
    Nothing,
    Unknown,
    Records,
}

#[derive(Debug, Default)]
pub(crate) struct Deletions {
    /// The latest is last. The one before it serves until the start has moved.
    notes: RwLock<Vec<DeletedLanes>>,
    /// A note that is not complete yet. Held while a note is made or stored.
    draft: Mutex<Option<DeletedLanes>>,
}

impl Deletions {
    /// It may wait for the disk.
    pub(crate) fn load(log: &Log) -> Self {
        let stored = if log.log_start_offset() > Offset::ZERO { log.start_note() } else { None };
        Self { notes: RwLock::new(Vec::from_iter(stored.as_deref().and_then(decode))), ..Self::default() }
    }

    /// Empty if there is no note.
    pub(crate) fn encode(&self) -> Bytes {
        self.notes.read().last().map(Message::encode_to_vec).unwrap_or_default().into()
    }

    /// Takes over a leader's note.
    pub(crate) fn adopt(&self, log: &Log, encoded: &[u8]) {
        if let Some(note) = decode(encoded) {
            let _one_at_a_time = self.draft.lock();
            self.keep(log, note);
        }
    }

    fn keep(&self, log: &Log, note: DeletedLanes) {
        if self.notes.read().last().is_some_and(|last| last.before_offset >= note.before_offset) {
            return;
        }
        // Deleting must go on, most of all on a full disk.
        if let Err(error) = log.set_start_note(&note.encode_to_vec()) {
            tracing::warn!("a restart will forget which lanes had records among those deleted: {error}");
        }
        let mut notes = self.notes.write();
        *notes = notes.pop().into_iter().chain([note]).collect();
    }

    /// For a reader at the start of `skipped`, which ends at the log start offset.
    pub(super) fn missed(&self, lanes: Lanes, slice: u8, skipped: Range<Offset>) -> Missed {
        let by_note = |note: &DeletedLanes| {
            let (table, width) = note.widths.iter().find_map(|table| {
                Some((table, Lanes::new(table.last_offsets.len()).filter(|width| width.refines(lanes))?))
            })?;
            let by_part = |part: usize| match table.last_offsets[part] {
                last if skipped.contains(&Offset(last)) => Missed::Records,
                last if last >= skipped.end.0 || note.before_offset < skipped.end.0 => Missed::Unknown,
                NONE if skipped.start.0 < table.known_from => Missed::Unknown,
                _ => Missed::Nothing,
            };
            lanes.overlapping(slice.into(), width).map(by_part).max()
        };
        let notes = self.notes.read();
        notes.iter().filter_map(by_note).find(|missed| *missed != Missed::Unknown).unwrap_or(Missed::Unknown)
    }
}

fn decode(encoded: &[u8]) -> Option<DeletedLanes> {
    DeletedLanes::decode(encoded).ok().filter(|note| note.format == FORMAT)
}

/// The widths at which to note a topic's deletions. The widest serves for every power of two.
pub(crate) fn widths_to_note(image: &Image, topic: &Topic) -> BTreeSet<Lanes> {
    let widest = Lanes::new(Lanes::MAX).expect("the most lanes are a width");
    let of_lane_topics = image.lanes_of(topic.id).map(|view| view.lanes());
    let widths = of_lane_topics.chain(topic.group_lanes.has_shown.then_some(widest));
    widths
        .filter(|_| image.cluster_version() >= 2)
        .map(|width| if widest.refines(width) { widest } else { width })
        .collect()
}

/// What to do if the effort does not cover the search.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// Go on at the next call.
    MayWait,
    /// Leave the rest unknown.
    Now,
}

/// Notes the lanes' last records before `offset`, and returns how far the log start offset may now advance.
pub(crate) fn note_deletion(
    partition: &Partition,
    widths: &BTreeSet<Lanes>,
    offset: Offset,
    urgency: Urgency,
    effort: &mut Effort,
) -> Offset {
    let deletions = &partition.deletions;
    let start = partition.log_start_offset();
    if widths.is_empty() || offset <= start {
        return offset;
    }
    let mut draft = deletions.draft.lock();
    let can_resume = |note: &DeletedLanes| {
        note.before_offset == offset.0
            || urgency == Urgency::MayWait && (start.0 + 1..offset.0).contains(&note.before_offset)
    };
    let mut note = draft.take().filter(can_resume).unwrap_or_else(|| {
        let table = |width: &Lanes| DeletedLanesAtWidth {
            known_from: offset.0,
            last_offsets: vec![NONE; width.count()],
        };
        DeletedLanes { format: FORMAT, before_offset: offset.0, widths: widths.iter().map(table).collect() }
    });
    match note
        .widths
        .iter_mut()
        .try_fold(true, |done, table| Result::<_>::Ok(search(partition, table, effort)? && done))
    {
        Ok(false) if urgency == Urgency::MayWait => {
            *draft = Some(note);
            return start;
        }
        Ok(_) => {}
        Err(error) => tracing::warn!("cannot tell which lanes of {partition} lose records: {error}"),
    }
    if let Some(earlier) = deletions.notes.read().last() {
        inherit(&mut note, earlier);
    }
    let noted = Offset(note.before_offset);
    deletions.keep(&partition.log, note);
    noted
}

/// Goes back until every lane has a record, or the log starts. Returns false if the effort ran out first, or
/// a download must be awaited.
fn search(partition: &Partition, table: &mut DeletedLanesAtWidth, effort: &mut Effort) -> Result<bool> {
    let log = &partition.log;
    let lanes = Lanes::new(table.last_offsets.len()).expect("the table was made for a width");
    while table.known_from > partition.log_start_offset().0 && table.last_offsets.contains(&NONE) {
        if effort.is_spent() {
            return Ok(false);
        }
        let until = Offset(table.known_from);
        // A step begins again after a download, so it must not need more than the cache is sure to keep.
        let from = match stored::download_start(partition, until - 1) {
            Err(error) if is_downloading(&error) => return Ok(false),
            start => start?.max(until - STEP),
        };
        // An aborted record is no loss.
        let is_decided = until <= log.last_stable_offset(log.high_watermark());
        let isolation = if is_decided { Isolation::Committed } else { Isolation::Uncommitted };
        // A batch that goes past `until` is read only if the range takes it in whole.
        let end =
            if is_decided { log.last_stable_offset(log.high_watermark()) } else { log.high_watermark() };
        let mut found = table.last_offsets.clone();
        let mut at = from;
        while at < until {
            let request = StoredRead {
                offsets: at..end,
                max_bytes: RUN_BYTES / 8,
                min_one_batch: true,
                isolation,
                is_read_once: true,
                reads_ahead: false,
            };
            let (mut read, aborted) = match stored::read(partition, request) {
                Err(error) if is_downloading(&error) => return Ok(false),
                read => read?,
            };
            effort.spend(aborted.drop_from(&mut read.bytes));
            let run = Run::decode(at, read, lanes, MAX_EXPANDED_BATCH_BYTES).map_err(errors::from_batch)?;
            for (last, slice) in found.iter_mut().zip(0..=u8::MAX) {
                *last = run.last_offset(slice, at..until).map_or(*last, |offset| offset.0.max(*last));
            }
            effort.spend(run.bytes);
            at = if run.offsets.end > at { run.offsets.end } else { until };
        }
        *table = DeletedLanesAtWidth { known_from: from.0, last_offsets: found };
    }
    Ok(true)
}

/// Adds what an earlier note says of the lanes that had no record since.
fn inherit(note: &mut DeletedLanes, earlier: &DeletedLanes) {
    for table in note.widths.iter_mut().filter(|table| table.known_from <= earlier.before_offset) {
        let Some(old) = earlier.widths.iter().find(|old| old.last_offsets.len() == table.last_offsets.len())
        else {
            continue;
        };
        table.known_from = table.known_from.min(old.known_from);
        for (last, old_last) in table.last_offsets.iter_mut().zip(&old.last_offsets) {
            *last = (*last).max(*old_last);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of the records below 50, those from 10 on were looked at. The last of lane 0 was at 40, and lane 1 had none.
    const FORMAT_1: &[u8] =
        b"\x08\x01\x10\x32\x1a\x0f\x08\x0a\x12\x0b\x28\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01";

    #[test]
    fn a_note_of_format_1_says_who_missed_a_record() {
        let table = DeletedLanesAtWidth { known_from: 10, last_offsets: vec![40, NONE] };
        let note = DeletedLanes { format: FORMAT, before_offset: 50, widths: vec![table] };
        assert_eq!(note.encode_to_vec(), FORMAT_1);
        let deletions =
            Deletions { notes: RwLock::new(vec![decode(FORMAT_1).unwrap()]), ..Deletions::default() };
        for (width, slice, skipped, expected) in [
            (2, 0, 40..50, Missed::Records),
            (2, 0, 41..50, Missed::Nothing),
            (2, 1, 10..50, Missed::Nothing),
            (2, 1, 9..50, Missed::Unknown),
            (2, 1, 10..60, Missed::Unknown),
            (1, 0, 10..50, Missed::Records),
            (3, 0, 10..50, Missed::Unknown),
        ] {
            let missed = deletions.missed(
                Lanes::new(width).unwrap(),
                slice,
                Offset(skipped.start)..Offset(skipped.end),
            );
            assert_eq!(missed, expected, "lane {slice} of {width} over {skipped:?}");
        }
    }
}
