//! Browsing, searching, producing and redriving records.

use anabranch_client::{Client, NewTopic};
use anabranch_consumer::DeadLetter;
use anabranch_producer::{Producer, Record};
use anabranch_testkit::{Node, eventually};

use super::{Reply, Visitor, console};
use crate::support::*;

/// The values on a page, and on all those that follow it.
async fn values(visitor: &Visitor, path: &str) -> Vec<i32> {
    let mut values = Vec::new();
    let mut next = Some(path.to_owned());
    while let Some(path) = next {
        let page = visitor.get(&path).await;
        let found = page.says(200, "Records").all("<pre class=\"text\">\n", "</pre>");
        assert!(found.len() <= 50);
        values.extend(found.iter().map(|value| value.parse::<i32>().unwrap()));
        next = page.next();
    }
    values
}

#[tokio::test]
async fn pages_hold_each_record_once_in_either_direction_under_any_filter() {
    let (cluster, client) = with_topic(3).await;
    client.create_topic(NewTopic::new("lanes.orders").lanes_of(TOPIC, 4)).await.unwrap();
    let producer = producer(&client);
    for number in 0..400 {
        let key = format!("k{}", number % 7);
        let value = number.to_string();
        let record = Record::new(TOPIC).key(&key).value(&value).timestamp_ms(1000 * i64::from(number));
        let record = if number % 2 == 0 { record.header("even", &value) } else { record };
        // One partition is much longer than the others.
        producer.send(record.partition((number % 10).min(2))).await.unwrap();
    }
    producer.close().await.unwrap();
    let (_console, visitor) = console(&cluster, &[]).await;
    let orders = async |query: &str| values(&visitor, &format!("/topics/orders/records?{query}")).await;

    assert_eq!(orders("from=oldest").await, Vec::from_iter(0..400));
    assert_eq!(orders("").await, Vec::from_iter((0..400).rev()));
    assert_eq!(orders("from=time&at=1970-01-01+00:05").await, Vec::from_iter(300..400));
    assert_eq!(orders("from=offset&at=38&partition=1").await, [381, 391]);
    let sorted = |mut values: Vec<i32>| {
        values.sort_unstable();
        values
    };
    type Passes = fn(&i32) -> bool;
    let filters: [(_, Passes); 5] = [
        ("key=k3", |number| number % 7 == 3),
        ("key=k", |_| false),
        ("text=39", |number| number.to_string().contains("39")),
        ("header=even", |number| number % 2 == 0),
        ("header=even%3D11&key=k0", |number| number % 14 == 0 && number.to_string().contains("11")),
    ];
    for (filter, passes) in filters {
        for from in ["newest", "oldest"] {
            let found = sorted(orders(&format!("from={from}&{filter}")).await);
            assert_eq!(found, Vec::from_iter((0..400).filter(passes)), "{from} {filter}");
        }
    }
    assert_eq!(sorted(values(&visitor, "/topics/lanes.orders/records").await), Vec::from_iter(0..400));
}

#[tokio::test]
async fn what_is_produced_is_stored_as_typed_and_shown_as_json_or_hex() {
    let (cluster, client) = with_topic(1).await;
    let (_console, visitor) = console(&cluster, &[]).await;
    let path = "/topics/orders/produce";
    visitor.post(path, &[("key", "ké"), ("value", "{\"a\":\r\n[1]}"), ("headers", "h=a=b\r\nh=")]).await;
    visitor.post(path, &[("value", "00 Ff41"), ("encoding", "hex")]).await;
    visitor.post(path, &[("encoding", "null")]).await;
    let records = read_all(&client, TOPIC).await;
    let stored = Vec::from_iter(records.iter().map(|record| (record.key(), record.value())));
    let json = (Some("ké".as_bytes()), Some(&b"{\"a\":\n[1]}"[..]));
    assert_eq!(stored, [json, (None, Some(b"\0\xffA")), (None, None)]);
    assert!(records[0].headers().map(|header| header.value.unwrap()).eq([&b"a=b"[..], b""]));

    let shown = visitor.get("/topics/orders/records/0/0").await.all("<pre class=\"JSON\">\n", "</pre>");
    assert_eq!(shown, ["{\n  \"a\": [\n    1\n  ]\n}"]);
    let download = visitor.get("/topics/orders/records/0/0/value").await;
    assert_eq!(download.header("content-disposition"), "attachment; filename=\"orders-0-0.bin\"");
    assert_eq!(download.body, "{\"a\":\n[1]}");
    visitor.get("/topics/orders/records?text=%22a%22:+[++++1").await.says(200, "Partition 0, offset 0");
    visitor.get("/topics/orders/records?text=%22a+%22:+[").await.says(200, "No record matches");
    visitor.get("/topics/orders/records/0/1").await.says(200, "000000 00 ff 41 ..A");
    visitor.get("/topics/orders/records/0/2").await.says(200, "Key null Value null");
}

/// Each has its origin and a number, and no key.
pub(super) async fn write_letters(client: &Client, letters: &[(&str, i32)]) {
    let producer = producer(client);
    for (origin, number) in letters {
        let value = number.to_string();
        let letter = Record::new("dead").value(&value).header(DeadLetter::TOPIC_HEADER, origin);
        let letter = letter.header(DeadLetter::PARTITION_HEADER, "0").header(DeadLetter::OFFSET_HEADER, "0");
        producer.send(letter).await.unwrap();
    }
    producer.close().await.unwrap();
}

const REDRIVE: &str = "/topics/dead/redrive";

async fn redrive(visitor: &Visitor, preview: &Reply) -> Reply {
    visitor.submit(preview, REDRIVE, &[("confirm", &preview.confirmation()), ("skip", "yes")]).await
}

#[tokio::test]
async fn a_redrive_sends_what_its_preview_counted_or_nothing() {
    let (cluster, client) = with_topic(1).await;
    write_letters(&client, &[("gone", 1), (TOPIC, 2), (TOPIC, 3)]).await;
    let (_console, visitor) = console(&cluster, &[]).await;
    visitor.get("/topics/dead/records").await.says(200, "This topic has dead letters");
    let preview = visitor.get(REDRIVE).await;
    let other_tab = visitor.get(REDRIVE).await;
    preview.says(200, "orders-0 2").says(200, "gone-0, which does not exist").says(200, "Pass over 1 record");
    assert!(preview.body.contains("href=\"/topics/dead/records/0/0\""));
    visitor.post(REDRIVE, &[("skip", "yes")]).await.says(400, "Nothing was changed");
    let unticked = visitor.post(REDRIVE, &[("confirm", &preview.confirmation())]).await;
    unticked.says(400, "gone-0, which does not exist");
    assert!(read_all(&client, TOPIC).await.is_empty());

    write_letters(&client, &[("later", 4), (TOPIC, 5)]).await;
    redrive(&visitor, &preview).await.says(200, "Sent 2 dead letters").says(200, "passed over 1 record");
    let fresh = redrive(&visitor, &other_tab).await;
    fresh.says(409, "Nothing was sent").says(409, "orders-0 1").says(409, "Pass over 1 record");
    client.create_topic(NewTopic::new("later")).await.unwrap();
    redrive(&visitor, &fresh).await.says(409, "Nothing was sent").says(409, "2 dead letters to send back");
    assert_eq!(sorted_numbers(&read_all(&client, TOPIC).await), [2, 3]);
}

#[tokio::test]
async fn a_letter_that_is_refused_is_shown_and_can_be_passed_over() {
    let (cluster, client) = with_topic(1).await;
    client.create_topic(NewTopic::new("keyed").config("cleanup.policy", "compact")).await.unwrap();
    write_letters(&client, &[(TOPIC, 0), ("keyed", 1), (TOPIC, 2)]).await;
    let (_console, visitor) = console(&cluster, &[]).await;
    let stopped = redrive(&visitor, &visitor.get(REDRIVE).await).await;
    stopped.says(400, "Sent 2 dead letters").says(400, "The letter at dead-0 offset 1 cannot be sent");
    assert!(stopped.body.contains("href=\"/topics/dead/records/0/1\""));

    let preview = visitor
        .get(
            &stopped
                .all("<a class=\"button\" href=\"", "\"")
                .into_iter()
                .find(|link| link.contains("pass="))
                .unwrap(),
        )
        .await;
    redrive(&visitor, &preview).await.says(200, "Sent 0 dead letters").says(200, "passed over 1 record");
    assert_eq!(committed(&client, "redrive.dead").await, [3]);
    assert_eq!(sorted_numbers(&read_all(&client, TOPIC).await), [0, 2]);
}

#[tokio::test]
async fn browsing_crosses_aborted_records_and_markers_and_stops_at_an_open_transaction() {
    let (cluster, client) = with_topic(1).await;
    let mut producer = Producer::builder(&client).transactional("teller").await.unwrap();
    for (numbers, commits) in [(0..2, true), (100..300, false), (2..4, true)] {
        let transaction = producer.begin().await.unwrap();
        for number in numbers {
            transaction.send(Record::new(TOPIC).value(&number.to_string())).await.unwrap();
        }
        // An abort drops what has not been written yet.
        transaction.send(Record::new(TOPIC).value("9")).await.unwrap().await.unwrap();
        if commits { transaction.commit().await } else { transaction.abort().await }.unwrap();
    }
    let open = producer.begin().await.unwrap();
    open.send(Record::new(TOPIC).value("500")).await.unwrap().await.unwrap();
    let (_console, visitor) = console(&cluster, &[]).await;
    assert_eq!(values(&visitor, "/topics/orders/records?from=oldest").await, [0, 1, 9, 2, 3, 9]);
    assert_eq!(values(&visitor, "/topics/orders/records").await, [9, 3, 2, 9, 1, 0]);
    visitor.get("/topics/orders/records/0/10").await.says(404, "no such record");
}

#[tokio::test]
async fn with_one_leader_down_the_other_partitions_can_be_browsed() {
    let (mut cluster, client) = start_with(cluster().brokers(2), topic(2).replication_factor(1)).await;
    send(&client, 0..10, 2).await;
    let partitions = client.describe_topic(TOPIC).await.unwrap().partitions;
    let whole = partitions.iter().find(|partition| partition.replicas == [1]).unwrap().index;
    let (_console, visitor) = console(&cluster, &["--request-timeout-ms", "2000"]).await;
    cluster.kill(Node::Broker(2));
    let all = "/topics/orders/records";
    let one = format!("/topics/orders/records?partition={whole}");
    let advice = |page: &String| page.contains("Not every partition can be read, so choose one");
    eventually("the advice", async || visitor.get(all).await.text(), advice).await;
    let shown = async || visitor.get(&one).await.all("<pre class=\"text\">", "</pre>").len();
    eventually("the records", shown, |count| *count == 5).await;
}

#[tokio::test]
async fn a_tail_that_is_outrun_shows_the_newest_and_counts_the_rest() {
    let (cluster, client) = with_topic(1).await;
    send(&client, 0..10, 1).await;
    let (_console, visitor) = console(&cluster, &[]).await;
    let next = visitor.get("/topics/orders/records?from=tail").await.all("data-tail=\"", "\"").remove(0);
    assert_eq!(values(&visitor, &next).await, [0; 0]);
    send(&client, 10..130, 1).await;
    assert_eq!(values(&visitor, &next).await, Vec::from_iter((80..130).rev()));
    assert_eq!(visitor.get(&next).await.all("data-left=\"", "\""), ["70"]);
}

#[tokio::test]
async fn a_search_from_the_newest_begins_with_the_newest_match_however_deep_it_lies() {
    let (cluster, client) = with_topic(2).await;
    let producer = producer(&client);
    for number in 0..1000 {
        let value = number.to_string();
        let key = if number <= 100 { "wanted" } else { "other" };
        let record = Record::new(TOPIC).key(key).value(&value).timestamp_ms(number);
        producer.send(record.partition((number >= 100).into())).await.unwrap();
    }
    producer.close().await.unwrap();
    let (_console, visitor) = console(&cluster, &[]).await;
    assert_eq!(values(&visitor, "/topics/orders/records?key=wanted").await, Vec::from_iter((0..=100).rev()));
}

#[tokio::test]
async fn a_search_goes_through_every_partition_of_a_large_topic() {
    let (cluster, client) = with_topic(3).await;
    client.create_topic(NewTopic::new("wide").lanes_of(TOPIC, 200)).await.unwrap();
    let producer = producer(&client);
    for number in 0..40 {
        let text = number.to_string();
        producer.send(Record::new(TOPIC).key(&text).value(&text)).await.unwrap();
    }
    producer.close().await.unwrap();
    let (_console, visitor) = console(&cluster, &[]).await;
    let mut found = values(&visitor, "/topics/wide/records?text=1").await;
    found.sort_unstable();
    assert_eq!(found, Vec::from_iter((0..40).filter(|number: &i32| number.to_string().contains('1'))));
    visitor.get("/topics/wide/records?from=tail").await.says(400, "choose one");
}

#[tokio::test]
async fn a_tail_says_so_when_its_topic_is_made_again() {
    let (cluster, client) = with_topic(1).await;
    let (_console, visitor) = console(&cluster, &[]).await;
    let next = visitor.get("/topics/orders/records?from=tail").await.all("data-tail=\"", "\"").remove(0);
    client.delete_topic(TOPIC).await.unwrap();
    client.create_topic(NewTopic::new(TOPIC)).await.unwrap();
    visitor.get(&next).await.says(409, "deleted and made again");
}
