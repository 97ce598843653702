//! `ShareService.ShareFetch`, as another SDK would use it.

use anabranch_api::v1::share_fetch_request::{
    Acknowledge, AcknowledgedPartition, AcknowledgedRange, Fetch, Request, Start,
};
use anabranch_api::v1::share_fetch_response::Response;
use anabranch_api::v1::share_service_client::ShareServiceClient;
use anabranch_api::v1::{AcknowledgeType, ShareFetchRequest, ShareFetchResponse, SharePartition};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_client::routing::outbox;
use anabranch_transport::BROKER_ID_HEADER;
use tokio::sync::mpsc;
use tonic::Streaming;

use super::*;
use crate::support::{cluster, start_with, topic, with_topic};

struct Stream {
    requests: mpsc::Sender<ShareFetchRequest>,
    responses: Streaming<ShareFetchResponse>,
}

impl Stream {
    async fn open(address: &str, broker: i32) -> Self {
        let (requests, outbox) = outbox(4);
        let start = Request::Start(Start { group: GROUP.into() });
        requests.send(ShareFetchRequest { request: Some(start) }).await.unwrap();
        let mut request = tonic::Request::new(outbox);
        request.metadata_mut().insert(BROKER_ID_HEADER, broker.into());
        let mut stub = ShareServiceClient::new(anabranch_transport::channel(address).unwrap());
        Self { requests, responses: stub.share_fetch(request).await.unwrap().into_inner() }
    }

    async fn send(&self, request: Request) {
        self.requests.send(ShareFetchRequest { request: Some(request) }).await.unwrap();
    }

    async fn call(&mut self, request: Request) -> Result<Response> {
        self.send(request).await;
        Ok(within_deadline("a response", self.responses.message()).await?.unwrap().response.unwrap())
    }

    /// The error of the call, or else of its one partition.
    async fn refusal(&mut self, request: Request) -> Option<ErrorCode> {
        let error = match self.call(request).await {
            Ok(Response::Fetched(mut fetched)) => fetched.partitions.remove(0).error,
            Ok(Response::Acknowledged(mut acknowledged)) => acknowledged.outcomes.remove(0).error,
            Err(error) => return Some(error.code()),
        };
        error.map(|error| Error::from(error).code())
    }
}

fn fetch(partition: &SharePartition, max_records: i32, max_wait_ms: i32) -> Request {
    Request::Fetch(Fetch { partitions: vec![partition.clone()], max_records, max_wait_ms })
}

fn accept(partition: &SharePartition, first_offset: i64, last_offset: i64) -> Request {
    let ranges =
        vec![AcknowledgedRange { first_offset, last_offset, r#type: AcknowledgeType::Accept.into() }];
    let partitions = vec![AcknowledgedPartition { partition: Some(partition.clone()), ranges }];
    Request::Acknowledge(Acknowledge { partitions })
}

/// Makes the group and has it finish offset 0. Returns the partition and its leader.
async fn begin(client: &Client) -> (SharePartition, i32) {
    configure(client, &[LONG_LOCK]).await;
    is_drained(client).await;
    let topic = client.describe_topic(TOPIC).await.unwrap();
    (SharePartition { topic_id: topic.id, partition: 0 }, topic.partitions[0].leader.unwrap())
}

#[tokio::test]
async fn a_relayed_stream_acknowledges_while_its_fetch_waits() {
    let (cluster, client) = start_with(cluster().brokers(2), topic(1).replication_factor(1)).await;
    let (partition, leader) = begin(&client).await;
    let other = 3 - leader;
    let address = cluster.broker_address(other as u32);
    let mut misdirected = Stream::open(&address, other).await;
    assert_eq!(misdirected.refusal(fetch(&partition, 1, 0)).await, Some(ErrorCode::NotLeader));

    send(&client, 1..2, 1).await;
    let mut relayed = Stream::open(&address, leader).await;
    let Ok(Response::Fetched(fetched)) = relayed.call(fetch(&partition, 5, 30_000)).await else {
        panic!("no fetch")
    };
    assert_eq!(fetched.partitions[0].acquired[0].first_offset, 1);
    relayed.send(fetch(&partition, 5, 30_000)).await;
    let answer = relayed.call(accept(&partition, 1, 1)).await.unwrap();
    assert!(
        matches!(&answer, Response::Acknowledged(done) if done.outcomes[0].error.is_none()),
        "{answer:?}"
    );
}

#[tokio::test]
async fn malformed_requests_are_refused() {
    let (cluster, client) = with_topic(1).await;
    let (partition, leader) = begin(&client).await;
    let cases = [
        (fetch(&partition, 0, 0), ErrorCode::InvalidRequest),
        (fetch(&partition, 1, -1), ErrorCode::InvalidRequest),
        (fetch(&SharePartition::default(), 1, 0), ErrorCode::InvalidRequest),
        (fetch(&SharePartition { partition: -1, ..partition.clone() }, 1, 0), ErrorCode::NotLeader),
        (accept(&partition, 5, 4), ErrorCode::InvalidRequest),
        (accept(&partition, 5, i64::MAX), ErrorCode::InvalidRecordState),
        (Request::Start(Start::default()), ErrorCode::InvalidRequest),
    ];
    for (request, code) in cases {
        let mut stream = Stream::open(&cluster.broker_address(1), leader).await;
        assert_eq!(stream.refusal(request.clone()).await, Some(code), "{request:?}");
    }
    is_drained(&client).await;
}
