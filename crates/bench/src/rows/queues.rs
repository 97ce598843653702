//! Share groups, with Java's `KafkaShareConsumer`: the rate beside Kafka's, and what order by key costs.
//!
//! Only Java's driver has the command `queue`. Its further words are members, records, the handler's milliseconds,
//! the most milliseconds to work for, and the group's `share.order`. The detail counts records that came twice.

use super::{PARTITIONS, check};
use crate::Result;
use crate::bench::Bench;
use crate::driver::Answer;
use crate::report::Measure;
use crate::servers::Shape;
use crate::subject::System;

const TIMEOUT_MS: u64 = 120_000;
const WARM_UP_RUNS: u32 = 2;
const SLOW_PARTITIONS: u64 = 3;

const RATE: Measure = Measure::new("Accepted at defaults, records/s").at_least(1.5);
const ORDERED: Measure =
    Measure::new("Handled at 10 ms each, records/s").between("share.order=key", "No order").at_least(0.8);

/// A new share group that works through a backlog.
#[derive(Clone, Copy)]
struct Work {
    partitions: u64,
    members: u32,
    records: u64,
    handler_ms: u32,
    limit_ms: u64,
    order: &'static str,
}

impl Work {
    fn run(self, bench: &mut Bench, subject: usize) -> Result<Answer> {
        let Self { partitions, members, records, handler_ms, limit_ms, order } = self;
        let topic = bench.name("queue");
        let subject = &mut bench.subjects[subject];
        subject.create_with_defaults(&topic, partitions)?;
        rustix::fs::sync();
        let words = format!("{topic} {members} {records} {handler_ms} {limit_ms} {order}");
        let done = subject.order("queue", &words)?.answer;
        check(format_args!("the records that {} delivered twice", subject.pairing), done.detail, 0)?;
        Ok(done)
    }
}

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    beside_kafka(bench)?;
    by_key(bench)
}

fn beside_kafka(bench: &mut Bench) -> Result<()> {
    let subjects = bench.serve(Shape::ONE, |pairing| pairing.has_jvm())?;
    let records = bench.scaled(2_000_000);
    for (members, case) in [(1, "1 consumer"), (8, "8 consumers")] {
        let work = Work {
            partitions: PARTITIONS,
            members,
            records,
            handler_ms: 0,
            limit_ms: TIMEOUT_MS,
            order: "none",
        };
        for turn in bench.warmed_turns(&subjects, WARM_UP_RUNS) {
            let pairing = bench.subjects[turn.subject].pairing;
            let done = work.run(bench, turn.subject)?;
            check(format_args!("the records that {pairing} delivered"), done.count, records)?;
            let rate = done.per_second();
            bench.tell(format_args!("{case}: {pairing} delivered {rate:.0} records/s{}", turn.remark()));
            if turn.counts {
                bench.record(RATE, case, pairing, rate);
            }
        }
    }
    Ok(())
}

fn by_key(bench: &mut Bench) -> Result<()> {
    let subjects =
        bench.serve(Shape::ONE, |pairing| pairing.server == System::Anabranch && pairing.has_jvm())?;
    let unordered = Work {
        partitions: SLOW_PARTITIONS,
        members: bench.either(48, 6),
        records: bench.scaled(500_000),
        handler_ms: 10,
        limit_ms: bench.either(10_000, 500),
        order: "none",
    };
    let case = format!("{} consumers, 10,000 keys", unordered.members);
    for subject in bench.turns(&subjects) {
        let without = unordered.run(bench, subject)?.per_second();
        let with = Work { order: "key", ..unordered }.run(bench, subject)?.per_second();
        bench.tell(format_args!("{with:.0} records/s in order of key, and {without:.0} in no order"));
        bench.section.line(ORDERED, &case).add(with, without);
    }
    Ok(())
}
