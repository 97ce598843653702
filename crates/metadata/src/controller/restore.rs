//! Founds a cluster from a backup, under brokers whose logs may be well ahead of it.
//!
//! Nothing that the backup says of logs is trusted. Each broker says what it holds as it registers, and no restored
//! partition has a leader until an operator says that all have, since the backup need not know every broker.
//! Meanwhile `adding_replicas` marks the replicas that a partition keeps only if they turn out to have records.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{
    BeforeRestore, ClusterInfo, DeletedTopic, LogReport, MirrorInfo, Node, RestoreSource, Settings, Shard,
};
use anabranch_api::{NodeId, Result, TopicId};
use anabranch_cluster::config::MAX_PARTITIONS_PER_TOPIC;
use anabranch_cluster::image::{Partition, Topic};
use anabranch_cluster::{Image, PartitionId};

use super::brokers::is_disk_loss_accepted;
use super::leaders::{change_partition, remove_candidate};
use super::nodes::FIRST_GIVEN_ID;
use super::operations::{Report, partition_at, refused};
use super::{Controller, Draft, PRODUCER_ID_BLOCK, bucket_restore};

/// No cluster makes this many deltas, or gives out this many producer ids, in a millisecond.
const COUNTS_PER_MS: i64 = 1000;
/// A partition or shard stays well below one new epoch in this time, taken over the age of a backup.
const MS_PER_EPOCH: i64 = 1000;
/// Epochs also jump by the time since the start of 2026, so that a later restore gives higher ones from any backup.
const ERA_START_MS: i64 = 1_767_225_600_000;
/// Covers a backup that is young, and a clock that is somewhat wrong.
const MARGIN: i32 = 10_000;
/// A jump leaves half of the epochs for later.
const EPOCH_CEILING: i64 = 1 << 30;
pub(super) const EMPTY_LOG: (i32, i64) = (-1, 0);

/// Takes an epoch past what the cluster can have reached since some metadata was saved, also in an earlier restore.
#[derive(Clone, Copy)]
pub(super) struct EpochJump {
    by_age: i64,
    floor: i64,
}

impl EpochJump {
    pub(super) fn new(taken_ms: i64, now_ms: i64) -> Self {
        Self {
            by_age: now_ms.saturating_sub(taken_ms).max(0) / MS_PER_EPOCH,
            floor: now_ms.saturating_sub(ERA_START_MS) / MS_PER_EPOCH,
        }
    }

    /// `present` is the epoch that this restore has given already, if any.
    pub(super) fn past(self, epoch: i32, present: Option<i32>) -> i32 {
        let estimate = (i64::from(epoch) + self.by_age).max(self.floor).min(EPOCH_CEILING) as i32;
        let jumped = estimate.max(epoch).saturating_add(MARGIN);
        present.map_or(jumped, |present| jumped.max(present.saturating_add(1)))
    }
}

impl Controller {
    /// Founds the cluster from `backup`, unless it is founded. Every counter jumps past what the cluster can have
    /// reached between `taken_ms` and `now_ms`, also in an earlier restore.
    pub fn restore(&self, draft: &mut Draft, backup: &Image, taken_ms: i64, now_ms: i64) {
        let Some(cluster) = backup.cluster.clone().filter(|_| draft.image().version == 0) else { return };
        let by_clock = now_ms.max(taken_ms).max(0).saturating_mul(COUNTS_PER_MS);
        let version = backup.version.saturating_add(MARGIN as u64).max(by_clock as u64);
        // A backup that was taken during a restore is only as new as what that went by.
        let source_version = backup.restore_source().map_or(backup.version, |source| source.version);
        let jump = EpochJump::new(taken_ms, now_ms);

        draft.found_at(version);
        if backup.bucket_restore().is_some_and(|restore| !restore.unplaced.is_empty()) {
            return bucket_restore::found(draft, backup, cluster, by_clock, jump);
        }
        draft.push(Kind::Cluster(ClusterInfo {
            restoring_since: version,
            restore_source: Some(RestoreSource { version: source_version, broker: None }),
            leaderships: Vec::new(),
            ..cluster
        }));
        draft.push(Kind::NextProducerId(by_clock));
        load(draft, backup, jump);
    }
}

/// Puts what `saved` holds in the image, except its nodes, topics and bucket.
pub(super) fn load_settings(draft: &mut Draft, saved: &Image) {
    let present = draft.image().clone();
    draft.push(Kind::Settings(Settings { values: (*saved.settings).clone() }));
    saved.own_configs().chain(saved.security.snapshot()).for_each(|change| draft.push(change));
    let known: BTreeSet<_> = present.pending_audit.iter().map(|record| &record.id).collect();
    super::audit::commit(
        draft,
        saved.pending_audit.iter().filter(|one| !known.contains(&one.id)).cloned().collect(),
    );
    for name in present.mirrors.keys() {
        draft.push(Kind::MirrorRemoved(name.clone()));
    }
    // A topic may have been promoted since, and must not follow the source's start offset again.
    for mirror in saved.mirrors.values() {
        draft.push(Kind::Mirror(MirrorInfo { paused: !mirror.info.promoted, ..mirror.info.clone() }));
    }
    let next_producer_id = saved.next_producer_id.saturating_add(PRODUCER_ID_BLOCK * i64::from(MARGIN));
    draft.push(Kind::NextProducerId(next_producer_id.max(present.next_producer_id)));
    let next_coordinator_id = saved.next_coordinator_id.max(FIRST_GIVEN_ID).saturating_add(MARGIN);
    draft.push(Kind::NextCoordinatorId(next_coordinator_id.max(present.next_coordinator_id)));
}

/// Puts what `saved` holds in the image, with no broker live and no log trusted.
pub(super) fn load(draft: &mut Draft, saved: &Image, jump: EpochJump) {
    let present = draft.image().clone();
    load_settings(draft, saved);
    for broker in saved.brokers.values() {
        draft.push(Kind::Node(Node { live: false, ..Node::clone(broker) }));
    }
    // An operator may have deleted one since the restore began.
    let is_deleted = |id: &TopicId| present.deleted_topics.contains_key(id);
    for topic in saved.sources_first() {
        if !is_deleted(&topic.id) && !is_deleted(&saved.source_of(topic).id) {
            load_topic(draft, topic, jump);
        }
    }
    if saved.bucket.is_some() || present.bucket.is_some() {
        draft.push(Kind::Bucket(saved.bucket.as_deref().cloned().unwrap_or_default()));
    }
    for (id, log) in saved.remote_logs.iter().filter(|(id, _)| !is_deleted(&id.topic)) {
        draft.push(Kind::RemoteLog(log.to_info(*id)));
    }
    for deleted in saved.deleted_topics.values() {
        draft.push(Kind::TopicDeleted(DeletedTopic { version: draft.version(), ..deleted.clone() }));
    }
    for (key, shard) in &saved.shards {
        draft.push(Kind::Shard(Shard {
            topic_id: key.topic.to_bytes(),
            partition: key.index,
            coordinator: None,
            epoch: jump.past(shard.epoch, present.shards.get(key).map(|present| present.epoch)),
        }));
    }
}

fn load_topic(draft: &mut Draft, saved: &Topic, jump: EpochJump) {
    draft.push(Kind::Topic(saved.to_info()));
    let present = draft.image().topics[&saved.id].clone();
    // Those that only the brokers' logs have shown are placed like the first.
    for index in 0..saved.partitions.len().max(present.partitions.len()) {
        let known = saved.partitions.get(index);
        let old = known.unwrap_or(&saved.partitions[0]);
        let given = present.partitions.get(index);
        let before_restore = |known: &Partition| {
            let leader_candidates = known.leader_candidates().map(|id| id.0).collect();
            Box::new(BeforeRestore { leader_epoch: known.leader_epoch, leader_candidates })
        };
        let partition = Partition {
            replicas: old.replicas.clone(),
            before_restore: known.map(before_restore),
            unclean_leader_epoch: known.map_or(0, |known| known.unclean_leader_epoch),
            rolled_back_replica: known.and_then(|known| known.rolled_back_replica),
            doubtful_replicas: old.replicas.iter().map(|id| (*id, None)).collect(),
            adding_replicas: old.removing_replicas.clone(),
            is_pinned: known.is_some_and(|known| known.is_pinned),
            leader_epoch: jump.past(old.leader_epoch, given.map(|given| given.leader_epoch)),
            partition_epoch: jump.past(old.partition_epoch, given.map(|given| given.partition_epoch)),
            ..Partition::default()
        };
        draft.push(Kind::Partition(partition.to_info(saved.id, index as i32)));
    }
}

pub(super) fn check_finished(image: &Image) -> Result<()> {
    if image.is_restoring() {
        return Err(refused("the cluster is being restored; run `anabranch cluster finish-restore` first"));
    }
    Ok(())
}

/// Refuses a change that a newer copy of the metadata could still undo.
pub(super) fn check_no_copy_awaited(image: &Image) -> Result<()> {
    match awaited_broker(image).filter(|_| image.is_restoring()) {
        Some(id) => Err(refused(format!(
            "the cluster is being restored, and broker {id} may have newer configs and users; start it first, or give \
             it up with `anabranch cluster accept-disk-loss {id}`"
        ))),
        None => Ok(()),
    }
}

fn awaited_broker(image: &Image) -> Option<i32> {
    image
        .brokers
        .values()
        .find(|one| !has_reported(image, one) && !is_disk_loss_accepted(one))
        .map(|broker| broker.id)
}

fn has_reported(image: &Image, broker: &Node) -> bool {
    image.cluster.as_ref().is_some_and(|cluster| broker.epoch > cluster.restoring_since)
}

/// Whether it is one of the backup's, and not of a topic that was created since.
pub(super) fn is_restored(partition: &Partition) -> bool {
    partition.in_sync_replicas.is_empty() && partition.eligible_replicas.is_empty()
}

/// Makes leader candidates of the logs that a broker got after the backup, by a reassignment or as a topic grew.
pub(super) fn adopt(draft: &mut Draft, id: NodeId, log_reports: &BTreeMap<PartitionId, &LogReport>) {
    for (&key, log_report) in log_reports {
        let Some(end) = log_report.end.filter(|end| end.offset > 0 && !log_report.damaged) else { continue };
        if !draft.image().topics.contains_key(&key.topic)
            || !(0..MAX_PARTITIONS_PER_TOPIC).contains(&key.index)
        {
            continue;
        }
        grow_to(draft, key);
        change_partition(draft, key, |partition| {
            if is_restored(partition) {
                if !partition.replicas.contains(&id) {
                    partition.replicas.push(id);
                    partition.adding_replicas.push(id);
                }
                partition.doubtful_replicas.insert(id, Some((end.last_epoch, end.offset)));
                partition.leader_epoch = partition.leader_epoch.max(end.last_epoch);
            }
            false
        });
    }
}

/// The new partitions are placed like the topic's first. A broker that has reported has no records for them.
fn grow_to(draft: &mut Draft, PartitionId { topic, index: last }: PartitionId) {
    let image = draft.image();
    let first = partition_at(draft.image(), PartitionId::new(topic, 0));
    let replicas: Vec<_> =
        first.replicas.iter().copied().filter(|id| !first.adding_replicas.contains(id)).collect();
    let end = |id: &NodeId| (*id, has_reported(image, &image.brokers[id]).then_some(EMPTY_LOG));
    let partition = Partition {
        doubtful_replicas: replicas.iter().map(end).collect(),
        replicas,
        leader_epoch: first.leader_epoch,
        partition_epoch: first.partition_epoch,
        ..Partition::default()
    };
    for index in image.topics[&topic].partitions.len() as i32..=last {
        draft.push(Kind::Partition(partition.to_info(topic, index)));
    }
}

/// Lets the most complete log of each partition lead, and reports those that have no records.
pub(super) fn finish(draft: &mut Draft, report: &mut Report) -> Result<()> {
    let image = draft.image().clone();
    let Some(cluster) = image.cluster.clone().filter(|_| image.is_restoring()) else {
        return Err(refused("the cluster is not being restored"));
    };
    if let Some(id) = awaited_broker(&image) {
        return Err(refused(format!(
            "broker {id} has not registered since the restore; start it, or give up its records with \
             `anabranch cluster accept-disk-loss {id}`"
        )));
    }
    report.note(describe_source(image.restore_source()));
    note_older_copies(&image, report);
    draft.push(Kind::Cluster(ClusterInfo { restoring_since: 0, restore_source: None, ..cluster }));
    for topic in image.topic_ids.values().map(|id| &image.topics[id]) {
        for (index, before) in topic.indexed().filter(|(_, partition)| is_restored(partition)) {
            change_partition(draft, PartitionId::new(topic.id, index), |partition| {
                choose_replicas(partition);
                pass_over_deposed_leaders(partition);
                false
            });
            if !topic.internal && !before.replicas.iter().any(|id| has_records(before, id)) {
                report.changed(draft.image(), PartitionId::new(topic.id, index));
            }
        }
    }
    Ok(())
}

fn note_older_copies(image: &Image, report: &mut Report) {
    let mut counts = BTreeMap::<NodeId, usize>::new();
    for partition in image.topics.values().flat_map(|topic| topic.partitions.iter()) {
        partition.rolled_back_replica.into_iter().for_each(|id| *counts.entry(id).or_default() += 1);
    }
    for (id, count) in counts {
        report.note(format!(
            "Broker {id} has come back from an older copy. Partitions that had no other whole replica: {count}. They \
             stay offline until you decide; `anabranch cluster` lists them."
        ));
    }
}

fn describe_source(source: Option<&RestoreSource>) -> String {
    match source {
        Some(RestoreSource { version, broker: Some(broker) }) => format!(
            "Topics, configs and users are those of broker {broker}'s copy of the metadata, at version {version}. It is \
             newer than the backup, and the newest that any broker has."
        ),
        _ => "Topics, configs and users are those of the backup, since no broker has given a newer copy of the metadata. \
              Retention and compaction go by these configs once the restore is finished."
            .to_owned(),
    }
}

/// A leader that died early in its epoch may hold the only records of that epoch, none of them committed. They would
/// make its log look more complete than those that the metadata went on to count on.
fn pass_over_deposed_leaders(partition: &mut Partition) {
    let Some(before) = partition.before_restore.take() else { return };
    let leader_candidates =
        before.leader_candidates.iter().copied().map(NodeId).filter(|id| has_records(partition, id));
    let Some((candidates_epoch, _)) =
        leader_candidates.filter_map(|id| partition.doubtful_replicas[&id]).max()
    else {
        return;
    };
    let is_deposed = |last_epoch| candidates_epoch < last_epoch && last_epoch < before.leader_epoch;
    partition.doubtful_replicas.retain(|_, end| !end.is_some_and(|(last_epoch, _)| is_deposed(last_epoch)));
}

fn has_records(partition: &Partition, id: &NodeId) -> bool {
    matches!(partition.doubtful_replicas.get(id), Some(Some((_, 1..))))
}

/// Keeps every replica that has records, and as many of the others as the replication factor needs. None becomes a
/// former replica, so nothing is deleted.
fn choose_replicas(partition: &mut Partition) {
    let factor = partition.replicas.len() - std::mem::take(&mut partition.adding_replicas).len();
    let (mut kept, mut empty): (Vec<_>, Vec<_>) =
        partition.replicas.iter().partition(|id| has_records(partition, id));
    empty.sort_by_key(|id| !matches!(partition.doubtful_replicas.get(id), Some(Some(_))));
    kept.extend(empty.drain(..factor.saturating_sub(kept.len())));
    partition.replicas.retain(|id| kept.contains(id));
    empty.into_iter().for_each(|id| remove_candidate(partition, id));
    // Those that have not said where they end were given up.
    if partition.doubtful_replicas.values().any(Option::is_some) {
        partition.doubtful_replicas.retain(|_, end| end.is_some());
    }
}
