//! A cluster with a bucket in MinIO, against a bare download and against the same cluster without a bucket.

use std::process::Command;
use std::time::{Duration, Instant};

use anabranch_client::{Client, ConfigChange, ConfigScope, NewTopic, OffsetSpec, PartitionScope};
use anabranch_testkit::Minio;
use tokio::runtime::Runtime;

use super::throughput::Case;
use super::{PARTITIONS, check};
use crate::bench::{Bench, clear_the_way};
use crate::report::Measure;
use crate::servers::Shape;
use crate::subject::{Pairing, Subject};
use crate::{Result, usage};

const READ_RECORDS: u64 = 2_000_000;
const HISTORY_RECORDS: u64 = 10_000_000;
const STEADY_RECORDS_PER_SECOND: u64 = 20_000;
/// What each of the long topic's partitions keeps on its replicas, at the least.
const LOCAL_BYTES: u64 = 32 << 20;
const LOOK_INTERVAL: Duration = Duration::from_millis(10);
const TIMEOUT: Duration = Duration::from_secs(600);

const READ: Measure =
    Measure::new("Reading history, MB/s").between("A consumer", "A bare download").at_least(0.7);
const P99: Measure = Measure::new("Produce p99, ms").between("Uploading", "Without a bucket").at_most(1.5);
const JOIN: Measure =
    Measure::new("Until a new replica is in sync, s").between("With a bucket", "Without one").at_most(0.2);
const MEMORY: Measure = Measure::new("The leader's most memory, MB").between("10 GB", "1 GB").at_most(1.2);

/// Our servers, with a client for their settings.
struct Site<'a> {
    bench: &'a mut Bench,
    index: usize,
    client: &'a Client,
    runtime: &'a Runtime,
    minio: &'a Minio,
}

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let runtime = &tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let Some(&index) = bench.those(Pairing::is_ours).first() else { return Ok(()) };
    let minio = &runtime.block_on(Minio::start(&std::path::absolute(&bench.options.dir)?));
    bench.subjects[index].variables = minio.variables();
    let mut on_new_servers = |shape, measure: fn(&mut Site<'_>) -> Result<()>| {
        bench.subjects[index].replace_servers(shape)?;
        let client = &runtime.block_on(Client::connect(&bench.subjects[index].servers()?.bootstrap))?;
        measure(&mut Site { bench, index, client, runtime, minio })
    };
    on_new_servers(Shape::ONE, time_uploads)?;
    on_new_servers(Shape::ONE, time_reads)?;
    on_new_servers(Shape::THREE, time_joins)?;
    bench.subjects[index].variables.clear();
    bench.subjects[index].stop();
    Ok(())
}

impl Site<'_> {
    fn subject(&mut self) -> &mut Subject {
        &mut self.bench.subjects[self.index]
    }

    fn set(&self, name: &str, value: &str) -> Result<()> {
        let change = ConfigChange::new(ConfigScope::Cluster).set(name, value);
        Ok(self.runtime.block_on(self.client.alter_configs(change))?)
    }

    /// Returns its URL.
    fn use_new_prefix(&mut self) -> Result<String> {
        let url = self.minio.url(&self.bench.name("prefix"));
        self.set("remote.storage.url", &url)?;
        self.runtime.block_on(self.client.flush(TIMEOUT))?;
        Ok(url)
    }

    fn until(&self, what: &str, is_done: impl AsyncFn() -> Result<bool>) -> Result<()> {
        let started = Instant::now();
        while !self.runtime.block_on(is_done())? {
            if started.elapsed() > TIMEOUT {
                return Err(format!("waited over {TIMEOUT:?} for {what}").into());
            }
            std::thread::sleep(LOOK_INTERVAL);
        }
        Ok(())
    }

    /// Waits until no partition has more than `bytes` on its leader.
    fn await_offload(&self, topic: &str, bytes: u64) -> Result<()> {
        self.runtime.block_on(self.client.flush(TIMEOUT))?;
        self.until("the records to leave the disk", async || {
            let found = self.client.list_offsets(topic, &[], OffsetSpec::Latest).await?;
            Ok(found.iter().all(|one| one.size_bytes <= Some(bytes as i64)))
        })
    }

    fn fill(&mut self, topic: &str, records: u64) -> Result<()> {
        Case::fastest(true).fill(self.subject(), topic, records, u32::MAX.into()).map(drop)
    }

    /// From the start, in a new group. Returns the records a second.
    fn read(&mut self, topic: &str, records: u64) -> Result<f64> {
        let group = self.bench.name("readers");
        let read = self.subject().order("consume", &format!("{topic} {records} {group}"))?.answer;
        check("the records that were read", read.count, records).map(|()| read.per_second())
    }

    /// Gives every partition these replicas, and returns the seconds until they are in sync.
    fn move_to(&self, topic: &str, replicas: &[i32]) -> Result<f64> {
        let started = Instant::now();
        for partition in 0..PARTITIONS as i32 {
            self.runtime.block_on(self.client.move_replicas(topic, partition, replicas))?;
        }
        self.until("the moves", async || Ok(self.client.list_moves(PartitionScope::All).await?.count == 0))?;
        Ok(started.elapsed().as_secs_f64())
    }
}

/// A restore point every second keeps uploads going throughout.
fn time_uploads(site: &mut Site<'_>) -> Result<()> {
    let (warm_up_ms, time_ms) = site.bench.either((2_000, 10_000), (100, 300));
    let per_second = site.bench.scaled(STEADY_RECORDS_PER_SECOND);
    site.set("remote.upload.interval.ms", "1000")?;
    let p99 = |site: &mut Site<'_>| -> Result<f64> {
        let topic = site.bench.name("timed");
        site.subject().create(&topic, PARTITIONS, true)?;
        clear_the_way(2 * per_second * 1024 * (warm_up_ms + time_ms) / 1000);
        let timed = site
            .subject()
            .order("produce-latency", &format!("{topic} {per_second} 1024 {warm_up_ms} {time_ms}"))?;
        site.subject().order("delete", &topic)?;
        Ok(timed.answer.milliseconds())
    };
    for _ in 0..site.bench.runs() {
        site.set("remote.storage.url", "")?;
        let without = p99(site)?;
        site.use_new_prefix()?;
        let uploading = p99(site)?;
        site.bench.tell(format_args!(
            "p99 is {uploading:.2} ms while uploading, and {without:.2} ms without a bucket"
        ));
        site.bench.section.line(P99, "20,000 records of 1024 B a second, synced").add(uploading, without);
    }
    Ok(())
}

fn time_reads(site: &mut Site<'_>) -> Result<()> {
    let records = site.bench.scaled(READ_RECORDS);
    let url = site.use_new_prefix()?;
    site.subject().order("create", &format!("old {PARTITIONS} remote.storage.enable=true"))?;
    site.fill("old", records)?;
    site.subject().order("configure", "old local.retention.ms=1")?;
    site.await_offload("old", 0)?;
    for _ in 0..site.bench.runs() {
        clear_the_way(0);
        let mut download = Command::new(std::env::current_exe()?);
        download.args(["--download", &url]).envs(site.minio.variables());
        let bare: f64 = site.subject().run_program(&mut download)?.1.trim().parse()?;
        let ours = site.read("old", records)? * 1024.0 / 1e6;
        site.bench.tell(format_args!("history is read at {ours:.0} MB/s, and downloaded at {bare:.0}"));
        site.bench.section.line(READ, "1024 B, 12 partitions").add(ours, bare);
    }
    Ok(())
}

/// The topic is on broker 1, and broker 2 is given a replica of it with no throttle.
fn time_joins(site: &mut Site<'_>) -> Result<()> {
    let records = site.bench.either(HISTORY_RECORDS, 20_000);
    site.set("leader.replication.throttled.rate", &i64::MAX.to_string())?;
    let on_first = |name| (0..PARTITIONS).fold(NewTopic::new(name), |topic, _| topic.partition_on(&[1]));
    let joins = |site: &mut Site<'_>, topic| -> Result<Vec<f64>> {
        let join = |_| {
            clear_the_way(records * 1024);
            let seconds = site.move_to(topic, &[1, 2])?;
            site.move_to(topic, &[1]).map(|_| seconds)
        };
        (0..site.bench.runs()).map(join).collect()
    };
    site.runtime.block_on(site.client.create_topic(on_first("whole")))?;
    site.fill("whole", records)?;
    let without = joins(site, "whole")?;
    site.subject().order("delete", "whole")?;

    site.use_new_prefix()?;
    let tiered = on_first("long").config("remote.storage.enable", "true");
    let tiered = tiered.config("local.retention.bytes", LOCAL_BYTES.to_string());
    site.runtime.block_on(site.client.create_topic(tiered))?;
    let leader = site.subject().servers()?.processes[0].id();
    let mut megabytes = Vec::new();
    // Each figure covers writing up to that length, uploading, and then reading all of it.
    for (more, total) in [(records / 10, records / 10), (records - records / 10, records)] {
        usage::take_peak_megabytes(leader)?;
        site.fill("long", more)?;
        site.await_offload("long", 2 * LOCAL_BYTES)?;
        site.read("long", total)?;
        megabytes.push(usage::take_peak_megabytes(leader)?);
    }
    site.bench.tell(format_args!("the leader's most memory is {megabytes:.0?} MB"));
    site.bench.section.line(MEMORY, "writing, uploading and reading").add(megabytes[1], megabytes[0]);
    for (with, without) in joins(site, "long")?.into_iter().zip(without) {
        site.bench.tell(format_args!(
            "a replica joins in {with:.2} s with a bucket, and in {without:.1} s without"
        ));
        site.bench.section.line(JOIN, "10 GB in 12 partitions").add(with, without);
    }
    Ok(())
}
