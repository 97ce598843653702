//! Founding a cluster from a backup.

use anabranch_api::internal::operate_request::Operation;
use anabranch_api::internal::{LogEnd, LogReport, Node, PartitionKey, UserEdit, Verifier};
use anabranch_api::v1::config_resource::Resource;
use anabranch_api::v1::{AddPartitionsRequest, AlterConfigsRequest, ConfigResource, ElectionType};

use super::operations::{accept_loss, elect};
use super::replicas::replicated;
use super::*;

const TAKEN_MS: i64 = 1_800_000_000_000;

pub(super) fn restored(backup: &Image, age_ms: i64) -> Cluster {
    let controller = Controller::new(Settings { min_brokers: 1, session_timeout: SESSION });
    let random = fastrand::Rng::with_seed(2);
    let mut cluster = Cluster { controller, image: Image::default(), now: Duration::ZERO, random };
    // A later leader that still has the file changes nothing.
    for now_ms in [TAKEN_MS + age_ms, i64::MAX] {
        let restore = |controller: &mut Controller, draft: &mut Draft| {
            controller.restore(draft, backup, TAKEN_MS, now_ms);
            Ok(())
        };
        cluster.change(restore).unwrap();
    }
    cluster.tick();
    cluster
}

fn finish() -> Operation {
    Operation::FinishRestore(Default::default())
}

impl Cluster {
    /// Registers a broker that has these logs of the topic, each as its partition, last epoch and end.
    fn report(&mut self, id: i32, logs: &[(i32, i32, i64)]) {
        let topic_id = self.image.topic("t").unwrap().id.to_bytes();
        let log_reports = logs.iter().map(|&(partition, last_epoch, offset)| LogReport {
            partition: Some(PartitionKey { topic_id: topic_id.clone(), partition }),
            end: Some(LogEnd { last_epoch, offset }),
            ..LogReport::default()
        });
        self.register(RegisterRequest {
            log_reports: log_reports.collect(),
            ..registration(Role::Broker, Some(id), "restored")
        })
        .unwrap();
    }

    fn adopt(&mut self, broker: i32, copy: &Image) {
        let adopt = |controller: &mut Controller, draft: &mut Draft| {
            controller.adopt_copy(draft, NodeId(broker), copy, TAKEN_MS);
            Ok(())
        };
        self.change(adopt).unwrap();
    }

    /// With no verifiers, it deletes the user.
    fn set_user(&mut self, name: &str, set: Vec<Verifier>) {
        let edit = UserEdit { name: name.into(), set, unset_others: true, ..UserEdit::default() };
        self.alter(Request::EditUser(edit)).unwrap();
    }

    fn set_retention(&mut self, resource: Resource, name: &str) {
        let request = AlterConfigsRequest {
            resource: Some(ConfigResource { resource: Some(resource) }),
            set: [(name.into(), "-1".into())].into(),
            ..AlterConfigsRequest::default()
        };
        self.alter(Request::AlterConfigs(request)).unwrap();
    }
}

/// A backup, a copy from after it, and the cluster as it was last.
fn changed_after_a_backup() -> (Image, Image, Image) {
    let mut old = replicated(false);
    old.create(topic("deleted", 1)).unwrap();
    old.create(topic("recreated", 1)).unwrap();
    old.set_user("ann", vec![Verifier::default()]);
    let backup = old.image.clone();

    old.set_retention(Resource::Topic("t".into()), "retention.ms");
    old.create(topic("new", 2)).unwrap();
    let earlier_copy = old.image.clone();

    old.set_retention(Resource::Cluster(Default::default()), "log.retention.ms");
    let grow = AddPartitionsRequest { topic: "t".into(), total_partitions: 8, ..Default::default() };
    old.alter(Request::AddPartitions(grow)).unwrap();
    old.alter(deletion("deleted", "")).unwrap();
    old.alter(deletion("recreated", "")).unwrap();
    old.create(topic("recreated", 3)).unwrap();
    old.set_user("ann", Vec::new());
    old.set_user("bob", vec![Verifier::default()]);
    (backup, earlier_copy, old.image)
}

#[test]
fn the_newest_copy_wins_in_whichever_order_the_copies_come() {
    let (backup, earlier, last) = changed_after_a_backup();
    let topics = |image: &Image| -> Vec<_> {
        image.topics.values().map(|topic| (topic.to_info(), topic.partitions.len())).collect()
    };
    for copies in [[(1, &earlier), (2, &last)], [(2, &last), (1, &earlier)]] {
        let mut cluster = restored(&backup, 0);
        cluster.join(Role::Coordinator, None, "first");
        for (broker, copy) in copies {
            cluster.adopt(broker, copy);
            cluster.report(broker, &[]);
        }
        let image = &cluster.image;
        assert_eq!(topics(image), topics(&last));
        assert_eq!(image.settings, last.settings);
        assert_eq!(image.security, last.security);
        assert!(image.deleted_topics.keys().eq(last.deleted_topics.keys()));

        (1..=4).for_each(|id| cluster.report(id, &[]));
        let notes = cluster.operate(finish()).unwrap().notes;
        assert!(notes[0].contains("broker 2's copy"), "{notes:?}");
    }
}

#[test]
fn a_broker_that_registered_before_a_newer_copy_came_says_again_what_it_holds() {
    let (backup, _, last) = changed_after_a_backup();
    let mut cluster = restored(&backup, 0);
    cluster.report(1, &[(0, 1, 70)]);
    cluster.adopt(2, &last);
    (2..=4).for_each(|id| cluster.report(id, &[]));
    assert!(cluster.operate(finish()).unwrap_err().message().starts_with("broker 1 has not registered"));
    assert_eq!(cluster.create(topic("early", 1)).unwrap_err().code(), ErrorCode::ChangeRefused);
    cluster.report(1, &[(0, 1, 70)]);
    cluster.operate(finish()).unwrap();
    assert_eq!(cluster.roles().0, Some(1));
}

#[test]
fn no_user_or_config_changes_while_a_newer_copy_could_undo_that() {
    let (backup, ..) = changed_after_a_backup();
    let mut cluster = restored(&backup, 0);
    let deletion = || UserEdit { name: "ann".into(), unset_others: true, ..UserEdit::default() };
    for broker in backup.brokers.keys() {
        assert_eq!(
            cluster.alter(Request::EditUser(deletion())).unwrap_err().code(),
            ErrorCode::ChangeRefused
        );
        cluster.report(broker.0, &[]);
    }
    cluster.alter(Request::EditUser(deletion())).unwrap();
}

#[test]
fn a_partition_whose_whole_replicas_are_all_older_copies_waits_for_an_operator() {
    for older in [&[1, 2][..], &[1, 2, 3]] {
        let mut backup = replicated(false).image;
        for id in (1..=4).map(NodeId) {
            let broker = Node { stored_version: 5, ..Node::clone(&backup.brokers[&id]) };
            backup.brokers.insert(id, broker.into());
        }
        let mut cluster = restored(&backup, 0);
        for id in 1..=4 {
            let stored_version = Some(if older.contains(&id) { 4 } else { 5 });
            cluster
                .register(RegisterRequest {
                    stored_version,
                    ..registration(Role::Broker, Some(id), "restored")
                })
                .unwrap();
        }
        let notes = cluster.operate(finish()).unwrap().notes.concat();
        let all_are_older = older.len() == 3;
        assert_eq!(notes.contains("Broker 3 has come back from an older copy"), all_are_older, "{notes}");
        assert_eq!(cluster.roles().0.is_none(), all_are_older);
        assert_eq!(restored(&cluster.image, 0).partition().rolled_back_replica.is_some(), all_are_older);
    }
}

#[test]
fn an_unclean_election_is_remembered() {
    let mut old = replicated(false);
    [3, 2, 1].into_iter().for_each(|id| old.fence(id));
    old.broker(3);
    old.operate(elect(ElectionType::Unclean)).unwrap();
    let given_up = old.partition().unclean_leader_epoch;
    assert!(given_up > 0);
    assert_eq!(restored(&old.image, 0).partition().unclean_leader_epoch, given_up);
}

#[test]
fn a_topic_that_a_copy_merely_lacks_loses_no_records() {
    let (backup, _, mut last) = changed_after_a_backup();
    last.deleted_topics.clear();
    let mut cluster = restored(&backup, 0);
    cluster.adopt(1, &last);
    assert!(cluster.image.topic("deleted").is_none() && cluster.image.deleted_topics.is_empty());
}

#[test]
fn a_leader_that_died_early_in_its_epoch_is_not_preferred_to_its_successors() {
    let mut old = replicated(false);
    old.fence(1);
    old.fence(2);
    let epoch = old.partition().leader_epoch;
    // Broker 2 appended one record in its epoch. Broker 3 then led, with more of the epoch before.
    for (last_epoch, leader) in [(epoch - 1, 3), (epoch + 1, 2)] {
        let mut saved = old.image.clone();
        let id = saved.topic("t").unwrap().id;
        let partition = &mut std::sync::Arc::make_mut(&mut saved.topics[&id]).partitions[0];
        partition.eligible_replicas.clear();

        let mut cluster = restored(&saved, 0);
        cluster.report(1, &[(0, epoch - 2, 100)]);
        cluster.report(2, &[(0, last_epoch, 101)]);
        cluster.report(3, &[(0, epoch - 2, 150)]);
        cluster.report(4, &[]);
        cluster.operate(finish()).unwrap();
        assert_eq!(cluster.roles().0, Some(leader));
    }
}

#[test]
fn every_counter_jumps_and_jumps_further_in_a_later_restore() {
    let mut old = replicated(false);
    old.join(Role::Coordinator, None, "first");
    old.create(topic("gone", 1)).unwrap();
    old.alter(deletion("gone", "")).unwrap();
    let counters = |cluster: &Cluster| {
        let image = &cluster.image;
        let partition = cluster.partition();
        let shard = image.shards.values().next().unwrap();
        [
            image.version as i64,
            image.next_producer_id,
            partition.leader_epoch.into(),
            partition.partition_epoch.into(),
            shard.epoch.into(),
        ]
    };
    let first = restored(&old.image, 0);
    let second = restored(&old.image, 60_000);
    for (before, after, gap) in [(&old, &first, 10_000), (&first, &second, 60)] {
        assert!(counters(before).iter().zip(counters(after)).all(|(before, after)| after >= before + gap));
    }
    assert_eq!(first.image.cluster_id(), old.image.cluster_id());
    assert!(first.image.coordinators.is_empty() && !first.is_live(1));
    assert_eq!(first.image.deleted_topics.len(), 1);
}

#[test]
fn nothing_leads_until_the_restore_is_finished_and_then_the_most_complete_log_does() {
    let mut cluster = restored(&replicated(false).image, 0);
    cluster.report(1, &[(0, 3, 90)]);
    cluster.report(2, &[(0, 50_000_000, 80)]);
    cluster.report(3, &[(0, 3, 10)]);
    assert_eq!(cluster.roles().0, None);
    assert!(cluster.operate(finish()).unwrap_err().message().starts_with("broker 4 has not registered"));
    let balance = cluster.operate(Operation::BalanceReplicas(Default::default()));
    assert!(balance.unwrap_err().message().contains("finish-restore"));
    let grow = AddPartitionsRequest { topic: "t".into(), total_partitions: 2, ..Default::default() };
    assert_eq!(cluster.alter(Request::AddPartitions(grow)).unwrap_err().code(), ErrorCode::ChangeRefused);

    cluster.operate(accept_loss(4)).unwrap();
    assert_eq!(cluster.operate(finish()).unwrap().changed_count, 0);
    assert_eq!((cluster.roles(), cluster.partition().leader_epoch), ((Some(2), vec![2]), 50_000_001));
    let offsets = cluster.image.offsets_topic().unwrap();
    assert!(offsets.partitions.iter().all(|one| one.leader.is_some()));
}

#[test]
fn logs_that_moved_or_were_added_after_the_backup_are_taken_in_and_empty_partitions_are_named() {
    let mut cluster = restored(&replicated(false).image, 0);
    [1, 2, 3].into_iter().for_each(|id| cluster.report(id, &[]));
    cluster.report(4, &[(0, 1, 70), (2, 0, 5)]);
    cluster.report(9, &[(0, 1, 75)]);
    let empty = cluster.operate(finish()).unwrap().changed;
    assert_eq!(empty.iter().map(|one| (&*one.topic, one.partition)).collect::<Vec<_>>(), [("t", 1)]);

    assert_eq!(cluster.leaders("t"), [Some(9), Some(1), Some(4)]);
    assert_eq!(cluster.partition().replicas, [1, 4, 9].map(NodeId));
    for partition in cluster.image.topic("t").unwrap().partitions.iter() {
        assert!(
            partition.replicas.len() == 3 && !partition.is_moving() && partition.former_replicas.is_empty()
        );
    }
}

#[test]
fn a_later_restore_from_a_younger_backup_still_gives_higher_epochs() {
    const DAY_MS: i64 = 86_400_000;
    let mut old = replicated(false);
    old.join(Role::Coordinator, None, "first");
    let epoch = |taken_ms, now_ms| {
        let mut draft = Draft::new(&Image::default(), 1);
        old.controller.restore(&mut draft, &old.image, taken_ms, now_ms);
        draft.image().shards.values().next().unwrap().epoch
    };
    assert_eq!(epoch(TAKEN_MS - DAY_MS, TAKEN_MS + 60_000), epoch(TAKEN_MS - 7 * DAY_MS, TAKEN_MS) + 60);
}
