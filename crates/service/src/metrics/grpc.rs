//! The tower layer that times gRPC calls.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use parking_lot::Mutex;
use tonic::Code;
use tower::{Layer, Service};

use super::{Latency, Scrape};

/// By method and status.
static CALLS: Mutex<BTreeMap<(String, i32), Latency>> = Mutex::new(BTreeMap::new());

pub(super) fn survey(scrape: &Scrape) {
    let calls = scrape.histogram("grpc_call_seconds", "Time until a call's answer, or its stream, begins");
    for ((method, code), latency) in CALLS.lock().iter() {
        calls.set_latency(&[("method", method), ("status", &format!("{:?}", Code::from(*code)))], latency);
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct MetricsLayer;

impl<S> Layer<S> for MetricsLayer {
    type Service = Timed<S>;

    fn layer(&self, inner: S) -> Timed<S> {
        Timed(inner)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Timed<S>(S);

impl<S, Req, Res> Service<http::Request<Req>> for Timed<S>
where
    S: Service<http::Request<Req>, Response = http::Response<Res>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<S::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: http::Request<Req>) -> Self::Future {
        let (uri, started) = (request.uri().clone(), Instant::now());
        let response = self.0.call(request);
        Box::pin(async move {
            let response = response.await?;
            let status = response.headers().get("grpc-status");
            let code = status.map_or(Code::Ok, |status| Code::from_bytes(status.as_bytes()));
            // A path that we do not serve is the client's text, and must not become a label.
            let method = if code == Code::Unimplemented { "unknown" } else { uri.path() };
            CALLS.lock().entry((method.to_owned(), code.into())).or_default().observe(started.elapsed());
            Ok(response)
        })
    }
}
