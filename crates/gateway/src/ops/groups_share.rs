//! The members and start offsets of share groups. Each call goes to the coordinator of the group's shard.

use anabranch_api::Result;
use anabranch_api::internal::share_group_service_client::ShareGroupServiceClient;
use anabranch_api::internal::{
    AlterShareOffsetsRequest, AlterShareOffsetsResponse, DeleteShareOffsetsRequest,
    DeleteShareOffsetsResponse, DescribeConsumerResponse, DescribeShareRequest, ShareHeartbeatRequest,
    ShareHeartbeatResponse,
};
use anabranch_cluster::Caller;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_server::GrpcCaller;
use anabranch_transport::sized;
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::Gateway;
use super::groups::answer_of;
use super::groups_kafka::merge_refusals;
use crate::audit::Action;

impl Gateway {
    /// Joins a share group, stays in it or leaves it.
    pub async fn share_heartbeat(
        &self,
        caller: &Caller,
        request: ShareHeartbeatRequest,
    ) -> Result<ShareHeartbeatResponse> {
        let group = request.group.clone();
        self.authorize(caller, Operation::Read, Resource::Group(&group))?;
        self.authorize_topics(
            caller,
            Operation::Describe,
            request.topics.iter().flat_map(|asked| &asked.names),
        )?;
        let request = caller.request(request);
        let mut response =
            self.ask_about_share_group(&group, async |mut stub| stub.share_heartbeat(request).await).await?;
        // The caller may have lost a right since it subscribed.
        if let Some(assignment) = &mut response.assignment {
            self.keep_visible(caller, &mut assignment.topics, |held| &held.topic);
        }
        Ok(response)
    }

    pub async fn describe_share(&self, caller: &Caller, group: &str) -> Result<DescribeConsumerResponse> {
        self.authorize(caller, Operation::Describe, Resource::Group(group))?;
        let request = caller.request(DescribeShareRequest { group: group.to_owned() });
        let described =
            self.ask_about_share_group(group, async |mut stub| stub.describe_share(request).await);
        let mut response = described.await?.group.unwrap_or_default();
        self.hide_members_topics(caller, &mut response);
        Ok(response)
    }

    pub async fn alter_share_offsets(
        &self,
        caller: &Caller,
        mut request: AlterShareOffsetsRequest,
    ) -> Result<AlterShareOffsetsResponse> {
        let group = request.group.clone();
        self.authorize(caller, Operation::Read, Resource::Group(&group))?;
        let denied = self.take_refused(caller, Operation::Read, &mut request.offsets, |offset| &offset.topic);
        let moves = request
            .offsets
            .iter()
            .map(|one| format!("{}:{} to offset {}", one.topic, one.partition, one.offset));
        let attempt =
            self.attempt(caller, Action::on("ResetOffsets", Resource::Group(&group)).with_details(moves));
        let request = caller.request(request);
        let altered =
            self.ask_about_share_group(&group, async |mut stub| stub.alter_share_offsets(request).await);
        let response = attempt.finish(altered.await)?;
        let denied = denied.into_iter().map(|(place, _, error)| (place as u32, error.code()));
        Ok(AlterShareOffsetsResponse { refused: merge_refusals(response.refused, denied.collect()) })
    }

    pub async fn delete_share_offsets(
        &self,
        caller: &Caller,
        mut request: DeleteShareOffsetsRequest,
    ) -> Result<DeleteShareOffsetsResponse> {
        let group = request.group.clone();
        self.authorize(caller, Operation::Delete, Resource::Group(&group))?;
        let denied = self.take_refused(caller, Operation::Read, &mut request.topics, |topic| topic);
        let action =
            Action::on("DeleteOffsets", Resource::Group(&group)).with_details(request.topics.clone());
        let attempt = self.attempt(caller, action);
        let request = caller.request(request);
        let deleted =
            self.ask_about_share_group(&group, async |mut stub| stub.delete_share_offsets(request).await);
        let response = attempt.finish(deleted.await)?;
        let denied = denied.into_iter().map(|(place, _, error)| (place as u32, error.code()));
        Ok(DeleteShareOffsetsResponse { refused: merge_refusals(response.refused, denied.collect()) })
    }

    async fn ask_about_share_group<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        group: &str,
        call: impl FnOnce(ShareGroupServiceClient<Channel>) -> F,
    ) -> Result<T> {
        self.broker.image().require_share_groups()?;
        let replaced = self.coordinator_replaced(group)?;
        let (id, channel) = self.coordinator_channel(group, &self.peers)?;
        tokio::select! {
            biased;
            answer = answer_of(id, call(sized!(ShareGroupServiceClient::new(channel)))) => answer,
            error = replaced => Err(error),
        }
    }
}
