//! Keeps writes away from a full disk, since sled does not survive a failed one.

use std::io;
use std::sync::Arc;

use anabranch_api::{Error, ErrorCode, Result};

/// What sled may write beside a change: a new segment, and the pages that it moves there.
const SLACK_BYTES: u64 = 1 << 20;

/// The free space of the data directory's disk.
#[derive(Clone)]
pub(crate) struct Space(Arc<dyn Fn(u64) -> io::Result<u64> + Send + Sync>);

impl Space {
    /// `make_room` tries to have that many bytes free, and returns how many are. It may block.
    pub(crate) fn new(make_room: impl Fn(u64) -> io::Result<u64> + Send + Sync + 'static) -> Self {
        Self(Arc::new(make_room))
    }

    /// For a write that Raft has decided on, and that is tried whatever the outcome. It blocks.
    pub(super) fn try_make_room(&self) {
        if let Err(error) = (self.0)(SLACK_BYTES) {
            tracing::warn!("cannot make room on the metadata disk: {error}");
        }
    }

    /// Makes room for `bytes`, or refuses.
    pub(super) async fn require(&self, bytes: usize) -> Result<()> {
        // sled writes a value again each time that it merges or splits the page that holds it.
        let needed = SLACK_BYTES + 4 * bytes as u64;
        let make_room = self.0.clone();
        let free = super::blocking(move || make_room(needed)).await.map_err(|error| {
            Error::new(ErrorCode::StorageFailed, format!("cannot make room on the metadata disk: {error}"))
        })?;
        if free < needed {
            let message = format!(
                "the metadata service's disk is full: {free} bytes are free and {needed} are needed; free some space"
            );
            return Err(Error::new(ErrorCode::DiskFull, message));
        }
        Ok(())
    }
}
