//! Decides when the records that were cut from a log, or replaced by a rebuild, can no longer be the last copy.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anabranch_api::Result;
use anabranch_cluster::image::Partition as PartitionState;
use anabranch_cluster::{Image, PartitionId};
use anabranch_log::SetAside;

use super::Replicas;
use crate::errors;
use crate::log_ids::{log_id, partition_of};

/// No other replica can show that a sole replica lost nothing, so an operator gets this long to look.
const SOLE_REPLICA_KEEP_MS: i64 = 24 * 3_600_000;

/// A directory that the broker's log has named.
#[derive(Debug)]
struct Announced {
    /// By the steady clock.
    at_ms: i64,
    /// The log has also said that it cannot be removed.
    failure_logged: bool,
}

#[derive(Debug, Default)]
pub(super) struct SetAsideState {
    announced: BTreeMap<PathBuf, Announced>,
    /// The partition's epoch when its log was set aside. An in-sync set of that epoch speaks of the old log.
    rebuilt_in_epoch: BTreeMap<PartitionId, i32>,
}

impl Replicas {
    /// Takes a log that is to be rebuilt out of the store, and keeps its files.
    pub(super) fn set_log_aside(&self, id: PartitionId, image: &Image) -> Result<()> {
        let mut state = self.set_aside.lock();
        if let Some(partition) = state_of(image, id) {
            state.rebuilt_in_epoch.insert(id, partition.partition_epoch);
        }
        self.store.set_aside(log_id(id)).map_err(errors::from_store)
    }

    /// Names what has been set aside, and removes what is no longer needed. If files of a deleted topic remain, it
    /// returns the last version whose deletions are all done.
    pub(super) fn review_set_aside(&self) -> Result<(), u64> {
        let mut dirs = self.store.set_aside_dirs();
        if dirs.is_empty() {
            return Ok(());
        }
        // If space is short, this frees it with the fewest removals.
        dirs.sort_by_key(|dir| std::cmp::Reverse(dir.bytes));
        let is_live = self.session().is_some();
        let image = self.image();
        let mut failed_deletions = Vec::new();
        for dir in &dirs {
            self.announce(dir);
            let id = partition_of(dir.log);
            if let Some(deleted) = image.deleted_topics.get(&id.topic) {
                if !self.remove_set_aside(dir, "its topic is deleted") {
                    failed_deletions.push(deleted.version - 1);
                }
            } else if is_live && let Some(reason) = self.reason_to_remove(dir, &image) {
                self.remove_set_aside(dir, reason);
            }
        }
        self.forget_removed();
        failed_deletions.into_iter().min().map_or(Ok(()), Err)
    }

    fn announce(&self, dir: &SetAside) {
        let mut state = self.set_aside.lock();
        if let Entry::Vacant(entry) = state.announced.entry(dir.path.clone()) {
            entry.insert(Announced { at_ms: self.clock.steady_ms(), failure_logged: false });
            tracing::warn!(
                "{} bytes are set aside in {}, until their partition has all its replicas in sync, or for a day if \
                 it has only one",
                dir.bytes,
                dir.path.display()
            );
        }
    }

    /// Why what was set aside from a partition can go, if it can. A topic that is merely unknown keeps its data.
    fn reason_to_remove(&self, dir: &SetAside, image: &Image) -> Option<&'static str> {
        let id = partition_of(dir.log);
        let partition = state_of(image, id)?;
        let leader = partition.leader?;
        let in_sync = &partition.in_sync_replicas;

        let rebuilt_in_epoch = self.set_aside.lock().rebuilt_in_epoch.get(&id).copied();
        let is_about_old_log = rebuilt_in_epoch.is_some_and(|epoch| partition.partition_epoch <= epoch);
        let is_offline = self.get(id).is_some_and(|held| held.log.offline_reason().is_some());
        let all_in_sync = partition.replicas.iter().all(|replica| in_sync.contains(replica));
        if all_in_sync && !is_about_old_log && !is_offline {
            if partition.replicas.len() > 1 {
                return Some("its partition has all its replicas in sync");
            }
            let kept_ms = self.clock.steady_ms() - self.set_aside.lock().announced.get(&dir.path)?.at_ms;
            return (kept_ms >= SOLE_REPLICA_KEEP_MS).then_some("it has been kept for a day");
        }

        // Otherwise the old log could take up the space that its own rebuild needs.
        let configured = image.topic_config(image.topics.get(&id.topic)?).min_insync_replicas;
        let others_in_sync = in_sync.iter().filter(|replica| **replica != self.id).count();
        let others_suffice = leader != self.id && others_in_sync >= partition.min_in_sync(configured);
        (others_suffice && self.store.is_short_of_space())
            .then_some("the disk is nearly full, and enough other replicas are in sync")
    }

    /// Says whether the directory is gone.
    fn remove_set_aside(&self, dir: &SetAside, reason: &str) -> bool {
        let Err(error) = self.store.remove_set_aside(dir) else {
            tracing::info!("removed {}: {reason}", dir.path.display());
            return true;
        };
        if let Some(announced) = self.set_aside.lock().announced.get_mut(&dir.path)
            && !std::mem::replace(&mut announced.failure_logged, true)
        {
            tracing::error!("cannot remove {}: {error}", dir.path.display());
        }
        false
    }

    fn forget_removed(&self) {
        let mut state = self.set_aside.lock();
        let dirs = self.store.set_aside_dirs();
        let paths: BTreeSet<_> = dirs.iter().map(|dir| &dir.path).collect();
        let partitions: BTreeSet<_> = dirs.iter().map(|dir| partition_of(dir.log)).collect();
        state.announced.retain(|path, _| paths.contains(path));
        state.rebuilt_in_epoch.retain(|id, _| partitions.contains(id));
    }
}

fn state_of(image: &Image, id: PartitionId) -> Option<&PartitionState> {
    image.topics.get(&id.topic)?.partition(id.index).ok()
}

#[cfg(test)]
mod tests {
    use anabranch_api::internal::change::Change as Kind;
    use anabranch_api::internal::{DeletedTopic, PartitionInfo};
    use anabranch_log::MemoryDisk;

    use super::*;
    use crate::replicas::testing::{ID, apply, broker_with_a_record, sole_replica};

    fn in_sync(partition_epoch: i32, in_sync_replicas: &[i32]) -> PartitionInfo {
        PartitionInfo {
            topic_id: ID.topic.to_bytes(),
            replicas: vec![1, 2, 3],
            in_sync_replicas: in_sync_replicas.to_vec(),
            leader: Some(2),
            partition_epoch,
            ..PartitionInfo::default()
        }
    }

    /// Broker 1, which has begun to rebuild a log while its image still shows it in sync.
    fn rebuilding(disk: &MemoryDisk) -> Replicas {
        let replicas = broker_with_a_record(disk, in_sync(0, &[1, 2, 3]));
        replicas.rebuild_from_empty(&replicas.get(ID).unwrap()).unwrap();
        replicas
    }

    fn is_kept(replicas: &Replicas) -> bool {
        replicas.review_set_aside().unwrap();
        !replicas.store.set_aside_dirs().is_empty()
    }

    #[test]
    fn a_rebuilt_log_is_kept_until_every_replica_is_in_sync_again() {
        let replicas = rebuilding(&MemoryDisk::new());
        assert!(is_kept(&replicas));
        for (epoch, others) in [(1, [2, 3]), (2, [1, 2])] {
            apply(&replicas, vec![Kind::Partition(in_sync(epoch, &others))]);
            assert!(is_kept(&replicas));
        }
        apply(&replicas, vec![Kind::Partition(in_sync(3, &[1, 2, 3]))]);
        assert!(!is_kept(&replicas));
    }

    #[test]
    fn that_of_a_sole_replica_is_kept_for_a_day() {
        let replicas = rebuilding(&MemoryDisk::new());
        apply(&replicas, vec![Kind::Partition(PartitionInfo { partition_epoch: 1, ..sole_replica() })]);
        assert!(is_kept(&replicas));
        replicas.set_aside.lock().announced.values_mut().for_each(|dir| dir.at_ms -= SOLE_REPLICA_KEEP_MS);
        assert!(!is_kept(&replicas));
    }

    #[test]
    fn it_goes_with_its_topic() {
        let replicas = rebuilding(&MemoryDisk::new());
        let deleted = DeletedTopic { id: ID.topic.to_bytes(), version: 2, brokers: vec![1] };
        apply(&replicas, vec![Kind::TopicDeleted(deleted)]);
        assert_eq!(replicas.store.set_aside_dirs(), []);
    }

    #[test]
    fn on_a_full_disk_it_goes_only_if_enough_other_replicas_are_in_sync() {
        let disk = MemoryDisk::new();
        let replicas = rebuilding(&disk);
        apply(&replicas, vec![Kind::Partition(in_sync(1, &[2]))]);
        disk.fill_up();
        assert!(is_kept(&replicas));
        apply(&replicas, vec![Kind::Partition(in_sync(2, &[2, 3]))]);
        assert!(!is_kept(&replicas));
    }
}
