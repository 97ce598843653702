//! A full disk, a failed sync, and few file descriptors.

use anabranch_log::*;
use anabranch_record::Offset;

use crate::support::*;

#[test]
fn a_write_that_does_not_fit_leaves_the_log_unchanged_and_usable() {
    let disk = MemoryDisk::new();
    let log = log(&open(&disk), 0);
    let batches = [0, 1, 1, 2].map(|sequence| keyed("k", Some(&[1; 100]), stamp(1, 0, sequence)));
    append(&log, batches[0].clone());
    disk.set_capacity(Some(disk.used_bytes() + 250));

    let results = log.append(&batches, at(0));
    assert!(results[0].as_ref().unwrap().duplicate);
    assert_eq!(results[1..], vec![Err(AppendError::DiskFull); 3]);
    assert_eq!((offsets(&log), offsets(&open(&disk.after_kill()).logs()[0])), (vec![0], vec![0]));

    disk.set_capacity(None);
    assert!(log.append(&batches, at(0)).iter().all(Result::is_ok));
    assert_eq!(offsets(&log), [0, 1, 2]);
}

#[test]
fn on_a_full_disk_the_store_syncs_restarts_reads_and_deletes() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let log = |store: &Store, partition| store.log(id(partition), "topic", segments_of(10_000));
    (0..2).for_each(|partition| fill(&log(&store, partition), 30, 1000));
    disk.set_capacity(Some(disk.used_bytes()));
    sync_all(&store);

    let disk = disk.after_power_loss();
    let store = open(&disk);
    assert_eq!(store.available_bytes().unwrap(), 0);
    assert_eq!(try_append(&log(&store, 2), sized(1)), Err(AppendError::DiskFull));
    assert_eq!(offsets(&log(&store, 0)).len(), 30);

    log(&store, 0).set_high_watermark(Offset(30));
    log(&store, 0).delete_records_before(Offset(20)).unwrap();
    maintain(&store, 0);
    assert!(store.available_bytes().unwrap() > 15_000);

    disk.set_capacity(Some(disk.used_bytes()));
    store.delete(id(1)).unwrap();
    fill(&log(&store, 2), 20, 1000);
    store.close().unwrap();
    assert_eq!(open(&disk).logs().iter().map(|log| offsets(log).len()).collect::<Vec<_>>(), [10, 20]);
}

#[test]
fn compaction_on_a_full_disk_changes_nothing_and_is_tried_again() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let log = store.log(id(0), "topic", LogConfig { compact: true, ..segments_of(1) });
    fill(&log, 3, 100);
    sync_all(&store);
    disk.set_capacity(Some(disk.used_bytes() + 50));
    assert!(store.maintain(0)[0].is_disk_full());
    assert_eq!((offsets(&log), store.available_bytes().unwrap()), (vec![0, 1, 2], 50));
    disk.set_capacity(None);
    maintain(&store, 60_000);
    assert_eq!(offsets(&log), [1, 2]);
}

#[test]
fn a_failed_sync_takes_its_logs_offline_for_good() {
    // One log syncs in place, and two go through the journal.
    for (failing, count) in [(".log", 1), ("07.0", 1), (DIR, 1), (".journal", 2)] {
        let disk = MemoryDisk::new();
        let store = open(&disk);
        let logs: Vec<_> = (0..count).map(|partition| log(&store, partition)).collect();
        logs.iter().for_each(|log| fill(log, 1, 1));
        disk.fail_next_sync(failing);
        for _ in 0..2 {
            assert_eq!(store.sync(&logs).len(), logs.len(), "{failing}");
        }
        for log in &logs {
            assert!(log.offline_reason().unwrap().contains(failing));
            assert_eq!(log.synced_offset(), Offset(0));
        }

        let others = [log(&store, 8), log(&store, 9)];
        others.iter().for_each(|log| fill(log, 1, 1));
        assert!(store.sync(&others).is_empty());
        assert_eq!(offsets(&log(&open(&disk.after_power_loss()), 9)), [0]);
    }
}

#[test]
fn what_a_failed_sync_left_in_the_cache_is_on_disk_after_a_restart() {
    for (failing, count) in [(".log", 1), ("07.0", 1), (DIR, 1), (".journal", 2)] {
        let disk = MemoryDisk::new();
        let store = open(&disk);
        (0..count).for_each(|partition| fill(&log(&store, partition), 2, 1));
        disk.fail_next_sync(failing);
        assert_eq!(store.sync(&store.logs()).len(), count as usize);

        let disk = disk.after_kill();
        assert!(open(&disk).logs().iter().all(|log| log.synced_offset() == Offset(2)));
        let store = open(&disk.after_power_loss());
        assert!((0..count).all(|partition| offsets(&log(&store, partition)) == [0, 1]), "{failing}");
    }
}

#[test]
fn a_checkpoint_whose_sync_failed_is_on_disk_before_recovery_acts_on_it() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    fill(&store.log(id(0), "topic", LogConfig { compact: true, ..segments_of(1) }), 3, 100);
    sync_all(&store);
    disk.fail_next_sync("checkpoint.a");
    assert_eq!(store.maintain(0).len(), 1);

    // This recovery removes the segments that the compaction replaced.
    let disk = disk.after_kill();
    assert_eq!(offsets(&open(&disk).logs()[0]), [1, 2]);
    assert_eq!(offsets(&open(&disk.after_power_loss()).logs()[0]), [1, 2]);
}

#[test]
fn after_a_failed_sync_the_bytes_read_back_and_no_later_sync_writes_them() {
    let disk = MemoryDisk::new();
    let path = std::path::Path::new("/file");
    let read = |disk: &MemoryDisk| disk.open(path).unwrap().read_at(0, 10).unwrap();
    let file = disk.create(path).unwrap();
    disk.sync_dir("/".as_ref()).unwrap();
    file.write_at(0, &mut [std::io::IoSlice::new(b"ab")]).unwrap();
    disk.fail_next_sync("");
    file.sync().unwrap_err();
    file.sync().unwrap();
    assert_eq!(read(&disk.after_kill()), b"ab");
    assert_eq!(read(&disk.after_power_loss()), [0, 0]);
    assert_eq!(read(&disk.snapshot().after_power_loss()), b"ab");
}

#[test]
fn the_journal_is_kept_for_a_log_whose_checkpoint_failed() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    (0..2).for_each(|partition| fill(&log(&store, partition), 2, 1));
    sync_all(&store);
    disk.fail_next_sync(".log");
    assert_eq!(store.maintain(0).len(), 1);
    maintain(&store, 60_000);

    let disk = disk.after_power_loss();
    let store = open(&disk);
    assert!(store.logs().iter().all(|log| offsets(log) == [0, 1]));
    maintain(&store, 0);
    assert!(files(&disk, DIR, ".journal").is_empty());
}

#[test]
fn the_journal_stays_bounded_without_checkpoints() {
    let disk = MemoryDisk::new();
    let store = open_with(&disk, StoreOptions { journal_bytes: 2000, ..StoreOptions::default() });
    for _ in 0..50 {
        (0..2).for_each(|partition| fill(&log(&store, partition), 1, 100));
        sync_all(&store);
    }
    assert!(size_of(&disk, &files(&disk, DIR, ".journal")[0]) < 5000);
    assert_eq!(offsets(&log(&open(&disk.after_power_loss()), 1)).len(), 50);
}

#[test]
fn many_logs_share_a_few_open_files() {
    let disk = MemoryDisk::new();
    let store = open_with(&disk, StoreOptions { max_open_files: 4, ..StoreOptions::default() });
    for round in 1..4 {
        (0..50).for_each(|partition| fill(&log(&store, partition), 1, 5000));
        sync_all(&store);
        maintain(&store, round * 60_000);
        assert!(store.logs().iter().all(|log| offsets(log).len() == round as usize));
        assert_eq!(disk.open_files(), 4);
    }
}
