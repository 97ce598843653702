//! The HTTP listener: `/healthz`, `/readyz` and `/metrics`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anabranch_api::{Error, ErrorCode, Result};
use axum::Router;
use axum::routing::get;
use http::{StatusCode, header};
use tokio::net::TcpListener;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Whether the process has finished starting, and has not begun to stop.
#[derive(Clone, Debug, Default)]
pub struct Readiness(Arc<AtomicBool>);

impl Readiness {
    pub fn set(&self, ready: bool) {
        self.0.store(ready, Ordering::Relaxed);
    }

    fn answer(&self) -> (StatusCode, &'static str) {
        if self.0.load(Ordering::Relaxed) {
            (StatusCode::OK, "ready\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
        }
    }
}

/// Serves until it is dropped.
pub async fn serve_http(listener: TcpListener, readiness: Readiness) -> Result<()> {
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(move || std::future::ready(readiness.answer())))
        .route(
            "/metrics",
            get(async || ([(header::CONTENT_TYPE, OPENMETRICS)], crate::metrics::render().await)),
        );
    let served = axum::serve(listener, routes).await;
    served.map_err(|error| Error::new(ErrorCode::Internal, format!("the HTTP listener failed: {error}")))
}
