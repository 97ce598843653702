//! The HTTP listener: `/healthz`, `/readyz`, `/metrics`, and any pages that the process adds.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anabranch_api::ErrorCode;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use http::{HeaderMap, StatusCode, header};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::SetOnce;
use tokio_util::task::AbortOnDropHandle;
use tower::ServiceExt;

use crate::authentication::Guessing;
use crate::listener::accept;
use crate::metrics;
use crate::tls::{self, Opened, Tls};

/// Past this many the oldest is closed, so that a probe always gets in and the logs keep their descriptors.
const MAX_CONNECTIONS: usize = 256;
/// For the head of each request, and so also for a connection that is idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Whether the process has finished starting, and has not begun to stop. Its services have a say too.
#[derive(Clone, Debug, Default)]
pub struct Readiness(Arc<AtomicBool>);

impl Readiness {
    pub fn set(&self, ready: bool) {
        self.0.store(ready, Ordering::Relaxed);
    }

    fn not_ready_reason(&self) -> Option<String> {
        if self.0.load(Ordering::Relaxed) {
            metrics::collectors().iter().find_map(|collector| collector.not_ready_reason())
        } else {
            Some("it has yet to join its cluster, or is stopping".to_owned())
        }
    }
}

/// What answers every other path. It is given later, since health is served before the process has started.
#[derive(Clone, Debug, Default)]
pub struct Pages(Arc<PagesInner>);

#[derive(Debug, Default)]
struct PagesInner {
    routes: SetOnce<Router>,
    max_connections: OnceLock<usize>,
}

impl Pages {
    pub fn set(&self, routes: Router) {
        assert!(self.0.routes.set(routes).is_ok(), "a process has one set of pages");
    }

    /// For a process whose pages are its whole job.
    pub fn allow_connections(&self, count: usize) {
        self.0.max_connections.get_or_init(|| count);
    }

    /// Routes whose requests wait until these pages are set.
    pub fn once_set(&self) -> Router {
        let pages = self.clone();
        Router::new().fallback(async move |request: Request| {
            pages.0.routes.wait().await.clone().oneshot(request).await
        })
    }

    async fn answer(self, request: Request) -> Response {
        match self.0.routes.get() {
            Some(routes) => routes.clone().oneshot(request).await.into_response(),
            None => StatusCode::NOT_FOUND.into_response(),
        }
    }
}

/// Says whether a `Host` header is one that this server goes by. Another site can point a name of its own at this
/// machine (DNS rebinding), and a browser would then let that site read the topics' and groups' names here.
pub type HostCheck = Arc<dyn Fn(&str) -> bool + Send + Sync>;

#[derive(Clone)]
struct Probes {
    readiness: Readiness,
    is_expected_host: HostCheck,
}

impl Probes {
    /// A request with no `Host` is not a browser's.
    fn trusts(&self, headers: &HeaderMap) -> bool {
        headers
            .get(header::HOST)
            .is_none_or(|host| host.to_str().is_ok_and(|host| (self.is_expected_host)(host)))
    }
}

/// One connection.
#[derive(Clone)]
struct Peer {
    address: SocketAddr,
    guessing: Arc<Guessing>,
}

/// A probe may use any name, and needs no login. So the reason names no topic.
async fn ready(State(probes): State<Probes>, headers: HeaderMap) -> (StatusCode, String) {
    match probes.readiness.not_ready_reason() {
        None => (StatusCode::OK, "ready\n".to_owned()),
        Some(reason) if probes.trusts(&headers) => {
            (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {reason}\n"))
        }
        Some(_) => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n".to_owned()),
    }
}

async fn scrape(
    State(probes): State<Probes>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
) -> Response {
    if !probes.trusts(&headers) {
        let why = "The metrics are not served under this host name. Use localhost or an IP address, or start the \
                   server with --allowed-host NAME.\n";
        return (StatusCode::MISDIRECTED_REQUEST, why).into_response();
    }
    match metrics::may_see_names(peer.address.ip(), &peer.guessing, &headers).await {
        Ok(has_right) => {
            let is_ready = probes.readiness.not_ready_reason().is_none();
            ([(header::CONTENT_TYPE, OPENMETRICS)], metrics::render(is_ready, has_right).await)
                .into_response()
        }
        Err(error) => {
            let status = match error.code() {
                ErrorCode::ClusterNotAuthorized => StatusCode::FORBIDDEN,
                ErrorCode::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
                _ => StatusCode::UNAUTHORIZED,
            };
            (status, format!("{error}\n")).into_response()
        }
    }
}

/// Serves until it is dropped. With `tls`, only the two probes are still answered in plain HTTP.
pub async fn serve_http(
    listener: TcpListener,
    tls: Option<Arc<Tls>>,
    readiness: Readiness,
    pages: Pages,
    is_expected_host: HostCheck,
) {
    let state = Probes { readiness, is_expected_host };
    let probes = Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready));
    let needs_tls = async || (StatusCode::BAD_REQUEST, "This port needs TLS. Use https://.\n");
    let without_tls = probes.clone().fallback(needs_tls).with_state(state.clone());
    let limits = pages.clone();
    let all = probes.route("/metrics", get(scrape)).fallback(move |request| pages.answer(request));
    let port = Arc::new(Port { tls, all: all.with_state(state), without_tls });
    let mut connections = VecDeque::<AbortOnDropHandle<_>>::new();
    loop {
        let (socket, address) = accept(&listener).await;
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= *limits.0.max_connections.get().unwrap_or(&MAX_CONNECTIONS) {
            connections.pop_front();
        }
        connections.push_back(AbortOnDropHandle::new(tokio::spawn(port.clone().serve(socket, address))));
    }
}

struct Port {
    tls: Option<Arc<Tls>>,
    all: Router,
    without_tls: Router,
}

impl Port {
    async fn serve(self: Arc<Self>, socket: TcpStream, address: SocketAddr) {
        let opened = tokio::time::timeout(HEAD_TIMEOUT, tls::open(socket, self.tls.as_deref())).await;
        let Ok(Ok(Opened { incoming, outgoing, lacks_tls, .. })) = opened else { return };
        let routes = if lacks_tls { &self.without_tls } else { &self.all };
        let peer = Peer { address, guessing: Arc::default() };
        let service = routes.clone().map_request(move |mut request: http::Request<hyper::body::Incoming>| {
            request.extensions_mut().insert(peer.clone());
            request
        });
        let _ = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .serve_connection(
                TokioIo::new(tokio::io::join(incoming, outgoing)),
                TowerToHyperService::new(service),
            )
            .await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn only_an_expected_host_gets_the_metrics_and_any_may_probe() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let is_ours: HostCheck = Arc::new(|host| host == "ours");
        tokio::spawn(serve_http(listener, None, Readiness::default(), Pages::default(), is_ours));
        let get = async |path: &str, host: &str| {
            let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
            socket
                .write_all(format!("GET {path} HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes())
                .await
                .unwrap();
            let mut response = String::new();
            socket.read_to_string(&mut response).await.unwrap();
            response
        };
        assert!(get("/metrics", "ours").await.starts_with("HTTP/1.0 200"));
        assert!(get("/metrics", "theirs").await.starts_with("HTTP/1.0 421"));
        assert!(get("/healthz", "theirs").await.starts_with("HTTP/1.0 200"));
        assert!(get("/readyz", "ours").await.contains("not ready: it has yet to join"));
        assert!(get("/readyz", "theirs").await.ends_with("not ready\n"));
    }
}
