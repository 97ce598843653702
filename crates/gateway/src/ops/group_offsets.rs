//! A group's committed offsets. Each call needs a right to the group and to the topics that it names.

use std::collections::BTreeSet;

use anabranch_api::v1::offset_reset::Target;
use anabranch_api::{Result, v1};
use anabranch_cluster::Caller;
use anabranch_cluster::security::{Operation, Resource};

use super::Gateway;
use super::hidden_names::refusal_without_name;
use crate::audit::Action;

/// Passes a call on to the coordinator of the group that it names.
macro_rules! forward {
    ($gateway:expr, $caller:expr, $method:ident, $request:expr) => {{
        let group = $request.group.clone();
        $gateway
            .call_coordinator($caller, &group, $request, |mut stub, request| async move {
                stub.$method(request).await
            })
            .await
    }};
}
pub(super) use forward;

impl Gateway {
    pub(crate) async fn commit_offsets(
        &self,
        caller: &Caller,
        mut request: v1::CommitOffsetsRequest,
    ) -> Result<v1::CommitOffsetsResponse> {
        self.authorize(caller, Operation::Read, Resource::Group(&request.group))?;
        let refused =
            self.take_refused(caller, Operation::Read, &mut request.offsets, |offset| &offset.topic);
        let mut response = if request.offsets.is_empty() && !refused.is_empty() {
            v1::CommitOffsetsResponse::default()
        } else {
            forward!(self, caller, commit_offsets, request)?
        };
        response.refused.extend(refused.into_iter().map(|(_, offset, error)| v1::PartitionError {
            topic: offset.topic,
            partition: offset.partition,
            error: Some(error.into()),
        }));
        Ok(response)
    }

    pub(crate) async fn fetch_offsets(
        &self,
        caller: &Caller,
        request: v1::FetchOffsetsRequest,
    ) -> Result<v1::FetchOffsetsResponse> {
        self.authorize(caller, Operation::Describe, Resource::Group(&request.group))?;
        self.authorize_topics(caller, Operation::Describe, request.topics.iter().map(|one| &one.topic))?;
        let mut response = forward!(self, caller, fetch_offsets, request)?;
        self.keep_visible(caller, &mut response.offsets, |offset| &offset.topic);
        Ok(response)
    }

    pub(crate) async fn reset_offsets(
        &self,
        caller: &Caller,
        request: v1::ResetOffsetsRequest,
    ) -> Result<v1::ResetOffsetsResponse> {
        self.authorize(caller, Operation::Read, Resource::Group(&request.group))?;
        let mut covers_all_topics = false;
        for reset in &request.resets {
            match reset.partitions.as_ref().filter(|named| !named.topic.is_empty()) {
                Some(named) => self.authorize(caller, Operation::Read, Resource::Topic(&named.topic))?,
                None => covers_all_topics = true,
            }
            if let Some(Target::FromTopic(other)) = &reset.target {
                self.authorize(caller, Operation::Describe, Resource::Topic(other))?;
            }
        }
        if covers_all_topics && !caller.is_unchecked() {
            self.authorize_committed_topics(caller, &request.group).await?;
            // It may also move topics that the members only subscribe to.
            let rehearsal = v1::ResetOffsetsRequest { dry_run: true, ..request.clone() };
            let rehearsed = forward!(self, caller, reset_offsets, rehearsal);
            let moved = rehearsed.map_err(|error| self.hide_topics(caller, error))?.offsets;
            self.authorize_topics_of(
                caller,
                &request.group,
                moved.iter().map(|moved| &moved.topic).collect(),
            )?;
        }
        // A repeated request id gets the first answer, which may have been another user's.
        let attempt = self.attempt(caller, Action::of_reset(&request));
        let mut response = attempt.finish(forward!(self, caller, reset_offsets, request))?;
        self.keep_visible(caller, &mut response.offsets, |moved| &moved.topic);
        Ok(response)
    }

    pub(crate) async fn delete_offsets(
        &self,
        caller: &Caller,
        request: v1::DeleteOffsetsRequest,
    ) -> Result<v1::DeleteOffsetsResponse> {
        self.authorize(caller, Operation::Delete, Resource::Group(&request.group))?;
        self.authorize_topics(caller, Operation::Read, request.topics.iter().map(|one| &one.topic))?;
        if request.topics.is_empty() {
            self.authorize_committed_topics(caller, &request.group).await?;
        }
        let action =
            Action::on("DeleteOffsets", Resource::Group(&request.group)).with_topics(&request.topics);
        self.attempt(caller, action).finish(forward!(self, caller, delete_offsets, request))
    }

    /// For a call that names no topic, and so changes the offsets of all.
    pub(super) async fn authorize_committed_topics(&self, caller: &Caller, group: &str) -> Result<()> {
        if caller.is_unchecked() {
            return Ok(());
        }
        let request = v1::FetchOffsetsRequest { group: group.to_owned(), ..Default::default() };
        let committed = forward!(self, caller, fetch_offsets, request)?.offsets;
        self.authorize_topics_of(caller, group, committed.iter().map(|offset| &offset.topic).collect())
    }

    /// For topics that the caller did not name, and so may not know by name.
    fn authorize_topics_of(&self, caller: &Caller, group: &str, topics: BTreeSet<&String>) -> Result<()> {
        let unnamed =
            |_| refusal_without_name(caller, Operation::Read, format_args!("a topic of group {group:?}"));
        self.authorize_topics(caller, Operation::Describe, topics.iter().copied()).map_err(unnamed)?;
        self.authorize_topics(caller, Operation::Read, topics)
    }
}
