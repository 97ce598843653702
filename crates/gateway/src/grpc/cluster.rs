//! `ClusterService`.

use anabranch_api::internal::ResizeQuorumRequest;
use anabranch_api::internal::operate_request::Operation;
use anabranch_api::v1::cluster_service_server::ClusterService;
use anabranch_api::v1::*;
use futures_util::StreamExt;
use tonic::{Request, Response, Status};

use super::{Api, Responses, split};

type Answer<T> = Result<Response<T>, Status>;

impl Api {
    async fn operate<Req>(
        &self,
        request: Request<Req>,
        operation: fn(Req) -> Operation,
    ) -> Result<Option<PartitionChanges>, Status> {
        let (caller, request) = split(request);
        Ok(Some(self.gateway.operate(&caller, operation(request)).await?))
    }
}

#[tonic::async_trait]
impl ClusterService for Api {
    type BackUpMetadataStream = Responses<BackUpMetadataResponse>;

    async fn describe_status(
        &self,
        request: Request<DescribeStatusRequest>,
    ) -> Answer<DescribeStatusResponse> {
        let (caller, DescribeStatusRequest { skipped_partitions }) = split(request);
        Ok(Response::new(self.gateway.describe_status(&caller, &self.network, skipped_partitions).await?))
    }

    async fn list_moves(&self, request: Request<ListMovesRequest>) -> Answer<ListMovesResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.list_moves(&caller, request).await?))
    }

    async fn move_replicas(&self, request: Request<MoveReplicasRequest>) -> Answer<MoveReplicasResponse> {
        let changes = self.operate(request, Operation::MoveReplicas).await?;
        Ok(Response::new(MoveReplicasResponse { changes }))
    }

    async fn cancel_moves(&self, request: Request<CancelMovesRequest>) -> Answer<CancelMovesResponse> {
        let changes = self.operate(request, Operation::CancelMoves).await?;
        Ok(Response::new(CancelMovesResponse { changes }))
    }

    async fn balance_replicas(
        &self,
        request: Request<BalanceReplicasRequest>,
    ) -> Answer<BalanceReplicasResponse> {
        let changes = self.operate(request, Operation::BalanceReplicas).await?;
        Ok(Response::new(BalanceReplicasResponse { changes }))
    }

    async fn elect_leaders(&self, request: Request<ElectLeadersRequest>) -> Answer<ElectLeadersResponse> {
        let changes = self.operate(request, Operation::ElectLeaders).await?;
        Ok(Response::new(ElectLeadersResponse { changes }))
    }

    async fn drain_broker(&self, request: Request<DrainBrokerRequest>) -> Answer<DrainBrokerResponse> {
        let changes = self.operate(request, Operation::DrainBroker).await?;
        Ok(Response::new(DrainBrokerResponse { changes }))
    }

    async fn undrain_broker(&self, request: Request<UndrainBrokerRequest>) -> Answer<UndrainBrokerResponse> {
        let changes = self.operate(request, Operation::UndrainBroker).await?;
        Ok(Response::new(UndrainBrokerResponse { changes }))
    }

    async fn remove_broker(&self, request: Request<RemoveBrokerRequest>) -> Answer<RemoveBrokerResponse> {
        self.operate(request, Operation::RemoveBroker).await?;
        Ok(Response::new(RemoveBrokerResponse {}))
    }

    async fn accept_disk_loss(
        &self,
        request: Request<AcceptDiskLossRequest>,
    ) -> Answer<AcceptDiskLossResponse> {
        let changes = self.operate(request, Operation::AcceptDiskLoss).await?;
        Ok(Response::new(AcceptDiskLossResponse { changes }))
    }

    async fn flush(&self, request: Request<FlushRequest>) -> Answer<FlushResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.flush(&caller, request).await?))
    }

    async fn finish_restore(&self, request: Request<FinishRestoreRequest>) -> Answer<FinishRestoreResponse> {
        let changes = self.operate(request, Operation::FinishRestore).await?;
        Ok(Response::new(FinishRestoreResponse { changes }))
    }

    async fn replace_metadata_node(
        &self,
        request: Request<ReplaceMetadataNodeRequest>,
    ) -> Answer<ReplaceMetadataNodeResponse> {
        let (caller, request) = split(request);
        self.gateway.replace_metadata_node(&caller, request).await?;
        Ok(Response::new(ReplaceMetadataNodeResponse {}))
    }

    async fn add_metadata_nodes(
        &self,
        request: Request<AddMetadataNodesRequest>,
    ) -> Answer<AddMetadataNodesResponse> {
        let (caller, request) = split(request);
        let resize = ResizeQuorumRequest { node_ids: request.node_ids, removes: false };
        let voter_ids = self.gateway.resize_quorum(&caller, resize).await?;
        Ok(Response::new(AddMetadataNodesResponse { voter_ids }))
    }

    async fn remove_metadata_nodes(
        &self,
        request: Request<RemoveMetadataNodesRequest>,
    ) -> Answer<RemoveMetadataNodesResponse> {
        let (caller, request) = split(request);
        let resize = ResizeQuorumRequest { node_ids: request.node_ids, removes: true };
        let voter_ids = self.gateway.resize_quorum(&caller, resize).await?;
        Ok(Response::new(RemoveMetadataNodesResponse { voter_ids }))
    }

    async fn raise_version(&self, request: Request<RaiseVersionRequest>) -> Answer<RaiseVersionResponse> {
        let (caller, request) = split(request);
        self.gateway.raise_version(&caller, request).await?;
        Ok(Response::new(RaiseVersionResponse {}))
    }

    async fn back_up_metadata(
        &self,
        request: Request<BackUpMetadataRequest>,
    ) -> Answer<Self::BackUpMetadataStream> {
        Ok(Response::new(self.gateway.back_up_metadata(&split(request).0).await?.boxed()))
    }
}
