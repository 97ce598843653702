//! Acts on the metadata: which partitions this broker holds, its role in each, and which it must delete.

use std::collections::BTreeSet;
use std::sync::Arc;

use anabranch_api::{NodeId, Result, TopicId};
use anabranch_cluster::config::TopicConfig;
use anabranch_cluster::image::{self, Partitions, Topic};
use anabranch_cluster::{Image, PartitionId};
use anabranch_log::LogConfig;
use imbl::ordmap::DiffItem;

use super::{Replicas, Session};
use crate::inbox::Wakers;
use crate::log_ids::{log_id, partition_of};
use crate::partition::Partition;

/// However short the local retention is, a tiered topic's segments are no smaller, unless its own configs say so.
const MIN_TIERED_SEGMENT_MS: i64 = 10_000;
const MIN_TIERED_SEGMENT_BYTES: u64 = 32 << 20;

impl Replicas {
    /// Begins a session with this epoch, or ends the present one.
    pub(super) fn set_session(&self, epoch: Option<u64>) {
        let mut session = self.session.lock();
        session.epoch = epoch;
        session.last_epoch = epoch.unwrap_or(session.last_epoch);
        self.apply_in(&mut session, self.image());
    }

    /// Takes the roles that an image gives this broker in its present session.
    pub fn apply(&self, image: Arc<Image>) {
        self.apply_in(&mut self.session.lock(), image);
    }

    fn apply_in(&self, session: &mut Session, image: Arc<Image>) {
        let before = self.image();
        if image.cluster_version() >= 2 && before.cluster_version() < 2 {
            self.store.use_journal_version_2(self.journal_salt);
        }
        let live = session.epoch.is_some_and(|epoch| image.is_current(self.id, epoch));
        let has_new_settings = image.settings != before.settings
            || image.broker_configs.get(&self.id) != before.broker_configs.get(&self.id);
        let touches_all = std::mem::replace(&mut session.live, live) != live || has_new_settings;
        for change in before.remote_logs.diff(&image.remote_logs) {
            let (DiffItem::Add(id, _) | DiffItem::Update { new: (id, _), .. } | DiffItem::Remove(id, _)) =
                change;
            self.get(*id)
                .iter()
                .for_each(|partition| partition.set_remote_log(image.remote_logs.get(id).cloned()));
        }
        for change in before.topics.diff(&image.topics) {
            let has_left = |one: &image::Partition| one.former_replicas.contains(&self.id);
            session.has_strays |= match &change {
                DiffItem::Add(_, topic) => topic.partitions.iter().any(has_left),
                DiffItem::Update { old: (_, old), new: (_, topic) } => {
                    topic.partitions.changed_since(&old.partitions).any(|(_, one)| has_left(one))
                }
                DiffItem::Remove(..) => false,
            };
            match change {
                DiffItem::Remove(_, topic) => {
                    topic.indexed().for_each(|(index, _)| self.remove(topic.id, index))
                }
                DiffItem::Add(_, topic) if !touches_all => self.update(topic, None, &image, live),
                DiffItem::Update { old: (_, old), new: (_, topic) } => {
                    (topic.partitions.len()..old.partitions.len())
                        .for_each(|index| self.remove(topic.id, index as i32));
                    if !touches_all {
                        self.update(
                            topic,
                            Some(&**old)
                                .filter(|old| old.configs == topic.configs && old.mirror == topic.mirror),
                            &image,
                            live,
                        );
                    }
                }
                DiffItem::Add(..) => {}
            }
        }
        if touches_all {
            self.lane_views.set_fetch_interval_ms(image.cluster_settings().lane_fetch_interval_ms);
            image.topics.values().for_each(|topic| self.update(topic, None, &image, live));
        }
        *self.image.write() = image.clone();
        self.refused_batches.resolve_names(&image);
    }

    /// Brings a topic's partitions up to date, except those that are as they were in `old`.
    fn update(&self, topic: &Topic, old: Option<&Topic>, image: &Image, live: bool) {
        let config = Arc::new(image.topic_config_on(self.id, topic));
        let mut wakers = Wakers::default();
        let mut unsynced = Vec::new();
        let none = Partitions::default();
        for (index, state) in topic.partitions.changed_since(old.map_or(&none, |old| &old.partitions)) {
            if !state.replicas.contains(&self.id) {
                self.remove(topic.id, index);
                continue;
            }
            let id = PartitionId { topic: topic.id, index };
            let log = self.store.log(log_id(id), &topic.name, log_config(&config));
            let new = || {
                let cache = self.remote.cache.clone();
                let partition =
                    Partition::new(id, topic, self.id, log, config.clone(), self.leader_lease.clone(), cache);
                partition.set_remote_log(image.remote_logs.get(&id).cloned());
                Arc::new(partition)
            };
            let partition = self.partitions.write().entry(id).or_insert_with(new).clone();
            let followed = partition.following();
            partition.set_role(live.then_some((state, image.version)), Some(config.clone()));
            if followed != partition.following() {
                self.wake_follower_stream(followed.map(|(leader, _)| leader), id, &mut wakers);
                self.wake_follower(&partition, &mut wakers);
            }
            self.ask_for_review(&partition, &mut wakers);
            unsynced.extend(partition.needs_sync().then_some(partition));
        }
        self.queue_syncs(unsynced);
    }

    fn remove(&self, topic: TopicId, index: i32) {
        let removed = self.partitions.write().remove(&PartitionId { topic, index });
        if let Some(partition) = removed {
            let followed = partition.following().map(|(leader, _)| leader);
            partition.set_role(None, None);
            self.wake_follower_stream(followed, partition.id, &mut Wakers::default());
        }
    }

    /// Replaces a follower's log with an empty one, and sets the old one aside.
    pub(crate) fn rebuild_from_empty(&self, partition: &Arc<Partition>) -> Result<()> {
        let session = self.session.lock();
        let id = partition.id;
        let image = self.image();
        let is_present = self.get(id).is_some_and(|present| Arc::ptr_eq(&present, partition));
        let Some(topic) = image.topics.get(&id.topic).filter(|_| is_present) else { return Ok(()) };
        self.make_room();
        self.set_log_aside(id, &image)?;
        self.remove(id.topic, id.index);
        let mut others = Topic::clone(topic);
        others.partitions[id.index as usize] = Default::default();
        self.update(topic, Some(&others), &image, session.live);
        Ok(())
    }

    /// Deletes the logs that a committed record has deleted or moved away. A topic that is merely unknown keeps its
    /// data. After a failure it returns the last version whose deletions are all done.
    pub fn delete_data(&self) -> Result<(), u64> {
        let failures = [self.delete_logs().err(), self.review_set_aside().err()];
        failures.into_iter().flatten().min().map_or(Ok(()), Err)
    }

    fn delete_logs(&self) -> Result<(), u64> {
        let mut session = self.session.lock();
        let image = self.image();
        if !session.has_strays && image.deleted_topics.is_empty() {
            return Ok(());
        }
        let failed = self.store.logs().into_iter().filter_map(|log| {
            let id = partition_of(log.id());
            let has_moved = || {
                image
                    .topics
                    .get(&id.topic)?
                    .partition(id.index)
                    .ok()
                    // An image from before this session may be older than a move back.
                    .filter(|one| session.live && one.former_replicas.contains(&self.id))
                    // With every present replica down, it may be the last copy.
                    .filter(|one| one.leader.is_some())
            };
            let undone_from = image.deleted_topics.get(&id.topic).map(|deleted| deleted.version);
            let undone_from = undone_from.or_else(|| has_moved().map(|_| image.version + 1))?;
            let error = self.store.delete(log.id()).err()?;
            tracing::error!("cannot delete {}: {error}", log.dir().display());
            self.make_room();
            Some(undone_from - 1)
        });
        let done_through = failed.min();
        session.has_strays = done_through.is_some() || session.has_strays && !session.live;
        done_through.map_or(Ok(()), Err)
    }

    /// The epoch of this broker's session, once the image shows it and until it ends.
    pub fn session(&self) -> Option<u64> {
        let session = self.session.lock();
        session.epoch.filter(|_| session.live)
    }

    /// The epoch of the last session that this process had, or 0.
    pub fn last_epoch(&self) -> u64 {
        self.session.lock().last_epoch
    }

    /// The brokers that lead a partition which this one follows.
    pub fn leaders(&self) -> BTreeSet<NodeId> {
        self.partitions.read().values().filter_map(|partition| Some(partition.following()?.0)).collect()
    }
}

fn log_config(config: &TopicConfig) -> LogConfig {
    let mut segment_bytes = config.segment_bytes;
    let mut segment_ms = config.segment_ms;
    let mut retention_ms = config.retention_ms;
    let mut retention_bytes = config.retention_bytes;
    if config.offloads() {
        retention_ms = config.local_retention_ms;
        retention_bytes = config.local_retention_bytes;
        // Only whole segments leave the disk.
        segment_ms = retention_ms.map_or(segment_ms, |ms| segment_ms.min(ms.max(MIN_TIERED_SEGMENT_MS)));
        segment_bytes = retention_bytes
            .map_or(segment_bytes, |bytes| segment_bytes.min(bytes.max(MIN_TIERED_SEGMENT_BYTES)));
    }
    LogConfig {
        segment_bytes,
        segment_ms,
        retention_ms,
        retention_bytes,
        is_retention_local: config.offloads(),
        // A mirrored log starts where its source does.
        delete: config.delete && config.mirrored().is_none(),
        compact: config.compact,
        delete_retention_ms: config.delete_retention_ms,
        min_compaction_lag_ms: config.min_compaction_lag_ms,
        max_compaction_lag_ms: config.max_compaction_lag_ms,
        min_cleanable_dirty_ratio: config.min_cleanable_dirty_ratio,
        log_append_time: config.log_append_time,
        write_caching: config.write_caching,
    }
}
