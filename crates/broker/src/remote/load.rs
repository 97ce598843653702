//! Fills the log of a leader that lacks what the bucket has, before it serves.
//!
//! After a restore that is the partition's tail, or all of a compacted one. After an unclean election it is nothing, and
//! the log only moves on to where the history ends, so that no offset is used twice. Followers copy all this as usual, and
//! a new leader goes on from the end of its own log.

use std::sync::Arc;

use anabranch_api::internal::remote_log_edit::Edit;
use anabranch_api::internal::{BucketInfo, Location};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_bucket::{Bucket, Walk, decode_index};
use anabranch_cluster::image::RemoteLog;
use anabranch_record::{HEADER_LEN, LeaderEpoch, Offset, batches, gap_fillers};
use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::offload::offload_edit;
use super::upload::is_passing;
use super::{Host, edit_logs, open};
use crate::Replicas;
use crate::errors;
use crate::inbox::Wakers;
use crate::mirror::{OpenTransaction, SplitBatch};
use crate::partition::Partition;

const TASK: &str = "loading from the bucket";
const LOADS_AT_ONCE: usize = 8;
const LOOK_INTERVAL_MS: u64 = 250;
const COMMIT_POLL_MS: u64 = 5;
/// A partition whose followers take longer than this lets others go first.
const COMMIT_TIMEOUT_MS: u64 = 5_000;

pub(super) async fn run(host: &impl Host) {
    let replicas = host.replicas();
    loop {
        if let Some(info) = replicas.image().bucket.clone() {
            let mut loading: Vec<_> =
                replicas.all().into_iter().filter(|one| one.remote.is_loading()).collect();
            // Groups and transactions wait for the cluster's own topics.
            loading.sort_by_key(|partition| !partition.internal);
            let outcomes =
                stream::iter(loading).map(|one| load(host, &info, one)).buffer_unordered(LOADS_AT_ONCE);
            let failures =
                outcomes.filter_map(async |outcome| outcome.err().filter(|error| !is_passing(error)));
            let first = failures.fold(None, async |first, error| first.or(Some(error))).await;
            replicas.remote.report(TASK, &first.map_or(Ok(()), Err));
        }
        host.sleep(LOOK_INTERVAL_MS).await;
    }
}

async fn load(host: &impl Host, info: &BucketInfo, partition: Arc<Partition>) -> Result<()> {
    let epoch = partition.leading()?.epoch;
    let loader = Loader { replicas: host.replicas().clone(), partition, epoch };
    let partition = &loader.partition;
    let remote = partition.remote.log().unwrap_or_default();
    let loaded = match &remote.load {
        Some(_) => loader.restore(host, info, &remote).await,
        None if remote.has_history() && !partition.continues(&remote) => {
            loader.skip_to_copy(host, info, &remote).await
        }
        None => Ok(()),
    };
    loaded.map_err(|error| error.context(partition))?;
    host.blocking(move || loader.finish()).await?
}

#[derive(Clone)]
struct Loader {
    replicas: Arc<Replicas>,
    partition: Arc<Partition>,
    epoch: LeaderEpoch,
}

impl Loader {
    async fn restore(&self, host: &impl Host, info: &BucketInfo, remote: &RemoteLog) -> Result<()> {
        let load = remote.load.as_ref().expect("the partition is being restored");
        let bucket = open(host, info)?;
        let start = Offset(load.start_offset);
        let is_lacking =
            |end_offset: i64| Offset(end_offset) > self.partition.log.log_end_offset().max(start);
        if let Some(mut walk) = load.manifest.as_ref().map(Walk::new) {
            while let Some((_, index)) = walk.next(&bucket, |span| is_lacking(span.end_offset)).await? {
                self.load_range(host, &bucket, &index).await?;
            }
        }
        for span in load.tail.iter().filter(|span| is_lacking(span.end_offset)) {
            self.load_range(host, &bucket, &span.location.clone().unwrap_or_default()).await?;
        }
        let epoch = self.partition.log.latest_epoch().unwrap_or(LeaderEpoch(remote.copy.last_epoch));
        let end = Offset(load.end_offset);
        self.append(host, move |_, from| fillers(from, end, epoch)).await?;
        self.drop_before(host, start.max(remote.offloaded_before)).await?;
        edit_logs(host, info, vec![self.partition.edit(self.epoch, Offset::ZERO, Some(Edit::Loaded(true)))])
            .await
    }

    async fn load_range(&self, host: &impl Host, bucket: &Bucket, index: &Location) -> Result<()> {
        for (block, location) in decode_index(index, bucket.read(index).await?)? {
            if Offset(block.end_offset) > self.partition.log.log_end_offset() {
                let stored = bucket.read(&location).await?.slice(..block.batch_bytes as usize);
                self.append(host, move |_, from| with_fillers(&stored, from)).await?;
            }
        }
        Ok(())
    }

    async fn skip_to_copy(&self, host: &impl Host, info: &BucketInfo, remote: &RemoteLog) -> Result<()> {
        let end = remote.end();
        let epoch = self.epoch;
        let now_ms = self.replicas.clock.now_ms();
        tracing::warn!(
            "{} lacks records that the bucket has, and goes on from there, at offset {end}",
            self.partition
        );
        let skip = move |partition: &Partition, from: Offset| {
            // Their real markers are in the bucket. These only end the transactions in a log that is about to drop them.
            let open = OpenTransaction::all_in(&partition.log).into_iter().zip(from.0..end.0);
            let mut batches: Vec<_> =
                open.map(|(one, offset)| one.abort_marker(Offset(offset), epoch, now_ms)).collect();
            batches.extend(fillers(from + batches.len() as i64, end, epoch));
            batches
        };
        self.append(host, skip).await?;
        edit_logs(host, info, vec![offload_edit(&self.partition, epoch, remote, end)]).await?;
        match self.partition.remote.log() {
            Some(remote) if remote.offloaded_before >= end => self.drop_before(host, end).await,
            _ => Err(Error::new(
                ErrorCode::Unavailable,
                "the metadata has yet to record where its history ends",
            )),
        }
    }

    fn check_role(&self) -> Result<()> {
        if self.partition.leading()?.epoch != self.epoch {
            return Err(Error::new(ErrorCode::NotLeader, "it has a new leader epoch"));
        }
        Ok(())
    }

    /// Appends the batches that `make` gives for the log's end, and waits until they are committed.
    async fn append(
        &self,
        host: &impl Host,
        make: impl FnOnce(&Partition, Offset) -> Vec<SplitBatch> + Send + 'static,
    ) -> Result<()> {
        let loader = self.clone();
        let append = move || {
            let Self { replicas, partition, .. } = &loader;
            let _same_role = partition.changing.lock();
            loader.check_role()?;
            let batches = make(partition, partition.log.log_end_offset());
            replicas.admit(partition, batches.iter().map(|(header, _)| header.size()).sum())?;
            let mut runs = batches.chunk_by(|(one, _), (next, _)| one.leader_epoch == next.leader_epoch);
            runs.try_for_each(|run| replicas.append_mirrored(partition, run))
        };
        host.blocking(append).await??;
        let log = &self.partition.log;
        self.await_followers(host, || log.high_watermark() == log.log_end_offset()).await
    }

    async fn await_followers(&self, host: &impl Host, is_done: impl Fn() -> bool) -> Result<()> {
        for _ in 0..COMMIT_TIMEOUT_MS / COMMIT_POLL_MS {
            if is_done() {
                return Ok(());
            }
            self.check_role()?;
            host.sleep(COMMIT_POLL_MS).await;
        }
        Err(Error::new(ErrorCode::TimedOut, "its followers have yet to copy what was loaded"))
    }

    async fn drop_before(&self, host: &impl Host, offset: Offset) -> Result<()> {
        let loader = self.clone();
        let drop = move || {
            let _same_role = loader.partition.changing.lock();
            loader.check_role()?;
            loader.partition.log.delete_records_before(offset).map_err(errors::from_store)?;
            loader.partition.notify_feeds(&mut Wakers::default());
            Result::<()>::Ok(())
        };
        host.blocking(drop).await??;
        // Otherwise a follower that took over would show the filler as a gap.
        let has_moved =
            || self.partition.as_leader(|leader| leader.has_started_everywhere(offset)) == Some(true);
        self.await_followers(host, has_moved).await
    }

    fn finish(&self) -> Result<()> {
        let partition = &self.partition;
        let _same_role = partition.changing.lock();
        self.check_role()?;
        if partition.remote.log().is_none_or(|remote| remote.load.is_none()) {
            partition.remote.finish_loading();
        }
        Ok(())
    }
}

fn fillers(from: Offset, until: Offset, epoch: LeaderEpoch) -> Vec<SplitBatch> {
    gap_fillers(from..until, epoch).map(|header| (header, Bytes::new())).collect()
}

/// The batches from `next` on, with the offsets between them filled.
fn with_fillers(stored: &Bytes, mut next: Offset) -> Vec<SplitBatch> {
    let mut filled = Vec::new();
    for batch in batches(stored).flatten() {
        let header = *batch.header();
        if header.base_offset >= next {
            filled.extend(fillers(next, header.base_offset, header.leader_epoch));
            filled.push((header, stored.slice_ref(&batch.as_bytes()[HEADER_LEN..])));
            next = header.next_offset();
        }
    }
    filled
}
