//! Our rules: order by key, backoff and delays.

use anabranch_cluster::config::ShareConfig;
use anabranch_share::AcknowledgeType::{Accept, Reject, Release};
use anabranch_share::Departure;

use crate::rig::{Rig, by_key, dead_letters, defaults};

const WEEK_MS: i64 = 7 * 24 * 3_600_000;

#[test]
fn a_record_waits_for_the_earlier_ones_of_its_key_and_for_no_other() {
    let mut rig = Rig::new(ShareConfig { dead_letters: dead_letters(), ..by_key() });
    rig.append_keys([7, 7, 8, 7]);
    rig.append([(None, 0), (None, 0)]);
    assert_eq!(rig.fetch("a", 9), [0, 2, 4, 5]);
    rig.answer("a", &[0], Release).unwrap();
    assert_eq!(rig.fetch("b", 9), [0]);
    rig.answer("b", &[0], Accept).unwrap();
    assert_eq!(rig.fetch("b", 9), [1]);
    rig.answer("b", &[1], Reject).unwrap();
    assert!(rig.fetch("b", 9).is_empty());
    let letters: Vec<_> = rig.machine.dead_letters().collect();
    rig.machine.finish_dead_letters(&letters, true, rig.now);
    assert_eq!(rig.fetch("b", 9), [3]);
}

#[test]
fn a_hot_key_fills_neither_the_locks_nor_the_look_ahead() {
    let mut rig = Rig::new(by_key());
    rig.append_keys(std::iter::repeat_n(0, 50_000).chain(1..3000));
    assert_eq!(rig.fetch("a", 5000).len(), 2000);
    assert_eq!(rig.machine.summary().blocked, 49_999);
}

#[test]
fn a_member_that_may_still_be_at_work_keeps_its_keys() {
    for (config, released) in [(by_key(), 0), (defaults(), 1)] {
        let mut rig = Rig::new(config);
        rig.append_keys([7]);
        rig.fetch("a", 1);
        rig.machine.release_all("a", Departure::Disconnected, rig.now);
        assert_eq!(rig.fetch("b", 1).len(), released);
    }
}

#[test]
fn backoff_doubles_up_to_its_limit_through_a_change_of_leader() {
    let mut rig = Rig::new(ShareConfig { backoff_ms: 100, max_backoff_ms: 300, ..defaults() });
    rig.append_keys([7]);
    assert_eq!(rig.fetch("a", 1), [0]);
    for wait_ms in [100, 200, 300, 300] {
        rig.answer("a", &[0], Release).unwrap();
        assert_eq!(rig.machine.next_tick_in_ms(rig.now), Some(wait_ms));
        rig.store();
        rig.fail_over();
        rig.pass(wait_ms - 1);
        assert!(rig.fetch("a", 1).is_empty());
        rig.pass(1);
        assert_eq!(rig.fetch("a", 1), [0]);
    }
}

#[test]
fn a_delay_holds_up_its_own_key_only_if_keys_are_in_order() {
    let ignoring = ShareConfig { honours_delays: false, ..defaults() };
    for (config, at_once) in [(by_key(), &[2][..]), (defaults(), &[1, 2]), (ignoring, &[0, 1, 2])] {
        let mut rig = Rig::new(config);
        rig.append([(Some(7), 5), (Some(7), 0), (Some(8), 0)]);
        assert_eq!(rig.fetch("a", 9), at_once);
    }
}

#[test]
fn a_million_records_wait_for_a_week_and_more_make_delivery_late() {
    let mut rig = Rig::new(defaults());
    rig.append(std::iter::repeat_n((None, WEEK_MS), 1_000_000).chain([(None, 0)]));
    assert_eq!(rig.fetch("a", 9), [1_000_000]);
    rig.answer("a", &[1_000_000], Accept).unwrap();
    assert!(!rig.machine.summary().is_full);

    rig.append([(None, WEEK_MS), (None, 0)]);
    rig.pass(WEEK_MS - 1);
    assert!(rig.fetch("a", 9).is_empty());
    assert!(rig.machine.summary().is_full);
    rig.store();
    assert!(rig.chunks.values().map(|chunk| chunk.len()).sum::<usize>() < 10_000);

    rig.pass(1);
    let mut delivered = 0;
    while let offsets @ [_, ..] = &rig.fetch("a", 2000)[..] {
        rig.answer("a", offsets, Accept).unwrap();
        delivered += offsets.len();
    }
    assert_eq!(delivered, 1_000_002);
}

#[test]
fn records_that_retention_overtakes_are_counted_and_free_their_keys() {
    let mut rig = Rig::new(by_key());
    rig.append([(Some(7), WEEK_MS), (Some(7), 0), (Some(8), 0), (Some(7), 0)]);
    assert_eq!(rig.fetch("a", 9), [2]);
    assert_eq!(rig.machine.expire_before(3, rig.now), 2);
    rig.answer("a", &[2], Accept).unwrap();
    assert_eq!(rig.fetch("a", 9), [3]);
    assert_eq!(rig.machine.expire_before(10, rig.now), 6);
    assert_eq!(rig.machine.summary().expired, 8);
}

#[test]
fn a_delayed_record_does_not_hide_the_backlog_behind_it() {
    let mut rig = Rig::new(defaults());
    rig.append([(None, WEEK_MS), (None, 0), (None, 0)]);
    rig.fetch("a", 1);
    assert_eq!(rig.machine.summary().backlog_offset, Some(2));
}
