//! The empty file whose name is the log start offset.

use anabranch_record::Offset;
use parking_lot::Mutex;

use crate::error::{Context, Result};
use crate::layout::LogFile;
use crate::log::flush;
use crate::{Log, StoreError};

#[derive(Debug, Default)]
pub(crate) struct StartFile {
    /// Whether the file exists. Held across a change of the log start offset.
    exists: Mutex<bool>,
}

impl StartFile {
    /// Notes that recovery found the file.
    pub(crate) fn set_exists(&self) {
        *self.exists.lock() = true;
    }

    /// Durably advances the log start offset to `offset`, unless it is there already, and returns it.
    pub(crate) fn advance(&self, log: &Log, offset: Offset) -> Result<Offset> {
        let mut has_file = self.exists.lock();
        log.check_online()?;
        let start = log.log_start_offset();
        let high_watermark = log.high_watermark();
        if offset > high_watermark {
            return Err(StoreError::BeyondHighWatermark { offset, high_watermark });
        }
        if offset <= start {
            return Ok(start);
        }
        // Otherwise a power failure could leave the log ending before its start.
        if offset > log.synced_offset() {
            flush::flush(log)?;
        }
        let [old, new] = [start, offset].map(|offset| log.dir().join(LogFile::Start(offset).name()));
        if std::mem::take(&mut *has_file) {
            log.env.disk.rename(&old, &new).context("rename", &old)?;
        } else {
            log.env.disk.create(&new).context("create", &new)?;
        }
        flush::sync_dir(log)?;
        *has_file = true;
        log.offsets.advance_log_start(offset);
        log.mark_changed();
        log.mark_dirty();
        Ok(offset)
    }
}
