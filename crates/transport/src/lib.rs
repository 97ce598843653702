//! How Anabranch's clients and servers reach each other: every HTTP/2 and gRPC setting, TLS, and the framing of the
//! batch streams.
//!
//! **This crate promises nothing.** It is published because Anabranch's SDKs need it, and any release may
//! change any part of it.

pub mod browsers;
pub mod bulk;
mod dial;
mod dns_check;
mod keepalive;
pub mod oidc;
mod resolver;
pub mod tls;
pub mod web;

use std::sync::OnceLock;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
use tonic::transport::{Channel, Endpoint};

pub use crate::dial::{channel_with, dial, look_up};
use crate::dns_check::Rechecked;
pub use crate::keepalive::KeptAlive;
use crate::tls::Connector;

/// The largest gRPC message that either side accepts.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// The request header in which a client labels itself.
pub const CLIENT_ID_HEADER: &str = "anabranch-client-id";
/// The request header that names the cluster for which a call is meant.
pub const CLUSTER_ID_HEADER: &str = "anabranch-cluster-id";
/// The request header that names the broker for which a batch stream is meant.
pub const BROKER_ID_HEADER: &str = "anabranch-broker-id";

/// HTTP/2's flow-control window for one stream.
pub const STREAM_WINDOW_BYTES: u32 = 8 << 20;
/// HTTP/2's flow-control window for one connection. A stalled stream must not use it up.
pub const CONNECTION_WINDOW_BYTES: u32 = 32 << 20;
/// The largest HTTP/2 frame that either side accepts. A batch that fits in one is not copied on arrival.
pub const MAX_FRAME_BYTES: u32 = 2 << 20;
/// The most calls that one connection carries at a time.
pub const MAX_STREAMS_PER_CONNECTION: u32 = 10_000;
/// How long a connection may be silent before it is pinged.
pub const PING_INTERVAL: Duration = Duration::from_secs(5);
/// How long a ping may go unanswered while other bytes arrive. [`KeptAlive`] closes a silent connection far sooner.
pub const PING_TIMEOUT: Duration = Duration::from_secs(600);

/// An endpoint with our settings, for a `HOST:PORT` address.
pub fn endpoint(address: &str) -> Result<Endpoint> {
    let invalid = || {
        Error::new(ErrorCode::InvalidRequest, format!("{address:?} is not an address of the form HOST:PORT"))
    };
    let endpoint = Endpoint::from_shared(format!("http://{address}")).map_err(|_| invalid())?;
    let uri = endpoint.uri();
    let whole = uri.authority().is_some_and(|authority| authority.as_str() == address);
    if !whole || address.contains('@') || uri.port().is_none() || uri.host().is_none_or(str::is_empty) {
        return Err(invalid());
    }
    Ok(endpoint
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(MAX_FRAME_BYTES)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT))
}

/// How this process's services reach others, if by TLS. It is the process's, so that no connection can go without.
pub static SERVICE_TLS: OnceLock<Connector> = OnceLock::new();

/// A connection of its own to another service's internal port. It starts again if the host turns out to have
/// moved.
pub fn channel(address: &str) -> Result<Channel> {
    let endpoint = endpoint(address)?;
    let may_move = dns_check::movable_host(endpoint.uri()).is_some();
    Ok(match SERVICE_TLS.get() {
        Some(tls) => tls.channel(endpoint, may_move),
        None => plaintext(&endpoint, may_move),
    })
}

/// A connection of its own to `address`. It connects on first use, and looks the host up again on each reconnect.
pub fn channel_over(address: &str, tls: Option<&Connector>) -> Result<Channel> {
    let endpoint = endpoint(address)?;
    Ok(match tls {
        Some(tls) => tls.channel(endpoint, false),
        None => plaintext(&endpoint, false),
    })
}

fn plaintext(endpoint: &Endpoint, rechecks: bool) -> Channel {
    channel_with(endpoint, move |socket, host| async move {
        let peer = socket.peer_addr().map_err(|error| dial::unreachable(&error))?;
        Ok(Rechecked::new(socket, rechecks.then_some(&host), peer))
    })
}

/// Raises a generated client's or server's message limit to [`MAX_MESSAGE_BYTES`].
#[macro_export]
macro_rules! sized {
    ($stub:expr) => {
        $stub.max_decoding_message_size($crate::MAX_MESSAGE_BYTES)
    };
}

/// Growing, jittered pauses between retries.
#[derive(Clone, Debug, Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(5);
    const LONGEST: Duration = Duration::from_millis(500);

    /// How long to pause after one more failure.
    pub fn next_pause(&mut self) -> Duration {
        let pause = (Self::FIRST * (1 << self.failures.min(10))).min(Self::LONGEST);
        self.failures = self.failures.saturating_add(1);
        pause.mul_f32(0.75 + fastrand::f32() / 2.0)
    }

    /// Pauses after one more failure.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }

    /// Starts again from the shortest pause.
    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port_and_nothing_else() {
        for good in ["localhost:9092", "127.0.0.1:1", "[::1]:9092"] {
            assert!(endpoint(good).is_ok(), "{good}");
        }
        for bad in ["", "localhost", ":9092", "http://localhost:9092", "a:1/b", "a:99999", "u@a:1", "a b:1"] {
            assert!(endpoint(bad).is_err(), "{bad}");
        }
    }
}
