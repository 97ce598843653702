//! Makes appends durable: each log in place, or many small writes at once through the journal.

use std::sync::Arc;

use anabranch_record::batches;

use crate::durability::journal::{Frame, JournalError};
use crate::error::Result;
use crate::log::flush;
use crate::log::parts::unsynced_batches::HeldBatch;
use crate::segment::Span;
use crate::{Log, LogId, Store, StoreError};

/// A sync with more than this to journal writes several frames, which bounds its memory.
const FRAME_BYTES: usize = 2 << 20;

/// A log that [`Store::sync`] could not make durable.
#[derive(Clone, Debug)]
pub struct SyncFailure {
    pub log: LogId,
    /// [`StoreError::Offline`], unless the process was out of file descriptors. Only then may the sync
    /// be tried again.
    pub error: StoreError,
}

/// Implements [`Store::sync`].
pub(crate) fn sync(store: &Store, logs: &[Arc<Log>]) -> Vec<SyncFailure> {
    let options = &store.env.options;
    let _no_truncation = store.syncing.read();
    let mut failures = Vec::new();
    let mut fail = |log: &Log, error| failures.push(SyncFailure { log: log.id(), error });
    let mut small = Vec::new();
    let mut in_place = Vec::new();
    for log in logs {
        if let Err(error) = log.check_online() {
            fail(log, error);
            continue;
        }
        let spans = log.segments.unsynced();
        if !fits_journal(log, &spans) {
            in_place.push(&**log);
        } else if !spans.is_empty() {
            small.push((&**log, spans));
        }
    }
    if small.len() < options.journal_min_logs {
        in_place.extend(small.drain(..).map(|(log, _)| log));
    }

    // The disk works on these while the journal is written.
    if in_place.len() + small.len() > 1 {
        in_place.iter().for_each(|log| flush::start_flush(log));
    }
    let mut small = small.into_iter().peekable();
    while small.peek().is_some() {
        let mut frame = Frame::default();
        let mut members = Vec::new();
        while let Some((log, spans)) = small.next_if(|_| frame.data_len() < FRAME_BYTES) {
            match copy_to_frame(log, &mut frame, &spans) {
                Ok(()) => members.push((log, spans)),
                Err(error) => fail(log, error),
            }
        }
        let committed = store.journal.lock().commit(&frame);
        if committed.is_ok() {
            let mark = |(log, spans): &(&Log, Vec<Span>)| Some((log.serial, spans.last()?.end.offset));
            store.env.sync_marks.record(members.iter().filter_map(mark));
        }
        for (log, spans) in members {
            match &committed {
                Ok(()) => set_synced(log, &spans),
                Err(JournalError::NotWritten) => in_place.push(log),
                Err(JournalError::SyncFailed(error)) => fail(log, log.fail(error.clone())),
            }
        }
    }
    failures.extend(flush_each(store, &in_place));
    failures
}

/// Implements [`Store::flush`].
pub(crate) fn flush_in_place(store: &Store, logs: &[Arc<Log>]) -> Vec<SyncFailure> {
    let _no_truncation = store.syncing.read();
    let logs: Vec<_> = logs.iter().map(Arc::as_ref).collect();
    if logs.len() > 1 {
        logs.iter().for_each(|log| flush::start_flush(log));
    }
    flush_each(store, &logs)
}

fn flush_each(store: &Store, logs: &[&Log]) -> Vec<SyncFailure> {
    let outcomes = logs.iter().zip(store.env.overlap(logs, |log| flush::flush(log)));
    outcomes.filter_map(|(log, flushed)| Some(SyncFailure { log: log.id(), error: flushed.err()? })).collect()
}

/// Whether a log's unsynced spans are for the journal.
pub(crate) fn fits_journal(log: &Log, spans: &[Span]) -> bool {
    let bytes: u64 = spans.iter().map(Span::len).sum();
    // Recovery would take journal entries beyond a gap for signs of damage.
    bytes == 0 || bytes <= log.env.options.journal_max_write_bytes && !log.awaits_checkpoint()
}

fn copy_to_frame(log: &Log, frame: &mut Frame, spans: &[Span]) -> Result<()> {
    // Recovery takes a journal entry whose log has no directory for a deleted log's.
    log.dir.sync_creation(&log.env).map_err(|error| log.fail(error))?;
    for span in spans {
        match log.unsynced.take(span).map_or_else(|| read_back(span), Ok) {
            Ok(batches) => frame.push(log.serial, span.segment.id.base, span.start.position, batches),
            // While a log is online, a segment is removed only after it was flushed, so there is nothing to journal.
            Err(_) if span.segment.is_retired() => log.check_online()?,
            Err(error) => return Err(log.fail(error)),
        }
    }
    Ok(())
}

fn read_back(span: &Span) -> Result<Vec<HeldBatch>> {
    let bytes = span.read()?;
    Ok(batches(&bytes).flatten().map(|batch| (*batch.header(), bytes.slice_ref(batch.body()))).collect())
}

fn set_synced(log: &Log, spans: &[Span]) {
    for span in spans {
        assert!(span.end.offset <= log.log_end_offset(), "{log:?} was synced past its end");
        span.segment.state.write().set_synced(span.end);
        log.offsets.advance_synced(span.end.offset);
    }
}
