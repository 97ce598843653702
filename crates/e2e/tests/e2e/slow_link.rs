//! The SDKs at 512 kbit/s, where one large batch takes longer than a silent connection may last.

use std::time::Duration;

use anabranch_client::Client;
use anabranch_producer::{Producer, Record};
use anabranch_testkit::{Cluster, within_deadline};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

const BYTES_PER_SECOND: f64 = 64_000.0;
const LARGE_BYTES: usize = 1_040_000;

async fn trickle(mut from: OwnedReadHalf, mut to: OwnedWriteHalf) -> std::io::Result<()> {
    let mut chunk = [0; 8 << 10];
    while let count @ 1.. = from.read(&mut chunk).await? {
        tokio::time::sleep(Duration::from_secs_f64(count as f64 / BYTES_PER_SECOND)).await;
        to.write_all(&chunk[..count]).await?;
    }
    Ok(())
}

/// A broker that advertises a slow proxy, and a client that reaches it so.
async fn behind_a_slow_link(request_timeout: Duration) -> (Cluster, Client) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let front = listener.local_addr().unwrap().to_string();
    let mut cluster = cluster().broker_flags(&["--advertise", &front]).prepare();
    let broker = cluster.broker_address(1);
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let Ok(broker) = TcpStream::connect(&broker).await else { continue };
            let (from_client, to_client) = client.into_split();
            let (from_broker, to_broker) = broker.into_split();
            tokio::spawn(async {
                tokio::try_join!(trickle(from_client, to_broker), trickle(from_broker, to_client))
            });
        }
    });
    cluster.start_all().await;
    cluster.client().await.create_topic(topic(1)).await.unwrap();
    (cluster, Client::builder(front).request_timeout(request_timeout).connect().await.unwrap())
}

#[tokio::test]
async fn a_large_record_goes_there_and_back() {
    let (_cluster, client) = behind_a_slow_link(Duration::from_secs(60)).await;
    let producer = Producer::builder(&client).build().unwrap();
    let delivery = producer.send(Record::new(TOPIC).value(&vec![7; LARGE_BYTES])).await.unwrap();
    within_deadline("the delivery", delivery).await.unwrap();
    assert_eq!(read_all(&client, TOPIC).await[0].value().unwrap().len(), LARGE_BYTES);
}

#[tokio::test]
async fn batches_that_queue_for_longer_than_the_request_timeout_are_sent_once() {
    let (_cluster, client) = behind_a_slow_link(Duration::from_secs(15)).await;
    // Without idempotence, a batch that was given up and sent again would be stored twice.
    let producer = Producer::builder(&client).idempotent(false).build().unwrap();
    let value = vec![7; 140_000];
    let mut deliveries = Vec::new();
    for _ in 0..10 {
        deliveries.push(producer.send(Record::new(TOPIC).value(&value)).await.unwrap());
    }
    for (offset, delivery) in (0..).zip(deliveries) {
        assert_eq!(within_deadline("a delivery", delivery).await.unwrap().offset, Some(offset));
    }
}
