//! The tower layer that times gRPC calls.

use std::collections::{BTreeMap, HashSet};
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};
use std::time::Instant;

use parking_lot::Mutex;
use prost::Message;
use prost_types::FileDescriptorSet;
use tonic::Code;
use tower::{Layer, Service};

use super::{Latency, Scrape};

/// By method and status.
static CALLS: Mutex<BTreeMap<(&str, i32), Latency>> = Mutex::new(BTreeMap::new());

/// Any other path is a client's text, and must not become a label.
static METHODS: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let files =
        FileDescriptorSet::decode(anabranch_api::INTERNAL_FILE_DESCRIPTOR_SET).expect("it is ours").file;
    let mut paths =
        HashSet::from(["Check", "Watch"].map(|method| format!("/grpc.health.v1.Health/{method}")));
    for (file, service) in
        files.iter().flat_map(|file| file.service.iter().map(move |service| (file, service)))
    {
        let name = format!("{}.{}", file.package(), service.name());
        paths.extend(service.method.iter().map(|method| format!("/{name}/{}", method.name())));
    }
    paths
});

pub(super) fn collect(scrape: &Scrape) {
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
        let uri = request.uri().clone();
        let started = Instant::now();
        let response = self.0.call(request);
        Box::pin(async move {
            let response = response.await?;
            let status = response.headers().get("grpc-status");
            let code = status.map_or(Code::Ok, |status| Code::from_bytes(status.as_bytes()));
            let method = METHODS.get(uri.path()).map_or("unknown", String::as_str);
            CALLS.lock().entry((method, code.into())).or_default().observe(started.elapsed());
            Ok(response)
        })
    }
}
