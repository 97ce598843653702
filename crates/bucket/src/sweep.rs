//! Removes the objects that nothing needs, and finds those that are missing.
//!
//! It goes by two committed restore points, and never by the metadata of the moment. What the older one no longer needed
//! has not been needed since, so readers and restores have had time to finish with it. A sweep that is late, or runs
//! twice at once, therefore removes nothing else.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal::RestorePoint;
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::PartitionId;
use anabranch_cluster::image::RemoteLog;
use futures_util::TryStreamExt;

use crate::names::{self, RangeName};
use crate::{Bucket, Walk};

const DELETE_AT_ONCE: usize = 1000;

#[derive(Debug, Default)]
pub struct Swept {
    /// The topics that have objects, and that the later restore point lacks. They may be deleted, or new.
    pub unknown_topics: BTreeSet<TopicId>,
    /// What is wrong with the earlier restore point, or with the packs of the later.
    pub fault: Option<Error>,
    pub broken_copies: Vec<BrokenCopy>,
    /// Whether a pack of the later restore point is missing.
    pub lacks_packs: bool,
}

/// A copy that has a missing object, or a damaged manifest.
#[derive(Debug)]
pub struct BrokenCopy {
    pub partition: PartitionId,
    pub first_sequence: u64,
    pub fault: Error,
}

/// Each partition's copy and leader epoch.
type Logs = BTreeMap<PartitionId, (RemoteLog, i32)>;

fn logs_of(point: &RestorePoint) -> Result<Logs> {
    let mut logs = Logs::new();
    for partition in &point.partitions {
        let (id, log) = RemoteLog::from_info(&partition.log.clone().unwrap_or_default())?;
        logs.insert(id, (log, partition.leader_epoch));
    }
    Ok(logs)
}

fn packs_of(point: &RestorePoint) -> BTreeSet<&str> {
    let tails = point.partitions.iter().flat_map(|partition| &partition.tail);
    tails.filter_map(|span| Some(span.location.as_ref()?.object.as_str())).collect()
}

/// Whether the copy had been given the object, or had passed it over, and no longer has its offsets.
fn has_dropped(log: &RemoteLog, name: &RangeName) -> bool {
    name.sequence <= log.copy.sequence
        && (name.sequence < log.copy.first_sequence || name.end_offset <= log.start.0)
}

/// Whether the object is in the copy, unless another took its place.
fn may_have(log: &RemoteLog, name: &RangeName) -> bool {
    name.sequence <= log.copy.sequence && !has_dropped(log, name)
}

/// Deletes in batches.
struct Remover<'a> {
    bucket: &'a Bucket,
    names: Vec<String>,
}

impl<'a> Remover<'a> {
    fn new(bucket: &'a Bucket) -> Self {
        Self { bucket, names: Vec::new() }
    }

    async fn remove(&mut self, name: String) -> Result<()> {
        self.names.push(name);
        if self.names.len() < DELETE_AT_ONCE { Ok(()) } else { self.flush().await }
    }

    async fn flush(&mut self) -> Result<()> {
        self.bucket.delete(&std::mem::take(&mut self.names)).await
    }

    async fn remove_in(&mut self, dir: &str, mut is_garbage: impl FnMut(&str) -> bool) -> Result<()> {
        let mut listed = self.bucket.list(dir);
        while let Some(name) = listed.try_next().await? {
            if is_garbage(&name) {
                self.remove(name).await?;
            }
        }
        self.flush().await
    }
}

/// `kept` and `latest` are the names of restore points. The first, and every later one, can be restored afterwards.
pub async fn sweep(bucket: &Bucket, kept: &str, latest: &str) -> Result<Swept> {
    let mut swept = Swept::default();
    let kept_point = match bucket.read_point(kept).await {
        // The next sweep goes by `latest`.
        Err(error) if error.code() == ErrorCode::StorageFailed => {
            return Ok(Swept { fault: Some(error), ..swept });
        }
        read => read?,
    };
    let kept_logs = logs_of(&kept_point)?;
    let latest_point = bucket.read_point(latest).await?;
    let latest_logs = logs_of(&latest_point)?;
    let mut remover = Remover::new(bucket);

    // The restore points go first, so that every one that is there is whole.
    let is_older =
        |name: &str| names::PointObject::parse(name).is_some_and(|one| one.number <= kept_point.number);
    remover.remove_in(names::POINTS, |name| is_older(name) && name != kept).await?;
    let kept_packs = packs_of(&kept_point);
    let mut unseen_packs = packs_of(&latest_point);
    let is_garbage = |name: &str| {
        unseen_packs.remove(name);
        names::number_of_pack(name).is_some_and(|number| number <= kept_point.number)
            && !kept_packs.contains(name)
    };
    remover.remove_in(names::PACKS, is_garbage).await?;
    swept.fault = unseen_packs.first().map(|pack| bucket.missing(pack));
    swept.lacks_packs = !unseen_packs.is_empty();

    let mut counts = BTreeMap::<PartitionId, u64>::new();
    let mut listed = bucket.list(names::TOPICS);
    while let Some(object) = listed.try_next().await? {
        let Some(name) = RangeName::parse(&object) else { continue };
        let Some((log, leader_epoch)) = latest_logs.get(&name.partition) else {
            swept.unknown_topics.insert(name.partition.topic);
            continue;
        };
        let is_of_deposed_leader = name.sequence > log.copy.sequence && name.leader_epoch < *leader_epoch;
        if is_of_deposed_leader
            || kept_logs.get(&name.partition).is_some_and(|(old, _)| has_dropped(old, &name))
        {
            remover.remove(object).await?;
        } else if may_have(log, &name) {
            *counts.entry(name.partition).or_default() += 1;
        }
    }
    // Counting spares a walk through every manifest in every sweep.
    for (id, (log, _)) in &latest_logs {
        let first = log.copy.first.as_ref().filter(|first| first.end_offset > log.start.0);
        let expected = log.manifest().map_or(Some(0), |_| Some(log.copy.objects - first?.objects_before));
        if expected != Some(counts.get(id).copied().unwrap_or(0)) {
            match compare(&mut remover, *id, log).await {
                Err(error) if error.is_retriable() => return Err(error),
                Err(fault) => swept.broken_copies.push(BrokenCopy {
                    partition: *id,
                    first_sequence: log.copy.first_sequence,
                    fault,
                }),
                Ok(()) => {}
            }
        }
    }
    remover.flush().await.map(|()| swept)
}

/// Removes the objects that were uploaded for a copy and never added to it. Fails if one that was added is missing.
async fn compare(remover: &mut Remover<'_>, id: PartitionId, log: &RemoteLog) -> Result<()> {
    let bucket = remover.bucket;
    let is_candidate = |object: &String| {
        std::future::ready(RangeName::parse(object).is_some_and(|name| may_have(log, &name)))
    };
    let mut unlisted: BTreeSet<_> =
        bucket.list(&names::partition_dir(id)).try_filter(is_candidate).try_collect().await?;
    let mut missing = None;
    if let Some(mut walk) = log.manifest().map(Walk::new) {
        while let Some((_, location)) = walk.next(bucket, |span| span.end_offset > log.start.0).await? {
            if !unlisted.remove(&location.object) {
                missing.get_or_insert(location.object);
            }
        }
    }
    for object in unlisted {
        remover.remove(object).await?;
    }
    missing.map_or(Ok(()), |object| Err(bucket.missing(&object)))
}

/// Notes when each of `deleted` was first found, and removes the objects of those that were found `retention_ms` ago.
pub async fn sweep_deleted_topics(
    bucket: &Bucket,
    deleted: &BTreeSet<TopicId>,
    now_ms: i64,
    retention_ms: i64,
) -> Result<()> {
    let notes: Vec<_> = bucket.list(names::DELETED).try_collect().await?;
    let mut unnoted = deleted.clone();
    let mut remover = Remover::new(bucket);
    for note in notes {
        let Some((topic, noticed_ms)) = names::parse_deletion(&note) else { continue };
        unnoted.remove(&topic);
        if now_ms.saturating_sub(noticed_ms) >= retention_ms {
            remover.remove_in(&names::topic_dir(topic), |name| RangeName::parse(name).is_some()).await?;
            bucket.delete(&[note]).await?;
        }
    }
    for topic in unnoted {
        bucket.put(&names::deletion(topic, now_ms), vec![format!("topic.id={topic}\n").into()]).await?;
    }
    Ok(())
}
