//! Appends as the leader of a mirrored partition, whose batches come with their offsets.

use anabranch_record::{BatchHeader, Offset};
use bytes::Bytes;

use crate::log::append;
use crate::{AppendError, Log};

impl Log {
    /// Appends batches, each as its header and the bytes after that, with no check on their producers. They must be of
    /// one leader epoch, and follow the log's end without a gap: see [`anabranch_record::gap_fillers`].
    pub fn append_mirrored(&self, batches: &[(BatchHeader, Bytes)], now_ms: i64) -> Result<(), AppendError> {
        let Some((first, _)) = batches.first() else { return Ok(()) };
        let mut writer = self.writer.lock();
        append::check_writable(self, first.leader_epoch)?;
        let mut next = self.log_end_offset();
        for (header, _) in batches {
            assert_eq!(header.base_offset, next, "a mirrored batch must follow the end of {self:?}");
            next = header.next_offset();
        }

        let headers: Vec<_> = batches.iter().map(|(header, _)| *header).collect();
        let bodies: Vec<_> = batches.iter().map(|(_, body)| &body[..]).collect();
        let bytes: u64 = headers.iter().map(|header| header.size() as u64).sum();
        let mut segment = self.segments.active();
        if segment.size() + bytes > self.config().segment_bytes {
            segment = writer.roll(self);
        }
        writer.write(self, &segment, &headers, &bodies)?;
        self.hold_for_sync(&headers, batches.iter().map(|(_, body)| body.clone()));
        writer.publish(self, &segment, &headers, &bodies, Some(now_ms));
        Ok(())
    }

    /// Forgets the producers' batches and markers before `offset`, which were another cluster's. Following a leader and
    /// recovery bring that state back, so call it each time before the log takes appends as a leader.
    pub fn forget_producers_before(&self, offset: Offset) {
        let mut writer = self.writer.lock();
        let forgot_batches = writer.producers_mut().retain_batches(|batch| batch >= offset);
        let forgot_markers = self.transactions.write().forget_markers_before(offset);
        if forgot_batches || forgot_markers {
            self.mark_dirty();
        }
    }

    /// The clock at the last append, if that is known.
    pub fn last_append_ms(&self) -> Option<i64> {
        let segments = self.segments.read();
        segments.iter().rfind(|segment| segment.size() > 0)?.state.read().last_append_ms
    }

    /// Whether a transaction has a record in the log, and no marker.
    pub fn has_open_transaction(&self) -> bool {
        self.transactions.read().first_unstable_offset(Offset::MAX).is_some()
    }
}
