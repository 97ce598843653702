//! What a mirror copies and follows, what it refuses, and when it stops.

use anabranch_client::{ConfigChange, ConfigScope};
use anabranch_consumer::{Seek, TopicPartition};
use anabranch_producer::Compression;
use anabranch_testkit::Wire;
use anabranch_testkit::wire::requests::{Topic, now_ms, text};
use kafka_protocol::ResponseError::OffsetOutOfRange;

use super::*;
use crate::lanes::{LANES, create_lanes};

fn by_name(name: &str) -> Topic {
    Topic { name: text(name).into(), id: uuid::Uuid::nil() }
}

fn on_topic() -> ConfigChange {
    ConfigChange::new(ConfigScope::Topic(TOPIC.into()))
}

async fn config(client: &Client, name: &str) -> String {
    let configs = client.describe_configs(ConfigScope::Topic(TOPIC.into())).await.unwrap();
    configs.into_iter().find(|entry| entry.name == name).unwrap().value
}

#[tokio::test]
async fn records_partitions_configs_the_start_and_new_topics_follow_the_source() {
    let sites = Sites::of(site().brokers(3), topic(2).config("max.message.bytes", "500000")).await;
    let Sites { there, here, .. } = &sites;
    there.create_topic(NewTopic::new("other")).await.unwrap();
    send(there, 0..100, 2).await;
    there.delete_records(TOPIC, 0, 7).await.unwrap();
    let mut writer = transactional(there).await;
    begin_with(&mut writer, 100..110).await.abort().await.unwrap();
    begin_with(&mut writer, 110..120).await.commit().await.unwrap();
    sites.mirror().await;
    sites.is_copied(TOPIC).await;
    let described = here.describe_topic(TOPIC).await.unwrap();
    assert_eq!((&*described.mirror, described.partitions[0].replicas.len()), (MIRROR, 3));
    assert_eq!(config(here, "max.message.bytes").await, "500000");

    there.add_partitions(TOPIC, 3).await.unwrap();
    there.alter_configs(on_topic().unset("max.message.bytes").set("segment.ms", "900000")).await.unwrap();
    there.delete_records(TOPIC, 1, 50).await.unwrap();
    there.create_topic(NewTopic::new("orders-eu")).await.unwrap();
    let compressing = Producer::builder(there).compression(Compression::Zstd).build().unwrap();
    for (topic, partition) in [(TOPIC, 2), ("orders-eu", 0)] {
        let record = Record::new(topic).partition(partition).key("key").value("1").timestamp_ms(now_ms() - 5);
        compressing.send(record).await.unwrap().await.unwrap();
        sites.is_copied(topic).await;
    }
    eventually("a config", async || config(here, "segment.ms").await, |value| value == "900000").await;
    assert_eq!(config(here, "max.message.bytes").await, config(there, "max.message.bytes").await);
    let names = Vec::from_iter(here.list_topics().await.unwrap().into_iter().map(|topic| topic.name));
    assert_eq!(names, [TOPIC, "orders-eu"]);
    let status =
        status_until(here, |status| status.topics.iter().all(|topic| topic.lag_records == Some(0))).await;
    assert_eq!((status.problems, status.notes), (vec![], vec![]));
}

#[tokio::test]
async fn only_the_mirror_changes_a_mirrored_topic() {
    let sites = Sites::start(topic(1)).await;
    let Sites { there, here, source, .. } = &sites;
    let create = async |name, from: &Cluster, topics| {
        here.create_mirror(name, MirrorSource::new(from.bootstrap()), MirrorSettings::new().topics(topics))
            .await
    };
    here.create_topic(topic(1)).await.unwrap();
    fails(create(MIRROR, source, TOPIC).await, ErrorCode::TopicExists, "\"orders\" exists here too");
    fails(create(MIRROR, &sites.cluster, TOPIC).await, ErrorCode::InvalidRequest, "this cluster itself");
    fails(create(MIRROR, source, "none").await, ErrorCode::MirrorSourceFailed, "no topic to copy");
    here.delete_topic(TOPIC).await.unwrap();
    send(there, 0..3, 1).await;
    sites.mirror().await;
    fails(create(MIRROR, source, TOPIC).await, ErrorCode::MirrorExists, MIRROR);
    fails(create("second", source, TOPIC).await, ErrorCode::TopicExists, "belongs to the mirror \"old\"");

    let names_it = "is copied by the mirror \"old\"";
    let writer = Producer::builder(here).create_topics(true).build().unwrap();
    fails(async { writer.send(Record::new(TOPIC)).await?.await }.await, ErrorCode::NotAllowed, names_it);
    fails(here.delete_records(TOPIC, 0, 1).await, ErrorCode::NotAllowed, names_it);
    fails(here.add_partitions(TOPIC, 2).await, ErrorCode::NotAllowed, names_it);
    fails(here.alter_configs(on_topic().set("retention.ms", "1")).await, ErrorCode::NotAllowed, names_it);
    here.alter_configs(on_topic().set("min.insync.replicas", "1")).await.unwrap();
    let mut wire = Wire::connect(&sites.cluster.bootstrap()).await;
    let future = by_name("orders-eu");
    let asked = wire.call(12, &future.metadata().with_allow_auto_topic_creation(true)).await;
    assert_ne!(asked.topics[0].error_code, 0);
    fails(here.describe_topic("orders-eu").await, ErrorCode::UnknownTopic, "orders-eu");
    sites.is_copied(TOPIC).await;

    fails(here.delete_mirror(MIRROR, false).await, ErrorCode::ChangeRefused, "--delete-topics");
    here.delete_mirror(MIRROR, true).await.unwrap();
    assert_eq!((here.list_mirrors().await.unwrap(), here.list_topics().await.unwrap()), (vec![], vec![]));
}

#[tokio::test]
async fn a_reader_between_our_end_and_the_sources_waits_and_one_beyond_both_is_refused() {
    let sites = Sites::start(topic(1)).await;
    let Sites { there, here, .. } = &sites;
    send(there, 0..5, 1).await;
    sites.mirror().await;
    sites.is_copied(TOPIC).await;
    here.pause_mirror(MIRROR).await.unwrap();
    send(there, 5..20, 1).await;

    let mut wire = Wire::connect(&sites.cluster.bootstrap()).await;
    let topic = by_name(TOPIC);
    assert_eq!(topic.read(&mut wire, 0, 15).await.error_code, 0);
    let place = [(TopicPartition::new(TOPIC, 0), Seek::Offset(15))];
    let mut reader = Consumer::builder(here).start_from(StartFrom::Earliest).assign_at(place).await.unwrap();
    assert_eq!(offsets(here, TOPIC, OffsetSpec::Latest).await, Some(vec![5]));
    here.resume_mirror(MIRROR).await.unwrap();
    assert_eq!(sorted_numbers(&take(&mut reader, 5).await), [15, 16, 17, 18, 19]);
    let beyond = async || topic.read(&mut wire, 0, 21).await.error_code;
    eventually("a refusal", beyond, |code| *code == OffsetOutOfRange.code()).await;
}

#[tokio::test]
async fn a_source_that_is_down_is_retried_and_harms_no_other_topic() {
    let mut sites = Sites::start(topic(1)).await;
    send(&sites.there, 0..5, 1).await;
    sites.mirror().await;
    sites.is_copied(TOPIC).await;
    sites.source.kill(Node::Broker(1));
    has_problem(&sites.here, &format!("the source at {}", sites.source.bootstrap())).await;
    sites.cluster.restart(Node::Broker(1)).await;
    assert_eq!(sorted_numbers(&read_all(&sites.here, TOPIC).await), [0, 1, 2, 3, 4]);
    sites.here.create_topic(NewTopic::new("local")).await.unwrap();
    producer(&sites.here).send(Record::new("local").value("1")).await.unwrap().await.unwrap();

    sites.source.restart(Node::Broker(1)).await;
    send(&sites.there, 5..10, 1).await;
    sites.is_copied(TOPIC).await;
    status_until(&sites.here, |status| status.problems.is_empty()).await;
}

#[tokio::test]
async fn a_topic_that_is_created_again_stops_until_it_is_deleted_here() {
    let sites = Sites::start(topic(1)).await;
    let Sites { there, here, .. } = &sites;
    send(there, 0..5, 1).await;
    sites.mirror().await;
    sites.is_copied(TOPIC).await;
    there.delete_topic(TOPIC).await.unwrap();
    there.create_topic(topic(1)).await.unwrap();
    send(there, 100..120, 1).await;
    let status = status_until(here, |status| status.topics[0].state() == MirrorState::Stopped).await;
    assert!(status.problems[0].contains("deleted at the source and created again"), "{status:?}");
    assert_eq!(sorted_numbers(&read_all(here, TOPIC).await), [0, 1, 2, 3, 4]);
    fails(here.promote_mirror(Promotion::of(MIRROR)).await, ErrorCode::ChangeRefused, "has stopped");

    here.delete_topic(TOPIC).await.unwrap();
    sites.is_copied(TOPIC).await;
}

#[tokio::test]
async fn a_source_that_has_lost_records_and_written_others_stops_the_copy() {
    let mut sites = Sites::start(topic(1)).await;
    let nodes = [Node::Broker(1), Node::Metadata(1)];
    let copy = |cluster: &Cluster, from: &str, to: &str| {
        for dir in nodes.map(|node| cluster.data_dir(node)) {
            let _ = std::fs::remove_dir_all(dir.with_extension(to));
            let mut copy = std::process::Command::new("cp");
            assert!(
                copy.arg("-a")
                    .arg(dir.with_extension(from))
                    .arg(dir.with_extension(to))
                    .status()
                    .unwrap()
                    .success()
            );
        }
    };
    send(&sites.there, 0..5, 1).await;
    sites.source.nodes().into_iter().for_each(|node| sites.source.kill(node));
    copy(&sites.source, "", "saved");
    sites.source.start_all().await;
    send(&sites.there, 5..10, 1).await;
    sites.mirror().await;
    sites.is_copied(TOPIC).await;

    sites.here.pause_mirror(MIRROR).await.unwrap();
    sites.source.nodes().into_iter().for_each(|node| sites.source.kill(node));
    copy(&sites.source, "saved", "");
    sites.source.start_all().await;
    // The same offsets in a batch of the same shape, and then more.
    let there = sites.source.client().await;
    send(&there, 105..110, 1).await;
    send(&there, 110..115, 1).await;
    sites.here.resume_mirror(MIRROR).await.unwrap();
    let status = status_until(&sites.here, |status| status.topics[0].state() == MirrorState::Stopped).await;
    assert!(status.problems[0].contains("has diverged"), "{status:?}");
    assert_eq!(sorted_numbers(&read_all(&sites.here, TOPIC).await), Vec::from_iter(0..10));
}

#[tokio::test]
async fn records_that_the_source_deletes_before_they_are_copied_are_reported_to_lanes_too_after_a_restart() {
    let mut sites = Sites::start(topic(1)).await;
    let Sites { there, here, .. } = &sites;
    send(there, 0..5, 1).await;
    sites.mirror().await;
    create_lanes(here, LANES, 2).await;
    sites.is_copied(TOPIC).await;
    here.pause_mirror(MIRROR).await.unwrap();
    let paused = here.mirror_status(MIRROR).await.unwrap().topics.remove(0);
    assert_eq!((paused.caught_up, paused.lag_records), (false, None));
    send(there, 5..10, 1).await;
    send(there, 10..15, 1).await;
    there.delete_records(TOPIC, 0, 10).await.unwrap();
    here.resume_mirror(MIRROR).await.unwrap();
    sites.is_copied(TOPIC).await;
    let loss = "the source deleted offsets 5 to 9 of orders-0 before they were copied";
    has_problem(here, loss).await;

    sites.cluster.restart(Node::Broker(1)).await;
    has_problem(&sites.here, loss).await;
    let mut wire = Wire::connect(&sites.cluster.bootstrap()).await;
    for topic in [TOPIC, LANES].map(by_name) {
        let read = async || topic.read(&mut wire, 0, 5).await.error_code;
        eventually("a refusal", read, |code| *code == OffsetOutOfRange.code()).await;
    }
}
