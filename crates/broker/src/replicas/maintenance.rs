//! Decides what maintenance may remove from each log.

use std::cell::RefCell;

use anabranch_log::{AllowedCleanup, CleanupOwner, Log, LogConfig, StoreError};
use anabranch_record::Offset;

use super::Replicas;
use crate::log_ids::partition_of;
use crate::partition::Partition;
use crate::read::{Effort, Urgency, note_deletion, widths_to_note};

/// How much one round decodes to find the lanes' last records among those that have expired.
const NOTING_BYTES_PER_ROUND: usize = 128 << 20;

/// One round of maintenance.
struct Round<'a> {
    replicas: &'a Replicas,
    is_restoring: bool,
    /// A restore from a bucket has yet to be finished.
    holds_retention: bool,
    effort: RefCell<Effort>,
}

impl Replicas {
    /// Measures the disk, and does the store's background work. Call it about twice a second.
    pub fn maintain(&self) -> Vec<StoreError> {
        self.space.review();
        self.measure_loads();
        self.count_down_write_behind();
        // A failure is logged, and the next round tries again.
        let _ = self.review_set_aside();
        let trusted_now_ms = self.clock.trusted_now_ms();
        let now_ms = trusted_now_ms.unwrap_or_else(|| self.clock.now_ms());
        self.store.maintain_within(now_ms, trusted_now_ms.is_some(), &self.round())
    }

    /// Compacts the logs that are due, which may take minutes. Call it as often as [`maintain`](Self::maintain).
    pub fn clean(&self) -> Vec<StoreError> {
        self.clock.trusted_now_ms().map(|now_ms| self.store.clean(now_ms, &self.round())).unwrap_or_default()
    }

    fn round(&self) -> Round<'_> {
        let effort = RefCell::new(Effort::blocking(NOTING_BYTES_PER_ROUND));
        let image = self.image();
        Round {
            replicas: self,
            is_restoring: image.is_restoring(),
            holds_retention: image.bucket_restore().is_some(),
            effort,
        }
    }

    /// Notes which lanes have records before `offset`, and returns how far those may be deleted for now.
    pub(crate) fn note_deletion(
        &self,
        partition: &Partition,
        offset: Offset,
        urgency: Urgency,
        effort: &mut Effort,
    ) -> Offset {
        let image = self.image();
        let widths = image.topics.get(&partition.id.topic).map(|topic| widths_to_note(&image, topic));
        note_deletion(partition, &widths.unwrap_or_default(), offset, urgency, effort)
    }
}

impl CleanupOwner for Round<'_> {
    /// Only a leader applies retention, and its followers take its start offset. A replica with no leader removes
    /// nothing, since the configs that it knows may not be the topic's present ones.
    fn allowed_cleanup(&self, log: &Log) -> AllowedCleanup {
        match self.replicas.get(partition_of(log.id())) {
            _ if self.is_restoring => AllowedCleanup::Nothing,
            Some(partition) if partition.remote.is_loading() => AllowedCleanup::Nothing,
            Some(partition) if log.config().compact && partition.remote.is_cut() => AllowedCleanup::Nothing,
            Some(partition) if partition.leading().is_ok() => AllowedCleanup::CompactionAndRetention,
            Some(partition) if partition.following().is_some() => AllowedCleanup::Compaction,
            _ => AllowedCleanup::Nothing,
        }
    }

    fn prepare_deletion(&self, log: &Log, config: &LogConfig, offset: Offset) -> Offset {
        let Some(partition) = self.replicas.get(partition_of(log.id())) else {
            return log.log_start_offset();
        };
        // Such records go only once the metadata says that they are in the bucket, or deleted.
        if config.is_retention_local || partition.config().offloads() || partition.remote.has_history() {
            partition.remote.set_wanted_start(offset);
            return log.log_start_offset();
        }
        if self.holds_retention {
            return log.log_start_offset();
        }
        let urgency = if self.replicas.store.is_short_of_space() { Urgency::Now } else { Urgency::MayWait };
        self.replicas.note_deletion(&partition, offset, urgency, &mut self.effort.borrow_mut())
    }
}

#[cfg(test)]
mod tests {
    use anabranch_log::MemoryDisk;

    use super::*;
    use crate::replicas::testing::{ID, broker_with_a_record, sole_replica};

    /// As tiering is turned on or off, maintenance can have the tiered config while the partition has the other.
    #[test]
    fn a_local_retention_deletes_nothing_even_if_the_partition_is_not_tiered() {
        for (is_retention_local, start) in [(true, 0), (false, 1)] {
            let replicas = broker_with_a_record(&MemoryDisk::new(), sole_replica());
            let log = &replicas.get(ID).unwrap().log;
            log.set_high_watermark(Offset(1));
            log.roll();
            log.set_config(LogConfig { retention_bytes: Some(0), is_retention_local, ..log.config() });
            assert!(replicas.maintain().is_empty());
            assert_eq!(log.log_start_offset(), Offset(start));
        }
    }
}
