//! Notes where each partition that this broker leads ends, for a restore point.
//!
//! A transaction coordinator acts only on what its log has answered. So while those answers are held, no transaction
//! takes a partition or is decided, and the logs' ends are as a crash at one moment would have left them. A restored
//! coordinator then finishes what was decided, and aborts the rest.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_api::internal::{CutRequest, CutResponse, CutStep, PartitionPoint, PointName};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::{PartitionId, names};
use anabranch_record::{LeaderEpoch, Offset};
use parking_lot::Mutex;

use super::upload;
use crate::Replicas;
use crate::partition::Partition;

/// The longest that the coordinators wait, if a broker or the supervisor falls silent. It usually takes milliseconds.
const HOLD_MS: i64 = 2_000;
/// An attempt that the supervisor no longer asks about ends.
const ABANDONED_MS: i64 = 15_000;
const PARTITIONS_PER_RESPONSE: usize = 5_000;

/// Where one partition was cut.
#[derive(Clone, Debug)]
pub(super) struct Mark {
    pub(super) partition: Arc<Partition>,
    pub(super) epoch: LeaderEpoch,
    pub(super) end: Offset,
}

#[derive(Debug)]
struct Attempt {
    id: u64,
    previous: PointName,
    heard_ms: i64,
    is_uploading: bool,
    /// The partitions that are not in the bucket yet.
    marks: BTreeMap<PartitionId, Mark>,
    done: Vec<PartitionPoint>,
    failure: Option<Error>,
}

impl Attempt {
    /// Whether it has yet to note where the partition starts.
    fn needs(&self, partition: PartitionId) -> bool {
        self.failure.is_none() && (!self.is_uploading || self.marks.contains_key(&partition))
    }

    fn unmark_all(&mut self) {
        std::mem::take(&mut self.marks).values().for_each(Mark::release);
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.unmark_all();
    }
}

#[derive(Debug)]
pub(super) struct Cuts {
    attempt: Mutex<Option<Attempt>>,
    /// By the steady clock.
    held_until_ms: AtomicI64,
}

impl Default for Cuts {
    fn default() -> Self {
        Self { attempt: Mutex::default(), held_until_ms: AtomicI64::new(i64::MIN) }
    }
}

impl Mark {
    fn take(partition: &Arc<Partition>) -> Option<Self> {
        partition.as_leader(|_| ())?;
        // Uploads and the cleaner read their limits before they look at this, so those are at or below the cut.
        let mut cut_stable = partition.remote.cut_stable.lock();
        let leading = partition.serving().ok()?;
        let stable = *cut_stable.insert(partition.log.last_stable_offset(leading.high_watermark));
        // Only a mirror's source can end its transactions, and that may be down. The rest is copied again after a restore.
        let end = if leading.config.mirrored().is_some() { stable } else { partition.log.log_end_offset() };
        Some(Self { partition: partition.clone(), epoch: leading.epoch, end })
    }

    fn release(&self) {
        *self.partition.remote.cut_stable.lock() = None;
    }

    /// What must end before the records up to the cut may be uploaded. Fails if they never may.
    pub(super) fn awaited(&self) -> Result<Option<String>> {
        let Self { partition, epoch, end } = self;
        let leading = partition.serving()?;
        if leading.epoch != *epoch {
            return Err(Error::new(ErrorCode::NotLeader, format!("{partition} has a new leader epoch")));
        }
        let stable = partition.log.last_stable_offset(leading.high_watermark);
        Ok(if stable >= *end || !leading.config.is_backed_up {
            None
        } else if stable == leading.high_watermark {
            Some(format!("the replicas of {partition} to commit offset {stable}"))
        } else {
            Some(format!(
                "the transaction that is open at offset {stable} of {partition}; see `anabranch transactions`"
            ))
        })
    }
}

impl Cuts {
    pub(super) fn expire(&self, now_ms: i64) {
        self.attempt.lock().take_if(|attempt| now_ms - attempt.heard_ms >= ABANDONED_MS);
    }

    pub(super) fn uploading_attempt(&self) -> Option<u64> {
        let attempt = self.attempt.lock();
        attempt
            .as_ref()
            .filter(|attempt| attempt.is_uploading && !attempt.marks.is_empty())
            .map(|attempt| attempt.id)
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.uploading_attempt().is_some()
    }

    /// The restore point that an attempt follows, and the partitions that it waits for.
    pub(super) fn pending(&self, id: u64) -> Option<(PointName, BTreeMap<PartitionId, Mark>)> {
        let attempt = self.attempt.lock();
        attempt
            .as_ref()
            .filter(|attempt| attempt.id == id)
            .map(|attempt| (attempt.previous.clone(), attempt.marks.clone()))
    }

    pub(super) fn complete(&self, id: u64, partition: PartitionId, point: PartitionPoint) {
        if let Some(attempt) = self.attempt.lock().as_mut().filter(|attempt| attempt.id == id)
            && let Some(mark) = attempt.marks.remove(&partition)
        {
            mark.release();
            attempt.done.push(point);
        }
    }

    /// Call it before records are deleted on request. A group may have finished with them only since its offsets were
    /// cut, so a restored one would skip them.
    pub(super) fn note_trim(&self, partition: &Partition) {
        if let Some(attempt) = self.attempt.lock().as_mut().filter(|attempt| attempt.needs(partition.id)) {
            let message = format!("a pause in the deletions from {partition}");
            attempt.failure = Some(Error::new(ErrorCode::Unavailable, message));
            attempt.unmark_all();
        }
    }

    /// Fails the attempt if it waits for this partition, or for any.
    pub(super) fn fail(&self, partition: Option<PartitionId>, error: &Error) {
        let waits = |attempt: &&mut Attempt| {
            attempt.is_uploading
                && partition.map_or(!attempt.marks.is_empty(), |id| attempt.marks.contains_key(&id))
        };
        if let Some(attempt) = self.attempt.lock().as_mut().filter(waits) {
            attempt.failure = Some(error.clone());
            attempt.unmark_all();
        }
    }
}

fn step_of(partition: &Partition) -> CutStep {
    match partition.topic.as_str() {
        names::TRANSACTIONS_TOPIC => CutStep::Transactions,
        names::OFFSETS_TOPIC => CutStep::Offsets,
        // After the records, or one could be restored without its schema, whose id would then be given again.
        names::SCHEMAS_TOPIC => CutStep::Release,
        _ => CutStep::Records,
    }
}

impl Replicas {
    /// Whether what a coordinator has appended to this partition, or read from it, must not be answered yet.
    pub fn holds_answers(&self, id: PartitionId) -> bool {
        let until_ms = self.remote.cuts.held_until_ms.load(SeqCst);
        until_ms != i64::MIN
            && self.clock.steady_ms() < until_ms
            && self.get(id).is_some_and(|partition| step_of(&partition) == CutStep::Transactions)
    }

    /// Whether deleting records from this partition now would make a restore point begin again.
    pub(crate) fn is_being_backed_up(&self, id: PartitionId) -> bool {
        self.remote.cuts.attempt.lock().as_ref().is_some_and(|attempt| attempt.needs(id))
    }

    fn mark_for(&self, step: CutStep, attempt: &mut Attempt) {
        for partition in self.all().iter().filter(|partition| step_of(partition) == step) {
            if !attempt.marks.contains_key(&partition.id) {
                attempt.marks.extend(Mark::take(partition).map(|mark| (partition.id, mark)));
            }
        }
    }

    /// Takes one step of a restore point. It does no I/O, and takes as long as there are partitions.
    pub fn cut(&self, request: CutRequest) -> Result<CutResponse> {
        let cuts = &self.remote.cuts;
        let image = self.applied_image();
        let now_ms = self.clock.steady_ms();
        let mut current = cuts.attempt.lock();
        let mut response = CutResponse { image_version: image.version, ..CutResponse::default() };
        if request.step() == CutStep::Begin
            && current.as_ref().is_none_or(|attempt| attempt.id != request.attempt)
        {
            if image.writable_bucket().is_none_or(|bucket| bucket.id != request.bucket_id) {
                return Err(Error::new(ErrorCode::Unavailable, "it has yet to hear of the bucket"));
            }
            let mut led = self.all().into_iter().filter(|partition| partition.as_leader(|_| ()).is_some());
            led.try_for_each(|partition| partition.serving().map(drop))?;
            cuts.held_until_ms.store(i64::MIN, SeqCst);
            *current = Some(Attempt {
                id: request.attempt,
                previous: request.previous.clone().unwrap_or_default(),
                heard_ms: now_ms,
                is_uploading: false,
                marks: BTreeMap::new(),
                done: Vec::new(),
                failure: None,
            });
        }
        let attempt = current.as_mut().filter(|attempt| attempt.id == request.attempt);
        let attempt =
            attempt.ok_or_else(|| Error::new(ErrorCode::Unavailable, "it has given the attempt up"))?;
        attempt.heard_ms = now_ms;
        match request.step() {
            CutStep::Begin => {}
            CutStep::Unspecified => {
                cuts.held_until_ms.store(i64::MIN, SeqCst);
                *current = None;
            }
            // A request that comes late, and for the second time, changes nothing.
            CutStep::Transactions | CutStep::Offsets | CutStep::Records | CutStep::Release
                if attempt.is_uploading => {}
            step @ (CutStep::Transactions | CutStep::Offsets | CutStep::Records) => {
                if step == CutStep::Transactions {
                    let _ = cuts.held_until_ms.compare_exchange(i64::MIN, now_ms + HOLD_MS, SeqCst, SeqCst);
                }
                self.mark_for(step, attempt);
            }
            CutStep::Release => {
                self.mark_for(CutStep::Release, attempt);
                // Another leader of such a log would have held nothing.
                let mut held =
                    attempt.marks.values().filter(|mark| step_of(&mark.partition) == CutStep::Transactions);
                let still_leads = held.try_for_each(|mark| mark.awaited().map(drop));
                if cuts.held_until_ms.swap(i64::MIN, SeqCst) <= self.clock.steady_ms() {
                    return Err(Error::new(
                        ErrorCode::TimedOut,
                        format!("the cut took more than {HOLD_MS} ms"),
                    ));
                }
                still_leads?;
                attempt.is_uploading = true;
                self.remote.uploads_wanted.notify_one();
            }
            CutStep::Collect => {
                let problem = self.remote.problems.lock().get(upload::TASK).cloned();
                collect(attempt, request.collected as usize, problem, &mut response)?;
            }
        }
        Ok(response)
    }
}

fn collect(
    attempt: &Attempt,
    collected: usize,
    problem: Option<String>,
    response: &mut CutResponse,
) -> Result<()> {
    if let Some(error) = &attempt.failure {
        return Err(error.clone());
    }
    for mark in attempt.marks.values() {
        if let Some(awaited) = mark.awaited()? {
            response.waits_for = awaited;
            return Ok(());
        }
    }
    if let Some(mark) = attempt.marks.values().next() {
        response.waits_for = match problem {
            Some(problem) => format!("a broker on which {problem}"),
            None => format!("the upload of {}", mark.partition),
        };
        return Ok(());
    }
    response.partitions =
        attempt.done.iter().skip(collected).take(PARTITIONS_PER_RESPONSE).cloned().collect();
    response.done = collected + response.partitions.len() >= attempt.done.len();
    Ok(())
}
