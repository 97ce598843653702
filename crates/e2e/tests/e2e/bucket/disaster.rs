//! Every disk of a busy cluster is destroyed, and another cluster takes over from the bucket.

use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_producer::TransactionalProducer;
use tokio::task::JoinSet;

use super::*;

const PARTITIONS: i32 = 3;
const PAIRS: [&str; 2] = ["left", "right"];
const COPIES: &str = "copies";

/// Record n is at offset n / [`PARTITIONS`]. `acknowledged` counts them.
async fn write(client: Client, acknowledged: Arc<AtomicI32>) {
    let producer = producer(&client);
    for number in 0.. {
        let value = number.to_string();
        let padding = vec![0; 20_000];
        let record =
            Record::new(TOPIC).partition(number % PARTITIONS).value(&value).header("padding", padding);
        producer.send(record).await.unwrap().await.unwrap();
        acknowledged.store(number + 1, SeqCst);
    }
}

/// Each transaction writes its number to both topics. Every fourth is aborted.
async fn transact(mut producer: TransactionalProducer, committed: Arc<AtomicI32>) {
    for number in 0.. {
        let transaction = producer.begin().await.unwrap();
        for topic in PAIRS {
            transaction.send(Record::new(topic).value(&number.to_string())).await.unwrap().await.unwrap();
        }
        if number % 4 == 3 { transaction.abort().await } else { transaction.commit().await }.unwrap();
        committed.store(number + 1, SeqCst);
    }
}

/// Copies [`TOPIC`] exactly once.
async fn copy(client: Client) {
    let mut producer = Producer::builder(&client).transactional("copier").await.unwrap();
    // A static member takes the place of its earlier self at once.
    let builder = from_start(&client, "copiers").instance_id("copier").auto_commit(false);
    let mut consumer = builder.subscribe([TOPIC]).await.unwrap();
    loop {
        let records = consumer.recv_batch(5).await.unwrap();
        let mut transaction = producer.begin().await.unwrap();
        for record in &records {
            transaction.send(Record::new(COPIES).value(record.value().unwrap())).await.unwrap();
        }
        transaction.add_offsets(consumer.offsets().unwrap()).await.unwrap();
        transaction.commit().await.unwrap();
    }
}

async fn until_stable(client: &Client, topic: &str) {
    let ends = async || {
        [offsets(client, topic, OffsetSpec::Stable).await, offsets(client, topic, OffsetSpec::Latest).await]
    };
    eventually("its transactions to end", ends, |[stable, latest]| stable.is_some() && stable == latest)
        .await;
}

/// `variables` let a process reach the bucket.
pub(crate) async fn strike(url: &str, variables: Vec<(String, String)>) {
    let live = cluster().brokers(3).variables(variables.clone()).start().await;
    let client = live.client().await;
    set(&client, ConfigScope::Cluster, "remote.storage.url", url).await.unwrap();
    set(&client, ConfigScope::Cluster, "remote.upload.interval.ms", "300").await.unwrap();
    client.create_topic(tiered(topic(PARTITIONS)).config("segment.bytes", "200000")).await.unwrap();
    for (name, broker) in [(PAIRS[0], 1), (PAIRS[1], 2), (COPIES, 3)] {
        client.create_topic(NewTopic::new(name).partition_on(&[broker])).await.unwrap();
    }
    let [acknowledged, committed] = <[Arc<AtomicI32>; 2]>::default();
    let mut load = JoinSet::new();
    load.spawn(write(client.clone(), acknowledged.clone()));
    load.spawn(transact(Producer::builder(&client).transactional("pairs").await.unwrap(), committed.clone()));
    load.spawn(copy(client.clone()));
    let counts = async || [acknowledged.load(SeqCst), committed.load(SeqCst)];
    // Each write waits for the one before it, so the deadline is for a step and not for all of them.
    for step in 1..=20 {
        eventually("some load", counts, |[records, transactions]| {
            *records > 15 * step && *transactions > step
        })
        .await;
    }
    let [records, transactions] = counts().await;
    eventually("some copies", async || committed_offsets(&client).await, |copied| *copied > 0).await;
    crate::schemas::register_directly(&client, "").await;
    client.flush(DEADLINE).await.unwrap();
    eventually("more load", counts, |[more, _]| *more > records + 50).await;
    assert!(load.try_join_next().is_none(), "a client has failed");
    drop(live);
    load.shutdown().await;

    let mut restored = cluster().brokers(2).variables(variables.clone()).prepare();
    let mut placing = std::process::Command::new(binary());
    placing
        .args(["cluster", "restore", url, "--id", "1", "--data-dir"])
        .arg(restored.data_dir(Node::Metadata(1)));
    assert!(placing.envs(variables).output().unwrap().status.success());
    restored.start_all().await;
    let client = restored.client().await;

    let found = read_all(&client, TOPIC).await;
    for record in &found {
        assert_eq!(number(record), record.offset() as i32 * PARTITIONS + record.partition());
    }
    let numbers = sorted_numbers(&found);
    assert_eq!(numbers[..records as usize], Vec::from_iter(0..records));
    let mut pairs = Vec::new();
    for topic in PAIRS {
        until_stable(&client, topic).await;
        pairs.push(sorted_numbers(&read_all(&client, topic).await));
    }
    let ended = transactions.max(pairs[0].last().unwrap() + 1);
    assert_eq!(pairs, [(); 2].map(|()| Vec::from_iter((0..ended).filter(|number| number % 4 != 3))));

    load.spawn(copy(client.clone()));
    eventually(
        "the group to go on",
        async || committed_offsets(&client).await,
        |copied| *copied == found.len() as i64,
    )
    .await;
    until_stable(&client, COPIES).await;
    assert_eq!(sorted_numbers(&read_all(&client, COPIES).await), numbers);
    let next =
        crate::schemas::register_directly(&client, r#"{"name": "a", "type": "int", "default": 0}"#).await;
    assert_eq!((next.id, next.version), (Some(2), Some(2)));
    finish_restore(&client).await;
    cli(&restored, "cluster wait").await.unwrap();
}

async fn committed_offsets(client: &Client) -> i64 {
    client.committed_offsets("copiers").await.iter().flatten().map(|one| one.offset).sum()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn after_every_disk_is_destroyed_under_load_no_transaction_is_split_and_a_group_goes_on_exactly_once() {
    let dir = TempDir::new().unwrap();
    strike(&format!("file://{}/live", dir.path().display()), Vec::new()).await;
}
