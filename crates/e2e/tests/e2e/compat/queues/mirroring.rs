//! A queue that moves from Apache Kafka. It needs both systems, so it ignores `TEST_AGAINST`.

use anabranch_client::Promotion;
use kafka_protocol::messages::CreatePartitionsRequest;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;

use super::*;
use crate::mirrors::{MIRROR, mirror, promote};

/// A queue at Kafka, and the cluster that it moves to.
struct Move {
    queue: Queue,
    ours: Target,
}

impl Move {
    async fn start() -> Self {
        let (kafka, ours) = tokio::join!(Target::kafka(1), Target::anabranch(1));
        Self { queue: Queue::on(kafka, Client::java4(), &[]).await, ours }
    }

    /// The queue has accepted the numbers 0 to 9 in two rounds, and has no member.
    async fn after_some_work() -> Self {
        let moving = Self::start().await;
        let member = moving.queue.join().await;
        for numbers in [0..5, 5..10] {
            moving.queue.send_numbers(numbers).await;
            work(&[&member], 5, |_| Kind::Accept).await;
        }
        member.close().await;
        moving
    }

    async fn mirror(&self) {
        let Stage { target, topic, .. } = &self.queue.stage;
        mirror(&self.ours.client().await, target.bootstrap(), topic).await;
    }

    /// Promotes the topic, and returns a member here. From then on the queue's producer writes here too.
    async fn finish(&mut self) -> Member {
        promote(&self.ours.client().await, Promotion::of(MIRROR)).await;
        let servers = format!("bootstrap.servers={}", self.ours.bootstrap());
        self.queue.producer = self.queue.java.producer(&[&servers]).await;
        self.queue.join_with(&[&servers]).await
    }
}

#[tokio::test]
async fn a_queue_of_kafkas_goes_on_here_with_its_backlog() {
    let mut moving = Move::after_some_work().await;
    moving.queue.send_numbers(10..15).await;
    moving.mirror().await;
    let member = moving.finish().await;
    let mut numbers = Vec::new();
    while numbers.last() != Some(&14) {
        numbers.extend(work(&[&member], 1, |_| Kind::Accept).await.iter().map(Delivery::number));
    }
    // Kafka's start offset is from before its last acknowledgement.
    assert!((5..=10).contains(&numbers[0]), "{numbers:?}");
    assert_eq!(numbers, Vec::from_iter(numbers[0]..15));
}

#[tokio::test]
async fn one_that_has_drained_repeats_nothing_and_gets_all_of_a_partition_that_was_added_since() {
    let mut moving = Move::after_some_work().await;
    let Stage { target, topic, .. } = &moving.queue.stage;
    let grown = CreatePartitionsTopic::default().with_name(name(topic)).with_count(2).with_assignments(None);
    let request = CreatePartitionsRequest::default().with_topics(vec![grown]).with_timeout_ms(30_000);
    assert_eq!(target.wire().await.call(3, &request).await.results[0].error_code, 0);
    // The second of them is in the new partition.
    let producer = moving.queue.java.producer(&[]).await;
    producer.send(topic, &Record::numbered(10..12, 2)[1..]).await;
    moving.mirror().await;
    let member = moving.finish().await;
    assert_eq!(attempts(&work(&[&member], 1, |_| Kind::Accept).await), [(11, 1)]);
    moving.queue.is_drained(&[&member]).await;
}

#[tokio::test]
async fn a_promotion_waits_for_a_member_that_has_yet_to_acknowledge_anything() {
    let mut moving = Move::start().await;
    let member = moving.queue.join().await;
    moving.queue.send_numbers(0..5).await;
    member.take().await;
    moving.mirror().await;
    let admin = moving.ours.client().await;
    let step = async || admin.promote_mirror(Promotion::of(MIRROR)).await.unwrap().waits_for.concat();
    eventually("the live group", step, |waits_for| waits_for.contains("has members at the source")).await;
    member.close().await;
    let member = moving.finish().await;
    assert_eq!(attempts(&work(&[&member], 5, |_| Kind::Accept).await), first_attempts(0..5));
}
