//! Topics and their configs.

use anabranch_api::v1::config_resource::{self, Resource};
use anabranch_api::v1::{AddPartitionsRequest, AlterConfigsRequest, ConfigResource, LaneView, Placement};
use anabranch_cluster::config::LANES_OF;
use anabranch_cluster::names::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};

use super::*;

const CLUSTER: Resource = Resource::Cluster(config_resource::Cluster {});

fn growth(topic: &str, total_partitions: i32) -> Request {
    Request::AddPartitions(AddPartitionsRequest {
        topic: topic.into(),
        total_partitions,
        ..Default::default()
    })
}

fn configs(resource: Resource, set: &[(&str, &str)], unset: &[&str]) -> Request {
    Request::AlterConfigs(AlterConfigsRequest {
        resource: Some(ConfigResource { resource: Some(resource) }),
        set: set.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
        unset: unset.iter().map(|&name| name.into()).collect(),
        ..AlterConfigsRequest::default()
    })
}

#[test]
fn no_topic_is_created_until_enough_brokers_have_registered() {
    let mut cluster = Cluster::new(2);
    cluster.broker(1);
    assert_eq!(cluster.create(topic("t", 1)).unwrap_err().code(), ErrorCode::NotEnoughBrokers);
    assert!(cluster.image.topics.is_empty());
    cluster.broker(2);
    for name in [OFFSETS_TOPIC, TRANSACTIONS_TOPIC] {
        assert_eq!(cluster.leaders(name), [Some(1), Some(2)].repeat(8));
        assert!(cluster.image.topic(name).unwrap().internal);
    }
}

#[test]
fn leaders_stay_even_over_many_small_topics() {
    let mut cluster = Cluster::new(3);
    (1..=3).for_each(|id| drop(cluster.broker(id)));
    for number in 0..30 {
        cluster.create(topic(&format!("t{number}"), 1 + number % 4)).unwrap();
        let counts = [1, 2, 3].map(|id| cluster.controller.replica_index.load(NodeId(id)).leads);
        assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1, "{counts:?}");
    }
}

#[test]
fn added_partitions_go_first_to_brokers_that_have_none_of_the_topic() {
    let mut cluster = Cluster::new(1);
    cluster.broker(1);
    cluster.create(topic("t", 2)).unwrap();
    cluster.broker(2);
    cluster.alter(growth("t", 4)).unwrap();
    assert_eq!(cluster.leaders("t"), [1, 1, 2, 2].map(Some));
}

#[test]
fn a_topic_created_again_is_new_and_a_retried_request_does_not_touch_it() {
    let mut cluster = Cluster::new(1);
    cluster.broker(1);
    let creation = CreateTopicRequest { request_id: "create".into(), ..topic("t", 1) };
    assert_eq!(cluster.create(creation.clone()), cluster.create(creation));
    let first = cluster.image.topic("t").unwrap().id;
    cluster.alter(deletion("t", "delete")).unwrap();
    cluster.create(topic("t", 1)).unwrap();
    cluster.fail_over();
    cluster.alter(deletion("t", "delete")).unwrap();
    assert_ne!(cluster.image.topic("t").unwrap().id, first);
}

#[test]
fn a_deletion_is_remembered_until_every_holder_has_applied_it() {
    let mut cluster = Cluster::new(1);
    let mut one = cluster.broker(1);
    let _ = cluster.broker(2);
    cluster.create(topic("t", 2)).unwrap();
    cluster.alter(deletion("t", "")).unwrap();
    one.applied_version = cluster.image.version;
    cluster.pass(SESSION * 10, &[&one]);
    assert_eq!(cluster.image.deleted_topics.len(), 1);

    let two = HeartbeatRequest { applied_version: one.applied_version, ..cluster.broker(2) };
    cluster.pass(SESSION / 10, &[&one, &two]);
    assert!(cluster.image.deleted_topics.is_empty());
}

#[test]
fn a_creation_is_described_alike_when_validated_made_and_repeated() {
    let mut cluster = Cluster::new(1);
    cluster.broker(1);
    cluster.broker(2);
    cluster.alter(configs(CLUSTER, &[("num.partitions", "3")], &[])).unwrap();
    let named =
        |name: &str| CreateTopicRequest { name: name.into(), request_id: name.into(), ..Default::default() };
    let retention = BTreeMap::from([("retention.ms".to_owned(), "5".to_owned())]);
    let placements = vec![Placement { replicas: vec![2] }; 4];
    let lanes = Some(LaneView { source: "sized".into(), lanes_per_partition: 4 });
    let lanes_of = BTreeMap::from([(LANES_OF.to_owned(), " sized ".to_owned())]);
    let sized = CreateTopicRequest {
        partitions: Some(2),
        replication_factor: Some(1),
        configs: retention,
        ..named("sized")
    };
    let cases = [
        (named("defaults"), (3, 2), false),
        (CreateTopicRequest { placements, ..named("placed") }, (4, 1), false),
        (sized, (2, 1), true),
        (CreateTopicRequest { lanes, ..named("lanes.native") }, (8, 1), true),
        (CreateTopicRequest { partitions: Some(6), configs: lanes_of, ..named("lanes.kafka") }, (6, 1), true),
    ];
    for (request, size, has_retention) in cases {
        let mut describe =
            |request| cluster.alter_and_describe(Request::CreateTopic(request)).unwrap().1.unwrap();
        let validated = describe(CreateTopicRequest { validate_only: true, ..request.clone() });
        let created = describe(request.clone());
        assert_eq!(describe(request.clone()), created);
        assert_eq!(validated, CreatedTopic { id: vec![0; 16].into(), ..created.clone() });
        assert_eq!((created.partition_count, created.replication_factor), size);
        let retention = created.configs.iter().find(|entry| entry.name == "retention.ms").unwrap();
        assert_eq!(retention.value == "5", has_retention);

        let topic = cluster.image.topic(&request.name).unwrap();
        let replicas = &cluster.image.source_of(topic).partitions[0].replicas;
        assert_eq!(created.id, topic.id.to_bytes());
        assert_eq!((topic.partition_count() as i32, replicas.len() as i32), size);
        // This is what a broker falls back on when the leader is of the first release.
        assert_eq!(cluster.image.describe_created_topic(&request), created);
    }
}

#[test]
fn validation_changes_nothing() {
    let mut cluster = Cluster::new(1);
    let version = cluster.broker(1).epoch;
    let request = CreateTopicRequest { validate_only: true, request_id: "id".into(), ..topic("t", 1) };
    assert_eq!(cluster.create(request), Ok(Altered::Valid { version }));
    assert_eq!(cluster.image.version, version);
}

#[test]
fn configs_are_set_and_unset_and_the_clusters_give_the_defaults() {
    let mut cluster = Cluster::new(1);
    cluster.broker(1);
    cluster.alter(configs(CLUSTER, &[("num.partitions", "3")], &[])).unwrap();
    cluster.create(CreateTopicRequest { partitions: None, ..topic("t", 0) }).unwrap();
    let t = || Resource::Topic("t".into());
    cluster.alter(configs(t(), &[("retention.ms", "5"), ("write.caching", "true")], &[])).unwrap();
    cluster.alter(configs(t(), &[], &["write.caching"])).unwrap();
    let topic = cluster.image.topic("t").unwrap();
    assert_eq!((topic.partitions.len(), &topic.configs), (3, &[("retention.ms".into(), "5".into())].into()));
}

#[test]
fn each_bad_change_is_refused_with_its_own_code() {
    let mut cluster = Cluster::new(1);
    cluster.broker(1);
    cluster.create(topic("t", 2)).unwrap();
    let create = Request::CreateTopic;
    let replicated =
        |factor| create(CreateTopicRequest { replication_factor: Some(factor), ..topic("u", 1) });
    let t = || Resource::Topic("t".into());
    let padded = format!("1{}", " ".repeat(1000));
    let cases = [
        (create(topic("t", 1)), ErrorCode::TopicExists),
        (create(topic("a b", 1)), ErrorCode::InvalidTopic),
        (create(topic("u", 0)), ErrorCode::InvalidPartitions),
        (create(topic("u", i32::MAX)), ErrorCode::InvalidPartitions),
        (
            create(CreateTopicRequest { configs: [("x".into(), "1".into())].into(), ..topic("u", 1) }),
            ErrorCode::InvalidConfig,
        ),
        (replicated(3), ErrorCode::InvalidReplicationFactor),
        (replicated(0), ErrorCode::InvalidReplicationFactor),
        (growth("t", 2), ErrorCode::InvalidPartitions),
        (growth("t", i32::MIN), ErrorCode::InvalidPartitions),
        (growth("t", i32::MAX), ErrorCode::InvalidPartitions),
        (growth("u", 3), ErrorCode::UnknownTopic),
        (growth(OFFSETS_TOPIC, 20), ErrorCode::NotAllowed),
        (deletion("u", ""), ErrorCode::UnknownTopic),
        (deletion("t", &"x".repeat(65)), ErrorCode::InvalidRequest),
        (deletion(OFFSETS_TOPIC, ""), ErrorCode::NotAllowed),
        (configs(t(), &[("retention.ms", "soon")], &[]), ErrorCode::InvalidConfig),
        (configs(t(), &[("retention.ms", &padded)], &[]), ErrorCode::InvalidConfig),
        (configs(t(), &[("retention.ms", "1")], &["retention.ms"]), ErrorCode::InvalidConfig),
        (configs(t(), &[], &["num.partitions"]), ErrorCode::InvalidConfig),
        (configs(CLUSTER, &[("default.replication.factor", "3")], &[]), ErrorCode::InvalidReplicationFactor),
        (Request::AlterConfigs(AlterConfigsRequest::default()), ErrorCode::InvalidRequest),
    ];
    for (request, code) in cases {
        assert_eq!(cluster.alter(request.clone()).map_err(|error| error.code()), Err(code), "{request:?}");
    }
}

#[test]
fn the_schemas_topic_is_created_on_request_from_version_2_and_gains_replicas_with_the_brokers() {
    let mut cluster = Cluster::new(1);
    cluster.broker(1);
    let request = || CreateTopicRequest { name: anabranch_api::SCHEMAS_TOPIC.into(), ..Default::default() };
    cluster.set_cluster_version(1);
    assert!(cluster.create(request()).unwrap_err().message().contains("raise-version 2"));
    cluster.set_cluster_version(2);
    assert!(cluster.image.topic(anabranch_api::SCHEMAS_TOPIC).is_none());
    cluster.create(request()).unwrap();
    cluster.broker(2);
    cluster.broker(3);
    cluster.tick();
    let topic = cluster.image.topic(anabranch_api::SCHEMAS_TOPIC).unwrap();
    assert!(topic.internal && cluster.image.topic_config(topic).compact);
    assert_eq!(Vec::from_iter(topic.partitions.iter().map(|one| one.target_replicas().count())), [3]);
}
