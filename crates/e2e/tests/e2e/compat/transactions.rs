//! Transactional programs, in the older flow and in KIP-890's.

use anabranch_client::NewTopic;

use super::driver::{COMMITTED, UNCOMMITTED, received};
use super::libraries::{Client, Library};
use super::record::Record;
use super::stage::Stage;
use super::tools::tool;

cases! {
    only_what_commits_is_read: java3 java4 confluent kafkajs franz_go;
    offsets_count_only_if_their_transaction_commits:
        java3 java4 java4_kip848 confluent confluent_kip848 kafkajs franz_go franz_go_kip848;
    a_producer_is_fenced_by_the_next_with_its_id: java3 java4 confluent kafkajs franz_go;
}

fn transactional_id(stage: &Stage) -> String {
    format!("transactional.id={}", stage.target.name("writer"))
}

/// On Anabranch there is also a reader of the topic's lanes.
async fn only_what_commits_is_read(client: Client) {
    let stage = Stage::with_topic(2).await;
    let driver = stage.driver(client);
    let topic = &stage.topic;
    let everything = driver.subscribe(topic, &stage.target.name("uncommitted"), &UNCOMMITTED).await;
    let mut readers = vec![driver.subscribe(topic, &stage.group, &COMMITTED).await];
    if let Some(cluster) = stage.target.cluster() {
        cluster.client().await.create_topic(NewTopic::new("lanes.all").lanes_of(topic, 4)).await.unwrap();
        readers.push(driver.subscribe("lanes.all", "of-lanes", &COMMITTED).await);
    }
    let all_have = async |numbers: Vec<i32>| {
        for reader in &readers {
            assert_eq!(received(&[reader], numbers.len()).await, numbers, "{}", reader.id);
        }
    };

    let producer = driver.producer(&[&transactional_id(&stage)]).await;
    for (numbers, end) in [(0..10, "commit"), (10..20, "abort"), (20..30, "commit"), (30..40, "abort")] {
        producer.begin_with(topic, &Record::numbered(numbers, 2)).await;
        producer.call(end, &[]).await;
    }
    // An open transaction also holds back the plain records that follow it.
    producer.begin_with(topic, &Record::numbered(40..50, 2)).await;
    driver.producer(&[]).await.send(topic, &Record::numbered(50..60, 2)).await;
    assert_eq!(received(&[&everything], 60).await, Vec::from_iter(0..60));
    all_have((0..10).chain(20..30).collect()).await;

    producer.call("commit", &[]).await;
    all_have((0..10).chain(20..30).chain(40..60).collect()).await;
}

async fn offsets_count_only_if_their_transaction_commits(client: Client) {
    let stage = Stage::with_topic(2).await;
    let driver = stage.driver(client);
    let output = stage.target.name("output");
    let id = transactional_id(&stage);
    stage.create(&output, 2, 1).await;
    let feeder = driver.producer(&[]).await;
    let is_one_client = client.library == Library::FranzGo;
    let mut properties = [&COMMITTED[..], &["enable.auto.commit=false"]].concat();
    properties.extend(is_one_client.then_some(id.as_str()));
    let consumer = driver.subscribe(&stage.topic, &stage.group, &properties).await;
    let apart = if is_one_client { None } else { Some(driver.producer(&[&id]).await) };
    let producer = apart.as_ref().unwrap_or(&consumer);

    for (numbers, end) in [(0..10, "commit"), (10..20, "commit"), (20..30, "abort")] {
        let before = stage.committed().await;
        let records = Record::numbered(numbers.clone(), 2);
        feeder.send(&stage.topic, &records).await;
        consumer.records(numbers.end as usize).await;
        producer.begin_with(&output, &records).await;
        producer.call("add-offsets", &[&consumer.id]).await;
        assert_eq!(stage.committed().await, before, "offsets show before their transaction ends");
        producer.call(end, &[]).await;
        stage.has_committed(&[i64::from(numbers.end.min(20) / 2); 2]).await;
    }

    // A reader gets past the aborted records only once their transaction is over.
    feeder.send(&output, &Record::numbered(30..32, 2)).await;
    let reader = driver.subscribe(&output, &stage.target.name("reader"), &COMMITTED).await;
    assert_eq!(received(&[&reader], 22).await, Vec::from_iter((0..20).chain(30..32)));
    assert!(stage.committed().await.into_values().eq([10, 10]));
}

async fn a_producer_is_fenced_by_the_next_with_its_id(client: Client) {
    let stage = Stage::with_topic(1).await;
    let driver = stage.driver(client);
    let topic = &stage.topic;
    let id = transactional_id(&stage);
    let zombie = driver.producer(&[&id]).await;
    zombie.begin_with(topic, &Record::numbered(0..5, 1)).await;
    let successor = driver.producer(&[&id]).await;
    successor.begin_with(topic, &Record::numbered(5..10, 1)).await;

    let error = zombie.try_call("commit", &[]).await.expect_err("a fenced producer committed");
    let expected = match client.library {
        Library::Confluent => "code=_FENCED",
        Library::KafkaJs => "Producer attempted an operation with an old epoch",
        Library::FranzGo => "PRODUCER_FENCED",
        _ => "ProducerFencedException",
    };
    assert!(error.contains(expected), "{error}");

    successor.call("commit", &[]).await;
    let reader = driver.subscribe(topic, &stage.group, &COMMITTED).await;
    assert_eq!(received(&[&reader], 5).await, Vec::from_iter(5..10));
}

/// A cell of the row that has `key`, in a table that the tool printed.
fn cell<'a>(table: &'a str, key: &str, title: &str) -> &'a str {
    let mut rows = table.lines().map(|line| Vec::from_iter(line.split('\t').map(str::trim)));
    let column = rows.next().unwrap().iter().position(|each| *each == title);
    let found = rows.find(|row| row.contains(&key)).zip(column).map(|(row, column)| row[column]);
    found.unwrap_or_else(|| panic!("there is no {title} of {key} in:\n{table}"))
}

#[tokio::test]
async fn kafkas_tool_shows_an_open_transaction_and_ends_it() {
    let stage = &Stage::with_topic(1).await;
    let driver = stage.driver(Client::franz_go());
    let topic = &stage.topic;
    let id = &stage.target.name("writer");
    let plain = driver.producer(&[]).await;
    plain.send(topic, &Record::numbered(0..3, 1)).await;
    let properties = [&format!("transactional.id={id}"), "transaction.timeout.ms=600000"];
    driver.producer(&properties).await.begin_with(topic, &Record::numbered(3..6, 1)).await;
    let transactions = async |flags: &str| tool(stage, &format!("transactions {flags}")).await;

    let listed = transactions("list").await;
    assert_eq!(cell(&listed, id, "TransactionState"), "Ongoing");
    let described = transactions(&format!("describe --transactional-id {id}")).await;
    assert_eq!(cell(&described, id, "TopicPartitions"), format!("{topic}-0"));
    assert_eq!(cell(&described, id, "TransactionTimeoutMs"), "600000");
    let producers = transactions(&format!("describe-producers --topic {topic} --partition 0")).await;
    let header = producers.lines().next().unwrap();
    let open = producers.lines().find(|line| line.split_whitespace().last() == Some("3"));
    let open = format!("{header}\n{}", open.unwrap_or_else(|| panic!("none starts at 3:\n{producers}")));
    assert_eq!(cell(&open, "3", "ProducerId"), cell(&listed, id, "ProducerId"));

    // Any open transaction is old enough to be suspected, but its coordinator knows this one.
    let hanging = transactions(&format!("find-hanging --topic {topic} --max-transaction-timeout 0")).await;
    assert!(hanging.starts_with("Topic") && hanging.lines().count() == 1, "{hanging}");

    transactions(&format!("forceTerminateTransaction --transactionalId {id}")).await;
    plain.send(topic, &Record::numbered(6..9, 1)).await;
    let reader = driver.subscribe(topic, &stage.group, &COMMITTED).await;
    assert_eq!(received(&[&reader], 6).await, [0, 1, 2, 6, 7, 8]);
}
