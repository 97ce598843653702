//! The source's groups, and their committed offsets.

use std::collections::BTreeSet;

use anabranch_api::v1::CommittedOffset;
use anabranch_api::{Error, ErrorCode, Result};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    FindCoordinatorRequest, GroupId, ListGroupsRequest, OffsetCommitRequest, OffsetFetchRequest,
};

use super::{Source, address_of, check, topic_name};

/// Kafka Connect's workers commit no offsets.
const CONNECT_PROTOCOL_TYPE: &str = "connect";
const SHARE_PROTOCOL_TYPE: &str = "share";

#[derive(Clone, Debug)]
pub(crate) struct SourceGroup {
    pub(crate) name: String,
    /// The address of its coordinator.
    pub(crate) coordinator: String,
    pub(crate) has_members: bool,
    pub(crate) is_share: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Commits {
    /// In order of topic and partition, with no leader epochs.
    pub(crate) offsets: Vec<CommittedOffset>,
    /// The topics for which an open transaction holds an offset. It is empty unless that was asked for.
    pub(crate) pending_topics: BTreeSet<String>,
}

impl Source {
    /// Those that one broker coordinates, and that the mirror's user may describe.
    pub(crate) async fn list_groups(&self, address: &str) -> Result<Vec<SourceGroup>> {
        let listed = self.call(address, &ListGroupsRequest::default()).await?;
        check(listed.error_code, "Describe", "the list of groups")?;
        let groups = listed.groups.into_iter().filter(|group| &*group.protocol_type != CONNECT_PROTOCOL_TYPE);
        let groups = groups.map(|group| SourceGroup {
            name: group.group_id.to_string(),
            coordinator: address.to_owned(),
            has_members: !matches!(&*group.group_state, "Empty" | "Dead"),
            is_share: &*group.protocol_type == SHARE_PROTOCOL_TYPE,
        });
        Ok(groups.collect())
    }

    /// The error code, and the address if that is 0.
    pub(crate) async fn try_find_coordinator(&self, group: &str) -> Result<(i16, String)> {
        let found =
            self.call_any(&FindCoordinatorRequest::default().with_key(group.to_owned().into())).await?;
        Ok((found.error_code, address_of(&found.host, found.port)))
    }

    pub(crate) async fn find_coordinator(&self, group: &str) -> Result<String> {
        let (code, address) = self.try_find_coordinator(group).await?;
        check(code, "Describe", format_args!("group {group:?}")).map(|()| address)
    }

    /// Without `require_stable`, it gives the offsets from before any open transaction.
    pub(crate) async fn commits(
        &self,
        coordinator: &str,
        group: &str,
        require_stable: bool,
    ) -> Result<Commits> {
        let request = OffsetFetchRequest::default()
            .with_group_id(GroupId(group.to_owned().into()))
            .with_topics(None)
            .with_require_stable(require_stable);
        let response = self.call(coordinator, &request).await?;
        let mut commits = Commits::default();
        if response.error_code == ResponseError::GroupIdNotFound.code() {
            return Ok(commits);
        }
        check(response.error_code, "Describe", format_args!("group {group:?}"))?;
        for topic in response.topics {
            for partition in topic.partitions {
                if partition.error_code == ResponseError::UnstableOffsetCommit.code() {
                    commits.pending_topics.insert(topic.name.to_string());
                    continue;
                }
                check(partition.error_code, "Describe", format_args!("topic {:?}", topic.name.as_str()))?;
                commits.offsets.extend((partition.committed_offset >= 0).then(|| CommittedOffset {
                    topic: topic.name.to_string(),
                    partition: partition.partition_index,
                    offset: partition.committed_offset,
                    metadata: partition.metadata.unwrap_or_default().to_string(),
                    ..CommittedOffset::default()
                }));
            }
        }
        commits.offsets.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        Ok(commits)
    }

    /// Commits from outside the group, and with no leader epochs. `offsets` are in order of topic.
    pub(crate) async fn commit(&self, group: &str, offsets: &[CommittedOffset]) -> Result<()> {
        let partition = |committed: &CommittedOffset| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(committed.partition)
                .with_committed_offset(committed.offset)
                .with_committed_metadata(Some(committed.metadata.clone().into()))
        };
        let topics = offsets.chunk_by(|a, b| a.topic == b.topic).map(|run| {
            let topic = OffsetCommitRequestTopic::default().with_name(topic_name(&run[0].topic));
            topic.with_partitions(run.iter().map(partition).collect())
        });
        let request = OffsetCommitRequest::default()
            .with_group_id(GroupId(group.to_owned().into()))
            .with_topics(topics.collect());
        let response = self.call(&self.find_coordinator(group).await?, &request).await?;
        for topic in &response.topics {
            for partition in &topic.partitions {
                use ResponseError::{
                    IllegalGeneration, RebalanceInProgress, StaleMemberEpoch, TopicAuthorizationFailed,
                    UnknownMemberId,
                };
                let resource = match ResponseError::try_from_code(partition.error_code) {
                    Some(UnknownMemberId | IllegalGeneration | RebalanceInProgress | StaleMemberEpoch) => {
                        let message = format!("group {group:?} has members at the source; stop them first");
                        return Err(Error::new(ErrorCode::GroupNotEmpty, message));
                    }
                    Some(TopicAuthorizationFailed) => format!("topic {:?}", topic.name.as_str()),
                    _ => format!("group {group:?}"),
                };
                check(partition.error_code, "Read", resource)?;
            }
        }
        Ok(())
    }
}
