//! Asks leaders where partitions begin and end, and works out lag from that.

use std::collections::BTreeMap;
use std::time::Duration;

use anabranch_api::internal::inspection::Query;
use anabranch_api::internal::partition_service_client::PartitionServiceClient;
use anabranch_api::internal::{InspectRequest, Inspected, Inspection, PartitionKey};
use anabranch_api::v1::{CommittedOffset, DescribeGroupResponse, PartitionLag};
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::PartitionId;
use anabranch_server::{Peers, now_ms};
use anabranch_transport::sized;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Coordinator;
use super::groups::ShardHandle;
use crate::shard::PartitionOffsets;

const INSPECT_TIMEOUT: Duration = Duration::from_secs(2);

impl Coordinator {
    pub(super) async fn describe_with_lag(
        &self,
        shard: &ShardHandle,
        group: String,
    ) -> Result<DescribeGroupResponse> {
        let (description, partitions) =
            shard.read_latest(move |shard, now| shard.describe(&group, now)).await?;
        Ok(self.with_lag(description, partitions).await)
    }

    /// Completes a description, given the partition behind each of its rows.
    pub(super) async fn with_lag(
        &self,
        mut description: DescribeGroupResponse,
        partitions: Vec<PartitionId>,
    ) -> DescribeGroupResponse {
        let queries = description.partitions.iter().map(|row| row.committed_offset.map(Query::Lag));
        let log_offsets_by_partition = self.inspect(partitions.into_iter().zip(queries).collect()).await;
        let now_ms = now_ms();
        description
            .partitions
            .iter_mut()
            .zip(log_offsets_by_partition)
            .for_each(|(row, log_offsets)| fill_lag(row, log_offsets, now_ms));
        description.coordinator_id = self.id.0;
        description
    }

    /// Puts `added` partitions among `offsets`, each at the start of its log: below that a client would fall back on its
    /// reset policy. One whose leader cannot be asked stays at 0.
    pub(super) async fn include_added(
        &self,
        offsets: &mut Vec<CommittedOffset>,
        added: Vec<CommittedOffset>,
    ) {
        let question = |committed: &CommittedOffset| {
            let topic = TopicId::try_from(&committed.topic_id).expect("a shard gives whole topic ids");
            (PartitionId { topic, index: committed.partition }, Some(Query::Earliest(true)))
        };
        let log_offsets_by_partition = self.inspect(added.iter().map(question).collect()).await;
        for (committed, log_offsets) in added.into_iter().zip(log_offsets_by_partition) {
            offsets.push(CommittedOffset {
                offset: log_offsets.map_or(0, |log_offsets| log_offsets.start),
                leader_epoch: None,
                ..committed
            });
        }
        offsets.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
    }

    /// One call to each leader, all at once. The answers are in the order asked.
    pub(super) async fn inspect(
        &self,
        asked: Vec<(PartitionId, Option<Query>)>,
    ) -> Vec<Result<PartitionOffsets>> {
        let image = self.image();
        let unanswered = Error::new(ErrorCode::Unavailable, "the partition's leader did not answer for it");
        let mut log_offsets_by_partition = vec![Err(unanswered); asked.len()];
        let mut by_leader = BTreeMap::<_, (Vec<usize>, Vec<Inspection>)>::new();
        for (place, (PartitionId { topic, index }, query)) in asked.into_iter().enumerate() {
            let deleted = || Error::new(ErrorCode::UnknownTopic, "the topic was deleted");
            match image.topics.get(&topic).ok_or_else(deleted).and_then(|topic| image.leader_of(topic, index))
            {
                Ok(leader) => {
                    let (places, inspections) = by_leader.entry(leader).or_default();
                    places.push(place);
                    let partition = Some(PartitionKey { topic_id: topic.to_bytes(), partition: index });
                    inspections.push(Inspection { partition, query });
                }
                Err(error) => log_offsets_by_partition[place] = Err(error),
            }
        }
        let mut calls = JoinSet::new();
        for ((broker, address), (places, inspections)) in by_leader {
            let answer = ask(self.peers.clone(), address.to_owned(), inspections);
            calls.spawn(async move {
                (places, answer.await.map_err(|error| error.context(format!("broker {broker}"))))
            });
        }
        for (places, answer) in calls.join_all().await {
            match answer {
                Ok(results) => places
                    .into_iter()
                    .zip(results)
                    .for_each(|(place, one)| log_offsets_by_partition[place] = log_offsets(one)),
                Err(error) => {
                    places.into_iter().for_each(|place| log_offsets_by_partition[place] = Err(error.clone()))
                }
            }
        }
        log_offsets_by_partition
    }
}

pub(super) async fn ask(
    peers: Peers,
    address: String,
    inspections: Vec<Inspection>,
) -> Result<Vec<Inspected>> {
    let mut stub = sized!(PartitionServiceClient::new(peers.channel(&address)?));
    let late = |_| Error::new(ErrorCode::TimedOut, format!("no answer in {INSPECT_TIMEOUT:?}"));
    let answer =
        timeout(INSPECT_TIMEOUT, stub.inspect(InspectRequest { inspections })).await.map_err(late)?;
    Ok(answer?.into_inner().results)
}

fn log_offsets(inspected: Inspected) -> Result<PartitionOffsets> {
    let Inspected {
        error,
        log_start_offset: start,
        high_watermark: end,
        stable_offset: stable,
        found,
        count,
        ..
    } = inspected;
    let found = found.map(|record| (record.offset, record.timestamp_ms));
    error.map_or(Ok(PartitionOffsets { start, end, stable, found, count }), |error| Err(error.into()))
}

impl PartitionOffsets {
    /// Where a lane's offset moves to, given the leader's answer about the first record from there.
    pub(super) fn past_gap(&self, offset: i64) -> i64 {
        self.found.map_or(self.end, |(next, _)| next).max(offset)
    }
}

/// Fills in a row, given the leader's answer about the backlog from its committed offset.
fn fill_lag(row: &mut PartitionLag, log_offsets: Result<PartitionOffsets>, now_ms: i64) {
    let log_offsets @ PartitionOffsets { start, end, found, count, .. } = match log_offsets {
        Ok(log_offsets) => log_offsets,
        Err(error) => return row.error = Some(error.into()),
    };
    row.log_start_offset = Some(start);
    row.log_end_offset = Some(end);
    let Some(committed) = &mut row.committed_offset else { return };
    if row.lane && log_offsets.past_gap(*committed) != *committed {
        *committed = log_offsets.past_gap(*committed);
        row.committed_leader_epoch = None;
    }
    row.lag = Some(end.saturating_sub(*committed).max(0));
    row.lag_records = Some(count.map_or((end - start.max(*committed)).max(0), |count| count.records));
    row.lag_records_estimated = count.is_some_and(|count| count.estimated);
    row.lag_ms = match found.filter(|_| row.lag_records != Some(0)) {
        // A record with no timestamp has no age.
        Some((_, timestamp_ms)) => (timestamp_ms >= 0).then(|| now_ms.saturating_sub(timestamp_ms).max(0)),
        None => Some(0),
    };
}
