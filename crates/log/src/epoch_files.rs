//! Empty files that say where each leader epoch starts, until a checkpoint does. A batch's checksum leaves its epoch
//! out, so recovery has nothing else to check that against.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_record::{BatchHeader, LeaderEpoch, Offset};

use crate::Log;
use crate::error::{Context, Result};
use crate::layout::LogFile;

/// The files that a log's directory may have.
#[derive(Debug, Default)]
pub(crate) struct EpochFiles(BTreeSet<(Offset, LeaderEpoch)>);

impl EpochFiles {
    pub(crate) fn among<'a>(files: impl Iterator<Item = &'a LogFile>) -> Self {
        let start = |file: &LogFile| match file {
            LogFile::Epoch(offset, epoch) => Some((*offset, *epoch)),
            _ => None,
        };
        Self(files.filter_map(start).collect())
    }

    /// Whether this is the epoch that a batch was written with, after one of the `latest`.
    pub(crate) fn vouch_for(&self, batch: &BatchHeader, latest: Option<LeaderEpoch>) -> bool {
        let offset = batch.base_offset;
        let starts_epoch =
            self.0.range((offset, LeaderEpoch(i32::MIN))..).next().is_some_and(|(start, _)| *start == offset);
        if starts_epoch {
            self.0.contains(&(offset, batch.leader_epoch))
        } else {
            batch.leader_epoch == latest.unwrap_or(FIRST_EPOCH)
        }
    }
}

/// It needs no file, so a new partition has none.
const FIRST_EPOCH: LeaderEpoch = LeaderEpoch(0);

impl Log {
    /// Records the epochs that start among batches which are about to be written.
    pub(crate) fn record_epochs(&self, files: &mut EpochFiles, headers: &[BatchHeader]) -> Result<()> {
        // A failed write, a truncation or recovery may have left some beyond the end.
        let end = self.end_offset();
        self.remove_epoch_files(files, |start| start >= end)?;
        let mut latest = self.latest_epoch().unwrap_or(FIRST_EPOCH);
        for header in headers {
            if std::mem::replace(&mut latest, header.leader_epoch) != header.leader_epoch {
                let path = self.dir().join(LogFile::Epoch(header.base_offset, latest).name());
                files.0.insert((header.base_offset, latest));
                self.root.disk.create(&path).context("create", &path)?;
                self.has_unsynced_epochs.store(true, SeqCst);
            }
        }
        Ok(())
    }

    pub(crate) fn remove_epoch_files(
        &self,
        files: &mut EpochFiles,
        is_spent: impl Fn(Offset) -> bool,
    ) -> Result<()> {
        while let Some(&(start, epoch)) = files.0.iter().find(|(start, _)| is_spent(*start)) {
            self.root.remove_file(&self.dir().join(LogFile::Epoch(start, epoch).name()))?;
            self.has_unsynced_epochs.store(true, SeqCst);
            files.0.remove(&(start, epoch));
        }
        Ok(())
    }
}
