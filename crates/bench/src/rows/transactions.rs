//! Producers that commit one small transaction after another.

use super::{check, durability};
use crate::Result;
use crate::bench::{Bench, JVM_WARM_UP_RUNS};
use crate::load::transactions::PARTITIONS;
use crate::report::Measure;
use crate::servers::Shape;
use crate::subject::{Subject, System};

const COMMITS: [Measure; 2] = [Measure::new("Commits/s"), Measure::new("Java client: commits/s")];
const DEFAULTS: Measure = Measure::new("Java client, ours synced and Kafka not: commits/s").at_least(1.0);

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let subjects = bench.serve(Shape::ONE, |_| true)?;
    let time_ms = bench.either(2_000, 200);
    for (synced, producers) in [(false, 16), (false, 1), (true, 16), (true, 1)] {
        let case =
            format!("{producers} producer{}, {}", if producers == 1 { "" } else { "s" }, durability(synced));
        for &index in &subjects {
            let subject = &mut bench.subjects[index];
            // Ours is synced in every case. Kafka's exists by now, and does not sync unless it is told to.
            if synced && subject.pairing.server == System::Kafka {
                subject.order(
                    "configure",
                    &format!("__transaction_state {}", subject.pairing.durability(true)),
                )?;
            }
        }
        let is_first = !synced && producers > 1;
        let turns = bench.warmed_turns(&subjects, JVM_WARM_UP_RUNS + 2);
        for turn in turns.into_iter().filter(|turn| turn.counts || is_first) {
            let topic = bench.name("txn");
            let subject = &mut bench.subjects[turn.subject];
            let rate = commit(subject, &topic, producers, synced, time_ms)?;
            let pairing = subject.pairing;
            bench.tell(format_args!("{case}: {pairing} committed {rate:.0} a second{}", turn.remark()));
            if turn.counts {
                bench.record_by_client(COMMITS, &case, pairing, rate);
            }
            if turn.counts
                && producers == 1
                && pairing.has_jvm()
                && synced == (pairing.server == System::Anabranch)
            {
                bench.record(DEFAULTS, "1 producer", pairing, rate);
            }
        }
    }
    Ok(())
}

/// Gives the commits a second. A `read_committed` consumer must then find all of their records.
fn commit(subject: &mut Subject, topic: &str, producers: usize, synced: bool, time_ms: u64) -> Result<f64> {
    subject.create(topic, PARTITIONS as u64, synced)?;
    rustix::fs::sync();
    let done = subject.order("transact", &format!("{topic} {producers} {time_ms}"))?.answer;
    let what = format_args!("the committed records that {} gave back", subject.pairing);
    check(what, done.detail, done.count * PARTITIONS as u64).map(|()| done.per_second())
}
