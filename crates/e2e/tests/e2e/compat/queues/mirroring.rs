//! A queue that moves from Apache Kafka. It needs both systems, so it ignores `TEST_AGAINST`.

use std::ops::Range;

use anabranch_client::Promotion;

use super::*;
use crate::mirrors::{MIRROR, mirror, promote};

/// Kafka's queue accepts the numbers 0 to 9 in two rounds, and is left with `backlog`. Returns it with the cluster that it
/// has moved to, and a member there.
async fn moved_with(backlog: Range<i32>) -> (Queue, Target, Member) {
    let (kafka, ours) = tokio::join!(Target::kafka(1), Target::anabranch(1));
    let mut queue = Queue::on(kafka, Client::java4(), &[]).await;
    let member = queue.join().await;
    for numbers in [0..5, 5..10] {
        queue.send_numbers(numbers).await;
        work(&[&member], 5, |_| Kind::Accept).await;
    }
    member.close().await;
    if !backlog.is_empty() {
        queue.send_numbers(backlog).await;
    }

    let admin = ours.client().await;
    mirror(&admin, queue.stage.target.bootstrap(), &queue.stage.topic).await;
    promote(&admin, Promotion::of(MIRROR)).await;
    let servers = format!("bootstrap.servers={}", ours.bootstrap());
    queue.producer = queue.java.producer(&[&servers]).await;
    let member = queue.join_with(&[&servers]).await;
    (queue, ours, member)
}

#[tokio::test]
async fn a_queue_of_kafkas_goes_on_here_with_its_backlog() {
    let (_queue, _ours, member) = moved_with(10..15).await;
    let mut numbers = Vec::new();
    while numbers.last() != Some(&14) {
        numbers.extend(work(&[&member], 1, |_| Kind::Accept).await.iter().map(Delivery::number));
    }
    // Kafka's start offset is from before its last acknowledgement.
    assert!((5..=10).contains(&numbers[0]), "{numbers:?}");
    assert_eq!(numbers, Vec::from_iter(numbers[0]..15));
}

#[tokio::test]
async fn one_that_has_drained_repeats_nothing() {
    let (queue, _ours, member) = moved_with(0..0).await;
    queue.is_drained(&[&member]).await;
}
