//! A group with lanes under its topic's own name: what more members gain, and how long a switch of width stops it.

use std::time::Duration;

use crate::Result;
use crate::bench::Bench;
use crate::report::Measure;
use crate::servers::Shape;
use crate::subject::System;

const PARTITIONS: u64 = 3;
const HANDLER_MS: u32 = 10;
const UNPACED: u64 = 1_000_000_000;
/// A group may be stable for a moment before it widens.
const PAUSE_FOR_SWITCH: Duration = Duration::from_secs(4);
/// Six members on twelve partitions, which get 1,000 records a second.
const BUSY_PARTITIONS: u64 = 12;
const BUSY_GROUP: &str = "6 1000";
const WIDTH: &str = "4";

const GAIN: Measure = Measure::new("Handled at 10 ms each with lanes=auto, records/s")
    .between("48 members", "3 members")
    .at_least(15.0);
const OUR_PAUSE: Measure = Measure::new("Pause for a switch, ms").alone().at_most(100.0);
const KAFKA_PAUSE: Measure =
    Measure::new("Pause of a Kafka group, ms").between("A switch", "A member's joining").at_most(2.0);

pub(super) fn gain(bench: &mut Bench) -> Result<()> {
    let records = bench.scaled(500_000);
    let window_ms = bench.either(10_000, 500);
    let subjects = bench.serve(Shape::ONE, |pairing| !pairing.is_native())?;
    for index in &subjects {
        bench.subjects[*index].create("scaled", PARTITIONS, false)?;
        bench.subjects[*index].order("feed", &format!("scaled {records} 100 {UNPACED}"))?;
    }
    for index in bench.turns(&subjects) {
        let mut rate = |members: u32| -> Result<f64> {
            let group = bench.name("scaled");
            bench.subjects[index].order("auto", &format!("- {group}"))?;
            bench.subjects[index].order("join", &format!("scaled {group} {members}"))?;
            bench.pause(PAUSE_FOR_SWITCH);
            let handled =
                bench.subjects[index].order("work", &format!("- {records} {HANDLER_MS} {window_ms}"))?;
            bench.subjects[index].order("leave", "-").map(|_| handled.answer.per_second())
        };
        let few = rate(3)?;
        let many = rate(48)?;
        bench.tell(format_args!("3 members handled {few:.0} records/s, and 48 handled {many:.0}"));
        bench.section.line(GAIN, "Java, 3 partitions").add(many, few);
    }
    Ok(())
}

pub(super) fn switch(bench: &mut Bench) -> Result<()> {
    for index in bench.serve(Shape::ONE, |pairing| pairing.server == System::Anabranch)? {
        let pairing = bench.subjects[index].pairing;
        let protocols: &[_] = if pairing.is_ours() {
            &[("SDK", "native")]
        } else {
            &[("Java, classic and cooperative", "classic"), ("Java, KIP-848", "consumer")]
        };
        for (case, protocol) in protocols {
            for index in bench.turns(&[index]) {
                let topic = bench.name("switched");
                let subject = &mut bench.subjects[index];
                subject.create(&topic, BUSY_PARTITIONS, false)?;
                subject.order("gather", &format!("{topic} {BUSY_PARTITIONS} {BUSY_GROUP} {protocol}"))?;
                let join = subject.order("admit", "-")?.answer.milliseconds();
                let switch = subject.order("widen", &format!("- {WIDTH}"))?.answer.milliseconds();
                subject.order("disperse", "-")?;
                bench.tell(format_args!("{case}: a join took {join:.0} ms, and a switch {switch:.0}"));
                if pairing.is_ours() {
                    bench.record(OUR_PAUSE, case, pairing, switch);
                } else {
                    bench.section.line(KAFKA_PAUSE, case).add(switch, join);
                }
            }
        }
    }
    Ok(())
}
