//! Makes a channel's connections. The lookup, TCP's handshake and any handshake above it each have their own time limit,
//! where tonic would give all three one.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::Name;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tonic::transport::{Channel, Endpoint};
use tower::ServiceExt;

use crate::keepalive::KeptAlive;
use crate::resolver::resolve;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);

/// A channel that connects on first use. `handshake` is given each new socket and its host, and returns the stream for HTTP/2.
pub fn channel_with<S, F>(
    endpoint: &Endpoint,
    handshake: impl Fn(TcpStream, String) -> F + Clone + Send + 'static,
) -> Channel
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    F: Future<Output = Result<S>> + Send + 'static,
{
    endpoint.connect_with_connector_lazy(tower::service_fn(move |uri: Uri| {
        let handshake = handshake.clone();
        async move {
            let host = host_of(&uri);
            let socket = connect(uri).await?;
            let slow = |_| Error::new(ErrorCode::Unavailable, "its handshake timed out");
            let stream =
                tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake(socket, host)).await.map_err(slow)??;
            Ok::<_, Error>(TokioIo::new(KeptAlive::new(stream)))
        }
    }))
}

/// Looks up the host of a `HOST:PORT` address, after which connecting to it does not wait for a slow resolver.
pub async fn look_up(address: &str) -> Result<()> {
    let endpoint = crate::endpoint(address)?;
    resolve(endpoint.uri().host().unwrap_or_default()).await.map(drop).map_err(|error| unreachable(&error))
}

/// Connects to a `HOST:PORT` address for another protocol than gRPC. Returns the socket and the host.
pub async fn dial(address: &str) -> Result<(TcpStream, String)> {
    let uri = crate::endpoint(address)?.uri().clone();
    let host = host_of(&uri);
    Ok((connect(uri).await?, host))
}

fn host_of(uri: &Uri) -> String {
    uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned()
}

async fn connect(uri: Uri) -> Result<TcpStream> {
    let resolver = tower::service_fn(|name: Name| async move {
        // The connector fills in the port.
        let addresses = resolve(name.as_str()).await?.into_iter();
        Ok::<_, io::Error>(addresses.map(|address| SocketAddr::new(address, 0)))
    });
    let mut connector = HttpConnector::new_with_resolver(resolver);
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    connector.oneshot(uri).await.map(TokioIo::into_inner).map_err(|error| unreachable(&error))
}

pub(crate) fn unreachable(mut error: &dyn std::error::Error) -> Error {
    while let Some(cause) = error.source() {
        error = cause;
    }
    Error::new(ErrorCode::Unavailable, error.to_string())
}
