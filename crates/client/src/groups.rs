//! The admin calls on consumer groups and their offsets.

use anabranch_api::v1::group_service_client::GroupServiceClient;
use anabranch_api::v1::{self, offset_reset};
use anabranch_api::{Result, message};
use anabranch_transport::sized;

use crate::routing::unique_id;
use crate::{
    Client, CommittedOffset, GroupDescription, GroupOffsets, GroupSummary, OffsetSpec, ResetOutcome,
    TopicPartitions, TopicWidth,
};

/// Makes one group call on any broker, with retries.
macro_rules! group {
    ($client:expr, $method:ident, $request:expr) => {{
        let request = &$request;
        let call = |channel| async move {
            sized!(GroupServiceClient::new(channel)).$method($client.request(request.clone())).await
        };
        $client.call(call).await
    }};
}

/// Some or all of a topic's partitions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection(TopicPartitions);

impl Selection {
    /// Every partition of a topic.
    pub fn topic(topic: impl Into<String>) -> Self {
        Self(message!(TopicPartitions { topic: topic.into() }))
    }

    /// One partition.
    pub fn partition(topic: impl Into<String>, partition: i32) -> Self {
        Self(message!(TopicPartitions { topic: topic.into(), partitions: vec![partition] }))
    }
}

/// Where a reset moves an offset. A place outside the partition becomes the nearer end of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResetTarget {
    /// The first offset still stored.
    Earliest,
    /// The partition's end.
    Latest,
    /// The first record at or after this time, in milliseconds since 1970, or else the end.
    Timestamp(i64),
    /// This offset.
    Offset(i64),
    /// This far from the committed offset, which must exist.
    ShiftBy(i64),
    /// The committed offset, or the end if there is none.
    Current,
    /// Past the record at this offset, unless the group has got further.
    Skip(i64),
}

/// A move of a group's offsets, for [`Client::reset_offsets`].
#[derive(Clone, Debug)]
#[must_use]
pub struct OffsetReset(v1::ResetOffsetsRequest);

impl OffsetReset {
    /// Moves nothing yet.
    pub fn new(group: impl Into<String>) -> Self {
        Self(message!(v1::ResetOffsetsRequest { group: group.into() }))
    }

    /// Moves the selected partitions.
    pub fn select(mut self, Selection(partitions): Selection, target: ResetTarget) -> Self {
        let target = match target {
            ResetTarget::Earliest => offset_reset::Target::Spec(OffsetSpec::Earliest.into()),
            ResetTarget::Latest => offset_reset::Target::Spec(OffsetSpec::Latest.into()),
            ResetTarget::Timestamp(ms) => offset_reset::Target::Spec(OffsetSpec::Timestamp(ms).into()),
            ResetTarget::Offset(offset) => offset_reset::Target::Offset(offset),
            ResetTarget::ShiftBy(shift) => offset_reset::Target::ShiftBy(shift),
            ResetTarget::Current => offset_reset::Target::Current(Default::default()),
            ResetTarget::Skip(offset) => offset_reset::Target::Skip(offset),
        };
        self.0.resets.push(message!(v1::OffsetReset { partitions: Some(partitions), target: Some(target) }));
        self
    }

    /// Makes a group that does not exist yet a share group. One that exists needs no telling.
    pub fn share(mut self, is_share_group: bool) -> Self {
        self.0.share = is_share_group;
        self
    }

    /// Moves every topic in which the group has an offset. A target that is relative to the committed offset moves only
    /// the partitions that have one.
    pub fn all_topics(self, target: ResetTarget) -> Self {
        self.select(Selection::topic(""), target)
    }

    /// Moves every partition of `topic` to the group's place in `other`. The two are a topic and its lanes, either way
    /// round, or two lane topics of one source. No record is skipped, and the outcome says how many come again.
    /// The offsets of `other` are deleted.
    pub fn carry_over(mut self, other: impl Into<String>, topic: impl Into<String>) -> Self {
        let partitions = Some(Selection::topic(topic).0);
        let target = offset_reset::Target::FromTopic(other.into());
        self.0.resets.push(message!(v1::OffsetReset { partitions, target: Some(target) }));
        self
    }

    /// Works out the new offsets and stores nothing.
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.0.dry_run = dry_run;
        self
    }
}

impl Client {
    /// Every group, in order of name.
    pub async fn list_groups(&self) -> Result<Vec<GroupSummary>> {
        Ok(group!(self, list_groups, message!(v1::ListGroupsRequest {}))?.groups)
    }

    /// A group's state, members, offsets and lag.
    pub async fn describe_group(&self, group: &str) -> Result<GroupDescription> {
        group!(self, describe_group, message!(v1::DescribeGroupRequest { group: group.to_owned() }))
    }

    /// As [`describe_group`](Self::describe_group), with the lag of the last 10 minutes.
    pub async fn describe_group_with_history(&self, group: &str) -> Result<GroupDescription> {
        let request = message!(v1::DescribeGroupRequest { group: group.to_owned(), with_lag_history: true });
        group!(self, describe_group, request)
    }

    /// A group's committed offsets, in order of topic and partition. An unknown group has none.
    pub async fn committed_offsets(&self, group: &str) -> Result<Vec<CommittedOffset>> {
        Ok(group!(self, fetch_offsets, message!(v1::FetchOffsetsRequest { group: group.to_owned() }))?
            .offsets)
    }

    /// As [`committed_offsets`](Self::committed_offsets) for these partitions, once no open transaction has an offset
    /// for one of them. A partition that was added under the group, and has no commit, gets its first offset.
    #[doc(hidden)]
    pub async fn stable_offsets(
        &self,
        group: &str,
        selections: impl IntoIterator<Item = Selection>,
    ) -> Result<Vec<CommittedOffset>> {
        let topics: Vec<_> = selections.into_iter().map(|Selection(partitions)| partitions).collect();
        if topics.is_empty() {
            return Ok(Vec::new());
        }
        let request =
            message!(v1::FetchOffsetsRequest { group: group.to_owned(), topics, require_stable: true });
        Ok(group!(self, fetch_offsets, request)?.offsets)
    }

    /// Commits as the member that `offsets` names, and fails if any offset is refused.
    #[doc(hidden)]
    pub async fn commit_offsets(&self, offsets: &GroupOffsets) -> Result<()> {
        let refusal = group!(self, commit_offsets, offsets.0)?.refused.pop();
        refusal.map_or(Ok(()), |refusal| Err(refusal.error.unwrap_or_default().into()))
    }

    /// Moves a group's offsets: all of those named, or none. Members that own them start again from there.
    pub async fn reset_offsets(&self, OffsetReset(mut request): OffsetReset) -> Result<ResetOutcome> {
        request.request_id = unique_id();
        group!(self, reset_offsets, request)
    }

    /// Has a group's members give up their partitions, until it is resumed. It returns before they have done so.
    pub async fn pause_group(&self, group: &str) -> Result<()> {
        group!(self, pause_group, message!(v1::PauseGroupRequest { group: group.to_owned() })).map(drop)
    }

    /// Gives a paused group's members their partitions again.
    pub async fn resume_group(&self, group: &str) -> Result<()> {
        group!(self, resume_group, message!(v1::ResumeGroupRequest { group: group.to_owned() })).map(drop)
    }

    /// Has a group that waits to give up lanes do so now, unless this is a dry run. Returns the topics concerned, each
    /// with the records that would repeat from the offsets committed so far.
    pub async fn narrow_group(&self, group: &str, dry_run: bool) -> Result<Vec<TopicWidth>> {
        Ok(group!(self, narrow_group, message!(v1::NarrowGroupRequest { group: group.to_owned(), dry_run }))?
            .widths)
    }

    /// Forgets a group's offsets for topics that no member subscribes to, and returns the partitions covered.
    pub async fn delete_offsets(
        &self,
        group: &str,
        selections: impl IntoIterator<Item = Selection>,
    ) -> Result<Vec<TopicPartitions>> {
        let topics = selections.into_iter().map(|Selection(partitions)| partitions).collect();
        let request = message!(v1::DeleteOffsetsRequest { group: group.to_owned(), topics });
        Ok(group!(self, delete_offsets, request)?.deleted)
    }

    /// Deletes a group that has no members, with its offsets.
    pub async fn delete_group(&self, group: &str) -> Result<()> {
        let request = message!(v1::DeleteGroupRequest { group: group.to_owned(), request_id: unique_id() });
        group!(self, delete_group, request).map(drop)
    }
}
