//! Runs the real replicas, logs, controller and coordinator in virtual time, under faults chosen by a seed.
//!
//! `net` carries messages and timers. `metadata`, `broker` and `coordinator` stand in for the services' async shells,
//! and `producer`, `transactor`, `reader` and `member` for clients. `queue` is a share group, `mirror` copies another cluster's log, and
//! `bucket` stands in for S3. `faults` breaks things, `checks` watches every step, and `world` runs one seed. Raft is left out: the metadata service here
//! is one controller whose commits are never lost.

mod auto_moves;
mod broker;
mod bucket;
mod cases;
mod checks;
mod clock;
mod coordinator;
mod faults;
mod member;
mod metadata;
mod mirror;
mod net;
mod producer;
mod queue;
mod reader;
mod scale;
mod session;
mod summary;
mod transactor;
mod world;

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use clap::Parser;

use self::summary::Summary;
use self::world::World;

/// Simulates clusters under faults, and stops at the first seed that breaks a guarantee.
#[derive(Debug, Parser)]
struct Options {
    /// How many seeds to run
    #[arg(long, default_value_t = 1000)]
    seeds: u64,
    /// The first of them
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// Run this seed alone, and print each fault and each change of the metadata
    #[arg(long, conflicts_with_all = ["seeds", "first"])]
    replay: Option<u64>,
    /// Leave the transactional producers out
    #[arg(long)]
    no_transactions: bool,
    /// Run no seed, and time the controller of a large cluster while one broker fails and returns
    #[arg(long, conflicts_with_all = ["seeds", "first", "replay", "no_transactions"])]
    scale: bool,
    /// How many brokers that cluster has
    #[arg(long, default_value_t = 100, requires = "scale", value_parser = clap::value_parser!(u16).range(3..=10_000))]
    brokers: u16,
    /// How many partitions it has, each with three replicas
    #[arg(long, default_value_t = 200_000, requires = "scale", value_parser = clap::value_parser!(u32).range(..=499_000))]
    partitions: u32,
}

/// A failure is a panic, whose message names its thread, and so its seed.
fn run(seed: u64, trace: bool, has_transactions: bool) -> Summary {
    let flag = if has_transactions { "" } else { " --no-transactions" };
    let named = thread::Builder::new().name(format!("anabranch-sim --replay {seed}{flag}"));
    let running = named
        .spawn(move || World::new(seed, trace, has_transactions).run())
        .expect("a thread can be started");
    running.join().unwrap_or_else(|_| std::process::exit(1))
}

fn main() {
    let Options { seeds, first, replay, no_transactions, scale, brokers, partitions } = Options::parse();
    if scale {
        return scale::print(&scale::run(brokers, partitions));
    }
    if let Some(seed) = replay {
        return println!("seed {seed} passed: {}", run(seed, true, !no_transactions));
    }
    let taken = AtomicU64::new(0);
    let work = || {
        let numbers = std::iter::repeat_with(|| taken.fetch_add(1, Ordering::Relaxed))
            .take_while(|taken| *taken < seeds);
        let shown = numbers.inspect(|number| {
            if number % 500 == 499 {
                eprintln!("{} of {seeds} seeds", number + 1);
            }
        });
        shown.map(|number| run(first.wrapping_add(number), false, !no_transactions)).sum::<Summary>()
    };
    let total: Summary = thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers.into_iter().map(|worker| worker.join().expect("a failure ends the process")).sum()
    });
    println!("{seeds} seeds passed: {total}");
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cases::Case;

    fn passes(seeds: std::ops::Range<u64>) -> Summary {
        let total: Summary = seeds.map(|seed| run(seed, false, true)).sum();
        assert!(!total.transactions.contains(&0), "{total}");
        assert!(total.records_read > 0 && total.mirrored_records > 0 && total.queued_records > 0, "{total}");
        assert!(total.faults > 0 && total.elections > 0 && total.batches > 0 && total.commits > 0, "{total}");
        total
    }

    #[test]
    fn the_first_seeds_keep_every_guarantee() {
        passes(0..8);
    }

    #[test]
    fn the_next_seeds_keep_every_guarantee() {
        let reached = passes(8..16).reached;
        assert!(
            reached.contains(Case::HistoryReadFromFollower) && reached.contains(Case::BalanceInterrupted)
        );
    }

    /// After a change to the simulator, a long run prints the first seed that reaches each case.
    #[test]
    fn each_pinned_seed_still_reaches_its_case_and_keeps_every_guarantee() {
        let pinned: [(u64, &[Case]); 15] = [
            (
                0,
                &[
                    Case::ReplicaMovedBack,
                    Case::ProducersWithoutRecords,
                    Case::EligibleReplicaReleased,
                    Case::ElectionHandedOver,
                    Case::SyncFailed,
                    Case::LaneReadAcrossLeaders,
                    Case::LanePassedAbortedRecords,
                ],
            ),
            (2, &[Case::PromotionAborted, Case::OlderCopyCountedOn]),
            (3, &[Case::LeaderClockAhead, Case::GroupWidened]),
            (4, &[Case::ReadFromBucket, Case::UncommittedObjectSwept, Case::CoordinatorHeld]),
            (
                7,
                &[
                    Case::GroupNarrowed,
                    Case::LaneReadFromFollower,
                    Case::ReaderSentBack,
                    Case::BalanceInterrupted,
                ],
            ),
            (9, &[Case::LastEpochDamaged]),
            (10, &[Case::MirrorOvertaken]),
            (13, &[Case::EmptyFollowerInSync]),
            (16, &[Case::LeaderConfirmedByPeers]),
            (31, &[Case::FullLeaderHandedOver]),
            (40, &[Case::QueueResumed, Case::QueueOvertaken, Case::DeadLettered]),
            (103, &[Case::RebuildInterrupted]),
            (156, &[Case::RunningSnapshotCountedOn]),
            (454, &[Case::ReplacedLeaderStopped]),
            (2681, &[Case::CutAfterCleanStop]),
        ];
        for (seed, cases) in pinned {
            let reached = run(seed, false, true).reached;
            for &case in cases {
                assert!(reached.contains(case), "seed {seed} no longer reaches {case:?}");
            }
        }
    }

    #[test]
    fn a_seed_replays_exactly() {
        assert_eq!(run(16, false, true), run(16, false, true));
    }
}
