//! The gRPC services: each call queries its shard and runs a handler there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anabranch_api::Result;
use anabranch_api::internal::coordinator_service_server::CoordinatorService;
use anabranch_api::internal::hold_offsets_request::Commit;
use anabranch_api::internal::{
    CheckLaneConfigsRequest, CheckLaneConfigsResponse, ExportOffsetsRequest, ExportOffsetsResponse,
    HoldOffsetsRequest, HoldOffsetsResponse, ImportOffsetsRequest, ImportOffsetsResponse,
    ListShardGroupsRequest, ListShardGroupsResponse, SettleOffsetsRequest, SettleOffsetsResponse,
    StoreLaneStartsRequest, StoreLaneStartsResponse,
};
use anabranch_api::v1::group_service_server::GroupService;
use anabranch_api::v1::{
    CommitOffsetsRequest, CommitOffsetsResponse, DeleteGroupRequest, DeleteGroupResponse,
    DeleteOffsetsRequest, DeleteOffsetsResponse, DescribeGroupRequest, DescribeGroupResponse,
    FetchOffsetsRequest, FetchOffsetsResponse, GroupSummary, JoinGroupRequest, ListGroupsRequest,
    ListGroupsResponse, NarrowGroupRequest, NarrowGroupResponse, PauseGroupRequest, PauseGroupResponse,
    ResetOffsetsRequest, ResetOffsetsResponse, ResumeGroupRequest, ResumeGroupResponse,
};
use anabranch_cluster::Caller;
use anabranch_server::GrpcCaller;
use tokio::task::JoinSet;
use tonic::{Request, Response, Status, Streaming};

use super::Coordinator;
use super::groups::ShardHandle;
use super::stream::Responses;
use crate::model::EARLIEST_OFFSET;
use crate::shard::ResetPlan;

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl GroupService for Coordinator {
    type JoinGroupStream = Responses;

    async fn join_group(&self, request: Request<Streaming<JoinGroupRequest>>) -> Answer<Responses> {
        Ok(Response::new(self.open_stream(Caller::of(&request), request.into_inner()).await?))
    }

    async fn commit_offsets(&self, request: Request<CommitOffsetsRequest>) -> Answer<CommitOffsetsResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        Ok(Response::new(shard.call(|shard, now| shard.commit(request, now)).await?))
    }

    async fn fetch_offsets(&self, request: Request<FetchOffsetsRequest>) -> Answer<FetchOffsetsResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        let fetched = shard.read_latest(move |shard, _| {
            // Stable offsets are those that a consumer goes on from.
            let to_read = if request.require_stable { &request.topics[..] } else { &[] };
            let added = shard.added_partition_offsets(&request.group, to_read, &BTreeMap::new());
            let response = shard.fetch_offsets(&request)?;
            Ok((shard.gap_inspections(&request.group, &response.offsets), response, added))
        });
        let (gaps, mut response, mut added) = fetched.await?;
        let brokers = self.brokers();
        brokers.move_past_gaps(&mut response.offsets, gaps).await;
        let negative = response.offsets.extract_if(.., |committed| committed.offset < 0);
        added.extend(negative.filter(|committed| committed.offset == EARLIEST_OFFSET));
        brokers.include_added(&mut response.offsets, added).await;
        Ok(Response::new(response))
    }

    async fn list_groups(&self, _: Request<ListGroupsRequest>) -> Answer<ListGroupsResponse> {
        Ok(Response::new(ListGroupsResponse { groups: list(self.group_shards()).await? }))
    }

    async fn describe_group(&self, request: Request<DescribeGroupRequest>) -> Answer<DescribeGroupResponse> {
        let DescribeGroupRequest { group, with_lag_history } = request.into_inner();
        let shard = self.shard_of_any(&group).await?;
        let description = shard.read_latest(move |shard, now| shard.describe(&group, now)).await?;
        let mut response = self.with_lag(description).await;
        if with_lag_history {
            response.lag_history = self.lag_sampler.history_of(&response.group);
        }
        Ok(Response::new(response))
    }

    async fn reset_offsets(&self, request: Request<ResetOffsetsRequest>) -> Answer<ResetOffsetsResponse> {
        let request = Arc::new(request.into_inner());
        let shard = self.shard_of(&request.group).await?;
        let planned = request.clone();
        let asked = match shard.read_latest(move |shard, now| shard.plan_reset(&planned, now)).await? {
            ResetPlan::Done(response) => return Ok(Response::new(response)),
            ResetPlan::Inspect(asked) => asked,
        };
        let answers = self.brokers().inspect_all(asked.clone()).await?;
        let answered = asked.into_iter().zip(answers).collect();
        Ok(Response::new(shard.call(move |shard, now| shard.reset(&request, answered, now)).await?))
    }

    async fn pause_group(&self, request: Request<PauseGroupRequest>) -> Answer<PauseGroupResponse> {
        let group = request.into_inner().group;
        self.shard_of(&group)
            .await?
            .read_latest(move |shard, now| shard.set_paused(&group, true, now))
            .await?;
        Ok(Response::new(PauseGroupResponse {}))
    }

    async fn resume_group(&self, request: Request<ResumeGroupRequest>) -> Answer<ResumeGroupResponse> {
        let group = request.into_inner().group;
        self.shard_of(&group)
            .await?
            .read_latest(move |shard, now| shard.set_paused(&group, false, now))
            .await?;
        Ok(Response::new(ResumeGroupResponse {}))
    }

    async fn narrow_group(&self, request: Request<NarrowGroupRequest>) -> Answer<NarrowGroupResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        let mut widths = Vec::new();
        for (mut width, survey) in shard.read_latest(move |shard, now| shard.narrow(&request, now)).await? {
            if let Ok(answers) = self.brokers().inspect_all(survey.inspections()).await {
                let (_, repeats) = survey.outcome(answers);
                width.repeated_records = Some(repeats.records);
                width.repeated_records_estimated = repeats.estimated;
            }
            widths.push(width);
        }
        widths.sort_by(|a, b| a.topic.cmp(&b.topic));
        Ok(Response::new(NarrowGroupResponse { widths }))
    }

    async fn delete_offsets(&self, request: Request<DeleteOffsetsRequest>) -> Answer<DeleteOffsetsResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        Ok(Response::new(shard.call(move |shard, now| shard.delete_offsets(&request, now)).await?))
    }

    async fn delete_group(&self, request: Request<DeleteGroupRequest>) -> Answer<DeleteGroupResponse> {
        let request = request.into_inner();
        let shard = self.shard_of_any(&request.group).await?;
        let group = request.group.clone();
        shard.call(move |shard, now| shard.delete_group(&request, now)).await?;
        self.lag_sampler.forget(&group);
        Ok(Response::new(DeleteGroupResponse {}))
    }
}

#[tonic::async_trait]
impl CoordinatorService for Coordinator {
    async fn list_shard_groups(
        &self,
        request: Request<ListShardGroupsRequest>,
    ) -> Answer<ListShardGroupsResponse> {
        let mut shards = Vec::new();
        for index in BTreeSet::from_iter(request.into_inner().shards) {
            shards.push(self.shard(|_| Ok(index)).await?);
        }
        Ok(Response::new(ListShardGroupsResponse { groups: list(shards).await? }))
    }

    async fn hold_offsets(&self, request: Request<HoldOffsetsRequest>) -> Answer<HoldOffsetsResponse> {
        let request = request.into_inner();
        let group = match &request.commit {
            Some(Commit::Native(commit)) => &commit.group,
            Some(Commit::Kafka(commit)) => &commit.group,
            None => "",
        };
        let shard = self.shard_of(group).await?;
        Ok(Response::new(shard.call(|shard, now| shard.commit_transactional_offsets(request, now)).await?))
    }

    async fn settle_offsets(&self, request: Request<SettleOffsetsRequest>) -> Answer<SettleOffsetsResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        shard.call(move |shard, now| shard.complete_transaction(&request, now)).await?;
        Ok(Response::new(SettleOffsetsResponse {}))
    }

    async fn check_lane_configs(
        &self,
        request: Request<CheckLaneConfigsRequest>,
    ) -> Answer<CheckLaneConfigsResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        if let Some(check) = shard.call(|shard, now| shard.check_lane_configs(request, now)).await? {
            self.brokers().check_rule(&check).await?;
        }
        Ok(Response::new(CheckLaneConfigsResponse {}))
    }

    async fn store_lane_starts(
        &self,
        request: Request<StoreLaneStartsRequest>,
    ) -> Answer<StoreLaneStartsResponse> {
        let caller = Caller::of(&request);
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        let response = shard.call(move |shard, now| shard.store_lane_starts(&request, &caller, now)).await?;
        Ok(Response::new(response))
    }

    async fn import_offsets(&self, request: Request<ImportOffsetsRequest>) -> Answer<ImportOffsetsResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        Ok(Response::new(shard.call(|shard, now| shard.import_offsets(request, now)).await?))
    }

    async fn export_offsets(&self, request: Request<ExportOffsetsRequest>) -> Answer<ExportOffsetsResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        let exported = shard.read_latest(move |shard, now| {
            let (offsets, surveys) = shard.export_offsets(&request, now)?;
            Ok((shard.gap_inspections(&request.group, &offsets), offsets, surveys))
        });
        let (gaps, mut offsets, surveys) = exported.await?;
        self.brokers().move_past_gaps(&mut offsets, gaps).await;
        let mut repeated_records = 0;
        for survey in surveys {
            let answers = self.brokers().inspect_all(survey.inspections()).await?;
            repeated_records += survey.outcome(answers).1.records;
        }
        Ok(Response::new(ExportOffsetsResponse { offsets, repeated_records }))
    }
}

/// Asks all the shards at once, so that those which have to load do so together.
async fn list(shards: Vec<ShardHandle>) -> Result<Vec<GroupSummary>> {
    let calls = shards.into_iter().map(|shard| async move { shard.call(|shard, _| Ok(shard.list())).await });
    let mut groups = Vec::new();
    for listed in JoinSet::from_iter(calls).join_all().await {
        groups.extend(listed?);
    }
    groups.sort_by(|a, b| a.group.cmp(&b.group));
    Ok(groups)
}
