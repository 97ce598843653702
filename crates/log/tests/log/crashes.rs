//! Crashes at every byte and at every step.

use std::collections::BTreeMap;
use std::sync::Arc;

use anabranch_log::*;
use anabranch_record::*;
use fastrand::Rng;

use crate::compaction::live;
use crate::support::*;

#[test]
fn a_cut_at_any_byte_keeps_the_whole_batches_or_names_the_file() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let log = log(&store, 0);
    let mut ends = Vec::new();
    for len in 0..8 {
        fill(&log, 1, len * 9);
        ends.push(log.size_bytes());
        if len == 1 {
            maintain(&store, 0);
        }
    }
    let path = &files(&disk, log.dir(), ".log")[0];
    let all = contents(&log);
    for cut in 0..=log.size_bytes() {
        let disk = disk.after_kill();
        disk.open(path).unwrap().truncate(cut).unwrap();
        let log = &open(&disk).logs()[0];
        if cut < ends[1] {
            assert_names(log.offline_reason().unwrap(), path);
            assert_eq!(size_of(&disk, path), cut);
            continue;
        }
        let whole = ends.partition_point(|&end| end <= cut);
        assert_eq!(contents(log), all[..whole]);
        assert_eq!(contents(&open(&disk.after_power_loss()).logs()[0]), all[..whole], "recovery syncs");
        assert_eq!(append(log, sized(1)).base_offset, Offset(whole as i64));
        assert_eq!(offsets(&open(&disk).logs()[0]).len(), whole + 1);
    }
}

#[test]
fn a_tail_that_is_cut_is_reported() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let log = log(&store, 0);
    fill(&log, 3, 10);
    assert_eq!(open(&disk.after_kill()).truncated_tails(), []);

    let path = files(&disk, log.dir(), ".log").remove(0);
    let batch_bytes = log.size_bytes() / 3;
    flip_bit(&disk, &path, 2 * batch_bytes - 1);
    let store = open(&disk.after_kill());
    let set_aside = store.set_aside_dirs().remove(0).path;
    assert_eq!(
        store.truncated_tails(),
        [TruncatedTail { log: log.id(), path, end_offset: Offset(1), bytes: 2 * batch_bytes, set_aside }]
    );

    // The doubt outlasts further crashes, until the owner has acted on it.
    let disk = disk.after_kill();
    drop(open(&disk));
    let disk = disk.after_power_loss();
    let store = open(&disk);
    assert!(store.truncated_tails().is_empty() && store.may_be_truncated(log.id()));
    store.clear_truncated_tails();
    assert!(!open(&disk.after_kill()).may_be_truncated(log.id()));
}

#[test]
fn a_journal_cut_at_any_byte_keeps_the_whole_syncs() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let mut ends = Vec::new();
    for _ in 0..3 {
        (0..2).for_each(|partition| fill(&log(&store, partition), 1, 5));
        sync_all(&store);
        ends.push(size_of(&disk, &files(&disk, DIR, ".journal")[0]));
    }
    for cut in 0..=ends[2] {
        let disk = disk.after_power_loss();
        disk.open(&files(&disk, DIR, ".journal")[0]).unwrap().truncate(cut).unwrap();
        let whole = ends.partition_point(|&end| end <= cut);
        assert_eq!(open(&disk).logs().iter().map(|log| contents(log).len()).collect::<Vec<_>>(), [whole; 2]);
    }
}

const LOGS: u32 = 4;
const COMPACTED: u32 = 3;

/// What was written to one log, and what the store has promised about it.
#[derive(Default)]
struct Model {
    records: Vec<Stored>,
    synced: i64,
    start: i64,
    /// The start that a call which failed may have set.
    start_at_most: i64,
    maybe_deleted: bool,
}

type Models = BTreeMap<u32, Model>;

fn crash_options() -> StoreOptions {
    StoreOptions {
        journal_max_write_bytes: 1500,
        journal_file_bytes: 8000,
        write_behind_bytes: 2000,
        checkpoint_interval_ms: 3000,
        max_open_files: 3,
        ..options()
    }
}

fn log_of(store: &Store, partition: u32) -> Arc<Log> {
    let config = LogConfig {
        compact: partition == COMPACTED,
        delete_retention_ms: 0,
        ..segments_of(6000 / (1 + u64::from(partition) * 3))
    };
    store.log(id(partition), "topic", config)
}

/// Does random work until the disk halts.
fn work(store: &Store, models: &mut Models, rng: &mut Rng) -> Option<()> {
    let upgrade_step = rng.i64(-70..70).max(0);
    for step in 0..70 {
        if step == upgrade_step {
            store.use_journal_version_2(7);
        }
        let partition = rng.u32(..LOGS);
        let log = log_of(store, partition);
        let model = models.entry(partition).or_default();
        match rng.u8(..40) {
            0..24 => {
                let key = rng.u8(..4).to_string();
                let len = if rng.u8(..5) == 0 { 4200 } else { rng.usize(..300) };
                let value = (rng.u8(..6) > 0).then(|| vec![rng.u8(..); len]);
                let offset = model.records.len() as i64;
                let batch = keyed(&key, value.as_deref(), stamp(1, 0, offset as i32));
                model.records.push((offset, Some(key.into()), value));
                assert_eq!(try_append(&log, batch).ok()?.base_offset, Offset(offset));
                log.set_high_watermark(log.log_end_offset());
            }
            24..32 => {
                store.sync(&store.logs()).is_empty().then_some(())?;
                models.values_mut().for_each(|model| model.synced = model.records.len() as i64);
                store.trim_journal().is_empty().then_some(())?;
            }
            32..36 => store.maintain(step * 200).is_empty().then_some(())?,
            36..39 => {
                model.start_at_most = rng.i64(model.start..=log.high_watermark().0);
                model.start = log.delete_records_before(Offset(model.start_at_most)).ok()?.0;
            }
            _ => {
                model.maybe_deleted = true;
                store.delete(id(partition)).ok()?;
                models.remove(&partition);
            }
        }
    }
    Some(())
}

/// Checks a recovered store, and makes the models say what it kept.
fn check(store: &Store, models: &mut Models) {
    for partition in 0..LOGS {
        let model = models.entry(partition).or_default();
        if model.maybe_deleted && store.get(id(partition)).is_none() {
            *model = Model::default();
        }
        let log = log_of(store, partition);
        let start = log.log_start_offset().0;
        let end = log.log_end_offset().0;
        let found = contents(&log);
        assert!(end >= model.synced, "{log:?} lost records up to {}", model.synced);
        assert!((model.start..=model.start_at_most).contains(&start), "{log:?}");
        model.records.truncate(end as usize);
        let expected = &model.records[start as usize..end as usize];
        if partition == COMPACTED {
            assert_eq!(live(&found), live(expected));
        } else {
            assert_eq!(found, expected);
        }
        if end > 0 {
            let retry = try_append(&log, keyed("k", None, stamp(1, 0, end as i32 - 1)));
            assert_eq!(retry.map(|retry| (retry.base_offset.0, retry.duplicate)), Ok((end - 1, true)));
        }
        model.synced = end;
        model.start = start;
        model.start_at_most = start;
        model.maybe_deleted = false;
    }
}

fn crash(disk: &MemoryDisk, rng: &mut Rng) -> MemoryDisk {
    match rng.u8(..4) {
        0 => disk.after_kill(),
        1 => disk.after_power_loss(),
        _ => disk.after_partial_power_loss(|choices| rng.usize(..choices)),
    }
}

/// Halts the disk after `steps`, then goes through more lives with crashes at random. Says whether the
/// first life was cut short.
fn live_and_crash(seed: u64, steps: u64) -> bool {
    let mut disk = MemoryDisk::new();
    let mut models = Models::new();
    let work_rng = &mut Rng::with_seed(seed);
    let crash_rng = &mut Rng::with_seed(seed << 32 | steps);
    disk.halt_after(steps);
    let store = Store::open(Arc::new(disk.clone()), DIR, crash_options()).ok();
    let halted = store.and_then(|store| work(&store, &mut models, work_rng)).is_none();
    for _ in 0..2 {
        // A crash in the middle of recovery.
        disk = crash(&disk, crash_rng);
        disk.halt_after(crash_rng.u64(..30));
        drop(Store::open(Arc::new(disk.clone()), DIR, crash_options()));

        disk = crash(&disk, crash_rng);
        let store = open_with(&disk, crash_options());
        check(&store, &mut models);
        disk.halt_after(crash_rng.u64(..200));
        if crash_rng.bool() {
            disk.fail_next_sync(crash_rng.choice([".log", ".journal", ".a", ".b", DIR]).unwrap_or_default());
        }
        work(&store, &mut models, crash_rng);
    }
    check(&open_with(&crash(&disk, crash_rng), crash_options()), &mut models);
    halted
}

#[test]
fn a_crash_at_any_step_keeps_everything_that_was_synced() {
    for seed in 0..6 {
        let steps = (0..).take_while(|&steps| live_and_crash(seed, steps)).count();
        assert!(steps > 100, "seed {seed} did only {steps} steps");
    }
}

#[test]
fn after_a_clean_close_everything_is_there_and_no_segment_is_opened() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    fill(&log(&store, 0), 5, 1);
    store.close().unwrap();
    assert!(matches!(try_append(&log(&store, 1), sized(1)), Err(AppendError::Offline(_))));

    let disk = disk.after_power_loss();
    let log = log(&open(&disk), 0);
    assert_eq!((disk.open_files(), log.synced_offset(), log.high_watermark()), (0, Offset(5), Offset(5)));
    assert_eq!(offsets(&log).len(), 5);
}

#[test]
fn batches_behind_a_torn_one_do_not_come_back_when_the_hole_is_filled() {
    let disk = MemoryDisk::new();
    let torn = log(&open(&disk), 0);
    fill(&torn, 3, 10);
    flip_bit(&disk, &files(&disk, torn.dir(), ".log")[0], torn.size_bytes() / 2);

    let store = open(&disk);
    fill(&log(&store, 0), 1, 10);
    sync_all(&store);
    assert_eq!(offsets(&log(&open(&disk.after_power_loss()), 0)), [0, 1]);
}
