//! The gRPC service that brokers and coordinators call.

use std::sync::Arc;

use anabranch_api::internal::metadata_service_server::MetadataService;
use anabranch_api::internal::{
    AllocateProducerIdsRequest, AllocateProducerIdsResponse, AlterRequest, AlterResponse, BackUpRequest,
    BackUpResponse, DescribeNodeRequest, DescribeNodeResponse, HeartbeatRequest, HeartbeatResponse,
    LatestVersionRequest, LatestVersionResponse, OperateRequest, OperateResponse, ProposeRequest,
    ProposeResponse, RegisterRequest, RegisterResponse, ReplaceNodeRequest, ReplaceNodeResponse,
    SetVersionRequest, SetVersionResponse, WatchRequest, WatchResponse,
};
use anabranch_api::{Error, NodeId, Result};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use crate::controller::Altered;
use crate::leader::Leadership;
use crate::raft::Node;

const BACKUP_CHUNK_BYTES: usize = 256 << 10;

type Reply<T> = Result<Response<T>, Status>;

pub(crate) struct Service {
    pub(crate) node: Node,
    pub(crate) current: watch::Receiver<Option<Arc<Leadership>>>,
}

impl Service {
    fn leadership(&self) -> Result<Arc<Leadership>> {
        let current = self.current.borrow().clone();
        current.ok_or_else(|| self.node.not_leader())
    }
}

/// Waits until every live node has applied a change that was made, and returns the version that shows it.
async fn shown(leadership: &Leadership, altered: Altered) -> Result<u64> {
    match altered {
        Altered::Valid { version } => Ok(version),
        Altered::Done { version } => leadership.applied_everywhere(version).await.map(|()| version),
    }
}

#[tonic::async_trait]
impl MetadataService for Service {
    type WatchStream = BoxStream<'static, Result<WatchResponse, Status>>;
    type BackUpStream = BoxStream<'static, Result<BackUpResponse, Status>>;

    async fn register(&self, request: Request<RegisterRequest>) -> Reply<RegisterResponse> {
        let request = request.into_inner();
        let granted =
            self.leadership()?.submit(|controller, draft| controller.register(draft, request)).await?;
        Ok(Response::new(granted))
    }

    async fn heartbeat(&self, request: Request<HeartbeatRequest>) -> Reply<HeartbeatResponse> {
        let (request, leadership) = (request.into_inner(), self.leadership()?);
        if !request.stopping {
            return Ok(Response::new(leadership.heartbeat(request)?));
        }
        leadership.submit(move |controller, draft| controller.end_session(draft, &request)).await?;
        Ok(Response::new(HeartbeatResponse::default()))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Reply<Self::WatchStream> {
        let leadership = self.leadership()?;
        leadership.confirm().await?;
        let (image, deltas) = self.node.applied().subscribe();
        let (watcher, updates) = mpsc::channel(1);
        let node = self.node.clone();
        tokio::spawn(async move {
            let outcome = tokio::select! {
                outcome = crate::watch::feed(image, deltas, &watcher) => outcome,
                error = leadership.ended() => Err(error),
            };
            match outcome {
                Ok(()) => {
                    crate::departure::check(leadership, &node.applied().image(), request.into_inner()).await
                }
                Err(error) => {
                    drop(leadership);
                    let _ = watcher.send(Err(error)).await;
                }
            }
        });
        let respond = |update: Result<_, Error>| Ok(WatchResponse { update: Some(update?) });
        Ok(Response::new(ReceiverStream::new(updates).map(respond).boxed()))
    }

    async fn latest_version(&self, _: Request<LatestVersionRequest>) -> Reply<LatestVersionResponse> {
        self.leadership()?.confirm().await?;
        Ok(Response::new(LatestVersionResponse { image_version: self.node.applied().image().version }))
    }

    async fn alter(&self, request: Request<AlterRequest>) -> Reply<AlterResponse> {
        let (request, leadership) = (request.into_inner(), self.leadership()?);
        let altered = leadership.submit(|controller, draft| controller.alter(draft, request)).await?;
        Ok(Response::new(AlterResponse { version: shown(&leadership, altered).await? }))
    }

    async fn operate(&self, request: Request<OperateRequest>) -> Reply<OperateResponse> {
        let (request, leadership) = (request.into_inner(), self.leadership()?);
        let (altered, changes) =
            leadership.submit(|controller, draft| controller.operate(draft, request)).await?;
        Ok(Response::new(OperateResponse {
            version: shown(&leadership, altered).await?,
            changes: Some(changes),
        }))
    }

    async fn set_version(&self, request: Request<SetVersionRequest>) -> Reply<SetVersionResponse> {
        let (wanted, leadership) = (request.into_inner().cluster_version, self.leadership()?);
        let ranges = self.node.version_ranges().await?;
        let version = leadership
            .submit(move |controller, draft| controller.raise_version(draft, wanted, &ranges))
            .await?;
        leadership.applied_everywhere(version).await?;
        Ok(Response::new(SetVersionResponse { version }))
    }

    async fn replace_node(&self, request: Request<ReplaceNodeRequest>) -> Reply<ReplaceNodeResponse> {
        self.leadership()?.confirm().await?;
        self.node.replace(NodeId(request.into_inner().id)).await?;
        Ok(Response::new(ReplaceNodeResponse {}))
    }

    async fn back_up(&self, _: Request<BackUpRequest>) -> Reply<Self::BackUpStream> {
        self.leadership()?.confirm().await?;
        let image = self.node.applied().image();
        let encode = move || Bytes::from(crate::backup::encode(&image, anabranch_service::now_ms()));
        let content = tokio::task::spawn_blocking(encode).await.map_err(crate::storage_failed)?;
        let chunks = (0..content.len()).step_by(BACKUP_CHUNK_BYTES).map(move |start| {
            Ok(BackUpResponse { chunk: content.slice(start..content.len().min(start + BACKUP_CHUNK_BYTES)) })
        });
        Ok(Response::new(tokio_stream::iter(chunks).boxed()))
    }

    async fn describe_node(&self, _: Request<DescribeNodeRequest>) -> Reply<DescribeNodeResponse> {
        let leadership = self.leadership().ok();
        let mut description = self.node.describe(leadership.is_some()).await?;
        description.node_problems = leadership.map_or_else(Vec::new, |leadership| leadership.node_problems());
        Ok(Response::new(description))
    }

    async fn propose(&self, request: Request<ProposeRequest>) -> Reply<ProposeResponse> {
        let request = request.into_inner();
        self.leadership()?.submit(|controller, draft| controller.propose(draft, request)).await?;
        Ok(Response::new(ProposeResponse {}))
    }

    async fn allocate_producer_ids(
        &self,
        _: Request<AllocateProducerIdsRequest>,
    ) -> Reply<AllocateProducerIdsResponse> {
        let block =
            self.leadership()?.submit(|controller, draft| controller.allocate_producer_ids(draft)).await?;
        Ok(Response::new(block))
    }
}
