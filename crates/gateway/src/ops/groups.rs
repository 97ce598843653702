//! Group calls, which go to the coordinator of the group's shard. The broker knows nothing else of groups.

use std::collections::BTreeMap;
use std::time::Duration;

use anabranch_api::internal::coordinator_service_client::CoordinatorServiceClient;
use anabranch_api::internal::{ListShardGroupsRequest, Role};
use anabranch_api::v1::group_service_client::GroupServiceClient;
use anabranch_api::{Error, ErrorCode, NodeId, Result, v1};
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, Image, PartitionId};
use anabranch_server::{GrpcCaller, Peers};
use anabranch_transport::sized;
use futures_util::future::try_join_all;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use super::{Gateway, Network, unreachable_as};
use crate::audit::Action;

const COORDINATOR_TIMEOUT: Duration = Duration::from_secs(12);

impl Gateway {
    /// The broker that stands in as the group's coordinator for clients on `network`. Any would do, since all
    /// forward. This is the leader of the group's shard while it has one, so every broker names the same.
    pub fn find_coordinator(&self, caller: &Caller, network: &Network, group: &str) -> Result<v1::Broker> {
        self.authorize(caller, Operation::Describe, Resource::Group(group))?;
        let image = self.broker.image();
        require_advertised_coordinator(&image, network, image.shard_of_group(group)?)
    }

    pub async fn describe_group(
        &self,
        caller: &Caller,
        network: &Network,
        request: v1::DescribeGroupRequest,
    ) -> Result<v1::DescribeGroupResponse> {
        let group = request.group.clone();
        self.authorize(caller, Operation::Describe, Resource::Group(&group))?;
        let described = self.call_coordinator(caller, &group, request, |mut stub, request| async move {
            stub.describe_group(request).await
        });
        let mut description = described.await?;
        description.has_hidden_partitions =
            self.keep_visible(caller, &mut description.partitions, |lag| &lag.topic);
        self.keep_visible(caller, &mut description.lag_history, |history| &history.topic);
        self.keep_visible(caller, &mut description.lanes, |lag| &lag.topic);
        self.keep_visible(caller, &mut description.widths, |width| &width.topic);
        for lag in description.partitions.iter_mut().chain(&mut description.lanes) {
            self.hide_relatives_in(caller, &lag.topic, &mut lag.error);
            if let Some(queue) = lag.queue.as_mut().filter(|queue| !queue.dead_letter_error.is_empty()) {
                queue.dead_letter_error = self.hide_topics_in(caller, &queue.dead_letter_error);
            }
        }
        for member in &mut description.members {
            self.keep_visible(caller, &mut member.lanes, |held| &held.topic);
            let hid_assigned = self.keep_visible(caller, &mut member.assignment, |held| &held.topic);
            let hid_target = self.keep_visible(caller, &mut member.target_assignment, |held| &held.topic);
            self.hide_in_subscription(caller, &mut member.subscription, hid_assigned || hid_target);
            member.has_hidden_partitions = hid_assigned;
        }
        if let Some(rebalance) = &mut description.last_rebalance {
            rebalance.cause = self.visible_cause(caller, &rebalance.cause);
        }
        Ok(v1::DescribeGroupResponse {
            broker: self.find_coordinator(caller, network, &group).ok(),
            ..description
        })
    }

    pub async fn delete_group(
        &self,
        caller: &Caller,
        request: v1::DeleteGroupRequest,
    ) -> Result<v1::DeleteGroupResponse> {
        let group = request.group.clone();
        self.authorize(caller, Operation::Delete, Resource::Group(&group))?;
        let attempt = self.attempt(caller, Action::on("DeleteGroup", Resource::Group(&group)));
        let deleted = self.call_coordinator(caller, &group, request, |mut stub, request| async move {
            stub.delete_group(request).await
        });
        attempt.finish(deleted.await)
    }

    pub(super) fn coordinator_channel(&self, group: &str, peers: &Peers) -> Result<(NodeId, Channel)> {
        let image = self.broker.image();
        let (id, address) = image.coordinator_of(image.shard_of_group(group)?)?;
        Ok((id, peers.channel(address)?))
    }

    /// Makes a call on the group's coordinator in the caller's name.
    pub(super) async fn call_coordinator<Req, Res, F>(
        &self,
        caller: &Caller,
        group: &str,
        request: Req,
        call: impl FnOnce(GroupServiceClient<Channel>, Request<Req>) -> F,
    ) -> Result<Res>
    where
        F: Future<Output = Result<Response<Res>, Status>>,
    {
        let replaced = self.coordinator_replaced(group)?;
        let (id, channel) = self.coordinator_channel(group, &self.peers)?;
        let answer = answer_of(id, call(sized!(GroupServiceClient::new(channel)), caller.request(request)));
        tokio::select! {
            biased;
            answer = answer => answer,
            error = replaced => Err(error),
        }
    }

    /// Resolves, with an error worth a retry, once the coordinator that the group has now is replaced. One that is
    /// cut off from the metadata service cannot know that, and would go on telling its members that all is well.
    pub(crate) fn coordinator_replaced(&self, group: &str) -> Result<impl Future<Output = Error> + use<>> {
        let image = self.broker.image();
        Ok(self.shard_moved(&image, image.shard_of_group(group)?))
    }

    pub(super) fn shard_moved(
        &self,
        image: &Image,
        shard: PartitionId,
    ) -> impl Future<Output = Error> + use<> {
        let broker = self.broker.clone();
        let owner = image.shards.get(&shard).copied();
        async move {
            let replaced = broker.image_where(|image| image.shards.get(&shard).copied() != owner).await;
            replaced.err().unwrap_or_else(|| {
                Error::new(ErrorCode::CoordinatorNotAvailable, "another coordinator has taken over")
            })
        }
    }

    pub async fn list_groups(&self, caller: &Caller) -> Result<v1::ListGroupsResponse> {
        self.list_shards(caller, &self.broker.image(), |_| true).await
    }

    /// Only the groups for which [`find_coordinator`](Self::find_coordinator) names this broker.
    pub async fn list_groups_here(
        &self,
        caller: &Caller,
        network: &Network,
    ) -> Result<v1::ListGroupsResponse> {
        let image = self.broker.image();
        let me = self.broker.id().0;
        let topic = image.offsets_topic()?.id;
        let is_here = |shard| {
            advertised_coordinator(&image, network, PartitionId::new(topic, shard))
                .is_some_and(|broker| broker.id == me)
        };
        self.list_shards(caller, &image, is_here).await
    }

    /// Fails unless every shard answers: a short list would look like the truth.
    async fn list_shards(
        &self,
        caller: &Caller,
        image: &Image,
        wanted: impl Fn(i32) -> bool,
    ) -> Result<v1::ListGroupsResponse> {
        let topic = image.offsets_topic()?;
        let mut shards: BTreeMap<_, Vec<i32>> = BTreeMap::new();
        for (shard, _) in topic.indexed().filter(|(shard, _)| wanted(*shard)) {
            shards.entry(image.coordinator_of(PartitionId::new(topic.id, shard))?).or_default().push(shard);
        }
        let mut calls = Vec::new();
        for ((id, address), shards) in shards {
            let mut stub = sized!(CoordinatorServiceClient::new(self.peers.channel(address)?));
            let request = caller.request(ListShardGroupsRequest { shards });
            calls.push(answer_of(id, async move { stub.list_shard_groups(request).await }));
        }
        let mut groups: Vec<_> =
            try_join_all(calls).await?.into_iter().flat_map(|response| response.groups).collect();
        if !image.allows(caller, Operation::Describe, Resource::Cluster) {
            groups
                .retain(|summary| image.allows(caller, Operation::Describe, Resource::Group(&summary.group)));
        }
        groups.sort_by(|a, b| a.group.cmp(&b.group));
        Ok(v1::ListGroupsResponse { groups })
    }
}

/// Fails while the shard has no coordinator.
pub(super) fn require_advertised_coordinator(
    image: &Image,
    network: &Network,
    shard: PartitionId,
) -> Result<v1::Broker> {
    image.coordinator_of(shard)?;
    advertised_coordinator(image, network, shard).ok_or_else(|| {
        Error::new(ErrorCode::CoordinatorNotAvailable, "no live broker has this client's listener")
    })
}

/// The broker that `FindCoordinator` names for a shard, and that forwards to the real coordinator.
pub(super) fn advertised_coordinator(
    image: &Image,
    network: &Network,
    shard: PartitionId,
) -> Option<v1::Broker> {
    let leader = image.topics.get(&shard.topic)?.partition(shard.index).ok()?.leader;
    leader.into_iter().chain(image.brokers.keys().copied()).find_map(|id| {
        let details = image.live_node(Role::Broker, id)?;
        let address = network.address_of(details)?;
        Some(v1::Broker { id: id.0, address, rack: details.rack.clone() })
    })
}

pub(super) async fn answer_of<T>(
    coordinator: NodeId,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T> {
    let silent = |_| {
        Error::new(
            ErrorCode::TimedOut,
            format!("coordinator {coordinator} gave no answer within {COORDINATOR_TIMEOUT:?}"),
        )
    };
    tokio::time::timeout(COORDINATOR_TIMEOUT, answer_whenever(coordinator, call)).await.map_err(silent)?
}

pub(super) async fn answer_whenever<T>(
    coordinator: NodeId,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T> {
    let unreachable =
        unreachable_as(ErrorCode::CoordinatorNotAvailable, format!("coordinator {coordinator}"));
    Ok(call.await.map_err(unreachable)?.into_inner())
}
