//! Idempotent producers and writers' claims.

use anabranch_log::*;
use anabranch_record::*;

use crate::support::*;

/// The base offset, and whether the batch was a duplicate.
fn send(log: &Log, id: i64, epoch: i16, sequence: i32) -> Result<(i64, bool), AppendError> {
    try_append(log, keyed("k", Some(b"v"), stamp(id, epoch, sequence)))
        .map(|a| (a.base_offset.0, a.duplicate))
}

fn out_of_order(id: i64, expected: i32, got: i32) -> Result<(i64, bool), AppendError> {
    Err(AppendError::OutOfOrderSequence { producer: ProducerId(id), expected, got })
}

#[test]
fn a_retry_of_any_retained_batch_gets_its_original_offset() {
    let log = log(&open(&MemoryDisk::new()), 0);
    let last = NUM_BATCHES_TO_RETAIN as i32;
    for duplicate in [false, true] {
        for sequence in i32::from(duplicate)..=last {
            assert_eq!(send(&log, 1, 0, sequence), Ok((sequence.into(), duplicate)));
        }
    }
    assert_eq!(send(&log, 1, 0, 0), out_of_order(1, last + 1, 0));
    assert_eq!(send(&log, 1, 0, last + 2), out_of_order(1, last + 1, last + 2));
}

#[test]
fn an_unknown_producer_starts_anywhere_even_in_an_empty_log() {
    let log = log(&open(&MemoryDisk::new()), 0);
    assert!(!log.has_producer_state(ProducerId(1)));
    assert_eq!(send(&log, 1, 0, 7), Ok((0, false)));
    assert!(log.has_producer_state(ProducerId(1)));
    assert_eq!(send(&log, 2, 0, i32::MAX), Ok((1, false)));
    assert_eq!(send(&log, 2, 0, 0), Ok((2, false)), "the sequence wraps");
    assert_eq!(send(&log, 2, 0, i32::MAX), Ok((1, true)));
}

#[test]
fn a_new_epoch_starts_at_zero_and_fences_the_old() {
    let log = log(&open(&MemoryDisk::new()), 0);
    send(&log, 1, 0, 0).unwrap();
    assert_eq!(send(&log, 1, 1, 1), out_of_order(1, 0, 1));
    assert_eq!(send(&log, 1, 1, 0), Ok((1, false)));
    assert!(matches!(send(&log, 1, 0, 0), Err(AppendError::StaleProducerEpoch { .. })));
}

#[test]
fn batches_in_one_append_are_judged_in_order() {
    let log = log(&open(&MemoryDisk::new()), 0);
    let batches = [0, 1, 0, 5, 2].map(|sequence| keyed("k", None, stamp(1, 0, sequence)));
    let results = log.append(&batches, at(0)).into_iter().map(|r| r.map(|a| (a.base_offset.0, a.duplicate)));
    let expected = [Ok((0, false)), Ok((1, false)), Ok((0, true)), out_of_order(1, 2, 5), Ok((2, false))];
    assert_eq!(results.collect::<Vec<_>>(), expected);
    assert_eq!(offsets(&log), [0, 1, 2]);
}

#[test]
fn producers_and_claims_outlive_their_records_and_a_power_loss() {
    for compact in [false, true] {
        let disk = MemoryDisk::new();
        let store = open(&disk);
        let config = LogConfig { compact, ..segments_of(1) };
        let log = store.log(id(0), "topic", config);
        maintain(&store, 0);
        send(&log, 1, 0, 0).unwrap();
        append(&log, keyed("k", None, Some(ProducerStamp::writer_claim(5))));
        fill(&log, 2, 1);
        if !compact {
            log.delete_records_before(Offset(2)).unwrap();
        }
        maintain(&store, 1);
        assert_eq!(files(&disk, log.dir(), ".log").len(), 2);

        let log = open(&disk.after_power_loss()).log(id(0), "topic", config);
        assert_eq!(offsets(&log), [2, 3]);
        assert_eq!(send(&log, 1, 0, 0), Ok((0, true)));
        let write =
            |epoch| log.append(&[sized(1)], AppendContext { writer_epoch: Some(epoch), ..at(0) }).remove(0);
        assert_eq!(write(4), Err(AppendError::FencedWriter { current: 5, got: 4 }));
        assert!(write(5).is_ok());
        assert!(try_append(&log, keyed("k", None, Some(ProducerStamp::writer_claim(4)))).is_err());
    }
}

#[test]
fn producers_are_forgotten_by_age_and_by_number() {
    let options =
        StoreOptions { producer_expiry_ms: 100_000, max_producers_per_log: 8, ..StoreOptions::default() };
    let store = open_with(&MemoryDisk::new(), options);
    let log = log(&store, 0);
    for id in 0..9 {
        send(&log, id, 0, 0).unwrap();
    }
    assert_eq!(send(&log, 0, 0, 0), Ok((9, false)));
    maintain(&store, 60_000);
    assert_eq!(send(&log, 8, 0, 0), Ok((8, true)));
    maintain(&store, 100_000);
    assert_eq!(send(&log, 8, 0, 0), Ok((10, false)));
}
