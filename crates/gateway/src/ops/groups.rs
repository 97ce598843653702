//! Group calls, which go to the coordinator of the group's shard. The broker knows nothing else of groups.

use std::collections::BTreeMap;
use std::time::Duration;

use anabranch_api::internal::ListShardGroupsRequest;
use anabranch_api::internal::coordinator_service_client::CoordinatorServiceClient;
use anabranch_api::v1::{self, group_service_client::GroupServiceClient};
use anabranch_api::{Error, ErrorCode, NodeId, Result, sized};
use anabranch_service::Caller;
use futures_util::future::try_join_all;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use super::{Gateway, unreachable_as};

const COORDINATOR_PATIENCE: Duration = Duration::from_secs(12);

impl Gateway {
    /// Makes a call on the group's coordinator in the caller's name.
    pub(crate) async fn call_coordinator<Req, Res, F>(
        &self,
        caller: &Caller,
        group: &str,
        request: Req,
        call: impl FnOnce(GroupServiceClient<Channel>, Request<Req>) -> F,
    ) -> Result<Res>
    where
        F: Future<Output = Result<Response<Res>, Status>>,
    {
        let image = self.broker.image();
        let (id, address) = image.coordinator_of(image.shard_of_group(group)?)?;
        let stub = sized!(GroupServiceClient::new(self.peers.channel(address)?));
        answer_of(id, call(stub, caller.request(request))).await
    }

    /// Resolves, with an error worth a retry, once the coordinator that the group has now is replaced. One that is
    /// cut off from the metadata service cannot know that, and would go on telling its members that all is well.
    pub(crate) fn coordinator_replaced(&self, group: &str) -> Result<impl Future<Output = Error> + use<>> {
        let (broker, image) = (self.broker.clone(), self.broker.image());
        let shard = image.shard_of_group(group)?;
        let owner = image.shards.get(&shard).copied();
        Ok(async move {
            let replaced = broker.image_where(|image| image.shards.get(&shard).copied() != owner).await;
            replaced.err().unwrap_or_else(|| {
                Error::new(ErrorCode::CoordinatorNotAvailable, "the group has a new coordinator")
            })
        })
    }

    /// Fails unless every shard answers: a short list would look like the truth.
    pub(crate) async fn list_groups(&self, caller: &Caller) -> Result<v1::ListGroupsResponse> {
        let image = self.broker.image();
        let topic = image.offsets_topic()?;
        let mut shards: BTreeMap<_, Vec<i32>> = BTreeMap::new();
        for (shard, _) in topic.indexed() {
            shards.entry(image.coordinator_of((topic.id, shard))?).or_default().push(shard);
        }
        let mut calls = Vec::new();
        for ((id, address), shards) in shards {
            let mut stub = sized!(CoordinatorServiceClient::new(self.peers.channel(address)?));
            let request = caller.request(ListShardGroupsRequest { shards });
            calls.push(answer_of(id, async move { stub.list_shard_groups(request).await }));
        }
        let mut groups: Vec<_> =
            try_join_all(calls).await?.into_iter().flat_map(|response| response.groups).collect();
        groups.sort_by(|a, b| a.group.cmp(&b.group));
        Ok(v1::ListGroupsResponse { groups })
    }
}

async fn answer_of<T>(
    coordinator: NodeId,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T> {
    let silent = |_| {
        Error::new(
            ErrorCode::TimedOut,
            format!("coordinator {coordinator} gave no answer within {COORDINATOR_PATIENCE:?}"),
        )
    };
    let response = tokio::time::timeout(COORDINATOR_PATIENCE, call).await.map_err(silent)?;
    let unreachable =
        unreachable_as(ErrorCode::CoordinatorNotAvailable, format!("coordinator {coordinator}"));
    Ok(response.map_err(unreachable)?.into_inner())
}
