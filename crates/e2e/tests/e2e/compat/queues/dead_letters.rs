//! Dead-letter topics (KIP-1191).

use super::member::{Delivery, Kind};
use super::{GROUP_RESOURCE, Queue, TOPIC_RESOURCE, work};
use crate::compat::driver::EARLIEST;
use crate::compat::libraries::Client;
use crate::compat::record::Record;

const REJECTED: &str = "Offset rejected by client.";
const EXHAUSTED: &str = "Offset delivery count exceeded the threshold.";

/// Has record 0 accepted, 1 rejected and 2 released until the limit, and returns the letters in that order.
async fn letters(queue: &Queue, copies: bool) -> Vec<Record> {
    let topic = format!("dlq.{}", queue.stage.topic);
    queue.stage.create(&topic, 1, 1).await;
    queue.configure(TOPIC_RESOURCE, &topic, &["errors.deadletterqueue.group.enable=true"]).await;
    let configs = [
        &format!("errors.deadletterqueue.topic.name={topic}"),
        &format!("errors.deadletterqueue.copy.record.enable={copies}"),
        "share.delivery.count.limit=2",
    ];
    queue.configure(GROUP_RESOURCE, &queue.stage.group, &configs).await;

    let mut records = Record::numbered(0..3, 1);
    for record in &mut records {
        record.key = Some(b"key".to_vec());
        record.headers.push(("trace".to_owned(), Some(b"abc".to_vec())));
    }
    queue.send(&records).await;
    let member = queue.join().await;
    let decide =
        |delivery: &Delivery| [Kind::Accept, Kind::Reject, Kind::Release][delivery.number() as usize];
    work(&[&member], 4, decide).await;
    queue.is_drained(&[&member]).await;

    let reader = queue.java.assign(&topic, 0, &[EARLIEST]).await;
    let mut letters: Vec<_> = reader.records(2).await.into_iter().map(|(_, letter)| letter).collect();
    letters.sort_by(|a, b| a.headers.cmp(&b.headers));
    letters
}

fn headers(queue: &Queue, offset: &str, count: &str, message: &str) -> Vec<(String, Option<Vec<u8>>)> {
    let headers = [
        ("topic", queue.stage.topic.as_str()),
        ("partition", "0"),
        ("offset", offset),
        ("group", &queue.stage.group),
        ("delivery.count", count),
        ("message", message),
    ];
    headers.map(|(name, value)| (format!("__dlq.errors.{name}"), Some(value.into()))).into()
}

async fn a_letter_says_where_the_record_is(client: Client) {
    let queue = Queue::start(client, &[]).await;
    let letters = letters(&queue, false).await;
    let found: Vec<_> =
        letters.into_iter().map(|letter| (letter.key, letter.value, letter.headers)).collect();
    let rejected = (None, None, headers(&queue, "1", "1", REJECTED));
    let exhausted = (None, None, headers(&queue, "2", "2", EXHAUSTED));
    assert_eq!(found, [rejected, exhausted]);
}

async fn a_letter_can_hold_a_copy(client: Client) {
    let queue = Queue::start(client, &[]).await;
    let letters = letters(&queue, true).await;
    assert_eq!(Vec::from_iter(letters.iter().map(Record::number)), [1, 2]);
    assert_eq!(letters[0].key.as_deref(), Some(&b"key"[..]));

    let mut expected = headers(&queue, "1", "1", REJECTED);
    // Kafka leaves the record's own headers out.
    if !queue.stage.target.is_kafka() {
        expected.insert(0, ("trace".to_owned(), Some(b"abc".to_vec())));
    }
    assert_eq!(letters[0].headers, expected);
}

cases! {
    a_letter_says_where_the_record_is: java4 spring franz_go confluent;
    a_letter_can_hold_a_copy: java4;
}
