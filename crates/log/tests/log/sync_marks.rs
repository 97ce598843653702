//! Telling damage to synced records from a write that never finished.
#![allow(clippy::unwrap_used)]

use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anabranch_log::*;
use anabranch_record::{Offset, crc32c};

use crate::support::*;

const MARKS: &str = "/store/synced";

fn segment(disk: &MemoryDisk, log: &Log) -> PathBuf {
    files(disk, log.dir(), ".log").remove(0)
}

fn read(disk: &MemoryDisk, path: impl AsRef<Path>) -> Vec<u8> {
    disk.open(path.as_ref()).unwrap().read_at(0, 1 << 20).unwrap()
}

fn overwrite(disk: &MemoryDisk, path: impl AsRef<Path>, bytes: &[u8]) {
    disk.create(path.as_ref()).unwrap().write_at(0, &mut [IoSlice::new(bytes)]).unwrap();
}

/// Appends three batches and syncs them in place. They are not committed, so they can be cut.
fn synced_log(store: &Store) -> Arc<Log> {
    let log = log(store, 0);
    for _ in 0..3 {
        try_append(&log, sized(10)).unwrap();
    }
    sync_all(store);
    log
}

#[test]
fn a_flipped_bit_in_synced_records_takes_the_log_offline_and_nothing_is_cut() {
    let disk = MemoryDisk::new();
    let log = synced_log(&open(&disk));
    let path = segment(&disk, &log);
    for position in 0..log.size_bytes() {
        let disk = disk.after_kill();
        flip_bit(&disk, &path, position);
        let store = open(&disk);
        assert_names(store.logs()[0].offline_reason().unwrap(), &path);
        assert_eq!(size_of(&disk, &path), log.size_bytes());
    }
}

#[test]
fn the_log_stays_offline_through_checkpoints_and_restarts_until_the_marks_are_removed() {
    let disk = MemoryDisk::new();
    let damaged = synced_log(&open(&disk));
    flip_bit(&disk, &segment(&disk, &damaged), damaged.size_bytes() / 2);
    for _ in 0..3 {
        let store = open(&disk);
        assert_names(store.logs()[0].offline_reason().unwrap(), Path::new(MARKS));
        fill(&log(&store, 1), 1, 1);
        store.close().unwrap();
    }
    disk.remove_file(Path::new(MARKS)).unwrap();
    let store = open(&disk);
    assert_eq!(offsets(&store.logs()[0]), [0]);
    assert_eq!(store.set_aside_dirs()[0].bytes, damaged.size_bytes() / 3 * 2);
}

#[test]
fn beyond_the_mark_a_hole_is_a_torn_tail() {
    let disk = MemoryDisk::new();
    let log = synced_log(&open(&disk));
    let synced_bytes = log.size_bytes();
    fill(&log, 2, 10);
    flip_bit(&disk, &segment(&disk, &log), synced_bytes + 30);
    assert_eq!(offsets(&open(&disk.after_kill()).logs()[0]), [0, 1, 2]);
}

#[test]
fn damage_to_the_last_journal_frame_is_not_taken_for_a_torn_one() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    (0..2).for_each(|partition| fill(&log(&store, partition), 1, 1));
    sync_all(&store);
    let journal = files(&disk, DIR, ".journal").remove(0);
    for position in 0..size_of(&disk, &journal) {
        // The segments still have the records, and now hold the only copy.
        let killed = disk.after_kill();
        flip_bit(&killed, &journal, position);
        assert!(open(&killed).logs().iter().all(|log| offsets(log) == [0]));
        assert!(open(&killed.after_power_loss()).logs().iter().all(|log| offsets(log) == [0]));

        // The marks have been written back, and the segments have not.
        let restarted = disk.after_power_loss();
        overwrite(&restarted, MARKS, &read(&disk, MARKS));
        flip_bit(&restarted, &journal, position);
        assert!(open(&restarted).logs().iter().all(|log| log.offline_reason().is_some()));
    }
}

#[test]
fn a_kill_at_any_step_of_another_logs_checkpoint_keeps_the_mark() {
    for steps in 0.. {
        let disk = MemoryDisk::new();
        let store = open(&disk);
        let damaged = synced_log(&store);
        let other = log(&store, 1);
        try_append(&other, sized(1)).unwrap();
        disk.halt_after(steps);
        store.truncate(&[(other.clone(), Offset(0))]);

        let disk = disk.after_kill();
        flip_bit(&disk, &segment(&disk, &damaged), 30);
        assert!(open(&disk).logs()[0].offline_reason().is_some(), "after {steps} steps");
        if other.offline_reason().is_none() {
            return;
        }
    }
}

/// A power failure can leave the old file, and so does a release that does not know it.
#[test]
fn marks_from_before_a_truncation_or_a_deletion_claim_nothing() {
    let changes: [fn(&Store, Arc<Log>); 3] = [
        |store, log| store.truncate(&[(log, Offset(0))]),
        |store, log| store.delete(log.id()).unwrap(),
        |store, log| store.set_aside(log.id()).unwrap(),
    ];
    for change in changes {
        let disk = MemoryDisk::new();
        let store = open(&disk);
        let old_log = synced_log(&store);
        let old_marks = read(&disk, MARKS);
        change(&store, old_log);
        fill(&log(&store, 0), 1, 10);
        sync_all(&store);
        assert_eq!(offsets(&open(&disk.after_kill()).logs()[0]), [0]);

        overwrite(&disk, MARKS, &old_marks);
        assert_eq!(offsets(&open(&disk.after_kill()).logs()[0]), [0]);
    }
}

#[test]
fn records_beyond_a_gap_are_not_marked_before_their_checkpoint() {
    let leader = log(&open(&MemoryDisk::new()), 0);
    fill(&leader, 3, 10);
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let after_gap = leader.read(Offset(2), Offset::MAX, 5000, true).unwrap();
    log(&store, 0).append_as_follower(&after_gap.bytes, &[], 0).unwrap();
    sync_all(&store);
    assert_eq!(offsets(&open(&disk.after_kill()).logs()[0]), []);
}

#[test]
fn a_damaged_mark_promises_nothing() {
    let disk = MemoryDisk::new();
    synced_log(&open(&disk));
    for position in 0..size_of(&disk, Path::new(MARKS)) {
        let disk = disk.after_kill();
        flip_bit(&disk, Path::new(MARKS), position);
        assert_eq!(offsets(&open(&disk).logs()[0]), [0, 1, 2]);
    }
}

#[test]
fn this_build_writes_version_1_of_the_marks_and_refuses_a_newer_one() {
    let disk = MemoryDisk::new();
    synced_log(&open(&disk));
    let mut slot = read(&disk, MARKS);
    assert!(slot == include_bytes!("../synced-1"), "{slot:02x?}");

    slot[3] = 2;
    let checksum = crc32c(&slot[..28]);
    slot[28..].copy_from_slice(&checksum.to_be_bytes());
    overwrite(&disk, MARKS, &slot);
    let error = Store::open(Arc::new(disk), DIR, StoreOptions::default()).unwrap_err();
    assert!(matches!(error, StoreError::NewerFormat { found: 2, .. }), "{error}");
    assert_names(error, Path::new(MARKS));
}
