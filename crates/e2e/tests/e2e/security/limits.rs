//! What happens at each limit, and under a quota.

use std::time::{Duration, Instant};

use anabranch_api::v1;
use anabranch_api::v1::record_service_client::RecordServiceClient;
use anabranch_client::{ConfigChange, ConfigScope, NewTopic, QuotaChange};
use anabranch_producer::Record;
use anabranch_testkit::wire::requests::{batch, text, written};
use anabranch_testkit::{Node, eventually};
use futures_util::StreamExt;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{ApiVersionsRequest, OffsetCommitRequest};

use super::*;
use crate::support::*;

async fn is_served(wire: &mut Wire) -> bool {
    wire.send(3, &ApiVersionsRequest::default()).await;
    !wire.is_closed().await
}

async fn shows(cluster: &Cluster, sample: &str) {
    eventually(sample, async || cluster.metrics(Node::Broker(1)).await, |metrics| metrics.contains(sample))
        .await;
}

#[tokio::test]
async fn a_connection_over_the_limit_is_closed_until_another_goes() {
    for flag in ["--max-connections", "--max-connections-per-address"] {
        let mut cluster = cluster().broker_flags(&[flag, "2"]).start().await;
        let address = cluster.broker_address(1);
        let mut open = Vec::new();
        for expected in [true, true, false] {
            open.push(Wire::connect(&address).await);
            assert_eq!(is_served(open.last_mut().unwrap()).await, expected);
        }
        cluster.process(Node::Broker(1)).wait_for_line(&format!("there are 2, which is {flag}")).await;
        open.remove(0);
        eventually(
            "a free place",
            async || is_served(&mut Wire::connect(&address).await).await,
            |served| *served,
        )
        .await;
    }
}

#[tokio::test]
async fn a_stranger_gets_little_time_and_few_bytes() {
    let mut secured = Secured::plaintext(cluster(), &["--handshake-timeout-ms", "3000"]).await;
    let address = secured.cluster.broker_address(1);
    let mut known = secured.wire_as("ann", PASSWORD).await;
    let mut silent = Wire::connect(&address).await;
    let mut large = Wire::connect(&address).await;
    large.send_raw(&100_000_u32.to_be_bytes()).await;
    assert!(large.is_closed().await && silent.is_closed().await);
    for cause in ["a request has from 8 to 65536", "did not authenticate within --handshake-timeout-ms"] {
        secured.cluster.process(Node::Broker(1)).wait_for_line(cause).await;
    }
    assert!(is_served(&mut known).await);

    // A user's first call may be far larger than a stranger's ration.
    let records = vec![v1::NewRecord { value: Some(vec![0; 900_000].into()), ..Default::default() }];
    let request =
        secured.admin.request(v1::ProduceRequest { topic: TOPIC.into(), records, ..Default::default() });
    RecordServiceClient::new(anabranch_transport::channel(&address).unwrap()).produce(request).await.unwrap();
}

#[tokio::test]
async fn a_request_that_is_too_large_or_would_grow_too_large_is_refused() {
    let (cluster, _) =
        start_with(cluster().broker_flags(&["--max-request-bytes", "3000000"]), topic(1)).await;
    let produce = async |record: v1::NewRecord| {
        let mut stub =
            RecordServiceClient::new(anabranch_transport::channel(&cluster.broker_address(1)).unwrap());
        let request = v1::ProduceRequest { topic: TOPIC.into(), records: vec![record], ..Default::default() };
        stub.produce(request).await.map_err(Error::from)
    };
    let large = v1::NewRecord { value: Some(vec![0; 3_000_000].into()), ..Default::default() };
    fails(produce(large).await, ErrorCode::InvalidRequest, "over the limit of 3000000");
    let hollow = v1::NewRecord { headers: vec![v1::Header::default(); 1_100_000], ..Default::default() };
    fails(produce(hollow).await, ErrorCode::InvalidRequest, "at most 1000000 items");
    let mut wire = Wire::connect(&cluster.broker_address(1)).await;
    wire.send_raw(&3_000_001_u32.to_be_bytes()).await;
    assert!(wire.is_closed().await);
}

#[tokio::test]
async fn a_client_that_stalls_in_a_request_is_closed_once_others_need_its_memory() {
    let flags = ["--max-in-flight-bytes", "2000000", "--stall-timeout-ms", "2000"];
    let (mut cluster, _) = start_with(cluster().broker_flags(&flags).serving_http(), topic(1)).await;
    let mut stalled = Wire::connect(&cluster.broker_address(1)).await;
    stalled.send_raw(&5_000_000_u32.to_be_bytes()).await;
    stalled.send_raw(&vec![0; 1_500_000]).await;
    shows(&cluster, r#"anabranch_in_flight_bytes{broker="1",kind="requests"} 1500004"#).await;
    let mut wire = Wire::connect(&cluster.broker_address(1)).await;
    assert_eq!(wire_topic().write(&mut wire, 0, batch(&[&"0".repeat(500_000)])).await.error_code, 0);
    assert!(stalled.is_closed().await);
    cluster.process(Node::Broker(1)).wait_for_line("it stalled for --stall-timeout-ms").await;
    shows(&cluster, r#"anabranch_client_connections_dropped_total{broker="1",cause="stalled"} 1"#).await;
    shows(&cluster, r#"anabranch_in_flight_bytes{broker="1",kind="requests"} 0"#).await;
}

#[tokio::test]
async fn a_large_request_that_is_whole_and_never_finishes_is_closed_too() {
    let flags = ["--max-in-flight-bytes", "2000000", "--stall-timeout-ms", "2000"];
    let (cluster, _) = start_with(cluster().broker_flags(&flags).serving_http(), topic(1)).await;
    let address = cluster.broker_address(1);
    let mut fetching = Wire::connect(&address).await;
    let fetch = wire_topic().fetch(&[(0, 0)]).with_min_bytes(1).with_max_wait_ms(i32::MAX);
    fetching.send(12, &fetch.with_unknown_tagged_field(99, vec![0; 2_000_000].into())).await;
    assert!(fetching.is_closed().await);

    let request = v1::DescribeTopicRequest { name: "x".repeat(600_000), ..Default::default() };
    let unended = futures_util::stream::iter([request]).chain(futures_util::stream::pending());
    let mut stub = tonic::client::Grpc::new(anabranch_transport::channel(&address).unwrap());
    stub.ready().await.unwrap();
    let path = "/anabranch.v1.AdminService/DescribeTopic".parse().unwrap();
    let codec = tonic_prost::ProstCodec::<_, v1::DescribeTopicResponse>::default();
    let call = stub.client_streaming(tonic::Request::new(unended), path, codec);
    tokio::time::timeout(DEADLINE, call).await.unwrap().unwrap_err();
    shows(&cluster, r#"anabranch_client_connections_dropped_total{broker="1",cause="stalled"} 2"#).await;
}

#[tokio::test]
async fn a_path_that_a_stranger_makes_up_is_no_label() {
    let secured = Secured::plaintext(cluster().serving_http(), &[]).await;
    let mut stub =
        tonic::client::Grpc::new(anabranch_transport::channel(&secured.cluster.broker_address(1)).unwrap());
    stub.ready().await.unwrap();
    let codec = tonic_prost::ProstCodec::<(), ()>::default();
    stub.unary(tonic::Request::new(()), "/made/up".parse().unwrap(), codec).await.unwrap_err();
    let metrics = secured.cluster.metrics(Node::Broker(1)).await;
    assert!(metrics.contains(r#"method="unknown",status="Unauthenticated""#) && !metrics.contains("made/up"));
    assert!(metrics.contains(r#"method="/anabranch.v1.AdminService/CreateTopic""#), "{metrics}");
}

#[tokio::test]
async fn the_clusters_settings_limit_partitions_groups_members_and_metadata() {
    let (cluster, client) = with_topic(1).await;
    let limits = [
        ("max.partitions", "40"),
        ("max.groups", "16"),
        ("group.max.size", "1"),
        ("offset.metadata.max.bytes", "3"),
    ];
    let change = limits
        .into_iter()
        .fold(ConfigChange::new(ConfigScope::Cluster), |change, (name, value)| change.set(name, value));
    client.alter_configs(change).await.unwrap();
    fails(
        client.create_topic(NewTopic::new("wide").partitions(8)).await,
        ErrorCode::InvalidPartitions,
        "40 (max.partitions)",
    );

    let _first = Member::join(in_group(&client, "g")).await;
    fails(in_group(&client, "g").subscribe([TOPIC]).await, ErrorCode::GroupFull, "group.max.size");

    let mut wire = Wire::connect(&cluster.broker_address(1)).await;
    let mut commit = async |group: String, metadata: &str| {
        let partition = OffsetCommitRequestPartition::default().with_committed_metadata(Some(text(metadata)));
        let topic =
            OffsetCommitRequestTopic::default().with_name(wire_topic().name).with_partitions(vec![partition]);
        let request =
            OffsetCommitRequest::default().with_group_id(text(&group).into()).with_topics(vec![topic]);
        wire.call(8, &request).await.topics[0].partitions[0].error_code
    };
    let mut stored = Vec::new();
    for group in (0..40).map(|number| format!("group-{number}")) {
        stored.extend((commit(group.clone(), "abc").await == 0).then_some(group));
    }
    assert!((1..16).contains(&stored.len()), "{stored:?}");
    assert_eq!(commit(stored.remove(0), "abcd").await, 12);
}

#[tokio::test]
async fn a_kafka_client_over_its_quota_is_told_to_pause_and_is_made_to() {
    let (cluster, client) = with_topic(1).await;
    let quota = || QuotaChange::new().client_id("slow");
    client
        .alter_quota(quota().set("producer_byte_rate", 100.0).set("consumer_byte_rate", 100.0))
        .await
        .unwrap();
    let topic = wire_topic();
    let address = cluster.broker_address(1);
    let produce = topic.produce(0, batch(&[&"0".repeat(50_000)]));
    assert_eq!(Wire::connect(&address).await.call(12, &produce).await.throttle_time_ms, 0);
    let fetched = Wire::connect(&address).await.client_id("slow").call(12, &topic.fetch(&[(0, 0)])).await;
    assert!((499_000..=501_000).contains(&fetched.throttle_time_ms), "{}", fetched.throttle_time_ms);

    let mut slow = Wire::connect(&address).await.client_id("slow");
    assert!((499_000..=501_000).contains(&slow.call(12, &produce).await.throttle_time_ms));
    let held = slow.send(12, &produce).await;
    assert_eq!(written(Wire::connect(&address).await.call(12, &produce).await).base_offset, 2);
    client.alter_quota(quota().unset("producer_byte_rate")).await.unwrap();
    assert_eq!(written(slow.receive(held).await).base_offset, 3);
}

#[tokio::test]
async fn a_users_quota_slows_the_sdks_and_loses_nothing() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    secured.let_ann_work().await;
    let quota =
        QuotaChange::new().user("").set("producer_byte_rate", 100_000.0).set("consumer_byte_rate", 100_000.0);
    secured.admin.alter_quota(quota).await.unwrap();
    let ann = secured.ann().await;
    let value = "0".repeat(10_000);
    let writer = producer(&ann);
    let started = Instant::now();
    for _ in 0..40 {
        writer.send(Record::new(TOPIC).value(&value)).await.unwrap().await.unwrap();
    }
    // Four seconds' worth, less the one that may be saved up. A slow machine only adds to it.
    let least = Duration::from_millis(2500);
    let written_at = Instant::now();
    assert!(written_at - started > least);
    assert_eq!(read_all(&ann, TOPIC).await.len(), 40);
    assert!(written_at.elapsed() > least);
}
