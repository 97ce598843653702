//! What can be asked about partitions without reading them: their ranges, epochs, sizes, and single records.

use std::path::PathBuf;

use anabranch_api::internal::inspection::Find;
use anabranch_api::internal::{EpochEnd, FoundRecord, Inspected, Inspection};
use anabranch_api::v1::ProducerState;
use anabranch_api::{Error, Result, message};
use anabranch_cluster::PartitionId;
use anabranch_log::{Log, ProducerStatus};
use anabranch_record::{LeaderEpoch, Offset};

use crate::errors::{self, blocking};
use crate::lanes::{Effort, Readable, count_repeats};
use crate::partition::Leading;
use crate::{Broker, Isolation, Replicas, backlog};

/// How much of the log one request may decode for lanes. What it learns is kept, so the next one gets further.
const LANE_EFFORT_BYTES: usize = 128 << 20;
/// And how much to count backlogs, which each scrape of the metrics does again.
const BACKLOG_EFFORT_BYTES: usize = 16 << 20;

/// One for finding records, and one for counting backlogs.
fn efforts() -> [Effort; 2] {
    [LANE_EFFORT_BYTES, BACKLOG_EFFORT_BYTES].map(Effort::blocking)
}

/// What a broker's partitions take of its disk.
#[derive(Clone, Debug)]
pub struct Usage {
    pub dir: PathBuf,
    pub total_bytes: Option<u64>,
    pub available_bytes: Option<u64>,
    /// Each replica here and its size, in the order of their ids.
    pub partitions: Vec<(PartitionId, u64)>,
}

impl Broker {
    /// One result for each inspection, in order.
    pub async fn inspect(&self, inspections: Vec<Inspection>) -> Result<Vec<Inspected>> {
        let reads =
            |one: &Inspection| !matches!(one.find, None | Some(Find::EndOfEpoch(_) | Find::Unsettled(_)));
        let (replicas, needs_disk) = (self.inner.replicas.clone(), inspections.iter().any(reads));
        let all = move || {
            let failed = |error: Error| Inspected { error: Some(error.into()), ..Inspected::default() };
            let efforts = &mut efforts();
            inspections
                .into_iter()
                .map(|one| replicas.inspect_with(one, efforts).unwrap_or_else(failed))
                .collect()
        };
        if needs_disk { blocking(all).await } else { Ok(all()) }
    }

    pub async fn usage(&self) -> Result<Usage> {
        let replicas = self.inner.replicas.clone();
        blocking(move || {
            let partitions =
                replicas.all().iter().map(|partition| (partition.id, partition.log.size_bytes())).collect();
            let dir =
                std::path::absolute(replicas.store.dir()).unwrap_or_else(|_| replicas.store.dir().into());
            let total_bytes =
                rustix::fs::statvfs(&dir).ok().map(|disk| disk.f_blocks.saturating_mul(disk.f_frsize));
            Usage { dir, total_bytes, available_bytes: replicas.store.available_bytes().ok(), partitions }
        })
        .await
    }
}

impl Replicas {
    pub fn inspect(&self, inspection: Inspection) -> Result<Inspected> {
        self.inspect_with(inspection, &mut efforts())
    }

    fn inspect_with(
        &self,
        inspection: Inspection,
        [effort, counting]: &mut [Effort; 2],
    ) -> Result<Inspected> {
        let id = inspection.partition.try_into()?;
        let readable = self.readable(id, Isolation::Uncommitted)?;
        let Leading { epoch: leader_epoch, high_watermark, settled, .. } = readable.serving()?;
        let partition = &readable.partition;
        if !settled && !matches!(inspection.find, Some(Find::EndOfEpoch(_) | Find::Unsettled(_))) {
            return Err(errors::unsettled(partition));
        }
        let (log, start) = (&partition.log, partition.log.log_start_offset());
        let stable = log.last_stable_offset(high_watermark);
        let mut found = find(&readable, inspection.find.as_ref(), high_watermark, effort)?;
        let (mut epoch_end, mut count, mut producers) = (None, None, Vec::new());
        match (inspection.find, &readable.lane) {
            (Some(Find::EndOfEpoch(epoch)), _) => {
                epoch_end = end_of_epoch(log, leader_epoch, LeaderEpoch(epoch))
            }
            // A consumer that starts is given the moved offset, and so its reads would not show what it lost.
            (Some(Find::Offset(offset)), Some(lane)) => lane.count_if_expired(Offset(offset)),
            (Some(Find::Backlog(_)), Some(lane)) => {
                let first = found.map_or(high_watermark, |(offset, _)| offset);
                let has_aborted = log.has_aborted(first..stable);
                let undecided = if has_aborted { first.max(stable) } else { first };
                let counted = count.insert(lane.count(undecided..high_watermark, counting)?);
                if let Some(committed) = self.readable(id, Isolation::Committed)?.lane.filter(|_| has_aborted)
                {
                    found = match committed.find(first..undecided, i64::MIN, effort)? {
                        None => lane.find(undecided..high_watermark, i64::MIN, effort)?,
                        oldest => oldest,
                    };
                    let decided = committed.count(first..undecided, counting)?;
                    counted.records += decided.records;
                    counted.estimated |= decided.estimated;
                }
            }
            (Some(Find::Backlog(offset)), None) if log.has_transactions() => {
                let offsets = Offset(offset).max(start)..high_watermark;
                let (first, counted) = backlog::count(partition, offsets, stable, counting)?;
                let first = first.map(|first| Find::Offset(first.0));
                (found, count) = (find(&readable, first.as_ref(), high_watermark, effort)?, Some(counted));
            }
            (Some(Find::Producers(_)), _) => {
                producers = log
                    .active_producers()
                    .iter()
                    .map(|status| producer_state(status, self.clock.now_ms()))
                    .collect()
            }
            (Some(Find::Repeats(switch)), _) => {
                count = Some(count_repeats(partition, &switch, high_watermark, effort)?)
            }
            _ => {}
        }
        let epoch_at = |offset| log.epoch_for_offset(offset).map(|epoch| epoch.0);
        let follower_offsets = partition.as_leader(|leader| {
            leader.followers().filter_map(|(id, progress, _)| Some((id.0, progress?.written.0))).collect()
        });
        Ok(Inspected {
            size_bytes: log.size_bytes() as i64,
            follower_offsets: follower_offsets.unwrap_or_default(),
            error: None,
            log_start_offset: start.0,
            high_watermark: high_watermark.0,
            leader_epoch: leader_epoch.0,
            start_leader_epoch: epoch_at(start),
            found: found.map(|(offset, timestamp_ms)| FoundRecord {
                offset: offset.0,
                timestamp_ms,
                leader_epoch: epoch_at(offset),
            }),
            epoch_end: epoch_end.map(|(epoch, end)| EpochEnd { epoch: epoch.0, end_offset: end.0 }),
            count,
            stable_offset: stable.0,
            stable_leader_epoch: if stable == high_watermark {
                Some(leader_epoch.0)
            } else {
                epoch_at(stable)
            },
            producers,
        })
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

/// The offset and timestamp of the record that is asked for, if one is.
fn find(
    Readable { partition, lane, .. }: &Readable,
    find: Option<&Find>,
    until: Offset,
    effort: &mut Effort,
) -> Result<Option<(Offset, i64)>> {
    let (log, explain) = (&partition.log, |error| partition.explain(errors::from_read(error)));
    match (find, lane) {
        (Some(&Find::TimestampMs(timestamp)), _) => {
            match (log.offset_for_timestamp(timestamp, until).map_err(explain)?, lane) {
                (Some((offset, _)), Some(lane)) => lane.find(offset..until, timestamp, effort),
                (found, _) => Ok(found),
            }
        }
        (Some(Find::Newest(_)), _) => log.offset_of_max_timestamp(until).map_err(explain),
        (Some(&(Find::Offset(offset) | Find::Backlog(offset))), Some(lane)) => {
            lane.find(Offset(offset)..until, i64::MIN, effort)
        }
        (Some(&(Find::Offset(offset) | Find::Backlog(offset))), None) => {
            let offset = Offset(offset).max(log.log_start_offset());
            let timestamp = if offset < until { log.timestamp_at(offset).map_err(explain)? } else { None };
            Ok(timestamp.map(|timestamp| (offset, timestamp)))
        }
        (
            None | Some(Find::EndOfEpoch(_) | Find::Unsettled(_) | Find::Repeats(_) | Find::Producers(_)),
            _,
        ) => Ok(None),
    }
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
