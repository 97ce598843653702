//! Where a group starts, its lag, and moving or deleting its offsets.

use anabranch_client::{Client, ErrorCode, GroupState, NewTopic, OffsetReset, ResetTarget, Selection};
use anabranch_consumer::{Consumer, StartFrom, TopicPartition};
use anabranch_producer::Record;

use crate::support::*;

async fn read_as(client: &Client, group: &str) -> Vec<anabranch_consumer::Record> {
    drain(in_group(client, group).stop_at_end(true).subscribe([TOPIC]).await.unwrap()).await
}

async fn lags(client: &Client, group: &str) -> Vec<Option<i64>> {
    client.describe_group(group).await.unwrap().partitions.iter().map(|partition| partition.lag).collect()
}

#[tokio::test]
async fn a_consumer_that_restarts_resumes_from_the_groups_offset() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..10, 1).await;
    let mut first = from_start(&client, "g").subscribe([TOPIC]).await.unwrap();
    take(&mut first, 4).await;
    first.close().await.unwrap();
    send(&client, 10..12, 1).await;
    assert_eq!(sorted_numbers(&read_as(&client, "g").await), Vec::from_iter(4..12));
}

#[tokio::test]
async fn with_no_commit_latest_gives_only_new_records_and_earliest_gives_all() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..3, 1).await;
    let mut latest = in_group(&client, "a").subscribe([TOPIC]).await.unwrap();
    let mut earliest = from_start(&client, "b").subscribe([TOPIC]).await.unwrap();
    let mut strict = in_group(&client, "c").start_from(StartFrom::Fail).subscribe([TOPIC]).await.unwrap();
    send(&client, 3..5, 1).await;
    assert_eq!(sorted_numbers(&take(&mut latest, 2).await), [3, 4]);
    assert_eq!(sorted_numbers(&take(&mut earliest, 5).await), [0, 1, 2, 3, 4]);
    assert_eq!(strict.recv().await.unwrap_err().code(), ErrorCode::NoCommittedOffset);
}

#[tokio::test]
async fn a_consumer_can_assign_itself_partitions_with_or_without_a_group() {
    let (_cluster, client) = with_topic(2).await;
    send(&client, 0..6, 2).await;
    let partition = || [TopicPartition::new(TOPIC, 1)];
    let mut alone =
        Consumer::builder(&client).start_from(StartFrom::Earliest).assign(partition()).await.unwrap();
    assert_eq!(sorted_numbers(&take(&mut alone, 3).await), [1, 3, 5]);
    assert_eq!(alone.commit().await.unwrap_err().code(), ErrorCode::InvalidGroup);
    alone.close().await.unwrap();
    assert!(client.list_groups().await.unwrap().is_empty());

    let mut committing = from_start(&client, "g").assign(partition()).await.unwrap();
    take(&mut committing, 2).await;
    committing.close().await.unwrap();
    let resumed = from_start(&client, "g").stop_at_end(true).assign(partition()).await.unwrap();
    assert_eq!(sorted_numbers(&drain(resumed).await), [5]);
}

#[tokio::test]
async fn keys_lag_and_rewinding_work_as_in_kafka() {
    let (_cluster, client) =
        start_with(cluster(), NewTopic::new(TOPIC).partitions(2).replication_factor(1)).await;
    let topic = client.describe_topic(TOPIC).await.unwrap();
    assert!(
        topic
            .partitions
            .iter()
            .all(|p| (p.leader, &p.replicas[..], &p.in_sync_replicas[..]) == (Some(1), &[1], &[1]))
    );
    let producer = producer(&client);
    let send = async |key: Option<&str>, value: i32| {
        let value = value.to_string();
        let record = key.into_iter().fold(Record::new(TOPIC).value(&value), Record::key);
        producer.send(record).await.unwrap().await.unwrap().partition
    };
    for value in 0..5 {
        send(None, value).await;
    }
    assert_eq!(sorted_numbers(&read_all(&client, TOPIC).await), [0, 1, 2, 3, 4]);
    for (key, value, partition) in [("1", 5, 1), ("1", 6, 1), ("2", 7, 0), ("2", 8, 0), ("1", 9, 1)] {
        assert_eq!(send(Some(key), value).await, partition);
    }
    let all = read_all(&client, TOPIC).await;
    let with_key = |key| all.iter().filter(|record| record.key() == key).map(number).collect::<Vec<_>>();
    assert_eq!(
        (with_key(Some(b"1")), with_key(Some(b"2")), with_key(None).len()),
        (vec![5, 6, 9], vec![7, 8], 5)
    );

    assert!(read_as(&client, "atm-app").await.is_empty());
    assert_eq!(
        (committed(&client, "atm-app").await.iter().sum::<i64>(), lags(&client, "atm-app").await),
        (10, vec![Some(0); 2])
    );
    send(Some("1"), 10).await;
    send(Some("2"), 11).await;
    assert_eq!(lags(&client, "atm-app").await, [Some(1); 2]);
    assert_eq!(sorted_numbers(&read_as(&client, "atm-app").await), [10, 11]);

    let reset = |target| OffsetReset::new("atm-app").select(Selection::topic(TOPIC), target);
    client.reset_offsets(reset(ResetTarget::Earliest)).await.unwrap();
    assert_eq!(read_as(&client, "atm-app").await.len(), 12);
    client.reset_offsets(reset(ResetTarget::ShiftBy(-2))).await.unwrap();
    assert_eq!(read_as(&client, "atm-app").await.len(), 4);

    let planned = client.reset_offsets(reset(ResetTarget::Earliest).dry_run(true)).await.unwrap().offsets;
    assert_eq!((planned[0].new_offset, lags(&client, "atm-app").await), (0, vec![Some(0); 2]));

    // Unlike Kafka, we move a group that has members.
    let member = Member::join(in_group(&client, "atm-app")).await;
    ready(&[&member], 2).await;
    client.reset_offsets(reset(ResetTarget::Earliest)).await.unwrap();
    assert_eq!(received(&[&member], 12).await.len(), 12);
}

#[tokio::test]
async fn an_empty_groups_lag_is_given_in_records_and_in_time() {
    let (_cluster, client) = with_topic(1).await;
    read_as(&client, "g").await;
    let hour_ago = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64 - 3_600_000;
    let producer = producer(&client);
    producer.send(Record::new(TOPIC).timestamp_ms(hour_ago)).await.unwrap();
    producer.send(Record::new(TOPIC)).await.unwrap().await.unwrap();

    let description = client.describe_group("g").await.unwrap();
    assert_eq!((description.state(), description.partitions[0].lag), (GroupState::Empty, Some(2)));
    assert!((3_600_000..4_000_000).contains(&description.partitions[0].lag_ms.unwrap()));
    let moved = client
        .reset_offsets(OffsetReset::new("g").all_topics(ResetTarget::Timestamp(hour_ago + 1)))
        .await
        .unwrap();
    assert_eq!((moved.offsets[0].old_offset, moved.offsets[0].new_offset), (Some(0), 1));
}

#[tokio::test]
async fn a_reset_of_all_topics_to_a_time_also_moves_partitions_that_have_no_commit() {
    let (_cluster, client) = with_topic(3).await;
    send(&client, 0..9, 3).await;
    let reset = || OffsetReset::new("g");
    client.reset_offsets(reset().select(Selection::partition(TOPIC, 1), ResetTarget::Latest)).await.unwrap();
    client.reset_offsets(reset().all_topics(ResetTarget::ShiftBy(-1))).await.unwrap();
    assert_eq!(committed(&client, "g").await, [2]);
    client.reset_offsets(reset().all_topics(ResetTarget::Timestamp(0))).await.unwrap();
    assert_eq!(committed(&client, "g").await, [0, 0, 0]);
}

#[tokio::test]
async fn offsets_and_groups_can_be_deleted_once_nobody_uses_them() {
    let (_cluster, client) = with_topic(2).await;
    let member = Member::join(in_group(&client, "g")).await;
    assert_eq!(client.delete_group("g").await.unwrap_err().code(), ErrorCode::GroupNotEmpty);
    assert!(client.delete_offsets("g", [Selection::topic(TOPIC)]).await.is_err());
    member.leave().await;

    client.delete_offsets("g", [Selection::partition(TOPIC, 0)]).await.unwrap();
    assert_eq!(committed(&client, "g").await, [0]);
    client.delete_group("g").await.unwrap();
    let error = client.describe_group("g").await.unwrap_err();
    assert!(error.code() == ErrorCode::UnknownGroup && error.message().contains("\"g\""), "{error}");
    assert_eq!(client.describe_group("a\nb").await.unwrap_err().code(), ErrorCode::InvalidGroup);
}
