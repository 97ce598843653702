//! Records that are only in the bucket.

use anabranch_consumer::{Seek, TopicPartition};
use anabranch_testkit::{Wire, http_get, within_deadline};

use super::*;
use crate::lanes::{create_lanes, send_keyed};
use crate::operating::until_down;

#[tokio::test]
async fn history_is_read_in_both_isolations_and_outlives_its_leader() {
    let mut site = Site::tiered(cluster().brokers(3), 1).await;
    let client = site.client.clone();
    let mut producer = Producer::builder(&client).transactional("t").await.unwrap();
    for number in 0..12 {
        let transaction = producer.begin().await.unwrap();
        let value = number.to_string();
        transaction.send(Record::new(TOPIC).value(&value)).await.unwrap().await.unwrap();
        if number % 3 == 2 { transaction.abort().await } else { transaction.commit().await }.unwrap();
        if number % 4 == 3 {
            until_offloaded(&client, TOPIC).await;
        }
    }
    eventually(
        "the last marker",
        async || offsets(&client, TOPIC, OffsetSpec::Stable).await,
        |ends| *ends == Some(vec![24]),
    )
    .await;
    until_offloaded(&client, TOPIC).await;
    let leader = client.describe_topic(TOPIC).await.unwrap().partitions[0].leader.unwrap();
    site.cluster.kill(Node::Broker(leader as u32));
    until_down(&client, leader).await;

    expect_numbers(&client, (0..12).filter(|number| number % 3 != 2)).await;
    let uncommitted = Consumer::builder(&client).start_from(StartFrom::Earliest).stop_at_end(true);
    let uncommitted = uncommitted.isolation(Isolation::ReadUncommitted).assign_topic(TOPIC).await.unwrap();
    assert_eq!(sorted_numbers(&drain(uncommitted).await), Vec::from_iter(0..12));
    for (spec, expected) in [(OffsetSpec::Earliest, 0), (OffsetSpec::Latest, 24)] {
        assert_eq!(
            client.list_offsets(TOPIC, &[], spec).await.unwrap()[0].offset,
            Some(expected),
            "{spec:?}"
        );
    }
}

#[tokio::test]
async fn kafkas_protocol_finds_offsets_in_history() {
    use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
    use kafka_protocol::messages::{ListOffsetsRequest, TopicName};

    let site = Site::tiered(cluster(), 1).await;
    let producer = producer(&site.client);
    for timestamps in [[100, 300], [900, 200], [400, 500]] {
        for timestamp_ms in timestamps {
            producer
                .send(Record::new(TOPIC).value("x").timestamp_ms(timestamp_ms))
                .await
                .unwrap()
                .await
                .unwrap();
        }
        until_offloaded(&site.client, TOPIC).await;
    }
    let mut wire = Wire::connect(&site.cluster.bootstrap()).await;
    let mut find = async |timestamp| {
        let partition = ListOffsetsPartition::default().with_timestamp(timestamp);
        let topic =
            ListOffsetsTopic::default().with_name(TopicName(TOPIC.into())).with_partitions(vec![partition]);
        let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
        let found = wire.call(9, &request).await.topics.remove(0).partitions.remove(0);
        (found.error_code, found.offset)
    };
    // The earliest, the highest timestamp, the earliest on the disk, the last in the bucket, and then by time.
    for (timestamp, offset) in [(-2, 0), (-3, 2), (-4, 6), (-5, 5), (250, 1), (301, 2), (901, -1)] {
        assert_eq!(find(timestamp).await, (0, offset), "for {timestamp}");
    }
    site.client.delete_records(TOPIC, 0, 3).await.unwrap();
    for (timestamp, offset) in [(-2, 3), (-3, 5), (250, 4)] {
        assert_eq!(find(timestamp).await, (0, offset), "for {timestamp}");
    }
}

#[tokio::test]
async fn a_lane_topic_and_a_group_with_lanes_read_history() {
    let site = Site::tiered(cluster(), 2).await;
    let client = &site.client;
    send_keyed(client, 0..400, |number| (number % 37).to_string()).await;
    until_offloaded(client, TOPIC).await;
    create_lanes(client, "lanes.orders", 4).await;
    assert_eq!(sorted_numbers(&read_all(client, "lanes.orders").await), Vec::from_iter(0..400));

    set(client, ConfigScope::Group("g".into()), "lanes", "4").await.unwrap();
    let mut consumer = from_start(client, "g").subscribe([TOPIC]).await.unwrap();
    let mut records = take(&mut consumer, 150).await;
    consumer.close().await.unwrap();
    let mut consumer = from_start(client, "g").subscribe([TOPIC]).await.unwrap();
    records.extend(take(&mut consumer, 250).await);
    assert_eq!(sorted_numbers(&records), Vec::from_iter(0..400));
}

#[tokio::test]
async fn history_with_idle_lanes_expires_although_it_is_larger_than_the_cache() {
    let site = Site::tiered(cluster(), 1).await;
    let client = &site.client;
    set(client, ConfigScope::Cluster, "remote.cache.bytes", "16777216").await.unwrap();
    create_lanes(client, "lanes.orders", 4).await;
    let producer = producer(client);
    for _ in 0..40 {
        producer.send(Record::new(TOPIC).key("one").value(&vec![0; 1_000_000])).await.unwrap().await.unwrap();
    }
    until_offloaded(client, TOPIC).await;
    set_on_topic(client, "retention.ms", "1").await.unwrap();
    let start = async || offsets(client, TOPIC, OffsetSpec::Earliest).await;
    eventually("all of it to expire", start, |start| *start == Some(vec![40])).await;
}

#[tokio::test]
async fn a_new_replica_copies_only_what_is_local_and_serves_the_history_once_it_leads() {
    let site = Site::start(cluster().brokers(2)).await;
    let client = &site.client;
    client.create_topic(tiered(NewTopic::new(TOPIC).partition_on(&[1]))).await.unwrap();
    send_to_history(client, 0..100).await;
    set_on_topic(client, "local.retention.ms", "3600000").await.unwrap();
    send(client, 100..103, 1).await;
    cli(&site.cluster, "cluster move --topic orders --partition 0 --replicas 2").await.unwrap();

    let logs = files(&site.cluster.data_dir(Node::Broker(2)).join("logs"));
    let is_segment =
        |file: &&PathBuf| file.to_string_lossy().contains("/orders-0.") && file.extension().unwrap() == "log";
    let segments: Vec<_> = logs.iter().filter(is_segment).map(|file| file.file_name().unwrap()).collect();
    assert_eq!(segments, ["00000000000000000100.log"]);
    expect_numbers(client, 0..103).await;
}

#[tokio::test]
async fn what_is_deleted_or_expires_leaves_the_history_and_then_the_bucket() {
    let site = Site::tiered(cluster(), 1).await;
    let client = &site.client;
    for first in [0, 10, 20] {
        send_to_history(client, first..first + 10).await;
    }
    site.hurry().await;
    assert_eq!(client.delete_records(TOPIC, 0, 15).await.unwrap(), 15);
    expect_numbers(client, 15..30).await;
    let objects = async || site.objects("topics");
    let starts_at =
        |base: &str, objects: &[PathBuf]| objects.iter().all(|one| *one.file_name().unwrap() >= *base);
    eventually("the first object to go", objects, |objects| starts_at("00000000000000000010", objects)).await;
    expect_numbers(client, 15..30).await;

    set_on_topic(client, "retention.ms", "1").await.unwrap();
    eventually("the other objects to go", objects, Vec::is_empty).await;
    assert_eq!(offsets(client, TOPIC, OffsetSpec::Earliest).await, Some(vec![30]));
    set_on_topic(client, "retention.ms", "-1").await.unwrap();
    send_to_history(client, 30..35).await;
    expect_numbers(client, 30..35).await;

    client.delete_topic(TOPIC).await.unwrap();
    eventually("the deletion to be noticed", async || site.objects("deleted").len(), |notes| *notes == 1)
        .await;
    assert!(!site.objects("topics").is_empty());
    set(client, ConfigScope::Cluster, "remote.deleted.topic.retention.ms", "0").await.unwrap();
    eventually(
        "its objects to go",
        async || [site.objects("topics"), site.objects("deleted")].concat(),
        Vec::is_empty,
    )
    .await;
}

#[tokio::test]
async fn a_damaged_or_missing_object_is_an_error_that_names_it() {
    let site = Site::tiered(cluster(), 1).await;
    let client = &site.client;
    for first in [0, 10, 20] {
        send_to_history(client, first..first + 10).await;
    }
    let objects = site.objects("topics");
    let mut damaged = fs::read(&objects[0]).unwrap();
    damaged[70] ^= 1;
    fs::write(&objects[0], damaged).unwrap();
    let second = objects.iter().find(|one| one.to_string_lossy().contains("/00000000000000000010-")).unwrap();
    fs::remove_file(second).unwrap();

    let at = async |offset| {
        let start = [(TopicPartition::new(TOPIC, 0), Seek::Offset(offset))];
        let mut consumer = Consumer::builder(client).assign_at(start).await.unwrap();
        within_deadline("a record or an error", consumer.recv()).await
    };
    for (offset, object, fault) in [(0, &objects[0], "is damaged"), (10, second, "is missing")] {
        let error = at(offset).await.unwrap_err();
        assert_eq!(error.code(), ErrorCode::StorageFailed);
        assert!(error.message().contains(&format!("{} {fault}", object.display())), "{error}");
    }
    assert_eq!(number(&at(20).await.unwrap().unwrap()), 20);
    site.hurry().await;
    assert!(until_problem(client, "checking the backup").await.contains(&*second.to_string_lossy()));
}

#[tokio::test]
async fn without_its_bucket_a_cluster_keeps_its_records_serves_what_is_local_and_says_how_old_the_backup_is()
{
    let site = Site::tiered(cluster().serving_http(), 2).await;
    let client = &site.client;
    send_to_history(client, 0..10).await;
    site.hurry().await;
    client.flush(DEADLINE).await.unwrap();
    // A file in the directory's place makes every call fail, as a lost mount might. An upload may put the directory back.
    let away = site.dir.path().join("away");
    fs::rename(site.prefix(), &away).unwrap();
    while fs::write(site.prefix(), "").is_err() {
        let _ = fs::remove_dir_all(site.prefix());
    }

    let mut consumer =
        Consumer::builder(client).start_from(StartFrom::Earliest).assign_topic(TOPIC).await.unwrap();
    let producer = producer(client);
    for number in 10..15 {
        producer
            .send(Record::new(TOPIC).partition(1).value(&number.to_string()))
            .await
            .unwrap()
            .await
            .unwrap();
    }
    assert_eq!(sorted_numbers(&take(&mut consumer, 5).await), Vec::from_iter(10..15));
    assert!(until_problem(client, "the backup is").await.contains(&site.url()));
    refused(&site.cluster, "cluster flush --timeout-ms 200", "still waits for").await;
    assert!(client.list_offsets(TOPIC, &[1], OffsetSpec::Latest).await.unwrap()[0].size_bytes > Some(0));
    let metrics = http_get(&site.cluster.http_address(Node::Broker(1)), "/metrics").await;
    let age = metrics.lines().find_map(|line| line.strip_prefix("anabranch_backup_age_seconds")).unwrap();
    assert!(age.rsplit(' ').next().unwrap().parse::<f64>().unwrap() > 5.0, "{age}");
    assert!(crate::monitoring::total(&site.cluster, &[Node::Broker(1)], "bucket_problems").await > 0.0);

    fs::remove_file(site.prefix()).unwrap();
    fs::rename(away, site.prefix()).unwrap();
    assert_eq!(sorted_numbers(&take(&mut consumer, 10).await), Vec::from_iter(0..10));
    until_offloaded(client, TOPIC).await;
    cli(&site.cluster, "cluster wait").await.unwrap();
}

#[tokio::test]
async fn a_sole_replica_that_lost_its_disk_goes_on_from_the_end_of_its_history() {
    let mut site = Site::start(cluster().brokers(2)).await;
    let client = site.client.clone();
    client.create_topic(tiered(NewTopic::new(TOPIC).partition_on(&[2]))).await.unwrap();
    send_to_history(&client, 0..20).await;
    site.cluster.kill(Node::Broker(2));
    until_down(&client, 2).await;
    fs::remove_dir_all(site.cluster.data_dir(Node::Broker(2))).unwrap();
    client.accept_disk_loss(2).await.unwrap();
    site.cluster.restart(Node::Broker(2)).await;

    send(&client, 20..25, 1).await;
    let records = read_all(&client, TOPIC).await;
    assert_eq!(
        Vec::from_iter(records.iter().map(|one| (one.offset(), number(one)))),
        Vec::from_iter((0..25).zip(0..25))
    );
}
