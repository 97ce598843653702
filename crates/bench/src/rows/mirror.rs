//! Copies a topic from Kafka to Anabranch, with a mirror and with MirrorMaker 2.

use std::process::Command;
use std::time::{Duration, Instant};

use anabranch_client::{Client, MirrorSettings, MirrorSource, OffsetSpec};
use anabranch_testkit::Process;
use rustix::process::Signal;
use tokio::runtime::Runtime;

use super::PARTITIONS;
use super::throughput::Case;
use crate::bench::{Bench, clear_the_way};
use crate::report::Measure;
use crate::servers::Shape;
use crate::subject::{Pairing, System};
use crate::{Result, usage};

const MIRROR: &str = "old";
/// Each record's size, and how many there are.
const CASES: [(usize, u64); 2] = [(1024, 1_500_000), (100, 10_000_000)];
const STEADY_RECORDS_PER_SECOND: u64 = 20_000;
const LOOK_INTERVAL: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(120);

/// What `connect-mirror-maker.sh` gives the JVM.
const JVM_FLAGS: &str = "-Xms256M -Xmx2G -server -XX:+UseG1GC -XX:MaxGCPauseMillis=20 \
    -XX:InitiatingHeapOccupancyPercent=35 -XX:+ExplicitGCInvokesConcurrent -XX:MaxInlineLevel=15";
const PROPERTIES: &str = include_str!("../../kafka/mirror-maker.properties");

const RATE: Measure = Measure::new("First copy, MB/s").between("A mirror", "MirrorMaker 2").at_least(3.0);
const CPU: Measure =
    Measure::new("CPU of the copier and its target, s/GB").between("A mirror", "MirrorMaker 2").at_most(0.2);
const LAG: Measure =
    Measure::new("From Kafka's producer to a consumer here, p99 in ms").alone().at_most(1000.0);

/// Kafka, and an empty Anabranch with a client of it. MirrorMaker keeps its progress in the target, so each run has a
/// new one.
struct Sides {
    ours: usize,
    from: String,
    to: String,
    client: Client,
    runtime: Runtime,
}

/// How many records a copy took how long for, and how much processor time.
struct Copied {
    records: u64,
    seconds: f64,
    cpu_seconds: f64,
}

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let [ours, kafka] = bench.serve(Shape::ONE, Pairing::is_native)?[..] else {
        bench.tell("left out, since it needs both systems");
        return Ok(());
    };
    for (record_bytes, records) in CASES {
        compare_first_copies(bench, [ours, kafka], record_bytes, bench.scaled(records))?;
    }
    time_lag(bench, [ours, kafka])
}

fn create_source_topic(bench: &mut Bench, kafka: usize) -> Result<String> {
    let topic = bench.name("copied");
    bench.subjects[kafka].order("create", &format!("{topic} {PARTITIONS} retention.ms=-1"))?;
    Ok(topic)
}

fn compare_first_copies(
    bench: &mut Bench,
    [ours, kafka]: [usize; 2],
    record_bytes: usize,
    records: u64,
) -> Result<()> {
    let case = Case::in_large_batches(record_bytes);
    let name = format!("{record_bytes} B");
    for subject in bench.turns(&[ours, kafka]) {
        let sides = Sides::new(bench, [ours, kafka])?;
        let topic = create_source_topic(bench, kafka)?;
        let fill = |bench: &mut Bench| {
            case.fill(&mut bench.subjects[kafka], &topic, records, u32::MAX.into())?;
            clear_the_way(records * record_bytes as u64);
            Ok(())
        };
        fill(bench)?;
        let (system, copied) = if subject == ours {
            let copied = sides.copy_with_mirror(bench, &topic, records)?;
            case.read(&mut bench.subjects[ours], &topic, records)?;
            (System::Anabranch, copied)
        } else {
            (System::Kafka, sides.copy_with_mirror_maker(bench, &topic, records, fill)?)
        };
        bench.subjects[kafka].order("delete", &topic)?;
        let gigabytes = (copied.records * record_bytes as u64) as f64 / 1e9;
        let rate = 1e3 * gigabytes / copied.seconds;
        let cpu = copied.cpu_seconds / gigabytes;
        bench.tell(format_args!("{name}: {system}'s copier moved {rate:.0} MB/s, for {cpu:.2} s/GB"));
        bench.section.line(RATE, &name).of(system).add(rate);
        bench.section.line(CPU, &name).of(system).add(cpu);
    }
    Ok(())
}

fn time_lag(bench: &mut Bench, [ours, kafka]: [usize; 2]) -> Result<()> {
    let per_second = bench.scaled(STEADY_RECORDS_PER_SECOND);
    let (warm_up_ms, time_ms) = bench.either((3_000, 10_000), (100, 300));
    for _ in 0..bench.runs() {
        let sides = Sides::new(bench, [ours, kafka])?;
        let topic = create_source_topic(bench, kafka)?;
        sides.create_mirror(&topic)?;
        clear_the_way(2 * per_second * 1024 * (warm_up_ms + time_ms) / 1000);
        let arguments = format!("{topic} {per_second} 1024 {warm_up_ms} {time_ms} {}", sides.to);
        let p99 = bench.subjects[kafka].order("latency-of-copy", &arguments)?.answer.milliseconds();
        bench.tell(format_args!("the lag is {p99:.1} ms at p99"));
        bench.section.line(LAG, "20,000 records of 1024 B a second").ours.add(p99);
        bench.subjects[kafka].order("delete", &topic)?;
    }
    Ok(())
}

impl Sides {
    fn new(bench: &mut Bench, [ours, kafka]: [usize; 2]) -> Result<Self> {
        bench.subjects[ours].replace_servers(Shape::ONE)?;
        let from = bench.subjects[kafka].servers()?.bootstrap.clone();
        let to = bench.subjects[ours].servers()?.bootstrap.clone();
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Self { ours, from, client: runtime.block_on(Client::connect(&to))?, to, runtime })
    }

    fn create_mirror(&self, topic: &str) -> Result<()> {
        let settings = MirrorSettings::new().topics(topic);
        self.runtime.block_on(self.client.create_mirror(MIRROR, MirrorSource::new(&self.from), settings))?;
        Ok(())
    }

    /// Returns how many records the copy has, once that is at least `records`.
    fn await_records(&self, topic: &str, records: u64) -> Result<u64> {
        let started = Instant::now();
        while started.elapsed() < TIMEOUT {
            let ends = self.runtime.block_on(self.client.list_offsets(topic, &[], OffsetSpec::Latest))?;
            let copied = ends.iter().filter_map(|end| end.offset).sum::<i64>() as u64;
            if copied >= records {
                return Ok(copied);
            }
            std::thread::sleep(LOOK_INTERVAL);
        }
        Err(format!("the copy of {topic} did not reach {records} records").into())
    }

    /// It counts from before the mirror is created, and the copy is synced.
    fn copy_with_mirror(&self, bench: &mut Bench, topic: &str, records: u64) -> Result<Copied> {
        let target = &mut bench.subjects[self.ours];
        let started = Instant::now();
        let cpu_before = target.total(usage::cpu_seconds)?;
        self.create_mirror(topic)?;
        self.await_records(topic, records)?;
        let seconds = started.elapsed().as_secs_f64();
        Ok(Copied { records, seconds, cpu_seconds: target.total(usage::cpu_seconds)? - cpu_before })
    }

    /// A first pass warms its JVM up, as a long copy would. It is then frozen while `refill` writes as much again, and
    /// counted from the first of those records' arrival. The copy is not synced.
    fn copy_with_mirror_maker(
        &self,
        bench: &mut Bench,
        topic: &str,
        records: u64,
        refill: impl Fn(&mut Bench) -> Result<()>,
    ) -> Result<Copied> {
        let jars = bench.options.mirror_maker_dir.join("*");
        let target = &mut bench.subjects[self.ours];
        target.create(topic, PARTITIONS, false)?;
        let file = target.servers()?.dir().join("mirror-maker.properties");
        let Self { from, to, .. } = self;
        let own =
            format!("from.bootstrap.servers={from}\nto.bootstrap.servers={to}\nfrom->to.topics={topic}\n");
        std::fs::write(&file, format!("{PROPERTIES}{own}"))?;
        let mut command = Command::new("java");
        command.args(JVM_FLAGS.split_whitespace()).arg("-cp").arg(jars);
        command.args([
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "org.apache.kafka.connect.mirror.MirrorMaker",
        ]);
        let mut copier = Process::spawn(command.arg(&file), &file.with_extension("log"));

        self.await_records(topic, records).map_err(|error| format!("{error}\n{}", copier.output()))?;
        copier.signal(Signal::STOP);
        refill(bench)?;
        copier.signal(Signal::CONT);

        let target = &mut bench.subjects[self.ours];
        let mut cpu_seconds =
            || Result::<_>::Ok(usage::cpu_seconds(copier.id())? + target.total(usage::cpu_seconds)?);
        let uncounted = self.await_records(topic, records + 1)?;
        let started = Instant::now();
        let cpu_before = cpu_seconds()?;
        let copied = self.await_records(topic, 2 * records)?;
        let seconds = started.elapsed().as_secs_f64();
        Ok(Copied { records: copied - uncounted, seconds, cpu_seconds: cpu_seconds()? - cpu_before })
    }
}
