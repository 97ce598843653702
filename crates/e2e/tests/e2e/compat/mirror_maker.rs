//! MirrorMaker 2 in both directions, with the settings that docs/start/migrating.md gives for the way back.

use std::ops::Range;

use anabranch_testkit::eventually;
use tempfile::TempDir;

use super::driver::{COMMITTED, UNCOMMITTED, received};
use super::libraries::Client;
use super::program;
use super::record::Record;
use super::stage::Stage;
use super::tools::tool;
use crate::support::Target;

const FILE: &str = include_str!("../../../../../docs/examples/mirror-maker.properties");
const PARTITIONS: i32 = 2;

/// The file, with the addresses and names that a user would put in.
fn properties(from: &Stage, to: &Stage) -> String {
    let ours = [
        ("anabranch:9092", from.target.bootstrap()),
        ("kafka:9092", to.target.bootstrap()),
        ("orders", from.topic.clone()),
        ("billing", format!("{}, {}", from.group, lagging(from))),
    ];
    ours.iter().fold(FILE.to_owned(), |file, (theirs, ours)| {
        assert_eq!(file.matches(theirs).count(), 1, "{theirs} in the file");
        file.replace(theirs, ours)
    })
}

/// A second group, whose offsets are in the middle of the log when the mirror starts.
fn lagging(stage: &Stage) -> String {
    format!("{}-lagging", stage.group)
}

/// MirrorMaker may give it an earlier offset or none, so it may repeat records.
async fn lagging_group_misses_none(stage: &Stage, unread: Range<i32>) {
    let properties = [&COMMITTED[..], &["enable.auto.commit=false"]].concat();
    let member = stage.driver(Client::franz_go()).subscribe(&stage.topic, &lagging(stage), &properties).await;
    let has_all = |numbers: &Vec<i32>| unread.clone().all(|number| numbers.contains(&number));
    eventually("the unread records", async || member.numbers(), has_all).await;
    member.close().await;
}

async fn put_lagging_group_at(stage: &Stage, offset: i64) {
    let group = lagging(stage);
    let topic = &stage.topic;
    let reset = format!("--reset-offsets --group {group} --topic {topic} --to-offset {offset} --execute");
    tool(stage, &format!("groups {reset}")).await;
}

fn records(numbers: Range<i32>) -> Vec<Record> {
    let complete = |record: Record| Record {
        key: record.value.clone(),
        headers: vec![("origin".to_owned(), Some(b"test".to_vec()))],
        ..record
    };
    Record::numbered(numbers, PARTITIONS).into_iter().map(complete).collect()
}

async fn write(stage: &Stage, records: &[Record]) {
    stage.driver(Client::franz_go()).producer(&[]).await.send(&stage.topic, records).await;
}

/// A member of the group gets just these, and commits. One that had no offsets would start from the beginning.
async fn group_reads(stage: &Stage, numbers: Range<i32>) {
    let properties = [&COMMITTED[..], &["enable.auto.commit=false"]].concat();
    let member = stage.driver(Client::franz_go()).subscribe(&stage.topic, &stage.group, &properties).await;
    assert_eq!(received(&[&member], numbers.len()).await, Vec::from_iter(numbers));
    member.call("commit", &[]).await;
    member.close().await;
}

/// Mirrors the first `read` of `all`, which the group has read, and then the rest, which are written meanwhile.
async fn mirror(from: &Stage, to: &Stage, all: &[Record], read: usize) {
    let dir = TempDir::new().unwrap();
    let class = "org.apache.kafka.connect.mirror.MirrorMaker";
    let _mirror = program::start("connect", class, dir.path(), "mirror", &properties(from, to), &[]);
    to.has_partitions(PARTITIONS as usize).await;
    to.has_committed(&[read as i64 / i64::from(PARTITIONS); PARTITIONS as usize]).await;
    write(from, &all[read..]).await;

    let copy =
        to.driver(Client::franz_go()).subscribe(&to.topic, &to.target.name("check"), &UNCOMMITTED).await;
    received(&[&copy], all.len()).await;
    let mut copied = Vec::from_iter(copy.seen().records.into_iter().map(|(_, record)| record));
    copied.sort_by_key(Record::number);
    assert_eq!(copied, all);
}

/// It needs both systems, so it ignores `TEST_AGAINST`.
#[tokio::test]
#[ignore = "`make test-compat` runs it afterwards, alone"]
async fn a_topic_and_a_half_read_group_move_from_kafka_and_back() {
    let (kafka, ours) = tokio::join!(Target::kafka(1), Target::anabranch(1));
    let kafka = &Stage::on(kafka);
    let Stage { topic, group, .. } = kafka;
    let ours = &Stage { target: ours, topic: topic.clone(), group: group.clone() };
    let configs = "--config retention.ms=86400000 --config compression.type=lz4";
    tool(kafka, &format!("topics --create --topic {topic} --partitions {PARTITIONS} {configs}")).await;
    kafka.has_partitions(PARTITIONS as usize).await;

    // Aborted records must stay behind. They also make the offsets differ, so an untranslated one would skip records.
    let id = format!("transactional.id={}", kafka.target.name("writer"));
    let aborter = kafka.driver(Client::franz_go()).producer(&[&id]).await;
    aborter.begin_with(topic, &records(1000..1040)).await;
    aborter.call("abort", &[]).await;
    let all = records(0..300);
    write(kafka, &all[..100]).await;
    group_reads(kafka, 0..100).await;
    // In each partition that is after 20 aborted records, their marker, and 25 records.
    put_lagging_group_at(kafka, 46).await;

    mirror(kafka, ours, &all[..200], 100).await;
    let described = tool(ours, &format!("topics --describe --topic {topic}")).await;
    assert!(
        described.contains("retention.ms=86400000") && described.contains("compression.type=lz4"),
        "{described}"
    );
    group_reads(ours, 100..200).await;
    lagging_group_misses_none(ours, 50..200).await;
    put_lagging_group_at(ours, 60).await;

    tool(kafka, &format!("topics --delete --topic {topic}")).await;
    kafka.has_partitions(0).await;
    kafka.has_committed(&[]).await;
    mirror(ours, kafka, &all, 200).await;
    group_reads(kafka, 200..300).await;
    lagging_group_misses_none(kafka, 120..300).await;
}
