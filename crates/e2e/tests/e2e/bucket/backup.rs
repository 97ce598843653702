//! Restore points, and the clusters that start from them.

use std::collections::BTreeMap;
use std::process::Command;

use anabranch_testkit::{Port, Process};

use anabranch_client::{OffsetReset, ResetTarget, Selection};

use super::*;

/// Each key's last value.
async fn table(client: &Client, topic: &str) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let mut table = BTreeMap::new();
    for record in read_all(client, topic).await {
        let key = record.key().unwrap().to_vec();
        match record.value() {
            Some(value) => table.insert(key, value.to_vec()),
            None => table.remove(&key),
        };
    }
    table
}

#[tokio::test]
async fn a_rehearsal_has_topics_configs_users_records_and_groups_and_leaves_the_live_prefix_alone() {
    let site = Site::tiered(cluster().brokers(3), 1).await;
    let live = &site.client;
    live.create_topic(NewTopic::new("scratch").config("remote.log.copy.disable", "true")).await.unwrap();
    live.create_topic(NewTopic::new("brief").config("retention.ms", "3600000")).await.unwrap();
    live.create_user("ann", "a long password").await.unwrap();
    cli(&site.cluster, "acls --add --allow-principal User:ann --operation Read --topic orders")
        .await
        .unwrap();
    send_to_history(live, 0..50).await;
    set_on_topic(live, "local.retention.ms", "3600000").await.unwrap();
    send(live, 50..60, 1).await;
    let producer = producer(live);
    for topic in ["scratch", "brief"] {
        producer.send(Record::new(topic).value("7")).await.unwrap().await.unwrap();
    }
    let mut consumer = from_start(live, "g").subscribe([TOPIC]).await.unwrap();
    take(&mut consumer, 20).await;
    consumer.close().await.unwrap();
    assert!(cli(&site.cluster, "cluster flush").await.unwrap().contains("has all that was acknowledged"));
    send(live, 60..70, 1).await;
    let objects = site.objects("");

    let placing = format!("cluster restore {} --id 1 --data-dir elsewhere", site.url());
    for to in [site.url(), format!("{}/inside", site.url()), site.url().replace("/live", "")] {
        refused(&site.cluster, &format!("{placing} --to {to}"), "overlaps").await;
    }
    refused(&site.cluster, &format!("{placing} --point 99"), "has the restore points 1 to").await;
    refused(&site.cluster, &placing.replace("live", "typo"), "has no restore point").await;
    let to = format!("{}-rehearsal", site.url());
    let (mut restored, client) = restore(cluster().brokers(2), &format!("{} --to {to}", site.url())).await;

    expect_numbers(&client, 0..60).await;
    assert_eq!(
        number(&take(&mut from_start(&client, "g").subscribe([TOPIC]).await.unwrap(), 1).await[0]),
        20
    );
    assert_ne!(
        client.cluster_status().await.unwrap().cluster_id,
        live.cluster_status().await.unwrap().cluster_id
    );
    for listing in ["acls --list", "users --list", "configs --describe --topic orders"] {
        assert_eq!(cli(&restored, listing).await, cli(&site.cluster, listing).await);
    }
    assert_eq!(client.describe_topic(TOPIC).await.unwrap().partitions[0].replicas.len(), 2);
    let [start, end] =
        [OffsetSpec::Earliest, OffsetSpec::Latest].map(|spec| client.list_offsets("scratch", &[], spec));
    assert_eq!((start.await.unwrap()[0].offset, end.await.unwrap()[0].offset), (Some(1), Some(1)));

    // Retention waits for the operator. Meanwhile the local retention does its work, so maintenance has been round.
    set(&client, ConfigScope::Topic("brief".into()), "retention.ms", "1").await.unwrap();
    set_on_topic(&client, "local.retention.ms", "1").await.unwrap();
    send_to_history(&client, 60..65).await;
    assert_eq!(read_all(&client, "brief").await.len(), 1);
    until_problem(&client, "finish-restore").await;
    finish_restore(&client).await;
    let start = async || offsets(&client, "brief", OffsetSpec::Earliest).await;
    eventually("retention to go on", start, |start| *start == Some(vec![1])).await;
    assert_eq!(site.objects(""), objects);

    // The new prefix now stands alone.
    client.flush(DEADLINE).await.unwrap();
    drop(producer);
    let Site { cluster: live_cluster, dir, .. } = site;
    drop(live_cluster);
    fs::remove_dir_all(dir.path().join("live")).unwrap();
    restored.start_all().await;
    expect_numbers(&client, 0..65).await;
    expect_numbers(&restore(cluster(), &to).await.1, 0..65).await;
}

#[tokio::test]
async fn an_open_transaction_delays_a_restore_point_and_is_named() {
    let site = Site::start(cluster()).await;
    let client = &site.client;
    client.create_topic(topic(1)).await.unwrap();
    client.flush(DEADLINE).await.unwrap();
    let mut producer = Producer::builder(client).transactional("t").await.unwrap();
    let transaction = producer.begin().await.unwrap();
    transaction.send(Record::new(TOPIC).value("0")).await.unwrap().await.unwrap();
    site.hurry().await;

    let cause = "the transaction that is open at offset 0 of orders-0";
    assert!(until_problem(client, cause).await.starts_with("the backup is"));
    refused(&site.cluster, "cluster flush --timeout-ms 100", cause).await;
    transaction.commit().await.unwrap();
    client.flush(DEADLINE).await.unwrap();
    expect_numbers(&restore(cluster(), &site.url()).await.1, 0..1).await;
}

#[tokio::test]
async fn a_mirror_whose_copy_ends_inside_a_transaction_delays_no_restore_point() {
    let site = Site::start(cluster()).await;
    let (source, there) = start_with(cluster(), topic(1)).await;
    let mut early = Producer::builder(&there).transactional("early").await.unwrap();
    let mut late = Producer::builder(&there).transactional("late").await.unwrap();
    let [early, late] = [early.begin().await.unwrap(), late.begin().await.unwrap()];
    early.send(Record::new(TOPIC).value("0")).await.unwrap().await.unwrap();
    late.send(Record::new(TOPIC).value("1")).await.unwrap().await.unwrap();
    early.commit().await.unwrap();
    crate::mirrors::mirror(&site.client, source.bootstrap(), TOPIC).await;
    let end = async || offsets(&site.client, TOPIC, OffsetSpec::Latest).await;
    eventually("the first record", end, |end| *end == Some(vec![1])).await;
    site.client.flush(DEADLINE).await.unwrap();

    late.commit().await.unwrap();
    let (_restored, client) = restore(cluster(), &site.url()).await;
    finish_restore(&client).await;
    crate::mirrors::is_copied(&there, &client, TOPIC).await;
    expect_numbers(&client, 0..2).await;
}

#[tokio::test]
async fn a_group_is_not_restored_behind_records_that_it_deleted_while_the_restore_point_waited() {
    let site = Site::start(cluster()).await;
    let client = &site.client;
    client.create_topic(topic(1)).await.unwrap();
    send(client, 0..10, 1).await;
    let move_group = async |offset| {
        let reset = OffsetReset::new("g").select(Selection::topic(TOPIC), ResetTarget::Offset(offset));
        client.reset_offsets(reset).await.unwrap();
    };
    move_group(0).await;
    client.flush(DEADLINE).await.unwrap();
    let mut producer = Producer::builder(client).transactional("t").await.unwrap();
    let transaction = producer.begin().await.unwrap();
    transaction.send(Record::new(TOPIC).value("10")).await.unwrap().await.unwrap();
    let meanwhile = async {
        let waits_for = async || client.cluster_status().await.unwrap().bucket.unwrap().waits_for;
        eventually("the cut", waits_for, |awaited| awaited.contains("transaction")).await;
        move_group(10).await;
        client.delete_records(TOPIC, 0, 10).await.unwrap();
        transaction.commit().await.unwrap();
    };
    tokio::join!(client.flush(DEADLINE), meanwhile).0.unwrap();

    let (_restored, client) = restore(cluster(), &site.url()).await;
    expect_numbers(&client, 10..11).await;
    assert_eq!(committed(&client, "g").await, [10]);
}

#[tokio::test]
async fn objects_that_go_missing_are_uploaded_again_while_the_logs_have_their_records() {
    let site = Site::start(cluster()).await;
    let client = &site.client;
    client.create_topic(topic(1)).await.unwrap();
    let producer = producer(client);
    // Two objects of the partition's own, and then a tail in a pack.
    for (number, padding) in [600_000, 600_000, 600_000, 600_000, 0].into_iter().enumerate() {
        let value = number.to_string();
        let record = Record::new(TOPIC).value(&value).header("padding", vec![0; padding]);
        producer.send(record).await.unwrap().await.unwrap();
        client.flush(DEADLINE).await.unwrap();
    }
    client.create_topic(NewTopic::new("quiet")).await.unwrap();
    producer.send(Record::new("quiet").value("7")).await.unwrap().await.unwrap();
    client.flush(DEADLINE).await.unwrap();
    let objects = site.objects("topics");
    assert_eq!(objects.len(), 2);
    site.objects("packs").iter().chain(&objects[..1]).for_each(|object| fs::remove_file(object).unwrap());

    site.hurry().await;
    until_problem(client, "is missing").await;
    cli(&site.cluster, "cluster wait").await.unwrap();
    set(client, ConfigScope::Cluster, "remote.upload.interval.ms", "3600000").await.unwrap();
    client.flush(DEADLINE).await.unwrap();
    let (_restored, client) = restore(cluster(), &site.url()).await;
    expect_numbers(&client, 0..5).await;
    assert_eq!(read_all(&client, "quiet").await.len(), 1);
}

#[tokio::test]
async fn a_compacted_topics_copy_brings_back_no_deleted_key_and_does_not_grow_for_ever() {
    let site = Site::start(cluster()).await;
    let client = &site.client;
    let compacted = topic(1).config("cleanup.policy", "compact").config("segment.ms", "100");
    let compacted = compacted.config("delete.retention.ms", "0").config("min.cleanable.dirty.ratio", "0");
    client.create_topic(compacted).await.unwrap();
    let producer = producer(client);
    let value = Vec::from_iter((0..300_000).map(|_| fastrand::u8(..)));
    for _ in 0..4 {
        for key in ["a", "b", "c", "d"] {
            producer.send(Record::new(TOPIC).key(key).value(&value)).await.unwrap().await.unwrap();
        }
        client.flush(DEADLINE).await.unwrap();
    }
    let sizes = async || client.list_offsets(TOPIC, &[], OffsetSpec::Latest).await.unwrap()[0];
    eventually("a smaller copy", sizes, |sizes| {
        sizes.size_bytes < Some(1_300_000) && sizes.remote_bytes < Some(3_700_000)
    })
    .await;
    client.flush(DEADLINE).await.unwrap();

    // The tombstone comes and goes between two restore points.
    producer.send(Record::new(TOPIC).key("b")).await.unwrap().await.unwrap();
    producer.send(Record::new(TOPIC).key("e").value("new")).await.unwrap().await.unwrap();
    let keys =
        async || Vec::from_iter(read_all(client, TOPIC).await.iter().map(|one| one.key().unwrap().to_vec()));
    eventually("the tombstone to go", keys, |keys| !keys.contains(&b"b".to_vec())).await;
    client.flush(DEADLINE).await.unwrap();

    let (_cluster, restored) = restore(cluster(), &site.url()).await;
    assert!(table(&restored, TOPIC).await == table(client, TOPIC).await);
    assert_eq!(offsets(&restored, TOPIC, OffsetSpec::Latest).await, Some(vec![18]));
}

#[tokio::test]
async fn many_quiet_partitions_share_one_object_in_each_restore_point() {
    let site = Site::start(cluster()).await;
    site.client.create_topic(topic(100)).await.unwrap();
    site.client.flush(DEADLINE).await.unwrap();
    for round in 0..3 {
        let packs = site.objects("packs").len();
        send(&site.client, round * 100..(round + 1) * 100, 100).await;
        site.client.flush(DEADLINE).await.unwrap();
        assert_eq!((site.objects("packs").len(), site.objects("topics").len()), (packs + 1, 0));
    }

    let address = Port::free().to_string();
    let mut dev = Command::new(binary());
    dev.args([
        "dev",
        "--ephemeral",
        "--listen",
        &address,
        "--http-listen",
        "127.0.0.1:0",
        "--restore-from",
        &site.url(),
    ]);
    let mut dev = Process::spawn(&mut dev, &site.dir.path().join("dev.log"));
    dev.wait_for_line("Starting from restore point").await;
    dev.wait_for_line(" is ready").await;
    expect_numbers(&Client::connect(&address).await.unwrap(), 0..300).await;
    dev.terminate().await;
}
