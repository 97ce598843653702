//! Runs Anabranch and Apache Kafka in turn on loopback, and compares them. `docs/reference/benchmark.md` has the method.
//!
//! `rows` has what is measured, and `report` the results. A `subject` is a system's `servers` with a `driver`, the
//! process that makes its load: `load` for our SDKs, and `kafka/Load.java` for Kafka's client.

mod bare;
mod bench;
mod download;
mod driver;
mod load;
mod payloads;
mod report;
mod rows;
mod servers;
mod subject;
mod usage;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::bench::Bench;
use self::report::Results;
use self::subject::System;

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Measures Anabranch beside Apache Kafka. `make bench` builds and fetches what it needs.
#[derive(Debug, Parser)]
struct Options {
    /// The rows to run, by their names or the starts of them. By default, all but the soak
    rows: Vec<String>,
    /// List the rows
    #[arg(long)]
    list: bool,
    /// How many times each system runs each case
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// In `throughput` and `replicas`, only the cases whose names contain this, such as "1024 B, 256 KiB"
    #[arg(long, value_name = "TEXT")]
    case: Option<String>,
    /// Only this system. The results are kept apart
    #[arg(long)]
    system: Option<System>,
    /// One small run of each case with no pauses, to check that everything works. The results are kept apart
    #[arg(long)]
    quick: bool,
    /// How long the soak lasts
    #[arg(long, default_value_t = 20, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=100_000))]
    soak_minutes: u64,
    /// Run nothing, and draw the tables and the chart of the results so far
    #[arg(long, conflicts_with_all = ["rows", "case"])]
    draw: bool,
    /// As --draw, and put the tables in this Markdown page and the chart beside it
    #[arg(long, value_name = "PAGE", conflicts_with_all = ["rows", "case", "quick", "system"])]
    publish: Option<PathBuf>,
    /// Where the servers keep their data, and the results go
    #[arg(long, default_value = "target/bench")]
    dir: PathBuf,
    /// Holds Kafka's jars in libs/, and our Java driver in classes/
    #[arg(long, default_value = "target/kafka")]
    kafka_dir: PathBuf,
    /// Holds usr/bin/kcat, and its libraries in lib/
    #[arg(long, default_value = "target/clients/kcat")]
    kcat_dir: PathBuf,
    /// Holds MirrorMaker's jars
    #[arg(long, default_value = "target/clients/connect/libs")]
    mirror_maker_dir: PathBuf,
    /// Be the process that loads Anabranch
    #[arg(long, hide = true)]
    load: bool,
    /// Be the process that downloads this bucket's objects
    #[arg(long, hide = true)]
    download: Option<String>,
}

fn write(path: &Path, text: &str) -> Result<()> {
    Ok(fs::write(path, text).map_err(|error| format!("cannot write {}: {error}", path.display()))?)
}

/// Saves the results after each row, so that a failure loses no other.
fn measure(options: Options, results: &mut Results, file: &Path) -> Result<()> {
    let chosen = rows::choose(&options.rows)?;
    // Kafka keeps a file open for each partition, and a large group has a connection for each member.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let mut bench = Bench::new(options)?;
    for (number, row) in chosen.iter().enumerate() {
        let section = bench.run(row, &format!("{} of {}", number + 1, chosen.len()))?;
        println!("\n{}", section.titled());
        results.merge(section, row.has_cases && bench.options.case.is_some());
        results.save(file)?;
    }
    Ok(())
}

fn run(options: Options) -> Result<()> {
    if options.load {
        return load::run();
    }
    if let Some(url) = &options.download {
        return download::run(url);
    }
    if options.list {
        rows::ALL.iter().for_each(|row| println!("{:18} {}", row.name, row.about));
        return Ok(());
    }
    let is_trial = options.quick || options.system.is_some();
    let file = options.dir.join(if is_trial { "trial.json" } else { "results.json" });
    let only_draws = options.draw || options.publish.is_some();
    let is_fresh = !only_draws && (is_trial || !file.exists());
    let mut results = if is_fresh { Results::new() } else { Results::load(&file)? };
    if let Some(page) = &options.publish {
        let text =
            fs::read_to_string(page).map_err(|error| format!("cannot read {}: {error}", page.display()))?;
        write(page, &results.fill(&text)?)?;
        write(&page.with_extension("svg"), &results.chart())?;
    }
    if only_draws {
        println!("{}", results.tables());
    } else {
        measure(options, &mut results, &file)?;
    }
    let tables = file.with_extension("md");
    let chart = file.with_extension("svg");
    write(&tables, &results.tables())?;
    write(&chart, &results.chart())?;
    println!("{}", results.summary());
    println!(
        "Every run is in {}, the tables in {}, and the chart in {}.",
        file.display(),
        tables.display(),
        chart.display()
    );
    Ok(())
}

fn main() -> ExitCode {
    match run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
