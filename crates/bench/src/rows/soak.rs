//! A long steady load, with retention and compaction running, and producers and members that come and go.

use std::time::{Duration, Instant};

use super::check;
use crate::bench::Bench;
use crate::report::Measure;
use crate::servers::Shape;
use crate::subject::Pairing;
use crate::{Result, usage};

/// To each of the two topics.
const RECORDS_PER_SECOND: u64 = 10_000;
const PARTITIONS: u64 = 6;
const MEMBERS: u64 = 3;
const SEGMENT_BYTES: u64 = 8 << 20;
const RETENTION_BYTES: u64 = 64 << 20;
const SAMPLE_INTERVAL_MS: u64 = 2_500;
/// The first quarter is left for retention and compaction to begin.
const FLAT: Measure = Measure::new("").between("Last quarter", "Second quarter").at_most(1.1);
const MEASURES: [&str; 3] = ["Memory, MB", "File handles", "Disk, MB"];

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let minutes = bench.options.soak_minutes;
    let time = Duration::from_secs(bench.either(60 * minutes, 5));
    let case = format!("{minutes} minutes");
    let records = bench.either(SAMPLE_INTERVAL_MS, 200) * RECORDS_PER_SECOND / 1000;
    for index in bench.serve(Shape::ONE, Pairing::is_ours)? {
        let subject = &mut bench.subjects[index];
        let shared = format!("{PARTITIONS} segment.bytes={SEGMENT_BYTES}");
        subject.order("create", &format!("retained {shared} retention.bytes={RETENTION_BYTES}"))?;
        subject.order("create", &format!("compacted {shared} cleanup.policy=compact"))?;
        subject.order("gather", &format!("retained {PARTITIONS} {MEMBERS} {RECORDS_PER_SECOND} native"))?;
        let started = Instant::now();
        let mut samples = Vec::new();
        while started.elapsed() < time || samples.len() < 4 {
            let subject = &mut bench.subjects[index];
            subject.order("admit", "-")?;
            subject.order("feed", &format!("compacted {records} 1024 {RECORDS_PER_SECOND}"))?;
            let memory = subject.total(usage::resident_megabytes)?;
            let files = subject.total(usage::open_files)?;
            let disk = usage::disk_megabytes(subject.servers()?.dir());
            if samples.len() % 12 == 0 {
                bench.tell(format_args!(
                    "{memory:.0} MB of memory, {files} file handles, {disk:.0} MB of disk"
                ));
            }
            samples.push([memory, files, disk]);
        }
        let read = bench.subjects[index].order("disperse", "-")?.answer.count;
        let due = RECORDS_PER_SECOND as f64 * started.elapsed().as_secs_f64();
        bench.tell(format_args!("the group read {read} records of about {due:.0}"));
        check("whether the group kept up", read as f64 >= bench.either(0.99 * due, 1.0), true)?;
        let quarter = samples.len() / 4;
        for (early, late) in samples[quarter..].iter().zip(&samples[samples.len() - quarter..]) {
            for (place, name) in MEASURES.into_iter().enumerate() {
                bench.section.line(Measure { name, ..FLAT }, &case).add(late[place], early[place]);
            }
        }
    }
    Ok(())
}
