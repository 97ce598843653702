//! The HTTP listener: `/healthz`, `/readyz`, `/metrics`, and any pages that the process adds.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::{StatusCode, header};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use tower::ServiceExt;

use crate::listener::accept;
use crate::metrics;

/// Past this many the oldest is closed, so that a probe always gets in and the logs keep their descriptors.
const MAX_CONNECTIONS: usize = 256;
/// For the head of each request, and so also for a connection that is idle.
const HEAD_PATIENCE: Duration = Duration::from_secs(75);
const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Whether the process has finished starting, and has not begun to stop. Its services have a say too.
#[derive(Clone, Debug, Default)]
pub struct Readiness(Arc<AtomicBool>);

impl Readiness {
    pub fn set(&self, ready: bool) {
        self.0.store(ready, Ordering::Relaxed);
    }

    fn obstacle(&self) -> Option<String> {
        if self.0.load(Ordering::Relaxed) {
            metrics::surveys().iter().find_map(|survey| survey.obstacle())
        } else {
            Some("it has yet to join its cluster, or is stopping".to_owned())
        }
    }

    fn answer(&self) -> (StatusCode, String) {
        match self.obstacle() {
            None => (StatusCode::OK, "ready\n".to_owned()),
            Some(obstacle) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {obstacle}\n")),
        }
    }
}

/// What answers every other path. It is given later, since health is served before the process has started.
#[derive(Clone, Debug, Default)]
pub struct Pages(Arc<OnceLock<Router>>);

impl Pages {
    pub fn set(&self, routes: Router) {
        assert!(self.0.set(routes).is_ok(), "a process has one set of pages");
    }

    async fn answer(self, request: Request) -> Response {
        match self.0.get() {
            Some(routes) => routes.clone().oneshot(request).await.into_response(),
            None => StatusCode::NOT_FOUND.into_response(),
        }
    }
}

async fn scrape(State(readiness): State<Readiness>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, OPENMETRICS)], metrics::render(readiness.obstacle().is_none()).await)
}

/// Serves until it is dropped.
pub async fn serve_http(listener: TcpListener, readiness: Readiness, pages: Pages) {
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async |State(readiness): State<Readiness>| readiness.answer()))
        .route("/metrics", get(scrape))
        .fallback(move |request| pages.answer(request))
        .with_state(readiness);
    let mut connections = VecDeque::<AbortOnDropHandle<_>>::new();
    loop {
        let (socket, _) = accept(&listener).await;
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.pop_front();
        }
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_PATIENCE)
            .serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes.clone()));
        connections.push_back(AbortOnDropHandle::new(tokio::spawn(connection)));
    }
}
