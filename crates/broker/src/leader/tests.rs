//! A leader, broker 1, with brokers 2 and 3 as its followers.

use super::*;

const RULES: ReviewContext<'_> = ReviewContext {
    max_lag_ticks: 40,
    returns_to_preferred: true,
    reaches_metadata: true,
    full_disks: &[],
    stored_version: 1,
};
const LINK: Link = Link { broker_epoch: 7, subscription: 1 };

fn leader_and_isr(replicas: [i32; 3], in_sync: &[i32], partition_epoch: i32) -> LeaderAndIsr {
    let replicas = replicas.map(NodeId).into();
    let in_sync_replicas = in_sync.iter().copied().map(NodeId).collect();
    let partition = Partition { replicas, in_sync_replicas, partition_epoch, ..Partition::default() };
    LeaderAndIsr { partition, image_version: 1, min_in_sync: 2, write_caching: false }
}

fn at(offset: i64) -> Progress {
    Progress { start: Offset::ZERO, written: Offset(offset), synced: Offset(offset) }
}

fn leader(leader_and_isr: LeaderAndIsr) -> Leader<char> {
    let mut leader = Leader::new(NodeId(1), leader_and_isr, at(0), Offset::ZERO);
    for id in [2, 3] {
        assert!(leader.link(NodeId(id), LINK, Offset::ZERO));
    }
    leader
}

impl Leader<char> {
    fn hears(&mut self, id: i32, progress: Progress) -> i64 {
        self.report(NodeId(id), LINK, progress, true);
        self.advance(self.own);
        self.high_watermark.0
    }

    fn after_ticks(&mut self, ticks: u32) -> Option<Proposal> {
        (0..ticks).for_each(|_| self.tick());
        self.review_under(RULES)
    }

    fn review_under(&mut self, context: ReviewContext<'_>) -> Option<Proposal> {
        self.review(context, |_, epoch| epoch == LINK.broker_epoch).cloned()
    }

    fn committed(&mut self) -> String {
        std::iter::from_fn(|| self.pop_committed()).collect()
    }
}

#[test]
fn an_append_and_its_duplicate_wait_until_every_in_sync_replica_has_synced() {
    let mut leader = leader(leader_and_isr([1, 2, 3], &[1, 2, 3], 0));
    [(2, 'a'), (4, 'b'), (2, 'A')].into_iter().for_each(|(end, name)| leader.wait(Offset(end), name));
    leader.advance(Progress { synced: Offset(2), ..at(4) });
    assert_eq!(leader.hears(2, at(4)), 0);
    assert_eq!(leader.hears(3, Progress { synced: Offset(0), ..at(4) }), 0);
    assert_eq!((leader.hears(3, at(4)), leader.committed()), (2, "aA".to_owned()));
    leader.advance(at(4));
    assert_eq!(leader.committed(), "b");
}

#[test]
fn with_write_caching_a_write_counts_before_it_is_synced() {
    let mut leader = leader(LeaderAndIsr { write_caching: true, ..leader_and_isr([1, 2, 3], &[1, 2], 0) });
    let unsynced = Progress { synced: Offset::ZERO, ..at(4) };
    leader.advance(unsynced);
    assert_eq!(leader.hears(2, unsynced), 4);
}

#[test]
fn the_high_watermark_stops_below_the_minimum_even_while_a_follower_is_proposed() {
    let mut leader = leader(leader_and_isr([1, 2, 3], &[1], 0));
    leader.advance(at(5));
    assert_eq!(leader.hears(2, at(5)), 0);
    assert!(leader.after_ticks(0).is_some() && !leader.advance(at(5)));
    leader.set_leader_and_isr(leader_and_isr([1, 2, 3], &[1, 2], 1));
    assert!(leader.advance(at(5)));
}

#[test]
fn the_high_watermark_waits_for_a_proposed_follower_until_the_partitions_epoch_ends() {
    let mut leader = leader(leader_and_isr([1, 2, 3], &[1, 2], 0));
    leader.hears(3, at(0));
    let joining = Proposal::InSync { joining: vec![(NodeId(3), 7)], leaving: vec![] };
    assert_eq!(leader.after_ticks(0), Some(joining.clone()));
    leader.advance(at(5));
    leader.hears(2, at(5));
    assert_eq!((leader.after_ticks(100), leader.hears(2, at(5))), (Some(joining), 0));
    leader.set_leader_and_isr(leader_and_isr([1, 2, 3], &[1, 2], 1));
    assert_eq!(leader.hears(2, at(5)), 5);
}

#[test]
fn a_follower_lags_only_while_it_lacks_something_and_counts_until_its_removal_is_committed() {
    let mut leader = leader(leader_and_isr([1, 2, 3], &[1, 2, 3], 0));
    leader.hears(2, at(0));
    leader.hears(3, at(0));
    assert_eq!(leader.after_ticks(1000), None);
    leader.advance(at(5));
    leader.hears(2, at(5));
    assert_eq!(leader.after_ticks(40), None);
    assert_eq!(leader.after_ticks(1), Some(Proposal::InSync { joining: vec![], leaving: vec![NodeId(3)] }));
    assert_eq!(leader.hears(2, at(5)), 0);
    leader.set_leader_and_isr(leader_and_isr([1, 2, 3], &[1, 2], 1));
    assert_eq!((leader.after_ticks(0), leader.hears(2, at(5))), (None, 5));
}

#[test]
fn a_follower_from_an_ended_session_or_an_older_link_neither_joins_nor_counts() {
    let mut leader = leader(leader_and_isr([1, 2, 3], &[1, 2], 0));
    leader.hears(3, at(0));
    assert_eq!(leader.review(RULES, |_, epoch| epoch == 8), None);

    leader.advance(at(5));
    assert!(leader.link(NodeId(2), Link { subscription: 2, ..LINK }, Offset::ZERO));
    assert!(!leader.link(NodeId(2), LINK, Offset::ZERO));
    assert_eq!(leader.hears(2, at(5)), 0);
}

#[test]
fn a_new_leader_has_no_current_high_watermark_and_admits_nobody_until_the_start_of_its_epoch() {
    let mut leader = Leader::<char>::new(NodeId(1), leader_and_isr([1, 2, 3], &[1, 2], 0), at(9), Offset(4));
    [2, 3].into_iter().for_each(|id| assert!(leader.link(NodeId(id), LINK, Offset::ZERO)));
    leader.hears(3, at(6));
    assert_eq!((leader.has_current_high_watermark(), leader.after_ticks(0)), (false, None));
    leader.hears(2, at(9));
    assert!(leader.has_current_high_watermark());
}

#[test]
fn the_lead_goes_to_the_preferred_replica_once_it_has_everything_and_appends_resume_only_without_a_quorum() {
    let mut leader = leader(leader_and_isr([2, 1, 3], &[1, 2], 0));
    leader.hears(2, at(0));
    assert_eq!((leader.after_ticks(19), leader.takes_appends()), (None, true));
    leader.advance(at(3));
    assert_eq!((leader.after_ticks(1), leader.takes_appends()), (None, false));
    leader.hears(2, at(3));
    assert_eq!(leader.after_ticks(0), Some(Proposal::Successor(NodeId(2))));
    assert_eq!(
        (leader.after_ticks(100), leader.takes_appends()),
        (Some(Proposal::Successor(NodeId(2))), false)
    );
    let without_quorum = ReviewContext { reaches_metadata: false, ..RULES };
    assert_eq!((leader.review_under(without_quorum), leader.takes_appends()), (None, true));
}

#[test]
fn appends_resume_if_the_preferred_replica_does_not_get_everything_in_time() {
    let mut leader = leader(leader_and_isr([2, 1, 3], &[1, 2], 0));
    leader.hears(2, at(0));
    leader.after_ticks(19);
    leader.advance(at(3));
    assert_eq!((leader.after_ticks(1), leader.takes_appends()), (None, false));
    assert_eq!((leader.after_ticks(5), leader.takes_appends()), (None, true));
}

#[test]
fn an_operators_election_waits_until_the_successor_has_every_write() {
    let mut leader = leader(leader_and_isr([2, 1, 3], &[1, 2], 0));
    leader.hears(2, at(0));
    leader.advance(at(3));
    let mut asked = leader_and_isr([2, 1, 3], &[1, 2], 1);
    asked.partition.successor = Some(NodeId(2));
    leader.set_leader_and_isr(asked);
    let context = ReviewContext { returns_to_preferred: false, ..RULES };
    assert_eq!((leader.review_under(context), leader.takes_appends()), (None, false));
    leader.hears(2, at(3));
    assert_eq!(leader.review_under(context), Some(Proposal::Successor(NodeId(2))));
}

#[test]
fn a_leader_with_a_full_disk_hands_over_only_to_a_replica_with_room() {
    let successor = |replicas, full: &[i32]| {
        let mut leader = leader(leader_and_isr(replicas, &[1, 2, 3], 0));
        [2, 3].into_iter().for_each(|id| _ = leader.hears(id, at(0)));
        (0..100).for_each(|_| leader.tick());
        leader.review_under(ReviewContext {
            full_disks: &full.iter().copied().map(NodeId).collect::<Vec<_>>(),
            ..RULES
        })
    };
    assert_eq!(successor([1, 2, 3], &[1, 2]), Some(Proposal::Successor(NodeId(3))));
    assert_eq!(successor([1, 2, 3], &[1, 2, 3]), None);
    assert_eq!(successor([2, 1, 3], &[2]), None, "the lead does not return to a full disk");
}

#[test]
fn commits_wait_only_a_second_for_a_follower_with_a_full_disk() {
    let mut leader = leader(leader_and_isr([1, 2, 3], &[1, 2, 3], 0));
    leader.hears(3, at(0));
    leader.advance(at(5));
    leader.hears(2, at(5));
    assert_eq!(leader.after_ticks(5), None);
    let leaving = Proposal::InSync { joining: vec![], leaving: vec![NodeId(3)] };
    assert_eq!(leader.review_under(ReviewContext { full_disks: &[NodeId(3)], ..RULES }), Some(leaving));
}

#[test]
fn the_last_replica_in_sync_commits_only_once_the_eligible_one_is_released() {
    let alone =
        |partition_epoch| LeaderAndIsr { min_in_sync: 1, ..leader_and_isr([1, 2, 3], &[1], partition_epoch) };
    let mut with_eligible = alone(0);
    with_eligible.partition.eligible_replicas = vec![NodeId(2)];

    let mut idle = leader(with_eligible.clone());
    assert_eq!((idle.after_ticks(119), idle.after_ticks(1)), (None, Some(Proposal::Release)));

    let mut busy = leader(with_eligible);
    assert!(!busy.advance(at(5)));
    assert_eq!(busy.review_under(ReviewContext { stored_version: 0, ..RULES }), None);
    assert_eq!(busy.review_under(RULES), Some(Proposal::Release));
    assert!(!busy.advance(at(5)));
    busy.set_leader_and_isr(alone(1));
    assert!(busy.advance(at(5)));
}

#[test]
fn a_leader_rests_only_while_ticks_could_change_nothing() {
    let level = |leader_and_isr| {
        let mut leader = leader(leader_and_isr);
        [2, 3].into_iter().for_each(|id| _ = leader.hears(id, at(0)));
        leader.after_ticks(100);
        leader
    };
    assert!(!level(leader_and_isr([1, 2, 3], &[1, 2], 0)).is_idle(), "a follower is out of sync");
    assert!(!level(leader_and_isr([2, 1, 3], &[1, 2, 3], 0)).is_idle(), "another is the preferred leader");

    let mut leader = level(leader_and_isr([1, 2, 3], &[1, 2, 3], 0));
    assert!(leader.is_idle() && leader.after_ticks(1000).is_none() && leader.is_idle());
    leader.advance(at(1));
    leader.hears(2, at(1));
    assert!(!leader.is_idle(), "a follower lacks a record");
    leader.hears(3, at(1));
    assert!(leader.is_idle());
    leader.link(NodeId(3), Link { subscription: 2, ..LINK }, Offset::ZERO);
    assert!(!leader.is_idle(), "a follower has yet to report");
}
