//! `MirrorService`.

use anabranch_api::v1::mirror_service_server::MirrorService;
use anabranch_api::v1::*;
use anabranch_cluster::security::Operation;
use tonic::{Request, Response, Status};

use super::{Api, split};
use crate::audit::Action;

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl MirrorService for Api {
    async fn create_mirror(&self, request: Request<CreateMirrorRequest>) -> Answer<CreateMirrorResponse> {
        let (caller, request) = split(request);
        let mirrors = self.gateway.mirrors(&caller, Operation::Alter)?;
        let action = Action::on_mirror("CreateMirror", &request.name)
            .with_mirror(request.source.as_ref(), request.settings.as_ref());
        let attempt = self.gateway.attempt(&caller, action);
        let records = attempt.records();
        let mirror = attempt.finish_committed(mirrors.create(request, records).await)?;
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
        let mirrors = self.gateway.mirrors(&caller, Operation::Alter)?;
        let action = Action::on_mirror("AlterMirror", &request.name)
            .with_mirror(request.source.as_ref(), request.settings.as_ref());
        let attempt = self.gateway.attempt(&caller, action);
        let records = attempt.records();
        let mirror = attempt.finish_committed(mirrors.alter(request, records).await)?;
        Ok(Response::new(AlterMirrorResponse { mirror: Some(mirror) }))
    }

    async fn pause_mirror(&self, request: Request<PauseMirrorRequest>) -> Answer<PauseMirrorResponse> {
        let (caller, request) = split(request);
        let mirrors = self.gateway.mirrors(&caller, Operation::Alter)?;
        let action = Action::on_mirror("PauseMirror", &request.name);
        let attempt = self.gateway.attempt(&caller, action);
        let records = attempt.records();
        attempt.finish_committed(mirrors.pause(&request.name, records).await)?;
        Ok(Response::new(PauseMirrorResponse {}))
    }

    async fn resume_mirror(&self, request: Request<ResumeMirrorRequest>) -> Answer<ResumeMirrorResponse> {
        let (caller, request) = split(request);
        let mirrors = self.gateway.mirrors(&caller, Operation::Alter)?;
        let action = Action::on_mirror("ResumeMirror", &request.name);
        let attempt = self.gateway.attempt(&caller, action);
        let records = attempt.records();
        attempt.finish_committed(mirrors.resume(&request.name, records).await)?;
        Ok(Response::new(ResumeMirrorResponse {}))
    }

    async fn promote_mirror(&self, request: Request<PromoteMirrorRequest>) -> Answer<PromoteMirrorResponse> {
        let (caller, request) = split(request);
        let mirrors = self.gateway.mirrors(&caller, Operation::Alter)?;
        let action = Action::on_mirror("PromoteMirror", &request.name)
            .with("topics", &request.topics)
            .with("force", request.force);
        let attempt = self.gateway.attempt(&caller, action);
        let records = attempt.records();
        Ok(Response::new(attempt.finish_committed(mirrors.promote(&request, records).await)?))
    }

    async fn return_group(&self, request: Request<ReturnGroupRequest>) -> Answer<ReturnGroupResponse> {
        let (caller, request) = split(request);
        let mirrors = self.gateway.mirrors(&caller, Operation::Alter)?;
        let action = Action::on_mirror("ReturnGroup", &request.name).with("group", &request.group);
        let attempt = self.gateway.attempt(&caller, action);
        Ok(Response::new(attempt.finish(mirrors.return_group(&request).await)?))
    }

    async fn delete_mirror(&self, request: Request<DeleteMirrorRequest>) -> Answer<DeleteMirrorResponse> {
        let (caller, request) = split(request);
        let mirrors = self.gateway.mirrors(&caller, Operation::Alter)?;
        let action =
            Action::on_mirror("DeleteMirror", &request.name).with("delete-topics", request.delete_topics);
        let attempt = self.gateway.attempt(&caller, action);
        let records = attempt.records();
        attempt.finish_committed(mirrors.delete(request, records).await)?;
        Ok(Response::new(DeleteMirrorResponse {}))
    }
}
