//! Appends as the leader: validates batches, assigns their offsets, and writes them in one call.

use anabranch_record::{BatchHeader, LeaderEpoch, Marker, Offset, ValidBatch};

use crate::error::Result;
use crate::producer::validator::AppendValidator;
use crate::{AppendError, Log};

/// Who appends, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AppendContext {
    pub leader_epoch: LeaderEpoch,
    pub now_ms: i64,
    /// The epoch of a writer that claims partitions. It is refused if the log holds a higher claim.
    pub writer_epoch: Option<i32>,
}

/// Where a batch is in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    pub base_offset: Offset,
    pub last_offset: Offset,
    /// The batch was a retry, and these are the original's offsets. The original may not be synced yet.
    pub duplicate: bool,
    /// The records' timestamp, if the log set it.
    pub log_append_time: Option<i64>,
}

fn assign_header(
    batch: &ValidBatch,
    base_offset: Offset,
    context: AppendContext,
    log_append_time: bool,
) -> BatchHeader {
    let mut header = BatchHeader { base_offset, leader_epoch: context.leader_epoch, ..*batch.header() };
    if log_append_time {
        header.attributes |= BatchHeader::LOG_APPEND_TIME;
        header.max_timestamp = context.now_ms;
        header.update_crc(batch.body());
    }
    header
}
/// Implements [`Log::append`].
pub(crate) fn append(
    log: &Log,
    batches: &[ValidBatch],
    context: AppendContext,
) -> Vec<Result<Appended, AppendError>> {
    let mut writer = log.writer.lock();
    if let Err(error) = check_writable(log, context.leader_epoch) {
        return vec![Err(error); batches.len()];
    }
    let config = log.config();
    let old_end = log.log_end_offset();
    let mut next = old_end;
    let transactions = log.transactions.read();
    let mut validator = AppendValidator::new(writer.producers(), &transactions, batches.len());
    let mut accepted = Vec::with_capacity(batches.len());
    let validate = |batch| {
        let header = assign_header(batch, next, context, config.log_append_time);
        let appended = match Marker::parse(&header, ValidBatch::body(batch)) {
            Some(marker) => validator.validate_marker(header, &marker)?,
            None => validator.validate(header, context.writer_epoch)?,
        };
        if !appended.duplicate {
            next = header.next_offset();
            accepted.push(batch);
        }
        Ok(appended)
    };
    let mut results: Vec<_> = batches.iter().map(validate).collect();
    let headers = validator.into_accepted();
    drop(transactions);
    if headers.is_empty() {
        return results;
    }

    let bodies: Vec<_> = accepted.iter().map(|batch| batch.body()).collect();
    let bytes: u64 = headers.iter().map(|header| header.size() as u64).sum();
    let mut segment = log.segments.active();
    if segment.size() + bytes > config.segment_bytes {
        segment = writer.roll(log);
    }
    match writer.write(log, &segment, &headers, &bodies) {
        Ok(()) => {
            log.hold_for_sync(&headers, accepted.iter().map(|batch| batch.bytes().slice_ref(batch.body())));
            writer.publish(log, &segment, &headers, &bodies, Some(context.now_ms));
        }
        Err(error) => {
            let unwritten = results.iter_mut().filter(|r| r.as_ref().is_ok_and(|r| r.base_offset >= old_end));
            unwritten.for_each(|result| *result = Err(error.clone()));
        }
    }
    results
}

pub(crate) fn check_writable(log: &Log, got: LeaderEpoch) -> Result<(), AppendError> {
    if let Some(reason) = log.offline_reason() {
        return Err(AppendError::Offline(reason));
    }
    match log.latest_epoch() {
        Some(current) if got < current => Err(AppendError::StaleLeaderEpoch { current, got }),
        _ => Ok(()),
    }
}
