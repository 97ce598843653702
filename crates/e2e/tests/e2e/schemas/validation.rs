//! `schema.validation`, by each way into a topic.

use anabranch_api::SCHEMAS_TOPIC;
use anabranch_api::v1::record_service_client::RecordServiceClient;
use anabranch_api::v1::{NewRecord, ProduceRequest};
use anabranch_client::{Client, Error, ErrorCode, NewTopic};
use anabranch_producer::Record;
use anabranch_record::{BatchBuilder, Compression, Header};
use anabranch_registry::{RestClient, VersionSpec};
use anabranch_testkit::wire::requests::{Topic, now_ms, text};
use anabranch_testkit::{Node, Wire, eventually};

use super::{SUBJECT, optional_field, record_of, register_directly};
use crate::security::fails;
use crate::support::*;

const NOT_ENOUGH_REPLICAS: i16 = 19;
const INVALID_RECORD: i16 = 87;

/// A value of one small number.
fn value(id: i32) -> Vec<u8> {
    [&[0][..], &id.to_be_bytes(), &[2]].concat()
}

async fn write(client: &Client, value: &[u8]) -> Result<(), Error> {
    producer(client).send(Record::new(TOPIC).value(value)).await?.await.map(drop)
}

#[tokio::test]
async fn a_kafka_producer_is_told_each_record_that_is_refused() {
    for (level, refused) in [("id", &[1, 2, 6][..]), ("full", &[1, 2, 5, 6])] {
        let (cluster, client) = start_with(cluster(), topic(1).config("schema.validation", level)).await;
        let guid = register_directly(&client, &optional_field("a")).await.guid.unwrap();
        let other = serde_json::from_value(record_of("")).unwrap();
        RestClient::in_process(client.clone()).register("other-value", &other, false).await.unwrap();
        let header = Header {
            key: "__value_schema_id".into(),
            value: Some([&[1][..], guid.as_bytes()].concat().into()),
        };
        let records: [(Option<&[u8]>, &[Header]); 7] = [
            (Some(&value(1)), &[]),
            (Some(b"plain text"), &[]),
            (Some(&value(2)), &[]),
            (None, &[]),
            (Some(&[2]), &[header]),
            (Some(&value(1)[..5]), &[]),
            (Some(&value(1)), &[Header { key: "__value_schema_id".into(), value: Some(value(2).into()) }]),
        ];
        let batch = |is_sent: &dyn Fn(i32) -> bool| {
            let mut batch = BatchBuilder::with_capacity(0);
            for ((value, headers), _) in records.iter().zip(0..).filter(|(_, index)| is_sent(*index)) {
                batch.push(now_ms(), Some(b"key"), *value, headers);
            }
            batch.finish(Compression::Lz4, None)
        };
        let mut wire = Wire::connect(&cluster.broker_address(1)).await;
        let id = uuid::Uuid::from_slice(&client.describe_topic(TOPIC).await.unwrap().id).unwrap();
        let topic = Topic { name: text(TOPIC).into(), id };

        let answer = topic.write(&mut wire, 0, batch(&|_| true)).await;
        assert_eq!(answer.error_code, INVALID_RECORD);
        assert!(
            answer
                .error_message
                .unwrap()
                .contains("record 1 of the batch is refused: its value does not begin")
        );
        assert_eq!(Vec::from_iter(answer.record_errors.iter().map(|one| one.batch_index)), refused);
        assert!(
            answer.record_errors[1]
                .batch_index_error_message
                .as_ref()
                .unwrap()
                .contains("schema 2 is no version of the subject orders-value")
        );
        for &bad in refused {
            let answer = topic.write(&mut wire, 0, batch(&|index| index == 0 || index == bad)).await;
            assert_eq!(answer.error_code, INVALID_RECORD, "record {bad} after a good one");
        }
        let answer = topic.write(&mut wire, 0, batch(&|index| !refused.contains(&index))).await;
        assert_eq!((answer.error_code, answer.base_offset), (0, 0));
        assert_eq!(read_all(&client, TOPIC).await.len(), records.len() - refused.len());
    }
}

#[tokio::test]
async fn a_schema_passes_on_every_broker_as_soon_as_it_is_registered_and_until_it_is_deleted() {
    let (_cluster, client) =
        start_with(cluster().brokers(3), topic(3).config("schema.validation", "full")).await;
    fails(write(&client, &value(1)).await, ErrorCode::InvalidRecord, "schema 1 is no version");
    let producer = producer(&client);
    let mut deliveries = Vec::new();
    for id in 1..=20 {
        register_directly(&client, &optional_field(&format!("f{id}"))).await;
        for partition in 0..3 {
            deliveries.push(
                producer.send(Record::new(TOPIC).partition(partition).value(&value(id))).await.unwrap(),
            );
        }
    }
    for (delivery, index) in deliveries.into_iter().zip(0..) {
        assert_eq!(delivery.await.unwrap().offset, Some(index / 3));
    }
    RestClient::in_process(client.clone())
        .delete(SUBJECT, Some(VersionSpec::Number(1)), false)
        .await
        .unwrap();
    let refused = eventually("the deletion", async || write(&client, &value(1)).await, Result::is_err).await;
    fails(refused, ErrorCode::InvalidRecord, "schema 1 is no version");
}

#[tokio::test]
async fn the_plain_call_writes_none_of_its_records_if_one_is_refused() {
    let (cluster, client) = start_with(cluster(), topic(1).config("schema.validation", "id")).await;
    register_directly(&client, "").await;
    let stub = RecordServiceClient::new(anabranch_transport::channel(&cluster.broker_address(1)).unwrap());
    let produce = async |ids: &[i32]| {
        let records = ids.iter().map(|id| NewRecord { value: Some(value(*id).into()), ..Default::default() });
        let request =
            ProduceRequest { topic: TOPIC.into(), records: records.collect(), ..Default::default() };
        stub.clone().produce(request).await.map_err(Error::from)
    };
    fails(produce(&[1, 2]).await, ErrorCode::InvalidRecord, "record 1: its schema 2");
    assert_eq!(produce(&[1]).await.unwrap().into_inner().positions[0].offset, 0);
}

#[tokio::test]
async fn while_the_schemas_are_offline_a_known_one_passes_and_an_unknown_one_is_retried() {
    let (mut cluster, client) = start_with(cluster().brokers(4), NewTopic::new("unused")).await;
    register_directly(&client, "").await;
    let holders = client.describe_topic(SCHEMAS_TOPIC).await.unwrap().partitions.remove(0).replicas;
    let other = (1..=4).find(|id| !holders.contains(id)).unwrap();
    let placed = NewTopic::new(TOPIC).partition_on(&[other]).config("schema.validation", "id");
    let id = uuid::Uuid::from_slice(&client.create_topic(placed).await.unwrap().id).unwrap();
    write(&client, &value(1)).await.unwrap();
    holders.iter().for_each(|id| cluster.kill(Node::Broker(*id as u32)));

    let mut wire = Wire::connect(&cluster.broker_address(other as u32)).await;
    let topic = Topic { name: text(TOPIC).into(), id };
    let mut error_for = async |id| {
        let mut batch = BatchBuilder::with_capacity(0);
        batch.push(now_ms(), None, Some(&value(id)), &[]);
        topic.write(&mut wire, 0, batch.finish(Compression::None, None)).await.error_code
    };
    assert_eq!([error_for(1).await, error_for(2).await, error_for(1).await], [0, NOT_ENOUGH_REPLICAS, 0]);
    holders.iter().for_each(|id| cluster.spawn(Node::Broker(*id as u32)));
    eventually("the schemas to return", async || error_for(2).await, |code| *code == INVALID_RECORD).await;
}
