//! A broker's traffic, counted as it passes, and its partitions and disk, looked at when somebody asks.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Instant;

use anabranch_api::Error;
use anabranch_record::ValidBatch;
use anabranch_server::Running;
use anabranch_server::metrics::{self, Collecting, Collector, Labels, Latency, Scrape};
use parking_lot::Mutex;

use crate::Broker;
use crate::readiness::Readiness;

static APPENDS: Latency = Latency::new();
static SYNCS: Latency = Latency::new();
/// By error code.
static REFUSALS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());
/// By topic. The topic's partitions keep it alive.
static TRAFFIC: Mutex<BTreeMap<String, Weak<Traffic>>> = Mutex::new(BTreeMap::new());

/// What clients have written to one topic and read from it, through this process.
#[derive(Debug, Default)]
pub(crate) struct Traffic {
    records_in: AtomicU64,
    bytes_in: AtomicU64,
    bytes_out: AtomicU64,
    bytes_to_other_racks: AtomicU64,
}

impl Traffic {
    pub(crate) fn of(topic: &str) -> Arc<Self> {
        let mut topics = TRAFFIC.lock();
        if let Some(traffic) = topics.get(topic).and_then(Weak::upgrade) {
            return traffic;
        }
        // Seldom enough that creating many topics stays linear.
        if topics.len().is_power_of_two() {
            topics.retain(|_, traffic| traffic.strong_count() > 0);
        }
        let traffic = Arc::default();
        topics.insert(topic.to_owned(), Arc::downgrade(&traffic));
        traffic
    }

    /// Returns the size of the batches that were taken.
    pub(crate) fn appended<T, E>(&self, batches: &[ValidBatch], results: &[Result<T, E>]) -> u64 {
        let mut records = 0;
        let mut bytes = 0;
        for (batch, _) in batches.iter().zip(results).filter(|(_, result)| result.is_ok()) {
            records += batch.header().last_offset_delta as u64 + 1;
            bytes += batch.bytes().len() as u64;
        }
        self.records_in.fetch_add(records, Relaxed);
        self.bytes_in.fetch_add(bytes, Relaxed);
        bytes
    }

    pub(crate) fn read(&self, bytes: usize, crosses_racks: bool) {
        self.bytes_out.fetch_add(bytes as u64, Relaxed);
        if crosses_racks {
            self.bytes_to_other_racks.fetch_add(bytes as u64, Relaxed);
        }
    }
}

pub(crate) fn append_answered(since: Instant, refusal: Option<&Error>) {
    match refusal {
        None => APPENDS.observe(since.elapsed()),
        Some(error) => *REFUSALS.lock().entry(format!("{:?}", error.code())).or_default() += 1,
    }
}

pub(crate) fn time_sync<T>(sync: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let outcome = sync();
    SYNCS.observe(started.elapsed());
    outcome
}

pub(crate) fn include(broker: &Broker, running: &mut Running) {
    metrics::include_while(Watched { broker: broker.clone(), readiness: Readiness::default() }, running);
}

struct Watched {
    broker: Broker,
    readiness: Readiness,
}

impl Collector for Watched {
    fn collect<'a>(&'a self, scrape: &'a Scrape) -> Collecting<'a> {
        Box::pin(async move {
            survey_traffic(scrape);
            self.survey_partitions(scrape);
            self.survey_bucket(scrape);
            let node = format!("broker-{}", self.broker.id());
            metrics::collect_disk(scrape, &[("node", &node)], self.broker.inner.replicas.store.dir()).await;
        })
    }

    fn not_ready_reason(&self) -> Option<String> {
        if *self.broker.is_cut_off().borrow() {
            let cause = self.broker.inner.replicas.cut_off_cause().unwrap_or("is cut off");
            return Some(format!("broker {} {cause}", self.broker.id()));
        }
        self.readiness.obstacle(self.broker.id(), &self.broker.image())
    }
}

fn survey_traffic(scrape: &Scrape) {
    let records_in = scrape.counter("produced_records", "Records that leaders took");
    let bytes_in = scrape.counter("produced_bytes", "Their size as sent");
    let bytes_out =
        scrape.counter("consumed_bytes", "Bytes read for consumers; a lane's count for its source");
    let crossing =
        scrape.counter("cross_rack_consumed_bytes", "Of those, for consumers that named another rack");
    for (topic, traffic) in TRAFFIC.lock().iter() {
        let Some(traffic) = traffic.upgrade() else { continue };
        records_in.set(&[("topic", topic)], traffic.records_in.load(Relaxed) as f64);
        bytes_in.set(&[("topic", topic)], traffic.bytes_in.load(Relaxed) as f64);
        bytes_out.set(&[("topic", topic)], traffic.bytes_out.load(Relaxed) as f64);
        crossing.set(&[("topic", topic)], traffic.bytes_to_other_racks.load(Relaxed) as f64);
    }
    let refusals = scrape.counter("produce_errors", "Batches that were answered with an error");
    REFUSALS.lock().iter().for_each(|(code, count)| refusals.set(&[("code", code)], *count as f64));
    scrape
        .histogram("produce_seconds", "From a batch's arrival to its acknowledgement")
        .set_latency(&[], &APPENDS);
    scrape.histogram("disk_sync_seconds", "One round of syncing what was written").set_latency(&[], &SYNCS);
}

impl Watched {
    fn survey_bucket(&self, scrape: &Scrape) {
        let image = self.broker.image();
        let Some(bucket) = &image.bucket else { return };
        let problems = self.broker.inner.replicas.remote.problems().len();
        scrape
            .gauge("bucket_problems", "How many of the broker's tasks for the bucket fail")
            .set(&[("broker", &self.broker.id().to_string())], problems as f64);
        // Only the supervisor reports the rest, so that sums count each once.
        if image.supervisor() != Some(self.broker.id()) {
            return;
        }
        let age_ms = bucket.latest.as_ref().map(|latest| (self.broker.now_ms() - latest.taken_ms).max(0));
        let age = scrape.gauge(
            "backup_age_seconds",
            "How much a restore from the bucket would lose; +Inf until it has a restore point",
        );
        age.set(&[], age_ms.map_or(f64::INFINITY, |ms| ms as f64 / 1e3));
        let interval_ms = image.bucket_settings(self.broker.id()).upload_interval_ms;
        scrape
            .gauge("backup_interval_seconds", "remote.upload.interval.ms")
            .set(&[], interval_ms as f64 / 1e3);
        let by_topic = scrape.gauge("topic_remote_bytes", "What a topic's own objects take in the bucket");
        for topic in image.topics.values().filter(|topic| topic.view.is_none()) {
            let bytes: u64 = image.remote_logs_of(topic.id).map(|(_, log)| log.bytes()).sum();
            by_topic.set(&[("topic", &topic.name)], bytes as f64);
        }
    }

    fn survey_partitions(&self, scrape: &Scrape) {
        let id = self.broker.id();
        let image = self.broker.image();
        let replicas = self.broker.inner.replicas.all();
        let mut failed = 0;
        let mut led = 0;
        let mut under_replicated = 0;
        let mut below_minimum = 0;
        let mut sizes = BTreeMap::<&str, u64>::new();
        for replica in &replicas {
            let Some(topic) = image.topics.get(&replica.id.topic) else { continue };
            *sizes.entry(&topic.name).or_default() += replica.log.size_bytes();
            failed += usize::from(replica.log.offline_reason().is_some());
            let (Ok(leading), Ok(state)) = (replica.leading(), topic.partition(replica.id.index)) else {
                continue;
            };
            let lags = |one| !state.in_sync_replicas.contains(one) && !state.adding_replicas.contains(one);
            led += 1;
            under_replicated += usize::from(state.replicas.iter().any(lags));
            below_minimum += usize::from(leading.in_sync < leading.min_in_sync);
        }
        let labels: Labels<'_> = &[("broker", &id)];
        for (name, help, count) in [
            ("replicas", "Replicas on this broker", replicas.len()),
            ("failed_replicas", "Those whose log is damaged or cannot be written", failed),
            ("led_partitions", "Partitions that this broker leads", led),
            ("under_replicated_partitions", "Those with a replica out of sync", under_replicated),
            ("under_min_isr_partitions", "Those below min.insync.replicas", below_minimum),
        ] {
            scrape.gauge(name, help).set(labels, count as f64);
        }
        let by_topic = scrape.gauge("topic_size_bytes", "What a topic's replicas take on this broker");
        sizes
            .iter()
            .for_each(|(topic, bytes)| by_topic.set(&[("broker", &id), ("topic", topic)], *bytes as f64));
    }
}
