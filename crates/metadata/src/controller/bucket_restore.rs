//! Founds a new cluster from a restore point, on brokers that have nothing.
//!
//! The topics wait in the image until `--min-brokers` brokers have registered. Each partition then serves as soon as its
//! leader has loaded its last records. Retention and mirrors wait for an operator to finish the restore.

use std::collections::BTreeMap;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{
    BucketInfo, BucketRestore, Change, ClusterInfo, MirrorInfo, PartitionPoint, PendingLoad, RestorePoint,
    Settings, Shard, TopicInfo,
};
use anabranch_api::{Result, TopicId};
use anabranch_cluster::config::REMOTE_STORAGE_URL;
use anabranch_cluster::image::{Partition, Partitions, RemoteLog};
use anabranch_cluster::{BucketUrl, Image, PartitionId};
use anabranch_record::Offset;

use super::operations::{Report, refused};
use super::placement::ReplicaPlacer;
use super::restore::{EpochJump, load_settings};
use super::{Controller, Draft, invalid, moves};

/// The image to found a cluster from. It depends only on the arguments, so that every metadata node gets the same.
pub(crate) fn prepare(point: &RestorePoint, from: &BucketUrl, to: Option<&BucketUrl>) -> Result<Image> {
    let metadata = point.metadata.as_ref().ok_or_else(|| invalid("the restore point has no metadata"))?;
    let mut saved = Image::default();
    saved.load(metadata.version, &metadata.changes)?;

    let mut restore =
        BucketRestore { from_url: from.to_string(), taken_ms: metadata.taken_ms, ..BucketRestore::default() };
    let mut unplaced = Vec::new();
    for topic in saved.sources_first() {
        unplaced.push(Kind::Topic(TopicInfo { growth: None, ..topic.to_info() }));
        unplaced.extend(topic.indexed().map(|(index, one)| Kind::Partition(one.to_info(topic.id, index))));
        if let Some(first) = topic.partitions.first().filter(|_| !topic.internal) {
            restore.replication_factors.insert(topic.name.clone(), first.target_replicas().count() as u32);
        }
    }
    let is_shard = |kind: &Kind| matches!(kind, Kind::Shard(_));
    unplaced.extend(saved.snapshot().filter_map(|change| change.change).filter(is_shard));
    for partition in &point.partitions {
        unplaced.extend(restored_log(&saved, partition)?);
    }
    restore.unplaced = unplaced.into_iter().map(|kind| Change { change: Some(kind) }).collect();
    let running = saved.mirrors.values().filter(|mirror| !mirror.info.paused && !mirror.info.promoted);
    restore.paused_mirrors = running.map(|mirror| mirror.name().to_owned()).collect();

    let bucket =
        BucketInfo { url: to.unwrap_or(from).to_string(), restore: Some(restore), ..BucketInfo::default() };
    Ok(Image {
        version: saved.version,
        cluster: saved.cluster,
        mirrors: saved.mirrors,
        bucket: Some(bucket.into()),
        settings: saved.settings,
        group_configs: saved.group_configs,
        next_producer_id: saved.next_producer_id,
        next_coordinator_id: saved.next_coordinator_id,
        security: saved.security,
        ..Image::default()
    })
}

/// A copy becomes the partition's history, unless the partition must be whole on its replicas.
fn restored_log(saved: &Image, point: &PartitionPoint) -> Result<Option<Kind>> {
    let (id, old) = RemoteLog::from_info(&point.log.clone().unwrap_or_default())?;
    let topic = saved.topics.get(&id.topic).filter(|topic| topic.partition(id.index).is_ok());
    let topic = topic.ok_or_else(|| invalid("the restore point has records of a partition that it lacks"))?;
    let start = Offset(point.start_offset);
    let manifest = old.manifest().filter(|_| start < old.end()).cloned();
    let mut load = PendingLoad {
        manifest: None,
        tail: point.tail.clone(),
        start_offset: start.0,
        end_offset: point.end_offset,
    };
    let mut log = RemoteLog::default();
    if saved.topic_config(topic).compact || topic.mirrored().is_some() {
        load.manifest = manifest;
    } else if manifest.is_some() {
        log = RemoteLog { start, offloaded_before: old.end(), ..old };
    }
    log.load = Some(Box::new(load));
    Ok((point.end_offset > 0).then(|| Kind::RemoteLog(log.to_info(id))))
}

/// Makes the first delta from what [`prepare`] gave. The cluster gets an id and a prefix of its own.
pub(super) fn found(
    draft: &mut Draft,
    prepared: &Image,
    cluster: ClusterInfo,
    min_producer_id: i64,
    jump: EpochJump,
) {
    let mut bucket = BucketInfo::clone(prepared.bucket.as_ref().expect("it was prepared with a bucket"));
    let restore = bucket.restore.as_mut().expect("it was prepared with a restore");
    let cluster_id = draft.fresh_id().to_string();
    if let Some(from) = bucket.url.parse::<BucketUrl>().ok().filter(|_| bucket.url == restore.from_url) {
        bucket.url = from.beside(&format!("restored-{cluster_id}")).to_string();
    }
    for kind in restore.unplaced.iter_mut().filter_map(|change| change.change.as_mut()) {
        match kind {
            Kind::Partition(partition) => partition.leader_epoch = jump.past(partition.leader_epoch, None),
            Kind::Shard(shard) => shard.epoch = jump.past(shard.epoch, None),
            _ => {}
        }
    }

    let cluster = ClusterInfo { cluster_id, leaderships: Vec::new(), ..cluster };
    draft.push(Kind::Cluster(cluster.clone()));
    draft.push(Kind::NextProducerId(min_producer_id));
    load_settings(draft, prepared);
    draft
        .push(Kind::Cluster(ClusterInfo { restored_producer_id: draft.image().next_producer_id, ..cluster }));
    let mut values = (*prepared.settings).clone();
    values.insert(REMOTE_STORAGE_URL.to_owned(), bucket.url.clone());
    draft.push(Kind::Settings(Settings { values }));
    bucket.id = draft.fresh_id().to_string();
    draft.push(Kind::Bucket(bucket));
}

impl Controller {
    /// Places the restored topics once there are brokers for them, and gives them more replicas as more arrive.
    pub(super) fn continue_bucket_restore(&self, draft: &mut Draft) {
        let Some(restore) = draft.image().bucket_restore() else { return };
        if restore.unplaced.is_empty() {
            self.add_restored_replicas(draft);
        } else if self.check_brokers(draft.image()).is_ok() {
            self.place_restored(draft);
        }
    }

    fn place_restored(&self, draft: &mut Draft) {
        let unplaced = edit_restore(draft, |restore| std::mem::take(&mut restore.unplaced));
        let mut placer = ReplicaPlacer::new(draft, &self.replica_index, &Partitions::default());
        for kind in unplaced.into_iter().filter_map(|change| change.change) {
            match kind {
                Kind::Partition(info) => {
                    let topic = TopicId::try_from(&info.topic_id).expect("it came from an image");
                    if info.index == 0 {
                        placer.start_topic(&Partitions::default());
                    }
                    let replicas =
                        placer.complete(Vec::new(), Partition::from(&info).target_replicas().count());
                    let placed = Partition {
                        leader_epoch: info.leader_epoch,
                        ..Partition::placed_on(replicas, draft.image())
                    };
                    draft.push(Kind::Partition(placed.to_info(topic, info.index)));
                }
                Kind::Shard(shard) => draft.push(Kind::Shard(Shard { coordinator: None, ..shard })),
                kind => draft.push(kind),
            }
        }
    }

    fn add_restored_replicas(&self, draft: &mut Draft) {
        let image = draft.image().clone();
        let Some(restore) = image.bucket_restore() else { return };
        let brokers = image.brokers.values().filter(|broker| !broker.draining).count();
        let mut unreached = BTreeMap::new();
        for (name, &factor) in &restore.replication_factors {
            let Some(topic) = image.topic(name) else { continue };
            let wanted = brokers.min(factor as usize);
            let mut placer = None;
            for (index, partition) in
                topic.indexed().filter(|(_, one)| one.target_replicas().count() < wanted)
            {
                let placer = placer
                    .get_or_insert_with(|| ReplicaPlacer::new(draft, &self.replica_index, &topic.partitions));
                let target = placer.complete(partition.target_replicas().collect(), wanted);
                moves::start(draft, PartitionId::new(topic.id, index), &target)
                    .expect("the placer chooses known brokers, each once");
            }
            if wanted < factor as usize {
                unreached.insert(name.clone(), factor);
            }
        }
        if unreached.len() < restore.replication_factors.len() {
            edit_restore(draft, |restore| restore.replication_factors = unreached);
        }
    }
}

fn edit_restore<T>(draft: &mut Draft, edit: impl FnOnce(&mut BucketRestore) -> T) -> T {
    let mut bucket = BucketInfo::clone(draft.image().bucket.as_ref().expect("a restore has a bucket"));
    let outcome = edit(bucket.restore.as_mut().expect("a restore is under way"));
    draft.push(Kind::Bucket(bucket));
    outcome
}

/// Lets retention and the mirrors go on, once the old prefix is no longer needed.
pub(super) fn finish(draft: &mut Draft, report: &mut Report) -> Result<()> {
    let mut bucket = BucketInfo::clone(draft.image().bucket.as_ref().expect("a restore has a bucket"));
    let restore = bucket.restore.take().expect("a restore is under way");
    if !restore.copied {
        return Err(refused(format!(
            "the cluster is still copying from {}; `anabranch cluster` shows what it waits for",
            restore.from_url
        )));
    }
    // The default for a whole bucket is a prefix inside it.
    let is_inside = restore.from_url.parse::<BucketUrl>()?.contains(&bucket.url.parse()?);
    let rest = if is_inside { "the rest of " } else { "" };
    report.note(format!(
        "The cluster's backup and history are in {}. It no longer needs {rest}{}.",
        bucket.url, restore.from_url
    ));
    if let Some((name, factor)) = restore.replication_factors.first_key_value() {
        report.note(format!(
            "Topics with fewer replicas than they had, for lack of brokers: {}, such as {name}, which had {factor}.",
            restore.replication_factors.len()
        ));
    }
    for name in &restore.paused_mirrors {
        if let Some(mirror) = draft.image().mirrors.get(name).cloned() {
            draft.push(Kind::Mirror(MirrorInfo { paused: false, ..mirror.info.clone() }));
            report.note(format!("The mirror {name} goes on."));
        }
    }
    draft.push(Kind::Bucket(bucket));
    Ok(())
}
