//! Runs Anabranch and Apache Kafka in turn on loopback, and compares them. `docs/performance.md` has the method.

mod case;
mod crowd;
mod lanes;
mod load;
mod payloads;
mod report;
mod servers;
mod subject;
mod transactions;

use std::path::PathBuf;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::Duration;

use clap::Parser;

use self::case::{Case, run};
use self::report::Report;
use self::subject::{Pairing, Subject, System};

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

const JVM_WARM_UP_RUNS: u32 = 5;
/// Memory that a deleted file has just freed is much quicker to write to, which would favour whoever ran next.
const PAUSE_AFTER_DELETING: Duration = Duration::from_secs(15);
const PAUSE_BEFORE_IDLE_MEMORY: Duration = Duration::from_secs(5);
const START_CASE: &str = "empty server";
const FAILOVER_CASE: &str = "kill -9 of a leader, 3 replicas";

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
    /// Only the cases whose names contain this, such as "1024 B", "3 replicas", "TLS", "transactions", "lanes" or "empty"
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

    /// The subjects in which a system has its own client.
    fn native(&self) -> Vec<usize> {
        (0..self.subjects.len()).filter(|index| self.subjects[*index].pairing.is_native()).collect()
    }

    fn taking_part(&self, brokers: usize) -> Vec<usize> {
        if brokers == 1 { (0..self.subjects.len()).collect() } else { self.native() }
    }

    /// Each run's order, in which the subjects take turns at going first.
    fn turns(&self, subjects: &[usize]) -> Vec<usize> {
        let (runs, count) = (if self.options.quick { 1 } else { self.options.runs as usize }, subjects.len());
        (0..runs).flat_map(|run| (0..count).map(move |step| subjects[(run + step) % count])).collect()
    }

    fn measure_failover(&mut self) -> Result<()> {
        self.subjects.iter_mut().for_each(Subject::stop);
        for index in self.turns(&self.native()) {
            let subject = &mut self.subjects[index];
            let system = subject.pairing.server;
            subject.restart(3)?;
            subject.order("create", &format!("pulse 1 {}", subject.pairing.durability(false)))?;
            let pause = subject.kill_leader("pulse")?;
            subject.stop();
            eprintln!("{FAILOVER_CASE}: {system} paused for {pause:.2?}");
            self.report.figure("Pause in writes, s", FAILOVER_CASE, system).add(pause.as_secs_f64());
        }
        Ok(())
    }

    fn measure_starting(&mut self) -> Result<()> {
        for index in self.turns(&self.native()) {
            let system = self.subjects[index].pairing.server;
            let elapsed = self.subjects[index].restart(1)?;
            self.pause(PAUSE_BEFORE_IDLE_MEMORY);
            let megabytes = self.subjects[index].server_resident_bytes()? / 1e6;
            self.subjects[index].stop();
            eprintln!("{START_CASE}: {system} acknowledged after {elapsed:.2?}, and holds {megabytes:.0} MB");
            self.report.figure("Start to first ack, s", START_CASE, system).add(elapsed.as_secs_f64());
            self.report.figure("Idle memory, MB", START_CASE, system).add(megabytes);
        }
        Ok(())
    }

    /// Starts the servers. The JVM's compilers share the cores with the load, and take several runs to finish.
    fn warm_up(&mut self, case: Case) -> Result<()> {
        for index in self.taking_part(case.brokers) {
            let subject = &mut self.subjects[index];
            subject.restart_with(case.brokers, case.tls)?;
            let is_needed = subject.pairing.client == System::Kafka && !self.options.quick;
            for round in (0..JVM_WARM_UP_RUNS).filter(|_| is_needed) {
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
        let subjects = self.taking_part(case.brokers);
        let warm_ups = if self.options.quick { 0 } else { subjects.len() };
        let turns: Vec<_> =
            subjects[..warm_ups].iter().copied().chain(self.turns(&subjects)).enumerate().collect();
        for &(turn, index) in &turns {
            let subject = &mut self.subjects[index];
            let run = run(subject, &format!("bench-{number}-{turn}"), case, records)?;
            let (pairing, kind) = (subject.pairing, if turn < warm_ups { " (warming up)" } else { "" });
            let (wrote, read) = (run.rate(run.produced), run.rate(run.consumed));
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
        for (number, &case) in cases.iter().enumerate() {
            if cases[..number].last().is_none_or(|last| (last.brokers, last.tls) != (case.brokers, case.tls))
            {
                self.subjects.iter_mut().for_each(Subject::stop);
                self.warm_up(case)?;
            }
            self.pause(PAUSE_AFTER_DELETING);
            self.measure_throughput(case, number)?;
        }
        if FAILOVER_CASE.contains(&self.options.only) {
            self.measure_failover()?;
        }
        if transactions::CASES.contains(&self.options.only) {
            self.measure_transactions()?;
        }
        if lanes::SLOW_CASE.contains(&self.options.only) {
            self.measure_slow_handler()?;
        }
        if lanes::TAIL_CASE.contains(&self.options.only) {
            self.measure_tailing()?;
        }
        if lanes::COLD_CASE.contains(&self.options.only) {
            self.measure_cold_history()?;
        }
        self.report.finish();
        Ok(())
    }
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
