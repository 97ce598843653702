//! `SchemaService`.

use anabranch_api::v1::schema_service_server::SchemaService;
use anabranch_api::v1::*;
use tonic::{Request, Response, Status};

use super::{Api, split};

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl SchemaService for Api {
    async fn list_subjects(&self, request: Request<ListSubjectsRequest>) -> Answer<ListSubjectsResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.list_subjects(&caller, &request.after).await?))
    }

    async fn describe_subject(
        &self,
        request: Request<DescribeSubjectRequest>,
    ) -> Answer<DescribeSubjectResponse> {
        let (caller, request) = split(request);
        let subject = self.gateway.describe_subject(&caller, &request.name).await?;
        Ok(Response::new(DescribeSubjectResponse { subject: Some(subject) }))
    }

    async fn get_schema(&self, request: Request<GetSchemaRequest>) -> Answer<GetSchemaResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.get_schema(&caller, request.schema).await?))
    }

    async fn read_schema_entries(
        &self,
        request: Request<ReadSchemaEntriesRequest>,
    ) -> Answer<ReadSchemaEntriesResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.read_schema_entries(&caller, request.offset).await?))
    }

    async fn append_schema_entries(
        &self,
        request: Request<AppendSchemaEntriesRequest>,
    ) -> Answer<AppendSchemaEntriesResponse> {
        let (caller, request) = split(request);
        self.gateway.append_schema_entries(&caller, request).await?;
        Ok(Response::new(AppendSchemaEntriesResponse {}))
    }
}
