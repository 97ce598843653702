//! Writers, a syncer, maintenance and readers at once, on real files.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::thread;

use anabranch_log::*;
use anabranch_record::*;

use crate::support::*;

/// Reads the log through while it changes. Each record's value starts with its offset.
fn follow(log: &Log, has_gaps: bool) {
    let mut from = log.log_start_offset();
    while from < log.log_end_offset() {
        let read = match log.read(from, Offset::MAX, 5000, true) {
            Err(ReadError::OutOfRange { start, .. }) if from < start => return,
            read => read.expect("a read"),
        };
        for batch in batches(&read.bytes).flatten() {
            let records = Records::decode(read.bytes.slice_ref(batch.as_bytes()), 0).expect("records");
            let (record, _) = records.read_at(0).expect("a record");
            assert!(record.offset == from || (has_gaps && record.offset > from));
            assert_eq!(record.value.map(|value| &value[..8]), Some(&record.offset.0.to_be_bytes()[..]));
            from = record.offset + 1;
        }
        from = read.next_offset;
    }
}

#[test]
fn readers_see_only_right_records_while_everything_else_runs() {
    const RECORDS: i64 = 4000;
    let dir = tempfile::tempdir().unwrap();
    let options = StoreOptions {
        max_open_files: 6,
        checkpoint_interval_ms: 3,
        journal_file_bytes: 20_000,
        write_behind_bytes: 5000,
        ..StoreOptions::default()
    };
    let store = Store::open(Arc::new(RealDisk), dir.path(), options).unwrap();
    store.use_journal_version_2(7);
    let owner = &AllowedCleanup::CompactionAndRetention;
    let kept = segments_of(40_000);
    let configs = [
        kept,
        LogConfig { retention_bytes: Some(50_000), ..kept },
        LogConfig { compact: true, ..kept },
        LogConfig { compact: true, retention_bytes: Some(50_000), ..kept },
    ];
    let logs: Vec<_> = (0..).zip(configs).map(|(n, config)| store.log(id(n), "topic", config)).collect();
    let done = AtomicBool::new(false);
    let running = || (0..).take_while(|_| !done.load(SeqCst));

    thread::scope(|scope| {
        scope.spawn(|| running().for_each(|_| sync_all(&store)));
        scope.spawn(|| {
            running()
                .for_each(|_| assert!(store.flush(&logs[..1]).is_empty() && store.trim_journal().is_empty()))
        });
        scope.spawn(|| {
            running().for_each(|now_ms| assert!(store.maintain_within(now_ms, true, owner).is_empty()))
        });
        scope.spawn(|| running().for_each(|now_ms| assert!(store.clean(now_ms, owner).is_empty())));
        scope.spawn(|| running().for_each(|_| logs.iter().for_each(|log| follow(log, log.config().compact))));
        let writer = scope.spawn(|| {
            for offset in 0..RECORDS {
                let batch = keyed(&(offset % 50).to_string(), Some(&offset.to_be_bytes().repeat(30)), None);
                logs.iter().for_each(|log| _ = append(log, batch.clone()));
            }
        });
        let written = writer.join();
        done.store(true, SeqCst);
        written.unwrap();
    });

    let before: Vec<_> = logs.iter().map(|log| contents(log)).collect();
    let reopened = Store::open(Arc::new(RealDisk), dir.path(), options).unwrap();
    assert_eq!(reopened.logs().iter().map(|log| contents(log)).collect::<Vec<_>>(), before);
    assert_eq!(before[0].len(), RECORDS as usize);
}

#[test]
fn one_append_may_hold_more_batches_than_one_system_call_takes() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(Arc::new(RealDisk), dir.path(), StoreOptions::default()).unwrap();
    let log = log(&store, 0);
    assert!(log.append(&vec![sized(1); 3000], at(0)).iter().all(Result::is_ok));
    assert_eq!(offsets(&log), Vec::from_iter(0..3000));
}

#[test]
fn enough_logs_to_be_synced_on_several_threads_are_each_synced_recovered_and_checkpointed() {
    const LOGS: u32 = 300;
    let dir = tempfile::tempdir().unwrap();
    let options = StoreOptions { max_open_files: 40, journal_max_write_bytes: 0, ..StoreOptions::default() };
    // One round ends with a checkpoint, and the others as in a kill.
    for round in 0..4 {
        let store = Store::open(Arc::new(RealDisk), dir.path(), options).unwrap();
        let logs: Vec<_> = (0..LOGS).map(|partition| log(&store, partition)).collect();
        assert!(
            logs.iter().all(|log| log.synced_offset() == Offset(round) && log.offline_reason().is_none())
        );
        logs.iter().for_each(|log| _ = append(log, sized(10)));
        assert!(store.sync(&logs).is_empty());
        assert!(logs.iter().all(|log| log.synced_offset() == Offset(round + 1)));
        if round == 2 {
            store.close().unwrap();
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn history_that_has_left_memory_is_read_whole_and_its_damage_is_found() {
    use std::os::unix::fs::FileExt;

    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(Arc::new(RealDisk), dir.path(), StoreOptions::default()).unwrap();
    let log = log(&store, 0);
    (0..40).for_each(|batch| _ = append(&log, sized(50_001 + batch)));
    sync_all(&store);
    let path = log.dir().join("00000000000000000000.log");
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    let read_cold = |from| {
        file.sync_all().unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        log.read_uncached(Offset(from), Offset::MAX, 300_000, true)
    };
    for from in 0..40 {
        assert_eq!(read_cold(from), log.read(Offset(from), Offset::MAX, 300_000, true));
    }
    file.write_at(b"?", 1_000_000).unwrap();
    assert_names(read_cold(18).unwrap_err(), &path);
}

#[test]
fn retention_and_checkpoints_go_on_while_the_cleaner_is_at_work() {
    /// Holds the cleaner up, from when it has begun a call until maintenance is done.
    struct Slow(Barrier);
    impl CleanupOwner for Slow {
        fn allowed_cleanup(&self, _: &Log) -> AllowedCleanup {
            self.0.wait();
            self.0.wait();
            AllowedCleanup::Compaction
        }
    }

    let disk = MemoryDisk::new();
    let store = open(&disk);
    let compacted = store.log(id(0), "topic", LogConfig { compact: true, ..segments_of(1) });
    let retained = store.log(id(1), "topic", LogConfig { retention_bytes: Some(1), ..segments_of(1) });
    let maintain = |now_ms| store.maintain_within(now_ms, true, &AllowedCleanup::CompactionAndRetention);
    fill(&compacted, 3, 10);
    assert!(maintain(0).is_empty());
    let slow = Slow(Barrier::new(2));
    thread::scope(|scope| {
        scope.spawn(|| assert!(store.clean(0, &slow).is_empty()));
        slow.0.wait();
        fill(&retained, 3, 10);
        let errors = maintain(60_000);
        let crashed = disk.after_power_loss();
        slow.0.wait();
        assert!(errors.is_empty());
        assert_eq!(offsets(&open(&crashed).logs()[1]), [2]);
    });
    assert_eq!(offsets(&open(&disk.after_power_loss()).logs()[0]), [1, 2]);
}
