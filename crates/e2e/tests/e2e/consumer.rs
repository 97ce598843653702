//! The consumer SDK's own promises.

use std::time::Duration;

use anabranch_consumer::{Consumer, ErrorCode, Handle, RebalanceHooks, Seek, StartFrom, TopicPartition};
use anabranch_testkit::{eventually, within_deadline};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc;

use crate::support::*;

struct Spy(mpsc::Sender<String>);

impl Spy {
    fn new() -> (Self, impl AsyncFnMut() -> String) {
        let (sender, mut calls) = mpsc::channel(100);
        (Self(sender), async move || within_deadline("a hook", calls.recv()).await.unwrap())
    }

    async fn note(&self, hook: &str, partitions: &[TopicPartition]) {
        let _ = self.0.send(format!("{hook} {}", partitions.len())).await;
    }
}

impl RebalanceHooks for Spy {
    async fn assigned(&mut self, _: &Handle, partitions: &[TopicPartition]) {
        self.note("assigned", partitions).await;
    }

    async fn revoked(&mut self, consumer: &Handle, partitions: &[TopicPartition]) {
        consumer.commit_finished().await.unwrap();
        self.note("revoked", partitions).await;
    }

    async fn lost(&mut self, _: &Handle, partitions: &[TopicPartition]) {
        self.note("lost", partitions).await;
    }
}

#[tokio::test]
async fn an_automatic_commit_never_covers_a_record_that_is_still_being_handled() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..10, 1).await;
    let mut consumer = from_start(&client, "g")
        .auto_commit_interval(Duration::from_millis(5))
        .subscribe([TOPIC])
        .await
        .unwrap();
    take(&mut consumer, 4).await;
    let offsets =
        eventually("a commit", async || committed(&client, "g").await, |offsets| offsets.first() >= Some(&3))
            .await;
    assert_eq!(offsets, [3]);

    take(&mut consumer, 2).await;
    drop(consumer);
    let next = Member::join(from_start(&client, "g")).await;
    assert_eq!(sorted_numbers(&received(&[&next], 5).await), Vec::from_iter(5..10));
}

#[tokio::test]
async fn with_manual_commits_only_what_the_application_commits_counts() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..10, 1).await;
    let mut consumer = from_start(&client, "g").auto_commit(false).subscribe([TOPIC]).await.unwrap();
    let records = take(&mut consumer, 5).await;
    consumer.commit_record(&records[1]).await.unwrap();
    assert_eq!(committed(&client, "g").await, [2]);
    consumer.commit().await.unwrap();
    let foreign = consumer.commit_offsets([(TopicPartition::new(TOPIC, 1), 0)]).await;
    assert_eq!(foreign.unwrap_err().code(), ErrorCode::PartitionNotOwned);
    take(&mut consumer, 2).await;
    consumer.close().await.unwrap();
    assert_eq!(committed(&client, "g").await, [5]);
}

#[tokio::test]
async fn a_batch_never_holds_more_than_was_asked_for_and_cancelled_calls_lose_nothing() {
    let (_cluster, client) = with_topic(1).await;
    let mut consumer = in_group(&client, "g").prefetch_bytes(1).subscribe([TOPIC]).await.unwrap();
    let reading = async {
        let mut numbers = Vec::new();
        while numbers.len() < 200 {
            let batch = consumer.recv_batch(7).now_or_never().map(Result::unwrap).unwrap_or_default();
            assert!(batch.len() <= 7);
            numbers.extend(batch.iter().map(number));
            numbers.extend(consumer.next().now_or_never().map(|record| number(&record.unwrap().unwrap())));
            tokio::task::yield_now().await;
        }
        numbers
    };
    let sending = async {
        for start in (0..200).step_by(20) {
            send(&client, start..start + 20, 1).await;
        }
    };
    assert_eq!(tokio::join!(within_deadline("records", reading), sending).0, Vec::from_iter(0..200));
}

#[tokio::test]
async fn a_handler_slower_than_the_session_timeout_keeps_its_partition_until_it_has_finished() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..2, 1).await;
    let (spy, mut next_hook) = Spy::new();
    let timeout = Duration::from_secs(4);
    let mut slow =
        from_start(&client, "g").session_timeout(timeout).hooks(spy).subscribe([TOPIC]).await.unwrap();
    take(&mut slow, 1).await;
    let heir = Member::join(from_start(&client, "g")).await;
    slow.resubscribe(["other"]).unwrap();
    // This is the handler at work.
    tokio::time::sleep(timeout * 3 / 2).await;
    assert_eq!((slow.assignment().len(), heir.partitions().len()), (1, 0));

    slow.mark_finished();
    assert_eq!([next_hook().await, next_hook().await], ["assigned 1", "revoked 1"]);
    assert_eq!(sorted_numbers(&received(&[&heir], 1).await), [1]);
}

#[tokio::test]
async fn a_member_that_makes_no_progress_loses_its_partitions_and_may_come_back() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..3, 1).await;
    let (spy, mut next_hook) = Spy::new();
    let builder = from_start(&client, "g").progress_timeout(Duration::from_secs(1)).hooks(spy);
    let mut stuck = builder.subscribe([TOPIC]).await.unwrap();
    let record = take(&mut stuck, 1).await.remove(0);
    assert_eq!([next_hook().await, next_hook().await], ["assigned 1", "lost 1"]);
    assert_eq!(stuck.commit_record(&record).await.unwrap_err().code(), ErrorCode::PartitionNotOwned);
    assert_eq!(sorted_numbers(&take(&mut stuck, 3).await), [0, 1, 2]);
    // The partition is back, and others may have moved it on meanwhile.
    assert_eq!(stuck.commit_record(&record).await.unwrap_err().code(), ErrorCode::PartitionNotOwned);
}

#[tokio::test]
async fn a_seek_goes_to_an_offset_a_time_or_either_end() {
    let (_cluster, client) = with_topic(1).await;
    let producer = producer(&client);
    for number in 0..10 {
        let value = number.to_string();
        producer
            .send(anabranch_producer::Record::new(TOPIC).value(&value).timestamp_ms(1000 * number))
            .await
            .unwrap();
    }
    producer.flush().await.unwrap();
    let partition = TopicPartition::new(TOPIC, 0);
    let mut consumer =
        Consumer::builder(&client).assign_at([(partition.clone(), Seek::Timestamp(1))]).await.unwrap();
    assert_eq!(number(&take(&mut consumer, 1).await[0]), 1);
    for (to, expected) in [(Seek::Offset(7), 7), (Seek::Timestamp(3500), 4), (Seek::Earliest, 0)] {
        assert_eq!(consumer.seek(&partition, to).await.unwrap(), i64::from(expected));
        assert_eq!(number(&take(&mut consumer, 1).await[0]), expected);
    }
    for to in [Seek::Latest, Seek::Timestamp(99_000)] {
        assert_eq!(consumer.seek(&partition, to).await.unwrap(), 10);
    }

    let error = consumer.seek(&partition, Seek::Offset(11)).await.unwrap_err();
    assert_eq!(error.message(), "orders-0: offset 11 is out of range: the log starts at 0 and ends at 10");
    consumer.seek(&partition, Seek::Offset(9)).await.unwrap();
    assert_eq!(number(&take(&mut consumer, 1).await[0]), 9);
}

#[tokio::test]
async fn a_paused_partition_holds_up_no_other_and_resumes_where_it_stopped() {
    let (_cluster, client) = with_topic(2).await;
    send(&client, 0..100, 2).await;
    let builder = Consumer::builder(&client).start_from(StartFrom::Earliest).prefetch_bytes(1);
    let mut consumer = builder.assign_topic(TOPIC).await.unwrap();
    let first = take(&mut consumer, 1).await.remove(0);
    consumer.pause(first.topic_partition()).unwrap();
    assert!(take(&mut consumer, 50).await.iter().all(|record| record.partition() != first.partition()));
    consumer.resume(first.topic_partition()).unwrap();
    assert_eq!(
        take(&mut consumer, 49).await.iter().map(|record| record.offset()).collect::<Vec<_>>(),
        Vec::from_iter(1..50)
    );
}

#[tokio::test]
async fn an_offset_that_is_no_longer_stored_goes_by_the_reset_policy() {
    let (_cluster, client) = with_topic(1).await;
    in_group(&client, "g").subscribe([TOPIC]).await.unwrap().close().await.unwrap();
    send(&client, 0..10, 1).await;
    assert_eq!(client.delete_records(TOPIC, 0, 6).await.unwrap(), 6);

    let mut strict = in_group(&client, "g").start_from(StartFrom::Fail).subscribe([TOPIC]).await.unwrap();
    assert_eq!(
        within_deadline("an error", strict.recv()).await.unwrap_err().code(),
        ErrorCode::OffsetOutOfRange
    );
    strict.close().await.unwrap();
    let lenient = from_start(&client, "g").stop_at_end(true).subscribe([TOPIC]).await.unwrap();
    assert_eq!(sorted_numbers(&drain(lenient).await), [6, 7, 8, 9]);
}

#[tokio::test]
async fn an_unknown_topic_or_partition_cannot_be_assigned() {
    let (_cluster, client) = with_topic(2).await;
    let refusal = async |topic, partition| {
        Consumer::builder(&client).assign([TopicPartition::new(topic, partition)]).await.unwrap_err()
    };
    assert_eq!(refusal("nope", 0).await.message(), "topic \"nope\" does not exist");
    assert_eq!(refusal(TOPIC, 2).await.message(), "topic \"orders\" has no partition 2; it has 0 to 1");
    assert_eq!(in_group(&client, "g").subscribe(["a b"]).await.unwrap_err().code(), ErrorCode::InvalidTopic);
}
