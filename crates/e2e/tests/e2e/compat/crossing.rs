//! Records come back as they were sent, and records and groups cross between Kafka's clients and our SDKs.

use std::sync::Arc;

use anabranch_producer::{Compression, Producer};
use anabranch_testkit::eventually;

use super::driver::{Driver, EARLIEST, received};
use super::libraries::{Client, Library};
use super::record::Record;
use super::stage::Stage;
use crate::support::{Member, Target, from_start, read_all, sorted_numbers, stable, take};

cases! {
    records_come_back_unchanged_with_each_codec:
        kafka_python_old kafka_python kafkajs confluent kcat java3 java4 spring franz_go sarama;
    records_cross_to_and_from_our_sdks_unchanged:
        kafka_python_old kafka_python kafkajs confluent kcat java3 java4 spring franz_go sarama;
    a_group_stops_on_one_protocol_and_resumes_on_the_other:
        kafka_python_old kafka_python kafkajs confluent confluent_kip848 kcat java3 java4_kip848
        franz_go_cooperative franz_go_kip848 sarama;
    a_group_is_shared_with_a_native_member: confluent_kip848 java4_kip848 franz_go_kip848;
}

/// In the order of their numbers in Kafka's format.
const CODECS: [(&str, Compression); 5] = [
    ("none", Compression::None),
    ("gzip", Compression::Gzip),
    ("snappy", Compression::Snappy),
    ("lz4", Compression::Lz4),
    ("zstd", Compression::Zstd),
];

/// KafkaJS needs other packages for the rest, and kafka-python 2.0.2 fetches at a version too old for zstd.
fn codecs(library: Library) -> &'static [(&'static str, Compression)] {
    match library {
        Library::KafkaJs => &CODECS[..2],
        Library::KafkaPythonOld => &CODECS[..4],
        _ => &CODECS,
    }
}

fn samples() -> Vec<Record> {
    let text = Some("zoë".as_bytes());
    let empty = Some(&[][..]);
    let binary = Vec::from_iter(0..=u8::MAX);
    let with_headers = |headers: &[(&str, Option<&[u8]>)]| Record {
        headers: headers.iter().map(|(name, value)| ((*name).to_owned(), value.map(Vec::from))).collect(),
        ..Record::new(text, text)
    };
    let mut samples = vec![
        // Clients send a batch as it is unless compression shrinks it.
        Record::new(text, Some("compressible ".repeat(500).as_bytes())),
        Record::new(None, text),
        Record::new(text, None),
        Record::new(None, None),
        Record::new(empty, text),
        Record::new(text, empty),
        Record::new(empty, empty),
        Record::new(Some(&binary), Some(&binary)),
        with_headers(&[("twice", text), ("twice", Some(&binary)), ("empty", empty)]),
        with_headers(&[("null", None)]),
    ];
    for (index, sample) in (0..).zip(&mut samples) {
        sample.partition = Some(0);
        sample.timestamp_ms -= index % 3 * 1000;
    }
    samples
}

/// The samples that a library's producer takes.
fn writable(library: Library) -> Vec<Record> {
    let mut samples = samples();
    let has_no_null_header = |sample: &Record| sample.headers.iter().all(|(_, value)| value.is_some());
    match library {
        Library::KafkaJs => samples.retain(has_no_null_header),
        Library::Kcat => samples.truncate(3),
        Library::KafkaPythonOld | Library::KafkaPython => samples
            .retain(|sample| (sample.key.is_some() || sample.value.is_some()) && has_no_null_header(sample)),
        _ => {}
    }
    samples
}

fn assert_same(library: Library, found: Vec<(i64, Record)>, sent: &[Record]) {
    assert_eq!(found.len(), sent.len());
    for ((offset, mut found), (expected_offset, sent)) in found.into_iter().zip((0..).zip(sent)) {
        if library == Library::Kcat {
            // It cannot be given a timestamp.
            found.timestamp_ms = sent.timestamp_ms;
        }
        assert_eq!((offset, &found), (expected_offset, sent));
    }
}

/// Has the client send its samples with each of its codecs, and returns all that it sent.
async fn send_with_each_codec(stage: &Stage, driver: &Arc<Driver>, library: Library) -> Vec<Record> {
    let mut sent = Vec::new();
    for (number, (name, _)) in (0..).zip(codecs(library)) {
        let property = format!("compression.type={name}");
        let samples = writable(library);
        let producer = driver.producer(&[property.as_str()][..usize::from(number != 0)]).await;
        let before = stage.stored_codecs().await.len();
        producer.send(&stage.topic, &samples).await;
        producer.close().await;
        // A client that doubts the server's support stops compressing in silence. One that defaults to acks=1 is
        // answered before its batch can be read.
        let is_used = |stored: &Vec<u8>| number == 0 || stored[before..].contains(&number);
        anabranch_testkit::eventually(
            &format!("a batch in {name}"),
            async || stage.stored_codecs().await,
            is_used,
        )
        .await;
        sent.extend(samples);
    }
    sent
}

async fn records_come_back_unchanged_with_each_codec(client: Client) {
    let stage = Stage::with_topic(1).await;
    let driver = stage.driver(client);
    let sent = send_with_each_codec(&stage, &driver, client.library).await;
    let consumer = driver.subscribe(&stage.topic, &stage.group, &[EARLIEST]).await;
    assert_same(client.library, consumer.records(sent.len()).await, &sent);
}

async fn on_anabranch(partitions: i32) -> (Stage, anabranch_client::Client) {
    let stage = Stage::on(Target::anabranch(1).await).create_topic(partitions).await;
    let native = stage.target.cluster().unwrap().client().await;
    (stage, native)
}

async fn records_cross_to_and_from_our_sdks_unchanged(client: Client) {
    let (stage, native) = on_anabranch(1).await;
    let driver = stage.driver(client);
    let mut sent = send_with_each_codec(&stage, &driver, client.library).await;
    let from_native =
        |record: &anabranch_consumer::Record| Record {
            partition: Some(record.partition()),
            timestamp_ms: record.timestamp_ms(),
            headers: Vec::from_iter(record.headers().map(|header| {
                (str::from_utf8(header.name).unwrap().to_owned(), header.value.map(Vec::from))
            })),
            ..Record::new(record.key(), record.value())
        };
    let read = read_all(&native, &stage.topic).await;
    assert_same(
        client.library,
        read.iter().map(|record| (record.offset(), from_native(record))).collect(),
        &sent,
    );

    for (_, compression) in codecs(client.library) {
        let producer = Producer::builder(&native).compression(*compression).build().unwrap();
        for sample in samples() {
            producer.send(to_native(&stage.topic, &sample)).await.unwrap();
            sent.push(sample);
        }
        producer.close().await.unwrap();
    }
    let consumer = driver.subscribe(&stage.topic, &stage.group, &[EARLIEST]).await;
    assert_same(client.library, consumer.records(sent.len()).await, &sent);
}

fn to_native<'a>(topic: &'a str, sample: &'a Record) -> anabranch_producer::Record<'a> {
    let record = anabranch_producer::Record::new(topic).timestamp_ms(sample.timestamp_ms);
    let record = sample.key.iter().fold(record, |record, key| record.key(key));
    let record = sample.value.iter().fold(record, |record, value| record.value(value));
    sample.headers.iter().fold(record, |record, (name, value)| match value {
        Some(value) => record.header(name, value),
        None => record.null_header(name),
    })
}

async fn a_group_stops_on_one_protocol_and_resumes_on_the_other(client: Client) {
    let (stage, native) = on_anabranch(2).await;
    let driver = stage.driver(client);
    let producer = driver.producer(&[]).await;
    for turn in 0..4 {
        let numbers = turn * 10..turn * 10 + 10;
        let end = i64::from(turn) * 5 + 5;
        producer.send(&stage.topic, &Record::numbered(numbers.clone(), 2)).await;
        if turn % 2 == 0 {
            let consumer = driver.subscribe(&stage.topic, &stage.group, &[EARLIEST]).await;
            assert_eq!(received(&[&consumer], 10).await, Vec::from_iter(numbers));
            stage.has_committed(&[end, end]).await;
            consumer.close().await;
            let members = async || native.describe_group(&stage.group).await.unwrap().members;
            eventually("the member to leave", members, Vec::is_empty).await;
        } else {
            let mut consumer = from_start(&native, &stage.group).subscribe([&stage.topic]).await.unwrap();
            assert_eq!(sorted_numbers(&take(&mut consumer, 10).await), Vec::from_iter(numbers));
            consumer.close().await.unwrap();
        }
    }
}

async fn a_group_is_shared_with_a_native_member(client: Client) {
    let (stage, native) = on_anabranch(2).await;
    let driver = stage.driver(client);
    let ours = Member::run(from_start(&native, &stage.group).subscribe([&stage.topic]).await.unwrap());
    let theirs = driver.subscribe(&stage.topic, &stage.group, &[EARLIEST]).await;
    stable(&native, &stage.group, &[1, 1]).await;
    let producer = driver.producer(&[]).await;
    producer.send(&stage.topic, &Record::numbered(0..10, 2)).await;
    crate::support::received(&[&ours], 5).await;
    let mut numbers = sorted_numbers(&ours.leave().await);

    producer.send(&stage.topic, &Record::numbered(10..20, 2)).await;
    numbers.extend(received(&[&theirs], 15).await);
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..20));
}
