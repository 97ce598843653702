//! What is cut or rebuilt is kept, until the store's owner removes it.
#![allow(clippy::unwrap_used)]

use std::path::Path;

use anabranch_log::*;
use anabranch_record::Offset;

use crate::support::*;

/// The segment files in a directory, one after the other.
fn segment_bytes(disk: &MemoryDisk, dir: &Path) -> Vec<u8> {
    let read = |path: &std::path::PathBuf| disk.open(path).unwrap().read_at(0, 1 << 20).unwrap();
    files(disk, dir, ".log").iter().flat_map(read).collect()
}

/// What the only directory that is set aside holds after a power failure.
fn kept_bytes(disk: &MemoryDisk) -> Vec<u8> {
    let disk = disk.after_power_loss();
    let [dir] = &open(&disk).set_aside_dirs()[..] else { panic!("one directory is set aside") };
    let bytes = segment_bytes(&disk, &dir.path);
    assert_eq!((dir.log, dir.bytes), (id(0), bytes.len() as u64));
    bytes
}

/// Six batches of one size in three segments, neither synced nor committed.
fn write_six(store: &Store) -> (std::sync::Arc<Log>, usize) {
    let batch_bytes = sized(100).bytes().len();
    let log = store.log(id(0), "topic", segments_of(2 * batch_bytes as u64));
    for _ in 0..6 {
        try_append(&log, sized(100)).unwrap();
    }
    (log, batch_bytes)
}

#[test]
fn a_tail_that_recovery_cuts_is_set_aside() {
    let disk = MemoryDisk::new();
    let (log, batch_bytes) = write_six(&open(&disk));
    flip_bit(&disk, &files(&disk, log.dir(), ".log")[0], batch_bytes as u64 + 80);
    let all = segment_bytes(&disk, log.dir());
    assert_eq!(offsets(&open(&disk).logs()[0]), [0]);
    assert_eq!(kept_bytes(&disk), all[batch_bytes..]);
}

#[test]
fn without_room_for_a_copy_recovery_cuts_nothing() {
    let disk = MemoryDisk::new();
    let (log, _) = write_six(&open(&disk));
    flip_bit(&disk, &files(&disk, log.dir(), ".log")[0], 80);
    let all = segment_bytes(&disk, log.dir());
    disk.set_capacity(Some(disk.used_bytes() + 100));
    let store = open(&disk);
    assert!(store.logs()[0].offline_reason().unwrap().contains("cannot be set aside"));
    assert_eq!(store.available_bytes().unwrap(), 100);

    disk.fill_up();
    store.set_aside(id(0)).unwrap();
    assert_eq!(kept_bytes(&disk), all);
}

#[test]
fn a_truncated_tail_is_set_aside_if_there_is_room() {
    for is_full in [false, true] {
        let disk = MemoryDisk::new();
        let store = open(&disk);
        let (log, batch_bytes) = write_six(&store);
        let all = segment_bytes(&disk, log.dir());
        if is_full {
            disk.fill_up();
        }
        store.truncate(&[(log.clone(), Offset(3))]);
        assert_eq!(offsets(&log), [0, 1, 2]);
        if is_full {
            assert_eq!(open(&disk).set_aside_dirs(), []);
        } else {
            assert_eq!(kept_bytes(&disk), all[3 * batch_bytes..]);
        }
    }
}

#[test]
fn a_crash_at_any_step_of_setting_a_log_aside_keeps_its_records() {
    for steps in 0.. {
        let disk = MemoryDisk::new();
        let store = open(&disk);
        let (log, _) = write_six(&store);
        maintain(&store, 0);
        let all = segment_bytes(&disk, log.dir());
        disk.halt_after(steps);
        let outcome = store.set_aside(id(0));

        for disk in [disk.after_kill(), disk.after_power_loss()] {
            let store = open(&disk);
            assert!(outcome.is_err() || store.logs().is_empty());
            store.set_aside(id(0)).unwrap();
            assert_eq!(kept_bytes(&disk), all, "after {steps} steps");
        }
        if outcome.is_ok() {
            return;
        }
    }
}

#[test]
fn a_partition_keeps_its_newest_directory_and_the_three_largest_until_they_are_removed() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    for batches in [9, 2, 8, 3, 7, 1] {
        fill(&log(&store, 0), batches, 10);
        store.set_aside(id(0)).unwrap();
    }
    let store = open(&disk);
    let dirs = store.set_aside_dirs();
    let batch_bytes = sized(10).bytes().len() as u64;
    assert_eq!(dirs.iter().map(|dir| dir.bytes / batch_bytes).collect::<Vec<_>>(), [9, 8, 7, 1]);

    dirs.iter().for_each(|dir| store.remove_set_aside(dir).unwrap());
    assert_eq!(store.set_aside_dirs(), []);
    assert_eq!(open(&disk.after_power_loss()).set_aside_dirs(), []);
}
