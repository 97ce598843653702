//! Brokers whose directories are put back from older copies.

use anabranch_api::internal::proposal::Change;
use anabranch_api::internal::{LogEnd, LogReport, Node, PartitionInfo};
use anabranch_api::v1::{ElectionType, Placement};
use prost::Message;

use super::operations::{accept_loss, elect};
use super::replicas::replicated;
use super::*;

/// Brokers 1 and 2, and a topic whose one partition is on both.
fn with_two_replicas() -> Cluster {
    let mut cluster = Cluster::new(2);
    (1..=2).for_each(|id| drop(cluster.broker(id)));
    let placements = vec![Placement { replicas: vec![1, 2] }];
    cluster.create(CreateTopicRequest { name: "t".into(), placements, ..Default::default() }).unwrap();
    cluster
}

fn end(last_epoch: i32, offset: i64) -> LogEnd {
    LogEnd { last_epoch, offset }
}

impl Cluster {
    /// The registration of a broker that did not stop cleanly, and whose directory has seen this version.
    fn return_with(&self, id: i32, stored_version: u64, end: LogEnd) -> RegisterRequest {
        RegisterRequest {
            stored_version: Some(stored_version),
            log_reports: vec![LogReport {
                partition: self.key(),
                end: Some(end),
                cut: false,
                damaged: false,
            }],
            ..registration(Role::Broker, Some(id), &self.image.version.to_string())
        }
    }

    fn bring_back(&mut self, id: i32, stored_version: u64, end: LogEnd) {
        self.register(self.return_with(id, stored_version, end)).unwrap();
    }

    fn ask(&mut self, from: i32, change: Change) {
        self.send(self.proposal(from, change));
    }

    fn waits_for_operator(&self) -> bool {
        self.roles().0.is_none() && self.partition().awaited().contains("broker 1 came back without")
    }
}

#[test]
fn after_a_crash_a_replica_waits_for_the_other_one_that_may_lead() {
    for mut cluster in [replicated(false), with_two_replicas()] {
        let seen = cluster.image.version;
        [3, 2, 1].into_iter().for_each(|id| cluster.fence(id));
        cluster.bring_back(1, seen, end(0, 1000));
        assert_eq!((cluster.roles().0, cluster.partition().awaited()), (None, "broker 2".to_owned()));
        cluster.bring_back(2, seen, end(0, 10_000));
        assert_eq!(cluster.roles(), (Some(2), vec![2]));
    }
}

#[test]
fn a_doubtful_replica_that_has_had_a_leader_says_again_where_it_ends() {
    let mut cluster = with_two_replicas();
    let seen = cluster.image.version;
    cluster.fence(2);
    cluster.bring_back(2, seen, end(0, 38));
    cluster.fence(1);
    cluster.bring_back(1, seen, end(0, 50));
    assert_eq!(cluster.roles().0, None);
    cluster.ask(2, Change::LogEnd(end(0, 57)));
    assert_eq!(cluster.roles().0, Some(2));
}

#[test]
fn an_older_copy_is_not_counted_on_even_if_its_last_epoch_is_the_highest() {
    let mut cluster = replicated(false);
    let old = cluster.image.version;
    cluster.fence(3);
    cluster.ask(1, Change::Release(true));
    let seen = cluster.image.version;
    [2, 1].into_iter().for_each(|id| cluster.fence(id));
    cluster.bring_back(1, old, end(1, 1000));
    cluster.bring_back(2, seen, end(0, 10_000));
    assert_eq!(cluster.roles(), (Some(2), vec![2]));
}

#[test]
fn a_replica_that_went_on_alone_leads_after_a_crash_and_not_as_a_copy_from_before() {
    let went_on_alone = || {
        let mut cluster = with_two_replicas();
        let before = cluster.image.version;
        cluster.fence(2);
        assert_eq!(cluster.partition().eligible_replicas, [NodeId(2)]);
        cluster.ask(1, Change::Release(true));
        cluster.fence(1);
        (cluster, before)
    };
    let (mut crashed, before) = went_on_alone();
    crashed.bring_back(1, before + 1, end(0, 20));
    assert_eq!(crashed.roles().0, Some(1));

    let (mut copied, before) = went_on_alone();
    copied.bring_back(1, before, end(0, 5));
    copied.bring_back(2, before, end(0, 10));
    assert!(copied.waits_for_operator());
    copied.operate(elect(ElectionType::Unclean)).unwrap();
    assert_eq!(copied.roles(), (Some(2), vec![2]));
}

#[test]
fn a_delayed_registration_is_not_taken_for_an_older_copy() {
    let mut cluster = with_two_replicas();
    let delayed = cluster.return_with(1, cluster.image.version, end(0, 5));
    cluster.register(delayed.clone()).unwrap();
    cluster.ask(1, Change::Damaged(true));
    cluster.fence(1);
    assert_eq!(cluster.register(delayed).unwrap_err().code(), ErrorCode::Unavailable);
}

#[test]
fn a_conflict_stops_the_partition_until_an_operator_gives_one_side_up() {
    let in_conflict = || {
        let mut cluster = with_two_replicas();
        cluster.ask(2, Change::Conflict(end(0, 10)));
        cluster.ask(1, Change::LogEnd(end(1, 7)));
        cluster.ask(2, Change::LogEnd(end(0, 10)));
        assert!(cluster.waits_for_operator());
        cluster
    };
    let mut cluster = in_conflict();
    cluster.operate(elect(ElectionType::Unclean)).unwrap();
    cluster.ask(2, Change::Conflict(end(0, 10)));
    assert_eq!(cluster.roles().0, Some(1));

    let mut cluster = in_conflict();
    cluster.fence(1);
    cluster.operate(accept_loss(1)).unwrap();
    assert_eq!(cluster.roles().0, Some(2));
    assert!(cluster.partition().has_given_up(1));
}

#[test]
fn version_1_stores_nothing_new_and_its_unclean_elections_stand_once_the_version_is_raised() {
    let mut cluster = with_two_replicas();
    cluster.image.cluster.as_mut().unwrap().cluster_version = 1;
    cluster.fence(2);
    assert_eq!(cluster.partition().eligible_replicas, []);
    cluster.ask(1, Change::Release(true));
    cluster.fence(1);
    cluster.bring_back(2, 0, end(0, 5));
    cluster.operate(elect(ElectionType::Unclean)).unwrap();
    assert_eq!(
        (cluster.partition().unclean_leader_epoch, cluster.image.brokers[&NodeId(1)].stored_version),
        (0, 0)
    );

    cluster
        .change(|controller, draft| controller.raise_version(draft, 2, &BTreeMap::new(), Vec::new()))
        .unwrap();
    assert!(cluster.partition().has_given_up(0));
}

#[test]
fn records_as_version_2_stored_them_keep_their_meaning() {
    let node = Node::decode(&b"\x10\x01\x38\x2a"[..]).unwrap();
    assert_eq!((node.id, node.stored_version), (1, 42));
    let partition = PartitionInfo::decode(&b"\x78\x02\x80\x01\x07\x88\x01\x03"[..]).unwrap();
    assert_eq!(partition.successor, Some(2));
    assert_eq!(partition.unclean_leader_epoch, 7);
    assert_eq!(partition.rolled_back_replica, Some(3));
}
