//! The gRPC service that brokers and coordinators call.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use anabranch_api::internal::metadata_service_server::MetadataService;
use anabranch_api::internal::{
    AllocateProducerIdsRequest, AllocateProducerIdsResponse, AlterRequest, AlterResponse, BackUpRequest,
    BackUpResponse, Backup, DescribeNodeRequest, DescribeNodeResponse, EditBucketRequest, EditBucketResponse,
    HeartbeatRequest, HeartbeatResponse, ImagePosition, LatestVersionRequest, LatestVersionResponse,
    OperateRequest, OperateResponse, ProposeRequest, ProposeResponse, RegisterRequest, RegisterResponse,
    RemoveAuditRecordsRequest, RemoveAuditRecordsResponse, ReplaceNodeRequest, ReplaceNodeResponse,
    ResizeQuorumRequest, ResizeQuorumResponse, SetVersionRequest, SetVersionResponse, ShowLanesRequest,
    ShowLanesResponse, WatchRequest, WatchResponse,
};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use crate::controller::{Altered, Member};
use crate::leader::Leadership;
use crate::raft::{Node, Resize};

const BACKUP_CHUNK_BYTES: usize = 256 << 10;

type Reply<T> = Result<Response<T>, Status>;

pub(crate) struct Service {
    pub(crate) node: Node,
    pub(crate) current: watch::Receiver<Option<Arc<Leadership>>>,
    /// From `--peers`.
    pub(crate) addresses: BTreeMap<NodeId, String>,
}

impl Service {
    /// Where the nodes of the quorum are, once the cluster's version lets that change.
    fn quorum_addresses(&self) -> Vec<String> {
        let nodes = self.node.expected_nodes().filter(|_| self.node.can_resize());
        nodes.filter_map(|id| self.addresses.get(&id).cloned()).collect()
    }

    fn leadership(&self) -> Result<Arc<Leadership>> {
        let current = self.current.borrow().clone();
        current.filter(|_| self.node.vetting.forgotten().is_none()).ok_or_else(|| self.node.not_leader())
    }

    /// As [`leadership`](Self::leadership), for a node that says what it has seen. If the committed log lacks that,
    /// this node serves nobody any more.
    async fn leadership_for(
        &self,
        node: Option<Member>,
        seen: Option<&ImagePosition>,
    ) -> Result<Arc<Leadership>> {
        let Some(seen) = seen else { return self.leadership() };
        let node: &(dyn Display + Sync) = match &node {
            Some(node) => node,
            None => &"a broker or coordinator",
        };
        self.node.vetting.note_seen(node, seen);
        let leadership = self.leadership()?;
        let has_forgotten = || self.node.applied().image().has_forgotten(seen);
        if has_forgotten() {
            // A leader that has been replaced is merely behind.
            leadership.confirm().await?;
            if has_forgotten() {
                self.node.vetting.note_forgotten(node, seen);
                return Err(self.node.not_leader());
            }
        }
        Ok(leadership)
    }
}

/// Has a restore go by a broker's copy of the metadata.
async fn adopt_copy(leadership: &Arc<Leadership>, broker: NodeId, copy: Backup) -> Result<()> {
    let load = move || crate::backup::load_copy(&copy, broker);
    let image = tokio::task::spawn_blocking(load).await.map_err(crate::storage_failed)??;
    tracing::info!("broker {broker} has given its copy of the metadata, at version {}", image.version);
    let adopt = leadership.submit(move |controller, draft| {
        controller.adopt_copy(draft, broker, &image, anabranch_server::now_ms());
        Ok(())
    });
    adopt.await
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
        let mut request = request.into_inner();
        let node = request.id.map(|id| Member { role: request.role(), id: NodeId(id) });
        let leadership = self.leadership_for(node, request.seen.as_ref()).await?;
        let image = self.node.applied().image();
        if let Some(broker) =
            node.filter(|_| image.is_restoring_older_than(&request.cluster_id, request.copy_version))
        {
            let Some(copy) = request.copy.take() else {
                return Ok(Response::new(RegisterResponse {
                    wants_copy: true,
                    ..RegisterResponse::default()
                }));
            };
            adopt_copy(&leadership, broker.id, copy).await?;
        }
        let granted = leadership.submit(|controller, draft| controller.register(draft, request)).await?;
        Ok(Response::new(granted))
    }

    async fn heartbeat(&self, request: Request<HeartbeatRequest>) -> Reply<HeartbeatResponse> {
        let request = request.into_inner();
        let leadership =
            self.leadership_for(request.node.as_ref().map(Member::from), request.seen.as_ref()).await?;
        // A leader that has been replaced would take a later session for one that has ended. The node would then drop its
        // roles, and get them back in the same leader epochs without what it had proposed.
        if request.epoch > self.node.applied().image().version {
            leadership.confirm().await?;
        }
        if !request.stopping {
            let response = leadership.heartbeat(request)?;
            return Ok(Response::new(HeartbeatResponse {
                metadata_addresses: self.quorum_addresses(),
                ..response
            }));
        }
        leadership.submit(move |controller, draft| controller.end_session(draft, &request)).await?;
        Ok(Response::new(HeartbeatResponse::default()))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Reply<Self::WatchStream> {
        let request = request.into_inner();
        let leadership =
            self.leadership_for(request.node.as_ref().map(Member::from), request.seen.as_ref()).await?;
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
                Ok(()) => crate::departure::check(leadership, &node.applied().image(), request).await,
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
        let request = request.into_inner();
        let leadership = self.leadership()?;
        let (altered, created_topic) =
            leadership.submit(|controller, draft| controller.alter(draft, request)).await?;
        Ok(Response::new(AlterResponse { version: shown(&leadership, altered).await?, created_topic }))
    }

    async fn show_lanes(&self, request: Request<ShowLanesRequest>) -> Reply<ShowLanesResponse> {
        let request = request.into_inner();
        let leadership = self.leadership()?;
        let altered = leadership.submit(|controller, draft| controller.show_lanes(draft, request)).await?;
        shown(&leadership, altered).await?;
        Ok(Response::new(ShowLanesResponse {}))
    }

    async fn edit_bucket(&self, request: Request<EditBucketRequest>) -> Reply<EditBucketResponse> {
        let request = request.into_inner();
        let leadership = self.leadership()?;
        Ok(Response::new(
            leadership.submit(|controller, draft| controller.edit_bucket(draft, request)).await?,
        ))
    }

    async fn remove_audit_records(
        &self,
        request: Request<RemoveAuditRecordsRequest>,
    ) -> Reply<RemoveAuditRecordsResponse> {
        let id = request.into_inner().through_id;
        let leadership = self.leadership()?;
        Ok(Response::new(
            leadership.submit(|controller, draft| Ok(controller.remove_audit_records(draft, id))).await?,
        ))
    }

    async fn operate(&self, request: Request<OperateRequest>) -> Reply<OperateResponse> {
        let request = request.into_inner();
        let leadership = self.leadership()?;
        let (altered, changes) =
            leadership.submit(|controller, draft| controller.operate(draft, request)).await?;
        Ok(Response::new(OperateResponse {
            version: shown(&leadership, altered).await?,
            changes: Some(changes),
        }))
    }

    async fn set_version(&self, request: Request<SetVersionRequest>) -> Reply<SetVersionResponse> {
        let SetVersionRequest { cluster_version: wanted, audit_records } = request.into_inner();
        let leadership = self.leadership()?;
        let ranges = self.node.version_ranges().await?;
        let version = leadership
            .submit(move |controller, draft| controller.raise_version(draft, wanted, &ranges, audit_records))
            .await?;
        leadership.applied_everywhere(version).await?;
        Ok(Response::new(SetVersionResponse { version }))
    }

    async fn replace_node(&self, request: Request<ReplaceNodeRequest>) -> Reply<ReplaceNodeResponse> {
        self.leadership()?.confirm().await?;
        self.node.replace(NodeId(request.into_inner().id)).await?;
        Ok(Response::new(ReplaceNodeResponse {}))
    }

    async fn resize_quorum(&self, request: Request<ResizeQuorumRequest>) -> Reply<ResizeQuorumResponse> {
        let ResizeQuorumRequest { node_ids, removes } = request.into_inner();
        let ids = node_ids.into_iter().map(u64::try_from).collect::<Result<_, _>>();
        let ids =
            ids.map_err(|_| Error::new(ErrorCode::InvalidRequest, "a node's id may not be negative"))?;
        let leadership = self.leadership()?;
        leadership.confirm().await?;
        let voters = self.node.resize(&if removes { Resize::Remove(ids) } else { Resize::Add(ids) }).await?;
        let version = leadership.submit(|controller, draft| Ok(controller.mark_new_quorum(draft))).await?;
        leadership.applied_everywhere(version).await?;
        Ok(Response::new(ResizeQuorumResponse {
            voter_ids: voters.into_iter().map(|id| id as i32).collect(),
        }))
    }

    async fn back_up(&self, _: Request<BackUpRequest>) -> Reply<Self::BackUpStream> {
        self.leadership()?.confirm().await?;
        let image = self.node.applied().image();
        let encode = move || Bytes::from(crate::backup::encode(&image, anabranch_server::now_ms()));
        let content = tokio::task::spawn_blocking(encode).await.map_err(crate::storage_failed)?;
        let chunks = (0..content.len()).step_by(BACKUP_CHUNK_BYTES).map(move |start| {
            Ok(BackUpResponse { chunk: content.slice(start..content.len().min(start + BACKUP_CHUNK_BYTES)) })
        });
        Ok(Response::new(tokio_stream::iter(chunks).boxed()))
    }

    async fn describe_node(&self, _: Request<DescribeNodeRequest>) -> Reply<DescribeNodeResponse> {
        let leadership = self.leadership().ok();
        let mut description = self.node.describe(leadership.is_some()).await?;
        if let Some(leadership) = leadership {
            description.node_problems = leadership.node_problems();
            description.automatic_moves = leadership.automatic_moves();
        }
        Ok(Response::new(description))
    }

    async fn propose(&self, request: Request<ProposeRequest>) -> Reply<ProposeResponse> {
        let request = request.into_inner();
        self.leadership()?.submit(|controller, draft| controller.propose(draft, request)).await?;
        Ok(Response::new(ProposeResponse {}))
    }

    async fn allocate_producer_ids(
        &self,
        request: Request<AllocateProducerIdsRequest>,
    ) -> Reply<AllocateProducerIdsResponse> {
        let leadership = self.leadership_for(None, request.get_ref().seen.as_ref()).await?;
        let block = leadership.submit(|controller, draft| controller.allocate_producer_ids(draft)).await?;
        Ok(Response::new(block))
    }
}
