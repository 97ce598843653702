//! Drops from the disk what the bucket has. The metadata records that first, so that every later leader knows where
//! those records are. None of it needs the bucket to answer.

use anabranch_api::Result;
use anabranch_api::internal::remote_log_edit::Edit;
use anabranch_api::internal::{EditBucketRequest, Offload, RemoteLogEdit, TrimRequest};
use anabranch_cluster::image::RemoteLog;
use anabranch_record::{LeaderEpoch, Offset};

use super::{Host, IDLE_MS, edit_logs, edit_request};
use crate::Replicas;
use crate::inbox::Wakers;
use crate::partition::Partition;

const EDITS_AT_ONCE: usize = 10_000;

pub(super) async fn run(host: &impl Host) {
    loop {
        // It fails only without the metadata service, which health shows by itself.
        if let Err(error) = offload(host).await {
            tracing::debug!("cannot drop what the bucket has: {error}");
        }
        host.sleep(IDLE_MS).await;
    }
}

async fn offload(host: &impl Host) -> Result<()> {
    let Some(info) = host.replicas().image().bucket.clone() else { return Ok(()) };
    let review = || {
        let replicas = host.replicas().clone();
        host.blocking(move || {
            let is_filling = replicas.is_disk_filling();
            let image = replicas.image();
            let edits = replicas.all().into_iter().filter_map(|partition| {
                let state = image.topics.get(&partition.id.topic)?.partition(partition.id.index).ok()?;
                review(&partition, LeaderEpoch(state.leader_epoch), is_filling)
            });
            edits.take(EDITS_AT_ONCE).collect::<Vec<_>>()
        })
    };
    let edits = review().await?;
    if !edits.is_empty() && host.replicas().image().writable_bucket().is_some() {
        edit_logs(host, &info, edits).await?;
        review().await?;
    }
    Ok(())
}

/// Drops what the metadata allows, and returns what more this replica asks for.
fn review(partition: &Partition, epoch: LeaderEpoch, is_disk_filling: bool) -> Option<RemoteLogEdit> {
    let remote = partition.remote.log().filter(|remote| remote.manifest().is_some())?;
    if partition.remote.is_loading() || partition.log.offline_reason().is_some() {
        return None;
    }
    // A log that differs from the copy is for the leader to deal with.
    let continues = partition.continues(&remote);
    if remote.has_history() && continues {
        partition.drop_local_before(remote.offloaded_before);
    }
    let config = partition.config();
    let misses_tombstones = partition.log.tombstones_removed_before() > remote.end();
    if !config.offloads() || !continues || misses_tombstones {
        return None;
    }
    let local_start = partition.log.log_start_offset();
    let wanted = if is_disk_filling { Offset::MAX } else { partition.remote.wanted_start() };
    let before = wanted.min(remote.end());
    if before <= local_start.max(remote.offloaded_before).max(remote.start) {
        return None;
    }
    if is_disk_filling {
        // Only whole segments free any space.
        partition.log.roll();
    }
    Some(offload_edit(partition, epoch, &remote, before))
}

pub(super) fn offload_edit(
    partition: &Partition,
    epoch: LeaderEpoch,
    remote: &RemoteLog,
    before: Offset,
) -> RemoteLogEdit {
    let offload = Offload { before_offset: before.0, first_sequence: remote.copy.first_sequence };
    partition.edit(epoch, partition.log.log_start_offset(), Some(Edit::Offload(offload)))
}

impl Partition {
    /// The metadata must have recorded that the records are deleted, or are in the bucket.
    pub(super) fn drop_local_before(&self, offset: Offset) {
        let log = &self.log;
        let offset = offset.min(log.high_watermark());
        if offset <= log.log_start_offset() || log.awaits_checkpoint() {
            return;
        }
        match log.delete_records_before(offset) {
            Ok(_) => self.notify_feeds(&mut Wakers::default()),
            Err(error) => tracing::warn!("cannot drop the old records of {self}: {error}"),
        }
    }

    /// Whether deleting the records before `offset` must go through the metadata first, or they could come back.
    pub(crate) fn must_commit_start(&self, offset: Offset) -> bool {
        let has_them = |remote: &RemoteLog| remote.manifest().is_some() && remote.start < offset;
        self.remote
            .log()
            .is_some_and(|remote| has_them(&remote) && (remote.has_history() || self.config().offloads()))
    }
}

impl Replicas {
    /// What the metadata must record before [`trim`](Self::trim) takes this request, which must name its offset.
    pub fn edit_before_trim(&self, request: &TrimRequest) -> Result<Option<EditBucketRequest>> {
        let partition = self.partition(request.partition.clone().try_into()?)?;
        let leading = partition.serving()?;
        let offset = Offset(request.before_offset());
        let Some(info) = self.image().bucket.clone() else { return Ok(None) };
        if offset > leading.high_watermark {
            return Ok(None);
        }
        if offset > partition.log_start_offset() {
            self.remote.cuts.note_trim(&partition);
        }
        if !partition.must_commit_start(offset) {
            return Ok(None);
        }
        self.note_trim(&partition, offset);
        Ok(Some(EditBucketRequest {
            logs: vec![partition.edit(leading.epoch, offset, None)],
            ..edit_request(self, &info)
        }))
    }
}
