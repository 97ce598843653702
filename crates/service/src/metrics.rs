//! The process's metrics, and the tower layer that times gRPC calls.

use std::pin::Pin;
use std::sync::{Arc, LazyLock, Weak};
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;
use tonic::Code;
use tower::{Layer, Service};

type Calls = Family<[(&'static str, String); 2], Histogram, fn() -> Histogram>;

static CALLS: LazyLock<Calls> =
    LazyLock::new(|| Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.000_25, 4.0, 9))));

/// Reads and offset fetches of a lane from a place that retention has passed.
pub static LANE_READS_BELOW_START: LazyLock<Counter> = LazyLock::new(Counter::default);

/// Metrics that take calls to work out, and so are worked out only when somebody asks.
pub trait Survey: Send + Sync {
    fn register<'a>(&'a self, registry: &'a mut Registry) -> BoxFuture<'a, ()>;
}

static SURVEYS: Mutex<Vec<Weak<dyn Survey>>> = Mutex::new(Vec::new());

/// Has `/metrics` include a survey, until that is dropped.
pub fn include(survey: &Arc<impl Survey + 'static>) {
    let mut surveys = SURVEYS.lock();
    surveys.retain(|survey| survey.strong_count() > 0);
    surveys.push(Arc::downgrade(survey) as _);
}

/// Every metric, in OpenMetrics' text form.
pub(crate) async fn render() -> String {
    // However many scrapes come at once, the services have one survey to answer.
    static TURN: Semaphore = Semaphore::const_new(1);
    let _turn = TURN.acquire().await;
    let mut registry = Registry::with_prefix("anabranch");
    registry.register(
        "grpc_call_seconds",
        "Time until a call's answer, or its stream, begins",
        CALLS.clone(),
    );
    registry.register(
        "lane_reads_below_start",
        "Reads and offset fetches of a lane from below the log's start, which may have lost records",
        LANE_READS_BELOW_START.clone(),
    );
    let surveys: Vec<_> = SURVEYS.lock().iter().filter_map(Weak::upgrade).collect();
    for survey in surveys {
        survey.register(&mut registry).await;
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).expect("writing to a String cannot fail");
    text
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
            let labels = [("method", method.to_owned()), ("status", format!("{code:?}"))];
            CALLS.get_or_create(&labels).observe(started.elapsed().as_secs_f64());
            Ok(response)
        })
    }
}
