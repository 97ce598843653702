//! A client port that a container publishes under a number which is chosen as the container starts.
//!
//! Kafka's protocol never says what a client dialled, but HTTP does. So `GET /advertise` on the client port makes the
//! request's `Host` the address that clients are told. A test container's readiness check can be that request.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anabranch_gateway::{LoggedIn, MappedAddresses, OtherConnection, OtherProtocol};
use futures_util::future::BoxFuture;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};

/// As the length of a Kafka request, it would be over a gigabyte.
const OPENING: [u8; 4] = *b"GET ";
const MAX_HEAD_BYTES: u64 = 8 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);

/// Says why an address may not be advertised, if it may not.
type Check = dyn Fn(&str) -> Result<(), String> + Send + Sync;

/// What the brokers of one process share of their published ports.
#[derive(Clone)]
pub struct Published {
    addresses: MappedAddresses,
    check: Arc<Check>,
    is_ready: Arc<AtomicBool>,
}

impl fmt::Debug for Published {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Published").field("addresses", &self.addresses).finish_non_exhaustive()
    }
}

impl Published {
    pub fn new(check: impl Fn(&str) -> Result<(), String> + Send + Sync + 'static) -> Self {
        Self { addresses: MappedAddresses::default(), check: Arc::new(check), is_ready: Arc::default() }
    }

    /// Until then, a request is told to come again.
    pub fn set_ready(&self) {
        self.is_ready.store(true, Relaxed);
    }

    pub(crate) fn addresses(&self) -> MappedAddresses {
        self.addresses.clone()
    }

    /// Takes the HTTP requests on the port of the listener that advertises `advertised`, and leaves the rest to `other`.
    pub(crate) fn in_front_of(
        self,
        other: Arc<dyn OtherProtocol>,
        advertised: String,
    ) -> Arc<dyn OtherProtocol> {
        Arc::new(Port { published: self, advertised, other })
    }
}

#[derive(Clone, Debug)]
struct Port {
    published: Published,
    advertised: String,
    other: Arc<dyn OtherProtocol>,
}

impl Port {
    /// The status and the text of the answer to a request's head, from its target on.
    fn answer(&self, head: &str) -> (&'static str, String) {
        if !head.starts_with("/advertise ") {
            return ("404 Not Found", "This is the client port. Its only page is /advertise.".to_owned());
        }
        let mut headers = head.lines().filter_map(|line| line.split_once(':'));
        let host =
            headers.find(|(name, _)| name.eq_ignore_ascii_case("host")).map_or("", |(_, host)| host.trim());
        if let Err(reason) = (self.published.check)(host) {
            return ("400 Bad Request", format!("Cannot advertise {host:?}: {reason}."));
        }
        if !self.published.is_ready.load(Relaxed) {
            return ("503 Service Unavailable", "The cluster is starting.".to_owned());
        }
        self.published.addresses.set(&self.advertised, host);
        ("200 OK", host.to_owned())
    }

    async fn serve_http(&self, mut connection: OtherConnection) -> std::io::Result<()> {
        let (status, text) = self.answer(&read_head(&mut connection.incoming).await?);
        let response = format!(
            "HTTP/1.1 {status}\r\ncontent-type: text/plain\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{text}\n",
            text.len() + 1
        );
        connection.outgoing.write_all(response.as_bytes()).await?;
        connection.outgoing.shutdown().await
    }
}

async fn read_head(incoming: impl AsyncRead + Unpin) -> std::io::Result<String> {
    let mut reader = BufReader::new(incoming.take(MAX_HEAD_BYTES));
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if reader.read_line(&mut head).await? == 0 {
            return Err(std::io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(head)
}

impl OtherProtocol for Port {
    fn serve(&self, connection: OtherConnection) -> BoxFuture<'static, Option<LoggedIn>> {
        if connection.opening != OPENING {
            return self.other.serve(connection);
        }
        let port = self.clone();
        Box::pin(async move {
            let _ = tokio::time::timeout(TIMEOUT, port.serve_http(connection)).await;
            None
        })
    }
}
