//! Uploads what a restore point needs beyond the partitions' own objects. Many partitions share one *pack*.
//!
//! Only a restore reads a pack. A tail that has grown gets one more span, which takes in the earlier ones that are no
//! larger. So a tail has few spans, and each byte is uploaded again only a few times.

use std::collections::VecDeque;
use std::sync::Arc;

use anabranch_api::Result;
use anabranch_api::internal::{BucketInfo, PartitionPoint, Span};
use anabranch_bucket::{Bucket, ObjectWriter, names};
use anabranch_record::Offset;

use super::cut::Mark;
use super::plan::Plan;
use super::upload::is_passing;
use super::{Host, Sizes, ranges};

/// A partition's tails, each with the attempt that it was made for.
#[derive(Debug, Default)]
pub(super) struct Tails {
    committed: Option<(u64, Vec<Span>)>,
    offered: Option<(u64, Vec<Span>)>,
}

impl Tails {
    /// The tail in the last restore point. The sweep keeps no other's packs for the next one.
    fn in_point(&mut self, attempt: u64) -> Vec<Span> {
        self.committed =
            self.offered.take().into_iter().chain(self.committed.take()).find(|(one, _)| *one == attempt);
        self.committed.as_ref().map_or_else(Vec::new, |(_, spans)| spans.clone())
    }
}

/// One partition on its way into a restore point.
#[derive(Debug)]
struct Job {
    plan: Arc<Plan>,
    end: Offset,
    tail: Vec<Span>,
}

impl Job {
    fn new(plan: Arc<Plan>, mark: &Mark, previous_attempt: u64) -> Self {
        let from = plan.copied_end().0;
        let mut tail = plan.partition.remote.uploads.lock().tails.in_point(previous_attempt);
        tail.retain(|span| span.end_offset > from && plan.is_backed_up);
        if tail
            .first()
            .is_some_and(|first| first.base_offset > from || first.base_offset < from && plan.has_copy)
        {
            tail.clear();
        }
        let mut job = Self { plan, end: mark.end, tail };
        if !job.is_done() {
            let log = &job.plan.partition.log;
            let mut bytes = log.size_from(job.next()).saturating_sub(log.size_from(job.end)).max(1);
            while let Some(span) = job.tail.pop_if(|last| last.bytes <= bytes) {
                bytes += span.bytes;
            }
        }
        job
    }

    fn next(&self) -> Offset {
        self.tail.last().map_or(self.plan.copied_end(), |last| Offset(last.end_offset))
    }

    fn is_done(&self) -> bool {
        !self.plan.is_backed_up || self.next() >= self.end
    }

    fn into_point(self, attempt: u64) -> PartitionPoint {
        let Self { plan, end, tail } = self;
        assert!(
            !plan.has_copy || plan.remote.end() <= end,
            "the copy of {} has passed the cut",
            plan.partition
        );
        plan.partition.remote.uploads.lock().tails.offered = Some((attempt, tail.clone()));
        let has_records = plan.is_backed_up || plan.has_copy;
        PartitionPoint {
            log: Some(plan.remote.to_info(plan.partition.id)),
            leader_epoch: plan.epoch.0,
            start_offset: if has_records { plan.start.min(end).0 } else { end.0 },
            end_offset: end.0,
            tail,
        }
    }
}

/// Completes those of an attempt's partitions that wait for nothing else. The plans were made after the cut.
pub(super) async fn upload(
    host: &impl Host,
    bucket: &Bucket,
    info: &BucketInfo,
    attempt: u64,
    plans: Vec<Arc<Plan>>,
) -> Result<()> {
    let replicas = host.replicas();
    let cuts = &replicas.remote.cuts;
    let Some((previous, marks)) = cuts.pending(attempt) else { return Ok(()) };
    let prepare = move || {
        let job = |plan: Arc<Plan>| {
            let mark = marks.get(&plan.partition.id).filter(|mark| mark.epoch == plan.epoch)?;
            (mark.awaited() == Ok(None)).then(|| Job::new(plan, mark, previous.attempt))
        };
        plans.into_iter().filter_map(job).collect::<VecDeque<_>>()
    };
    let mut jobs = host.blocking(prepare).await?;
    while !jobs.is_empty() {
        let mut pack = ObjectWriter::new(names::pack(previous.number + 1, host.random()));
        let sizes = host.sizes();
        let now_ms = replicas.clock.now_ms();
        let fill = move || fill(&mut pack, &mut jobs, sizes, now_ms).map(|done| (pack, jobs, done));
        let done;
        (pack, jobs, done) = host.blocking(fill).await??;
        if pack.size() > 0 {
            let (name, content) = pack.finish();
            bucket.put(&name, content).await?;
            bucket.check_claim(&info.id).await?;
        }
        for job in done {
            cuts.complete(attempt, job.plan.partition.id, job.into_point(attempt));
        }
    }
    Ok(())
}

/// Returns the jobs that are done once the pack is in the bucket.
fn fill(pack: &mut ObjectWriter, jobs: &mut VecDeque<Job>, sizes: Sizes, now_ms: i64) -> Result<Vec<Job>> {
    let mut done = Vec::new();
    while let Some(mut job) = jobs.pop_front_if(|_| pack.size() < sizes.object_bytes) {
        if job.is_done() {
            done.push(job);
            continue;
        }
        match ranges::read(&job.plan.partition, job.next()..job.end, sizes) {
            Ok(blocks) => {
                job.tail.push(pack.add_range(job.plan.partition.id, blocks, now_ms));
                jobs.push_front(job);
            }
            // The next round makes a new plan.
            Err(error) if is_passing(&error) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(done)
}
