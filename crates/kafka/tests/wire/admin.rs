//! Creating, growing and deleting topics, and their configs.

use std::collections::BTreeMap;

use anabranch_testkit::wire::requests::*;
use anabranch_testkit::{Wire, eventually};
use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::create_topics_request::{CreatableReplicaAssignment, CreatableTopic};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::*;

use crate::cluster::{Target, start};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;

/// Every topic config of Kafka 4.4.
const KAFKAS_CONFIGS: &str = include_str!("topic_configs.txt");

/// Each config's value and source.
async fn configs(wire: &mut Wire, kind: i8, name: &str) -> BTreeMap<String, (String, i8)> {
    let resource = DescribeConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    let request =
        DescribeConfigsRequest::default().with_resources(vec![resource.with_configuration_keys(None)]);
    let configs = wire.call(4, &request).await.results.remove(0).configs.into_iter();
    configs
        .map(|one| (one.name.to_string(), (one.value.unwrap_or_default().to_string(), one.config_source)))
        .collect()
}

/// Waits until these are the configs that are set on a topic.
async fn expect_set(wire: &mut Wire, topic: &Topic, expected: &[(&str, &str)]) {
    let set = async || {
        let all = configs(wire, TOPIC, &topic.name).await.into_iter();
        all.filter(|(_, (_, source))| *source == 1)
            .map(|(name, (value, _))| (name, value))
            .collect::<Vec<_>>()
    };
    let same =
        |set: &Vec<(String, String)>| set.iter().map(|(a, b)| (&**a, &**b)).eq(expected.iter().copied());
    eventually("the configs", set, same).await;
}

async fn edit(wire: &mut Wire, kind: i8, name: &str, edits: &[(&str, i8, &str)]) -> i16 {
    use incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let config = |&(name, operation, value): &(&str, i8, &str)| {
        AlterableConfig::default()
            .with_name(text(name))
            .with_config_operation(operation)
            .with_value(Some(text(value)))
    };
    let resource = AlterConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    let resources = vec![resource.with_configs(edits.iter().map(config).collect())];
    wire.call(1, &IncrementalAlterConfigsRequest::default().with_resources(resources)).await.responses[0]
        .error_code
}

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

#[tokio::test]
async fn configs_are_described_with_their_defaults_and_never_with_source_0() {
    let (_target, mut wire, topic) = start(1, &[("retention.ms", "5000")]).await;
    let of_topic = configs(&mut wire, TOPIC, &topic.name).await;
    assert_eq!(of_topic["retention.ms"], ("5000".to_owned(), 1));
    assert_eq!(of_topic["cleanup.policy"], ("delete".to_owned(), 5));
    let of_broker = configs(&mut wire, BROKER, "1").await;
    assert_eq!(of_broker["message.max.bytes"], ("1048588".to_owned(), 5));
    assert_eq!(of_broker["node.id"], ("1".to_owned(), 4));
    assert!(of_topic.values().chain(of_broker.values()).all(|(_, source)| *source > 0));

    for version in 1..=4 {
        let asking = |name: &str| {
            let resource =
                DescribeConfigsResource::default().with_resource_type(TOPIC).with_resource_name(text(name));
            resource.with_configuration_keys(Some(vec![text("retention.ms")]))
        };
        let resources = vec![asking(&topic.name), asking("no-such-topic")];
        let request = DescribeConfigsRequest::default().with_resources(resources).with_include_synonyms(true);
        let results = wire.call(version, &request).await.results;
        let [only] = &results[0].configs[..] else { panic!("{results:?}") };
        assert_eq!((only.synonyms[0].source, only.config_type), (1, if version < 3 { 0 } else { 5 }));
        assert_eq!(results[1].error_code, 3);
    }
}

#[tokio::test]
async fn a_new_topic_is_reported_with_the_configs_that_it_is_described_with() {
    let target = Target::anabranch(3).await;
    let mut wire = target.wire().await;
    for (factor, min_insync_replicas) in [(1, "1"), (3, "2")] {
        let name = target.name("created");
        let topic = creatable(&name, 1, &[]).with_replication_factor(factor);
        let created =
            wire.call(7, &CreateTopicsRequest::default().with_topics(vec![topic])).await.topics.remove(0);
        let reported: BTreeMap<_, _> = (created.configs.unwrap().into_iter())
            .map(|one| (one.name.to_string(), (one.value.unwrap_or_default().to_string(), one.config_source)))
            .collect();
        assert_eq!(reported["min.insync.replicas"].0, min_insync_replicas);
        assert_eq!(reported, configs(&mut wire, TOPIC, &name).await);
    }
}

#[tokio::test]
async fn every_topic_config_of_kafkas_is_known_and_takes_kafkas_default() {
    let defaults: Vec<_> = KAFKAS_CONFIGS.lines().map(|line| line.split_once('=').unwrap()).collect();
    // The Kafka that tests start has a smaller index than its default.
    let (target, mut wire, topic) = start(1, &[("segment.index.bytes", "10485760")]).await;
    let mut described = configs(&mut wire, TOPIC, &topic.name).await;
    assert_eq!(described.remove("write.caching").is_none(), target.is_kafka());
    let described: Vec<_> = described.iter().map(|(name, (value, _))| format!("{name}={value}\n")).collect();
    assert_eq!(described.concat(), KAFKAS_CONFIGS);

    let explicit = Topic::create(&target, creatable(&target.name("explicit"), 1, &defaults)).await;
    expect_set(&mut wire, &explicit, &defaults).await;
}

#[tokio::test]
async fn a_config_that_cannot_be_honoured_is_refused_by_name() {
    let target = Target::anabranch(1).await;
    for config in [
        ("compression.type", "zstd"),
        ("remote.storage.enable", "true"),
        ("unclean.leader.election.enable", "true"),
    ] {
        let request = CreateTopicsRequest::default().with_topics(vec![creatable("refused", 1, &[config])]);
        let result = target.wire().await.call(7, &request).await.topics.remove(0);
        assert!(result.error_code == 40 && result.error_message.unwrap().starts_with(config.0));
    }
}

#[tokio::test]
async fn configs_are_edited_one_by_one_or_replaced_whole() {
    let (_target, mut wire, topic) = start(1, &[("retention.ms", "5000"), ("segment.ms", "6000")]).await;
    let edits = [("retention.ms", 1, ""), ("cleanup.policy", 2, "compact"), ("max.message.bytes", 0, "99")];
    assert_eq!(edit(&mut wire, TOPIC, &topic.name, &edits).await, 0);
    let edited = [("cleanup.policy", "delete,compact"), ("max.message.bytes", "99"), ("segment.ms", "6000")];
    expect_set(&mut wire, &topic, &edited).await;
    assert_eq!(
        edit(&mut wire, TOPIC, &topic.name, &[("cleanup.policy", 3, "delete"), ("segment.ms", 1, "")]).await,
        0
    );
    expect_set(&mut wire, &topic, &[("cleanup.policy", "compact"), ("max.message.bytes", "99")]).await;

    assert_eq!(edit(&mut wire, TOPIC, &topic.name, &[("segment.ms", 2, "1")]).await, 40);
    assert_eq!(edit(&mut wire, TOPIC, &topic.name, &[("segment.ms", 0, "never")]).await, 40);
    assert_eq!(edit(&mut wire, TOPIC, "no-such-topic", &[("segment.ms", 0, "1")]).await, 3);

    use alter_configs_request::{AlterConfigsResource, AlterableConfig};
    for version in 0..=2 {
        let value = (1000 + version).to_string();
        let config =
            AlterableConfig::default().with_name(text("retention.ms")).with_value(Some(text(&value)));
        let resource = AlterConfigsResource::default()
            .with_resource_type(TOPIC)
            .with_resource_name(topic.name.0.clone());
        let request =
            AlterConfigsRequest::default().with_resources(vec![resource.with_configs(vec![config])]);
        assert_eq!(wire.call(version, &request).await.responses[0].error_code, 0);
        expect_set(&mut wire, &topic, &[("retention.ms", &value)]).await;
    }
}

#[tokio::test]
async fn the_default_for_all_brokers_is_the_clusters_setting() {
    let target = Target::anabranch(1).await;
    let mut wire = target.wire().await;
    let topic = Topic::create(&target, creatable("plain", 1, &[])).await;
    assert_eq!(edit(&mut wire, BROKER, "", &[("log.retention.ms", 0, "7000")]).await, 0);
    let set = ("7000".to_owned(), 3);
    let mut settings = configs(&mut wire, BROKER, "").await;
    settings.remove("group.consumer.session.timeout.ms").expect("every test cluster sets it");
    assert_eq!(settings, [("log.retention.ms".to_owned(), set.clone())].into());
    assert_eq!(configs(&mut wire, TOPIC, &topic.name).await["retention.ms"], set);
    assert_eq!(edit(&mut wire, BROKER, "1", &[("log.retention.ms", 0, "1")]).await, 42);
}
