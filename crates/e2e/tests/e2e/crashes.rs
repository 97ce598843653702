//! `kill -9` and damaged files: nothing that was acknowledged is lost, and clients carry on.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::time::Duration;

use anabranch_client::{Client, ErrorCode, NewTopic};
use anabranch_consumer::{Consumer, StartFrom};
use anabranch_producer::{Producer, Record};
use anabranch_testkit::{Node, eventually};
use parking_lot::Mutex;

use crate::support::*;

const PARTITIONS: i32 = 4;

/// Sends rising numbers until told to stop. Each must be acknowledged at the one offset that it can have.
async fn write(client: Client, stop: Arc<AtomicBool>, acknowledged: Arc<AtomicI32>) {
    let producer = Producer::builder(&client).batch_bytes(200).build().unwrap();
    while !stop.load(Ordering::Relaxed) {
        let (first, mut deliveries) = (acknowledged.load(Ordering::Relaxed), Vec::new());
        for number in first..first + 200 {
            let value = number.to_string();
            deliveries.push(
                producer.send(Record::new(TOPIC).value(&value).partition(number % PARTITIONS)).await.unwrap(),
            );
        }
        for (number, delivery) in (first..).zip(deliveries) {
            assert_eq!(delivery.await.unwrap().offset, Some(i64::from(number / PARTITIONS)));
        }
        acknowledged.store(first + 200, Ordering::Relaxed);
    }
}

#[derive(Debug, Default)]
struct Seen {
    numbers: BTreeSet<i32>,
    /// For each partition, the highest offset whose commit was acknowledged.
    committed: [i64; PARTITIONS as usize],
}

/// Reads and commits for good. No record may come from below a commit that was acknowledged.
async fn read(client: Client, seen: Arc<Mutex<Seen>>) {
    let mut consumer = from_start(&client, "g").auto_commit(false).subscribe([TOPIC]).await.unwrap();
    loop {
        let records = consumer.recv_batch(500).await.unwrap();
        for record in &records {
            assert_eq!(
                i64::from(number(record)),
                record.offset() * i64::from(PARTITIONS) + i64::from(record.partition())
            );
            assert!(record.offset() >= seen.lock().committed[record.partition() as usize]);
        }
        seen.lock().numbers.extend(records.iter().map(number));
        let last = records.last().unwrap();
        if consumer.commit_record(last).await.is_ok() {
            seen.lock().committed[last.partition() as usize] = last.offset() + 1;
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn through_kills_of_every_service_each_acknowledged_record_and_commit_is_kept_once_and_in_order() {
    let topic = NewTopic::new(TOPIC).partitions(PARTITIONS).config("segment.bytes", "20000");
    let (mut cluster, client) = start_with(cluster().brokers(2), topic).await;
    let (stop, acknowledged, seen) =
        (Arc::<AtomicBool>::default(), Arc::<AtomicI32>::default(), Arc::<Mutex<Seen>>::default());
    let writer = tokio::spawn(write(client.clone(), stop.clone(), acknowledged.clone()));
    let reader = tokio::spawn(read(client.clone(), seen.clone()));

    let mut random = fastrand::Rng::with_seed(1);
    let victims = cluster.nodes().into_iter().map(Some).chain([None]).cycle();
    for victim in victims.take(if cfg!(feature = "faults") { 100 } else { 10 }) {
        let progress =
            async || (acknowledged.load(Ordering::Relaxed), seen.lock().committed.iter().sum::<i64>());
        let before = progress().await;
        let moved = |now: &(i32, i64)| {
            now.0 > before.0 && now.1 > before.1 || writer.is_finished() || reader.is_finished()
        };
        eventually("the clients to carry on", progress, moved).await;
        // This chooses the moment of the kill.
        tokio::time::sleep(Duration::from_micros(random.u64(..50_000))).await;
        let promised = seen.lock().committed;
        match victim {
            Some(node) => cluster.restart(node).await,
            None => {
                cluster.nodes().into_iter().for_each(|node| cluster.kill(node));
                cluster.start_all().await;
            }
        }
        let stored = client.committed_offsets("g").await.unwrap();
        let kept = |partition| {
            stored.iter().find(|offset| offset.partition == partition).map_or(0, |offset| offset.offset)
        };
        assert!(
            (0..PARTITIONS).all(|partition| kept(partition) >= promised[partition as usize]),
            "{stored:?} lacks {promised:?}"
        );
    }
    stop.store(true, Ordering::Relaxed);
    writer.await.unwrap();
    let total = acknowledged.load(Ordering::Relaxed);
    assert!(sorted_numbers(&read_all(&client, TOPIC).await) == Vec::from_iter(0..total));
    eventually(
        "every record",
        async || seen.lock().numbers.len(),
        |count| *count == total as usize || reader.is_finished(),
    )
    .await;
    reader.abort();
    assert!(reader.await.unwrap_err().is_cancelled());
}

#[tokio::test]
async fn a_damaged_segment_takes_its_partition_offline_by_name_and_no_other() {
    let (mut cluster, client) = with_topic(2).await;
    send(&client, 0..10, 2).await;
    assert!(cluster.process(Node::Broker(1)).terminate().await.success());
    let entries = |dir| std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let dir = entries(cluster.data_dir(Node::Broker(1)).join("logs"))
        .find(|dir| dir.to_string_lossy().contains("orders-0"))
        .unwrap();
    let segment =
        entries(dir).find(|file| file.extension().is_some_and(|extension| extension == "log")).unwrap();
    let mut bytes = std::fs::read(&segment).unwrap();
    bytes[65] ^= 1;
    std::fs::write(&segment, bytes).unwrap();
    cluster.restart(Node::Broker(1)).await;

    let partition = |index| [anabranch_consumer::TopicPartition::new(TOPIC, index)];
    let reader = || Consumer::builder(&client).start_from(StartFrom::Earliest).stop_at_end(true);
    let error = reader().assign(partition(0)).await.unwrap().recv().await.unwrap_err();
    assert!(
        error.code() == ErrorCode::StorageFailed && error.message().contains(&*segment.to_string_lossy()),
        "{error}"
    );
    assert_eq!(sorted_numbers(&drain(reader().assign(partition(1)).await.unwrap()).await), [1, 3, 5, 7, 9]);
}
