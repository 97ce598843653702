//! Draining, balancing, elections, lost disks and the cluster's version.

use anabranch_api::internal::operate_request::Operation;
use anabranch_api::internal::{LogEnd, LogReport, OperateRequest, PartitionKey};
use anabranch_api::v1::{self, ElectionType, PartitionChanges, VersionRange};
use anabranch_cluster::names::OFFSETS_TOPIC;

use super::replicas::replicated;
use super::*;

pub(super) fn accept_loss(id: i32) -> Operation {
    Operation::AcceptDiskLoss(v1::AcceptDiskLossRequest { broker_id: Some(id), ..Default::default() })
}

fn drain(id: i32) -> Operation {
    Operation::DrainBroker(v1::DrainBrokerRequest { broker_id: Some(id), ..Default::default() })
}

pub(super) fn elect(election: ElectionType) -> Operation {
    let selectors = vec![v1::PartitionSelector { topic: "t".into(), partitions: vec![0] }];
    Operation::ElectLeaders(v1::ElectLeadersRequest {
        r#type: election.into(),
        selectors,
        ..Default::default()
    })
}

fn refusal(changes: &PartitionChanges) -> ErrorCode {
    changes.refused[0].error.as_ref().unwrap().code()
}

impl Cluster {
    pub(super) fn operate(&mut self, operation: Operation) -> Result<PartitionChanges> {
        let request = OperateRequest { operation: Some(operation), ..OperateRequest::default() };
        self.change(|controller, draft| controller.operate(draft, request)).map(|(_, changes)| changes)
    }

    fn broker_in(&mut self, id: i32, rack: &str) {
        let mut request = registration(Role::Broker, Some(id), "first");
        request.details.as_mut().unwrap().rack = rack.into();
        self.register(request).unwrap();
    }

    pub(super) fn create_replicated(&mut self, name: &str, partitions: i32, factor: i32) {
        self.create(CreateTopicRequest { replication_factor: Some(factor), ..topic(name, partitions) })
            .unwrap();
    }

    /// Each partition's replicas once its move is done, for the topics whose names start with `prefix`.
    pub(super) fn targets(&self, prefix: &str) -> Vec<Vec<i32>> {
        let topics = self.image.topics.values().filter(|topic| topic.name.starts_with(prefix));
        topics
            .flat_map(|topic| topic.partitions.iter())
            .map(|one| one.target_replicas().map(|id| id.0).collect())
            .collect()
    }
}

/// How far apart the brokers from 1 to `brokers` are in how often they appear.
fn spread<'a>(ids: impl Iterator<Item = &'a i32> + Clone, brokers: i32) -> usize {
    let counts = || (1..=brokers).map(|broker| ids.clone().filter(|id| **id == broker).count());
    counts().max().unwrap() - counts().min().unwrap()
}

#[test]
fn a_drained_brokers_replicas_keep_their_racks_apart_and_undoing_it_brings_them_back() {
    let mut cluster = Cluster::new(6);
    (1..=6).for_each(|id| cluster.broker_in(id, ["a", "b", "c"][id as usize % 3]));
    cluster.create_replicated("t", 12, 3);
    let sorted = |mut lists: Vec<Vec<i32>>| {
        lists.iter_mut().for_each(|list| list.sort_unstable());
        lists
    };
    let before = sorted(cluster.targets(""));
    let moved = cluster.operate(drain(1)).unwrap().changed_count as usize;
    assert_eq!(moved, before.iter().filter(|list| list.contains(&1)).count());
    for list in cluster.targets("") {
        let racks: std::collections::BTreeSet<_> = list.iter().map(|id| id % 3).collect();
        assert!(!list.contains(&1) && racks.len() == 3, "{list:?}");
    }
    assert_eq!(cluster.operate(drain(1)).unwrap().changed_count, 0);

    cluster
        .operate(Operation::UndrainBroker(v1::UndrainBrokerRequest {
            broker_id: Some(1),
            ..Default::default()
        }))
        .unwrap();
    assert_eq!(sorted(cluster.targets("")), before);
    assert!(!cluster.image.brokers[&NodeId(1)].draining);
}

#[test]
fn a_drain_spreads_many_small_topics_and_shrinks_only_the_internal_ones() {
    let mut cluster = Cluster::new(3);
    (1..=3).for_each(|id| drop(cluster.broker(id)));
    (0..30).for_each(|number| cluster.create_replicated(&format!("small-{number}"), 1, 1));
    cluster.create_replicated("wide", 1, 3);
    let error = cluster.operate(drain(3)).unwrap_err();
    assert!(error.message().contains("wide-0 has a replication factor of 3"), "{error}");
    assert!(!cluster.image.brokers[&NodeId(3)].draining);

    cluster.alter(deletion("wide", "")).unwrap();
    cluster.operate(drain(3)).unwrap();
    assert!(spread(cluster.targets("small").iter().flatten(), 2) <= 4);
    assert!(cluster.targets(OFFSETS_TOPIC).iter().all(|list| list.len() == 2 && !list.contains(&3)));
}

#[test]
fn balancing_gives_a_new_broker_its_share_and_copies_nothing_else() {
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let old = random.i32(3..7);
        let mut cluster = Cluster::new(old as usize);
        (1..=old).for_each(|id| drop(cluster.broker(id)));
        for number in 0..random.usize(1..12) {
            cluster.create_replicated(&format!("t{number}"), random.i32(1..20), random.i32(1..4));
        }
        cluster.broker(old + 1);
        cluster.operate(Operation::BalanceReplicas(Default::default())).unwrap();

        let targets = cluster.targets("");
        assert!(spread(targets.iter().flatten(), old + 1) <= 1, "seed {seed}");
        assert!(spread(targets.iter().map(|list| &list[0]), old + 1) <= 2, "seed {seed}");
        let partitions = cluster.image.topics.values().flat_map(|topic| topic.partitions.iter());
        let copies: usize = partitions.map(|one| one.adding_replicas.len()).sum();
        let fair = targets.iter().flatten().count().div_ceil(old as usize + 1);
        assert!(copies <= fair + fair / 10, "seed {seed}: {copies} copies for a share of {fair}");
    }
}

#[test]
fn balancing_never_brings_a_partitions_replicas_into_one_rack() {
    let mut cluster = Cluster::new(3);
    (1..=3).for_each(|id| cluster.broker_in(id, &id.to_string()));
    cluster.create_replicated("t", 12, 3);
    cluster.broker_in(4, "1");
    cluster.operate(Operation::BalanceReplicas(Default::default())).unwrap();
    let targets = cluster.targets("t");
    assert!(targets.iter().all(|list| list.contains(&1) != list.contains(&4)), "{targets:?}");
    assert_eq!(targets.iter().filter(|list| list.contains(&4)).count(), 6);
}

#[test]
fn a_preferred_election_needs_the_replica_in_sync_and_leaves_the_handover_to_the_leader() {
    let mut cluster = replicated(false);
    let preferred = |cluster: &mut Cluster| cluster.operate(elect(ElectionType::Preferred)).unwrap();
    assert_eq!(refusal(&preferred(&mut cluster)), ErrorCode::ElectionNotNeeded);
    cluster.fence(1);
    cluster.join(Role::Broker, Some(1), "again");
    assert_eq!(refusal(&preferred(&mut cluster)), ErrorCode::NoCandidate);
    cluster.catch_up(1);
    assert_eq!(preferred(&mut cluster).changed_count, 1);
    assert_eq!((cluster.roles().0, cluster.partition().successor), (Some(2), Some(NodeId(1))));
    cluster.send(cluster.proposal(2, anabranch_api::internal::proposal::Change::Successor(1)));
    assert_eq!((cluster.roles().0, cluster.partition().successor), (Some(1), None));
}

#[test]
fn after_an_unclean_election_the_replicas_that_had_more_never_lead_with_it() {
    let mut cluster = replicated(false);
    assert_eq!(
        refusal(&cluster.operate(elect(ElectionType::Unclean)).unwrap()),
        ErrorCode::ElectionNotNeeded
    );
    [3, 2, 1].into_iter().for_each(|id| cluster.fence(id));
    assert_eq!(refusal(&cluster.operate(elect(ElectionType::Unclean)).unwrap()), ErrorCode::NoCandidate);
    cluster.join(Role::Broker, Some(3), "again");
    assert_eq!(cluster.roles().0, None);

    cluster.operate(elect(ElectionType::Unclean)).unwrap();
    assert_eq!(cluster.roles(), (Some(3), vec![3]));
    cluster.fence(3);
    cluster.join(Role::Broker, Some(1), "again");
    assert_eq!((cluster.roles().0, cluster.partition().awaited()), (None, "broker 3".to_owned()));
}

#[test]
fn once_every_whole_replica_is_given_up_the_partition_takes_what_is_left() {
    let mut cluster = replicated(false);
    assert_eq!(cluster.operate(accept_loss(1)).unwrap_err().code(), ErrorCode::ChangeRefused);
    [3, 2, 1].into_iter().for_each(|id| cluster.fence(id));
    let loses = |changes: PartitionChanges| changes.changed.iter().any(|one| one.topic == "t");
    assert!(!loses(cluster.operate(accept_loss(1)).unwrap()));
    assert_eq!(cluster.partition().awaited(), "broker 2");
    assert!(loses(cluster.operate(accept_loss(2)).unwrap()));
    assert_eq!(cluster.partition().awaited(), "broker 3");
    cluster.join(Role::Broker, Some(3), "again");
    assert_eq!(cluster.roles(), (Some(3), vec![3]));
}

#[test]
fn the_version_rises_only_when_every_node_can_run_at_it_and_then_keeps_older_nodes_out() {
    let mut cluster = Cluster::new(1);
    let upgraded = |role| {
        let mut request = registration(role, Some(1), "upgraded");
        request.details.as_mut().unwrap().max_version = 3;
        request
    };
    let raise = |cluster: &mut Cluster, version, max| {
        let nodes = BTreeMap::from([(NodeId(7), VersionRange { min: 1, max })]);
        let raised =
            cluster.change(|controller, draft| controller.raise_version(draft, version, &nodes, Vec::new()));
        raised.err().map(|error| error.to_string()).unwrap_or_default()
    };
    cluster.broker(1);
    cluster.join(Role::Coordinator, Some(1), "first");
    cluster.fence(1);
    assert!(raise(&mut cluster, 3, 2).starts_with("metadata node 7 runs at versions 1 to 2"));
    assert!(raise(&mut cluster, 3, 3).starts_with("broker 1 runs at"));
    cluster.register(upgraded(Role::Broker)).unwrap();
    assert!(raise(&mut cluster, 3, 3).starts_with("coordinator 1 runs at"));
    cluster.register(upgraded(Role::Coordinator)).unwrap();
    assert_eq!(raise(&mut cluster, 3, 3), "");

    assert_eq!(raise(&mut cluster, 2, 3), "the cluster is at version 3, and cannot go back");
    let old = cluster.register(registration(Role::Broker, Some(1), "rolled back")).unwrap_err();
    assert!(old.message().starts_with("the cluster is at version 3"), "{old}");
}

#[test]
fn a_replica_that_is_behind_is_chosen_over_one_that_was_wiped() {
    for is_running in [true, false] {
        let mut cluster = replicated(false);
        [3, 2, 1].into_iter().for_each(|id| cluster.fence(id));
        let mut wiped = registration(Role::Broker, Some(1), "wiped");
        wiped.details.as_mut().unwrap().directory_id = "another".into();
        cluster.register(wiped).unwrap();
        let start = |cluster: &mut Cluster| {
            let key =
                PartitionKey { topic_id: cluster.image.topic("t").unwrap().id.to_bytes(), partition: 0 };
            let end = Some(LogEnd { last_epoch: 0, offset: 5 });
            let log_reports = vec![LogReport { partition: Some(key), end, cut: false, damaged: false }];
            cluster
                .register(RegisterRequest { log_reports, ..registration(Role::Broker, Some(3), "again") })
                .unwrap();
        };
        if is_running {
            start(&mut cluster);
        }
        cluster.operate(accept_loss(2)).unwrap();
        if !is_running {
            assert_eq!((cluster.roles().0, cluster.partition().awaited()), (None, "broker 3".to_owned()));
            start(&mut cluster);
        }
        assert_eq!(cluster.roles(), (Some(3), vec![3]));
    }
}
