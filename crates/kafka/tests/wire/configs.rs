//! The configs of topics, groups and brokers.

use std::collections::BTreeMap;

use anabranch_testkit::wire::groups::GroupFixture;
use anabranch_testkit::wire::requests::*;
use anabranch_testkit::{Wire, eventually};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::*;

use crate::cluster::{InProcess, Target, start};

pub(crate) const TOPIC: i8 = 2;
pub(crate) const BROKER: i8 = 4;
pub(crate) const GROUP: i8 = 32;

/// Every topic config of Kafka 4.4.
const KAFKAS_CONFIGS: &str = include_str!("topic_configs.txt");

pub(crate) fn describe_request(kind: i8, name: &str) -> DescribeConfigsRequest {
    let resource = DescribeConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    DescribeConfigsRequest::default().with_resources(vec![resource.with_configuration_keys(None)])
}

/// Each config's value and source.
pub(crate) async fn described(wire: &mut Wire, kind: i8, name: &str) -> BTreeMap<String, (String, i8)> {
    let configs = wire.call(4, &describe_request(kind, name)).await.results.remove(0).configs.into_iter();
    configs
        .map(|one| (one.name.to_string(), (one.value.unwrap_or_default().to_string(), one.config_source)))
        .collect()
}

/// Waits until these are the configs that are set on a topic.
async fn expect_set(wire: &mut Wire, topic: &Topic, expected: &[(&str, &str)]) {
    let set = async || {
        let all = described(wire, TOPIC, &topic.name).await.into_iter();
        all.filter(|(_, (_, source))| *source == 1)
            .map(|(name, (value, _))| (name, value))
            .collect::<Vec<_>>()
    };
    let same =
        |set: &Vec<(String, String)>| set.iter().map(|(a, b)| (&**a, &**b)).eq(expected.iter().copied());
    eventually("the configs", set, same).await;
}

pub(crate) async fn edit(wire: &mut Wire, kind: i8, name: &str, edits: &[(&str, i8, &str)]) -> i16 {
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

#[tokio::test]
async fn configs_are_described_with_their_defaults_and_never_with_source_0() {
    let (_target, mut wire, topic) = start(1, &[("retention.ms", "5000")]).await;
    let of_topic = described(&mut wire, TOPIC, &topic.name).await;
    assert_eq!(of_topic["retention.ms"], ("5000".to_owned(), 1));
    assert_eq!(of_topic["cleanup.policy"], ("delete".to_owned(), 5));
    let of_broker = described(&mut wire, BROKER, "1").await;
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
        assert_eq!(reported, described(&mut wire, TOPIC, &name).await);
    }
}

#[tokio::test]
async fn every_topic_config_of_kafkas_is_known_and_takes_kafkas_default() {
    let defaults: Vec<_> = KAFKAS_CONFIGS.lines().map(|line| line.split_once('=').unwrap()).collect();
    // The Kafka that tests start has a smaller index than its default.
    let (target, mut wire, topic) = start(1, &[("segment.index.bytes", "10485760")]).await;
    let mut described = described(&mut wire, TOPIC, &topic.name).await;
    assert_eq!(described.remove("write.caching").is_none(), target.is_kafka());
    let described: Vec<_> = described.iter().map(|(name, (value, _))| format!("{name}={value}\n")).collect();
    assert_eq!(described.concat(), KAFKAS_CONFIGS);

    let explicit = Topic::create(&target, creatable(&target.name("explicit"), 1, &defaults)).await;
    expect_set(&mut wire, &explicit, &defaults).await;
}

#[tokio::test]
async fn a_topic_whose_config_cannot_be_honoured_is_refused_by_name_and_is_not_created_automatically() {
    let target = Target::anabranch(1).await;
    let mut wire = target.wire().await;
    let tiered = creatable("refused", 12, &[("remote.storage.enable", "true")]);
    let result =
        wire.call(7, &CreateTopicsRequest::default().with_topics(vec![tiered])).await.topics.remove(0);
    assert!(result.error_code == 40 && result.error_message.unwrap().starts_with("remote.storage.enable"));

    let first_use = Topic { name: text("refused").into(), id: uuid::Uuid::nil() }
        .metadata()
        .with_allow_auto_topic_creation(true);
    assert_eq!(wire.call(12, &first_use).await.topics[0].error_code, 3);
    Topic::create(&target, creatable("refused", 12, &[])).await;
    assert_eq!(wire.call(12, &first_use).await.topics[0].partitions.len(), 12);
}

#[tokio::test]
async fn deleting_a_config_that_is_not_set_succeeds_even_if_it_is_unknown() {
    let (_target, mut wire, topic) = start(1, &[("retention.ms", "5000")]).await;
    assert_eq!(
        edit(&mut wire, TOPIC, &topic.name, &[("segment.ms", 1, ""), ("no.such.config", 1, "")]).await,
        0
    );
    expect_set(&mut wire, &topic, &[("retention.ms", "5000")]).await;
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
    let mut settings = described(&mut wire, BROKER, "").await;
    // Every test cluster sets those.
    settings.retain(|name, _| !name.starts_with("group.consumer."));
    assert_eq!(settings, [("log.retention.ms".to_owned(), set.clone())].into());
    assert_eq!(described(&mut wire, TOPIC, &topic.name).await["retention.ms"], set);
}

#[tokio::test]
async fn a_broker_is_described_with_what_tools_look_for_and_with_documentation() {
    let target = Target::anabranch(3).await;
    let mut wire = target.wire().await;
    let log_dir = wire.call(4, &DescribeLogDirsRequest::default()).await.results[0].log_dir.to_string();
    let of_broker = described(&mut wire, BROKER, "1").await;
    for (name, value) in [
        ("advertised.listeners", &*format!("DEFAULT://{}", target.broker_address(1))),
        ("log.dirs", &log_dir),
        ("log.retention.hours", "168"),
        ("delete.topic.enable", "true"),
        ("default.replication.factor", "3"),
        ("min.insync.replicas", "2"),
        ("offsets.topic.num.partitions", "16"),
    ] {
        assert_eq!(of_broker[name].0, value, "{name}");
    }
    for include in [false, true] {
        let request = describe_request(BROKER, "1").with_include_documentation(include);
        for config in wire.call(4, &request).await.results.remove(0).configs {
            assert!(config.documentation.is_some() == include && config.config_type > 0, "{config:?}");
        }
    }
}

#[tokio::test]
async fn one_broker_has_its_own_configs_but_none_that_decide_what_replicas_keep() {
    let mut target = Target::anabranch(2).await;
    let mut first = target.wire().await;
    let topic = Topic::create(&target, creatable("plain", 2, &[])).await;
    assert_eq!(
        edit(&mut first, BROKER, "1", &[("message.max.bytes", 0, "100"), ("log.cleaner.threads", 0, "2")])
            .await,
        0
    );
    for name in ["min.insync.replicas", "num.partitions"] {
        assert_eq!(edit(&mut first, BROKER, "1", &[(name, 0, "2")]).await, 42);
    }
    target.cluster_mut().unwrap().restart().await;

    let partitions = target.wire().await.call(12, &topic.metadata()).await.topics.remove(0).partitions;
    for partition in partitions {
        let broker = partition.replica_nodes[0].0;
        let mut wire = Wire::connect(&target.broker_address(broker as u32)).await;
        let (limit, source, code) = if broker == 1 { ("100", 2, 10) } else { ("1048588", 5, 0) };
        assert_eq!(
            described(&mut wire, TOPIC, &topic.name).await["max.message.bytes"],
            (limit.to_owned(), source)
        );
        assert_eq!(
            topic.write(&mut wire, partition.partition_index, batch(&[&"x".repeat(100)])).await.error_code,
            code
        );
    }
}

#[tokio::test]
async fn the_cluster_can_forbid_deleting_topics_and_allow_short_sessions() {
    let mut scene = GroupFixture::<InProcess>::on(Target::anabranch(1).await).await;
    let mut member = scene.classic().await;
    member.request.session_timeout_ms = 3000;
    assert_eq!(member.wire.call(9, &member.request).await.error_code, 26);
    let edits = [("delete.topic.enable", 0, "false"), ("group.min.session.timeout.ms", 0, "3000")];
    assert_eq!(edit(&mut scene.wire, BROKER, "", &edits).await, 0);
    assert_eq!(member.wire.call(9, &member.request).await.error_code, 79);
    let delete = DeleteTopicsRequest::default().with_topic_names(vec![scene.topic.name.clone()]);
    assert_eq!(scene.wire.call(5, &delete).await.responses[0].error_code, 73);
}

#[tokio::test]
async fn a_groups_configs_are_listed_and_set_its_members_timers() {
    let mut scene = GroupFixture::<InProcess>::start().await;
    let group = scene.group.to_string();
    let timers =
        [("consumer.heartbeat.interval.ms", 0, "12000"), ("consumer.session.timeout.ms", 0, "50000")];
    assert_eq!(edit(&mut scene.wire, GROUP, &group, &timers[..1]).await, 40, "the session is shorter");
    assert_eq!(edit(&mut scene.wire, GROUP, &group, &timers).await, 0);
    let session =
        async || described(&mut scene.wire, GROUP, &group).await.remove("consumer.session.timeout.ms");
    eventually("the config", session, |found| *found == Some(("50000".to_owned(), 8))).await;

    let mut member = scene.poller().await;
    member.beat_until(4).await;
    assert_eq!(member.ask().await.heartbeat_interval_ms, 12_000);
    for (kind, name) in [(GROUP, &*group), (TOPIC, &scene.topic.name), (BROKER, "1")] {
        let listed =
            scene.wire.call(1, &ListConfigResourcesRequest::default().with_resource_types(vec![kind])).await;
        assert!(listed.config_resources.iter().all(|one| one.resource_type == kind));
        assert!(listed.config_resources.iter().any(|one| &*one.resource_name == name), "{listed:?}");
    }
}
