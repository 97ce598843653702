//! The time from when a record was due to be sent until a consumer has it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::throughput::{Case, warm_up};
use super::{PARTITIONS, check, durability};
use crate::bench::{Bench, clear_the_way};
use crate::driver::{Answer, Driver};
use crate::report::{Figure, Measure};
use crate::servers::Shape;
use crate::subject::{Pairing, Subject, System};
use crate::{Result, payloads, usage};

const RECORD_BYTES: u64 = 1024;
const PEAK_LIMIT_MS: u64 = 3_000;
const TAIL_RECORDS_PER_SECOND: u64 = 10_000;
/// Enough to outlast the timing, since evicting gigabytes stalls a virtual machine.
const HISTORY_RECORDS: u64 = 6_000_000;
const PAUSE_AFTER_EVICTING: Duration = Duration::from_secs(15);
const HISTORY: &str = "history";

const PEAK: Measure = Measure::new("Peak rate, records/s").between("Offered to both", "Kafka's peak");
const P99: [Measure; 2] =
    [Measure::new("End-to-end p99, ms").at_most(0.5), Measure::new("Java client: end-to-end p99, ms")];
const MEDIAN: Measure = Measure::new("End-to-end median, ms");
const TAIL_P99: Measure = Measure::new("Tail p99 beside a reader of history, ms").at_most(0.5);
const HISTORY_RATE: Measure = Measure::new("The whole history is read at, MB/s");

/// The words of a `latency` order, for a topic that this creates.
fn prepare(bench: &mut Bench, subject: usize, synced: bool, per_second: u64) -> Result<(String, String)> {
    let topic = bench.name("timed");
    let (warm_up_ms, time_ms) = bench.either((1_000, 3_000), (100, 300));
    bench.subjects[subject].create(&topic, PARTITIONS, synced)?;
    clear_the_way(per_second * RECORD_BYTES * (warm_up_ms + time_ms) / 1000);
    let arguments = format!("{topic} {per_second} {RECORD_BYTES} {warm_up_ms} {time_ms}");
    Ok((topic, arguments))
}

pub(super) fn at_half_peak(bench: &mut Bench) -> Result<()> {
    let subjects = bench.serve(Shape::ONE, |_| true)?;
    // With `--system anabranch`, our own peak has to stand in.
    let pacer = bench.those(|pairing| pairing.server == System::Kafka).pop().unwrap_or(0);
    warm_up(bench, &[pacer], Case::fastest(false))?;
    for synced in [false, true] {
        let case = Case::fastest(synced);
        let name = format!("1024 B, {}", durability(synced));
        let mut peak = Figure::default();
        for _ in 0..bench.runs() {
            let topic = bench.name("peak");
            let records = bench.scaled(case.records());
            peak.add(
                case.write(&mut bench.subjects[pacer], &topic, records, PEAK_LIMIT_MS)?.answer.per_second(),
            );
            bench.subjects[pacer].order("delete", &topic)?;
        }
        let per_second = (peak.median() / 2.0).ceil();
        bench.tell(format_args!("{name}: the peak is {peak} records/s"));
        peak.runs.iter().for_each(|run| bench.section.line(PEAK, &name).add(per_second, *run));
        for turn in bench.warmed_turns(&subjects, if synced { 1 } else { 2 }) {
            let (topic, arguments) = prepare(bench, turn.subject, synced, per_second as u64)?;
            let subject = &mut bench.subjects[turn.subject];
            let timed = subject.order("latency", &arguments)?.answer;
            let pairing = subject.pairing;
            subject.order("delete", &topic)?;
            let p99 = timed.milliseconds();
            let median = timed.detail as f64 / 1e6;
            bench.tell(format_args!(
                "{name}: {pairing} took {median:.1} ms, and {p99:.1} at p99{}",
                turn.remark()
            ));
            if turn.counts {
                bench.record_by_client(P99, &name, pairing, p99);
            }
            if turn.counts && pairing.is_native() {
                bench.record(MEDIAN, &name, pairing, median);
            }
        }
    }
    Ok(())
}

pub(super) fn beside_history(bench: &mut Bench) -> Result<()> {
    let subjects = bench.serve(Shape::ONE, Pairing::is_native)?;
    let records = bench.scaled(HISTORY_RECORDS);
    let mut readers = std::collections::BTreeMap::new();
    for &index in &subjects {
        Case::fastest(false).write(&mut bench.subjects[index], HISTORY, records, u32::MAX.into())?;
        readers.insert(index, bench.subjects[index].second_driver()?);
    }
    for synced in [false, true] {
        let name = format!("1024 B, {}", durability(synced));
        for turn in bench.warmed_turns(&subjects, if synced { 1 } else { 2 }) {
            // A quick run's few syncs must keep up on any disk.
            let per_second = bench.scaled(TAIL_RECORDS_PER_SECOND);
            let (group, arguments) = prepare(bench, turn.subject, synced, per_second)?;
            usage::evict(bench.subjects[turn.subject].servers()?.dir(), HISTORY)?;
            bench.pause(if turn.counts { PAUSE_AFTER_EVICTING } else { Duration::ZERO });
            let subject = &mut bench.subjects[turn.subject];
            let reader = readers.get_mut(&turn.subject).ok_or("the subject has no reader")?;
            let (timed, rate) = tail(subject, reader, &arguments, &group, records)?;
            let pairing = subject.pairing;
            let p99 = timed.milliseconds();
            bench.tell(format_args!(
                "{name}: {pairing} took {p99:.1} ms at p99, beside {rate:.0} MB/s{}",
                turn.remark()
            ));
            if turn.counts {
                bench.record(TAIL_P99, &name, pairing, p99);
                bench.record(HISTORY_RATE, &name, pairing, rate);
            }
        }
    }
    Ok(())
}

/// Times the tail while a new group reads all the history. If that ends too soon, it is evicted for another. Also gives
/// the MB/s of that.
fn tail(
    subject: &mut Subject,
    reader: &mut Driver,
    arguments: &str,
    stem: &str,
    records: u64,
) -> Result<(Answer, f64)> {
    let bootstrap = subject.servers()?.bootstrap.clone();
    let dir = subject.servers()?.dir().to_owned();
    let is_over = AtomicBool::new(false);
    let written = (records, payloads::checksum(RECORD_BYTES as usize, records));
    let read = || -> Result<f64> {
        let start = Instant::now();
        let mut passes = 0;
        loop {
            reader.send("consume", &bootstrap, &format!("{HISTORY} {records} {stem}-{passes}"))?;
            let Answer { count, detail, .. } = reader.answer()?;
            check("the count and checksum of the history", (count, detail), written)?;
            passes += 1;
            if is_over.load(Relaxed) {
                return Ok((passes * records * RECORD_BYTES) as f64 / 1e6 / start.elapsed().as_secs_f64());
            }
            usage::evict(&dir, HISTORY)?;
        }
    };
    std::thread::scope(|scope| {
        let reading = scope.spawn(read);
        let timed = subject.order("latency", arguments);
        is_over.store(true, Relaxed);
        Ok((timed?.answer, reading.join().map_err(|_| "the reader of history failed")??))
    })
}
