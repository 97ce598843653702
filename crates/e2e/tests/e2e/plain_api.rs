//! Producing and consuming through nothing but a generated stub, with its default limits.

use anabranch_api::v1::batch_service_client::BatchServiceClient;
use anabranch_api::v1::consume_request::{Ack, Request, Start};
use anabranch_api::v1::record_service_client::RecordServiceClient;
use anabranch_api::v1::*;
use anabranch_client::OffsetSpec;
use anabranch_client::routing::outbox;
use anabranch_testkit::{Cluster, Node, eventually, within_deadline};
use tokio::sync::mpsc;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::support::*;

fn channel(cluster: &Cluster) -> Channel {
    channel_to(&cluster.broker_address(1))
}

pub(crate) fn channel_to(address: &str) -> Channel {
    Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy()
}

fn keyed(key: &str, value: impl Into<Vec<u8>>) -> NewRecord {
    NewRecord { key: Some(key.to_owned().into()), value: Some(value.into().into()), ..Default::default() }
}

async fn produce(cluster: &Cluster, request: ProduceRequest) -> Result<Vec<(i32, i64)>, Status> {
    let response = RecordServiceClient::new(channel(cluster))
        .produce(ProduceRequest { topic: TOPIC.into(), ..request })
        .await?;
    Ok(response.into_inner().positions.iter().map(|position| (position.partition, position.offset)).collect())
}

pub(crate) struct Reader {
    requests: mpsc::Sender<ConsumeRequest>,
    responses: Streaming<ConsumeResponse>,
}

impl Reader {
    async fn start(cluster: &Cluster, start: Start) -> Self {
        Self::start_at(&cluster.broker_address(1), start).await
    }

    pub(crate) async fn start_at(address: &str, start: Start) -> Self {
        let subscription = Some(Subscription { topics: vec![TOPIC.into()], pattern: String::new() });
        let start_from = if start.start_from == 0 { StartFrom::Earliest.into() } else { start.start_from };
        let start = Start { group: "g".into(), subscription, start_from, ..start };
        let (requests, outbox) = outbox(100);
        requests.send(ConsumeRequest { request: Some(Request::Start(start)) }).await.unwrap();
        Self {
            requests,
            responses: RecordServiceClient::new(channel_to(address))
                .consume(outbox)
                .await
                .unwrap()
                .into_inner(),
        }
    }

    async fn next(&mut self) -> Result<Option<ConsumeResponse>, Status> {
        within_deadline("a response", self.responses.message()).await
    }

    /// Reads until exactly `count` records have come.
    pub(crate) async fn records(&mut self, count: usize) -> Vec<Record> {
        let mut records = Vec::new();
        while records.len() < count {
            records.extend(self.next().await.unwrap().unwrap().records);
        }
        assert_eq!(records.len(), count);
        records
    }

    async fn ack(&self, partition: i32, offset: i64) {
        let ack = Request::Ack(Ack { topic: TOPIC.into(), partition, offset });
        self.requests.send(ConsumeRequest { request: Some(ack) }).await.unwrap();
    }

    /// Closes our side, and waits for the call to end with OK.
    async fn stop(self) {
        let Self { requests, mut responses } = self;
        drop(requests);
        while within_deadline("the end", responses.message()).await.unwrap().is_some() {}
    }
}

#[tokio::test]
async fn one_broker_takes_records_for_all_and_partitions_them_by_key() {
    let (cluster, client) = start_with(cluster().brokers(2), topic(2)).await;
    let headers =
        vec![Header { name: "h".into(), value: None }, Header { name: "h".into(), value: Some("".into()) }];
    let full = NewRecord { headers: headers.clone(), timestamp_ms: Some(5), value: None, ..keyed("2", "") };
    let records = vec![keyed("1", "a"), full, keyed("1", "b")];
    assert_eq!(
        produce(&cluster, ProduceRequest { records, ..Default::default() }).await.unwrap(),
        [(1, 0), (0, 0), (1, 1)]
    );

    let mut reader = Reader::start(&cluster, Start::default()).await;
    let records = reader.records(3).await;
    let found = records.iter().find(|record| record.partition == 0).unwrap();
    assert_eq!((&found.headers, found.timestamp_ms, &found.value), (&headers, 5, &None));
    let member = stable(&client, "g", &[2]).await.members.remove(0);
    assert!(member.client_id.starts_with("tonic/") && member.host == "127.0.0.1", "{member:?}");
    reader.ack(1, 1).await;
    reader.stop().await;
    assert_eq!(committed(&client, "g").await, [2]);
    assert!(client.describe_group("g").await.unwrap().members.is_empty());
}

#[tokio::test]
async fn a_request_with_one_bad_record_writes_nothing_and_says_which() {
    let (cluster, client) = with_topic(1).await;
    let records = vec![keyed("a", "fine"), keyed("b", vec![0; 2 << 20])];
    let status = produce(&cluster, ProduceRequest { records, ..Default::default() }).await.unwrap_err();
    assert!(status.code() == Code::InvalidArgument && status.message().starts_with("record 1: "), "{status}");
    let trailer = |name| status.metadata().get(name).unwrap().to_str().unwrap();
    assert_eq!((trailer("anabranch-error"), trailer("anabranch-retriable")), ("RECORD_TOO_LARGE", "false"));

    let request = ProduceRequest { records: vec![keyed("a", "")], partition: Some(1), ..Default::default() };
    assert_eq!(produce(&cluster, request).await.unwrap_err().code(), Code::NotFound);
    assert!(read_all(&client, TOPIC).await.is_empty());
}

#[tokio::test]
async fn a_request_with_a_sequence_can_be_sent_twice() {
    let (cluster, client) = start_with(cluster().brokers(2), topic(2)).await;
    let producer_id = BatchServiceClient::new(channel(&cluster))
        .init_producer(InitProducerRequest {})
        .await
        .unwrap()
        .get_ref()
        .producer_id;
    for (partition, first_sequence) in [(0, 0), (1, 0), (0, 2), (0, 0), (1, 0)] {
        let sequence = Some(ProducerSequence { producer_id, first_sequence, ..Default::default() });
        let request = ProduceRequest {
            records: vec![keyed("a", ""); 2],
            partition: Some(partition),
            sequence,
            ..Default::default()
        };
        let first = i64::from(first_sequence);
        assert_eq!(produce(&cluster, request).await.unwrap(), [(partition, first), (partition, first + 1)]);
    }
    assert_eq!(read_all(&client, TOPIC).await.len(), 6);
}

#[tokio::test]
async fn no_more_are_out_than_the_cap_and_what_was_not_acknowledged_comes_again() {
    let (cluster, client) = with_topic(1).await;
    send(&client, 0..20, 1).await;
    let capped = || Start { max_unacknowledged: 5, ..Start::default() };
    let mut reader = Reader::start(&cluster, capped()).await;
    reader.records(5).await;
    reader.ack(0, 1).await;
    assert_eq!(reader.records(2).await[1].offset, 6);
    reader.stop().await;

    let mut reader = Reader::start(&cluster, capped()).await;
    assert_eq!(reader.records(5).await[0].offset, 2);
    reader.ack(0, 7).await;
    assert!(reader.next().await.unwrap_err().message().contains("offset 7, which was not sent"));
    assert_eq!(committed(&client, "g").await, [2]);
}

#[tokio::test]
async fn a_revoked_partition_goes_on_from_the_last_ack() {
    let (cluster, client) = with_topic(2).await;
    send(&client, 0..10, 2).await;
    let mut first = Reader::start(&cluster, Start { revoke_timeout_ms: 200, ..Start::default() }).await;
    first.records(10).await;
    for partition in 0..2 {
        first.ack(partition, 2).await;
        assert_eq!(first.next().await.unwrap().unwrap().committed[0].offset, 3);
    }
    let mut second = Reader::start(&cluster, Start::default()).await;
    let moved = first.next().await.unwrap().unwrap().revoked.remove(0).partitions[0];
    assert_eq!(second.next().await.unwrap().unwrap().assigned[0].partitions, [moved]);
    let again: Vec<_> =
        second.records(2).await.iter().map(|record| (record.partition, record.offset)).collect();
    assert_eq!(again, [(moved, 3), (moved, 4)]);
}

#[tokio::test]
async fn a_reader_starts_with_few_records_and_its_successor_repeats_none() {
    let (cluster, client) = with_topic(4).await;
    send(&client, 0..600, 4).await;
    let mut first = Reader::start(&cluster, Start::default()).await;
    let mut in_hand = Vec::new();
    while in_hand.is_empty() {
        in_hand = first.next().await.unwrap().unwrap().records;
    }
    assert!(in_hand.len() <= 8, "{} records came before any ack", in_hand.len());

    let second = Reader::start(&cluster, Start::default()).await;
    let handled = parking_lot::Mutex::new(vec![Vec::new(); 4]);
    let work = async |mut reader: Reader, mut records: Vec<Record>| {
        loop {
            for record in records {
                handled.lock()[record.partition as usize].push(record.offset);
                reader.ack(record.partition, record.offset).await;
            }
            records = reader.next().await.unwrap().unwrap().records;
        }
    };
    let all_committed =
        eventually("the commits", async || committed(&client, "g").await, |all| all == &[150; 4]);
    tokio::select! {
        _ = all_committed => {}
        _ = work(first, in_hand) => {}
        _ = work(second, Vec::new()) => {}
    }
    assert_eq!(*handled.lock(), vec![Vec::from_iter(0..150); 4]);
}

#[tokio::test]
async fn a_reader_that_acknowledges_without_pause_still_hands_a_partition_over() {
    let (cluster, client) = with_topic(2).await;
    let mut busy = Reader::start(&cluster, Start::default()).await;
    let working = async {
        loop {
            let response = busy.next().await.unwrap().unwrap();
            if !response.revoked.is_empty() {
                return;
            }
            for record in response.records {
                busy.ack(record.partition, record.offset).await;
            }
        }
    };
    let loading = async {
        send(&client, 0..20_000, 2).await;
        let _second = Reader::start(&cluster, Start::default()).await;
        loop {
            send(&client, 0..2000, 2).await;
        }
    };
    tokio::select! {
        () = within_deadline("the revocation", working) => {}
        () = loading => unreachable!(),
    }
}

#[tokio::test]
async fn what_came_after_a_start_at_the_end_is_never_skipped() {
    let (mut cluster, client) = start_with(cluster().brokers(2), topic(2).replication_factor(1)).await;
    // The broker that holds the group stays up, and the other partition has no leader.
    send(&client, 0..2, 2).await;
    let leader_of = async |topic, index: usize| {
        client.describe_topic(topic).await.unwrap().partitions[index].leader.unwrap()
    };
    let home = leader_of("__consumer_offsets", anabranch_record::crc32c(b"g") as usize % 16).await;
    let live = i32::from(leader_of(TOPIC, 0).await != home);
    assert!(cluster.process(Node::Broker(3 - home as u32)).terminate().await.success());

    let producer = producer(&client);
    let address = cluster.broker_address(home as u32);
    let latest = || Start { start_from: StartFrom::Latest.into(), ..Start::default() };
    // The first start has no committed offset, and the second has one that is no longer stored.
    for _ in 0..2 {
        let mut first = Reader::start_at(&address, latest()).await;
        let end = client.list_offsets(TOPIC, &[live], OffsetSpec::Latest).await.unwrap()[0].offset.unwrap();
        eventually(
            "the start to be committed",
            async || committed(&client, "g").await,
            |offsets| offsets == &[end],
        )
        .await;
        producer.send(anabranch_producer::Record::new(TOPIC).partition(live)).await.unwrap();
        assert_eq!(first.records(1).await[0].offset, end);
        first.stop().await;
        let mut second = Reader::start_at(&address, latest()).await;
        assert_eq!(second.records(1).await[0].offset, end);
        second.stop().await;
        client.delete_records(TOPIC, live, end + 1).await.unwrap();
    }
}

#[tokio::test]
async fn the_first_records_of_a_topic_that_was_waited_for_come_again_unless_acknowledged() {
    let cluster = cluster().start().await;
    let client = cluster.client().await;
    let latest = || Start { start_from: StartFrom::Latest.into(), ..Start::default() };
    let mut first = Reader::start(&cluster, latest()).await;
    send(&client, 0..3, 1).await;
    first.records(3).await;
    first.stop().await;
    assert_eq!(committed(&client, "g").await, [0]);
    assert_eq!(Reader::start(&cluster, latest()).await.records(3).await[0].offset, 0);
}

#[tokio::test]
async fn a_reader_that_never_acknowledges_is_put_out() {
    let (cluster, client) = with_topic(1).await;
    send(&client, 0..1, 1).await;
    let mut reader = Reader::start(&cluster, Start { progress_timeout_ms: 200, ..Start::default() }).await;
    reader.records(1).await;
    assert_eq!(anabranch_api::Error::from(reader.next().await.unwrap_err()).code(), ErrorCode::MemberFenced);
}

#[tokio::test]
async fn responses_stay_within_what_a_stub_accepts() {
    let (cluster, client) = with_topic(1).await;
    let producer = anabranch_producer::Producer::builder(&client);
    let value = vec![7; 900_000];
    let producer = producer.compression(anabranch_producer::Compression::Zstd).build().unwrap();
    for _ in 0..12 {
        producer.send(anabranch_producer::Record::new(TOPIC).value(&value)).await.unwrap();
    }
    producer.close().await.unwrap();
    let records = Reader::start(&cluster, Start::default()).await.records(12).await;
    assert!(records.iter().all(|record| record.value.as_deref() == Some(&value[..])));
}
