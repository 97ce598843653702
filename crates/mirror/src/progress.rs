//! Gathers from the partitions' leaders how far a mirror has got, and serves this broker's part of that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::mirror_peer_service_client::MirrorPeerServiceClient;
use anabranch_api::internal::mirror_peer_service_server::{MirrorPeerService, MirrorPeerServiceServer};
use anabranch_api::internal::{
    FetchCommitsRequest, FetchCommitsResponse, ListProgressRequest, ListProgressResponse, MirrorProgress,
    Role, SupervisorReport,
};
use anabranch_api::{Error, NodeId};
use anabranch_cluster::{Image, PartitionId};
use anabranch_transport::sized;
use futures_util::future::join_all;
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use crate::{Link, Mirrors, blocking};

const PEER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(crate) struct Progress {
    /// Those that are not promoted, and whose leader answered.
    pub(crate) partitions: BTreeMap<PartitionId, MirrorProgress>,
    pub(crate) report: SupervisorReport,
}

impl Link {
    /// With `seal`, the leaders first end the logs of the topics that are being promoted.
    pub(crate) async fn progress(&self, image: &Image, seal: bool) -> Progress {
        let topics = image.topics_of_mirror(&self.name).filter(|topic| topic.mirrored().is_some());
        let leaders =
            topics.flat_map(|topic| topic.partitions.iter()).filter_map(|partition| partition.leader);
        let brokers: BTreeSet<_> = leaders.chain(image.supervisor()).collect();
        let request = &ListProgressRequest { mirror: self.name.clone(), image_version: image.version, seal };
        let ask = async |id: NodeId| {
            let channel =
                self.cluster.peers.channel(&image.live_node(Role::Broker, id)?.internal_address).ok()?;
            let mut stub = sized!(MirrorPeerServiceClient::new(channel));
            Some(timeout(PEER_TIMEOUT, stub.list_progress(request.clone())).await.ok()?.ok()?.into_inner())
        };
        let mut progress = Progress::default();
        for answer in join_all(brokers.into_iter().map(ask)).await.into_iter().flatten() {
            progress.report = answer.report.unwrap_or(progress.report);
            for one in answer.partitions {
                let Ok(id) = PartitionId::try_from(one.partition.clone()) else { continue };
                if progress.partitions.get(&id).is_none_or(|other| other.leader_epoch < one.leader_epoch) {
                    progress.partitions.insert(id, one);
                }
            }
        }
        progress
    }

    /// Of the partitions that this broker leads. With `seal` it waits for the disk.
    pub(crate) fn local_progress(&self, image: &Image, seal: bool) -> Vec<MirrorProgress> {
        let broker = &self.cluster.broker;
        let mut all = Vec::new();
        for topic in image.topics_of_mirror(&self.name).filter(|topic| topic.mirrored().is_some()) {
            for (index, _) in topic.indexed().filter(|(_, partition)| partition.leader == Some(broker.id())) {
                let id = PartitionId::new(topic.id, index);
                let sealed = if seal { broker.replicas().seal_mirrored(id) } else { Ok(()) };
                let Ok(mut progress) = broker.replicas().mirror_progress(id) else { continue };
                // What went wrong before a pause or a promotion is of no more concern.
                if topic.followed().is_none()
                    || image.mirrors.get(&self.name).is_some_and(|one| one.info.paused)
                {
                    progress.problem = sealed.err().as_ref().map(Error::to_string).unwrap_or_default();
                }
                all.push(progress);
            }
        }
        all
    }
}

impl Mirrors {
    /// The service for the internal port.
    pub fn peer_service(self: &Arc<Self>) -> MirrorPeerServiceServer<Self> {
        sized!(MirrorPeerServiceServer::from_arc(self.clone()))
    }
}

#[tonic::async_trait]
impl MirrorPeerService for Mirrors {
    async fn list_progress(
        &self,
        request: Request<ListProgressRequest>,
    ) -> Result<Response<ListProgressResponse>, Status> {
        let ListProgressRequest { mirror, image_version, seal } = request.into_inner();
        let image = self.cluster.broker.image_at(image_version).await?;
        let link = self.link(&mirror)?;
        let is_supervisor = image.supervisor() == Some(self.cluster.broker.id());
        let report = is_supervisor.then(|| link.findings.lock().report());
        let partitions = blocking(move || link.local_progress(&image, seal)).await;
        Ok(Response::new(ListProgressResponse { partitions, report }))
    }

    async fn fetch_commits(
        &self,
        request: Request<FetchCommitsRequest>,
    ) -> Result<Response<FetchCommitsResponse>, Status> {
        let request = request.into_inner();
        let offsets = self.link(&request.mirror)?.commits_for_join(&request).await?;
        Ok(Response::new(FetchCommitsResponse { offsets }))
    }
}
