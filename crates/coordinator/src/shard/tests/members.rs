//! Joining, leaving, timeouts, static members and changes to topics.

use anabranch_api::v1::GroupState;

use super::*;

fn fixed(member: &str) -> Join {
    Join { instance_id: "host-1".into(), ..join(member, &["t"]) }
}

fn matching(member: &str, pattern: &str) -> Join {
    Join { subscription: Some(Subscription { topics: vec![], pattern: pattern.into() }), ..join(member, &[]) }
}

#[test]
fn a_partition_moves_only_after_its_owner_has_committed_and_acknowledged() {
    let mut rig = Rig::new(&[("t", 2)]);
    rig.join(join("a", &["t"])).unwrap();
    let first = rig.epoch("a");
    rig.join(join("b", &["t"])).unwrap();
    rig.say("a", Request::Acknowledgement(Acknowledgement { member_epoch: first }));
    assert_eq!([rig.reads("a"), rig.reads("b")], ["t0", ""]);
    assert!(rig.assignments["b"].more_to_come && rig.describe().state() == GroupState::Reconciling);

    rig.commit(commit("a", first, "t", 1, 7)).unwrap();
    rig.acknowledge("a");
    assert_eq!(rig.assignments["b"].topics[0].partitions[0].committed_offset, Some(7));
    assert_eq!(rig.assignments["a"].topics[0].partitions[0].assigned_epoch, first);
    assert!(!rig.assignments["b"].more_to_come && rig.describe().state() == GroupState::Stable);
    assert_eq!(
        (rig.cause().as_str(), rig.describe().members[0].host.as_str()),
        ("member b joined", "127.0.0.9")
    );

    rig.leave("b", false);
    assert_eq!((rig.reads("a").as_str(), &rig.ends["b"]), ("t0 t1", &Ok(())));
}

#[test]
fn a_broken_stream_has_three_seconds_to_come_back() {
    let mut rig = Rig::pair(join("a", &["t"]));
    let before = rig.assignments.remove("a").unwrap();
    rig.disconnect("a");
    rig.pass(2999);
    rig.join(Join { member_epoch: before.member_epoch, ..join("a", &["t"]) }).unwrap();
    rig.pass(10);
    assert_eq!(rig.assignments["a"], before);

    rig.disconnect("a");
    rig.pass(3000);
    assert_eq!([rig.reads("b"), rig.cause()], ["t0 t1", "member a lost its connection"]);
    let late = rig.join(Join { member_epoch: before.member_epoch, ..join("a", &["t"]) });
    assert_eq!(late.unwrap_err().code(), ErrorCode::MemberFenced);
}

#[test]
fn a_repeated_join_replaces_the_stream_and_writes_nothing() {
    let mut rig = Rig::pair(join("a", &["t"]));
    let old = rig.stream("a");
    let written = rig.log.len();
    rig.join(join("a", &["t"])).unwrap();
    rig.with(|shard, now| shard.disconnect(old, now));
    rig.pass(5000);
    assert_eq!((rig.ended_with("a"), rig.log.len()), (Some(ErrorCode::Unavailable), written));
}

#[test]
fn a_silent_or_stalled_member_is_removed() {
    let mut rig = Rig::pair(join("a", &["t"]));
    rig.pass(9999);
    rig.beat("b", 299_999);
    assert_eq!(rig.reads("b"), "t1");
    rig.pass(1);
    assert_eq!((rig.reads("b").as_str(), rig.ended_with("a")), ("t0 t1", Some(ErrorCode::MemberFenced)));
    rig.beat("b", 300_000);
    assert_eq!(rig.cause(), "member b made no progress for 300000 ms");
}

#[test]
fn a_member_that_keeps_a_revoked_partition_is_removed() {
    let mut rig = Rig::new(&[("t", 2)]);
    rig.join(Join { progress_timeout_ms: 500, ..join("a", &["t"]) }).unwrap();
    rig.join(join("b", &["t"])).unwrap();
    rig.pass(499);
    rig.beat("a", 0);
    rig.pass(1);
    assert_eq!([rig.reads("b"), rig.cause()], ["t0 t1", "member a kept a revoked partition for 500 ms"]);
}

#[test]
fn after_a_failover_members_have_their_session_timeout_and_keep_their_epochs() {
    let mut rig = Rig::pair(join("a", &["t"]));
    let before = rig.assignments.remove("a").unwrap();
    rig.pass(9000);
    rig.fail_over();
    rig.pass(9999);
    rig.join(Join { member_epoch: before.member_epoch, ..join("a", &["t"]) }).unwrap();
    assert_eq!(rig.assignments["a"], before);
    rig.pass(1);
    assert_eq!(rig.reads("a"), "t0 t1");
}

#[test]
fn a_static_members_successor_takes_over_with_no_rebalance() {
    let mut rig = Rig::pair(fixed("a"));
    let epoch = rig.describe().epoch;
    let old = rig.epoch("a");
    rig.join(fixed("a2")).unwrap();
    assert_eq!((rig.reads("a2").as_str(), rig.ended_with("a")), ("t0", Some(ErrorCode::InstanceFenced)));
    assert!(rig.assignments["a2"].topics[0].partitions[0].assigned_epoch > old);
    assert_eq!(rig.join(fixed("a")).unwrap_err().code(), ErrorCode::InstanceFenced);
    assert_eq!(rig.commit(commit("a", old, "t", 0, 1)), Err(ErrorCode::InstanceFenced));

    rig.leave("a2", false);
    rig.pass(9000);
    rig.join(fixed("a3")).unwrap();
    assert_eq!((rig.reads("a3").as_str(), rig.describe().epoch), ("t0", epoch));
    rig.leave("a3", true);
    assert_eq!(rig.reads("b"), "t0 t1");
}

#[test]
fn a_pattern_follows_whole_names_and_marks_what_came_later() {
    let mut rig = Rig::new(&[("a", 1), ("ab", 1), ("__x", 1)]);
    rig.join(matching("m", "a|c|_.*")).unwrap();
    rig.put_topic("c", 1);
    rig.put_topic("a", 2);
    assert_eq!([rig.reads("m"), rig.cause()], ["a0 a1* c0*", "topic a grew to 2 partitions"]);
    rig.say("m", Request::Subscription(Subscription { topics: vec!["ab".into()], pattern: "c".into() }));
    assert_eq!(rig.reads("m"), "ab0 c0*");
}

#[test]
fn what_is_added_while_a_group_is_empty_or_moving_counts_as_later() {
    let mut rig = Rig::new(&[("t", 1)]);
    rig.commit(commit("", 0, "t", 0, 1)).unwrap();
    rig.put_topic("t", 2);
    rig.join(join("a", &["t", "u"])).unwrap();
    put_topic(&mut rig.image, "u", 1);
    rig.fail_over();
    rig.join(join("a", &["t", "u"])).unwrap();
    assert_eq!(rig.reads("a"), "t0 t1* u0*");
}

#[test]
fn a_deleted_topic_takes_its_offsets_and_holds_nobody_up() {
    let mut rig = Rig::new(&[("t", 2)]);
    rig.join(join("a", &["t"])).unwrap();
    rig.commit(commit("a", 1, "t", 0, 5)).unwrap();
    rig.join(join("b", &["t"])).unwrap();
    rig.delete_topic("t");
    rig.put_topic("t", 2);
    assert_eq!([rig.reads("a"), rig.reads("b")], ["t0*", "t1*"]);
    assert_eq!((rig.offsets(), rig.describe().state()), (vec![], GroupState::Stable));
}

#[test]
fn a_bad_join_is_refused_with_its_fault_and_leaves_nothing() {
    let mut rig = Rig::new(&[]);
    for (bad, fault) in [
        (join("", &[]), "needs an id"),
        (join("a\n", &[]), "control character"),
        (join(&"a".repeat(1025), &[]), "1024 bytes"),
        (join("a", &["a/b"]), "'/'"),
        (join("a", &["t"; 10_001]), "at most 10000 topics"),
        (matching("a", "a)|(b"), "cannot use the pattern"),
        (matching("a", "(a{999}){999}"), "cannot use the pattern"),
        (Join { session_timeout_ms: 99, ..join("a", &[]) }, "100 ms"),
        (Join { member_epoch: 3, ..join("a", &[]) }, "is not in group"),
    ] {
        let error = rig.join(bad).unwrap_err();
        assert!(error.message().contains(fault), "{error}");
    }
    assert!(rig.log.is_empty() && rig.shard.groups.is_empty());
}

#[test]
fn a_join_to_a_large_group_writes_only_for_the_members_that_it_affects() {
    let mut rig = Rig::new(&[]);
    (0..999).for_each(|number| rig.join(join(&format!("m{number}"), &["t"])).unwrap());
    rig.put_topic("t", 10_000);
    let written = rig.log.len();
    rig.join(join("new", &["t"])).unwrap();
    // The group, the newcomer and its assignment, and ten members that each give up a partition.
    assert_eq!(rig.log.len() - written, 13);
    (0..999).for_each(|number| rig.acknowledge(&format!("m{number}")));
    assert!(rig.assignments.values().all(|assignment| assignment.topics[0].partitions.len() == 10));
}

#[test]
fn members_that_join_during_one_write_are_each_assigned_once() {
    let mut rig = Rig::new(&[("t", 200)]);
    rig.is_writing = true;
    for number in 0..100 {
        rig.join(join(&format!("m{number}"), &["t"])).unwrap();
    }
    assert_eq!(rig.describe().state(), GroupState::Reconciling);
    rig.finish_writing();

    assert_eq!(rig.describe().state(), GroupState::Stable);
    assert_eq!(rig.assignments.len(), 100);
    assert!(rig.assignments.values().all(|assignment| assignment.topics[0].partitions.len() == 2));
}
