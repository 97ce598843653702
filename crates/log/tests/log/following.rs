//! A log as a copy of another: copying, gaps, and cutting its end off.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use anabranch_log::*;
use anabranch_record::*;

use crate::support::*;

fn in_epoch(epoch: i32) -> AppendContext {
    AppendContext { leader_epoch: LeaderEpoch(epoch), ..at(0) }
}

pub(crate) fn copy(leader: &Log, follower: &Log) {
    while follower.log_end_offset() < leader.log_end_offset() {
        let from = follower.log_end_offset();
        let read = leader.read(from, Offset::MAX, 5000, true).unwrap();
        follower.append_as_follower(&read.bytes, &leader.epochs_between(from, read.next_offset), 0).unwrap();
    }
}

fn cut(store: &Store, log: &Arc<Log>, offset: i64) {
    store.truncate(&[(log.clone(), Offset(offset))]);
}

#[test]
fn whatever_is_cut_and_written_again_is_what_comes_back_after_a_power_failure() {
    let options = StoreOptions { journal_min_logs: 1, ..StoreOptions::default() };
    for seed in 0..150 {
        let mut disk = MemoryDisk::new();
        let mut random = fastrand::Rng::with_seed(seed);
        let mut store = open_with(&disk, options);
        let segment_bytes = random.choice([20_000, 1 << 30]).unwrap();
        let mut expected: Vec<Stored> = Vec::new();
        for step in 0..40 {
            let log = store.log(id(0), "topic", segments_of(segment_bytes));
            match random.u8(..8) {
                0..4 => {
                    for _ in 0..random.usize(..30) {
                        let value = vec![step as u8; random.usize(..6000)];
                        log.append(&[keyed("k", Some(&value), None)], in_epoch(step)).remove(0).unwrap();
                        expected.push((expected.len() as i64, Some(b"k".to_vec()), Some(value)));
                        sync_all(&store);
                    }
                }
                4 => maintain(&store, i64::from(step) * 60_000),
                5 | 6 => {
                    expected.truncate(random.usize(..=expected.len()));
                    cut(&store, &log, expected.len() as i64);
                }
                _ => {
                    disk = disk.after_partial_power_loss(|choices| random.usize(..choices));
                    store = open_with(&disk, options);
                }
            }
            let log = store.log(id(0), "topic", segments_of(segment_bytes));
            assert!(contents(&log) == expected, "seed {seed}, step {step}");
            let last_step = expected.last().and_then(|(.., value)| value.as_ref()?.first().copied());
            assert!(last_step.is_none_or(|step| log.latest_epoch() == Some(LeaderEpoch(step.into()))));
        }
    }
}

#[test]
fn a_crash_at_any_step_of_a_cut_leaves_a_log_between_the_old_one_and_the_new() {
    for steps in 0.. {
        let disk = MemoryDisk::new();
        let store = open(&disk);
        let log = store.log(id(0), "topic", segments_of(10_000));
        for _ in 0..12 {
            try_append(&log, sized(3000)).unwrap();
        }
        maintain(&store, 0);
        let whole = contents(&log);
        disk.halt_after(steps);
        cut(&store, &log, 4);
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let left = contents(&crate::support::log(
                &open(&disk.after_partial_power_loss(|n| random.usize(..n))),
                0,
            ));
            assert!(left.len() >= 4 && whole.starts_with(&left), "after {steps} steps");
            assert!(left.len() == 4 || log.offline_reason().is_some());
        }
        if log.offline_reason().is_none() {
            return;
        }
    }
}

#[test]
fn a_batch_that_was_cut_is_written_again_and_one_that_was_kept_is_not() {
    let store = open(&MemoryDisk::new());
    let log = log(&store, 0);
    let send = |sequence| try_append(&log, keyed("k", None, stamp(1, 0, sequence))).unwrap().duplicate;
    assert_eq!([0, 1, 2].map(send), [false; 3]);
    cut(&store, &log, 1);
    assert_eq!([0, 1, 2].map(send), [true, false, false]);
}

#[test]
fn a_cut_below_the_high_watermark_takes_the_log_offline() {
    let store = open(&MemoryDisk::new());
    let log = log(&store, 0);
    fill(&log, 3, 10);
    cut(&store, &log, 2);
    assert!(log.offline_reason().unwrap().contains("took for committed"));
}

/// A compacted log, whose first producer has no batch left and whose second epoch has lost its first record.
fn compacted(store: &Store) -> Arc<Log> {
    let config =
        LogConfig { compact: true, min_cleanable_dirty_ratio: 0.0, delete_retention_ms: 0, ..segments_of(1) };
    let leader = store.log(id(0), "table", config);
    leader.set_replicated_offset(Offset(3));
    for (epoch, key, value, stamp) in [
        (0, "a", Some(&b"1"[..]), stamp(7, 0, 0)),
        (0, "b", Some(b"1"), None),
        (1, "a", Some(b"2"), None),
        (1, "a", None, None),
        (1, "c", None, None),
    ] {
        leader.append(&[keyed(key, value, stamp)], in_epoch(epoch)).remove(0).unwrap();
    }
    leader.set_high_watermark(leader.log_end_offset());
    maintain(store, 1);
    leader
}

#[test]
fn a_copy_of_a_compacted_log_has_its_epochs_and_producers_and_counts_only_after_a_checkpoint() {
    let leader = compacted(&open(&MemoryDisk::new()));
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let follower = log(&store, 0);
    copy(&leader, &follower);
    follower.merge_producer_snapshot(&leader.producer_snapshot().1).unwrap();
    sync_all(&store);
    assert!(follower.awaits_checkpoint() && offsets(&log(&open(&disk.after_power_loss()), 0)).is_empty());
    maintain(&store, 0);
    assert!(!follower.awaits_checkpoint());

    let follower = log(&open(&disk.after_power_loss()), 0);
    assert_eq!(offsets(&follower), [1, 3, 4]);
    assert_eq!(follower.end_offset_for_epoch(LeaderEpoch(0)), Some((LeaderEpoch(0), Offset(2))));
    assert!(
        follower.append(&[keyed("a", Some(b"1"), stamp(7, 0, 0))], in_epoch(2)).remove(0).unwrap().duplicate
    );
}

#[test]
fn a_memory_that_comes_with_no_record_gets_its_checkpoint() {
    let leader = compacted(&open(&MemoryDisk::new()));
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let follower = log(&store, 0);
    follower.merge_producer_snapshot(&leader.producer_snapshot().1).unwrap();
    maintain(&store, 0);
    assert!(!follower.awaits_checkpoint());
    assert_eq!(log(&open(&disk.after_power_loss()), 0).producer_snapshot(), follower.producer_snapshot());
}

#[test]
fn a_tombstone_stays_until_every_replica_has_it() {
    let store = open(&MemoryDisk::new());
    let leader = compacted(&store);
    maintain(&store, 1_000_000);
    assert_eq!((offsets(&leader), leader.tombstones_removed_before()), (vec![1, 3, 4], Offset(0)));
    leader.set_replicated_offset(Offset(4));
    maintain(&store, 2_000_000);
    assert_eq!((offsets(&leader), leader.tombstones_removed_before()), (vec![1, 4], Offset(4)));
}

#[test]
fn an_empty_log_can_begin_where_its_leader_starts() {
    let leader = log(&open(&MemoryDisk::new()), 0);
    let disk = MemoryDisk::new();
    fill(&leader, 5, 10);
    let store = open(&disk);
    let follower = log(&store, 0);
    follower.start_at(Offset(3), &leader.epochs_between(Offset(0), Offset(3))).unwrap();
    maintain(&store, 0);
    copy(&leader, &follower);
    sync_all(&store);
    assert_eq!(offsets(&log(&open(&disk.after_power_loss()), 0)), [3, 4]);
}
