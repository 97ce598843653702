//! Steering a running group, and the changes to topics and configs that concern its lanes.

use std::time::Duration;

use anabranch_api::internal::coordinator_service_client::CoordinatorServiceClient;
use anabranch_api::internal::{CheckLaneConfigsRequest, StoreLaneStartsRequest, StoreLaneStartsResponse};
use anabranch_api::v1::config_resource::Resource as Configs;
use anabranch_api::{Error, ErrorCode, Result, v1};
use anabranch_cluster::config::{LANES, LANES_CLIENT_IDS, LaneMode, Scope};
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, Image};
use anabranch_server::GrpcCaller;
use anabranch_transport::sized;

use super::Gateway;
use super::group_offsets::forward;
use super::groups::answer_of;
use crate::audit::Action;

/// Below the 30 seconds that Kafka's admin clients wait for an answer.
const GROWTH_TIMEOUT: Duration = Duration::from_secs(25);

impl Gateway {
    pub(crate) async fn pause_group(
        &self,
        caller: &Caller,
        request: v1::PauseGroupRequest,
    ) -> Result<v1::PauseGroupResponse> {
        self.authorize(caller, Operation::Read, Resource::Group(&request.group))?;
        let attempt = self.attempt(caller, Action::on("PauseGroup", Resource::Group(&request.group)));
        attempt.finish(forward!(self, caller, pause_group, request))
    }

    pub(crate) async fn resume_group(
        &self,
        caller: &Caller,
        request: v1::ResumeGroupRequest,
    ) -> Result<v1::ResumeGroupResponse> {
        self.authorize(caller, Operation::Read, Resource::Group(&request.group))?;
        let attempt = self.attempt(caller, Action::on("ResumeGroup", Resource::Group(&request.group)));
        attempt.finish(forward!(self, caller, resume_group, request))
    }

    /// It rewinds offsets, and so needs the rights of a reset.
    pub(crate) async fn narrow_group(
        &self,
        caller: &Caller,
        request: v1::NarrowGroupRequest,
    ) -> Result<v1::NarrowGroupResponse> {
        self.authorize(caller, Operation::Read, Resource::Group(&request.group))?;
        self.authorize_committed_topics(caller, &request.group).await?;
        let action = (!request.dry_run).then(|| Action::on("NarrowGroup", Resource::Group(&request.group)));
        let mut response =
            self.attempt(caller, action).finish(forward!(self, caller, narrow_group, request))?;
        self.keep_visible(caller, &mut response.widths, |one| &one.topic);
        Ok(response)
    }

    /// Asks the group's coordinator about a change that turns lanes on, or gives them a rule.
    pub(super) async fn check_lane_configs(
        &self,
        caller: &Caller,
        request: &v1::AlterConfigsRequest,
    ) -> Result<()> {
        let Some(Configs::Group(group)) = request.resource.as_ref().and_then(|one| one.resource.as_ref())
        else {
            return Ok(());
        };
        let image = self.broker.image();
        let asks_for_lanes =
            request.set.get(LANES).is_some_and(|mode| LaneMode::named(mode) != LaneMode::OFF);
        let client_ids =
            request.set.get(LANES_CLIENT_IDS).filter(|ids| *ids != image.lane_client_ids(group)).cloned();
        if !asks_for_lanes && client_ids.is_none() {
            return Ok(());
        }
        Scope::Group.check(&image, &request.set)?;
        let (id, channel) = self.coordinator_channel(group, &self.peers)?;
        let check =
            caller.request(CheckLaneConfigsRequest { group: group.clone(), asks_for_lanes, client_ids });
        answer_of(id, sized!(CoordinatorServiceClient::new(channel)).check_lane_configs(check))
            .await
            .map(drop)
    }

    pub(crate) async fn store_lane_starts(
        &self,
        caller: &Caller,
        request: StoreLaneStartsRequest,
    ) -> Result<StoreLaneStartsResponse> {
        let (id, channel) = self.coordinator_channel(&request.group, &self.peers)?;
        let mut stub = sized!(CoordinatorServiceClient::new(channel));
        answer_of(id, stub.store_lane_starts(caller.request(request))).await
    }

    /// Waits for a topic to get the partitions that were asked for, which takes until no group has its lanes.
    pub(super) async fn await_growth(&self, request: &v1::AddPartitionsRequest) -> Result<()> {
        let name = &request.topic;
        let is_growing =
            |image: &Image| image.topic(name).is_some_and(|topic| topic.group_lanes.growth.is_some());
        let Ok(image) =
            tokio::time::timeout(GROWTH_TIMEOUT, self.broker.image_where(|image| !is_growing(image))).await
        else {
            let message =
                format!("topic {name:?} still waits for a group to give up its lanes; it may yet grow");
            return Err(Error::new(ErrorCode::TimedOut, message));
        };
        if image?.require_topic(name)?.partitions.len() < request.total_partitions as usize {
            let message = format!(
                "topic {name:?} has not grown, as when a member does not give up its lanes within a minute; see \
                 `anabranch groups --describe` and the metadata service's log, and try again"
            );
            return Err(Error::new(ErrorCode::NotAllowed, message));
        }
        Ok(())
    }
}
