//! What Kafka's tools ask about the cluster itself: its quorum, its feature levels and its log directories.

use anabranch_testkit::wire::requests::text;
use kafka_protocol::messages::alter_replica_log_dirs_request::{AlterReplicaLogDir, AlterReplicaLogDirTopic};
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::*;

use crate::cluster::{Target, start};

#[tokio::test]
async fn the_quorum_has_a_leader_whose_log_reaches_the_high_watermark() {
    let target = Target::start(1).await;
    let mut wire = target.wire().await;
    let request = |name| {
        let topic = TopicData::default().with_topic_name(text(name).into());
        DescribeQuorumRequest::default()
            .with_topics(vec![topic.with_partitions(vec![PartitionData::default()])])
    };
    for version in 0..=2 {
        let response = wire.call(version, &request("__cluster_metadata")).await;
        let quorum = &response.topics[0].partitions[0];
        let [leader] = &quorum.current_voters[..] else { panic!("{response:?}") };
        assert_eq!((quorum.error_code, leader.replica_id), (0, quorum.leader_id));
        assert!(quorum.leader_epoch > 0 && (1..=leader.log_end_offset).contains(&quorum.high_watermark));
        assert_eq!(response.nodes.len(), usize::from(version == 2));
    }
    assert_eq!(wire.call(2, &request("orders")).await.topics[0].partitions[0].error_code, 3);
}

#[tokio::test]
async fn a_feature_can_be_set_to_the_level_that_it_has_and_not_above() {
    let target = Target::start(1).await;
    let mut wire = target.wire().await;
    let features = wire
        .call(
            4,
            &ApiVersionsRequest::default()
                .with_client_software_name("a".into())
                .with_client_software_version("1".into()),
        )
        .await;
    let level = |name| {
        features.finalized_features.iter().find(|one| &*one.name == name).map(|one| one.max_version_level)
    };
    assert_eq!([level("group.version"), level("transaction.version")], [Some(1), Some(2)]);
    assert!(level("metadata.version") >= Some(27));
    for (level, code) in [(1, 0), (9, 95)] {
        let update =
            FeatureUpdateKey::default().with_feature("group.version".into()).with_max_version_level(level);
        assert_eq!(
            wire.call(2, &UpdateFeaturesRequest::default().with_feature_updates(vec![update]))
                .await
                .error_code,
            code
        );
    }
}

#[tokio::test]
async fn a_replica_can_be_moved_only_to_the_directory_that_it_is_in() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    let log_dir = wire.call(4, &DescribeLogDirsRequest::default()).await.results.remove(0).log_dir;
    for (path, index, code) in [(&log_dir, 0, 0), (&log_dir, 1, 9), (&text("/elsewhere"), 0, 57)] {
        let moved =
            AlterReplicaLogDirTopic::default().with_name(topic.name.clone()).with_partitions(vec![index]);
        let dir = AlterReplicaLogDir::default().with_path(path.clone()).with_topics(vec![moved]);
        let response = wire.call(2, &AlterReplicaLogDirsRequest::default().with_dirs(vec![dir])).await;
        assert_eq!(response.results[0].partitions[0].error_code, code, "{path} {index}");
    }
}
