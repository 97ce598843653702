//! Consume-transform-produce: offsets inside transactions, rebalances, lag, and the SDK's example.

use std::process::Command;

use anabranch_consumer::{Seek, TopicPartition};
use anabranch_testkit::{Process, within_deadline};

use super::*;

const GROUP: &str = "copiers";
const COPIES: &str = "copies";

async fn member(client: &Client, topic: &str) -> Consumer {
    from_start(client, GROUP).auto_commit(false).subscribe([topic]).await.unwrap()
}

#[tokio::test]
async fn offsets_count_only_with_their_transaction_and_a_rewind_brings_its_records_again() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..6, 1).await;
    let mut producer = transactional(&client).await;
    let mut consumer = member(&client, TOPIC).await;
    for (commits, expected, offsets) in
        [(false, [0, 1], vec![]), (true, [0, 1], vec![2]), (false, [2, 3], vec![2]), (true, [2, 3], vec![4])]
    {
        assert_eq!(sorted_numbers(&take(&mut consumer, 2).await), expected);
        let mut transaction = producer.begin().await.unwrap();
        transaction.add_offsets(consumer.offsets().unwrap()).await.unwrap();
        if commits {
            transaction.commit().await.unwrap();
        } else {
            transaction.abort().await.unwrap();
            consumer.rewind().await.unwrap();
        }
        assert_eq!(committed(&client, GROUP).await, offsets);
    }
    let mut automatic = from_start(&client, "other").subscribe([TOPIC]).await.unwrap();
    assert!(automatic.offsets().unwrap_err().message().contains("auto_commit(false)"));
}

#[tokio::test]
async fn a_member_that_lost_its_partition_cannot_commit_and_the_next_waits_for_what_it_had_added() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..4, 1).await;
    let mut producer = transactional(&client).await;
    let mut first = member(&client, TOPIC).await;
    take(&mut first, 2).await;
    let mut transaction = producer.begin().await.unwrap();
    let offsets = first.offsets().unwrap();
    transaction.add_offsets(offsets.clone()).await.unwrap();
    first.close().await.unwrap();

    let mut second = member(&client, TOPIC).await;
    assert_eq!(second.assignment(), []);
    transaction.commit().await.unwrap();
    assert_eq!(sorted_numbers(&take(&mut second, 2).await), [2, 3]);

    let mut late = producer.begin().await.unwrap();
    let error = late.add_offsets(offsets).await.unwrap_err();
    assert_eq!((error.remedy(), error.cause().code()), (Remedy::Abort, ErrorCode::MemberFenced));
    assert_eq!(late.commit().await.unwrap_err().remedy(), Remedy::Abort);
}

#[tokio::test]
async fn a_member_that_was_out_of_touch_goes_on_after_what_its_open_transaction_commits() {
    let (mut cluster, client) = with_topic(2).await;
    send(&client, 0..1, 2).await;
    let builder = from_start(&client, GROUP).auto_commit(false).session_timeout(Duration::from_secs(3));
    let mut producer = transactional(&client).await;
    let mut consumer = builder.subscribe([TOPIC]).await.unwrap();
    take(&mut consumer, 1).await;
    let mut transaction = producer.begin().await.unwrap();
    transaction.add_offsets(consumer.offsets().unwrap()).await.unwrap();

    // The next coordinator gives the member a whole session, so it comes back under the same id.
    cluster.kill(Node::Coordinator(1));
    eventually("the loss of its partitions", async || consumer.assignment(), Vec::is_empty).await;
    cluster.restart(Node::Coordinator(1)).await;
    let back = eventually("its return", async || consumer.assignment(), |all| !all.is_empty()).await;
    assert_eq!(back.len(), 1, "the partition with an offset in the transaction must wait");

    transaction.commit().await.unwrap();
    send(&client, 2..3, 2).await;
    assert_eq!(sorted_numbers(&take(&mut consumer, 1).await), [2]);
}

#[tokio::test]
async fn a_consumer_gives_no_offsets_once_a_partition_has_gone_with_records_unaccounted_for() {
    let (_cluster, client) = with_topic(2).await;
    send(&client, 0..2, 2).await;
    let mut first = member(&client, TOPIC).await;
    take(&mut first, 2).await;
    first.mark_finished();
    let _second = member(&client, TOPIC).await;
    eventually("a revoke", async || first.assignment().len(), |count| *count == 1).await;
    assert_eq!(first.offsets().unwrap_err().code(), ErrorCode::PartitionNotOwned);
    first.rewind().await.unwrap();
    take(&mut first, 1).await;
    assert_eq!(first.offsets().unwrap().0.offsets.len(), 1);
}

#[tokio::test]
async fn a_rewind_brings_the_records_again_where_the_groups_offset_has_expired() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..4, 1).await;
    let mut early = member(&client, TOPIC).await;
    let record = take(&mut early, 1).await.remove(0);
    early.commit_record(&record).await.unwrap();
    early.close().await.unwrap();
    client.delete_records(TOPIC, 0, 4).await.unwrap();
    let mut consumer =
        Consumer::builder(&client).group(GROUP).auto_commit(false).subscribe([TOPIC]).await.unwrap();
    let first = loop {
        send(&client, 4..5, 1).await;
        if let Ok(record) = tokio::time::timeout(Duration::from_millis(200), take(&mut consumer, 1)).await {
            break record[0].offset();
        }
    };
    consumer.rewind().await.unwrap();
    assert_eq!(take(&mut consumer, 1).await[0].offset(), first);
}

#[tokio::test]
async fn with_starting_positions_committed_the_next_owner_gets_the_records_of_a_first_transaction_that_aborted()
 {
    let (_cluster, client) = with_topic(1).await;
    let from_end =
        || in_group(&client, GROUP).auto_commit(false).commit_starting_positions(true).subscribe([TOPIC]);
    let mut producer = transactional(&client).await;
    let mut first = from_end().await.unwrap();
    send(&client, 0..2, 1).await;
    take(&mut first, 2).await;
    let mut transaction = producer.begin().await.unwrap();
    transaction.add_offsets(first.offsets().unwrap()).await.unwrap();
    transaction.abort().await.unwrap();
    first.close().await.unwrap();
    assert_eq!(sorted_numbers(&take(&mut from_end().await.unwrap(), 2).await), [0, 1]);
}

#[tokio::test]
async fn with_starting_positions_committed_an_offset_before_the_start_is_stored_as_given() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..4, 1).await;
    let builder = in_group(&client, GROUP).auto_commit(false).commit_starting_positions(true);
    let consumer = builder.subscribe([TOPIC]).await.unwrap();
    assert_eq!(committed(&client, GROUP).await, [4]);
    let partition = TopicPartition::new(TOPIC, 0);
    consumer.handle().seek(&partition, Seek::Offset(1)).await.unwrap();
    consumer.handle().commit_offsets([(partition, 1)]).await.unwrap();
    assert_eq!(committed(&client, GROUP).await, [1]);
}

#[tokio::test]
async fn markers_and_aborted_records_are_no_lag() {
    let (_cluster, client) = with_topic(2).await;
    client.create_topic(NewTopic::new(LANES).lanes_of(TOPIC, 2)).await.unwrap();
    let mut producer = transactional(&client).await;
    begin_with(&mut producer, 0..16).await.commit().await.unwrap();
    for topic in [TOPIC, LANES] {
        let mut consumer = from_start(&client, topic).auto_commit(false).subscribe([topic]).await.unwrap();
        for record in take(&mut consumer, 16).await {
            consumer.commit_record(&record).await.unwrap();
        }
        consumer.close().await.unwrap();
    }
    let lag = async |group| {
        let rows = client.describe_group(group).await.unwrap().partitions;
        let is_old = rows.iter().any(|row| row.lag_ms != Some(0));
        (rows.iter().map(|row| row.lag_records.unwrap()).sum::<i64>(), is_old)
    };
    begin_with(&mut producer, 16..32).await.abort().await.unwrap();
    assert_eq!([lag(TOPIC).await, lag(LANES).await], [(0, false); 2]);
    let ancient = producer.begin().await.unwrap();
    for (key, partition) in (0..64).map(|number| (format!("{number}"), number % 2)) {
        let record = Record::new(TOPIC).key(&key).partition(partition).timestamp_ms(1);
        ancient.send(record).await.unwrap().await.unwrap();
    }
    ancient.abort().await.unwrap();
    begin_with(&mut producer, 32..35).await.commit().await.unwrap();
    for group in [TOPIC, LANES] {
        let rows = client.describe_group(group).await.unwrap().partitions;
        assert!(rows.iter().all(|row| row.lag_ms.is_some_and(|ms| ms < 24 * 3_600_000)), "{rows:?}");
    }
    assert_eq!([lag(TOPIC).await.0, lag(LANES).await.0], [3; 2]);
}

#[tokio::test]
async fn the_example_copies_each_record_once_however_often_it_is_killed() {
    const RECORDS: i32 = 20_000;
    let (cluster, client) = with_topic(3).await;
    client.create_topic(NewTopic::new(COPIES).partitions(2)).await.unwrap();
    let start = |name: &str, run: i32| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_e2e-exactly-once"));
        Process::spawn(
            command.args([&cluster.bootstrap(), TOPIC, COPIES, name]),
            &cluster.dir().join(format!("{name}-{run}.log")),
        )
    };
    let mut reader =
        Consumer::builder(&client).start_from(StartFrom::Earliest).assign_topic(COPIES).await.unwrap();
    let mut copiers = ["a", "b"].map(|name| start(name, 0));
    let mut seen = Vec::new();
    send(&client, 0..RECORDS, 3).await;
    for run in 1..=10 {
        while seen.len() < (run * RECORDS / 10) as usize {
            seen.extend(within_deadline("copies", reader.recv_batch(100)).await.unwrap());
        }
        let place = run as usize % 2;
        copiers[place].kill();
        copiers[place] = start(["a", "b"][place], run);
    }
    let offsets = async || committed(&client, "orders-to-copies").await.iter().sum::<i64>();
    eventually("the last offsets", offsets, |sum| *sum == i64::from(RECORDS)).await;
    assert_eq!(sorted_numbers(&seen), Vec::from_iter(0..RECORDS));
    assert_eq!(visible(&client, COPIES, Isolation::ReadCommitted).await, Vec::from_iter(0..RECORDS));
}
