//! `MirrorService`.

use anabranch_api::v1::mirror_service_server::MirrorService;
use anabranch_api::v1::*;
use anabranch_cluster::security::Operation;
use tonic::{Request, Response, Status};

use super::{Api, split};

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl MirrorService for Api {
    async fn create_mirror(&self, request: Request<CreateMirrorRequest>) -> Answer<CreateMirrorResponse> {
        let (caller, request) = split(request);
        let mirror = self.gateway.mirrors(&caller, Operation::Alter)?.create(request).await?;
        Ok(Response::new(CreateMirrorResponse { mirror: Some(mirror) }))
    }

    async fn list_mirrors(&self, request: Request<ListMirrorsRequest>) -> Answer<ListMirrorsResponse> {
        let mirrors = self.gateway.mirrors(&split(request).0, Operation::Describe)?.list();
        Ok(Response::new(ListMirrorsResponse { mirrors }))
    }

    async fn describe_mirror(
        &self,
        request: Request<DescribeMirrorRequest>,
    ) -> Answer<DescribeMirrorResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.mirrors(&caller, Operation::Describe)?.describe(&request).await?))
    }

    async fn alter_mirror(&self, request: Request<AlterMirrorRequest>) -> Answer<AlterMirrorResponse> {
        let (caller, request) = split(request);
        let mirror = self.gateway.mirrors(&caller, Operation::Alter)?.alter(request).await?;
        Ok(Response::new(AlterMirrorResponse { mirror: Some(mirror) }))
    }

    async fn pause_mirror(&self, request: Request<PauseMirrorRequest>) -> Answer<PauseMirrorResponse> {
        let (caller, request) = split(request);
        self.gateway.mirrors(&caller, Operation::Alter)?.pause(&request.name).await?;
        Ok(Response::new(PauseMirrorResponse {}))
    }

    async fn resume_mirror(&self, request: Request<ResumeMirrorRequest>) -> Answer<ResumeMirrorResponse> {
        let (caller, request) = split(request);
        self.gateway.mirrors(&caller, Operation::Alter)?.resume(&request.name).await?;
        Ok(Response::new(ResumeMirrorResponse {}))
    }

    async fn promote_mirror(&self, request: Request<PromoteMirrorRequest>) -> Answer<PromoteMirrorResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.mirrors(&caller, Operation::Alter)?.promote(&request).await?))
    }

    async fn return_group(&self, request: Request<ReturnGroupRequest>) -> Answer<ReturnGroupResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.mirrors(&caller, Operation::Alter)?.return_group(&request).await?))
    }

    async fn delete_mirror(&self, request: Request<DeleteMirrorRequest>) -> Answer<DeleteMirrorResponse> {
        let (caller, request) = split(request);
        self.gateway.mirrors(&caller, Operation::Alter)?.delete(request).await?;
        Ok(Response::new(DeleteMirrorResponse {}))
    }
}
