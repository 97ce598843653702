//! What counts against the budget: bytes that have arrived, wherever they wait, and what batches expand to.

use anabranch_api::v1;
use anabranch_api::v1::batch_service_client::BatchServiceClient;
use anabranch_client::QuotaChange;
use anabranch_testkit::wire::requests::batch;
use anabranch_testkit::{Node, eventually};

use super::*;
use crate::support::*;

async fn request_bytes(cluster: &Cluster) -> usize {
    let metrics = cluster.metrics(Node::Broker(1)).await;
    let prefix = r#"anabranch_in_flight_bytes{broker="1",kind="requests"} "#;
    let sample = metrics.lines().find_map(|line| line.strip_prefix(prefix)).unwrap();
    sample.parse::<f64>().unwrap() as usize
}

#[tokio::test]
async fn a_size_that_is_only_announced_takes_no_memory_from_others() {
    // Nobody is closed for stalling, so a write that had to wait would never pass.
    let flags = ["--stall-timeout-ms", "3600000"];
    let (cluster, _) = start_with(cluster().broker_flags(&flags).serving_http(), topic(1)).await;
    let address = cluster.broker_address(1);
    let mut stalled = Vec::new();
    for _ in 0..30 {
        let mut wire = Wire::connect(&address).await;
        wire.send_raw(&(100_u32 << 20).to_be_bytes()).await;
        stalled.push(wire);
    }
    eventually("the sizes", async || request_bytes(&cluster).await, |bytes| *bytes == 30 * 4).await;
    let mut wire = Wire::connect(&address).await;
    assert_eq!(wire_topic().write(&mut wire, 0, batch(&[&"0".repeat(100_000)])).await.error_code, 0);
}

#[tokio::test]
async fn what_a_grpc_client_parks_in_its_window_counts_until_its_call_ends() {
    let (cluster, client) = start_with(cluster().serving_http(), topic(1)).await;
    // After the first batch, the quota keeps the broker from reading the stream.
    client.alter_quota(QuotaChange::new().client_id("").set("producer_byte_rate", 1.0)).await.unwrap();
    let topic_id = client.describe_topic(TOPIC).await.unwrap().id;
    let produced =
        v1::ProducedBatch { topic_id, batch: batch(&[&"0".repeat(500_000)]), ..Default::default() };
    let request = v1::ProduceBatchesRequest { batches: vec![produced], ..Default::default() };
    let mut stub = BatchServiceClient::new(anabranch_transport::channel(&cluster.broker_address(1)).unwrap());
    let (requests, outbox) = anabranch_client::routing::outbox(11);
    requests.try_send(request.clone()).unwrap();
    let mut call = stub.produce_batches(outbox).await.unwrap().into_inner();
    // The rest wait for its answer, or a frame that ends the first could bring the start of the second out of the window.
    while call.message().await.unwrap().unwrap().results.is_empty() {}
    (0..10).for_each(|_| requests.try_send(request.clone()).unwrap());
    drop(requests);
    let parked =
        eventually("the parked bytes", async || request_bytes(&cluster).await, |bytes| *bytes >= 5_000_000);
    assert!(parked.await < 6_000_000);

    drop(call);
    eventually("their release", async || request_bytes(&cluster).await, |bytes| *bytes == 0).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn many_small_batches_that_expand_far_keep_to_the_budget() {
    use anabranch_record::Compression;
    use anabranch_testkit::wire::requests::{builder, written};

    let flags = ["--max-in-flight-bytes", "33554432"];
    let (mut cluster, _) = start_with(cluster().broker_flags(&flags), topic(1)).await;
    let broker = cluster.process(Node::Broker(1)).id();
    let peak_mib = || {
        let status = fs::read_to_string(format!("/proc/{broker}/status")).unwrap();
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        kib.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 10
    };
    let value = "0".repeat(1_000_000);
    let request = wire_topic().produce(0, builder(&[value.as_str(); 30]).finish(Compression::Gzip, None));
    let mut wires = Vec::new();
    for _ in 0..24 {
        wires.push(Wire::connect(&cluster.broker_address(1)).await);
    }
    let before = peak_mib();
    let mut sent = Vec::new();
    for wire in &mut wires {
        sent.push(wire.send(12, &request).await);
    }
    for (wire, pending) in wires.iter_mut().zip(sent) {
        assert_eq!(written(wire.receive(pending).await).error_code, 0);
    }
    let growth = peak_mib() - before;
    assert!(growth < 200, "720 MB of records took {growth} MiB");
}
