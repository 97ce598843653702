//! Retention, deleting records, deleting logs, and the cost of idle logs.

use anabranch_log::*;
use anabranch_record::*;

use crate::support::*;

#[test]
fn old_segments_go_but_none_past_the_high_watermark() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let log = store.log(id(0), "topic", LogConfig { retention_ms: Some(1000), ..segments_of(1) });
    (0..4).for_each(|_| drop(try_append(&log, sized(10))));
    log.set_high_watermark(Offset(2));
    maintain(&store, 0);
    maintain(&store, 1000);
    assert_eq!(offsets(&log), [0, 1, 2, 3]);
    maintain(&store, 1001);
    assert_eq!(offsets(&log), [2, 3]);

    log.set_high_watermark(Offset(4));
    maintain(&store, 1002);
    assert_eq!((log.size_bytes(), files(&disk, log.dir(), ".log").len()), (0, 0));
    let log = &open(&disk.after_power_loss()).logs()[0];
    assert_eq!(log.log_start_offset(), Offset(4));
    assert_eq!(append(log, sized(1)).base_offset, Offset(4));
}

const DAY_MS: i64 = 86_400_000;

#[test]
fn records_with_old_timestamps_stay_for_five_minutes_or_a_shorter_retention() {
    for (retention_ms, stay_ms) in [(7 * DAY_MS, 300_000), (1000, 1000)] {
        let store = open(&MemoryDisk::new());
        let log = store.log(id(0), "topic", LogConfig { retention_ms: Some(retention_ms), ..segments_of(1) });
        maintain(&store, 0);
        let arrival_ms = 30 * DAY_MS;
        log.append(&[sized(10)], at(arrival_ms)).remove(0).unwrap();
        log.set_high_watermark(Offset(1));
        maintain(&store, arrival_ms + stay_ms - 1);
        assert_eq!(offsets(&log), [0]);
        maintain(&store, arrival_ms + stay_ms);
        assert_eq!(offsets(&log), []);
    }
}

#[test]
fn after_a_start_nothing_goes_for_its_age_until_a_wrong_clock_has_had_time_to_be_set() {
    let disk = MemoryDisk::new();
    fill(&log(&open(&disk), 0), 1, 1);
    let store = open(&disk);
    let log = store.log(id(0), "topic", LogConfig::default());
    log.set_high_watermark(Offset(1));
    for (since_start_ms, left) in [(0, 1), (299_999, 1), (300_000, 0)] {
        maintain(&store, 8 * DAY_MS + since_start_ms);
        assert_eq!(offsets(&log).len(), left);
    }
}

#[test]
fn only_what_the_owner_allows_is_removed_and_nothing_by_a_clock_that_is_not_trusted() {
    let size = sized(1).bytes().len() as u64;
    let left = |config: LogConfig, trusts_clock, cleaning| {
        let store = open(&MemoryDisk::new());
        let log = store.log(id(0), "topic", config);
        maintain(&store, 0);
        fill(&log, 3, 1);
        assert!(store.maintain_within(8 * DAY_MS, trusts_clock, &cleaning).is_empty());
        assert!(!trusts_clock || store.clean(8 * DAY_MS, &cleaning).is_empty());
        offsets(&log).len()
    };
    let by_age = LogConfig { retention_ms: Some(DAY_MS), ..segments_of(1) };
    let by_size = LogConfig { retention_bytes: Some(size), ..segments_of(1) };
    let by_key = LogConfig { compact: true, ..segments_of(1) };
    for (trusts_clock, cleaning, expected) in [
        (true, AllowedCleanup::CompactionAndRetention, [0, 1, 1]),
        (false, AllowedCleanup::CompactionAndRetention, [3, 1, 3]),
        (true, AllowedCleanup::Compaction, [3, 3, 1]),
        (true, AllowedCleanup::Nothing, [3, 3, 3]),
    ] {
        let found = [by_age, by_size, by_key].map(|config| left(config, trusts_clock, cleaning));
        assert_eq!(found, expected, "{trusts_clock}, {cleaning:?}");
    }
}

#[test]
fn a_producer_is_not_forgotten_by_a_clock_that_is_not_trusted() {
    let store = open(&MemoryDisk::new());
    let log = log(&store, 0);
    let batch = || keyed("k", None, stamp(1, 0, 0));
    append(&log, batch());
    store.maintain_within(8 * DAY_MS, false, &AllowedCleanup::CompactionAndRetention);
    assert!(append(&log, batch()).duplicate);
}

#[test]
fn nor_for_having_been_dated_by_a_clock_that_was_behind() {
    for has_jumped_since_maintenance in [false, true] {
        let store = open(&MemoryDisk::new());
        let log = log(&store, 0);
        if has_jumped_since_maintenance {
            maintain(&store, 8 * DAY_MS);
        } else {
            store.distrust_clock();
        }
        let batch = || keyed("k", None, stamp(1, 0, 0));
        append(&log, batch());
        maintain(&store, 8 * DAY_MS + 3_600_000);
        assert!(append(&log, batch()).duplicate);
        maintain(&store, 10 * DAY_MS);
        assert!(!append(&log, batch()).duplicate);
    }
}

#[test]
fn a_log_keeps_at_least_its_retention_bytes() {
    let store = open(&MemoryDisk::new());
    let size = sized(100).bytes().len() as u64;
    let log =
        store.log(id(0), "topic", LogConfig { retention_bytes: Some(3 * size), ..segments_of(2 * size) });
    fill(&log, 10, 100);
    maintain(&store, 0);
    assert_eq!((offsets(&log), log.size_bytes()), (vec![6, 7, 8, 9], 4 * size));
}

#[test]
fn a_segment_is_sealed_by_age() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let log = store.log(id(0), "topic", LogConfig { segment_ms: 100, ..LogConfig::default() });
    fill(&log, 1, 1);
    for (now_ms, segments) in [(99, 1), (100, 2)] {
        maintain(&store, now_ms);
        fill(&log, 1, 1);
        assert_eq!(files(&disk, log.dir(), ".log").len(), segments);
    }
}

#[test]
fn a_recovered_log_loses_nothing_until_it_is_given_its_config() {
    let disk = MemoryDisk::new();
    fill(&log(&open(&disk), 0), 3, 1);
    let store = open(&disk);
    store.logs()[0].set_high_watermark(Offset(3));
    maintain(&store, i64::MAX);
    assert_eq!(offsets(&store.logs()[0]), [0, 1, 2]);
}

#[test]
fn deleting_records_is_durable_and_stops_at_the_high_watermark() {
    let disk = MemoryDisk::new();
    let log = log(&open(&disk), 0);
    fill(&log, 5, 1);
    assert!(matches!(log.delete_records_before(Offset(6)), Err(StoreError::BeyondHighWatermark { .. })));
    for (before, start) in [(2, 2), (1, 2), (4, 4)] {
        assert_eq!(log.delete_records_before(Offset(before)).unwrap(), Offset(start));
        assert_eq!(offsets(&open(&disk.after_power_loss()).logs()[0]), Vec::from_iter(start..5));
    }
}

#[test]
fn the_journal_does_not_revive_a_deleted_log_in_its_successor() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let old = log(&store, 0);
    fill(&old, 3, 1);
    fill(&log(&store, 1), 1, 1);
    sync_all(&store);
    store.delete(id(0)).unwrap();
    assert!(matches!(try_append(&old, sized(1)), Err(AppendError::Offline(_))));
    assert!(open(&disk.after_power_loss()).get(id(0)).is_none());

    fill(&log(&store, 0), 1, 2);
    sync_all(&store);
    assert_eq!(offsets(&log(&open(&disk.after_power_loss()), 0)), [0]);
    maintain(&store, 0);
    assert_eq!(files(&disk, DIR, "").len(), 5, "two logs, the sync marks and the checkpoint's two copies");
}

#[test]
fn new_and_idle_logs_cost_no_writes() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    fill(&log(&store, 0), 1, 1);
    maintain(&store, 0);
    let steps = disk.steps();
    (1..1000).for_each(|partition| drop(log(&store, partition)));
    sync_all(&store);
    maintain(&store, 60_000);
    assert_eq!(disk.steps(), steps);
}

#[test]
fn any_topic_name_gives_a_directory_inside_the_store() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    for (partition, name) in (0..).zip(["../x", "", "a.deleted", &"é".repeat(300)]) {
        let log = store.log(id(partition), name, LogConfig::default());
        fill(&log, 1, 1);
        assert_eq!(log.dir().parent().unwrap().to_str(), Some(DIR));
        assert!(log.dir().file_name().unwrap().len() < 240);
    }
    assert_eq!(open(&disk).logs().len(), 4);
}

#[test]
fn among_many_quiet_logs_a_changed_one_is_looked_at_first_and_the_rest_in_turn() {
    let store = open(&MemoryDisk::new());
    let config = LogConfig { retention_ms: Some(1000), ..segments_of(1) };
    let logs: Vec<_> = (0..2000).map(|partition| store.log(id(partition), "topic", config)).collect();
    logs.iter().for_each(|log| _ = append(log, sized(1)));
    maintain(&store, 0);
    let expired =
        |logs: &[std::sync::Arc<Log>]| logs.iter().filter(|log| log.log_start_offset() > Offset(0)).count();

    logs[..10].iter().for_each(|log| _ = append(log, sized(1)));
    maintain(&store, 1001);
    assert!(expired(&logs[..10]) == 10 && expired(&logs) < 600, "{}", expired(&logs));
    (0..3).for_each(|_| maintain(&store, 1001));
    assert_eq!(expired(&logs), logs.len());
}

#[test]
fn the_owner_hears_once_of_each_log_that_changed_by_itself() {
    let store = open(&MemoryDisk::new());
    let changed = || store.take_changed_logs().iter().map(|id| id.partition).collect::<Vec<_>>();
    let logs: Vec<_> = (0..4).map(|partition| log(&store, partition)).collect();
    logs[1].set_config(LogConfig { retention_ms: Some(1000), ..segments_of(1) });
    logs[..2].iter().for_each(|log| fill(log, 1, 1));
    assert_eq!(changed(), []);

    maintain(&store, 0);
    assert_eq!(changed(), [0, 1], "the checkpoint synced them");
    maintain(&store, 1000);
    assert_eq!(changed(), []);
    maintain(&store, 1001);
    assert_eq!((changed(), logs[1].log_start_offset()), (vec![1], Offset(1)));

    logs[2].take_offline(&"damage");
    (0..2).for_each(|_| logs[1].mark_changed());
    assert_eq!((changed(), changed()), (vec![1, 2], vec![]));
}

#[test]
fn a_changed_log_is_looked_at_in_every_call_until_its_checkpoint() {
    let store = open(&MemoryDisk::new());
    let config = LogConfig { retention_ms: Some(1000), ..segments_of(1) };
    let logs: Vec<_> = (0..3000).map(|partition| store.log(id(partition), "topic", config)).collect();
    maintain(&store, 0);
    let last = &logs[2999];
    fill(last, 1, 1);
    for (now_ms, start) in [(1, 0), (2, 0), (1001, 1)] {
        maintain(&store, now_ms);
        assert_eq!(last.log_start_offset(), Offset(start));
    }
}
