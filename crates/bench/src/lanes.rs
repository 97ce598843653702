//! The cases on lanes: a slow handler beside Kafka, and what reading lanes costs the broker beside reading their source.

use std::time::Duration;

use crate::subject::{Measured, Pairing, Subject, System};
use crate::{Bench, Result};

const PARTITIONS: u32 = 3;
const LANES: u32 = 16;
const CROWD: u32 = PARTITIONS * LANES;
const HANDLER_MS: u32 = 10;
const HANDLER_CONCURRENCY: u32 = 1000;
const RECORD_BYTES: u64 = 1024;
const TAIL_RECORDS_PER_SECOND: u64 = 20_000;
const UNPACED: u64 = 1_000_000_000;
const PATIENCE_MS: u64 = 120_000;

pub(crate) const SLOW_CASE: &str = "lanes, 10 ms a record";
pub(crate) const TAIL_CASE: &str = "lanes, tailing";
pub(crate) const COLD_CASE: &str = "lanes, cold history";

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
    fn name(self) -> String {
        format!("{} on {}", self.members, if self.lanes { "lanes" } else { "the source" })
    }

    fn topic(self, source: &str) -> String {
        if self.lanes { format!("lanes.{source}") } else { source.to_owned() }
    }

    /// Forms a new group, which reads nothing yet.
    fn join(self, subject: &mut Subject, source: &str, turn: usize) -> Result<()> {
        let (topic, members) = (self.topic(source), self.members);
        subject.order("join", &format!("{topic} {topic}-{members}-{turn} {members}")).map(drop)
    }
}

fn create(subject: &mut Subject, topic: &str) -> Result<()> {
    subject.order("create", &format!("{topic} {PARTITIONS} {}", subject.pairing.durability(false)))?;
    if subject.pairing.server == System::Anabranch {
        subject.order("create", &format!("lanes.{topic} {CROWD} lanes.of={topic}"))?;
    }
    Ok(())
}

/// Waits until the group has handled every record.
fn read_all(subject: &mut Subject, records: u64) -> Result<Measured> {
    let read = subject.order("work", &format!("- {records} 0 {PATIENCE_MS}"))?;
    if read.answer.count != records {
        return Err(format!("{} read {} of {records} records", subject.pairing, read.answer.count).into());
    }
    Ok(read)
}

fn gigabytes(records: u64) -> f64 {
    (records * RECORD_BYTES) as f64 / 1e9
}

impl Bench {
    fn scaled(&self, amount: u64) -> u64 {
        if self.options.quick { amount / 20 } else { amount }
    }

    /// Starts one broker for each pairing that is wanted, and stops the others.
    fn start_only(&mut self, is_wanted: impl Fn(Pairing) -> bool) -> Result<Vec<usize>> {
        self.subjects.iter_mut().for_each(Subject::stop);
        let wanted: Vec<_> =
            (0..self.subjects.len()).filter(|index| is_wanted(self.subjects[*index].pairing)).collect();
        wanted.iter().try_for_each(|index| self.subjects[*index].restart(1).map(drop))?;
        Ok(wanted)
    }

    pub(crate) fn measure_slow_handler(&mut self) -> Result<()> {
        let (records, window_ms) = (self.scaled(500_000), self.scaled(10_000));
        let subjects = self.start_only(|_| true)?;
        for index in &subjects {
            create(&mut self.subjects[*index], "slow")?;
            self.subjects[*index].order("feed", &format!("slow {records} 100 {UNPACED}"))?;
        }
        let (crowd, alone) = (format!("{CROWD} Java consumers"), "one process with the handler API");
        for (turn, index) in self.turns(&subjects).into_iter().enumerate() {
            let subject = &mut self.subjects[index];
            let Pairing { server, client } = subject.pairing;
            let work = format!("{records} {HANDLER_MS} {window_ms}");
            let handled = if client == System::Anabranch {
                subject.order("handle", &format!("slow {work} slow-{turn} {HANDLER_CONCURRENCY}"))?
            } else {
                Readers { lanes: server == System::Anabranch, members: CROWD }.join(subject, "slow", turn)?;
                let handled = subject.order("work", &format!("- {work}"))?;
                subject.order("leave", "-").map(|_| handled)?
            };
            let rate = handled.answer.count as f64 / handled.answer.elapsed.as_secs_f64();
            eprintln!("{SLOW_CASE}: {} handled {rate:.0} records/s", subject.pairing);
            // Kafka's best is its crowd, so that stands against both of ours.
            let cases =
                [(client == System::Kafka).then_some(&*crowd), subject.pairing.is_native().then_some(alone)];
            for case in cases.into_iter().flatten() {
                self.report.figure("Handled at 10 ms each, records/s", case, server).add(rate);
            }
        }
        Ok(())
    }

    pub(crate) fn measure_tailing(&mut self) -> Result<()> {
        let records = self.scaled(5 * TAIL_RECORDS_PER_SECOND);
        let subjects = self.start_only(|pairing| pairing.server == System::Anabranch)?;
        // Each client's first turn warms it up, and is not counted.
        let warm_ups = if self.options.quick { 0 } else { subjects.len() };
        for (turn, index) in subjects[..warm_ups].iter().copied().chain(self.turns(&subjects)).enumerate() {
            let subject = &mut self.subjects[index];
            let client = if subject.pairing.is_native() { "SDK" } else { "Java" };
            let groups = [None, Some(ON_SOURCE), Some(FEW_ON_LANES), Some(CROWD_ON_LANES)];
            let mut costs = [0.0; 4];
            for (place, readers) in groups.into_iter().enumerate() {
                costs[place] =
                    tail(subject, &format!("tail-{turn}-{place}"), readers, records)? / gigabytes(records);
            }
            eprintln!("{TAIL_CASE}: with {client} the broker took {costs:.2?} s/GB");
            for (readers, cost) in groups.into_iter().zip(costs).filter(|_| turn >= warm_ups) {
                let case = format!("{client}, {}", readers.map_or("no group".to_owned(), Readers::name));
                let mut add =
                    |measure, value| self.report.figure(measure, &case, System::Anabranch).add(value);
                add("Tailing: server CPU, s/GB", cost);
                if readers.is_some_and(|readers| readers.lanes) {
                    add("Tailing: times the source's", cost / costs[1].max(f64::EPSILON));
                }
            }
        }
        Ok(())
    }

    pub(crate) fn measure_cold_history(&mut self) -> Result<()> {
        let records = self.scaled(1_000_000);
        let subjects = self.start_only(|pairing| !pairing.is_native())?;
        for index in &subjects {
            create(&mut self.subjects[*index], "cold")?;
            self.subjects[*index].order("feed", &format!("cold {records} {RECORD_BYTES} {UNPACED}"))?;
        }
        for (turn, index) in self.turns(&subjects).into_iter().enumerate() {
            for readers in [ON_SOURCE, FEW_ON_LANES, CROWD_ON_LANES] {
                readers.join(&mut self.subjects[index], "cold", turn)?;
                // By then the broker has dropped what it decoded for the group before.
                self.pause(Duration::from_secs(if readers.lanes { 10 } else { 0 }));
                let subject = &mut self.subjects[index];
                subject.evict_from_page_cache()?;
                let read = read_all(subject, records)?;
                subject.order("leave", "-")?;
                let (case, rate) =
                    (readers.name(), 1e3 * gigabytes(records) / read.answer.elapsed.as_secs_f64());
                eprintln!("{COLD_CASE}: {case} read {rate:.0} MB/s");
                let mut add =
                    |measure, value| self.report.figure(measure, &case, System::Anabranch).add(value);
                add("Cold history, MB/s", rate);
                add("Cold history: server CPU, s/GB", read.server_cpu_seconds / gigabytes(records));
            }
        }
        Ok(())
    }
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
