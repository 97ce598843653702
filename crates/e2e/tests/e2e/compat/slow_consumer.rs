//! A slow consumer scales out, with Spring Kafka on three brokers. A second of the demonstration is 100 ms here.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use anabranch_testkit::eventually;

use super::driver::{Driver, EARLIEST, Handle, received};
use super::libraries::Client;
use super::record::Record;
use super::stage::Stage;
use crate::support::Target;

const SEND_INTERVAL: Duration = Duration::from_millis(100);

/// A process that takes `processing` for each record.
fn process(stage: &Stage, processing: Duration) -> Arc<Driver> {
    let client = Client::spring();
    let mut command = client.library.command();
    command.env("MESSAGE_PROCESSING_TIME", processing.as_millis().to_string());
    Driver::start(client, stage.target.bootstrap(), command)
}

/// Sends a counter for ever. `sent` is never below the number of records in the topic.
async fn count(stage: &Stage, producer: &Handle, sent: &AtomicI32) {
    let mut ticks = tokio::time::interval(SEND_INTERVAL);
    loop {
        ticks.tick().await;
        producer.send(&stage.topic, &Record::numbered([sent.fetch_add(1, Ordering::Relaxed)], 3)).await;
    }
}

/// How many records of the member's partitions the group has not committed.
async fn lag(stage: &Stage, member: &Handle, sent: &AtomicI32) -> i64 {
    let committed = stage.committed().await;
    let end = |partition| i64::from((sent.load(Ordering::Relaxed) + 2 - partition) / 3);
    member
        .seen()
        .partitions
        .iter()
        .map(|partition| end(partition) - committed.get(partition).unwrap_or(&0))
        .sum()
}

#[tokio::test]
#[ignore = "`make test-compat` runs it afterwards, alone"]
async fn lag_grows_until_each_partition_has_a_consumer_and_a_fourth_is_idle() {
    let stage = Stage::on(Target::start(3).await).create_topic(3).await;
    let processes = [(); 4].map(|()| process(&stage, 2 * SEND_INTERVAL));
    let producer = stage.driver(Client::spring()).producer(&[]).await;
    let sent = AtomicI32::new(0);
    // The container commits after each poll, and so here after each record.
    let properties = [EARLIEST, "max.poll.records=1"];
    let join = async |index: usize| processes[index].subscribe(&stage.topic, &stage.group, &properties).await;
    let lag = async |member: &Handle| lag(&stage, member, &sent).await;
    let falls_behind = async |member: &Handle| {
        let lag_before = lag(member).await;
        let handled = member.numbers().len();
        let progress = async || (lag(member).await - lag_before, member.numbers().len() - handled);
        eventually("lag to grow", progress, |(growth, handled)| *growth >= 5 && *handled >= 5).await;
    };
    let catches_up =
        async |member: &Handle| eventually("lag to drain", async || lag(member).await, |lag| *lag <= 1).await;

    let first = join(0).await;
    stage.stable(&stage.group, &[&first], &[3]).await;
    let scale_out = async {
        falls_behind(&first).await;

        let second = join(1).await;
        let mut two = [&first, &second];
        stage.stable(&stage.group, &two, &[2, 1]).await;
        two.sort_by_key(|member| member.seen().partitions.len());
        falls_behind(two[1]).await;

        let third = join(2).await;
        stage.stable(&stage.group, &[&first, &second, &third], &[1, 1, 1]).await;
        for member in [&first, &second, &third] {
            catches_up(member).await;
        }

        let fourth = join(3).await;
        stage.stable(&stage.group, &[&first, &second, &third, &fourth], &[1, 1, 1, 0]).await;
        [second, third, fourth]
    };
    let [second, third, fourth] = tokio::select! {
        members = scale_out => members,
        () = count(&stage, &producer, &sent) => unreachable!(),
    };
    let sent = sent.into_inner();
    assert_eq!(received(&[&first, &second, &third, &fourth], sent as usize).await, Vec::from_iter(0..sent));
}

#[tokio::test]
async fn a_quick_consumer_misses_nothing_and_has_no_lag() {
    let stage = Stage::on(Target::start(3).await).create_topic(3).await;
    let consumer = process(&stage, Duration::ZERO);
    let producer = stage.driver(Client::spring());
    let (consumer, producer) =
        tokio::join!(consumer.subscribe(&stage.topic, &stage.group, &[EARLIEST]), producer.producer(&[]));
    // Each record waits for the one before, since on a busy machine a commit can take longer than any fixed pace.
    for sent in 1..=12 {
        producer.send(&stage.topic, &Record::numbered([sent - 1], 3)).await;
        let committed = async || stage.committed().await.values().sum::<i64>();
        eventually("no lag", committed, |committed| *committed == i64::from(sent)).await;
    }
    assert_eq!(received(&[&consumer], 12).await, Vec::from_iter(0..12));
}
