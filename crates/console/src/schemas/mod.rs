//! What the pages of schemas share, and how other pages reach schemas.

mod diff;
pub(crate) mod list;
pub(crate) mod subject;

use std::sync::Arc;
use std::time::Duration;

use anabranch_client::Client;
use anabranch_registry::codec::{Decoder, GuardedSource, is_forbidden};
use anabranch_registry::{Source, VersionSpec, VersionSummary};
use anabranch_schema::Format;
use axum::http::StatusCode;

use crate::page::{Failure, Page};
use crate::{Console, format};

/// It leaves a step of a search the time to show its records as they are.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(4);

impl Console {
    /// The schemas that the user of `client` may see.
    pub(crate) fn schemas(&self, client: &Client) -> GuardedSource {
        match &self.registry {
            Some(registry) => GuardedSource::new(registry.clone(), client.clone()),
            None => Source::Cluster(client.clone()).into(),
        }
    }

    /// It serves one request, so no visitor gets what another has read, or keeps a right that was taken away.
    pub(crate) fn decoder(&self, client: &Client) -> Decoder {
        Decoder::new(self.schemas(client), LOOKUP_TIMEOUT)
    }

    /// Runs work on large schemas where it may block, and only for a few requests at once.
    async fn render(self: &Arc<Self>, work: impl FnOnce() -> Page + Send + 'static) -> Result<Page, Failure> {
        let _turn = self.turn_to_read().await?;
        crate::blocking(work).await
    }
}

/// `None` if the subject has no version that is not deleted.
pub(crate) async fn latest(source: &GuardedSource, subject: &str) -> Result<Option<VersionSummary>, Failure> {
    match source.version(subject, VersionSpec::Latest).await {
        Err(failure) if failure.is_not_found() => Ok(None),
        found => Ok(Some(found?)),
    }
}

pub(crate) fn format_name(format: &Format) -> &'static str {
    match format {
        Format::Avro => "Avro",
        Format::Protobuf => "Protobuf",
        Format::Json => "JSON Schema",
    }
}

impl From<anabranch_registry::Failure> for Failure {
    fn from(failure: anabranch_registry::Failure) -> Self {
        // A refused login may be the console's own at an outside registry, which must not end the visitor's.
        let is_login = failure.code.is_some_and(|code| code == 401 || code / 100 == 401);
        let status = match &failure {
            failure if failure.is_not_found() => StatusCode::NOT_FOUND,
            failure if is_forbidden(failure) => StatusCode::FORBIDDEN,
            failure if failure.is_refusal() && !is_login => StatusCode::BAD_REQUEST,
            _ => {
                let message = format::sentence(&format!("the schemas cannot be read: {failure}"));
                return Self::new(StatusCode::SERVICE_UNAVAILABLE, message);
            }
        };
        Self::new(status, format::sentence(&failure.message))
    }
}
