//! `anabranch consume --share`, and `anabranch redrive` with a share group's dead letters.

use std::fs::File;
use std::process::Stdio;

use anabranch_producer::Record;
use anabranch_testkit::eventually;
use serde_json::{Value, json};

use crate::harness::{Cli, finish};
use crate::redrive::write;

const SHARE: &str = "consume --share --topic jobs --group workers";

/// `jobs`, and a group that reads it from the start and has its dead letters in `dlq.jobs`.
async fn start(copies: bool) -> Cli {
    let cli = Cli::start().await;
    cli.ok("topics --create --topic jobs --partitions 1 --config retention.ms=-1").await;
    cli.ok(
        "topics --create --topic dlq.jobs --partitions 1 --config errors.deadletterqueue.group.enable=true",
    )
    .await;
    cli.ok(&format!(
        "configs --alter --group workers --add-config share.auto.offset.reset=earliest,\
         errors.deadletterqueue.topic.name=dlq.jobs,errors.deadletterqueue.copy.record.enable={copies}"
    ))
    .await;
    cli
}

async fn records(cli: &Cli, topic: &str) -> Vec<Value> {
    let printed = cli.read_all(&format!("--topic {topic} --output json")).await.stdout();
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Writes three records, and rejects each in turn.
async fn reject_three(cli: &Cli) {
    let record = || Record::new("jobs").timestamp_ms(1234);
    write(cli, [record().key("a").value("0").header("trace", "7"), record().value("1"), record().key("c")])
        .await;
    for count in 1..=3 {
        cli.ok(&format!("{SHARE} --reject --max-messages 1")).await;
        eventually("a letter", async || records(cli, "dlq.jobs").await.len(), |found| *found == count).await;
    }
}

fn contents(records: &[Value]) -> Vec<Value> {
    records.iter().map(|record| json!([record["key"], record["value"], record["headers"]])).collect()
}

#[tokio::test]
async fn what_is_printed_is_accepted_and_the_rest_is_left_untried() {
    let cli = start(false).await;
    cli.produce("a\nb\nc\nd\n", "--topic jobs").await;
    let with_count = format!("{SHARE} --property print.delivery=true --max-messages");
    let ran = cli.run(&format!("{with_count} 2")).await;
    assert_eq!(ran.stdout(), "Delivery:1\ta\nDelivery:1\tb\n");
    assert_eq!(ran.stderr(), "Processed a total of 2 messages\n");

    assert_eq!(cli.ok(&format!("{with_count} 1 --release")).await, "Delivery:1\tc\n");
    let again = cli.run(&format!("{SHARE} --max-messages 1 --output json")).await.json();
    assert_eq!([&again["value"], &again["delivery_count"]], [&json!("c"), &json!(2)]);
    assert_eq!(cli.ok(&format!("{with_count} 1")).await, "Delivery:1\td\n");
}

#[tokio::test]
async fn a_record_that_cannot_be_written_out_is_released() {
    let cli = start(false).await;
    cli.produce("a\n", "--topic jobs").await;
    let full = File::options().write(true).open("/dev/full").unwrap();
    let child = cli.command(SHARE).stdout(full).stderr(Stdio::piped()).spawn().unwrap();
    finish(child).await.fails_with(&["cannot write to standard output"]);
    assert_eq!(cli.ok(&format!("{SHARE} --max-messages 1")).await, "a\n");
}

#[tokio::test]
async fn from_beginning_names_the_config_that_takes_its_place() {
    let cli = Cli::start().await;
    let ran = cli.run(&format!("{SHARE} --from-beginning")).await;
    ran.fails_with(&["--group workers --add-config share.auto.offset.reset=earliest"]);
}

#[tokio::test]
async fn letters_with_copies_are_redriven_although_the_originals_are_gone() {
    let cli = start(true).await;
    reject_three(&cli).await;
    let originals = records(&cli, "jobs").await;
    cli.cluster.client().await.delete_records("jobs", 0, 3).await.unwrap();
    assert_eq!(cli.run("redrive --topic dlq.jobs").await.stderr(), "Sent 3 records back\n");
    assert_eq!(contents(&records(&cli, "jobs").await), contents(&originals));
}

#[tokio::test]
async fn letters_without_copies_are_redriven_from_their_originals_or_reported() {
    let cli = start(false).await;
    reject_three(&cli).await;
    let originals = records(&cli, "jobs").await;
    cli.ok("redrive --topic dlq.jobs").await;
    let redriven = records(&cli, "jobs").await.split_off(3);
    assert_eq!(contents(&redriven), contents(&originals));
    assert_eq!(redriven[0]["timestamp_ms"], 1234);

    cli.cluster.client().await.delete_records("jobs", 0, 1).await.unwrap();
    let again = "redrive --topic dlq.jobs --group again";
    let stopped = cli.run(again).await.stderr();
    assert!(
        stopped.contains("offset 0 has no copy of its record, and jobs-0 no longer has offset 0"),
        "{stopped}"
    );
    let skipping = cli.run(&format!("{again} --skip-invalid")).await.stderr();
    assert!(skipping.ends_with("Sent 2 records back, and skipped 1\n"), "{skipping}");
}
