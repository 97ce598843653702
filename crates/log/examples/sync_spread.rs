//! Measures synced writes spread over many partitions: syncing each segment against sharing the journal.
//!
//! `cargo run --release -p anabranch-log --example sync_spread -- [DIR] [SECONDS_PER_RUN]`
//!
//! A round appends one batch to every partition and then syncs them all. Each run ends with a checkpoint,
//! which is timed too, so the journal pays for writing everything twice.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anabranch_log::{AppendContext, LogConfig, LogId, RealDisk, Store, StoreOptions};
use anabranch_record::{BatchBuilder, Compression, LeaderEpoch, Limits, ValidBatch, validate};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const RUNS: usize = 3;

#[derive(Clone, Copy)]
enum Strategy {
    /// One `fdatasync` after another.
    OneByOne,
    /// Writeback is started on all files first.
    InPlace,
    Journal,
    Default,
}

fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let parent = args.next().map_or_else(std::env::temp_dir, Into::into);
    let duration = Duration::from_secs_f64(args.next().map_or(Ok(1.0), |seconds| seconds.parse())?);
    let strategies = [Strategy::OneByOne, Strategy::InPlace, Strategy::Journal, Strategy::Default];

    println!("MB/s, the median of {RUNS} runs\n");
    println!("| Batch | Partitions | One by one | In place | Journal | Default |\n|---|---|---|---|---|---|");
    for batch_bytes in [256, 16 << 10, 64 << 10, 256 << 10] {
        let batch = batch(batch_bytes)?;
        for partitions in [1, 12, 1000] {
            // The strategies take turns, since a write's cost depends on what ran just before.
            let mut rates = strategies.map(|_| Vec::new());
            for _ in 0..RUNS {
                for (strategy, rates) in strategies.iter().zip(&mut rates) {
                    let dir = tempfile::tempdir_in(&parent)?;
                    rates.push(run(dir.path(), *strategy, partitions, &batch, duration)?);
                }
            }
            print!("| {batch_bytes} B | {partitions} |");
            for mut rates in rates {
                rates.sort_by(f64::total_cmp);
                print!(" {:.1} |", rates[RUNS / 2]);
            }
            println!();
        }
    }
    Ok(())
}

fn batch(bytes: usize) -> Result<ValidBatch> {
    let mut value = vec![0; bytes - 72];
    fastrand::Rng::with_seed(1).fill(&mut value);
    let mut builder = BatchBuilder::with_capacity(bytes);
    builder.push(0, None, Some(&value), &[]);
    Ok(validate(builder.finish(Compression::None, None), &Limits::default())?)
}

fn run(
    dir: &Path,
    strategy: Strategy,
    partitions: u32,
    batch: &ValidBatch,
    duration: Duration,
) -> Result<f64> {
    let defaults = StoreOptions { max_open_files: 2048, ..StoreOptions::default() };
    let options = match strategy {
        Strategy::OneByOne | Strategy::InPlace => StoreOptions { journal_min_logs: usize::MAX, ..defaults },
        Strategy::Journal => StoreOptions {
            journal_min_logs: 1,
            journal_max_write_bytes: u64::MAX,
            journal_bytes: u64::MAX,
            ..defaults
        },
        Strategy::Default => defaults,
    };
    let store = Store::open(Arc::new(RealDisk), dir, options)?;
    let log = |partition| store.log(LogId { topic: [1; 16], partition }, "spread", LogConfig::default());
    let logs: Vec<_> = (0..partitions).map(log).collect();
    let context = AppendContext { leader_epoch: LeaderEpoch(0), now_ms: 0, writer_epoch: None };
    let round = || -> Result<()> {
        for log in &logs {
            log.append(std::slice::from_ref(batch), context).remove(0)?;
        }
        let group = if matches!(strategy, Strategy::OneByOne) { 1 } else { logs.len() };
        match logs.chunks(group).flat_map(|logs| store.sync(logs)).next() {
            Some(failure) => Err(failure.error.into()),
            None => Ok(()),
        }
    };

    // Creating the files is not part of the steady state.
    round()?;
    if let Some(error) = store.maintain(0).pop() {
        return Err(error.into());
    }
    let started = Instant::now();
    let mut rounds = 0;
    while started.elapsed() < duration {
        round()?;
        rounds += 1;
    }
    store.close()?;
    let bytes = rounds * logs.len() * batch.bytes().len();
    Ok(bytes as f64 / 1e6 / started.elapsed().as_secs_f64())
}
