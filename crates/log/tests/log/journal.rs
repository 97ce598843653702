//! Version 2 of the journal, whose files are used again.
#![allow(clippy::unwrap_used)]

use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anabranch_log::*;

use crate::support::*;

const SALT: u64 = 0x5A17;
const BLOCK: u64 = 4096;
const SAMPLE: &[u8] = include_bytes!("../journal-2");

fn open_with_salt(disk: &MemoryDisk, salt: u64) -> Arc<Store> {
    let options =
        StoreOptions { journal_file_bytes: 4 * BLOCK, write_behind_bytes: 1, ..StoreOptions::default() };
    let store = open_with(disk, options);
    store.use_journal_version_2(salt);
    store
}

/// Each is a frame of one block.
fn sync_records(store: &Store, count: usize) {
    for _ in 0..count {
        fill(&log(store, 0), 1, 10);
        sync_all(store);
    }
}

fn journal(disk: &MemoryDisk) -> PathBuf {
    files(disk, DIR, ".journal").pop().unwrap()
}

fn read(disk: &MemoryDisk, path: &Path) -> Vec<u8> {
    disk.open(path).unwrap().read_at(0, 1 << 20).unwrap()
}

fn overwrite(disk: &MemoryDisk, path: &Path, position: u64, bytes: &[u8]) {
    disk.open(path).unwrap().write_at(position, &mut [IoSlice::new(bytes)]).unwrap();
}

/// How many records a recovery finds, and whether it suspects that there were more.
fn recovered(disk: &MemoryDisk) -> (usize, bool) {
    let store = open(disk);
    (offsets(&log(&store, 0)).len(), store.may_be_truncated(id(0)))
}

/// After two trims of 6 frames each, the third file has the blocks of the first, and `frames` of its own.
fn with_reused_file(salt: u64, frames: usize) -> (MemoryDisk, Arc<Store>) {
    let disk = MemoryDisk::new();
    let store = open_with_salt(&disk, salt);
    for _ in 0..2 {
        sync_records(&store, 6);
        assert!(store.trim_journal().is_empty());
    }
    assert_eq!(files(&disk, DIR, ".journal").len(), 1);
    assert!(size_of(&disk, &journal(&disk)) >= 6 * BLOCK);
    sync_records(&store, frames);
    (disk, store)
}

#[test]
fn it_is_written_and_read_as_it_always_was() {
    let disk = MemoryDisk::new();
    sync_records(&open_with_salt(&disk, SALT), 1);
    if let Some(path) = std::env::var_os("WRITE_JOURNAL_SAMPLE") {
        std::fs::write(path, read(&disk, &journal(&disk))).unwrap();
    }
    assert!(read(&disk, &journal(&disk)) == SAMPLE, "the file differs, so JOURNAL_VERSION must go up");
    assert_eq!(recovered(&disk.after_power_loss()), (1, false));
}

#[test]
fn the_frames_of_a_files_last_use_are_neither_replayed_nor_taken_for_a_torn_one() {
    let (disk, _store) = with_reused_file(SALT, 2);
    assert_eq!(recovered(&disk.after_power_loss()), (14, false));
}

#[test]
fn a_reused_file_that_got_no_frame_is_empty() {
    let (disk, _store) = with_reused_file(SALT, 0);
    assert_eq!(recovered(&disk.after_power_loss()), (12, false));
}

#[test]
fn a_last_frame_with_only_some_of_its_sectors_is_torn() {
    let (disk, store) = with_reused_file(SALT, 2);
    let path = journal(&disk);
    let old = read(&disk, &path);
    fill(&log(&store, 0), 1, 3000);
    sync_all(&store);
    for lost_sectors in 1..=u8::MAX {
        let disk = disk.after_power_loss();
        for sector in (0..8).filter(|sector| lost_sectors >> sector & 1 == 1) {
            let position = 2 * BLOCK + 512 * sector;
            overwrite(&disk, &path, position, &old[position as usize..][..512]);
        }
        // The last sector holds only the copy of the header, and with that and the first gone there is no trace.
        let expected = if lost_sectors == 0x80 { (15, false) } else { (14, lost_sectors & 0x81 != 0x81) };
        assert_eq!(recovered(&disk), expected, "{lost_sectors:08b}");
    }
}

#[test]
fn a_lost_frame_before_the_last_is_damage() {
    let (disk, _store) = with_reused_file(SALT, 2);
    let path = journal(&disk);
    let disk = disk.after_power_loss();
    overwrite(&disk, &path, 0, &[0; BLOCK as usize]);
    assert_names(Store::open(Arc::new(disk), DIR, options()).unwrap_err(), &path);
}

#[test]
fn no_flipped_bit_loses_a_record_unnoticed() {
    let (disk, _store) = with_reused_file(SALT, 2);
    let path = journal(&disk);
    for position in (0..250).chain(BLOCK - 60..BLOCK + 250) {
        let disk = disk.after_power_loss();
        flip_bit(&disk, &path, position);
        match Store::open(Arc::new(disk), DIR, options()) {
            Err(error) => assert_names(error, &path),
            Ok(store) => {
                let log = log(&store, 0);
                let is_noticed = log.offline_reason().is_some() || store.may_be_truncated(id(0));
                assert!(is_noticed || offsets(&log).len() == 14, "at byte {position}");
            }
        }
    }
}

#[test]
fn a_frame_with_another_salt_is_not_replayed() {
    let (forged, _store) = with_reused_file(1, 2);
    let disk = with_reused_file(SALT, 1).0.after_power_loss();
    let path = journal(&disk);
    overwrite(&disk, &path, BLOCK, &read(&forged, &path)[BLOCK as usize..]);
    assert_eq!(recovered(&disk), (13, false));
}

#[test]
fn an_idle_store_keeps_no_record_in_a_spare_file() {
    let (disk, store) = with_reused_file(SALT, 2);
    maintain(&store, 0);
    assert_eq!(size_of(&disk, &files(&disk, DIR, ".spare")[0]), 2 * BLOCK);
    let killed = disk.after_kill();
    drop(open(&killed));
    maintain(&store, 60_000);
    assert!(files(&disk, DIR, ".journal").is_empty());
    assert!(files(&disk, DIR, ".spare").is_empty() && files(&killed, DIR, ".spare").is_empty());
}

#[test]
fn a_trim_keeps_the_entries_of_a_log_whose_flush_failed() {
    let disk = MemoryDisk::new();
    let store = open_with_salt(&disk, SALT);
    sync_records(&store, 6);
    disk.fail_next_sync(".log");
    assert_eq!(store.trim_journal().len(), 1);
    assert_eq!(recovered(&disk.after_power_loss()), (6, false));
}

#[test]
fn the_files_that_recovery_found_stay_until_a_checkpoint_has_their_leader_epochs() {
    let disk = MemoryDisk::new();
    let store = open_with_salt(&disk, SALT);
    sync_records(&store, 1);
    let disk = disk.after_power_loss();
    let store = open_with_salt(&disk, SALT);
    for _ in 0..6 {
        fill(&log(&store, 1), 1, 10);
        sync_all(&store);
    }
    assert!(store.trim_journal().is_empty());
    assert_eq!(recovered(&disk.after_power_loss()), (1, false));
    maintain(&store, 0);
    sync_records(&store, 6);
    assert!(store.is_journal_due_for_trim());
}

#[test]
fn starting_writeback_makes_nothing_durable_and_spares_no_flush() {
    let disk = MemoryDisk::new();
    let store = open_with(&disk, StoreOptions { write_behind_bytes: 8000, ..StoreOptions::default() });
    let log = log(&store, 0);
    let due = || [log.is_due_for_writeback(), log.is_due_for_flush()];
    fill(&log, 1, 500);
    assert_eq!(due(), [false, false]);
    fill(&log, 1, 500);
    assert_eq!(due(), [true, false]);
    fill(&log, 1, 7000);
    assert_eq!(due(), [true, true]);
    log.start_writeback();
    assert_eq!(due(), [false, false]);
    assert_eq!(log.synced_offset().0, 0);
    sync_all(&store);
    assert_eq!(recovered(&disk.after_power_loss()), (3, false));
}
