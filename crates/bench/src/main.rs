//! Runs Anabranch and Apache Kafka in turn on loopback, and compares them. `docs/performance.md` has the method.

mod load;
mod payloads;
mod report;
mod subject;

use std::path::PathBuf;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::Duration;

use clap::Parser;

use self::report::Report;
use self::subject::{Measured, Pairing, Subject, System};

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

const PARTITIONS: u32 = 12;
const LINGER_MS: u32 = 5;
const JVM_WARM_UP_RUNS: u32 = 5;
/// Memory that a deleted file has just freed is much quicker to write to, which would favour whoever ran next.
const PAUSE_AFTER_DELETING: Duration = Duration::from_secs(15);
const PAUSE_BEFORE_IDLE_MEMORY: Duration = Duration::from_secs(5);
const START_CASE: &str = "empty server";

/// Measures Anabranch beside Apache Kafka. `make bench` builds and fetches what it needs.
#[derive(Debug, Parser)]
struct Options {
    /// Holds Kafka's jars in libs/, and our Java driver in classes/
    #[arg(long, default_value = "target/kafka")]
    kafka_dir: PathBuf,
    /// Where the servers keep their data, and the results go
    #[arg(long, default_value = "target/bench")]
    dir: PathBuf,
    /// How many times each system runs each case
    #[arg(long, default_value_t = 5)]
    runs: u32,
    /// Only the cases whose names contain this, such as "1024 B" or "empty"
    #[arg(long, default_value = "")]
    only: String,
    /// Only this system
    #[arg(long)]
    system: Option<System>,
    /// One small run of each case with no pauses, to check that everything works
    #[arg(long)]
    quick: bool,
    /// Be the process that loads Anabranch
    #[arg(long, hide = true)]
    load: bool,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    record_bytes: usize,
    batch_bytes: usize,
    synced: bool,
}

impl Case {
    fn all() -> Vec<Self> {
        let sizes =
            [100, 1024].into_iter().flat_map(|record| [16 << 10, 256 << 10].map(|batch| (record, batch)));
        let cases = |synced| {
            sizes.clone().map(move |(record_bytes, batch_bytes)| Self { record_bytes, batch_bytes, synced })
        };
        cases(false).chain(cases(true)).collect()
    }

    fn name(self) -> String {
        let durability = if self.synced { "synced" } else { "cached" };
        format!("{} B, {} KiB batches, {durability}", self.record_bytes, self.batch_bytes >> 10)
    }

    fn records(self) -> u64 {
        let records = if self.record_bytes == 100 { 5_000_000 } else { 1_000_000 };
        if self.synced { records / 2 } else { records }
    }
}

/// A topic that was written and read back.
#[derive(Clone, Copy, Debug)]
struct Run {
    gigabytes: f64,
    produced: Measured,
    consumed: Measured,
}

impl Run {
    fn rate(self, measured: Measured) -> f64 {
        1e3 * self.gigabytes / measured.answer.elapsed.as_secs_f64()
    }

    fn report(self, report: &mut Report, pairing: Pairing, case: Case) {
        let Self { gigabytes, produced, consumed } = self;
        let mut add = |throughput, cpu: Option<(&'static str, f64)>, measured: Measured| {
            let seconds = measured.answer.elapsed.as_secs_f64();
            let figure = report.figure(throughput, &case.name(), pairing.server);
            figure.add(self.rate(measured));
            figure.note_cores(measured.client_cpu_seconds / seconds, measured.server_cpu_seconds / seconds);
            if let Some((measure, seconds)) = cpu {
                report.figure(measure, &case.name(), pairing.server).add(seconds / gigabytes);
            }
        };
        let (to_produce, to_consume) = (produced.server_cpu_seconds, consumed.server_cpu_seconds);
        // How a record was written makes no difference to reading it, so those rows are given once.
        if pairing.client == pairing.server {
            add("Produce, MB/s", Some(("Server CPU to produce, s/GB", to_produce)), produced);
            if !case.synced {
                add("Consume, MB/s", Some(("Server CPU to consume, s/GB", to_consume)), consumed);
            }
        }
        if pairing.client == System::Kafka {
            add(
                "Java client: produce, MB/s",
                Some(("Java client: server CPU, s/GB", to_produce + to_consume)),
                produced,
            );
            if !case.synced {
                add("Java client: consume, MB/s", None, consumed);
            }
        }
    }
}

struct Bench {
    options: Options,
    subjects: Vec<Subject>,
    report: Report,
}

impl Bench {
    fn pause(&self, time: Duration) {
        if !self.options.quick {
            sleep(time);
        }
    }

    /// Each run's order, in which the systems take turns at going first.
    fn turns(&self) -> Vec<usize> {
        let (runs, count) =
            (if self.options.quick { 1 } else { self.options.runs as usize }, self.subjects.len());
        (0..runs).flat_map(|run| (0..count).map(move |step| (run + step) % count)).collect()
    }

    fn measure_starting(&mut self) -> Result<()> {
        for index in self.turns() {
            let Pairing { server: system, client } = self.subjects[index].pairing;
            if system != client {
                continue;
            }
            let elapsed = self.subjects[index].restart()?;
            self.pause(PAUSE_BEFORE_IDLE_MEMORY);
            let megabytes = self.subjects[index].server_resident_bytes()? / 1e6;
            self.subjects[index].stop();
            eprintln!("{START_CASE}: {system} acknowledged after {elapsed:.2?}, and holds {megabytes:.0} MB");
            self.report.figure("Start to first ack, s", START_CASE, system).add(elapsed.as_secs_f64());
            self.report.figure("Idle memory, MB", START_CASE, system).add(megabytes);
        }
        Ok(())
    }

    /// The JVM's compilers share the cores with the load, and take several runs to finish.
    fn warm_up(&mut self, case: Case) -> Result<()> {
        for subject in self
            .subjects
            .iter_mut()
            .filter(|subject| subject.pairing.client == System::Kafka && !self.options.quick)
        {
            for round in 0..JVM_WARM_UP_RUNS {
                eprintln!("warming {} up, {} of {JVM_WARM_UP_RUNS}", subject.pairing, round + 1);
                run(subject, &format!("warm-{round}"), case, case.records())?;
                subject.order("delete", &format!("warm-{round}"))?;
            }
        }
        Ok(())
    }

    fn measure_throughput(&mut self, case: Case, number: usize) -> Result<()> {
        let records = if self.options.quick { case.records() / 100 } else { case.records() };
        // Each system's first run warms it up, and is not counted.
        let warm_ups = if self.options.quick { 0 } else { self.subjects.len() };
        let turns: Vec<_> = (0..warm_ups).chain(self.turns()).enumerate().collect();
        for &(turn, index) in &turns {
            let subject = &mut self.subjects[index];
            let (produced, consumed) = run(subject, &format!("bench-{number}-{turn}"), case, records)?;
            let run =
                Run { gigabytes: (records * case.record_bytes as u64) as f64 / 1e9, produced, consumed };
            let (pairing, kind) = (subject.pairing, if turn < warm_ups { " (warming up)" } else { "" });
            let (wrote, read) = (run.rate(produced), run.rate(consumed));
            eprintln!("{}: {pairing} wrote {wrote:.0} MB/s and read {read:.0} MB/s{kind}", case.name());
            if turn >= warm_ups {
                run.report(&mut self.report, pairing, case);
            }
        }
        turns.iter().try_for_each(|(turn, index)| {
            self.subjects[*index].order("delete", &format!("bench-{number}-{turn}")).map(drop)
        })
    }

    fn measure(&mut self) -> Result<()> {
        if START_CASE.contains(&self.options.only) {
            self.measure_starting()?;
        }
        let cases: Vec<_> =
            Case::all().into_iter().filter(|case| case.name().contains(&self.options.only)).collect();
        for (number, case) in cases.into_iter().enumerate() {
            if number == 0 {
                self.subjects.iter_mut().try_for_each(|subject| subject.restart().map(drop))?;
                self.warm_up(case)?;
            }
            self.pause(PAUSE_AFTER_DELETING);
            self.measure_throughput(case, number)?;
        }
        self.report.finish();
        Ok(())
    }
}

/// Writes a new topic and reads it back, which must give exactly what was written.
fn run(subject: &mut Subject, topic: &str, case: Case, records: u64) -> Result<(Measured, Measured)> {
    let Case { record_bytes, batch_bytes, synced } = case;
    subject.order("create", &format!("{topic} {PARTITIONS} {}", subject.pairing.durability(synced)))?;
    // Nobody's run pays for writing back the pages of the one before.
    rustix::fs::sync();
    let produced =
        subject.order("produce", &format!("{topic} {records} {record_bytes} {batch_bytes} {LINGER_MS}"))?;
    rustix::fs::sync();
    let consumed = subject.order("consume", &format!("{topic} {records}"))?;
    let (found, expected) = (
        (consumed.answer.count, consumed.answer.checksum),
        (records, payloads::checksum(record_bytes, records)),
    );
    if found != expected {
        return Err(format!(
            "{} gave back the count and checksum {found:?}, not {expected:?}",
            subject.pairing
        )
        .into());
    }
    Ok((produced, consumed))
}

fn kafka_version(options: &Options) -> Result<String> {
    let libs = options.kafka_dir.join("libs");
    let missing = || format!("Kafka's jars are not in {}; run `make bench`", libs.display());
    let names = std::fs::read_dir(&libs).map_err(|_| missing())?.flatten().map(|entry| entry.file_name());
    let mut versions = names.filter_map(|name| {
        Some(name.to_str()?.strip_prefix("kafka_2.13-")?.strip_suffix(".jar")?.to_owned())
    });
    Ok(versions.next().ok_or_else(missing)?)
}

fn compare(options: Options) -> Result<()> {
    std::fs::create_dir_all(&options.dir)?;
    let dir = std::path::absolute(&options.dir)?;
    let pairings =
        Pairing::ALL.into_iter().filter(|pairing| options.system.is_none_or(|only| only == pairing.server));
    let report = Report::new(kafka_version(&options)?, options.quick);
    let subjects =
        pairings.map(|pairing| Subject::new(pairing, &options.kafka_dir, &dir)).collect::<Result<_>>()?;
    let mut bench = Bench { options, subjects, report };
    bench.measure()?;

    let file = bench.options.dir.join("results.json");
    std::fs::write(&file, serde_json::to_string_pretty(&bench.report)?)?;
    println!("\n{}The same figures, with every run, are in {}.", bench.report, file.display());
    Ok(())
}

fn main() -> ExitCode {
    let options = Options::parse();
    match if options.load { load::run() } else { compare(options) } {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
