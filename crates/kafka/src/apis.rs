//! The table of the APIs that are served, and reading a request's header against it.

use std::ops::RangeInclusive;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::future::BoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, ApiVersionsResponse};
use kafka_protocol::protocol::{Decodable, Encodable};

use crate::call::Call;
use crate::errors::Fault;
use crate::shape::Shape::{self, Since, Text};
use crate::shape::Walk;
use crate::{
    acls, cluster, configs, features, fetch, groups, log_dirs, offsets, produce, quorum, quotas, replicas,
    sasl, share, topics, transactions, users,
};

/// Decodes a request that passed its check, serves it, and encodes the response's body.
pub(crate) type Handler = for<'a> fn(&'a Call, Request) -> BoxFuture<'a, Result<Bytes, Fault>>;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Serve {
    /// These use the state of their connection.
    Produce,
    Fetch,
    ShareFetch,
    ShareAcknowledge,
    Sasl,
    With(Handler),
}

#[derive(Debug)]
pub(crate) struct Api {
    pub(crate) key: ApiKey,
    pub(crate) name: &'static str,
    pub(crate) versions: RangeInclusive<i16>,
    pub(crate) shape: &'static [Shape],
    pub(crate) serve: Serve,
    #[cfg(test)]
    pub(crate) decode: fn(&mut Bytes, i16) -> Result<(), String>,
}

/// A row of the table: the API's key, its request's type, the versions served, the request's fields, and its
/// handler, an `async fn(&Call, Request) -> Response`.
macro_rules! api {
    ($key:ident, $request:ty, $versions:expr, $shape:expr, $handler:ident) => {
        $crate::apis::api!($key, $request, $versions, $shape, serve: $crate::apis::Serve::With(|call, request| {
            Box::pin(async move {
                let response = $handler(call, request.decode::<$request>()?).await;
                $crate::apis::encode(&response, call.version)
            })
        }))
    };
    ($key:ident, $request:ty, $versions:expr, $shape:expr, serve: $serve:expr) => {
        $crate::apis::Api {
            key: kafka_protocol::messages::ApiKey::$key,
            name: stringify!($key),
            versions: $versions,
            shape: $shape,
            serve: $serve,
            #[cfg(test)]
            decode: |bytes, version| {
                let decoded = <$request as kafka_protocol::protocol::Decodable>::decode(bytes, version);
                decoded.map(drop).map_err(|error| error.to_string())
            },
        }
    };
}
pub(crate) use api;

const APIS: &[Api] =
    &[api!(ApiVersions, ApiVersionsRequest, 0..=4, &[Since(3, &Text), Since(3, &Text)], api_versions)];

pub(crate) fn all() -> impl Iterator<Item = &'static Api> {
    let tables = [
        produce::APIS,
        fetch::APIS,
        offsets::APIS,
        cluster::APIS,
        groups::APIS,
        share::APIS,
        topics::APIS,
        transactions::APIS,
        configs::APIS,
        replicas::APIS,
        log_dirs::APIS,
        quorum::APIS,
        features::APIS,
        sasl::APIS,
        users::APIS,
        acls::APIS,
        quotas::APIS,
    ];
    tables.into_iter().flatten().chain(APIS)
}

impl Api {
    pub(crate) fn is_flexible(&self, version: i16) -> bool {
        self.key.request_header_version(version) >= 2
    }
}

async fn api_versions(call: &Call, _: ApiVersionsRequest) -> ApiVersionsResponse {
    let mut versions: Vec<_> = all().map(advertised).collect();
    versions.sort_by_key(|api| api.api_key);
    features::with_features(&call.image(), ApiVersionsResponse::default().with_api_keys(versions))
}

fn advertised(api: &Api) -> ApiVersion {
    // librdkafka before 2.11 does not compress unless Produce is listed from version 0.
    let min = if api.key == ApiKey::Produce { 0 } else { *api.versions.start() };
    ApiVersion::default()
        .with_api_key(api.key as i16)
        .with_min_version(min)
        .with_max_version(*api.versions.end())
}

/// The answer to an ApiVersions request that is newer than ours. Every client can read version 0.
pub(crate) fn api_versions_too_new() -> Result<Bytes, Fault> {
    let response = ApiVersionsResponse::default().with_error_code(ResponseError::UnsupportedVersion.code());
    encode(&response.with_api_keys(vec![advertised(&APIS[0])]), 0)
}

pub(crate) fn encode(response: &impl Encodable, version: i16) -> Result<Bytes, Fault> {
    let mut body = BytesMut::new();
    response.encode(&mut body, version).map_err(|error| Fault::Internal(format!("{error:#}")))?;
    Ok(body.freeze())
}

/// What a response's header needs from its request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    correlation_id: i32,
    flexible: bool,
}

impl Header {
    /// What goes before a body of this size.
    pub(crate) fn encode(self, body_bytes: usize, out: &mut BytesMut) -> Result<(), Fault> {
        let size = i32::try_from(body_bytes + 4 + usize::from(self.flexible));
        out.put_i32(size.map_err(|_| Fault::Internal("the response is over 2 GiB".to_owned()))?);
        out.put_i32(self.correlation_id);
        out.put_bytes(0, self.flexible.into());
        Ok(())
    }
}

/// A request whose body has passed its check.
#[derive(Debug)]
pub(crate) struct Request {
    pub(crate) api: &'static Api,
    pub(crate) version: i16,
    pub(crate) header: Header,
    pub(crate) client_id: Bytes,
    body: Bytes,
}

#[derive(Debug)]
pub(crate) enum Parsed {
    Request(Request),
    ApiVersionsTooNew(Header),
}

impl Request {
    pub(crate) fn parse(frame: Bytes) -> Result<Parsed, Fault> {
        let bad_header =
            |cause: &str| Fault::Malformed { what: "request header".to_owned(), cause: cause.to_owned() };
        let mut walk = Walk::new(&frame, 0, false);
        let mut fixed = || Ok((walk.i16()?, walk.i16()?, walk.i32()?));
        let (key, version, correlation_id) = fixed().map_err(bad_header)?;
        let api = all().find(|api| api.key as i16 == key);
        let api = api.ok_or_else(|| Fault::UnknownApi { key, name: ApiKey::try_from(key).ok() })?;
        let (min, max) = api.versions.clone().into_inner();
        if api.key == ApiKey::ApiVersions && version > max {
            return Ok(Parsed::ApiVersionsTooNew(Header { correlation_id, flexible: false }));
        }
        if !api.versions.contains(&version) {
            return Err(Fault::UnknownVersion { api: api.key, version, min, max });
        }

        let client_id = walk.i16().and_then(|len| walk.take(len.max(0) as usize)).map_err(bad_header)?;
        let mut walk = Walk::new(walk.rest, version, api.is_flexible(version));
        walk.structure(&[]).map_err(bad_header)?;
        let client_id = frame.slice_ref(client_id);
        let body = frame.slice_ref(walk.rest);
        walk.structure(api.shape).map_err(|cause| malformed(api, version, cause.to_owned()))?;
        let body = walk.with_valid_text(body).map_err(|cause| malformed(api, version, cause.to_owned()))?;
        let header = Header { correlation_id, flexible: api.key.response_header_version(version) >= 1 };
        Ok(Parsed::Request(Self { api, version, header, client_id, body }))
    }

    /// Bytes after the last field are ignored.
    pub(crate) fn decode<T: Decodable>(mut self) -> Result<T, Fault> {
        T::decode(&mut self.body, self.version)
            .map_err(|error| malformed(self.api, self.version, format!("{error:#}")))
    }
}

fn malformed(api: &Api, version: i16, cause: String) -> Fault {
    Fault::Malformed { what: format!("{:?} v{version} request", api.key), cause }
}
