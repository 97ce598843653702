//! Many partitions on one broker. Each step lasts until every one of them has acknowledged a record, since both systems
//! answer a request to create a topic before they have made its files.

use std::time::Instant;

use super::check;
use crate::bench::Bench;
use crate::report::Measure;
use crate::servers::Shape;
use crate::subject::{Pairing, Subject};
use crate::{Result, usage};

const TOPICS: u64 = 10;

const CREATE: Measure = Measure::new("Create, s").at_most(0.5);
const RESTART: Measure = Measure::new("Restart after kill -9, s").at_most(0.5);
const MEMORY: Measure = Measure::new("Memory after the restart, MB");

#[derive(Clone, Copy, Debug)]
pub(super) struct Cycle {
    pub(super) create_seconds: f64,
    pub(super) restart_seconds: f64,
    pub(super) megabytes: f64,
}

/// Kills the servers and starts them again. Gives the seconds until each partition of the topics that are named for
/// `stem` has taken another record, which must come after the `stored` that they had between them.
pub(super) fn crash(
    subject: &mut Subject,
    stem: &str,
    topics: u64,
    partitions: u64,
    stored: u64,
) -> Result<f64> {
    subject.servers()?.processes.clear();
    // Neither pays for writing back what it left in the page cache.
    rustix::fs::sync();
    let started = Instant::now();
    subject.servers()?.start();
    let touched = subject.order("touch", &format!("{stem} {topics} {partitions}"))?.answer;
    let seconds = started.elapsed().as_secs_f64();
    check(format_args!("the records that {} kept", subject.pairing), touched.detail, stored).map(|()| seconds)
}

/// Creates the partitions, and restarts with them. The servers are left running.
pub(super) fn cycle(bench: &mut Bench, index: usize, partitions: u64) -> Result<Cycle> {
    let pairing = bench.subjects[index].pairing;
    let stem = bench.name("many");
    let each = partitions / TOPICS;
    bench.release(index);
    bench.serve(Shape::ONE, |other| other == pairing)?;
    let subject = &mut bench.subjects[index];
    let spread =
        subject.order("spread", &format!("{stem} {TOPICS} {each} {}", pairing.durability(false)))?.answer;
    check(format_args!("the partitions that {pairing} wrote to"), spread.count, partitions)?;
    let create_seconds = spread.elapsed.as_secs_f64();
    let restart_seconds = crash(subject, &stem, TOPICS, each, partitions)?;
    let megabytes = subject.total(usage::resident_megabytes)?;
    bench.tell(format_args!(
        "{partitions} partitions: {pairing} created them in {create_seconds:.2} s, restarted in {restart_seconds:.2} s, \
         and holds {megabytes:.0} MB"
    ));
    Ok(Cycle { create_seconds, restart_seconds, megabytes })
}

pub(super) fn beside_kafka(bench: &mut Bench) -> Result<()> {
    let (partitions, name) = bench.either((10_000, "10,000 partitions"), (100, "100 partitions"));
    for index in bench.turns(&bench.those(Pairing::is_native)) {
        let Cycle { create_seconds, restart_seconds, megabytes } = cycle(bench, index, partitions)?;
        let pairing = bench.subjects[index].pairing;
        bench.subjects[index].stop();
        for (measure, value) in [(CREATE, create_seconds), (RESTART, restart_seconds), (MEMORY, megabytes)] {
            bench.record(measure, name, pairing, value);
        }
    }
    Ok(())
}
