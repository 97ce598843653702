//! Groups, with every client and each way of rebalancing that it has.

use super::driver::{EARLIEST, received};
use super::libraries::{Client, Rebalance};
use super::record::Record;
use super::stage::Stage;

cases! {
    members_share_and_take_over:
        kafka_python_old kafka_python kafka_python_cooperative kafkajs confluent confluent_cooperative confluent_kip848
        kcat kcat_cooperative java3 java3_cooperative java4 java4_cooperative java4_kip848 spring
        franz_go franz_go_cooperative franz_go_kip848 sarama sarama_cooperative;
    a_restarted_consumer_resumes_from_what_was_committed_for_it:
        kafka_python_old kafka_python kafkajs confluent confluent_kip848 kcat java3 java4 java4_kip848
        spring spring_kip848 franz_go franz_go_kip848 sarama;
    a_restarted_consumer_gets_again_what_it_did_not_commit:
        kafka_python_old kafka_python kafkajs confluent confluent_kip848 java3 java4 java4_kip848
        franz_go franz_go_kip848 sarama;
    a_static_member_restarts_without_a_rebalance:
        kafka_python confluent confluent_cooperative confluent_kip848 kcat java3 java4 java4_cooperative java4_kip848
        franz_go franz_go_cooperative franz_go_kip848 sarama;
}

/// Members come one by one, then one leaves and one is killed. After each change, every record arrives once.
async fn members_share_and_take_over(client: Client) {
    let stage = Stage::with_topic(3).await;
    let driver = stage.driver(client);
    let doomed = stage.driver(client);
    let producer = driver.producer(&[]).await;
    let mut rounds = 0;
    let mut expect_stable = async |members: &[_], assigned_counts: &[usize]| {
        stage.stable(&stage.group, members, assigned_counts).await;
        producer.send(&stage.topic, &Record::numbered(rounds * 6..rounds * 6 + 6, 3)).await;
        rounds += 1;
        stage.has_committed(&[i64::from(rounds) * 2; 3]).await;
    };

    let first = driver.subscribe(&stage.topic, &stage.group, &[EARLIEST]).await;
    expect_stable(&[&first], &[3]).await;
    let second = driver.subscribe(&stage.topic, &stage.group, &[EARLIEST]).await;
    expect_stable(&[&first, &second], &[2, 1]).await;
    if client.rebalance != Rebalance::Eager {
        assert_eq!(first.seen().revoked.len(), 1, "only the partition that moves is given up");
    }
    let third =
        doomed.subscribe(&stage.topic, &stage.group, &[&[EARLIEST], client.short_session()].concat()).await;
    expect_stable(&[&first, &second, &third], &[1, 1, 1]).await;
    first.close().await;
    expect_stable(&[&second, &third], &[2, 1]).await;
    doomed.kill();
    expect_stable(&[&second], &[3]).await;
    assert_eq!(received(&[&first, &second, &third], 30).await, Vec::from_iter(0..30));
}

async fn a_restarted_consumer_resumes_from_what_was_committed_for_it(client: Client) {
    let stage = Stage::with_topic(2).await;
    let driver = stage.driver(client);
    let producer = driver.producer(&[]).await;
    for (numbers, end) in [(0..10, 5), (10..20, 10)] {
        producer.send(&stage.topic, &Record::numbered(numbers.clone(), 2)).await;
        let consumer = driver.subscribe(&stage.topic, &stage.group, &[EARLIEST]).await;
        assert_eq!(received(&[&consumer], 10).await, Vec::from_iter(numbers));
        stage.has_committed(&[end, end]).await;
        consumer.close().await;
    }
    producer.close().await;
}

async fn a_restarted_consumer_gets_again_what_it_did_not_commit(client: Client) {
    let stage = Stage::with_topic(2).await;
    let driver = stage.driver(client);
    let producer = driver.producer(&[]).await;
    let join =
        async || driver.subscribe(&stage.topic, &stage.group, &[EARLIEST, "enable.auto.commit=false"]).await;
    let consumer = join().await;
    producer.send(&stage.topic, &Record::numbered(0..10, 2)).await;
    consumer.records(10).await;
    consumer.call("commit", &[]).await;
    assert_eq!(stage.committed().await, [(0, 5), (1, 5)].into());
    producer.send(&stage.topic, &Record::numbered(10..14, 2)).await;
    assert_eq!(received(&[&consumer], 14).await, Vec::from_iter(0..14));
    consumer.close().await;

    producer.send(&stage.topic, &Record::numbered(14..20, 2)).await;
    assert_eq!(received(&[&join().await], 10).await, Vec::from_iter(10..20));
}

async fn a_static_member_restarts_without_a_rebalance(client: Client) {
    let stage = Stage::with_topic(2).await;
    let driver = stage.driver(client);
    let join = async |instance| {
        driver
            .subscribe(&stage.topic, &stage.group, &[EARLIEST, &format!("group.instance.id={instance}")])
            .await
    };
    let stayer = join("stayer").await;
    stage.stable(&stage.group, &[&stayer], &[2]).await;
    let before = join("restarter").await;
    stage.stable(&stage.group, &[&stayer, &before], &[1, 1]).await;
    let producer = driver.producer(&[]).await;
    producer.send(&stage.topic, &Record::numbered(0..10, 2)).await;
    stage.has_committed(&[5, 5]).await;
    let revoked = stayer.seen().revoked;
    let partitions = before.seen().partitions;

    before.close().await;
    producer.send(&stage.topic, &Record::numbered(10..20, 2)).await;
    stayer.records(10).await;
    let after = join("restarter").await;
    assert_eq!(received(&[&stayer, &before, &after], 20).await, Vec::from_iter(0..20));
    stage.has_committed(&[10, 10]).await;
    assert_eq!((stayer.seen().revoked, after.seen().partitions), (revoked, partitions));
    assert_eq!(after.numbers().len(), 5);
}
