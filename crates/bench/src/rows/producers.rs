//! Many producers that each wait for one small record's acknowledgement before they send the next.

use super::{PARTITIONS, check, durability};
use crate::Result;
use crate::bench::Bench;
use crate::report::Measure;
use crate::servers::Shape;

/// More than elsewhere, since the JVM's compilers get a small share of the cores beside 200 busy threads.
const JVM_WARM_UP_RUNS: u32 = 12;

const RATE: [Measure; 2] = [
    Measure::new("Single records, records/s").at_least(2.0),
    Measure::new("Java client: single records, records/s"),
];

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let subjects = bench.serve(Shape::ONE, |_| true)?;
    let (producers, time_ms) = bench.either((200, 3_000), (20, 200));
    for synced in [false, true] {
        let name = format!("{producers} producers, {}", durability(synced));
        for turn in bench.warmed_turns(&subjects, JVM_WARM_UP_RUNS / if synced { 3 } else { 1 }) {
            let topic = bench.name("single");
            let subject = &mut bench.subjects[turn.subject];
            subject.create(&topic, PARTITIONS, synced)?;
            rustix::fs::sync();
            let sent = subject.order("swarm", &format!("{topic} {PARTITIONS} {producers} {time_ms}"))?.answer;
            let pairing = subject.pairing;
            let rate = sent.per_second();
            check(format_args!("the records that {pairing} stored"), sent.detail, sent.count + producers)?;
            bench.tell(format_args!("{name}: {pairing} wrote {rate:.0} records/s{}", turn.remark()));
            if turn.counts {
                bench.record_by_client(RATE, &name, pairing, rate);
            }
        }
    }
    Ok(())
}
