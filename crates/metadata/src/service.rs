//! The gRPC service that brokers and coordinators call.

use std::sync::Arc;

use anabranch_api::internal::metadata_service_server::MetadataService;
use anabranch_api::internal::{
    AllocateProducerIdsRequest, AllocateProducerIdsResponse, AlterRequest, AlterResponse, HeartbeatRequest,
    HeartbeatResponse, ProposeRequest, ProposeResponse, RegisterRequest, RegisterResponse, WatchRequest,
    WatchResponse,
};
use anabranch_api::{Error, Result};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use crate::controller::Altered;
use crate::leader::Leadership;
use crate::raft::Node;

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

#[tonic::async_trait]
impl MetadataService for Service {
    type WatchStream = BoxStream<'static, Result<WatchResponse, Status>>;

    async fn register(&self, request: Request<RegisterRequest>) -> Reply<RegisterResponse> {
        let request = request.into_inner();
        let granted =
            self.leadership()?.submit(|controller, draft| controller.register(draft, request)).await?;
        Ok(Response::new(granted))
    }

    async fn heartbeat(&self, request: Request<HeartbeatRequest>) -> Reply<HeartbeatResponse> {
        let (request, leadership) = (request.into_inner(), self.leadership()?);
        if request.stopping {
            leadership.submit(move |controller, draft| controller.end_session(draft, &request)).await?;
        } else {
            leadership.heartbeat(&request)?;
        }
        Ok(Response::new(HeartbeatResponse {}))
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

    async fn alter(&self, request: Request<AlterRequest>) -> Reply<AlterResponse> {
        let (request, leadership) = (request.into_inner(), self.leadership()?);
        let version = match leadership.submit(|controller, draft| controller.alter(draft, request)).await? {
            Altered::Valid { version } => version,
            Altered::Done { version } => leadership.applied_everywhere(version).await.map(|()| version)?,
        };
        Ok(Response::new(AlterResponse { version }))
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
