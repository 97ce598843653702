//! A broker under a cap on its memory, with many more bytes offered and asked for than the cap would hold.
#![cfg(target_os = "linux")]

use anabranch_api::v1::batch_service_client::BatchServiceClient;
use anabranch_api::{transport, v1};
use anabranch_client::NewTopic;
use anabranch_testkit::{Node, within_deadline};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use kafka_protocol::messages::ApiVersionsRequest;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use tokio::task::JoinSet;

use super::*;
use crate::support::*;
use crate::wire::requests::{batch, text, written};

/// On the heap and the stacks, touched or not. A broker that needs more fails to allocate, and aborts.
const MEMORY_CAP: u64 = 512 << 20;
const FLAGS: [&str; 4] = ["--max-in-flight-bytes", "67108864", "--stall-timeout-ms", "2000"];
const BATCH_BYTES: usize = 500_000;
/// Of each protocol. Each has a stream's whole window to send at once.
const PRODUCERS: usize = 48;
const BATCHES_EACH: usize = 16;

fn flood() -> Topic {
    Topic { name: text("flood").into(), id: uuid::Uuid::nil() }
}

async fn idle(address: &str) -> (Vec<Wire>, Vec<Client>) {
    let (mut wires, mut clients) = (Vec::new(), Vec::new());
    for number in 0..4500 {
        wires.push(Wire::connect(address).await);
        // The others say nothing at all.
        if number % 2 == 0 {
            wires[number].call(3, &ApiVersionsRequest::default()).await;
        }
    }
    for _ in 0..500 {
        clients.push(Client::builder(address).connect_timeout(DEADLINE).connect().await.unwrap());
    }
    (wires, clients)
}

/// Fifty of each protocol ask for all that there is, and read none of it.
async fn deaf(address: &str, topic_id: &Bytes) -> impl Sized + use<> {
    let (mut wires, mut streams) = (Vec::new(), Vec::new());
    for _ in 0..50 {
        let (mut wire, mut fetch) = (Wire::connect(address).await, flood().fetch(&[(0, 0)]));
        fetch.topics[0].partitions[0].partition_max_bytes = i32::MAX;
        for _ in 0..40 {
            wire.send(12, &fetch).await;
        }
        wires.push(wire);
        let open = vec![v1::FetchCursor { topic_id: topic_id.clone(), ..Default::default() }];
        let request = v1::FetchBatchesRequest { open, credit_bytes: i64::MAX, ..Default::default() };
        let channel = transport::endpoint(address).unwrap().initial_stream_window_size(65_535).connect_lazy();
        let mut stub = BatchServiceClient::new(channel);
        streams.push((
            stub.fetch_batches(stream::iter([request]).chain(stream::pending())).await.unwrap(),
            stub,
        ));
    }
    (wires, streams)
}

async fn flood_as_kafka(address: String, batch: Bytes) {
    let (mut wire, request, mut sent) =
        (Wire::connect(&address).await, flood().produce(0, batch), Vec::new());
    for _ in 0..BATCHES_EACH {
        sent.push(wire.send(12, &request).await);
    }
    for pending in sent {
        assert_eq!(written(wire.receive(pending).await).error_code, 0);
    }
}

/// It sends as fast as its credit allows.
async fn flood_as_grpc(address: String, topic_id: Bytes, batch: Bytes) {
    let (requests, outbox) = anabranch_client::routing::outbox(BATCHES_EACH);
    let mut stub = BatchServiceClient::new(transport::channel(&address).unwrap());
    let mut responses = stub.produce_batches(outbox).await.unwrap().into_inner();
    let (mut credit, mut sent, mut answered) = (0, 0, 0);
    while answered < BATCHES_EACH {
        let response = responses.message().await.unwrap().unwrap();
        assert!(response.results.iter().all(|result| result.error.is_none()), "{response:?}");
        (credit, answered) = (credit + response.credit_bytes, answered + response.results.len());
        while credit > 0 && sent < BATCHES_EACH {
            let one =
                v1::ProducedBatch { topic_id: topic_id.clone(), batch: batch.clone(), ..Default::default() };
            requests
                .send(v1::ProduceBatchesRequest { batches: vec![one], ..Default::default() })
                .await
                .unwrap();
            (credit, sent) = (credit - batch.len() as i64, sent + 1);
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn under_a_memory_cap_a_crowded_broker_stays_up_and_serves_a_well_behaved_client() {
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files }).unwrap();
    let (mut cluster, client) = start_with(cluster().broker_flags(&FLAGS), topic(1)).await;
    let (address, broker) = (cluster.broker_address(1), cluster.process(Node::Broker(1)));
    let cap = Rlimit { current: Some(MEMORY_CAP), maximum: Some(MEMORY_CAP) };
    prlimit(Pid::from_raw(broker.id() as i32), Resource::Data, cap).unwrap();
    client.create_topic(NewTopic::new("flood")).await.unwrap();
    let (topic_id, batch) =
        (client.describe_topic("flood").await.unwrap().id, batch(&[&"0".repeat(BATCH_BYTES)]));
    for _ in 0..3 {
        flood_as_kafka(address.clone(), batch.clone()).await;
    }

    let (mut idle_wires, _idle_clients) = idle(&address).await;
    let _deaf = deaf(&address, &topic_id).await;
    let mut producers = JoinSet::new();
    for _ in 0..PRODUCERS {
        producers.spawn(flood_as_kafka(address.clone(), batch.clone()));
        producers.spawn(flood_as_grpc(address.clone(), topic_id.clone(), batch.clone()));
    }
    let (mut member, mut number) = (from_start(&client, "g").subscribe([TOPIC]).await.unwrap(), 0);
    while !producers.is_empty() {
        send(&client, number..number + 1, 1).await;
        assert_eq!(sorted_numbers(&take(&mut member, 1).await), [number]);
        within_deadline("a producer to finish", producers.join_next()).await.unwrap().unwrap();
        number += 1;
    }

    for wire in idle_wires.iter_mut().step_by(99) {
        assert_eq!(wire.call(3, &ApiVersionsRequest::default()).await.error_code, 0);
    }
    assert!(!broker.has_ended());
    let status = fs::read_to_string(format!("/proc/{}/status", broker.id())).unwrap();
    println!("{}", status.lines().find(|line| line.starts_with("VmHWM")).unwrap());
}
