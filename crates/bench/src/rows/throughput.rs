//! One producer fills a new topic as fast as it can, and one consumer reads it back.

use std::time::Duration;

use super::{PARTITIONS, check, durability};
use crate::bench::{Bench, JVM_WARM_UP_RUNS, clear_the_way};
use crate::report::Measure;
use crate::servers::Shape;
use crate::subject::{Measured, Pairing, Subject, System};
use crate::{Result, bare, payloads, usage};

const LINGER_MS: u32 = 5;
const SMALL_BATCH: usize = 16 << 10;
const LARGE_BATCH: usize = 256 << 10;
/// A producer that has not sent all its records by then sends no more.
const LIMIT_MS: u64 = 5_000;
/// A Kafka follower that asks for a new partition too soon is refused, and waits a second.
pub(super) const PAUSE_FOR_FOLLOWERS: Duration = Duration::from_millis(1_500);

const PRODUCE: Measure = Measure::new("Produce, MB/s").at_least(2.0);
const CONSUME: Measure = Measure::new("Consume, MB/s").at_least(2.0);
const DEFAULTS: Measure = Measure::new("Produce, ours synced and Kafka not, MB/s").at_least(1.0);
const PRODUCE_CPU: Measure = Measure::new("Server CPU to produce, s/GB");
const CONSUME_CPU: Measure = Measure::new("Server CPU to consume, s/GB");
const MEMORY: Measure = Measure::new("Memory under load, MB").at_most(0.25);
const JAVA_PRODUCE: Measure = Measure::new("Java client: produce, MB/s");
const JAVA_CONSUME: Measure = Measure::new("Java client: consume, MB/s");
const JAVA_CPU: Measure = Measure::new("Java client: server CPU, s/GB").at_most(0.5);
const SHARE: Measure = Measure::new("Produce, MB/s").between("Anabranch", "The limit").at_least(0.7);

#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    shape: Shape,
    record_bytes: usize,
    batch_bytes: usize,
    synced: bool,
}

impl Case {
    /// The one in which both systems move the most bytes.
    pub(super) fn fastest(synced: bool) -> Self {
        Self { shape: Shape::ONE, record_bytes: 1024, batch_bytes: LARGE_BATCH, synced }
    }

    pub(super) fn in_large_batches(record_bytes: usize) -> Self {
        Self { record_bytes, ..Self::fastest(false) }
    }

    /// Many small requests, so that a JVM soon compiles the code that handles them.
    pub(super) fn for_warming_up(shape: Shape) -> Self {
        Self { shape, record_bytes: 100, batch_bytes: SMALL_BATCH, synced: false }
    }

    fn is_fastest(self) -> bool {
        (self.record_bytes, self.batch_bytes) == (1024, LARGE_BATCH)
    }

    fn name_with(self, durability: Option<&str>) -> String {
        let sizes = format!("{} B, {} KiB batches", self.record_bytes, self.batch_bytes >> 10);
        let replicas = (self.shape.brokers > 1).then_some("3 replicas");
        let parts = [Some(&*sizes), durability, replicas, self.shape.tls.then_some("TLS")];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    fn name(self) -> String {
        self.name_with(Some(durability(self.synced)))
    }

    pub(super) fn records(self) -> u64 {
        let records = if self.record_bytes == 100 { 5_000_000 } else { 1_000_000 };
        records
            / if self.shape.brokers > 1 {
                3
            } else if self.synced {
                2
            } else {
                1
            }
    }

    /// Writes up to `records` to a new topic.
    pub(super) fn write(
        self,
        subject: &mut Subject,
        topic: &str,
        records: u64,
        limit_ms: u64,
    ) -> Result<Measured> {
        subject.create(topic, PARTITIONS, self.synced)?;
        if self.shape.brokers > 1 {
            std::thread::sleep(PAUSE_FOR_FOLLOWERS);
        }
        self.fill(subject, topic, records, limit_ms)
    }

    /// The same, to a topic that exists.
    pub(super) fn fill(
        self,
        subject: &mut Subject,
        topic: &str,
        records: u64,
        limit_ms: u64,
    ) -> Result<Measured> {
        let Self { record_bytes, batch_bytes, .. } = self;
        clear_the_way(records * (record_bytes * self.shape.brokers) as u64);
        subject.order(
            "produce",
            &format!("{topic} {records} {record_bytes} {batch_bytes} {LINGER_MS} {limit_ms}"),
        )
    }

    /// Reads a topic back, which must give exactly what was written.
    pub(super) fn read(self, subject: &mut Subject, topic: &str, records: u64) -> Result<Measured> {
        rustix::fs::sync();
        let read = subject.order("consume", &format!("{topic} {records} {topic}"))?;
        let found = (read.answer.count, read.answer.detail);
        let what = format_args!("the count and checksum that {} gave back", subject.pairing);
        check(what, found, (records, payloads::checksum(self.record_bytes, records))).map(|()| read)
    }

    fn run(self, subject: &mut Subject, topic: &str, records: u64) -> Result<Run> {
        subject.total(usage::take_peak_megabytes)?;
        let produced = self.write(subject, topic, records, LIMIT_MS)?;
        let consumed = self.read(subject, topic, produced.answer.count)?;
        let gigabytes = (produced.answer.count * self.record_bytes as u64) as f64 / 1e9;
        let megabytes_held = subject.total(usage::take_peak_megabytes)?;
        subject.order("delete", topic).map(|_| Run { gigabytes, produced, consumed, megabytes_held })
    }
}

/// A topic that was written and read back.
#[derive(Clone, Copy, Debug)]
struct Run {
    gigabytes: f64,
    produced: Measured,
    consumed: Measured,
    megabytes_held: f64,
}

impl Run {
    fn rate(self, measured: Measured) -> f64 {
        1e3 * self.gigabytes / measured.answer.elapsed.as_secs_f64()
    }

    fn report(self, bench: &mut Bench, pairing: Pairing, case: Case) {
        let Self { gigabytes, produced, consumed, .. } = self;
        let name = case.name();
        let add_rate = |bench: &mut Bench, measure, name: &str, measured: Measured| {
            let seconds = measured.answer.elapsed.as_secs_f64();
            let figure = bench.record(measure, name, pairing, self.rate(measured));
            figure.note_cores(measured.client_cpu_seconds / seconds, measured.server_cpu_seconds / seconds);
        };
        let [to_produce, to_consume] = [produced, consumed].map(|step| step.server_cpu_seconds / gigabytes);
        // How a record was written makes no difference to reading it, so those lines are given once.
        let reports_reading = !case.synced && case.shape.brokers == 1;
        if pairing.is_native() {
            add_rate(bench, PRODUCE, &name, produced);
            if !case.shape.tls && case.synced == (pairing.server == System::Anabranch) {
                add_rate(bench, DEFAULTS, &case.name_with(None), produced);
            }
            bench.record(PRODUCE_CPU, &name, pairing, to_produce);
            if reports_reading {
                add_rate(bench, CONSUME, &name, consumed);
                bench.record(CONSUME_CPU, &name, pairing, to_consume);
            }
            if case.is_fastest() {
                bench.record(MEMORY, &name, pairing, self.megabytes_held);
            }
        }
        if pairing.has_jvm() && has_java_on_both(case) {
            add_rate(bench, JAVA_PRODUCE, &name, produced);
            bench.record(JAVA_CPU, &name, pairing, to_produce + to_consume);
            if reports_reading {
                add_rate(bench, JAVA_CONSUME, &name, consumed);
            }
        }
    }
}

/// Small synced batches are Kafka's worst case whoever sends them, so they are run only once.
fn has_java_on_both(case: Case) -> bool {
    case.shape.brokers == 1 && !(case.synced && case.batch_bytes == SMALL_BATCH)
}

pub(super) fn one_broker(bench: &mut Bench) -> Result<()> {
    let sizes = [(100, SMALL_BATCH), (100, LARGE_BATCH), (1024, SMALL_BATCH), (1024, LARGE_BATCH)];
    measure_sizes(bench, Shape::ONE, &sizes)
}

/// Only with the batches that suit Kafka better.
pub(super) fn three_brokers(bench: &mut Bench) -> Result<()> {
    measure_sizes(bench, Shape::THREE, &[(100, LARGE_BATCH), (1024, LARGE_BATCH)])
}

pub(super) fn tls(bench: &mut Bench) -> Result<()> {
    measure(bench, &[Case { shape: Shape::TLS, ..Case::fastest(false) }])
}

fn measure_sizes(bench: &mut Bench, shape: Shape, sizes: &[(usize, usize)]) -> Result<()> {
    let cases = [false, true].into_iter().flat_map(|synced| {
        sizes.iter().map(move |&(record_bytes, batch_bytes)| Case {
            shape,
            record_bytes,
            batch_bytes,
            synced,
        })
    });
    let wanted = bench.options.case.clone().unwrap_or_default();
    measure(bench, &cases.filter(|case| case.name().contains(&wanted)).collect::<Vec<_>>())
}

fn measure(bench: &mut Bench, cases: &[Case]) -> Result<()> {
    let &first = cases.first().ok_or("--case matches none of its cases")?;
    let subjects = bench.serve(first.shape, |pairing| pairing.is_native() || first.shape.brokers == 1)?;
    warm_up(bench, &subjects, Case::for_warming_up(first.shape))?;
    cases.iter().try_for_each(|case| measure_case(bench, *case))
}

pub(super) fn warm_up(bench: &mut Bench, subjects: &[usize], case: Case) -> Result<()> {
    let turns = bench.warmed_turns(subjects, JVM_WARM_UP_RUNS);
    for turn in turns.into_iter().filter(|turn| !turn.counts) {
        let topic = bench.name("warm");
        let subject = &mut bench.subjects[turn.subject];
        let run = case.run(subject, &topic, case.records())?;
        let pairing = subject.pairing;
        bench.tell(format_args!("{pairing} wrote {:.0} MB/s{}", run.rate(run.produced), turn.remark()));
    }
    Ok(())
}

fn measure_case(bench: &mut Bench, case: Case) -> Result<()> {
    let subjects = bench.those(|pairing| pairing.is_native() || has_java_on_both(case));
    let records = bench.scaled(case.records());
    let name = case.name();
    // Three JVMs share the cores with their compilers, so they need longer to reach their pace.
    let warm_ups = if case.shape.brokers > 1 && !case.synced { JVM_WARM_UP_RUNS } else { 1 };
    for turn in bench.warmed_turns(&subjects, warm_ups) {
        let topic = bench.name("bench");
        let subject = &mut bench.subjects[turn.subject];
        let run = case.run(subject, &topic, if turn.counts { records } else { records / 2 })?;
        let pairing = subject.pairing;
        let wrote = run.rate(run.produced);
        let read = run.rate(run.consumed);
        bench.tell(format_args!(
            "{name}: {pairing} wrote {wrote:.0} MB/s and read {read:.0} MB/s{}",
            turn.remark()
        ));
        if !turn.counts {
            continue;
        }
        run.report(bench, pairing, case);
        if pairing.is_ours() && case.is_fastest() && case.synced && case.shape == Shape::ONE {
            let bytes = records * case.record_bytes as u64;
            let limit = bare::run(&bench.options.dir, bytes, case.batch_bytes)?;
            bench.tell(format_args!("{name}: the limit is {limit:.0} MB/s"));
            bench.section.line(SHARE, &name).add(wrote, limit);
        }
    }
    Ok(())
}
