//! What stands between a broker and its clients, whichever protocol they speak: how many may connect, who they are,
//! and how much memory their requests and responses may take.

mod arrival;
mod framing;
pub(crate) mod grpc;
pub(crate) mod inflow;
mod metrics;
mod pool;
mod token_sessions;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use anabranch_api::Result;
use anabranch_server::audit::AuditTrail;
use anabranch_server::authentication::{Authenticator, Guessing};
use anabranch_server::tls::Tls;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub use self::arrival::Arrival;
pub use self::inflow::Inflow;
pub use self::metrics::AdmissionCollector;
pub use self::pool::{Lease, Pool};
pub(crate) use self::token_sessions::TokenSession;

/// A request this small never waits for memory, so that heartbeats and commits get through a flood of records.
pub const SMALL_BYTES: usize = 16 << 10;
const PROGRESS_BYTES: usize = 64 << 10;
/// A stall is counted in rounds, which come late when the broker is behind, so that its own delays are not a client's.
const STALL_ROUNDS: u32 = 16;
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub connections: usize,
    pub connections_per_address: usize,
    pub request_bytes: usize,
    /// Half is for requests, and half for responses.
    pub in_flight_bytes: usize,
    /// How long a connection may hold memory and make no progress, while others wait for memory.
    pub stall_timeout: Duration,
    /// How long a connection may take over its TLS handshake and authentication.
    pub handshake_timeout: Duration,
    pub unauthenticated_bytes: usize,
}

impl Limits {
    pub const DEFAULT: Self = Self {
        connections: 100_000,
        connections_per_address: 100_000,
        request_bytes: 100 << 20,
        in_flight_bytes: 512 << 20,
        stall_timeout: Duration::from_secs(10),
        handshake_timeout: Duration::from_secs(10),
        unauthenticated_bytes: 64 << 10,
    };
}

/// One for each broker, which its client listeners share.
#[derive(Debug)]
pub struct Admission {
    pub limits: Limits,
    pub(crate) tls: Option<Arc<Tls>>,
    /// Absent if clients need prove nothing.
    pub authenticator: Option<Arc<Authenticator>>,
    pub audit_trail: Arc<AuditTrail>,
    pub requests: Arc<Pool>,
    pub responses: Arc<Pool>,
    connections: Mutex<Connections>,
}

#[derive(Debug, Default)]
struct Connections {
    next_id: u64,
    open: HashMap<u64, Watched>,
    by_address: HashMap<IpAddr, usize>,
    warned_at: Option<Instant>,
    refused: u64,
    evicted: u64,
}

#[derive(Debug)]
struct Watched {
    link: Arc<Link>,
    /// Its count of progress, and in how many rounds since then it has been found stalled.
    seen: (u64, u32),
}

/// A client's connection, as the limits see it.
#[derive(Debug, Default)]
pub struct Link {
    authenticated: AtomicBool,
    reader: AtomicWaker,
    /// The leases that wait for this client to send or to read.
    held: AtomicUsize,
    progress: AtomicU64,
    received: AtomicUsize,
    evicted: CancellationToken,
    pub guessing: Guessing,
}

impl Link {
    pub fn is_authenticated(&self) -> bool {
        self.authenticated.load(Ordering::Acquire)
    }

    /// Lifts the limits on strangers.
    pub fn set_authenticated(&self) {
        if !self.authenticated.swap(true, Ordering::AcqRel) {
            self.reader.wake();
        }
    }

    pub fn note_progress(&self) {
        self.progress.fetch_add(1, Ordering::Relaxed);
    }

    /// Sending counts as progress, unless it is a trickle.
    pub fn note_received(&self, bytes: usize) {
        let before = self.received.fetch_add(bytes, Ordering::Relaxed);
        if before % PROGRESS_BYTES + bytes >= PROGRESS_BYTES {
            self.note_progress();
        }
    }
}

/// A connection's place among those allowed.
#[derive(Debug)]
pub(crate) struct ConnectionSlot {
    admission: Arc<Admission>,
    id: u64,
    address: IpAddr,
    pub(crate) link: Arc<Link>,
}

impl Admission {
    pub fn new(
        limits: Limits,
        tls: Option<Arc<Tls>>,
        authenticator: Option<Arc<Authenticator>>,
        audit_trail: Arc<AuditTrail>,
    ) -> Arc<Self> {
        let [requests, responses] = [(); 2].map(|()| Pool::new(limits.in_flight_bytes / 2));
        Arc::new(Self {
            limits,
            tls,
            authenticator,
            audit_trail,
            requests,
            responses,
            connections: Mutex::default(),
        })
    }

    /// Has all decompression in this process count against the budget for requests, and keep to half of that.
    pub fn limit_decompression(&self) {
        let pool = self.requests.clone();
        anabranch_record::limit_decompression(pool.limit() / 2, move |bytes| Box::new(pool.charge(bytes)));
    }

    /// `None` if the connection is one too many.
    pub(crate) fn acquire_slot(self: &Arc<Self>, peer: SocketAddr) -> Option<ConnectionSlot> {
        let mut connections = self.connections.lock();
        let address = peer.ip();
        let now = Instant::now();
        let from_there = connections.by_address.get(&address).copied().unwrap_or(0);
        let reached = [
            ("--max-connections", connections.open.len(), self.limits.connections),
            ("--max-connections-per-address", from_there, self.limits.connections_per_address),
        ];
        if let Some((flag, _, limit)) = reached.into_iter().find(|(_, count, limit)| count >= limit) {
            if connections.warned_at.is_none_or(|at| now - at >= WARNING_INTERVAL) {
                connections.warned_at = Some(now);
                tracing::warn!(%peer, "refusing connections: there are {limit}, which is {flag}");
            }
            connections.refused += 1;
            return None;
        }
        let id = connections.next_id;
        let link = Arc::<Link>::default();
        connections.next_id += 1;
        connections.open.insert(id, Watched { link: link.clone(), seen: (0, 0) });
        connections.by_address.insert(address, from_there + 1);
        Some(ConnectionSlot { admission: self.clone(), id, address, link })
    }

    /// Runs for good. While memory is short, it closes the connections that hold some and make no progress.
    pub async fn evict_stalled(self: Arc<Self>) -> Result<()> {
        loop {
            tokio::time::sleep(self.limits.stall_timeout / STALL_ROUNDS).await;
            if !self.requests.is_short() && !self.responses.is_short() {
                continue;
            }
            for Watched { link, seen } in self.connections.lock().open.values_mut() {
                let progress = link.progress.load(Ordering::Relaxed);
                if progress != seen.0 || link.held.load(Ordering::Relaxed) == 0 {
                    *seen = (progress, 0);
                } else if seen.1 + 1 < STALL_ROUNDS {
                    seen.1 += 1;
                } else {
                    link.evicted.cancel();
                }
            }
        }
    }
}

impl ConnectionSlot {
    /// Resolves, with the reason, once the connection must be closed.
    pub(crate) async fn until_lost(&self, handshake_deadline: Instant) -> &'static str {
        let late = async {
            tokio::time::sleep_until(handshake_deadline).await;
            if self.admission.authenticator.is_none() || self.link.is_authenticated() {
                std::future::pending::<()>().await;
            }
        };
        match self.link.evicted.run_until_cancelled(late).await {
            Some(()) => "it did not authenticate within --handshake-timeout-ms",
            None => "it stalled for --stall-timeout-ms, holding memory that others wait for",
        }
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        let mut connections = self.admission.connections.lock();
        connections.open.remove(&self.id);
        connections.evicted += u64::from(self.link.evicted.is_cancelled());
        if let Some(count @ 2..) = connections.by_address.remove(&self.address) {
            connections.by_address.insert(self.address, count - 1);
        }
    }
}
