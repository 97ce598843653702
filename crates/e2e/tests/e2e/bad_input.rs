//! Connections that misbehave. Each ends alone, with a log line that says why, and costs little memory.

use anabranch_record::Compression;
use anabranch_testkit::wire::requests::*;
use anabranch_testkit::{Node, Wire};
use kafka_protocol::messages::{ApiVersionsRequest, DeleteTopicsRequest, MetadataRequest};

use crate::support::Target;

/// The most memory that the broker has had resident.
fn peak_megabytes(target: &mut Target) -> u64 {
    let id = target.cluster_mut().unwrap().process(Node::Broker(1)).id();
    let status = std::fs::read_to_string(format!("/proc/{id}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() / 1024
}

/// A request with a null client id.
fn frame(key: i16, version: i16, body: &[u8]) -> Vec<u8> {
    let header = [&key.to_be_bytes()[..], &version.to_be_bytes(), &[0, 0, 0, 1, 0xff, 0xff]].concat();
    [&((header.len() + body.len()) as u32).to_be_bytes()[..], &header, body].concat()
}

#[tokio::test]
async fn what_cannot_be_read_closes_that_connection_with_a_line_that_names_the_cause() {
    let mut target = Target::anabranch(1).await;
    let mut bystander = target.wire().await;
    for (bytes, cause) in [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "it sent an HTTP/1 request"),
        (vec![0x16, 3, 1, 2, 0, 1], "it began a TLS handshake"),
        (vec![0x7f, 0xff, 0xff, 0xff], "a request of 2147483647 bytes"),
        (vec![0, 0], "it sent only 2 bytes"),
        (vec![0xff; 4], "a request of -1 bytes"),
        (vec![0, 0, 0, 2, 0, 3], "a request of 2 bytes"),
        (vec![6, 0, 0, 0, 0, 3], "it ended 100663294 bytes before the end"),
        (frame(999, 0, &[]), "API 999, which is not served"),
        (frame(38, 0, &[]), "API 38 (CreateDelegationToken), which is not served"),
        (frame(3, 99, &[]), "version 99 of Metadata, and 0 to 13 are served"),
        (frame(3, 1, &[0x7f, 0xff, 0xff, 0xff]), "Metadata v1 request is malformed: a count is larger"),
        (
            frame(3, 9, &[0, 0xff, 0xff, 0xff, 0xff, 0x0f]),
            "Metadata v9 request is malformed: a count is larger",
        ),
        (
            frame(3, 2, &[0, 0, 0, 1, 0, 9, b'a']),
            "Metadata v2 request is malformed: a field runs past the end",
        ),
    ] {
        let mut wire = target.wire().await;
        wire.send_raw(&bytes).await;
        wire.finish_sending().await;
        assert!(wire.is_closed().await, "{cause}");
        target.cluster_mut().unwrap().process(Node::Broker(1)).wait_for_line(cause).await;
        assert_eq!(bystander.call(0, &ApiVersionsRequest::default()).await.error_code, 0);
    }
}

#[tokio::test]
async fn a_client_id_cannot_forge_a_log_line() {
    let mut target = Target::anabranch(1).await;
    let mut wire = target.wire().await.client_id("mine\nERROR \u{1b}[31mforged");
    wire.call(1, &MetadataRequest::default()).await;
    wire.send_raw(&frame(999, 0, &[])).await;
    let line = target.cluster_mut().unwrap().process(Node::Broker(1)).wait_for_line("API 999").await;
    assert!(line.ends_with("client_id=\"mineERROR [31mforged\""), "{line}");
}

#[tokio::test]
async fn sizes_that_are_only_announced_and_clients_that_never_read_cost_bounded_memory() {
    let mut target = Target::anabranch(1).await;
    let topic = Topic::create(&target, creatable("ignored", 1, &[])).await;
    let mut wire = target.wire().await;
    let value = "x".repeat(500_000);
    for _ in 0..2 {
        topic.write(&mut wire, 0, batch(&[&value])).await;
    }
    // So that reads come through the broker's memory, and not straight from the page cache.
    target.cluster_mut().unwrap().restart(Node::Broker(1)).await;
    let before = peak_megabytes(&mut target);

    let mut idle = Vec::new();
    for _ in 0..50 {
        idle.push(target.wire().await);
        idle.last_mut().unwrap().send_raw(&[6, 0, 0, 0, 0, 3]).await;
    }
    let mut deaf = target.wire().await;
    let mut unread = Vec::new();
    for _ in 0..300 {
        unread.push(deaf.send(12, &topic.fetch(&[(0, 0)])).await);
    }
    let mut wire = target.wire().await;
    for offset in 2..100 {
        assert_eq!(topic.write(&mut wire, 0, batch(&["served"])).await.base_offset, offset);
        assert_eq!(values(&topic.read(&mut wire, 0, offset).await), ["served"]);
    }
    let grown = peak_megabytes(&mut target) - before;
    assert!(grown < 50, "300 MB of responses and 5 GB of announcements took {grown} MB");
    for pending in unread {
        assert_eq!(fetched(deaf.receive(pending).await)[0].error_code, 0);
    }
}

#[tokio::test]
async fn deleting_many_topics_at_once_costs_little_memory_for_each() {
    let mut target = Target::anabranch(1).await;
    let mut wire = target.wire().await;
    let before = peak_megabytes(&mut target);
    let names = (0..100_000).map(|number| text(&number.to_string()).into()).collect();
    let results = wire.call(4, &DeleteTopicsRequest::default().with_topic_names(names)).await.responses;
    assert_eq!(results.iter().filter(|result| result.error_code == 3).count(), 100_000);
    let grown = peak_megabytes(&mut target) - before;
    assert!(grown < 100, "a request of 600 kB took {grown} MB");
}

#[tokio::test]
async fn batches_that_grow_in_the_topics_codec_cost_bounded_memory() {
    const BATCHES: i32 = 200;
    let mut target = Target::anabranch(1).await;
    let configs = [("compression.type", "uncompressed")];
    let topic = Topic::create(&target, creatable("expanded", BATCHES, &configs)).await;
    let sent = builder(&[&"x".repeat(1_000_000)]).finish(Compression::Zstd, None);
    let mut request = topic.produce(0, sent);
    let partitions = &mut request.topic_data[0].partition_data;
    *partitions = (0..BATCHES).map(|index| partitions[0].clone().with_index(index)).collect();

    let before = peak_megabytes(&mut target);
    let response = target.wire().await.call(12, &request).await;
    let stored = response.responses[0].partition_responses.iter().filter(|one| one.error_code == 0);
    assert_eq!(stored.count(), BATCHES as usize);
    let grown = peak_megabytes(&mut target) - before;
    assert!(grown < 100, "a request that expands to 200 MB took {grown} MB");
}

#[tokio::test]
async fn damaged_requests_never_stop_the_broker() {
    let mut target = Target::anabranch(1).await;
    let topic = Topic::create(&target, creatable("fuzzed", 2, &[])).await;
    let mut wire = target.wire().await;
    let mut seeds = Vec::new();
    for version in [4, 7, 9, 12] {
        seeds.push(wire.encode(version, &topic.produce(1, sequenced(&["a", "b"], 5, 0, 0))).0);
        seeds.push(wire.encode(version, &topic.fetch(&[(0, 0), (1, 0)])).0);
        seeds.push(wire.encode(version.min(10), &topic.list_offsets(1, 0)).0);
        seeds.push(wire.encode(version, &topic.metadata()).0);
    }
    let mut random = fastrand::Rng::with_seed(11);
    let mut answered = 0;
    for _ in 0..2000 {
        let mut frame = random.choice(&seeds).unwrap().clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(6..frame.len());
            let end = (at + random.usize(1..9)).min(frame.len());
            frame[at..end].fill(random.choice([0, 1, 0x7f, 0x80, 0xff]).unwrap());
        }
        let mut wire = Wire::connect(&target.bootstrap()).await;
        wire.send_raw(&frame).await;
        wire.finish_sending().await;
        answered += usize::from(!wire.is_closed().await);
    }
    assert!(answered > 200, "only {answered} requests got as far as an answer");
    assert_eq!(topic.write(&mut wire, 0, batch(&["alive"])).await.error_code, 0);
    assert!(!target.cluster_mut().unwrap().process(Node::Broker(1)).output().contains("panicked"));
}
