//! The supervisor's slow work: sweeping the bucket, and after a restore, copying the history to the new prefix.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_api::Result;
use anabranch_api::internal::edit_bucket_request::Edit;
use anabranch_api::internal::{BucketInfo, RemoteCopy, RemoteLogEdit, remote_log_edit};
use anabranch_bucket::{BrokenCopy, Bucket, Swept, Walk, names, sweep_deleted_topics};
use anabranch_cluster::image::RemoteLog;
use anabranch_cluster::{Image, PartitionId};
use futures_util::TryStreamExt;
use futures_util::stream::FuturesUnordered;

use super::supervisor::supervised;
use super::{Host, IDLE_MS, edit_bucket, edit_logs, open};

const SWEEPING: &str = "sweeping the bucket";
const CHECKING: &str = "checking the backup";
const COPYING: &str = "copying the restored history";
/// A sweep comes after this many upload intervals. An object has been unused for as long when it goes.
const INTERVALS_PER_SWEEP: i64 = 12;
const RETRY_MS: u64 = 2_000;
const COPIES_AT_ONCE: usize = 4;

pub(super) async fn run(host: &impl Host) {
    let remote = &host.replicas().remote;
    loop {
        let Some(info) = supervised(host).filter(|info| info.claimed && info.halt.is_empty()) else {
            [SWEEPING, CHECKING, COPYING].into_iter().for_each(|task| remote.report(task, &Ok(())));
            host.sleep(IDLE_MS).await;
            continue;
        };
        let (task, outcome) = if info.restore.as_ref().is_some_and(|restore| !restore.copied) {
            (COPYING, copy_history(host, &info).await)
        } else {
            (SWEEPING, sweep_if_due(host, &info).await)
        };
        remote.report(task, &outcome);
        host.sleep(if outcome.is_ok() { IDLE_MS } else { RETRY_MS }).await;
    }
}

async fn sweep_if_due(host: &impl Host, info: &BucketInfo) -> Result<()> {
    let replicas = host.replicas();
    let settings = replicas.image().bucket_settings(replicas.id());
    let Some((kept, latest)) = info.kept.as_ref().zip(info.latest.as_ref()) else { return Ok(()) };
    let Some(now_ms) = replicas.clock.trusted_now_ms() else { return Ok(()) };
    // The absolute difference is used, since a clock that was ahead may have been set back.
    let is_due = (latest.taken_ms - kept.taken_ms).abs() >= INTERVALS_PER_SWEEP * settings.upload_interval_ms;
    if !is_due {
        return Ok(());
    }
    let bucket = open(host, info)?;
    bucket.check_claim(&info.id).await?;
    let mut swept = anabranch_bucket::sweep(&bucket, &kept.object, &latest.object).await?;
    replicas.remote.report(CHECKING, &verdict(&replicas.image(), &swept));
    if swept.lacks_packs {
        replicas.remote.lacks_packs.store(true, SeqCst);
    }
    edit_logs(host, info, discard(&replicas.image(), &swept.broken_copies)).await?;
    edit_bucket(host, info, Edit::Kept(latest.clone())).await?;
    // This image is newer than the listing, so a topic that it lacks is not one that has just been created.
    let image = replicas.image();
    swept.unknown_topics.retain(|topic| !image.topics.contains_key(topic));
    sweep_deleted_topics(&bucket, &swept.unknown_topics, now_ms, settings.deleted_topic_retention_ms).await
}

/// The first fault that a sweep has found, with its partition's name and how many others are broken.
fn verdict(image: &Image, swept: &Swept) -> Result<()> {
    let named = |copy: &BrokenCopy| {
        let name = format!("{}-{}", image.topics.get(&copy.partition.topic)?.name, copy.partition.index);
        Some(copy.fault.clone().context(match swept.broken_copies.len() {
            1 => name,
            count => format!("{name}, one of {count} such partitions"),
        }))
    };
    swept.broken_copies.iter().find_map(named).or(swept.fault.clone()).map_or(Ok(()), Err)
}

/// Empties the copies whose logs have all their records, so that the leaders upload those again.
fn discard(image: &Image, copies: &[BrokenCopy]) -> Vec<RemoteLogEdit> {
    let edit = |&BrokenCopy { partition: id, first_sequence, .. }: &BrokenCopy| {
        let log = image.remote_logs.get(&id)?;
        let sequence = log.copy.sequence + 1;
        let empty = RemoteCopy { sequence, first_sequence: sequence, ..RemoteCopy::default() };
        (log.copy.first_sequence == first_sequence && !log.has_history()).then(|| RemoteLogEdit {
            partition: Some(id.into()),
            start_offset: log.start.0,
            edit: Some(remote_log_edit::Edit::Copy(empty)),
            ..RemoteLogEdit::default()
        })
    };
    copies.iter().filter_map(edit).collect()
}

async fn copy_history(host: &impl Host, info: &BucketInfo) -> Result<()> {
    let bucket = open(host, info)?;
    let image = host.replicas().image();
    let is_loading = image.bucket_restore().is_some_and(|restore| !restore.unplaced.is_empty())
        || image.remote_logs.values().any(|log| log.load.is_some());
    // Serving comes first.
    if is_loading {
        return Ok(());
    }
    bucket.check_claim(&info.id).await?;
    for (id, log) in image.remote_logs.iter().filter(|(_, log)| log.has_history()) {
        let name = &image.topics[&id.topic].name;
        copy_partition(&bucket, *id, log)
            .await
            .map_err(|error| error.context(format_args!("{name}-{}", id.index)))?;
    }
    edit_bucket(host, info, Edit::Copied(true)).await
}

/// The oldest go first, since a cluster that still runs will delete those first.
async fn copy_partition(bucket: &Bucket, id: PartitionId, log: &RemoteLog) -> Result<()> {
    let present: BTreeSet<_> = bucket.list(&names::partition_dir(id)).try_collect().await?;
    let Some(mut walk) = log.manifest().map(Walk::new) else { return Ok(()) };
    let mut copies = FuturesUnordered::new();
    while let Some((span, location)) = walk.next(bucket, |span| span.end_offset > log.start.0).await? {
        if !present.contains(&location.object) {
            copies.push(async move {
                let offsets = format!("offsets {} to {}", span.base_offset, span.end_offset - 1);
                bucket.adopt(&location.object).await.map_err(|error| error.context(offsets))
            });
        }
        if copies.len() >= COPIES_AT_ONCE {
            copies.try_next().await?;
        }
    }
    copies.try_collect().await
}
