//! `anabranch redrive`.

use anabranch_client::{ConfigChange, ConfigScope, NewTopic};
use anabranch_consumer::{Consumer, DeadLetter, HandlerError, StartFrom};
use anabranch_producer::{Producer, Record};
use anabranch_testkit::within_deadline;
use serde_json::{Value, json};

use crate::harness::{Cli, column};

/// `orders` with two partitions, and `dead` with one.
pub(crate) async fn start() -> Cli {
    let cli = Cli::start().await;
    cli.ok("topics --create --topic orders --partitions 2 --config retention.ms=-1").await;
    cli.ok("topics --create --topic dead --config retention.ms=-1").await;
    cli
}

pub(crate) async fn write(cli: &Cli, records: impl IntoIterator<Item = Record<'_>>) {
    let producer = Producer::builder(&cli.cluster.client().await).build().unwrap();
    for record in records {
        producer.send(record).await.unwrap();
    }
    producer.close().await.unwrap();
}

pub(crate) fn letter<'a>(topic: &str, partition: i32, value: &'a str) -> Record<'a> {
    (Record::new("dead").value(value).header(DeadLetter::TOPIC_HEADER, topic))
        .header(DeadLetter::PARTITION_HEADER, partition.to_string())
        .header(DeadLetter::OFFSET_HEADER, "0")
}

/// A partition of `orders`, without the offsets.
async fn orders(cli: &Cli, partition: i32) -> Vec<Value> {
    let printed =
        cli.read_all(&format!("--topic orders --partition {partition} --output json")).await.stdout();
    let parse = |line| {
        let mut record: Value = serde_json::from_str(line).unwrap();
        record["offset"].take();
        record
    };
    printed.lines().map(parse).collect()
}

async fn values(cli: &Cli) -> String {
    cli.read_all("--topic orders").await.stdout()
}

#[tokio::test]
async fn dead_letters_go_back_unchanged_to_their_partitions_and_only_once() {
    let cli = start().await;
    let record = |partition| Record::new("orders").partition(partition).timestamp_ms(1234);
    // No partitioner would put one key in both partitions.
    let records = [
        record(0).key("alice").value(b"\xff").header("trace", "7").null_header("trace"),
        record(0).key("alice"),
        record(1).key("alice").value(""),
    ];
    write(&cli, records).await;
    let originals = [orders(&cli, 0).await, orders(&cli, 1).await];
    let builder = Consumer::builder(&cli.cluster.client().await).start_from(StartFrom::Earliest);
    let consumer = builder.stop_at_end(true).assign_topic("orders").await.unwrap();
    let run = consumer.run(|_| async { Err(HandlerError::permanent("no")) }).dead_letter_topic("dead");
    within_deadline("the run", run.into_future()).await.unwrap();

    let ran = cli.run("redrive --topic dead").await;
    assert_eq!(column(&ran.stdout(), "PARTITION"), ["0", "1"]);
    assert_eq!(column(&ran.stdout(), "RECORDS"), ["2", "1"]);
    assert_eq!(ran.stderr(), "Sent 3 records back\n");
    assert_eq!(cli.describe("redrive.dead", "LAG").await, ["0"]);

    let again = cli.run("redrive --topic dead").await;
    assert_eq!((again.stdout(), again.stderr()), (String::new(), "Sent 0 records back\n".to_owned()));
    for (partition, original) in (0..).zip(originals) {
        assert_eq!(orders(&cli, partition).await, [original.clone(), original].concat());
    }
}

#[tokio::test]
async fn a_dry_run_shows_what_is_left_and_changes_nothing() {
    let cli = start().await;
    write(&cli, [letter("orders", 1, "a")]).await;
    let ran = cli.run("redrive --topic dead --dry-run").await;
    assert_eq!(ran.stdout(), "TOPIC   PARTITION  RECORDS\norders  1          1\n");
    assert_eq!(ran.stderr(), "Would send 1 record back\n");
    assert_eq!((values(&cli).await, cli.ok("groups --list").await), (String::new(), String::new()));

    cli.ok("redrive --topic dead").await;
    write(&cli, [letter("orders", 0, "b"), letter("orders", 0, "c")]).await;
    let way = json!({"topic": "orders", "partition": 0, "records": 2});
    assert_eq!(
        cli.run("redrive --topic dead --dry-run --output json").await.json(),
        json!({"topic": "dead", "group": "redrive.dead", "dry_run": true, "records": 2, "skipped": 0, "destinations": [way]})
    );
    assert_eq!(
        cli.run("redrive --topic dead --dry-run --group other --output json").await.json()["records"],
        3
    );
    assert_eq!(values(&cli).await, "a\n");
}

#[tokio::test]
async fn it_stops_at_a_record_without_an_origin_unless_told_to_skip() {
    let cli = start().await;
    let stray = Record::new("dead").value("stray");
    let lost = [letter("gone", 0, "x"), letter("orders", 2, "y"), letter("no such name", 0, "z")];
    write(&cli, [letter("orders", 0, "a"), stray].into_iter().chain(lost).chain([letter("orders", 0, "b")]))
        .await;
    for line in ["redrive --topic dead --dry-run", "redrive --topic dead", "redrive --topic dead"] {
        cli.run(line).await.fails_with(&["dead-0 offset 1", DeadLetter::TOPIC_HEADER, "--skip-invalid"]);
    }
    assert_eq!(values(&cli).await, "a\n");

    let ran = cli.run("redrive --topic dead --skip-invalid --output json").await;
    assert_eq!((&ran.json()["records"], &ran.json()["skipped"]), (&json!(1), &json!(4)));
    assert!(
        ran.stderr().contains("warning: dead-0 offset 2 came from gone-0, which does not exist"),
        "{ran:?}"
    );
    assert_eq!(values(&cli).await, "a\nb\n");
    assert_eq!(cli.ok("topics --list --exclude-internal").await, "dead\norders\n");
    cli.run("redrive --topic gone").await.fails_with(&["gone"]);
}

#[tokio::test]
async fn a_record_that_its_origin_refuses_is_left_for_the_next_run() {
    let cli = start().await;
    let client = cli.cluster.client().await;
    client.create_topic(NewTopic::new("keyed").config("cleanup.policy", "compact")).await.unwrap();
    write(&cli, [letter("orders", 0, "a"), letter("keyed", 0, "keyless")]).await;
    cli.run("redrive --topic dead").await.fails_with(&["cannot send dead-0 offset 1 to keyed-0"]);

    let change = ConfigChange::new(ConfigScope::Topic("keyed".into())).unset("cleanup.policy");
    client.alter_configs(change).await.unwrap();
    assert_eq!(column(&cli.ok("redrive --topic dead").await, "TOPIC"), ["keyed"]);
    assert_eq!(values(&cli).await, "a\n");
}

#[tokio::test]
async fn what_arrives_during_a_run_is_left_for_the_next() {
    const RECORDS: usize = 2500;
    let cli = start().await;
    // Each of these lands in the topic that is being read.
    write(&cli, (0..RECORDS).map(|_| letter("dead", 0, "again"))).await;
    assert_eq!(cli.run("redrive --topic dead --output json").await.json()["records"], RECORDS);
    assert_eq!(cli.describe("redrive.dead", "LAG").await, [RECORDS.to_string()]);
}

#[tokio::test]
async fn a_run_waits_for_the_member_that_has_the_partitions() {
    let cli = start().await;
    write(&cli, [letter("orders", 0, "a")]).await;
    let builder = Consumer::builder(&cli.cluster.client().await).group("redrive.dead").auto_commit(false);
    let earlier = builder.subscribe(["dead"]).await.unwrap();
    let mut redrive = cli.spawn("redrive --topic dead", "redrive.log");
    redrive.wait_for_line("waiting for another run").await;
    earlier.abandon().await.unwrap();
    assert!(redrive.wait().await.success());
    assert_eq!(values(&cli).await, "a\n");
}

#[tokio::test]
async fn an_old_record_from_a_lane_that_is_gone_comes_back_to_its_source_and_stays() {
    let cli = start().await;
    cli.ok("topics --create --topic lanes.orders --lanes-of orders --lanes 4").await;
    write(&cli, [Record::new("orders").partition(1).value("x").timestamp_ms(1234)]).await;
    let client = cli.cluster.client().await;
    let fail_into = async |topic| {
        let builder = Consumer::builder(&client).start_from(StartFrom::Earliest).stop_at_end(true);
        let consumer = builder.assign_topic("lanes.orders").await.unwrap();
        let run = consumer.run(|_| async { Err(HandlerError::permanent("no")) }).dead_letter_topic(topic);
        within_deadline("the run", run.into_future()).await.map_err(|error| error.to_string())
    };
    assert!(fail_into("lanes.orders").await.unwrap_err().contains("is a lane topic"));
    assert!(fail_into("orders").await.unwrap_err().contains("in the dead-letter topic already"));
    // It is created with a week's retention, and the record is decades old.
    fail_into("fresh").await.unwrap();
    cli.ok("topics --delete --topic lanes.orders").await;
    cli.ok("configs --alter --topic orders --delete-config retention.ms").await;

    assert_eq!(column(&cli.ok("redrive --topic fresh").await, "PARTITION"), ["1"]);
    let sent = orders(&cli, 1).await.pop().unwrap();
    assert!(sent["value"] == "x" && sent["timestamp_ms"].as_i64() > Some(1 << 40), "{sent}");
}
