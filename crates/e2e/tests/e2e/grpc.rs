//! What any gRPC client may expect of a server: compressed requests, the health check, and cancelling calls.

use std::io::Write;

use anabranch_api::v1::{self, NewRecord, ProduceRequest};
use anabranch_testkit::wire::requests::batch;
use anabranch_testkit::{Cluster, within_deadline};
use bytes::Bytes;
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use http_body_util::{BodyExt, Full};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::transport::Channel;
use tonic::{Code, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tower::ServiceExt;

use crate::support::*;

const PRODUCE: &str = "/anabranch.v1.RecordService/Produce";

fn channel(cluster: &Cluster) -> Channel {
    Channel::from_shared(format!("http://{}", cluster.broker_address(1))).unwrap().connect_lazy()
}

fn gzip(message: &impl Message) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(&message.encode_to_vec()).unwrap();
    encoder.finish().unwrap()
}

fn deflate(message: &impl Message) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(&message.encode_to_vec()).unwrap();
    encoder.finish().unwrap()
}

/// Sends one message that is marked as compressed, and returns the call's status.
async fn call(cluster: &Cluster, path: &str, encoding: &str, compressed: &[u8]) -> Status {
    let body = [&[1][..], &(compressed.len() as u32).to_be_bytes(), compressed].concat();
    let request = http::Request::post(path)
        .header("content-type", "application/grpc")
        .header("grpc-encoding", encoding);
    let request = request.body(tonic::body::Body::new(Full::new(Bytes::from(body)))).unwrap();
    let (head, body) = channel(cluster).oneshot(request).await.unwrap().into_parts();
    let body = body.collect().await.unwrap();
    Status::from_header_map(body.trailers().unwrap_or(&head.headers)).unwrap()
}

fn zeros(bytes: usize) -> ProduceRequest {
    let record = NewRecord { value: Some(vec![b'0'; bytes].into()), ..Default::default() };
    ProduceRequest { topic: TOPIC.into(), records: vec![record], ..Default::default() }
}

#[tokio::test]
async fn every_service_takes_compressed_requests_even_with_little_memory() {
    let (cluster, client) =
        start_with(cluster().broker_flags(&["--max-in-flight-bytes", "1048576"]), topic(1)).await;
    let topic_id = client.describe_topic(TOPIC).await.unwrap().id;
    let produced =
        v1::ProducedBatch { topic_id, batch: batch(&[&"0".repeat(300_000)]), ..Default::default() };
    let batches = v1::ProduceBatchesRequest { batches: vec![produced], ..Default::default() };
    let calls = [
        (PRODUCE, "gzip", gzip(&zeros(1))),
        (PRODUCE, "gzip", gzip(&zeros(900_000))),
        (PRODUCE, "deflate", deflate(&zeros(100_000))),
        ("/anabranch.v1.BatchService/ProduceBatches", "gzip", gzip(&batches)),
        ("/grpc.health.v1.Health/Check", "gzip", gzip(&HealthCheckRequest::default())),
    ];
    let calls = calls.iter().map(|(path, encoding, message)| call(&cluster, path, encoding, message));
    for status in futures_util::future::join_all(calls).await {
        assert_eq!(status.code(), Code::Ok, "{status}");
    }
    let records = read_all(&client, TOPIC).await;
    let mut sizes: Vec<_> = records.iter().map(|record| record.value().unwrap().len()).collect();
    sizes.sort_unstable();
    assert_eq!(sizes, [1, 100_000, 300_000, 900_000]);
}

#[tokio::test]
async fn a_compressed_request_meets_the_limits_of_what_it_expands_to() {
    let (cluster, client) =
        start_with(cluster().broker_flags(&["--max-request-bytes", "3000000"]), topic(1)).await;
    let crowded = ProduceRequest { records: vec![NewRecord::default(); 1_000_001], ..zeros(0) };
    let whole = gzip(&zeros(100));
    for (encoding, message, code, cause) in [
        (
            "gzip",
            &gzip(&zeros(3_000_000))[..],
            Code::InvalidArgument,
            "decompressed, a message is over the limit of 3000000",
        ),
        ("gzip", &gzip(&crowded), Code::InvalidArgument, "at most 1000000 items"),
        ("gzip", &whole[..whole.len() - 1], Code::InvalidArgument, "cannot be decompressed"),
        ("identity", &whole, Code::InvalidArgument, "no grpc-encoding"),
        ("snappy", &whole, Code::Unimplemented, "use gzip or deflate"),
    ] {
        let status = call(&cluster, PRODUCE, encoding, message).await;
        assert!(status.code() == code && status.message().contains(cause), "{status}");
    }
    assert!(read_all(&client, TOPIC).await.is_empty());
}

#[tokio::test]
async fn the_health_check_knows_each_public_service_by_name() {
    let cluster = cluster().start().await;
    let check = async |service: String| {
        let response = HealthClient::new(channel(&cluster)).check(HealthCheckRequest { service }).await;
        response.map(|response| response.get_ref().status()).map_err(|status| status.code())
    };
    let files = prost_types::FileDescriptorSet::decode(anabranch_api::FILE_DESCRIPTOR_SET).unwrap().file;
    let services: Vec<_> = files.iter().flat_map(|file| &file.service).collect();
    assert!(!services.is_empty());
    for service in services {
        assert_eq!(check(format!("anabranch.v1.{}", service.name())).await, Ok(ServingStatus::Serving));
    }
    assert_eq!(check("anabranch.v1.Other".to_owned()).await, Err(Code::NotFound));
}

#[tokio::test]
async fn calls_that_are_cancelled_together_leave_their_connection_open() {
    const HEADERS: u8 = 1;
    const RST_STREAM: u8 = 3;
    const SETTINGS: u8 = 4;
    const PING: u8 = 6;
    const GOAWAY: u8 = 7;
    const END_HEADERS: u8 = 4;
    const CANCEL: [u8; 4] = [0, 0, 0, 8];
    /// `POST`, `http` and `/`, from HPACK's static table.
    const REQUEST: [u8; 3] = [0x83, 0x86, 0x84];
    let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
        [&[0, 0, payload.len() as u8, kind, flags][..], &stream.to_be_bytes(), payload].concat()
    };
    let mut bytes = [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(SETTINGS, 0, 0, &[])].concat();
    for stream in (1..120).step_by(2) {
        bytes.extend(frame(HEADERS, END_HEADERS, stream, &REQUEST));
        bytes.extend(frame(RST_STREAM, 0, stream, &CANCEL));
    }
    bytes.extend(frame(PING, 0, 0, b"all open"));

    let cluster = cluster().start().await;
    let mut socket = TcpStream::connect(cluster.broker_address(1)).await.unwrap();
    socket.write_all(&bytes).await.unwrap();
    let mut payload = Vec::new();
    while payload != b"all open" {
        let mut header = [0; 9];
        within_deadline("a frame", socket.read_exact(&mut header)).await.unwrap();
        payload.resize(u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize, 0);
        socket.read_exact(&mut payload).await.unwrap();
        assert_ne!(header[3], GOAWAY, "{}", payload.escape_ascii());
    }
}
