//! A synced topic's latency while the same disk has other work, against its latency when it has none.

use std::time::Duration;

use super::throughput::Case;
use super::{PARTITIONS, check, durability};
use crate::bench::{Bench, clear_the_way};
use crate::report::Measure;
use crate::servers::Shape;
use crate::subject::{Pairing, Subject};
use crate::{Result, usage};

const TIMED_RECORDS_PER_SECOND: u64 = 1_000;
/// 260 MB/s.
const OTHER_RECORDS_PER_SECOND: u64 = 253_907;
/// Enough for a pass to outlast the timing.
const COMPACTED_RECORDS: u64 = 4_000_000;
/// The disk is busy for a while with the space that gigabytes of records gave back, so all that can be is kept to the end.
const PAUSE_AFTER_DELETING: Duration = Duration::from_secs(4);

const P99: Measure =
    Measure::new("End-to-end p99 of a synced topic, ms").between("Busy", "Quiet").at_most(5.0);
const OTHER_RATE: Measure = Measure::new("The other writes, MB/s").alone();

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let (warm_up_ms, time_ms) = bench.either((1_000, 5_000), (100, 300));
    let p99 = |subject: &mut Subject, topic: &str| -> Result<f64> {
        subject.create(topic, PARTITIONS, true)?;
        let arguments = format!("{topic} {TIMED_RECORDS_PER_SECOND} 1024 {warm_up_ms} {time_ms}");
        Ok(subject.order("latency", &arguments)?.answer.milliseconds())
    };
    let subjects = bench.serve(Shape::ONE, Pairing::is_ours)?;
    let turns = bench.turns(&subjects);
    bench.pause(PAUSE_AFTER_DELETING);
    let mut quiet = Vec::new();
    for &index in &turns {
        let timed = bench.name("timed");
        clear_the_way(0);
        quiet.push(p99(&mut bench.subjects[index], &timed)?);
    }
    let report = |bench: &mut Bench, case: &str, busy: f64, quiet: f64| {
        bench.tell(format_args!("{busy:.1} ms {case}, and {quiet:.1} ms without"));
        bench.section.line(P99, case).add(busy, quiet);
    };

    let per_second = bench.scaled(OTHER_RECORDS_PER_SECOND);
    let records = per_second * (warm_up_ms + time_ms + 500) / 1000;
    for (&index, &quiet) in turns.iter().zip(&quiet) {
        for synced in [false, true] {
            let [timed, other] = ["timed", "other"].map(|name| bench.name(name));
            let subject = &mut bench.subjects[index];
            subject.create(&other, PARTITIONS, synced)?;
            let mut writer = subject.second_driver()?;
            clear_the_way(records * 1024);
            writer.send(
                "feed",
                &subject.servers()?.bootstrap,
                &format!("{other} {records} 1024 {per_second}"),
            )?;
            let busy = p99(subject, &timed)?;
            let rate = writer.answer()?.per_second() * 1024.0 / 1e6;
            rustix::fs::sync();
            usage::evict(subject.servers()?.dir(), &other)?;
            let case = format!("beside {} writes", durability(synced));
            report(bench, &case, busy, quiet);
            bench.section.line(OTHER_RATE, &case).ours.add(rate);
        }
    }

    // Records with no key all survive, so the pass writes as much as it reads.
    let records = bench.scaled(COMPACTED_RECORDS);
    for (&index, &quiet) in turns.iter().zip(&quiet) {
        let timed = bench.name("timed");
        let subject = &mut bench.subjects[index];
        subject
            .order("create", &format!("rewritten 1 segment.bytes={}", (records * 1024 / 8).max(1 << 20)))?;
        Case::fastest(true).fill(subject, "rewritten", records, u32::MAX.into())?;
        subject.order("configure", "rewritten cleanup.policy=compact")?;
        let busy = p99(subject, &timed)?;
        let names = usage::file_names(subject.servers()?.dir(), "rewritten");
        let is_in_pass = ["00000000000000000000.log", "00000000000000000000-1.log"]
            .iter()
            .all(|name| names.iter().any(|found| found == name));
        subject.order("delete", "rewritten")?;
        check("whether the pass outlasted the timing", is_in_pass || bench.options.quick, true)?;
        report(bench, "during a compaction pass", busy, quiet);
        bench.pause(PAUSE_AFTER_DELETING);
    }
    Ok(())
}
