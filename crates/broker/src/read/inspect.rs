//! Answers questions about a partition's offsets: ListOffsets, OffsetForLeaderEpoch, DescribeProducers and a group's
//! lag.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anabranch_api::internal::inspection::Query;
use anabranch_api::internal::{EpochEnd, FoundRecord, Inspected, Inspection, RecordCount, Slice};
use anabranch_api::v1::ProducerState;
use anabranch_api::{Error, ErrorCode, Result, message};
use anabranch_log::{Log, ProducerStatus};
use anabranch_record::{Lanes, LeaderEpoch, Offset};

use super::lanes::{Lane, translate};
use super::{Effort, Isolation, ReadSource, lag, stored};
use crate::Replicas;
use crate::errors::{self, blocking};
use crate::remote::is_downloading;

/// How much of the log one request may decode to find records in lanes. What it learns is kept, so the next one gets
/// further.
const FINDING_EFFORT_BYTES: usize = 128 << 20;
/// How much it may decode to count lag, which each scrape of the metrics does again.
const COUNTING_EFFORT_BYTES: usize = 16 << 20;

/// How long a request waits for the bucket, within its caller's deadline. Lag is asked for again soon anyway.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(3);
const LAG_DOWNLOAD_TIMEOUT: Duration = Duration::from_millis(500);
const DOWNLOAD_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A record's offset and timestamp.
type Found = Option<(Offset, i64)>;

impl Replicas {
    /// It may wait for the disk.
    pub fn inspect(&self, inspection: Inspection) -> Result<Inspected> {
        Inspector::new(self).inspect(inspection)
    }

    /// One result for each inspection, in order. Those that need the bucket are asked again as their downloads arrive.
    pub(crate) async fn inspect_all(self: Arc<Self>, inspections: Vec<Inspection>) -> Result<Vec<Inspected>> {
        let mut results = self.clone().inspect_once(inspections.clone()).await?;
        let began = Instant::now();
        loop {
            let waits = |place: &usize| {
                let is_lag = matches!(inspections[*place].query, Some(Query::Lag(_)));
                results[*place].error.clone().is_some_and(|error| is_downloading(&error.into()))
                    && began.elapsed() < if is_lag { LAG_DOWNLOAD_TIMEOUT } else { DOWNLOAD_TIMEOUT }
            };
            let waiting: Vec<_> = (0..results.len()).filter(waits).collect();
            if waiting.is_empty() {
                return Ok(results);
            }
            tokio::time::sleep(DOWNLOAD_POLL_INTERVAL).await;
            let again = waiting.iter().map(|place| inspections[*place].clone()).collect();
            let again = self.clone().inspect_once(again).await?;
            waiting.into_iter().zip(again).for_each(|(place, result)| results[place] = result);
        }
    }

    async fn inspect_once(self: Arc<Self>, inspections: Vec<Inspection>) -> Result<Vec<Inspected>> {
        let needs_disk = inspections
            .iter()
            .any(|one| !matches!(one.query, None | Some(Query::EndOfEpoch(_) | Query::Earliest(_))));
        let all = move || {
            let failed = |error: Error| Inspected { error: Some(error.into()), ..Inspected::default() };
            let mut inspector = Inspector::new(&self);
            inspections.into_iter().map(|one| inspector.inspect(one).unwrap_or_else(failed)).collect()
        };
        if needs_disk { blocking(all).await } else { Ok(all()) }
    }
}

/// Serves the inspections of one request, which share its effort.
struct Inspector<'a> {
    replicas: &'a Replicas,
    finding: Effort,
    counting: Effort,
}

impl<'a> Inspector<'a> {
    fn new(replicas: &'a Replicas) -> Self {
        let finding = Effort::blocking(FINDING_EFFORT_BYTES);
        Self { replicas, finding, counting: Effort::blocking(COUNTING_EFFORT_BYTES) }
    }

    fn inspect(&mut self, Inspection { partition, lane, query }: Inspection) -> Result<Inspected> {
        let mut source = ReadSource::open(self.replicas, partition.try_into()?, Isolation::Uncommitted)?;
        if let Some(Slice { width, lane }) = lane {
            let lanes = Lanes::new(width).filter(|_| (0..width).contains(&lane));
            let lanes =
                lanes.ok_or_else(|| Error::new(ErrorCode::InvalidRequest, "there is no such lane"))?;
            source.lane =
                Some(Lane::of_partition(self.replicas, source.partition.clone(), lanes, lane as u8)?);
        }
        let partition = &source.partition;
        let log = &partition.log;
        let leading = source.serving()?;
        // KIP-207: a new leader must not show a high watermark below one that its predecessor showed.
        let needs_high_watermark = !matches!(query, Some(Query::EndOfEpoch(_) | Query::Earliest(_)));
        if needs_high_watermark && !leading.has_current_high_watermark {
            return Err(errors::offset_not_available(partition));
        }
        let high_watermark = leading.high_watermark;
        let start = partition.log_start_offset();
        let stable = log.last_stable_offset(high_watermark);

        let mut inspected = Inspected::default();
        let mut found = None;
        match query {
            None | Some(Query::Earliest(_)) => {}
            Some(Query::TimestampMs(timestamp)) => {
                found = self.find_by_timestamp(&source, timestamp, high_watermark)?;
            }
            Some(Query::MaxTimestamp(_)) => {
                found = stored::offset_of_max_timestamp(partition, high_watermark)?
            }
            Some(Query::Offset(offset)) => {
                found = self.find_by_offset(&source, Offset(offset), high_watermark)?;
                // A consumer that starts is given the moved offset, and so its reads would not show what it lost.
                if let Some(lane) = &source.lane {
                    lane.count_if_expired(Offset(offset));
                }
            }
            Some(Query::Lag(offset)) => {
                found = self.find_by_offset(&source, Offset(offset), high_watermark)?;
                if let Some(lane) = &source.lane {
                    inspected.count = Some(self.count_lane_lag(lane, &mut found, stable, high_watermark)?);
                } else if log.has_transactions()
                    || stored::is_in_history(partition, Offset(offset).max(start))
                {
                    let offsets = Offset(offset).max(start)..high_watermark;
                    let (first, count) = lag::count(partition, offsets, stable, &mut self.counting)?;
                    found = first
                        .map_or(Ok(None), |first| self.find_by_offset(&source, first, high_watermark))?;
                    inspected.count = Some(count);
                }
            }
            Some(Query::EndOfEpoch(epoch)) => {
                let end = end_of_epoch(log, leading.epoch, LeaderEpoch(epoch));
                inspected.epoch_end = end.map(|(epoch, end)| EpochEnd { epoch: epoch.0, end_offset: end.0 });
            }
            Some(Query::Producers(_)) => {
                let now_ms = self.replicas.clock.now_ms();
                inspected.producers =
                    log.active_producers().iter().map(|status| producer_state(status, now_ms)).collect();
            }
            Some(Query::Translate(translation)) => {
                let (offsets, repeats) =
                    translate(self.replicas, partition, &translation, high_watermark, &mut self.finding)?;
                inspected.new_offsets = offsets;
                inspected.count = Some(repeats);
            }
        }

        let epoch_at = |offset| log.epoch_for_offset(offset).map(|epoch| epoch.0);
        let follower_offsets = partition.as_leader(|leader| {
            leader.followers().filter_map(|(id, progress, _)| Some((id.0, progress?.written.0))).collect()
        });
        let remote = partition.remote.log().filter(|remote| remote.manifest().is_some());
        let tiered = remote.as_ref().filter(|remote| leading.config.is_tiered || remote.has_history());
        let has_bucket = remote.is_some() || self.replicas.image().bucket.is_some();
        Ok(Inspected {
            local_start_offset: Some(log.log_start_offset().0).filter(|local| *local > start.0),
            tiered_end_offset: tiered.map(|remote| remote.end().0),
            remote_bytes: has_bucket.then(|| remote.as_ref().map_or(0, |remote| remote.bytes() as i64)),
            size_bytes: log.size_bytes() as i64,
            follower_offsets: follower_offsets.unwrap_or_default(),
            log_start_offset: start.0,
            high_watermark: high_watermark.0,
            leader_epoch: leading.epoch.0,
            start_leader_epoch: epoch_at(start),
            found: found.map(|(offset, timestamp_ms)| FoundRecord {
                offset: offset.0,
                timestamp_ms,
                leader_epoch: epoch_at(offset),
            }),
            stable_offset: stable.0,
            stable_leader_epoch: if stable == high_watermark {
                Some(leading.epoch.0)
            } else {
                epoch_at(stable)
            },
            ..inspected
        })
    }

    fn find_by_timestamp(&mut self, source: &ReadSource, timestamp: i64, until: Offset) -> Result<Found> {
        let in_partition = stored::offset_for_timestamp(&source.partition, timestamp, until)?;
        match (in_partition, &source.lane) {
            (Some((offset, _)), Some(lane)) => lane.find(offset..until, timestamp, &mut self.finding),
            _ => Ok(in_partition),
        }
    }

    /// The first record at or after `offset`.
    fn find_by_offset(&mut self, source: &ReadSource, offset: Offset, until: Offset) -> Result<Found> {
        if let Some(lane) = &source.lane {
            let offset = if offset < Offset::ZERO { source.partition.log_start_offset() } else { offset };
            return lane.find(offset..until, i64::MIN, &mut self.finding);
        }
        let offset = offset.max(source.partition.log_start_offset());
        if offset >= until {
            return Ok(None);
        }
        Ok(stored::timestamp_at(&source.partition, offset)?.map(|timestamp| (offset, timestamp)))
    }

    /// Counts a lane's records from `oldest` on, without the aborted ones, and moves `oldest` past those.
    fn count_lane_lag(
        &mut self,
        lane: &Lane,
        oldest: &mut Found,
        last_stable_offset: Offset,
        high_watermark: Offset,
    ) -> Result<RecordCount> {
        let first = oldest.map_or(high_watermark, |(offset, _)| offset);
        if !stored::has_aborted(lane.partition(), first..last_stable_offset, Isolation::Committed) {
            return lane.count(first..high_watermark, &mut self.counting);
        }
        let decided = first..first.max(last_stable_offset);
        let undecided = decided.end..high_watermark;
        let mut count = lane.count(undecided.clone(), &mut self.counting)?;
        let committed = lane.committed(self.replicas)?;
        *oldest = match committed.find(decided.clone(), i64::MIN, &mut self.finding)? {
            None => lane.find(undecided, i64::MIN, &mut self.finding)?,
            found => found,
        };
        let decided = committed.count(decided, &mut self.counting)?;
        count.records += decided.records;
        count.estimated |= decided.estimated;
        Ok(count)
    }
}

/// A write that has yet to be dated will count from about now.
fn producer_state(status: &ProducerStatus, now_ms: i64) -> ProducerState {
    message!(ProducerState {
        producer_id: status.id.0,
        producer_epoch: status.open.map_or(status.epoch, |open| open.epoch).0.into(),
        last_sequence: status.last_sequence,
        last_write_ms: status.last_append_ms.or(Some(now_ms)),
        coordinator_epoch: status.coordinator_epoch,
        transaction_start_offset: status.open.map(|open| open.first_offset.0),
    })
}

/// The present epoch counts even before it has a record, and one older than the log ends where the log starts.
fn end_of_epoch(log: &Log, present: LeaderEpoch, asked: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
    match asked {
        LeaderEpoch(..0) => None,
        _ if asked > present => None,
        _ if asked == present => Some((present, log.log_end_offset())),
        _ => Some(log.end_offset_for_epoch(asked).unwrap_or((asked, log.log_start_offset()))),
    }
}
