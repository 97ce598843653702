//! Reassignments and elections.

use anabranch_testkit::wire::requests::*;
use anabranch_testkit::{Wire, eventually};
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::create_topics_request::CreatableReplicaAssignment;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::list_partition_reassignments_request::ListPartitionReassignmentsTopics;
use kafka_protocol::messages::*;

use crate::cluster::Target;

const TOPIC_RESOURCE: i8 = 2;
const BROKER_RESOURCE: i8 = 4;

fn brokers(ids: &[i32]) -> Vec<BrokerId> {
    ids.iter().copied().map(BrokerId).collect()
}

/// Two brokers, a connection to the first, and a topic with one partition.
async fn placed(replicas: &[i32], configs: &[(&str, &str)]) -> (Target, Wire, Topic) {
    let target = Target::start(2).await;
    let assignment = CreatableReplicaAssignment::default().with_broker_ids(brokers(replicas));
    let topic = creatable(&target.name("moved"), -1, configs).with_replication_factor(-1);
    let topic = Topic::create(&target, topic.with_assignments(vec![assignment])).await;
    let wire = target.wire().await;
    (target, wire, topic)
}

fn reassignment(
    topic: &TopicName,
    index: i32,
    replicas: Option<&[i32]>,
) -> AlterPartitionReassignmentsRequest {
    let partition =
        ReassignablePartition::default().with_partition_index(index).with_replicas(replicas.map(brokers));
    let topic = ReassignableTopic::default().with_name(topic.clone()).with_partitions(vec![partition]);
    AlterPartitionReassignmentsRequest::default().with_topics(vec![topic])
}

async fn reassign(wire: &mut Wire, topic: &TopicName, index: i32, replicas: Option<&[i32]>) -> i16 {
    wire.call(0, &reassignment(topic, index, replicas)).await.responses[0].partitions[0].error_code
}

/// The replicas, and those being added and removed, if the partition is moving.
async fn ongoing(wire: &mut Wire, topic: &Topic) -> Option<[Vec<BrokerId>; 3]> {
    let asked = ListPartitionReassignmentsTopics::default()
        .with_name(topic.name.clone())
        .with_partition_indexes(vec![0, 9]);
    let mut response =
        wire.call(0, &ListPartitionReassignmentsRequest::default().with_topics(Some(vec![asked]))).await;
    assert_eq!(response.error_code, 0);
    let one = response.topics.pop()?.partitions.pop()?;
    Some([one.replicas, one.adding_replicas, one.removing_replicas])
}

async fn until_on(wire: &mut Wire, topic: &Topic, leader: i32, replicas: &[i32]) {
    let described = async || wire.call(12, &topic.metadata()).await.topics.remove(0).partitions.remove(0);
    eventually("the partition", described, |one| {
        one.leader_id == leader
            && one.replica_nodes == brokers(replicas)
            && one.isr_nodes.len() == replicas.len()
    })
    .await;
}

async fn elect(wire: &mut Wire, version: i16, election: i8, topic: &TopicName, index: i32) -> i16 {
    let asked = TopicPartitions::default().with_topic(topic.clone()).with_partitions(vec![index]);
    let request =
        ElectLeadersRequest::default().with_election_type(election).with_topic_partitions(Some(vec![asked]));
    wire.call(version, &request).await.replica_election_results[0].partition_result[0].error_code
}

/// Sets or clears a config.
async fn edit(wire: &mut Wire, kind: i8, resource: &str, name: &str, value: Option<&str>) {
    let config = AlterableConfig::default().with_name(text(name)).with_value(value.map(text));
    let resource =
        AlterConfigsResource::default().with_resource_type(kind).with_resource_name(text(resource));
    let resource = resource.with_configs(vec![config.with_config_operation(value.is_none().into())]);
    let response =
        wire.call(1, &IncrementalAlterConfigsRequest::default().with_resources(vec![resource])).await;
    assert_eq!(response.responses[0].error_code, 0, "{response:?}");
}

#[tokio::test]
async fn a_throttled_reassignment_is_listed_can_be_cancelled_and_ends_with_the_records_moved() {
    let (target, mut wire, topic) = placed(&[1], &[("leader.replication.throttled.replicas", "*")]).await;
    let value = "x".repeat(500_000);
    for _ in 0..20 {
        assert_eq!(topic.write(&mut wire, 0, batch(&[&value])).await.error_code, 0);
    }
    let rates = ["leader.replication.throttled.rate", "follower.replication.throttled.rate"];
    for name in rates {
        edit(&mut wire, BROKER_RESOURCE, "1", name, Some("1000")).await;
    }
    assert_eq!(reassign(&mut wire, &topic.name, 0, Some(&[2])).await, 0);
    assert_eq!(ongoing(&mut wire, &topic).await, Some([brokers(&[2, 1]), brokers(&[2]), brokers(&[1])]));
    let all = wire.call(0, &ListPartitionReassignmentsRequest::default().with_topics(None)).await;
    assert!(all.topics.iter().any(|one| one.name == topic.name));
    assert_eq!(reassign(&mut wire, &topic.name, 0, None).await, 0);
    assert_eq!(ongoing(&mut wire, &topic).await, None);
    until_on(&mut wire, &topic, 1, &[1]).await;

    for name in rates.into_iter().chain(["replica.alter.log.dirs.io.max.bytes.per.second"]) {
        edit(&mut wire, BROKER_RESOURCE, "1", name, None).await;
    }
    edit(&mut wire, TOPIC_RESOURCE, "__consumer_offsets", "leader.replication.throttled.replicas", None)
        .await;
    assert_eq!(reassign(&mut wire, &topic.name, 0, Some(&[2])).await, 0);
    until_on(&mut wire, &topic, 2, &[2]).await;
    let mut second = Wire::connect(&target.broker_address(2)).await;
    eventually("the records", async || topic.offset(&mut second, 0, -1).await.offset, |end| *end == 20).await;
}

#[tokio::test]
async fn a_reassignment_that_cannot_be_made_is_refused_with_kafkas_code() {
    let (_target, mut wire, topic) = placed(&[1], &[]).await;
    let cases: [(i32, Option<&[i32]>, i16); 5] =
        [(0, Some(&[9]), 39), (0, Some(&[1, 1]), 39), (0, Some(&[]), 39), (0, None, 85), (7, Some(&[1]), 3)];
    for (index, replicas, code) in cases {
        assert_eq!(reassign(&mut wire, &topic.name, index, replicas).await, code, "{index} to {replicas:?}");
    }
    assert_eq!(reassign(&mut wire, &text("missing").into(), 0, Some(&[1])).await, 3);
    let wider = reassignment(&topic.name, 0, Some(&[1, 2])).with_allow_replication_factor_change(false);
    assert_eq!(wire.call(1, &wider).await.responses[0].partitions[0].error_code, 38);
}

#[tokio::test]
async fn an_election_gives_the_lead_to_the_first_replica_and_says_when_none_is_needed() {
    let (target, mut wire, topic) = placed(&[1, 2], &[]).await;
    if !target.is_kafka() {
        edit(&mut wire, BROKER_RESOURCE, "", "auto.leader.rebalance.enable", Some("false")).await;
    }
    for (version, election, index, code) in [(0, 0, 0, 84), (1, 1, 0, 84), (2, 0, 7, 3)] {
        assert_eq!(elect(&mut wire, version, election, &topic.name, index).await, code);
    }
    assert_eq!(reassign(&mut wire, &topic.name, 0, Some(&[2, 1])).await, 0);
    until_on(&mut wire, &topic, 1, &[2, 1]).await;
    assert_eq!(elect(&mut wire, 2, 0, &topic.name, 0).await, 0);
    until_on(&mut wire, &topic, 2, &[2, 1]).await;

    assert_eq!(reassign(&mut wire, &topic.name, 0, Some(&[1, 2])).await, 0);
    let all = wire.call(2, &ElectLeadersRequest::default().with_topic_partitions(None)).await;
    let ours = all.replica_election_results.iter().find(|one| one.topic == topic.name).unwrap();
    assert_eq!(ours.partition_result[0].error_code, 0);
    until_on(&mut wire, &topic, 1, &[1, 2]).await;
}
