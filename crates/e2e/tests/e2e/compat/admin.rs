//! Each library's admin client.

use super::driver::EARLIEST;
use super::libraries::Client;
use super::record::Record;
use super::stage::Stage;
use crate::support::Target;

cases! {
    manages_topics_and_reads_groups: kafka_python_old kafka_python kafkajs confluent java3 java4 franz_go sarama;
    lists_topics: kcat;
}

async fn manages_topics_and_reads_groups(client: Client) {
    let stage = Stage::on(Target::start(1).await);
    let driver = stage.driver(client);
    let topic = &stage.topic;
    let admin = driver.admin(&[]).await;
    assert_eq!(admin.call("create-topic", &[topic, "1"]).await, ["created"]);
    assert_eq!(admin.call("create-topic", &[topic, "1"]).await, ["exists"]);
    admin.call("add-partitions", &[topic, "2"]).await;
    stage.has_partitions(2).await;
    assert!(admin.call("topics", &[]).await.contains(topic));

    let producer = driver.producer(&[]).await;
    producer.send(topic, &Record::numbered(0..5, 2)).await;
    producer.close().await;
    let consumer = driver.subscribe(topic, &stage.group, &[EARLIEST]).await;
    stage.has_committed(&[3, 2]).await;
    assert!(admin.call("groups", &[]).await.contains(&stage.group));
    let mut offsets = admin.call("offsets", &[&stage.group]).await;
    offsets.sort();
    assert_eq!(offsets, ["0:3", "1:2"]);
    consumer.close().await;

    admin.call("delete-topic", &[topic]).await;
    stage.has_partitions(0).await;
    // A new client, since some answer from a cache.
    assert!(!driver.admin(&[]).await.call("topics", &[]).await.contains(topic));
}

async fn lists_topics(client: Client) {
    let stage = Stage::with_topic(1).await;
    assert!(stage.driver(client).admin(&[]).await.call("topics", &[]).await.contains(&stage.topic));
}
