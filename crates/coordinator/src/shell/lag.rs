//! Completes a group's description with its lag, from the leaders' answers.

use std::collections::BTreeMap;

use anabranch_api::Result;
use anabranch_api::v1::{DescribeGroupResponse, PartitionLag};
use anabranch_server::now_ms;

use super::Coordinator;
use super::groups::ShardHandle;
use crate::model::PartitionOffsets;
use crate::shard::{Description, QueueRow};

/// Kafka's default session timeout, and longer than the usual intervals between commits.
const STUCK_AFTER_MS: i64 = 45_000;
/// A timestamp that is further ahead than this does not say when its record was written.
const MAX_CLOCK_SKEW_MS: i64 = 5_000;

impl Coordinator {
    /// For monitoring. Unlike a client's read it confirms nothing, since a write that failed would unload the shard.
    pub(super) async fn observe_group(
        &self,
        shard: &ShardHandle,
        name: String,
    ) -> Option<DescribeGroupResponse> {
        let description = shard.call(move |shard, now| shard.describe(&name, now)).await.ok()?;
        Some(self.with_lag(description).await)
    }

    pub(super) async fn with_lag(
        &self,
        Description { mut response, rows }: Description,
    ) -> DescribeGroupResponse {
        let backlogs = rows.iter().filter_map(|row| row.queue.as_ref()?.backlog.clone());
        let asked = rows.iter().map(|row| row.inspection.clone()).chain(backlogs);
        let mut answers = self.brokers().inspect(asked.collect()).await;
        let mut backlogs = answers.split_off(rows.len()).into_iter();
        let now_ms = now_ms();
        for (row, answer) in rows.into_iter().zip(answers) {
            let mut lag = row.lag;
            fill_lag(&mut lag, answer, now_ms);
            if let Some(queue) = &row.queue {
                let backlog = queue.backlog.as_ref().and_then(|_| backlogs.next());
                fill_queue(&mut lag, queue, backlog, now_ms);
            }
            // If the record's timestamp does not say how long it has waited, the samples of its topic stand in.
            let sampled_ms = || {
                lag.lag_records.filter(|records| *records > 0)?;
                self.lag_sampler.lagging_for_ms(&response.group, &lag.topic)
            };
            let waited_ms = lag.lag_ms.or_else(sampled_ms);
            lag.stuck = row.unmoved_ms.min(waited_ms) >= Some(STUCK_AFTER_MS);
            if lag.stored_partition.is_some() { &mut response.lanes } else { &mut response.partitions }
                .push(lag);
        }
        let mut by_partition = BTreeMap::<_, Vec<_>>::new();
        for lane in &response.lanes {
            by_partition.entry((&lane.topic, lane.stored_partition)).or_default().push(lane);
        }
        response.partitions.extend(by_partition.values().map(|lanes| fold(lanes)));
        response.partitions.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        response.coordinator_id = self.id.0;
        response
    }
}

/// Fills in a row, given the leader's answer about the backlog from its committed offset.
fn fill_lag(row: &mut PartitionLag, answer: Result<PartitionOffsets>, now_ms: i64) {
    let log_offsets = match answer {
        Ok(log_offsets) => log_offsets,
        Err(error) => {
            row.committed_offset.take_if(|offset| *offset < 0);
            return row.error = Some(error.into());
        }
    };
    let PartitionOffsets { start, end, found, count, .. } = log_offsets;
    row.log_start_offset = Some(start);
    row.log_end_offset = Some(end);
    let Some(committed) = &mut row.committed_offset else { return };
    if row.lane && log_offsets.past_gap(*committed, 0) != *committed {
        *committed = log_offsets.past_gap(*committed, 0);
        row.committed_leader_epoch = None;
    }
    row.lag = Some(end.saturating_sub(*committed).max(0));
    row.lag_records = Some(count.map_or((end - start.max(*committed)).max(0), |count| count.records));
    row.lag_records_estimated = count.is_some_and(|count| count.estimated);
    row.lag_ms = age_ms(found.filter(|_| row.lag_records != Some(0)), now_ms);
}

/// Corrects a share group's row, whose finished records need not be consecutive.
fn fill_queue(
    row: &mut PartitionLag,
    stored: &QueueRow,
    backlog: Option<Result<PartitionOffsets>>,
    now_ms: i64,
) {
    let (Some(start), Some(end), Some(queue)) = (row.log_start_offset, row.log_end_offset, &mut row.queue)
    else {
        return;
    };
    // Retention may have deleted records since the leader last stored its count.
    let unfinished = stored.unfinished.min(stored.end_offset.saturating_sub(start)).max(0);
    let lag = unfinished + (end - stored.end_offset.max(start)).max(0);
    row.lag = Some(lag);
    row.lag_records = Some(lag);
    queue.waiting = Some((lag - queue.in_flight).max(0));
    queue.backlog_ms = match backlog {
        Some(answer) => answer.ok().and_then(|answer| age_ms(answer.found, now_ms)),
        None => row.lag_ms,
    };
}

/// The age of a record, given its offset and timestamp. It is 0 if there is no record.
fn age_ms(record: Option<(i64, i64)>, now_ms: i64) -> Option<i64> {
    match record {
        // A record with no timestamp, or one in the future, has no age.
        Some((_, timestamp_ms)) => (0..=now_ms.saturating_add(MAX_CLOCK_SKEW_MS))
            .contains(&timestamp_ms)
            .then(|| now_ms.saturating_sub(timestamp_ms).max(0)),
        None => Some(0),
    }
}

/// One row for the lanes of a stored partition, of which there is at least one.
fn fold(lanes: &[&PartitionLag]) -> PartitionLag {
    let each = || lanes.iter().copied();
    let behind = each()
        .filter(|lane| lane.committed_offset.is_some())
        .min_by_key(|lane| (lane.lag_records == Some(0), lane.committed_offset));
    let behind = behind.unwrap_or(lanes[0]);
    let error = each().find_map(|lane| lane.error.clone());
    let if_known = |value: Option<i64>| value.filter(|_| error.is_none());
    let log_end_offset = if_known(each().filter_map(|lane| lane.log_end_offset).max());
    // The lanes were asked about one after another, so one that has caught up may show an earlier end.
    let caught_up = each().all(|lane| lane.lag == Some(0));
    let lowest = each().filter(|lane| lane.lag != Some(0)).filter_map(|lane| lane.committed_offset).min();
    let committed_offset = if caught_up { log_end_offset } else { lowest };
    PartitionLag {
        topic: behind.topic.clone(),
        partition: behind.stored_partition.unwrap_or_default(),
        committed_offset,
        log_start_offset: if_known(behind.log_start_offset),
        log_end_offset,
        lag: log_end_offset.zip(committed_offset).map(|(end, committed)| (end - committed).max(0)),
        lag_ms: if_known(each().filter_map(|lane| lane.lag_ms).max())
            .filter(|_| each().all(|lane| lane.lag_ms.is_some() || lane.lag_records.is_none())),
        lag_records: if_known(each().map(|lane| lane.lag_records).sum()),
        lag_records_estimated: each().any(|lane| lane.lag_records_estimated),
        member_id: behind.member_id.clone(),
        since_last_commit_ms: each().filter_map(|lane| lane.since_last_commit_ms).min(),
        stuck: each().any(|lane| lane.stuck),
        error,
        ..PartitionLag::default()
    }
}
