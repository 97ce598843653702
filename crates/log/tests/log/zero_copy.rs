//! Reads that go straight from a file.

use anabranch_log::*;
use anabranch_record::*;

use crate::support::*;

#[test]
fn file_records_hold_exactly_the_whole_batches_that_fit() {
    let disk = MemoryDisk::new();
    let mut random = fastrand::Rng::with_seed(1);
    let store = open(&disk);
    let log = log(&store, 0);
    let sizes: Vec<_> = (0..500).map(|_| sized(1 << random.u32(..15))).collect();
    for batch in &sizes {
        append(&log, batch.clone());
    }

    let mut zero_copy_reads = 0;
    for _ in 0..2000 {
        let from = random.usize(..500);
        let max_bytes = random.usize(..200_000);
        let until = random.usize(from..=500);
        let RecentRead::File(records) = log.read_recent(Offset(from as i64), Offset(until as i64), max_bytes)
        else {
            continue;
        };
        let mut total = 0;
        let fitting = sizes[from..until].iter().take_while(|batch| {
            total += batch.bytes().len();
            total <= max_bytes
        });
        let expected = from as i64..(from + fitting.count()) as i64;
        let bytes = records.file.read_at(records.position, records.len).unwrap();
        assert!(batches(&bytes).map(|batch| batch.unwrap().header().base_offset.0).eq(expected.clone()));
        assert_eq!(records.next_offset.0, expected.end);
        zero_copy_reads += 1;
    }
    assert!(zero_copy_reads > 1000);
}

#[test]
fn what_is_a_minute_old_or_was_recovered_is_read_with_its_checks() {
    let disk = MemoryDisk::new();
    let is_recent = |log: &Log, from| {
        matches!(log.read_recent(Offset(from), log.log_end_offset(), 1 << 20), RecentRead::File(_))
    };
    let store = open(&disk);
    let first = log(&store, 0);
    fill(&first, 2, 50_000);
    maintain(&store, 0);
    assert!(is_recent(&first, 0));
    maintain(&store, 60_000);
    fill(&first, 2, 50_000);
    assert!(!is_recent(&first, 0) && is_recent(&first, 2));

    assert!(!is_recent(&log(&open(&disk.after_kill()), 0), 2));
}
