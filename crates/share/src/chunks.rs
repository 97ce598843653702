//! Unfinished records as they are stored: a `ShareChunk` for each stretch of offsets that has any.

use anabranch_api::internal::{DeadLetterCause, ShareChunk, ShareRun};
use anabranch_api::{Error, ErrorCode, Result};
use bytes::Bytes;
use prost::Message;

use crate::unfinished::{Entry, Unfinished};

const OFFSETS_PER_CHUNK: i64 = 1024;

pub(crate) fn index_of(offset: i64) -> i64 {
    offset / OFFSETS_PER_CHUNK
}

pub(crate) fn encode(index: i64, records: &Unfinished) -> Bytes {
    let mut runs: Vec<ShareRun> = Vec::new();
    let mut next_offset = index * OFFSETS_PER_CHUNK;
    for entry in records.from(next_offset).take_while(|entry| index_of(entry.offset) == index) {
        let run = ShareRun {
            gap: (entry.offset - next_offset) as u32,
            more: 0,
            delivery_count: entry.delivery_count.into(),
            // A record that was never delivered has only the time in its header, which is read again.
            retry_at_ms: if entry.delivery_count > 0 { entry.due_ms } else { 0 },
            dead_letter_cause: entry.dead_letter_cause.into(),
        };
        match runs.last_mut() {
            Some(last) if run == (ShareRun { gap: 0, more: 0, ..*last }) => last.more += 1,
            _ => runs.push(run),
        }
        next_offset = entry.offset + 1;
    }
    ShareChunk { runs }.encode_to_vec().into()
}

pub(crate) fn decode(index: i64, bytes: &[u8]) -> Result<Vec<Entry>> {
    let unreadable = |why: &dyn std::fmt::Display| {
        Error::new(ErrorCode::Internal, format!("cannot read chunk {index} of the stored state: {why}"))
    };
    if !(0..index_of(i64::MAX)).contains(&index) {
        return Err(unreadable(&"no offset is in it"));
    }
    let mut entries = Vec::new();
    let mut next_offset = index * OFFSETS_PER_CHUNK;
    for run in ShareChunk::decode(bytes).map_err(|error| unreadable(&error))?.runs {
        let first = next_offset.saturating_add(run.gap.into());
        let last = first.saturating_add(run.more.into());
        if index_of(last) != index {
            return Err(unreadable(&"a run goes past its end"));
        }
        let cause = DeadLetterCause::try_from(run.dead_letter_cause).map_err(|error| unreadable(&error))?;
        for offset in first..=last {
            let mut entry = Entry::unread(offset);
            entry.delivery_count = run.delivery_count.try_into().unwrap_or(u16::MAX);
            entry.due_ms = run.retry_at_ms;
            entry.dead_letter_cause = cause;
            entries.push(entry);
        }
        next_offset = last + 1;
    }
    Ok(entries)
}
