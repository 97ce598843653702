//! Decides what maintenance may remove from each log.

use anabranch_log::{AllowedCleanup, Log, StoreError};

use super::Replicas;
use crate::log_ids::partition_of;

impl Replicas {
    /// Measures the disk, and does the store's background work. Call it about twice a second.
    ///
    /// Only a leader applies retention, and its followers take its start offset. A replica with no leader removes
    /// nothing, since the configs that it knows may not be the topic's present ones.
    pub fn maintain(&self) -> Vec<StoreError> {
        self.space.review();
        // A failure is logged, and the next round tries again.
        let _ = self.review_set_aside();
        let is_restoring = self.image().is_restoring();
        let cleaning = |log: &Log| match self.get(partition_of(log.id())) {
            _ if is_restoring => AllowedCleanup::Nothing,
            Some(partition) if partition.leading().is_ok() => AllowedCleanup::CompactionAndRetention,
            Some(partition) if partition.following().is_some() => AllowedCleanup::Compaction,
            _ => AllowedCleanup::Nothing,
        };
        let trusted_now_ms = self.clock.trusted_now_ms();
        let now_ms = trusted_now_ms.unwrap_or_else(|| self.clock.now_ms());
        self.store.maintain_within(now_ms, trusted_now_ms.is_some(), &cleaning)
    }
}
