//! A broker under a cap on its memory, with many more bytes offered and asked for than the cap would hold.
#![cfg(target_os = "linux")]

use std::sync::mpsc;
use std::time::{Duration, Instant};

use anabranch_api::v1;
use anabranch_api::v1::batch_service_client::BatchServiceClient;
use anabranch_client::NewTopic;
use anabranch_testkit::wire::requests::{batch, text, written};
use anabranch_testkit::{Node, eventually, within_deadline};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use kafka_protocol::messages::ApiVersionsRequest;
use nix::sys::ptrace;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use tokio::task::JoinSet;

use super::*;
use crate::support::*;

/// On the heap and the stacks, touched or not. A broker that needs more fails to allocate, and aborts.
const MEMORY_CAP: u64 = 512 << 20;
const FLAGS: [&str; 4] = ["--max-in-flight-bytes", "67108864", "--stall-timeout-ms", "2000"];
/// Half of what those flags allow.
const REQUEST_BUDGET: f64 = 33_554_432.0;
const BATCH_BYTES: usize = 500_000;
/// Of each protocol. Each has a stream's whole window to send at once.
const PRODUCERS: usize = 48;
const BATCHES_EACH: usize = 16;

fn flood() -> Topic {
    Topic { name: text("flood").into(), id: uuid::Uuid::nil() }
}

/// Stops the threads that write to the logs, as a disk that hangs would, until the result is dropped.
fn hang_disk(broker: u32) -> impl Sized {
    let (release, released) = mpsc::sync_channel::<()>(0);
    let (stop, stopped) = mpsc::sync_channel(0);
    // Threads go on when the thread that traces them ends.
    std::thread::spawn(move || {
        let threads = fs::read_dir(format!("/proc/{broker}/task")).unwrap().flatten();
        let is_writer = |thread: &fs::DirEntry| {
            fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"writer\n")
        };
        let stop_one = |thread: fs::DirEntry| {
            let id = nix::unistd::Pid::from_raw(thread.file_name().to_str().unwrap().parse().unwrap());
            ptrace::seize(id, ptrace::Options::empty()).and_then(|()| ptrace::interrupt(id)).unwrap();
        };
        stop.send(threads.filter(is_writer).map(stop_one).count()).unwrap();
        let _ = released.recv();
    });
    assert!(stopped.recv().unwrap() > 0);
    release
}

/// Waits until the broker has taken in all the requests that it will, and returns their size.
async fn steady_request_bytes(cluster: &Cluster) -> f64 {
    let mut last = (0.0, Instant::now());
    let observe = async || {
        let metrics = cluster.metrics(Node::Broker(1)).await;
        let sample = metrics
            .lines()
            .find_map(|line| line.strip_prefix(r#"anabranch_in_flight_bytes{broker="1",kind="requests"} "#));
        let bytes: f64 = sample.unwrap().parse().unwrap();
        if bytes > last.0 + BATCH_BYTES as f64 {
            last = (bytes, Instant::now());
        }
        (bytes, last.1.elapsed())
    };
    eventually("a full budget", observe, |(bytes, still)| {
        *bytes >= REQUEST_BUDGET && *still > Duration::from_secs(2)
    })
    .await
    .0
}

async fn idle(address: &str) -> (Vec<Wire>, Vec<Client>) {
    let mut wires = Vec::new();
    let mut clients = Vec::new();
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
    let mut wires = Vec::new();
    let mut streams = Vec::new();
    for _ in 0..50 {
        let mut wire = Wire::connect(address).await;
        let mut fetch = flood().fetch(&[(0, 0)]);
        fetch.topics[0].partitions[0].partition_max_bytes = i32::MAX;
        for _ in 0..40 {
            wire.send(12, &fetch).await;
        }
        wires.push(wire);
        let open = vec![v1::FetchCursor { topic_id: topic_id.clone(), ..Default::default() }];
        let request = v1::FetchBatchesRequest { open, credit_bytes: i64::MAX, ..Default::default() };
        let channel =
            anabranch_transport::endpoint(address).unwrap().initial_stream_window_size(65_535).connect_lazy();
        let mut stub = BatchServiceClient::new(channel);
        streams.push((
            stub.fetch_batches(stream::iter([request]).chain(stream::pending())).await.unwrap(),
            stub,
        ));
    }
    (wires, streams)
}

async fn flood_as_kafka(address: String, batch: Bytes) {
    let mut wire = Wire::connect(&address).await;
    let request = flood().produce(0, batch);
    let mut sent = Vec::new();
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
    let mut stub = BatchServiceClient::new(anabranch_transport::channel(&address).unwrap());
    let mut responses = stub.produce_batches(outbox).await.unwrap().into_inner();
    let mut credit = 0;
    let mut sent = 0;
    let mut answered = 0;
    while answered < BATCHES_EACH {
        let response = responses.message().await.unwrap().unwrap();
        assert!(response.results.iter().all(|result| result.error.is_none()), "{response:?}");
        credit += response.credit_bytes;
        answered += response.results.len();
        while credit > 0 && sent < BATCHES_EACH {
            let one =
                v1::ProducedBatch { topic_id: topic_id.clone(), batch: batch.clone(), ..Default::default() };
            requests
                .send(v1::ProduceBatchesRequest { batches: vec![one], ..Default::default() })
                .await
                .unwrap();
            credit -= batch.len() as i64;
            sent += 1;
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn under_a_memory_cap_a_crowded_broker_stays_up_and_serves_a_well_behaved_client() {
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files }).unwrap();
    let (mut cluster, client) = start_with(cluster().broker_flags(&FLAGS).serving_http(), topic(1)).await;
    let address = cluster.broker_address(1);
    let broker = cluster.process(Node::Broker(1)).id();
    let cap = Rlimit { current: Some(MEMORY_CAP), maximum: Some(MEMORY_CAP) };
    prlimit(Pid::from_raw(broker as i32), Resource::Data, cap).unwrap();
    client.create_topic(NewTopic::new("flood")).await.unwrap();
    let topic_id = client.describe_topic("flood").await.unwrap().id;
    let batch = batch(&[&"0".repeat(BATCH_BYTES)]);
    for _ in 0..3 {
        flood_as_kafka(address.clone(), batch.clone()).await;
    }

    let (mut idle_wires, _idle_clients) = idle(&address).await;
    let mut member = from_start(&client, "g").subscribe([TOPIC]).await.unwrap();
    send(&client, 0..1, 1).await;
    take(&mut member, 1).await;
    let _deaf = deaf(&address, &topic_id).await;
    let hang = hang_disk(broker);
    let mut producers = JoinSet::new();
    for _ in 0..PRODUCERS {
        producers.spawn(flood_as_kafka(address.clone(), batch.clone()));
        producers.spawn(flood_as_grpc(address.clone(), topic_id.clone(), batch.clone()));
    }
    let held = steady_request_bytes(&cluster).await;
    assert!(held < 3.0 * REQUEST_BUDGET, "{held}");
    assert_eq!(sorted_numbers(&read_all(&client, TOPIC).await), [0]);

    drop(hang);
    let mut number = 1;
    while !producers.is_empty() {
        send(&client, number..number + 1, 1).await;
        assert_eq!(sorted_numbers(&take(&mut member, 1).await), [number]);
        within_deadline("a producer to finish", producers.join_next()).await.unwrap().unwrap();
        number += 1;
    }

    for wire in idle_wires.iter_mut().step_by(99) {
        assert_eq!(wire.call(3, &ApiVersionsRequest::default()).await.error_code, 0);
    }
    assert!(!cluster.process(Node::Broker(1)).has_ended());
    let status = fs::read_to_string(format!("/proc/{broker}/status")).unwrap();
    println!(
        "{held} bytes of requests waited; {}",
        status.lines().find(|line| line.starts_with("VmHWM")).unwrap()
    );
}
