//! Follows the metadata: which partitions this broker holds, which it leads, and which it must delete.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::{Result, TopicId};
use anabranch_log::LogConfig;
use anabranch_record::LeaderEpoch;
use anabranch_service::config::TopicConfig;
use anabranch_service::image::Topic;
use anabranch_service::{Image, Membership};
use imbl::ordmap::DiffItem;
use tokio::sync::watch;

use crate::partition::{Partition, PartitionId};
use crate::replica::Leadership;
use crate::{Broker, errors};

const DELETE_RETRY_PAUSE: Duration = Duration::from_secs(5);

pub(crate) struct Roles {
    pub(crate) broker: Broker,
    pub(crate) membership: Membership,
    /// The last image that was applied. The gateway reads it from here, so it never shows a client a role that
    /// the broker has yet to take.
    pub(crate) applied: watch::Sender<Arc<Image>>,
}

impl Roles {
    pub(crate) async fn follow(self: Arc<Self>) -> Result<()> {
        let mut images = self.membership.images();
        loop {
            let image = images.borrow_and_update().clone();
            if !self.clone().catch_up(image).await? {
                let _ = tokio::time::timeout(DELETE_RETRY_PAUSE, images.changed()).await;
            } else if images.changed().await.is_err() {
                return Ok(());
            }
        }
    }

    /// Acts on an image, and says whether all of it was done.
    pub(crate) async fn catch_up(self: Arc<Self>, image: Arc<Image>) -> Result<bool> {
        errors::blocking(move || {
            self.apply(&image);
            self.applied.send_replace(image.clone());
            // A deletion stays in the metadata until we report its version, so a failed one holds the report back.
            let undone = self.delete_data(&image);
            self.membership.report_applied(undone.map_or(image.version, |version| version - 1));
            undone.is_none()
        })
        .await
    }

    fn apply(&self, image: &Image) {
        let before = self.applied.borrow().clone();
        let live = self.membership.is_live_in(image);
        let touches_all = live != self.membership.is_live_in(&before) || image.settings != before.settings;
        for change in before.topics.diff(&image.topics) {
            match change {
                DiffItem::Remove(_, topic) => self.remove(topic),
                DiffItem::Add(_, topic) | DiffItem::Update { new: (_, topic), .. } if !touches_all => {
                    self.update(topic, image, live)
                }
                _ => {}
            }
        }
        if touches_all {
            image.topics.values().for_each(|topic| self.update(topic, image, live));
        }
    }

    fn update(&self, topic: &Topic, image: &Image, live: bool) {
        let (inner, me) = (&self.broker.inner, self.membership.id());
        let config = Arc::new(image.topic_config(topic));
        for (index, state) in topic.indexed().filter(|(_, state)| state.replicas.contains(&me)) {
            let id = PartitionId { topic: topic.id, index };
            let log = inner.store.log(id.into(), &topic.name, log_config(&config));
            let new = || {
                let partition = Partition::new(id, &topic.name, topic.internal, me, log, config.clone());
                if let Some(reason) = partition.log.offline_reason() {
                    tracing::error!("{partition} is offline: {reason}");
                }
                Arc::new(partition)
            };
            let partition = inner.partitions.write().entry(id).or_insert_with(new).clone();
            let leadership = Leadership {
                epoch: LeaderEpoch(state.leader_epoch),
                replicas: state.replicas.len(),
                in_sync_replicas: state.in_sync_replicas.len(),
            };
            partition
                .set_role((live && state.leader == Some(me)).then_some(leadership), Some(config.clone()));
        }
    }

    fn remove(&self, topic: &Topic) {
        for (index, _) in topic.indexed() {
            let removed =
                self.broker.inner.partitions.write().remove(&PartitionId { topic: topic.id, index });
            removed.inspect(|partition| partition.set_role(None, None));
        }
    }

    /// Deletes the logs of topics that a committed record has deleted. A topic that is merely unknown keeps its
    /// data. Returns the version of the first deletion that failed.
    fn delete_data(&self, image: &Image) -> Option<u64> {
        let inner = &self.broker.inner;
        if image.deleted_topics.is_empty() {
            return None;
        }
        let failed = inner.store.logs().into_iter().filter_map(|log| {
            let deleted = image.deleted_topics.get(&TopicId(log.id().topic))?;
            let error = inner.store.delete(log.id()).err()?;
            tracing::error!("cannot delete a deleted topic's data: {error}");
            inner.space.make_room();
            Some(deleted.version)
        });
        failed.min()
    }
}

fn log_config(config: &TopicConfig) -> LogConfig {
    LogConfig {
        segment_bytes: config.segment_bytes,
        segment_ms: config.segment_ms,
        retention_ms: config.retention_ms,
        retention_bytes: config.retention_bytes,
        delete: config.delete,
        compact: config.compact,
        delete_retention_ms: config.delete_retention_ms,
        min_compaction_lag_ms: config.min_compaction_lag_ms,
        max_compaction_lag_ms: config.max_compaction_lag_ms,
        min_cleanable_dirty_ratio: config.min_cleanable_dirty_ratio,
        log_append_time: config.log_append_time,
    }
}
