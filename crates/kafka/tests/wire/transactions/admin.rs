//! Listing and describing transactions and producers.

use kafka_protocol::messages::describe_producers_request::TopicRequest;

use super::*;
use crate::cluster::start;

const TRANSACTIONAL_ID_NOT_FOUND: i16 = 105;

#[tokio::test]
async fn clients_are_told_that_they_may_use_the_new_flow() {
    let request = ApiVersionsRequest::default()
        .with_client_software_name(text("wire"))
        .with_client_software_version(text("1"));
    let features = Target::start(1).await.wire().await.call(4, &request).await.finalized_features;
    assert!(
        features
            .iter()
            .any(|feature| &*feature.name == "transaction.version" && feature.max_version_level == 2)
    );
}

#[tokio::test]
async fn an_open_transaction_is_listed_and_described_and_so_is_its_producer() {
    let (target, mut wire, topic) = start(1, &[]).await;
    let mut producer = Transactor::start(&target, TransactionFlow::Old).await;
    topic.write(&mut wire, 0, batch(&["plain"])).await;
    let began_ms = now_ms();
    assert_eq!(producer.add_and_write(&topic, &["a", "b"]).await, 0);

    let ours = ListTransactionsRequest::default().with_producer_id_filters(vec![producer.id.into()]);
    let filters = [
        (ours.clone(), 1),
        (ours.clone().with_state_filters(vec![text("Ongoing")]), 1),
        (ours.clone().with_state_filters(vec![text("Empty")]), 0),
        (ours.clone().with_duration_filter(3_600_000), 0),
        (ours.clone().with_transactional_id_pattern(Some(text("txn-.*"))), 1),
        (ours.clone().with_transactional_id_pattern(Some(text("txn"))), 0),
    ];
    for (request, count) in filters {
        let listed =
            eventually("a list", async || wire.call(2, &request).await, |listed| listed.error_code == 0)
                .await;
        assert_eq!(listed.transaction_states.len(), count, "{request:?}");
    }
    let unknown = wire.call(2, &ours.clone().with_state_filters(vec![text("Odd")])).await;
    assert_eq!((unknown.unknown_state_filters, unknown.transaction_states), (vec![text("Odd")], vec![]));
    assert_eq!(wire.call(2, &ours.with_transactional_id_pattern(Some(text("(")))).await.error_code, 128);

    let ids = vec![producer.name.clone(), text("nobody").into()];
    let states = wire
        .call(0, &DescribeTransactionsRequest::default().with_transactional_ids(ids))
        .await
        .transaction_states;
    let open = &states[0];
    assert_eq!(
        (&*open.transaction_state, open.transaction_timeout_ms, open.producer_id.0),
        ("Ongoing", 60_000, producer.id)
    );
    assert!((began_ms..=now_ms()).contains(&open.transaction_start_time_ms));
    assert_eq!((&open.topics[0].topic, &open.topics[0].partitions), (&topic.name, &vec![0]));
    assert_eq!(states[1].error_code, TRANSACTIONAL_ID_NOT_FOUND);

    let asked = TopicRequest::default().with_name(topic.name.clone()).with_partition_indexes(vec![0, 1]);
    let mut partitions = wire
        .call(0, &DescribeProducersRequest::default().with_topics(vec![asked]))
        .await
        .topics
        .remove(0)
        .partitions;
    partitions.sort_by_key(|partition| partition.partition_index);
    let [state] = &partitions[0].active_producers[..] else { panic!("{partitions:?}") };
    assert_eq!(
        (state.producer_id.0, state.last_sequence, state.current_txn_start_offset),
        (producer.id, 1, 1)
    );
    assert_eq!((state.coordinator_epoch, partitions[1].error_code), (-1, 3));
}
