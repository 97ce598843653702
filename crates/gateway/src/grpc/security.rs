//! `SecurityService`.

use anabranch_api::internal::UserEdit;
use anabranch_api::internal::alter_request::Request as Alteration;
use anabranch_api::v1::security_service_server::SecurityService;
use anabranch_api::v1::*;
use anabranch_api::{Error, ErrorCode};
use anabranch_cluster::security::{Operation, Resource};
use tonic::{Request, Response, Status};

use super::{Api, split};

type Answer<T> = Result<Response<T>, Status>;

fn edit(name: String, request_id: String, exists: bool) -> UserEdit {
    UserEdit { request_id, name, exists: Some(exists), unset_others: true, ..UserEdit::default() }
}

#[tonic::async_trait]
impl SecurityService for Api {
    async fn describe_caller(
        &self,
        request: Request<DescribeCallerRequest>,
    ) -> Answer<DescribeCallerResponse> {
        Ok(Response::new(self.gateway.describe_caller(&split(request).0)))
    }

    async fn check_rights(&self, request: Request<CheckRightsRequest>) -> Answer<CheckRightsResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(CheckRightsResponse { allowed: self.gateway.check_rights(&caller, &request)? }))
    }

    async fn list_users(&self, request: Request<ListUsersRequest>) -> Answer<ListUsersResponse> {
        Ok(Response::new(ListUsersResponse { users: self.gateway.list_users(&split(request).0)? }))
    }

    async fn create_user(&self, request: Request<CreateUserRequest>) -> Answer<CreateUserResponse> {
        let (caller, CreateUserRequest { name, password, request_id }) = split(request);
        self.gateway.set_password(&caller, edit(name, request_id, false), password).await?;
        Ok(Response::new(CreateUserResponse {}))
    }

    async fn set_password(&self, request: Request<SetPasswordRequest>) -> Answer<SetPasswordResponse> {
        let (caller, SetPasswordRequest { name, password, request_id }) = split(request);
        self.gateway.set_password(&caller, edit(name, request_id, true), password).await?;
        Ok(Response::new(SetPasswordResponse {}))
    }

    async fn delete_user(&self, request: Request<DeleteUserRequest>) -> Answer<DeleteUserResponse> {
        let (caller, DeleteUserRequest { name, request_id }) = split(request);
        self.gateway.alter(&caller, Alteration::EditUser(edit(name, request_id, true))).await?;
        Ok(Response::new(DeleteUserResponse {}))
    }

    async fn list_acls(&self, request: Request<ListAclsRequest>) -> Answer<ListAclsResponse> {
        let (caller, request) = split(request);
        let acls = self.gateway.list_acls(&caller, &request.filter.unwrap_or_default())?;
        Ok(Response::new(ListAclsResponse { acls }))
    }

    async fn create_acls(&self, request: Request<CreateAclsRequest>) -> Answer<CreateAclsResponse> {
        let (caller, request) = split(request);
        self.gateway.create_acls(&caller, request.acls).await?;
        Ok(Response::new(CreateAclsResponse {}))
    }

    async fn delete_acls(&self, request: Request<DeleteAclsRequest>) -> Answer<DeleteAclsResponse> {
        let (caller, request) = split(request);
        let deleted = self.gateway.delete_acls(&caller, &request.filters).await?.concat();
        Ok(Response::new(DeleteAclsResponse { deleted }))
    }

    async fn list_quotas(&self, request: Request<ListQuotasRequest>) -> Answer<ListQuotasResponse> {
        Ok(Response::new(ListQuotasResponse { quotas: self.gateway.list_quotas(&split(request).0)? }))
    }

    async fn alter_quota(&self, request: Request<AlterQuotaRequest>) -> Answer<AlterQuotaResponse> {
        let (caller, request) = split(request);
        self.gateway.alter_quota(&caller, request).await?;
        Ok(Response::new(AlterQuotaResponse {}))
    }

    async fn set_authentication(
        &self,
        request: Request<SetAuthenticationRequest>,
    ) -> Answer<SetAuthenticationResponse> {
        let (caller, request) = split(request);
        if self.gateway.follows_own_flag {
            self.gateway.authorize(&caller, Operation::Alter, Resource::Cluster)?;
            let message = "`anabranch dev` follows its own flag; restart it with or without --auth";
            return Err(Error::new(ErrorCode::ChangeRefused, message).into());
        }
        self.gateway.alter(&caller, Alteration::SetAuthentication(request)).await?;
        Ok(Response::new(SetAuthenticationResponse {}))
    }
}
