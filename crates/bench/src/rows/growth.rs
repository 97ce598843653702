//! Anabranch against itself at a tenth of the size. Neither time nor memory is to grow faster than the work.

use std::time::{Duration, Instant};

use anabranch_record::crc32c;

use super::partitions::{Cycle, crash, cycle};
use super::throughput::Case;
use super::{PARTITIONS, check};
use crate::bench::{Bench, clear_the_way};
use crate::payloads::TOUCH;
use crate::report::Measure;
use crate::servers::Shape;
use crate::subject::Pairing;
use crate::{Result, payloads, usage};

const GROWTH: u64 = 10;
const WRITE: &str = "Write, s";
const WRITE_GROWTH: f64 = 10.5;
/// By then a checkpoint has followed the last writes.
const PAUSE_BEFORE_IDLE_CPU: Duration = Duration::from_secs(35);
/// After a start the scrub reads 64 small logs a second, and then rests for a day.
const PAUSE_FOR_SCRUB: Duration = Duration::from_secs(100);
const GROUP_PARTITIONS: u64 = 2_000;
/// A join is so brief that a run takes the mean of several.
const JOINS: u32 = 5;

const SCRUB_CPU: Measure = Measure::new("Idle CPU during the daily scrub, % of a core").alone();
const IDLE_CPU: Measure = Measure::new("Idle CPU, % of a core").alone().at_most(1.0);
const SYNCED: Measure =
    Measure::new("Produce, MB/s").between("1,000 partitions", "12 partitions").at_least(0.8);

/// Records what `run` gives at ten times `size` against what it gives at `size`.
fn compare<const N: usize>(
    bench: &mut Bench,
    size: u64,
    [large, small]: [&'static str; 2],
    measures: [&'static str; N],
    mut run: impl FnMut(&mut Bench, usize, u64) -> Result<[f64; N]>,
) -> Result<()> {
    for index in bench.turns(&bench.those(Pairing::is_ours)) {
        let before = run(bench, index, size)?;
        let after = run(bench, index, GROWTH * size)?;
        for (name, (after, before)) in measures.into_iter().zip(after.into_iter().zip(before)) {
            let bound = if name == WRITE { WRITE_GROWTH } else { GROWTH as f64 };
            bench
                .section
                .line(Measure::new(name).between(large, small).at_most(bound), "")
                .add(after, before);
        }
        bench.subjects[index].stop();
    }
    Ok(())
}

/// All its runs are on one server, so that they share the pauses.
fn idle(bench: &mut Bench, index: usize) -> Result<()> {
    for (pause, measure, window_ms) in
        [(PAUSE_BEFORE_IDLE_CPU, SCRUB_CPU, 10_000), (PAUSE_FOR_SCRUB, IDLE_CPU, 20_000)]
    {
        bench.pause(pause);
        for _ in 0..bench.runs() {
            let before = bench.subjects[index].total(usage::cpu_seconds)?;
            let started = Instant::now();
            std::thread::sleep(Duration::from_millis(bench.scaled(window_ms)));
            let used = bench.subjects[index].total(usage::cpu_seconds)? - before;
            let share = 100.0 * used / started.elapsed().as_secs_f64();
            bench.tell(format_args!("{}: {share:.2}", measure.name));
            bench.section.line(measure, "10,000 partitions").ours.add(share);
        }
    }
    Ok(())
}

pub(super) fn partitions(bench: &mut Bench) -> Result<()> {
    let mut is_first = true;
    let size = bench.scaled(1_000);
    let measures = ["Create, s", "Restart after kill -9, s", "Memory, MB"];
    compare(bench, size, ["10,000 partitions", "1,000 partitions"], measures, |bench, index, partitions| {
        let Cycle { create_seconds, restart_seconds, megabytes } = cycle(bench, index, partitions)?;
        if partitions > size && std::mem::take(&mut is_first) {
            idle(bench, index)?;
        }
        Ok([create_seconds, restart_seconds, megabytes])
    })
}

pub(super) fn members(bench: &mut Bench) -> Result<()> {
    let measures = [
        "All join at once, until balanced, ms",
        "Server CPU for that, s",
        "One more joins, ms",
        "Memory, MB",
    ];
    compare(bench, bench.scaled(100), ["1,000 members", "100 members"], measures, |bench, index, members| {
        let partitions = bench.scaled(GROUP_PARTITIONS);
        let subject = &mut bench.subjects[index];
        subject.replace_servers(Shape::ONE)?;
        subject.create("crowded", partitions, true)?;
        let gathered = subject.order("gather", &format!("crowded {partitions} {members} 0 native"))?;
        bench.pause(Duration::from_secs(1));
        let subject = &mut bench.subjects[index];
        let mut one_more = 0.0;
        for _ in 0..JOINS {
            one_more += subject.order("admit", "-")?.answer.milliseconds() / f64::from(JOINS);
        }
        let all = gathered.answer.milliseconds();
        let megabytes = subject.total(usage::resident_megabytes)?;
        subject.order("disperse", "-")?;
        bench.tell(format_args!(
            "{members} members: balanced after {all:.0} ms, and after {one_more:.1} ms with one more"
        ));
        Ok([all, gathered.server_cpu_seconds, one_more, megabytes])
    })
}

pub(super) fn log(bench: &mut Bench) -> Result<()> {
    let measures = [WRITE, "Read from the disk, s", "Restart after kill -9, s", "Most memory, MB"];
    compare(bench, bench.either(1_000_000, 2_000), ["10 GB", "1 GB"], measures, |bench, index, records| {
        bench.subjects[index].replace_servers(Shape::ONE)?;
        let subject = &mut bench.subjects[index];
        let case = Case::fastest(true);
        let written = case.write(subject, "long-0", records, u32::MAX.into())?.answer;
        check("the records that were written", written.count, records)?;
        let megabytes = subject.total(usage::take_peak_megabytes)?;
        // At once, so that it has as much to recover as a crash under load would leave.
        let restart = crash(subject, "long", 1, PARTITIONS, records)?;
        // Otherwise only the smaller log might be read from memory.
        usage::evict(subject.servers()?.dir(), "long-0")?;
        let read = subject.order("consume", &format!("long-0 {} long", records + PARTITIONS))?.answer;
        let checksum = payloads::checksum(1024, records) + PARTITIONS * u64::from(crc32c(&TOUCH));
        check("the count and checksum read", (read.count, read.detail), (records + PARTITIONS, checksum))?;
        let megabytes = megabytes.max(subject.total(usage::take_peak_megabytes)?);
        let [write, read] = [written, read].map(|answer| answer.elapsed.as_secs_f64());
        bench.tell(format_args!(
            "{records} records: wrote in {write:.1} s, restarted in {restart:.2} s, read in {read:.1} s"
        ));
        Ok([write, read, restart, megabytes])
    })
}

/// Keys spread the records evenly, so every partition is active at once.
pub(super) fn synced(bench: &mut Bench) -> Result<()> {
    let records = bench.scaled(500_000);
    let many = bench.either(1_000, 50);
    let subjects = bench.serve(Shape::ONE, Pairing::is_ours)?;
    for &index in &subjects {
        bench.subjects[index].create("few", PARTITIONS, true)?;
        bench.subjects[index].create("many", many, true)?;
    }
    for turn in bench.warmed_turns(&subjects, 1) {
        let mut rate = |topic| -> Result<f64> {
            clear_the_way(records * 1024);
            let fed = bench.subjects[turn.subject]
                .order("feed", &format!("{topic} {records} 1024 {}", u32::MAX))?;
            Ok(fed.answer.per_second() * 1024.0 / 1e6)
        };
        let few = rate("few")?;
        let spread = rate("many")?;
        bench.tell(format_args!(
            "{few:.0} MB/s over {PARTITIONS} partitions, {spread:.0} over {many}{}",
            turn.remark()
        ));
        if turn.counts {
            bench.section.line(SYNCED, "1024 B with keys, synced").add(spread, few);
        }
    }
    Ok(())
}
