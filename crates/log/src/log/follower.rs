//! Appends as a follower, and transfers the producer state that a leader's batches no longer show.

use anabranch_record::{LeaderEpoch, Offset, batches};
use bytes::{BufMut, Bytes};

use crate::codec::Decoder;
use crate::error::Result;
use crate::layout::SegmentId;
use crate::log::append;
use crate::producer::state::ProducerStateManager;
use crate::producer::transactions::Markers;
use crate::{AppendError, Log};

/// Implements [`Log::append_as_follower`].
pub(crate) fn append_as_follower(
    log: &Log,
    bytes: &[u8],
    epochs: &[(LeaderEpoch, Offset)],
    now_ms: i64,
) -> Result<(), AppendError> {
    let invalid = |cause: &dyn std::fmt::Display| AppendError::Io(format!("the leader sent {cause}").into());
    let mut writer = log.writer.lock();
    append::check_writable(log, LeaderEpoch(i32::MAX))?;
    let mut next = log.log_end_offset();
    let mut epoch = log.latest_epoch();
    let mut has_gap = false;
    let mut headers = Vec::new();
    let mut bodies = Vec::new();
    for batch in batches(bytes) {
        let batch =
            batch.and_then(|batch| batch.verify_crc().map(|()| batch)).map_err(|error| invalid(&error))?;
        let header = *batch.header();
        if header.base_offset < next || Some(header.leader_epoch) < epoch {
            return Err(invalid(&format_args!(
                "a batch at {} that does not follow {next}",
                header.base_offset
            )));
        }
        has_gap |= header.base_offset > next;
        next = header.next_offset();
        epoch = Some(header.leader_epoch);
        headers.push(header);
        bodies.push(batch.body());
    }
    if headers.is_empty() {
        return Ok(());
    }
    // Recovery stops at a gap. The request comes before the write, so that no sync journals these bytes or records a
    // sync mark for them.
    if has_gap {
        log.checkpoint.request(&log.env, log.id());
    }
    let mut segment = log.segments.active();
    if segment.size() + bytes.len() as u64 > log.config().segment_bytes {
        segment = writer.roll(log);
    }
    writer.write(log, &segment, &headers, &bodies)?;
    log.leader_epochs.write().extend(epochs, next);
    log.hold_for_sync(&headers, bodies.iter().copied().map(Bytes::copy_from_slice));
    writer.publish(log, &segment, &headers, &bodies, Some(now_ms));
    Ok(())
}

/// Implements [`Log::start_at`].
pub(crate) fn start_at(
    log: &Log,
    offset: Offset,
    epochs: &[(LeaderEpoch, Offset)],
) -> Result<(), AppendError> {
    let mut writer = log.writer.lock();
    append::check_writable(log, LeaderEpoch(i32::MAX))?;
    assert_eq!(log.log_end_offset(), Offset::ZERO, "only an empty log can begin elsewhere");
    let created = writer.create_dir(log).and_then(|()| log.dir.sync_creation(&log.env));
    created.map_err(|error| AppendError::Io(error.to_string().into()))?;
    log.checkpoint.request(&log.env, log.id());
    log.segments.reset(log.new_segment(SegmentId::appended(offset)));
    log.leader_epochs.write().extend(epochs, offset);
    log.offsets.start_at(offset);
    log.set_high_watermark(offset);
    Ok(())
}

/// Implements [`Log::producer_snapshot`].
pub(crate) fn producer_snapshot(log: &Log) -> (Offset, Vec<u8>) {
    let writer = log.writer.lock();
    let mut out = Vec::new();
    out.put_i64(log.tombstones_removed_before().0);
    writer.producers().encode(&mut out);
    log.transactions.read().markers().encode(&mut out);
    (log.log_end_offset(), out)
}

/// Implements [`Log::merge_producer_snapshot`].
pub(crate) fn merge_producer_snapshot(log: &Log, snapshot: &[u8]) -> Result<(), AppendError> {
    let from = &mut Decoder(snapshot);
    let unreadable = || AppendError::Io("the leader's state is unreadable".into());
    let removed_before = from.offset().ok_or_else(unreadable)?;
    let producers = ProducerStateManager::decode(from).ok_or_else(unreadable)?;
    let markers = Markers::decode(from).ok_or_else(unreadable)?;
    let mut writer = log.writer.lock();
    let has_new_markers = log.transactions.write().merge(markers);
    let has_new_producers = writer.producers_mut().merge(producers);
    let has_new_removals = log.cleaner.note_removed_before(removed_before);
    if has_new_markers || has_new_producers || has_new_removals {
        log.checkpoint.request(&log.env, log.id());
    }
    // A leader that was truncated to nothing still has producer state. A checkpoint leaves out a log that has no
    // directory, so create one.
    if log.awaits_checkpoint() {
        writer.create_dir(log).map_err(|error| AppendError::Io(error.to_string().into()))?;
    }
    Ok(())
}
