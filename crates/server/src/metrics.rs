//! The process's metrics, and its services' say in whether it is ready. What is on a hot path is counted in atomics
//! by its owner, and all is gathered only when somebody asks. `docs/operate/monitoring.md` lists every metric.

mod access;
mod grpc;
mod latency;
mod scrape;

use std::path::Path;
use std::sync::{Arc, LazyLock, Weak};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::Semaphore;

pub use self::access::Guard;
pub(crate) use self::access::{is_guarded, may_see_names};
pub(crate) use self::grpc::MetricsLayer;
pub use self::latency::Latency;
pub use self::scrape::{Labels, Scrape, Series};
use crate::Running;

/// Reads and offset fetches of a lane from a place that retention has passed.
pub static LANE_READS_BELOW_START: LazyLock<Counter> = LazyLock::new(Counter::default);

pub type Collecting<'a> = BoxFuture<'a, ()>;

/// A service as `/metrics` and `/readyz` see it.
pub trait Collector: Send + Sync {
    fn collect<'a>(&'a self, scrape: &'a Scrape) -> Collecting<'a>;

    /// Why it is not ready, if it is not.
    fn not_ready_reason(&self) -> Option<String> {
        None
    }

    /// Present while its cluster authenticates.
    fn guard(&self) -> Option<Guard> {
        None
    }
}

static COLLECTORS: Mutex<Vec<Weak<dyn Collector>>> = Mutex::new(Vec::new());

/// Registers a collector, until it is dropped.
pub fn include(collector: &Arc<impl Collector + 'static>) {
    let mut collectors = COLLECTORS.lock();
    collectors.retain(|collector| collector.strong_count() > 0);
    collectors.push(Arc::downgrade(collector) as _);
}

/// Registers a collector, until its service stops.
pub fn include_while(collector: impl Collector + 'static, running: &mut Running) {
    let collector = Arc::new(collector);
    include(&collector);
    running.spawn_until_shutdown(async move {
        let _kept = collector;
        std::future::pending().await
    });
}

pub(crate) fn collectors() -> Vec<Arc<dyn Collector>> {
    COLLECTORS.lock().iter().filter_map(Weak::upgrade).collect()
}

/// Reports on the file system that holds `dir`.
pub async fn collect_disk(scrape: &Scrape, labels: Labels<'_>, dir: &Path) {
    let dir = dir.to_owned();
    let Ok(Ok(disk)) = tokio::task::spawn_blocking(move || rustix::fs::statvfs(dir)).await else { return };
    let bytes = |blocks: u64| blocks as f64 * disk.f_frsize as f64;
    scrape.gauge("disk_size_bytes", "The size of the data's file system").set(labels, bytes(disk.f_blocks));
    scrape.gauge("disk_available_bytes", "What is free of it").set(labels, bytes(disk.f_bavail));
}

/// The metrics, in OpenMetrics' text form. Where the cluster authenticates, only a scraper that `has_right` gets
/// those that name a topic or a group.
pub(crate) async fn render(ready: bool, has_right: bool) -> String {
    // However many scrapes come at once, the services are asked for one at a time.
    static TURN: Semaphore = Semaphore::const_new(1);
    let _turn = TURN.acquire().await;
    let scrape = Scrape::default();
    scrape.gauge("build_info", "Always 1").set(&[("version", &env!("CARGO_PKG_VERSION"))], 1.0);
    scrape.gauge("ready", "1 if /readyz says so").set(&[], f64::from(u8::from(ready)));
    let help = "Reads and offset fetches of a lane from below the log's start, which may have lost records";
    scrape.counter("lane_reads_below_start", help).set(&[], LANE_READS_BELOW_START.get() as f64);
    grpc::collect(&scrape);
    for collector in collectors() {
        collector.collect(&scrape).await;
    }
    let withholds = !has_right && is_guarded();
    if withholds {
        scrape.drop_rows_with(&access::GUARDED_LABELS);
    }
    let help = "1 if this scrape lacks the series that name topics and groups, since it did not log in";
    scrape.gauge("metrics_withheld", help).set(&[], f64::from(u8::from(withholds)));
    scrape.encode()
}
