//! The calls that read the schema registry's state. Schemas are registered through its REST API.

use std::time::Duration;

use anabranch_api::v1::get_schema_request::Schema;
use anabranch_api::v1::schema_service_client::SchemaServiceClient;
use anabranch_api::{Error, ErrorCode, Result, message, v1};
use anabranch_transport::sized;

use crate::{Client, SchemaDescription, Subject};

const APPEND_TIMEOUT: Duration = Duration::from_secs(12);

/// Makes one call on any broker, with retries.
macro_rules! schemas {
    ($client:expr, $method:ident, $request:ident { $($fields:tt)* }) => {{
        let request = &message!(v1::$request { $($fields)* });
        let call = |channel| async move {
            sized!(SchemaServiceClient::new(channel)).$method($client.request(Clone::clone(request))).await
        };
        $client.call(call).await.map_err(explain)
    }};
}

fn explain(error: Error) -> Error {
    match error.code() {
        ErrorCode::Unsupported => error.context("the broker runs a release that has no schema registry"),
        _ => error,
    }
}

impl Client {
    /// The subjects that the caller may see, in order of name. Each has only its latest version.
    pub async fn list_subjects(&self) -> Result<Vec<Subject>> {
        let mut subjects = Vec::<Subject>::new();
        loop {
            let after = subjects.last().map(|last| last.name.clone()).unwrap_or_default();
            let page = schemas!(self, list_subjects, ListSubjectsRequest { after })?;
            subjects.extend(page.subjects);
            if !page.has_more {
                return Ok(subjects);
            }
        }
    }

    /// A subject with all its versions. The error is `UnknownSchema` if it has none.
    pub async fn describe_subject(&self, name: &str) -> Result<Subject> {
        let response = schemas!(self, describe_subject, DescribeSubjectRequest { name: name.to_owned() })?;
        Ok(response.subject.unwrap_or_default())
    }

    /// A schema with all that it refers to. The error is `UnknownSchema` if there is none with this id.
    pub async fn schema_by_id(&self, id: i32) -> Result<SchemaDescription> {
        schemas!(self, get_schema, GetSchemaRequest { schema: Some(Schema::Id(id)) })
    }

    /// As [`schema_by_id`](Self::schema_by_id).
    pub async fn schema_by_guid(&self, guid: [u8; 16]) -> Result<SchemaDescription> {
        schemas!(self, get_schema, GetSchemaRequest { schema: Some(Schema::Guid(guid.to_vec().into())) })
    }

    #[doc(hidden)]
    pub async fn read_schema_entries(&self, offset: i64) -> Result<v1::ReadSchemaEntriesResponse> {
        schemas!(self, read_schema_entries, ReadSchemaEntriesRequest { offset })
    }

    /// One try, since only the entries tell whether one that failed was appended.
    #[doc(hidden)]
    pub async fn append_schema_entries(&self, request: v1::AppendSchemaEntriesRequest) -> Result<()> {
        let request = self.request(request);
        let call =
            async |channel| sized!(SchemaServiceClient::new(channel)).append_schema_entries(request).await;
        self.call_once(APPEND_TIMEOUT, call).await.map(drop)
    }
}
