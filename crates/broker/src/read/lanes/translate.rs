//! Carries a group's offsets in a partition from one width to another.

use std::sync::Arc;

use anabranch_api::internal::{RecordCount, Translation};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_record::{Lanes, MAX_EXPANDED_BATCH_BYTES, Offset};

use super::Lane;
use super::run::{RUN_BYTES, Run};
use crate::partition::Partition;
use crate::read::stored::{self, StoredRead};
use crate::read::{Effort, Isolation};
use crate::remote::is_downloading;
use crate::{Replicas, errors};

/// A group's place in each lane of one width.
pub(super) struct Places<'a> {
    pub(super) lanes: Lanes,
    pub(super) offsets: &'a [i64],
}

/// Each new lane starts at the first unread record of the old lanes that share keys with it. Also returns how many
/// records the group would then read again.
pub(in crate::read) fn translate(
    replicas: &Replicas,
    partition: &Arc<Partition>,
    translation: &Translation,
    high_watermark: Offset,
    effort: &mut Effort,
) -> Result<(Vec<i64>, RecordCount)> {
    let invalid = || Error::new(ErrorCode::InvalidRequest, "a partition has from 1 to 256 lanes");
    let old = Places {
        lanes: Lanes::new(translation.old_offsets.len()).ok_or_else(invalid)?,
        offsets: &translation.old_offsets,
    };
    let lanes = Lanes::new(translation.new_width).ok_or_else(invalid)?;
    let is_exact = lanes.refines(old.lanes);
    let start = partition.log_start_offset().0;
    let mut unread: Vec<_> =
        old.offsets.iter().map(|offset| if *offset < 0 { start } else { *offset }).collect();
    for (offset, slice) in unread.iter_mut().zip(0..=u8::MAX).filter(|_| !is_exact) {
        let lane = Lane::of_partition(replicas, partition.clone(), old.lanes, slice)?;
        let next = lane.find(Offset(*offset)..high_watermark, i64::MIN, effort)?;
        *offset = next.map_or(high_watermark, |(next, _)| next).0.max(*offset);
    }
    let lowest = |slice| lanes.overlapping(slice, old.lanes).map(|other| unread[other]).min();
    let offsets: Vec<_> = (0..lanes.count()).filter_map(lowest).collect();
    let repeats = if is_exact {
        RecordCount::default()
    } else {
        let new = Places { lanes, offsets: &offsets };
        count_repeats(partition, &old, &new, high_watermark, translation.count_up_to, effort)?
    };
    Ok((offsets, repeats))
}

/// How many records are behind the group in `old`, and ahead of it in `new`. What is not scanned is taken to be spread
/// evenly over the lanes.
pub(super) fn count_repeats(
    partition: &Partition,
    old: &Places<'_>,
    new: &Places<'_>,
    high_watermark: Offset,
    enough: i64,
    effort: &mut Effort,
) -> Result<RecordCount> {
    let until = Offset(old.offsets.iter().copied().fold(0, i64::max)).min(high_watermark);
    let mut at = Offset(new.offsets.iter().copied().fold(i64::MAX, i64::min));
    let mut records = 0;
    loop {
        at = at.max(partition.log_start_offset());
        if at >= until || records >= enough || effort.is_spent() {
            break;
        }
        let request = StoredRead {
            offsets: at..high_watermark,
            max_bytes: RUN_BYTES,
            min_one_batch: true,
            isolation: Isolation::Uncommitted,
            is_read_once: false,
            reads_ahead: false,
        };
        let (read, _) = match stored::read(partition, request) {
            Err(error) if is_downloading(&error) => break,
            read => read?,
        };
        let run = Run::decode(at, read, new.lanes, MAX_EXPANDED_BATCH_BYTES).map_err(errors::from_batch)?;
        for (from, slice) in new.offsets.iter().zip(0..=u8::MAX) {
            let ahead = run.lane(slice, at.max(Offset(*from))..until).map(|(_, record)| record);
            let was_read =
                |key, offset: Offset| offset.0 < old.offsets[usize::from(old.lanes.slice_of(key, offset))];
            records += ahead.filter(|record| was_read(record.key, record.offset)).count() as i64;
        }
        effort.spend(run.bytes);
        at = if run.offsets.end > at { run.offsets.end } else { until };
    }
    let pairs = (0..new.lanes.count())
        .flat_map(|slice| new.lanes.overlapping(slice, old.lanes).map(move |other| (slice, other)));
    let mut unscanned = 0.0;
    let mut pair_count = 0.0;
    for (slice, other) in pairs {
        unscanned +=
            (Offset(old.offsets[other]).min(until) - at.max(Offset(new.offsets[slice]))).max(0) as f64;
        pair_count += 1.0;
    }
    Ok(RecordCount { records: records + (unscanned / pair_count).ceil() as i64, estimated: unscanned > 0.0 })
}
