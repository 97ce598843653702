//! Creating, growing and deleting topics.

use std::collections::BTreeMap;

use anabranch_testkit::eventually;
use anabranch_testkit::wire::requests::*;
use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::create_topics_request::{CreatableReplicaAssignment, CreatableTopic};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::*;

use crate::cluster::Target;

fn placed(name: &str, brokers: &[&[i32]]) -> CreatableTopic {
    let assignments = (0..).zip(brokers).map(|(index, brokers)| {
        let assignment = CreatableReplicaAssignment::default().with_partition_index(index);
        assignment.with_broker_ids(brokers.iter().map(|id| BrokerId(*id)).collect())
    });
    creatable(name, -1, &[]).with_replication_factor(-1).with_assignments(assignments.collect())
}

#[tokio::test]
async fn minus_one_takes_the_defaults_and_an_existing_topic_is_refused_even_when_validating() {
    let target = Target::start(1).await;
    let mut wire = target.wire().await;
    for version in 2..=7 {
        let topic = creatable(
            &target.name("defaults"),
            if version < 4 { 1 } else { -1 },
            &[("retention.ms", "5000")],
        );
        let topic = topic.with_replication_factor(if version < 4 { 1 } else { -1 });
        for (validate_only, code) in [(true, 0), (false, 0), (true, 36), (false, 36)] {
            let request = CreateTopicsRequest::default()
                .with_topics(vec![topic.clone()])
                .with_validate_only(validate_only);
            let result = wire.call(version, &request).await.topics.remove(0);
            assert_eq!(result.error_code, code, "v{version}: {result:?}");
            if code == 0 && version >= 5 {
                assert_eq!((result.num_partitions, result.replication_factor), (1, 1));
                let retention =
                    result.configs.unwrap().into_iter().find(|config| &*config.name == "retention.ms");
                assert_eq!(
                    retention.map(|config| (config.value, config.config_source)),
                    Some((Some(text("5000")), 1))
                );
            }
        }
    }
}

#[tokio::test]
async fn each_bad_topic_gets_kafkas_code_and_a_message() {
    let target = Target::start(1).await;
    let mut wire = target.wire().await;
    let name = target.name("bad");
    let good = creatable(&name, 1, &[]);
    for (topics, code) in [
        (vec![creatable("a/b", 1, &[])], 17),
        (vec![creatable(&name, 0, &[])], 37),
        (vec![good.clone().with_replication_factor(0)], 38),
        (vec![good.clone().with_replication_factor(9)], 38),
        (vec![placed(&name, &[&[9]])], 39),
        (vec![placed(&name, &[&[1, 1]])], 39),
        (vec![creatable(&name, 1, &[("retention", "1")])], 40),
        (vec![creatable(&name, 1, &[("retention.ms", "soon")])], 40),
        (vec![placed(&name, &[&[1]]).with_num_partitions(1)], 42),
        (vec![good.clone(), good.clone()], 42),
    ] {
        let results = wire.call(7, &CreateTopicsRequest::default().with_topics(topics)).await.topics;
        assert_eq!(results.iter().map(|result| result.error_code).collect::<Vec<_>>(), [code], "{results:?}");
        assert!(results[0].error_message.as_ref().is_some_and(|message| !message.is_empty()));
    }
}

#[tokio::test]
async fn partitions_go_where_they_are_placed() {
    let target = Target::start(2).await;
    let topic = Topic::create(&target, placed(&target.name("placed"), &[&[2], &[2]])).await;
    let mut wire = target.wire().await;
    for (version, count, brokers, code) in
        [(0, 2, None, 37), (1, 4, Some(&[1][..]), 39), (2, 3, Some(&[9]), 39), (3, 4, Some(&[2, 1]), 0)]
    {
        let place = |id: &i32| CreatePartitionsAssignment::default().with_broker_ids(vec![BrokerId(*id)]);
        let grown = CreatePartitionsTopic::default().with_name(topic.name.clone()).with_count(count);
        let grown = grown.with_assignments(brokers.map(|brokers| brokers.iter().map(place).collect()));
        let request = CreatePartitionsRequest::default().with_topics(vec![grown]).with_timeout_ms(30_000);
        assert_eq!(wire.call(version, &request).await.results[0].error_code, code);
    }
    let leaders = async || {
        let partitions = wire.call(12, &topic.metadata()).await.topics.remove(0).partitions.into_iter();
        partitions.map(|one| (one.partition_index, one.leader_id.0)).collect::<BTreeMap<_, _>>()
    };
    eventually("the leaders", leaders, |leaders| leaders.values().eq(&[2, 2, 2, 1])).await;
}

#[tokio::test]
async fn a_topic_is_deleted_by_name_or_by_id_and_a_waiting_fetch_hears_of_it() {
    let target = Target::start(1).await;
    let mut wire = target.wire().await;
    for version in 1..=6 {
        let topic = Topic::create(&target, creatable(&target.name("doomed"), 1, &[])).await;
        let mut reader = target.wire().await;
        let waiting =
            reader.send(12, &topic.fetch(&[(0, 0)]).with_min_bytes(1).with_max_wait_ms(600_000)).await;
        let request = DeleteTopicsRequest::default().with_timeout_ms(30_000);
        let (request, gone) = match version {
            6 => (request.with_topics(vec![DeleteTopicState::default().with_topic_id(topic.id)]), 100),
            _ => (request.with_topic_names(vec![topic.name.clone()]), 3),
        };
        let result = wire.call(version, &request).await.responses.remove(0);
        assert_eq!((result.error_code, result.name), (0, Some(topic.name)));
        assert_eq!(wire.call(version, &request).await.responses[0].error_code, gone);
        assert!(matches!(fetched(reader.receive(waiting).await)[0].error_code, 3 | 6));
    }
}
