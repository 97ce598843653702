//! Reads by offset and by time, and the leader-epoch history.

use anabranch_log::*;
use anabranch_record::*;

use crate::support::*;

/// Checks random reads and lookups against the batches' headers and the records' timestamps.
fn check(log: &Log, headers: &[BatchHeader], times: &[i64], rng: &mut fastrand::Rng) {
    let end = log.log_end_offset().0;
    for _ in 0..300 {
        let from = Offset(rng.i64(0..=end));
        let until = Offset(rng.i64(0..=end + 5));
        let max_bytes = rng.usize(0..1 << rng.clone().u32(4..18));
        let at_least_one = rng.bool();
        let read = log.read(from, until, max_bytes, at_least_one).expect("a read");
        let got: Vec<_> = batches(&read.bytes).map(|batch| *batch.expect("whole batches").header()).collect();
        let wanted = headers.iter().filter(|h| h.last_offset() >= from && h.last_offset() < until);
        let wanted: Vec<_> = wanted.copied().collect();
        assert_eq!(got, wanted[..got.len()]);
        assert_eq!(
            got.is_empty(),
            wanted.first().is_none_or(|first| first.size() > max_bytes && !at_least_one)
        );
        assert!(read.bytes.len() <= max_bytes || (at_least_one && got.len() == 1));
        assert_eq!(read.next_offset, got.last().map_or(from, BatchHeader::next_offset));

        let time = rng.i64(0..end + 60);
        let first =
            (0..until.0).zip(times).find(|(_, t)| **t >= time).map(|(offset, t)| (Offset(offset), *t));
        assert_eq!(log.offset_for_timestamp(time, until), Ok(first));
        assert_eq!(log.timestamp_at(from), Ok(times.get(from.0 as usize).copied()));
    }
}

#[test]
fn reads_and_lookups_match_a_model_before_and_after_a_restart() {
    for (seed, segment_bytes) in [(1, 30_000), (2, 1 << 30)] {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let disk = MemoryDisk::new();
        let store = open(&disk);
        let log = store.log(id(0), "topic", segments_of(segment_bytes));
        let mut headers = Vec::new();
        let mut times = Vec::new();
        for _ in 0..900 {
            let mut builder = BatchBuilder::with_capacity(0);
            let len = if rng.u8(..10) == 0 { 8000 } else { 40 };
            for _ in 0..rng.usize(1..5) {
                times.push(times.len() as i64 + rng.i64(0..50));
                builder.push(times[times.len() - 1], None, Some(&vec![1; rng.usize(..len)]), &[]);
            }
            let batch =
                seal(builder, if rng.u8(..8) == 0 { Compression::Zstd } else { Compression::None }, None);
            let base_offset = append(&log, batch.clone()).base_offset;
            headers.push(BatchHeader { base_offset, leader_epoch: LeaderEpoch(0), ..*batch.header() });
        }
        check(&log, &headers, &times, rng);
        maintain(&store, 0);
        check(&log, &headers, &times, rng);
        store.close().unwrap();
        check(&open(&disk.after_kill()).logs()[0], &headers, &times, rng);
    }
}

#[test]
fn a_read_fills_its_limit() {
    let store = open(&MemoryDisk::new());
    let log = log(&store, 0);
    fill(&log, 500, 100);
    let size = sized(100).bytes().len();
    assert_eq!(log.read(Offset(3), Offset::MAX, 200 * size + 1, false).unwrap().next_offset, Offset(203));
}

#[test]
fn an_offset_out_of_range_is_told_the_range() {
    let store = open(&MemoryDisk::new());
    let log = log(&store, 0);
    fill(&log, 5, 1);
    log.delete_records_before(Offset(2)).unwrap();
    for offset in [i64::MIN, 1, 6, i64::MAX].map(Offset) {
        let error = ReadError::OutOfRange { offset, start: Offset(2), end: Offset(5) };
        assert_eq!(log.read(offset, Offset::MAX, usize::MAX, true), Err(error));
    }
    assert_eq!(log.offset_for_timestamp(0, Offset::MAX), Ok(Some((Offset(2), 0))));
}

#[test]
fn log_append_time_replaces_timestamps_and_a_retry_gets_the_original() {
    let store = open(&MemoryDisk::new());
    let log = store.log(id(0), "topic", LogConfig { log_append_time: true, ..LogConfig::default() });
    for now_ms in [500, 900] {
        let appended = log.append(&[keyed("k", None, stamp(1, 0, 0))], at(now_ms)).remove(0).unwrap();
        assert_eq!(appended.log_append_time, Some(500));
    }
    assert_eq!(log.timestamp_at(Offset(0)), Ok(Some(500)));
}

#[test]
fn leader_epochs_are_remembered_and_never_go_back() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let append_in = |epoch| {
        log(&store, 0)
            .append(&[sized(1), sized(1)], AppendContext { leader_epoch: LeaderEpoch(epoch), ..at(0) })
    };
    append_in(1);
    maintain(&store, 0);
    append_in(4);
    assert_eq!(
        append_in(3)[1],
        Err(AppendError::StaleLeaderEpoch { current: LeaderEpoch(4), got: LeaderEpoch(3) })
    );

    let log = log(&open(&disk.after_kill()), 0);
    let ends = [0, 1, 3, 4, 9]
        .map(|epoch| log.end_offset_for_epoch(LeaderEpoch(epoch)).map(|(e, end)| (e.0, end.0)));
    assert_eq!(ends, [None, Some((1, 2)), Some((1, 2)), Some((4, 4)), Some((4, 4))]);
    let epochs = [1, 2, 4, 5].map(|offset| log.epoch_for_offset(Offset(offset)).map(|epoch| epoch.0));
    assert_eq!(epochs, [Some(1), Some(4), Some(4), None]);
}
