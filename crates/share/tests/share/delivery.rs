//! Kafka's rules: locks, attempts and acknowledgements.

use anabranch_api::ErrorCode;
use anabranch_api::internal::DeadLetterCause;
use anabranch_cluster::config::ShareConfig;
use anabranch_share::AcknowledgeType::{Accept, GiveBack, Reject, Release, Renew};
use anabranch_share::{Acknowledgement, AcquireLimits, Departure};

use crate::rig::{Rig, dead_letters, defaults, limit};

fn with_records(config: ShareConfig, count: u64) -> Rig {
    let mut rig = Rig::new(config);
    rig.append_keys(0..count);
    rig
}

#[test]
fn a_record_goes_to_one_member_until_its_lock_runs_out() {
    let mut rig = with_records(defaults(), 3);
    assert_eq!(rig.fetch("a", 2), [0, 1]);
    rig.pass(29_999);
    assert_eq!(rig.fetch("b", 9), [2]);
    rig.answer("a", &[1], Renew).unwrap();
    rig.pass(1);
    assert_eq!(rig.answer("a", &[0], Accept).unwrap_err().code(), ErrorCode::InvalidRecordState);
    let again = rig.fetch_with("b", limit(9));
    assert_eq!(again.iter().map(|one| (one.offset, one.delivery_count)).collect::<Vec<_>>(), [(0, 2)]);
    rig.answer("a", &[1], Accept).unwrap();
}

#[test]
fn acknowledgements_apply_together_or_not_at_all() {
    let mut rig = with_records(defaults(), 3);
    rig.fetch("a", 2);
    rig.fetch("b", 1);
    assert_eq!(rig.answer("a", &[0, 2], Accept).unwrap_err().code(), ErrorCode::InvalidRecordState);
    assert_eq!(rig.answer("a", &[1, 0], Accept).unwrap_err().code(), ErrorCode::InvalidRequest);
    let endless = [Acknowledgement { offsets: 0..=i64::MAX, kind: Accept }];
    assert!(rig.machine.acknowledge(&"a".into(), &endless, rig.now).is_err());
    assert_eq!(rig.machine.summary().in_flight, 3);
}

#[test]
fn below_the_start_offset_only_a_renewal_fails() {
    let mut rig = with_records(defaults(), 1);
    rig.fetch("a", 1);
    rig.answer("a", &[0], Accept).unwrap();
    rig.answer("b", &[0], Accept).unwrap();
    assert_eq!(rig.answer("b", &[0], Renew).unwrap_err().code(), ErrorCode::InvalidRecordState);
}

#[test]
fn records_that_have_not_been_sent_belong_to_nobody_and_use_no_attempt() {
    let mut rig = with_records(defaults(), 1);
    rig.scan();
    let acquisition = rig.machine.acquire("a", limit(1), rig.now).unwrap();
    rig.pass(60_000);
    assert!(rig.fetch("a", 1).is_empty());
    assert!(rig.answer("a", &[0], Accept).is_err());
    rig.machine.take_back(&acquisition.records);
    assert_eq!(rig.fetch_with("a", limit(1))[0].delivery_count, 1);
    rig.answer("a", &[0], GiveBack).unwrap();
    assert_eq!(rig.fetch_with("b", limit(1))[0].delivery_count, 1);
}

#[test]
fn only_a_fetch_without_a_record_limit_finishes_its_batch() {
    let mut rig = with_records(defaults(), 10);
    rig.append_keys(0..10);
    assert_eq!(rig.fetch("a", 3).len(), 3);
    assert_eq!(rig.fetch_with("a", AcquireLimits { is_record_limit: false, ..limit(3) }).len(), 7);
    assert_eq!(rig.fetch_with("a", AcquireLimits { max_bytes: 1, ..limit(9) }).len(), 1);
    assert!(rig.fetch_with("a", AcquireLimits { max_bytes: 1, is_first: false, ..limit(9) }).is_empty());
}

#[test]
fn the_limit_counts_locks_so_a_slow_record_stops_no_other() {
    let mut rig = with_records(ShareConfig { max_locks: 100, ..defaults() }, 1000);
    assert_eq!(rig.fetch("slow", 1), [0]);
    for _ in 0..10 {
        let offsets = rig.fetch("a", 500);
        assert_eq!(offsets.len(), 99);
        assert!(rig.fetch("b", 500).is_empty());
        rig.answer("a", &offsets, Accept).unwrap();
    }
}

#[test]
fn failing_records_come_in_smaller_fetches_and_at_last_alone() {
    let mut rig = with_records(defaults(), 4);
    let mut fetches = Vec::new();
    while let offsets @ [_, ..] = &rig.fetch("a", 4)[..] {
        rig.answer("a", offsets, Release).unwrap();
        fetches.push(offsets.len());
    }
    assert_eq!(fetches, [4, 4, 4, 2, 1, 1, 2, 1, 1]);
    assert_eq!(rig.machine.summary().discarded, 4);
    assert_eq!(rig.machine.summary().retried, 16);
}

#[test]
fn a_dead_letter_is_unfinished_until_it_is_written_and_is_never_delivered() {
    let mut rig =
        with_records(ShareConfig { dead_letters: dead_letters(), delivery_count_limit: 2, ..defaults() }, 2);
    rig.fetch("a", 2);
    rig.answer("a", &[0], Reject).unwrap();
    rig.machine.release_all("a", Departure::Closed, rig.now);
    assert_eq!(rig.fetch("a", 2), [1]);
    rig.pass(30_000);
    rig.scan();
    rig.store();
    rig.fail_over();
    assert!(rig.fetch("a", 2).is_empty());
    let letters: Vec<_> = rig.machine.dead_letters().collect();
    assert_eq!(
        letters.iter().map(|one| (one.offset, one.delivery_count, one.cause)).collect::<Vec<_>>(),
        [(0, 1, DeadLetterCause::Rejected), (1, 2, DeadLetterCause::DeliveryCountExceeded)]
    );
    rig.machine.finish_dead_letters(&letters, true, rig.now);
    assert_eq!(rig.machine.summary().start_offset, 2);
    assert_eq!(rig.machine.summary().dead_lettered, 2);
}

#[test]
fn a_record_that_crashes_a_member_which_fetches_ahead_takes_no_other_with_it() {
    let mut rig = with_records(defaults(), 200);
    for _ in 0..100 {
        let mut held = Vec::new();
        while let offsets @ [_, ..] = &rig.fetch("a", 500)[..] {
            held.extend(offsets);
        }
        if held.contains(&77) {
            rig.machine.release_all("a", Departure::Disconnected, rig.now);
        } else {
            rig.answer("a", &held, Accept).unwrap();
        }
    }
    assert_eq!(rig.machine.summary().discarded, 1);
    assert!(rig.machine.summary().start_offset > 77);
}
