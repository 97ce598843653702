//! Makes appends durable: each log in place, or many small writes at once through the journal.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_record::Offset;

use crate::error::{Result, StoreError};
use crate::index::Mark;
use crate::journal::{Frame, JournalError};
use crate::segment::{Segment, Span};
use crate::{Log, LogId, Store};

/// A sync with more than this to journal writes several frames, which bounds its memory.
const FRAME_BYTES: usize = 8 << 20;

/// A log that [`Store::sync`] could not make durable.
#[derive(Clone, Debug)]
pub struct SyncFailure {
    pub log: LogId,
    /// [`StoreError::Offline`], unless the process was out of file descriptors. Only then may the sync
    /// be tried again.
    pub error: StoreError,
}

impl Store {
    /// Makes everything that was appended to `logs` before the call durable, and advances their synced
    /// offsets. Returns the logs for which it failed.
    pub fn sync(&self, logs: &[Arc<Log>]) -> Vec<SyncFailure> {
        let (options, _no_truncation) = (&self.root.options, self.syncing.lock());
        let mut failures = Vec::new();
        let mut fail = |log: &Log, error| failures.push(SyncFailure { log: log.id(), error });
        let (mut small, mut in_place) = (Vec::new(), Vec::new());
        for log in logs {
            if let Err(error) = log.check_online() {
                fail(log, error);
                continue;
            }
            let spans = log.unsynced();
            match spans.iter().map(Span::len).sum() {
                0 => {}
                // Recovery would take journal entries beyond a gap for signs of damage.
                bytes if bytes <= options.journal_max_write_bytes && !log.awaits_checkpoint() => {
                    small.push((&**log, spans))
                }
                _ => in_place.push(&**log),
            }
        }
        if small.len() < options.journal_min_logs {
            in_place.extend(small.drain(..).map(|(log, _)| log));
        }

        // The disk works on these while the journal is written.
        if in_place.len() + small.len() > 1 {
            in_place.iter().for_each(|log| log.start_flush());
        }
        let mut small = small.into_iter().peekable();
        while small.peek().is_some() {
            let (mut frame, mut members) = (Frame::default(), Vec::new());
            while let Some((log, spans)) = small.next_if(|_| frame.data_len() < FRAME_BYTES) {
                match log.copy_into(&mut frame, &spans) {
                    Ok(()) => members.push((log, spans)),
                    Err(error) => fail(log, error),
                }
            }
            let committed = self.journal.lock().commit(&frame);
            if committed.is_ok() {
                let mark = |(log, spans): &(&Log, Vec<Span>)| Some((log.serial, spans.last()?.end.offset));
                self.root.sync_marks.record(members.iter().filter_map(mark));
            }
            for (log, spans) in members {
                match &committed {
                    Ok(()) => log.set_synced(&spans),
                    Err(JournalError::NotWritten) => in_place.push(log),
                    Err(JournalError::SyncFailed(error)) => fail(log, log.fail(error.clone())),
                }
            }
        }
        for (log, flushed) in in_place.iter().zip(self.root.overlap(&in_place, |log| log.flush())) {
            if let Err(error) = flushed {
                fail(log, error);
            }
        }
        failures
    }
}

impl Log {
    /// What is not durable yet, oldest first.
    fn unsynced(&self) -> Vec<Span> {
        let mut spans = Vec::new();
        for segment in self.segments.read().iter().rev() {
            let state = segment.state.read();
            if state.synced.position < state.end.position {
                spans.push(Span { segment: segment.clone(), start: state.synced, end: state.end });
            }
            if state.synced.position > 0 {
                break;
            }
        }
        spans.reverse();
        spans
    }

    /// The segments whose files are not durable up to their ends, oldest first.
    fn unflushed(&self) -> Vec<(Arc<Segment>, Mark)> {
        let mut segments = Vec::new();
        for segment in self.segments.read().iter().rev() {
            let state = segment.state.read();
            if state.flushed < state.end.position {
                segments.push((segment.clone(), state.end));
            }
            if state.flushed > 0 {
                break;
            }
        }
        segments.reverse();
        segments
    }

    /// Reads the spans back from the page cache, which spares appends from keeping a copy.
    fn copy_into(&self, frame: &mut Frame, spans: &[Span]) -> Result<()> {
        // Recovery takes a journal entry whose log has no directory for a deleted log's.
        self.sync_creation().map_err(|error| self.fail(error))?;
        for span in spans {
            match span.read() {
                Ok(bytes) => frame.push(self.serial, span.segment.id.base, span.start.position, bytes),
                // Only a segment that has been flushed leaves a log that is online.
                Err(_) if span.segment.is_retired() => self.check_online()?,
                Err(error) => return Err(self.fail(error)),
            }
        }
        Ok(())
    }

    fn set_synced(&self, spans: &[Span]) {
        for span in spans {
            assert!(span.end.offset <= self.end_offset(), "{self:?} was synced past its end");
            span.segment.state.write().set_synced(span.end);
            self.synced.raise(span.end.offset);
        }
    }

    pub(crate) fn sync_creation(&self) -> Result<()> {
        let change = self.unsynced_creation.load(SeqCst);
        if change > 0 {
            self.root.sync_through(change)?;
            self.unsynced_creation.store(0, SeqCst);
        }
        Ok(())
    }

    /// Starts the writes that [`flush`](Self::flush) waits for.
    pub(crate) fn start_flush(&self) {
        self.unflushed().iter().for_each(|(segment, _)| segment.file.start_sync());
    }

    /// Makes the segment files durable, so that nothing appended so far depends on the journal.
    pub(crate) fn flush(&self) -> Result<()> {
        let _alone = self.flushing.lock();
        self.check_online()?;
        let segments = self.unflushed();
        let has_unsynced_epochs = self.has_unsynced_epochs.swap(false, SeqCst);
        let sync = || {
            segments.iter().try_for_each(|(segment, _)| segment.file.sync())?;
            if has_unsynced_epochs || segments.iter().any(|(segment, _)| segment.state.read().flushed == 0) {
                self.root.sync_dir(self.dir())?;
                self.sync_creation()?;
            }
            Ok(())
        };
        sync().map_err(|error| {
            self.has_unsynced_epochs.fetch_or(has_unsynced_epochs, SeqCst);
            self.fail(error)
        })?;
        if let Some((_, end)) = segments.last() {
            self.record_sync_mark(end.offset);
        }
        for (segment, end) in segments {
            assert!(end.offset <= self.end_offset(), "{self:?} was synced past its end");
            // In this order, whoever finds nothing left to sync also finds the offset advanced.
            self.synced.raise(end.offset);
            segment.state.write().set_flushed(end);
            self.stir();
        }
        Ok(())
    }

    /// Notes that the log is durable before `offset`, unless recovery could not yet read that far.
    pub(crate) fn record_sync_mark(&self, offset: Offset) {
        if !self.awaits_checkpoint() {
            self.root.sync_marks.record([(self.serial, offset)]);
        }
    }

    /// Makes a change to the log's directory durable.
    pub(crate) fn sync_dir(&self) -> Result<()> {
        let _alone = self.flushing.lock();
        self.check_online()?;
        self.root.sync_dir(self.dir()).map_err(|error| self.fail(error))
    }
}
