//! Markers, the last stable offset and the index of aborted transactions, through cuts, crashes and compaction.
#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};

use anabranch_log::*;
use anabranch_record::*;

use crate::compaction::{compacted, live};
use crate::following::copy;
use crate::support::*;

fn write(key: &str, value: Option<&[u8]>, stamp: Option<ProducerStamp>) -> ValidBatch {
    let mut builder = BatchBuilder::with_capacity(0);
    builder.set_transactional();
    builder.push(0, Some(key.as_bytes()), value, &[]);
    seal(builder, Compression::None, stamp)
}

fn marker(producer: i64, epoch: i16, number: i32, commits: bool) -> ValidBatch {
    let producer = ProducerId(producer);
    let epoch = ProducerEpoch(epoch);
    let number = Some(TransactionNumber(number));
    Marker { producer, epoch, number, commits, coordinator_epoch: 0 }.to_batch(0)
}

fn stable(log: &Log) -> i64 {
    log.last_stable_offset(log.high_watermark()).0
}

/// The records that one of Kafka's clients would show, reading so many bytes at a time.
fn committed(log: &Log, max_bytes: usize) -> Result<Vec<Stored>, ReadError> {
    let start = log.log_start_offset();
    let mut shown = Vec::new();
    let mut from = start;
    while from.0 < stable(log) {
        let (read, aborted) = log.read_committed(from, Offset(stable(log)), max_bytes, true)?;
        let mut listed = Vec::from_iter(aborted.iter());
        let mut dropping = BTreeSet::new();
        for batch in batches(&read.bytes).flatten() {
            let header = batch.header();
            dropping.extend(
                listed.extract_if(.., |one| one.first_offset <= header.last_offset()).map(|one| one.producer),
            );
            if let Some(marker) = Marker::parse(header, batch.body()) {
                dropping.retain(|producer| marker.commits || *producer != marker.producer);
                continue;
            }
            let is_dropped = header.is_transactional() && dropping.contains(&header.producer_id);
            assert_eq!(aborted.covers(header), is_dropped, "at offset {}", header.base_offset);
            let records = Records::decode(read.bytes.slice_ref(batch.as_bytes()), 1 << 20).unwrap();
            let records = records.iter().flatten().filter(|record| !is_dropped && record.offset >= start);
            shown.extend(records.map(|r| (r.offset.0, r.key.map(Vec::from), r.value.map(Vec::from))));
        }
        from = read.next_offset;
    }
    Ok(shown)
}

#[test]
fn the_last_stable_offset_waits_until_the_marker_is_committed() {
    let store = open(&MemoryDisk::new());
    let log = log(&store, 0);
    fill(&log, 1, 1);
    append(&log, write("a", None, stamp(1, 0, 0)));
    append(&log, write("b", None, stamp(2, 0, 0)));
    assert_eq!(stable(&log), 1);
    try_append(&log, marker(1, 1, 1, true)).unwrap();
    assert_eq!(stable(&log), 1);
    log.set_high_watermark(log.log_end_offset());
    assert_eq!(stable(&log), 2);
    append(&log, marker(2, 1, 1, false));
    assert_eq!(stable(&log), 5);
}

#[test]
fn a_marker_fences_the_epoch_before_it_and_a_late_copy_ends_nothing() {
    let disk = MemoryDisk::new();
    let value = Some(&b"v"[..]);
    let store = open(&disk);
    append(&log(&store, 0), write("a", value, stamp(1, 0, 0)));
    append(&log(&store, 0), marker(1, 1, 1, true));
    sync_all(&store);

    let store = open(&disk.after_power_loss());
    let log = log(&store, 0);
    let refusal =
        |epoch, sequence| try_append(&log, write("a", value, stamp(1, epoch, sequence))).unwrap_err();
    assert!(matches!(refusal(0, 1), AppendError::StaleProducerEpoch { .. }));
    assert!(matches!(refusal(1, 1), AppendError::OutOfOrderSequence { expected: 0, .. }));
    append(&log, write("b", value, stamp(1, 1, 0)));
    let late = append(&log, marker(1, 1, 1, true));
    assert_eq!((late.duplicate, late.base_offset, stable(&log)), (true, Offset(1), 2));
    let plain = try_append(&log, keyed("c", value, stamp(1, 1, 1)));
    assert!(matches!(plain, Err(AppendError::OutsideTransaction { .. })));
}

#[test]
fn cutting_a_marker_off_opens_its_transaction_again_as_it_was() {
    let store = open(&MemoryDisk::new());
    let log = log(&store, 0);
    append(&log, write("a", None, stamp(1, 0, 0)));
    append(&log, marker(1, 1, 1, true));
    append(&log, write("b", None, stamp(1, 1, 0)));
    try_append(&log, marker(1, 2, 2, false)).unwrap();
    store.truncate(&[(log.clone(), Offset(3))]);

    assert!(!log.has_aborted(Offset(0)..Offset(9)));
    assert!(append(&log, write("b", None, stamp(1, 1, 0))).duplicate);
    assert!(append(&log, marker(1, 1, 1, true)).duplicate);
    assert_eq!(stable(&log), 2);
    append(&log, marker(1, 2, 2, false));
    assert_eq!((stable(&log), committed(&log, 1).unwrap().len()), (4, 1));
}

#[test]
fn retention_and_compaction_stop_at_an_open_transaction() {
    for config in [LogConfig { retention_bytes: Some(0), ..segments_of(100) }, compacted(100)] {
        let store = open(&MemoryDisk::new());
        let log = store.log(id(0), "topic", config);
        fill(&log, 3, 100);
        append(&log, write("k", Some(b"open"), stamp(1, 0, 0)));
        fill(&log, 3, 100);
        maintain(&store, 0);
        assert!(offsets(&log).ends_with(&[3, 4, 5, 6]) && !offsets(&log).contains(&1), "{:?}", offsets(&log));
        append(&log, marker(1, 1, 1, true));
        maintain(&store, 1000);
        assert!(!offsets(&log).contains(&3));
    }
}

#[test]
fn a_damaged_or_missing_page_of_the_index_takes_the_log_offline_by_name() {
    let disk = MemoryDisk::new();
    let options = StoreOptions { aborted_per_page: 2, ..StoreOptions::default() };
    let store = open_with(&disk, options);
    let written = log(&store, 0);
    for number in 0..5 {
        append(&written, write("a", None, stamp(1, number as i16, 0)));
        append(&written, marker(1, number as i16 + 1, number, false));
    }
    maintain(&store, 0);
    let page = files(&disk, written.dir(), ".aborted").remove(0);
    let without = disk.after_power_loss();
    without.remove_file(&page).unwrap();
    assert_names(log(&open_with(&without, options), 0).offline_reason().unwrap(), &page);
    flip_bit(&disk, &page, 9);
    assert_names(committed(&written, 1 << 20).unwrap_err(), &page);
}

#[test]
fn readers_see_what_committed_through_many_small_compactions_and_crashes_and_so_do_a_copys() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let compaction_map_bytes = rng.usize(1..600);
        let aborted_per_page = rng.usize(1..4);
        let options = StoreOptions { compaction_map_bytes, aborted_per_page, ..StoreOptions::default() };
        let compacts = seed % 2 == 0;
        let segment_bytes = rng.u64(200..2000);
        let config = if compacts { compacted(segment_bytes) } else { segments_of(segment_bytes) };
        let mut disk = MemoryDisk::new();
        let config = LogConfig { segment_ms: 5000, ..config };
        let mut store = open_with(&disk, options);
        // By producer: its transaction's number, which is its epoch too, and what that has written.
        let mut open = BTreeMap::<i64, (i16, Vec<Stored>)>::new();
        let mut model = Vec::<Stored>::new();
        let check = |log: &Log, model: &[Stored], max_bytes| {
            let mut expected = Vec::from_iter(model.iter().filter(|record| record.0 < stable(log)).cloned());
            expected.sort();
            let shown = committed(log, max_bytes).unwrap();
            assert!(compacts || shown == expected, "seed {seed}");
            assert!(shown.iter().all(|record| expected.contains(record)), "seed {seed}");
            assert_eq!(live(&shown), live(&expected), "seed {seed}");
        };
        for step in 0..300 {
            let log = store.log(id(0), "topic", config);
            let producer = rng.i64(0..3);
            let (epoch, written) = open.entry(producer).or_default();
            match rng.u8(..20) {
                0..11 => {
                    let key = format!("k{}", rng.u8(..8));
                    let value = (rng.u8(..5) > 0).then(|| vec![step as u8]);
                    let batch = write(&key, value.as_deref(), stamp(producer, *epoch, written.len() as i32));
                    written.push((append(&log, batch).base_offset.0, Some(key.into()), value));
                }
                11..16 => {
                    let commits = rng.bool();
                    *epoch += 1;
                    append(&log, marker(producer, *epoch, (*epoch).into(), commits));
                    model.extend(written.drain(..).filter(|_| commits));
                }
                16..19 => maintain(&store, step * 300),
                _ => {
                    sync_all(&store);
                    disk = disk.after_power_loss();
                    store = open_with(&disk, options);
                    let log = store.log(id(0), "topic", config);
                    log.set_high_watermark(log.log_end_offset());
                }
            }
            if step % 10 == 0 {
                check(&store.log(id(0), "topic", config), &model, rng.usize(..400));
            }
        }
        let log = store.log(id(0), "topic", config);
        let follower = store.log(id(1), "topic", config);
        for (producer, (epoch, _)) in open {
            append(&log, marker(producer, epoch + 1, (epoch + 1).into(), false));
        }
        copy(&log, &follower);
        follower.set_high_watermark(follower.log_end_offset());
        assert_eq!(stable(&follower), follower.log_end_offset().0);
        check(&follower, &model, 300);
        if compacts {
            (100..400).for_each(|second| maintain(&store, second * 1000));
            let markers = contents(&log).len() - committed(&log, 1).unwrap().len();
            assert!(
                markers <= 9 && files(&disk, log.dir(), ".aborted").is_empty(),
                "seed {seed}: {markers} markers"
            );
            check(&log, &model, 1);
        }
    }
}
