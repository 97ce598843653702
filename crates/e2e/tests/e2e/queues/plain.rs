//! `QueueService`, with only a generated stub.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anabranch_api::v1::AcknowledgeType::{self, Accept, Reject, Release, Renew};
use anabranch_api::v1::queue_service_client::QueueServiceClient;
use anabranch_api::v1::receive_request::{Acknowledge, Request, Start};
use anabranch_api::v1::receive_response::{Confirmation, Delivery};
use anabranch_api::v1::{ReceiveRequest, ReceiveResponse};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_client::routing::outbox;
use anabranch_producer::Record;
use anabranch_testkit::{Cluster, eventually};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyStream, StreamBody};
use tokio::sync::mpsc;
use tonic::body::Body;
use tonic::{Status, Streaming};
use tower::ServiceExt;

use super::*;
use crate::support::{cluster, producer, start_with, topic, with_topic};

#[derive(Debug)]
struct Call {
    requests: Option<mpsc::Sender<ReceiveRequest>>,
    /// Whether the end of `requests` cancels the call.
    cancels: Arc<AtomicBool>,
    responses: Streaming<ReceiveResponse>,
    deliveries: VecDeque<Delivery>,
    confirmations: VecDeque<Confirmation>,
}

fn start(max_in_flight: i32) -> Start {
    Start { group: GROUP.into(), topics: vec![TOPIC.into()], max_in_flight }
}

/// The record's offset and delivery count.
fn place(delivery: &Delivery) -> (i64, i32) {
    (delivery.record.as_ref().unwrap().offset, delivery.delivery_count)
}

/// tonic cannot cancel a call without closing its side first, as the stubs of other languages do.
fn cancellable(body: Body, cancels: Arc<AtomicBool>) -> Body {
    let reset = stream::once(async move {
        cancels.load(Ordering::Relaxed).then(|| Err(Status::from(h2::Error::from(h2::Reason::CANCEL))))
    });
    Body::new(StreamBody::new(BodyStream::new(body).chain(reset.filter_map(std::future::ready))))
}

impl Call {
    /// Its stub has the default limit of 4 MiB.
    async fn open(cluster: &Cluster, start: Start) -> Result<Self> {
        let channel = anabranch_transport::channel(&cluster.broker_address(1)).unwrap();
        let cancels = Arc::<AtomicBool>::default();
        let cancellable =
            |request: http::Request<Body>| request.map(|body| cancellable(body, cancels.clone()));
        let mut stub = QueueServiceClient::new(channel.map_request(cancellable));
        let (requests, outbox) = outbox(16);
        requests.send(ReceiveRequest { request: Some(Request::Start(start)) }).await.unwrap();
        let responses = stub.receive(outbox).await?.into_inner();
        Ok(Self {
            requests: Some(requests),
            cancels,
            responses,
            deliveries: [].into(),
            confirmations: [].into(),
        })
    }

    fn cancel(&mut self) {
        self.cancels.store(true, Ordering::Relaxed);
        self.requests = None;
    }

    /// Returns whether there was another response.
    async fn read(&mut self) -> Result<bool> {
        let response = within_deadline("a response", self.responses.message()).await?;
        let Some(response) = response else { return Ok(false) };
        self.deliveries.extend(response.deliveries);
        self.confirmations.extend(response.confirmations);
        Ok(true)
    }

    async fn read_to_end(&mut self) -> Result<()> {
        while self.read().await? {}
        Ok(())
    }

    async fn delivery(&mut self) -> Delivery {
        while self.deliveries.is_empty() {
            assert!(self.read().await.unwrap());
        }
        self.deliveries.pop_front().unwrap()
    }

    async fn send(&self, delivery_id: u64, kind: AcknowledgeType) {
        let request = Some(Request::Acknowledge(Acknowledge { delivery_id, r#type: kind.into() }));
        self.requests.as_ref().unwrap().send(ReceiveRequest { request }).await.unwrap();
    }

    /// Waits for the confirmation.
    async fn acknowledge(&mut self, delivery: &Delivery, kind: AcknowledgeType) -> Result<(), ErrorCode> {
        self.send(delivery.id, kind).await;
        while self.confirmations.is_empty() {
            assert!(self.read().await.unwrap());
        }
        let confirmation = self.confirmations.pop_front().unwrap();
        assert_eq!((confirmation.delivery_id, confirmation.r#type()), (delivery.id, kind));
        confirmation.error.map_or(Ok(()), |error| Err(Error::from(error).code()))
    }
}

#[tokio::test]
async fn each_kind_of_acknowledgement_is_confirmed_through_a_broker_that_does_not_lead() {
    let (cluster, client) = start_with(cluster().brokers(2), topic(2).replication_factor(1)).await;
    configure(&client, &[LONG_LOCK]).await;
    let partitions = client.describe_topic(TOPIC).await.unwrap().partitions;
    let elsewhere = partitions.iter().position(|partition| partition.leader != Some(1)).unwrap() as i32;
    let write = async || {
        let producer = producer(&client);
        producer.send(Record::new(TOPIC).partition(elsewhere).key("k").header("h", "v")).await.unwrap();
        producer.close().await.unwrap();
    };
    let mut call = Call::open(&cluster, start(0)).await.unwrap();

    write().await;
    let first = call.delivery().await;
    let record = first.record.as_ref().unwrap();
    assert_eq!((record.key.as_deref(), &record.value, record.headers.len()), (Some(&b"k"[..]), &None, 1));
    assert_eq!((first.id, first.lock_duration_ms, place(&first)), (1, 600_000, (0, 1)));
    assert_eq!(call.acknowledge(&first, Renew).await, Ok(()));
    assert_eq!(call.acknowledge(&first, Release).await, Ok(()));

    let again = call.delivery().await;
    assert_eq!(place(&again), (0, 2));
    assert_eq!(call.acknowledge(&first, Accept).await, Err(ErrorCode::InvalidRecordState));
    assert_eq!(call.acknowledge(&again, Reject).await, Ok(()));
    write().await;
    let second = call.delivery().await;
    assert_eq!(place(&second), (1, 1));
    assert_eq!(call.acknowledge(&second, Accept).await, Ok(()));
}

#[tokio::test]
async fn the_cap_leaves_the_rest_to_others_and_stopping_confirms_and_releases() {
    let (cluster, client) = with_topic(1).await;
    configure(&client, &[LONG_LOCK]).await;
    send(&client, 0..5, 1).await;
    let mut call = Call::open(&cluster, start(2)).await.unwrap();
    let held = [call.delivery().await, call.delivery().await];
    let mut other = join(&client).await;
    for expected in 2..5 {
        let record = next(&mut other).await;
        assert_eq!(attempt(&record), (expected, 1));
        record.accept();
    }

    call.send(held[0].id, Accept).await;
    call.requests = None;
    call.read_to_end().await.unwrap();
    assert_eq!(
        call.confirmations,
        [Confirmation { delivery_id: held[0].id, r#type: Accept.into(), error: None }]
    );
    assert_eq!(attempt(&next(&mut other).await), (1, 2));
    assert_eq!(client.describe_group(GROUP).await.unwrap().members.len(), 1);
}

#[tokio::test]
async fn cancelling_releases_what_is_out() {
    let (cluster, client) = with_topic(1).await;
    configure(&client, &[LONG_LOCK]).await;
    send(&client, 0..1, 1).await;
    let mut call = Call::open(&cluster, start(1)).await.unwrap();
    call.delivery().await;
    call.cancel();
    assert_eq!(attempt(&next(&mut join(&client).await).await), (0, 2));
}

#[tokio::test]
async fn in_order_of_key_a_cancelled_call_keeps_its_locks_and_a_closed_one_does_not() {
    let (cluster, client) = with_topic(1).await;
    configure(&client, &[LONG_LOCK, ("share.order", "key")]).await;
    send(&client, 0..2, 1).await;
    let mut cancelled = Call::open(&cluster, start(1)).await.unwrap();
    assert_eq!(place(&cancelled.delivery().await), (0, 1));
    cancelled.cancel();
    let members = async || client.describe_group(GROUP).await.unwrap().members;
    eventually("the member to leave", members, Vec::is_empty).await;

    let mut closed = Call::open(&cluster, start(1)).await.unwrap();
    assert_eq!(place(&closed.delivery().await), (1, 1));
    closed.requests = None;
    closed.read_to_end().await.unwrap();
    assert_eq!(attempt(&next(&mut join(&client).await).await), (1, 2));
}

#[tokio::test]
async fn records_that_expand_to_many_megabytes_fit_a_default_stub() {
    let (cluster, client) = start_with(cluster(), topic(1).config("compression.type", "zstd")).await;
    configure(&client, &[LONG_LOCK]).await;
    let producer = producer(&client);
    let value = vec![b'x'; 900 << 10];
    for _ in 0..8 {
        producer.send(Record::new(TOPIC).value(&value)).await.unwrap();
    }
    producer.close().await.unwrap();
    let mut call = Call::open(&cluster, start(100)).await.unwrap();
    for offset in 0..8 {
        assert_eq!(place(&call.delivery().await), (offset, 1));
    }
}

#[tokio::test]
async fn a_malformed_request_ends_the_call_and_says_why() {
    let (cluster, client) = with_topic(1).await;
    configure(&client, &[]).await;
    send(&client, 0..1, 1).await;
    let starts = [
        (start(-1), "max_in_flight"),
        (start(10_001), "max_in_flight"),
        (Start { topics: Vec::new(), ..start(1) }, "at least one topic"),
        (Start { group: String::new(), ..start(1) }, "group"),
    ];
    for (start, cause) in starts {
        let error = Call::open(&cluster, start).await.unwrap_err();
        assert!(!error.is_retriable() && error.message().contains(cause), "{error}");
    }
    for (id, kind, cause) in
        [(2, Accept, "no delivery with the id 2"), (1, AcknowledgeType::Unspecified, "a type")]
    {
        let mut call = Call::open(&cluster, start(1)).await.unwrap();
        call.delivery().await;
        call.send(id, kind).await;
        let error = call.read_to_end().await.unwrap_err();
        assert!(error.code() == ErrorCode::InvalidRequest && error.message().contains(cause), "{error}");
    }
}
