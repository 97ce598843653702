//! A few bytes that the log's owner keeps about the records before the log start offset.

use std::io::IoSlice;
use std::path::PathBuf;

use crate::Log;
use crate::codec::{Decoder, put_checksum};
use crate::error::{Context, Result};
use crate::layout::START_NOTE;
use crate::log::flush;

const MAX_NOTE_BYTES: usize = 1 << 20;

impl Log {
    /// The note that was stored last. It is absent if there is none, or it cannot be read whole.
    pub fn start_note(&self) -> Option<Vec<u8>> {
        let file = self.env.disk.open(&self.start_note_path()).ok()?;
        let bytes = file.read_at(0, (file.size().ok()? as usize).min(MAX_NOTE_BYTES)).ok()?;
        Some(Decoder::checked(&bytes)?.0.to_vec())
    }

    /// Durably replaces the note. A crash or an error may leave the log with none. Make one call at a time.
    pub fn set_start_note(&self, note: &[u8]) -> Result<()> {
        self.check_online()?;
        let path = self.start_note_path();
        let mut bytes = note.to_vec();
        put_checksum(&mut bytes, 0);
        let file = self.env.disk.create(&path).context("create", &path)?;
        file.write_at(0, &mut [IoSlice::new(&bytes)]).context("write", &path)?;
        file.truncate(bytes.len() as u64).context("truncate", &path)?;
        file.sync().context("sync", &path)?;
        flush::sync_dir(self)
    }

    fn start_note_path(&self) -> PathBuf {
        self.dir().join(START_NOTE)
    }
}
