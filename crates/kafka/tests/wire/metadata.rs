//! Descriptions of the cluster, its topics and its disks.

use anabranch_testkit::eventually;
use anabranch_testkit::wire::requests::*;
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;

use crate::cluster::{Target, start};

fn asking_for(name: &str) -> MetadataRequest {
    let topic = MetadataRequestTopic::default().with_name(Some(text(name).into()));
    MetadataRequest::default().with_topics(Some(vec![topic]))
}

#[tokio::test]
async fn an_empty_topic_list_means_all_in_version_0_and_none_later() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    for (version, topics, listed) in [(0, Some(vec![]), true), (1, Some(vec![]), false), (1, None, true)] {
        let found = wire.call(version, &MetadataRequest::default().with_topics(topics)).await.topics;
        assert_eq!(found.iter().any(|found| found.name.as_ref() == Some(&topic.name)), listed);
        assert_eq!(found.is_empty(), !listed);
    }
}

#[tokio::test]
async fn a_topic_is_created_on_first_use_only_if_the_request_allows_it() {
    let target = Target::start(1).await;
    let mut wire = target.wire().await;
    let name = target.name("first-use");
    for _ in 0..2 {
        let request = asking_for(&name).with_allow_auto_topic_creation(false);
        assert_eq!(wire.call(12, &request).await.topics[0].error_code, 3);
    }
    let described = async || wire.call(12, &asking_for(&name)).await.topics.remove(0);
    let topic = eventually("the topic", described, |topic| topic.error_code == 0).await;
    assert_eq!(topic.partitions.len(), 1);
    assert_eq!(wire.call(12, &asking_for("no spaces")).await.topics[0].error_code, 17);

    for (id, code, found) in [(topic.topic_id, 0, topic.name), (uuid::Uuid::from_u128(7), 100, None)] {
        let by_id = vec![MetadataRequestTopic::default().with_name(None).with_topic_id(id)];
        let described =
            wire.call(12, &MetadataRequest::default().with_topics(Some(by_id))).await.topics.remove(0);
        assert_eq!((described.error_code, described.name), (code, found));
    }
}

#[tokio::test]
async fn a_topic_whose_id_is_given_under_many_names_is_described_once() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    let asked = ["a", "b", "c"].map(|name| {
        MetadataRequestTopic::default().with_name(Some(text(name).into())).with_topic_id(topic.id)
    });
    let found = wire.call(12, &MetadataRequest::default().with_topics(Some(asked.into()))).await.topics;
    assert_eq!(found.into_iter().map(|found| found.name).collect::<Vec<_>>(), [Some(topic.name)]);
}

#[tokio::test]
async fn internal_topics_are_marked() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    let described = async || wire.call(12, &asking_for("__consumer_offsets")).await.topics.remove(0);
    assert!(eventually("the topic", described, |topic| topic.error_code == 0).await.is_internal);
    assert!(!wire.call(12, &topic.metadata()).await.topics[0].is_internal);
}

#[tokio::test]
async fn the_cluster_has_an_id_and_its_controller_is_a_broker() {
    let target = Target::start(2).await;
    let mut wire = target.wire().await;
    let described = async || wire.call(12, &MetadataRequest::default()).await;
    let mut metadata = eventually("both brokers", described, |found| found.brokers.len() == 2).await;
    metadata.brokers.sort_by_key(|broker| broker.node_id);
    let addresses: Vec<_> =
        metadata.brokers.iter().map(|broker| format!("{}:{}", broker.host, broker.port)).collect();
    assert_eq!(addresses.join(","), target.bootstrap());
    assert!(
        metadata
            .brokers
            .iter()
            .any(|broker| broker.node_id == metadata.controller_id && broker.rack.is_none())
    );

    for version in 0..=2 {
        let request = DescribeClusterRequest::default().with_include_cluster_authorized_operations(true);
        let cluster = wire.call(version, &request).await;
        assert_eq!((Some(&cluster.cluster_id), cluster.cluster_id.len()), (metadata.cluster_id.as_ref(), 22));
        assert_eq!((cluster.brokers.len(), cluster.cluster_authorized_operations), (2, 8096));
    }
    assert_eq!(wire.call(2, &DescribeClusterRequest::default().with_endpoint_type(2)).await.error_code, 114);
}

#[tokio::test]
async fn partitions_are_described_a_page_at_a_time() {
    let (target, mut wire, first) = start(3, &[]).await;
    let second = Topic::create(&target, creatable(&format!("{}b", &*first.name), 3, &[])).await;
    let topics = [&second, &first].map(|topic| TopicRequest::default().with_name(topic.name.clone()));
    let mut request =
        DescribeTopicPartitionsRequest::default().with_topics(topics.into()).with_response_partition_limit(2);
    let mut pages = Vec::new();
    loop {
        let page = wire.call(0, &request).await;
        let partitions = page.topics.iter().flat_map(|topic| {
            assert_eq!(topic.topic_authorized_operations, 3576);
            topic.partitions.iter().map(|one| (topic.topic_id == second.id, one.partition_index))
        });
        pages.push(partitions.collect::<Vec<_>>());
        let Some(next) = page.next_cursor else { break };
        request.cursor = Some(
            Cursor::default().with_topic_name(next.topic_name).with_partition_index(next.partition_index),
        );
    }
    assert_eq!(pages, [[(false, 0), (false, 1)], [(false, 2), (true, 0)], [(true, 1), (true, 2)]]);

    let missing = vec![TopicRequest::default().with_name(text("no-such-topic").into())];
    assert_eq!(
        wire.call(0, &DescribeTopicPartitionsRequest::default().with_topics(missing)).await.topics[0]
            .error_code,
        3
    );
}

#[tokio::test]
async fn a_log_directory_gives_the_size_of_each_partition_asked_for() {
    let (_target, mut wire, topic) = start(3, &[]).await;
    let sent = batch(&["some bytes"]);
    topic.write(&mut wire, 1, sent.clone()).await;
    let asked = DescribableLogDirTopic::default().with_topic(topic.name.clone()).with_partitions(vec![0, 1]);
    for version in 1..=4 {
        let request = DescribeLogDirsRequest::default().with_topics(Some(vec![asked.clone()]));
        let dir = wire.call(version, &request).await.results.remove(0);
        let mut sizes: Vec<_> =
            dir.topics[0].partitions.iter().map(|one| (one.partition_index, one.partition_size)).collect();
        sizes.sort_unstable();
        assert_eq!((dir.topics.len(), sizes), (1, vec![(0, 0), (1, sent.len() as i64)]));
        assert!(dir.log_dir.starts_with('/') && (version < 4 || dir.total_bytes > dir.usable_bytes));
    }
}
