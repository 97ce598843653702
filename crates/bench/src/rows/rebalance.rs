//! One more member joins a group that is reading.

use std::time::Duration;

use crate::Result;
use crate::bench::Bench;
use crate::report::{Figure, Measure};
use crate::servers::Shape;
use crate::subject::Pairing;

const PARTITIONS_PER_MEMBER: u64 = 4;
const RECORDS_PER_SECOND: u64 = 1_000;
const PAUSE_BEFORE_JOINING: Duration = Duration::from_secs(1);
/// Each with the value of `group.protocol`.
const PROTOCOLS: [(&str, &str); 2] = [("classic and cooperative", "classic"), ("KIP-848", "consumer")];

const BETTER: Measure = Measure::new("Join until balanced, ms").at_most(0.2);
const WORSE: Measure = Measure::new("Join until balanced, against Kafka's slower protocol, ms");

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let members = bench.either(50, 5);
    let mut ours = Figure::default();
    let mut kafkas = PROTOCOLS.map(|(name, _)| (name, Figure::default()));
    for index in bench.serve(Shape::ONE, Pairing::is_native)? {
        if bench.subjects[index].pairing.is_ours() {
            ours = joins(bench, index, members, "native")?;
        } else {
            for ((_, protocol), (_, figure)) in PROTOCOLS.into_iter().zip(&mut kafkas) {
                *figure = joins(bench, index, members, protocol)?;
            }
        }
    }
    kafkas.sort_by(|one, other| one.1.median().total_cmp(&other.1.median()));
    for (measure, (protocol, kafka)) in [BETTER, WORSE].into_iter().zip(kafkas) {
        let line = bench.section.line(measure, &format!("{members} members; Kafka's are {protocol}"));
        line.ours = ours.clone();
        line.theirs = kafka;
    }
    Ok(())
}

fn joins(bench: &mut Bench, index: usize, members: u64, protocol: &str) -> Result<Figure> {
    let topic = bench.name("busy");
    let partitions = members * PARTITIONS_PER_MEMBER;
    let subject = &mut bench.subjects[index];
    let mut figure = Figure::default();
    let pairing = subject.pairing;
    subject.create(&topic, partitions, false)?;
    subject.order("gather", &format!("{topic} {partitions} {members} {RECORDS_PER_SECOND} {protocol}"))?;
    for turn in bench.warmed_turns(&[index], 3) {
        bench.pause(PAUSE_BEFORE_JOINING);
        let time = bench.subjects[index].order("admit", "-")?.answer.milliseconds();
        bench.tell(format_args!("{pairing}, {protocol}: balanced after {time:.0} ms{}", turn.remark()));
        if turn.counts {
            figure.add(time);
        }
    }
    bench.subjects[index].order("disperse", "-").map(|_| figure)
}
