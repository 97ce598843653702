//! The stored state.

use std::collections::BTreeMap;

use anabranch_api::internal::{DeadLetterCause, ShareSummary};
use anabranch_cluster::config::ShareConfig;
use anabranch_share::AcknowledgeType::{Accept, Reject, Release};
use anabranch_share::SharePartition;
use bytes::Bytes;

use crate::rig::{Rig, dead_letters, defaults, limit};

/// Offsets 1 and 2 are untouched, 3 was released with a backoff of 500 ms, and 5 was rejected.
const SAMPLE: &[u8] =
    b"\x0a\x04\x08\x01\x10\x01\x0a\x06\x18\x01\x20\xb4\x88\x3d\x0a\x06\x08\x01\x18\x01\x28\x01";

#[test]
fn a_chunk_is_written_and_read_as_its_sample() {
    let mut rig = Rig::new(ShareConfig { backoff_ms: 500, dead_letters: dead_letters(), ..defaults() });
    rig.append_keys(0..7);
    rig.fetch("a", 7);
    rig.answer("a", &[0, 4, 6], Accept).unwrap();
    rig.answer("a", &[3], Release).unwrap();
    rig.answer("a", &[5], Reject).unwrap();
    rig.store();
    assert_eq!(rig.chunks, BTreeMap::from([(0, Bytes::from_static(SAMPLE))]));

    rig.fail_over();
    assert_eq!(rig.fetch("b", 7), [1, 2]);
    rig.pass(500);
    assert_eq!(rig.fetch_with("b", limit(7))[0].delivery_count, 2);
    assert_eq!(rig.machine.dead_letters().next().unwrap().cause, DeadLetterCause::Rejected);
}

#[test]
fn a_chunk_that_makes_no_sense_is_an_error() {
    for (index, chunk) in [(0, &b"\xff"[..]), (0, b"\x0a\x03\x10\x80\x08"), (-1, SAMPLE), (i64::MAX, SAMPLE)]
    {
        let chunks = BTreeMap::from([(index, Bytes::from_static(chunk))]);
        let error = SharePartition::restore(defaults(), ShareSummary::default(), &chunks, 0).unwrap_err();
        assert!(error.message().contains("cannot read chunk"), "{error}");
    }
}

#[test]
fn offsets_that_a_cut_log_gives_to_new_records_are_delivered() {
    let mut rig = Rig::new(defaults());
    rig.append_keys(0..4);
    rig.fetch("a", 4);
    rig.answer("a", &[0, 1, 2], Accept).unwrap();
    rig.answer("a", &[3], Release).unwrap();
    rig.store();
    rig.log.split_off(&2);
    rig.log_end = 2;
    rig.fail_over();
    rig.store();
    assert!(rig.chunks.is_empty());
    rig.append_keys(0..2);
    let delivered = rig.fetch_with("a", limit(4));
    assert_eq!(
        delivered.iter().map(|one| (one.offset, one.delivery_count)).collect::<Vec<_>>(),
        [(2, 1), (3, 1)]
    );
}

#[test]
fn records_far_apart_are_stored_and_removed_in_writes_of_a_bounded_size() {
    let mut rig = Rig::new(defaults());
    for _ in 0..30_000 {
        rig.append([(None, 1000)]);
        rig.log_end += 1024;
    }
    let store_all = |rig: &mut Rig| {
        while rig.machine.has_changes() {
            let before = rig.chunks.len();
            rig.store();
            assert!(rig.chunks.len().abs_diff(before) <= 10_000);
            rig.scan();
        }
        rig.chunks.len()
    };
    rig.scan();
    assert_eq!(store_all(&mut rig), 30_000);
    rig.machine.expire_before(rig.log_end, rig.now);
    assert_eq!(store_all(&mut rig), 0);
}
