//! A leader's appends.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_log::AppendContext;

use super::{Replicas, SyncKind};
use crate::appender::Job;
use crate::errors;
use crate::inbox::Wakers;
use crate::job_queue::Taker;
use crate::partition::{Leading, Partition};
use crate::transactions::TransactionStarts;

impl Replicas {
    /// One partition's jobs always go to the same queue, which keeps their order.
    pub(crate) fn queue_jobs(&self, mut jobs: Vec<Job>) {
        let writer_of = |job: &Job| {
            (usize::from(job.partition.id.topic.0[15]) + job.partition.id.index as usize) % self.jobs.len()
        };
        // A log's first append makes its files, which other logs' syncs should not wait for.
        let suits_sync_thread =
            |job: &Job| job.partition.is_synced_alone() && job.partition.log.size_bytes() > 0;
        let preferred = if jobs.iter().all(suits_sync_thread) { Taker::SyncThread } else { Taker::Writer };
        let mut wakes_sync_thread = false;
        let mut wakers = Wakers::default();
        while let Some(writer) = jobs.first().map(writer_of) {
            let mut writers_jobs: Vec<_> = jobs.extract_if(.., |job| writer_of(job) == writer).collect();
            let bytes = writers_jobs.iter().map(|job| job.batch.bytes().len()).sum();
            let taker = self.jobs[writer].push(&mut writers_jobs, bytes, preferred);
            wakes_sync_thread |= taker == Taker::SyncThread;
            writers_jobs.into_iter().for_each(|job| job.reply.send(Err(errors::stopping()), &mut wakers));
        }
        if wakes_sync_thread {
            self.syncs[SyncKind::Journal as usize].wake();
        }
    }

    /// Appends what waits for one writer.
    pub fn write_queued(&self, writer: usize) {
        self.jobs[writer].take(|jobs| self.write(jobs));
    }

    /// Appends what was left for the sync thread.
    pub(super) fn write_left(&self) {
        self.jobs.iter().for_each(|queue| queue.take_left(|jobs| self.write(jobs)));
    }

    fn write(&self, mut jobs: Vec<Job>) {
        let now_ms = self.clock.now_ms();
        // The sort is stable, and brings a partition's batches together for one write.
        jobs.sort_by_key(|job| job.partition.id);
        let mut jobs = jobs.into_iter().peekable();
        let mut wakers = Wakers::default();
        let mut unsynced = Vec::new();
        while let Some(first) = jobs.next() {
            let partition = first.partition.clone();
            let writer_epoch = first.writer_epoch;
            // A job that expects an offset begins a run, so that the log's end is where it would go. A marker is a run
            // of its own, since it changes what may follow it.
            let is_marker = first.batch.header().is_control();
            let belongs = |job: &Job| {
                Arc::ptr_eq(&job.partition, &partition)
                    && job.writer_epoch == writer_epoch
                    && job.expected_offset.is_none()
                    && !(is_marker || job.batch.header().is_control())
            };
            let run = std::iter::once(first).chain(std::iter::from_fn(|| jobs.next_if(belongs))).collect();
            if self.write_run(&partition, run, now_ms, &mut wakers) {
                unsynced.push(partition);
            } else {
                self.write_behind_if_due(&partition);
            }
        }
        self.queue_syncs(unsynced);
    }

    /// Fails while a leader holds appends back, so that its successor can get all that it has.
    pub(crate) fn check_takes_appends(&self, partition: &Partition, leading: &Leading) -> Result<()> {
        partition.check_loaded()?;
        if leading.takes_appends && !self.stopping.load(Ordering::Relaxed) {
            return Ok(());
        }
        Err(Error::new(ErrorCode::NotLeader, format!("broker {} is handing {partition} over", self.id)))
    }

    /// Appends one partition's jobs, and says whether its log now needs a sync.
    fn write_run(&self, partition: &Partition, mut jobs: Vec<Job>, now_ms: i64, wakers: &mut Wakers) -> bool {
        let _same_role = partition.changing.lock();
        let mut refuse = |job: Job, error| {
            job.order.refuse();
            job.reply.send(Err(error), wakers);
        };
        if let Some(expected) = jobs.first().and_then(|job| job.expected_offset)
            && expected != partition.log.log_end_offset()
        {
            let message =
                format!("{partition} ends at offset {}, not {expected}", partition.log.log_end_offset());
            // A coordinator of the first release knows only the older code.
            let code = if &*partition.topic == anabranch_api::SCHEMAS_TOPIC {
                ErrorCode::UnexpectedOffset
            } else {
                ErrorCode::Unavailable
            };
            refuse(jobs.remove(0), Error::new(code, message));
        }
        let mut starts = TransactionStarts::default();
        let mut refusals = Vec::new();
        let is_refused = |job: &mut Job| {
            let checked = job.order.check().and_then(|()| {
                // A deposed leader's log says nothing of what is open.
                let opens = self
                    .check_overtaking(partition, job.batch.header())
                    .and_then(|()| starts.check(partition, job.batch.header(), job.guard));
                opens.map_err(|error| partition.leading().err().unwrap_or(error))
            });
            let Err(error) = checked else { return false };
            job.order.refuse();
            refusals.push(error);
            true
        };
        let refused: Vec<_> = jobs.extract_if(.., is_refused).collect();
        refused.into_iter().zip(refusals).for_each(|(job, error)| refuse(job, error));
        let Some(writer_epoch) = jobs.first().map(|job| job.writer_epoch) else { return false };
        let leading = partition.leading().and_then(|leading| {
            self.check_takes_appends(partition, &leading)?;
            // Without its marker a transaction would hold up its readers, and the retention that frees space.
            if jobs[0].batch.header().is_control() {
                self.make_room();
                return Ok(leading);
            }
            self.admit(partition, jobs.iter().map(|job| job.batch.bytes().len()).sum()).map(|()| leading)
        });
        let leader_epoch = match leading {
            Ok(leading) => leading.epoch,
            Err(error) => {
                jobs.into_iter().for_each(|job| refuse(job, error.clone()));
                return false;
            }
        };
        let batches: Vec<_> = jobs.iter().map(|job| job.batch.clone()).collect();
        let results = partition.log.append(&batches, AppendContext { leader_epoch, now_ms, writer_epoch });
        let bytes = partition.traffic.appended(&batches, &results);
        partition.unreported.written.fetch_add(bytes, Ordering::Relaxed);
        let mut appended = Vec::with_capacity(jobs.len());
        for (job, result) in jobs.into_iter().zip(results) {
            match result {
                Ok(place) => appended.push((job.reply, job.acks, place)),
                Err(error) => refuse(job, partition.explain(errors::from_append(error))),
            }
        }
        !appended.is_empty() && partition.appended(appended.into_iter(), wakers)
    }
}
