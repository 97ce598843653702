//! The real [`Host`], and the calls that brokers make to each other about the bucket.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::bucket_peer_service_client::BucketPeerServiceClient;
use anabranch_api::internal::bucket_peer_service_server::{BucketPeerService, BucketPeerServiceServer};
use anabranch_api::internal::{
    CutRequest, CutResponse, EditBucketRequest, MeasureLogsRequest, MeasureLogsResponse, ProbeBucketRequest,
    ProbeBucketResponse, Role,
};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_bucket::{Bucket, Stores};
use anabranch_cluster::BucketUrl;
use anabranch_server::{Peers, Running};
use anabranch_transport::sized;
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::{Host, Sizes};
use crate::errors::blocking;
use crate::{Broker, Replicas};

const METADATA_TIMEOUT: Duration = Duration::from_secs(5);
const PEER_TIMEOUT: Duration = Duration::from_secs(2);

/// Downloads and all else get a thread each, so that their hashing and ciphers hold up no client. Both sleep until the
/// cluster has a bucket.
pub(crate) fn start(broker: &Broker, running: &mut Running) {
    for (name, downloads) in [("bucket-download", true), ("bucket-upload", false)] {
        let shell = Shell { broker: broker.clone(), stores: Stores::default(), peers: Peers::default() };
        let shutdown = running.shutdown().clone();
        running.spawn_apart(name, async move || {
            let work = async {
                if shell.broker.image_where(|image| image.bucket.is_some()).await.is_err() {
                    return;
                }
                if downloads { super::download(&shell).await } else { super::maintain(&shell).await }
            };
            shutdown.run_until_cancelled(work).await;
            Ok(())
        });
    }
}

struct Shell {
    broker: Broker,
    stores: Stores,
    peers: Peers,
}

impl Host for Shell {
    fn replicas(&self) -> &Arc<Replicas> {
        self.broker.replicas()
    }

    fn sizes(&self) -> Sizes {
        Sizes::default()
    }

    fn open(&self, url: &BucketUrl) -> Result<Bucket> {
        self.stores.open(url)
    }

    fn random(&self) -> u64 {
        RandomState::new().hash_one(anabranch_server::unique_id())
    }

    async fn sleep(&self, ms: u64) {
        tokio::time::sleep(Duration::from_millis(ms)).await;
    }

    async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        blocking(work).await
    }

    async fn edit(&self, request: EditBucketRequest) -> Result<()> {
        self.broker.edit_bucket(request).await.map(drop)
    }

    async fn cut(&self, broker: NodeId, request: CutRequest) -> Result<CutResponse> {
        let image = self.broker.image();
        let node = image
            .live_node(Role::Broker, broker)
            .ok_or_else(|| Error::new(ErrorCode::Unavailable, "it is down"))?;
        let mut stub = sized!(BucketPeerServiceClient::new(self.peers.channel(&node.internal_address)?));
        let silent = |_| Error::new(ErrorCode::TimedOut, format!("no answer within {PEER_TIMEOUT:?}"));
        Ok(timeout(PEER_TIMEOUT, stub.cut(request)).await.map_err(silent)??.into_inner())
    }
}

impl Broker {
    /// Returns the version of the metadata that shows the outcome, once this broker has acted on it.
    pub async fn edit_bucket(&self, request: EditBucketRequest) -> Result<u64> {
        let request = &request;
        let edited = self
            .inner
            .metadata
            .call(METADATA_TIMEOUT, |mut stub| async move { stub.edit_bucket(request.clone()).await });
        let version = edited.await?.version;
        let behind = |_| {
            Error::new(ErrorCode::TimedOut, format!("broker {} is behind the metadata service", self.id()))
        };
        timeout(METADATA_TIMEOUT, self.image_at(version)).await.map_err(behind)?.map(|_| version)
    }

    /// The bucket's service for the internal port.
    pub fn bucket_peer_service(&self) -> BucketPeerServiceServer<Self> {
        sized!(BucketPeerServiceServer::new(self.clone()))
    }
}

#[tonic::async_trait]
impl BucketPeerService for Broker {
    async fn cut(&self, request: Request<CutRequest>) -> Result<Response<CutResponse>, Status> {
        let replicas = self.replicas().clone();
        Ok(Response::new(blocking(move || replicas.cut(request.into_inner())).await??))
    }

    async fn probe_bucket(
        &self,
        request: Request<ProbeBucketRequest>,
    ) -> Result<Response<ProbeBucketResponse>, Status> {
        let ProbeBucketRequest { url, object } = request.into_inner();
        Stores::default().open(&url.parse()?)?.get(&object).await?;
        Ok(Response::new(ProbeBucketResponse {}))
    }

    async fn measure_logs(
        &self,
        _: Request<MeasureLogsRequest>,
    ) -> Result<Response<MeasureLogsResponse>, Status> {
        let bytes = self.replicas().all().iter().map(|partition| partition.log.size_bytes()).sum();
        Ok(Response::new(MeasureLogsResponse { bytes }))
    }
}
