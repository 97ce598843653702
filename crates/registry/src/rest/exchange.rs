//! The parts of a request, and the forms of an answer.

use std::collections::HashMap;
use std::sync::Arc;

use anabranch_catalog::{Code, Refusal, Snapshot, StoredSchema, VersionSpec, subjects};
use anabranch_client::AclOperation;
use anabranch_schema::Format;
use axum::extract::{FromRequestParts, RawPathParams};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Registry;
use super::access::Caller;
use crate::messages::{ErrorMessage, SchemaMessage};

pub(crate) const MEDIA_TYPE: &str = "application/vnd.schemaregistry.v1+json";

pub(super) type Answer = Result<Response, Refused>;

#[derive(Debug)]
pub(super) struct Refused(Refusal);

impl From<Refusal> for Refused {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        let Refusal { code, message } = self.0;
        let status = StatusCode::from_u16(code.http_status()).expect("each code begins with a status");
        if status.is_server_error() {
            tracing::warn!("a request to the registry failed: {message}");
        }
        let mut response = error(status, code as u32, &message);
        if code == Code::Unauthenticated {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"anabranch\""));
        }
        response
    }
}

pub(super) fn reply(body: &impl Serialize) -> Response {
    reply_text(serde_json::to_string(body).expect("every map has text for keys"))
}

pub(super) fn reply_text(body: String) -> Response {
    ([(header::CONTENT_TYPE, MEDIA_TYPE)], body).into_response()
}

pub(super) fn error(status: StatusCode, error_code: u32, message: &str) -> Response {
    (status, reply(&ErrorMessage { error_code, message: message.to_owned() })).into_response()
}

pub(super) fn parse_body<T: DeserializeOwned>(body: &[u8]) -> Result<T, Refusal> {
    // `curl --data @FILE` sends the byte-order mark that an editor saved.
    serde_json::from_slice(body.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(body)).map_err(|error| {
        Code::BadRequest.because(format!("The request is not the JSON that is expected here: {error}."))
    })
}

/// A request that has been admitted, without its body.
pub(super) struct Call {
    pub(super) registry: Arc<Registry>,
    pub(super) caller: Caller,
    path: HashMap<String, String>,
    query: HashMap<String, String>,
}

impl FromRequestParts<Arc<Registry>> for Call {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, registry: &Arc<Registry>) -> Result<Self, Refused> {
        let path = RawPathParams::from_request_parts(parts, registry).await;
        let path = path.map_err(|rejection| Code::BadRequest.because(rejection.body_text()))?;
        Ok(Self {
            registry: registry.clone(),
            caller: parts.extensions.remove().expect("every route that has a call admits its caller"),
            path: path.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
            query: form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
        })
    }
}

impl Call {
    pub(super) fn segment(&self, name: &str) -> Option<&str> {
        self.path.get(name).map(String::as_str)
    }

    pub(super) fn subject(&self) -> Result<&str, Refusal> {
        subjects::parse(self.segment("subject").unwrap_or_default())
    }

    /// Absent on a route for the whole registry.
    pub(super) fn optional_subject(&self) -> Result<Option<&str>, Refusal> {
        self.segment("subject").filter(|name| *name != ":.:").map(subjects::parse).transpose()
    }

    pub(super) fn version(&self) -> Result<VersionSpec, Refusal> {
        self.segment("version").unwrap_or_default().parse()
    }

    /// Python's clients send `True`.
    pub(super) fn flag(&self, name: &str) -> bool {
        self.query.get(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    /// Whether the request is part of an import, which read-only mode does not stop. It needs the right to lift that mode.
    pub(super) async fn is_forced(&self) -> Result<bool, Refusal> {
        if self.flag("force") {
            self.caller.require(AclOperation::AlterConfigs, None).await?;
        }
        Ok(self.flag("force"))
    }

    /// The wildcard and the default context both stand for every subject.
    pub(super) fn subject_prefix(&self) -> &str {
        let prefix = self.query.get("subjectPrefix").map_or("", String::as_str);
        prefix.strip_prefix(":*:").or_else(|| prefix.strip_prefix(":.:")).unwrap_or(prefix)
    }

    /// The items from `offset` on, up to `limit`.
    pub(super) fn page<T>(&self, items: impl IntoIterator<Item = T>) -> Result<Vec<T>, Refusal> {
        let number = |name: &str| {
            let number = self.query.get(name).map(|text| text.parse::<i64>()).transpose();
            let number =
                number.map_err(|_| Code::BadRequest.because(format!("`{name}` must be a whole number.")))?;
            Ok(number.and_then(|number| usize::try_from(number).ok()))
        };
        let limit = number("limit")?.filter(|limit| *limit > 0).unwrap_or(usize::MAX);
        Ok(items.into_iter().skip(number("offset")?.unwrap_or(0)).take(limit).collect())
    }

    /// With every change that was answered before this request came.
    pub(super) async fn snapshot(&self) -> Result<Arc<Snapshot>, Refusal> {
        self.registry.store.refresh().await
    }

    /// A schema in the `format` that was asked for.
    pub(super) async fn present(
        &self,
        snapshot: &Arc<Snapshot>,
        stored: &StoredSchema,
    ) -> Result<SchemaMessage, Refusal> {
        let mut message = SchemaMessage::of(stored);
        match (
            self.query.get("format").map(|format| format.to_lowercase()).as_deref(),
            stored.definition.format,
        ) {
            (Some("serialized"), Format::Protobuf) => {
                let id = stored.id;
                let serialized = self
                    .registry
                    .store
                    .compute(snapshot, move |catalog| Ok(catalog.parse_stored(id)?.serialized()));
                message.schema = serialized.await?;
            }
            (Some(name @ "resolved"), Format::Avro) if !stored.definition.references.is_empty() => {
                return Err(unsupported(name));
            }
            (Some(name @ "ignore_extensions"), Format::Protobuf) => return Err(unsupported(name)),
            // As in Confluent's registry, a format that the schema's type lacks means the usual one.
            _ => {}
        }
        Ok(message)
    }
}

fn unsupported(format: &str) -> Refusal {
    Code::NotPermitted.because(format!("format={format} is not supported."))
}
