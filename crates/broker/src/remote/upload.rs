//! Carries out the leaders' plans, in rounds: a restore point's tails go up, and then each partition takes one step.
//!
//! An object is written with its manifest, and only then is the pointer to it committed, under the leader's epoch.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use anabranch_api::internal::remote_log_edit::Edit;
use anabranch_api::internal::{BucketInfo, RemoteCopy, RemoteLogEdit, Span};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_bucket::names::RangeName;
use anabranch_bucket::{Bucket, ObjectWriter, Walk, append_span, decode_manifest};
use anabranch_cluster::PartitionId;
use anabranch_record::Offset;
use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::plan::{Conditions, Expiry, Plan, Step};
use super::supervisor::reason_to_halt;
use super::{Host, IDLE_MS, Sizes, edit_logs, open, ranges, sleep_unless, tails};
use crate::Replicas;
use crate::read::{Effort, Urgency};

pub(super) const TASK: &str = "uploading to the bucket";
/// Each holds an object in memory.
const UPLOADS_AT_ONCE: usize = 3;
/// Uploads that begin together take the cores from clients. With this between them, they overlap only while they wait.
const UPLOAD_SPACING_MS: u64 = 15;
const EDITS_AT_ONCE: usize = 1000;
const RETRY_MS: u64 = 1000;
/// How soon to look again while a restore point waits for a transaction or a follower.
const CUT_POLL_MS: u64 = 50;
/// How much of what expires is decoded at a time, to find the lanes' last records.
const NOTING_BYTES: usize = 32 << 20;
/// That search stops at each download. One round waits for so many, with this pause.
const NOTING_TRIES: usize = 100;
const NOTING_PAUSE_MS: u64 = 10;

pub(super) async fn run(host: &impl Host) {
    let replicas = host.replicas();
    let remote = &replicas.remote;
    let started_ms = replicas.clock.steady_ms();
    let mut is_sole_writer = false;
    loop {
        remote.cuts.expire(replicas.clock.steady_ms());
        let Some(info) = replicas.image().writable_bucket().cloned() else {
            remote.report(TASK, &Ok(()));
            sleep_unless(host, IDLE_MS, &remote.uploads_wanted).await;
            continue;
        };
        let mut round = Round { info, has_changed: false, fault: None };
        let outcome = async {
            // This process may run on a copy of a broker's directory, and no restore point need be due yet. After a
            // failure the prefix may be gone, as with a lost mount.
            if !is_sole_writer {
                check_sole_writer(host, &round.info).await?;
                is_sole_writer = true;
            }
            round.run(host, started_ms).await
        };
        let outcome = outcome.await;
        let failure = outcome.as_ref().err().or(round.fault.as_ref());
        remote.report(TASK, &failure.cloned().map_or(Ok(()), Err));
        match outcome {
            Ok(()) if round.has_changed => {}
            Ok(()) if remote.cuts.is_waiting() => {
                sleep_unless(host, CUT_POLL_MS, &remote.uploads_wanted).await
            }
            Ok(()) => sleep_unless(host, IDLE_MS, &remote.uploads_wanted).await,
            Err(error) => {
                is_sole_writer = false;
                remote.cuts.fail(None, &error);
                sleep_unless(host, RETRY_MS, &remote.uploads_wanted).await;
            }
        }
    }
}

async fn check_sole_writer(host: &impl Host, info: &BucketInfo) -> Result<()> {
    let bucket = open(host, info)?;
    bucket.check_claim(&info.id).await?;
    let reason = reason_to_halt(host, &bucket).await?;
    reason.map_or(Ok(()), |reason| Err(Error::new(ErrorCode::Unavailable, reason)))
}

struct Round {
    info: BucketInfo,
    /// A copy has changed, so there may be more to do at once.
    has_changed: bool,
    /// The first failure that is of one partition, and holds up no other.
    fault: Option<Error>,
}

impl Round {
    async fn run(&mut self, host: &impl Host, started_ms: i64) -> Result<()> {
        let replicas = host.replicas();
        let bucket = &open(host, &self.info)?;
        let attempt = replicas.remote.cuts.uploading_attempt();
        let planning = replicas.clone();
        let sizes = host.sizes();
        let plans = host.blocking(move || plan_all(&planning, sizes, started_ms, attempt.is_some())).await?;

        let mut ready = Vec::new();
        let mut busy = Vec::new();
        for plan in plans {
            match plan {
                Ok(mut plan) => {
                    let step = plan.step.take();
                    let plan = Arc::new(plan);
                    ready.extend((!plan.is_urgent).then(|| plan.clone()));
                    busy.extend(step.map(|step| (plan, step)));
                }
                Err(fault) => self.note_fault(replicas, fault),
            }
        }
        if let Some(attempt) = attempt {
            tails::upload(host, bucket, &self.info, attempt, ready).await?;
        }
        self.take_steps(host, bucket, busy).await
    }

    fn note_fault(&mut self, replicas: &Replicas, (id, error): Fault) {
        replicas.remote.cuts.fail(Some(id), &error);
        self.fault.get_or_insert(error);
    }

    async fn take_steps(
        &mut self,
        host: &impl Host,
        bucket: &Bucket,
        busy: Vec<(Arc<Plan>, Step)>,
    ) -> Result<()> {
        let take = async |(plan, step): (Arc<Plan>, Step)| (take_step(host, bucket, &plan, step).await, plan);
        let pace = async |(place, job): (usize, (Arc<Plan>, Step))| {
            if place > 0 && matches!(job.1, Step::Upload(_)) {
                host.sleep(UPLOAD_SPACING_MS).await;
            }
            job
        };
        let paced = stream::iter(busy).enumerate().then(pace);
        let mut taken = pin!(paced.map(take).buffer_unordered(UPLOADS_AT_ONCE).ready_chunks(EDITS_AT_ONCE));
        while let Some(outcomes) = taken.next().await {
            let mut edits = Vec::new();
            let mut plans = Vec::new();
            for (outcome, plan) in outcomes {
                match outcome {
                    Ok(edit) => {
                        edits.extend(edit);
                        plans.push(plan);
                    }
                    Err(error) if is_passing(&error) => {}
                    Err(error) if error.is_retriable() => return Err(error),
                    Err(error) => self.note_fault(host.replicas(), (plan.partition.id, error)),
                }
            }
            if !edits.is_empty() {
                bucket.check_claim(&self.info.id).await?;
            }
            edit_logs(host, &self.info, edits).await?;
            self.has_changed |=
                host.blocking(move || plans.iter().filter(|plan| follow_start(plan)).count() > 0).await?;
        }
        Ok(())
    }
}

type Fault = (PartitionId, Error);

/// Whether the partition has only changed since the plan was made.
pub(super) fn is_passing(error: &Error) -> bool {
    matches!(error.code(), ErrorCode::NotLeader | ErrorCode::OffsetOutOfRange)
}

/// The plans that have a step, or all of them.
fn plan_all(replicas: &Replicas, sizes: Sizes, started_ms: i64, all: bool) -> Vec<Result<Plan, Fault>> {
    let steady_ms = replicas.clock.steady_ms();
    let conditions = Conditions {
        sizes,
        steady_ms,
        trusted_now_ms: replicas.clock.trusted_now_ms(),
        running_ms: steady_ms - started_ms,
        applies_retention: replicas.image().bucket_restore().is_none(),
        is_disk_filling: replicas.is_disk_filling(),
    };
    let plans = replicas.all().into_iter().filter_map(|partition| {
        let leading = partition.serving().ok()?;
        Some(Plan::new(&partition, &leading, conditions).map_err(|error| (partition.id, error)))
    });
    plans.filter(|plan| all || !plan.as_ref().is_ok_and(|plan| plan.step.is_none())).collect()
}

/// Drops from the log what retention has dropped from the copy. Returns whether the step was committed.
fn follow_start(plan: &Plan) -> bool {
    let Plan { partition, remote: old, .. } = plan;
    let Some(new) = partition.remote.log().filter(|new| new.copy.sequence > old.copy.sequence) else {
        return false;
    };
    if new.start > plan.start && partition.leading().is_ok_and(|leading| leading.epoch == plan.epoch) {
        partition.drop_local_before(new.start);
    }
    true
}

async fn take_step(
    host: &impl Host,
    bucket: &Bucket,
    plan: &Arc<Plan>,
    step: Step,
) -> Result<Option<RemoteLogEdit>> {
    let changed = match step {
        Step::Replace(copy, start) => Ok(Some((copy, start))),
        Step::Expire(expiry) => expire(host, bucket, plan, expiry).await,
        Step::Upload(offsets) => {
            upload(host, bucket, plan, offsets).await.map(|copy| Some((copy, plan.start)))
        }
    };
    let changed = match changed {
        // The log has all of it, so the copy can be made again.
        Err(error)
            if error.code() == ErrorCode::StorageFailed && plan.has_copy && !plan.remote.has_history() =>
        {
            tracing::warn!("copying {} to the bucket afresh: {error}", plan.partition);
            Some((plan.emptied(), plan.partition.log.log_start_offset()))
        }
        changed => changed?,
    };
    Ok(changed.map(|(copy, start)| plan.partition.edit(plan.epoch, start, Some(Edit::Copy(copy)))))
}

/// The copy without what has expired, and its start. Absent while the lanes' last records are being looked for.
async fn expire(
    host: &impl Host,
    bucket: &Bucket,
    plan: &Plan,
    expiry: Expiry,
) -> Result<Option<(RemoteCopy, Offset)>> {
    let mut walk = Walk::new(plan.remote.manifest().expect("only a copy expires"));
    let first = walk.next(bucket, |span| !expiry.covers(span)).await?.map(|(span, _)| span);
    let start = first.as_ref().map_or(plan.remote.end(), |first| Offset(first.base_offset)).max(plan.start);
    let mut noted = plan.start;
    for _ in 0..NOTING_TRIES {
        let replicas = host.replicas().clone();
        let partition = plan.partition.clone();
        let note = move || {
            replicas.note_deletion(&partition, start, Urgency::MayWait, &mut Effort::blocking(NOTING_BYTES))
        };
        noted = host.blocking(note).await?;
        if noted >= start || noted > plan.start {
            break;
        }
        host.sleep(NOTING_PAUSE_MS).await;
    }
    Ok(if noted >= start {
        Some((RemoteCopy { first, ..plan.continued() }, start))
    } else {
        (noted > plan.start).then(|| (plan.continued(), noted))
    })
}

async fn upload(
    host: &impl Host,
    bucket: &Bucket,
    plan: &Arc<Plan>,
    offsets: Range<Offset>,
) -> Result<RemoteCopy> {
    let mut root = match plan.remote.manifest().filter(|_| plan.has_copy) {
        Some(location) => decode_manifest(location, bucket.read(location).await?)?,
        None => Vec::new(),
    };
    root.retain(|span| span.end_offset > plan.start.0);
    let plan = plan.clone();
    let sizes = host.sizes();
    let random = host.random();
    let now_ms = host.replicas().clock.now_ms();
    let write = move || write_object(&plan, offsets, root, sizes, random, now_ms);
    let (copy, (name, content)) = host.blocking(write).await??;
    bucket.put(&name, content).await.map(|()| copy)
}

/// The copy with one more object, and that object's name and content.
fn write_object(
    plan: &Plan,
    offsets: Range<Offset>,
    root: Vec<Span>,
    sizes: Sizes,
    random: u64,
    now_ms: i64,
) -> Result<(RemoteCopy, (String, Vec<Bytes>))> {
    let partition = &plan.partition;
    let blocks = ranges::read(partition, offsets.clone(), sizes)?;
    let end_offset = blocks.last().expect("the range has an offset").end_offset;
    let last_epoch = partition.log.epoch_for_offset(Offset(end_offset - 1));
    let last_epoch =
        last_epoch.ok_or_else(|| Error::new(ErrorCode::OffsetOutOfRange, "the records have been deleted"))?;
    let mut copy = if plan.has_copy { plan.continued() } else { plan.emptied() };
    let name = RangeName {
        partition: partition.id,
        base_offset: offsets.start.0,
        end_offset,
        sequence: copy.sequence,
        leader_epoch: plan.epoch.0,
        random,
    };
    let mut writer = ObjectWriter::new(name.to_string());
    let span = Span {
        bytes_before: copy.bytes,
        objects_before: copy.objects,
        ..writer.add_range(partition.id, blocks, now_ms)
    };
    copy.first.get_or_insert(Span { location: None, ..span });
    copy.bytes += span.bytes;
    copy.objects += 1;
    copy.end_offset = end_offset;
    copy.last_epoch = last_epoch.0;
    copy.manifest = Some(append_span(&mut writer, root, span, sizes.fanout));
    Ok((copy, writer.finish()))
}
