//! Questions about the partitions on this broker, and the way to another broker's.

use anabranch_api::internal::inspection::Query;
use anabranch_api::internal::{Inspected, Inspection, Role};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_broker::LogDirUsage;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, PartitionId};
use anabranch_record::LeaderEpoch;
use tonic::transport::Channel;

use super::Gateway;
use crate::partition_check::PartitionCheck;
use crate::{LeaderCheck, PartitionError, PartitionRef, Rejection, TopicRef};

/// Which offset of a partition is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetSpec {
    Earliest,
    Latest,
    /// The first record whose timestamp is at least this, in milliseconds.
    Timestamp(i64),
    /// The first record with the highest timestamp.
    MaxTimestamp,
    /// Where this leader epoch ended.
    EndOfEpoch(LeaderEpoch),
}

impl OffsetSpec {
    pub(crate) fn of(self, partition: PartitionId) -> Inspection {
        let query = match self {
            Self::Earliest => Some(Query::Earliest(true)),
            Self::Latest => None,
            Self::Timestamp(timestamp_ms) => Some(Query::TimestampMs(timestamp_ms)),
            Self::MaxTimestamp => Some(Query::MaxTimestamp(true)),
            Self::EndOfEpoch(epoch) => Some(Query::EndOfEpoch(epoch.0)),
        };
        Inspection { partition: Some(partition.into()), lane: None, query }
    }
}

impl Gateway {
    /// Fails unless the caller may do this to the partition, and this broker leads it.
    pub fn check_leader(
        &self,
        caller: &Caller,
        operation: Operation,
        partition: &PartitionRef,
    ) -> Result<PartitionId, Rejection> {
        PartitionCheck::new(self, caller, operation, LeaderCheck::Metadata).partition(partition)
    }

    /// The leader and its epoch, for a client that came to the wrong broker (KIP-951).
    pub fn current_leader(
        &self,
        caller: &Caller,
        operation: Operation,
        topic: &TopicRef,
        index: i32,
    ) -> Option<(NodeId, LeaderEpoch)> {
        let check = PartitionCheck::new(self, caller, operation, LeaderCheck::Metadata);
        let topic = check.image.topics.get(&check.topic(topic).ok()?)?;
        let partition = check.image.locate(topic, index).ok()?.state;
        Some((partition.leader?, LeaderEpoch(partition.leader_epoch)))
    }

    /// Looks up offsets in partitions that this broker leads. There is one answer for each question, in order.
    pub async fn list_local_offsets(
        &self,
        caller: &Caller,
        questions: Vec<(PartitionRef, OffsetSpec)>,
    ) -> Vec<Result<Inspected, PartitionError>> {
        let check = PartitionCheck::new(self, caller, Operation::Describe, LeaderCheck::Metadata);
        let checked: Vec<_> = questions
            .iter()
            .map(|(partition, spec)| check.partition(partition).map(|id| spec.of(id)))
            .collect();
        let inspected = self.broker.inspect(checked.iter().flatten().cloned().collect()).await;
        // It fails only while the broker stops.
        let mut inspected = inspected.unwrap_or_default().into_iter();
        let answer = |checked: Result<Inspection, Rejection>| {
            checked.map_err(PartitionError::Rejected)?;
            let mut found =
                inspected.next().ok_or(PartitionError::Rejected(Rejection::NotLeaderOrFollower))?;
            match found.error.take() {
                Some(error) => Err(PartitionError::Failed(error.into())),
                None => Ok(found),
            }
        };
        checked.into_iter().map(answer).collect()
    }

    pub async fn disk_usage(&self, caller: &Caller) -> Result<LogDirUsage> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        self.broker.log_dir_usage().await
    }

    /// The one directory that holds this broker's logs, for a caller that wants to move a log to a directory.
    pub fn log_dir(&self, caller: &Caller) -> Result<std::path::PathBuf> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        Ok(self.broker.log_dir())
    }

    /// The connection on which to relay a stream that is meant for `broker`, or `None` if that is us.
    pub(crate) fn relay_to(&self, broker: NodeId) -> Result<Option<Channel>> {
        if broker == self.broker.id() {
            return Ok(None);
        }
        let image = self.broker.image();
        let down = || Error::new(ErrorCode::LeaderNotAvailable, format!("broker {broker} is down"));
        self.bulk_peers
            .channel(&image.live_node(Role::Broker, broker).ok_or_else(down)?.internal_address)
            .map(Some)
    }
}
