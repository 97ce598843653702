//! Transactions with nothing but generated stubs, and a transaction that no coordinator will end.

use anabranch_api::v1::record_service_client::RecordServiceClient;
use anabranch_api::v1::transaction_service_client::TransactionServiceClient;
use anabranch_api::v1::{
    self, EndTransactionRequest, InitTransactionsRequest, NewRecord, ProduceRequest, ProducerSequence,
};
use anabranch_api::{Error, internal};
use anabranch_record::{BatchBuilder, Compression, ProducerEpoch, ProducerId, ProducerStamp};

use super::*;

#[tokio::test]
async fn a_stub_commits_and_aborts_and_its_late_calls_touch_no_later_transaction() {
    let (cluster, client) = with_topic(1).await;
    client.list_transactions().await.unwrap();
    let channel = anabranch_transport::channel(&cluster.bootstrap()).unwrap();
    let stub = || TransactionServiceClient::new(channel.clone());
    let code = |status| Error::from(status).code();
    let write = async |producer: &v1::TransactionalProducer, number: i32| {
        let v1::TransactionalProducer { transactional_id, producer_id, producer_epoch } = producer.clone();
        let sequence =
            Some(ProducerSequence { transactional_id, producer_id, producer_epoch, first_sequence: 0 });
        let records = vec![NewRecord { value: Some(number.to_string().into()), ..Default::default() }];
        let request = ProduceRequest { topic: TOPIC.into(), records, partition: Some(0), sequence };
        RecordServiceClient::new(channel.clone()).produce(request).await.map(drop).map_err(code)
    };
    let end = async |producer: &v1::TransactionalProducer, commit| {
        let ended =
            stub().end_transaction(EndTransactionRequest { producer: Some(producer.clone()), commit }).await;
        ended.map(|ended| ended.into_inner().producer.unwrap()).map_err(code)
    };
    let init = InitTransactionsRequest { transactional_id: ID.into(), timeout_ms: 0 };
    let first = stub().init_transactions(init).await.unwrap().into_inner().producer.unwrap();
    assert_eq!(end(&first, true).await, Err(ErrorCode::InvalidTransactionState));
    assert_eq!([write(&first, 1).await, write(&first, 1).await], [Ok(()); 2]);
    let second = end(&first, true).await.unwrap();
    assert_eq!(end(&first, true).await.as_ref(), Ok(&second));

    write(&second, 2).await.unwrap();
    assert_eq!(
        (write(&first, 1).await, end(&first, true).await),
        (Err(ErrorCode::ProducerFenced), Err(ErrorCode::ProducerFenced))
    );
    end(&second, false).await.unwrap();
    assert_eq!(visible(&client, TOPIC, Isolation::ReadCommitted).await, [1]);
    assert_eq!(visible(&client, TOPIC, Isolation::ReadUncommitted).await, [1, 2]);
}

#[tokio::test]
async fn an_operator_aborts_a_hanging_transaction_and_no_other_that_way() {
    let (cluster, client) = with_topic(2).await;
    // It is what would be left if a partition lost a marker that it had acknowledged.
    let mut builder = BatchBuilder::with_capacity(0);
    builder.set_transactional();
    builder.push(0, None, Some(b"9"), &[]);
    let stamp = ProducerStamp { id: ProducerId(1 << 40), epoch: ProducerEpoch(0), base_sequence: 0 };
    let topic_id = client.describe_topic(TOPIC).await.unwrap().id;
    let partition = Some(internal::PartitionKey { topic_id, partition: 0 });
    let batch = builder.finish(Compression::None, Some(stamp));
    let request = internal::AppendRequest { partition, batch, transaction: Some(1), ..Default::default() };
    let channel = anabranch_transport::channel(&cluster.internal_address(Node::Broker(1))).unwrap();
    internal::partition_service_client::PartitionServiceClient::new(channel).append(request).await.unwrap();

    let mut producer = transactional(&client).await;
    let transaction = begin_with(&mut producer, 0..1).await;
    let producers = client.list_producers(TOPIC, 0).await.unwrap();
    assert_eq!(
        producers.iter().map(|one| one.transaction_start_offset).collect::<Vec<_>>(),
        [Some(1), Some(0)]
    );
    for (offset, fault) in [(1, "not hanging"), (5, "no such open transaction")] {
        assert!(
            client.abort_hanging_transaction(TOPIC, 0, offset).await.unwrap_err().message().contains(fault)
        );
    }
    transaction.commit().await.unwrap();
    assert_eq!(visible(&client, TOPIC, Isolation::ReadCommitted).await, [0; 0]);
    client.abort_hanging_transaction(TOPIC, 0, 0).await.unwrap();
    assert_eq!(visible(&client, TOPIC, Isolation::ReadCommitted).await, [0]);
}
