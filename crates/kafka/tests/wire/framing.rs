//! Versions, headers, and the order of requests on a connection.

use anabranch_testkit::wire::requests::*;
use bytes::{Buf, Bytes};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Decodable;

use crate::cluster::{Target, start};

/// Kafka 4.0's lowest version and Kafka 2.8's highest, for each API that both have.
const MUST_SERVE: &[(ApiKey, i16, i16)] = &[
    (ApiKey::Produce, 0, 9),
    (ApiKey::Fetch, 4, 12),
    (ApiKey::ListOffsets, 1, 6),
    (ApiKey::Metadata, 0, 11),
    (ApiKey::OffsetCommit, 2, 8),
    (ApiKey::OffsetFetch, 1, 7),
    (ApiKey::FindCoordinator, 0, 3),
    (ApiKey::JoinGroup, 0, 7),
    (ApiKey::Heartbeat, 0, 4),
    (ApiKey::LeaveGroup, 0, 4),
    (ApiKey::SyncGroup, 0, 5),
    (ApiKey::DescribeGroups, 0, 5),
    (ApiKey::ListGroups, 0, 4),
    (ApiKey::ApiVersions, 0, 3),
    (ApiKey::CreateTopics, 2, 7),
    (ApiKey::DeleteTopics, 1, 6),
    (ApiKey::DeleteRecords, 0, 2),
    (ApiKey::InitProducerId, 0, 4),
    (ApiKey::OffsetForLeaderEpoch, 2, 4),
    (ApiKey::DescribeConfigs, 1, 4),
    (ApiKey::AlterConfigs, 0, 2),
    (ApiKey::DescribeLogDirs, 1, 2),
    (ApiKey::CreatePartitions, 0, 3),
    (ApiKey::DeleteGroups, 0, 2),
    (ApiKey::IncrementalAlterConfigs, 0, 1),
    (ApiKey::OffsetDelete, 0, 0),
    (ApiKey::DescribeCluster, 0, 0),
];

#[tokio::test]
async fn the_versions_that_old_and_new_clients_need_are_listed() {
    let target = Target::start(1).await;
    let listed = target.wire().await.call(0, &ApiVersionsRequest::default()).await.api_keys;
    for &(key, min, max) in MUST_SERVE {
        let api = listed.iter().find(|api| api.api_key == key as i16).unwrap_or_else(|| panic!("no {key:?}"));
        assert!(api.min_version <= min && api.max_version >= max, "{key:?}: {api:?}");
    }
}

#[tokio::test]
async fn produce_before_version_3_is_listed_and_refused() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    let (mut frame, _) = wire.encode(3, &topic.produce(0, batch(&["a"])));
    frame[6..8].copy_from_slice(&2_i16.to_be_bytes());
    wire.send_raw(&frame).await;
    assert!(wire.is_closed().await);
}

#[tokio::test]
async fn an_api_versions_request_that_is_too_new_gets_the_range_and_the_connection_stays_open() {
    let target = Target::start(1).await;
    let mut wire = target.wire().await;
    let request = ApiVersionsRequest::default()
        .with_client_software_name("a".into())
        .with_client_software_version("1".into());
    let (mut frame, pending) = wire.encode(3, &request);
    frame[6..8].copy_from_slice(&99_i16.to_be_bytes());
    wire.send_raw(&frame).await;

    let mut response = wire.receive_raw().await.unwrap();
    assert_eq!(response.get_i32(), pending.correlation_id);
    let refusal = ApiVersionsResponse::decode(&mut response, 0).unwrap();
    assert_eq!((refusal.error_code, response.len()), (35, 0));
    assert!(
        refusal.api_keys.iter().any(|api| api.api_key == ApiKey::ApiVersions as i16 && api.max_version >= 3)
    );
    // `Wire` reads this response with header v0, though the request is flexible.
    assert_eq!(wire.call(3, &request).await.error_code, 0);
}

#[tokio::test]
async fn trailing_bytes_and_unknown_tags_are_ignored() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    let request = topic.metadata().with_unknown_tagged_field(77, Bytes::from_static(b"later"));
    let (mut frame, pending) = wire.encode(12, &request);
    frame.extend(b"spare");
    let size = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&size.to_be_bytes());
    wire.send_raw(&frame).await;
    assert_eq!(wire.receive(pending).await.topics[0].topic_id, topic.id);
}

#[tokio::test]
async fn pipelined_requests_take_effect_and_are_answered_in_order() {
    let (_target, mut wire, topic) = start(2, &[]).await;
    let mut rounds = Vec::new();
    for round in 0..20 {
        let mut writes = Vec::new();
        for step in 0..10 {
            // Those with acks=1 are done sooner, and still wait their turn.
            let request =
                topic.produce(step % 2, batch(&["x"])).with_acks(if step % 3 == 0 { -1 } else { 1 });
            writes.push((i64::from(round * 5 + step / 2), wire.send(9, &request).await));
        }
        rounds.push((writes, wire.send(7, &topic.list_offsets(1, -1)).await));
    }
    for (round, (writes, end)) in (1..).zip(rounds) {
        for (offset, pending) in writes {
            assert_eq!(written(wire.receive(pending).await).base_offset, offset);
        }
        assert_eq!(wire.receive(end).await.topics[0].partitions[0].offset, round * 5);
    }
}

#[tokio::test]
async fn a_request_may_arrive_a_byte_at_a_time() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    let (frame, pending) = wire.encode(9, &topic.produce(0, batch(&["slow"])));
    for byte in frame {
        wire.send_raw(&[byte]).await;
    }
    assert_eq!(written(wire.receive(pending).await).base_offset, 0);
}

#[tokio::test]
async fn every_version_of_the_data_apis_writes_and_reads_the_same_records() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    for version in 3..=13 {
        let result = written(wire.call(version, &topic.produce(0, batch(&[&version.to_string()]))).await);
        let expected = (0, i64::from(version) - 3, -1);
        assert_eq!((result.error_code, result.base_offset, result.log_append_time_ms), expected);
    }
    let all: Vec<_> = (3..=13).map(|version| version.to_string()).collect();
    for version in 4..=18 {
        let response = wire.call(version, &topic.fetch(&[(0, 0)])).await;
        assert_eq!(response.responses[0].topic_id == topic.id, version >= 13);
        let partition = fetched(response).remove(0);
        assert_eq!((partition.high_watermark, partition.preferred_read_replica.0), (11, -1), "v{version}");
        assert_eq!(values(&partition), all, "v{version}");
    }
    for version in 1..=10 {
        let request = topic.list_offsets(0, -1).with_timeout_ms(30_000);
        assert_eq!(wire.call(version, &request).await.topics[0].partitions[0].offset, 11, "v{version}");
    }
    for version in 0..=13 {
        let described = wire.call(version, &topic.metadata().with_allow_auto_topic_creation(true)).await;
        assert_eq!(described.topics[0].partitions[0].leader_id, 1, "v{version}");
    }
    for version in 0..=5 {
        let given = wire.call(version, &InitProducerIdRequest::default().with_transactional_id(None)).await;
        assert!(matches!(given.error_code, 0 | 14), "v{version}");
    }
}
