//! Empty files that say where each leader epoch starts, until a checkpoint does. A batch's checksum leaves its epoch
//! out, so recovery has nothing else to check that against.

use std::collections::BTreeSet;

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

    /// Whether the files confirm a batch's leader epoch. `latest` is the epoch of the batch before it.
    pub(crate) fn confirm_epoch(&self, batch: &BatchHeader, latest: Option<LeaderEpoch>) -> bool {
        let offset = batch.base_offset;
        let starts_epoch =
            self.0.range((offset, LeaderEpoch(i32::MIN))..).next().is_some_and(|(start, _)| *start == offset);
        if starts_epoch {
            self.0.contains(&(offset, batch.leader_epoch))
        } else {
            batch.leader_epoch == latest.unwrap_or(FIRST_EPOCH)
        }
    }

    /// Records the epochs that start among batches which are about to be written.
    pub(crate) fn record(&mut self, log: &Log, headers: &[BatchHeader]) -> Result<()> {
        // A failed write, a truncation or recovery may have left some beyond the end.
        let end = log.log_end_offset();
        self.remove(log, |start| start >= end)?;
        let mut latest = log.latest_epoch().unwrap_or(FIRST_EPOCH);
        for header in headers {
            if std::mem::replace(&mut latest, header.leader_epoch) != header.leader_epoch {
                let path = log.dir().join(LogFile::Epoch(header.base_offset, latest).name());
                self.0.insert((header.base_offset, latest));
                log.env.disk.create(&path).context("create", &path)?;
                log.dir.set_unsynced_epoch_files(true);
            }
        }
        Ok(())
    }

    pub(crate) fn remove(&mut self, log: &Log, is_obsolete: impl Fn(Offset) -> bool) -> Result<()> {
        while let Some(&(start, epoch)) = self.0.iter().find(|(start, _)| is_obsolete(*start)) {
            log.env.remove_file(&log.dir().join(LogFile::Epoch(start, epoch).name()))?;
            log.dir.set_unsynced_epoch_files(true);
            self.0.remove(&(start, epoch));
        }
        Ok(())
    }
}

/// The first epoch needs no file, so a new partition has none.
const FIRST_EPOCH: LeaderEpoch = LeaderEpoch(0);
