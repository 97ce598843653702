//! Placement, in-sync sets, elections and moves.

use anabranch_api::internal::proposal::Change;
use anabranch_api::internal::{
    BrokerSession, InSyncChange, LogEnd, LogReport, PartitionKey, Proposal, ProposeRequest,
};
use anabranch_api::v1::Placement;
use anabranch_cluster::image::Partition;
use anabranch_cluster::names::OFFSETS_TOPIC;

use super::*;

/// Brokers 1 to 4, and a topic whose one partition is on the first three.
pub(super) fn replicated(write_caching: bool) -> Cluster {
    let mut cluster = Cluster::new(4);
    (1..=4).for_each(|id| drop(cluster.broker(id)));
    let request = CreateTopicRequest {
        name: "t".into(),
        placements: vec![Placement { replicas: vec![1, 2, 3] }],
        configs: [("write.caching".into(), write_caching.to_string())].into(),
        ..CreateTopicRequest::default()
    };
    cluster.create(request).unwrap();
    cluster
}

fn numbers(ids: &[NodeId]) -> Vec<i32> {
    ids.iter().map(|id| id.0).collect()
}

impl Cluster {
    pub(super) fn partition(&self) -> &Partition {
        &self.image.topic("t").unwrap().partitions[0]
    }

    /// The leader, and the in-sync set.
    pub(super) fn roles(&self) -> (Option<i32>, Vec<i32>) {
        (self.partition().leader.map(|id| id.0), numbers(&self.partition().in_sync_replicas))
    }

    pub(super) fn key(&self) -> Option<PartitionKey> {
        Some(PartitionKey { topic_id: self.image.topic("t").unwrap().id.to_bytes(), partition: 0 })
    }

    fn session(&self, id: i32) -> BrokerSession {
        BrokerSession { id, epoch: self.image.brokers[&NodeId(id)].epoch }
    }

    pub(super) fn fence(&mut self, id: i32) {
        let member = Member { role: Role::Broker, id: NodeId(id) };
        self.change(|controller, draft| {
            controller.fence(draft, &[member]);
            Ok(())
        })
        .unwrap();
    }

    /// Registers a broker after a crash, with a log that ends at this epoch and offset.
    pub(super) fn crash_back(&mut self, id: i32, (last_epoch, offset): (i32, i64), cut: bool) {
        let log_report = LogReport {
            partition: self.key(),
            end: Some(LogEnd { last_epoch, offset }),
            cut,
            damaged: false,
        };
        let request = registration(Role::Broker, Some(id), &self.image.version.to_string());
        self.register(RegisterRequest { log_reports: vec![log_report], ..request }).unwrap();
    }

    pub(super) fn proposal(&self, from: i32, change: Change) -> ProposeRequest {
        let proposal = Proposal {
            partition: self.key(),
            partition_epoch: self.partition().partition_epoch,
            change: Some(change),
        };
        ProposeRequest {
            broker: Some(self.session(from)),
            proposals: vec![proposal],
            stored_version: self.image.version,
        }
    }

    pub(super) fn send(&mut self, request: ProposeRequest) {
        self.change(|controller, draft| controller.propose(draft, request)).unwrap();
    }

    fn joining(&self, id: i32) -> ProposeRequest {
        let change = InSyncChange { joining: vec![self.session(id)], leaving: vec![] };
        self.proposal(self.roles().0.unwrap(), Change::InSync(change))
    }

    pub(super) fn catch_up(&mut self, id: i32) {
        self.send(self.joining(id));
    }

    fn start_move(&mut self, target: &[i32]) {
        let key = PartitionId::new(self.image.topic("t").unwrap().id, 0);
        let target = target.iter().copied().map(NodeId).collect::<Vec<_>>();
        self.change(|_, draft| moves::start(draft, key, &target)).unwrap();
    }
}

#[test]
fn a_replica_that_left_while_commits_went_on_never_leads_and_one_that_left_after_may() {
    let mut cluster = replicated(false);
    [3, 2, 1].into_iter().for_each(|id| cluster.fence(id));
    cluster.crash_back(3, (0, 9), false);
    assert_eq!(
        (cluster.roles(), cluster.partition().awaited()),
        ((None, vec![]), "broker 2 or 1".to_owned())
    );
    let intact_since_epoch = cluster.session(2).epoch;
    cluster
        .register(RegisterRequest { intact_since_epoch, ..registration(Role::Broker, Some(2), "again") })
        .unwrap();
    assert_eq!(cluster.roles(), (Some(2), vec![2]));
    cluster.catch_up(3);
    assert_eq!(cluster.partition().eligible_replicas, []);
}

#[test]
fn a_leader_that_restarts_within_its_session_gives_way_to_a_replica_that_did_not() {
    let mut cluster = replicated(false);
    cluster.crash_back(1, (0, 5), false);
    assert_eq!(cluster.roles(), (Some(2), vec![2, 3]));
}

#[test]
fn a_replica_that_may_have_lost_its_tail_waits_for_the_others_and_the_most_complete_leads() {
    for (write_caching, cut) in [(true, false), (false, true)] {
        let mut cluster = replicated(write_caching);
        [3, 2, 1].into_iter().for_each(|id| cluster.fence(id));
        cluster.crash_back(1, (0, 9), cut);
        assert_eq!((cluster.roles().0, cluster.partition().awaited()), (None, "broker 2".to_owned()));
        cluster.crash_back(2, (1, 7), cut);
        assert_eq!(cluster.roles(), (Some(2), vec![2]));
    }
}

#[test]
fn a_replica_that_stopped_cleanly_leads_at_once_even_with_write_caching() {
    let mut cluster = replicated(true);
    let intact_since_epoch = cluster.session(2).epoch;
    [3, 2, 1].into_iter().for_each(|id| cluster.fence(id));
    cluster
        .register(RegisterRequest { intact_since_epoch, ..registration(Role::Broker, Some(2), "again") })
        .unwrap();
    assert_eq!(cluster.roles().0, Some(2));
}

#[test]
fn a_delayed_proposal_cannot_bring_in_a_broker_that_has_since_been_wiped() {
    let mut cluster = replicated(false);
    cluster.fence(3);
    cluster.crash_back(3, (0, 9), false);
    let delayed = cluster.joining(3);
    let epoch = cluster.partition().partition_epoch;
    cluster.fence(3);
    let mut wiped = registration(Role::Broker, Some(3), "wiped");
    wiped.details.as_mut().unwrap().directory_id = "another".into();
    cluster.register(wiped).unwrap();
    cluster.send(delayed);
    assert_eq!((cluster.roles().1, cluster.partition().partition_epoch), (vec![1, 2], epoch + 1));
}

#[test]
fn only_the_leader_proposes_and_only_at_the_present_epoch() {
    let mut cluster = replicated(false);
    let leaving = |id| Change::InSync(InSyncChange { joining: vec![], leaving: vec![id] });
    let stale = cluster.proposal(1, leaving(2));
    let foreign = cluster.proposal(2, leaving(1));
    cluster.send(foreign);
    cluster.send(cluster.proposal(1, leaving(3)));
    cluster.send(stale);
    cluster.send(cluster.proposal(1, Change::Successor(3)));
    assert_eq!(cluster.roles(), (Some(1), vec![1, 2]));
}

#[test]
fn a_damaged_replica_steps_out_unless_it_is_the_last() {
    let mut cluster = replicated(false);
    for id in 1..=3 {
        cluster.send(cluster.proposal(id, Change::Damaged(true)));
    }
    assert_eq!((cluster.roles(), cluster.partition().leader_candidates().count()), ((Some(3), vec![3]), 1));
}

#[test]
fn a_move_ends_once_the_new_replica_is_in_sync_and_the_old_leader_has_handed_over() {
    let mut cluster = replicated(false);
    cluster.start_move(&[4, 2, 3]);
    cluster.catch_up(4);
    assert_eq!(numbers(&cluster.partition().replicas), [4, 2, 3, 1]);
    cluster.send(cluster.proposal(1, Change::Successor(4)));
    let partition = cluster.partition();
    assert_eq!((numbers(&partition.replicas), numbers(&partition.former_replicas)), (vec![4, 2, 3], vec![1]));
    assert!(!partition.is_moving() && cluster.roles() == (Some(4), vec![2, 3, 4]));
}

#[test]
fn a_cancelled_move_leaves_the_replicas_that_there_were() {
    let mut cluster = replicated(false);
    cluster.start_move(&[1, 2, 4]);
    let key = PartitionId::new(cluster.image.topic("t").unwrap().id, 0);
    cluster.change(|_, draft| moves::cancel(draft, key)).unwrap();
    let partition = cluster.partition();
    assert_eq!((numbers(&partition.replicas), numbers(&partition.former_replicas)), (vec![1, 2, 3], vec![4]));
    assert!(!partition.is_moving());
}

#[test]
fn a_replica_that_comes_back_ends_the_epoch_in_which_it_reported_its_old_log() {
    let mut cluster = replicated(false);
    cluster.start_move(&[1, 2, 4]);
    cluster.catch_up(4);
    let epoch = cluster.partition().leader_epoch;
    cluster.start_move(&[1, 2, 3]);
    assert_eq!((cluster.roles(), cluster.partition().leader_epoch), ((Some(1), vec![1, 2, 4]), epoch + 1));
}

#[test]
fn internal_topics_grow_to_three_replicas_as_brokers_arrive() {
    let mut cluster = Cluster::new(1);
    for id in 1..=4 {
        cluster.broker(id);
        let partitions = &cluster.image.topic(OFFSETS_TOPIC).unwrap().partitions;
        assert!(
            partitions
                .iter()
                .all(|one| one.replicas.len() == id.min(3) as usize && one.min_in_sync(None) == 1)
        );
    }
}

#[test]
fn replicas_go_to_different_racks_and_leaders_and_their_successors_go_round() {
    let mut cluster = Cluster::new(6);
    for id in 0..6 {
        let mut request = registration(Role::Broker, Some(id), "first");
        request.details.as_mut().unwrap().rack = (id / 2).to_string();
        cluster.register(request).unwrap();
    }
    cluster.create(CreateTopicRequest { replication_factor: None, ..topic("t", 60) }).unwrap();
    let partitions = &cluster.image.topic("t").unwrap().partitions;
    for id in (0..6).map(NodeId) {
        let led: Vec<_> = partitions.iter().filter(|one| one.leader == Some(id)).collect();
        let successors: std::collections::BTreeSet<_> = led.iter().map(|one| one.replicas[1]).collect();
        let held = partitions.iter().filter(|one| one.replicas.contains(&id)).count();
        assert!(
            led.len() == 10 && successors.len() > 1 && held.abs_diff(30) <= 1,
            "{id}: {held} {successors:?}"
        );
    }
    assert!(partitions.iter().all(|one| one.replicas.iter().map(|id| 1 << (id.0 / 2)).sum::<i32>() == 0b111));
}

#[test]
fn an_older_directory_cannot_stand_in_for_the_only_whole_replica() {
    let mut cluster = replicated(false);
    [3, 2, 1].into_iter().for_each(|id| cluster.fence(id));
    cluster.operate(super::operations::accept_loss(2)).unwrap();
    let end = Some(LogEnd { last_epoch: 0, offset: 5 });
    let mut stale = registration(Role::Broker, Some(1), "stale");
    stale.details.as_mut().unwrap().directory_id = "an older one".into();
    stale.log_reports = vec![LogReport { partition: cluster.key(), end, cut: false, damaged: false }];
    assert!(cluster.register(stale).unwrap_err().to_string().contains("has the only whole replica of"));
}
