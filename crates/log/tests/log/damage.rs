//! Flipped bits and missing files, in each kind of file.

use std::io::IoSlice;
use std::path::PathBuf;
use std::sync::Arc;

use anabranch_log::*;
use anabranch_record::{LeaderEpoch, Offset};

use crate::support::*;

/// A closed store with two logs. The first has gaps, from compaction.
fn closed_store(batches: usize, value_bytes: usize) -> (MemoryDisk, Arc<Log>, Vec<Stored>) {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let first = store.log(id(0), "topic", LogConfig { compact: true, segment_ms: 1, ..segments_of(1 << 30) });
    for n in 0..batches {
        append(&first, keyed(&if n % 2 == 0 { n } else { 1 }.to_string(), Some(&vec![1; value_bytes]), None));
    }
    maintain(&store, 1);
    fill(&first, 2, value_bytes);
    fill(&log(&store, 1), 2, 1);
    let all = contents(&first);
    store.close().expect("a clean close");
    (disk, first, all)
}

#[test]
fn any_flipped_bit_in_a_segment_takes_only_that_log_offline() {
    let (disk, log, _) = closed_store(6, 1);
    let segments = files(&disk, log.dir(), ".log");
    assert_eq!(segments.len(), 2);
    for path in segments {
        for position in 0..size_of(&disk, &path) {
            let disk = disk.after_kill();
            flip_bit(&disk, &path, position);
            let logs = open(&disk).logs();
            assert_names(try_contents(&logs[0]).unwrap_err(), &path);
            assert!(matches!(try_append(&logs[0], sized(1)), Err(AppendError::Offline(_))));
            assert_eq!(offsets(&logs[1]), [0, 1]);
        }
    }
}

#[test]
fn a_changed_leader_epoch_beyond_the_checkpoint_is_cut_and_never_believed() {
    let epochs = [1, 1, 3, 4, 4];
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let log = log(&store, 0);
    for epoch in epochs {
        log.append(&[sized(1)], AppendContext { leader_epoch: LeaderEpoch(epoch), ..at(0) })
            .remove(0)
            .unwrap();
    }
    sync_all(&store);
    let epochs_in = |log: &Log| -> Vec<_> {
        offsets(log).into_iter().map(|offset| log.epoch_for_offset(Offset(offset)).unwrap().0).collect()
    };
    assert_eq!(epochs_in(&open(&disk.after_power_loss()).logs()[0]), epochs);

    let path = &files(&disk, log.dir(), ".log")[0];
    let batch_bytes = sized(1).bytes().len();
    for (batch, wrong) in (0..epochs.len()).flat_map(|batch| (0..6_i32).map(move |epoch| (batch, epoch))) {
        let disk = disk.after_power_loss();
        let position = (batch * batch_bytes + 12) as u64;
        disk.open(path).unwrap().write_at(position, &mut [IoSlice::new(&wrong.to_be_bytes())]).unwrap();
        let store = open(&disk);
        let kept = if wrong == epochs[batch] { epochs.len() } else { batch };
        assert_eq!(epochs_in(&store.logs()[0]), epochs[..kept]);
        assert_eq!(store.may_be_truncated(id(0)), kept < epochs.len());
    }

    store.close().unwrap();
    assert_eq!(files(&disk, log.dir(), ".epoch"), [] as [PathBuf; 0]);
}

#[test]
fn the_scrub_finds_damage_at_its_own_pace() {
    let (disk, log, _) = closed_store(80, 100_000);
    let path = &files(&disk, log.dir(), ".log")[1];
    flip_bit(&disk, path, 500);
    let store = open_with(&disk, StoreOptions { scrub_bytes_per_second: 1 << 20, ..StoreOptions::default() });
    let seconds = (0..10).find(|second| !store.maintain(second * 1000).is_empty());
    assert!(matches!(seconds, Some(3..=5)), "{seconds:?}");
    assert_names(store.logs()[0].offline_reason().unwrap(), path);
}

#[test]
fn a_damaged_or_missing_index_is_rebuilt() {
    let (disk, log, all) = closed_store(20, 5000);
    let path = &files(&disk, log.dir(), ".index")[0];
    let read = |disk: &MemoryDisk| disk.open(path).unwrap().read_at(0, 1 << 20).unwrap();
    let original = read(&disk);
    // The last entry is in the checkpoint too, and so is never read.
    for position in (0..original.len() as u64 - 32).map(Some).chain([None]) {
        let disk = disk.after_kill();
        match position {
            Some(position) => flip_bit(&disk, path, position),
            None => disk.remove_file(path).unwrap(),
        }
        let log = &open(&disk).logs()[0];
        all.iter().for_each(|record| assert_eq!(log.timestamp_at(Offset(record.0)), Ok(Some(0))));
        assert_eq!(read(&disk), original);
    }
}

#[test]
fn one_damaged_copy_of_the_checkpoint_is_repaired_and_two_are_refused() {
    let (disk, _, all) = closed_store(6, 1);
    let [a, b] = [".a", ".b"].map(|copy| files(&disk, DIR, copy).remove(0));
    for (position, (first, second)) in (0..400).zip([(&a, &b), (&b, &a), (&b, &a)].into_iter().cycle()) {
        let disk = disk.after_kill();
        flip_bit(&disk, first, position);
        let both = disk.after_kill();
        maintain(&open(&disk), 0);
        flip_bit(&disk, second, position);
        assert_eq!(contents(&open(&disk).logs()[0]), all);

        flip_bit(&both, second, position);
        assert_names(Store::open(Arc::new(both), DIR, StoreOptions::default()).unwrap_err(), &a);
    }
}

#[test]
fn a_flipped_bit_in_the_journal_is_never_passed_over() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    for _ in 0..2 {
        (0..2).for_each(|partition| fill(&log(&store, partition), 1, 1));
        sync_all(&store);
    }
    let path = &files(&disk, DIR, ".journal")[0];
    // The power failure takes the sync marks, so damage to the second and last frame looks like a torn one.
    for position in 0..size_of(&disk, path) / 2 {
        let disk = disk.after_power_loss();
        flip_bit(&disk, path, position);
        match Store::open(Arc::new(disk), DIR, StoreOptions::default()) {
            Err(error) => assert_names(error, path),
            Ok(store) => {
                let (offline, online): (Vec<_>, _) =
                    store.logs().into_iter().partition(|l| l.offline_reason().is_some());
                assert_eq!((offline.len(), offsets(&online[0])), (1, vec![0, 1]));
            }
        }
    }
}

#[test]
fn a_missing_segment_or_directory_is_not_taken_for_an_empty_log() {
    let (disk, log, _) = closed_store(6, 1);
    let paths = files(&disk, log.dir(), "");
    paths.iter().for_each(|path| disk.remove_file(path).unwrap());
    assert_names(open(&disk).logs()[0].offline_reason().unwrap(), &paths[0]);

    disk.remove_dir(log.dir()).unwrap();
    let store = open(&disk);
    assert_names(store.logs()[0].offline_reason().unwrap(), log.dir());
    store.delete(id(0)).unwrap();
    assert_eq!(open(&disk.after_power_loss()).logs().len(), 1);
}
