//! The cases on lanes: a slow handler beside Kafka, and what reading lanes costs the broker beside reading their source.

use std::time::Duration;

use crate::bench::Bench;
use crate::report::Measure;
use crate::servers::Shape;
use crate::subject::{Measured, Subject, System};
use crate::{Result, usage};

const PARTITIONS: u32 = 3;
const LANES: u32 = 16;
const CROWD: u32 = PARTITIONS * LANES;
const HANDLER_MS: u32 = 10;
const HANDLER_CONCURRENCY: u32 = 1000;
const RECORD_BYTES: u64 = 1024;
const TAIL_RECORDS_PER_SECOND: u64 = 20_000;
const UNPACED: u64 = 1_000_000_000;
const TIMEOUT_MS: u64 = 120_000;

/// By then the broker has dropped what it decoded for the group before.
const PAUSE_FOR_LANE_CACHE: Duration = Duration::from_secs(10);

const HANDLED: Measure = Measure::new("Handled at 10 ms each, records/s");
const INTAKE_CPU: Measure = Measure::new("Server CPU, s/GB").alone();
const CPU: Measure = INTAKE_CPU.between("On lanes", "3 members on the source");
const RATE: Measure = Measure { name: "Read, MB/s", ..CPU };

/// What a group reads, and with how many members.
#[derive(Clone, Copy)]
struct Readers {
    lanes: bool,
    members: u32,
}

const ON_SOURCE: Readers = Readers { lanes: false, members: PARTITIONS };
const FEW_ON_LANES: Readers = Readers { lanes: true, members: PARTITIONS };
const CROWD_ON_LANES: Readers = Readers { lanes: true, members: CROWD };

impl Readers {
    fn topic(self, source: &str) -> String {
        if self.lanes { format!("lanes.{source}") } else { source.to_owned() }
    }

    /// Forms a new group, which reads nothing yet.
    fn join(self, subject: &mut Subject, source: &str, turn: usize) -> Result<()> {
        let topic = self.topic(source);
        let members = self.members;
        subject.order("join", &format!("{topic} {topic}-{members}-{turn} {members}")).map(drop)
    }
}

fn create(subject: &mut Subject, topic: &str) -> Result<()> {
    subject.create(topic, PARTITIONS.into(), false)?;
    if subject.pairing.server == System::Anabranch {
        subject.order("create", &format!("lanes.{topic} {CROWD} lanes.of={topic}"))?;
    }
    Ok(())
}

/// Waits until the group has handled every record.
fn read_all(subject: &mut Subject, records: u64) -> Result<Measured> {
    let read = subject.order("work", &format!("- {records} 0 {TIMEOUT_MS}"))?;
    if read.answer.count != records {
        return Err(format!("{} read {} of {records} records", subject.pairing, read.answer.count).into());
    }
    Ok(read)
}

fn gigabytes(records: u64) -> f64 {
    (records * RECORD_BYTES) as f64 / 1e9
}

pub(super) fn slow_handler(bench: &mut Bench) -> Result<()> {
    let records = bench.scaled(500_000);
    let window_ms = bench.either(5_000, 500);
    let subjects = bench.serve(Shape::ONE, |_| true)?;
    for index in &subjects {
        create(&mut bench.subjects[*index], "slow")?;
        bench.subjects[*index].order("feed", &format!("slow {records} 100 {UNPACED}"))?;
    }
    let crowd = format!("{CROWD} Java consumers");
    let alone = "one process with the handler API";
    for (turn, index) in bench.turns(&subjects).into_iter().enumerate() {
        let subject = &mut bench.subjects[index];
        let pairing = subject.pairing;
        let work = format!("{records} {HANDLER_MS} {window_ms}");
        let handled = if pairing.is_ours() {
            subject.order("handle", &format!("slow {work} slow-{turn} {HANDLER_CONCURRENCY}"))?
        } else {
            Readers { lanes: !pairing.is_native(), members: CROWD }.join(subject, "slow", turn)?;
            let handled = subject.order("work", &format!("- {work}"))?;
            subject.order("leave", "-").map(|_| handled)?
        };
        let rate = handled.answer.per_second();
        bench.tell(format_args!("{pairing} handled {rate:.0} records/s"));
        // Kafka's best is its crowd, so that stands against both of ours.
        for case in
            [pairing.has_jvm().then_some(&*crowd), pairing.is_native().then_some(alone)].into_iter().flatten()
        {
            bench.record(HANDLED, case, pairing, rate);
        }
    }
    Ok(())
}

pub(super) fn tailing(bench: &mut Bench) -> Result<()> {
    let records = bench.scaled(3 * TAIL_RECORDS_PER_SECOND);
    let subjects = bench.serve(Shape::ONE, |pairing| pairing.server == System::Anabranch)?;
    for turn in bench.warmed_turns(&subjects, 1) {
        let pairing = bench.subjects[turn.subject].pairing;
        let client = if pairing.is_native() { "SDK" } else { "Java" };
        let records = if turn.counts { records } else { records / 3 };
        let mut cost = |readers| -> Result<f64> {
            let topic = bench.name("tail");
            Ok(tail(&mut bench.subjects[turn.subject], &topic, readers, records)? / gigabytes(records))
        };
        let costs =
            [cost(None)?, cost(Some(ON_SOURCE))?, cost(Some(FEW_ON_LANES))?, cost(Some(CROWD_ON_LANES))?];
        bench.tell(format_args!("with {client} the broker took {costs:.2?} s/GB{}", turn.remark()));
        if turn.counts {
            let [intake, source, few, crowd] = costs;
            bench.record(INTAKE_CPU, &format!("{client}, no group"), pairing, intake);
            for (readers, cost) in [(FEW_ON_LANES, few), (CROWD_ON_LANES, crowd)] {
                bench
                    .section
                    .line(CPU.at_most(1.5), &format!("{client}, {} members", readers.members))
                    .add(cost, source);
            }
        }
    }
    Ok(())
}

pub(super) fn cold_history(bench: &mut Bench) -> Result<()> {
    let records = bench.scaled(1_000_000);
    let subjects = bench.serve(Shape::ONE, |pairing| !pairing.is_native())?;
    for index in &subjects {
        create(&mut bench.subjects[*index], "cold")?;
        bench.subjects[*index].order("feed", &format!("cold {records} {RECORD_BYTES} {UNPACED}"))?;
    }
    for (turn, index) in bench.turns(&subjects).into_iter().enumerate() {
        let read = |bench: &mut Bench, readers: Readers| -> Result<(f64, f64)> {
            readers.join(&mut bench.subjects[index], "cold", turn)?;
            bench.pause(if readers.lanes { PAUSE_FOR_LANE_CACHE } else { Duration::ZERO });
            let subject = &mut bench.subjects[index];
            rustix::fs::sync();
            usage::evict(subject.servers()?.dir(), "cold")?;
            let read = read_all(subject, records)?;
            subject.order("leave", "-")?;
            let rate = 1e3 * gigabytes(records) / read.answer.elapsed.as_secs_f64();
            bench.tell(format_args!(
                "{} members read {rate:.0} MB/s of {}",
                readers.members,
                readers.topic("cold")
            ));
            Ok((rate, read.server_cpu_seconds / gigabytes(records)))
        };
        let source = read(bench, ON_SOURCE)?;
        for readers in [FEW_ON_LANES, CROWD_ON_LANES] {
            let (rate, cpu) = read(bench, readers)?;
            let case = format!("{} members", readers.members);
            bench.section.line(RATE, &case).add(rate, source.0);
            bench.section.line(CPU.at_most(2.0), &case).add(cpu, source.1);
        }
    }
    Ok(())
}

/// The server's processor time while records come at a steady rate, and a group keeps up with them.
fn tail(subject: &mut Subject, topic: &str, readers: Option<Readers>, records: u64) -> Result<f64> {
    create(subject, topic)?;
    if let Some(readers) = readers {
        readers.join(subject, topic, 0)?;
        read_all(subject, 0)?;
    }
    let fed =
        subject.order("feed", &format!("{topic} {records} {RECORD_BYTES} {TAIL_RECORDS_PER_SECOND}"))?;
    let mut seconds = fed.server_cpu_seconds;
    if readers.is_some() {
        seconds += read_all(subject, records)?.server_cpu_seconds;
        subject.order("leave", "-")?;
    }
    Ok(seconds)
}
