//! Compaction, against a model and in its corners.

use std::collections::BTreeMap;

use anabranch_log::*;
use anabranch_record::*;

use crate::support::*;

pub(crate) fn compacted(segment_bytes: u64) -> LogConfig {
    LogConfig {
        compact: true,
        delete: false,
        delete_retention_ms: 1000,
        min_cleanable_dirty_ratio: 0.0,
        ..segments_of(segment_bytes)
    }
}

/// The records that a reader who replays `records` is left with.
pub(crate) fn live(records: &[Stored]) -> Vec<Stored> {
    let latest: BTreeMap<_, _> = records.iter().map(|record| (&record.1, record)).collect();
    let mut live: Vec<_> = latest.into_values().filter(|record| record.2.is_some()).cloned().collect();
    live.sort();
    live
}

#[test]
fn compaction_gives_up_rather_than_eat_the_free_space_or_delay_a_shutdown() {
    let disk = MemoryDisk::new();
    let store = open_with(&disk, StoreOptions { min_free_bytes: 1 << 20, ..StoreOptions::default() });
    let log = store.log(id(0), "topic", compacted(500));
    fill(&log, 20, 100);
    disk.set_capacity(Some(disk.used_bytes() + (1 << 20)));
    assert!(store.maintain(0).iter().any(StoreError::is_disk_full));
    assert_eq!(offsets(&log).len(), 20);

    disk.set_capacity(None);
    maintain(&store, 60_000);
    let left = offsets(&log).len();
    assert!(left < 20);
    fill(&log, 20, 100);
    store.stop_cleaner();
    store.maintain(120_000);
    assert_eq!(offsets(&log).len(), left + 20);
}

#[test]
fn compaction_keeps_each_keys_last_record_and_in_the_end_nothing_else() {
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let options = StoreOptions { compaction_map_bytes: rng.usize(1..3000), ..StoreOptions::default() };
        let config = LogConfig { segment_ms: 5000, ..compacted(rng.u64(200..20_000)) };
        let mut disk = MemoryDisk::new();
        let mut store = open_with(&disk, options);
        let mut model = Vec::<Stored>::new();
        let mut now_ms = 0;
        for _ in 0..150 {
            let log = store.log(id(0), "topic", config);
            let mut builder = BatchBuilder::with_capacity(0);
            for _ in 0..rng.usize(1..6) {
                let key = vec![rng.u8(..40)];
                let value = (rng.u8(..5) > 0).then(|| vec![rng.u8(..); rng.usize(..300)]);
                builder.push(now_ms, Some(&key), value.as_deref(), &[]);
                model.push((model.len() as i64, Some(key), value));
            }
            append(&log, seal(builder, Compression::ALL[rng.usize(..5)], None));
            if rng.u8(..8) == 0 {
                now_ms += rng.i64(0..800);
                maintain(&store, now_ms);
                let found = contents(&log);
                assert!(found.iter().all(|record| *record == model[record.0 as usize]), "seed {seed}");
                assert_eq!(live(&found), live(&model), "seed {seed}");
            }
            if rng.u8(..30) == 0 {
                disk = disk.after_kill();
                store = open_with(&disk, options);
            }
        }
        let log = store.log(id(0), "topic", config);
        model.push((
            append(&log, keyed("end", Some(b""), None)).base_offset.0,
            Some(b"end".into()),
            Some(vec![]),
        ));
        (1..160).for_each(|step| maintain(&store, now_ms + step * 5000));
        assert_eq!(contents(&log), live(&model), "seed {seed}");
        let on_disk: u64 = files(&disk, log.dir(), ".log").iter().map(|path| size_of(&disk, path)).sum();
        assert_eq!(on_disk, log.size_bytes());
    }
}

#[test]
fn a_tombstone_stays_for_its_retention_even_across_a_restart() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let log = store.log(id(0), "topic", compacted(1));
    for (key, value) in [("a", Some(&b"1"[..])), ("a", None), ("b", Some(b"2"))] {
        append(&log, keyed(key, value, None));
    }
    maintain(&store, 50_000);

    let store = open(&disk.after_power_loss());
    let log = store.log(id(0), "topic", compacted(1));
    maintain(&store, 50_999);
    assert_eq!((offsets(&log), log.timestamp_at(Offset(0))), (vec![1, 2], Ok(Some(0))));
    maintain(&store, 51_000);
    assert_eq!((offsets(&log), log.log_start_offset()), (vec![2], Offset(0)));
}

#[test]
fn the_last_record_stays_so_that_readers_reach_the_end() {
    let store = open(&MemoryDisk::new());
    let log = store.log(id(0), "topic", LogConfig { max_compaction_lag_ms: 10, ..compacted(1 << 20) });
    ["a", "b"].into_iter().for_each(|key| _ = append(&log, keyed(key, None, None)));
    [10, 5000].into_iter().for_each(|now_ms| maintain(&store, now_ms));
    assert_eq!(offsets(&log), [1]);
}

#[test]
fn a_thinned_batch_keeps_its_header() {
    let store = open(&MemoryDisk::new());
    let log = store.log(id(0), "topic", compacted(1));
    let mut builder = BatchBuilder::with_capacity(0);
    [b"a", b"b", b"a"].into_iter().for_each(|key| builder.push(0, Some(key), Some(b"v"), &[]));
    append(&log, seal(builder, Compression::Gzip, stamp(3, 2, 0)));
    ["a", "c"].into_iter().for_each(|key| _ = append(&log, keyed(key, Some(b"v"), None)));
    maintain(&store, 0);

    assert_eq!(offsets(&log), [1, 3, 4]);
    let header = BatchHeader::parse(&log.read(Offset(0), Offset::MAX, 0, true).unwrap().bytes).unwrap();
    assert_eq!((header.base_offset, header.last_offset(), header.record_count), (Offset(0), Offset(2), 1));
    assert_eq!((header.producer(), header.leader_epoch), (stamp(3, 2, 0), LeaderEpoch(0)));
    assert_eq!(header.compression(), Ok(Compression::Gzip));
}

#[test]
fn compaction_waits_for_the_high_watermark_the_minimum_lag_and_the_dirty_ratio() {
    let store = open(&MemoryDisk::new());
    let config = LogConfig { min_compaction_lag_ms: 100, ..compacted(1) };
    let log = store.log(id(0), "topic", config);
    (0..5).for_each(|_| drop(try_append(&log, sized(1))));
    log.set_high_watermark(Offset(3));
    maintain(&store, 99);
    assert_eq!(offsets(&log), [0, 1, 2, 3, 4]);
    maintain(&store, 100);
    assert_eq!(offsets(&log), [2, 3, 4]);

    log.set_high_watermark(Offset(5));
    for (min_cleanable_dirty_ratio, left) in [(0.6, &[2, 3, 4][..]), (0.5, &[3, 4])] {
        log.set_config(LogConfig { min_cleanable_dirty_ratio, ..config });
        maintain(&store, 200);
        assert_eq!(offsets(&log), left);
    }
}

#[test]
fn a_backlog_among_many_quiet_logs_is_worked_off_in_every_call() {
    let options = StoreOptions { compaction_bytes_per_call: 1, ..StoreOptions::default() };
    let store = open_with(&MemoryDisk::new(), options);
    let logs: Vec<_> = (0..5000).map(|partition| store.log(id(partition), "topic", segments_of(1))).collect();
    let backlog = &logs[600..605];
    backlog.iter().for_each(|log| fill(log, 5, 1));
    maintain(&store, 0);

    backlog.iter().for_each(|log| log.set_config(compacted(1)));
    for calls in 1..=5 {
        maintain(&store, 1);
        assert_eq!(backlog.iter().filter(|log| offsets(log).len() < 5).count(), calls);
    }
}
