//! One connection to one of the source's brokers, with one request at a time.

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;
use std::pin::Pin;
use std::time::Duration;

use anabranch_api::v1::{MirrorLogin, ScramMechanism};
use anabranch_api::{Error, Result};
use anabranch_client::scram::{Exchange, Scram};
use anabranch_cluster::names::MIRROR_CLIENT_ID;
use anabranch_shape::Walk;
use anabranch_transport::tls::{self, Connector};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiVersionsRequest, RequestHeader, SaslAuthenticateRequest, SaslHandshakeRequest,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use super::apis::Api;
use super::{failed, name_of};

/// How long a broker may send nothing while a response is due.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
/// Above Kafka's `socket.request.max.bytes`, so that a batch which is too large fails only its own topic.
const MAX_RESPONSE_BYTES: usize = 128 << 20;
const MAX_RESPONSE_ITEMS: usize = 4_000_000;
/// A larger response is read into memory that the next one uses again.
const SMALL_RESPONSE_BYTES: usize = 64 << 10;
/// How a TLS alert begins.
const TLS_ALERT: [u8; 2] = [0x15, 0x03];

trait Socket: AsyncRead + AsyncWrite + Send {}
impl<T: AsyncRead + AsyncWrite + Send> Socket for T {}

pub(crate) struct Connection {
    socket: Pin<Box<dyn Socket>>,
    /// By API key.
    versions: BTreeMap<i16, RangeInclusive<i16>>,
    correlation_id: i32,
    buffer: BytesMut,
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connection").finish_non_exhaustive()
    }
}

impl Connection {
    pub(super) async fn open(
        address: &str,
        tls: Option<&Connector>,
        login: Option<&MirrorLogin>,
    ) -> Result<Self> {
        let (socket, host) = anabranch_transport::dial(address).await?;
        let socket: Pin<Box<dyn Socket>> = match tls {
            Some(tls) => Box::pin(in_time(tls.secure(socket, host)).await??),
            None => Box::pin(socket),
        };
        let mut connection =
            Self { socket, versions: BTreeMap::new(), correlation_id: 0, buffer: BytesMut::new() };
        let advice = if tls.is_some() { "" } else { "; if it needs TLS, set security.protocol" };
        let served = connection.call_at(0, &ApiVersionsRequest::default()).await;
        let served = served.map_err(|error| failed(format!("{error}{advice}")))?.api_keys;
        connection.versions =
            served.iter().map(|api| (api.api_key, api.min_version..=api.max_version)).collect();
        if let Some(login) = login {
            connection.log_in(login).await?;
        }
        Ok(connection)
    }

    async fn log_in(&mut self, login: &MirrorLogin) -> Result<()> {
        let MirrorLogin { user, password, .. } = login.clone();
        let scram = (login.scram() != ScramMechanism::Unspecified).then(|| Scram {
            mechanism: login.scram(),
            user: user.clone(),
            password: password.clone(),
        });
        let mechanism = scram.as_ref().map_or("PLAIN", Scram::mechanism_name);
        let agreed = self.call(&SaslHandshakeRequest::default().with_mechanism(mechanism.into())).await?;
        if agreed.error_code != 0 {
            let offered: Vec<_> = agreed.mechanisms.iter().map(|name| name.as_str()).collect();
            return Err(failed(match &offered[..] {
                [] => "it takes no SASL on this port; see security.protocol".to_owned(),
                offered => {
                    format!("it offers {}, and not {mechanism}; see sasl.mechanism", offered.join(" and "))
                }
            }));
        }
        match scram {
            Some(scram) => scram.authenticate(self).await,
            None => self.exchange(format!("\0{user}\0{password}")).await.map(drop),
        }
    }

    /// The highest version that both sides know.
    pub(crate) fn version<A: Api>(&self) -> Result<i16> {
        let served = self.versions.get(&A::KEY);
        let shared = served.and_then(|served| A::USED.rev().find(|version| served.contains(version)));
        shared.ok_or_else(|| {
            failed(format!(
                "it lacks version {} of {}; a mirror needs Kafka 2.6 or later",
                A::USED.start(),
                A::NAME
            ))
        })
    }

    pub(crate) async fn call<A: Api>(&mut self, request: &A) -> Result<A::Response> {
        let version = self.version::<A>()?;
        self.call_at(version, request).await
    }

    /// After an error, or if it is cancelled, the connection is of no more use.
    pub(crate) async fn call_at<A: Api>(&mut self, version: i16, request: &A) -> Result<A::Response> {
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let header = RequestHeader::default()
            .with_request_api_key(A::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some(MIRROR_CLIENT_ID.into()));
        let mut frame = vec![0; 4];
        let encoded =
            header.encode(&mut frame, A::header_version(version)).and(request.encode(&mut frame, version));
        encoded.map_err(|error| failed(format!("cannot encode {}: {error:#}", A::NAME)))?;
        let length = frame.len() as u32 - 4;
        frame.as_mut_slice().put_u32(length);
        in_time(self.socket.write_all(&frame)).await?.map_err(broken)?;
        in_time(self.socket.flush()).await?.map_err(broken)?;

        let mut response = self.read_frame().await?;
        if response.get_i32() != self.correlation_id {
            return Err(not_kafka());
        }
        decode::<A>(response, version)
            .map_err(|cause| failed(format!("its answer to {} is malformed: {cause}", A::NAME)))
    }

    async fn read_frame(&mut self) -> Result<Bytes> {
        let size = in_time(self.socket.read_u32()).await?.map_err(broken)?;
        if size.to_be_bytes().starts_with(&TLS_ALERT) {
            return Err(failed("it answered in TLS"));
        }
        let size = size as usize;
        if !(4..=MAX_RESPONSE_BYTES).contains(&size) {
            return Err(not_kafka());
        }
        if size <= SMALL_RESPONSE_BYTES {
            self.buffer = BytesMut::with_capacity(size);
        } else if !self.buffer.try_reclaim(size) {
            self.buffer = BytesMut::with_capacity(size + size / 4);
        }
        while self.buffer.len() < size {
            let missing = size - self.buffer.len();
            let mut room = (&mut self.buffer).limit(missing);
            if in_time(self.socket.read_buf(&mut room)).await?.map_err(broken)? == 0 {
                return Err(broken(io::ErrorKind::UnexpectedEof.into()));
            }
        }
        Ok(self.buffer.split().freeze())
    }
}

impl Exchange for Connection {
    async fn exchange(&mut self, token: String) -> Result<String> {
        let answer = self.call(&SaslAuthenticateRequest::default().with_auth_bytes(token.into())).await?;
        // Its message may quote the user, and so is not passed on.
        match answer.error_code {
            0 => Ok(String::from_utf8_lossy(&answer.auth_bytes).into_owned()),
            code if code == ResponseError::SaslAuthenticationFailed.code() => {
                Err(failed("it refuses the user or the password"))
            }
            code => Err(failed(format!("it refuses the login with {}", name_of(code)))),
        }
    }
}

/// Reads what follows a response's correlation id.
pub(super) fn decode<A: Api>(response: Bytes, version: i16) -> Result<A::Response, String> {
    let is_flexible = A::Response::header_version(version) >= 1;
    let mut header = Walk::new(&response, version, is_flexible);
    header.structure(&[])?;
    let body = response.slice(response.len() - header.rest.len()..);
    let mut walk = Walk::new(&body, version, is_flexible).with_max_items(MAX_RESPONSE_ITEMS);
    walk.structure(A::RESPONSE)?;
    if !walk.rest.is_empty() {
        return Err("bytes follow its last field".to_owned());
    }
    A::Response::decode(&mut walk.with_valid_text(body.clone())?, version)
        .map_err(|error| format!("{error:#}"))
}

async fn in_time<T>(work: impl Future<Output = T>) -> Result<T> {
    timeout(SILENCE_TIMEOUT, work)
        .await
        .map_err(|_| failed(format!("it gave no answer for {SILENCE_TIMEOUT:?}")))
}

fn not_kafka() -> Error {
    failed("it does not speak Kafka's protocol")
}

fn broken(error: io::Error) -> Error {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    failed(match tls::cause_of(&error) {
        Some(cause) => format!("TLS failed: {cause}"),
        None if matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe) => {
            "it hung up".to_owned()
        }
        None => error.to_string(),
    })
}
