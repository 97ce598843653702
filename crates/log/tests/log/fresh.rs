//! Reads that go straight from a file.

use anabranch_log::*;
use anabranch_record::*;

use crate::support::*;

#[test]
fn an_extent_holds_exactly_the_whole_batches_that_fit() {
    let (disk, mut random) = (MemoryDisk::new(), fastrand::Rng::with_seed(1));
    let store = open(&disk);
    let log = log(&store, 0);
    let sizes: Vec<_> = (0..500).map(|_| sized(1 << random.u32(..15))).collect();
    for batch in &sizes {
        append(&log, batch.clone());
    }

    let mut extents = 0;
    for _ in 0..2000 {
        let (from, max_bytes) = (random.usize(..500), random.usize(..200_000));
        let until = random.usize(from..=500);
        let Fresh::Extent(extent) = log.fresh(Offset(from as i64), Offset(until as i64), max_bytes) else {
            continue;
        };
        let mut total = 0;
        let fitting = sizes[from..until].iter().take_while(|batch| {
            total += batch.bytes().len();
            total <= max_bytes
        });
        let expected = from as i64..(from + fitting.count()) as i64;
        let bytes = extent.file.read_at(extent.position, extent.len).unwrap();
        assert!(batches(&bytes).map(|batch| batch.unwrap().header().base_offset.0).eq(expected.clone()));
        assert_eq!(extent.next_offset.0, expected.end);
        extents += 1;
    }
    assert!(extents > 1000);
}

#[test]
fn what_is_a_minute_old_or_was_recovered_is_read_with_its_checks() {
    let disk = MemoryDisk::new();
    let is_fresh =
        |log: &Log, from| matches!(log.fresh(Offset(from), log.end_offset(), 1 << 20), Fresh::Extent(_));
    let store = open(&disk);
    let first = log(&store, 0);
    fill(&first, 2, 50_000);
    maintain(&store, 0);
    assert!(is_fresh(&first, 0));
    maintain(&store, 60_000);
    fill(&first, 2, 50_000);
    assert!(!is_fresh(&first, 0) && is_fresh(&first, 2));

    assert!(!is_fresh(&log(&open(&disk.after_kill()), 0), 2));
}
